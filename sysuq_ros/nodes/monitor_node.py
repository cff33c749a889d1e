"""monitor_node: scores and images to health, prediction sets and the out-of-calibration flag.

`Monitor` decides every alarm. The node joins scores with their images, reports faults of its inputs to the monitor,
and stores the monitor's snapshot.
"""

import time
from collections import deque
from collections.abc import Iterator
from math import inf
from pathlib import Path
from typing import Any

import numpy as np
from diagnostic_msgs.msg import DiagnosticArray
from pydantic import Field
from std_msgs.msg import Float32
from std_srvs.srv import Trigger
from vision_msgs.msg import Classification

from sysuq_ros.conformal.probabilities import convert_to_distributions
from sysuq_ros.core.arrays import RgbImage
from sysuq_ros.core.box_scaling import BoxScalingSettings
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.settings import Settings
from sysuq_ros.messages.cdr import NS_PER_SECOND, is_same_frame_id
from sysuq_ros.messages.classifications import decode_classification, encode_classification
from sysuq_ros.messages.images import LazyImage
from sysuq_ros.monitor.alarm_state import AlarmStatus, InputFault
from sysuq_ros.monitor.image_features import ImageSummary, summarise_image
from sysuq_ros.monitor.monitor import Monitor
from sysuq_ros.monitor.output_adapters import get_class_order, get_detection_scores
from sysuq_ros.monitor.reading import HealthMap, Reading, quantise_health_map
from sysuq_ros.nodes.provenance_check import ProvenanceCheck
from sysuq_ros.nodes.snapshot_store import SnapshotStore, get_snapshot_path
from sysuq_ros.ros.base_node import BaseNode
from sysuq_ros.ros.conversions import ReadingMessage, encode_reading
from sysuq_ros.ros.diagnostics import ERROR, OK, STALE, WARN, Status
from sysuq_ros.ros.heartbeat import HeartbeatPublisher
from sysuq_ros.ros.lifecycle import ManagedNode
from sysuq_ros.ros.ports import InputPort, OutputPort, StampedMessage
from sysuq_ros.ros.synchronizer import FrameSynchronizer, StampBuffer

IMAGE_TIMEOUT_S = 0.1  # for which scores wait for their image, unless the node is lossless
MAX_BUFFERED_PIXEL_BYTES = 256 << 20  # 3 s of 720p at 30 Hz
RECENT_STAMP_COUNT = 16  # of scores, to recognize an image that arrives after them
SNAPSHOT_PERIOD_S = 1.0
RESET_WRITE_TIMEOUT_S = 0.25  # the heartbeats pause meanwhile, so it is under their timeout


class MonitorNodeSettings(Settings):
    calibration: Path | None = Field(None, description="A file from `sysuq calibrate`.")
    use_images: bool = Field(True, description="Also subscribe to `image`: for health, drift and a frozen camera.")
    latch: bool = Field(False, description="Keep an alarm active, even across restarts, until ~/reset is called.")


