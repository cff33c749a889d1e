"""A node's inputs and outputs: serialized messages over DDS, or objects between the nodes of one process."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping
from math import inf
from statistics import median
from typing import TYPE_CHECKING, Any, NamedTuple

from sysuq_ros.core.errors import InputError
from sysuq_ros.messages.cdr import CdrReader
from sysuq_ros.ros.diagnostics import ERROR, OK, RECENT_WINDOW_S, STALE, WARN, Status
from sysuq_ros.ros.lifecycle import describe_error
from sysuq_ros.ros.message_validation import MessageMetadata, MessageValidator
from sysuq_ros.ros.qos import create_qos_profile
from sysuq_ros.ros.subscription import AdaptiveSubscription, ReceivedMessage
from sysuq_ros.ros.subscription import Decoder as Decoder

if TYPE_CHECKING:
    from sysuq_ros.ros.base_node import BaseNode

MAX_LOSSLESS_QUEUE_LENGTH = 64  # messages that wait for a worker before the subscription blocks
MAX_RECENT_MESSAGE_COUNT = 256


class StampedMessage(NamedTuple):
    stamp_ns: int
    frame_id: str
    value: Any


class HandledMessage(NamedTuple):
    handled_at: float  # steady seconds
    latency_s: float
    stamp_ns: int


class _PendingMessage(NamedTuple):
    arrived_at: float  # steady seconds
    metadata: MessageMetadata
    decode: Callable[[], Any]


class OutputPort:
    def __init__(
        self,
        node: "BaseNode",
        topic: str,
        message_type: type,
        encode: Callable[[Any], Any],
        *,
        depth: int = 10,
        is_periodic: bool = False,
        is_latched: bool = False,
    ) -> None:
        """Create a publisher. `encode` converts an object to a ROS message or its bytes.

        A message that `is_periodic` may be lost even by a lossless node, so that it blocks nothing. The last message
        of a topic that `is_latched` also reaches later subscribers.
        """
        lossless = node.common_settings.lossless and not (is_periodic or is_latched)
        profile = create_qos_profile(lossless, depth=1 if is_latched else depth, is_latched=is_latched)
        self._node = node
        self._publisher = node.host.create_topic_publisher(message_type, topic, encode, profile, is_latched)
        self.topic: str = self._publisher.topic.name
        node.host.resources.callback(self._publisher.close)

    @property
    def has_subscribers(self) -> bool:
        return self._node.is_active and self._publisher.has_subscribers

    def publish(self, message: Any) -> None:
        """Publish `message`, unless the node is inactive."""
        if self._node.is_active:
            self._publisher.publish(message)


class InputPort:
    """Validates each message, passes it to `handler`, survives any exception, and counts the outcomes.

    With `use_worker`, a thread runs `handler`, on the newest message only unless the node is lossless. Without
    `validate`, any stamp and publisher are accepted. With `serialized`, even a topic of this process comes through DDS.
    """

    def __init__(
        self,
        node: "BaseNode",
        topic: str,
        decoders: Mapping[type, Decoder],
        handler: Callable[[StampedMessage], None],
        *,
        use_worker: bool = False,
        validate: bool = True,
        serialized: bool = False,
    ) -> None:
        self.topic: str = node.host.resolve_topic_name(topic)
        self.error_message = ""  # the topic, and the reason for the last rejection
        self.arrived_at = self.handled_at = self.rejected_at = -inf  # steady seconds
        self.handled_count = self.dropped_count = self.rejected_count = 0
        self.discarded_counts = Counter[str]()  # parts of messages, by description
        self.recent_messages = deque[HandledMessage](maxlen=MAX_RECENT_MESSAGE_COUNT)
        self._node = node
        self._decoders = decoders
        self._handler = handler
        self._validates = validate
        self._validator: MessageValidator | None = None
        self._worker = _Worker(node, self.topic, self._handle) if use_worker else None
        self._bus_topic = node.host.process.bus.get_topic(self.topic)
        self.listener = node.add_listener(
            self.topic,
            tuple(decoders),
            self._on_received,
            None if serialized else self._on_local,
            lossless=node.common_settings.lossless,
        )
        node.add_reset_callback(self.reset)

    @property
    def is_busy(self) -> bool:
        """Whether the worker is handling a message, or has one queued."""
        return self._worker is not None and self._worker.is_busy

    @property
    def is_rejecting(self) -> bool:
        """Whether the last message was rejected."""
        return self.rejected_at > self.handled_at

    def reject(self, error: Exception) -> None:
        """Count a message that could not be used because of `error`."""
        self.error_message = f"{self.topic}: {describe_error(error)}"
        self.rejected_count += 1
        self.rejected_at = time.monotonic()

    def get_status(self, part: str) -> Status:
        subscription = None if self._bus_topic.is_local(self.listener) else self._bus_topic.subscription
        return Status(part, *self._get_level_and_summary(subscription), self._get_statistics(subscription))

    def _get_level_and_summary(self, subscription: AdaptiveSubscription | None) -> tuple[bytes, str]:
        now = time.monotonic()
        if not self._node.is_fresh(self.arrived_at):
            duration = "yet" if self.arrived_at == -inf else f"for {now - self.arrived_at:.0f} s"
            hint = subscription.get_silence_hint() if subscription else "check the status of the node that publishes it"
            return STALE, f"nothing on {self.topic} {duration}: {hint}"
        if now - self.rejected_at < RECENT_WINDOW_S:
            return ERROR if self.is_rejecting else WARN, self.error_message
        if not self._node.is_fresh(self.handled_at):
            return ERROR, f"messages arrive on {self.topic}, but none was finished within `timeout`"
        if self._node.common_settings.lossless and subscription and not subscription.is_reliable:
            return WARN, f"{self.topic} is best effort, so DDS may lose messages: make it reliable"
        return OK, f"receiving {self.topic}"

    def _get_statistics(self, subscription: AdaptiveSubscription | None) -> dict[str, Any]:
        now = time.monotonic()
        recent = [message for message in list(self.recent_messages) if message.handled_at > now - RECENT_WINDOW_S]
        lost_count = subscription.lost_count if subscription else 0
        return {
            "topic": self.topic,
            "rate (Hz)": f"{(len(recent) - 1) / max(now - recent[0].handled_at, 1e-9):.1f}" if len(recent) > 1 else 0,
            "median latency (ms)": (
                f"{1000 * median(message.latency_s for message in recent):.2f}" if recent else "unknown"
            ),
            "handled": self.handled_count,
            "dropped": self.dropped_count,
            "refused": self.rejected_count,
            "lost": "unknown" if lost_count is None else lost_count,
            **({"standby participant": "in use"} if subscription and subscription.uses_standby else {}),
            **self.discarded_counts,
        }

    def reset(self) -> None:
        """Forget the messages so far, as at an activation."""
        settings = self._node.common_settings
        self.arrived_at = self.handled_at = self.rejected_at = -inf
        self.recent_messages.clear()
        if self._validates:
            # A lossless node may fall behind by any length.
            self._validator = MessageValidator(settings.timeout, settings.check_age and not settings.lossless)

    def _on_local(self, message: StampedMessage) -> None:
        self._accept(lambda: MessageMetadata(message.stamp_ns, message.frame_id), lambda: message.value)

    def _on_received(self, message: ReceivedMessage) -> None:
        self._accept(
            lambda: MessageMetadata(*CdrReader(message.data).read_header(), message.publisher_ids),
            lambda: message.decode(self._decoders[message.message_type]),
        )

    def _accept(self, read_metadata: Callable[[], MessageMetadata], decode: Callable[[], Any]) -> None:
        """Validate on arrival, since a worker would miss a second publisher among the messages that it drops."""
        with self._node.lock:
            if not self._node.is_active:  # an upstream worker was already delivering it
                return
            self.arrived_at = arrived_at = time.monotonic()
            try:
                metadata = read_metadata()
                if self._validator:
                    self._validator.validate(metadata, self._node.get_time_ns(), arrived_at)
            except InputError as error:
                self.reject(error)
                return
            message = _PendingMessage(arrived_at, metadata, decode)
            if not self._worker:
                self._handle(message)
                return
        self.dropped_count += self._worker.enqueue(message)

    def _handle(self, message: _PendingMessage) -> None:
        previous_rejected_count = self.rejected_count
        stamp_ns, frame_id, _ = message.metadata
        try:
            self._handler(StampedMessage(stamp_ns, frame_id, message.decode()))
        except Exception as error:  # a node outlives any message
            self.reject(error)
            return
        if self._worker or self.rejected_count == previous_rejected_count:  # a handler can also call `reject`
            self.handled_count += 1
            self.handled_at = time.monotonic()
            self.recent_messages.append(HandledMessage(self.handled_at, self.handled_at - message.arrived_at, stamp_ns))


class _Worker:
    """A thread with a queue, which lasts until the node's cleanup."""

    def __init__(self, node: "BaseNode", topic: str, handle: Callable[[_PendingMessage], None]) -> None:
        self._node = node
        self._handle = handle
        self._queue = deque[_PendingMessage]()
        self._condition = threading.Condition()
        self._is_handling = False
        self._is_closed = False
        process = node.host.process
        self._section = process.watchdog.create_section(
            f"{node.name}'s handler of {topic}", "hang_timeout", node.common_settings.hang_timeout
        )
        process.start_thread(self._run, f"{node.name} worker")
        node.add_reset_callback(self._clear)
        node.host.resources.callback(self._close)

    @property
    def is_busy(self) -> bool:
        with self._condition:
            return self._is_handling or bool(self._queue)

    def enqueue(self, message: _PendingMessage) -> int:
        """Queue `message`, and return the number of older ones that it replaces."""
        with self._condition:
            dropped_count = 0
            if self._node.common_settings.lossless:
                self._condition.wait_for(lambda: len(self._queue) < MAX_LOSSLESS_QUEUE_LENGTH or self._is_closed)
            else:
                dropped_count = len(self._queue)
                self._queue.clear()
            self._queue.append(message)
            self._condition.notify_all()
        return dropped_count

    def _clear(self) -> None:
        with self._condition:
            self._queue.clear()
            self._condition.notify_all()

    def _close(self) -> None:
        """Stop after the current message, without waiting for it: it may hang."""
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()

    def _run(self) -> None:
        while True:
            with self._condition:
                self._is_handling = False
                self._condition.wait_for(lambda: self._queue or self._is_closed)
                if self._is_closed:
                    return
                self._is_handling = True
                message = self._queue.popleft()
                self._condition.notify_all()
            if self._node.is_active:
                with self._section:
                    self._handle(message)
