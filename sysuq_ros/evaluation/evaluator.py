"""The evaluator: load, infer, fit, score and aggregate, for every kind of input.

Without labels it reports how stable the detector is. With labels it scores the detector, and with track ids also the
trackers.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import reduce
from operator import add

from sysuq_ros.core.errors import InputError
from sysuq_ros.core.progress import ProgressCallback, ignore_progress
from sysuq_ros.datasets.dataset import Dataset
from sysuq_ros.datasets.loading import LabelPolicy
from sysuq_ros.evaluation.aggregation import aggregate_results
from sysuq_ros.evaluation.cross_validation import (
    CrossValidation,
    TrackerSchedule,
    cross_validate_trackers,
    load_tracker,
)
from sysuq_ros.evaluation.details import collect_details
from sysuq_ros.evaluation.detector_results import Recalibration, cross_validate_score_maps
from sysuq_ros.evaluation.evidence import Evidence
from sysuq_ros.evaluation.label_budget import estimate_label_budget
from sysuq_ros.evaluation.monitor_replay import get_feature_level
from sysuq_ros.evaluation.recording_matches import MatchCache
from sysuq_ros.evaluation.requirement_checks import resolve_requirements
from sysuq_ros.evaluation.requirements import Requirement
from sysuq_ros.evaluation.results import EvaluationResults
from sysuq_ros.evaluation.scoring import RecordingResult, Scorer
from sysuq_ros.evaluation.settings import EvaluationSettings
from sysuq_ros.evaluation.stress_probe import MAX_UNLABELLED_FRAME_COUNT, StressTarget
from sysuq_ros.evaluation.stress_search import run_stress_test
from sysuq_ros.evaluation.subset_scoring import validate_filters
from sysuq_ros.evaluation.trackers import BuiltInTracker, CommandTracker, RecordedTracker, TrackerAdapter
from sysuq_ros.inference.origins import Origins
from sysuq_ros.inference.outputs import FeatureLevel
from sysuq_ros.metrics.mot import MotCounts, count_mot_events
from sysuq_ros.monitor.calibration import Calibration
from sysuq_ros.monitor.monitor import Monitor
from sysuq_ros.perturbations.perturbation_type import PerturbationType
from sysuq_ros.perturbations.registry import list_perturbation_types
from sysuq_ros.perturbations.schedule import PerturbationChain
from sysuq_ros.tracking.tracker import Tracker
from sysuq_ros.tracking.tracker_types import TRACKER_TYPES

STRESS_PASS_COUNT = 3  # passes over the frames that the search for one breaking point takes, approximately


@dataclass(frozen=True)
class EvaluationPlan:
    """The validated inputs, and the work that they allow."""

    settings: EvaluationSettings  # with the default title for this kind of input
    dataset: Dataset
    calibration: Calibration | None
    has_tracking: bool
    requirements: list[Requirement]
    feature_level: FeatureLevel
    sweep_chains: list[PerturbationChain]
    stress_perturbations: Sequence[PerturbationType]


def run_evaluation(settings: EvaluationSettings, progress: ProgressCallback = ignore_progress) -> EvaluationResults:
    """Evaluate the recordings of `settings`. At most one recording's boxes are in memory at a time."""
    # Load
    plan = _load_inputs(settings, progress)
    settings, dataset, calibration = plan.settings, plan.dataset, plan.calibration

    # Infer. The sanity checks precede the sweep, which takes ten times as long.
    dataset.infer(feature_level=plan.feature_level)
    evidence = Evidence.from_dataset(dataset) if dataset.has_labels else None
    dataset.infer(plan.sweep_chains)

    # Fit
    match_cache = MatchCache(settings.match_iou)
    cross_validation = cross_validate_trackers(dataset, settings, match_cache, evidence) if plan.has_tracking else None
    provenance_warnings = _validate_provenance(plan, cross_validation)

    # Score
    trackers = _create_trackers(plan, cross_validation) if cross_validation else []
    scorer = Scorer(settings, dataset, trackers, Monitor(calibration) if calibration else None, match_cache, evidence)
    advance = progress("Tracking" if trackers else "Scoring", len(dataset) * len(dataset.perturbation_chains))
    by_name = {metadata.name: scorer.score_recording(index, advance) for index, metadata in enumerate(dataset.metadata)}
    recording_results = list(by_name.values())

    # Aggregate
    results = aggregate_results(
        settings, dataset, plan.requirements, cross_validation, by_name, evidence, provenance_warnings
    )

    # These steps depend on the aggregate, and return to the recordings only where it calls for them.
    if evidence:
        results = replace(results, recalibration=_score_recalibration(results, dataset, evidence, recording_results))
        budget = estimate_label_budget(
            results.requirements, dataset.metadata, match_cache.by_recording, evidence.groups
        )
        results = replace(results, label_budget=budget)
    targets = _select_stress_targets(plan, results)
    results = replace(results, stress=run_stress_test(plan.stress_perturbations, targets, settings, dataset, scorer))
    details = collect_details(results, dataset, scorer, recording_results, plan.stress_perturbations)
    return replace(results, details=details)


