"""The tables of an evaluation, and their CSV files.

A table without rows gets no file. results.json lists its columns under `empty_tables`.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sysuq_ros.core.arrays import IntArray
from sysuq_ros.core.boxes import NO_ID, Boxes
from sysuq_ros.core.chunks import get_chunk_size
from sysuq_ros.core.csv_writer import NumberColumn, TextColumn, write_csv_arrays
from sysuq_ros.core.serialization import write_csv, write_csv_chunks
from sysuq_ros.evaluation.advisory_results import StateRun
from sysuq_ros.evaluation.detector_results import DetectorResult
from sysuq_ros.evaluation.recording_matches import RecordingMatches
from sysuq_ros.evaluation.requirement_checks import RequirementResult
from sysuq_ros.evaluation.results import EvaluationResults, SweepSample
from sysuq_ros.evaluation.slices import Slice
from sysuq_ros.evaluation.stress_search import BreakingPoint
from sysuq_ros.evaluation.timeline import QualityTimeline, Segment
from sysuq_ros.evaluation.tracker_results import DECISION_ERROR_TITLES, TrackRow, TrackRows
from sysuq_ros.metrics.average_precision import RECALL_THRESHOLDS
from sysuq_ros.metrics.confidence_intervals import to_finite_list
from sysuq_ros.metrics.dece import ReliabilityBin
from sysuq_ros.metrics.matching import FALSE_POSITIVE, IGNORED
from sysuq_ros.metrics.mot import TrackingScores
from sysuq_ros.reports.tables import (
    Columns,
    TableBuilders,
    build_sublevel_set_table,
    get_field_names,
    tabulate,
    tabulate_records,
)

TRACKING_METRIC_COLUMNS = get_field_names(TrackingScores)
TRACK_COLUMNS = list(dict.fromkeys(["tracker", "recording", "id", "first_frame", *get_field_names(TrackRow)]))
BOX_COLUMNS = (
    *("recording", "kind", "outcome", "class"),
    *("frame", "seconds", "left", "top", "right", "bottom", "score", "object"),
)
OUTCOMES_BY_BOX_TYPE = {"detection": ("true", "false", "unjudged"), "label": ("found", "missed")}

IDENTIFYING_COLUMN_COUNT = 4  # a release only appends columns

EmptyTables = dict[str, list[str]]  # the column names of each table without rows
BoxChunk = list[TextColumn | NumberColumn]  # in the order of BOX_COLUMNS


def select_table_builders(results: EvaluationResults) -> TableBuilders:
    """Return the function that builds each table that `results` has, by the table's public name."""
    builders: TableBuilders = {}
    if results.has_tracking:
        builders |= {
            "trackers": partial(_build_tracker_table, results),
            "recordings": partial(_build_recording_table, results),
            "tracks": partial(_build_track_table, results.tracks),
            "specification": partial(_build_specification_table, results),
            "failure_probability": partial(_build_failure_probability_table, results),
            "sublevel_sets": partial(build_sublevel_set_table, results.robustness),
            "incursions": partial(_build_incursion_table, results),
            "advisory": partial(_build_advisory_table, results),
            "sweep": partial(_build_tracker_sweep_table, results),
        }
    if results.zones and results.settings.zones:
        builders["zones"] = partial(_build_zone_table, results)
    if results.detector and results.slices:
        class_columns = ["boxes", "recall", "detections", "precision", "ap", "ap50"]
        builders |= {
            "requirements": partial(build_requirements_table, results.requirements),
            "reliability": partial(tabulate_records, results.detector.reliability, get_field_names(ReliabilityBin)),
            "classes": partial(tabulate, ["class"], results.detector.by_class.items(), class_columns),
            "precision_recall": partial(_build_precision_recall_table, results.detector),
            "slices": partial(tabulate_records, results.slices.all, get_field_names(Slice)),
            "boxes": partial(_build_box_table, results.details.matches, with_labels=True),
            "detections": partial(_build_box_table, results.details.matches, with_labels=False),
        }
    else:
        builders["timeline"] = partial(_build_timeline_table, results.details.timelines)
        builders["stretches"] = partial(tabulate_records, results.stretches, get_field_names(Segment))
    stress_columns = [name for name in get_field_names(BreakingPoint) if name != "broken"]
    builders["stress"] = partial(tabulate, ["kind"], results.stress.items(), stress_columns)
    if results.labelled and not results.has_tracking:
        builders["sweep"] = partial(_build_detector_sweep_table, results.detector_sweep)
    return builders


