"""Every metric that a requirement can name, and how it is estimated from per-recording inputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import inf
from typing import NamedTuple, cast

import numpy as np
from scipy.special import stdtrit

from sysuq_ros.core.arrays import FloatArray
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.evaluation.box_filter import SubsetKey
from sysuq_ros.metrics.average_precision import DetectionRanking, PrecisionRecallCurves
from sysuq_ros.metrics.confidence_intervals import (
    Bounds,
    MetricEstimate,
    MetricScale,
    make_binomial_bounds,
    make_poisson_bounds,
    make_unseen_case_bounds,
)
from sysuq_ros.metrics.dece import SCORE_BIN_COUNT
from sysuq_ros.metrics.detection import DetectionCounts, DetectorStatistics, estimate_precision, estimate_recall
from sysuq_ros.metrics.incursions import SECONDS_PER_HOUR, AdvisoryScore
from sysuq_ros.metrics.label_density import compute_frame_period, compute_frame_weights
from sysuq_ros.metrics.matching import TrackOverlaps
from sysuq_ros.metrics.mot import MotCounts, compute_mot_counts, count_mot_events
from sysuq_ros.metrics.object_coverage import ObjectCoverage, compute_object_coverage, estimate_failure_rate
from sysuq_ros.metrics.units import Unit, estimate_by_group, get_group_indices
from sysuq_ros.recordings.recording import Recording, RecordingMetadata

MIN_ALERT_DURATION_S = 1.0  # with the default hold time


@dataclass(frozen=True)
class MetricInputs:
    """The statistics of one tracker and its detector on one recording, under one perturbation chain."""

    counts: MotCounts
    object_count: int
    labelled_duration_s: float
    coverage: ObjectCoverage | None = None  # this field and the next two are None if no metric needs them
    detector: DetectorStatistics | None = None
    advisory: AdvisoryScore | None = None
    unit: Unit | None = None  # from `Evidence`; None takes the recording as independent of all others
    # For each `where` of the requirements whose tags select the recording
    subsets: Mapping[SubsetKey, "MetricInputs"] = field(default_factory=dict)

    @classmethod
    def from_overlaps(
        cls,
        overlaps: TrackOverlaps,
        metadata: RecordingMetadata,
        detector: DetectorStatistics | None,
        with_coverage: bool,
    ) -> "MetricInputs":
        labelled_frame_count = compute_frame_weights(metadata.labelled_mask).sum()
        return cls(
            counts=compute_mot_counts(overlaps),
            object_count=len(overlaps.object_ids),
            labelled_duration_s=float(labelled_frame_count * compute_frame_period(metadata.times_s)),
            coverage=compute_object_coverage(overlaps) if with_coverage else None,
            detector=detector,
        )

    @classmethod
    def from_detector(cls, detector: DetectorStatistics, unit: Unit | None = None) -> "MetricInputs":
        """Return the inputs of a detector without a tracker."""
        no_boxes = Boxes.from_columns([], [])
        counts = count_mot_events(no_boxes, no_boxes, np.ones(1, bool), 1.0)
        return cls(counts, detector.overall.object_count, 0.0, detector=detector, unit=unit)


def compute_metric_inputs(
    recording: Recording,
    confirmed_tracks: Boxes,
    min_iou: float,
    detector: DetectorStatistics | None,
) -> MetricInputs:
    """Match `confirmed_tracks` to the ground truth of `recording`, and return the inputs without an advisory score."""
    overlaps = TrackOverlaps.from_boxes(confirmed_tracks, recording.truth, recording.labelled_mask, min_iou)
    return MetricInputs.from_overlaps(overlaps, recording, detector, with_coverage=True)


class MetricContext(NamedTuple):
    threshold: float  # the specification's cost threshold c
    class_name: str | None = None  # restricts a detector metric to one class


@dataclass(frozen=True)
class MaximumEstimate:
    """The maximum of a duration over groups. Its upper bound is Student's prediction bound for a new group."""

    by_group: FloatArray

    @property
    def value(self) -> float | None:
        return float(self.by_group.max()) if self.unit_count else None

    @property
    def unit_count(self) -> int:
        return len(self.by_group)

    def compute_bounds(self, significance_level: float) -> Bounds:
        if self.value is None or self.unit_count < 2:
            return self.value or 0.0, inf
        prediction_std = self.by_group.std(ddof=1) * (1 + 1 / self.unit_count) ** 0.5
        upper = self.by_group.mean() + stdtrit(self.unit_count - 1, 1 - significance_level) * prediction_std
        return self.value, max(self.value, float(upper))

    def estimate_required_units(self, is_decided: Callable[[Bounds], bool], significance_level: float) -> None:
        """Return None, because a prediction interval does not converge with more recordings."""


