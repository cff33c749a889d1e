"""recorder_node: writes the messages before and after each alarm to an MCAP file."""

import time
from collections.abc import Iterator
from functools import partial
from math import inf
from pathlib import Path
from typing import Any

from diagnostic_msgs.msg import DiagnosticArray
from geometry_msgs.msg import PolygonStamped
from pydantic import Field
from sensor_msgs.msg import CameraInfo, CompressedImage, Image
from std_srvs.srv import Trigger
from vision_msgs.msg import Classification, Detection2DArray

from sysuq_ros.core.settings import Settings
from sysuq_ros.messages.mcap_writer import get_message_definition
from sysuq_ros.monitor.reading import Reading
from sysuq_ros.nodes.event_recorder import (
    FILE_OVERHEAD_BYTES,
    MEGABYTE,
    EventRecorder,
    OutputDirectory,
    RecordedMessage,
)
from sysuq_ros.ros.base_node import BaseNode
from sysuq_ros.ros.conversions import decode_advisory, decode_reading
from sysuq_ros.ros.detection_ports import DETECTION_MESSAGE_TYPES
from sysuq_ros.ros.diagnostics import ERROR, OK, RECENT_WINDOW_S, WARN, Status
from sysuq_ros.ros.heartbeat import HEARTBEAT_PERIOD_S, HeartbeatSubscriber
from sysuq_ros.ros.lifecycle import ManagedNode
from sysuq_ros.ros.ports import StampedMessage
from sysuq_ros.ros.subscription import get_type_name
from sysuq_ros.tracking.advisory import Advisory, AdvisoryState

# The files use these names regardless of remapping, so that every command finds its topics.
MESSAGE_TYPES_BY_TOPIC = {
    "image": (Image, CompressedImage),
    "camera_info": (CameraInfo,),
    "detections": DETECTION_MESSAGE_TYPES,
    "classification": (Classification,),
    "ground_truth": (Detection2DArray,),  # from a simulator
    "runway": (PolygonStamped,),
    "tracks": (Detection2DArray,),
    "reading": (DiagnosticArray,),
    "health_map": (Image,),
    "advisory": (DiagnosticArray,),
}


class RecorderSettings(Settings):
    folder: Path = Field(Path("~/sysuq-recordings"), description="The output directory of the MCAP files.")
    before: float = Field(10.0, ge=0, le=3600, description="Seconds to record before a file's first trigger.")
    after: float = Field(5.0, ge=0, le=3600, description="Seconds to record after a file's last trigger.")
    max_memory_mb: int = Field(512, ge=1, description="The size of the message buffer. It can shorten `before`.")
    max_disk_mb: int = Field(10_000, ge=1, description="The total size of the recordings in `folder`.")
    delete_oldest: bool = Field(False, description="At `max_disk_mb`, delete the oldest files instead of stopping.")
    on_incursion: bool = Field(False, description="Also record when a zone becomes occupied.")


