"""Values that are published on change and at 10 Hz, so that a subscriber can detect a dead publisher."""

import time
from collections.abc import Callable
from math import inf
from typing import Any

from rclpy.serialization import deserialize_message
from std_msgs.msg import Bool

from sysuq_ros.ros.base_node import BaseNode
from sysuq_ros.ros.lifecycle import HEARTBEAT_PERIOD_S as HEARTBEAT_PERIOD_S
from sysuq_ros.ros.subscription import ReceivedMessage

HEARTBEAT_TIMEOUT_S = 0.5  # without a message, after which the publisher counts as dead


class HeartbeatPublisher:
    """Publishes `get_value()` while the node is active, and `fail_safe` while it is not."""

    def __init__(
        self,
        node: BaseNode,
        topic: str,
        get_value: Callable[[], bool | float],
        message_type: type = Bool,
        *,
        fail_safe: bool | float = True,
    ) -> None:
        self._node = node
        self._get_value = get_value
        self._publisher = node.host.acquire_heartbeat(topic, message_type, fail_safe)
        node.add_heartbeat_callback(lambda: self._publisher.publish(get_value()))

    def publish_if_changed(self) -> None:
        if self._node.is_active and (value := self._get_value()) != self._publisher.retained_message:
            self._publisher.publish(value)


class HeartbeatSubscriber:
    """Keeps the last value of a heartbeat. `on_message` is called under the node's lock."""

    def __init__(
        self, node: BaseNode, topic: str, message_type: type = Bool, on_message: Callable[[], None] | None = None
    ) -> None:
        self.topic: str = node.host.resolve_topic_name(topic)
        self._node = node
        self._on_message = on_message
        self._value: Any = None
        self._received_at = -inf
        self._bus_topic = node.host.process.bus.get_topic(self.topic)
        settings = node.common_settings
        # A lossless node may be busy for long, and so may its publisher.
        self._timeout_s = max(HEARTBEAT_TIMEOUT_S, settings.timeout) if settings.lossless else HEARTBEAT_TIMEOUT_S
        self._is_value_local = False
        node.add_listener(self.topic, (message_type,), self._on_received, self._on_local)
        node.add_reset_callback(self._expire)

    @property
    def has_publisher(self) -> bool:
        """Whether a value was ever received, or the publisher is in this process."""
        return self._value is not None or bool(self._bus_topic.publishers)

    @property
    def value(self) -> Any:
        """The last value, or None after the timeout. A publisher in this process cannot die alone, so it has none."""
        is_live_locally = self._is_value_local and self._bus_topic.publishers
        return self._value if is_live_locally or time.monotonic() - self._received_at <= self._timeout_s else None

    def _expire(self) -> None:
        self._received_at = -inf
        self._is_value_local = False

    def _on_local(self, value: Any) -> None:
        self._update(value, is_local=True)

    def _on_received(self, message: ReceivedMessage) -> None:
        try:
            value = deserialize_message(message.data, message.message_type).data
        except RuntimeError:  # a malformed message counts as silence
            return
        self._update(value, is_local=False)

    def _update(self, value: Any, is_local: bool) -> None:
        with self._node.lock:
            if not self._node.is_active:
                return
            self._value = value
            self._is_value_local = is_local
            self._received_at = time.monotonic()
            if self._on_message:
                self._on_message()
