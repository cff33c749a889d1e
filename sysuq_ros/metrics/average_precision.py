"""COCO average precision (AP) and precision-recall curves, equal to those of pycocotools for boxes of all sizes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sysuq_ros.core.arrays import BoolArray, FloatArray, IntArray
from sysuq_ros.core.box_rotation import VertexOffsetPair, compute_rotated_overlap
from sysuq_ros.core.boxes import IGNORED_CLASSES, NO_CLASS, Boxes
from sysuq_ros.core.chunks import concatenate_columns
from sysuq_ros.core.jit import jit, jit_inline
from sysuq_ros.core.matching import compute_fraction_inside, compute_iou
from sysuq_ros.core.nms import sort_by_descending_score
from sysuq_ros.core.spill import SpilledArrays, SpillStore
from sysuq_ros.metrics.matching import get_region_labels

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALL_THRESHOLDS = np.linspace(0, 1, 101)
MAX_DETECTIONS_PER_IMAGE = 100  # of one class
# The roles of a ground-truth box. An excluded object lies outside the subset, and excuses one detection.
ROLE_OBJECT, ROLE_EXCLUDED_OBJECT, ROLE_IGNORED_BOX, ROLE_IGNORE_REGION, ROLE_UNUSED = range(5)
ThresholdBits = NDArray[np.uint16]  # bit k refers to IOU_THRESHOLDS[k]
ALL_THRESHOLD_BITS = (1 << len(IOU_THRESHOLDS)) - 1


@dataclass(frozen=True)
class CocoMatches:
    """The COCO matching of some frames at every IoU threshold, with one row per detection.

    A detection that is not evaluated is ignored at every threshold.
    """

    classes: tuple[str, ...]
    truth_counts: IntArray  # for each class, and last for the boxes without a class
    scores: FloatArray
    labels: NDArray[np.int16]
    true_positive_bits: ThresholdBits
    ignored_bits: ThresholdBits
    frame_ranks: IntArray | None = None  # break ties between equal scores; None to use the frame order

    @classmethod
    def from_boxes(
        cls,
        detections: Boxes,
        truth: Boxes,
        evaluated_mask: BoolArray,
        frame_ranks: IntArray | None,
        get_subset_mask: Callable[[Boxes], BoolArray] | None = None,
    ) -> "CocoMatches":
        """Match in the frames of `evaluated_mask`. `detections` and `truth` must have the same classes.

        `get_subset_mask` restricts the evaluation to the boxes that it selects, as COCO's ranges of area do.
        """
        is_ignored = truth.get_class_mask(IGNORED_CLASSES)
        roles = np.select(
            [truth.get_ignore_region_mask(), is_ignored, truth.get_reserved_mask()],
            [ROLE_IGNORE_REGION, ROLE_IGNORED_BOX, ROLE_UNUSED],
            ROLE_OBJECT,
        )
        if get_subset_mask:
            roles[(roles == ROLE_OBJECT) & ~get_subset_mask(truth)] = ROLE_EXCLUDED_OBJECT
        truth_labels = np.select(
            [roles == ROLE_IGNORE_REGION, is_ignored],
            [get_region_labels(truth, detections.classes), NO_CLASS],
            truth.label,
        )
        frame_count = len(evaluated_mask)
        label_count = len(truth.classes) + 1
        is_rotated = detections.vertex_offsets is not None or truth.vertex_offsets is not None
        true_positive_bits, ignored_bits = _match_at_thresholds(
            detections.corners,
            detections.score,
            detections.label,
            detections.get_frame_offsets(frame_count),
            truth.corners,
            truth_labels,
            roles,
            truth.get_frame_offsets(frame_count),
            evaluated_mask,
            label_count,
            (detections.get_vertex_offsets(), truth.get_vertex_offsets()) if is_rotated else None,
        )
        if get_subset_mask:
            is_excluded = ~get_subset_mask(detections)
            ignored_bits[is_excluded] = ALL_THRESHOLD_BITS & ~true_positive_bits[is_excluded]
        object_labels = truth.label[(roles == ROLE_OBJECT) & evaluated_mask[truth.frame]]
        return cls(
            classes=truth.classes,
            truth_counts=np.bincount(object_labels % label_count, minlength=label_count),
            scores=detections.score,
            labels=detections.label.astype(np.int16),
            true_positive_bits=true_positive_bits,
            ignored_bits=ignored_bits,
            frame_ranks=None if frame_ranks is None else frame_ranks[detections.frame],
        )

    def spill(self, store: SpillStore) -> "SpilledCocoMatches":
        """Move the arrays, which grow with the recording, to `store`."""
        arrays = {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        return SpilledCocoMatches(self.classes, store.put(arrays))


@dataclass(frozen=True)
class SpilledCocoMatches:
    classes: tuple[str, ...]
    arrays: SpilledArrays

    def load(self) -> CocoMatches:
        return CocoMatches(self.classes, **self.arrays.load())


@jit
def _match_at_thresholds(
    corners: FloatArray,
    scores: FloatArray,
    labels: IntArray,
    frame_offsets: IntArray,
    truth_corners: FloatArray,
    truth_labels: IntArray,
    roles: IntArray,
    truth_offsets: IntArray,
    evaluated_mask: BoolArray,
    label_count: int,
    vertex_offsets: VertexOffsetPair | None,
) -> tuple[ThresholdBits, ThresholdBits]:
    """Return each detection's true-positive bits and ignored bits. Matching is greedy by descending score.

    If `vertex_offsets` is None, numba compiles no code for rotated boxes.
    """
    true_positive_bits = np.zeros(len(corners), np.uint16)
    ignored_bits = np.full(len(corners), ALL_THRESHOLD_BITS, np.uint16)
    matched_bits = np.zeros(len(truth_corners), np.uint16)
    candidates = np.empty(len(truth_corners), np.int64)
    candidate_ious = np.empty(len(truth_corners))
    class_counts = np.zeros(label_count, np.int64)
    sorted_rows = np.empty(len(corners), np.int64)
    for frame in range(len(evaluated_mask)):
        if not evaluated_mask[frame]:
            continue
        sort_by_descending_score(scores, frame_offsets[frame], frame_offsets[frame + 1], sorted_rows)
        rows = sorted_rows[: frame_offsets[frame + 1] - frame_offsets[frame]]
        truth_start, truth_end = truth_offsets[frame], truth_offsets[frame + 1]
        for row in rows:
            class_counts[labels[row]] += 1
            if class_counts[labels[row]] > MAX_DETECTIONS_PER_IMAGE:
                continue
            candidate_count = 0
            max_ignored_overlap = 0.0
            intersecting_count = _find_intersecting(
                corners, row, labels[row], truth_corners, truth_labels, truth_start, truth_end, candidates
            )
            for index in range(intersecting_count):
                truth_row = candidates[index]
                if vertex_offsets is not None:
                    iou, fraction = compute_rotated_overlap(corners, row, truth_corners, truth_row, vertex_offsets)
                    overlap = fraction if roles[truth_row] == ROLE_IGNORE_REGION else iou
                elif roles[truth_row] == ROLE_IGNORE_REGION:
                    overlap = compute_fraction_inside(corners, row, truth_corners, truth_row)
                else:
                    overlap = compute_iou(corners, row, truth_corners, truth_row, 0.0)
                if roles[truth_row] <= ROLE_EXCLUDED_OBJECT and overlap >= IOU_THRESHOLDS[0]:
                    candidates[candidate_count] = truth_row
                    candidate_ious[candidate_count] = overlap
                    candidate_count += 1
                elif roles[truth_row] in (ROLE_IGNORED_BOX, ROLE_IGNORE_REGION):
                    max_ignored_overlap = max(max_ignored_overlap, overlap)
            ignored_bits[row] = 0
            for bit in range(len(IOU_THRESHOLDS) if candidate_count or max_ignored_overlap else 0):
                best_row = _find_best_unmatched(candidates, candidate_ious, candidate_count, roles, matched_bits, bit)
                if best_row >= 0:
                    matched_bits[best_row] |= 1 << bit
                if best_row >= 0 and roles[best_row] == ROLE_OBJECT:
                    true_positive_bits[row] |= 1 << bit
                elif best_row >= 0 or max_ignored_overlap >= IOU_THRESHOLDS[bit]:
                    ignored_bits[row] |= 1 << bit
        for row in rows:
            class_counts[labels[row]] = 0
    return true_positive_bits, ignored_bits


@jit_inline
def _find_intersecting(
    corners: FloatArray,
    row: int,
    label: int,
    truth_corners: FloatArray,
    truth_labels: IntArray,
    truth_start: int,
    truth_end: int,
    candidates: IntArray,
) -> int:
    """Write the truth rows that detection `row` can match to `candidates`, and return their count.

    The loop is branchless for speed.
    """
    count = 0
    for truth_row in range(truth_start, truth_end):
        candidates[count] = truth_row
        overlaps_x = (truth_corners[truth_row, 0] < corners[row, 2]) & (truth_corners[truth_row, 2] > corners[row, 0])
        overlaps_y = (truth_corners[truth_row, 1] < corners[row, 3]) & (truth_corners[truth_row, 3] > corners[row, 1])
        is_same_class = (truth_labels[truth_row] == label) | (min(truth_labels[truth_row], label) == NO_CLASS)
        count += overlaps_x & overlaps_y & is_same_class
    return count


@jit_inline
def _find_best_unmatched(
    candidates: IntArray, ious: FloatArray, candidate_count: int, roles: IntArray, matched_bits: ThresholdBits, bit: int
) -> int:
    """Return the candidate with the highest IoU that is unmatched at threshold `bit` (the last of equals), or -1.

    An object in the subset precedes every excluded one.
    """
    best_row = -1
    best_role = ROLE_UNUSED
    best_iou = 0.0
    for index in range(candidate_count):
        row = candidates[index]
        is_better = roles[row] < best_role or (roles[row] == best_role and ious[index] >= best_iou)
        if is_better and ious[index] >= IOU_THRESHOLDS[bit] and not matched_bits[row] >> bit & 1:
            best_row, best_role, best_iou = row, roles[row], ious[index]
    return best_row


@dataclass(frozen=True)
class PrecisionRecallCurves:
    """Interpolated precision, indexed by [IoU threshold, recall threshold], for each class that has objects."""

    by_class: dict[str, FloatArray]

    def get_precision(self, class_name: str | None = None) -> FloatArray | None:
        """Return the curves of `class_name`, or by default the mean over classes. Return None without objects."""
        if class_name is not None:
            return self.by_class.get(class_name)
        return np.mean(list(self.by_class.values()), axis=0) if self.by_class else None

    def compute_ap(self, class_name: str | None = None) -> float | None:
        return None if (precision := self.get_precision(class_name)) is None else float(precision.mean())

    def compute_ap50(self, class_name: str | None = None) -> float | None:
        return None if (precision := self.get_precision(class_name)) is None else float(precision[0].mean())


class DetectionRanking:
    """The detections of several units (recordings or blocks), sorted by descending score.

    If any box has no class, all classes are merged into one.
    """

    def __init__(self, units: Iterable[CocoMatches]) -> None:
        unit_columns = []
        truth_counts = []
        for index, unit in enumerate(units):
            unit_indices = np.full(len(unit.scores), index, np.int32)
            tie_breakers = () if unit.frame_ranks is None else (unit.frame_ranks,)
            unit_columns.append(
                (-unit.scores, unit.labels, unit.true_positive_bits, unit.ignored_bits, unit_indices, *tie_breakers)
            )
            truth_counts.append(unit.truth_counts)
            self._class_names = unit.classes
        column_count = min(map(len, unit_columns))  # frame ranks apply only if every unit has them
        unit_columns[:] = [columns[:column_count] for columns in unit_columns]
        sort_keys, self._labels, self._true_positive_bits, self._ignored_bits, self._unit_indices, *ranks = (
            concatenate_columns(unit_columns)
        )
        self._order = np.lexsort((*ranks, sort_keys)) if ranks else np.argsort(sort_keys, kind="stable")
        self._truth_counts = np.array(truth_counts)
        if self._truth_counts[:, NO_CLASS].any() or (self._labels == NO_CLASS).any():
            object_labels = np.flatnonzero(self._truth_counts.sum(axis=0))
            self._class_names = ((*self._class_names, "")[object_labels[0]] if len(object_labels) == 1 else "",)
            self._truth_counts = self._truth_counts.sum(axis=1, keepdims=True)
            self._labels = np.zeros_like(self._labels)

    def compute_curves(self, unit_mask: BoolArray | None = None) -> PrecisionRecallCurves:
        """Return the curves of the units in `unit_mask`, or by default of all units."""
        unit_mask = np.ones(len(self._truth_counts), bool) if unit_mask is None else unit_mask
        truth_counts = self._truth_counts[unit_mask].sum(axis=0)
        object_labels = np.flatnonzero(truth_counts)
        curve_by_label = np.full(len(truth_counts), -1, np.int16)
        curve_by_label[object_labels] = np.arange(len(object_labels))
        precision = _compute_max_precision(
            self._order,
            _get_curve_indices(curve_by_label, self._labels, unit_mask, self._unit_indices),
            self._true_positive_bits,
            self._ignored_bits,
            truth_counts[object_labels],
            RECALL_THRESHOLDS,
        )
        envelope = np.maximum.accumulate(precision[..., ::-1], axis=2)[..., ::-1]
        return PrecisionRecallCurves(
            {self._class_names[label]: envelope[index] for index, label in enumerate(object_labels)}
        )


@jit
def _get_curve_indices(
    curve_by_label: NDArray[np.int16], labels: NDArray[np.int16], unit_mask: BoolArray, unit_indices: NDArray[np.int32]
) -> NDArray[np.int16]:
    """Return each detection's index among the classes that have objects, or -1 if it is excluded."""
    curve_indices = np.empty(len(labels), np.int16)
    for row in range(len(labels)):
        curve_indices[row] = curve_by_label[labels[row]] if unit_mask[unit_indices[row]] else -1
    return curve_indices


