"""The public monitor: health, a prediction set and an out-of-calibration flag for each frame."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from math import inf, isfinite
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sysuq_ros.conformal.probabilities import validate_labels, validate_probabilities
from sysuq_ros.core.arrays import RgbImage
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.files import stage_output
from sysuq_ros.core.provenance import Provenance
from sysuq_ros.core.settings import validate_settings
from sysuq_ros.monitor import calibration_fitting
from sysuq_ros.monitor.alarm_state import AlarmStateMachine, AlarmStatus, ImageCheck, InputFault
from sysuq_ros.monitor.calibration import Calibration
from sysuq_ros.monitor.calibration_fitting import MIN_FRAME_COUNT, CalibrationContext
from sysuq_ros.monitor.clock import FrameClock
from sysuq_ros.monitor.drift import ReferenceSamples
from sysuq_ros.monitor.drift_statistics import allocate_budget
from sysuq_ros.monitor.health import AVERAGING_WINDOW_S, HealthPredictor
from sysuq_ros.monitor.health_stream import NO_HEALTH, HealthStream
from sysuq_ros.monitor.image_features import IMAGE_STATISTICS, ImageSummary, summarise_image
from sysuq_ros.monitor.map_network import MapNetwork
from sysuq_ros.monitor.output_adapters import compute_classifier_table, create_output_adapter
from sysuq_ros.monitor.reading import Reading, ReadingLimits, restore_health_map
from sysuq_ros.monitor.rules import Level, Observation, RuleSet
from sysuq_ros.monitor.settings import MonitorSettings
from sysuq_ros.monitor.snapshot import decode_snapshot, encode_snapshot

MAX_LIMIT_DOUBLINGS = 10  # to bring a clean stream within the false-alarm budget
MAX_CLEAN_ALARM_FRACTION = 0.05  # of a clean stream's frames
SNAPSHOT_SIGNAL = "invalid snapshot"
SNAPSHOT_CAUSE = "the stored alarm state is invalid"


class Monitor:
    """Decides for each frame whether to trust the model. Create one with `load`, `calibrate` or `calibrate_detector`.

    Args:
        calibration: The statistics of clean input, and the health model.
        latch: Keep an alarm active until `reset`.

    Example:
        >>> detector = Detector("detector.onnx")
        >>> monitor = Monitor.load("detector_calibration.json")
        >>> for frame in read("bags/noon_truck_crossing"):
        ...     reading = monitor.update(detector(frame.image), frame.image, frame.stamp)
        >>> reading.health > 0.8, reading.out_of_calibration
        (True, False)
    """

    def __init__(self, calibration: Calibration, latch: bool = False) -> None:
        self.calibration = calibration
        self._adapter = create_output_adapter(calibration)
        self._has_images = calibration.has_images
        statistics = [*self._adapter.statistics, *(IMAGE_STATISTICS if self._has_images else ())]
        if unmatched_names := {statistic.name for statistic in statistics} ^ calibration.statistics.keys():
            raise InputError(
                f"the calibration and this release differ in the statistic '{min(unmatched_names)}': calibrate again"
            )
        self._statistics = np.empty(len(statistics))
        self._predictor = HealthPredictor(calibration.health) if calibration.health else None
        map_model = calibration.health and calibration.health.health_map
        self._map_network = MapNetwork(map_model) if map_model else None
        if self._map_network:
            self._map_network.validate()
        samples = ReferenceSamples(calibration, allocate_budget(statistics, calibration.settings.channels))
        self._rules = RuleSet(calibration, samples, self._predictor)
        self._state_machine = AlarmStateMachine(
            calibration.settings.clear_after,
            latch,
            FrameClock(calibration.origin).nominal_period_s,
            min_warm_up_s=AVERAGING_WINDOW_S if calibration.health else 0.0,
            requires_images=self._has_images,
        )

        self.restart()
        width, height = calibration.origin.resolution or (2, 2)
        for _ in range(2):  # compile now; the relative estimate uses other kernels from the second frame on
            self.update(self._adapter.create_example(), np.zeros((height, width, 3), np.uint8))
        self.restart()

    @classmethod
    def load(cls, path: str | PathLike[str], *, model_sha256: str | None = None, latch: bool = False) -> "Monitor":
        """Load a file that `sysuq calibrate` or `save` wrote."""
        calibration = Calibration.load(Path(path))
        calibration.origin.check_model(str(path), model_sha256, ())
        return cls(calibration, latch)

    @classmethod
    def calibrate(
        cls,
        probabilities: ArrayLike,
        labels: ArrayLike | None = None,
        error_rate: float = 0.1,
        false_alarm_every: float = 100_000,
        images: Iterable[RgbImage] | None = None,
        clean_stream: ArrayLike | None = None,
        *,
        classes: Sequence[str] = (),
        latch: bool = False,
        **settings: Any,
    ) -> "Monitor":
        """Calibrate for a classifier, from independent samples. Further keywords are those of `MonitorSettings`.

        `clean_stream` holds unlabelled outputs in time order, from which their correlation length is estimated.
        """
        settings |= {"error_rate": error_rate, "false_alarm_every": false_alarm_every}
        context = _create_context(settings, Provenance(classes=tuple(classes)), images)
        rows = validate_probabilities(probabilities)
        true_labels = None if labels is None else validate_labels(labels, rows)
        calibration = calibration_fitting.calibrate_classifier(rows, true_labels, context, is_video=False)
        return cls(calibration if clean_stream is None else fit_to_clean_stream(calibration, clean_stream), latch)

    @classmethod
    def calibrate_detector(
        cls,
        scores: Sequence[ArrayLike],
        labels: Sequence[ArrayLike] | None = None,
        images: Iterable[RgbImage] | None = None,
        *,
        latch: bool = False,
        **settings: Any,
    ) -> "Monitor":
        """Calibrate for a detector, from frames in time order, each with its detections' top scores or class scores.

        A detection's label is its object's class (0 with top scores), or -1 for a false positive. The monitor detects
        only drift: training the health model needs the detector itself, as in `sysuq calibrate`.
        """
        context = _create_context(settings, Provenance(), images)
        return cls(calibration_fitting.calibrate_detector(scores, labels, context), latch)

    def save(self, path: str | PathLike[str], overwrite: bool = False) -> None:
        with stage_output(Path(path), overwrite=overwrite) as staging_path:
            self.calibration.save(staging_path)

    def update(
        self, probabilities: Any, image: RgbImage | ImageSummary | None = None, stamp: float | None = None
    ) -> Reading:
        """Take one frame: the model's outputs, its 8-bit RGB or grey input image, and its time in seconds.

        The outputs are what a `Detector` returns, a detector's scores with a row for each detection, or a classifier's
        probabilities. Unless calibration saw a stream, frames with a stamp count as video and those without as
        independent. Stamped images start with a warm-up. Invalid input raises InputError and changes nothing.
        """
        if stamp is not None and not isfinite(stamp):
            raise InputError(f"stamp is {stamp}: pass the frame's time in seconds")
        is_video = self.has_warm_up and stamp is not None
        health_stream = self._health_stream
        needs_features = health_stream is not None and health_stream.is_due(stamp if is_video else None)
        summary = None if image is None else self._summarise(image, needs_features)
        outputs = self._adapter.convert(probabilities, self._rng, self._statistics)
        if self._has_images:
            self._statistics[-len(IMAGE_STATISTICS) :] = summary.statistics if summary else np.nan
        duration_s = self._clock.advance(stamp)
        state_machine, rules = self._state_machine, self._rules
        frame_index = state_machine.frame_count

        health, feature_vector, health_map, latest_map = NO_HEALTH
        if health_stream and summary and outputs.top_scores is not None:
            if state_machine.is_reference_expired(stamp):
                health_stream.estimator.discard_history()
            health, feature_vector, health_map, latest_map = health_stream.update(
                summary, outputs.top_scores, stamp if is_video else None, duration_s
            )
        is_correlated = self.is_video(stamp is not None)
        faults = rules.check(
            Observation(
                frame_index,
                duration_s,
                is_correlated,
                self._statistics,
                outputs,
                summary,
                feature_vector,
                health,
                latest_map,
            )
        )
        image_check = None if summary is None else ImageCheck(duration_s, rules.frozen_camera.is_repeat)
        status = state_machine.update(stamp, image_check, faults)

        mean_set_size = rules.set_size.mean if rules.set_size else None
        reading = Reading(frame_index, outputs.labels, outputs.set_size, mean_set_size, rules.drift.evidence)
        if health:
            reading.health = health.value if status.is_health_valid else 0.0
        if summary and health_map is not None:
            is_map_valid = not (status.input_fault or any(fault and fault.invalidates_health for fault in faults))
            reading.health_map = health_map if is_map_valid else restore_health_map(np.zeros_like(health_map, np.uint8))
            reading.image_size = summary.resolution
        if status.out_of_calibration:
            reading.out_of_calibration = True
            reading.warming_up = status.warming_up
            reading.evidence = 1.0
            reading.cause = status.cause
            reading.signal = status.signal
            reading.onset = status.onset
        return reading

    def reset(self) -> None:
        """End the alarm, discard the evidence and the health reference, and start a new warm-up."""
        self._state_machine.reset()
        self._rules.reset(self._state_machine.frame_count)
        self._clock = FrameClock(self.calibration.origin)
        model = self.calibration.health
        self._health_stream = HealthStream(self._predictor, model) if self._predictor and model else None

    def restart(self) -> None:
        """Reset to the state after loading: frames count from 0 again, and the random draws repeat."""
        self._state_machine.restart()
        self._rng = np.random.default_rng(self.calibration.settings.seed)
        self.reset()

    def summarise(self, image: RgbImage | ImageSummary) -> ImageSummary:
        """Return the features of `image`, which `update` accepts instead of it."""
        return self._summarise(image, with_health_features=self._predictor is not None)

    def validate_resolution(self, resolution: tuple[int, int]) -> None:
        """Raise InputError if `update` would reject an image of this width and height."""
        expected_resolution = self.calibration.origin.resolution
        if self._has_images and expected_resolution not in (None, resolution):
            raise InputError(
                f"the image is {resolution} and the calibration's were {expected_resolution}: calibrate for this camera"
            )

    def _summarise(self, image: RgbImage | ImageSummary, with_health_features: bool) -> ImageSummary:
        if not isinstance(image, ImageSummary):
            image = summarise_image(image, with_health_features, self._map_network if with_health_features else None)
        self.validate_resolution(image.resolution)
        return image

    def levels(self) -> dict[str, Level]:
        """Return each signal that can raise an alarm, with its value in the last frame and its limits."""
        return self._rules.get_levels()

    def get_status(self) -> AlarmStatus:
        """Return the flag, its cause and its latch as they are now, between frames."""
        return self._state_machine.get_status()

    def set_input_fault(self, fault: InputFault, cause: str | None) -> None:
        """Report a fault that the caller found, such as stale input. A `cause` of None ends it and starts a warm-up."""
        self._state_machine.set_input_fault(fault, cause)

    def export_snapshot(self) -> str:
        """Return the alarm, its latch and the health reference as JSON, for `restore_snapshot` in a later process."""
        health_state = self._health_stream.estimator.export_state() if self._health_stream else None
        alarm_state = self._state_machine.export_state()
        return encode_snapshot(self.calibration_sha256, alarm_state, self._rules.export_state(), health_state)

    def restore_snapshot(self, snapshot: str | bytes) -> str | None:
        """Continue from `snapshot`, as after a gap, and return None.

        An invalid snapshot, or another calibration's, may have held an alarm. So it starts one, and returns why.
        """
        self.reset()
        try:
            state = decode_snapshot(snapshot, self.calibration_sha256)
            self._rules.restore_state(state.rules)
        except (InputError, ValueError) as error:
            self.reset()
            self._state_machine.raise_unknown_alarm(SNAPSHOT_CAUSE, SNAPSHOT_SIGNAL)
            return f"{SNAPSHOT_CAUSE}: {error}"
        self._state_machine.restore_state(state.alarm_state)
        if self._health_stream and state.health:
            self._health_stream.estimator.restore_state(state.health)
        return None

    @property
    def alarm_revision(self) -> int:
        """A counter that changes whenever the alarm in `export_snapshot` does."""
        return self._state_machine.revision

    @cached_property
    def calibration_sha256(self) -> str:
        # Without defaults and the version, so that an upgrade that adds a field keeps the stored alarms.
        content = self.calibration.model_dump_json(exclude={"version"}, exclude_defaults=True)
        return hashlib.sha256(content.encode()).hexdigest()

    @property
    def limits(self) -> ReadingLimits:
        health_model = self.calibration.health
        set_size_limit = self._rules.set_size.limits[self.is_video(True)] if self._rules.set_size else inf
        if health_model is None:
            return ReadingLimits(set_size_limit)
        return ReadingLimits(set_size_limit, health_model.limits.health, health_model.limits.health_map)

    @property
    def latch(self) -> bool:
        return self._state_machine.latch

    @latch.setter
    def latch(self, latch: bool) -> None:
        self._state_machine.latch = latch

    @property
    def has_warm_up(self) -> bool:
        """Set this to False for still images that have stamps."""
        return self._state_machine.has_warm_up

    @has_warm_up.setter
    def has_warm_up(self, has_warm_up: bool) -> None:
        self._state_machine.has_warm_up = has_warm_up

    @property
    def watches_only_images(self) -> bool:
        """Whether outputs without their image can never raise an alarm."""
        channels = self.calibration.settings.channels
        return not ("scores" in channels or ("set_size" in channels and self.calibration.sets))

    def is_video(self, has_stamp: bool) -> bool:
        return has_stamp if self.calibration.block is None else self.calibration.block > 1


def _create_context(
    settings: dict[str, Any], provenance: Provenance, images: Iterable[RgbImage | None] | None
) -> CalibrationContext:
    def iter_summaries() -> Iterator[ImageSummary | None]:
        for image in () if images is None else images:
            yield None if image is None else summarise_image(image, with_appearance=False)

    return CalibrationContext.from_images(
        validate_settings(MonitorSettings, settings, ""), provenance, iter_summaries()
    )


def fit_to_clean_stream(calibration: Calibration, stream: Any) -> Calibration:
    """Return `calibration` with the correlation length of the clean outputs in `stream`, and a limit that they meet."""
    if len(stream) < MIN_FRAME_COUNT:
        raise InputError(f"a clean stream needs {MIN_FRAME_COUNT} frames, not {len(stream)}: record for longer")
    updates: dict[str, Any] = {"clean_frames": len(stream)}
    if calibration.task == "classifier":
        stream = validate_probabilities(stream, calibration.classes)
        table, predicted = compute_classifier_table(stream, np.array(calibration.watched), calibration.floor)
        correlation_length = int(calibration_fitting.compute_sample_spacing(table, predicted).max())
        updates["block"] = max(correlation_length, calibration.block or 1)
    max_alarm_count = len(stream) / calibration.settings.false_alarm_every
    for doubling_count in range(MAX_LIMIT_DOUBLINGS + 1):
        candidate = calibration.model_copy(update=updates | {"limit": calibration.limit * 2**doubling_count})
        # The stream has no images, so health cannot recognise its empty scenes as it does onboard.
        monitor = Monitor(candidate.model_copy(update={"max_silence": None}) if calibration.health else candidate)
        is_alarm = np.array([monitor.update(outputs).is_alarm for outputs in stream], np.int8)
        alarm_count = (np.diff(is_alarm, prepend=0) > 0).sum()
        if alarm_count <= max_alarm_count and is_alarm.mean() < MAX_CLEAN_ALARM_FRACTION:
            return candidate
    raise InputError(
        "the clean stream raises the flag, so it is unlike the calibration samples: add similar samples to them"
    )
