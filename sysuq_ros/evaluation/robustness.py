"""The `sweep` and `robustness` sections of results.json: each cost over the sweep, and its sub-level set."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sysuq_ros.analysis.sublevel_set import SublevelSetSummary, find_intervals, fit_sweep_set
from sysuq_ros.core.arrays import BoolArray, FloatArray, IntArray
from sysuq_ros.core.serialization import UserMessage
from sysuq_ros.evaluation.requirement_checks import AmountRange
from sysuq_ros.evaluation.settings import RobustnessSettings
from sysuq_ros.metrics.confidence_intervals import to_finite_list
from sysuq_ros.metrics.mot import MotCounts
from sysuq_ros.perturbations.schedule import UNPERTURBED, PerturbationChain

COST_TITLES = {"miss_rate": "Miss rate", "false_positive_rate": "False-positive rate", "motp": "MOTP"}
# The sub-level sets use the mean over recordings, as in Deglurkar et al. (2024). Every other metric is pooled.
MEAN_COST_TITLES = {
    "miss_rate": "Mean miss rate",
    "false_positive_rate": "Mean false-positive rate",
    "motp": "Mean MOTP",
}


@dataclass(frozen=True)
class Sweep:
    skipped: UserMessage | None  # the reason why the sweep did not run
    units: Sequence[str] = ()  # of each axis
    points: Sequence[list[float]] = ()  # the samples
    grids: Sequence[list[float]] = ()  # for each axis, the amounts on which the size of a set is measured


@dataclass(frozen=True)
class SweptCost(SublevelSetSummary):
    """One cost of one tracker. The lists are None without a sweep; an element is None where its command failed."""

    cost: float
    intervals: list[AmountRange] | None = None  # of the set; empty for a sweep with two axes
    sample_mean: list[float | None] | None = None  # over the recordings
    sample_error: list[float | None] | None = None  # the standard error of that mean
    sample_inside: list[bool] | None = None
    by_recording: list[list[float | None]] | None = None
    mean: list[float | None] | None = None  # the posterior mean on the grid
    upper: list[float | None] | None = None  # its upper bound
    on_grid: list[bool] | None = None  # whether each grid point is in the set

    def get_grid_mask(self) -> BoolArray:
        return np.array(self.on_grid, bool)


Robustness = dict[str, SweptCost]  # of one tracker, by cost name


def describe_sweep(settings: RobustnessSettings, *, was_run: bool, has_model: bool, has_images: bool) -> Sweep:
    """Return the sweep's samples and grids, or the reason why it was skipped."""
    if was_run:
        return Sweep(
            skipped=None,
            units=[axis.perturbation.unit for axis in settings.get_axes()],
            points=settings.build_points().tolist(),
            grids=[grid.tolist() for grid in settings.build_grids()],
        )
    if has_model:
        return Sweep("it is disabled in the settings")
    if has_images:
        return Sweep("it needs a detector to run on the images (`model=`)")
    return Sweep("it needs recordings with images, and a detector to run on them (`model=`)")


def build_robustness(
    counts_by_chain: Mapping[PerturbationChain, Sequence[MotCounts | None]],
    group_indices: IntArray,
    settings: RobustnessSettings,
) -> Robustness:
    """Fit one tracker's sub-level sets. Each recording's counts are None where the tracker's command failed."""
    scores_by_chain = {
        chain: [counts and counts.compute_scores() for counts in recording_counts]
        for chain, recording_counts in counts_by_chain.items()
    }
    has_objects = np.array([bool(counts and counts.truth_count) for counts in counts_by_chain[UNPERTURBED]])
    robustness = {}
    for name, threshold in settings.thresholds:
        # A recording without objects can have false positives, but neither misses nor localization errors.
        recording_mask = has_objects | (name == "false_positive_rate")
        costs_by_chain = {
            chain: np.array([getattr(scores, name) if scores else np.nan for scores in recording_scores])[
                recording_mask
            ]
            for chain, recording_scores in scores_by_chain.items()
        }
        cost = SweptCost(threshold=threshold, cost=float(costs_by_chain[UNPERTURBED].mean()), size=None)
        if len(costs_by_chain) > 1:
            cost = _add_sublevel_set(cost, costs_by_chain, group_indices[recording_mask], settings)
        robustness[name] = cost
    if has_sublevel_sets(robustness):
        # A detector that detects nothing has no false positives, so their set counts only within the miss rate's.
        robustness["false_positive_rate"] = _intersect_sets(
            robustness["false_positive_rate"], robustness["miss_rate"], settings.build_grids()
        )
    return robustness


def _add_sublevel_set(
    cost: SweptCost,
    costs_by_chain: Mapping[PerturbationChain, FloatArray],
    group_indices: IntArray,
    settings: RobustnessSettings,
) -> SweptCost:
    grids = settings.build_grids()
    points = settings.build_points()
    costs = np.column_stack([costs_by_chain[chain] for chain in settings.build_perturbation_chains()])
    group_costs = _combine_groups(costs, group_indices)
    cost_set = fit_sweep_set(grids, points, group_costs, cost.threshold, settings.gamma, settings.prior_mean)
    mean, upper = cost_set.on_grid
    return replace(
        cost,
        size=cost_set.size,
        size_interval=cost_set.size_interval,
        intervals=find_intervals(grids[0], cost_set.inside) if len(grids) == 1 else [],
        sample_mean=to_finite_list(cost_set.values),
        sample_error=to_finite_list(group_costs.std(axis=0) / np.sqrt(max(len(group_costs) - 1, 1))),
        sample_inside=cost_set.contains(points).tolist(),
        by_recording=[to_finite_list(row) for row in costs],
        mean=to_finite_list(mean),
        upper=to_finite_list(upper),
        on_grid=cost_set.inside.ravel().tolist(),
    )


def _combine_groups(costs: FloatArray, group_indices: IntArray) -> FloatArray:
    """Return one row per group, such that the mean is that of `costs`, and its covariance is cluster-robust."""
    groups, row_indices = np.unique(group_indices, return_inverse=True)
    if len(groups) == len(costs):
        return costs
    mean = costs.mean(axis=0)
    residual_sums = np.zeros((len(groups), costs.shape[1]))
    np.add.at(residual_sums, row_indices, costs - mean)
    return np.asarray(mean + residual_sums * len(groups) / len(costs))


def _intersect_sets(cost: SweptCost, other: SweptCost, grids: Sequence[FloatArray]) -> SweptCost:
    """Return `cost` with its set restricted to that of `other`. The size interval uses the Fréchet bounds."""
    assert cost.size_interval and other.size_interval
    is_inside = cost.get_grid_mask() & other.get_grid_mask()
    min_size = max(cost.size_interval[0] + other.size_interval[0] - 1, 0.0)
    return replace(
        cost,
        size=float(is_inside.mean()),
        size_interval=(min_size, min(cost.size_interval[1], other.size_interval[1])),
        intervals=find_intervals(grids[0], is_inside) if len(grids) == 1 else [],
        sample_inside=(np.array(cost.sample_inside) & np.array(other.sample_inside)).tolist(),
        on_grid=is_inside.tolist(),
    )


def has_sublevel_sets(robustness: Robustness) -> bool:
    return all(cost.size is not None for cost in robustness.values())


def compute_joint_size(robustness: Robustness) -> float | None:
    """Return the fraction of the grid that is in the set of every cost, or None without a sweep."""
    if not has_sublevel_sets(robustness):
        return None
    return float(np.all([cost.get_grid_mask() for cost in robustness.values()], axis=0).mean())
