"""The metrics that are compared with labels, each estimated for both detectors on the same units."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from sysuq_ros.core.arrays import BoolArray, FloatArray
from sysuq_ros.core.numerics import index_unique_values
from sysuq_ros.evaluation.comparison_differences import PairedMetric
from sysuq_ros.evaluation.comparison_gate import IOU, TRACKED, Gate
from sysuq_ros.evaluation.metric_registry import METRICS, MetricContext, MetricInputs, estimate_metric
from sysuq_ros.metrics.confidence_intervals import MetricEstimate
from sysuq_ros.metrics.detection import (
    SIZE_RANGES,
    DetectionCounts,
    DetectionMatches,
    estimate_precision,
    estimate_recall,
)
from sysuq_ros.metrics.matching import find_overlapping_pairs
from sysuq_ros.metrics.units import estimate_by_group

# These metrics are reported even if the gate does not include them.
DETECTOR_METRICS = ("ap50", "ap")
TRACKER_METRICS = ("hota", "idf1", "mota", "false_tracks_per_hour")
ADVISORY_METRICS = ("alerted_share", "false_alert_share")


class SharedCounts(NamedTuple):
    """What the two sides find of some labelled boxes. The fields are additive over units."""

    box_count: int = 0  # of the boxes that both sides find
    object_count: int = 0  # of the objects among those boxes
    old_iou_sum: float = 0.0  # over those boxes
    new_iou_sum: float = 0.0
    old_object_count: int = 0  # of the objects that the old side finds in any frame
    new_object_count: int = 0


@dataclass(frozen=True)
class ScoredUnit:
    """Both sides on one recording, or on one group of still images."""

    old: MetricInputs
    new: MetricInputs
    shared: dict[str | None, SharedCounts]  # by class, and under None for all classes


def count_shared_boxes(
    old: DetectionMatches, new: DetectionMatches, frame_count: int
) -> dict[str | None, SharedCounts]:
    """Return the `shared` field of a ScoredUnit. Both matches must have the same objects."""
    objects = old.objects
    old_ious, new_ious = (_compute_object_ious(matches, frame_count) for matches in (old, new))

    def count_objects(mask: BoolArray) -> int:
        return len(index_unique_values(objects.id[mask])[0])

    def count_selected(mask: BoolArray) -> SharedCounts:
        is_shared = mask & old.is_recalled & new.is_recalled
        return SharedCounts(
            int(is_shared.sum()),
            count_objects(is_shared),
            float(old_ious[is_shared].sum()),
            float(new_ious[is_shared].sum()),
            count_objects(mask & old.is_recalled),
            count_objects(mask & new.is_recalled),
        )

    counts: dict[str | None, SharedCounts] = {None: count_selected(np.ones(len(objects), bool))}
    return counts | {name: count_selected(objects.get_class_mask([name])) for name in objects.count_by_class()}


def _compute_object_ious(matches: DetectionMatches, frame_count: int) -> FloatArray:
    """Return each labelled box's IoU with its detection, or 0 if it is missed."""
    is_matched = matches.matched_ids >= 0
    pairs = find_overlapping_pairs(matches.detections[is_matched], matches.objects, frame_count)
    pairs = pairs.select(matches.matched_ids[is_matched][pairs.first] == matches.objects.id[pairs.second])
    return np.bincount(pairs.second, pairs.iou, len(matches.objects)).astype(np.float64)


def iter_paired_metrics(
    units: Sequence[ScoredUnit], gate: Gate, threshold: float, gated_only: bool = False
) -> Iterator[PairedMetric]:
    """Yield the metrics that are always reported, and those that only `gate` asks for.

    `threshold` is the specification's cost threshold c. `gated_only` omits what is slow and only reported.
    """
    sides = [unit.old for unit in units], [unit.new for unit in units]
    statistics = [[inputs.detector for inputs in side if inputs.detector] for side in sides]

    def estimate_pair(name: str, group: str, class_name: str | None = None) -> PairedMetric:
        old, new = (estimate_metric(name, side, MetricContext(threshold, class_name)) for side in sides)
        title = METRICS[name].title + (f" of {class_name}" if class_name else "")
        return PairedMetric(name, class_name, title, group, old, new, METRICS[name].higher_is_better)

    def select_metrics(reported_names: Sequence[str], is_detector_metric: bool) -> list[str]:
        names = dict.fromkeys(gate.metrics if gated_only else (*reported_names, *gate.metrics))
        other_names = (name for name in names if name not in ("recall", "precision", IOU))
        return [name for name in other_names if METRICS[name].is_detector_metric == is_detector_metric]

    yield from _estimate_count_pairs(units, None, "detector", *([unit.overall for unit in side] for side in statistics))
    yield _estimate_iou_pair(units, None)
    yield from (estimate_pair(name, "detector") for name in select_metrics(DETECTOR_METRICS, is_detector_metric=True))

    classes = [name for name in statistics[0][0].by_class if any(name in unit.shared for unit in units)]
    named_subjects = {subject for subject, _ in gate.subject_metrics}
    for name in (name for name in classes if len(classes) > 1 or name in named_subjects):
        counts = ([unit.by_class.get(name, DetectionCounts()) for unit in side] for side in statistics)
        yield from _estimate_class_pairs(units, name, *counts)
        for metric in DETECTOR_METRICS:
            if (name, metric) in gate.subject_metrics:
                yield estimate_pair(metric, "class", name)
    for size in () if gated_only else SIZE_RANGES:
        old_counts, new_counts = ([unit.by_size[size] for unit in side] for side in statistics)
        if DetectionCounts.sum(old_counts).truth_count:
            yield from _estimate_count_pairs(units, size, "size", old_counts, new_counts)

    if _has_track_ids(units):
        yield from _estimate_count_pairs(
            units, TRACKED, "tracked", *(list(map(_count_tracked_boxes, side)) for side in sides)
        )
        reported_names = (*TRACKER_METRICS, *(ADVISORY_METRICS if sides[0][0].advisory else ()))
        yield from (estimate_pair(name, "tracked") for name in select_metrics(reported_names, is_detector_metric=False))


