"""The tables, figures and HTML page of a study of external systems."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import ceil
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sysuq_ros.analysis.sublevel_set import SublevelSet, build_grid
from sysuq_ros.core.arrays import FloatArray
from sysuq_ros.evaluation.external_system import ExternalSystemResults, ExternalSystemSummary
from sysuq_ros.reports.report import Report, render_template
from sysuq_ros.reports.style import LIMIT_LINE_STYLE, create_figure, get_series_style
from sysuq_ros.reports.sublevel_set_plots import draw_sublevel_set, plot_robustness_tradeoff
from sysuq_ros.reports.tables import Columns, TableBuilders, build_sublevel_set_table
from sysuq_ros.reports.terminal import print_sublevel_sets

COST_TITLES = {"cost": "Cost"}
MAX_PANEL_COLUMNS = 3
PLOT_POINTS_PER_AXIS = 201


@dataclass(frozen=True, repr=False)
class ExternalSystemReport(ExternalSystemResults, Report):
    @classmethod
    def from_results(cls, results: ExternalSystemResults) -> "ExternalSystemReport":
        return cls(**vars(results))

    def get_table_builders(self) -> TableBuilders:
        return {
            "samples": self._build_samples_table,
            "sublevel_sets": partial(build_sublevel_set_table, self.robustness),
        }

    def get_figure_builders(self) -> dict[str, Callable[[], Figure]]:
        builders: dict[str, Callable[[], Figure]] = {"sublevel_sets": partial(self._plot_sublevel_sets, 0)}
        if (parameter_count := len(self.settings.parameters)) > 2:
            builders["sublevel_sets_of_last_two"] = partial(self._plot_sublevel_sets, parameter_count - 2)
        return builders | {"performance": partial(plot_robustness_tradeoff, self.robustness, COST_TITLES)}

    def render_html(self) -> str:
        return render_template(
            __package__, "external_system.html", self.path_shortener, **vars(self), figures=self.render_figure_urls()
        )

    def write(self, output_directory: Path) -> None:
        output_directory.mkdir()
        self.write_json(output_directory, ExternalSystemSummary)
        self.write_tables(output_directory, ["samples"])
        self.write_html(output_directory)

    def collect_warnings(self) -> list[str]:
        return [
            f"{name}: {len(sublevel_set.failures)} evaluations failed"
            for name, sublevel_set in self.sets.items()
            if sublevel_set.failures
        ]

    def print_summary(self) -> None:
        print_sublevel_sets(self.robustness, COST_TITLES, "System")

    def _build_samples_table(self) -> Columns:
        columns: Columns = {
            "system": [name for name in self.robustness for _ in self.points],
            "cost": [value for costs in self.robustness.values() for value in costs["cost"].values],
        }
        for axis, name in enumerate(self.settings.parameters):
            columns[f"at_{name}"] = [point[axis] for point in self.points] * len(self.robustness)
        return columns

    def _plot_sublevel_sets(self, first_axis: int) -> Figure:
        """Plot each system's set along `first_axis` and the next axis, with other parameters at their nominal value."""
        parameter_names = list(self.settings.parameters)
        axis_indices = [first_axis, first_axis + 1][: len(parameter_names)]
        y_label = parameter_names[axis_indices[1]] if len(axis_indices) > 1 else "Cost"
        nominal_point = self.settings.get_nominal_point()
        column_count = min(len(self.sets), MAX_PANEL_COLUMNS)
        row_count = ceil(len(self.sets) / column_count)
        figure, panel_grid = create_figure(column_count, 3.8 * row_count, row_count=row_count)
        figure.subplots_adjust(hspace=0.35)
        panels = np.ravel(panel_grid)
        for panel in panels[len(self.sets) :]:
            panel.set_visible(False)
        for index, (name, sublevel_set) in enumerate(self.sets.items()):
            _draw_slice(panels[index], sublevel_set, axis_indices, nominal_point, get_series_style(name, index).colour)
            panels[index].set(title=name, xlabel=parameter_names[first_axis], ylabel=y_label)
        return figure


def _draw_slice(
    panel: Axes, sublevel_set: SublevelSet, axis_indices: list[int], nominal_point: FloatArray, colour: str
) -> None:
    """Draw the slice of `sublevel_set` through `nominal_point` along one or two `axis_indices`."""
    grids = [
        np.linspace(sublevel_set.axes[axis][0], sublevel_set.axes[axis][-1], PLOT_POINTS_PER_AXIS)
        for axis in axis_indices
    ]
    query_points = np.tile(nominal_point, (PLOT_POINTS_PER_AXIS ** len(axis_indices), 1))
    query_points[:, axis_indices] = build_grid(grids)
    mean, upper_bound = sublevel_set.predict(query_points)
    set_mask = upper_bound < sublevel_set.threshold
    if len(axis_indices) == 1:
        (x,) = grids
        panel.fill_between(x, 0, 1, set_mask.tolist(), color=colour, alpha=0.2, transform=panel.get_xaxis_transform())
        panel.plot(x, mean, "-", x, upper_bound, ":", sublevel_set.points, sublevel_set.values, ".", color=colour)
        panel.axhline(sublevel_set.threshold, **LIMIT_LINE_STYLE)
        return
    sample_rows = slice(None if len(nominal_point) == 2 else 0)  # in higher dimensions, no sample lies in the slice
    draw_sublevel_set(
        panel,
        grids,
        set_mask.reshape(PLOT_POINTS_PER_AXIS, -1),
        colour,
        sublevel_set.points[sample_rows][:, axis_indices],
        sublevel_set.values[sample_rows],
        sublevel_set.threshold,
    )
