"""Create a tracker's contract from labelled recordings (`sysuq spec`), and check others against it (`sysuq check`)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from sysuq_ros.analysis.contract import Contract
from sysuq_ros.analysis.failure_probability import ProbabilityBounds, Specification
from sysuq_ros.analysis.tracker_contract import (
    ObjectObservations,
    TrackSystem,
    build_object_observations,
    build_risk_table,
    concatenate_observations,
    evaluate_object_specification,
)
from sysuq_ros.conformal.probabilities import convert_to_distributions
from sysuq_ros.conformal.sets import PredictionSets
from sysuq_ros.core.arrays import FloatArray
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.progress import ProgressCallback
from sysuq_ros.core.settings import validate_settings
from sysuq_ros.datasets.dataset import Dataset, load_tracking_dataset
from sysuq_ros.datasets.grouping.groups import describe_joined_groups
from sysuq_ros.datasets.loading import LabelPolicy
from sysuq_ros.datasets.settings import DatasetSettings
from sysuq_ros.evaluation.cross_validation import TrackerSchedule, cross_validate_trackers, fit_tracker
from sysuq_ros.evaluation.evidence import Evidence
from sysuq_ros.evaluation.settings import SpecificationSettings, TrackingRunSettings
from sysuq_ros.inference.origins import adopt_preprocessing, read_origins
from sysuq_ros.metrics.confidence_intervals import Verdict
from sysuq_ros.metrics.matching import IGNORED, TrackOverlaps, match_detections
from sysuq_ros.metrics.object_coverage import compute_object_coverage
from sysuq_ros.recordings.recording import Recording
from sysuq_ros.tracking.tracker_types import TRACKER_TYPES


class TrackerSpecification(NamedTuple):
    result: Specification
    contract: Contract
    warnings: list[str]


@dataclass(frozen=True)
class TrackerCheck:
    verdict: Verdict  # always "undecided" without labels
    probability: float | None  # measured with labels, and otherwise predicted by the contract's table
    measured: ProbabilityBounds | None
    more_units: int | None  # the estimated number of additional recordings that would decide the verdict


def specify_tracker(
    settings: TrackingRunSettings,
    tracker_type: str,
    level: str,
    limits: SpecificationSettings,
    progress: ProgressCallback,
) -> TrackerSpecification:
    """Evaluate the specification of `tracker_type` with the uncertainty level `level`, and create its contract.

    For a tracker that needs fitting, the table is cross-validated, and the contract stores the fit on all recordings.
    """
    system_fields = {
        "design": tracker_type,
        "level": level,
        "settings": settings.tracker,
        "match_iou": settings.match_iou,
        "confidence_bin": limits.confidence_bin,
        "box_bin": limits.box_bin,
    }
    system = validate_settings(TrackSystem, system_fields, "")
    if not TRACKER_TYPES[system.design].has_probability:
        raise InputError(
            f"the {system.design} tracker has no existence probability, so it has no cost: choose another `tracker=`"
        )
    dataset = load_tracking_dataset(settings, progress, origins=read_origins([settings.fitted.get(system.design)]))
    evidence = Evidence.from_dataset(dataset)
    design_settings = settings.model_copy(update={"designs": (system.design,)})
    tracker = cross_validate_trackers(dataset, design_settings, evidence=evidence).trackers[system.design]
    fitted = tracker.schedules[0].trackers[0].fitted
    if tracker.design.trainer and system.design not in settings.fitted:
        fitted = fit_tracker(system.design, dataset, settings)
    sets = _calibrate_prediction_sets(dataset, settings.match_iou) if system.level == "mean_set_size" else None
    system = system.model_copy(update={"recordings": dataset.provenance.recordings, "fitted": fitted, "sets": sets})

    observations = _collect_observations(system, dataset, evidence, tracker.schedules)
    contract = Contract.from_observations(
        concatenate_observations(observations),
        limits.threshold,
        limits.alpha,
        limits.confidence,
        columns=(system.level,),
        widths=(limits.bin_width,),
        p_z=None,
        system=system.model_dump(mode="json"),
    )
    warnings = [*evidence.collect_warnings(), *describe_joined_groups(evidence.groups), *tracker.warnings]
    return TrackerSpecification(_evaluate_contract_limits(observations, contract, evidence), contract, warnings)


def check_tracker(
    settings: DatasetSettings, contract: Contract, progress: ProgressCallback
) -> tuple[TrackerCheck, list[str]]:
    """Run the tracker of `contract`, and return the check of its threshold and alpha, and the warnings.

    The contract's table is used only for recordings without labels.
    """
    system = TrackSystem.from_contract(contract)
    label_policy = LabelPolicy.REQUIRED if system.level == "dece" else LabelPolicy.ALL_OR_NONE
    # A contract may be checked on another model, which then keeps the preprocessing that its tracker was fitted with.
    origins = {"the contract's tracker": system.fitted.origin} if system.fitted else {}
    settings = settings.model_copy(update={"detector": adopt_preprocessing(settings.detector, origins)})
    dataset = load_tracking_dataset(settings, progress, label_policy)
    evidence = Evidence.from_dataset(dataset)
    if system.fitted:
        names = evidence.find_training_recordings(system.fitted.origin)
        evidence.exclude_from_pass(names, "the contract's tracker was fitted on these frames")
    warnings = [*evidence.collect_warnings(), *describe_joined_groups(evidence.groups)] + [
        f"{metadata.name}: the contract was made on this recording, so it is not an independent test"
        for metadata in dataset.metadata
        if any(map(metadata.get_extent().overlaps, system.recordings.values()))
    ]
    schedule = TrackerSchedule([system.create_tracker()], [0])
    recordings = dataset.iter_recordings()
    if not dataset.metadata[0].labelled_mask.any():
        levels = np.concatenate([compute_confirmed_levels(system, recording, schedule) for recording in recordings])
        table = build_risk_table(contract)
        return TrackerCheck("undecided", table.compute_risk(table.get_failure_rates(levels)), None, None), warnings
    observations = _collect_observations(system, dataset, evidence, [schedule] * len(dataset))
    result = _evaluate_contract_limits(observations, contract, evidence)
    return TrackerCheck(result.verdict, result.probability, result.get_bounds(), result.more_units), warnings


def compute_object_observations(
    system: TrackSystem, recording: Recording, schedule: TrackerSchedule
) -> ObjectObservations:
    """Track a labelled `recording`, and return the cost and the level of each object and false track."""
    log = schedule.run(recording.detections, recording)
    matched_ids = match_detections(recording.detections, recording.truth, recording.labelled_mask, system.match_iou)
    coverage = compute_object_coverage(
        TrackOverlaps.from_boxes(log.get_confirmed_boxes(), recording.truth, recording.labelled_mask, system.match_iou)
    )
    return build_object_observations(coverage, log, recording.detections, matched_ids, system.make_level_function())


def compute_confirmed_levels(system: TrackSystem, recording: Recording, schedule: TrackerSchedule) -> FloatArray:
    """Track `recording`, and return the label-free level of each tracklet that was confirmed, as onboard."""
    log = schedule.run(recording.detections, recording)
    row_mask = np.isin(log.boxes.id, log.boxes.id[log.confirmed]) & (log.detection_index >= 0)
    tracklet_ids, tracklet_indices = np.unique(log.boxes.id[row_mask], return_inverse=True)
    detections = recording.detections[log.detection_index[row_mask]]
    return system.make_level_function()(detections, np.zeros(len(detections)), tracklet_indices, len(tracklet_ids))


def _collect_observations(
    system: TrackSystem, dataset: Dataset, evidence: Evidence, schedules: Sequence[TrackerSchedule]
) -> list[ObjectObservations]:
    """Return each recording's observations, with one recording in memory at a time."""
    return [
        replace(
            compute_object_observations(system, dataset.load_recording(index), schedule), unit=evidence.get_unit(index)
        )
        for index, schedule in enumerate(schedules)
    ]


def _evaluate_contract_limits(
    observations: Sequence[ObjectObservations], contract: Contract, evidence: Evidence
) -> Specification:
    result = evaluate_object_specification(
        observations, contract.threshold, contract.alpha, contract.widths[0], contract.confidence
    )
    verdict = evidence.compute_verdict([result.verdict])
    return replace(result, verdict=verdict, assured_shift=result.assured_shift if verdict == "holds" else None)


def _calibrate_prediction_sets(dataset: Dataset, match_iou: float) -> PredictionSets:
    """Calibrate sets over object and background. The quantile needs every score, so all recordings are pooled."""
    scores = []
    is_background = []
    for recording in dataset.iter_recordings():
        matched_ids = match_detections(recording.detections, recording.truth, recording.labelled_mask, match_iou)
        is_evaluated = matched_ids != IGNORED
        scores.append(recording.detections.score[is_evaluated])
        is_background.append(matched_ids[is_evaluated] < 0)
    return PredictionSets.calibrate(convert_to_distributions(np.concatenate(scores)), np.concatenate(is_background))
