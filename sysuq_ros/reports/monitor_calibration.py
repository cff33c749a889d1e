"""The report of `calibrate`: the calibration, and what it can and cannot detect."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import ceil
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from sysuq_ros.core.errors import format_options_as_flags
from sysuq_ros.evaluation.monitor_calibration import CalibrationResults
from sysuq_ros.monitor.calibration import Calibration
from sysuq_ros.monitor.health_model import FaultCheck, HealthCheck, HealthModel
from sysuq_ros.monitor.monitor import Monitor
from sysuq_ros.reports.report import Report, render_template
from sysuq_ros.reports.style import LINE_BLUE, LINE_ORANGE, create_figure
from sysuq_ros.reports.tables import Columns, tabulate

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_PLOTTED_STATISTIC_COUNT = 16
HISTOGRAM_COLUMN_COUNT = 4
MAX_LISTED_CLASS_COUNT = 20
CONFIRMATION_BUDGET_COUNT = 3  # budgets of clean frames without an alarm, which bound the rate with 95% confidence
MIN_DETECTION_RATE = 0.9  # of a fault's harmful cases
MIN_HARMFUL_CASE_COUNT = 3
DETECTED, MISSED, UNDECIDED = "Detected", "Sometimes missed", "Too few harmful cases to tell"


@dataclass(frozen=True, repr=False)
class CalibrationReport(CalibrationResults, Report):
    writes_directory: ClassVar = False

    @classmethod
    def from_results(cls, results: CalibrationResults) -> CalibrationReport:
        return cls(**vars(results))

    def monitor(self, latch: bool = False) -> Monitor:
        """Return a new monitor. With `latch`, an alarm stays active until `reset`."""
        return Monitor(self.calibration, latch)

    def summary(self) -> list[str]:
        """Return lines that say what the calibration can and cannot detect."""
        calibration = self.calibration
        lines = [_describe_drift_limit(calibration)]
        if calibration.task == "classifier" and (classes := calibration.origin.classes):
            ending = "..." if len(classes) > MAX_LISTED_CLASS_COUNT else "."
            lines.append(f"Its {len(classes):,} classes are {', '.join(classes[:MAX_LISTED_CLASS_COUNT])}{ending}")
        if calibration.sets is None:
            lines.append("There were no labels, so it gives no prediction sets.")
        if (health := calibration.health) and health.check:
            lines.append(self._describe_map(health))
            lines += _describe_health_check(health.check, health.limits.health, calibration.origin.frame_rate)
        elif calibration.task == "detector":
            lines.append(
                f"It can only watch for drift, and cannot detect harm. It has no health, since {self.no_health_reason}."
            )
        return lines

    def collect_warnings(self) -> list[str]:
        return self.warnings

    def get_table_builders(self) -> dict[str, Callable[[], Columns]]:
        builders: dict[str, Callable[[], Columns]] = {"statistics": self._build_statistics_table}
        if faults := self._get_fault_checks():
            builders["faults"] = partial(tabulate, ["kind"], faults.items(), list(FaultCheck.model_fields))
        return builders

    def get_figure_builders(self) -> dict[str, Callable[[], Figure]]:
        builders: dict[str, Callable[[], Figure]] = {"statistics": self._plot_statistics}
        if self._get_fault_checks():
            builders["faults"] = self._plot_faults
        return builders

    def render_html(self) -> str:
        return render_template(
            __package__,
            "monitor_calibration.html",
            self.path_shortener,
            summary=self.summary(),
            warnings=self.warnings,
            figure_urls=self.render_figure_urls(),
        )

    def write(self, path: Path) -> None:
        self.calibration.save(path)

    def print_summary(self) -> None:
        print(*map(format_options_as_flags, self.summary()), sep="\n")

    def _describe_map(self, health: HealthModel) -> str:
        if health.health_map is None:
            return f"Health comes from image statistics alone. There is no health map, since {self.no_map_reason}."
        column_count, row_count = health.health_map.backbone.grid_size
        return (
            f"The health map has {column_count} x {row_count} cells, from the detector's own activations. "
            f"A cell under {health.limits.health_map:.2f} is blind."
        )

    def _get_fault_checks(self) -> dict[str, FaultCheck]:
        health = self.calibration.health
        return health.check.faults if health and health.check else {}

    def _build_statistics_table(self) -> Columns:
        """Return a column for each statistic, with a row for each clean sample."""
        return {name: np.array(statistic.samples, float) for name, statistic in self.calibration.statistics.items()}

    def _plot_statistics(self) -> Figure:
        statistics = list(self._build_statistics_table().items())[:MAX_PLOTTED_STATISTIC_COUNT]
        row_count = ceil(len(statistics) / HISTOGRAM_COLUMN_COUNT)
        figure, axes = create_figure(HISTOGRAM_COLUMN_COUNT, 2.2 * row_count + 0.4, row_count=row_count)
        figure.subplots_adjust(hspace=0.45, wspace=0.3)
        for panel, (name, values) in zip(np.ravel(axes), statistics, strict=False):
            panel.hist(values[np.isfinite(values)], 30, color=LINE_BLUE)
            panel.set_title(name, fontsize=10)
        for panel in np.ravel(axes)[len(statistics) :]:
            panel.set_visible(False)
        return figure

    def _plot_faults(self) -> Figure:
        faults = self._get_fault_checks()
        figure, (panel,) = create_figure(1, 1.2 + 0.25 * len(faults))
        figure.subplots_adjust(left=0.16)
        flagged_counts = [fault.harmful_flagged for fault in faults.values()]
        missed_counts = [fault.harmful - fault.harmful_flagged for fault in faults.values()]
        panel.barh(list(faults), flagged_counts, color=LINE_BLUE, label="alarm")
        panel.barh(list(faults), missed_counts, left=flagged_counts, color=LINE_ORANGE, hatch="//", label="no alarm")
        panel.set(xlabel="Harmful cases, on held-out frames")
        panel.invert_yaxis()
        panel.legend(frameon=False, ncols=2, loc="lower left", bbox_to_anchor=(0, 0.98))
        return figure


def _describe_drift_limit(calibration: Calibration) -> str:
    budget = calibration.settings.false_alarm_every
    frame_rate = calibration.origin.frame_rate
    required_count = CONFIRMATION_BUDGET_COUNT * budget
    duration = f" ({required_count / frame_rate / 3600:.1f} hours)" if frame_rate else ""
    max_spacing = max(statistic.spacing for statistic in calibration.statistics.values())
    text = (
        f"For drift, the effective sample size is about {round(len(calibration.predicted) / max_spacing):,}. "
        f"To confirm one false alarm in {budget:,.0f} frames, run it on {required_count:,.0f} frames of other clean "
        f"data{duration} without an alarm."
    )
    if calibration.clean_frames:
        text += f" The clean stream had {calibration.clean_frames:,}."
    if calibration.limit > budget:
        text += f" It needed a limit {calibration.limit / budget:g} times the default."
    return text


def _describe_health_check(check: HealthCheck, health_limit: float, frame_rate: float | None) -> list[str]:
    duration = f" ({check.clean_frames / frame_rate / 60:.1f} minutes)" if frame_rate else ""
    harmless_count = sum(fault.harmless for fault in check.faults.values())
    harmless_flagged_count = sum(fault.harmless_flagged for fault in check.faults.values())
    lines = [
        f"An alarm starts when health falls under {health_limit:.2f}. On {check.left_out} held out of the fit:",
        f"  False alarms from health: {check.false_alarms} in {check.clean_frames:,} clean frames{duration}. "
        "The budget above does not cover these.",
        f"  Alarms on harmless perturbations: {harmless_flagged_count} of {harmless_count}.",
        "  Alarms within about a second, on perturbations that cost the detector over half of its objects:",
    ]
    for category in (DETECTED, MISSED, UNDECIDED):
        faults = [
            f"{name} ({fault.harmful_flagged} of {fault.harmful})"
            for name, fault in check.faults.items()
            if _classify_fault(fault) == category
        ]
        lines.append(f"    {category}: {', '.join(faults) or 'none'}.")
    if check.left_out != "recordings":
        lines.append(
            "They show the same scenes as the fit, so these counts are optimistic: add recordings with objects."
        )
    return lines


def _classify_fault(fault: FaultCheck) -> str:
    if fault.harmful_flagged < MIN_DETECTION_RATE * fault.harmful:
        return MISSED
    return DETECTED if fault.harmful >= MIN_HARMFUL_CASE_COUNT else UNDECIDED
