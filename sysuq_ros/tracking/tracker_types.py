"""The tracker types, which users select with `design`, and the compiled dispatch to their existence tests."""

from dataclasses import dataclass
from math import isnan
from typing import Annotated

from pydantic import AfterValidator

from sysuq_ros.core.errors import InputError, suggest_choice
from sysuq_ros.core.jit import jit_inline
from sysuq_ros.tracking.existence_probability import update_existence
from sysuq_ros.tracking.existence_tests import compute_logit, update_m_of_n, update_sprt
from sysuq_ros.tracking.overlap_evidence import compute_hit_bonus, compute_miss_log_ratio
from sysuq_ros.tracking.score_models import (
    HISTOGRAM_TRAINER,
    REGRESSION_TRAINER,
    ScoreModelTrainer,
    evaluate_histogram,
    evaluate_regression,
)
from sysuq_ros.tracking.state import Config, Track

BASELINE_CODE = 0
NAIVE_CODE = 1
REGRESSION_CODE = 2
HISTOGRAM_CODE = 3


@dataclass(frozen=True)
class TrackerType:
    name: str
    code: int  # its identifier in compiled code
    has_probability: bool = True
    trainer: ScoreModelTrainer | None = None  # None if it needs no fitting


TRACKER_TYPES = {
    tracker_type.name: tracker_type
    for tracker_type in (
        TrackerType("baseline", BASELINE_CODE, has_probability=False),
        TrackerType("naive", NAIVE_CODE),
        TrackerType("regression", REGRESSION_CODE, trainer=REGRESSION_TRAINER),
        TrackerType("histogram", HISTOGRAM_CODE, trainer=HISTOGRAM_TRAINER),
    )
}


def get_tracker_type(name: str) -> TrackerType:
    if name.lower() not in TRACKER_TYPES:
        raise InputError(f"unknown tracker '{name}': {suggest_choice(name, TRACKER_TYPES)}")
    return TRACKER_TYPES[name.lower()]


TrackerTypeName = Annotated[str, AfterValidator(lambda name: get_tracker_type(name).name)]


@jit_inline
def run_existence_test(track: Track, score: float, config: Config) -> bool:
    """Update `track` with one frame's `score`, which is NaN for a miss, and return whether it survives."""
    if config.type_code == BASELINE_CODE:
        return update_m_of_n(track, not isnan(score), config)
    if isnan(score):
        log_ratio = compute_miss_log_ratio(track, config)
    else:
        log_ratio = compute_hit_bonus(track, config) + _evaluate_hit(track, score, config)
    is_alive = update_sprt(track, log_ratio, config)
    update_existence(track, score, config)
    return is_alive


@jit_inline
def _evaluate_hit(track: Track, score: float, config: Config) -> float:
    """Return the log-likelihood ratio of a hit with `score`: real track over false track."""
    if config.type_code == NAIVE_CODE:  # takes the score as the probability that the track is real
        return compute_logit(score, config)
    if config.type_code == REGRESSION_CODE:
        return evaluate_regression(track, score, config)
    if config.type_code == HISTOGRAM_CODE:
        return evaluate_histogram(track, score, config)
    raise NotImplementedError("this tracker type has no branch in tracking/tracker_types.py")