def write_csv_files(results: EvaluationResults, output_directory: Path) -> EmptyTables:
    """Write each table that has rows to NAME.csv, and return the others. The two largest are written in chunks."""
    empty_tables = {}
    for name, build_table in select_table_builders(results).items():
        path = output_directory / f"{name}.csv"
        if name == "tracks" and any(results.tracks.values()):
            write_csv_chunks(path, TRACK_COLUMNS, _iter_track_chunks(results.tracks))
        elif name == "boxes":
            write_csv_arrays(path, BOX_COLUMNS, _iter_box_chunks(results.details.matches, with_labels=True))
        elif name != "detections":  # a subset of boxes.csv
            columns = build_table()
            if any(map(len, columns.values())):
                write_csv(path, columns)
            else:
                empty_tables[name] = list(columns)
    return empty_tables


def remove_stale_tables(empty_tables: EmptyTables, output_directory: Path) -> None:
    """Remove an earlier run's file of each of `empty_tables`. Keep a user's file, which has other columns."""
    for name, column_names in empty_tables.items():
        if (path := output_directory / f"{name}.csv").is_file():
            with path.open("rb") as file:
                is_stale = file.readline().startswith(",".join(column_names[:IDENTIFYING_COLUMN_COUNT]).encode())
            if is_stale:
                path.unlink()


def build_requirements_table(requirements: Sequence[RequirementResult]) -> Columns:
    columns = ["name", "tracker", "sign", "limit", "measured", "bound", "verdict", "recordings_to_decide"]
    return tabulate_records(requirements, columns)


def _build_precision_recall_table(detector: DetectorResult) -> Columns:
    curves = {name: curve for name, result in detector.by_class.items() if (curve := result.precision_by_recall)}
    return {
        "class": [name for name in curves for _ in RECALL_THRESHOLDS],
        "recall": RECALL_THRESHOLDS.round(2).tolist() * len(curves),
        "precision": [precision for curve in curves.values() for precision in curve],
    }


def _build_tracker_table(results: EvaluationResults) -> Columns:
    error_columns = [f"{error}.{field}" for error in DECISION_ERROR_TITLES for field in ("count", "of")]
    columns = [*TRACKING_METRIC_COLUMNS, "id_switches", *error_columns, "false_tracks_per_hour", "verdict"]
    return tabulate(["tracker"], results.trackers.items(), columns)


def _build_recording_table(results: EvaluationResults) -> Columns:
    rows = [(name, *item) for name, tracker in results.trackers.items() for item in tracker.by_recording.items()]
    return tabulate(["tracker", "recording"], rows, TRACKING_METRIC_COLUMNS)


def _build_track_table(tracks: Mapping[str, TrackRows]) -> Columns:
    chunks = list(_iter_track_chunks(tracks))
    return {name: [cell for chunk in chunks for cell in chunk[name]] for name in TRACK_COLUMNS}


def _iter_track_chunks(tracks: Mapping[str, TrackRows]) -> Iterator[Columns]:
    for tracker, rows in tracks.items():
        for chunk in rows.iter_chunks():
            columns = {"tracker": [tracker] * len(chunk["id"]), **chunk}
            yield {name: columns[name] for name in TRACK_COLUMNS}


def _build_specification_table(results: EvaluationResults) -> Columns:
    columns = ["threshold", "alpha", "probability", "upper_bound", "verdict", "allowed_level", "assured_level"]
    columns += [f"{unit}.{field}" for unit in ("rows", "groups") for field in ("units", "lower_bound", "upper_bound")]
    return tabulate(["tracker"], results.specification.items(), columns)


def _build_failure_probability_table(results: EvaluationResults) -> Columns:
    rows = [(name, level_bin) for name, result in results.specification.items() for level_bin in result.by_track.bins]
    return tabulate(["tracker"], rows, ["level", "count", "failures", "probability", "lower_bound", "upper_bound"])


def _build_incursion_table(results: EvaluationResults) -> Columns:
    columns = [
        *("incursions", "missed", "missed_upper_bound", "median_time_to_alert", "longest_time_to_alert"),
        *("false_alerts", "clear_seconds", "false_alerts_per_hour", "false_alerts_per_hour_upper_bound"),
        *("false_alert_share", "unknown_frames", "occupied_seconds", "alerted_share", "hazard_share"),
        *("longest_gap", "unknown_share"),
    ]
    return tabulate(["tracker"], results.incursions.items(), columns)


def _build_advisory_table(results: EvaluationResults) -> Columns:
    rows = [
        (tracker, recording, state_run)
        for tracker, advisory in results.incursions.items()
        for recording, recording_advisory in advisory.by_recording.items()
        for state_run in recording_advisory.states
    ]
    return tabulate(["tracker", "recording"], rows, get_field_names(StateRun))