def estimate_evaluation(settings: EvaluationSettings, progress: ProgressCallback) -> str:
    """Validate the inputs, and describe the inferences, time and disk space that `run_evaluation` would need."""
    plan = _load_inputs(settings, progress)
    dataset = plan.dataset
    frame_count = sum(len(metadata.stamps_ns) for metadata in dataset.metadata)
    summary = f"The inputs are valid: {len(dataset)} recordings, {frame_count:,} frames."
    if dataset.model is None:
        return f"{summary} No model needs to run."
    estimate = dataset.estimate_inference(plan.sweep_chains, get_feature_level(dataset, plan.calibration))
    lines = [
        summary,
        f"{estimate.inference_count:,} inferences are not in the cache. They would take about "
        f"{timedelta(seconds=round(estimate.duration_s))} on this machine, "
        f"and {estimate.cache_bytes / 1e6:,.1f} MB in {settings.cache.root}.",
    ]
    if plan.stress_perturbations:
        if not (dataset.has_labels or plan.calibration):
            frame_count = min(frame_count, MAX_UNLABELLED_FRAME_COUNT)
        inference_count = STRESS_PASS_COUNT * len(plan.stress_perturbations) * frame_count
        lines.append(f"The stress test adds about {inference_count:,} inferences.")
    return "\n".join(lines)


def _load_inputs(settings: EvaluationSettings, progress: ProgressCallback) -> EvaluationPlan:
    """Open the inputs, and reject everything that can be rejected before the first inference."""
    _validate_tracker_names(settings)
    calibration, origins = _load_model_files(settings)
    dataset = Dataset.open(settings, progress, LabelPolicy.ALL_OR_NONE, origins=origins)
    _validate_options(settings, dataset)
    validate_filters(settings, dataset)
    feature_level = get_feature_level(dataset, calibration)
    has_sweep = settings.robustness.sweep
    if not dataset.has_labels:
        return EvaluationPlan(
            settings=settings.with_default_title("Detector check without labels"),
            dataset=dataset,
            calibration=calibration,
            has_tracking=False,
            requirements=[],
            feature_level=max(feature_level, FeatureLevel.IMAGE_SUMMARIES),
            sweep_chains=[],
            # A sample of the frames suffices without labels, so every perturbation is affordable.
            stress_perturbations=settings.stress or (list_perturbation_types() if has_sweep else ()),
        )
    has_tracking = dataset.get_untrackable_reason() is None
    recorded_trackers = dataset.get_recorded_tracker_names()
    return EvaluationPlan(
        settings=settings if has_tracking else settings.with_default_title("Detector evaluation"),
        dataset=dataset,
        calibration=calibration,
        has_tracking=has_tracking,
        requirements=resolve_requirements(
            settings.requirements,
            settings.robustness.thresholds,
            has_tracking=has_tracking,
            has_zone=dataset.has_zone,
            class_names=dataset.get_object_classes(),
            tracker_names=[*settings.designs, *settings.fitted, *recorded_trackers, *settings.tracker_commands],
        ),
        feature_level=feature_level,
        sweep_chains=settings.robustness.build_perturbation_chains() if has_sweep else [],
        stress_perturbations=settings.stress,
    )


def _validate_tracker_names(settings: EvaluationSettings) -> None:
    recorded = {name for entry in settings.recordings for name in settings.get_reader_settings(entry).tracks}
    for name in (*recorded, *settings.tracker_commands):
        if name.lower() in (*TRACKER_TYPES, *settings.fitted) or (
            name in recorded and name in settings.tracker_commands
        ):
            raise InputError(f"the tracker name '{name}' is already in use: choose another name")


def _load_model_files(settings: EvaluationSettings) -> tuple[Calibration | None, Origins]:
    """Return the calibration, and the origins of it and of the fitted trackers, which the model must match."""
    origins = {
        str(path): fitted.origin
        for name, path in settings.fitted.items()
        if (fitted := load_tracker(name, settings).fitted)
    }
    if settings.calibration is None:
        return None, origins
    calibration = Calibration.load(settings.calibration)
    if calibration.task != "detector" or not settings.detector.model:
        raise InputError("`calibration=` requires a detector's calibration, and that detector as `model=`: give both")
    return calibration, origins | {str(settings.calibration): calibration.origin}


