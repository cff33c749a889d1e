"""`Dataset`: the one route from recordings and a model to model outputs, for every command."""
