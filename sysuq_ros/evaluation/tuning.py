"""`sysuq tune`: score each fold of recordings with a tracker that was tuned without it, then tune on all of them.

tuning_fit.py fits one tracker, with the search in tuning_search.py. tuning_results.py scores the held-out recordings.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sysuq_ros.core.arrays import IntArray
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.progress import ProgressCallback, ignore_progress
from sysuq_ros.core.spill import SpillStore
from sysuq_ros.datasets.dataset import Dataset
from sysuq_ros.datasets.grouping.groups import describe_joined_groups
from sysuq_ros.evaluation.cross_validation import describe_training_data
from sysuq_ros.evaluation.evidence import Evidence
from sysuq_ros.evaluation.requirement_checks import (
    RequirementChecker,
    RequirementResult,
    resolve_requirements,
)
from sysuq_ros.evaluation.requirements import Requirement
from sysuq_ros.evaluation.run_metadata import RunMetadata
from sysuq_ros.evaluation.settings import TuningSettings
from sysuq_ros.evaluation.subset_scoring import validate_filters
from sysuq_ros.evaluation.tuning_fit import (
    Tuner,
    TuningFit,
    TuningRecording,
    build_confirmation_requirement,
    estimate_false_confirmation_rate,
)
from sysuq_ros.evaluation.tuning_results import RecordingScore, TuningResults, aggregate_scores, score_recording
from sysuq_ros.metrics.confidence_intervals import Verdict, combine_verdicts
from sysuq_ros.metrics.score_map_fitting import ScoreHistogram
from sysuq_ros.recordings.recording import Recording
from sysuq_ros.tracking.fitted_tracker import TUNED, FittedTracker
from sysuq_ros.tracking.tracker import Tracker

FOLD_COUNT = 5
# Every trial reruns the tracker, so the search uses a sample of a large dataset. The score map and the verdict use all.
MAX_SAMPLED_RECORDING_COUNT = 24
MAX_SAMPLED_BOX_COUNT = 60_000
MAX_HAZARD_INCREASE = 0.02  # in the fraction of occupied time that is reported as clear


class _CrossValidation(NamedTuple):
    final_fit: TuningFit  # on all recordings
    before: list[RecordingScore]
    after: list[RecordingScore]
    final: list[RecordingScore]  # of `final_fit`, on the recordings that it was tuned on


class _Partition:
    """What cross-validation holds out: groups of recordings, or the blocks of a single recording."""

    def __init__(self, dataset: Dataset, evidence: Evidence, settings: TuningSettings) -> None:
        self._dataset = dataset
        self._evidence = evidence
        self._settings = settings
        self.group_indices = evidence.get_fold_indices()
        if len(dataset) == 1:  # the blocks share the labelled frames equally
            labelled_mask = dataset.metadata[0].labelled_mask
            if (labelled_count := int(labelled_mask.sum())) < 2:
                raise InputError("tuning needs more than one labelled frame: label more frames, or add recordings")
            self.group_indices = np.arange(min(FOLD_COUNT, labelled_count))
            self._frame_blocks = (labelled_mask.cumsum() - 1).clip(0) * len(self) // labelled_count

    def __len__(self) -> int:
        return len(self.group_indices)

    def load(self, index: int) -> TuningRecording:
        if len(self._dataset) > 1:
            return TuningRecording(self._dataset.load_recording(index), self._settings, self._evidence.get_unit(index))
        block = self._dataset.load_recording(0).select_frames(self._frame_blocks == index)
        return TuningRecording(block, self._settings, self._evidence.get_unit(0))


def run_tuning(settings: TuningSettings, progress: ProgressCallback = ignore_progress) -> TuningResults:
    """Return the tuned tracker, with the cross-validated scores before and after tuning."""
    dataset = Dataset.open(settings, progress)
    if reason := dataset.get_untrackable_reason():
        raise InputError(f"tuning needs tracking, and {reason}")
    validate_filters(settings, dataset)
    requirements = resolve_requirements(
        settings.requirements,
        settings.robustness.thresholds,
        has_tracking=True,
        has_zone=dataset.has_zone,
        class_names=dataset.get_object_classes(),
        tracker_names=[TUNED],
    )
    dataset.infer()
    dataset.validate_raw_scores()
    evidence = Evidence.from_dataset(dataset)
    validation = _cross_validate(_Partition(dataset, evidence, settings), settings, requirements, progress)

    specification = settings.specification
    checker = RequirementChecker(requirements, TUNED, specification.threshold, 1 - specification.confidence)
    before = aggregate_scores(validation.before, checker)
    after = aggregate_scores(validation.after, checker)
    final = aggregate_scores(validation.final, checker)
    results = list(map(widen_to_final_tracker, requirements, after.requirements, final.requirements))
    if requirement := build_confirmation_requirement(settings.tracker):
        held_out_result, final_result = (
            _check_false_confirmations(requirement, scores, checker) for scores in (validation.after, validation.final)
        )
        results.append(widen_to_final_tracker(requirement, held_out_result, final_result))

    fitted = _bind_to_detector(validation.final_fit.tracker, dataset)
    hazard_increase = (after.hazard_share or 0) - (before.hazard_share or 0)
    has_hazard_limit = any(item.metric == "hazard_share" and not item.where for item in requirements)
    needs_hazard_limit = (hazard_increase > MAX_HAZARD_INCREASE or fitted.alerts_alone) and not has_hazard_limit
    verdict = evidence.compute_verdict(result.verdict for result in results)
    return TuningResults(
        fitted=fitted,
        found=validation.final_fit.is_feasible,
        verdict=combine_verdicts([verdict, "undecided"]) if needs_hazard_limit else verdict,
        needs_hazard_limit=needs_hazard_limit,
        requirements=results,
        before=before,
        after=after,
        recordings=[metadata.name for metadata in dataset.metadata],
        provenance=RunMetadata.from_dataset(dataset),
        groups=evidence.groups,
        input_warnings=evidence.input_warnings,
        warnings=[
            *describe_joined_groups(evidence.groups),
            *(warning for warning in dataset.collect_warnings() if warning not in evidence.input_warnings),
        ],
        settings=settings,
        input_files=dataset.get_input_files(),
    )


def _cross_validate(
    partition: _Partition, settings: TuningSettings, requirements: Sequence[Requirement], progress: ProgressCallback
) -> _CrossValidation:
    indices = range(len(partition))
    sampled_indices = select_sampled_indices(partition.group_indices)
    sample_count = len(sampled_indices)
    histograms = []
    samples = {}
    for index in indices:
        unit = partition.load(index)
        histograms.append(ScoreHistogram.from_detections(unit.recording.detections, unit.object_indices))
        if index in sampled_indices:
            segment = _select_central_segment(unit.recording, MAX_SAMPLED_BOX_COUNT // sample_count)
            samples[index] = TuningRecording(segment, settings, unit.unit)

    folds = assign_folds(partition.group_indices, sampled_indices)
    tuner = Tuner(settings, requirements, progress("Searching", (len(folds) + 1) * settings.trials))

    def fit_excluding(held_out_indices: Collection[int]) -> TuningFit:
        return tuner.fit(
            [sample for index, sample in samples.items() if index not in held_out_indices],
            [histogram for index, histogram in enumerate(histograms) if index not in held_out_indices],
        )

    spill_store = SpillStore()
    before = {}
    after = {}
    for fold in folds:
        fitted = fit_excluding(fold).tracker
        for index in fold:
            unit, sample = partition.load(index), samples.get(index)
            before[index] = score_recording(unit, sample, Tracker("naive", settings=settings.tracker), spill_store)
            after[index] = score_recording(unit, sample, Tracker(fitted=fitted), spill_store)
    final_fit = fit_excluding(())
    final_tracker = Tracker(fitted=final_fit.tracker)
    final = [score_recording(partition.load(index), None, final_tracker, spill_store) for index in indices]
    return _CrossValidation(final_fit, [before[index] for index in indices], [after[index] for index in indices], final)


def widen_to_final_tracker(
    requirement: Requirement, held_out: RequirementResult, final: RequirementResult
) -> RequirementResult:
    """Return `held_out` with an interval that applies to the saved tracker, and the verdict that follows.

    `held_out` describes the trackers of the folds, and the saved tracker is another one. `final` describes that one,
    but optimistically, on the recordings that it was tuned on. So the worse side takes the worse of both bounds, and
    the better side moves halfway towards a better `final`, on the log scale of the distance from a perfect value.
    """
    is_higher_better = requirement.definition.higher_is_better
    perfect_value = float(is_higher_better)
    better_bound = held_out.interval[1 if is_higher_better else 0]
    if better_bound is not None and held_out.measured is not None and final.measured is not None:
        held_out_error, final_error = abs(held_out.measured - perfect_value), abs(final.measured - perfect_value)
        if final_error < held_out_error:
            better_bound = perfect_value + (better_bound - perfect_value) * (final_error / held_out_error) ** 0.5
    bound = None
    if held_out.bound is not None and final.bound is not None:
        bound = (min if is_higher_better else max)(held_out.bound, final.bound)
    verdict: Verdict = "undecided"
    if held_out.verdict == final.verdict == "holds":
        verdict = "holds"
    elif held_out.verdict == "fails" and better_bound is not None and not requirement.is_met_by(better_bound):
        verdict = "fails"
    required_counts = [result.recordings_to_decide for result in (held_out, final) if result.verdict == "undecided"]
    is_decidable = verdict == "undecided" and all(required_counts)
    return replace(
        held_out,
        bound=bound,
        interval=(bound, better_bound) if is_higher_better else (better_bound, bound),
        verdict=verdict,
        recordings_to_decide=max(filter(None, required_counts), default=None) if is_decidable else None,
    )


def select_sampled_indices(group_indices: IntArray) -> list[int]:
    """Select recordings for the search, evenly spaced, and from as many groups as possible."""
    _, first_indices = np.unique(group_indices, return_index=True)
    selected: list[int] = []
    for candidates in (np.sort(first_indices), np.delete(np.arange(len(group_indices)), first_indices)):
        count = min(len(candidates), MAX_SAMPLED_RECORDING_COUNT - len(selected))
        selected += candidates[np.linspace(0, len(candidates) - 1, count).round().astype(int)].tolist()
    return sorted(selected)


def assign_folds(group_indices: IntArray, sampled_indices: Sequence[int]) -> list[list[int]]:
    """Return the recordings of each fold, which holds whole groups.

    The groups of `sampled_indices` are assigned first, so that every search has some of them.
    """
    groups = list(dict.fromkeys([*group_indices[list(sampled_indices)], *group_indices]))
    return [
        np.flatnonzero(np.isin(group_indices, groups[fold_index::FOLD_COUNT])).tolist()
        for fold_index in range(min(FOLD_COUNT, len(groups)))
    ]


def _select_central_segment(recording: Recording, max_box_count: int) -> Recording:
    """Return the frames around the median labelled frame that have about `max_box_count` detections and labels."""
    frame_count = len(recording.stamps_ns)
    cumulative_counts = (
        recording.detections.get_frame_offsets(frame_count)[1:] + recording.truth.get_frame_offsets(frame_count)[1:]
    )
    if cumulative_counts[-1] <= max_box_count:
        return recording
    labelled_indices = np.flatnonzero(recording.labelled_mask)
    central_count = cumulative_counts[labelled_indices[len(labelled_indices) // 2]]
    return recording.select_frames(np.abs(cumulative_counts - central_count) <= max_box_count / 2)


def _check_false_confirmations(
    requirement: Requirement, scores: Sequence[RecordingScore], checker: RequirementChecker
) -> RequirementResult:
    estimate = estimate_false_confirmation_rate(
        [score.false_confirmations for score in scores], [score.metric_inputs.unit for score in scores]
    )
    result = checker.check_estimate(requirement, estimate, len(scores))
    return replace(result, name="false_confirmation", title="False confirmation rate", meaning="")


def _bind_to_detector(fitted: FittedTracker, dataset: Dataset) -> FittedTracker:
    """Add the dataset's provenance, and copy each label class's curve to the detector classes that map to it."""
    assert fitted.score_map
    label_curves = fitted.score_map.by_class
    detector_curves = {
        detector_class: label_curves[label_class.lower()]
        for detector_class, label_class in dataset.get_label_class_by_name().items()
        if label_class.lower() in label_curves
    }
    score_map = fitted.score_map.model_copy(update={"by_class": detector_curves | label_curves})
    return fitted.model_copy(update={"score_map": score_map, "origin": describe_training_data(dataset)})
