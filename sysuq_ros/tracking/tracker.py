"""The public tracker, which runs frame by frame or over a whole recording."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from math import isfinite
from os import PathLike
from pathlib import Path

import numpy as np
from numpy import ascontiguousarray
from numpy.typing import ArrayLike

from sysuq_ros.core.arrays import BoolArray, FloatArray, IntArray, RecordArray
from sysuq_ros.core.box_rotation import TrackRotations
from sysuq_ros.core.boxes import MAX_BOXES_PER_FRAME, NO_CLASS, Boxes
from sysuq_ros.core.errors import InputError
from sysuq_ros.tracking.fitted_tracker import TUNED, FittedTracker
from sysuq_ros.tracking.score_calibration import MappedScores, map_scores
from sysuq_ros.tracking.settings import TrackerSettings
from sysuq_ros.tracking.state import STATE_DTYPE, allocate_tracks, create_state
from sysuq_ros.tracking.step import ensure_capacity, track_frame, track_frames
from sysuq_ros.tracking.track_log import TrackLog
from sysuq_ros.tracking.tracker_types import get_tracker_type

PAIRS_PER_CHUNK = 2_000_000
BOXES_PER_CHUNK = 50_000
MAX_STANDALONE_MIN_SCORE = 0.5  # a higher `min_score` drops detections that are more likely real than false
FLOAT_DTYPE = np.dtype(np.float64)
NO_LABELS = np.full(MAX_BOXES_PER_FRAME, NO_CLASS, np.int64)


class Tracks:
    """The live tracks after one frame, including tentative ones. Later frames do not change it."""

    __slots__ = ("_table",)

    def __init__(self, table: RecordArray) -> None:
        self._table = table

    def __len__(self) -> int:
        return len(self._table)

    def __repr__(self) -> str:
        return f"Tracks(ids={self.ids.tolist()}, confirmed={self.confirmed.tolist()})"

    @property
    def ids(self) -> IntArray:
        return self._table["id"].copy()

    @property
    def lives(self) -> IntArray:
        """Tracklet ids, one for each run of the existence test. A re-identified track keeps only its entry in `ids`."""
        return self._table["tracklet_id"].copy()

    @property
    def boxes(self) -> FloatArray:
        """Left, top, right and bottom in pixels."""
        return self._table["corners"].copy()

    @property
    def existence(self) -> FloatArray:
        """The probability that each track is real. For Baseline, the fraction of recent frames with a hit."""
        return self._table["existence"].copy()

    @property
    def confirmed(self) -> BoolArray:
        return self._table["is_confirmed"].copy()

    @property
    def labels(self) -> IntArray:
        return self._table["label"].copy()

    @property
    def detections(self) -> IntArray:
        """The index of each track's detection in this frame, or -1."""
        return self._table["detection_index"].copy()

    def split(self, classes: tuple[str, ...]) -> tuple[Boxes, Boxes]:
        """Return the confirmed tracks and the tentative tracks, with the existence probability as their score."""
        boxes = Boxes(np.zeros(len(self), np.int64), self.boxes, self.existence, self.labels, self.ids, classes)
        is_confirmed = self.confirmed
        return boxes[is_confirmed], boxes[~is_confirmed]


