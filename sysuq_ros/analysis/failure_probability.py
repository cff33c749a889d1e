"""The failure probability P(C > c | l, z), and the specification on it: analysis 1 of Deglurkar et al. (2024).

C is the system's cost, c its threshold, l the uncertainty level of an upstream module, and z the scenario. The
specification is: sum over l and z of P(C > c | l, z) P(l | z) P(z) < alpha.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import ceil
from typing import Any, NamedTuple

import numpy as np
import scipy
from numpy.typing import ArrayLike, NDArray

from sysuq_ros.core.arrays import FloatArray, IntArray
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.numerics import round_to_bins
from sysuq_ros.metrics.confidence_intervals import Bounds, RateEstimate, Verdict, check_upper_limit

DEFAULT_BIN_WIDTH = 0.1
DEFAULT_CONFIDENCE = 0.95
MAX_BIN_COUNT = 10_000
MAX_SAMPLE_FACTOR = 1e6  # if this multiple of the data would not decide the verdict, `more_units` is None
Cell = tuple[str, tuple[float, ...]]  # a scenario, and the centre of a bin of l


@dataclass(frozen=True)
class FailureBin:
    """P(C > c | l, z) for one scenario and one bin of l."""

    z: str
    level: tuple[float, ...]
    count: int
    failures: int
    units: int  # the number of independent units: rows, or groups
    probability: float
    lower_bound: float
    upper_bound: float
    share: float  # P(l | z) in the sample
    largest_share: float | None  # the maximum P(l | z) by the point estimates, with the other bins in proportion


@dataclass(frozen=True)
class ProbabilityBounds:
    units: int
    lower_bound: float
    upper_bound: float
    verdict: Verdict

    @classmethod
    def from_bounds(cls, unit_count: int, bounds: Bounds, alpha: float) -> "ProbabilityBounds":
        return cls(unit_count, *bounds, check_upper_limit(alpha, bounds))


@dataclass(frozen=True)
class SpecificationSummary:
    """The result of a specification, without its table."""

    threshold: float
    alpha: float
    confidence: float  # of each one-sided bound
    probability: float | None  # a scenario without rows counts as 1
    lower_bound: float
    upper_bound: float
    verdict: Verdict
    units: int
    more_units: int | None  # the estimated additional units that would decide it; None if decided, or if none would
    rows: ProbabilityBounds  # with the rows taken as independent
    largest_shift: float | None  # in total variation, of each P(l | z) among non-empty bins, by the point estimates
    assured_shift: float | None  # the same at the level `confidence`, into any bin

    def get_bounds(self) -> ProbabilityBounds:
        return ProbabilityBounds(self.units, self.lower_bound, self.upper_bound, self.verdict)


@dataclass(frozen=True)
class Specification(SpecificationSummary):
    bins: list[FailureBin]  # the non-empty ones; the probability in any other bin is unknown


class Stratum(NamedTuple):
    weight: float
    rate: RateEstimate


@dataclass(frozen=True)
class Observations:
    """One row per run of the system: its cost, uncertainty level l, scenario z and group."""

    cost: FloatArray | None
    level: FloatArray  # one column per component of l
    z: NDArray[np.str_]  # empty strings if there is only one scenario
    group: IntArray | None

    @classmethod
    def from_columns(
        cls, cost: ArrayLike | None, level: ArrayLike, z: ArrayLike | None, group: ArrayLike | None
    ) -> "Observations":
        levels = np.asarray(level, np.float64)
        costs = None if cost is None else np.asarray(cost, np.float64)
        levels = levels[:, None] if levels.ndim == 1 else levels
        if levels.ndim != 2:
            raise InputError(f"l has shape {levels.shape}: give one value, or one row of values, for each run")
        for name, column in (("cost", costs), ("z", z), ("group", group)):
            if column is not None and np.shape(column) != (len(levels),):
                raise InputError(
                    f"{name} has shape {np.shape(column)}, but l has {len(levels)} rows: give one value for each row"
                )
        if not (is_valid := np.abs(levels) < 1e12).all():
            raise InputError(f"l has a missing or out-of-range value, {levels[~is_valid][0]:g}: give finite numbers")
        if costs is not None and np.isnan(costs).any():
            raise InputError("cost has a missing value, nan: give numbers, with inf as the cost of a failed run")
        names, indices = np.unique(np.full(len(levels), "") if z is None else np.asarray(z, str), return_inverse=True)
        scenarios = np.array([normalize_scenario_name(name) for name in names], str)[indices]
        groups = None if group is None else np.unique(np.asarray(group, str), return_inverse=True)[1]
        return cls(costs, levels, scenarios, groups)

    def __len__(self) -> int:
        return len(self.level)

    def get_failures(self, threshold: float) -> FloatArray:
        """Return 1.0 for each row whose cost exceeds `threshold`, and 0.0 for the others."""
        if self.cost is None:
            raise InputError("cost is missing: give the cost of each run")
        return (self.cost > threshold).astype(np.float64)

    def iter_cells(self, bin_widths: tuple[float, ...]) -> Iterator[tuple[Cell, IntArray]]:
        """Yield each non-empty cell with its row indices, sorted by scenario and level."""
        if len(bin_widths) != self.level.shape[1] or not all(width > 0 for width in bin_widths):
            raise InputError(
                f"`bin_width=` is {bin_widths}, and l has {self.level.shape[1]} columns: "
                "give one positive width for each column"
            )
        names, scenario_indices = np.unique(self.z, return_inverse=True)
        level_indices = (round_to_bins(column, width) for column, width in zip(self.level.T, bin_widths, strict=True))
        keys = np.column_stack([scenario_indices, *level_indices])
        order = np.lexsort(keys.T[::-1])
        cell_offsets = np.flatnonzero(np.diff(keys[order], axis=0).any(axis=1)) + 1
        if len(cell_offsets) >= MAX_BIN_COUNT:
            raise InputError(f"l and z make over {MAX_BIN_COUNT} bins with `bin_width=` {bin_widths}: increase it")
        for rows in np.split(order, cell_offsets) if len(self) else ():
            key = keys[rows[0]]
            yield (str(names[key[0]]), tuple((key[1:] * bin_widths).round(9).tolist())), rows

    def estimate_rate(self, values: FloatArray, rows: NDArray[Any] | slice = slice(None)) -> RateEstimate:
        """Estimate the mean of `values` over `rows`."""
        return RateEstimate.from_values(values[rows], None if self.group is None else self.group[rows])

    def stratify(self, values: FloatArray, p_z: Mapping[str, float] | None) -> list[Stratum]:
        """Estimate the mean of `values` in each scenario of `p_z`. Without `p_z`, all rows are one stratum."""
        if p_z is None:
            return [Stratum(1.0, self.estimate_rate(values))]
        if missing := set(self.z.tolist()) - p_z.keys():
            raise InputError(f"P(z) lacks the scenario '{min(missing)}': give the probability of every scenario")
        return [Stratum(weight, self.estimate_rate(values, self.z == name)) for name, weight in p_z.items() if weight]


def normalize_scenario_name(value: Any) -> str:
    """Return one canonical name for equivalent spellings, such as 1, 1.0 and True, or City and city."""
    text = str(value).strip().lower()
    return {"true": "1", "false": "0"}.get(text, text.removesuffix(".0"))


def normalize_scenario_probabilities(p_z: Mapping[Any, float] | None) -> dict[str, float] | None:
    """Validate `p_z`, and return it with canonical names and a sum of exactly 1."""
    if p_z is None:
        return None
    probabilities = {normalize_scenario_name(name): float(probability) for name, probability in p_z.items()}
    total = sum(probabilities.values())
    if min(probabilities.values(), default=-1) < 0 or not abs(total - 1) <= 0.011:
        raise InputError(f"P(z) sums to {total:g}: give probabilities in [0, 1] that sum to 1")
    return {name: probability / total for name, probability in probabilities.items()}


def broadcast_bin_widths(bin_width: ArrayLike, observations: Observations) -> tuple[float, ...]:
    """Return `bin_width` as a tuple, repeating a single width for each column of l."""
    widths = np.ravel(bin_width).astype(float).tolist()
    return tuple(widths * observations.level.shape[1] if len(widths) == 1 else widths)


def compute_total_estimate(strata: Sequence[Stratum]) -> float:
    """Return the weighted sum of the rates. An empty stratum has the rate 1."""
    return sum(weight * (rate.pooled_mean if rate.unit_count else 1) for weight, rate in strata)


def compute_total_bounds(strata: Sequence[Stratum], significance_level: float, sample_factor: float = 1.0) -> Bounds:
    """Return Bonferroni bounds on the weighted sum of the rates. An empty stratum has the bounds (0, 1)."""
    stratum_level = significance_level / len(strata)
    lower, upper = np.sum(
        [weight * np.array(rate.compute_bounds(stratum_level, sample_factor)) for weight, rate in strata], axis=0
    )
    return float(lower), min(float(upper), 1.0)


def specification(
    cost: ArrayLike,
    l: ArrayLike,  # noqa: E741
    z: ArrayLike | None = None,
    group: ArrayLike | None = None,
    *,
    threshold: float,
    alpha: float,
    bin_width: ArrayLike = DEFAULT_BIN_WIDTH,
    p_z: Mapping[Any, float] | None = None,
    confidence: float = DEFAULT_CONFIDENCE,
) -> Specification:
    """Test whether P(cost > threshold) is below alpha, and tabulate it by uncertainty level.

    Args:
        cost: The cost of each run of the system.
        l: The upstream module's uncertainty level in each run: one or more columns, binned by rounding.
        z: Each run's scenario.
        group: Each run's group, such as its recording. Runs of one group may be dependent.
        threshold: A run fails if its cost exceeds this.
        alpha: The limit on the failure probability.
        bin_width: The bin width of l: one for all columns, or one for each.
        p_z: Each scenario's probability. By default, its frequency in the sample.
        confidence: The confidence level of each one-sided bound.

    Example:
        >>> result = specification([0.0] * 99 + [1.0], l=[0.1] * 100, threshold=0.5, alpha=0.1)
        >>> result.verdict, round(result.upper_bound, 3)
        ('holds', 0.047)
    """
    observations = Observations.from_columns(cost, l, z, group)
    bin_widths = broadcast_bin_widths(bin_width, observations)
    return evaluate_specification(
        observations, threshold, alpha, bin_widths, normalize_scenario_probabilities(p_z), confidence
    )


def evaluate_specification(
    observations: Observations,
    threshold: float,
    alpha: float,
    bin_widths: tuple[float, ...],
    p_z: dict[str, float] | None,
    confidence: float,
) -> Specification:
    """Do the same as `specification`, for normalized inputs."""
    _validate_limits(threshold, alpha, confidence)
    significance_level = 1 - confidence
    failures = observations.get_failures(threshold)
    strata = observations.stratify(failures, p_z)
    probability = compute_total_estimate(strata)
    unit_count = observations.estimate_rate(failures).unit_count
    total = ProbabilityBounds.from_bounds(unit_count, compute_total_bounds(strata, significance_level), alpha)
    row_bounds = compute_total_bounds(replace(observations, group=None).stratify(failures, p_z), significance_level)
    names, row_counts = np.unique(observations.z, return_counts=True)
    p_z = p_z or dict(zip(names.tolist(), (row_counts / len(observations)).tolist(), strict=True))
    bins = _build_bins(observations, failures, bin_widths, significance_level, p_z, alpha - probability)
    return Specification(
        threshold=threshold,
        alpha=alpha,
        confidence=confidence,
        probability=probability if len(observations) else None,
        **vars(total),
        more_units=_estimate_additional_units(strata, total, significance_level, alpha),
        rows=ProbabilityBounds.from_bounds(len(observations), row_bounds, alpha),
        bins=bins,
        largest_shift=_compute_max_shift(bins, p_z, alpha - probability),
        # A shift of d in total variation changes a probability by at most d.
        assured_shift=alpha - total.upper_bound if total.verdict == "holds" else None,
    )


def _validate_limits(threshold: float, alpha: float, confidence: float) -> None:
    if not np.isfinite(threshold):
        raise InputError(f"`threshold=` is {threshold}: give a finite number")
    if not 0 < alpha < 1:
        raise InputError(f"`alpha=` is {alpha}: give a value between 0 and 1")
    if not 0.5 < confidence < 1:
        raise InputError(f"`confidence=` is {confidence}: give a value between 0.5 and 1")


def _build_bins(
    observations: Observations,
    failures: FloatArray,
    bin_widths: tuple[float, ...],
    significance_level: float,
    p_z: Mapping[str, float],
    slack: float,
) -> list[FailureBin]:
    """Tabulate P(C > c | l, z). `slack` is alpha minus the total failure probability."""
    scenario_totals = {z: (int((observations.z == z).sum()), failures[observations.z == z].sum()) for z in p_z}
    bins = []
    for (z, level), rows in observations.iter_cells(bin_widths):
        rate = observations.estimate_rate(failures, rows)
        lower, upper = rate.compute_bounds(significance_level)
        failure_count = int(failures[rows].sum())
        scenario_row_count, scenario_failure_count = scenario_totals[z]
        fraction = len(rows) / scenario_row_count
        other_row_count = scenario_row_count - len(rows)
        other_rate = (scenario_failure_count - failure_count) / other_row_count if other_row_count else rate.pooled_mean
        bins.append(
            FailureBin(
                z=z,
                level=level,
                count=len(rows),
                failures=failure_count,
                units=rate.unit_count,
                probability=rate.pooled_mean,
                lower_bound=lower,
                upper_bound=upper,
                share=fraction,
                largest_share=_compute_max_bin_fraction(fraction, p_z[z] * (rate.pooled_mean - other_rate), slack),
            )
        )
    return bins


def _compute_max_bin_fraction(fraction: float, slope: float, slack: float) -> float | None:
    """Return the maximum P(l | z) of a bin that meets the specification, or None if no value does.

    `slope` is the derivative of the total failure probability with respect to the bin's current `fraction`.
    """
    if slope <= 0:
        return 1.0 if slope * (1 - fraction) < slack else None
    max_fraction = fraction + slack / slope
    return min(float(max_fraction), 1.0) if max_fraction > 0 else None


def _compute_max_shift(bins: Sequence[FailureBin], p_z: Mapping[str, float], slack: float) -> float | None:
    """Return the total variation by which every P(l | z) may shift before the failure probability rises by `slack`.

    In the worst case, each scenario's mass moves from its bins with the lowest failure rates to that with the highest.
    """
    if slack <= 0 or not bins:
        return None
    curves = []  # of each scenario: the increase as a piecewise linear function of the shift
    for z, weight in p_z.items():
        if scenario_bins := sorted((cell.probability, cell.share) for cell in bins if cell.z == z):
            rates, fractions = np.array(scenario_bins).T
            increases = weight * np.append(0, (fractions * (rates[-1] - rates)).cumsum())
            curves.append((np.append(0, fractions.cumsum()), increases))
    shifts = np.unique(np.concatenate([breakpoints for breakpoints, _ in curves]))
    total_increases = np.sum([np.interp(shifts, *curve) for curve in curves], axis=0)
    return 1.0 if total_increases[-1] < slack else float(np.interp(slack, total_increases, shifts))


def _estimate_additional_units(
    strata: Sequence[Stratum], total: ProbabilityBounds, significance_level: float, alpha: float
) -> int | None:
    """Estimate the number of additional units that would decide the verdict, at the current rates."""

    def compute_margin(sample_factor: float) -> float:
        """Return the distance from alpha to the nearer bound. It is positive while the verdict is undecided."""
        lower, upper = compute_total_bounds(strata, significance_level, sample_factor)
        return min(upper - alpha, alpha - lower)

    if total.verdict != "undecided" or compute_margin(MAX_SAMPLE_FACTOR) > 0:
        return None
    return max(ceil(total.units * (scipy.optimize.brentq(compute_margin, 1, MAX_SAMPLE_FACTOR, xtol=1e-6) - 1)), 1)