def _validate_options(settings: EvaluationSettings, dataset: Dataset) -> None:
    """Reject an option that needs a model, labels, track ids or images which the dataset lacks."""
    if settings.stress and dataset.model is None and not settings.robustness.sweep:
        raise InputError("`perturbation=` requires a detector to run on the perturbed images: give `model=`")
    tracking_options: dict[str, object] = {
        "`tracks=`": dataset.get_recorded_tracker_names(),
        "tracker_commands": settings.tracker_commands,
        "`fitted=`": settings.fitted,
        "`clip=`": settings.clip,
    }
    if not dataset.has_labels:
        for option, value in {"`require=`": settings.requirements, **tracking_options}.items():
            if value:
                raise InputError(
                    f"{option} requires labels, and {dataset.metadata[0].path} has no ground truth: "
                    "name its topic with `ground_truth=`, or give a file with `labels=`"
                )
    elif reason := dataset.get_untrackable_reason():
        requirements = {str(item): not item.definition.is_detector_metric for item in settings.requirements}
        for option, value in {**tracking_options, "`calibration=`": settings.calibration, **requirements}.items():
            if value:
                raise InputError(f"{option} requires tracking, and {reason}")
    if settings.clip and settings.clip not in (metadata.name for metadata in dataset.metadata if metadata.images):
        raise InputError(
            f"`clip=` '{settings.clip}' is not a recording with images: give the name of one, without its directory"
        )


def _validate_provenance(plan: EvaluationPlan, cross_validation: CrossValidation | None) -> list[str]:
    """Return warnings on how the dataset differs from what the fitted trackers and the calibration were made for."""
    trackers = cross_validation.trackers.values() if cross_validation else ()
    warnings = [warning for tracker in trackers for warning in tracker.warnings]
    if plan.calibration:
        warnings += plan.dataset.validate_provenance(plan.calibration.origin, "the monitor's calibration")
    return warnings


def _create_trackers(plan: EvaluationPlan, cross_validation: CrossValidation) -> list[TrackerAdapter]:
    settings = plan.settings
    return [
        *(BuiltInTracker(name, tracker) for name, tracker in cross_validation.trackers.items()),
        *map(RecordedTracker, plan.dataset.get_recorded_tracker_names()),
        *(
            CommandTracker(name, command, settings.command_folder, settings.command_timeout)
            for name, command in settings.tracker_commands.items()
        ),
    ]


def _score_recalibration(
    results: EvaluationResults, dataset: Dataset, evidence: Evidence, recording_results: Sequence[RecordingResult]
) -> Recalibration | None:
    """Return the held-out effect of a score map, or None if it would hardly reduce D-ECE."""
    fold_indices = evidence.get_fold_indices()
    halves_by_fold = defaultdict(list)
    for fold, result in zip(fold_indices, recording_results, strict=True):
        assert result.error_analysis
        halves_by_fold[fold].append(result.error_analysis.half_histograms)
    histograms = [
        (reduce(add, (first for first, _ in halves)), reduce(add, (second for _, second in halves)))
        for _, halves in sorted(halves_by_fold.items())
    ]
    if not (results.detector and (recalibrated := cross_validate_score_maps(histograms, results.detector.dece))):
        return None
    dece, score_maps = recalibrated
    if not results.has_tracking or len(dataset) == 1:
        return Recalibration(dece, None)
    schedule = TrackerSchedule([Tracker("naive", settings=results.settings.tracker)], [0])

    def count_events(index: int) -> MotCounts:
        recording = dataset.load_recording(index)
        detections = score_maps[fold_indices[index] % len(score_maps)].apply(recording.detections)
        confirmed = schedule.get_confirmed_boxes(detections, recording)
        return count_mot_events(confirmed, recording.truth, recording.labelled_mask, results.settings.match_iou)

    return Recalibration(dece, MotCounts.sum(list(map(count_events, range(len(dataset))))).compute_scores())


def _select_stress_targets(plan: EvaluationPlan, results: EvaluationResults) -> list[StressTarget]:
    """Pair each checked requirement with the tracker to run on perturbed images.

    Recorded tracks cannot be recomputed, so a built-in tracker replaces them.
    """
    requirements = {(item.name, item.sign, item.limit): item for item in plan.requirements}
    recorded_trackers = plan.dataset.get_recorded_tracker_names()
    targets = (
        StressTarget(
            requirements[result.name, result.sign, result.limit],
            results.displayed_tracker if result.tracker in recorded_trackers else result.tracker,
        )
        for result in results.requirements
    )
    return list(dict.fromkeys(targets))
