"""Simulated studies of uneven recordings whose true metric lies on the limit, so that either verdict is an error."""

import numpy as np

from sysuq_ros.evaluation.comparison_differences import PairedMetric, build_differences
from sysuq_ros.evaluation.comparison_gate import Gate
from sysuq_ros.evaluation.requirements import parse_requirement
from sysuq_ros.metrics.confidence_intervals import MetricEstimate, MetricScale, make_poisson_bounds
from sysuq_ros.metrics.detection import DetectionCounts, estimate_recall

MARGIN = 0.01
SIGNIFICANCE_LEVEL = 0.05
RECORDING_COUNTS = (5, 12, 50)


def draw_objects(rng, recording_count):
    """Return each object's recording index and frame count.

    Among a dozen recordings, the largest has about 25 times the objects of the smallest.
    """
    object_counts = np.ceil(20 * rng.lognormal(0, 1, recording_count)).astype(int)
    recording_indices = np.repeat(np.arange(recording_count), object_counts)
    return recording_indices, rng.geometric(1 / 40, len(recording_indices))


def draw_probabilities(rng, mean, recording_indices, concentration):
    """Return a probability for each object, drawn around that of its recording, which is drawn around `mean`."""
    recording_means = rng.beta(concentration * mean, concentration * (1 - mean), recording_indices.max() + 1)
    object_means = recording_means[recording_indices].clip(1e-6, 1 - 1e-6)
    return rng.beta(3 * object_means, 3 * (1 - object_means))


def estimate_pooled_recall(recording_indices, frame_counts, recalled_counts):
    columns = (
        np.bincount(recording_indices, weights).astype(int).tolist()
        for weights in (frame_counts, recalled_counts, None)
    )
    return estimate_recall(
        [
            DetectionCounts(truth_count, recalled_count, object_count=object_count)
            for truth_count, recalled_count, object_count in zip(*columns, strict=True)
        ]
    )


def simulate_comparison(rng, recording_count):
    """Return the verdict on a detector that loses 3% of the boxes and gains 2%, clustered by object and recording."""
    indices, frame_counts = draw_objects(rng, recording_count)
    old_counts = rng.binomial(frame_counts, draw_probabilities(rng, 0.75, indices, concentration=10))
    lost_counts = rng.binomial(old_counts, draw_probabilities(rng, 0.03 / 0.75, indices, concentration=60))
    gained_counts = rng.binomial(
        frame_counts - old_counts, draw_probabilities(rng, 0.02 / 0.25, indices, concentration=60)
    )
    old = estimate_pooled_recall(indices, frame_counts, old_counts)
    new = estimate_pooled_recall(indices, frame_counts, old_counts - lost_counts + gained_counts)
    return evaluate_recall(old, new, MARGIN)


def evaluate_recall(old, new, margin):
    """Return the verdict of a gate on recall alone, which has the narrowest interval."""
    recall = PairedMetric("recall", None, "Recall", "detector", old, new)
    return build_differences([recall], Gate(("recall",)), margin, SIGNIFICANCE_LEVEL)[0].verdict


def simulate_skewed_loss(rng, recording_count, shape=(0.3, 2.7)):
    """Return the verdict on a detector that gains nothing, and loses a fraction that is Beta(`shape`) in each clip."""
    box_counts = np.ceil(300 * rng.lognormal(0, 0.5, recording_count)).astype(int)
    old_counts = rng.binomial(box_counts, rng.beta(0.8, 0.6, recording_count))
    new_counts = old_counts - rng.binomial(old_counts, rng.beta(*shape, recording_count))
    old, new = (MetricEstimate.from_ratio(counts, box_counts) for counts in (old_counts, new_counts))
    return evaluate_recall(old, new, margin=0.8 / 1.4 * shape[0] / sum(shape))


def simulate_recall_requirement(rng, recording_count):
    indices, frame_counts = draw_objects(rng, recording_count)
    recalled_counts = rng.binomial(frame_counts, draw_probabilities(rng, 0.9, indices, concentration=10))
    recall = estimate_pooled_recall(indices, frame_counts, recalled_counts)
    return parse_requirement("recall>0.9").compute_verdict(recall.compute_bounds(SIGNIFICANCE_LEVEL))


def simulate_rate_requirement(rng, recording_count):
    durations_h = 0.1 * rng.lognormal(0, 1, recording_count)
    event_counts = rng.poisson(durations_h * rng.gamma(2, 30 / 2, recording_count))
    count_bounds = make_poisson_bounds(event_counts.sum(), durations_h.sum())
    rate = MetricEstimate.from_ratio(event_counts, durations_h, MetricScale.RATE, count_bounds)
    return parse_requirement("false_tracks_per_hour<30").compute_verdict(rate.compute_bounds(SIGNIFICANCE_LEVEL))


SIMULATIONS = (simulate_comparison, simulate_recall_requirement, simulate_rate_requirement)


def estimate_error_rates(simulate, recording_count, study_count):
    """Return the fractions of false passes and of false failures among `study_count` studies."""
    rng = np.random.default_rng(recording_count)
    verdicts = [simulate(rng, recording_count) for _ in range(study_count)]
    return verdicts.count("holds") / study_count, verdicts.count("fails") / study_count


if __name__ == "__main__":
    for simulation in (*SIMULATIONS, simulate_skewed_loss):
        print(simulation.__name__, {count: estimate_error_rates(simulation, count, 2000) for count in RECORDING_COUNTS})
