"""The NumPy record types of the compiled tracker: one record per track, and one for its counters and settings."""

from collections.abc import Sequence
from functools import cache
from math import log
from typing import Any

import numpy as np

from sysuq_ros.core.arrays import FloatArray, RecordArray
from sysuq_ros.tracking.settings import MAX_WINDOW, TrackerSettings

SHORT_WINDOW = 8  # a track's score buffer has this capacity or MAX_WINDOW, because each capacity is compiled separately
MAX_SCORE_MODEL_SIZE = 1000
EXISTENCE_WEIGHT_COUNT = 6
BOX_CORRECTION_SHAPE = (5, 4)

Track = Any  # a record of `get_track_dtype`
Config = Any  # a record of CONFIG_DTYPE
Counters = Any  # a record of COUNTERS_DTYPE
Covariance = Any  # a record of COVARIANCE_DTYPE

OUTPUT_DTYPE = np.dtype(
    [
        ("corners", float, 4),
        ("id", int),  # a lost track that is re-identified keeps it
        ("tracklet_id", int),  # one run of the existence test
        ("label", int),
        ("detection_index", int),  # in this frame, or UNMATCHED
        ("existence", float),
        ("is_confirmed", bool),
    ],
    align=True,
)
# The covariance of a position and its velocity. The two axes of a box's centre share one, as do the two of its size.
COVARIANCE_DTYPE = np.dtype([("position", float), ("cross", float), ("velocity", float)], align=True)

COUNTERS_DTYPE = np.dtype([("track_count", int), ("last_stamp_s", float), ("last_tracklet_id", int)], align=True)
# A field with the name of a TrackerSettings field holds that setting.
CONFIG_DTYPE = np.dtype(
    [
        ("type_code", int),
        ("min_score", float),
        ("min_overlap", float),
        ("margin", float),
        ("max_gap", float),
        ("memory", float),
        ("leniency", float),
        ("reach", float),
        ("class_overlap", float),
        ("duplicate_overlap", float),
        ("label_memory", float),
        ("label_inertia", float),
        ("measurement_variance", float),
        ("low_score_noise", float),
        ("centre_noise", COVARIANCE_DTYPE),  # Q for one second
        ("size_noise", COVARIANCE_DTYPE),
        ("box_share", float),
        ("confirm_hits", int),
        ("confirm_frames", int),
        ("end_misses", int),
        ("lower_bound", float),  # on the log-likelihood ratio
        ("upper_bound", float),
        ("max_log_ratio", float),
        ("score_clip", float),
        ("window", int),
        ("miss_log_ratio", float),
        ("hit_log_ratio", float),
        ("hit_bonus", float),
        ("confirmed_bonus", float),
        ("duplicate_penalty", float),
        ("occlusion_discount", float),
        ("return_bonus", float),
        ("has_box_correction", int),
        ("box_correction", float, BOX_CORRECTION_SHAPE),  # the result of `BoxCorrection.to_table`
        ("has_existence_model", int),
        ("existence_weights", float, EXISTENCE_WEIGHT_COUNT),
        ("score_model", float, MAX_SCORE_MODEL_SIZE),  # the result of `ScoreModelTrainer.fit`
    ],
    align=True,
)
# One argument instead of two, because each argument of a compiled call costs 5% of a small frame.
STATE_DTYPE = np.dtype([("counters", COUNTERS_DTYPE), ("config", CONFIG_DTYPE)], align=True)


@cache
def get_track_dtype(score_capacity: int) -> np.dtype[np.void]:
    return np.dtype(
        [
            ("id", int),
            ("tracklet_id", int),
            ("label", int),
            ("label_margin", float),  # the label's summed scores minus those of all other classes
            ("detection_index", int),
            ("position", float, 4),  # centre x, centre y, width, height
            ("velocity", float, 4),
            ("candidate_velocity", float, 2),  # see fast_motion.py
            ("centre_covariance", COVARIANCE_DTYPE),
            ("size_covariance", COVARIANCE_DTYPE),
            ("time_to_live_s", float),  # the remaining time for re-identification
            ("nested_fraction", float),  # of this frame's detection: see overlap_evidence.py
            ("occluded_fraction", float),
            ("existence", float),
            ("log_ratio", float),
            ("mean_score", float),
            ("frame_count", int),  # of this tracklet
            ("consecutive_misses", int),
            ("hit_bits", int),  # one bit for each of the latest frames
            ("score_count", int),
            ("scores", float, score_capacity),  # a ring buffer of the latest scores
            ("is_confirmed", bool),
            ("is_rejected", bool),
            ("is_lost", bool),  # rejected before this frame, and retained for re-identification
            ("is_new", bool),  # created in the previous frame
            ("has_candidate_velocity", bool),
        ],
        align=True,
    )


def allocate_tracks(track_count: int, settings: TrackerSettings) -> RecordArray:
    return np.zeros(track_count, get_track_dtype(SHORT_WINDOW if settings.window <= SHORT_WINDOW else MAX_WINDOW))


def create_state(
    type_code: int,
    settings: TrackerSettings,
    fitted_parameters: Sequence[float] = (),
    existence_weights: Sequence[float] = (),
    box_correction: FloatArray | None = None,
) -> RecordArray:
    """Return an array of one STATE_DTYPE record, which compiled code accepts faster than the record itself."""
    miss_log_ratio, hit_log_ratio, *score_model = fitted_parameters or (log(settings.miss_ratio), 0.0)
    lower_bound, upper_bound = settings.bounds
    field_names = CONFIG_DTYPE.names or ()
    values = settings.model_dump(include=set(field_names)) | {
        "type_code": type_code,
        "measurement_variance": settings.measurement_noise**2,
        "centre_noise": _compute_process_noise(settings.acceleration_noise),
        "size_noise": _compute_process_noise(settings.growth_noise),
        "lower_bound": lower_bound,
        "upper_bound": upper_bound,
        "max_log_ratio": upper_bound + settings.headroom,
        "miss_log_ratio": miss_log_ratio,
        "hit_log_ratio": hit_log_ratio,
        "has_box_correction": box_correction is not None,
        "box_correction": 0.0 if box_correction is None else box_correction,
        "has_existence_model": bool(existence_weights),
        "existence_weights": existence_weights or 0.0,
        "score_model": np.pad(score_model, (0, MAX_SCORE_MODEL_SIZE - len(score_model))),
    }
    state = np.zeros(1, STATE_DTYPE)
    for name in field_names:
        state["config"][name] = values[name]
    return state


def _compute_process_noise(noise_std: float) -> tuple[float, ...]:
    """Return the white-noise model Q = q [[dt^3 / 3, dt^2 / 2], [dt^2 / 2, dt]] at dt = 1, with q = `noise_std`^2."""
    return tuple(noise_std**2 * coefficient for coefficient in (1 / 3, 1 / 2, 1))
