"""One frame of tracking, compiled: predict, associate, correct and test. Live use and replay both run `track_frame`."""

from typing import Any

import numpy as np

from sysuq_ros.core.arrays import FloatArray, IntArray, RecordArray
from sysuq_ros.core.boxes import MAX_BOXES_PER_FRAME
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.jit import jit, jit_inline
from sysuq_ros.core.matching import UNMATCHED
from sysuq_ros.tracking.association import associate_detections
from sysuq_ros.tracking.box_correction import correct_box
from sysuq_ros.tracking.fast_motion import match_fast_objects, set_candidate_velocity
from sysuq_ros.tracking.kalman import (
    compensate_camera_motion,
    correct_state,
    get_measurement,
    initialize_filter,
    predict_state,
    write_corners,
)
from sysuq_ros.tracking.state import OUTPUT_DTYPE, Config, Counters, Track
from sysuq_ros.tracking.tracker_types import run_existence_test

MAX_TRACK_COUNT = 100_000
MAX_BACKWARD_STEP_S = 1.0  # a larger backward step of the stamps is a looped replay or a restart
SPARE_ROW_COUNT = 1000

# Compiled code can raise only constant messages.
INVALID_SCORE_ERROR = "detection scores must be probabilities in [0, 1]: apply a sigmoid or calibrate them first"
CAPACITY_ERROR = (
    f"over {MAX_BOXES_PER_FRAME:,} boxes in a frame or {MAX_TRACK_COUNT:,} live tracks: raise the score threshold"
)


@jit
def track_frame(
    tracks: RecordArray, boxes: FloatArray, scores: FloatArray, labels: IntArray, stamp_s: float, state: RecordArray
) -> RecordArray:
    """Update `tracks`, which needs a spare row for each of `boxes`, and return the live tracks as OUTPUT_DTYPE."""
    counters = state[0].counters
    config = state[0].config
    for score in scores:
        if score < 0 or score > 1:
            raise InputError(INVALID_SCORE_ERROR)
    if len(boxes) > MAX_BOXES_PER_FRAME or (len(boxes) and counters.track_count > MAX_TRACK_COUNT):
        raise InputError(CAPACITY_ERROR)

    dt = _predict_tracks(tracks, stamp_s, counters, config)
    assert counters.track_count + len(boxes) <= len(tracks)
    existing_tracks = tracks[: counters.track_count]
    nested_fractions = np.zeros(len(boxes))
    track_rows = associate_detections(existing_tracks, boxes, scores, labels, nested_fractions, config)
    compensate_camera_motion(existing_tracks, boxes, track_rows)
    if dt > 0:
        match_fast_objects(existing_tracks, boxes, labels, track_rows, dt, config)
    first_new_id = counters.last_tracklet_id + 1
    _apply_detections(tracks, track_rows, boxes, scores, labels, dt, counters, config)

    output = np.empty(counters.track_count, OUTPUT_DTYPE)
    all_tracks = tracks[: counters.track_count]
    return output[: _test_tracks(all_tracks, boxes, scores, nested_fractions, first_new_id, config, output)]


@jit_inline
def _predict_tracks(tracks: RecordArray, stamp_s: float, counters: Counters, config: Config) -> float:
    """Predict the live and lost `tracks` to `stamp_s`, delete the expired ones, and return the time step in seconds."""
    dt = stamp_s - counters.last_stamp_s
    is_continuous = -MAX_BACKWARD_STEP_S <= dt <= config.max_gap
    if dt > 0 or not is_continuous:  # a slightly late frame does not move the clock backward
        counters.last_stamp_s = stamp_s
    dt = max(dt, 0.0)

    retained_count = 0
    for row in range(counters.track_count if is_continuous else 0):
        track = tracks[row]
        track.time_to_live_s -= dt
        if track.time_to_live_s > 0 or not track.is_rejected:
            predict_state(track, dt, config)
            track.detection_index = UNMATCHED
            track.is_lost = track.is_rejected
            track.is_new = track.frame_count == 1 and track.id == track.tracklet_id
            if retained_count != row:
                tracks[retained_count] = track
            retained_count += 1
    counters.track_count = retained_count
    return dt


@jit_inline
def _apply_detections(
    tracks: RecordArray,
    track_rows: IntArray,
    boxes: FloatArray,
    scores: FloatArray,
    labels: IntArray,
    dt: float,
    counters: Counters,
    config: Config,
) -> None:
    """Correct the track of each matched box, and create a track for each unmatched box."""
    existing_tracks = tracks[: counters.track_count]
    for box in range(len(boxes)):
        if track_rows[box] >= 0:
            track = tracks[track_rows[box]]
            correct_state(track, get_measurement(boxes, box), scores[box], config)
            _update_label(track, labels[box], scores[box], config)
            if track.is_lost:
                _start_tracklet(track, counters)
                track.log_ratio = config.return_bonus
        elif track_rows[box] == UNMATCHED:
            track = tracks[counters.track_count]
            counters.track_count += 1
            initialize_filter(track, get_measurement(boxes, box), config)
            _start_tracklet(track, counters)
            track.id = track.tracklet_id
            track.label = labels[box]
            track.detection_index = box
            track.label_margin = scores[box]
            track.time_to_live_s = 0.0
            set_candidate_velocity(track, existing_tracks, get_measurement(boxes, box), dt, config)