# A MetricEstimate has one row per recording.
Estimator = Callable[[Sequence[MetricInputs], MetricContext], MetricEstimate | MaximumEstimate]


@dataclass(frozen=True)
class MetricDefinition:
    title: str
    description: str
    estimate_rows: Estimator
    scale: MetricScale = MetricScale.FRACTION
    higher_is_better: bool = False
    penalizes_misses: bool = False  # a system without output gets the worst value
    is_detector_metric: bool = False
    needs_zone: bool = False

    def estimate(self, recordings: Sequence[MetricInputs], context: MetricContext) -> MetricEstimate | MaximumEstimate:
        """Estimate the metric, with only the groups of `recordings` taken as independent."""
        ungrouped = self.estimate_rows(recordings, context)
        if isinstance(ungrouped, MaximumEstimate):
            return ungrouped

        def estimate_subset(subset: Sequence[MetricInputs]) -> MetricEstimate:
            estimate = ungrouped if len(subset) == len(recordings) else self.estimate_rows(subset, context)
            return cast(MetricEstimate, estimate)

        units = [recording.unit for recording in recordings]
        return estimate_by_group(estimate_subset, recordings, units, context.class_name)

    @property
    def no_output_value(self) -> float:
        """The value for a system without output, if the metric penalizes misses."""
        return 0.0 if self.higher_is_better else 1.0


def _get_detection_counts(recordings: Sequence[MetricInputs], class_name: str | None) -> list[DetectionCounts]:
    detectors = [recording.detector for recording in recordings if recording.detector]
    return [detector.overall if class_name is None else detector.by_class[class_name] for detector in detectors]


def _estimate_recall(recordings: Sequence[MetricInputs], context: MetricContext) -> MetricEstimate:
    return estimate_recall(_get_detection_counts(recordings, context.class_name))


def _estimate_precision(recordings: Sequence[MetricInputs], context: MetricContext) -> MetricEstimate:
    return estimate_precision(_get_detection_counts(recordings, context.class_name))


def _estimate_dece(recordings: Sequence[MetricInputs], context: MetricContext) -> MetricEstimate:
    """Estimate D-ECE. The sums are each score bin's true positives minus scores, followed by the detection count."""
    rows = []
    for bins in (recording.detector.by_score for recording in recordings if recording.detector):
        residual_sums = np.bincount(bins.bin_indices[0], bins.true_positive_counts - bins.score_sums, SCORE_BIN_COUNT)
        rows.append([*residual_sums, bins.counts.sum()])
    sums = np.array(rows)
    return MetricEstimate(
        sums, lambda totals: np.abs(totals[:, :-1]).sum(axis=1) / totals[:, -1], sums[:, -1], MetricScale.FRACTION
    )


def _estimate_ap(
    summarize_curves: Callable[[PrecisionRecallCurves, str | None], float | None],
    recordings: Sequence[MetricInputs],
    context: MetricContext,
) -> MetricEstimate:
    """Estimate AP. It is not a function of sums, so the sums are indicators of the recordings to include."""
    detectors = (recording.detector for recording in recordings if recording.detector)
    ranking = DetectionRanking(detector.coco_matches.load() for detector in detectors if detector.coco_matches)
    recording_counts = _get_detection_counts(recordings, context.class_name)

    def compute_values(indicators: FloatArray) -> FloatArray:
        values = [summarize_curves(ranking.compute_curves(row > 0), context.class_name) for row in indicators]
        return np.array(values, np.float64)

    weights = np.array([counts.truth_count for counts in recording_counts], np.float64)
    count_bounds = make_unseen_case_bounds(sum(counts.object_count for counts in recording_counts), perfect_value=1)
    return MetricEstimate(np.eye(len(weights)), compute_values, weights, MetricScale.FRACTION, count_bounds)


def _define_mot_metric(
    name: str,
    title: str,
    description: str,
    scale: MetricScale = MetricScale.FRACTION,
    *,
    higher_is_better: bool = False,
    penalizes_misses: bool = False,
) -> MetricDefinition:
    """Define the metric for the field `name` of TrackingScores."""

    def compute_values(sums: FloatArray) -> FloatArray:
        return np.array([getattr(MotCounts.from_row(row).compute_scores(), name) for row in sums])

    def estimate(recordings: Sequence[MetricInputs], context: MetricContext) -> MetricEstimate:
        sums = np.array([recording.counts.to_row() for recording in recordings])
        weights = np.array([recording.counts.truth_count for recording in recordings], np.float64)
        object_count = sum(recording.object_count for recording in recordings)
        count_bounds = make_unseen_case_bounds(object_count, perfect_value=1 if higher_is_better else 0)
        return MetricEstimate(sums, compute_values, weights, scale, count_bounds)

    return MetricDefinition(title, description, estimate, scale, higher_is_better, penalizes_misses)


