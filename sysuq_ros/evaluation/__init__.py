"""The evaluator and the other offline commands. They return plain results, which reports/ presents."""
