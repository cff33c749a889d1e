"""Plots of sub-level sets, for the evaluation of a tracker and of any other system."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from sysuq_ros.analysis.sublevel_set import SublevelSetSummary
from sysuq_ros.core.arrays import BoolArray, FloatArray
from sysuq_ros.reports.style import LIMIT_LINE_STYLE, create_figure, get_series_style

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def draw_sublevel_set(
    panel: Axes,
    grids: Sequence[Any],
    set_mask: BoolArray,
    colour: str,
    sample_points: FloatArray,
    sample_costs: FloatArray,
    threshold: float,
) -> None:
    """Shade the 2-D `set_mask` over the two `grids`, and mark the samples.

    A dot is a cost under `threshold`, a cross a cost at or over it, and a square a failed evaluation (NaN).
    """
    from matplotlib.colors import ListedColormap

    panel.pcolormesh(
        *grids,
        np.where(set_mask.T, 1.0, np.nan),
        cmap=ListedColormap([colour]),
        alpha=0.4,
        shading="nearest",
        rasterized=True,
    )
    for sample_mask, marker, fill_style in (
        (sample_costs < threshold, "k.", "full"),
        (sample_costs >= threshold, "kx", "full"),
        (np.isnan(sample_costs), "rs", "none"),
    ):
        x, y = sample_points[sample_mask].T
        panel.plot(x, y, marker, markersize=4, markeredgewidth=0.7, fillstyle=fill_style, clip_on=False)
    x_grid, y_grid = grids
    panel.set(xlim=(x_grid[0], x_grid[-1]), ylim=(y_grid[0], y_grid[-1]))


def plot_robustness_tradeoff(
    robustness: Mapping[str, Mapping[str, SublevelSetSummary]], headings: Mapping[str, str]
) -> Figure:
    """Plot set size against unperturbed cost, with a panel for each cost in `headings` and a point for each design."""
    figure, axes = create_figure(len(headings), 3.8, sharey=True)
    figure.subplots_adjust(top=0.8)
    for panel, (cost_name, heading) in zip(axes, headings.items(), strict=True):
        for index, (design, costs) in enumerate(robustness.items()):
            summary = costs[cost_name]
            colour, marker = get_series_style(design, index)
            if summary.size_interval and summary.cost is not None:
                panel.vlines(summary.cost, *summary.size_interval, color=colour, linewidth=1.2)
                panel.plot(summary.cost, summary.size, marker, color=colour, label=design, clip_on=False)
        panel.axvline(summary.threshold, **LIMIT_LINE_STYLE)
        panel.set(xlabel=f"{heading}, unperturbed", ylim=(0, 1.02))
    axes[0].set_ylabel("Size of the sub-level set")
    figure.legend(*axes[0].get_legend_handles_labels(), frameon=False, ncols=5, loc="upper center")
    return figure
