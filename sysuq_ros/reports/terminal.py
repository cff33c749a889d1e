"""Terminal output: the verdict, the overview and the main tables."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from rich import box
from rich.table import Table
from rich.text import Text

from sysuq_ros.core.errors import format_options_as_flags
from sysuq_ros.reports.formatting import (
    format_hourly_rate,
    format_interval,
    format_metric,
    format_number,
    format_percent,
    format_tracker_name,
)
from sysuq_ros.reports.notes import merge_repeated_notes
from sysuq_ros.reports.safe_console import SafeConsole
from sysuq_ros.reports.verdicts import VERDICT_LABELS, Headline, format_requirement

if TYPE_CHECKING:  # the experiments use this module too, and must not load the evaluator
    from sysuq_ros.analysis.sublevel_set import SublevelSetSummary
    from sysuq_ros.evaluation.advisory_results import AdvisoryResult
    from sysuq_ros.evaluation.detector_results import DetectorResult
    from sysuq_ros.evaluation.requirement_checks import RequirementResult
    from sysuq_ros.evaluation.results import EvaluationResults
    from sysuq_ros.evaluation.stress_search import StressResults
    from sysuq_ros.reports.overview import Overview
    from sysuq_ros.reports.summary import Answer

INPUT_WARNING_NOTICE = (
    "The inputs may have been misread or used in training, so what follows may say nothing about the detector."
)


def create_terminal_table(headings: Iterable[str], first_heading: str) -> Table:
    """Return an empty table with a left-aligned column of names, and a right-aligned column for each heading."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column(first_heading, overflow="fold")
    for heading in headings:
        table.add_column(heading, justify="right")
    return table


def print_sublevel_sets(
    robustness: Mapping[str, Mapping[str, SublevelSetSummary]], headings: Mapping[str, str], first_heading: str
) -> None:
    """Print each design's set size and unperturbed cost, for each cost in `headings`."""
    table = create_terminal_table(
        [text for heading in headings.values() for text in ("Set size", heading)], first_heading
    )
    for design, costs in robustness.items():
        cells = [cell for cost in costs.values() for cell in (format_number(cost.size), format_number(cost.cost, 4))]
        table.add_row(Text(design), *cells)
    SafeConsole().print(table)


def print_verdict(
    title: str,
    input_warnings: Sequence[str],
    headline: Headline,
    requirements: Sequence[RequirementResult],
    requirements_description: str,
    tables: Sequence[Table],
) -> None:
    """Print the headline, the table of `requirements` and its description, and those `tables` that have rows."""
    console = SafeConsole()
    console.print(Text(title, "bold"))
    for warning in merge_repeated_notes(input_warnings):
        console.print(Text.assemble(("Warning: ", "bold red"), format_options_as_flags(warning), "."))
    if input_warnings:
        console.print(Text(INPUT_WARNING_NOTICE, "bold"))
    console.print(Text.assemble((f"{headline.label}. ", "bold"), format_options_as_flags(headline.text)))
    if requirements:
        console.print(_build_requirement_table(requirements))
        console.print(Text(format_options_as_flags(requirements_description)))
    for table in tables:
        if table.rows:
            console.print(table)


def print_overview(overview: Overview, warnings: Sequence[str], answers: Iterable[Answer]) -> None:
    """Print `answers`, `warnings` and `overview`. The next steps come last, where they stay on the screen."""
    console = SafeConsole()
    for question, answer in answers:
        console.print(Text.assemble((question, "bold"), "\n", format_options_as_flags(answer), "\n"))
    for warning in warnings:
        console.print(Text.assemble(("Note: ", "yellow"), format_options_as_flags(warning), "\n"))
    if overview.findings:
        console.print(Text("Where it is weakest", "bold"))
    for finding in overview.findings:
        console.print(Text(f"- {format_options_as_flags(finding)}"))
    console.print(Text("\nWhat to do next", "bold"))
    for step in overview.next_steps:
        console.print(Text(f"- {format_options_as_flags(step.why)}"))
        console.print(Text(f"    {step.command}", "cyan"), soft_wrap=True)
    console.print()


