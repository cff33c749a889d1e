"""How well a sample of a recording's labels fits a stream of boxes, and when another fit is clearly better.

The fit of a labelled object is its best IoU with any box, whatever the class and the rotation.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sysuq_ros.core.arrays import BoolArray, FloatArray, IntArray
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.datasets.summaries import MAX_SAMPLE_FRAME_COUNT, MIN_CONFIDENT_SCORE
from sysuq_ros.metrics.matching import find_overlapping_pairs

MIN_FRAME_COUNT = 5
MAX_OBJECTS_PER_FRAME = 16  # of the sample
BOXES_PER_OBJECT = 2  # the least confident boxes are dropped down to this ratio, since a flood of boxes fits anything
MIN_OVERLAP_IOU = 0.3  # in a crowd, less is common by chance
MIN_MEAN_IOU = 0.15  # of a fit that counts as clearly better


class GainThreshold(NamedTuple):
    fraction: float  # of the better fit
    standard_error_count: float  # over the sampled frames
    overlap_iou: float  # the better fit's median over the objects that it overlaps


# Loose labels lag and drift by themselves, so a small gain counts only if it leads to a tight fit.
GAIN_THRESHOLDS = (GainThreshold(0.1, 4, 0.75), GainThreshold(0.2, 2.5, 0.75), GainThreshold(0.3, 2.5, 0))


@dataclass(frozen=True)
class LabelFit:
    object_frames: IntArray  # all evaluated frames with an object
    frames: IntArray  # the sample of them
    objects: Boxes  # their largest objects; `frame` indexes `frames`
    boxes: Boxes  # the stream's most confident boxes, on all frames

    @classmethod
    def from_boxes(cls, boxes: Boxes, truth: Boxes, evaluated_mask: BoolArray) -> "LabelFit":
        is_object = ~truth.get_reserved_mask() & evaluated_mask[truth.frame]
        object_frames = np.flatnonzero(np.bincount(truth.frame[is_object]))
        frames = select_evenly(object_frames, MAX_SAMPLE_FRAME_COUNT)
        rows, sample_indices = _get_frame_rows(truth, frames)
        objects = Boxes.from_columns(sample_indices, truth.corners[rows])[is_object[rows]]
        box_count = int(BOXES_PER_OBJECT * len(objects) / max(len(frames), 1) * len(evaluated_mask))
        if 0 < box_count < len(boxes):
            boxes = boxes[boxes.score >= min(np.partition(boxes.score, -box_count)[-box_count], MIN_CONFIDENT_SCORE)]
        return cls(object_frames, frames, select_largest(objects, MAX_OBJECTS_PER_FRAME), boxes)

    @cached_property
    def ious(self) -> FloatArray:
        """The fit of each sampled object, as the labels are joined now."""
        return self.compute_ious(self.select_boxes(self.frames))

    def select_boxes(self, frames: IntArray) -> Boxes:
        """Return the boxes of `frames[k]` as frame k, without classes. A negative frame has none."""
        rows, sample_indices = _get_frame_rows(self.boxes, frames)
        return Boxes.from_columns(sample_indices, self.boxes.corners[rows])

    def compute_ious(self, sample_boxes: Boxes) -> FloatArray:
        """Return the fit of each sampled object to `sample_boxes`, whose frames index `frames`."""
        pairs = find_overlapping_pairs(self.objects, sample_boxes, len(self.frames))
        best_ious = np.zeros(len(self.objects))
        np.maximum.at(best_ious, pairs.first, pairs.iou)
        return best_ious

    def is_clearly_better(
        self,
        ious: FloatArray,
        baseline_ious: FloatArray,
        object_mask: BoolArray,
        thresholds: Sequence[GainThreshold] = GAIN_THRESHOLDS,
    ) -> bool:
        """Return whether `ious` is clearly above `baseline_ious`, over the sampled objects in `object_mask`."""
        ious, frames = ious[object_mask], self.objects.frame[object_mask]
        if ious.mean() < MIN_MEAN_IOU:
            return False
        gains = np.bincount(frames, ious - baseline_ious[object_mask])[np.unique(frames)]
        return any(
            gains.sum() >= threshold.fraction * ious.sum()
            and gains.mean() >= threshold.standard_error_count * gains.std(ddof=1) / np.sqrt(len(gains))
            and np.median(ious[ious >= min(MIN_OVERLAP_IOU, ious.max())]) >= threshold.overlap_iou
            for threshold in thresholds
        )


def select_evenly(values: IntArray, max_count: int) -> IntArray:
    """Return at most `max_count` evenly spaced elements of `values`."""
    return values[np.linspace(0, len(values) - 1, min(len(values), max_count)).round().astype(np.int64)]


def select_largest(boxes: Boxes, max_count: int) -> Boxes:
    """Return the `max_count` largest boxes of each frame."""
    order = np.lexsort((-boxes.compute_sizes(), boxes.frame))
    return boxes[order[np.arange(len(boxes)) - np.searchsorted(boxes.frame, boxes.frame) < max_count]]


def _get_frame_rows(boxes: Boxes, frames: IntArray) -> tuple[IntArray, IntArray]:
    """Return the rows of `boxes` in each of `frames`, and for each row the index of its frame in `frames`."""
    starts = np.searchsorted(boxes.frame, frames)
    counts = np.searchsorted(boxes.frame, frames, side="right") - starts
    indices = np.repeat(np.arange(len(frames)), counts)
    return np.arange(len(indices)) + (starts - (counts.cumsum() - counts))[indices], indices
