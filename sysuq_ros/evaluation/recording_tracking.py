"""Run one tracker over one recording, for `sysuq track`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from sysuq_ros.core.arrays import IntArray
from sysuq_ros.core.progress import ProgressCallback, ignore_progress
from sysuq_ros.datasets.dataset import Dataset, load_tracking_dataset, prepare_for_tracking
from sysuq_ros.datasets.loading import LabelPolicy
from sysuq_ros.datasets.settings import DatasetSettings
from sysuq_ros.evaluation.monitor_replay import get_feature_level, replay_monitor
from sysuq_ros.monitor.monitor import Monitor
from sysuq_ros.monitor.reading import Reading
from sysuq_ros.recordings.recording import Recording
from sysuq_ros.recordings.source import BoxStream
from sysuq_ros.tracking.fitted_tracker import TUNED, FittedTracker
from sysuq_ros.tracking.settings import TrackerSettings
from sysuq_ros.tracking.track_log import TrackLog
from sysuq_ros.tracking.tracker import Tracker


@dataclass(frozen=True)
class StampedReadings:
    stamps_ns: IntArray
    readings: list[Reading]


@dataclass(frozen=True)
class TrackedRecording:
    recording: Recording
    log: TrackLog
    warnings: list[str]
    ground_truth: BoxStream | None = None  # over the labelled frames
    monitor_readings: StampedReadings | None = None

    @property
    def frame_count(self) -> int:
        return len(self.recording.stamps_ns)

    @property
    def confirmed_track_count(self) -> int:
        return len(np.unique(self.log.published_id[self.log.confirmed]))


def create_tracker(
    tracker_type: str | None,
    fitted_path: Path | None,
    fitted_paths: Mapping[str, Path],
    settings: TrackerSettings | None,
) -> Tracker:
    """Create a tracker from `fitted_path`, or else from the entry of `fitted_paths` for its type.

    A tuned tracker ignores `settings`, because its file has its own.
    """
    fitted_path = fitted_path or fitted_paths.get((tracker_type or TUNED).lower())
    fitted = FittedTracker.load(fitted_path) if fitted_path else None
    return Tracker(tracker_type, fitted, None if fitted and fitted.name == TUNED else settings)


def track_recording(
    settings: DatasetSettings,
    tracker: Tracker,
    progress: ProgressCallback = ignore_progress,
    *,
    with_ground_truth: bool = False,
    calibration_path: Path | None = None,
) -> TrackedRecording:
    """Track the only recording in `settings`. Labels never affect the tracks.

    `with_ground_truth` adds the labels to the result, and `calibration_path` the readings of that monitor.
    """
    settings.get_single_recording()
    origins = {f"the fitted {tracker.design.name} tracker": tracker.fitted.origin} if tracker.fitted else {}
    if not with_ground_truth and calibration_path is None:
        return _track_dataset(load_tracking_dataset(settings, progress, LabelPolicy.IGNORED, origins), tracker)

    monitor = Monitor.load(calibration_path) if calibration_path else None
    if monitor:
        origins["the calibration"] = monitor.calibration.origin
    labelled, unlabelled = Dataset.open_with_and_without_labels(settings, progress, origins)
    # Compute the image features while the model runs, so that the monitor finds both in the cache.
    calibration = monitor.calibration if monitor and unlabelled.model else None
    prepare_for_tracking(unlabelled, get_feature_level(unlabelled, calibration))
    tracked = _track_dataset(unlabelled, tracker)
    if with_ground_truth and labelled.has_labels:
        recording = labelled.load_raw_recording(0)
        recording = recording.select_frames(recording.labelled_mask)
        tracked = replace(tracked, ground_truth=BoxStream(recording.stamps_ns, recording.truth, ""))
    if monitor is None:
        return tracked
    replay = replay_monitor(labelled, monitor, progress=progress)
    readings = StampedReadings(labelled.metadata[0].stamps_ns, replay.readings)
    return replace(tracked, warnings=[*tracked.warnings, *replay.warnings], monitor_readings=readings)


def _track_dataset(dataset: Dataset, tracker: Tracker) -> TrackedRecording:
    description = f"the fitted {tracker.design.name} tracker"
    provenance_warnings = dataset.validate_provenance(tracker.fitted.origin, description) if tracker.fitted else []
    warnings = [*dataset.collect_warnings(), *provenance_warnings]
    recording = dataset.load_recording(0)
    return TrackedRecording(recording, tracker.replay(recording.detections, recording.times_s), warnings)
