"""The tests that confirm and end a track: Wald's sequential probability ratio test (SPRT), and M-of-N.

In both, a frame is a hit with a detection score, or a miss. tracker_types.py selects the test and its score model.
"""

from math import log

from sysuq_ros.core.jit import jit_inline
from sysuq_ros.tracking.state import Config, Track


@jit_inline
def update_sprt(track: Track, log_ratio: float, config: Config) -> bool:
    """Add one frame's `log_ratio`, ln P(frame | real) / P(frame | false), and return whether `track` survives.

    The sum confirms the track at the upper bound and ends it at the lower one (`TrackerSettings.bounds`). It is capped,
    because an old track could otherwise never end.
    """
    track.log_ratio = min(track.log_ratio + log_ratio, config.max_log_ratio)
    if track.log_ratio >= config.upper_bound:
        track.is_confirmed = True
    return track.log_ratio > config.lower_bound


@jit_inline
def update_m_of_n(track: Track, is_hit: bool, config: Config) -> bool:
    """Count one frame, and return whether `track` survives.

    `confirm_hits` hits in `confirm_frames` frames confirm the track, and `end_misses` consecutive misses end it.
    """
    frame_count = config.confirm_frames
    track.hit_bits = (track.hit_bits << 1 | int(is_hit)) & ((1 << frame_count) - 1)
    hit_count = 0
    for frame in range(frame_count):
        hit_count += track.hit_bits >> frame & 1
    track.existence = hit_count / frame_count
    track.consecutive_misses = 0 if is_hit else track.consecutive_misses + 1
    if hit_count >= config.confirm_hits:
        track.is_confirmed = True
    return track.consecutive_misses < config.end_misses


@jit_inline
def compute_logit(score: float, config: Config) -> float:
    """Return the log odds of `score`, which is first clipped to `score_clip` from 0 and 1."""
    probability = min(max(score, config.score_clip), 1 - config.score_clip)
    return log(probability / (1 - probability))
