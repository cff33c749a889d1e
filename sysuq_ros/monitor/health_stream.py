"""Health and its map over a stream of frames.

With a map, both are updated only on the frames that MapSchedule selects, and repeated in between. That keeps the cost
of the backbone independent of the camera's rate.
"""

from collections import deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sysuq_ros.core.arrays import FloatArray
from sysuq_ros.monitor.clock import MapSchedule
from sysuq_ros.monitor.health import Health, HealthEstimator, HealthPredictor
from sysuq_ros.monitor.health_features import build_feature_vector
from sysuq_ros.monitor.health_model import HealthModel
from sysuq_ros.monitor.image_features import Float32Array, ImageSummary
from sysuq_ros.monitor.map_network import RETENTION_OUTPUT, compute_map_features
from sysuq_ros.monitor.reading import HealthMap, restore_health_map

AVERAGED_MAP_COUNT = 3  # a fault of the lens stays where it is, while the errors move with the scene
MAX_UPDATE_DURATION_S = 0.3

# To describe a region.
MIN_INTACT_HEALTH = 0.75  # of the best tenth of the image; under it, the fault is everywhere
MIN_HEALTH_CONTRAST = 0.3  # between that tenth and the worst twentieth
MAX_REGION_FRACTION = 0.7
MIN_CENTRE_OFFSET = 0.11  # of the region's centroid, as a fraction of the image's side
MAX_CENTRAL_SPREAD = 0.2  # its standard deviation, which is 0.29 for the whole image


class FrameHealth(NamedTuple):
    health: Health | None = None
    feature_vector: Float32Array | None = None  # None if the other values repeat an earlier frame's
    health_map: HealthMap | None = None
    latest_map: HealthMap | None = None  # of this frame alone


NO_HEALTH = FrameHealth()


class HealthStream:
    """In its methods, `stamp_s` is None for an image that is independent of earlier ones."""

    def __init__(self, predictor: HealthPredictor, model: HealthModel) -> None:
        self.estimator = HealthEstimator(predictor, model.limits)
        self._has_map = model.health_map is not None
        self._schedule = MapSchedule()
        self._recent_levels: deque[NDArray[np.uint8]] = deque(maxlen=AVERAGED_MAP_COUNT)
        self._repeated = NO_HEALTH
        self._duration_s = 0.0  # of the frames since the last update

    def is_due(self, stamp_s: float | None) -> bool:
        """Return whether the frame at `stamp_s` needs all features of its image."""
        return not self._has_map or self._schedule.is_due(stamp_s)

    def update(
        self, summary: ImageSummary, top_scores: FloatArray, stamp_s: float | None, duration_s: float
    ) -> FrameHealth:
        if not self._has_map:
            if summary.appearance is None:
                return NO_HEALTH
            feature_vector = build_feature_vector(summary.appearance, top_scores)
            return FrameHealth(self.estimator.update(feature_vector, duration_s), feature_vector)

        self._duration_s = min(self._duration_s + duration_s, MAX_UPDATE_DURATION_S)
        if not self._schedule.is_due(stamp_s):
            self._schedule.advance(stamp_s, has_map=False)
            return self._repeated
        if summary.appearance is None or summary.cells is None:  # an old estimate is no evidence
            return NO_HEALTH
        self._schedule.advance(stamp_s, has_map=True)
        map_features = compute_map_features(summary.cells[None])[0]
        feature_vector = np.concatenate((build_feature_vector(summary.appearance, top_scores), map_features))
        health = self.estimator.update(feature_vector, self._duration_s)
        self._duration_s = 0.0

        if stamp_s is None:
            self._recent_levels.clear()
        self._recent_levels.append(levels := summary.cells[..., RETENTION_OUTPUT])
        health_map = restore_health_map(np.rint(np.mean(self._recent_levels, axis=0)).astype(np.uint8))
        self._repeated = FrameHealth(health, None, health_map)
        return FrameHealth(health, feature_vector, health_map, restore_health_map(levels))


def describe_degraded_region(health_map: HealthMap) -> str | None:
    """Return where `health_map` is low, such as "at the top left", or None if it is alike throughout."""
    worst, best = np.quantile(health_map, (0.05, 0.9))
    is_degraded = health_map < (worst + best) / 2
    if best < MIN_INTACT_HEALTH or best - worst < MIN_HEALTH_CONTRAST or is_degraded.mean() > MAX_REGION_FRACTION:
        return None
    positions = (np.argwhere(is_degraded) + 0.5) / health_map.shape - 0.5
    sides = [
        names[int(offset > 0)]
        for names, offset in zip((("top", "bottom"), ("left", "right")), positions.mean(axis=0), strict=True)
        if abs(offset) >= MIN_CENTRE_OFFSET
    ]
    if sides:
        return f"at the {' '.join(sides)}"
    return "in the centre" if positions.std(axis=0).min() < MAX_CENTRAL_SPREAD else "in scattered patches"
