"""Self-contained experiments: the runway demo, the driving study and the EuroSAT study."""
