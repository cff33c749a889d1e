"""One interface for the trackers under evaluation: built-in ones, recorded tracks and external commands."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from sysuq_ros.core.boxes import Boxes
from sysuq_ros.core.chunks import concatenate_boxes
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.spill import SpillStore
from sysuq_ros.core.temporary_directories import create_temporary_directory
from sysuq_ros.evaluation.cross_validation import CrossValidatedTracker, TrackerSchedule
from sysuq_ros.evaluation.external_command import CommandError, run_command
from sysuq_ros.perturbations.schedule import UNPERTURBED, PerturbationChain
from sysuq_ros.recordings.labels import mot_text
from sysuq_ros.recordings.recording import Recording, RecordingMetadata
from sysuq_ros.recordings.synchronization import align_tracks
from sysuq_ros.tracking.box_margins import BoxMargins
from sysuq_ros.tracking.score_calibration import ScoreMap
from sysuq_ros.tracking.track_log import SpilledTrackLog, TrackLog, drop_skipped_frames, fill_skipped_frames
from sysuq_ros.tracking.tracker import create_fallback_tracker, needs_fallback_tracker
from sysuq_ros.tracking.tracker_types import TrackerType


@dataclass(frozen=True)
class TrackerInput:
    """A recording, and its detections under one chain of perturbations."""

    recording_index: int
    recording: Recording
    perturbations: PerturbationChain
    detections: Boxes

    @property
    def is_unperturbed(self) -> bool:
        return self.perturbations == UNPERTURBED


class TrackerOutput(NamedTuple):
    confirmed: Boxes  # the score is the existence probability, or 1 if the tracker has none
    log_segments: Sequence[SpilledTrackLog] = ()  # without corners; only built-in trackers expose tentative tracks
    score_map: ScoreMap | None = None
    has_fallback_tracker: bool = False
    box_margins: BoxMargins | None = None

    def get_alerting_tracks(self, tracker_input: TrackerInput) -> Boxes:
        """Return the tracks that raise the advisory's alert when they are in a zone."""
        if not self.has_fallback_tracker:
            return self.confirmed
        return merge_tracks(self.confirmed, run_fallback_tracker(tracker_input.detections, tracker_input.recording))


class TrackerAdapter(Protocol):
    @property
    def name(self) -> str: ...

    def track(self, tracker_input: TrackerInput) -> TrackerOutput | None:
        """Return the tracks, or None if the tracker cannot run on perturbed input.

        Raises:
            CommandError: An external command failed.
        """


@dataclass(frozen=True)
class BuiltInTracker:
    name: str
    tracker: CrossValidatedTracker

    def track(self, tracker_input: TrackerInput) -> TrackerOutput:
        schedule = self.tracker.schedules[tracker_input.recording_index]
        spill_store = SpillStore()  # the full log is needed last, and is the largest part
        log_segments = []

        def spill_segment(segment: TrackLog) -> Boxes:
            log_segments.append(segment.without_corners().spill(spill_store))
            return get_reported_tracks(segment, self.tracker.design)

        segments = schedule.iter_segments(tracker_input.detections, tracker_input.recording)
        confirmed = concatenate_boxes(map(spill_segment, segments))
        first_tracker = schedule.trackers[0]
        return TrackerOutput(
            confirmed,
            log_segments,
            first_tracker.score_map,
            needs_fallback_tracker(first_tracker),
            first_tracker.box_margins,
        )


@dataclass(frozen=True)
class RecordedTracker:
    name: str

    def track(self, tracker_input: TrackerInput) -> TrackerOutput | None:
        if not tracker_input.is_unperturbed:
            return None
        boxes = tracker_input.recording.tracks[self.name]
        skipped_mask = tracker_input.recording.skipped_mask
        if skipped_mask.any() and not skipped_mask[boxes.frame].any():  # it ran only when the detector did
            boxes = fill_skipped_frames(drop_skipped_frames(boxes, skipped_mask), skipped_mask)
        return TrackerOutput(boxes)


@dataclass(frozen=True)
class CommandTracker:
    """A program that reads MOT detections from standard input or {detections}, and prints or writes {tracks}."""

    name: str
    command: Sequence[str]
    working_directory: Path
    timeout_s: float

    def track(self, tracker_input: TrackerInput) -> TrackerOutput:
        recording = tracker_input.recording
        skipped_mask = recording.skipped_mask
        stamps_ns = recording.stamps_ns[~skipped_mask]
        frame_rate = 1 / np.median(np.diff(recording.times_s[~skipped_mask])) if len(stamps_ns) > 1 else 1
        with create_temporary_directory() as directory:
            detections_path = Path(directory) / "det.txt"
            tracks_path = Path(directory) / "tracks.txt"
            detections = drop_skipped_frames(tracker_input.detections, skipped_mask)
            mot_text.write_tracks(detections_path, detections, np.arange(len(stamps_ns)))
            placeholders = {
                "detections": detections_path,
                "tracks": tracks_path,
                "frames": len(stamps_ns),
                "frame_rate": f"{frame_rate:g}",
            }
            stdout = run_command(
                self.command, placeholders, self.working_directory, self.timeout_s, detections_path.read_text()
            )
            if not any("{tracks}" in argument for argument in self.command):
                tracks_path.write_text(stdout)
            try:
                tracks = align_tracks(mot_text.read_tracks(tracks_path, stamps_ns), stamps_ns, recording.path)
            except InputError as error:
                raise CommandError(str(error).replace(str(tracks_path), "its output")) from None
        return TrackerOutput(fill_skipped_frames(tracks.boxes, skipped_mask))


def get_reported_tracks(log: TrackLog, design: TrackerType) -> Boxes:
    """Return the confirmed tracks, with a score of 1 if `design` has no existence probability."""
    confirmed = log.get_confirmed_boxes()
    return confirmed if design.has_probability else replace(confirmed, score=np.ones(len(confirmed)))


def run_fallback_tracker(detections: Boxes, metadata: RecordingMetadata) -> Boxes:
    """Return the confirmed tracks of the untuned tracker that backs up a tuned one in the advisory."""
    return TrackerSchedule([create_fallback_tracker()], [0]).get_confirmed_boxes(detections, metadata)


def merge_tracks(first: Boxes, second: Boxes) -> Boxes:
    """Return both sets of boxes without ids, which the advisory does not use."""
    return Boxes.from_columns(
        np.concatenate((first.frame, second.frame)),
        np.concatenate((first.corners, second.corners)),
        label=np.concatenate((first.label, second.label)),
        classes=first.classes,
    )
