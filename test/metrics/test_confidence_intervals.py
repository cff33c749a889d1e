import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from support.comparisons import RECORDING_COUNTS, SIMULATIONS, estimate_error_rates

from sysuq_ros.core.boxes import Boxes
from sysuq_ros.metrics.confidence_intervals import (
    MetricEstimate,
    MetricScale,
    clip_difference_bounds,
    make_poisson_bounds,
    make_unseen_case_bounds,
)
from sysuq_ros.metrics.detection import DetectionCounts, DetectionMatches, estimate_recall
from sysuq_ros.metrics.lone_group import compute_lone_group_bounds
from sysuq_ros.metrics.units import Unit, estimate_by_group


def test_paired_interval_equals_t_test_on_equal_recordings():
    old, new = np.random.default_rng(0).integers(50, 100, (2, 9))
    difference = MetricEstimate.from_ratio(new, [100] * 9) - MetricEstimate.from_ratio(old, [100] * 9)
    expected = stats.ttest_rel(new / 100, old / 100).confidence_interval()
    assert difference.compute_bounds(0.025) == pytest.approx(tuple(expected))


@pytest.mark.parametrize("recording_count", RECORDING_COUNTS)
@pytest.mark.parametrize("simulation", SIMULATIONS)
def test_verdict_error_rates_are_within_significance_level(simulation, recording_count):
    assert max(estimate_error_rates(simulation, recording_count, 2000)) <= 0.05


def test_rate_without_events_has_poisson_bound():
    rate = MetricEstimate.from_ratio([0, 0, 0], [0.1] * 3, MetricScale.RATE, make_poisson_bounds(0, 0.3))
    assert rate.compute_bounds(0.05) == pytest.approx((0, -np.log(0.05) / 0.3))


def test_perfect_recall_has_unseen_case_bound():
    recall = MetricEstimate.from_ratio([500] * 3, [500] * 3, count_bounds=make_unseen_case_bounds(6, perfect_value=1))
    assert recall.compute_bounds(0.05) == pytest.approx((0.05 ** (1 / 6), 1))


@pytest.mark.parametrize(("numerators", "denominators"), [([5], [10]), ([500, 1, 1], [1000, 2, 2])])
def test_bounds_span_scale_if_one_recording_dominates(numerators, denominators):
    assert MetricEstimate.from_ratio(numerators, denominators).compute_bounds(0.05) == (0, 1)


def test_required_unit_count_decides_verdict():
    def estimate_miss_rate(recording_count):
        return MetricEstimate.from_ratio(np.resize([20, 30, 25, 35], recording_count), [100] * recording_count)

    required_count = estimate_miss_rate(4).estimate_required_units(lambda bounds: bounds[1] < 0.3, 0.05)
    assert estimate_miss_rate(required_count).compute_bounds(0.05)[1] < 0.3
    assert estimate_miss_rate(required_count // 2).compute_bounds(0.05)[1] > 0.3


def test_grouped_rows_equal_one_row_per_group():
    rng = np.random.default_rng(0)
    rows = np.column_stack((rng.integers(50, 100, 20), np.full(20, 100)))

    def estimate_ratio(selected):
        return MetricEstimate.from_ratio(*np.transpose(selected))

    grouped = estimate_by_group(estimate_ratio, list(rows), [Unit(index // 5) for index in range(20)])
    expected = estimate_ratio(rows.reshape(4, 5, 2).sum(axis=1))
    assert grouped.compute_bounds(0.05) == pytest.approx(expected.compute_bounds(0.05))


@given(st.lists(st.tuples(st.integers(0, 50), st.integers(1, 500), st.integers(0, 6)), min_size=1, max_size=8))
def test_copies_never_narrow_interval(recordings):
    """Each recording is its number of misses, of hits, and of copies."""
    counts = [DetectionCounts(misses + hits, hits, object_count=3) for misses, hits, _ in recordings]
    indices = [index for index, (_, _, copy_count) in enumerate(recordings) for _ in range(copy_count)]
    units = [*map(Unit, range(len(counts))), *(Unit(index, is_copy=True) for index in indices)]
    lower, upper = estimate_recall(counts).compute_bounds(0.05)
    with_copies = estimate_by_group(estimate_recall, [*counts, *(counts[index] for index in indices)], units)
    copied_lower, copied_upper = with_copies.compute_bounds(0.05)
    assert 0 <= copied_lower <= lower <= upper <= copied_upper <= 1


def test_rate_bound_far_beyond_measured_value_is_infinite():
    rate = MetricEstimate.from_ratio([0, 5], [0.01, 0.01], MetricScale.RATE, make_poisson_bounds(5, 0.02))
    assert rate.compute_bounds(0.05) == (0, np.inf)


def test_difference_bounds_keep_metric_within_its_range():
    assert clip_difference_bounds((-0.274, 1.3), MetricEstimate.from_ratio([74], [1000])) == pytest.approx(
        (-0.074, 0.926)
    )


@pytest.mark.parametrize("dependence", ["object", "time"])
def test_lone_group_bounds_cover_truth_under_dependence(dependence):
    """The new detector loses a fifth of 40 objects in every frame, or a fifth of all boxes on average over time."""
    frames, ids = np.divmod(np.arange(100 * 40), 40)
    objects = Boxes.from_columns(frames, np.tile([0, 0, 9, 9], (len(ids), 1)), id=ids)
    old = DetectionMatches(objects, np.ones(len(ids), bool), objects, ids)
    rng = np.random.default_rng(0)
    error_counts = np.zeros(2)
    for _ in range(200):
        is_lost = (
            (rng.random(40) < 0.2)[ids]
            if dependence == "object"
            else rng.random(len(ids)) < rng.uniform(0, 0.4, 10)[frames // 10]
        )
        new = DetectionMatches(objects, ~is_lost, objects, ids)
        lower, upper = compute_lone_group_bounds(old, new, np.arange(100) / 2, "recall", 0.05)
        error_counts += (lower > -0.2, upper < -0.2)
    assert upper < 0
    assert error_counts.max() <= 200 * (0.05 + 2 * np.sqrt(0.05 * 0.95 / 200))
