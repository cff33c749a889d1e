"""The fit stage: give each recording trackers that were fitted without its group."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from sysuq_ros.core.arrays import BoolArray, IntArray
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.core.chunks import concatenate_boxes, get_chunk_size
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.provenance import Provenance
from sysuq_ros.datasets.dataset import Dataset
from sysuq_ros.datasets.grouping.training import create_training_signatures
from sysuq_ros.evaluation.evidence import Evidence
from sysuq_ros.evaluation.recording_matches import MatchCache, match_boxes
from sysuq_ros.evaluation.settings import TrackingRunSettings
from sysuq_ros.metrics.track_costs import evaluate_tracks
from sysuq_ros.recordings.recording import Recording, RecordingMetadata
from sysuq_ros.tracking.fitted_tracker import TUNED, FittedTracker
from sysuq_ros.tracking.fitting import (
    NotFittableError,
    TrainingStatistics,
    extract_training_samples,
    fit_from_statistics,
)
from sysuq_ros.tracking.score_models import TrainingSamples
from sysuq_ros.tracking.settings import TrackerSettings
from sysuq_ros.tracking.track_log import TrackLog, drop_skipped_frames
from sysuq_ros.tracking.tracker import Tracker, replay_trackers
from sysuq_ros.tracking.tracker_types import TRACKER_TYPES, TrackerType

MAX_LISTED_RECORDINGS = 5  # in `fitted_on`; more are only counted


@dataclass(frozen=True)
class TrackerSchedule:
    """The trackers that run on one recording, each from its entry in `first_frames` on."""

    trackers: list[Tracker]
    first_frames: list[int]

    def run(self, detections: Boxes, metadata: RecordingMetadata) -> TrackLog:
        return TrackLog.concatenate(self.iter_segments(detections, metadata))

    def iter_segments(self, detections: Boxes, metadata: RecordingMetadata) -> Iterator[TrackLog]:
        """Yield the track log in consecutive segments. As onboard, frames that the detector skipped are not tracked."""
        skipped_mask = metadata.skipped_mask
        first_frames = [int((~skipped_mask[:first_frame]).sum()) for first_frame in self.first_frames]
        if not skipped_mask.any():
            return replay_trackers(self.trackers, first_frames, detections, metadata.times_s)
        # The log must index `detections`, which may hold boxes in skipped frames. A miss selects the appended -1.
        detection_rows = np.append(np.flatnonzero(~skipped_mask[detections.frame]), -1)
        detections = drop_skipped_frames(detections, skipped_mask)
        segments = replay_trackers(self.trackers, first_frames, detections, metadata.times_s[~skipped_mask])
        log = TrackLog.concatenate(segments).fill_skipped_frames(skipped_mask)
        return iter([replace(log, detection_index=detection_rows[log.detection_index])])

    def get_confirmed_boxes(self, detections: Boxes, metadata: RecordingMetadata) -> Boxes:
        """Return the confirmed tracks' boxes, without holding the whole track log in memory."""
        return concatenate_boxes(log.get_confirmed_boxes() for log in self.iter_segments(detections, metadata))


@dataclass(frozen=True)
class CrossValidatedTracker:
    design: TrackerType
    schedules: list[TrackerSchedule]  # one for each recording
    fitted_on: str | None = None  # a description of the training data
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class CrossValidation:
    trackers: dict[str, CrossValidatedTracker]
    unfitted: dict[str, str]  # the reason, for each tracker that could not be fitted


def cross_validate_trackers(
    dataset: Dataset,
    settings: TrackingRunSettings,
    match_cache: MatchCache | None = None,
    evidence: Evidence | None = None,
) -> CrossValidation:
    """Prepare each of `settings.designs`, and the tuned tracker if there is one, for every recording.

    A tracker that needs fitting is fitted leave-one-group-out, or on the other half of a single recording.
    """
    evidence = evidence or Evidence.from_dataset(dataset)
    designs = [TRACKER_TYPES[name] for name in dict.fromkeys(settings.designs)]
    designs_to_fit = [design for design in designs if design.trainer and design.name not in settings.fitted]
    fold_counts = _count_fold_samples(dataset, designs_to_fit, settings, match_cache) if designs_to_fit else []
    trackers = {}
    unfitted = {}
    for design in designs:
        if design not in designs_to_fit:
            trackers[design.name] = _schedule_fixed_tracker(design.name, dataset, settings, evidence)
            continue
        try:
            trackers[design.name] = _fit_folds(design, fold_counts, dataset.metadata, settings.tracker, evidence)
        except NotFittableError as error:
            unfitted[design.name] = str(error)
    if TUNED in settings.fitted:
        trackers[TUNED] = _schedule_fixed_tracker(TUNED, dataset, settings, evidence)
    if not trackers:
        raise InputError(next(iter(unfitted.values())))
    return CrossValidation(trackers, unfitted)


def fit_tracker(name: str, dataset: Dataset, settings: TrackingRunSettings) -> FittedTracker:
    """Fit the tracker type `name` on all recordings."""
    design = TRACKER_TYPES[name]
    counts = _count_samples(dataset.iter_recordings(), [design], settings, None)
    return fit_from_statistics(design, counts, settings.tracker, describe_training_data(dataset))


def describe_training_data(dataset: Dataset) -> Provenance:
    """Return the origin of a tracker that is fitted on `dataset`, with what recognises its recordings later."""
    return dataset.provenance.model_copy(update={"signatures": create_training_signatures(dataset)})


