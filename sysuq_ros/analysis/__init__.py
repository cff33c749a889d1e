"""The two analyses of Deglurkar et al. (2024): the failure probability P(C > c | l), and sub-level sets of a cost."""
