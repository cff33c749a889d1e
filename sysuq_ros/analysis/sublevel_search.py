"""Estimate the sub-level sets of black-box costs with few evaluations, selected by an acquisition function."""

from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BeforeValidator, Field, PositiveInt
from scipy.special import ndtr

from sysuq_ros.analysis.gaussian_process import GaussianProcess, Kernel, PriorMean
from sysuq_ros.analysis.sublevel_set import SublevelSet, build_grid
from sysuq_ros.core.arrays import FloatArray
from sysuq_ros.core.errors import InputError, summarize_error
from sysuq_ros.core.settings import Settings, to_lower_case, validate_settings

DEFAULT_POINTS_PER_AXIS = {1: 401, 2: 201, 3: 41, 4: 17}  # of the grid, by the number of axes
MAX_GRID_POINT_COUNT = 2_000_000
CANDIDATE_COUNT = 8000
COLD_START_PERIOD = 5  # in fits of one cost; the other fits start from the previous kernel
MILE_CANDIDATE_COUNT = 400
MILE_POINT_COUNT = 2500
RMILE_EPSILON = 1e-8  # both constants of RMILE, relative to the scale of the costs

# Maps a point to each cost's value there, or to the exception that its evaluation raised.
CostFunction = Callable[[FloatArray], Mapping[str, float | Exception]]
# Maps (process, candidates in the unit cube, threshold, beta, rng) to a score for each candidate.
AcquisitionFunction = Callable[[GaussianProcess, FloatArray, float, float, np.random.Generator], FloatArray]
AcquisitionName = Literal["straddle", "mile", "rmile", "grid", "random"]


class SearchSettings(Settings):
    evaluations: int = Field(35, ge=3, le=2000)
    initial: int | None = Field(
        None, ge=2, description="Space-filling evaluations before the adaptive ones. By default 2 per axis, plus 1."
    )
    acquisition: Annotated[AcquisitionName, BeforeValidator(to_lower_case)] = "rmile"
    gamma: float = Field(0.9, gt=0.5, lt=1, description="The confidence with which a point must lie in the set.")
    prior_mean: Annotated[PriorMean, BeforeValidator(to_lower_case)] = "quadratic"
    grid: tuple[PositiveInt, ...] | None = Field(None, description="Points along each axis.")
    seed: int = Field(0, ge=0)


def sublevel_set(
    cost: Callable[[FloatArray], float],
    bounds: ArrayLike,
    threshold: float,
    evaluations: int = 35,
    seed: int = 0,
    **settings: Any,
) -> SublevelSet:
    """Estimate the set on which a cost is below a threshold, with few evaluations.

    An evaluation that raises or is not finite is listed in `failures`, and the points nearest to it are excluded.

    Args:
        cost: A function from a point to its cost.
        bounds: A pair (low, high) for each of one to four axes.
        threshold: The limit on the cost.
        evaluations: The maximum number of calls of `cost`.
        seed: The seed for the selection of points.
        **settings: `acquisition`, `initial`, `gamma`, `prior_mean` and `grid`, as in docs/own-system.md.

    Example:
        >>> safe = sublevel_set(lambda point: point[0] ** 2, bounds=[(-2, 2)], threshold=1.0, evaluations=12)
        >>> round(safe.size, 1), safe.contains([0.5, 1.5]).tolist()
        (0.5, [True, False])
    """

    def evaluate_cost(point: FloatArray) -> dict[str, float | Exception]:
        try:
            return {"cost": np.asarray(cost(point), np.float64).item()}
        except Exception as error:
            return {"cost": error}

    search_settings = validate_settings(SearchSettings, {"evaluations": evaluations, "seed": seed, **settings}, "")
    return find_sublevel_sets(evaluate_cost, bounds, {"cost": threshold}, search_settings)["cost"]


def find_sublevel_sets(
    cost_function: CostFunction, bounds: ArrayLike, thresholds: Mapping[str, float], settings: SearchSettings
) -> dict[str, SublevelSet]:
    """Estimate the set of each cost in `thresholds` from shared points, which the costs select in rotation."""
    *_, fit_final_sets = iter_search_steps(cost_function, bounds, thresholds, settings)
    sets = fit_final_sets()
    if all(cost_set.failed.all() for cost_set in sets.values()):
        _, reason = next(iter(sets.values())).failures[0]
        raise InputError(f"every evaluation failed, the first with {reason}: correct the cost function")
    return sets


