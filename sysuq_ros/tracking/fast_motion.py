"""Track initiation for objects that move by more than their size per frame, so that their first boxes never overlap.

A new track near an unmatched track from the previous frame may be the same object. It stores the implied velocity as a
candidate, and adopts it only if a third box lies at the extrapolated position. Clutter rarely aligns three boxes.
"""

import numpy as np

from sysuq_ros.core.arrays import FloatArray, IntArray, RecordArray
from sysuq_ros.core.jit import jit_inline
from sysuq_ros.core.matching import UNMATCHED
from sysuq_ros.tracking.kalman import HEIGHT, WIDTH, Measurement, X, Y, get_measurement
from sysuq_ros.tracking.state import Config, Track

MAX_SIZE_RATIO = 1.5  # of the widths, and of the heights
MAX_EXTRAPOLATION_ERROR = 0.4  # of the third box, in box sizes


@jit_inline
def match_fast_objects(
    tracks: RecordArray, boxes: FloatArray, labels: IntArray, track_rows: IntArray, dt: float, config: Config
) -> None:
    """Assign each unmatched box to a new track whose candidate velocity predicts it, and update `track_rows`."""
    for box in range(len(boxes)):
        if track_rows[box] != UNMATCHED:
            continue
        measurement = get_measurement(boxes, box)
        row = _find_nearest_new_track(tracks, measurement, labels[box], dt, MAX_EXTRAPOLATION_ERROR, config)
        if row != UNMATCHED:
            track = tracks[row]
            track_rows[box] = row
            track.detection_index = box
            for axis in (X, Y):
                track.velocity[axis] = (measurement[axis] - track.position[axis]) / dt
                track.position[axis] = measurement[axis]


@jit_inline
def set_candidate_velocity(
    track: Track, existing_tracks: RecordArray, measurement: Measurement, dt: float, config: Config
) -> None:
    """Give `track`, which was created in this frame, the velocity from the nearest new one of `existing_tracks`."""
    row = UNMATCHED
    if dt > 0:
        row = _find_nearest_new_track(existing_tracks, measurement, track.label, 0.0, config.reach, config)
    track.has_candidate_velocity = row != UNMATCHED
    for axis in (X, Y):
        track.candidate_velocity[axis] = (
            (measurement[axis] - existing_tracks[row].position[axis]) / dt if track.has_candidate_velocity else 0.0
        )


@jit_inline
def _find_nearest_new_track(
    tracks: RecordArray, measurement: Measurement, label: int, dt: float, max_distance: float, config: Config
) -> int:
    """Return the row of the nearest unmatched track that was created in the previous frame, or UNMATCHED.

    `max_distance` is in box sizes. If `dt` is positive, each track is extrapolated by its candidate velocity.
    """
    nearest_row = UNMATCHED
    min_squared_distance = np.inf
    row = len(tracks) - 1
    while row >= 0 and tracks[row].is_new:  # new tracks are the last rows
        track = tracks[row]
        if (
            track.detection_index == UNMATCHED
            and (track.has_candidate_velocity or dt == 0)
            and _is_similar(track, measurement, label, config)
        ):
            squared_distance = 0.0
            for axis in (X, Y):
                offset = measurement[axis] - track.position[axis] - dt * track.candidate_velocity[axis]
                squared_distance += (offset / (measurement[WIDTH + axis] + config.margin)) ** 2
            if squared_distance < min(min_squared_distance, max_distance**2):
                nearest_row = row
                min_squared_distance = squared_distance
        row -= 1
    return nearest_row


@jit_inline
def _is_similar(track: Track, measurement: Measurement, label: int, config: Config) -> bool:
    for axis in (WIDTH, HEIGHT):
        size_ratio = (measurement[axis] + config.margin) / (track.position[axis] + config.margin)
        if not 1 / MAX_SIZE_RATIO < size_ratio < MAX_SIZE_RATIO:
            return False
    return label == track.label or min(label, track.label) < 0