def _build_zone_table(results: EvaluationResults) -> Columns:
    rows = [
        (zone, tracker, recording, state_run)
        for zone, advisories in results.zones.items()
        for tracker, advisory in advisories.items()
        for recording, recording_advisory in advisory.by_recording.items()
        for state_run in recording_advisory.states
    ]
    return tabulate(["zone", "tracker", "recording"], rows, get_field_names(StateRun))


class _CostSample(NamedTuple):
    sample_mean: float | None
    sample_error: float | None
    sample_inside: bool


def _build_tracker_sweep_table(results: EvaluationResults) -> Columns:
    points = results.sweep.points if results.sweep else ()
    rows = [
        (tracker, cost_name, *_split_point(point), _CostSample(mean, error, is_inside))
        for tracker, costs in results.robustness.items()
        for cost_name, cost in costs.items()
        if cost.sample_mean and cost.sample_error and cost.sample_inside
        for point, mean, error, is_inside in zip(
            points, cost.sample_mean, cost.sample_error, cost.sample_inside, strict=True
        )
    ]
    return tabulate(["design", "measure", "amount", "second_amount"], rows, _CostSample._fields)


def _build_detector_sweep_table(samples: Sequence[SweepSample]) -> Columns:
    rows = [(*_split_point(sample.point), sample) for sample in samples]
    columns = [name for name in get_field_names(SweepSample) if name != "point"]
    return tabulate(["amount", "second_amount"], rows, columns)


def _split_point(point: Sequence[float]) -> tuple[float, float | None]:
    """Return the amounts of the first and the second perturbation. The second is None in a 1-D sweep."""
    return point[0], point[1] if len(point) > 1 else None


def _build_timeline_table(timelines: Mapping[str, QualityTimeline]) -> Columns:
    columns: Columns = {"recording": [name for name, timeline in timelines.items() for _ in timeline.start_s]}
    for field_name in get_field_names(QualityTimeline):
        if field_name != "first_frames":
            values = np.concatenate([getattr(timeline, field_name) for timeline in timelines.values()])
            columns[field_name] = to_finite_list(values.round(3))
    return columns


def _build_box_table(recordings: Sequence[RecordingMatches], with_labels: bool) -> Columns:
    """Return a row for each detection on the unperturbed images, and for each ground-truth box if `with_labels`."""
    chunks = [list(map(_convert_to_array, chunk)) for chunk in _iter_box_chunks(recordings, with_labels)]
    return dict(zip(BOX_COLUMNS, map(np.concatenate, zip(*chunks, strict=True)), strict=True))


def _convert_to_array(column: TextColumn | NumberColumn) -> Any:
    return np.array(column.categories, object)[column.indices] if isinstance(column, TextColumn) else column.values


def _iter_box_chunks(recordings: Sequence[RecordingMatches], with_labels: bool) -> Iterator[BoxChunk]:
    for recording in recordings:
        matches = recording.load()
        matched_ids = matches.matched_ids
        outcome_indices = np.select([matched_ids == FALSE_POSITIVE, matched_ids == IGNORED], [1, 2], 0)
        yield from _split_boxes(recording, "detection", matches.detections, outcome_indices, matched_ids)
        if with_labels:
            outcome_indices = (~matches.is_recalled).astype(np.int64)
            yield from _split_boxes(recording, "label", matches.objects, outcome_indices, matches.objects.id)


def _split_boxes(
    recording: RecordingMatches, box_type: str, boxes: Boxes, outcome_indices: IntArray, object_ids: IntArray
) -> Iterator[BoxChunk]:
    """Yield `boxes` in chunks, and one empty chunk if there are none."""
    chunk_size = max(get_chunk_size() // 2, 1)  # a row of text is larger than a row of boxes
    for first_row in range(0, max(len(boxes), 1), chunk_size):
        rows = slice(first_row, first_row + chunk_size)
        chunk = boxes[rows]
        zeros = np.zeros(len(chunk), np.int64)
        scores = chunk.score if box_type == "detection" else np.full(len(chunk), np.nan)
        has_id = (object_ids[rows] > NO_ID) & recording.has_track_ids
        yield [
            TextColumn([recording.name], zeros),
            TextColumn([box_type], zeros),
            TextColumn(OUTCOMES_BY_BOX_TYPE[box_type], outcome_indices[rows]),
            TextColumn(["", *boxes.classes], chunk.label + 1),
            NumberColumn(recording.frame_numbers[chunk.frame].astype(np.int64) + 1, 0),
            NumberColumn(recording.seconds[chunk.frame], 3),
            *(NumberColumn(coordinates, 2) for coordinates in chunk.corners.T.astype(np.float64)),
            NumberColumn(scores.astype(np.float64), 4),
            NumberColumn(np.where(has_id, object_ids[rows], np.nan), 0),
        ]
