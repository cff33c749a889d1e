"""The conditions that raise an alarm. A new rule is a class here, and its line in `RuleSet`.

A frame that lacks a rule's input is no evidence of recovery, so the rule repeats its last finding.
"""

from dataclasses import dataclass
from math import nan
from typing import NamedTuple, Protocol

import numpy as np
from pydantic import NonNegativeFloat, NonNegativeInt
from scipy.special import logsumexp

from sysuq_ros.core.arrays import FloatArray, IntArray
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.jit import jit
from sysuq_ros.core.model_pipeline import ModelPipeline
from sysuq_ros.core.provenance import Provenance
from sysuq_ros.monitor.alarm_state import TOLERANCE, Fault
from sysuq_ros.monitor.calibration import Calibration
from sysuq_ros.monitor.clock import count_nominal_frames
from sysuq_ros.monitor.drift import (
    NO_ACTIVE_TEST,
    OUTLIER_BUDGET_FRACTION,
    ActiveTest,
    DriftDetector,
    ReferenceSamples,
    compute_surprisal,
)
from sysuq_ros.monitor.drift_statistics import SET_SIZE_BUDGET_FRACTION
from sysuq_ros.monitor.health import Health, HealthPredictor
from sysuq_ros.monitor.health_model import NO_SYMPTOM
from sysuq_ros.monitor.health_stream import describe_degraded_region
from sysuq_ros.monitor.image_features import TILE_COUNT, Fingerprint, Float32Array, ImageSummary, sort_short_array
from sysuq_ros.monitor.output_adapters import FrameOutputs
from sysuq_ros.monitor.reading import HealthMap
from sysuq_ros.perturbations.perturbation_type import UNSPECIFIC_SYMPTOM

# Released keys of `Monitor.levels`.
FROZEN_SIGNAL = "frames of a frozen picture"
MODEL_SIGNAL = "from another model"
HEALTH_SIGNAL = "health"
NO_DETECTION_SIGNAL = "frames without a detection"
OUTLIER_SIGNAL = "frames with strange scores"
SET_SIZE_SIGNAL = "mean set size over the window"

FINGERPRINT_HISTORY_LENGTH = 16  # more than a driver has buffers
MAX_OVERLAY_FRACTION = 0.25  # of the textured tiles, which may keep changing in a frozen image
MIN_HEALTH_DECLINE_PER_S = 0.1  # the onset is after the last frame that declined more slowly
OUTLIER_PROBABILITY = 0.001  # of each criterion: the summed surprisal of the scores, and a low first score statistic


@dataclass(slots=True)
class Observation:
    """The input of every rule for one frame."""

    frame_index: int
    duration_s: float  # from FrameClock
    is_video: bool  # if not, the frame is independent of earlier ones
    statistics: FloatArray  # in the calibration's order; NaN where one is missing
    outputs: FrameOutputs
    image: ImageSummary | None
    feature_vector: Float32Array | None  # None if `health` repeats an earlier frame's
    health: Health | None
    health_map: HealthMap | None  # of this frame alone


class Level(NamedTuple):
    """A signal's value in the last frame, for a chart."""

    value: float
    limits: tuple[float, ...]


class Rule(Protocol):
    def reset(self, frame_index: int) -> None:
        """Discard all state. `frame_index` is that of the next frame."""

    def check(self, observation: Observation) -> Fault | None: ...

    def get_levels(self) -> dict[str, Level]:
        """Return the level of each `signal` that its faults can have."""


@dataclass(frozen=True)
class RuleState:
    """The state of the rules that would take longer than a warm-up to find their fault again."""

    drift_tests: tuple[ActiveTest, ...]
    empty_frame_count: NonNegativeInt
    outlier_frame_count: NonNegativeInt
    alarming_set_size: NonNegativeFloat | None  # the mean, while it counts as over its limit