def _estimate_hourly_rate(event_counts: Sequence[float], durations_s: Sequence[float]) -> MetricEstimate:
    durations_h = np.array(durations_s) / SECONDS_PER_HOUR
    count_bounds = make_poisson_bounds(sum(event_counts), durations_h.sum())
    return MetricEstimate.from_ratio(event_counts, durations_h, MetricScale.RATE, count_bounds)


def _estimate_false_track_rate(recordings: Sequence[MetricInputs], context: MetricContext) -> MetricEstimate:
    counts = [recording.coverage.false_track_weights.sum() for recording in recordings if recording.coverage]
    return _estimate_hourly_rate(counts, [recording.labelled_duration_s for recording in recordings])


def _estimate_failing_fraction(recordings: Sequence[MetricInputs], context: MetricContext) -> MetricEstimate:
    coverages = [recording.coverage for recording in recordings if recording.coverage]
    costs = [coverage.get_costs() for coverage in coverages]
    return estimate_failure_rate(costs, [coverage.get_weights() for coverage in coverages], context.threshold)


def _get_advisory_scores(recordings: Sequence[MetricInputs]) -> list[AdvisoryScore]:
    return [recording.advisory for recording in recordings if recording.advisory]


def _estimate_occupied_time_fraction(
    durations_s: Sequence[float], scores: Sequence[AdvisoryScore], perfect_value: float
) -> MetricEstimate:
    count_bounds = make_unseen_case_bounds(sum(len(score.incursions) for score in scores), perfect_value)
    occupied_s = [score.occupied_seconds for score in scores]
    return MetricEstimate.from_ratio(durations_s, occupied_s, count_bounds=count_bounds)


def _estimate_alerted_fraction(recordings: Sequence[MetricInputs], context: MetricContext) -> MetricEstimate:
    scores = _get_advisory_scores(recordings)
    return _estimate_occupied_time_fraction([score.alerted_seconds for score in scores], scores, perfect_value=1)


def _estimate_hazard_fraction(recordings: Sequence[MetricInputs], context: MetricContext) -> MetricEstimate:
    scores = _get_advisory_scores(recordings)
    return _estimate_occupied_time_fraction([score.hazard_seconds for score in scores], scores, perfect_value=0)


def _estimate_missed_fraction(recordings: Sequence[MetricInputs], context: MetricContext) -> MetricEstimate:
    scores = _get_advisory_scores(recordings)
    missed_counts = [sum(incursion.time_to_alert is None for incursion in score.incursions) for score in scores]
    incursion_counts = [len(score.incursions) for score in scores]
    count_bounds = make_binomial_bounds(sum(missed_counts), sum(incursion_counts))
    return MetricEstimate.from_ratio(missed_counts, incursion_counts, count_bounds=count_bounds)


def _estimate_longest_gap(recordings: Sequence[MetricInputs], context: MetricContext) -> MaximumEstimate:
    gaps_s: dict[int, float] = {}
    group_indices = get_group_indices([recording.unit for recording in recordings])
    for group_index, recording in zip(group_indices.tolist(), recordings, strict=True):
        for incursion in recording.advisory.incursions if recording.advisory else ():
            gaps_s[group_index] = max(gaps_s.get(group_index, 0.0), incursion.longest_gap)
    return MaximumEstimate(np.array(list(gaps_s.values())))


def _estimate_false_alert_rate(recordings: Sequence[MetricInputs], context: MetricContext) -> MetricEstimate:
    scores = _get_advisory_scores(recordings)
    clear_s = [score.clear_seconds for score in scores]
    return _estimate_hourly_rate([score.false_alerts_represented for score in scores], clear_s)


def _estimate_false_alert_fraction(recordings: Sequence[MetricInputs], context: MetricContext) -> MetricEstimate:
    scores = _get_advisory_scores(recordings)
    clear_s = [score.clear_seconds for score in scores]
    count_bounds = make_unseen_case_bounds(sum(clear_s) / MIN_ALERT_DURATION_S, perfect_value=0)
    return MetricEstimate.from_ratio([score.false_seconds for score in scores], clear_s, count_bounds=count_bounds)


def _estimate_unknown_fraction(recordings: Sequence[MetricInputs], context: MetricContext) -> MetricEstimate:
    scores = _get_advisory_scores(recordings)
    return MetricEstimate.from_ratio([score.unknown_seconds for score in scores], [score.seconds for score in scores])


