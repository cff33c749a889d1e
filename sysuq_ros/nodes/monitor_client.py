"""The tracker node's view of the monitor, which may run in this process or another."""

import time
from collections.abc import Callable
from math import inf

from diagnostic_msgs.msg import DiagnosticArray
from std_msgs.msg import Float32

from sysuq_ros.core.arrays import FloatArray
from sysuq_ros.ros.base_node import BaseNode
from sysuq_ros.ros.conversions import ReadingMessage, decode_reading
from sysuq_ros.ros.heartbeat import HEARTBEAT_TIMEOUT_S, HeartbeatSubscriber
from sysuq_ros.ros.ports import StampedMessage
from sysuq_ros.ros.synchronizer import StampBuffer
from sysuq_ros.tracking.advisory import NO_BOXES, find_degraded_cells, format_monitor_cause


class MonitorClient:
    """Subscribes to the monitor's flag, health and readings.

    Args:
        node: The tracker node.
        is_required: Whether a monitor that has never published counts as dead.
        on_update: Called after each flag and each reading.
    """

    def __init__(self, node: BaseNode, is_required: bool, on_update: Callable[[], None]) -> None:
        self.image_size: tuple[int, int] | None = None  # from the latest reading that has one
        self._is_required = is_required
        self._is_lossless = node.common_settings.lossless
        self._on_update = on_update
        self._readings = StampBuffer[ReadingMessage]()
        self._flag_raised_at = -inf  # steady seconds
        self._flag = HeartbeatSubscriber(node, "out_of_calibration", on_message=self._handle_flag)
        self._health = HeartbeatSubscriber(node, "health", Float32)
        self.port = node.subscribe(
            "reading", {DiagnosticArray: decode_reading}, self._handle_reading, is_required=False
        )
        node.add_reset_callback(self._readings.clear)

    def is_reading_pending(self, stamp_ns: int) -> bool:
        """Return whether the reading of the frame at `stamp_ns` can still arrive."""
        return self._flag.value is not None and not self._readings.has_reached(stamp_ns)

    def assess_frame(self, stamp_ns: int) -> tuple[str | None, FloatArray]:
        """Return why no zone can read clear in the frame at `stamp_ns`, and the cells in which the detector is blind.

        Without the frame's reading, the cause is from the flag, and the cells are those of the previous reading. In a
        replay the flag belongs to another frame, so a reading that timed out is a cause itself.
        """
        if message := self._readings.get(stamp_ns):
            cause = format_monitor_cause(message.reading.cause) if message.reading.out_of_calibration else None
        elif self._is_lossless and self.is_reading_pending(stamp_ns):
            return "the monitor's reading did not arrive within `timeout`", NO_BOXES
        else:
            cause = format_monitor_cause(None) if self._flag.value else self._get_unavailable_cause()
            message = self._readings.get_latest(stamp_ns)
        if message is None:
            return cause, NO_BOXES
        reading, limits = message
        return cause, find_degraded_cells(reading.health_map, reading.image_size, limits.health_map)

    def get_current_cause(self) -> str | None:
        """Return why the advisory cannot be clear now, between frames."""
        # Any recent true counts, so that a second, nominal monitor cannot mask an alarm.
        is_raised = time.monotonic() - self._flag_raised_at <= HEARTBEAT_TIMEOUT_S
        if is_raised and not self._is_lossless:  # in a replay, the flag belongs to another frame
            return format_monitor_cause(None)
        return self._get_unavailable_cause()

    def get_health(self) -> float:
        """Return the health. It is 1 without a monitor, and follows the flag if the monitor estimates none."""
        if self._get_unavailable_cause():
            return 0.0
        if self._health.has_publisher:
            health = self._health.value
            return health if health is not None and 0 <= health <= 1 else 0.0
        return 0.0 if self._flag.value else 1.0

    def _get_unavailable_cause(self) -> str | None:
        if self.port.is_rejecting:
            return self.port.error_message
        if self._flag.value is None and (self._is_required or self._flag.has_publisher):
            return f"the monitor is silent on {self._flag.topic}"
        return None

    def _handle_flag(self) -> None:
        if self._flag.value:
            self._flag_raised_at = time.monotonic()
        self._on_update()

    def _handle_reading(self, message: StampedMessage) -> None:
        self._readings.add(message.stamp_ns, message.value)
        self.image_size = message.value.reading.image_size or self.image_size
        self._on_update()
