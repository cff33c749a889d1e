"""What overlapping boxes say about a track's existence.

Detectors suppress non-maxima only within a class and by IoU. So one object can have a box for each class, and boxes on
its parts: such a hit is weak evidence of another object. A miss behind another object is weak evidence of none.
"""

import numpy as np

from sysuq_ros.core.arrays import BoolArray, FloatArray, IntArray, RecordArray
from sysuq_ros.core.jit import jit, jit_inline
from sysuq_ros.core.matching import compute_fraction_inside, compute_iou, find_overlaps
from sysuq_ros.tracking.state import Config, Track

MAX_DENSE_BOX_COUNT = 60  # up to this, testing every pair is faster than sorting the boxes


@jit
def find_duplicates(boxes: FloatArray, scores: FloatArray, max_iou: float, nested_fractions: FloatArray) -> BoolArray:
    """Return the mask of `boxes` whose IoU with a higher-scoring box exceeds `max_iou`. In a tie, the first is higher.

    Each of `nested_fractions` is raised to the box's greatest intersection with a higher-scoring box, as a fraction of
    the smaller of the two.
    """
    is_duplicate = np.zeros(len(boxes), np.bool_)
    if len(boxes) <= MAX_DENSE_BOX_COUNT:
        for second in range(len(boxes)):
            for first in range(second):
                iou = compute_iou(boxes, first, boxes, second, 0.0)
                if iou > 0:
                    box = _nest_lower_scoring_box(boxes, scores, first, second, nested_fractions)
                    is_duplicate[box] |= iou > max_iou
        return is_duplicate
    firsts, seconds, ious = find_overlaps(boxes, None, (0, len(boxes)), boxes, None, (0, len(boxes)), 0.0)
    for pair in range(len(ious)):
        if firsts[pair] < seconds[pair]:
            box = _nest_lower_scoring_box(boxes, scores, firsts[pair], seconds[pair], nested_fractions)
            is_duplicate[box] |= ious[pair] > max_iou
    return is_duplicate


@jit_inline
def _nest_lower_scoring_box(
    boxes: FloatArray, scores: FloatArray, first: int, second: int, nested_fractions: FloatArray
) -> int:
    """Update the nested fraction of the lower-scoring of two overlapping boxes, and return its row. NaN is lowest."""
    box = first if scores[first] < scores[second] or np.isnan(scores[first]) else second
    nested_fractions[box] = max(
        nested_fractions[box],
        compute_fraction_inside(boxes, first, boxes, second),
        compute_fraction_inside(boxes, second, boxes, first),
    )
    return box


@jit_inline
def set_occluded_fractions(
    tracks: RecordArray,
    track_corners: FloatArray,
    boxes: FloatArray,
    track_rows: IntArray,
    pair_rows: IntArray,
    pair_boxes: IntArray,
) -> None:
    """Give each track the greatest fraction of its box that lies inside the detection of another confirmed track.

    `pair_rows` and `pair_boxes` list the tracks and `boxes` that overlap, and `track_rows` holds each box's track.
    """
    for row in range(len(tracks)):
        tracks[row].occluded_fraction = 0.0
    for pair in range(len(pair_rows)):
        row = pair_rows[pair]
        box = pair_boxes[pair]
        if track_rows[box] >= 0 and track_rows[box] != row and tracks[track_rows[box]].is_confirmed:
            fraction = compute_fraction_inside(track_corners, row, boxes, box)
            tracks[row].occluded_fraction = max(tracks[row].occluded_fraction, fraction)


@jit_inline
def compute_miss_log_ratio(track: Track, config: Config) -> float:
    """Return the log-likelihood ratio of a miss. It stays negative, so an occluded track still ends."""
    discount = config.occlusion_discount * track.occluded_fraction**2 if track.is_confirmed else 0.0
    return config.miss_log_ratio * (1 - discount)


@jit_inline
def compute_hit_bonus(track: Track, config: Config) -> float:
    """Return the part of a hit's log-likelihood ratio that does not depend on its score."""
    if track.is_confirmed:
        return config.hit_bonus + config.confirmed_bonus
    return config.hit_bonus - config.duplicate_penalty * track.nested_fraction**2
