"""The plots of an evaluation: the detector, the specification, the robustness sweep and the quality timelines."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from sysuq_ros.core.arrays import FloatArray
from sysuq_ros.evaluation.detector_results import DetectorResult
from sysuq_ros.evaluation.results import EvaluationResults, SweepSample
from sysuq_ros.evaluation.robustness import MEAN_COST_TITLES, Robustness, Sweep, SweptCost, has_sublevel_sets
from sysuq_ros.evaluation.timeline import QualityTimeline
from sysuq_ros.metrics.average_precision import RECALL_THRESHOLDS
from sysuq_ros.metrics.dece import SCORE_BIN_COUNT
from sysuq_ros.reports.formatting import format_tracker_name
from sysuq_ros.reports.style import (
    BOUND_GREY,
    LIMIT_LINE_STYLE,
    LINE_BLUE,
    LINE_ORANGE,
    SeriesStyle,
    create_figure,
    get_series_style,
)
from sysuq_ros.reports.sublevel_set_plots import draw_sublevel_set, plot_robustness_tradeoff

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_CLASS_CURVE_COUNT = 8
MAX_SCATTER_POINT_COUNT = 20_000  # more points would only saturate the panel
MAX_AXIS_TO_SAMPLE_RATIO = 1.6  # caps the cost axis, so that a wide bound does not flatten the curves
DETECTOR_SWEEP_TITLES = {"recall": "Recall", "precision": "Precision", "ap50": "AP50"}
# For each plotted field of QualityTimeline: its title, and the minimum range of its axis.
SPARKLINE_AXES = {
    "detections": ("Detections per frame", 1),
    "flicker": ("Flicker", 0.5),
    "brightness": ("Brightness", 255),
    "detail": ("Detail", 1),
    "flagged": ("Monitor alarm", 1),
}


def select_figure_builders(results: EvaluationResults) -> dict[str, Callable[[], Figure]]:
    """Return the function that plots each figure for which `results` has data, by the figure's public name."""
    builders: dict[str, Callable[[], Figure]] = {}
    if results.detector and results.detector.dece is not None:
        builders["reliability"] = partial(plot_reliability, results.detector)
        builders["precision_recall"] = partial(plot_precision_recall, results.detector)
    if results.tracks:
        builders["track_costs"] = partial(plot_track_costs, results)
        builders["failure_probability"] = partial(plot_failure_probability, results)
    sweep = results.sweep
    if sweep and not sweep.skipped:
        is_one_dimensional = len(sweep.units) == 1
        if results.has_tracking:
            series = _collect_swept_trackers(results)
            plot_sets = plot_sublevel_curves if is_one_dimensional else plot_sublevel_maps
            builders["sublevel_sets"] = partial(plot_sets, sweep, series)
            costs_by_title = {tracker.title: tracker.costs for tracker in series}
            builders["performance"] = partial(plot_robustness_tradeoff, costs_by_title, MEAN_COST_TITLES)
        elif is_one_dimensional:
            builders["sweep"] = partial(plot_detector_sweep, sweep, results.detector_sweep)
    if sweep and results.monitor:
        blind_spots = results.monitor.requirement_blind_spots.get(results.verdict_tracker, [])
        builders["flags"] = partial(plot_monitor_alarms, sweep, results.monitor.flagged, blind_spots)
    return builders


def plot_reliability(detector: DetectorResult) -> Figure:
    """Plot the reliability diagram beside the histogram of scores."""
    figure, (diagram, histogram) = create_figure(2, 3.6)
    score_bins = [score_bin for score_bin in detector.reliability if score_bin.detections]
    diagram.plot([0, 1], [0, 1], label="calibrated", **LIMIT_LINE_STYLE)
    confidences = [score_bin.confidence for score_bin in score_bins]
    precisions = [score_bin.precision for score_bin in score_bins]
    diagram.plot(confidences, precisions, "o-", color=LINE_BLUE, label="detector", clip_on=False)
    diagram.set(xlabel="Mean score", ylabel="Precision", xlim=(0, 1), ylim=(0, 1), title="Reliability")
    diagram.legend(frameon=False, loc="upper left")
    lower_edges = [score_bin.low for score_bin in score_bins]
    counts = [score_bin.detections for score_bin in score_bins]
    bars = histogram.bar(lower_edges, counts, 1 / SCORE_BIN_COUNT, align="edge", color=LINE_BLUE, edgecolor="white")
    histogram.bar_label(bars, fmt="{:,.0f}", fontsize=8)
    histogram.set(xlabel="Score", xlim=(0, 1), title="Detections in each bin")
    return figure


