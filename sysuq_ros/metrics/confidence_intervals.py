"""Confidence intervals for metrics, and the verdicts that follow from them.

- `RateEstimate` has bounds that are valid at any sample size.
- `MetricEstimate` has a jackknife interval over groups of recordings, for any function of additive sums.
- `ClusterSums` bounds a fraction of boxes that are correlated within clusters.

Every bound is one-sided: it is wrong with probability `significance_level`.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from math import inf, isfinite, log
from typing import Literal, NamedTuple

import numpy as np
import scipy
from numpy.typing import ArrayLike
from scipy.special import betaincinv, expit, gammaincinv, logit, rel_entr, stdtrit

from sysuq_ros.core.arrays import BoolArray, FloatArray, IntArray
from sysuq_ros.core.numerics import index_unique_values

Verdict = Literal["holds", "fails", "undecided"]
Bounds = tuple[float, float]
# Maps (significance_level, sample_factor) to the minimum interval that the event count alone justifies.
CountBounds = Callable[[float, float], Bounds]

MAX_REQUIRED_UNIT_COUNT = 10_000  # a larger requirement is reported as None
SKEW_CORRECTION = 2  # without it, a 95% bound on a fraction or a rate is wrong in 7% of simulations
MAX_RATE_BOUND_RATIO = 100  # to the measured rate; beyond it, a bound is an artefact of the log scale
MIN_DEGREES_OF_FREEDOM = 0.5  # below this, one recording is nearly all of the data


def check_upper_limit(limit: float, bounds: Bounds) -> Verdict:
    """Return the verdict on `value < limit` for a value within `bounds`."""
    lower, upper = bounds
    return "holds" if upper < limit else "fails" if lower >= limit else "undecided"


def combine_verdicts(verdicts: Iterable[Verdict]) -> Verdict:
    """Return the worst of `verdicts`, or "undecided" if there are none."""
    distinct = set(verdicts)
    return "fails" if "fails" in distinct else "holds" if distinct == {"holds"} else "undecided"


def to_finite_or_none(value: float) -> float | None:
    """Replace NaN and infinity, which JSON cannot represent, with None."""
    return value if isfinite(value) else None


def to_finite_list(values: FloatArray) -> list[float | None]:
    return list(map(to_finite_or_none, values.tolist()))


def compute_binomial_bounds(event_count: float, trial_count: float, significance_level: float) -> Bounds:
    """Return the Clopper-Pearson bounds on the event probability of independent trials."""
    remainder = trial_count - event_count
    lower = betaincinv(event_count, remainder + 1, significance_level) if event_count > 0 else 0.0
    upper = betaincinv(event_count + 1, remainder, 1 - significance_level) if event_count < trial_count else 1.0
    return float(lower), float(upper)


def _compute_hoeffding_bound(mean: float, sample_count: float, significance_level: float) -> float:
    """Return Hoeffding's upper bound on the mean of independent values in [0, 1].

    It solves sample_count * KL(mean, bound) = ln(1 / significance_level).
    """

    def compute_residual(bound: float) -> float:
        return sample_count * (rel_entr(mean, bound) + rel_entr(1 - mean, 1 - bound)) + log(significance_level)

    max_bound = np.nextafter(1, 0)  # the divergence is infinite at 1
    if mean < 1 and sample_count and compute_residual(max_bound) > 0:
        return float(scipy.optimize.brentq(compute_residual, mean, max_bound, xtol=1e-15))
    return 1.0


@dataclass(frozen=True)
class RateEstimate:
    """The mean of values in [0, 1], where only values from different groups are independent."""

    unit_count: int  # of independent units: groups, or values if there are no groups
    pooled_mean: float
    group_mean: float  # the mean of the groups' means
    is_binary: bool  # each unit has one value, which is 0 or 1

    @classmethod
    def from_values(cls, values: FloatArray, groups: IntArray | None = None) -> "RateEstimate":
        if len(values) == 0:
            return cls(0, 0.0, 0.0, True)
        unit_means = values
        if groups is not None:
            _, group_indices, group_sizes = np.unique(groups, return_inverse=True, return_counts=True)
            unit_means = np.bincount(group_indices, values) / group_sizes
        is_binary = len(unit_means) == len(values) and bool(((values == 0) | (values == 1)).all())
        return cls(len(unit_means), float(values.mean()), float(unit_means.mean()), is_binary)

    def compute_bounds(self, significance_level: float, sample_factor: float = 1.0) -> Bounds:
        """Return the bounds for a sample `sample_factor` times this size."""
        unit_count = self.unit_count * sample_factor
        if self.is_binary:
            return compute_binomial_bounds(self.pooled_mean * unit_count, unit_count, significance_level)
        # Each bound uses the more conservative mean, so that many small groups cannot mask one large failing group.
        low, high = sorted((self.pooled_mean, self.group_mean))
        return (
            1 - _compute_hoeffding_bound(1 - low, unit_count, significance_level),
            _compute_hoeffding_bound(high, unit_count, significance_level),
        )


class MetricScale(Enum):
    """The range of a metric, as (minimum, maximum)."""

    FRACTION = (0.0, 1.0)
    RATE = (0.0, inf)
    AT_MOST_ONE = (-inf, 1.0)
    ANY = (-inf, inf)


@dataclass(frozen=True)
class MetricEstimate:
    """A metric measured on recordings, with a confidence interval for new recordings.

    The metric is a function of sums that are additive over recordings. The standard error is the leave-one-out
    jackknife's, and the interval uses Student's t. Unequal recordings carry less information than their count, so the
    degrees of freedom come from Kish's effective sample size. `python test/support/comparisons.py` simulates the
    coverage.
    """

    sums: FloatArray  # one row per independent unit
    metric_function: Callable[[FloatArray], FloatArray]  # maps each row of sums to the metric, or to NaN if undefined
    weights: FloatArray  # each unit's weight in the metric
    scale: MetricScale
    count_bounds: CountBounds | None = None  # recordings without any failure have zero variance, but prove little
    count_factor: float = 1.0  # the fraction of the trials behind `count_bounds` that are distinct
    without_copies: "MetricEstimate | None" = None  # the interval covers this estimate's, so that no copy narrows it

    @classmethod
    def from_ratio(
        cls,
        numerators: ArrayLike,
        denominators: ArrayLike,
        scale: MetricScale = MetricScale.FRACTION,
        count_bounds: CountBounds | None = None,
    ) -> "MetricEstimate":
        """Estimate sum(numerators) / sum(denominators), from one value of each per recording."""
        sums = np.column_stack((numerators, denominators)).astype(np.float64)
        return cls(sums, lambda totals: totals[:, 0] / totals[:, 1], sums[:, 1], scale, count_bounds)

    def __sub__(self, other: "MetricEstimate") -> "MetricEstimate":
        """Return the paired difference of two estimates on the same recordings."""
        column_count = self.sums.shape[1]

        def compute_difference(sums: FloatArray) -> FloatArray:
            return self.metric_function(sums[:, :column_count]) - other.metric_function(sums[:, column_count:])

        sums = np.hstack((self.sums, other.sums))
        without_copies = self.without_copies and other.without_copies and self.without_copies - other.without_copies
        weights = self.weights + other.weights
        return MetricEstimate(sums, compute_difference, weights, MetricScale.ANY, without_copies=without_copies)

    def sum_rows(self, group_indices: IntArray) -> "MetricEstimate":
        """Return the estimate with one row per group. `group_indices` has each row's group, numbered from 0."""
        weights = np.bincount(group_indices, self.weights)
        sums = np.zeros((len(weights), self.sums.shape[1]))
        np.add.at(sums, group_indices, self.sums)
        return replace(self, sums=sums, weights=weights)

    @cached_property
    def value(self) -> float | None:
        (value,) = self._evaluate(self.sums.sum(axis=0, keepdims=True))
        return to_finite_or_none(float(value))

    @property
    def unit_count(self) -> int:
        return int((self.weights > 0).sum())

    def compute_bounds(self, significance_level: float, sample_factor: float = 1.0) -> Bounds:
        """Return approximate bounds for a sample `sample_factor` times this size."""
        lower, upper = self._compute_row_bounds(significance_level, sample_factor)
        if self.without_copies is None:
            return lower, upper
        other_lower, other_upper = self.without_copies.compute_bounds(significance_level, sample_factor)
        return min(lower, other_lower), max(upper, other_upper)

    def _compute_row_bounds(self, significance_level: float, sample_factor: float) -> Bounds:
        minimum, maximum = self.scale.value
        if self.value is None or self.unit_count < 2 or not np.isfinite(self._standard_error):
            return minimum, maximum
        degrees_of_freedom = sample_factor * self.weights.sum() ** 2 / (self.weights**2).sum() - 1
        if degrees_of_freedom < MIN_DEGREES_OF_FREEDOM:
            return minimum, maximum
        # Failures concentrate in a few recordings, and a sample without those has both a low mean and a low variance.
        tail_probability = significance_level if self.scale is MetricScale.ANY else significance_level / SKEW_CORRECTION
        quantile = float(stdtrit(degrees_of_freedom, 1 - tail_probability))
        half_width = quantile * self._standard_error / sample_factor**0.5
        endpoints = [self.value - half_width, self.value + half_width]
        endpoints += _compute_transformed_endpoints(self.value, half_width, self.scale)
        if self.count_bounds:
            lower, upper = self.count_bounds(significance_level, sample_factor * self.count_factor)
            endpoints += [min(lower, self.value), max(upper, self.value)]
        return max(min(endpoints), minimum), min(max(endpoints), maximum)

    def estimate_required_units(self, is_decided: Callable[[Bounds], bool], significance_level: float) -> int | None:
        """Estimate the total number of similar recordings whose bounds satisfy `is_decided`, at the current value."""

        def is_sufficient(unit_count: int) -> bool:
            return is_decided(self.compute_bounds(significance_level, unit_count / max(self.unit_count, 1)))

        unit_counts = range(self.unit_count + 1, MAX_REQUIRED_UNIT_COUNT)
        index = bisect_left(unit_counts, True, key=is_sufficient)
        return unit_counts[index] if index < len(unit_counts) else None

    @cached_property
    def _standard_error(self) -> float:
        replicates = self._evaluate(self.sums.sum(axis=0) - self.sums[self.sums.any(axis=1)])
        return float(np.sqrt((len(replicates) - 1) * replicates.var())) if len(replicates) else inf

    def _evaluate(self, sums: FloatArray) -> FloatArray:
        with np.errstate(divide="ignore", invalid="ignore"):
            return self.metric_function(sums)


