"""The comparison without labels: how much the two detectors disagree. Neither is known to be right, so none fails."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sysuq_ros.core.boxes import Boxes
from sysuq_ros.evaluation.comparison_differences import Difference
from sysuq_ros.evaluation.comparison_gate import MIN_JUDGED_OBJECT_COUNT, TRACKED
from sysuq_ros.evaluation.comparison_pairs import CONFIRMED_TRACKS, RecordingPair
from sysuq_ros.metrics.confidence_intervals import MetricEstimate, make_unseen_case_bounds
from sysuq_ros.metrics.matching import assign_overlapping_pairs
from sysuq_ros.metrics.units import Unit, estimate_by_group


class BoxCounts(NamedTuple):
    old: int = 0
    new: int = 0
    matched: int = 0


@dataclass(frozen=True)
class Agreement:
    """How many boxes the two sides share in one unlabelled unit."""

    unit: Unit
    detections: BoxCounts
    iou_sum: float  # over the matched detections
    by_class: dict[str, BoxCounts]
    tracks: BoxCounts | None

    @classmethod
    def from_pair(cls, pair: RecordingPair, unit: Unit, min_iou: float) -> Agreement:
        old, new = pair.old.detections, pair.new.detections
        frame_count = len(pair.old.stamps_ns)
        matched_rows, _, ious = assign_overlapping_pairs(old, new, frame_count, min_iou)
        class_counts = list(map(Boxes.count_by_class, (old, new, old[matched_rows])))
        by_class = {
            name: BoxCounts(*(counts.get(name, 0) for counts in class_counts))
            for name in class_counts[0] | class_counts[1]
        }
        track_counts = None
        if pair.old.tracks:
            old_tracks, new_tracks = pair.old.tracks[CONFIRMED_TRACKS], pair.new.tracks[CONFIRMED_TRACKS]
            matched_tracks = assign_overlapping_pairs(old_tracks, new_tracks, frame_count, min_iou)
            track_counts = BoxCounts(len(old_tracks), len(new_tracks), len(matched_tracks.iou))
        return cls(unit, BoxCounts(len(old), len(new), len(ious)), float(ious.sum()), by_class, track_counts)


class _Disagreement(NamedTuple):
    name: str
    title: str
    group: str
    ratios: list[tuple[float, int]]  # each unit's numerator and box count
    is_small_class: bool = False
    lost_most: bool = False


def compute_unlabelled_differences(
    agreements: Sequence[Agreement], margin: float, significance_level: float, is_identical: bool
) -> list[Difference]:
    """Return each measure of disagreement. A pass needs all under `margin`, so they need no joint correction."""
    units = [agreement.unit for agreement in agreements]
    differences = []
    for row in _iter_disagreements(agreements):
        fraction = estimate_by_group(_estimate_fraction, row.ratios, units)
        bounds = (0.0, 0.0) if is_identical else fraction.compute_bounds(significance_level)
        # Two detectors without any detection agree, but must not pass.
        sides_agree = bounds[1] < margin and (row.group != "detector" or fraction.value is not None)
        not_judged = row.is_small_class and not row.lost_most
        differences.append(
            Difference(
                name=row.name,
                title=row.title,
                group=row.group,
                old=None,
                new=None,
                change=fraction.value,
                interval=bounds,
                verdict=None if not_judged else "holds" if sides_agree and not row.lost_most else "undecided",
                not_judged=not_judged,
                lost_most=row.lost_most,
            )
        )
    return differences


def _estimate_fraction(ratios: Sequence[tuple[float, int]]) -> MetricEstimate:
    numerators, box_counts = np.array(ratios).T
    count_bounds = make_unseen_case_bounds(box_counts.sum(), perfect_value=0)
    return MetricEstimate.from_ratio(numerators, box_counts, count_bounds=count_bounds)


def _iter_disagreements(agreements: Sequence[Agreement]) -> Iterator[_Disagreement]:
    yield from _iter_unmatched("", "Detections", "detector", [agreement.detections for agreement in agreements])
    # 1 - IoU is a distance, so it bounds the change in IoU with any label.
    distances = [(unit.detections.matched - unit.iou_sum, unit.detections.matched) for unit in agreements]
    yield _Disagreement("iou_distance", "1 minus the mean IoU of shared detections", "detector", distances)
    classes = sorted({name for agreement in agreements for name in agreement.by_class})
    for name in classes if len(classes) > 1 else ():
        counts = [agreement.by_class.get(name, BoxCounts()) for agreement in agreements]
        total = BoxCounts(*map(sum, zip(*counts, strict=True)))
        only_old, only_new = _iter_unmatched(f"{name}.", f"Detections of {name}", "class", counts)
        is_small = max(total.old, total.new) < MIN_JUDGED_OBJECT_COUNT
        yield only_old._replace(is_small_class=is_small, lost_most=is_small and 2 * total.matched < total.old)
        yield only_new._replace(is_small_class=is_small)
    if track_counts := [agreement.tracks for agreement in agreements if agreement.tracks]:
        yield from _iter_unmatched(f"{TRACKED}.", "Boxes of confirmed tracks", "tracked", track_counts)


def _iter_unmatched(name_prefix: str, title: str, group: str, counts: Sequence[BoxCounts]) -> Iterator[_Disagreement]:
    """Yield the fraction of the old side's boxes that the new lacks, and then the reverse."""
    for index, side in enumerate(("old", "new")):
        ratios = [(float(unit[index] - unit.matched), unit[index]) for unit in counts]
        yield _Disagreement(f"{name_prefix}only_{side}", f"{title}, {side} detector only", group, ratios)
