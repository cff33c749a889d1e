import numpy as np
import pytest
from scipy.special import gamma

from sysuq_ros import InputError, sublevel_set
from sysuq_ros.analysis.gaussian_process import GaussianProcess
from sysuq_ros.analysis.sublevel_search import score_mile


def evaluate_himmelblau(points):
    x, y = np.transpose(points)
    return (x**2 + y - 11) ** 2 + (x + y**2 - 7) ** 2


@pytest.mark.parametrize("axis_count", [1, 2, 3, 4])
def test_sublevel_set_recovers_ball(axis_count):
    ball = sublevel_set(lambda point: point @ point, [(-1, 1)] * axis_count, 0.8**2, evaluations=6 * axis_count)
    volume_fraction = np.pi ** (axis_count / 2) / gamma(axis_count / 2 + 1) * 0.4**axis_count
    assert ball.size == pytest.approx(volume_fraction * (1 - 1 / len(ball.axes[0])) ** axis_count, rel=0.06)
    assert ball.size_interval == pytest.approx((ball.size, ball.size), abs=0.02)
    assert ball.contains(np.outer([0, 0.75, 0.85, 5], np.eye(axis_count)[0])).tolist() == [True, True, False, False]


@pytest.mark.parametrize(
    ("acquisition", "evaluation_count"), [("straddle", 48), ("mile", 48), ("rmile", 48), ("grid", 64)]
)
def test_acquisition_recovers_himmelblau_set(acquisition, evaluation_count):
    cost_set = sublevel_set(evaluate_himmelblau, [(-5, 5)] * 2, 50, evaluation_count, acquisition=acquisition)
    points = np.random.default_rng(0).uniform(-5, 5, (5000, 2))
    actual, expected = cost_set.contains(points), evaluate_himmelblau(points) < 50
    f1_score = 2 * (actual & expected).sum() / (actual.sum() + expected.sum())
    assert f1_score > 0.85
    assert cost_set.size_interval[0] - 0.02 < expected.mean() < cost_set.size_interval[1] + 0.02


def test_mile_score_equals_simulated_set_growth():
    rng = np.random.default_rng(0)
    points, candidates = rng.random((6, 1)), rng.random((150, 1))
    threshold, beta = 0.3, 1.28
    process = GaussianProcess(points, np.sin(6 * points[:, 0]), None, "zero")
    mean, std = process.predict(candidates)
    covariance = process.compute_covariance(candidates, candidates[:1])[:, 0]
    observation_variance = std[0] ** 2 + process.noise_std**2
    new_means = mean + covariance / observation_variance * rng.normal(0, np.sqrt(observation_variance), (40_000, 1))
    new_std = np.sqrt(std**2 - covariance**2 / observation_variance)
    expected = (new_means + beta * new_std < threshold).sum(axis=1).mean() - (mean + beta * std < threshold).sum()
    assert score_mile(process, candidates, threshold, beta, rng)[0] == pytest.approx(expected, abs=0.15)


@pytest.fixture(scope="module")
def set_with_failures():
    def evaluate_cost(point):
        if point[0] > 0.5:
            raise RuntimeError("the stack crashed")
        return np.nan if point[0] < -0.8 else 0.0

    return sublevel_set(evaluate_cost, [(-1, 1)], 1.0, evaluations=10)


def test_sublevel_set_reports_failure_reason(set_with_failures):
    assert "RuntimeError: the stack crashed" in [reason for _, reason in set_with_failures.failures]


def test_sublevel_set_excludes_failed_regions(set_with_failures):
    assert not set_with_failures.contains([point for point, _ in set_with_failures.failures]).any()
    assert set_with_failures.contains([0.0, 0.95]).tolist() == [True, False]


def test_sublevel_set_raises_if_every_evaluation_fails():
    with pytest.raises(InputError, match="ZeroDivisionError"):
        sublevel_set(lambda point: 1 / 0, [(0, 1)], 1.0, evaluations=5)


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"bounds": [(1, 0)]}, r"bounds.*\[1.0, 0.0\]"),
        ({"bounds": [(0, 1)] * 5}, r"bounds.*\[0.0, 1.0\]"),
        ({"grid": [10**7]}, "grid.*10000000"),
        ({"acquisition": "mle"}, "acquisition"),
    ],
)
def test_sublevel_set_rejects_invalid_settings(options, pattern):
    with pytest.raises(InputError, match=pattern):
        sublevel_set(sum, **{"bounds": [(0, 1)], "threshold": 1} | options)
