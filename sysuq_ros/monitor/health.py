"""Health: the fraction of the detector's confident detections in a clean image that it still finds.

Two estimates are trained on perturbed frames, and health is the lower:

- The *absolute* estimate (stored as `lasting`) uses one frame, and its health map if there is one. It detects faults
  that resemble those of its training, however gradual their onset.
- The *relative* estimate (stored as `change`) uses only the distance of the image and the scores from a reference of
  a second ago. It ignores the direction of the change, so it also detects faults that it was not trained on.

All durations are as FrameClock counts them, which is at most 0.1 s per frame.
"""

from collections import deque
from copy import deepcopy
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field, NonNegativeFloat
from scipy.special import expit, logit

from sysuq_ros.monitor.health_features import (
    ABSOLUTE_FEATURES,
    DELTA_RANKS,
    FEATURE_VECTOR_LENGTH,
    GLOBAL_FEATURE_COUNT,
    REFERENCE_LAG_S,
    RELATIVE_FEATURES,
    RETAINED_SCORE,
    TOP_SCORE_COLUMN,
    Baseline,
    BufferedFrame,
    FeatureHistory,
    compute_relative_features,
    select_absolute_features,
)
from sysuq_ros.monitor.health_model import STORED_DECIMALS, HealthLimits, HealthModel, find_feature_indices
from sysuq_ros.monitor.image_features import GLOBAL_FEATURES, Float32Array
from sysuq_ros.monitor.map_network import MAP_FEATURES

AVERAGING_WINDOW_S = 0.7  # detections flicker from frame to frame
MAX_DROP_DURATION_S = 5.0  # a drop that has not raised an alarm is then discarded
DROP_THRESHOLD = 0.85  # when the relative estimate falls below this, its baseline is held
RECOVERY_MARGIN = 0.1  # by which a low relative estimate must exceed the limit again
MAX_STORED_FRAME_COUNT = 10  # of the last second, so that a snapshot does not grow with the frame rate
MAP_ESTIMATE_COLUMN = len(ABSOLUTE_FEATURES) + MAP_FEATURES.index("map retention at objects")
MAX_STORED_VALUE = 1e9  # far above any feature, and safe to square in float32

# The map sees only the image. Without the trees, a detection is further evidence: it lowers the limit on the map's
# estimate to DETECTION_MAP_LIMIT, at which about a tenth of the harmless faults on development folds raise an alarm.
EVIDENCE_SCORES = (RETAINED_SCORE, 0.6)  # the top scores that count as no evidence, and as full evidence
DETECTION_MAP_LIMIT = 0.45
# With a map, the gain on an estimate's log-odds around its limit. Each frame's estimate is regressed towards the mean
# of the training samples, of which about half are degraded, so their moving average is underconfident.
LOG_ODDS_GAIN = 1.5

_Fraction = Annotated[float, Field(ge=0, le=1)]
_Feature = Annotated[float, Field(ge=-MAX_STORED_VALUE, le=MAX_STORED_VALUE)]
_Delta = Annotated[float, Field(gt=1 / MAX_STORED_VALUE, le=MAX_STORED_VALUE)]
_RankedDeltas = Annotated[list[_Feature], Field(min_length=len(DELTA_RANKS), max_length=len(DELTA_RANKS))]
_FeatureVector = Annotated[list[_Feature], Field(min_length=FEATURE_VECTOR_LENGTH, max_length=FEATURE_VECTOR_LENGTH)]


@dataclass(frozen=True, slots=True)
class Health:
    value: float
    is_low: bool
    absolute: float  # the two estimates, each averaged over time
    relative: float


@dataclass(frozen=True)
class StoredFrame:
    feature_vector: _FeatureVector
    duration_s: Annotated[float, Field(gt=0, le=REFERENCE_LAG_S)]
    frame_deltas: _RankedDeltas
    scene_variability: _Feature