def load_tracker(name: str, settings: TrackingRunSettings) -> Tracker:
    """Create a tracker that needs no fitting or has a file in `settings.fitted`. A tuned one keeps its own settings."""
    if name != TUNED:
        return Tracker(name, settings.fitted.get(name), settings.tracker)
    fitted = FittedTracker.load(settings.fitted[name])
    if fitted.name != TUNED:
        raise InputError(
            f"{settings.fitted[name]} is from `sysuq fit`, not from `sysuq tune`: list it under {fitted.name} in fitted"
        )
    return Tracker(fitted=fitted)


def iter_training_samples(
    recording: Recording, settings: TrackingRunSettings, matched_ids: IntArray | None = None
) -> Iterator[TrainingSamples]:
    """Yield labelled track samples in chunks. `matched_ids` are those of the recording's detections, if known.

    The tracks come from the baseline tracker, whose existence test ignores scores and so does not bias the fit.
    """
    if matched_ids is None:
        matched_ids = match_boxes(recording, recording.detections, settings.match_iou).matched_ids
    if recording.skipped_mask.any():
        recording, matched_ids = _select_frames(recording, matched_ids, ~recording.skipped_mask)
    segments = replay_trackers(
        [Tracker("baseline", settings=settings.tracker)], [0], recording.detections, recording.times_s
    )
    log = TrackLog.concatenate(map(TrackLog.without_corners, segments))
    tracks = evaluate_tracks(log, matched_ids, recording.truth, recording.labelled_mask)
    chunk_count = len(log.boxes) // get_chunk_size() + 1
    for rows in np.array_split(np.arange(len(tracks.id)), chunk_count):
        yield extract_training_samples(
            log, recording.detections.score, tracks.id[rows], tracks.is_real[rows], settings.tracker
        )


def _select_frames(recording: Recording, matched_ids: IntArray, frame_mask: BoolArray) -> tuple[Recording, IntArray]:
    return recording.select_frames(frame_mask), matched_ids[frame_mask[recording.detections.frame]]


def _count_samples(
    recordings: Iterable[Recording],
    designs: Sequence[TrackerType],
    settings: TrackingRunSettings,
    match_cache: MatchCache | None,
) -> list[TrainingStatistics]:
    def count_recording(recording: Recording) -> TrainingStatistics:
        matched_ids = match_cache.get_matches(recording).matched_ids if match_cache else None
        return TrainingStatistics.from_samples(iter_training_samples(recording, settings, matched_ids), designs)

    return list(map(count_recording, recordings))  # a loop variable would keep the previous recording in memory


def _count_fold_samples(
    dataset: Dataset, designs: Sequence[TrackerType], settings: TrackingRunSettings, match_cache: MatchCache | None
) -> list[TrainingStatistics]:
    """Return the training counts of each recording, or of each half of the only one."""
    if len(dataset) > 1:
        return _count_samples(dataset.iter_recordings(), designs, settings, match_cache)
    recording = dataset.load_recording(0)
    matched_ids = (match_cache or MatchCache(settings.match_iou)).get_matches(recording).matched_ids

    def count_half(frame_mask: BoolArray) -> TrainingStatistics:
        half, half_matched_ids = _select_frames(recording, matched_ids, frame_mask)
        return TrainingStatistics.from_samples(iter_training_samples(half, settings, half_matched_ids), designs)

    first_half_mask = np.arange(len(recording.stamps_ns)) < _get_middle_labelled_frame(recording)
    return [count_half(first_half_mask), count_half(~first_half_mask)]


def _fit_folds(
    design: TrackerType,
    fold_counts: list[TrainingStatistics],
    recordings: Sequence[RecordingMetadata],
    settings: TrackerSettings,
    evidence: Evidence,
) -> CrossValidatedTracker:
    fold_indices = evidence.get_fold_indices() if len(recordings) > 1 else np.arange(len(fold_counts))
    trackers = [
        Tracker(
            design.name,
            fit_from_statistics(design, list(compress(fold_counts, fold_indices != fold)), settings, Provenance()),
        )
        for fold in range(fold_indices.max() + 1)
    ]
    if len(recordings) > 1:
        schedules = [TrackerSchedule([trackers[fold]], [0]) for fold in fold_indices]
        fitted_on = "the other groups" if len(trackers) < len(recordings) else "the other recordings"
        return CrossValidatedTracker(design, schedules, fitted_on)
    schedule = TrackerSchedule(trackers, [0, _get_middle_labelled_frame(recordings[0])])
    return CrossValidatedTracker(design, [schedule], "the other half of the recording")


def _schedule_fixed_tracker(
    name: str, dataset: Dataset, settings: TrackingRunSettings, evidence: Evidence
) -> CrossValidatedTracker:
    """Use one tracker for every recording, after checking that it was not fitted on any of them."""
    tracker = load_tracker(name, settings)
    schedules = [TrackerSchedule([tracker], [0])] * len(dataset)
    if tracker.fitted is None:
        return CrossValidatedTracker(tracker.design, schedules)
    warnings = dataset.validate_provenance(tracker.fitted.origin, f"the fitted {name} tracker")
    training_extents = tracker.fitted.origin.recordings
    if names := evidence.find_training_recordings(tracker.fitted.origin):
        raise InputError(
            f"the {name} tracker was fitted on {names[0]} and cannot be scored on it: "
            "remove that recording or `fitted=`"
        )
    is_listed = len(training_extents) <= MAX_LISTED_RECORDINGS
    fitted_on = ", ".join(training_extents) if is_listed else f"{len(training_extents)} other recordings"
    return CrossValidatedTracker(tracker.design, schedules, fitted_on, warnings)


def _get_middle_labelled_frame(metadata: RecordingMetadata) -> int:
    labelled_frames = np.flatnonzero(metadata.labelled_mask)
    return int(labelled_frames[len(labelled_frames) // 2])
