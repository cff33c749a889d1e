"""The `trackers` and `tracks` sections of results.json: each tracker's metrics, and each track's cost and D-ECE."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sysuq_ros.analysis.tracker_contract import ObjectObservations, build_object_observations, make_dece_level_function
from sysuq_ros.core.arrays import IntArray, NamedArrays
from sysuq_ros.core.chunks import concatenate_columns, get_chunk_size
from sysuq_ros.core.spill import SpilledArrays, SpillStore
from sysuq_ros.evaluation.requirement_checks import AmountRange, SweptRequirement
from sysuq_ros.evaluation.settings import SpecificationSettings
from sysuq_ros.metrics.confidence_intervals import Verdict
from sysuq_ros.metrics.mot import TrackingScores
from sysuq_ros.metrics.object_coverage import ObjectCoverage
from sysuq_ros.metrics.track_costs import (
    DecisionErrors,
    ErrorRate,
    compute_track_dece,
    count_decision_errors,
    evaluate_tracks,
)
from sysuq_ros.recordings.recording import Recording
from sysuq_ros.tracking.track_log import TrackLog

DECISION_ERROR_TITLES = {
    "false_confirmations": "False confirmation rate",
    "false_rejections": "False rejection rate",
    "premature_endings": "Early termination rate",
}
PYTHON_CHUNK_DIVISOR = 20  # of the chunk size, for rows as Python objects, which take more memory than array rows

# A good example frame has confirmed tracks, and preferably tentative ones too. Counts saturate at these values.
EXAMPLE_CONFIRMED_COUNT = 8
EXAMPLE_PROBATIONARY_COUNT = 2
EXAMPLE_PENALTY_PER_TRACK = 0.01  # prefers the less crowded of two such frames


@dataclass(frozen=True)
class TrackerResult(TrackingScores):
    id_switches: int
    false_tracks_per_hour: float | None
    verdict: Verdict  # of the requirements, if they are applied to this tracker
    tolerated: list[bool] | None  # for each sample of the sweep; None without a sweep
    operating_range: AmountRange | None  # the first and the last tolerated amount of a sweep with one axis
    measured_range: AmountRange | None  # the same by the point estimates
    requirement_sweep: list[SweptRequirement]  # empty without a sweep
    joint_size: float | None
    by_recording: dict[str, TrackingScores]
    built_in: bool = False  # the following fields are set only for built-in trackers
    fitted_on: str | None = None
    false_confirmations: ErrorRate | None = None
    false_rejections: ErrorRate | None = None
    premature_endings: ErrorRate | None = None


def add_decision_errors(
    result: TrackerResult, recording_errors: Sequence[DecisionErrors], fitted_on: str | None
) -> TrackerResult:
    """Return `result` with the fields of a built-in tracker, including its errors summed over recordings."""
    return replace(
        result,
        built_in=True,
        fitted_on=fitted_on,
        false_confirmations=ErrorRate.sum([errors.false_confirmations for errors in recording_errors]),
        false_rejections=ErrorRate.sum([errors.false_rejections for errors in recording_errors]),
        premature_endings=ErrorRate.sum([errors.premature_endings for errors in recording_errors]),
    )


@dataclass(frozen=True, slots=True)
class TrackRow:
    recording: str
    id: int
    start_s: float
    end_s: float
    first_frame: int  # 1-based
    detections: int
    confirmed: bool
    real: bool
    predicted: float  # the predicted existence probability
    true: float  # the true existence probability
    cost: float
    dece: float
    noise_floor: float


class _RecordingRows(NamedTuple):
    recording_name: str
    row_count: int
    columns: SpilledArrays


class TrackRows(Sequence[TrackRow]):
    """A table of tracks. Each recording's columns are spilled, because one hour can have 100,000 tracks."""

    def __init__(self, recordings: Sequence[_RecordingRows]) -> None:
        self._recordings = recordings

    @classmethod
    def from_columns(cls, recording_name: str, columns: NamedArrays, spill_store: SpillStore) -> "TrackRows":
        """Spill `columns`, which are the fields of TrackRow after `recording`, in order."""
        return cls([_RecordingRows(recording_name, len(columns["id"]), spill_store.put(columns))])

    @classmethod
    def concatenate(cls, tables: Iterable["TrackRows"]) -> "TrackRows":
        return cls([recording for table in tables for recording in table._recordings])

    def load_columns(self, *names: str) -> list[NDArray[Any]]:
        recording_columns = (recording.columns.load() for recording in self._recordings)
        return concatenate_columns([[columns[name] for name in names] for columns in recording_columns])

    def iter_chunks(self) -> Iterator[dict[str, list[Any]]]:
        """Yield a few thousand rows at a time, as columns of Python values."""
        chunk_size = max(get_chunk_size() // PYTHON_CHUNK_DIVISOR, 1)
        for recording in self._recordings:
            columns = recording.columns.load()
            for start in range(0, recording.row_count, chunk_size):
                chunk = {name: column[start : start + chunk_size].tolist() for name, column in columns.items()}
                yield {"recording": [recording.recording_name] * len(chunk["id"]), **chunk}

    def __len__(self) -> int:
        return sum(recording.row_count for recording in self._recordings)

    def __iter__(self) -> Iterator[TrackRow]:
        return (row for chunk in self.iter_chunks() for row in map(TrackRow, *chunk.values()))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(self)[index]
        index = range(len(self))[index]  # resolves a negative index
        for recording in self._recordings:
            if index < recording.row_count:
                values = (column[index].item() for column in recording.columns.load().values())
                return TrackRow(recording.recording_name, *values)
            index -= recording.row_count
        raise IndexError(index)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)