def plot_precision_recall(detector: DetectorResult) -> Figure:
    """Plot the precision-recall curves of the classes with the most ground-truth boxes, and their mean."""
    figure, (panel,) = create_figure(1, 3.2)
    figure.subplots_adjust(right=0.72)
    classes = [(name, result) for name, result in detector.by_class.items() if result.precision_by_recall]
    for name, result in sorted(classes, key=lambda item: -item[1].boxes)[:MAX_CLASS_CURVE_COUNT]:
        # Matplotlib omits a label that starts with "_" from the legend, hence the space.
        label = f" {name:.20} ({result.ap50:.2f})".replace("$", r"\$")
        panel.step(RECALL_THRESHOLDS, result.precision_by_recall, where="pre", label=label, clip_on=False)
    if len(classes) != 1:
        label = f" all ({detector.ap50:.2f})"
        panel.step(RECALL_THRESHOLDS, detector.precision_by_recall, "k--", where="pre", label=label)
    panel.set(xlabel="Recall", ylabel="Precision", xlim=(0, 1), ylim=(0, 1))
    panel.legend(frameon=False, loc="upper left", bbox_to_anchor=(1.01, 1), title="Class (AP50)", alignment="left")
    return figure


def plot_track_costs(results: EvaluationResults) -> Figure:
    """Plot each track's cost against its D-ECE, as in Figure 7 (a) to (c) of Deglurkar et al. (2024)."""
    figure, axes = create_figure(len(results.tracks), 3.4)
    for panel, (name, rows) in zip(axes, results.tracks.items(), strict=True):
        colour, marker = _get_tracker_style(results, name)
        stride = len(rows) // MAX_SCATTER_POINT_COUNT + 1
        levels, costs = (column[::stride] for column in rows.load_columns("dece", "cost"))
        panel.plot(levels, costs, marker, color=colour, markersize=3.5, markeredgewidth=0, alpha=0.4)
        panel.axhline(results.specification[name].threshold, **LIMIT_LINE_STYLE)
        panel.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), xlabel="Track's D-ECE, l")
        panel.set_title(f"{format_tracker_name(name, results.settings)}, {len(rows):,} tracks")
    axes[0].set_ylabel("Track's cost, C")
    return figure


def plot_failure_probability(results: EvaluationResults) -> Figure:
    """Plot P(C > c | l) as in Figure 7 (d) of Deglurkar et al. (2024), with confidence bounds."""
    figure, (panel,) = create_figure(1, 3.5)
    settings = results.settings.specification
    tracker_count = len(results.specification)
    bar_width = 0.8 * settings.bin_width / tracker_count
    for index, (name, specification) in enumerate(results.specification.items()):
        offset = (index - (tracker_count - 1) / 2) * bar_width
        colour, marker = _get_tracker_style(results, name)
        filled_bins = [level_bin for level_bin in specification.by_track.bins if level_bin.count]
        levels = [level_bin.level + offset for level_bin in filled_bins]
        probabilities = [level_bin.probability for level_bin in filled_bins]
        lower_bounds = [level_bin.lower_bound for level_bin in filled_bins]
        upper_bounds = [level_bin.upper_bound for level_bin in filled_bins]
        label = format_tracker_name(name, results.settings)
        panel.bar(levels, probabilities, bar_width, color=colour, alpha=0.75)
        panel.vlines(levels, lower_bounds, upper_bounds, color=BOUND_GREY, linewidth=0.8)
        panel.plot(levels, probabilities, marker, color=colour, markersize=5, label=label, clip_on=False)
        for level_bin in specification.by_track.bins:
            if not level_bin.count:
                panel.text(level_bin.level + offset, 0.02, "?", color=colour, ha="center")
    panel.axhline(settings.alpha, label="alpha", **LIMIT_LINE_STYLE)
    margin = settings.bin_width * 0.6
    panel.set(
        xlabel="Track's D-ECE, l",
        ylabel="P(C > c | l)",
        xlim=(-margin, 1 + margin),
        ylim=(0, 1.02),
        xticks=np.linspace(0, 1, 11),
    )
    panel.legend(frameon=False, ncols=tracker_count + 1, loc="lower left", bbox_to_anchor=(0, 0.99))
    return figure