@dataclass(frozen=True)
class StoredHistory:
    reference: _FeatureVector
    previous_vector: _FeatureVector
    frame_delta_scales: Annotated[list[_Delta], Field(min_length=GLOBAL_FEATURE_COUNT, max_length=GLOBAL_FEATURE_COUNT)]
    buffer: Annotated[list[StoredFrame], Field(max_length=MAX_STORED_FRAME_COUNT)]

    @classmethod
    def from_history(cls, history: FeatureHistory) -> "StoredHistory":
        buffer = [
            StoredFrame(_encode(vector), float(duration_s), _encode(frame_deltas), scene_variability)
            for vector, duration_s, frame_deltas, scene_variability in history.iter_buffer(MAX_STORED_FRAME_COUNT)
        ]
        vectors = (history.reference, history.previous_vector, history.frame_delta_scales)
        reference, previous_vector, frame_delta_scales = map(_encode, vectors)
        return cls(reference, previous_vector, frame_delta_scales, buffer)

    def to_history(self, delta_scales: Float32Array) -> FeatureHistory:
        history = FeatureHistory(_decode(self.previous_vector), delta_scales)
        history.reference = _decode(self.reference)
        history.frame_delta_scales = _decode(self.frame_delta_scales)
        history.set_buffer(
            BufferedFrame(
                _decode(frame.feature_vector), frame.duration_s, _decode(frame.frame_deltas), frame.scene_variability
            )
            for frame in self.buffer
        )
        return history


@dataclass(frozen=True)
class StoredDrop:
    reference: _FeatureVector
    frame_deltas: _RankedDeltas
    scene_variability: _Feature
    mean_estimate: _Fraction
    min_estimate: _Fraction
    duration_s: NonNegativeFloat


@dataclass(frozen=True)
class HealthState:
    """The references of a HealthEstimator, which outlive its process."""

    history: StoredHistory | None
    drop: StoredDrop | None
    is_relative_low: bool


def list_absolute_features(has_map: bool) -> tuple[str, ...]:
    return (*ABSOLUTE_FEATURES, *MAP_FEATURES) if has_map else ABSOLUTE_FEATURES


class HealthPredictor:
    """Evaluates a HealthModel on single frames."""

    def __init__(self, model: HealthModel) -> None:
        self.has_map = model.health_map is not None
        self._predict_absolute = model.lasting.create_predictor(list_absolute_features(self.has_map))
        self._predict_relative = model.change.create_predictor(RELATIVE_FEATURES)
        self.delta_scales = np.full(GLOBAL_FEATURE_COUNT, np.inf, np.float32)
        stored_columns = find_feature_indices(list(model.usual_moves), GLOBAL_FEATURES)
        self.delta_scales[stored_columns] = list(model.usual_moves.values())
        self._symptoms = model.symptoms
        self._symptom_columns = find_feature_indices(model.symptoms.features, GLOBAL_FEATURES)

    def predict_absolute(self, feature_vector: Float32Array, limits: HealthLimits) -> float:
        features = select_absolute_features(feature_vector)
        if not self.has_map:
            return self._predict_absolute(features)
        map_estimate = min(float(features[MAP_ESTIMATE_COLUMN]), 1.0)
        # On an unfamiliar scene the trees take a lack of detections for harm, so they need validation on many scenes.
        if limits.trees_may_lower:
            return (map_estimate + self._predict_absolute(features)) / 2
        max_evidence = max(logit(limits.lasting) - logit(DETECTION_MAP_LIMIT), 0.0)
        evidence = np.interp(feature_vector[TOP_SCORE_COLUMN], EVIDENCE_SCORES, (0.0, max_evidence))
        return float(expit(logit(map_estimate) + evidence))

    def predict_relative(self, feature_vector: Float32Array, baseline: Baseline) -> float:
        return self._predict_relative(compute_relative_features(feature_vector, *baseline, self.delta_scales))

    def classify_symptom(self, feature_vector: Float32Array) -> str:
        scores = np.array(self._symptoms.weights) @ np.append(feature_vector[self._symptom_columns], 1)
        return self._symptoms.looks[int(scores.argmax())]


class MovingAverage:
    """The time-weighted mean of fractions over the last AVERAGING_WINDOW_S, or over all of them until then."""

    def __init__(self) -> None:
        self.value = 1.0
        self._losses: deque[tuple[float, float]] = deque()  # each frame's duration, and 1 minus its fraction
        self._duration_s = 0.0
        self._total_loss = 0.0

    def update(self, fraction: float, duration_s: float) -> float:
        self._losses.append((duration_s, 1 - fraction))
        self._duration_s += duration_s
        self._total_loss += duration_s * (1 - fraction)
        while self._duration_s - self._losses[0][0] > AVERAGING_WINDOW_S - 1e-6:
            oldest_duration_s, loss = self._losses.popleft()
            self._duration_s -= oldest_duration_s
            self._total_loss -= oldest_duration_s * loss
        self.value = min(max(1 - self._total_loss / self._duration_s, 0.0), 1.0)
        return self.value

    @property
    def is_settled(self) -> bool:
        return self._duration_s > AVERAGING_WINDOW_S / 2


