"""The tracker node's advisory: joins each frame with its outlines and reading, and publishes each zone's result."""

import time
from collections.abc import Iterator, Mapping
from typing import Any

from diagnostic_msgs.msg import DiagnosticArray
from std_msgs.msg import Bool

from sysuq_ros.nodes.camera_source import CameraSource
from sysuq_ros.nodes.live_zone import TrackedFrame
from sysuq_ros.nodes.monitor_client import MonitorClient
from sysuq_ros.nodes.zone_set import ZoneSet
from sysuq_ros.ros.base_node import BaseNode
from sysuq_ros.ros.conversions import AdvisoryMessage, encode_advisory, get_advisory_status
from sysuq_ros.ros.diagnostics import Status
from sysuq_ros.ros.heartbeat import HEARTBEAT_PERIOD_S
from sysuq_ros.ros.ports import InputPort, OutputPort, StampedMessage
from sysuq_ros.ros.synchronizer import FrameSynchronizer
from sysuq_ros.ros.topics import TopicPublisher
from sysuq_ros.tracking.advisory import NO_BOXES, Advisory, AdvisoryState, ZoneAdvisory
from sysuq_ros.tracking.box_margins import BoxMargins

READING_TIMEOUT_S = 0.2  # for which a frame waits for its reading, unless the node is lossless
CLEAR, UNKNOWN = AdvisoryState.CLEAR, AdvisoryState.UNKNOWN