def _compute_transformed_endpoints(value: float, half_width: float, scale: MetricScale) -> list[float]:
    """Return the interval on the logit or log scale, which extends further away from the nearer limit of `scale`."""
    offsets = np.array([-half_width, half_width])
    if scale is MetricScale.FRACTION and 0 < value < 1:
        return list(map(float, expit(logit(value) + offsets / (value * (1 - value)))))
    if scale is MetricScale.RATE and value > 0:
        with np.errstate(over="ignore"):
            lower, upper = map(float, value * np.exp(offsets / value))
        return [lower, upper if upper <= MAX_RATE_BOUND_RATIO * value else inf]
    return []


def clip_difference_bounds(bounds: Bounds, old: MetricEstimate) -> Bounds:
    """Limit the `bounds` on a change from `old` to the changes that keep the metric within its range."""
    if old.value is None:
        return bounds
    minimum, maximum = old.scale.value
    lower, upper = np.clip(bounds, minimum - old.value, maximum - old.value).tolist()
    return lower, upper


def make_binomial_bounds(event_count: float, trial_count: float) -> CountBounds:
    def compute_bounds(significance_level: float, sample_factor: float) -> Bounds:
        return compute_binomial_bounds(event_count * sample_factor, trial_count * sample_factor, significance_level)

    return compute_bounds


