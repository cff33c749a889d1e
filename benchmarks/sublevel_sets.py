"""Measure the sub-level set search: evaluations to reach F1 0.98, false inclusions under noise, and time per step.

Usage: python benchmarks/sublevel_sets.py [SEED_COUNT]
"""

import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sysuq_ros import sublevel_set
from sysuq_ros.analysis.sublevel_search import (
    ACQUISITION_FUNCTIONS,
    SearchSettings,
    iter_search_steps,
    select_next_point,
)
from sysuq_ros.analysis.sublevel_set import SublevelSet, build_grid


class Problem(NamedTuple):
    function: Callable  # of x and y, vectorized
    bounds: list[tuple[float, float]]
    threshold: float

    def compute_cost(self, point):
        return self.function(*point)


PROBLEMS = {
    "Himmelblau": Problem(lambda x, y: (x**2 + y - 11) ** 2 + (x + y**2 - 7) ** 2, [(-5, 5), (-5, 5)], 50),
    "Branin": Problem(
        lambda x, y: (y - 0.1292 * x**2 + 1.5915 * x - 6) ** 2 + 9.602 * np.cos(x) + 10, [(-5, 10), (0, 15)], 10
    ),
    "Sinusoidal": Problem(lambda x, y: -(np.sin(10 * x) + np.cos(4 * y) - np.cos(3 * x * y)), [(0, 1), (0, 2)], -1),
}
GRID_SHAPE = (100, 100)
TARGET_F1 = 0.98
CHECKPOINTS = np.unique(np.geomspace(12, 400, 45).round().astype(int))  # the evaluation counts at which F1 is checked


def compute_true_mask(problem: Problem, estimate: SublevelSet):
    return problem.function(*build_grid(estimate.axes).T) < problem.threshold


def meets_target(problem: Problem, estimate: SublevelSet):
    true_mask = compute_true_mask(problem, estimate)
    estimated_mask = estimate.inside.ravel()
    return 2 * (true_mask & estimated_mask).sum() >= TARGET_F1 * (true_mask.sum() + estimated_mask.sum())


def count_grid_evaluations(problem: Problem):
    for side in range(4, 21):
        estimate = sublevel_set(
            problem.compute_cost, problem.bounds, problem.threshold, side**2, acquisition="grid", grid=GRID_SHAPE
        )
        if meets_target(problem, estimate):
            return len(estimate.points)
    return np.inf


def count_search_evaluations(problem: Problem, acquisition, seed):
    settings = SearchSettings(
        evaluations=400 if acquisition == "random" else 120, acquisition=acquisition, seed=seed, grid=GRID_SHAPE
    )
    steps = iter_search_steps(
        lambda point: {"": problem.compute_cost(point)}, problem.bounds, {"": problem.threshold}, settings
    )
    for evaluation_count, get_estimates in enumerate(steps, 1):
        if evaluation_count in CHECKPOINTS and meets_target(problem, get_estimates()[""]):
            return evaluation_count
    return np.inf


def measure_false_inclusion_rate(problem: Problem, seed):
    """Return the fraction of the estimated set outside the true one, with noise of 1/20 of the function's std."""
    rng = np.random.default_rng(seed)
    noise_std = problem.function(*rng.uniform(*np.transpose(problem.bounds), (5000, 2)).T).std() / 20

    def compute_noisy_cost(point):
        return problem.compute_cost(point) + rng.normal(0, noise_std)

    estimate = sublevel_set(compute_noisy_cost, problem.bounds, problem.threshold, 35, seed, grid=GRID_SHAPE)
    return (~compute_true_mask(problem, estimate)[estimate.inside.ravel()]).sum() / max(estimate.inside.sum(), 1)


def main(seed_count=20):
    seeds = range(seed_count)
    for name, problem in PROBLEMS.items():
        medians = {
            acquisition: float(np.median([count_search_evaluations(problem, acquisition, seed) for seed in seeds]))
            for acquisition in (*ACQUISITION_FUNCTIONS, "random")
        }
        print(name, medians, "grid", count_grid_evaluations(problem))
        rates = [measure_false_inclusion_rate(problem, seed) for seed in seeds]
        print(f"  false inclusion rate under noise: mean {np.mean(rates):.3f}, worst {max(rates):.3f}", flush=True)

    problem = PROBLEMS["Himmelblau"]
    for acquisition in ACQUISITION_FUNCTIONS:
        start = time.perf_counter()
        estimate = sublevel_set(
            problem.compute_cost, problem.bounds, problem.threshold, acquisition="random", grid=(500, 419)
        )
        select_next_point(estimate, acquisition, np.random.default_rng(0))
        print(f"{acquisition}: {time.perf_counter() - start:.2f} s to fit 35 points and select the next on 500 x 419")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
