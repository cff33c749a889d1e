"""Greedy non-maximum suppression (NMS), for a detector's candidates and for classes that a class map merges."""

import numpy as np

from sysuq_ros.core.arrays import BoolArray, FloatArray, IntArray
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.core.jit import jit, jit_inline
from sysuq_ros.core.matching import compute_iou

MAX_PAIRWISE_BOX_COUNT = 256  # in a frame. With more, a spatial index is faster than comparing every pair
BOXES_PER_STRIP = 128  # about the square root of MAX_BOXES_PER_FRAME


@jit_inline
def sort_by_descending_score(scores: FloatArray, start: int, stop: int, rows: IntArray) -> None:
    """Write start:stop to the front of `rows`, by descending score and then by row.

    It is Shell's sort, because numba's stable `argsort` takes seconds to compile, and allocates in every call.
    """
    count = stop - start
    for index in range(count):
        rows[index] = start + index
    gap = count
    while gap > 1:
        gap = gap // 3 | 1
        for end in range(gap, count):
            row, index = rows[end], end
            while index >= gap:
                other = rows[index - gap]
                if scores[other] > scores[row] or (scores[other] == scores[row] and other < row):
                    break
                rows[index] = other
                index -= gap
            rows[index] = row


@jit
def suppress_non_maxima(
    corners: FloatArray,
    labels: IntArray,
    groups: IntArray,
    rows: IntArray,
    max_iou: float,
    margin_px: float,
    max_count: int,
) -> IntArray:
    """Return the first `max_count` of `rows` that NMS keeps. `rows` lists one frame's boxes by descending score.

    A kept box suppresses a later one of the same class and of a different group if their IoU, with both grown by
    `margin_px` on every side, exceeds `max_iou`. A negative label matches every class.
    """
    kept_rows = np.empty(min(len(rows), max_count), np.int64)
    kept_count = 0
    for row in rows:
        if kept_count == max_count:
            break
        label = labels[row]
        for other in kept_rows[:kept_count]:
            if (
                (labels[other] == label or labels[other] < 0 or label < 0)
                and groups[other] != groups[row]
                and compute_iou(corners, row, corners, other, margin_px) > max_iou
            ):
                break
        else:
            kept_rows[kept_count] = row
            kept_count += 1
    return kept_rows[:kept_count]


def find_merged_duplicates(boxes: Boxes, original_labels: IntArray, max_iou: float) -> BoolArray:
    """Return the mask of the boxes that NMS suppresses after classes were merged. A negative label matches any class.

    Boxes with the same value in `original_labels` do not suppress each other: the detector's NMS has kept both.
    """
    offsets = boxes.get_frame_offsets(int(boxes.frame[-1]) + 1)
    suppressed_mask = _suppress_pairwise(boxes.corners, boxes.score, boxes.label, original_labels, offsets, max_iou)
    if len(rows := np.flatnonzero((np.diff(offsets) > MAX_PAIRWISE_BOX_COUNT)[boxes.frame])):
        suppressed_mask[rows] = _suppress_in_crowded_frames(boxes[rows], original_labels[rows], max_iou)
    return suppressed_mask


@jit
def _suppress_pairwise(
    corners: FloatArray, scores: FloatArray, labels: IntArray, groups: IntArray, offsets: IntArray, max_iou: float
) -> BoolArray:
    """Return the mask of the suppressed boxes. It is true in every frame that is too crowded."""
    suppressed_mask = np.ones(len(corners), np.bool_)
    rows = np.empty(MAX_PAIRWISE_BOX_COUNT, np.int64)
    for frame in range(len(offsets) - 1):
        count = offsets[frame + 1] - offsets[frame]
        if count <= MAX_PAIRWISE_BOX_COUNT:
            sort_by_descending_score(scores, offsets[frame], offsets[frame + 1], rows)
            for row in suppress_non_maxima(corners, labels, groups, rows[:count], max_iou, 0.0, count):
                suppressed_mask[row] = False
    return suppressed_mask


