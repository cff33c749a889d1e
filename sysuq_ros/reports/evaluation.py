"""The report that `evaluate` returns for a detector: its results, with their tables, figures and HTML page."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import yaml

from sysuq_ros.datasets.grouping.groups import describe_joined_groups
from sysuq_ros.evaluation.metric_registry import METRIC_DESCRIPTIONS
from sysuq_ros.evaluation.results import EvaluationResults
from sysuq_ros.evaluation.robustness import COST_TITLES, MEAN_COST_TITLES
from sysuq_ros.evaluation.slices import Slice, Slices
from sysuq_ros.evaluation.timeline import QualityTimeline
from sysuq_ros.evaluation.tracker_results import DECISION_ERROR_TITLES, TrackRow, TrackRows
from sysuq_ros.metrics.confidence_intervals import Verdict
from sysuq_ros.reports import summary, terminal
from sysuq_ros.reports.ci import CiSummary, remove_ci_files
from sysuq_ros.reports.evaluation_tables import EmptyTables, remove_stale_tables, select_table_builders, write_csv_files
from sysuq_ros.reports.formatting import format_tracker_name
from sysuq_ros.reports.next_steps import CommandLine
from sysuq_ros.reports.overview import Overview, build_overview, describe_segments, describe_slice
from sysuq_ros.reports.plots import build_sparklines, select_figure_builders
from sysuq_ros.reports.report import Report, encode_data_url, render_template
from sysuq_ros.reports.sweep_summary import describe_swept_perturbations
from sysuq_ros.reports.tables import TableBuilders
from sysuq_ros.reports.thumbnails import encode_jpeg_url, render_clip, render_examples, render_frame
from sysuq_ros.reports.verdicts import (
    UNLABELLED_HEADLINE,
    VERDICT_LABELS,
    Headline,
    build_headline,
    describe_intervals,
    describe_limit_source,
)
from sysuq_ros.reports.weakest_recordings import rank_recordings

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# With tracking, the terminal prints only these answers. The page has all of them.
PRINTED_TOPICS = (
    "recall",
    "calibration",
    "recordings",
    "recommendation",
    "robustness",
    "blind_spots",
    "monitor_benefit",
)
MAX_SLICE_ROW_COUNT = 40  # on the page, for each slicing dimension
WEAKEST_RECORDING_COUNT = 10  # on the page
MAX_TIMELINE_COUNT = 20  # on the page
WORST_TRACK_COUNT = 5  # on the page, for each tracker


@dataclass(frozen=True, repr=False, kw_only=True)
class EvaluationReport(EvaluationResults, Report):
    """Its fields are the keys of results.json, as in `trackers["naive"].hota` or `stress["fog"].breaks_at`."""

    overview: Overview
    _empty_tables: EmptyTables = field(default_factory=dict, compare=False)  # filled by `write`

    @classmethod
    def from_results(cls, results: EvaluationResults, command_line: CommandLine | None = None) -> EvaluationReport:
        """Return the report on `results`.

        The suggested commands repeat `command_line`, which defaults to the recordings and the model of the settings.
        """
        if command_line is None:
            settings = results.settings
            paths = [entry.path for entry in settings.recordings]
            command_line = CommandLine(paths, {"model": settings.detector.model})
        return cls(**_get_field_values(results), overview=build_overview(results, command_line))

    def get_table_builders(self) -> TableBuilders:
        return select_table_builders(self)

    def get_figure_builders(self) -> dict[str, Callable[[], Figure]]:
        return select_figure_builders(self)

    def get_input_files(self) -> list[Path]:
        return self.details.input_files

    def get_exit_verdict(self) -> Verdict | None:
        """Return the verdict only if the user gave requirements. The default ones do not set the exit status."""
        return self.verdict if self.settings.requirements else None

    def write(self, output_directory: Path, /) -> None:
        output_directory.mkdir(exist_ok=True)
        self._empty_tables.update(write_csv_files(self, output_directory))
        self._write_results(output_directory)
        if self._clip_webp:
            (output_directory / "clip.webp").write_bytes(self._clip_webp)
        if self.get_exit_verdict():
            sentences = (f"{self.settings.title}.", self._describe_requirements())
            warnings = self.path_shortener.shorten([*self.doubts, *summary.list_notes(self)])
            ci_summary = CiSummary.from_requirements(
                self._build_headline(), " ".join(sentences), self.requirements, warnings
            )
            ci_summary.write(output_directory)
        self.write_html(output_directory)

    def remove_stale_files(self, path: Path) -> None:
        remove_stale_tables(self._empty_tables, path)
        if not self.get_exit_verdict():
            remove_ci_files(path)

    def _format_settings(self) -> str:
        """Return the settings as YAML, without the runway's keys where they are not set: most users have none."""
        values = self.path_shortener.shorten(self.settings.model_dump(mode="json"))
        text = yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
        return re.sub(r"(?m)^ +runway(_polygon)?: null\n", "", text)

    def print_summary(self) -> None:
        tables = terminal.build_evaluation_tables(self)
        terminal.print_verdict(
            self.settings.title,
            self.doubts,
            self._build_headline(),
            self.requirements,
            self._describe_requirements(),
            tables,
        )
        answers = [
            answer
            for topic, answer in summary.build_answers(self).items()
            if topic in PRINTED_TOPICS or not self.has_tracking
        ]
        warnings = [*describe_joined_groups(self.groups), *summary.list_notes(self)]
        terminal.print_overview(self.overview, warnings, answers)

    def render_html(self) -> str:
        return render_template(
            __package__,
            "evaluation.html",
            self.path_shortener,
            **_get_field_values(self),
            **self._build_text_values(),
            **self._render_images(),
            overview=self.overview,
            joined_groups=describe_joined_groups(self.groups),
            has_tracking=self.has_tracking,
            displayed_tracker=self.displayed_tracker if self.has_tracking else None,
            verdict_tracker=self.verdict_tracker if self.has_tracking else None,
            weakest_recordings=rank_recordings(self)[:WEAKEST_RECORDING_COUNT],
            has_all_image_sizes=all(recording.image_size for recording in self.recordings),
            has_all_images=len(self.details.recordings_with_images) == len(self.recordings),
            has_several_subjects=len({requirement.tracker for requirement in self.requirements}) > 1,
            slices_by_dimension=_group_slices(self.slices) if self.slices else {},
            max_slice_row_count=MAX_SLICE_ROW_COUNT,
            worst_tracks={name: _select_worst_tracks(rows) for name, rows in self.tracks.items()},
            sparklines=build_sparklines(self._select_timelines()),
        )

    def _build_text_values(self) -> dict[str, Any]:
        """Return the page's prose and headings, and the functions that its template calls."""
        return {
            "headline": self._build_headline(),
            "answers": summary.build_answers(self),
            "notes": summary.list_notes(self),
            "requirements_description": self._describe_requirements(),
            "recalibration_gain": summary.describe_recalibration(self),
            "swept_perturbations": describe_swept_perturbations(self.settings.robustness),
            "segment_descriptions": describe_segments(self),
            "settings_yaml": self._format_settings(),
            "verdict_labels": VERDICT_LABELS,
            "pooled_costs": COST_TITLES,
            "costs": MEAN_COST_TITLES,
            "decision_error_titles": DECISION_ERROR_TITLES,
            "metric_descriptions": METRIC_DESCRIPTIONS,
            "describe_slice": describe_slice,
            "title": partial(format_tracker_name, settings=self.settings),
        }

    def _render_images(self) -> dict[str, Any]:
        details = self.details
        return {
            "figures": self.render_figure_urls(),
            "false_negatives": render_examples(details.false_negatives),
            "false_positives": render_examples(details.false_positives),
            "example_frame": render_frame(details.example_frame) if details.example_frame else None,
            "clip_url": encode_data_url(self._clip_webp, "webp") if self._clip_webp else None,
            "stress_urls": {name: encode_jpeg_url(image) for name, image in details.stress_images.items()},
            "segment_urls": [render_frame(frame).url for frame in details.segment_frames],
        }

    def _build_headline(self) -> Headline:
        if self.verdict is None:
            return UNLABELLED_HEADLINE
        subject = summary.describe_verdict_subject(self)
        return build_headline(self.verdict, subject, self.requirements, len(self.groups), self._is_image_dataset)

    def _describe_requirements(self) -> str:
        if not self.requirements:
            return ""
        intervals = describe_intervals(self.settings.specification.confidence, self._is_image_dataset)
        return f"{intervals} {describe_limit_source(self.requirements)}"

    def _select_timelines(self) -> dict[str, QualityTimeline]:
        """Return the timelines to draw. If there are too many, those with a listed segment come first."""
        timelines = self.details.timelines
        names = list(dict.fromkeys([*(segment.recording for segment in self.stretches), *timelines]))
        return {name: timelines[name] for name in names[:MAX_TIMELINE_COUNT]}

    @property
    def _is_image_dataset(self) -> bool:
        return self.unit == "groups of pictures"

    def _write_results(self, output_directory: Path) -> None:
        keys = {*self.get_json_keys(), "overview"}
        extra: dict[str, Any] = {"empty_tables": self._empty_tables}
        if "tracks" in keys:
            extra["tracks"] = {name: _iter_track_records(rows) for name, rows in self.tracks.items()}
        self.write_json(output_directory, EvaluationReport, keys=keys, extra=extra)

    @cached_property
    def _clip_webp(self) -> bytes | None:
        """The clip, encoded once for both clip.webp and the page."""
        return render_clip(self.details.clip) if self.details.clip else None