class RecorderNode(BaseNode):
    settings_models = (RecorderSettings,)

    def __init__(self, host: ManagedNode) -> None:
        super().__init__(host)
        self._settings = settings = self.read_settings(RecorderSettings)
        self._directory = OutputDirectory(settings.folder, settings.max_disk_mb * MEGABYTE, settings.delete_oldest)
        self._reading: Reading | None = None
        self._is_armed = self._is_alarm_active = self._is_occupied = False
        self._reported_lost_count = 0
        # In steady seconds. The flag is explained while it is false, and by each warm-up reading.
        self._reading_received_at = self._flag_explained_at = self._message_lost_at = -inf
        for topic, message_types in MESSAGE_TYPES_BY_TOPIC.items():
            decoders = {}
            for message_type in message_types:
                decoders[message_type] = partial(self._create_message, topic, message_type)
                get_message_definition(get_type_name(message_type))  # cache it before a file needs it
            # Invalid input is what a recording must show, so nothing is validated.
            self.subscribe(
                topic, decoders, self._handle_message, is_required=topic == "image", validate=False, serialized=True
            )
        self._flag = HeartbeatSubscriber(self, "out_of_calibration", on_message=self._check_alarm)
        self.add_timer(HEARTBEAT_PERIOD_S, self._check_alarm)
        self.add_service(Trigger, "~/save", self._handle_save)
        self._recorder = EventRecorder(
            self._directory, settings.before, settings.after, settings.max_memory_mb * MEGABYTE, time.monotonic
        )

    def on_activate(self) -> None:
        self._reading = None
        self._is_armed = self._is_alarm_active = self._is_occupied = False
        self._reading_received_at = self._flag_explained_at = -inf

    def close(self) -> None:
        self._recorder.close()

    def get_statuses(self) -> Iterator[Status]:
        yield from super().get_statuses()
        recorder = self._recorder
        if recorder.lost_message_count > self._reported_lost_count:
            self._reported_lost_count = recorder.lost_message_count
            self._message_lost_at = time.monotonic()
        path = self._directory.path
        if space_error := self._get_space_error():
            level, summary = ERROR, space_error
        elif recorder.error_message:
            level, summary = ERROR, f"the last file in {path} is truncated or missing: {recorder.error_message}"
        elif time.monotonic() - self._message_lost_at < RECENT_WINDOW_S:
            level = WARN
            summary = f"messages were lost: use a faster disk, or raise max_memory_mb={self._settings.max_memory_mb}"
        else:
            level, summary = OK, f"{'writing' if recorder.is_recording else 'ready to write'} to {path}"
        values = {
            "seconds in memory": f"{recorder.buffered_duration_s:.1f}",
            "memory (MB)": f"{recorder.buffered_bytes / MEGABYTE:.1f}",
            "files written": recorder.file_count,
            "last file": recorder.last_path or "",
            "messages lost": recorder.lost_message_count,
        }
        yield Status("files", level, summary, values)

    def _create_message(self, topic: str, message_type: type, data: bytes) -> RecordedMessage:
        recorded_topic = f"/{topic}/compressed" if message_type is CompressedImage else f"/{topic}"
        return RecordedMessage(recorded_topic, get_type_name(message_type), data, self.get_time_ns())

    def _handle_message(self, stamped_message: StampedMessage) -> None:
        message = stamped_message.value
        self._recorder.add_message(message)
        if message.topic == "/reading":
            self._handle_reading(decode_reading(message.data).reading)
        elif message.topic == "/advisory" and self._settings.on_incursion:
            self._handle_advisory(decode_advisory(message.data).advisory)

    def _handle_reading(self, reading: Reading) -> None:
        self._check_alarm()  # this reading may end a stall that began after the last check
        self._reading = reading
        self._reading_received_at = time.monotonic()
        if reading.warming_up:
            self._flag_explained_at = self._reading_received_at
        self._check_alarm()

    def _handle_advisory(self, advisory: Advisory) -> None:
        was_occupied = self._is_occupied
        self._is_occupied = advisory.state is AdvisoryState.OCCUPIED
        if self._is_occupied and not was_occupied:
            self._trigger_recording("incursion", advisory.cause)

    def _check_alarm(self) -> None:
        """Trigger a recording at the start of each alarm."""
        flag = self._flag.value
        if flag is False:
            self._flag_explained_at = time.monotonic()
        # The flag is true at every start, so it counts only once the monitor has processed a frame.
        self._is_armed |= flag is False or (flag is True and self._reading is not None)
        cause = self._get_alarm_cause(flag)
        if cause and not self._is_alarm_active:
            self._trigger_recording("alarm", cause)
        self._is_alarm_active = cause is not None

    def _get_alarm_cause(self, flag: bool | None) -> str | None:
        reading = self._reading
        if reading and reading.is_alarm:
            return reading.cause or "out_of_calibration is true"
        if not self._is_armed or flag is False:
            return None
        if flag is None:
            return "the monitor is silent"
        if reading is None or not self.is_fresh(self._reading_received_at):
            return "out_of_calibration is true, and the monitor publishes no readings"
        # At both ends of a warm-up, the flag and the reading arrive in any order. Allow `timeout` for them to agree.
        return None if self.is_fresh(self._flag_explained_at) else "out_of_calibration is true"

    def _trigger_recording(self, trigger_name: str, cause: str) -> None:
        label = "_".join([*filter(None, self.namespace.split("/")), trigger_name])
        self._recorder.trigger(label, cause)

    def _handle_save(self, _: Any, response: Any) -> Any:
        space_error = self._get_space_error()
        response.success = space_error is None
        response.message = space_error or f"writing to {self._directory.path}, for {self._settings.after:g} s more"
        self._trigger_recording("request", "~/save was called")
        return response

    def _get_space_error(self) -> str | None:
        """Return why no file could be written now, or None."""
        try:
            self._directory.check_space(FILE_OVERHEAD_BYTES)
        except OSError as error:
            return f"cannot write to {self._directory.path}: {error.strerror}"
        return None
