"""Statuses on /diagnostics, as REP 107 defines them."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue

from sysuq_ros.messages.cdr import NS_PER_SECOND

if TYPE_CHECKING:
    from sysuq_ros.ros.ports import StampedMessage

OK, WARN, ERROR, STALE = DiagnosticStatus.OK, DiagnosticStatus.WARN, DiagnosticStatus.ERROR, DiagnosticStatus.STALE
DIAGNOSTICS_TOPIC = "/diagnostics"
DIAGNOSTICS_PERIOD_S = float(os.environ.get("SYSUQ_DIAGNOSTICS_PERIOD") or 1.0)  # the tests shorten it
RECENT_WINDOW_S = 5.0  # rates are averaged over this time, and a rejected message is reported for as long


class Status(NamedTuple):
    part: str
    level: bytes
    summary: str
    values: Mapping[str, Any] = {}

    def to_message(self, node_name: str) -> DiagnosticStatus:
        return DiagnosticStatus(
            level=self.level,
            name=f"{node_name}: {self.part}",
            message=self.summary,
            hardware_id=node_name,
            values=[KeyValue(key=key, value=str(value)) for key, value in self.values.items()],
        )

    def to_array(self, node_name: str, message: "StampedMessage") -> DiagnosticArray:
        """Return an array of this status alone, with the stamp and frame id of `message`."""
        array = DiagnosticArray(status=[self.to_message(node_name)])
        array.header.stamp.sec, array.header.stamp.nanosec = divmod(message.stamp_ns, NS_PER_SECOND)
        array.header.frame_id = message.frame_id
        return array


class DiagnosticsReporter:
    """Publishes a node's statuses, and logs each change of level."""

    def __init__(self, node: Any, publisher: Any) -> None:
        self._node = node
        self._publisher = publisher
        self._level_by_part: dict[str, bytes] = {}

    def publish(self, lifecycle_status: Status, statuses: Sequence[Status]) -> None:
        """Publish all statuses. `lifecycle_status` is not logged, since every start would log a warning."""
        node_name = self._node.get_fully_qualified_name().lstrip("/")
        report = DiagnosticArray(status=[status.to_message(node_name) for status in (lifecycle_status, *statuses)])
        report.header.stamp = self._node.get_clock().now().to_msg()
        self._publisher.publish(report)
        for status in statuses:
            if self._level_by_part.get(status.part, OK) != status.level:
                # rclpy requires a fixed severity at each call site.
                if status.level == OK:
                    self._node.get_logger().info(status.summary)
                else:
                    self._node.get_logger().warning(status.summary)
            self._level_by_part[status.part] = status.level
