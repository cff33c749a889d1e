"""The comparison on a single group of videos, whose bounds describe that scene alone and can only fail it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np

from sysuq_ros.core.arrays import FloatArray
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.evaluation.comparison_differences import PairedMetric
from sysuq_ros.metrics.detection import DetectionMatches
from sysuq_ros.metrics.lone_group import compute_lone_group_bounds


class LoneGroup:
    """Joins the matches of the group's recordings into one video, so that cutting it does not hide a failure."""

    def __init__(self) -> None:
        self._matches: list[tuple[DetectionMatches, DetectionMatches]] = []  # old and new, for each recording
        self._times_s: list[FloatArray] = []

    def add_recording(self, matches: tuple[DetectionMatches, DetectionMatches], times_s: FloatArray) -> None:
        start_s = self._times_s[-1][-1] if self._times_s else 0.0
        self._matches.append(matches)
        self._times_s.append(times_s - times_s[0] + start_s)

    def attach_bounds(self, metrics: Sequence[PairedMetric]) -> list[PairedMetric]:
        """Return `metrics`, with `compute_lone_group_bounds` set for the detector's recall and precision."""
        if not self._matches:
            return list(metrics)
        frame_counts = list(map(len, self._times_s))
        old, new = (_concatenate_matches(side, frame_counts) for side in zip(*self._matches, strict=True))
        times_s = np.concatenate(self._times_s)

        def attach(metric: PairedMetric) -> PairedMetric:
            if metric.group not in ("detector", "class") or metric.metric not in ("recall", "precision"):
                return metric
            name: Literal["recall", "precision"] = "recall" if metric.metric == "recall" else "precision"
            old_matches, new_matches = (_select_class(matches, metric.subject) for matches in (old, new))
            compute_bounds = partial(compute_lone_group_bounds, old_matches, new_matches, times_s, name)
            return replace(metric, compute_lone_group_bounds=compute_bounds)

        return list(map(attach, metrics))


def _concatenate_matches(parts: Sequence[DetectionMatches], frame_counts: Sequence[int]) -> DetectionMatches:
    """Append `parts` in time. Equal ids count as one object, since they may continue over a cut."""
    if len(parts) == 1:
        return parts[0]
    return DetectionMatches(
        Boxes.concatenate([part.objects.without_corners() for part in parts], frame_counts),
        np.concatenate([part.is_recalled for part in parts]),
        Boxes.concatenate([part.detections for part in parts], frame_counts),
        np.concatenate([part.matched_ids for part in parts]),
    )


def _select_class(matches: DetectionMatches, class_name: str | None) -> DetectionMatches:
    if class_name is None:
        return matches
    object_mask, detection_mask = (
        boxes.get_class_mask([class_name]) for boxes in (matches.objects, matches.detections)
    )
    return DetectionMatches(
        matches.objects[object_mask],
        matches.is_recalled[object_mask],
        matches.detections[detection_mask],
        matches.matched_ids[detection_mask],
    )