@jit
def _compute_max_precision(
    order: IntArray,
    curve_indices: NDArray[np.int16],
    true_positive_bits: ThresholdBits,
    ignored_bits: ThresholdBits,
    truth_counts: IntArray,
    recall_thresholds: FloatArray,
) -> FloatArray:
    """Return, for each class and IoU threshold, the maximum precision between each recall threshold and the next."""
    max_precision = np.zeros((len(truth_counts), len(IOU_THRESHOLDS), len(recall_thresholds)))
    true_positive_counts = np.zeros((len(truth_counts), len(IOU_THRESHOLDS)), np.int64)
    detection_counts = np.zeros_like(true_positive_counts)
    recall_indices = np.zeros_like(true_positive_counts)
    for row in order:
        curve = curve_indices[row]
        if curve < 0:
            continue
        for bit in range(len(IOU_THRESHOLDS)):
            detection_counts[curve, bit] += 1 - (ignored_bits[row] >> bit & 1)
            if true_positive_bits[row] >> bit & 1:
                true_positive_counts[curve, bit] += 1
                recall = true_positive_counts[curve, bit] / truth_counts[curve]
                index = recall_indices[curve, bit]
                while index + 1 < len(recall_thresholds) and recall_thresholds[index + 1] <= recall:
                    index += 1
                recall_indices[curve, bit] = index
                precision = true_positive_counts[curve, bit] / detection_counts[curve, bit]
                max_precision[curve, bit, index] = max(max_precision[curve, bit, index], precision)
    return max_precision