class MonitorNode(BaseNode):
    settings_models = (MonitorNodeSettings, BoxScalingSettings)

    def __init__(self, host: ManagedNode) -> None:
        super().__init__(host)
        settings = self.read_settings(MonitorNodeSettings)
        self._monitor = _load_monitor(settings)
        calibration = self._monitor.calibration
        self._class_names = calibration.get_class_names()
        self._limits = self._monitor.limits
        self._requires_images = settings.use_images and calibration.has_images
        self._has_health = settings.use_images and calibration.health is not None
        self._has_map = self._has_health and self._limits.health_map is not None

        self._reading: Reading | None = None
        self._health = 0.0
        # In steady seconds.
        self._updated_at = -inf  # the monitor last accepted a frame
        self._paired_at = -inf  # it last accepted a frame with an image
        self._matched_at = -inf  # an image last had the stamp of some scores, in time or not
        self._recent_stamps_ns = deque[int](maxlen=RECENT_STAMP_COUNT)
        timeout_s = self.common_settings.timeout if self.common_settings.lossless else IMAGE_TIMEOUT_S
        self._synchronizer = FrameSynchronizer[StampedMessage](timeout_s, self._is_image_pending)
        # When a bag loops, the scores of the last images are still to come.
        self._images: StampBuffer[StampedMessage] = self._synchronizer.create_buffer(clears_on_rewind=False)
        self._pixel_stamps_ns: dict[int, None] = {}  # of the buffered images that are still pixels, oldest first

        self._create_outputs()
        self._detections = None
        if calibration.task == "detector":
            from sysuq_ros.ros.detection_ports import DetectionsInput

            self._detections = DetectionsInput(self, self._handle_detections)
            self._scores_port = self._detections.port
        else:
            decoders = {Classification: lambda data: decode_classification(data)[1]}
            self._scores_port = self.subscribe("classification", decoders, self._handle_classification)
        self._image_port: InputPort | None = None
        if settings.use_images:  # even a calibration without images detects a frozen camera
            from sysuq_ros.ros.images import subscribe_image

            self._image_port = subscribe_image(self, "image", self._handle_image, is_required=self._requires_images)
            self.add_timer(IMAGE_TIMEOUT_S / 2, self._process_ready_frames)
        self._provenance = ProvenanceCheck(self, calibration.origin, "the calibration", self._scores_port)
        self.add_service(Trigger, "~/reset", self._handle_reset)

        self._store: SnapshotStore | None = None
        self._restore_error: str | None = None
        if not (self.common_settings.lossless or self.uses_sim_time):  # a replay starts fresh, and stores nothing
            self._open_store()
        self._saved_revision = self._monitor.alarm_revision

    def on_activate(self) -> None:
        if self._updated_at > -inf:
            # Resume as after a restart of the process: an alarm stands, and the inactive time is no input fault.
            snapshot = self._monitor.export_snapshot()
            self._monitor.restart()
            self._monitor.restore_snapshot(snapshot)
        self._reading = None
        self._health = 0.0
        self._updated_at = self._paired_at = self._matched_at = -inf
        self._recent_stamps_ns.clear()
        self._synchronizer.clear()
        self._pixel_stamps_ns.clear()

    def on_deactivate(self) -> None:
        self._save_snapshot()

    def close(self) -> None:
        if self._store:
            self._store.close()

    def get_statuses(self) -> Iterator[Status]:
        yield from super().get_statuses()
        if self._detections:
            yield from self._detections.get_statuses()
        yield self._provenance.get_status()
        yield self._get_alarm_status()
        if self._store:
            yield self._get_store_status(self._store)

    def _create_outputs(self) -> None:
        if self._monitor.calibration.sets:
            self._set_size_output = OutputPort(
                self, "set_size", Float32, lambda message: Float32(data=float(message.value))
            )
            self._set_output = OutputPort(
                self, "prediction_set", Classification, lambda message: encode_classification(*message)
            )
        if self._has_map:
            from sysuq_ros.ros.images import create_image_output

            self._map_output = create_image_output(self, "health_map")
        self._reading_output = OutputPort(self, "reading", DiagnosticArray, encode_reading)
        self._heartbeats = [HeartbeatPublisher(self, "out_of_calibration", self._get_flag)]
        if self._has_health:
            self._heartbeats.append(HeartbeatPublisher(self, "health", self._get_health, Float32, fail_safe=0.0))

    def _handle_image(self, message: StampedMessage) -> None:
        pixels = message.value.decode()
        if self._has_map:  # only the frame's turn tells whether it needs the backbone
            self._images.add(message.stamp_ns, message._replace(value=pixels))
            self._pixel_stamps_ns[message.stamp_ns] = None
            self._release_pixels(max(MAX_BUFFERED_PIXEL_BYTES // pixels.nbytes, RECENT_STAMP_COUNT))
        else:
            self._images.add(message.stamp_ns, message._replace(value=summarise_image(pixels, self._has_health)))
        if message.stamp_ns in self._recent_stamps_ns:
            self._matched_at = time.monotonic()
        self._process_ready_frames()

    def _release_pixels(self, max_image_count: int) -> None:
        """Drop the oldest images that hold pixels. A lossless node keeps their summaries, as their scores will come."""
        while len(self._pixel_stamps_ns) > max_image_count:
            del self._pixel_stamps_ns[stamp_ns := next(iter(self._pixel_stamps_ns))]
            if (image := self._images.pop(stamp_ns)) and self.common_settings.lossless:
                self._images.add(stamp_ns, image._replace(value=self._monitor.summarise(image.value)))

    def _handle_detections(self, message: StampedMessage, has_non_finite_box: bool) -> None:
        self._provenance.check_detections(message.value)
        self._add_scores(message._replace(value=get_detection_scores(self._monitor.calibration, message.value)))

    def _handle_classification(self, message: StampedMessage) -> None:
        order = get_class_order(self._monitor.calibration, list(message.value))
        self._add_scores(message._replace(value=np.array(list(message.value.values()))[order]))

    def _add_scores(self, scores: StampedMessage) -> None:
        now = time.monotonic()
        self._recent_stamps_ns.append(scores.stamp_ns)
        if scores.stamp_ns in self._images:
            self._matched_at = now
        self._synchronizer.add_frame(scores, now)
        self._process_ready_frames()

    def _is_image_pending(self, scores: StampedMessage) -> bool:
        """An optional camera is waited for only while its stamps match the scores', and on the first live frame."""
        if self._image_port is None or scores.stamp_ns in self._images:
            return False
        is_first_live_frame = self._updated_at == -inf and not self.common_settings.lossless
        return self._requires_images or is_first_live_frame or self.is_fresh(self._matched_at)

    def _process_ready_frames(self) -> None:
        for scores in self._synchronizer.pop_ready_frames(time.monotonic()):
            try:
                self._process_frame(scores)
            except Exception as error:  # a node outlives any message
                self._scores_port.reject(error)

    def _process_frame(self, scores: StampedMessage) -> None:
        image = self._pop_image(scores)
        if image is None and self._requires_images:
            self._scores_port.discarded_counts["without an image"] += 1
        self._reading = reading = self._update_monitor(scores, image)
        if self._has_health and reading.health is None and reading.out_of_calibration:
            reading.health = 0.0  # without an image, as on the `health` topic
        if reading.health is not None:
            self._health = reading.health
        for heartbeat in self._heartbeats:
            heartbeat.publish_if_changed()
        if self._monitor.calibration.sets:
            self._publish_prediction_set(scores, reading)
        self._reading_output.publish(scores._replace(value=ReadingMessage(reading, self._limits)))
        if reading.health_map is not None:
            self._map_output.publish(scores._replace(value=_wrap_health_map(reading.health_map)))

    def _pop_image(self, scores: StampedMessage) -> RgbImage | ImageSummary | None:
        """Return the image with the stamp of `scores`. Raise InputError if it is from another camera."""
        image = self._images.pop(scores.stamp_ns)
        if image is None:
            return None
        if scores.stamp_ns in self._pixel_stamps_ns:  # the detector has skipped any earlier ones
            self._release_pixels(len(self._pixel_stamps_ns) - 1 - list(self._pixel_stamps_ns).index(scores.stamp_ns))
        if not is_same_frame_id(image.frame_id, scores.frame_id):
            raise InputError(
                f"the scores are in the frame '{scores.frame_id}' and the images in '{image.frame_id}': "
                "remap `image` to the model's camera"
            )
        value: RgbImage | ImageSummary = image.value
        size = value.resolution if isinstance(value, ImageSummary) else (value.shape[1], value.shape[0])
        self._monitor.validate_resolution(size)
        return value

    def _update_monitor(self, scores: StampedMessage, image: RgbImage | ImageSummary | None) -> Reading:
        """End the input faults that this frame disproves, then pass it on. A rejected frame disproves none."""
        previous_times = self._updated_at, self._paired_at
        self._updated_at = time.monotonic()
        if image is not None:
            self._paired_at = self._updated_at
        self._report_input_faults()
        try:
            return self._monitor.update(scores.value, image, scores.stamp_ns / NS_PER_SECOND)
        except Exception:
            self._updated_at, self._paired_at = previous_times
            raise

    def _publish_prediction_set(self, scores: StampedMessage, reading: Reading) -> None:
        calibration = self._monitor.calibration
        probabilities = scores.value
        if calibration.task == "detector" and len(probabilities):  # the set is that of the best detection
            distributions = convert_to_distributions(probabilities, calibration.classes - 1)
            probabilities = distributions[distributions[:, -1].argmin()]
        members = {self._class_names[label]: float(probabilities[label]) for label in reading.labels}
        self._set_size_output.publish(scores._replace(value=reading.set_size))
        self._set_output.publish(scores._replace(value=members))

    def _report_input_faults(self) -> None:
        monitor = self._monitor
        monitor.set_input_fault(InputFault.MODEL_MISMATCH, self._provenance.mismatch_cause)
        stale_cause = self._get_stale_cause()
        if not self.common_settings.lossless:
            monitor.set_input_fault(InputFault.STALE_INPUT, stale_cause)
        if self._image_port and self._requires_images and not stale_cause:
            # Measured at the last frame, so that a stall of both inputs is not also reported as missing images.
            has_images = self._updated_at - self._paired_at <= self.common_settings.timeout
            cause = None if has_images else f"no image on {self._image_port.topic} has the scores' stamp"
            monitor.set_input_fault(InputFault.MISSING_IMAGES, cause)

    def _get_stale_cause(self) -> str | None:
        return None if self.is_fresh(self._updated_at) else f"nothing usable on {self._scores_port.topic}"

    def _poll_monitor(self) -> AlarmStatus:
        """Return the monitor's status for the present state of the inputs, and store any change of its alarm."""
        self._report_input_faults()
        if self._monitor.alarm_revision != self._saved_revision:
            self._save_snapshot()
        status = self._monitor.get_status()
        if self.common_settings.lossless and (cause := self._get_stale_cause()):
            # A pause of a replay is not in the recording. It raises the flag, but must not change later readings.
            if not status.is_alarm:
                status = status._replace(cause=cause, input_fault=InputFault.STALE_INPUT, warming_up=False)
            return status._replace(out_of_calibration=True, is_health_valid=False)
        return status

    def _get_flag(self) -> bool:
        return self._poll_monitor().out_of_calibration

    def _get_health(self) -> float:
        return self._health if self._poll_monitor().is_health_valid else 0.0

    def _get_alarm_status(self) -> Status:
        status = self._poll_monitor()
        cause = status.cause or ""
        values: dict[str, Any] = {"latched": True} if status.is_latched else {}
        if status.input_fault:
            return Status("alarm", ERROR if status.input_fault is InputFault.MODEL_MISMATCH else STALE, cause, values)
        if status.warming_up:
            return Status("alarm", WARN, cause)
        if reading := self._reading:
            values["evidence"] = f"{reading.evidence:.3g}"
            for key, value in (("health", reading.health), ("mean set size", reading.mean_set_size)):
                if value is not None:
                    values[key] = f"{value:.3f}"
            if status.onset is not None:
                values["began (frames ago)"] = reading.frame - status.onset
        if status.is_alarm:
            return Status("alarm", ERROR, f"out of calibration: {cause}", values | {"cause": cause})
        return Status("alarm", OK, "no sign of being out of calibration", values)

    def _open_store(self) -> None:
        self._store = SnapshotStore(get_snapshot_path(self.full_name, self._monitor.calibration_sha256))
        if (snapshot := self._store.load()) is not None:
            self._restore_error = self._monitor.restore_snapshot(snapshot)
        self.add_timer(SNAPSHOT_PERIOD_S, self._save_snapshot)

    def _save_snapshot(self) -> None:
        self._saved_revision = self._monitor.alarm_revision
        if self._store:
            self._store.save(self._monitor.export_snapshot())

    def _get_store_status(self, store: SnapshotStore) -> Status:
        values = {"path": store.path}
        if error_message := store.error_message:
            summary = f"{error_message}, so an alarm would not survive a restart: set ROS_HOME to a writable directory"
            return Status("state file", WARN, summary, values)
        if self._restore_error and self._monitor.get_status().is_alarm:
            summary = f"{self._restore_error} ({store.path}): check the camera, then call ~/reset"
            return Status("state file", WARN, summary, values)
        self._restore_error = None
        return Status("state file", OK, "the alarm state is stored", values)

    def _handle_reset(self, _: Any, response: Any) -> Any:
        self._monitor.reset()
        self._reading = None
        self._health = 0.0
        self._restore_error = None
        self._save_snapshot()
        response.success = True
        response.message = "the alarm and its reference are cleared; the flag falls after the warm-up"
        if self._store:
            if not self._store.flush(RESET_WRITE_TIMEOUT_S):
                response.message += f"; {self._store.path} is still being written"
            elif error_message := self._store.error_message:
                response.message += f"; {error_message}, so a restart can restore an earlier alarm"
        return response


def _wrap_health_map(health_map: HealthMap) -> LazyImage:
    """Return a mono8 image, which is converted only if the topic has a subscriber."""
    return LazyImage(lambda: np.dstack([quantise_health_map(health_map)] * 3), encoding="mono8")


def _load_monitor(settings: MonitorNodeSettings) -> Monitor:
    if settings.calibration is None:
        raise InputError("monitor: no calibration was given: set `calibration` to a file from `sysuq calibrate`")
    monitor = Monitor.load(settings.calibration, latch=settings.latch)
    if monitor.watches_only_images and not settings.use_images:
        raise InputError(
            "monitor: the calibration watches only images, so with use_images=false nothing could raise the flag: "
            "set use_images, or calibrate with the scores channel"
        )
    return monitor
