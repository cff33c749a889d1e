"""The report of `sysuq tune`: the tuned tracker, with its tables, plots and page."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from rich.table import Table
from rich.text import Text

from sysuq_ros.core.errors import InputError
from sysuq_ros.core.files import protect_inputs, stage_output
from sysuq_ros.evaluation.margin_fitting import MarginCoverage
from sysuq_ros.evaluation.metric_registry import METRIC_DESCRIPTIONS, METRICS
from sysuq_ros.evaluation.tuning_fit import build_confirmation_requirement
from sysuq_ros.evaluation.tuning_results import THRESHOLD_OFFSETS, TuningResults
from sysuq_ros.metrics.confidence_intervals import Verdict, combine_verdicts
from sysuq_ros.reports.evaluation_tables import build_requirements_table
from sysuq_ros.reports.formatting import format_metric, format_percent
from sysuq_ros.reports.report import Report, render_template
from sysuq_ros.reports.style import BOUND_GREY, LIMIT_LINE_STYLE, LINE_BLUE, create_figure
from sysuq_ros.reports.tables import Columns, tabulate
from sysuq_ros.reports.terminal import create_terminal_table, print_verdict
from sysuq_ros.reports.verdicts import (
    VERDICT_LABELS,
    Headline,
    build_headline,
    describe_intervals,
    describe_limit_source,
)
from sysuq_ros.tracking.tracker import Tracker

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ADVISORY_METRICS = ("hazard_share", "false_alert_share")
REPORTED_METRICS = (
    "miss_rate",
    "false_positive_rate",
    "false_tracks_per_hour",
    *ADVISORY_METRICS,
    "hota",
    "idf1",
    "mota",
    "dece",
)
# The headline names each of these that tuning has raised by over MAX_SILENT_INCREASE of its value.
HARM_METRICS = ("miss_rate", "false_positive_rate", "false_tracks_per_hour", "false_alert_share")
MAX_SILENT_INCREASE = 0.1
MAX_COVERAGE_ROW_COUNT = 10


@dataclass(frozen=True, repr=False)
class TuningReport(TuningResults, Report):
    writes_directory: ClassVar = False

    @classmethod
    def from_results(cls, results: TuningResults) -> TuningReport:
        return cls(**vars(results))

    def tracker(self) -> Tracker:
        """Return a new instance of the tuned tracker."""
        return Tracker(fitted=self.fitted)

    def get_table_builders(self) -> dict[str, Callable[[], Columns]]:
        scores_by_stage = {"before": self.before, "after": self.after}
        score_columns = [*REPORTED_METRICS, "existence_brier", "raw_score_brier"]
        curve_rows = [
            (stage, offset, point)
            for stage, scores in scores_by_stage.items()
            for offset, point in zip(THRESHOLD_OFFSETS, scores.curve, strict=True)
        ]
        return {
            "requirements": partial(build_requirements_table, self.requirements),
            "scores": partial(tabulate, ["tracker"], scores_by_stage.items(), score_columns),
            "curve": partial(tabulate, ["tracker", "eagerness"], curve_rows, ["miss_rate", "false_tracks_per_hour"]),
        }

    def get_figure_builders(self) -> dict[str, Callable[[], Figure]]:
        return {"reliability": self._plot_reliability, "curve": self._plot_operating_curve}

    def render_html(self) -> str:
        return render_template(
            __package__,
            "tuning.html",
            self.path_shortener,
            **vars(self),
            headline=self._build_headline(),
            requirements_description=self._describe_requirements(),
            weakest_coverages=self._select_weakest_coverages(),
            verdict_labels=VERDICT_LABELS,
            metrics=[(name, METRICS[name].title, METRIC_DESCRIPTIONS[name]) for name in self._select_metrics()],
            tuned_values=self.fitted.settings.model_dump(exclude_defaults=True),
            tracker_fields=type(self.fitted.settings).model_fields,
            figures=self.render_figure_urls(),
        )

    def write(self, path: Path, /) -> None:
        self.fitted.save(path)

    def save(self, path: str | PathLike[str], overwrite: bool = False) -> None:
        """Write the fitted file to `path`, and the page to the same path with the suffix .html."""
        with (
            protect_inputs(self.input_files),
            stage_output(get_page_path(Path(path)), overwrite=overwrite) as staging_path,
        ):
            staging_path.write_text(self.render_html(), encoding="utf-8", errors="replace")
            super().save(path, overwrite)

    def get_input_files(self) -> list[Path]:
        return self.input_files

    def collect_warnings(self) -> list[str]:
        return self.warnings

    def get_exit_verdict(self) -> Verdict | None:
        return self.verdict if self.settings.requirements or self._has_confirmation_limit() else None

    def print_summary(self) -> None:
        headings = ["Naive, untuned", f"{self.fitted.design.capitalize()}, tuned"]
        table = create_terminal_table(headings, "On held-out recordings")
        for name in self._select_metrics():
            cells = (format_metric(getattr(scores, name)) for scores in (self.before, self.after))
            table.add_row(Text(METRICS[name].title), *cells)
        print_verdict(
            "Tuning",
            self.input_warnings,
            self._build_headline(),
            self.requirements,
            self._describe_requirements(),
            [table, self._build_coverage_table()],
        )

    def _build_coverage_table(self) -> Table:
        table = create_terminal_table(
            ["Left", "Right", "Bottom", "All three"], "Lowest coverage of the margins, held out"
        )
        for coverage in self._select_weakest_coverages():
            values = (coverage.left, coverage.right, coverage.bottom, coverage.all_edges)
            table.add_row(Text(coverage.recording), *map(format_percent, values))
        return table

    def _select_weakest_coverages(self) -> list[MarginCoverage]:
        return sorted(self.after.margin_coverage, key=lambda coverage: coverage.all_edges)[:MAX_COVERAGE_ROW_COUNT]

    def _describe_requirements(self) -> str:
        return (
            f"{describe_intervals(self.settings.specification.confidence)} {describe_limit_source(self.requirements)}"
        )

    def _describe_regressions(self) -> str:
        """Return a sentence on each of HARM_METRICS that tuning has raised, or "" if there is none."""
        increases = []
        for name in HARM_METRICS:
            before, after = getattr(self.before, name), getattr(self.after, name)
            if before is not None and after is not None and after > (1 + MAX_SILENT_INCREASE) * before:
                title = METRICS[name].title.lower()
                increases.append(f"{title} from {format_metric(before)} to {format_metric(after)}")
        return f"Tuning raises {'; '.join(increases)}." if increases else ""

    def _has_confirmation_limit(self) -> bool:
        return build_confirmation_requirement(self.settings.tracker) is not None

    def _select_metrics(self) -> list[str]:
        """Return REPORTED_METRICS without the advisory metrics that were not measured."""
        return [
            name for name in REPORTED_METRICS if name not in ADVISORY_METRICS or getattr(self.after, name) is not None
        ]

    def _build_headline(self) -> Headline:
        is_only_hazard_open = self.needs_hazard_limit and not self.input_warnings
        verdict = (
            combine_verdicts(result.verdict for result in self.requirements) if is_only_hazard_open else self.verdict
        )
        subject = f"the tuned {self.fitted.design.capitalize()} tracker"
        sentences = [
            build_headline(verdict, subject, self.requirements, len(self.groups)).text,
            self._describe_regressions(),
        ]
        if not self.found:
            is_nearest = any(result.source == "yours" for result in self.requirements)
            selection = "is the nearest" if is_nearest else "one tracks best"
            sentences.insert(0, f"No setting that was tried meets the requirements, and this {selection}.")
        if self.needs_hazard_limit:
            sentences.append(
                "It may miss more incursions than the untuned tracker: an occupied zone is reported as clear for "
                f"{format_percent(self.after.hazard_share)} of the time, against "
                f"{format_percent(self.before.hazard_share)} before. "
                "It cannot pass until you set a limit on hazard_share."
            )
        return Headline(self.verdict, VERDICT_LABELS[self.verdict], " ".join(filter(None, sentences)))

    def _plot_reliability(self) -> Figure:
        figure, panels = create_figure(2, 3.6, sharey=True)
        for panel, scores, title in zip(
            panels, (self.before, self.after), ("Raw scores", "Mapped scores"), strict=True
        ):
            bins = [score_bin for score_bin in scores.reliability if score_bin.detections]
            confidences = [score_bin.confidence for score_bin in bins]
            precisions = [score_bin.precision for score_bin in bins]
            counts = np.array([score_bin.detections for score_bin in bins])
            panel.plot([0, 1], [0, 1], **LIMIT_LINE_STYLE)
            panel.plot(confidences, precisions, color=LINE_BLUE)
            panel.scatter(confidences, precisions, 10 + 400 * counts / max(counts.sum(), 1), LINE_BLUE, clip_on=False)
            panel.set(xlabel="Score", xlim=(0, 1), ylim=(0, 1), title=f"{title}: D-ECE {format_metric(scores.dece)}")
        panels[0].set_ylabel("Precision")
        return figure

    def _plot_operating_curve(self) -> Figure:
        figure, (panel,) = create_figure(1, 3.8)
        operating_index = THRESHOLD_OFFSETS.index(0)
        for scores, label, colour in ((self.before, "Naive, untuned", BOUND_GREY), (self.after, "Tuned", LINE_BLUE)):
            miss_rates, false_track_rates = np.array(scores.curve, float).T
            operating_point = (false_track_rates[operating_index], miss_rates[operating_index])
            panel.plot(false_track_rates, miss_rates, ".-", color=colour, label=label, clip_on=False)
            panel.plot(*operating_point, "o", color=colour, markersize=13, fillstyle="none")
        panel.annotate("selected", operating_point, (8, -18), textcoords="offset points")
        panel.set(xlabel="False tracks per hour", ylabel="Miss rate", ylim=(0, 1), xlim=(0, None))
        panel.legend(frameon=False)
        return figure


def get_page_path(fitted_path: Path) -> Path:
    """Return the path of the page that accompanies the fitted file at `fitted_path`."""
    if fitted_path.suffix.lower() == ".html":
        raise InputError(f"{fitted_path} names the fitted file, not its page: end it in .json")
    return fitted_path.with_suffix(".html")
