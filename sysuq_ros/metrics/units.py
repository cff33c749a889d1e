"""The units of independence behind an interval: how the rows of an estimate combine into groups."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import TypeVar

import numpy as np

from sysuq_ros.core.arrays import IntArray
from sysuq_ros.metrics.confidence_intervals import MetricEstimate

ItemT = TypeVar("ItemT")
ObjectCounts = Mapping[str | None, int]  # by class name, and under None of all classes


@dataclass(frozen=True)
class Unit:
    """How one recording, or one block of stills, depends on the others."""

    group: int
    is_copy: bool = False  # most of its frames are also in another unit of the group
    object_counts: ObjectCounts = field(default_factory=dict)
    shared_object_counts: ObjectCounts = field(default_factory=dict)  # that another unit of the group may count too


def get_group_indices(units: Sequence[Unit | None]) -> IntArray:
    """Return each unit's group, renumbered from 0. None stands for a unit that is a group of its own."""
    groups = [index - len(units) if unit is None else unit.group for index, unit in enumerate(units)]
    return np.unique(np.array(groups, np.int64), return_inverse=True)[1]


def estimate_by_group(
    estimate: Callable[[Sequence[ItemT]], MetricEstimate],
    items: Sequence[ItemT],
    units: Sequence[Unit | None],
    class_name: str | None = None,
) -> MetricEstimate:
    """Return `estimate(items)`, which has one row per item, with only the groups of `units` taken as independent.

    `class_name` is the class to which the metric is restricted.
    """

    def estimate_selected(mask: Sequence[bool]) -> MetricEstimate:
        selected_units = list(compress(units, mask))
        grouped = estimate(list(compress(items, mask))).sum_rows(get_group_indices(selected_units))
        return replace(grouped, count_factor=_compute_count_factor(selected_units, class_name))

    if not any(units):
        return estimate(items)
    result = estimate_selected([True] * len(items))
    original_mask = [unit is None or not unit.is_copy for unit in units]
    if all(original_mask) or not any(original_mask):
        return result
    return replace(result, without_copies=estimate_selected(original_mask))


def _compute_count_factor(units: Sequence[Unit | None], class_name: str | None) -> float:
    """Return the fraction of the counted objects that are certainly distinct."""
    object_count = sum(unit.object_counts.get(class_name, 0) for unit in units if unit)
    shared_count = sum(unit.shared_object_counts.get(class_name, 0) for unit in units if unit)
    return max(object_count - shared_count, 1) / max(object_count, 1)
