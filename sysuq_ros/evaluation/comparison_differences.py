"""The interval and the verdict of each paired difference between two detectors.

A pass needs every judged metric to hold, so it is wrong only if the bound of one that has truly fallen is: the bounds
on the worse side need no correction for their number. Any one metric can fail the comparison, so the bounds on the
better side share the significance level (Bonferroni).
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import inf, isfinite

import numpy as np

from sysuq_ros.evaluation.comparison_gate import IOU, MIN_JUDGED_OBJECT_COUNT, Gate
from sysuq_ros.metrics.confidence_intervals import (
    MAX_RATE_BOUND_RATIO,
    SKEW_CORRECTION,
    Bounds,
    MetricEstimate,
    MetricScale,
    Verdict,
    check_upper_limit,
    clip_difference_bounds,
    compute_binomial_bounds,
)

# Of two boxes in one unit being lost. It was chosen on the simulated losses of test/support/comparisons.py.
LOSS_CORRELATION = 0.35


@dataclass(frozen=True)
class Difference:
    name: str
    title: str
    group: str  # detector, class, size or tracked
    old: float | None  # None without labels
    new: float | None  # None without labels
    change: float | None  # new minus old; without labels, how much the two sides disagree
    interval: tuple[float | None, float | None]  # of `change`
    verdict: Verdict | None  # None for a metric that is only reported, or not judged
    not_judged: bool = False  # the gate includes the metric, but its class has too few objects
    lost_most: bool = False  # the new side lost most of the class's objects, which prevents a pass

    @property
    def class_name(self) -> str | None:
        return self.name.rpartition(".")[0] if self.group == "class" else None


@dataclass(frozen=True)
class PairedMetric:
    metric: str
    subject: str | None  # a class name, a size range or TRACKED
    title: str
    group: str
    old: MetricEstimate
    new: MetricEstimate
    higher_is_better: bool = True
    object_count: float = inf  # of a class
    lost_most: bool = False
    compute_lone_group_bounds: Callable[[float], Bounds] | None = None  # by significance level

    @property
    def name(self) -> str:
        return f"{self.subject}.{self.metric}" if self.subject else self.metric

    @cached_property
    def difference(self) -> MetricEstimate:
        return self.new - self.old

    def is_named_by(self, gate: Gate) -> bool:
        return (self.subject, self.metric) in gate.subject_metrics

    def is_in_gate(self, gate: Gate) -> bool:
        return self.is_named_by(gate) or (self.metric in gate.metrics and self.group != "size")

    def compute_gate_bounds(self, pass_level: float, fail_level: float, draws_per_unit: float = 1.0) -> Bounds:
        """Return the bounds that decide a verdict. The one on the worse side allows for a skewed loss."""
        levels = (pass_level, fail_level) if self.higher_is_better else (fail_level, pass_level)
        bounds = list(self.compute_bounds(*levels))
        worse_index, loss_sign = (0, -1) if self.higher_is_better else (1, 1)
        for difference in (self.difference, self.difference.without_copies):
            if difference and difference.value is not None:
                offset = difference.compute_bounds(pass_level)[worse_index] - difference.value
                bounds.append(difference.value + offset * _compute_skew_factor(difference, loss_sign, draws_per_unit))
        return (min(bounds), bounds[1]) if self.higher_is_better else (bounds[0], max(bounds))

    def compute_bounds(self, lower_level: float, upper_level: float) -> Bounds:
        """Return the bounds on `difference`, each at its significance level.

        Units that agree by chance have no variance, so a fraction's bounds also allow for unobserved cases that differ.
        """
        difference = self.difference
        lower, upper = difference.compute_bounds(lower_level)[0], difference.compute_bounds(upper_level)[1]
        if self.old.scale is MetricScale.RATE or difference.value is None or not isfinite(lower):
            return lower, upper
        loss, gain = (_compute_unobserved_fraction(self.old, level) for level in (lower_level, upper_level))
        return min(lower, difference.value - loss), max(upper, difference.value + gain)


def build_differences(
    metrics: Sequence[PairedMetric],
    gate: Gate,
    margin: float,
    significance_level: float,
    is_identical: bool = False,
    draws_per_unit: float = 1.0,
) -> list[Difference]:
    """Return the difference of each of `metrics`, with a verdict where `gate` includes it.

    `draws_per_unit` exceeds 1 where a unit merges independent images.
    """
    gated_metrics = [metric.metric for metric in metrics if metric.is_in_gate(gate)]
    # The rows of IoU divide one part of the level, so that gating localisation hardly hides a loss of objects.
    iou_count = gated_metrics.count(IOU)
    part_count = len(gated_metrics) - iou_count + (iou_count > 0)
    pass_level = significance_level / SKEW_CORRECTION
    differences = []
    for metric in metrics:
        is_gated = metric.is_in_gate(gate)
        row_count = max(iou_count, 1) if metric.metric == IOU else 1
        fail_level = min(significance_level / part_count / row_count, pass_level)
        if is_identical:
            bounds = (0.0, 0.0)
        elif metric.compute_lone_group_bounds:  # it never decides a pass, or withholding all but one group could
            min_upper = (metric.difference.value or 0) + _compute_unobserved_fraction(metric.old, fail_level)
            bounds = -inf, max(metric.compute_lone_group_bounds(fail_level)[1], min_upper)
        elif is_gated:
            bounds = metric.compute_gate_bounds(pass_level, fail_level, draws_per_unit)
        else:
            bounds = metric.compute_bounds(pass_level, pass_level)
        verdict = evaluate_difference(bounds, margin, metric.higher_is_better) if is_gated else None
        is_small = is_gated and metric.object_count < MIN_JUDGED_OBJECT_COUNT and not metric.is_named_by(gate)
        lost_most = metric.lost_most and gate.penalizes_misses and (is_small or not is_gated) and verdict != "fails"
        if lost_most:
            verdict = "undecided"
        elif is_small and verdict != "fails":
            verdict = None
        differences.append(
            Difference(
                name=metric.name,
                title=metric.title,
                group=metric.group,
                old=metric.old.value,
                new=metric.new.value,
                change=metric.difference.value,
                interval=_get_reported_interval(bounds, metric),
                verdict=verdict,
                not_judged=is_small and verdict is None,
                lost_most=lost_most,
            )
        )
    return differences


def _get_reported_interval(bounds: Bounds, metric: PairedMetric) -> tuple[float | None, float | None]:
    """Limit `bounds` to the possible changes. A bound far beyond both measured values is unbounded: None."""
    lower, upper = clip_difference_bounds(bounds, metric.old)
    max_magnitude = max(MAX_RATE_BOUND_RATIO * max(abs(metric.old.value or 0), abs(metric.new.value or 0)), 1)
    return lower if lower >= -max_magnitude else None, upper if upper <= max_magnitude else None


def _compute_skew_factor(difference: MetricEstimate, loss_sign: int, draws_per_unit: float) -> float:
    """Return the factor by which the units' standard deviation may understate that of the losses.

    A few units hold most of a loss, and a sample without them has both a low mean and a low spread. So a mean loss L
    is given a variance of at least LOSS_CORRELATION * L. That standard deviation is scaled by the sample's coefficient
    of variation where it is under 1, since losses that are alike in every unit show no such concentration.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        losses = loss_sign * difference.metric_function(difference.sums)
    is_measured = np.isfinite(losses) & (difference.weights > 0)
    losses, weights = losses[is_measured], difference.weights[is_measured]
    if len(losses) < 2 or losses.max() <= 0 or np.ptp(losses) == 0:
        return 1.0
    weights = weights / weights.sum()
    mean_loss = weights @ losses.clip(0)
    variance = weights @ (losses - weights @ losses) ** 2 / (1 - weights @ weights)
    return float(max(LOSS_CORRELATION * mean_loss / draws_per_unit / max(variance, mean_loss**2), 1) ** 0.5)


def _compute_unobserved_fraction(estimate: MetricEstimate, significance_level: float) -> float:
    """Return the greatest fraction of cases that can differ from all of those behind `estimate`, without its copies."""
    estimate = estimate.without_copies or estimate
    return compute_binomial_bounds(0, estimate.weights.sum(), significance_level)[1]


def evaluate_difference(bounds: Bounds, margin: float, higher_is_better: bool = True) -> Verdict:
    """Return whether the loss is under `margin`, given the bounds on new minus old."""
    lower, upper = bounds
    return check_upper_limit(margin, (-upper, -lower) if higher_is_better else bounds)