def _get_tracker_style(results: EvaluationResults, name: str) -> SeriesStyle:
    return get_series_style(name, list(results.trackers).index(name))


class TrackerSeries(NamedTuple):
    title: str
    style: SeriesStyle
    costs: Robustness


def _collect_swept_trackers(results: EvaluationResults) -> list[TrackerSeries]:
    return [
        TrackerSeries(format_tracker_name(name, results.settings), _get_tracker_style(results, name), costs)
        for name, costs in results.robustness.items()
        if has_sublevel_sets(costs)
    ]


def _format_axis_labels(sweep: Sweep) -> list[str]:
    return [unit[0].upper() + unit[1:] for unit in sweep.units]


def plot_sublevel_curves(sweep: Sweep, trackers: Sequence[TrackerSeries]) -> Figure:
    """Plot each cost along one perturbation, as in Figure 8 of Deglurkar et al. (2024), above its sub-level sets."""
    figure, (cost_axes, set_axes) = create_figure(
        len(MEAN_COST_TITLES), 5.0, row_count=2, sharex=True, height_ratios=(4, 1)
    )
    figure.subplots_adjust(left=0.095, hspace=0.06, top=0.87)
    for cost_panel, set_panel, (cost_name, heading) in zip(cost_axes, set_axes, MEAN_COST_TITLES.items(), strict=True):
        for row, tracker in enumerate(trackers):
            _draw_cost_curve(cost_panel, sweep, tracker.costs[cost_name], tracker)
            for interval in tracker.costs[cost_name].intervals or ():
                set_panel.plot(interval, [row, row], color=tracker.style.colour, linewidth=6, solid_capstyle="butt")
        threshold = trackers[0].costs[cost_name].threshold
        max_cost = max(value or 0 for tracker in trackers for value in tracker.costs[cost_name].sample_mean or ())
        cost_panel.axhline(threshold, label="threshold c", **LIMIT_LINE_STYLE)
        y_max = min(cost_panel.get_ylim()[1], MAX_AXIS_TO_SAMPLE_RATIO * max(max_cost, threshold))
        cost_panel.set(title=heading, ylim=(0, y_max))
        set_panel.set(xlabel=_format_axis_labels(sweep)[0], ylim=(len(trackers) - 0.4, -0.6))
        tick_labels = [tracker.title if set_panel is set_axes[0] else "" for tracker in trackers]
        set_panel.set_yticks(range(len(trackers)), tick_labels)
    figure.legend(*cost_axes[0].get_legend_handles_labels(), frameon=False, ncols=6, loc="upper center")
    return figure


def _draw_cost_curve(panel: Axes, sweep: Sweep, cost: SweptCost, tracker: TrackerSeries) -> None:
    colour, marker = tracker.style
    (grid,) = sweep.grids
    mean = np.array(cost.mean, float)
    panel.fill_between(grid, mean, np.array(cost.upper, float), color=colour, alpha=0.13, linewidth=0)
    panel.plot(grid, mean, color=colour, linewidth=1.3)
    panel.plot(sweep.points, np.array(cost.sample_mean, float), marker, color=colour, markersize=4, label=tracker.title)