@jit_inline
def _update_label(track: Track, label: int, score: float, config: Config) -> None:
    """Add `label` to the score-weighted majority vote over the recent detections of `track`."""
    if label < 0:
        return
    vote = score if label == track.label else -score / config.label_inertia
    track.label_margin = min(track.label_margin + vote, config.label_memory)
    if track.label_margin < 0:
        track.label = label
        track.label_margin = score


@jit_inline
def _start_tracklet(track: Track, counters: Counters) -> None:
    """Reset the existence test of a new or re-identified `track`."""
    counters.last_tracklet_id += 1
    track.tracklet_id = counters.last_tracklet_id
    track.is_lost = track.is_rejected = track.is_confirmed = False
    track.log_ratio = track.mean_score = track.occluded_fraction = 0.0
    track.frame_count = track.consecutive_misses = track.hit_bits = track.score_count = 0


@jit_inline
def _test_tracks(
    tracks: RecordArray,
    boxes: FloatArray,
    scores: FloatArray,
    nested_fractions: FloatArray,
    first_new_id: int,
    config: Config,
    output: RecordArray,
) -> int:
    """Run each track's existence test, write the live tracks to `output`, and return their count."""
    live_count = 0
    for row in range(len(tracks)):
        track = tracks[row]
        if track.is_lost:
            continue
        is_hit = track.detection_index != UNMATCHED
        track.frame_count += 1
        track.nested_fraction = nested_fractions[track.detection_index] if is_hit else 0.0
        track.is_rejected = not run_existence_test(track, scores[track.detection_index] if is_hit else np.nan, config)
        if track.is_confirmed and is_hit:
            track.time_to_live_s = config.memory
        # A tracklet that is rejected in its first frame is output once, so that the rejection can be counted.
        if not track.is_rejected or track.tracklet_id >= first_new_id:
            _write_output(track, output[live_count])
            if is_hit and config.box_share:
                _blend_corners(output[live_count].corners, boxes[track.detection_index], config.box_share)
            if config.has_box_correction:
                correct_box(output[live_count].corners, config.box_correction)
            live_count += 1
    return live_count


@jit_inline
def _blend_corners(corners: FloatArray, target_corners: FloatArray, target_weight: float) -> None:
    for side in range(4):
        corners[side] += target_weight * (target_corners[side] - corners[side])


@jit_inline
def _write_output(track: Track, output: Any) -> None:
    write_corners(track, output.corners)
    output.id = track.id
    output.tracklet_id = track.tracklet_id
    output.label = track.label
    output.detection_index = track.detection_index
    output.existence = track.existence
    output.is_confirmed = track.is_confirmed


@jit
def ensure_capacity(records: RecordArray, used_count: int, extra_count: int) -> RecordArray:
    """Return `records` if it can hold `extra_count` rows after the first `used_count`, and otherwise a longer copy."""
    if used_count + extra_count <= len(records):
        return records
    resized = np.empty(2 * (used_count + extra_count) + SPARE_ROW_COUNT, records.dtype)
    for row in range(used_count):
        resized[row] = records[row]
    return resized


@jit
def track_frames(
    tracks: RecordArray,
    boxes: FloatArray,
    scores: FloatArray,
    labels: IntArray,
    frame_offsets: IntArray,
    stamps_s: FloatArray,
    state: RecordArray,
) -> tuple[RecordArray, RecordArray, IntArray]:
    """Run `track_frame` on each frame. Return the track table, the concatenated outputs, and each output's length."""
    outputs = ensure_capacity(np.empty(0, OUTPUT_DTYPE), 0, frame_offsets[-1] - frame_offsets[0])
    row_count = 0
    output_lengths = np.empty(len(stamps_s), np.int64)
    for frame in range(len(stamps_s)):
        start = frame_offsets[frame]
        end = frame_offsets[frame + 1]
        tracks = ensure_capacity(tracks, state[0].counters.track_count, end - start)
        output = track_frame(tracks, boxes[start:end], scores[start:end], labels[start:end], stamps_s[frame], state)
        outputs = ensure_capacity(outputs, row_count, len(output))
        for row in range(len(output)):
            outputs[row_count] = output[row]
            if outputs[row_count].detection_index != UNMATCHED:
                outputs[row_count].detection_index += start
            row_count += 1
        output_lengths[frame] = len(output)
    return tracks, outputs[:row_count], output_lengths
