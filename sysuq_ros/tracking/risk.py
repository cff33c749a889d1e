"""The fraction of objects and confirmed tracks that violate a contract, estimated onboard without labels."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np

from sysuq_ros.core.arrays import FloatArray
from sysuq_ros.core.numerics import round_to_bins
from sysuq_ros.tracking.tracker import Tracks

RECENT_TRACK_COUNT = 200  # the number of ended tracks in the estimate


@dataclass(frozen=True)
class RiskTable:
    failure_rates: Mapping[int, float]  # P(C > c | l) of confirmed tracks, by bin index
    bin_width: float
    untracked_fraction: float  # of the contract's rows: objects without a confirmed track, which count as failures

    def get_failure_rates(self, levels: FloatArray) -> list[float]:
        """Return the failure rate at each of `levels`, which is 1 in a bin without data."""
        return [self.failure_rates.get(index, 1.0) for index in round_to_bins(levels, self.bin_width).tolist()]

    def compute_risk(self, failure_rates: Sequence[float]) -> float:
        """Return the risk for the confirmed tracks' `failure_rates`, which is 1 if there are none."""
        return self.untracked_fraction + (1 - self.untracked_fraction) * fmean(failure_rates or [1.0])


class _Tracklet(NamedTuple):
    level_sum: float = 0.0
    detection_count: int = 0
    failure_rate: float = 1.0
    is_confirmed: bool = False


class RiskEstimator:
    """Estimates the risk over the live confirmed tracks and the most recently ended ones.

    A track's level l is the mean of `compute_levels` over its detections' scores. Unconfirmed tracks do not count.
    """

    def __init__(
        self,
        table: RiskTable,
        compute_levels: Callable[[FloatArray], FloatArray],
        recent_track_count: int = RECENT_TRACK_COUNT,
    ) -> None:
        self._table = table
        self._compute_levels = compute_levels
        self._live_tracklets: dict[int, _Tracklet] = {}
        self._ended_rates = deque[float](maxlen=recent_track_count)
        compute_levels(np.ones(1))  # compile before the first frame

    def update(self, tracks: Tracks, scores: FloatArray) -> float:
        """Add one frame's `tracks` and detection `scores`, and return the risk."""
        tracklet_ids = tracks.lives.tolist()
        previous = [self._live_tracklets.pop(tracklet_id, _Tracklet()) for tracklet_id in tracklet_ids]
        self._ended_rates.extend(self._get_confirmed_rates())  # the remaining tracklets have ended

        levels = np.append(self._compute_levels(scores), 0)[tracks.detections]  # a miss has index -1, and adds 0
        level_sums = levels + [tracklet.level_sum for tracklet in previous]
        counts = (tracks.detections >= 0) + np.array([tracklet.detection_count for tracklet in previous], int)
        failure_rates = self._table.get_failure_rates(level_sums / counts)
        updated = map(_Tracklet, level_sums.tolist(), counts.tolist(), failure_rates, tracks.confirmed.tolist())
        self._live_tracklets = dict(zip(tracklet_ids, updated, strict=True))
        return self._table.compute_risk([*self._get_confirmed_rates(), *self._ended_rates])

    def _get_confirmed_rates(self) -> list[float]:
        return [tracklet.failure_rate for tracklet in self._live_tracklets.values() if tracklet.is_confirmed]