# Reports show the titles and descriptions, and results.json stores them.
METRICS = {
    "recall": MetricDefinition(
        "Recall",
        "the fraction of ground-truth boxes that are detected",
        _estimate_recall,
        higher_is_better=True,
        penalizes_misses=True,
        is_detector_metric=True,
    ),
    "precision": MetricDefinition(
        "Precision",
        "the fraction of detections that are true positives",
        _estimate_precision,
        higher_is_better=True,
        is_detector_metric=True,
    ),
    "ap": MetricDefinition(
        "AP",
        "precision averaged over recall and over IoU thresholds from 0.5 to 0.95; 1 is perfect",
        partial(_estimate_ap, PrecisionRecallCurves.compute_ap),
        higher_is_better=True,
        penalizes_misses=True,
        is_detector_metric=True,
    ),
    "ap50": MetricDefinition(
        "AP50",
        "precision averaged over recall, at an IoU threshold of 0.5; 1 is perfect",
        partial(_estimate_ap, PrecisionRecallCurves.compute_ap50),
        higher_is_better=True,
        penalizes_misses=True,
        is_detector_metric=True,
    ),
    "dece": MetricDefinition(
        "D-ECE",
        "the mean difference between a score and the precision of detections with that score",
        _estimate_dece,
        is_detector_metric=True,
    ),
    "miss_rate": _define_mot_metric(
        "miss_rate",
        "Miss rate",
        "the fraction of ground-truth boxes that no confirmed track matches",
        penalizes_misses=True,
    ),
    "false_positive_rate": _define_mot_metric(
        "false_positive_rate",
        "False-positive rate",
        "unmatched track boxes per ground-truth box",
        MetricScale.RATE,
    ),
    "motp": _define_mot_metric("motp", "MOTP", "1 minus the mean IoU of track boxes and their objects; 0 is perfect"),
    "mota": _define_mot_metric(
        "mota",
        "MOTA",
        "1 minus the misses, false positives and id switches per ground-truth box; 1 is perfect",
        MetricScale.AT_MOST_ONE,
        higher_is_better=True,
        penalizes_misses=True,
    ),
    "idf1": _define_mot_metric(
        "idf1", "IDF1", "how well each object keeps one id; 1 is perfect", higher_is_better=True, penalizes_misses=True
    ),
    "hota": _define_mot_metric(
        "hota",
        "HOTA",
        "detection, localization and association in one score; 1 is perfect",
        higher_is_better=True,
        penalizes_misses=True,
    ),
    "false_tracks_per_hour": MetricDefinition(
        "False tracks per hour",
        "confirmed tracks that match no object",
        _estimate_false_track_rate,
        MetricScale.RATE,
    ),
    "failing_share": MetricDefinition(
        "Failure probability",
        "P(C > c), over the objects and the false tracks",
        _estimate_failing_fraction,
        penalizes_misses=True,
    ),
    "alerted_share": MetricDefinition(
        "Occupied time alerted",
        "of the time that an object is in a zone",
        _estimate_alerted_fraction,
        higher_is_better=True,
        penalizes_misses=True,
        needs_zone=True,
    ),
    "hazard_share": MetricDefinition(
        "Occupied time reported clear",
        "an object is in a zone, and the advisory is clear",
        _estimate_hazard_fraction,
        needs_zone=True,
    ),
    "missed_share": MetricDefinition(
        "Fraction of incursions missed",
        "an incursion is an object in a zone",
        _estimate_missed_fraction,
        penalizes_misses=True,
        needs_zone=True,
    ),
    "longest_gap": MetricDefinition(
        "Longest gap in an alert, s",
        "an object is in a zone, and the alert is inactive",
        _estimate_longest_gap,
        MetricScale.RATE,
        needs_zone=True,
    ),
    "false_alerts_per_hour": MetricDefinition(
        "False alerts per hour",
        "of time with no object in a zone",
        _estimate_false_alert_rate,
        MetricScale.RATE,
        needs_zone=True,
    ),
    "false_alert_share": MetricDefinition(
        "Clear time under alert",
        "no object is in a zone, and the advisory is occupied",
        _estimate_false_alert_fraction,
        needs_zone=True,
    ),
    "unknown_share": MetricDefinition(
        "Time unknown", "the advisory is neither clear nor occupied", _estimate_unknown_fraction, needs_zone=True
    ),
}
METRIC_DESCRIPTIONS = {name: definition.description for name, definition in METRICS.items()}


def estimate_metric(name: str, recordings: Sequence[MetricInputs], context: MetricContext) -> MetricEstimate:
    """Estimate the metric `name`, which must support paired differences: any but `longest_gap`."""
    estimate = METRICS[name].estimate(recordings, context)
    assert isinstance(estimate, MetricEstimate)
    return estimate
