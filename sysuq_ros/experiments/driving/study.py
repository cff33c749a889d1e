"""Run both analyses of Deglurkar et al. (2024) on the driving stack.

Analysis 1 estimates P(C > c | l, z) as a function of the predictor's uncertainty sigma. Analysis 2 finds the sub-level
set of each stack variant: the errors in the predictor's input under which its cost stays below a limit.
"""

from collections.abc import Sequence
from itertools import product

import numpy as np

from sysuq_ros import __version__
from sysuq_ros.analysis.failure_probability import FailureBin, Specification, specification
from sysuq_ros.analysis.sublevel_search import find_sublevel_sets
from sysuq_ros.analysis.sublevel_set import SublevelSet, fit_sweep_set
from sysuq_ros.core.arrays import FloatArray, IntArray
from sysuq_ros.core.progress import ProgressCallback
from sysuq_ros.experiments.driving.experiment import (
    STACK_VARIANTS,
    UNCERTAINTY_AWARE_PLANNERS,
    DrivingExperiment,
    SampleCosts,
    evaluate_predictor,
)
from sysuq_ros.experiments.driving.report import DrivingReport
from sysuq_ros.experiments.driving.results import DrivingCost
from sysuq_ros.experiments.driving.settings import DrivingSettings
from sysuq_ros.experiments.driving.stack import COST_TITLES, Plans

SIGMA_STEP = 0.1
SIGMA_GRID = np.arange(0, 1 + SIGMA_STEP / 2, SIGMA_STEP).clip(max=1)


def run_driving_study(settings: DrivingSettings, progress: ProgressCallback) -> DrivingReport:
    experiment = DrivingExperiment(settings)
    samples_summary = experiment.summarize_samples(experiment.measure_latency_ms())
    nominal_costs = experiment.evaluate_variants(experiment.prediction)
    sigma_sweeps = _sweep_sigma(experiment, progress)
    sublevel_sets = _estimate_sublevel_sets(experiment, nominal_costs, progress)
    predicted_sigma = experiment.prediction.sigma
    return DrivingReport(
        version=__version__,
        predictor=evaluate_predictor(experiment.predictor, experiment.scenes),
        samples=samples_summary,
        specification={
            name: _evaluate_specifications(experiment, predicted_sigma[measure], nominal_costs[name])
            for name, (planner, measure) in STACK_VARIANTS.items()
            if planner in UNCERTAINTY_AWARE_PLANNERS
        },
        failure_tables={planner: _build_failure_tables(experiment, plans) for planner, plans in sigma_sweeps.items()},
        robustness={
            name: {cost: _summarize_set(sets[cost], nominal_costs[name][cost]) for cost in COST_TITLES}
            for name, sets in sublevel_sets.items()
        },
        points=sublevel_sets["baseline"]["safety"].points.tolist(),
        settings=settings,
        experiment=experiment,
        avoidance_plans=sigma_sweeps["avoid"],
        sets=sublevel_sets,
    )


def _sweep_sigma(experiment: DrivingExperiment, progress: ProgressCallback) -> dict[str, list[Plans]]:
    """Return each uncertainty-aware planner's plans, with sigma fixed on all samples to each value of SIGMA_GRID."""
    advance = progress("Analysis 1", len(UNCERTAINTY_AWARE_PLANNERS) * len(SIGMA_GRID))
    plans: dict[str, list[Plans]] = {planner: [] for planner in UNCERTAINTY_AWARE_PLANNERS}
    for planner, sigma in product(UNCERTAINTY_AWARE_PLANNERS, SIGMA_GRID):
        fixed_sigma = np.full(len(experiment.samples), sigma)
        plans[planner].append(experiment.run_planner(planner, fixed_sigma, experiment.prediction))
        advance()
    return plans


def _build_failure_tables(experiment: DrivingExperiment, sigma_sweep: Sequence[Plans]) -> dict[str, list[FailureBin]]:
    """Return the bins of P(C > c | l, z) for each cost, from the plans at each value of SIGMA_GRID."""
    costs_by_sigma = [experiment.compute_relative_costs(plans) for plans in sigma_sweep]
    pooled_costs = {name: np.concatenate([costs[name] for costs in costs_by_sigma]) for name in COST_TITLES}
    specifications = _evaluate_specifications(experiment, np.repeat(SIGMA_GRID, len(experiment.samples)), pooled_costs)
    return {name: result.bins for name, result in specifications.items()}


