"""The report of the EuroSAT study: Table I and Figures 2 and 3 of Bhattacharjee and Jung (2024)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from sysuq_ros.experiments.eurosat.networks import CLEAN_CASE, NOISE_TYPES, CaseProbabilities, DatasetSplit
from sysuq_ros.experiments.eurosat.results import CaseRow, EurosatResults
from sysuq_ros.reports.report import Report, render_template
from sysuq_ros.reports.style import LINE_BLUE, LINE_ORANGE, create_figure
from sysuq_ros.reports.tables import TableBuilders, get_field_names, tabulate

MARKERS = "osD^vP*"


@dataclass(frozen=True, repr=False)
class EurosatReport(EurosatResults, Report):
    split: DatasetSplit
    probabilities: dict[str, CaseProbabilities]  # by network
    reused_models: list[Path]  # existing files that were not trained again

    def get_table_builders(self) -> TableBuilders:
        rows = [(name, row) for name, network_rows in self.networks.items() for row in network_rows]
        return {"table": partial(tabulate, ["network"], rows, get_field_names(CaseRow))}

    def get_figure_builders(self) -> dict[str, Callable[[], Figure]]:
        histograms = {noise: partial(self._plot_top_probabilities, noise) for noise in NOISE_TYPES}
        return {"entropy": self._plot_entropy, **histograms}

    def render_html(self) -> str:
        figure_urls = self.render_figure_urls()
        return render_template(
            __package__, "eurosat.html", self.path_shortener, **vars(self), figures=figure_urls, noise_types=NOISE_TYPES
        )

    def write(self, output_directory: Path) -> None:
        output_directory.mkdir()
        self.write_tables(output_directory, self.get_table_builders())
        self.write_json(output_directory, EurosatResults, "eurosat results")
        self.write_html(output_directory)

    def collect_warnings(self) -> list[str]:
        return [f"{path} exists and was reused: delete it to train with these options" for path in self.reused_models]

    def print_summary(self) -> None:
        """Print nothing: the table is too wide for a terminal."""

    def _plot_entropy(self) -> Figure:
        """Plot the mean entropy against severity, with and without temperature scaling (Figure 2)."""
        figure, panels = create_figure(len(NOISE_TYPES), 4.0, sharey=True)
        for panel, noise in zip(panels, NOISE_TYPES, strict=True):
            for index, (name, rows) in enumerate(self.networks.items()):
                series = [row for row in rows if row.noise in ("none", noise) and row.error_rate == rows[0].error_rate]
                marker = MARKERS[index % len(MARKERS)]
                panel.plot([row.entropy for row in series], marker=marker, color=f"C{index}", label=name)
                panel.plot([row.scaled_entropy for row in series], ":", color=f"C{index}")
            panel.set(title=f"{noise.capitalize()} noise", xlabel="Severity")
        panels[0].set(ylabel="Mean normalised entropy")
        figure.subplots_adjust(top=0.78)
        figure.legend(*panels[0].get_legend_handles_labels(), frameon=False, ncols=4, loc="upper center")
        return figure

    def _plot_top_probabilities(self, noise: str) -> Figure:
        """Plot histograms of the largest class probability at severities 0 to 2, and the APS thresholds (Figure 3)."""
        case_titles = {CLEAN_CASE: "Clean", f"{noise}1": "Severity 1", f"{noise}2": "Severity 2"}
        network_count = len(self.probabilities)
        figure, panels = create_figure(len(case_titles), 1.35 * network_count + 1, row_count=network_count, sharex=True)
        panel_grid = np.reshape(panels, (network_count, -1))
        for panel_row, (name, probabilities) in zip(panel_grid, self.probabilities.items(), strict=True):
            for panel, case in zip(panel_row, case_titles, strict=True):
                top_probabilities = probabilities[case].max(axis=1)
                panel.hist(top_probabilities, np.linspace(0, 1, 41), color=LINE_BLUE)
                panel.axvline(top_probabilities.mean(), color="black", linewidth=1.2)
                for row, line_style in zip(self.networks[name], ("--", "-.", ":"), strict=False):
                    panel.axvline(row.threshold, color=LINE_ORANGE, linestyle=line_style, linewidth=1)
            panel_row[0].set_ylabel(name.replace(" ", "\n"), fontsize=8)
        for top_panel, bottom_panel, title in zip(panel_grid[0], panel_grid[-1], case_titles.values(), strict=True):
            top_panel.set_title(title)
            bottom_panel.set_xlabel("Largest probability")
        return figure