def plot_sublevel_maps(sweep: Sweep, trackers: Sequence[TrackerSeries]) -> Figure:
    """Plot the sub-level sets over two perturbations, with a row for each tracker and a column for each cost."""
    row_count = len(trackers)
    figure, axes = create_figure(
        len(MEAN_COST_TITLES), 2.3 * row_count + 0.9, row_count=row_count, sharex=True, sharey=True
    )
    figure.subplots_adjust(hspace=0.3, left=0.09)
    points = np.array(sweep.points)
    for row_axes, tracker in zip(np.reshape(axes, (row_count, -1)), trackers, strict=True):
        for panel, (cost_name, heading) in zip(row_axes, MEAN_COST_TITLES.items(), strict=True):
            cost = tracker.costs[cost_name]
            set_mask = cost.get_grid_mask().reshape([len(grid) for grid in sweep.grids])
            sample_costs = np.array(cost.sample_mean, float)
            draw_sublevel_set(panel, sweep.grids, set_mask, tracker.style.colour, points, sample_costs, cost.threshold)
            panel.set_title(f"{tracker.title}: {heading}", fontsize=10)
    x_label, y_label = _format_axis_labels(sweep)
    figure.supxlabel(x_label, fontsize=10)
    figure.supylabel(y_label, fontsize=10, x=0.005)
    return figure


def plot_monitor_alarms(sweep: Sweep, alarm_fractions: Sequence[float], blind_spots: Sequence[list[float]]) -> Figure:
    """Plot the fraction of recordings with an alarm at each sample, and mark the `blind_spots`."""
    figure, (panel,) = create_figure(1, 3.4)
    labels = [*_format_axis_labels(sweep), "Fraction of recordings with an alarm"]
    x, y, *_ = np.column_stack((sweep.points, alarm_fractions)).T
    if len(sweep.units) == 2:
        scatter = panel.scatter(x, y, c=alarm_fractions, vmin=0, vmax=1, cmap="Blues", edgecolors="black")
        figure.colorbar(scatter, label=labels[2])
    else:
        panel.plot(x, y, "o-", color=LINE_BLUE)
        panel.set_ylim(-0.08, 1.08)
    mask = np.array([point in blind_spots for point in sweep.points])
    panel.plot(x[mask], y[mask], "s", color=LINE_ORANGE, fillstyle="none", markersize=13, label="blind spot")
    panel.set(xlabel=labels[0], ylabel=labels[1])
    panel.legend(frameon=False, loc="lower left", bbox_to_anchor=(0, 0.98))
    return figure


def plot_detector_sweep(sweep: Sweep, samples: Sequence[SweepSample]) -> Figure:
    """Plot the detector's recall, precision and AP50 along one perturbation."""
    figure, (panel,) = create_figure(1, 3.4)
    amounts = [sample.point[0] for sample in samples]
    for index, (metric, title) in enumerate(DETECTOR_SWEEP_TITLES.items()):
        colour, marker = get_series_style(metric, index)
        values = [getattr(sample, metric) for sample in samples]
        panel.plot(amounts, values, marker=marker, color=colour, label=title, clip_on=False)
    panel.set(xlabel=sweep.units[0].capitalize(), ylim=(0, 1))
    panel.legend(frameon=False, ncols=len(DETECTOR_SWEEP_TITLES), loc="lower center", bbox_to_anchor=(0.5, 1))
    return figure


class Sparkline(NamedTuple):
    """A line in an SVG of 100 by 100 units. Unlike a PNG, it is small enough to repeat for a hundred recordings."""

    title: str
    axis_max: float
    svg_path: str


def build_sparklines(timelines: Mapping[str, QualityTimeline]) -> dict[str, list[Sparkline]]:
    """Return each recording's sparklines, without those that have no data. All recordings share each signal's axis."""
    sparklines: dict[str, list[Sparkline]] = {name: [] for name in timelines}
    for field_name, (title, min_range) in SPARKLINE_AXES.items():
        signals = {name: getattr(timeline, field_name) for name, timeline in timelines.items()}
        axis_max = float(max((np.nanmax(values, initial=min_range) for values in signals.values()), default=min_range))
        for name, values in signals.items():
            if not np.isnan(values).all():
                sparklines[name].append(Sparkline(title, axis_max, _build_step_path(values / axis_max)))
    return sparklines


def _build_step_path(heights: FloatArray) -> str:
    """Return an SVG path with a horizontal step for each of `heights` (0 to 1), and a gap for each NaN."""
    step_width = 100 / len(heights)
    continues_path = np.append(False, ~np.isnan(heights[:-1]))
    return "".join(
        f"{'L' if continues_path[index] else 'M'}{index * step_width:.1f} {100 * (1 - height):.0f}h{step_width:.2f}"
        for index, height in enumerate(heights.tolist())
        if not np.isnan(height)
    )
