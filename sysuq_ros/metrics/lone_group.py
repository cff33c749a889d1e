"""Bounds on the difference between two detectors within one video, whose boxes depend by object and by time."""

from math import hypot
from typing import Literal, NamedTuple

import numpy as np

from sysuq_ros.core.arrays import BoolArray, FloatArray, IntArray
from sysuq_ros.metrics.confidence_intervals import Bounds, MetricEstimate, MetricScale
from sysuq_ros.metrics.detection import DetectionMatches
from sysuq_ros.metrics.matching import IGNORED

TIME_BLOCK_COUNT = 10
MIN_BLOCK_DURATION_S = 2.0
FALSE_POSITIVE_CELL_PX = 256  # the false positives in one cell of the image count as one object


class _Trials(NamedTuple):
    """One row per box that enters the metric."""

    is_success: BoolArray
    object_keys: IntArray
    frame_indices: IntArray


def compute_lone_group_bounds(
    old: DetectionMatches,
    new: DetectionMatches,
    times_s: FloatArray,
    metric: Literal["recall", "precision"],
    significance_level: float,
) -> Bounds:
    """Return the bounds on `new` minus `old` for this scene. They say nothing about other scenes.

    The half-width is the root sum of squares of two jackknife half-widths, one over objects and one over blocks of
    time: two-way clustering, without subtracting the variance that both contain.
    """
    sides = [_list_trials(matches, metric) for matches in (old, new)]
    duration_s = float(times_s[-1] - times_s[0])
    block_count = int(np.clip(duration_s // MIN_BLOCK_DURATION_S, 1, TIME_BLOCK_COUNT))
    frame_blocks = np.digitize(times_s, np.linspace(times_s[0], times_s[-1], block_count + 1)[1:-1])
    by_object = _estimate_difference(sides, [side.object_keys for side in sides])
    by_time = _estimate_difference(sides, [frame_blocks[side.frame_indices] for side in sides])
    if (value := by_object.value) is None:
        return MetricScale.ANY.value
    half_width = hypot(*(estimate.compute_bounds(significance_level)[1] - value for estimate in (by_object, by_time)))
    return value - half_width, value + half_width


def _list_trials(matches: DetectionMatches, metric: str) -> _Trials:
    if metric == "recall":
        return _Trials(matches.is_recalled, matches.objects.id, matches.objects.frame)
    is_evaluated = matches.matched_ids != IGNORED
    detections, matched_ids = matches.detections[is_evaluated], matches.matched_ids[is_evaluated]
    column, row = (detections.corners[:, :2].clip(0, 1e6) // FALSE_POSITIVE_CELL_PX).astype(np.int64).T
    return _Trials(matched_ids >= 0, np.where(matched_ids >= 0, matched_ids, ~(row << 16 | column)), detections.frame)


def _estimate_difference(sides: list[_Trials], cluster_keys: list[IntArray]) -> MetricEstimate:
    keys = np.unique(np.concatenate(cluster_keys))

    def estimate_side(side: _Trials, side_keys: IntArray) -> MetricEstimate:
        indices = np.searchsorted(keys, side_keys)
        return MetricEstimate.from_ratio(
            np.bincount(indices, side.is_success, len(keys)), np.bincount(indices, minlength=len(keys))
        )

    old, new = map(estimate_side, sides, cluster_keys)
    return new - old
