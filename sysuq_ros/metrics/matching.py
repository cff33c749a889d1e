"""Match detections and track boxes to ground truth, honouring ignored boxes and ignore regions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from sysuq_ros.core.arrays import BoolArray, FloatArray, IntArray
from sysuq_ros.core.box_rotation import compute_rotated_overlaps
from sysuq_ros.core.boxes import IGNORED_CLASSES, NO_CLASS, Boxes
from sysuq_ros.core.chunks import concatenate_columns, get_chunk_size, iter_frame_chunks
from sysuq_ros.core.jit import jit
from sysuq_ros.core.matching import compute_fraction_inside, find_overlaps, solve_assignment, solve_block_assignment
from sysuq_ros.core.numerics import index_unique_values

IOU_TOLERANCE = float(np.finfo(float).eps)  # as in TrackEval
MAX_REGION_OVERLAP = 0.5  # a track box with more of its area in an ignore region is ignored, as in KITTI
NOMINAL_ROWS_PER_FRAME = 200  # converts the chunk size to the number of frames in one assignment problem

# What `match_detections` returns in place of an object id.
FALSE_POSITIVE = -1
IGNORED = -2


class OverlapPairs(NamedTuple):
    """The overlapping boxes of two sets: the row in each set, and the IoU."""

    first: IntArray
    second: IntArray
    iou: FloatArray

    def select(self, mask: BoolArray | IntArray) -> "OverlapPairs":
        return OverlapPairs(self.first[mask], self.second[mask], self.iou[mask])


def select_objects(truth: Boxes) -> Boxes:
    """Return the boxes of `truth` that are not of a reserved class."""
    return truth[~truth.get_reserved_mask()]


def find_overlapping_pairs(first: Boxes, second: Boxes, frame_count: int) -> OverlapPairs:
    """Return the overlapping pairs of the same frame and class. A reserved class pairs with every class."""
    first_columns, second_columns = (
        (boxes.corners, _get_matching_labels(boxes), boxes.get_frame_offsets(frame_count)) for boxes in (first, second)
    )
    pairs = OverlapPairs(*find_overlaps(*first_columns, *second_columns, 0.0))
    if first.vertex_offsets is None and second.vertex_offsets is None:
        return pairs
    iou, _ = compute_rotated_overlaps(first, pairs.first, second, pairs.second)
    return pairs._replace(iou=iou).select(iou > 0)


def _get_matching_labels(boxes: Boxes) -> IntArray:
    is_reserved = boxes.get_reserved_mask()
    return np.where(is_reserved, NO_CLASS, boxes.label) if is_reserved.any() else boxes.label


def assign_overlapping_pairs(first: Boxes, second: Boxes, frame_count: int, min_iou: float) -> OverlapPairs:
    """Return the pairs of the one-to-one assignment with the greatest total IoU."""
    pairs = find_overlapping_pairs(first, second, frame_count)
    assigned = solve_assignment(pairs.first, pairs.second, pairs.iou * (pairs.iou >= min_iou - IOU_TOLERANCE))
    return pairs.select(assigned)


def match_one_to_one(first: Boxes, second: Boxes, frame_count: int, min_iou: float) -> tuple[IntArray, IntArray]:
    """Return the rows of `first` and of `second` that `assign_overlapping_pairs` pairs."""
    first_rows, second_rows, _ = assign_overlapping_pairs(first, second, frame_count, min_iou)
    return first_rows, second_rows


def get_region_labels(truth: Boxes, classes: Sequence[str]) -> IntArray:
    """Return for each ignore region the index in `classes` that it applies to, or NO_CLASS if it applies to all."""
    label_by_name = {name.lower(): label for label, name in enumerate(classes)}
    region_labels = [
        label_by_name.get(name.partition(":")[2].lower(), len(classes)) if ":" in name else NO_CLASS
        for name in truth.classes
    ]
    return np.array([*region_labels, NO_CLASS])[truth.label]


def compute_region_overlap(boxes: Boxes, truth: Boxes, frame_count: int) -> FloatArray:
    """Return for each box the greatest fraction of its area inside one ignore region that applies to its class."""
    if not (regions := truth[truth.get_ignore_region_mask()]):
        return np.zeros(len(boxes))
    box_columns = (boxes.corners, boxes.label, boxes.get_frame_offsets(frame_count))
    region_columns = (
        regions.corners,
        get_region_labels(regions, boxes.classes),
        regions.get_frame_offsets(frame_count),
    )
    box_rows, region_rows, _ = find_overlaps(*box_columns, *region_columns, 0.0)
    if boxes.vertex_offsets is None and regions.vertex_offsets is None:
        return _compute_max_fractions(boxes.corners, regions.corners, box_rows, region_rows)
    fractions = np.zeros(len(boxes))
    np.maximum.at(fractions, box_rows, compute_rotated_overlaps(boxes, box_rows, regions, region_rows)[1])
    return fractions


@jit
def _compute_max_fractions(
    boxes: FloatArray, regions: FloatArray, box_rows: IntArray, region_rows: IntArray
) -> FloatArray:
    fractions = np.zeros(len(boxes))
    for pair in range(len(box_rows)):
        row = box_rows[pair]
        fractions[row] = max(fractions[row], compute_fraction_inside(boxes, row, regions, region_rows[pair]))
    return fractions


def match_detections(detections: Boxes, truth: Boxes, labelled_mask: BoolArray, min_iou: float) -> IntArray:
    """Return for each detection the id of its object, FALSE_POSITIVE, or IGNORED (also in an unlabelled frame).

    As in COCO, matching is greedy by descending score: of two boxes on one object, the lower score is a false positive.
    """
    matched_ids = []
    for frames, _, (chunk_detections, chunk_truth) in iter_frame_chunks((detections, truth), len(labelled_mask)):
        matched_ids.append(_match_detection_chunk(chunk_detections, chunk_truth, labelled_mask[frames], min_iou))
    return np.concatenate(matched_ids)


def _match_detection_chunk(detections: Boxes, truth: Boxes, labelled_mask: BoolArray, min_iou: float) -> IntArray:
    is_in_region = compute_region_overlap(detections, truth, len(labelled_mask)) >= min_iou - IOU_TOLERANCE
    truth = truth[~truth.get_reserved_mask() | truth.get_class_mask(IGNORED_CLASSES)]
    is_ignored = truth.get_class_mask(IGNORED_CLASSES)
    pairs = find_overlapping_pairs(detections, truth, len(labelled_mask))
    detection_rows, truth_rows, iou = pairs.select(pairs.iou >= min_iou - IOU_TOLERANCE)
    order = np.lexsort((-iou, is_ignored[truth_rows], -detections.score[detection_rows]))
    matched_rows = _match_greedily(order, detection_rows, truth_rows, is_ignored, len(detections))
    matched_ids = np.append(np.where(is_ignored, IGNORED, truth.id), FALSE_POSITIVE)[matched_rows]
    is_evaluated = labelled_mask[detections.frame] & ~(is_in_region & (matched_ids == FALSE_POSITIVE))
    return np.where(is_evaluated, matched_ids, IGNORED)


@jit
def _match_greedily(
    order: IntArray, detection_rows: IntArray, truth_rows: IntArray, is_reusable: BoolArray, detection_count: int
) -> IntArray:
    """Accept pairs in `order`, and return each detection's truth row or FALSE_POSITIVE.

    A truth row matches several detections only where `is_reusable` is set.
    """
    matched_rows = np.full(detection_count, FALSE_POSITIVE)
    is_matched = np.zeros(len(is_reusable), np.bool_)
    for pair in order:
        if matched_rows[detection_rows[pair]] == FALSE_POSITIVE and not is_matched[truth_rows[pair]]:
            matched_rows[detection_rows[pair]] = truth_rows[pair]
            is_matched[truth_rows[pair]] = not is_reusable[truth_rows[pair]]
    return matched_rows


@dataclass(frozen=True)
class TrackOverlaps:
    """The overlaps between a tracker's boxes and the labelled objects: the input of every tracking metric.

    It holds no corners, so that the caller can release the tracks.
    """

    object_frames: IntArray  # of each object box
    object_ids: IntArray  # unique and ascending
    object_indices: IntArray  # of each object box, into `object_ids`
    track_frames: IntArray  # of each track box
    track_ids: IntArray
    track_indices: IntArray
    existence: FloatArray  # the existence probability of each track box
    is_evaluated: BoolArray  # for each track box
    pairs: OverlapPairs  # of object boxes and evaluated track boxes
    is_matchable: BoolArray  # for each pair, whether its IoU reaches the threshold
    labelled_mask: BoolArray

    @classmethod
    def from_boxes(cls, tracks: Boxes, truth: Boxes, labelled_mask: BoolArray, min_iou: float) -> "TrackOverlaps":
        """Find the overlaps of `tracks`, whose `score` is the existence probability, with `truth`."""
        chunks = []
        object_offset = 0
        for frames, (rows, _), (chunk_tracks, chunk_truth) in iter_frame_chunks((tracks, truth), len(labelled_mask)):
            objects = select_objects(chunk_truth)
            is_evaluated = _get_evaluated_mask(chunk_tracks, chunk_truth, labelled_mask[frames], min_iou)
            pairs = find_overlapping_pairs(objects, chunk_tracks, frames.stop - frames.start)
            object_rows, track_rows, iou = pairs.select(is_evaluated[pairs.second])
            chunks.append((is_evaluated, object_rows + object_offset, track_rows + rows.start, iou))
            object_offset += len(objects)
        is_evaluated, object_rows, track_rows, iou = concatenate_columns(chunks)
        objects = select_objects(truth.without_corners())
        return cls(
            objects.frame,
            *index_unique_values(objects.id),
            tracks.frame,
            *index_unique_values(tracks.id),
            existence=tracks.score,
            is_evaluated=is_evaluated,
            pairs=OverlapPairs(object_rows, track_rows, iou),
            is_matchable=iou >= min_iou - IOU_TOLERANCE,
            labelled_mask=labelled_mask,
        )

    def assign_pairs(self, weights: FloatArray) -> IntArray:
        """Return the indices of the pairs in the one-to-one assignment with the greatest sum of `weights`."""
        frame_count = len(self.labelled_mask)
        frames_per_block = max(get_chunk_size() // NOMINAL_ROWS_PER_FRAME, 1)
        block_frames = np.append(np.arange(0, frame_count, frames_per_block), frame_count)
        block_offsets = np.searchsorted(self.pairs.first, np.searchsorted(self.object_frames, block_frames))
        return solve_block_assignment(self.pairs.first, self.pairs.second, weights, block_offsets)

    def select_subset(self, object_mask: BoolArray, track_mask: BoolArray) -> "TrackOverlaps":
        """Keep the object boxes of `object_mask`, and evaluate the track boxes that are assigned to one of them.

        A track box that is assigned to no object is evaluated only if `track_mask` selects it.
        """
        assigned = self.assign_pairs(self.pairs.iou * self.is_matchable)
        is_evaluated = self.is_evaluated & track_mask
        is_evaluated[self.pairs.second[assigned]] = object_mask[self.pairs.first[assigned]]
        pair_mask = object_mask[self.pairs.first] & is_evaluated[self.pairs.second]
        pairs = self.pairs.select(pair_mask)
        object_ids, object_indices = index_unique_values(self.object_ids[self.object_indices[object_mask]])
        return replace(
            self,
            object_frames=self.object_frames[object_mask],
            object_ids=object_ids,
            object_indices=object_indices,
            is_evaluated=is_evaluated,
            pairs=pairs._replace(first=object_mask.cumsum()[pairs.first] - 1),
            is_matchable=self.is_matchable[pair_mask],
        )

    def count_object_boxes(self) -> IntArray:
        return np.bincount(self.object_indices, minlength=len(self.object_ids))

    def count_track_boxes(self, mask: BoolArray) -> IntArray:
        """Return for each track the number of its boxes that `mask` selects."""
        return np.bincount(self.track_indices[mask], minlength=len(self.track_ids))


def _get_evaluated_mask(tracks: Boxes, truth: Boxes, labelled_mask: BoolArray, min_iou: float) -> BoolArray:
    """Select the track boxes in labelled frames that are not matched to an ignored box (the MOTChallenge rule)."""
    is_evaluated = labelled_mask[tracks.frame]
    is_ignored_truth = truth.get_class_mask(IGNORED_CLASSES)
    is_region = truth.get_ignore_region_mask()
    if is_ignored_truth.any() or is_region.any():
        truth_rows, track_rows = match_one_to_one(truth[~is_region], tracks, len(labelled_mask), min_iou)
        is_ignored = compute_region_overlap(tracks, truth, len(labelled_mask)) > MAX_REGION_OVERLAP + IOU_TOLERANCE
        is_ignored[track_rows] = is_ignored_truth[~is_region][truth_rows]
        is_evaluated &= ~is_ignored
    return is_evaluated
