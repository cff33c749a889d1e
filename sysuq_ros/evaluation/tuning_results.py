"""Score trackers on held-out recordings, and aggregate the scores before and after tuning."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sysuq_ros.core.spill import SpillStore
from sysuq_ros.datasets.grouping.groups import RecordingGroup
from sysuq_ros.evaluation.detector_results import compute_detector_statistics
from sysuq_ros.evaluation.margin_fitting import MarginCoverage, measure_coverage
from sysuq_ros.evaluation.metric_registry import MetricContext, MetricInputs, estimate_metric
from sysuq_ros.evaluation.requirement_checks import RequirementChecker, RequirementResult
from sysuq_ros.evaluation.run_metadata import RunMetadata
from sysuq_ros.evaluation.settings import TuningSettings
from sysuq_ros.evaluation.subset_scoring import add_advisory
from sysuq_ros.evaluation.tuning_fit import TuningRecording
from sysuq_ros.metrics.confidence_intervals import Verdict
from sysuq_ros.metrics.dece import ReliabilityBin
from sysuq_ros.metrics.detection import DetectionMatches
from sysuq_ros.metrics.matching import IGNORED
from sysuq_ros.metrics.mot import MotCounts, TrackingScores
from sysuq_ros.metrics.track_costs import ErrorRate
from sysuq_ros.tracking.fitted_tracker import FittedTracker
from sysuq_ros.tracking.track_log import TrackLog
from sysuq_ros.tracking.tracker import Tracker, needs_fallback_tracker

# The points of the operating curve. Each is added to `hit_bonus`; for Baseline, twice it is taken from `confirm_hits`.
THRESHOLD_OFFSETS = (-3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2)


class BrierSums(NamedTuple):
    """Summed squared errors for the event that a track is real, over the detections that tracks were updated with."""

    row_count: int
    existence: float
    raw_score: float


@dataclass(frozen=True)
class RecordingScore:
    """The result of one tracker on one held-out recording."""

    metric_inputs: MetricInputs
    false_confirmations: ErrorRate
    brier_sums: BrierSums | None  # None for a tracker type without an existence probability
    curve: list[MetricInputs]  # at each of THRESHOLD_OFFSETS; empty for a recording that the search does not sample
    margin_coverage: MarginCoverage | None  # None for a tracker without fitted margins


class CurvePoint(NamedTuple):
    miss_rate: float | None
    false_tracks_per_hour: float | None


@dataclass(frozen=True)
class HeldOutScores(TrackingScores):
    """The scores on all held-out recordings, before or after tuning."""

    requirements: list[RequirementResult]
    false_tracks_per_hour: float | None
    hazard_share: float | None  # None if no zone was ever occupied
    false_alert_share: float | None  # None if no zone was ever clear
    false_confirmations: ErrorRate
    dece: float | None
    reliability: list[ReliabilityBin]
    existence_brier: float | None
    raw_score_brier: float | None  # on the same rows as `existence_brier`
    curve: list[CurvePoint]
    margin_coverage: list[MarginCoverage]  # of each held-out recording


@dataclass(frozen=True, repr=False)
class TuningResults:
    fitted: FittedTracker  # tuned on all recordings
    found: bool  # whether any trial's estimates met every requirement; for the choice otherwise, see `score_trial`
    verdict: Verdict
    needs_hazard_limit: bool  # the advisory may be weaker than before, so a pass needs a limit on hazard_share
    requirements: list[RequirementResult]  # those of `after`, and the user's limit on false confirmations
    before: HeldOutScores  # the Naive tracker with the study's settings, on raw scores
    after: HeldOutScores
    recordings: list[str]
    provenance: RunMetadata
    groups: list[RecordingGroup]
    input_warnings: list[str]  # those that block a pass
    warnings: list[str]  # all others
    settings: TuningSettings
    input_files: list[Path]


def score_recording(
    held_out: TuningRecording, sample: TuningRecording | None, tracker: Tracker, spill_store: SpillStore | None
) -> RecordingScore:
    """Score `tracker` on `held_out`, and trace its operating curve on `sample`, the part that the search uses.

    `spill_store` is used only if a requirement needs average precision.
    """
    recording, settings = held_out.recording, held_out.settings
    log = held_out.run_tracker(tracker)
    detections = tracker.score_map.apply(recording.detections) if tracker.score_map else recording.detections
    matches = DetectionMatches.from_boxes(detections, recording.truth, recording.labelled_mask, settings.match_iou)
    needs_ap = any(requirement.metric.startswith("ap") for requirement in settings.requirements)
    advisory = held_out.score_advisory(log, needs_fallback_tracker(tracker), tracker.box_margins)
    metric_inputs = add_advisory(held_out.compute_metric_inputs(tracker, log), advisory)
    metric_inputs = replace(
        metric_inputs,
        detector=compute_detector_statistics(
            recording, matches, settings.specification, spill_store if needs_ap else None
        ),
        subsets={**metric_inputs.subsets, **held_out.subset_scorer.score_detector(matches, spill_store)},
    )
    return RecordingScore(
        metric_inputs=metric_inputs,
        false_confirmations=held_out.count_false_confirmations(log),
        brier_sums=_compute_brier_sums(held_out, log) if tracker.design.has_probability else None,
        curve=_trace_operating_curve(sample, tracker) if sample else [],
        margin_coverage=measure_coverage(recording, log.get_confirmed_boxes(), tracker.box_margins),
    )


def aggregate_scores(scores: Sequence[RecordingScore], checker: RequirementChecker) -> HeldOutScores:
    """Pool `scores`, and check the requirements of `checker`."""
    metric_inputs = [score.metric_inputs for score in scores]
    score_bins = reduce(add, (inputs.detector.by_score for inputs in metric_inputs if inputs.detector))
    brier_sums = [score.brier_sums for score in scores if score.brier_sums]
    row_count = sum(sums.row_count for sums in brier_sums)
    results = [checker.check_requirement(requirement, metric_inputs) for requirement in checker.requirements]
    inputs_by_offset = zip(*(score.curve for score in scores if score.curve), strict=True)
    return HeldOutScores(
        **vars(MotCounts.sum([inputs.counts for inputs in metric_inputs]).compute_scores()),
        requirements=results,
        false_tracks_per_hour=_estimate_value("false_tracks_per_hour", metric_inputs),
        hazard_share=_estimate_value("hazard_share", metric_inputs),
        false_alert_share=_estimate_value("false_alert_share", metric_inputs),
        false_confirmations=ErrorRate.sum([score.false_confirmations for score in scores]),
        dece=score_bins.compute_dece().value if score_bins.counts.sum() else None,
        reliability=score_bins.compute_reliability(),
        existence_brier=sum(sums.existence for sums in brier_sums) / row_count if row_count else None,
        raw_score_brier=sum(sums.raw_score for sums in brier_sums) / row_count if row_count else None,
        curve=[
            CurvePoint(_estimate_value("miss_rate", inputs), _estimate_value("false_tracks_per_hour", inputs))
            for inputs in inputs_by_offset
        ],
        margin_coverage=[score.margin_coverage for score in scores if score.margin_coverage],
    )


def _estimate_value(metric: str, metric_inputs: Sequence[MetricInputs]) -> float | None:
    return estimate_metric(metric, metric_inputs, MetricContext(0)).value


def _compute_brier_sums(held_out: TuningRecording, log: TrackLog) -> BrierSums:
    is_evaluated, is_real = held_out.compute_row_masks(log)
    # A row without a detection has the index -1, which selects the appended element.
    row_mask = is_evaluated & (np.append(held_out.object_indices, IGNORED)[log.detection_index] != IGNORED)
    existence = log.boxes.score[row_mask]
    raw_scores = held_out.recording.detections.score[log.detection_index[row_mask]]
    return BrierSums(
        row_count=int(row_mask.sum()),
        existence=float(((existence - is_real[row_mask]) ** 2).sum()),
        raw_score=float(((raw_scores - is_real[row_mask]) ** 2).sum()),
    )


def _trace_operating_curve(sample: TuningRecording, tracker: Tracker) -> list[MetricInputs]:
    """Return the metric inputs of `tracker` on `sample` at each of THRESHOLD_OFFSETS."""
    settings = tracker.settings
    curve = []
    for offset in THRESHOLD_OFFSETS:
        confirm_hits = min(max(settings.confirm_hits - round(2 * offset), 1), settings.confirm_frames)
        update = {"hit_bonus": settings.hit_bonus + offset, "confirm_hits": confirm_hits}
        variant = Tracker(tracker.design.name, tracker.fitted, settings.model_copy(update=update))
        curve.append(sample.compute_metric_inputs(variant, sample.run_tracker(variant)))
    return curve
