"""The report of `compare`: its page, its table and its summary for continuous integration."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from rich.text import Text

from sysuq_ros.datasets.grouping.groups import describe_joined_groups
from sysuq_ros.evaluation.comparison import ComparisonResults, ComparisonSummary, SideSummary
from sysuq_ros.evaluation.comparison_differences import Difference
from sysuq_ros.evaluation.comparison_gate import MIN_JUDGED_OBJECT_COUNT
from sysuq_ros.evaluation.metric_registry import METRICS
from sysuq_ros.metrics.confidence_intervals import Verdict
from sysuq_ros.reports.ci import CiRow, CiSummary
from sysuq_ros.reports.formatting import format_count, format_interval, format_metric, format_names, format_percent
from sysuq_ros.reports.paths import PathShortener
from sysuq_ros.reports.report import Report, render_template
from sysuq_ros.reports.safe_console import SafeConsole
from sysuq_ros.reports.style import LIMIT_LINE_STYLE, LINE_BLUE, LINE_ORANGE, create_figure
from sysuq_ros.reports.tables import Columns, tabulate
from sysuq_ros.reports.terminal import create_terminal_table
from sysuq_ros.reports.thumbnails import render_examples
from sysuq_ros.reports.verdicts import VERDICT_LABELS, Headline

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_PLOTTED_METRIC_COUNT = 30
MAX_LISTED_METRIC_COUNT = 4  # in the headline
MAX_LISTED_CLASS_COUNT = 20
MAX_LISTED_RECORDING_COUNT = 20
NOT_GATED = "not gated"
VERDICT_COLOURS = {"holds": LINE_BLUE, "undecided": "#777777", "fails": LINE_ORANGE}


@dataclass(frozen=True, repr=False)
class ComparisonReport(ComparisonResults, Report):
    """A comparison. It has the keys of its results.json as fields, such as `verdict` and `differences`."""

    @classmethod
    def from_results(cls, results: ComparisonResults) -> ComparisonReport:
        return cls(**vars(results))

    def get_table_builders(self) -> dict[str, Callable[[], Columns]]:
        rows = [(difference.name, *difference.interval, difference) for difference in self.differences]
        attribute_names = ["group", "old", "new", "change", "verdict", "not_judged"]
        return {"differences": partial(tabulate, ["name", "lower_bound", "upper_bound"], rows, attribute_names)}

    def get_figure_builders(self) -> dict[str, Callable[[], Figure]]:
        return {"differences": partial(_plot_intervals, self)}

    def render_html(self) -> str:
        return render_template(
            __package__,
            "comparison.html",
            self.path_shortener,
            **vars(self),
            headline=_build_headline(self),
            verdict_classes={label: verdict for verdict, label in VERDICT_LABELS.items()},
            recording_names=format_names(self.recordings, MAX_LISTED_RECORDING_COUNT),
            evidence_description=_describe_evidence(self),
            has_cost_metric=_has_cost_metric(self),
            joined_groups=describe_joined_groups(self.groups),
            min_judged_object_count=MIN_JUDGED_OBJECT_COUNT,
            rows=_format_rows(self),
            figure_urls=self.render_figure_urls(),
            lost_thumbnails=render_examples(self.lost_examples),
            gained_thumbnails=render_examples(self.gained_examples),
        )

    def write(self, output_directory: Path) -> None:
        output_directory.mkdir(exist_ok=True)
        self.write_json(output_directory, ComparisonSummary, "comparison")
        self.write_tables(output_directory, self.get_table_builders())
        _build_ci_summary(self, self.path_shortener).write(output_directory)
        self.write_html(output_directory)

    def collect_warnings(self) -> list[str]:
        return [*describe_joined_groups(self.groups), *self.cautions]

    def get_input_files(self) -> list[Path]:
        return self.input_files

    def get_exit_verdict(self) -> Verdict:
        return self.verdict

    def print_summary(self) -> None:
        rows = _format_rows(self)
        first_heading, *headings = rows[0]
        table = create_terminal_table(headings, first_heading)
        for row in rows:
            table.add_row(*map(Text, row.values()))
        console = SafeConsole()
        console.print(table)
        console.print(Text.assemble((str(_build_headline(self)), "bold"), "\n", _describe_evidence(self)))


def _build_headline(results: ComparisonSummary) -> Headline:
    return Headline(results.verdict, VERDICT_LABELS[results.verdict], _explain_verdict(results))


def _explain_verdict(results: ComparisonSummary) -> str:
    margin = f"the margin of {results.margin:g}"
    if results.verdict == "fails":
        warning = " But the inputs failed a check: see the notes." if results.doubts else ""
        titles = _join_titles(results.select_differences("fails"))
        return f"The new detector is worse by more than {margin} in {titles}.{warning}"
    if results.verdict == "holds" and results.labelled:
        return f"The new detector is not worse by {margin} in {format_names(results.gate, MAX_LISTED_METRIC_COUNT)}."
    if results.verdict == "holds":
        return f"The detectors agree within {margin}. Without ground truth, that does not show that either is right."
    undecided = results.select_differences("undecided")
    if results.doubts and not (results.settings.trust_inputs and undecided):
        return "The inputs failed a check: see the notes."
    if results.new.detections == 0 or not undecided:
        return "The new detector detects no object here, so it cannot pass."
    if lost_classes := [difference.class_name or "" for difference in undecided if difference.lost_most]:
        return f"The new detector misses most of the objects of {format_names(lost_classes)}. Add more of them."
    if not results.labelled:
        return f"The detectors are not shown to agree within {margin}. Only ground truth can tell which is right."
    data_type = "images" if results.unit == "groups of pictures" else "recordings"
    titles = _join_titles(undecided)
    return f"A loss of more than {margin} is neither shown nor ruled out in {titles}. Add {data_type}."


def _join_titles(differences: Sequence[Difference]) -> str:
    titles = (difference.title for difference in differences)
    names = [title[0].lower() + title[1:] if title[1].islower() else title for title in titles]
    return format_names(names, MAX_LISTED_METRIC_COUNT)


def _describe_evidence(results: ComparisonSummary) -> str:
    """Return what the intervals cover, and the classes that are not gated."""
    if results.units < 2:
        text = (
            "These inputs are one group, which says nothing about other scenes. Only identical outputs pass on it, and "
            "it fails only on a loss that is clear over both its objects and its time."
        )
    else:
        units = f"{results.units} independent groups of {'recordings' if results.unit == 'recordings' else 'images'}"
        if results.unit == "recordings" and results.units == len(results.recordings):
            units = format_count(results.units, "recording")
        confidence = format_percent(results.settings.specification.confidence)
        text = (
            f"Each interval is for the pooled difference, from {units}. "
            f"A pass or a failure has {confidence} confidence."
        )
    if results.not_judged:
        counted = "objects" if results.labelled else "detections"
        classes = format_names(results.not_judged, MAX_LISTED_CLASS_COUNT)
        text += f" Not gated, with under {MIN_JUDGED_OBJECT_COUNT} {counted}: {classes}."
    return text


def _describe_side(side: SideSummary) -> str:
    return side.source + (f", scores from {side.min_score:g}" if side.min_score else "")


def _format_rows(results: ComparisonSummary) -> list[dict[str, str]]:
    return [_format_row(difference, results.labelled) for difference in results.differences]


def _format_row(difference: Difference, has_labels: bool) -> dict[str, str]:
    """Return the cells of one table row, by heading."""
    row = {"Metric": difference.title}
    if has_labels:
        change = "n/a"
        if difference.change is not None:
            change = ("+" if difference.change > 0 else "") + format_metric(difference.change)
        row |= {"Old": format_metric(difference.old), "New": format_metric(difference.new), "Difference": change}
    else:
        row["Fraction"] = format_metric(difference.change)
    verdict = VERDICT_LABELS[difference.verdict] if difference.verdict else NOT_GATED * difference.not_judged
    interval = "n/a" if difference.change is None else format_interval(difference.interval)
    return row | {"Confidence interval": interval, "Verdict": verdict}


def _build_ci_summary(results: ComparisonSummary, path_shortener: PathShortener) -> CiSummary:
    rows = [
        CiRow(row.name, _format_row(row, results.labelled), row.verdict, row.not_judged) for row in results.differences
    ]
    description = (
        f"Old: {_describe_side(results.old)}. New: {_describe_side(results.new)}. {_describe_evidence(results)}"
    )
    warnings = [*describe_joined_groups(results.groups), *results.cautions]
    description, warnings = path_shortener.shorten([description, warnings])
    return CiSummary("compare", results.verdict, str(_build_headline(results)), description, rows, warnings)


def _has_cost_metric(results: ComparisonSummary) -> bool:
    """Return whether the gate has a metric for which lower is better."""
    return any(name in METRICS and not METRICS[name].higher_is_better for name in results.gate)


def _plot_intervals(results: ComparisonSummary) -> Figure:
    """Plot the interval of each metric that has a verdict. Those that do not hold come first."""
    differences = sorted(results.select_differences(), key=lambda difference: difference.verdict == "holds")
    differences = differences[:MAX_PLOTTED_METRIC_COUNT]
    figure, (panel,) = create_figure(1, 1.1 + 0.3 * len(differences))
    figure.subplots_adjust(left=0.26 if results.labelled else 0.4)
    for row, difference in enumerate(differences):
        colour = VERDICT_COLOURS[difference.verdict or "undecided"]
        if None not in difference.interval:
            panel.plot(difference.interval, [row, row], color=colour, linewidth=2.5, solid_capstyle="butt")
        if difference.change is not None:
            marker = "x" if difference.verdict == "fails" else "o"
            panel.plot(difference.change, row, marker, color=colour, markersize=7)
    panel.axvline(0, color="black", linewidth=0.6)
    panel.axvline(-results.margin if results.labelled else results.margin, **LIMIT_LINE_STYLE)
    if _has_cost_metric(results):
        panel.axvline(results.margin, **LIMIT_LINE_STYLE)
    panel.set_yticks(range(len(differences)), [difference.title for difference in differences])
    panel.set(
        xlabel="Difference, new minus old" if results.labelled else "Fraction", ylim=(len(differences) - 0.5, -0.5)
    )
    return figure