def build_evaluation_tables(results: EvaluationResults) -> list[Table]:
    """Return the tables that follow the requirements. Those for a section that `results` lacks have no rows."""
    tables = []
    if results.has_tracking:
        tables += [_build_tracker_table(results), _build_set_size_table(results), *_build_incursion_tables(results)]
    elif results.detector:
        tables.append(_build_class_table(results.detector))
    return [*tables, _build_stress_table(results.stress)]


def _build_requirement_table(requirements: Sequence[RequirementResult]) -> Table:
    table = create_terminal_table(["Measured", "Confidence interval", "Verdict"], "Requirement")
    for requirement in requirements:
        cells = (
            format_requirement(requirement, requirements),
            format_metric(requirement.measured),
            format_interval(requirement.interval),
            VERDICT_LABELS[requirement.verdict],
        )
        table.add_row(*map(Text, cells))
    return table


def _build_class_table(detector: DetectorResult) -> Table:
    table = create_terminal_table(["Ground-truth boxes", "Recall", "Precision", "AP50", "AP"], "Class")
    for class_name, result in detector.by_class.items():
        metrics = (result.recall, result.precision, result.ap50, result.ap)
        table.add_row(Text(class_name), f"{result.boxes:,}", *map(format_number, metrics))
    return table


def _build_tracker_table(results: EvaluationResults) -> Table:
    headings = ["Miss\nrate", "False-positive\nrate", "MOTP", "MOTA", "IDF1", "HOTA", "False tracks\nper hour"]
    table = create_terminal_table(headings, "Tracker")
    for name, tracker in results.trackers.items():
        values = (
            tracker.miss_rate,
            tracker.false_positive_rate,
            tracker.motp,
            tracker.mota,
            tracker.idf1,
            tracker.hota,
        )
        title = Text(format_tracker_name(name, results.settings))
        table.add_row(title, *map(format_number, values), format_hourly_rate(tracker.false_tracks_per_hour))
    return table


def _build_set_size_table(results: EvaluationResults) -> Table:
    """Return the set sizes of Table I of Deglurkar et al. (2024). It has no rows without a sweep."""
    from sysuq_ros.evaluation.robustness import MEAN_COST_TITLES, has_sublevel_sets

    thresholds = results.settings.robustness.thresholds
    headings = (f"{MEAN_COST_TITLES[name]}\nc = {threshold:g}" for name, threshold in thresholds)
    table = create_terminal_table(headings, "Sub-level set size")
    gamma = format_percent(results.settings.robustness.gamma)
    table.caption = f"The fraction of the sweep in which the mean over recordings is under c with {gamma} probability."
    for name, costs in results.robustness.items():
        if has_sublevel_sets(costs):
            title = Text(format_tracker_name(name, results.settings))
            table.add_row(title, *(format_number(cost.size) for cost in costs.values()))
    return table


def _build_incursion_tables(results: EvaluationResults) -> list[Table]:
    """Return the table of all zones together, and then of each if there are several."""
    zones = results.zones if len(results.zones) > 1 else {}
    return [
        _build_incursion_table(results, results.incursions, "All zones" if zones else "Tracker"),
        *(_build_incursion_table(results, advisories, f"Zone {name}") for name, advisories in zones.items()),
    ]


def _build_incursion_table(results: EvaluationResults, advisories: Mapping[str, AdvisoryResult], title: str) -> Table:
    headings = ["Missed incursions", "Occupied time alerted", "Longest gap, s", "False alerts per hour", "Time unknown"]
    table = create_terminal_table(headings, title)
    for name, advisory in advisories.items():
        table.add_row(
            Text(format_tracker_name(name, results.settings)),
            f"{advisory.missed} of {advisory.incursions}",
            format_percent(advisory.alerted_share),
            format_number(advisory.longest_gap, 1),
            format_hourly_rate(advisory.false_alerts_per_hour),
            format_percent(advisory.unknown_share),
        )
    return table


def _build_stress_table(stress: StressResults) -> Table:
    has_monitor = any(point.warning for point in stress.values())
    is_halving = any(point.criterion == "halving" for point in stress.values())
    headings = ["Halves the detections at" if is_halving else "Breaking point", "Unit"]
    table = create_terminal_table([*headings, "Monitor warns"] if has_monitor else headings, "Perturbation")
    for name, point in stress.items():
        cells = [name, "never" if point.amount is None else f"{point.amount:g}", point.unit]
        if has_monitor:
            cells.append(point.warning or "")
        table.add_row(*map(Text, cells))
    return table