@dataclass
class _Drop:
    """A drop of the relative estimate that has not recovered. A persistent fault must not become the reference."""

    baseline: Baseline  # at the time of the drop
    average: MovingAverage  # of the estimates against `baseline`
    min_estimate: float  # against the sliding baseline
    duration_s: float = 0.0


class HealthEstimator:
    """Estimates health over a stream of frames."""

    def __init__(self, predictor: HealthPredictor, limits: HealthLimits) -> None:
        self._predictor = predictor
        self._limits = limits
        self._absolute_average = MovingAverage()
        self._sliding_average = MovingAverage()
        self._history: FeatureHistory | None = None
        self._drop: _Drop | None = None
        self._is_relative_low = False

    def update(self, feature_vector: Float32Array, duration_s: float) -> Health:
        limit = self._limits.health
        estimate = self._predictor.predict_absolute(feature_vector, self._limits)
        absolute = self._absolute_average.update(estimate, duration_s)
        # The absolute estimate is biased low on new scenes. Its own limit measures that bias.
        corrected = self._rescale(absolute, self._limits.lasting)
        is_absolute_low = corrected < limit and self._absolute_average.is_settled

        relative = self._update_relative(feature_vector[:FEATURE_VECTOR_LENGTH], duration_s)
        corrected_relative = relative if self._limits.change is None else self._rescale(relative, self._limits.change)
        self._is_relative_low = corrected_relative < limit + RECOVERY_MARGIN * self._is_relative_low
        if is_absolute_low:  # with a degraded frame as the reference, recovery would read as a fault
            self.discard_history()
        return Health(min(corrected, corrected_relative), is_absolute_low or self._is_relative_low, absolute, relative)

    def discard_history(self) -> None:
        """Start a new sliding reference with the next frame. The baseline of an open drop is kept."""
        self._history = None

    def export_state(self) -> HealthState:
        stored_drop = None
        if drop := self._drop:
            reference, frame_deltas, scene_variability = drop.baseline
            estimates = (drop.average.value, drop.min_estimate)
            stored_drop = StoredDrop(
                _encode(reference), _encode(frame_deltas), scene_variability, *estimates, drop.duration_s
            )
        stored_history = StoredHistory.from_history(self._history) if self._history else None
        return HealthState(stored_history, stored_drop, self._is_relative_low)

    def restore_state(self, state: HealthState) -> None:
        self._is_relative_low = state.is_relative_low
        self._history = state.history.to_history(self._predictor.delta_scales) if state.history else None
        if drop := state.drop:
            average = MovingAverage()
            average.update(drop.mean_estimate, AVERAGING_WINDOW_S)  # so that one good frame cannot end the drop
            baseline = Baseline(_decode(drop.reference), _decode(drop.frame_deltas), drop.scene_variability)
            self._drop = _Drop(baseline, average, drop.min_estimate, drop.duration_s)

    def _rescale(self, estimate: float, estimate_limit: float) -> float:
        """Return `estimate` on a monotonic scale that takes `estimate_limit` to the limit of health."""
        if self._predictor.has_map:
            return float(expit(logit(self._limits.health) + LOG_ODDS_GAIN * (logit(estimate) - logit(estimate_limit))))
        return float(np.interp(estimate, (0, estimate_limit, 1), (0, self._limits.health, 1)))

    def _update_relative(self, feature_vector: Float32Array, duration_s: float) -> float:
        predictor, drop = self._predictor, self._drop
        self._history = self._history or FeatureHistory(feature_vector, predictor.delta_scales)
        baseline = self._history.update(feature_vector, duration_s)
        sliding = self._sliding_average.update(predictor.predict_relative(feature_vector, baseline), duration_s)
        if drop is None:
            if sliding < DROP_THRESHOLD:
                self._drop = _Drop(baseline, deepcopy(self._sliding_average), sliding)
            return sliding

        held = drop.average.update(predictor.predict_relative(feature_vector, drop.baseline), duration_s)
        drop.min_estimate = min(drop.min_estimate, sliding)
        drop.duration_s += duration_s
        if held >= DROP_THRESHOLD or (drop.duration_s > MAX_DROP_DURATION_S and not self._is_relative_low):
            self._drop = None
        # Every scene diverges from an old baseline, so that one may keep health low but not lower it further.
        return min(sliding, max(held, drop.min_estimate))


def _encode(values: Float32Array) -> list[float]:
    return values.astype(np.float64).round(STORED_DECIMALS).tolist()


def _decode(values: list[float]) -> Float32Array:
    return np.array(values, np.float32)
