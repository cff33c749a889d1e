"""Sub-level sets: the perturbations under which the mean cost is below a threshold.

This is analysis 2 of Deglurkar et al. (2024). `sublevel_search` selects the points at which a cost is evaluated.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy
from numpy.typing import ArrayLike
from scipy.special import ndtri, stdtrit

from sysuq_ros.analysis.gaussian_process import GaussianProcess, Kernel, PriorMean
from sysuq_ros.core.arrays import BoolArray, FloatArray
from sysuq_ros.core.errors import InputError

# The Monte Carlo estimate of `size_interval` uses this many points and posterior samples.
INTERVAL_POINT_COUNT = 600
INTERVAL_SAMPLE_COUNT = 400


@dataclass(frozen=True)
class SublevelSetSummary:
    """The values that every study reports for a sub-level set."""

    threshold: float
    cost: float | None  # without perturbation; None if that evaluation failed
    size: float | None  # None if no set was estimated
    size_interval: tuple[float, float] | None = None

    @property
    def meets_limit(self) -> bool:
        return self.cost is not None and self.cost < self.threshold


class SublevelSet:
    """The points where mu + beta sigma < threshold, and where the nearest evaluation did not fail."""

    def __init__(
        self,
        axes: Sequence[FloatArray],
        points: FloatArray,
        values: FloatArray,
        threshold: float,
        gamma: float,
        prior_mean: PriorMean,
        error_covariance: FloatArray | None = None,
        initial_kernel: Kernel | None = None,
    ) -> None:
        """Fit the cost's `values` at `points`. `axes` define the grid. A non-finite value is a failed evaluation."""
        self.axes = list(axes)
        self.points = points
        self.values = values
        self.threshold = threshold
        self.beta = float(ndtri(gamma))
        self.failed = ~np.isfinite(values)
        self.failures: list[tuple[list[float], str]] = []  # the point and the reason of each failed evaluation
        self._failed_points = points[self.failed]
        self._low, self._high = np.array([axis[[0, -1]] for axis in axes]).T
        is_valid = ~self.failed
        self.process = None
        if is_valid.sum() >= 2:
            covariance = None if error_covariance is None else error_covariance[np.ix_(is_valid, is_valid)]
            self.process = GaussianProcess(
                self.normalize_points(points[is_valid]), values[is_valid], covariance, prior_mean, initial_kernel
            )

    def add_failure(self, point: FloatArray, reason: str) -> None:
        """Record a failed evaluation that is not in `points`. Call this before reading the size, which is cached."""
        self.failures.append((point.tolist(), reason))
        self._failed_points = np.vstack((self._failed_points, point))

    def normalize_points(self, points: FloatArray) -> FloatArray:
        """Map `points` to the unit cube."""
        return (points - self._low) / (self._high - self._low)

    def predict(self, points: ArrayLike) -> tuple[FloatArray, FloatArray]:
        """Return the mean cost at `points` and its upper bound, which is infinite where the cost is unknown."""
        coordinates = np.asarray(points, np.float64)
        if coordinates.shape[-1:] != (len(self.axes),) and len(self.axes) > 1:
            raise InputError(f"`points=` has shape {coordinates.shape}: give {len(self.axes)} coordinates per point")
        unit_points = self.normalize_points(coordinates.reshape(-1, len(self.axes)))
        if self.process is None:
            return np.full(len(unit_points), np.nan), np.full(len(unit_points), np.inf)
        mean, std = self.process.predict(unit_points)
        return mean, np.where(self.get_known_mask(unit_points), mean + self.beta * std, np.inf)

    def get_known_mask(self, unit_points: FloatArray) -> BoolArray:
        """Select the `unit_points` in the unit cube that are nearer to a successful evaluation than to a failed one."""
        is_in_cube = np.abs(unit_points - 0.5).max(axis=1) <= 0.5 + 1e-9
        if len(self._failed_points) == 0:
            return is_in_cube
        failure_distances, success_distances = (
            scipy.spatial.distance.cdist(unit_points, self.normalize_points(points)).min(axis=1, initial=np.inf)
            for points in (self._failed_points, self.points[~self.failed])
        )
        return is_in_cube & (success_distances < failure_distances)

    def contains(self, points: ArrayLike) -> BoolArray:
        return self.predict(points)[1] < self.threshold

    @cached_property
    def on_grid(self) -> tuple[FloatArray, FloatArray]:
        """The mean cost and its upper bound at each point of the flattened grid."""
        return self.predict(build_grid(self.axes))

    @property
    def inside(self) -> BoolArray:
        """The membership of each grid point, with one array dimension per axis."""
        return (self.on_grid[1] < self.threshold).reshape([len(axis) for axis in self.axes])

    @property
    def size(self) -> float:
        """The fraction of the grid that is in the set."""
        return float(self.inside.mean())

    @cached_property
    def size_interval(self) -> tuple[float, float]:
        """A 90% credible interval for the fraction where the true cost is below the threshold. `size` is biased low."""
        if self.process is None:
            return 0.0, 1.0
        # An additive recurrence on the generalized golden ratio has low discrepancy in any dimension.
        golden_ratio = max(np.roots([1, *[0] * (len(self.axes) - 1), -1, -1]).real)
        increments = golden_ratio ** -np.arange(1.0, len(self.axes) + 1)
        unit_points = (0.5 + np.outer(np.arange(INTERVAL_POINT_COUNT), increments)) % 1
        is_known = self.get_known_mask(unit_points)
        samples = self.process.sample_posterior(unit_points, INTERVAL_SAMPLE_COUNT)
        sizes = ((samples < self.threshold) & is_known).mean(axis=1)
        # The posterior mean's set on the full grid corrects the discretization error of these few points.
        coarse_size = ((self.process.predict(unit_points)[0] < self.threshold) & is_known).mean()
        grid_size = ((self.on_grid[0] < self.threshold) & np.isfinite(self.on_grid[1])).mean()
        low, high = np.clip(np.quantile(sizes, (0.05, 0.95)) + grid_size - coarse_size, 0, 1)
        return float(low), float(high)


def build_grid(axes: Sequence[FloatArray]) -> FloatArray:
    """Return the Cartesian product of `axes`, with one point per row."""
    return np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, len(axes))


def fit_sweep_set(
    axes: Sequence[FloatArray],
    points: FloatArray,
    costs: FloatArray,
    threshold: float,
    gamma: float,
    prior_mean: PriorMean,
) -> SublevelSet:
    """Fit a set to `costs`, with one row per recording and one column per point. The means' errors are correlated."""
    recording_count = len(costs)
    covariance = np.zeros((len(points), len(points)))
    if recording_count > 1:
        # The covariance is itself an estimate: Student's quantile keeps the coverage at gamma with few recordings.
        quantile_ratio = float(stdtrit(recording_count - 1, gamma) / ndtri(gamma))
        covariance = np.cov(costs, rowvar=False) / recording_count * quantile_ratio**2
    return SublevelSet(axes, points, costs.mean(axis=0), threshold, gamma, prior_mean, covariance)


def find_intervals(grid: FloatArray, is_inside: BoolArray) -> list[tuple[float, float]]:
    """Return the first and last grid point of each contiguous interval of a one-dimensional set."""
    edges = np.flatnonzero(np.diff(is_inside, prepend=False, append=False))
    return [(float(grid[start]), float(grid[end - 1])) for start, end in edges.reshape(-1, 2)]
