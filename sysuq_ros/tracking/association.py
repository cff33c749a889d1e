"""Data association: the optimal assignment of detections to tracks by weighted IoU."""

import numpy as np

from sysuq_ros.core.arrays import FloatArray, IntArray, RecordArray
from sysuq_ros.core.jit import jit, jit_inline
from sysuq_ros.core.matching import UNMATCHED, find_overlaps, solve_assignment
from sysuq_ros.tracking.kalman import get_measurement, write_corners
from sysuq_ros.tracking.overlap_evidence import find_duplicates, set_occluded_fractions
from sysuq_ros.tracking.state import Config

IGNORED = -2
TENTATIVE_WEIGHT = 0.1  # a tentative track on a duplicate detection must not take over a confirmed track's object
LOST_WEIGHT = 0.8
LOW_SCORE_IOU_GAIN = 1.75  # the minimum IoU is multiplied by 1 + gain (1 - score): such boxes are often object parts
SCORE_WEIGHT_OFFSET = 0.1
CLASS_MISMATCH_WEIGHT = 0.3
HEIGHT_EXPONENT = 3  # height best separates overlapping objects: a ratio of 0.8 halves the weight


@jit
def associate_detections(
    tracks: RecordArray,
    boxes: FloatArray,
    scores: FloatArray,
    labels: IntArray,
    nested_fractions: FloatArray,
    config: Config,
) -> IntArray:
    """Set each matched track's `detection_index`, and return the track row of each of `boxes`.

    The row is UNMATCHED for a box without a track, and IGNORED for one that is degenerate, below `min_score` or a
    duplicate. `nested_fractions` must be zeros, and receives the result of `find_duplicates`.
    """
    track_rows = np.empty(len(boxes), np.int64)
    for box in range(len(boxes)):
        _, _, width, height = get_measurement(boxes, box)
        is_valid = scores[box] >= config.min_score and width > 0 and height > 0 and width * height < np.inf
        track_rows[box] = UNMATCHED if is_valid else IGNORED
    if config.duplicate_overlap < 1 or config.duplicate_penalty:
        for box, is_duplicate in enumerate(find_duplicates(boxes, scores, config.duplicate_overlap, nested_fractions)):
            if is_duplicate:
                track_rows[box] = IGNORED

    predicted_corners = np.empty((len(tracks), 4))
    _write_all_corners(tracks, predicted_corners)
    rows, columns, weights = find_overlaps(
        predicted_corners, None, (0, len(tracks)), boxes, None, (0, len(boxes)), config.margin
    )
    for pair in range(len(rows)):
        row = rows[pair]
        box = columns[pair]
        min_iou = config.min_overlap * (1 + LOW_SCORE_IOU_GAIN * (1 - scores[box]))
        if tracks[row].time_to_live_s > 0:  # it was confirmed, and its prediction may have drifted since the last hit
            min_iou /= 1 + config.leniency * (config.memory - tracks[row].time_to_live_s)
        is_class_mismatch = tracks[row].label != labels[box] and min(tracks[row].label, labels[box]) >= 0
        if is_class_mismatch:  # detectors alternate between similar classes, such as car and truck
            min_iou = max(min_iou, config.class_overlap)
        if weights[pair] < min_iou or track_rows[box] == IGNORED:
            weights[pair] = 0.0
            continue
        predicted_height = predicted_corners[row, 3] - predicted_corners[row, 1] + 2 * config.margin
        detected_height = boxes[box, 3] - boxes[box, 1] + 2 * config.margin
        height_ratio = min(predicted_height, detected_height) / max(predicted_height, detected_height)
        weights[pair] *= height_ratio**HEIGHT_EXPONENT * (SCORE_WEIGHT_OFFSET + scores[box])
        if is_class_mismatch:
            weights[pair] *= CLASS_MISMATCH_WEIGHT
        if tracks[row].is_lost or not tracks[row].is_confirmed:
            weights[pair] *= LOST_WEIGHT if tracks[row].time_to_live_s > 0 else TENTATIVE_WEIGHT
    for pair in solve_assignment(rows, columns, weights):
        track_rows[columns[pair]] = rows[pair]
        tracks[rows[pair]].detection_index = columns[pair]
    if config.occlusion_discount:
        set_occluded_fractions(tracks, predicted_corners, boxes, track_rows, rows, columns)
    return track_rows


@jit_inline
def _write_all_corners(tracks: RecordArray, corners: FloatArray) -> None:
    for row in range(len(tracks)):
        write_corners(tracks[row], corners[row])