class FrozenCameraRule:
    """Nearly every tile of the image repeats a recent frame's, bit for bit.

    That holds under a running clock overlay, and for a driver that cycles through stale buffers. It does not hold for
    a parked vehicle, whose sensor adds new noise to every frame.
    """

    def __init__(self, frozen_after: int) -> None:
        self._limit = frozen_after
        self.reset(0)

    def reset(self, frame_index: int) -> None:
        self.is_repeat = False  # of the last image
        self._history = np.full((TILE_COUNT, FINGERPRINT_HISTORY_LENGTH), np.iinfo(np.int32).min, np.int32)
        self._tile_ages = np.zeros(TILE_COUNT)  # in nominal frames, since each tile last had new content
        self._image_count = 0
        self._image_age = 0.0
        self._fault: Fault | None = None

    def check(self, observation: Observation) -> Fault | None:
        if observation.image is None:
            return self._fault
        weight = count_nominal_frames(observation.duration_s)
        slot = self._image_count % FINGERPRINT_HISTORY_LENGTH
        self._image_count += 1
        self._image_age = _update_image_age(observation.image.fingerprint, self._history, slot, self._tile_ages, weight)
        self.is_repeat = self._image_age > weight + TOLERANCE
        self._fault = None
        if self._image_age >= max(self._limit, 2 * weight) - TOLERANCE:
            onset = max(observation.frame_index + 1 - round(self._image_age / weight), 0)
            self._fault = Fault("frozen camera", FROZEN_SIGNAL, onset, invalidates_health=True)
        return self._fault

    def get_levels(self) -> dict[str, Level]:
        return {FROZEN_SIGNAL: Level(self._image_age, (self._limit,))}


class ModelMismatchRule:
    """The detections come from another model than the calibration's, or from another preprocessing or decoding."""

    def __init__(self, expected: Provenance) -> None:
        self._expected = expected
        self.reset(0)

    def reset(self, frame_index: int) -> None:
        self._fault: Fault | None = None
        self._checked_identity: tuple[str | None, ModelPipeline | None] = (None, None)

    def check(self, observation: Observation) -> Fault | None:
        identity = model_sha256, pipeline = observation.outputs.model_sha256, observation.outputs.pipeline
        if identity not in ((None, None), self._checked_identity):
            self._checked_identity = identity
            cause = self._describe_mismatch(model_sha256, pipeline)
            self._fault = (
                Fault(cause, MODEL_SIGNAL, observation.frame_index, invalidates_health=True) if cause else None
            )
        return self._fault

    def _describe_mismatch(self, model_sha256: str | None, pipeline: ModelPipeline | None) -> str | None:
        if model_sha256 and self._expected.model_sha256 not in (None, model_sha256):
            return "the calibration was made for another model"
        try:
            self._expected.check_pipeline("the calibration", Provenance(pipeline=pipeline))
        except InputError as error:
            return str(error)
        return None

    def get_levels(self) -> dict[str, Level]:
        return {MODEL_SIGNAL: Level(self._fault is not None, ())}


class LowHealthRule:
    def __init__(self, predictor: HealthPredictor, limit: float) -> None:
        self._predictor = predictor
        self._limit = limit
        self.reset(0)

    def reset(self, frame_index: int) -> None:
        self._health = nan
        self._onset = frame_index
        self._fault: Fault | None = None

    def check(self, observation: Observation) -> Fault | None:
        health = observation.health
        if health is None or observation.feature_vector is None:
            return self._fault
        if not health.is_low and health.value > self._health - MIN_HEALTH_DECLINE_PER_S * observation.duration_s:
            self._onset = observation.frame_index + 1
        self._health = health.value

        if not health.is_low:
            self._fault = None
        elif self._fault is None:
            reason = self._describe_reason(health, observation.feature_vector, observation.health_map)
            self._fault = Fault(f"low health: {reason}", HEALTH_SIGNAL, self._onset)
        return self._fault

    def _describe_reason(self, health: Health, feature_vector: Float32Array, health_map: HealthMap | None) -> str:
        symptom = self._predictor.classify_symptom(feature_vector)
        region = None if health_map is None else describe_degraded_region(health_map)
        if symptom == NO_SYMPTOM:
            if health_map is None or not (region or health.absolute < self._limit):
                return "the detector has lost what it was finding"
            symptom = UNSPECIFIC_SYMPTOM
        return f"the image looks {symptom} {region}" if region else f"the image looks {symptom}"

    def get_levels(self) -> dict[str, Level]:
        return {HEALTH_SIGNAL: Level(self._health, (self._limit,))}