class Tracker:
    """A multi-object tracker that estimates the probability that each track is real.

    Args:
        design: The tracker type: `baseline`, `naive`, `regression` or `histogram`. By default the fitted file's, or
            else `naive`.
        fitted: A file from `sysuq tune` or `sysuq fit`. `regression` and `histogram` require one.
        settings: By default those of the fitted file, or else `TrackerSettings()`.

    Example:
        >>> tracker = Tracker("naive")
        >>> for stamp in (0.0, 0.1, 0.2):
        ...     tracks = tracker.update([[10, 20, 50, 80]], [0.9], stamp)
        >>> tracks
        Tracks(ids=[1], confirmed=[True])
    """

    def __init__(
        self,
        design: str | None = None,
        fitted: FittedTracker | str | PathLike[str] | None = None,
        settings: TrackerSettings | None = None,
    ) -> None:
        self.fitted = FittedTracker.load(Path(fitted)) if isinstance(fitted, str | PathLike) else fitted
        if self.fitted and (design is None or design.lower() == self.fitted.name):
            design = self.fitted.design
        self.design = get_tracker_type(design or "naive")
        self.settings = settings or (self.fitted.settings if self.fitted else TrackerSettings())
        if self.fitted:
            self.fitted.check_compatibility(self.design.name, self.settings)
        elif self.design.trainer:
            name = self.design.name
            raise InputError(
                f"the {name} tracker must be fitted: give `fitted=` a file from `sysuq fit --tracker {name}`"
            )
        parameters = self.fitted.numbers if self.fitted else ()
        existence_model = self.fitted.existence if self.fitted else None
        existence_weights = list(existence_model.model_dump().values()) if existence_model else []
        correction_table = self.fitted.box_correction.to_table() if self.fitted and self.fitted.box_correction else None
        self._state = create_state(self.design.code, self.settings, parameters, existence_weights, correction_table)
        self.score_map = self.fitted.score_map if self.fitted else None
        self.box_margins = self.fitted.margins if self.fitted else None
        self._curve_tables: dict[tuple[str, ...] | None, FloatArray] = {}  # the score map for the last `classes`
        self._table = allocate_tracks(0, self.settings)
        # A lower bound, which counts each box as a new track. Reading the exact count costs 6% of a small frame.
        self._spare_row_count = -1
        self.update((), (), 0.0)  # compile before the first frame

    def update(
        self,
        boxes: ArrayLike,
        scores: ArrayLike,
        stamp: float,
        labels: ArrayLike | None = None,
        classes: Sequence[str] | None = None,
    ) -> Tracks:
        """Track one frame, given corner `boxes` in pixels, `scores`, a `stamp` in seconds and optional class indices.

        Call it for frames without detections too. Empty and non-finite boxes are skipped. A tuned tracker calibrates
        the raw scores itself, using the `classes` that `labels` index. By default those are its model's.
        """
        corners = ascontiguousarray(boxes, FLOAT_DTYPE)
        score_array = ascontiguousarray(scores, FLOAT_DTYPE)
        box_count = len(score_array)
        label_array = NO_LABELS if labels is None else ascontiguousarray(labels, np.int64)
        if box_count == 0 and corners.size == 0:
            corners = corners.reshape(0, 4)
        if (
            corners.shape != (box_count, 4)
            or score_array.ndim != 1
            or (labels is not None and label_array.shape != (box_count,))
        ):
            raise InputError(
                f"got boxes of shape {corners.shape}, scores of shape {score_array.shape} and "
                f"{0 if labels is None else label_array.size} labels: give N x 4 corners, N scores and N labels or none"
            )
        if not isfinite(stamp):
            raise InputError(f"the stamp is {stamp}: give the frame's time in seconds")
        if box_count > self._spare_row_count:
            track_count = int(self._state["counters"]["track_count"][0])
            extra_count = min(box_count, MAX_BOXES_PER_FRAME)  # `track_frame` rejects more
            self._table = _restore_dtype(ensure_capacity(self._table, track_count, extra_count), self._table)
            self._spare_row_count = len(self._table) - track_count
        self._spare_row_count -= box_count
        if self.score_map and box_count <= MAX_BOXES_PER_FRAME and not isinstance(scores, MappedScores):
            score_array = map_scores(score_array, corners, label_array, self._get_curve_table(classes))
        return Tracks(track_frame(self._table, corners, score_array, label_array, float(stamp), self._state))

    def _get_curve_table(self, classes: Sequence[str] | None) -> FloatArray:
        assert self.fitted and self.score_map
        key = None if classes is None else tuple(classes)
        if key not in self._curve_tables:
            provenance = self.fitted.origin
            # Without a model, class indices are only the order of appearance in a bag.
            model_classes = provenance.classes if provenance.model_sha256 else ()
            self._curve_tables = {key: self.score_map.to_table(model_classes if key is None else key)}
        return self._curve_tables[key]

    def reset(self) -> None:
        """End every track. Ids are not reused."""
        self._state["counters"]["track_count"] = 0

    def replay(self, detections: Boxes, seconds: FloatArray) -> TrackLog:
        """Return the results of `update` for each frame of a recording, starting without tracks."""
        return TrackLog.concatenate(replay_trackers([self], [0], detections, seconds))


def needs_fallback_tracker(tracker: Tracker) -> bool:
    """Return whether `tracker` is tuned or ignores confident detections, unless its fitted file sets `alerts_alone`."""
    fitted = tracker.fitted
    if fitted and fitted.name == TUNED:
        return not fitted.alerts_alone
    return tracker.settings.min_score > MAX_STANDALONE_MIN_SCORE


def create_fallback_tracker() -> Tracker:
    """Return the untuned tracker that runs on raw scores in parallel with another. Either can raise the alert.

    A limit on false positives makes a tuned tracker slow to confirm low-confidence objects, also those in a zone.
    """
    return Tracker("naive")


def replay_trackers(
    trackers: Sequence[Tracker], first_frames: Sequence[int], detections: Boxes, times_s: FloatArray
) -> Iterator[TrackLog]:
    """Yield a recording's tracks in chunks of frames. Each tracker takes over the live tracks at its first frame."""
    table = allocate_tracks(0, trackers[0].settings)
    state = np.zeros(1, STATE_DTYPE)
    frame_offsets = detections.get_frame_offsets(len(times_s))
    rotations = TrackRotations(detections)
    for tracker, frame_range in zip(trackers, pairwise([*first_frames, len(times_s)]), strict=True):
        state["config"] = tracker._state["config"]
        scores = tracker.score_map.apply(detections).score if tracker.score_map else detections.score
        for start, end in _split_into_chunks(frame_offsets, *frame_range):
            resized_table, outputs, output_lengths = track_frames(
                table,
                detections.corners,
                scores,
                detections.label,
                frame_offsets[start : end + 1],
                times_s[start:end],
                state,
            )
            table = _restore_dtype(resized_table, table)
            tracks = Tracks(outputs)
            frames = np.repeat(np.arange(start, end), output_lengths)
            boxes = Boxes(frames, tracks.boxes, tracks.existence, tracks.labels, tracks.lives, detections.classes)
            yield TrackLog(rotations.apply(boxes, tracks.detections), tracks.confirmed, tracks.detections, tracks.ids)


def _split_into_chunks(frame_offsets: IntArray, start: int, end: int) -> Iterable[tuple[int, int]]:
    """Return frame ranges with a bounded worst-case run time, because compiled code cannot be interrupted."""
    box_counts = np.diff(frame_offsets[start : end + 1])
    chunk_indices = (box_counts**2).cumsum() // PAIRS_PER_CHUNK + box_counts.cumsum() // BOXES_PER_CHUNK
    return pairwise([start, *(start + 1 + np.flatnonzero(np.diff(chunk_indices))).tolist(), end])


def _restore_dtype(records: RecordArray, original: RecordArray) -> RecordArray:
    """View `records` with the dtype of `original`. numba returns a copy of it, which costs 1 us a call to identify."""
    return records.view(original.dtype)
