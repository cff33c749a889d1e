"""The plots of the driving study. Figure numbers refer to Deglurkar et al. (2024)."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sysuq_ros.analysis.failure_probability import FailureBin
from sysuq_ros.analysis.sublevel_set import SublevelSet
from sysuq_ros.core.arrays import FloatArray
from sysuq_ros.experiments.driving.experiment import DrivingExperiment
from sysuq_ros.experiments.driving.samples import MISSING_COORDINATE
from sysuq_ros.experiments.driving.stack import COST_TITLES, Plans
from sysuq_ros.reports.style import (
    BOUND_GREY,
    LIMIT_LINE_STYLE,
    LINE_BLUE,
    LINE_ORANGE,
    create_figure,
    get_series_style,
)
from sysuq_ros.reports.sublevel_set_plots import draw_sublevel_set

MAX_EXAMPLE_COUNT = 3
PLAN_COLOR_BY_SIGMA = {0: "#9ecae1", 0.5: "#4292c6", 1: "#08306b"}
LANE_DRAWING_RADIUS_M = 90
VIEW_MARGIN_M = 8  # around the ego and its goal


def plot_example_scenes(experiment: DrivingExperiment, sigma_sweep: Sequence[Plans]) -> Figure:
    """Plot the samples whose plan changes most with sigma, preferring close, accurately predicted ones (Figure 4)."""
    plan_shifts_m = np.linalg.norm(sigma_sweep[-1].states[..., :2] - sigma_sweep[0].states[..., :2], axis=2).max(axis=1)
    order = np.lexsort((-plan_shifts_m, ~(experiment.accurate_mask & experiment.close_mask)))
    _, first_index_by_scene = np.unique(experiment.samples.scene_indices[order], return_index=True)
    example_rows = order[np.sort(first_index_by_scene)[:MAX_EXAMPLE_COUNT]]

    figure, panels = create_figure(len(example_rows), 4.3)
    figure.subplots_adjust(top=0.82, left=0.04, wspace=0.12)
    for panel, row in zip(panels, example_rows, strict=True):
        _draw_sample(panel, experiment, row, sigma_sweep)
    figure.legend(*panels[0].get_legend_handles_labels(), frameon=False, ncols=6, loc="upper center", fontsize=9)
    return figure


def _draw_sample(panel: Axes, experiment: DrivingExperiment, row: int, sigma_sweep: Sequence[Plans]) -> None:
    samples = experiment.samples
    prediction = experiment.prediction
    scene = experiment.scenes[samples.scene_indices[row]]
    ego_position = samples.inputs.initial_states[row, :2]
    goal = samples.inputs.goals[row]
    target_past = samples.histories.past_poses[row, :, :2]

    def draw_points(points: FloatArray, line_format: str, **style: Any) -> None:
        panel.plot(*(points - ego_position).T, line_format, **style)

    assert scene.lanes
    lane_point_indices = scene.lanes.tree.query_ball_point(ego_position, LANE_DRAWING_RADIUS_M)
    draw_points(scene.lanes.points[lane_point_indices, :2], ".", color="#cccccc", markersize=2)
    for path in samples.inputs.other_paths[row].transpose(2, 0, 1):
        draw_points(path[path[:, 0] < MISSING_COORDINATE], ".-", color="#888888", linewidth=0.8)
    mode_paths = prediction.mode_paths[row].transpose(2, 0, 1)
    for path, probability in zip(mode_paths, prediction.mode_probabilities[row], strict=True):
        draw_points(np.vstack((target_past[-1], path)), "-", color=LINE_ORANGE, alpha=float(probability) ** 0.5)
    panel.plot([], [], color=LINE_ORANGE, label="predicted modes")
    draw_points(np.vstack((target_past, samples.histories.future_positions[row])), "k:", label="target's true path")
    draw_points(target_past[-1], "o", color=LINE_ORANGE)
    for sigma, color in PLAN_COLOR_BY_SIGMA.items():
        plans = sigma_sweep[round(sigma * (len(sigma_sweep) - 1))]
        draw_points(plans.states[row, :, :2], ".-", color=color, label=f"plan, sigma {sigma}")
    draw_points(goal, "*", color="#009E73", markersize=11, label="goal")

    x, y = (goal - ego_position) / 2
    half_width = max(abs(x), abs(y)) + VIEW_MARGIN_M
    panel.set(xlim=(x - half_width, x + half_width), ylim=(y - half_width, y + half_width), aspect="equal")
    panel.set_title(f"{scene.name[:24]}, frame {samples.frame_indices[row]}", fontsize=10)


def plot_safety_costs(experiment: DrivingExperiment, sigma_sweep: Sequence[Plans]) -> Figure:
    """Plot the safety cost of each close, accurately predicted sample against sigma (Figure 4)."""
    mask = experiment.accurate_mask & experiment.close_mask
    costs = np.array([experiment.compute_relative_costs(plans)["safety"][mask] for plans in sigma_sweep])
    figure, (panel,) = create_figure(1, 3.2)
    jitter = np.random.default_rng(0).uniform(-0.02, 0.02, costs.shape)
    sigmas = np.linspace(0, 1, len(costs))[:, None] + jitter
    panel.plot(sigmas.ravel(), costs.ravel(), ".", color=LINE_BLUE, alpha=0.25, markersize=4)
    panel.axhline(experiment.settings.threshold, **LIMIT_LINE_STYLE)
    panel.set(xlabel="Sigma", ylabel="Relative safety cost", title=f"{costs.shape[1]:,} samples")
    return figure


def plot_failure_probabilities(bins_by_cost: Mapping[str, Sequence[FailureBin]], max_ade_m: float) -> Figure:
    """Plot P(C > c | l, z) against sigma, by range and by whether the ADE is under `max_ade_m` (Figures 5 and 6)."""
    conditions = list(product(("close", "far"), (True, False)))
    figure, panels = create_figure(len(conditions), 5.2, row_count=len(COST_TITLES), sharex=True, sharey=True)
    figure.subplots_adjust(top=0.89, hspace=0.15)
    for row, (cost, title) in enumerate(COST_TITLES.items()):
        for panel, (z, is_accurate) in zip(panels[row], conditions, strict=True):
            cells = [cell for cell in bins_by_cost[cost] if (cell.z, cell.level[1]) == (z, is_accurate)]
            sigmas = [cell.level[0] for cell in cells]
            lower_bounds = [cell.lower_bound for cell in cells]
            upper_bounds = [cell.upper_bound for cell in cells]
            panel.bar(sigmas, [cell.probability for cell in cells], 0.08, color=LINE_BLUE)
            panel.vlines(sigmas, lower_bounds, upper_bounds, color=BOUND_GREY, linewidth=0.7)
            if row == 0:
                counts = f"{cells[0].count:,} samples, {cells[0].units} scenes" if cells else "no samples: unknown"
                relation = "<" if is_accurate else "≥"
                panel.set_title(f"{z.capitalize()}, ADE {relation} {max_ade_m:g} m\n{counts}", fontsize=9)
        panels[row, 0].set(ylabel=f"{title}: P(C > c)", ylim=(0, 1))
    figure.supxlabel("Sigma", fontsize=10)
    return figure


def plot_sublevel_sets(sets_by_variant: Mapping[str, Mapping[str, SublevelSet]]) -> Figure:
    """Plot the sub-level set of each stack variant and cost (Figure 9)."""
    figure, panels = create_figure(len(sets_by_variant), 5.0, row_count=len(COST_TITLES), sharex=True, sharey=True)
    for column, (variant, sets) in enumerate(sets_by_variant.items()):
        color = get_series_style(variant, column).colour
        for panel, result in zip(panels[:, column], sets.values(), strict=True):
            draw_sublevel_set(panel, result.axes, result.inside, color, result.points, result.values, result.threshold)
        panels[0, column].set_title(variant, fontsize=10)
    for panel, title in zip(panels[:, 0], COST_TITLES.values(), strict=True):
        panel.set_ylabel(f"{title}\nTurn-rate error, rad/s")
    figure.supxlabel("Acceleration error, m/s²", fontsize=10)
    return figure
