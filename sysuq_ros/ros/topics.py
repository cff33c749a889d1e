"""The topics of one process. Each has at most one DDS subscription, whose messages all of its listeners share.

If a node of the process publishes the topic, the listeners get its objects directly, without serialization or DDS.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from sysuq_ros.ros.participant import StandbyParticipant
from sysuq_ros.ros.subscription import AdaptiveSubscription, ReceivedMessage, SubscriptionRequest

REFRESH_PERIOD_S = 0.2  # between two queries of a topic's publishers


@dataclass(eq=False)
class Listener:
    node: Any  # the rclpy node
    topic_name: str  # resolved
    message_types: tuple[type, ...]
    on_received: Callable[[ReceivedMessage], None]
    on_local: Callable[[Any], None] | None  # None for a listener that always needs serialized messages
    lossless: bool = False
    is_latched: bool = False
    qos_policies: Mapping[str, Any] = field(default_factory=dict)


class Topic:
    def __init__(self, name: str, standby: StandbyParticipant) -> None:
        self.name = name
        self.publishers: list[TopicPublisher] = []
        self.listeners: list[Listener] = []
        self.subscription: AdaptiveSubscription | None = None
        # Tuples, since a worker thread can publish while the executor's thread reroutes.
        self.local_callbacks: tuple[Callable[[Any], None], ...] = ()
        self._remote_listeners: tuple[Listener, ...] = ()
        self._latched_message: ReceivedMessage | None = None
        self._standby = standby

    def is_local(self, listener: Listener) -> bool:
        return bool(self.publishers) and listener.on_local is not None

    def refresh(self) -> None:
        """Route each listener, and create, adapt or destroy the DDS subscription."""
        self.local_callbacks = tuple(
            listener.on_local for listener in self.listeners if self.publishers and listener.on_local
        )
        listeners = self._remote_listeners = tuple(
            listener for listener in self.listeners if not self.is_local(listener)
        )
        if not listeners:
            if self.subscription:
                self.subscription.close()
            self.subscription = self._latched_message = None
            return
        if self.subscription is None:
            self.subscription = AdaptiveSubscription(listeners[0].node, self.name, self.dispatch, self._standby)
        message_types = (message_type for listener in listeners for message_type in listener.message_types)
        self.subscription.refresh(
            SubscriptionRequest(
                message_types=tuple(dict.fromkeys(message_types)),
                lossless=any(listener.lossless for listener in listeners),
                is_latched=any(listener.is_latched for listener in listeners),
                qos_policies={name: value for listener in listeners for name, value in listener.qos_policies.items()},
            )
        )

    def dispatch(self, message: ReceivedMessage) -> None:
        for listener in self._remote_listeners:
            if listener.is_latched:
                self._latched_message = message
            if message.message_type in listener.message_types:
                listener.on_received(message)

    def replay_retained_message(self, listener: Listener) -> None:
        """Give a new `listener` the last latched message or local heartbeat."""
        if listener.on_local and self.publishers:
            for publisher in self.publishers:
                if publisher.retained_message is not None:
                    listener.on_local(publisher.retained_message)
        elif self._latched_message:
            listener.on_received(self._latched_message)


class TopicBus:
    """Only `get_topic` can be called outside the executor's thread."""

    def __init__(self, call_in_executor: Callable[[Callable[[], None]], None]) -> None:
        self._topics: dict[str, Topic] = {}
        self._standby = StandbyParticipant(call_in_executor)

    def get_topic(self, name: str) -> Topic:
        return self._topics.get(name) or self._topics.setdefault(name, Topic(name, self._standby))

    def add_listener(self, listener: Listener) -> None:
        topic = self.get_topic(listener.topic_name)
        topic.listeners.append(listener)
        topic.refresh()
        topic.replay_retained_message(listener)

    def remove_listener(self, listener: Listener) -> None:
        topic = self.get_topic(listener.topic_name)
        if listener in topic.listeners:
            topic.listeners.remove(listener)
            topic.refresh()

    def refresh(self) -> None:
        for topic in list(self._topics.values()):
            topic.refresh()
        self._standby.refresh()

    def close(self) -> None:
        self._standby.close()


class TopicPublisher:
    """Publishes objects to this process's listeners, and serializes them only if DDS has a subscriber."""

    def __init__(
        self,
        bus: TopicBus,
        node: Any,
        dds_publisher: Any,
        encode: Callable[[Any], Any],
        *,
        retains_message: bool = False,
        is_durable: bool = False,
    ) -> None:
        """With `retains_message`, a new local listener gets the last message. With `is_durable`, DDS keeps it."""
        self.topic = bus.get_topic(dds_publisher.topic_name)
        self.retained_message: Any = None
        self._node = node
        self._dds_publisher = dds_publisher
        self._encode = encode
        self._retains_message = retains_message
        self._is_durable = is_durable
        self.topic.publishers.append(self)

    @property
    def has_subscribers(self) -> bool:
        return bool(self.topic.local_callbacks or self._dds_publisher.get_subscription_count())

    def publish(self, message: Any) -> None:
        if self._retains_message:
            self.retained_message = message
        for callback in self.topic.local_callbacks:
            callback(message)
        if self._is_durable or self._dds_publisher.get_subscription_count():
            self._dds_publisher.publish(self._encode(message))

    def close(self) -> None:
        self.topic.publishers.remove(self)
        self._node.destroy_publisher(self._dds_publisher)
