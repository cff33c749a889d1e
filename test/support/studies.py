"""Simulated studies whose true failure rate is known, and just above alpha."""

import numpy as np

from sysuq_ros import specification

FAILURE_RATE, ALPHA = 0.06, 0.05


def _sample_levels(rng, row_count):
    """Return each row's level and failure probability. The highest of the ten bins is rare, and often empty."""
    bin_probabilities, weights = 0.5 ** np.arange(10), np.arange(1.0, 11) ** 1.5
    bin_probabilities /= bin_probabilities.sum()
    bins = rng.choice(10, row_count, p=bin_probabilities)
    return bins / 10, (weights * FAILURE_RATE / (bin_probabilities @ weights))[bins]


def sample_independent_rows(rng, row_count):
    levels, probabilities = _sample_levels(rng, row_count)
    return {"cost": rng.random(row_count) < probabilities, "l": levels}


def sample_grouped_rows(rng, group_sizes):
    groups = np.repeat(np.arange(len(group_sizes)), group_sizes)
    probabilities = rng.beta(2 * FAILURE_RATE, 2 * (1 - FAILURE_RATE), len(group_sizes))[groups]
    return {"cost": rng.random(len(groups)) < probabilities, "l": _sample_levels(rng, len(groups))[0], "group": groups}


def sample_rare_scenario(rng):
    """Night is a fifth of the operation and nearly all of the failures, but rare in the sample."""
    is_night = rng.random(200) < 0.02
    return {
        "cost": rng.random(200) < np.where(is_night, 0.26, 0.01),
        "l": _sample_levels(rng, 200)[0],
        "z": is_night,
        "p_z": {0: 0.8, 1: 0.2},
    }


SAMPLERS = {
    "30 rows": lambda rng: sample_independent_rows(rng, 30),
    "300 rows": lambda rng: sample_independent_rows(rng, 300),
    "12 groups of 80": lambda rng: sample_grouped_rows(rng, [80] * 12),
    "60 uneven groups": lambda rng: sample_grouped_rows(rng, rng.geometric(0.05, 60)),
    "a rare scenario": sample_rare_scenario,
}


def simulate_studies(study_count):
    """Return for each sampler the coverage of the bound, and the pass rates of the verdict and the point estimate."""
    rng = np.random.default_rng(0)
    rates = {}
    for name, sample_rows in SAMPLERS.items():
        studies = [specification(**sample_rows(rng), threshold=0.5, alpha=ALPHA) for _ in range(study_count)]
        rows = [
            (study.upper_bound >= FAILURE_RATE, study.verdict == "holds", study.probability < ALPHA)
            for study in studies
        ]
        rates[name] = np.mean(rows, axis=0).tolist()
    return rates


if __name__ == "__main__":
    for name, sampler_rates in simulate_studies(2000).items():
        print(name, sampler_rates)