def _has_track_ids(units: Sequence[ScoredUnit]) -> bool:
    return units[0].old.coverage is not None


def _estimate_count_pairs(
    units: Sequence[ScoredUnit],
    subject: str | None,
    group: str,
    old_counts: Sequence[DetectionCounts],
    new_counts: Sequence[DetectionCounts],
) -> Iterator[PairedMetric]:
    """Yield recall and precision."""
    suffix = {"detector": "", "class": f" of {subject}", "size": f", {subject}", "tracked": " of confirmed tracks"}
    for name, estimate in (("recall", estimate_recall), ("precision", estimate_precision)):
        old, new = (
            estimate_by_group(
                estimate, counts, [unit.old.unit for unit in units], subject if group == "class" else None
            )
            for counts in (old_counts, new_counts)
        )
        yield PairedMetric(name, subject, name.capitalize() + suffix[group], group, old, new)


def _estimate_iou_pair(units: Sequence[ScoredUnit], class_name: str | None) -> PairedMetric:
    """Return the mean IoU on the boxes that both sides find, so that finding more hard objects does not lower it."""
    counts = [unit.shared.get(class_name, SharedCounts()) for unit in units]
    old, new = (
        estimate_by_group(_estimate_mean, sums, [unit.old.unit for unit in units], class_name)
        for sums in (
            [(shared.old_iou_sum, shared.box_count) for shared in counts],
            [(shared.new_iou_sum, shared.box_count) for shared in counts],
        )
    )
    if class_name is None:
        return PairedMetric(IOU, None, "Mean IoU", "detector", old, new)
    object_count = sum(shared.object_count if _has_track_ids(units) else shared.box_count for shared in counts)
    return PairedMetric(IOU, class_name, f"Mean IoU of {class_name}", "class", old, new, object_count=object_count)


def _estimate_mean(sums: Sequence[tuple[float, int]]) -> MetricEstimate:
    return MetricEstimate.from_ratio([total for total, _ in sums], [count for _, count in sums])


def _estimate_class_pairs(
    units: Sequence[ScoredUnit],
    class_name: str,
    old_counts: Sequence[DetectionCounts],
    new_counts: Sequence[DetectionCounts],
) -> Iterator[PairedMetric]:
    """Yield recall, precision and IoU. The class is mostly lost if the found boxes or objects fall by over half."""
    old_total, new_total = DetectionCounts.sum(old_counts), DetectionCounts.sum(new_counts)
    shared = [unit.shared[class_name] for unit in units if class_name in unit.shared]
    lost_most = 2 * new_total.recalled_count < old_total.recalled_count or (
        2 * sum(counts.new_object_count for counts in shared) < sum(counts.old_object_count for counts in shared)
    )
    recall, precision = _estimate_count_pairs(units, class_name, "class", old_counts, new_counts)
    # Without ids any box may be another object. A lower count would let the removal of ids exempt a class.
    object_count = old_total.object_count if _has_track_ids(units) else old_total.truth_count
    yield replace(recall, object_count=object_count, lost_most=lost_most)
    yield replace(precision, object_count=object_count)
    yield _estimate_iou_pair(units, class_name)


def _count_tracked_boxes(unit: MetricInputs) -> DetectionCounts:
    counts = unit.counts
    return DetectionCounts(
        truth_count=counts.truth_count,
        recalled_count=counts.match_count,
        detection_count=counts.track_box_count,
        true_positive_count=counts.match_count,
        object_count=unit.object_count,
    )
