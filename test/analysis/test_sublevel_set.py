import numpy as np
import pytest
from scipy.special import expit

from sysuq_ros.analysis.sublevel_set import find_intervals, fit_sweep_set

AMOUNTS = np.linspace(-100, 100, 11)
GRID = np.linspace(-100, 100, 401)


def fit_set(costs, threshold=0.4, prior_mean="quadratic"):
    return fit_sweep_set([GRID], AMOUNTS[:, None], costs, threshold, 0.9, prior_mean)


def simulate_costs(rng, recording_count, amounts):
    """Return one cost curve per recording: a parabola plus a sigmoid step, with random parameters."""
    parameters = rng.normal([0.25, 0.15, 0.4, 0.65], [0.06, 0.05, 0.1, 0.12], (recording_count, 4))
    offset, curvature, step_height, step_position = parameters.T[..., None]
    return offset + curvature * (amounts / 100) ** 2 + step_height * expit(12 * (-amounts / 100 - step_position))


@pytest.mark.parametrize("prior_mean", ["quadratic", "zero"])
def test_sweep_set_recovers_parabola_interval(prior_mean):
    cost_set = fit_set(0.2 + (AMOUNTS[None] / 100) ** 2, 0.45, prior_mean)
    assert cost_set.size == pytest.approx(0.5, abs=0.015)
    assert find_intervals(GRID, cost_set.inside)[0] == pytest.approx((-50, 50), abs=1.5)


@pytest.mark.parametrize(("cost", "expected_size"), [(0.0, 1), (1.0, 0)])
def test_sweep_set_of_constant_cost_is_full_or_empty(cost, expected_size):
    assert fit_set(np.full((3, 11), cost)).size == expected_size


@pytest.mark.parametrize("recording_count", [2, 12])
def test_upper_bound_has_nominal_coverage_with_correlated_errors(recording_count):
    rng = np.random.default_rng(3)
    true_mean = simulate_costs(rng, 20_000, GRID).mean(axis=0)
    violations = []
    for _ in range(150):
        costs = simulate_costs(rng, recording_count, AMOUNTS) + rng.normal(0, 0.01, (recording_count, 11))
        violations.append(fit_set(costs).on_grid[1] < true_mean)
    assert 0.05 < np.mean(violations) < 0.14