def _get_field_values(results: EvaluationResults) -> dict[str, Any]:
    return {item.name: getattr(results, item.name) for item in fields(EvaluationResults)}


def _iter_track_records(rows: TrackRows) -> Iterator[dict[str, Any]]:
    """Yield each track as a JSON object. An hour can have 100,000 tracks, so only one chunk is in memory at a time."""
    for chunk in rows.iter_chunks():
        for cells in zip(*chunk.values(), strict=True):
            yield dict(zip(chunk, cells, strict=True))


def _group_slices(slices: Slices) -> dict[str, list[Slice]]:
    """Return the slices by dimension. A dimension with a single slice is omitted, unless it is a tag or truncation."""
    groups: dict[str, list[Slice]] = {}
    for row in slices.all:
        groups.setdefault(row.by, []).append(row)
    # These dimensions can have more rows than the page shows, so the lowest recall comes first.
    for dimension in groups.keys() & {"recording", "time", "class"}:
        groups[dimension].sort(key=lambda row: (row.recall is None, row.recall))
    return {
        dimension: rows for dimension, rows in groups.items() if len(rows) > 1 or dimension in ("tag", "truncation")
    }


def _select_worst_tracks(rows: TrackRows) -> list[TrackRow]:
    """Return the tracks with the highest costs, and among equal costs those with the most detections."""
    costs, detection_counts = rows.load_columns("cost", "detections")
    return [rows[index] for index in np.lexsort((-detection_counts, -costs))[:WORST_TRACK_COUNT]]
