"""A track's existence probability. It is only reported, and does not confirm or end the track.

Untuned, it is the posterior from even prior odds, which treats correlated scores as independent.
Tuning fits a logistic regression on that log-likelihood ratio and other features of the track.
"""

from math import exp, isnan, log

from sysuq_ros.core.jit import jit_inline
from sysuq_ros.core.settings import Settings
from sysuq_ros.tracking.existence_tests import compute_logit
from sysuq_ros.tracking.state import Config, Track

BIAS, LOG_RATIO, SCORE, MEAN_SCORE, MISS, AGE = range(6)  # weight indices, in ExistenceModel's field order
MEAN_SCORE_FRAME_COUNT = 20  # the time constant of the moving average
MAX_AGE_FRAME_COUNT = 100  # an older track is no more likely to be real


class ExistenceModel(Settings):
    """The weight of each feature in the log odds."""

    bias: float = 0.0
    log_ratio: float = 1.0
    score: float = 0.0  # the logit of this frame's score
    mean_score: float = 0.0  # the logit of the scores' moving average, in which a miss is 0
    miss: float = 0.0
    age: float = 0.0  # the logarithm of the tracklet's frame count


@jit_inline
def update_existence(track: Track, score: float, config: Config) -> None:
    """Set `track.existence` from its log ratio and this frame's `score`, which is NaN for a miss."""
    if not config.has_existence_model:
        track.existence = 1 / (1 + exp(-track.log_ratio))
        return
    weights = config.existence_weights
    is_miss = isnan(score)
    averaged_count = min(track.frame_count, MEAN_SCORE_FRAME_COUNT)
    track.mean_score += ((0.0 if is_miss else score) - track.mean_score) / averaged_count
    log_odds = weights[BIAS] + weights[LOG_RATIO] * track.log_ratio
    log_odds += weights[MISS] if is_miss else weights[SCORE] * compute_logit(score, config)
    log_odds += weights[MEAN_SCORE] * compute_logit(track.mean_score, config)
    log_odds += weights[AGE] * log(min(track.frame_count, MAX_AGE_FRAME_COUNT))
    track.existence = 1 / (1 + exp(-log_odds))