def _suppress_in_crowded_frames(boxes: Boxes, original_labels: IntArray, max_iou: float) -> BoolArray:
    """Index the boxes in vertical strips, each of one frame and original label, and return the suppressed mask."""
    left, top = boxes.corners[:, 0], boxes.corners[:, 1]
    rows = np.lexsort((top, left, original_labels, boxes.frame))
    positions = np.arange(len(rows))
    starts_run = (np.diff(boxes.frame, prepend=-1) != 0) | (np.diff(original_labels[rows], prepend=0) != 0)
    starts_strip = (positions - np.maximum.accumulate(positions * starts_run)) % BOXES_PER_STRIP == 0
    strip_starts = np.flatnonzero(starts_strip)
    left_ranges = np.column_stack([reduce.reduceat(left[rows], strip_starts) for reduce in (np.fmin, np.fmax)])
    strip_by_row = np.empty(len(rows), np.int64)
    strip_by_row[rows] = starts_strip.cumsum() - 1
    return _suppress_in_strips(
        np.ascontiguousarray(boxes.corners),
        boxes.frame,
        boxes.label,
        original_labels,
        np.lexsort((-boxes.score, boxes.frame)),
        strip_by_row,
        np.lexsort((top, strip_by_row)),
        np.append(strip_starts, len(rows)),
        left_ranges,
        np.searchsorted(boxes.frame[strip_starts], np.arange(boxes.frame[-1] + 2)),
        max_iou,
    )


@jit
def _suppress_in_strips(
    corners: FloatArray,
    frames: IntArray,
    labels: IntArray,
    groups: IntArray,
    rows_by_score: IntArray,
    strip_by_row: IntArray,
    strip_rows: IntArray,
    strip_offsets: IntArray,
    left_ranges: FloatArray,
    frame_strip_offsets: IntArray,
    max_iou: float,
) -> BoolArray:
    """Let each kept box suppress the undecided ones near it. `strip_rows` lists each strip's rows by top edge."""
    suppressed_mask = np.zeros(len(corners), np.bool_)
    decided_mask = np.zeros(len(corners), np.bool_)
    decided_counts = np.zeros(len(left_ranges), np.int64)
    # At a higher IoU, the edges of two boxes differ by less than this fraction of the size of either.
    reach = (1 - max_iou) / max_iou + 1e-9
    for row in rows_by_score:
        if decided_mask[row]:
            continue
        decided_mask[row] = True
        decided_counts[strip_by_row[row]] += 1
        left, top = corners[row, 0], corners[row, 1]
        reach_x, reach_y = reach * (corners[row, 2] - left), reach * (corners[row, 3] - top)
        for strip in range(frame_strip_offsets[frames[row]], frame_strip_offsets[frames[row] + 1]):
            start, stop = strip_offsets[strip], strip_offsets[strip + 1]
            label = labels[strip_rows[start]]
            if (
                decided_counts[strip] == stop - start
                or groups[strip_rows[start]] == groups[row]
                or (label != labels[row] and min(label, labels[row]) >= 0)
                or left_ranges[strip, 0] > left + reach_x
                or left_ranges[strip, 1] < left - reach_x
                or corners[strip_rows[start], 1] > top + reach_y
                or corners[strip_rows[stop - 1], 1] < top - reach_y
            ):
                continue
            upper = stop
            while start < upper:  # bisect for the first top edge within reach
                middle = (start + upper) // 2
                if corners[strip_rows[middle], 1] < top - reach_y:
                    start = middle + 1
                else:
                    upper = middle
            for other in strip_rows[start:stop]:
                if corners[other, 1] > top + reach_y:
                    break
                if not decided_mask[other] and compute_iou(corners, row, corners, other, 0.0) > max_iou:
                    decided_mask[other] = suppressed_mask[other] = True
                    decided_counts[strip] += 1
    return suppressed_mask
