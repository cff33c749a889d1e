"""Metrics against ground truth, on plain arrays: D-ECE, AP, MOT scores, incursions and their confidence intervals."""