def iter_search_steps(
    cost_function: CostFunction, bounds: ArrayLike, thresholds: Mapping[str, float], settings: SearchSettings
) -> Iterator[Callable[[], dict[str, SublevelSet]]]:
    """Evaluate one point per step, and yield a function that fits the sets to all evaluations so far."""
    axes = _build_axes(bounds, settings.grid)
    names = list(thresholds)
    for name, threshold in thresholds.items():
        if not np.isfinite(threshold):
            raise InputError(f"the threshold of {name} is {threshold}: give a finite number")
    rng = np.random.default_rng(settings.seed)
    low, high = np.array([axis[[0, -1]] for axis in axes]).T
    points: list[FloatArray] = []
    evaluations: list[Mapping[str, float | Exception]] = []
    previous_kernels: dict[str, Kernel | None] = {}

    def fit_set(name: str, initial_kernel: Kernel | None = None) -> SublevelSet:
        results = [evaluation[name] for evaluation in evaluations]
        values = np.array([np.nan if isinstance(result, Exception) else result for result in results])
        cost_set = SublevelSet(
            axes, np.array(points), values, thresholds[name], settings.gamma, settings.prior_mean, None, initial_kernel
        )
        cost_set.failures = [
            (points[index].tolist(), format_failure_reason(results[index])) for index in np.flatnonzero(cost_set.failed)
        ]
        return cost_set

    def fit_all_sets() -> dict[str, SublevelSet]:
        return {name: fit_set(name) for name in names}

    initial_points = _build_initial_points(settings, len(axes), rng)
    for step in range(len(initial_points) if settings.acquisition == "grid" else settings.evaluations):
        if step < len(initial_points):
            unit_point = initial_points[step]
        else:
            name = names[step % len(names)]
            is_cold_start = step // len(names) % COLD_START_PERIOD == 0
            cost_set = fit_set(name, None if is_cold_start else previous_kernels.get(name))
            previous_kernels[name] = cost_set.process.kernel if cost_set.process else None
            unit_point = select_next_point(cost_set, settings.acquisition, rng)
        points.append(low + unit_point * (high - low))
        evaluations.append(cost_function(points[-1].copy()))
        yield fit_all_sets


def select_next_point(cost_set: SublevelSet, acquisition: str, rng: np.random.Generator) -> FloatArray:
    """Return the best of a random sample of grid points, in the unit cube. Points near failures are avoided."""
    grid_points = np.column_stack([rng.choice(axis, CANDIDATE_COUNT) for axis in cost_set.axes])
    candidates = cost_set.normalize_points(grid_points)
    if cost_set.process is None:
        return candidates[0]
    is_known = cost_set.get_known_mask(candidates)
    candidates = candidates[is_known] if is_known.any() else candidates
    scores = ACQUISITION_FUNCTIONS[acquisition](cost_set.process, candidates, cost_set.threshold, cost_set.beta, rng)
    return candidates[scores.argmax()]


def format_failure_reason(result: float | Exception) -> str:
    if isinstance(result, Exception):
        return f"{type(result).__name__}: {summarize_error(result)}"
    return f"a cost of {result}"


def _build_axes(bounds: ArrayLike, grid_shape: tuple[int, ...] | None) -> list[FloatArray]:
    ranges = np.atleast_2d(np.asarray(bounds, np.float64))
    if (
        ranges.shape[1:] != (2,)
        or len(ranges) not in DEFAULT_POINTS_PER_AXIS
        or not (np.isfinite(ranges).all() and (np.diff(ranges) > 0).all())
    ):
        raise InputError(
            f"bounds is {ranges.tolist()!s:.80}: give one to four finite pairs (low, high), with low < high"
        )
    shape = grid_shape or (DEFAULT_POINTS_PER_AXIS[len(ranges)],) * len(ranges)
    if len(shape) != len(ranges) or min(shape) < 2 or np.prod(shape, dtype=float) > MAX_GRID_POINT_COUNT:
        raise InputError(
            f"grid is {list(shape)}: give 2 or more points for each of the {len(ranges)} axes, "
            f"and at most {MAX_GRID_POINT_COUNT:,} in total"
        )
    return [np.linspace(low, high, count) for (low, high), count in zip(ranges, shape, strict=True)]


