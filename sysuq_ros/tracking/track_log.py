"""A tracker's live tracks in every frame of a recording, stored as columns."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from sysuq_ros.core.arrays import BoolArray, IntArray
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.core.chunks import concatenate_columns
from sysuq_ros.core.spill import SpilledArrays, SpillStore


@dataclass(frozen=True)
class TrackLog:
    """One row per live track and frame. `boxes.score` is the existence probability, and `boxes.id` the tracklet id."""

    boxes: Boxes
    confirmed: BoolArray
    detection_index: IntArray  # the row of the associated detection; -1 for a miss
    published_id: IntArray  # the id that users see, which several tracklets can share

    @classmethod
    def concatenate(cls, chunks: Iterable["TrackLog"]) -> "TrackLog":
        """Concatenate consecutive chunks of one recording."""
        chunk_columns = []
        for log in chunks:
            boxes = log.boxes
            box_columns = (boxes.corners, boxes.frame, boxes.score, boxes.label, boxes.id)
            rotation = () if boxes.vertex_offsets is None else (boxes.vertex_offsets,)  # in every chunk, or in none
            chunk_columns.append((*box_columns, log.confirmed, log.detection_index, log.published_id, *rotation))
        corners, frame, score, label, tracklet_id, *columns = concatenate_columns(chunk_columns)
        return cls(Boxes(frame, corners, score, label, tracklet_id, boxes.classes, None, *columns[3:]), *columns[:3])

    def spill(self, store: SpillStore) -> "SpilledTrackLog":
        track_columns = {name: column for name, column in vars(self).items() if name != "boxes"}
        return SpilledTrackLog(store.put(self.boxes.to_arrays()), store.put(track_columns))

    def get_published_boxes(self) -> Boxes:
        """Return all boxes, with `published_id` as their id."""
        return replace(self.boxes, id=self.published_id)

    def get_confirmed_boxes(self) -> Boxes:
        """Return the boxes of confirmed tracks, with `published_id` as their id."""
        return self.get_published_boxes()[self.confirmed]

    def without_corners(self) -> "TrackLog":
        return replace(self, boxes=self.boxes.without_corners())

    def fill_skipped_frames(self, is_skipped: BoolArray) -> "TrackLog":
        """Insert the skipped frames, each of which repeats the previous frame's tracks as misses."""
        rows, frame = _repeat_rows(self.boxes.frame, is_skipped)
        detection_index = np.where(is_skipped[frame], -1, self.detection_index[rows])
        boxes = replace(self.boxes[rows], frame=frame)
        return TrackLog(boxes, self.confirmed[rows], detection_index, self.published_id[rows])


@dataclass(frozen=True)
class SpilledTrackLog:
    """A handle to a TrackLog in a SpillStore."""

    box_columns: SpilledArrays
    track_columns: SpilledArrays

    def load(self) -> TrackLog:
        return TrackLog(Boxes.from_arrays(self.box_columns.load()), **self.track_columns.load())


def drop_skipped_frames(boxes: Boxes, is_skipped: BoolArray) -> Boxes:
    """Drop the boxes of skipped frames, and renumber the remaining frames consecutively."""
    return boxes.remap_frames(np.where(is_skipped, -1, (~is_skipped).cumsum() - 1))


def fill_skipped_frames(boxes: Boxes, is_skipped: BoolArray) -> Boxes:
    """Insert the frames on which a tracker did not run, each of which repeats the previous frame's `boxes`."""
    rows, frame = _repeat_rows(boxes.frame, is_skipped)
    return replace(boxes[rows], frame=frame)


def _repeat_rows(frame: IntArray, is_skipped: BoolArray) -> tuple[IntArray, IntArray]:
    """Return source rows and frame indices for all frames, where `frame` counts only the processed frames.

    A skipped frame repeats the rows of the last processed frame, which a subscriber would still hold.
    """
    offsets = np.searchsorted(frame, np.arange(-1, (~is_skipped).sum() + 1))
    processed_counts = (~is_skipped).cumsum()
    row_counts = offsets[processed_counts + 1] - offsets[processed_counts]
    row_shifts = offsets[processed_counts] - (row_counts.cumsum() - row_counts)
    rows = np.arange(row_counts.sum()) + np.repeat(row_shifts, row_counts)
    return rows, np.repeat(np.arange(len(is_skipped)), row_counts)
