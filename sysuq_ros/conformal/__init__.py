"""Conformal prediction sets, and the probabilities that they are made from."""