class NoDetectionRule:
    """A long run of frames without a detection. It applies only without health, which tells an empty scene apart."""

    def __init__(self, max_frame_count: int) -> None:
        self._limit = max_frame_count
        self.reset(0)

    def reset(self, frame_index: int) -> None:
        self.frame_count = 0

    def check(self, observation: Observation) -> Fault | None:
        top_scores = observation.outputs.top_scores
        is_empty = top_scores is not None and len(top_scores) == 0
        self.frame_count = self.frame_count + 1 if is_empty and observation.health is None else 0
        if self.frame_count <= self._limit:
            return None
        return Fault("no detections", NO_DETECTION_SIGNAL, max(observation.frame_index + 1 - self.frame_count, 0))

    def get_levels(self) -> dict[str, Level]:
        return {NO_DETECTION_SIGNAL: Level(self.frame_count, (self._limit,))}


class DriftRule:
    """A statistic has moved away from the calibration's samples."""

    def __init__(self, detector: DriftDetector) -> None:
        table = detector.samples.table
        self._detector = detector
        self._titles = [statistic.title for statistic in detector.samples.statistics]
        self._ranges = list(zip(np.fmin.reduce(table).tolist(), np.fmax.reduce(table).tolist(), strict=True))
        self._values = np.full(len(self._titles), np.nan)

    def reset(self, frame_index: int) -> None:
        self._detector.reset(frame_index)

    def check(self, observation: Observation) -> Fault | None:
        self._values = observation.statistics
        test_index, onset = self._detector.update(
            observation.statistics, observation.outputs.predicted_class, observation.is_video
        )
        if test_index == NO_ACTIVE_TEST:
            return None
        title = self._titles[test_index // 2]
        return Fault(f"{title} {'rose' if test_index % 2 else 'fell'}", title, onset, has_hysteresis=True)

    def get_levels(self) -> dict[str, Level]:
        return dict(zip(self._titles, map(Level, self._values.tolist(), self._ranges), strict=True))


class OutlierScoreRule:
    """Video that stays on scores unlike any in the calibration, even if the scene never changes.

    One scene is one sample, so its evidence cannot be multiplied. But only a fraction p of clean frames are such
    outliers, so their count reaches p B at most once in B frames, under any correlation.
    """

    def __init__(self, detector: DriftDetector, budget: float) -> None:
        samples = detector.samples
        table = samples.table[:, : samples.score_column_count].copy()
        spacing = samples.spacing[: samples.score_column_count].max()
        independent_count = len(table) / spacing
        rank = max(int(OUTLIER_PROBABILITY * (independent_count + 1)), 1)
        index = int((rank - 1) * spacing)
        surprisals = _sum_sample_surprisals(table, samples.group_by_sample, samples.rows, samples.row_starts)
        self._detector = detector
        self._max_surprisal = np.sort(surprisals)[-index - 1]
        self._min_first_statistic = np.sort(table[:, 0])[index]
        self._limit = int(np.ceil(2 * rank / (independent_count + 1) * budget / OUTLIER_BUDGET_FRACTION))
        self.reset(0)

    def reset(self, frame_index: int) -> None:
        self.frame_count = 0

    def check(self, observation: Observation) -> Fault | None:
        if observation.is_video:
            first_statistic = observation.statistics[0]
            if self._detector.score_surprisal > self._max_surprisal or first_statistic < self._min_first_statistic:
                self.frame_count = min(self.frame_count + 1, self._limit)
            elif self.frame_count < self._limit or not np.isnan(first_statistic):
                self.frame_count = max(min(self.frame_count, self._limit) - 1, 0)
        if self.frame_count < self._limit:
            return None
        onset = max(observation.frame_index + 1 - self._limit, 0)
        return Fault("scores unlike any in the calibration", OUTLIER_SIGNAL, onset)

    def get_levels(self) -> dict[str, Level]:
        return {OUTLIER_SIGNAL: Level(self.frame_count, (self._limit,))}


class SetSizeRule:
    """The rule of Bhattacharjee and Jung (2024): a limit on the mean set size over a window.

    Without the `set_size` channel it still computes the mean, and has no limit.
    """

    def __init__(self, calibration: Calibration, groups: list[IntArray]) -> None:
        settings = calibration.settings
        sizes = np.array(calibration.set_sizes)
        self._window_length = settings.set_size_window
        self._nominal_size = float(sizes.mean())
        self.limits = {False: np.inf, True: np.inf}  # by `is_video`
        if "set_size" in settings.channels:
            budget_fraction = 1 if set(settings.channels) == {"set_size"} else SET_SIZE_BUDGET_FRACTION
            probability = budget_fraction / settings.false_alarm_every
            video_probability = probability * (1 - OUTLIER_BUDGET_FRACTION)
            scene_count = max(self._window_length / (2 * (calibration.block or self._window_length)), 1)
            self.limits = {
                False: settings.set_size_limit or _bound_mean_size(sizes, groups, self._window_length, probability),
                True: settings.set_size_limit or _bound_mean_size(sizes, groups, scene_count, video_probability),
            }
        self.reset(0)

    def reset(self, frame_index: int) -> None:
        """Fill the window with the nominal size, which stands in for the frames before `frame_index`."""
        self.fill_window(self._nominal_size, is_over_limit=False)
        self._limit = np.inf

    def fill_window(self, size: float, is_over_limit: bool) -> None:
        self._sizes = [size] * self._window_length
        self._total = size * self._window_length
        self.mean = size
        self.is_over_limit = is_over_limit

    def check(self, observation: Observation) -> Fault | None:
        outputs = observation.outputs
        self._limit = limit = self.limits[observation.is_video]
        if not (self.is_over_limit and outputs.top_scores is not None and len(outputs.top_scores) == 0):
            slot = observation.frame_index % self._window_length
            size = outputs.set_size or 0.0
            self._total += size - self._sizes[slot]
            self._sizes[slot] = size
            self.mean = self._total / self._window_length
        # Hysteresis to halfway back to the nominal size, so that a mean near the limit is one alarm.
        self.is_over_limit = self.mean > (min(limit, (limit + self._nominal_size) / 2) if self.is_over_limit else limit)
        if not self.is_over_limit:
            return None
        onset = max(observation.frame_index + 1 - self._window_length, 0)
        return Fault("mean set size over its limit", SET_SIZE_SIGNAL, onset)

    def get_levels(self) -> dict[str, Level]:
        return {SET_SIZE_SIGNAL: Level(self.mean, (self._limit,))}


class RuleSet:
    """The rules that `calibration` enables."""

    def __init__(self, calibration: Calibration, samples: ReferenceSamples, predictor: HealthPredictor | None) -> None:
        channels = calibration.settings.channels
        origin, health_model = calibration.origin, calibration.health
        self.drift = DriftDetector(samples, calibration)
        self.frozen_camera = FrozenCameraRule(calibration.settings.frozen_after)
        self.set_size = SetSizeRule(calibration, samples.groups) if calibration.sets else None
        self._no_detection = self._outlier_score = low_health = None
        if "scores" in channels:
            self._no_detection = NoDetectionRule(calibration.max_silence) if calibration.max_silence else None
            self._outlier_score = OutlierScoreRule(self.drift, calibration.limit)
        if predictor and health_model and "health" in channels:
            low_health = LowHealthRule(predictor, health_model.limits.health)
        rules_by_priority: list[Rule | None] = [
            self.frozen_camera,
            ModelMismatchRule(origin) if origin.model_sha256 or origin.pipeline else None,
            low_health,
            self._no_detection,
            DriftRule(self.drift),
            self._outlier_score,  # after DriftRule, which computes its input
            self.set_size,
        ]
        self._rules = [rule for rule in rules_by_priority if rule]

    def reset(self, frame_index: int) -> None:
        for rule in self._rules:
            rule.reset(frame_index)

    def check(self, observation: Observation) -> list[Fault | None]:
        """Return each rule's finding, by priority."""
        return [rule.check(observation) for rule in self._rules]

    def get_levels(self) -> dict[str, Level]:
        return {signal: level for rule in self._rules for signal, level in rule.get_levels().items()}

    def export_state(self) -> RuleState:
        return RuleState(
            self.drift.export_active_tests(),
            self._no_detection.frame_count if self._no_detection else 0,
            self._outlier_score.frame_count if self._outlier_score else 0,
            self.set_size.mean if self.set_size and self.set_size.is_over_limit else None,
        )

    def restore_state(self, state: RuleState) -> None:
        self.drift.restore_active_tests(state.drift_tests)
        if self._no_detection:
            self._no_detection.frame_count = state.empty_frame_count
        if self._outlier_score:
            self._outlier_score.frame_count = state.outlier_frame_count
        if self.set_size and state.alarming_set_size is not None:
            self.set_size.fill_window(state.alarming_set_size, is_over_limit=True)


def _bound_mean_size(sizes: FloatArray, groups: list[IntArray], sample_count: float, probability: float) -> float:
    """Return the Chernoff bound that a mean of `sample_count` independent `sizes` of one group exceeds that rarely."""
    tilts = np.geomspace(1e-3, 1e3, 200)
    limits = []
    for rows in groups:
        values, counts = np.unique(sizes[rows], return_counts=True)
        log_moments = logsumexp(tilts[:, None] * values, b=counts / len(rows), axis=1)
        limits.append(((log_moments - np.log(probability) / sample_count) / tilts).min())
    return float(max(limits))


@jit
def _update_image_age(
    fingerprint: Fingerprint, history: Fingerprint, slot: int, tile_ages: FloatArray, weight: float
) -> float:
    """Store `fingerprint` in `slot`, and return the nominal frames for which all tiles but an overlay's repeated."""
    textured_ages = np.empty(TILE_COUNT)
    textured_count = 0
    for tile in range(TILE_COUNT):
        is_repeat = False
        for checksum in history[tile]:
            is_repeat |= checksum == fingerprint[tile]
        history[tile, slot] = fingerprint[tile]
        tile_ages[tile] = tile_ages[tile] + weight if is_repeat else weight
        if fingerprint[tile] >= 0:  # a uniform tile, such as a black bar or a saturated sky, always repeats
            textured_ages[textured_count] = tile_ages[tile]
            textured_count += 1
    if textured_count == 0:
        return tile_ages.min()
    return sort_short_array(textured_ages[:textured_count])[int(MAX_OVERLAY_FRACTION * textured_count)]


@jit
def _sum_sample_surprisals(table: FloatArray, groups: IntArray, rows: FloatArray, row_starts: IntArray) -> FloatArray:
    """Return each calibration sample's summed surprisal, with that sample excluded from the ranks."""
    totals = np.zeros(len(table))
    for sample in range(len(table)):
        for column in range(table.shape[1]):
            value = table[sample, column]
            if not np.isnan(value):
                row = rows[row_starts[groups[sample], column] :]
                totals[sample] += compute_surprisal(row, np.nextafter(value, -np.inf), False)
                totals[sample] += compute_surprisal(row, np.nextafter(value, np.inf), True)
    return totals