def _build_initial_points(settings: SearchSettings, axis_count: int, rng: np.random.Generator) -> FloatArray:
    """Return the points of the unit cube that are evaluated before any adaptive selection."""
    if settings.acquisition == "grid":
        points_per_axis = int(settings.evaluations ** (1 / axis_count) + 1e-9)
        if points_per_axis < 2:
            raise InputError(
                f"evaluations is {settings.evaluations}, but a grid on {axis_count} axes needs "
                f"{2**axis_count} evaluations: increase it"
            )
        return build_grid([np.linspace(0, 1, points_per_axis)] * axis_count)
    if settings.acquisition == "random":
        return rng.random((settings.evaluations, axis_count))
    # A Latin hypercube. SciPy's is not used, because its points for a seed can change between releases.
    point_count = min(settings.initial or 2 * axis_count + 1, settings.evaluations)
    strata = rng.permuted(np.tile(np.arange(point_count), (axis_count, 1)), axis=1).T
    return (strata + rng.random((point_count, axis_count))) / point_count


def score_straddle(
    process: GaussianProcess, candidates: FloatArray, threshold: float, beta: float, rng: np.random.Generator
) -> FloatArray:
    """Score by randomized straddle (Inatsu et al., 2024): sqrt(B) sigma - |mu - c|, with B ~ chi-squared(2)."""
    mean, std = process.predict(candidates)
    return np.sqrt(rng.chisquare(2)) * std - np.abs(mean - threshold)


def score_mile(
    process: GaussianProcess, candidates: FloatArray, threshold: float, beta: float, rng: np.random.Generator
) -> FloatArray:
    """Score by the expected growth of the set: MILE (Zanette et al., 2018)."""
    return _compute_expected_growth(process, candidates, threshold, beta)[0]


def score_rmile(
    process: GaussianProcess, candidates: FloatArray, threshold: float, beta: float, rng: np.random.Generator
) -> FloatArray:
    """Score by robust MILE, which falls back on the posterior standard deviation where no growth is expected."""
    growth, std = _compute_expected_growth(process, candidates, threshold, beta)
    return np.maximum(growth, RMILE_EPSILON * std / process.scale)


def _compute_expected_growth(
    process: GaussianProcess, candidates: FloatArray, threshold: float, beta: float
) -> tuple[FloatArray, FloatArray]:
    """Return the expected number of points that evaluating each candidate adds to the set, and each one's sigma.

    An evaluation at x changes the mean at z with standard deviation b = |k(z, x)| / sqrt(sigma(x)^2 + noise^2), and
    leaves the variance sigma(z)^2 - b^2. The sum runs over the points nearest to the boundary of the set. A subsample
    of those and the first candidates are scored; the others get -inf.
    """
    mean, std = process.predict(candidates)
    margins = threshold - mean - beta * std
    boundary_rows = np.argsort(np.abs(margins) / np.maximum(std, 1e-300))[:MILE_POINT_COUNT]
    scored_rows = np.union1d(
        boundary_rows[:: max(2 * len(boundary_rows) // MILE_CANDIDATE_COUNT, 1)],
        np.arange(min(MILE_CANDIDATE_COUNT // 2, len(candidates))),
    )
    update_std = np.abs(process.compute_covariance(candidates[boundary_rows], candidates[scored_rows]))
    update_std /= np.hypot(std[scored_rows], process.noise_std)
    remaining_std = np.sqrt(np.maximum(std[boundary_rows, None] ** 2 - update_std**2, 0))
    z_scores = (threshold - mean[boundary_rows, None] - beta * remaining_std) / np.maximum(update_std, 1e-300)
    expected_sizes = np.full(len(candidates), -np.inf)
    expected_sizes[scored_rows] = ndtr(z_scores).sum(axis=0)
    return expected_sizes - (margins[boundary_rows] > -RMILE_EPSILON * process.scale).sum(), std


ACQUISITION_FUNCTIONS: dict[str, AcquisitionFunction] = {
    "straddle": score_straddle,
    "mile": score_mile,
    "rmile": score_rmile,
}