def _evaluate_specifications(
    experiment: DrivingExperiment, sigma: FloatArray, costs: SampleCosts
) -> dict[str, Specification]:
    """Evaluate P(C > c | l, z) for each cost. `sigma` and `costs` may hold several repetitions of the samples.

    l is (sigma, whether the prediction is accurate), z is the range to the target, and the groups are the scenes.
    """
    settings = experiment.settings
    repeat_count = len(sigma) // len(experiment.samples)
    levels = np.column_stack((sigma, np.tile(experiment.accurate_mask, repeat_count)))
    ranges = np.tile(np.where(experiment.close_mask, "close", "far"), repeat_count)
    groups = np.tile(experiment.samples.scene_indices, repeat_count)
    return {
        name: specification(
            values,
            levels,
            ranges,
            groups,
            threshold=settings.threshold,
            alpha=settings.alpha,
            bin_width=(SIGMA_STEP, 1),
        )
        for name, values in costs.items()
    }


def _estimate_sublevel_sets(
    experiment: DrivingExperiment, nominal_costs: dict[str, SampleCosts], progress: ProgressCallback
) -> dict[str, dict[str, SublevelSet]]:
    """Return the sub-level sets by stack variant and cost.

    The search selects the points. The sets are then refitted, with the variance between scenes as each point's noise.
    """
    settings = experiment.settings
    search = settings.search
    advance = progress("Analysis 2", search.evaluations)
    limits = {"holistic": settings.holistic_limit, "safety": settings.safety_limit}
    objectives = {f"{variant}/{cost}": (variant, cost) for variant, cost in product(STACK_VARIANTS, COST_TITLES)}
    scene_values: dict[str, list[FloatArray]] = {key: [] for key in objectives}

    def record_costs(costs: dict[str, SampleCosts]) -> None:
        for key, (variant, cost) in objectives.items():
            scene_values[key].append(
                _compute_scene_pseudovalues(costs[variant][cost], experiment.samples.scene_indices)
            )

    def evaluate_point(control_errors: FloatArray) -> dict[str, float | Exception]:
        prediction = experiment.predictor(experiment.samples.histories.with_control_error(*control_errors))
        record_costs(experiment.evaluate_variants(prediction))
        advance()
        return {key: float(values[-1].mean()) for key, values in scene_values.items()}

    bounds = (settings.acceleration_error, settings.turn_rate_error)
    thresholds = {key: limits[cost] for key, (_, cost) in objectives.items()}
    search_result = next(iter(find_sublevel_sets(evaluate_point, bounds, thresholds, search).values()))
    points = search_result.points
    if all(lower <= 0 <= upper for lower, upper in bounds):  # the search can miss the sharp minimum at zero error
        record_costs(nominal_costs)
        points = np.vstack((points, np.zeros(2)))

    sets: dict[str, dict[str, SublevelSet]] = {variant: {} for variant in STACK_VARIANTS}
    for key, (variant, cost) in objectives.items():
        values = np.column_stack(scene_values[key])
        sets[variant][cost] = fit_sweep_set(
            search_result.axes, points, values, limits[cost], search.gamma, search.prior_mean
        )
    return sets


def _compute_scene_pseudovalues(costs: FloatArray, scene_indices: IntArray) -> FloatArray:
    """Return a value for each scene, whose mean and standard error are those of the pooled mean (the delta method)."""
    _, group_indices, sample_counts = np.unique(scene_indices, return_inverse=True, return_counts=True)
    return costs.mean() + np.bincount(group_indices, costs - costs.mean()) / sample_counts.mean()


def _summarize_set(sublevel_set: SublevelSet, nominal_costs: FloatArray) -> DrivingCost:
    return DrivingCost(
        threshold=sublevel_set.threshold,
        cost=float(nominal_costs.mean()),
        size=sublevel_set.size,
        size_interval=sublevel_set.size_interval,
        sample_mean=sublevel_set.values.tolist(),
    )