class AdvisoryPublisher:
    """Publishes `advisory`, `incursion` and each zone's flag. Call `configure_zones` before the node is active."""

    def __init__(
        self,
        node: BaseNode,
        detections_port: InputPort,
        monitor: MonitorClient | None,
        margins: BoxMargins | None,
        camera_source: CameraSource | None,
    ) -> None:
        self.zone_set = ZoneSet(node, margins, camera_source, self._handle_outline)
        self._node = node
        self._detections_port = detections_port
        self._shared_ports = [detections_port, *([monitor.port] if monitor else [])]  # every zone depends on them
        self._monitor = monitor
        self._is_lossless = node.common_settings.lossless
        self._timeout_s = node.common_settings.timeout
        self._synchronizer = FrameSynchronizer[TrackedFrame](
            self._timeout_s if self._is_lossless else READING_TIMEOUT_S, self._is_incomplete
        )
        self._last_frame: TrackedFrame | None = None
        self._last_message: StampedMessage | None = None  # that of `_last_frame`, until the zones change
        self._last_rejected_count = 0  # of `_shared_ports`, at the last frame
        self._published_value: AdvisoryMessage | None = None
        self._output = OutputPort(node, "advisory", DiagnosticArray, encode_advisory)
        self._flag = node.host.acquire_heartbeat("incursion", Bool, True)
        node.add_heartbeat_callback(lambda: self._publish_flags(self.get_current_message().value, repeats=True))
        node.add_timer(HEARTBEAT_PERIOD_S, self._publish_periodically)
        node.add_reset_callback(self._reset)

    def configure_zones(self, new_values: Mapping[str, Any], tracked_classes: tuple[str, ...]) -> None:
        """Apply the zones' parameters, as `ZoneSet.configure` does, and publish a change at once."""
        self.zone_set.configure(new_values, tracked_classes)
        self._last_message = None
        if self._node.is_active:
            self.update()

    def add_frame(self, frame: TrackedFrame) -> None:
        self._synchronizer.add_frame(frame, frame.arrived_at)
        self.update()

    def update(self) -> None:
        """Publish the advisory of each frame that is ready, and then any change since the last one."""
        if self.zone_set.has_new_runway:
            self.zone_set.add_runway()
            self._last_message = None
        message = None
        for frame in self._synchronizer.pop_ready_frames(time.monotonic()):
            self._process_frame(frame)
            message = self.get_current_message(ignores_age=self._is_lossless)  # a replay omits no frame
            self._publish(message)
        if message and not self._is_lossless:
            return
        message = self.get_current_message()
        if not message.value.has_same_states(self._published_value):
            self._publish(message)

    def get_statuses(self) -> Iterator[Status]:
        """Yield the status of all zones together, and then each zone's."""
        message = self.get_current_message().value
        status = get_advisory_status(message.advisory)
        if hint := self.zone_set.get_setup_hint():
            status = status._replace(summary=f"{status.summary}; {hint}")
        yield status
        for result in () if message.is_runway_only else message.zones:
            status, zone = get_advisory_status(result.advisory, result.name), self.zone_set.zones[result.name]
            status = status._replace(summary=f"{zone.name} is {status.summary}")  # the log has only the summary
            if zone.source.camera and zone.ground_polygon is not None:
                fraction = zone.source.camera.compute_visible_fraction(zone.ground_polygon)
                status = status._replace(values={**status.values, "fraction in view": f"{fraction:.2f}"})
            yield status

    def get_current_message(self, ignores_age: bool = False) -> StampedMessage:
        """Return the last frame's advisories. One that no longer holds is unknown, and the stamp is then now."""
        zones, frame = self.zone_set.zones, self._last_frame
        if frame is None or not (ignores_age or self._node.is_fresh(frame.arrived_at)):
            port = self._detections_port
            advisory = Advisory(UNKNOWN, port.error_message if port.is_rejecting else f"nothing fresh on {port.topic}")
            return self._create_present_message([ZoneAdvisory(name, advisory) for name in zones])
        message, results = self._last_message, []
        for zone in zones.values():
            result = zone.result
            if result.advisory.state is CLEAR and (cause := zone.get_rejection_cause() or self._get_shared_cause()):
                message, result = None, ZoneAdvisory(zone.name, Advisory(UNKNOWN, cause))
            results.append(result)
        return message or self._create_present_message(results)

    def _handle_outline(self) -> None:
        if self._synchronizer.has_frames or self.zone_set.has_new_runway:  # otherwise it changes nothing yet
            self.update()

    def _reset(self) -> None:
        self._synchronizer.clear()
        self._last_frame = self._last_message = self._published_value = None

    def _is_incomplete(self, frame: TrackedFrame) -> bool:
        if self._is_lossless and self.zone_set.is_outline_pending(frame.stamp_ns):
            return True
        if self._monitor is None or not self._monitor.is_reading_pending(frame.stamp_ns):
            return False
        # A live frame in which a zone cannot read clear is published at once, and so are those before it.
        newest_frame = self._synchronizer.newest_frame
        return self._is_lossless or all(zone.can_be_clear(newest_frame) for zone in self.zone_set.zones.values())

    def _process_frame(self, frame: TrackedFrame) -> None:
        zones = self.zone_set.zones.values()
        has_stalled = self._last_frame and frame.arrived_at - self._last_frame.arrived_at > self._timeout_s
        rejected_count = self._count_rejected_messages()
        # A rejected message may have contained the object.
        if rejected_count > self._last_rejected_count or (has_stalled and not self._is_lossless):
            for zone in zones:
                zone.state_machine.restart_warm_up()
        self._last_rejected_count = rejected_count

        monitor_cause, degraded_cells = (
            self._monitor.assess_frame(frame.stamp_ns) if self._monitor else (None, NO_BOXES)
        )
        results = [zone.process_frame(frame, monitor_cause, degraded_cells) for zone in zones]
        self._last_frame = frame
        self._last_message = StampedMessage(frame.stamp_ns, frame.frame_id, AdvisoryMessage.from_zones(results))

    def _get_shared_cause(self) -> str | None:
        """Return why no zone can still be clear since the last frame."""
        if self._count_rejected_messages() > self._last_rejected_count:
            return max(self._shared_ports, key=lambda port: port.rejected_at).error_message
        return self._monitor.get_current_cause() if self._monitor else None

    def _count_rejected_messages(self) -> int:
        return sum(port.rejected_count for port in self._shared_ports)

    def _create_present_message(self, results: list[ZoneAdvisory]) -> StampedMessage:
        return StampedMessage(self._node.get_time_ns(), "", AdvisoryMessage.from_zones(results))

    def _publish_periodically(self) -> None:
        self.update()
        self._publish(self.get_current_message())

    def _publish(self, message: StampedMessage) -> None:
        self._published_value = message.value
        self._output.publish(message)
        if self._node.is_active:
            self._publish_flags(message.value, repeats=False)

    def _publish_flags(self, message: AdvisoryMessage, repeats: bool) -> None:
        """Publish each flag that has changed, or with `repeats` all of them."""
        _publish_flag(self._flag, message.advisory, repeats)
        for zone in message.zones:
            _publish_flag(self.zone_set.flags[zone.name], zone.advisory, repeats)


def _publish_flag(flag: TopicPublisher, advisory: Advisory, repeats: bool) -> None:
    value = advisory.state is not CLEAR
    if repeats or value != flag.retained_message:
        flag.publish(value)
