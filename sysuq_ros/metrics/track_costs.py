"""Evaluate each track against ground truth: its cost, its D-ECE, and the errors of its existence test."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sysuq_ros.core.arrays import BoolArray, FloatArray, IntArray
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.core.chunks import iter_group_masks
from sysuq_ros.core.jit import jit
from sysuq_ros.core.numerics import index_unique_values
from sysuq_ros.metrics.dece import bin_by_rounding, compute_grouped_dece
from sysuq_ros.metrics.matching import FALSE_POSITIVE, IGNORED, select_objects
from sysuq_ros.tracking.track_log import TrackLog


@dataclass(frozen=True)
class EvaluatedTracks:
    """One row per track that ground truth can evaluate, sorted by id."""

    id: IntArray
    object_id: IntArray  # of the object that it matches most often, or FALSE_POSITIVE
    is_real: BoolArray  # at least half of its detections are true positives
    first_frame: IntArray
    last_frame: IntArray
    detection_count: IntArray
    predicted_existence: FloatArray  # the mean existence probability over its frames
    true_existence: FloatArray  # its matches to its object, over that object's labelled frames in its lifetime
    is_confirmed: BoolArray
    has_ended: BoolArray
    has_ended_early: BoolArray  # its object is still present in the next labelled frame

    @property
    def cost(self) -> FloatArray:
        return np.abs(self.predicted_existence - self.true_existence)


def evaluate_tracks(log: TrackLog, matched_ids: IntArray, truth: Boxes, labelled_mask: BoolArray) -> EvaluatedTracks:
    """Evaluate the tracks of `log`. `matched_ids` is the result of `match_detections` for the tracked detections.

    Tracks without a detection in a labelled frame, and tracks that mostly follow an ignored box, are excluded.
    """
    frame_count = len(labelled_mask)
    track_ids, track_indices = index_unique_values(log.boxes.id)
    track_count = len(track_ids)
    first_frames, lengths, true_positive_counts, false_positive_counts, ignored_counts, confirmed_counts = (
        _count_by_track(
            track_indices, track_count, log.boxes.frame, log.detection_index, matched_ids, labelled_mask, log.confirmed
        )
    )
    last_frames = first_frames + lengths - 1
    predicted_existence = np.bincount(track_indices, log.boxes.score, track_count) / lengths
    main_object_ids, match_counts = _find_main_objects(
        *_encode_match_runs(track_indices, track_count, log.detection_index, matched_ids), track_count
    )
    del track_indices  # as long as the log

    # Sorted keys of (object, frame) count an object's labelled frames in a range by binary search.
    objects = select_objects(truth.without_corners())
    object_ids, keys = index_unique_values(objects.id)
    keys *= frame_count
    keys += objects.frame
    keys.sort()
    key_offsets = np.searchsorted(object_ids, main_object_ids) * frame_count

    def count_object_frames(first: IntArray, last: IntArray) -> IntArray:
        counts = np.searchsorted(keys, key_offsets + last, "right") - np.searchsorted(keys, key_offsets + first)
        return counts * (main_object_ids >= 0)

    labelled_frames = np.append(np.flatnonzero(labelled_mask), frame_count)
    next_frames = labelled_frames[np.searchsorted(labelled_frames, last_frames, "right")]
    detection_counts = true_positive_counts + false_positive_counts
    keep_mask = detection_counts > ignored_counts
    return EvaluatedTracks(
        id=track_ids[keep_mask],
        object_id=main_object_ids[keep_mask],
        is_real=(true_positive_counts >= false_positive_counts)[keep_mask],
        first_frame=first_frames[keep_mask],
        last_frame=last_frames[keep_mask],
        detection_count=detection_counts[keep_mask],
        predicted_existence=predicted_existence[keep_mask],
        true_existence=(match_counts / np.maximum(count_object_frames(first_frames, last_frames), 1))[keep_mask],
        is_confirmed=(confirmed_counts > 0)[keep_mask],
        has_ended=(last_frames < frame_count - 1)[keep_mask],
        has_ended_early=((next_frames < frame_count) & (count_object_frames(next_frames, next_frames) > 0))[keep_mask],
    )


@jit
def _count_by_track(
    track_indices: IntArray,
    track_count: int,
    frames: IntArray,
    detection_indices: IntArray,
    matched_ids: IntArray,
    labelled_mask: BoolArray,
    is_confirmed: BoolArray,
) -> IntArray:
    """Return six rows with one column per track.

    They are the first frame, and the counts of frames, true positives, false positives, ignored detections and
    confirmed frames.
    """
    counts = np.zeros((6, track_count), np.int64)
    first_frames, lengths, true_positive_counts = counts[0], counts[1], counts[2]
    false_positive_counts, ignored_counts, confirmed_counts = counts[3], counts[4], counts[5]
    for row in range(len(track_indices)):
        track = track_indices[row]
        if lengths[track] == 0:
            first_frames[track] = frames[row]
        lengths[track] += 1
        confirmed_counts[track] += is_confirmed[row]
        if detection_indices[row] >= 0:
            matched_id = matched_ids[detection_indices[row]]
            true_positive_counts[track] += matched_id >= 0
            false_positive_counts[track] += matched_id == FALSE_POSITIVE
            ignored_counts[track] += matched_id == IGNORED and labelled_mask[frames[row]]
    return counts


@jit
def _encode_match_runs(
    track_indices: IntArray, track_count: int, detection_indices: IntArray, matched_ids: IntArray
) -> tuple[IntArray, IntArray, IntArray]:
    """Run-length encode each track's matches. Return each run's track index, object id and length."""
    runs = np.empty((3, len(track_indices)), np.int64)
    current_runs = np.full(track_count, -1)
    run_count = 0
    for row in range(len(track_indices)):
        if detection_indices[row] < 0 or matched_ids[detection_indices[row]] < 0:
            continue
        track = track_indices[row]
        object_id = matched_ids[detection_indices[row]]
        if current_runs[track] < 0 or runs[1, current_runs[track]] != object_id:
            current_runs[track] = run_count
            runs[0, run_count] = track
            runs[1, run_count] = object_id
            runs[2, run_count] = 0
            run_count += 1
        runs[2, current_runs[track]] += 1
    return runs[0, :run_count].copy(), runs[1, :run_count].copy(), runs[2, :run_count].copy()


def _find_main_objects(
    run_tracks: IntArray, run_object_ids: IntArray, run_lengths: IntArray, track_count: int
) -> tuple[IntArray, IntArray]:
    """Return the id of the object that each track matches most often (or FALSE_POSITIVE), and its match count."""
    object_ids, run_objects = np.unique(run_object_ids, return_inverse=True)
    keys, key_indices = np.unique(run_tracks * len(object_ids) + run_objects, return_inverse=True)
    key_counts = np.bincount(key_indices, run_lengths, len(keys))
    tracks, objects = np.divmod(keys, max(len(object_ids), 1))
    order = np.lexsort((-key_counts, tracks))
    best_keys = order[np.unique(tracks[order], return_index=True)[1]]
    main_object_ids = np.full(track_count, FALSE_POSITIVE)
    match_counts = np.zeros(track_count, np.int64)
    main_object_ids[tracks[best_keys]] = object_ids[objects[best_keys]]
    match_counts[tracks[best_keys]] = key_counts[best_keys]
    return main_object_ids, match_counts


def compute_track_dece(
    log: TrackLog,
    track_ids: IntArray,
    detections: Boxes,
    matched_ids: IntArray,
    confidence_bin: float,
    box_bin: float | None,
) -> tuple[FloatArray, FloatArray]:
    """Return the D-ECE and the noise floor of each of the sorted `track_ids`, without ignored detections."""
    is_evaluated = np.append(matched_ids != IGNORED, False)[log.detection_index] & np.isin(log.boxes.id, track_ids)
    errors = np.full((2, len(track_ids)), np.nan)
    for chunk_mask in iter_group_masks(log.boxes.id):
        rows = np.flatnonzero(chunk_mask & is_evaluated)
        detection_rows = log.detection_index[rows]
        scores = detections.score[detection_rows]
        bin_indices = bin_by_rounding(scores, detections.corners[detection_rows], confidence_bin, box_bin)
        outcomes = (matched_ids[detection_rows] >= 0).astype(np.float64)
        track_indices = np.searchsorted(track_ids, log.boxes.id[rows])
        errors = np.fmax(errors, compute_grouped_dece(scores, outcomes, bin_indices, track_indices, len(track_ids)))
    return errors[0], errors[1]


@dataclass(frozen=True)
class ErrorRate:
    """The frequency of one type of error of the existence test. The fields are keys of results.json."""

    count: int
    of: int  # the number of tracks on which the error was possible
    rate: float | None

    @classmethod
    def from_counts(cls, error_count: int, track_count: int) -> "ErrorRate":
        return cls(error_count, track_count, error_count / track_count if track_count else None)

    @classmethod
    def from_masks(cls, is_error: BoolArray, is_eligible: BoolArray) -> "ErrorRate":
        return cls.from_counts(int((is_error & is_eligible).sum()), int(is_eligible.sum()))

    @classmethod
    def sum(cls, rates: Sequence["ErrorRate"]) -> "ErrorRate":
        return cls.from_counts(sum(rate.count for rate in rates), sum(rate.of for rate in rates))


class DecisionErrors(NamedTuple):
    false_confirmations: ErrorRate
    false_rejections: ErrorRate
    premature_endings: ErrorRate


def count_decision_errors(tracks: EvaluatedTracks) -> DecisionErrors:
    """Count the errors of the existence test. Tracks that are undecided when the recording ends are excluded."""
    is_decided = tracks.is_confirmed | tracks.has_ended
    return DecisionErrors(
        false_confirmations=ErrorRate.from_masks(tracks.is_confirmed, is_decided & ~tracks.is_real),
        false_rejections=ErrorRate.from_masks(~tracks.is_confirmed, is_decided & tracks.is_real),
        premature_endings=ErrorRate.from_masks(tracks.has_ended_early, tracks.is_confirmed & tracks.is_real),
    )