def make_poisson_bounds(event_count: float, exposure: float) -> CountBounds:
    """Return count bounds on the number of events per unit of `exposure`."""

    def compute_bounds(significance_level: float, sample_factor: float) -> Bounds:
        lower = gammaincinv(event_count * sample_factor, significance_level) if event_count else 0.0
        upper = gammaincinv(event_count * sample_factor + 1, 1 - significance_level)
        return float(lower / (exposure * sample_factor)), float(upper / (exposure * sample_factor))

    return compute_bounds


def make_unseen_case_bounds(trial_count: float, perfect_value: float) -> CountBounds:
    """Return count bounds that allow for a case absent from all `trial_count` trials.

    On that case the metric is taken to differ by 1 from `perfect_value`, which is 0 or 1. Only the worse side is
    constrained.
    """

    def compute_bounds(significance_level: float, sample_factor: float) -> Bounds:
        _, probability = compute_binomial_bounds(0, trial_count * sample_factor, significance_level)
        return (inf, probability) if perfect_value == 0 else (1 - probability, -inf)

    return compute_bounds


class ClusterSums(NamedTuple):
    """Sums over clusters, each of n boxes with y successes. They are additive over recordings.

    A cluster holds correlated boxes, such as those of one object or of one persistent false positive.
    """

    cluster_count: float
    sum_n: float
    sum_y: float
    sum_nn: float
    sum_ny: float
    sum_yy: float

    @property
    def success_rate(self) -> float | None:
        return self.sum_y / self.sum_n if self.sum_n else None

    def compute_correlation(self) -> float:
        """Return the intraclass correlation: that of two boxes in one cluster."""
        rate = self.success_rate
        if rate is None or rate in (0, 1) or self.sum_nn == self.sum_n:
            return 1.0
        excess_variance = self._sum_squared_residuals() / (rate * (1 - rate)) - self.sum_n
        return float(np.clip(excess_variance / (self.sum_nn - self.sum_n), 0, 1))

    def compute_upper_bound(self, correlation: float, significance_level: float) -> float:
        """Return the Clopper-Pearson upper bound on the success rate, at the effective sample size.

        That size is the smaller of two estimates: one from `correlation`, which is measured on all the data, and one
        from the residuals of these clusters.
        """
        rate = self.success_rate or 0.0
        sample_size = self.sum_n**2 / (self.sum_n + correlation * (self.sum_nn - self.sum_n))
        if self.cluster_count > 1 and (residual_sum := self._sum_squared_residuals()) > 1e-9:
            uncorrected_size = rate * (1 - rate) * self.sum_n**2 / residual_sum
            sample_size = min(sample_size, uncorrected_size * (self.cluster_count - 1) / self.cluster_count)
        return compute_binomial_bounds(rate * sample_size, sample_size, significance_level)[1]

    def _sum_squared_residuals(self) -> float:
        """Return the sum of (y - success_rate * n)^2."""
        rate = self.success_rate or 0.0
        return self.sum_yy - 2 * rate * self.sum_ny + rate**2 * self.sum_nn


def compute_cluster_sums(is_success: BoolArray, clusters: IntArray, groups: IntArray, group_count: int) -> FloatArray:
    """Return one row of `ClusterSums` fields per group, from each box's success, cluster and group."""
    keys, key_indices = index_unique_values(clusters * group_count + groups)
    n = np.bincount(key_indices, minlength=len(keys)).astype(np.float64)
    y = np.bincount(key_indices[is_success], minlength=len(keys)).astype(np.float64)
    terms = (None, n, y, n * n, n * y, y * y)
    return np.column_stack([np.bincount(keys % group_count, term, group_count) for term in terms])
