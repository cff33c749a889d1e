"""The matches between a recording's unperturbed detections and its ground truth, computed once and spilled."""

from dataclasses import dataclass, replace

from sysuq_ros.core.arrays import FloatArray, IntArray
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.core.spill import SpilledArrays, SpillStore
from sysuq_ros.metrics.detection import DetectionMatches
from sysuq_ros.recordings.recording import Recording


@dataclass(frozen=True)
class RecordingMatches:
    """One recording's matched boxes, with the frame numbers and times that a table of them needs."""

    name: str
    frame_numbers: IntArray  # index of each frame in the source, from 0
    seconds: FloatArray
    has_track_ids: bool
    objects: SpilledArrays
    detections: SpilledArrays
    assignment: SpilledArrays

    def load(self) -> DetectionMatches:
        assignment = self.assignment.load()
        return DetectionMatches(
            objects=Boxes.from_arrays(self.objects.load()),
            is_recalled=assignment["is_recalled"],
            detections=Boxes.from_arrays(self.detections.load()),
            matched_ids=assignment["matched_ids"],
        )


def match_boxes(recording: Recording, detections: Boxes, min_iou: float) -> DetectionMatches:
    """Match `detections` to the ground truth of `recording`, on every labelled frame."""
    return DetectionMatches.from_boxes(detections, recording.truth, recording.labelled_mask, min_iou)


class MatchCache:
    """Shares each recording's matches between fitting, scoring and the table of boxes."""

    def __init__(self, min_iou: float) -> None:
        self._min_iou = min_iou
        self._spill_store = SpillStore()
        self.by_recording: dict[str, RecordingMatches] = {}

    def get_matches(self, recording: Recording) -> DetectionMatches:
        """Return the matches of `recording`, which must have all of its frames and unperturbed detections."""
        if cached := self.by_recording.get(recording.name):
            matches = cached.load()
            # Reuse the boxes that are in memory already: a second copy would raise the peak.
            objects = recording.truth if len(matches.objects) == len(recording.truth) else matches.objects
            return replace(matches, objects=objects, detections=recording.detections)
        matches = match_boxes(recording, recording.detections, self._min_iou)
        self.by_recording[recording.name] = RecordingMatches(
            name=recording.name,
            frame_numbers=recording.source_indices,
            seconds=recording.times_s,
            has_track_ids=recording.is_trackable,
            objects=self._spill_store.put(matches.objects.to_arrays()),
            detections=self._spill_store.put(matches.detections.to_arrays()),
            assignment=self._spill_store.put({"is_recalled": matches.is_recalled, "matched_ids": matches.matched_ids}),
        )
        return matches
