"""A detector's recall and precision (overall, by class and by size), and its per-recording statistics."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np

from sysuq_ros.core.arrays import BoolArray, IntArray
from sysuq_ros.core.boxes import Boxes, is_reserved_class
from sysuq_ros.core.chunks import get_chunk_size
from sysuq_ros.core.numerics import index_unique_values
from sysuq_ros.metrics.average_precision import SpilledCocoMatches
from sysuq_ros.metrics.confidence_intervals import MetricEstimate, MetricScale, make_unseen_case_bounds
from sysuq_ros.metrics.dece import BinnedDetections, bin_by_rounding, bin_scores
from sysuq_ros.metrics.matching import IGNORED, match_detections

# The lower edge of each range, as the square root of the box area in pixels. The upper two edges are COCO's.
SIZE_RANGES = {"under 8 px": 0, "8 to 32 px": 8, "32 to 96 px": 32, "96 px and over": 96}


class DetectionCounts(NamedTuple):
    truth_count: int = 0  # of labelled boxes
    recalled_count: int = 0  # of labelled boxes that a detection matches
    detection_count: int = 0  # without ignored detections
    true_positive_count: int = 0
    object_count: int = 0  # of distinct ids among the labelled boxes

    @classmethod
    def sum(cls, counts: Iterable["DetectionCounts"]) -> "DetectionCounts":
        return cls(*map(sum, zip(*counts, strict=True)))


@dataclass(frozen=True)
class DetectionMatches:
    """The matching between one recording's detections and its labelled boxes."""

    objects: Boxes
    is_recalled: BoolArray  # for each row of `objects`
    detections: Boxes
    matched_ids: IntArray  # for each detection, as `match_detections` returns them

    @classmethod
    def from_boxes(
        cls, detections: Boxes, truth: Boxes, labelled_mask: BoolArray, min_iou: float
    ) -> "DetectionMatches":
        is_object = ~truth.get_reserved_mask() & labelled_mask[truth.frame]
        truth_rows = match_detections(detections, replace(truth, id=np.arange(len(truth))), labelled_mask, min_iou)
        is_recalled = np.bincount(truth_rows[truth_rows >= 0], minlength=len(truth)) > 0
        matched_ids = truth_rows.copy()
        matched_ids[truth_rows >= 0] = truth.id[truth_rows[truth_rows >= 0]]
        return cls(truth[is_object], is_recalled[is_object], detections, matched_ids)

    def select_frames(self, frame_mask: BoolArray) -> "DetectionMatches":
        """Return the matches in the frames of `frame_mask`, renumbered as by `Recording.select_frames`."""
        new_frames = np.where(frame_mask, frame_mask.cumsum() - 1, -1)
        return DetectionMatches(
            self.objects.remap_frames(new_frames),
            self.is_recalled[frame_mask[self.objects.frame]],
            self.detections.remap_frames(new_frames),
            self.matched_ids[frame_mask[self.detections.frame]],
        )

    def count_overall(self) -> DetectionCounts:
        return self._count_selected(np.ones(len(self.objects), bool), np.ones(len(self.detections), bool))

    def count_by_class(self) -> dict[str, DetectionCounts]:
        return {
            name: self._count_selected(self.objects.get_class_mask([name]), self.detections.get_class_mask([name]))
            for name in self.objects.classes
            if not is_reserved_class(name)
        }

    def count_by_size(self) -> dict[str, DetectionCounts]:
        object_ranges = _get_size_range_indices(self.objects)
        detection_ranges = _get_size_range_indices(self.detections)
        return {
            name: self._count_selected(object_ranges == index, detection_ranges == index)
            for index, name in enumerate(SIZE_RANGES)
        }

    def _count_selected(self, object_mask: BoolArray, detection_mask: BoolArray) -> DetectionCounts:
        return DetectionCounts(
            truth_count=int(object_mask.sum()),
            recalled_count=int((object_mask & self.is_recalled).sum()),
            detection_count=int((detection_mask & (self.matched_ids != IGNORED)).sum()),
            true_positive_count=int((detection_mask & (self.matched_ids >= 0)).sum()),
            object_count=len(index_unique_values(self.objects.id[object_mask])[0]),
        )


def _get_size_range_indices(boxes: Boxes) -> IntArray:
    return np.digitize(boxes.compute_sizes(), list(SIZE_RANGES.values())) - 1


@dataclass(frozen=True)
class DetectorStatistics:
    """The sufficient statistics of one recording for the detector metrics. Their size is independent of its length."""

    by_score: BinnedDetections  # without ignored detections, in the bins of the reliability diagram
    by_rounded_bins: BinnedDetections  # the same in the bins of Deglurkar et al. (2024)
    min_score: float
    overall: DetectionCounts
    by_class: dict[str, DetectionCounts]
    by_size: dict[str, DetectionCounts]
    coco_matches: SpilledCocoMatches | None  # None if AP is not required

    @classmethod
    def from_matches(
        cls,
        matches: DetectionMatches,
        confidence_bin: float,
        box_bin: float | None,
        coco_matches: SpilledCocoMatches | None,
    ) -> "DetectorStatistics":
        by_score = []
        by_rounded_bins = []
        chunk_size = get_chunk_size()
        for start in range(0, max(len(matches.detections), 1), chunk_size):
            matched_ids = matches.matched_ids[start : start + chunk_size]
            detections = matches.detections[start : start + chunk_size][matched_ids != IGNORED]
            outcomes = (matched_ids[matched_ids != IGNORED] >= 0).astype(np.float64)
            rounded_bins = bin_by_rounding(detections.score, detections.corners, confidence_bin, box_bin)
            by_score.append(BinnedDetections.from_detections(detections.score, outcomes, bin_scores(detections.score)))
            by_rounded_bins.append(BinnedDetections.from_detections(detections.score, outcomes, rounded_bins))
        return cls(
            by_score=reduce(add, by_score),
            by_rounded_bins=reduce(add, by_rounded_bins),
            min_score=float(matches.detections.score.min(initial=np.inf, where=matches.matched_ids != IGNORED)),
            overall=matches.count_overall(),
            by_class=matches.count_by_class(),
            by_size=matches.count_by_size(),
            coco_matches=coco_matches,
        )


def estimate_recall(recording_counts: Sequence[DetectionCounts]) -> MetricEstimate:
    object_count = sum(counts.object_count for counts in recording_counts)
    return MetricEstimate.from_ratio(
        [counts.recalled_count for counts in recording_counts],
        [counts.truth_count for counts in recording_counts],
        count_bounds=make_unseen_case_bounds(object_count, perfect_value=1),
    )


def estimate_precision(recording_counts: Sequence[DetectionCounts]) -> MetricEstimate:
    """Estimate precision. It is 0 without detections, so that an empty output never meets a requirement."""
    sums = np.array([(counts.true_positive_count, counts.detection_count) for counts in recording_counts], np.float64)
    weights = np.array([counts.detection_count + counts.truth_count for counts in recording_counts], np.float64)
    count_bounds = make_unseen_case_bounds(sum(counts.object_count for counts in recording_counts), perfect_value=1)
    return MetricEstimate(
        sums, lambda totals: totals[:, 0] / totals[:, 1].clip(1), weights, MetricScale.FRACTION, count_bounds
    )
