"""Summaries of a recording's boxes. They are computed once, so that no later query reloads the recording."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import numpy as np

from sysuq_ros.core.arrays import BoolArray, FloatArray
from sysuq_ros.core.boxes import NO_CLASS, Boxes
from sysuq_ros.core.spill import SpilledArrays, SpillStore
from sysuq_ros.recordings.recording import RecordingMetadata

MIN_CONFIDENT_SCORE = 0.5
MAX_SAMPLE_FRAME_COUNT = 200  # of each recording, for the sanity checks
MAX_SAMPLE_BOX_COUNT = 10_000
SMALLEST_OBJECT_QUANTILE = 0.02  # allows for a few boxes that the image border cuts


@dataclass(frozen=True)
class SpilledBoxes:
    """Ground truth or recorded tracks in a spill store, in their original classes."""

    arrays: SpilledArrays
    classes: tuple[str, ...]
    class_counts: Counter[str]

    @classmethod
    def from_boxes(cls, boxes: Boxes, store: SpillStore) -> SpilledBoxes:
        return cls(store.put(boxes.to_arrays()), boxes.classes, Counter(boxes.count_by_class()))

    def load(self) -> Boxes:
        return Boxes.from_arrays(self.arrays.load())


@dataclass(frozen=True)
class LabelSummary:
    object_count: int  # boxes outside the reserved classes
    ignored_count: int  # ignored boxes and ignore regions
    has_unnamed_boxes: bool
    last_frame_index: int | None  # the last frame with a box
    # Of the width, height and square root of the area
    min_object_dimensions: FloatArray
    ignored_dimensions: FloatArray  # the median

    @classmethod
    def from_truth(cls, truth: Boxes) -> LabelSummary:
        is_object = ~truth.get_reserved_mask()
        is_ignored = truth.get_class_mask(["ignore"]) | truth.get_ignore_region_mask()
        return cls(
            object_count=int(is_object.sum()),
            ignored_count=int(is_ignored.sum()),
            min_object_dimensions=_compute_dimension_quantiles(truth, is_object, SMALLEST_OBJECT_QUANTILE),
            ignored_dimensions=_compute_dimension_quantiles(truth, is_ignored, 0.5),
            has_unnamed_boxes=bool((truth.label == NO_CLASS).any()),
            last_frame_index=int(truth.frame[-1]) if len(truth) else None,
        )


@dataclass(frozen=True)
class DetectionSummary:
    """The detections on unperturbed images. All fields but `raw_class_counts` apply after class mapping."""

    raw_class_counts: Counter[str]
    count: int
    confident_count: int
    min_score: float | None
    confident_frame_mask: BoolArray  # the frames with a confident detection

    @classmethod
    def from_detections(cls, raw: Boxes, mapped: Boxes, metadata: RecordingMetadata) -> DetectionSummary:
        confident_frames = mapped.frame[mapped.score >= MIN_CONFIDENT_SCORE]
        return cls(
            raw_class_counts=Counter(raw.count_by_class()),
            count=len(mapped),
            confident_count=len(confident_frames),
            min_score=float(mapped.score.min()) if len(mapped) else None,
            confident_frame_mask=np.bincount(confident_frames, minlength=len(metadata.stamps_ns)) > 0,
        )


def _compute_dimension_quantiles(boxes: Boxes, mask: BoolArray, quantile: float) -> FloatArray:
    """Return `quantile` of the width, height and size of a sample of the boxes in `mask`, or infinities for none."""
    rows = np.flatnonzero(mask)
    corners = boxes.corners[rows[:: len(rows) // MAX_SAMPLE_BOX_COUNT + 1]]
    widths, heights = (corners[:, 2:] - corners[:, :2]).T
    if len(rows) == 0:
        return np.full(3, np.inf)
    return np.quantile((widths, heights, np.sqrt(widths * heights)), quantile, axis=1)


def select_sample(boxes: Boxes, metadata: RecordingMetadata) -> Boxes:
    """Return the boxes of at most MAX_SAMPLE_FRAME_COUNT evenly spaced evaluated frames, renumbered from 0.

    They lose their rotation, since the checks test the alignment of the inputs and not the detector.
    """
    evaluated_frames = np.flatnonzero(metadata.evaluated_mask)
    stride = max(-(-len(evaluated_frames) // MAX_SAMPLE_FRAME_COUNT), 1)
    sample_frames = evaluated_frames[::stride]
    new_indices = np.full(len(metadata.stamps_ns), -1)
    new_indices[sample_frames] = np.arange(len(sample_frames))
    return boxes.remap_frames(new_indices).without_rotation()
