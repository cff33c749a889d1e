"""The tables, figures and HTML page of the driving study."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from matplotlib.figure import Figure

from sysuq_ros.analysis.sublevel_set import SublevelSet
from sysuq_ros.experiments.driving import plots
from sysuq_ros.experiments.driving.experiment import DrivingExperiment
from sysuq_ros.experiments.driving.results import DrivingResults
from sysuq_ros.experiments.driving.stack import COST_TITLES, Plans
from sysuq_ros.reports.report import Report, render_template
from sysuq_ros.reports.sublevel_set_plots import plot_robustness_tradeoff
from sysuq_ros.reports.tables import Columns, build_sublevel_set_table, tabulate
from sysuq_ros.reports.terminal import print_sublevel_sets
from sysuq_ros.reports.verdicts import VERDICT_LABELS

PLANNER_TITLES = {"avoid": "Agent-avoiding", "lane": "Lane-keeping"}


@dataclass(frozen=True, repr=False)
class DrivingReport(DrivingResults, Report):
    experiment: DrivingExperiment
    avoidance_plans: list[Plans]  # of the agent-avoiding planner, at each value of the sigma grid
    sets: dict[str, dict[str, SublevelSet]]  # by stack variant and cost

    def get_table_builders(self) -> dict[str, Callable[[], Columns]]:
        return {
            "sublevel_sets": partial(build_sublevel_set_table, self.robustness),
            "failure_probability": self._build_failure_table,
        }

    def get_figure_builders(self) -> dict[str, Callable[[], Figure]]:
        return {
            "scenes": partial(plots.plot_example_scenes, self.experiment, self.avoidance_plans),
            "raw_costs": partial(plots.plot_safety_costs, self.experiment, self.avoidance_plans),
            **{
                planner: partial(plots.plot_failure_probabilities, bins_by_cost, self.settings.good_error)
                for planner, bins_by_cost in self.failure_tables.items()
            },
            "sublevel_sets": partial(plots.plot_sublevel_sets, self.sets),
            "performance": partial(plot_robustness_tradeoff, self.robustness, COST_TITLES),
        }

    def render_html(self) -> str:
        return render_template(
            __package__,
            "driving.html",
            self.path_shortener,
            **vars(self),
            figures=self.render_figure_urls(),
            costs=COST_TITLES,
            planners=PLANNER_TITLES,
            verdict_labels=VERDICT_LABELS,
            title=str,
            unfitted=(),
        )

    def write(self, output_directory: Path) -> None:
        output_directory.mkdir()
        self.write_json(output_directory, DrivingResults)
        self.write_tables(output_directory, self.get_table_builders())
        self.write_html(output_directory)

    def collect_warnings(self) -> list[str]:
        return self.samples.collect_warnings()

    def print_summary(self) -> None:
        print(self.samples.format_summary())
        print_sublevel_sets(self.robustness, COST_TITLES, "Design")

    def _build_failure_table(self) -> Columns:
        rows = [
            (planner, cost, cell.level[0], bool(cell.level[1]), cell)
            for planner, bins_by_cost in self.failure_tables.items()
            for cost, bins in bins_by_cost.items()
            for cell in bins
        ]
        field_names = ["z", "count", "failures", "units", "probability", "lower_bound", "upper_bound"]
        return tabulate(["planner", "measure", "sigma", "good_prediction"], rows, field_names)