class ExampleFrame(NamedTuple):
    priority: float
    frame: int


@dataclass(frozen=True)
class ExistenceResult:
    """The evaluation of a built-in tracker's existence test on one recording."""

    rows: TrackRows
    observations: ObjectObservations  # for the specification
    false_track_count: int
    decision_errors: DecisionErrors
    example_frame: ExampleFrame

    @classmethod
    def from_track_log(
        cls,
        recording: Recording,
        log: TrackLog,
        matched_ids: IntArray,
        coverage: ObjectCoverage,
        settings: SpecificationSettings,
        spill_store: SpillStore,
    ) -> "ExistenceResult":
        """Evaluate `log`. `matched_ids` are those of the existing matches of `recording.detections`."""
        evaluated_mask = recording.evaluated_mask
        tracks = evaluate_tracks(
            log, matched_ids, recording.truth.without_corners()[evaluated_mask[recording.truth.frame]], evaluated_mask
        )
        dece, noise_floor = compute_track_dece(
            log, tracks.id, recording.detections, matched_ids, settings.confidence_bin, settings.box_bin
        )
        columns: NamedArrays = {
            "id": tracks.id,
            "start_s": recording.times_s[tracks.first_frame],
            "end_s": recording.times_s[tracks.last_frame],
            "first_frame": recording.source_indices[tracks.first_frame] + 1,
            "detections": tracks.detection_count,
            "confirmed": tracks.is_confirmed,
            "real": tracks.is_real,
            "predicted": tracks.predicted_existence,
            "true": tracks.true_existence,
            "cost": tracks.cost,
            "dece": dece,
            "noise_floor": noise_floor,
        }
        level_function = make_dece_level_function(settings.confidence_bin, settings.box_bin)
        return cls(
            rows=TrackRows.from_columns(recording.name, columns, spill_store),
            observations=build_object_observations(coverage, log, recording.detections, matched_ids, level_function),
            false_track_count=len(coverage.false_track_ids),
            decision_errors=count_decision_errors(tracks),
            example_frame=_select_example_frame(log, len(recording.stamps_ns)),
        )


def _select_example_frame(log: TrackLog, frame_count: int) -> ExampleFrame:
    has_detection = log.detection_index >= 0
    confirmed_counts = np.bincount(log.boxes.frame[log.confirmed & has_detection], minlength=frame_count)
    probationary_counts = np.bincount(log.boxes.frame[~log.confirmed & has_detection], minlength=frame_count)
    rewards = np.minimum(confirmed_counts, EXAMPLE_CONFIRMED_COUNT) * (
        1 + np.minimum(probationary_counts, EXAMPLE_PROBATIONARY_COUNT)
    )
    priorities = rewards - EXAMPLE_PENALTY_PER_TRACK * (confirmed_counts + probationary_counts)
    return ExampleFrame(float(priorities.max()), int(priorities.argmax()))
