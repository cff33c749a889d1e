"""A raw DDS subscription that adapts to its publishers' message type and reliability, and recovers a dead link."""

import threading
import time
from collections.abc import Callable, Collection, Hashable, Mapping
from functools import partial
from typing import Any, NamedTuple

from rclpy.qos import QoSProfile, ReliabilityPolicy

from sysuq_ros.messages.definitions import COMPRESSED_IMAGE, IMAGE
from sysuq_ros.ros.participant import MessageInfo, StandbyParticipant, StandbyRequest, create_raw_subscription
from sysuq_ros.ros.qos import apply_policies, create_qos_profile

MAX_TRACKED_PUBLISHER_COUNT = 64
QUEUE_DEPTH = 5
STANDBY_DELAY_S = 3.0  # of silence from a discovered publisher, until a standby participant subscribes too
# The standby takes over once it alone has received this many messages, over this long.
MIN_FAILOVER_MESSAGE_COUNT = 3
MIN_FAILOVER_DURATION_S = 1.0

Decoder = Callable[[bytes], Any]


def get_type_name(message_type: type) -> str:
    return f"{message_type.__module__.split('.')[0]}/msg/{message_type.__name__}"


def get_candidate_topics(topic: str, message_types: Collection[type]) -> tuple[str, ...]:
    """Return the topics to try, in order. For images, `topic`/compressed is used if nothing publishes `topic`."""
    return (topic, f"{topic}/compressed") if COMPRESSED_IMAGE in map(get_type_name, message_types) else (topic,)


class ReceivedMessage:
    """A serialized message, which all listeners of its topic share."""

    __slots__ = ("_lock", "_value_by_decoder", "data", "message_type", "publisher_ids")

    def __init__(self, message_type: type, data: bytes, publisher_ids: tuple[Hashable, ...] = ()) -> None:
        self.message_type = message_type
        self.data = data
        self.publisher_ids = publisher_ids  # all of the topic's publishers, where ROS does not identify the sender
        self._value_by_decoder: dict[Decoder, Any] = {}
        self._lock = threading.Lock()

    def decode(self, decoder: Decoder) -> Any:
        """Return `decoder(data)`, which is computed once for each decoder."""
        with self._lock:
            if decoder not in self._value_by_decoder:
                self._value_by_decoder[decoder] = decoder(self.data)
            return self._value_by_decoder[decoder]


class SubscriptionRequest(NamedTuple):
    message_types: tuple[type, ...]
    lossless: bool
    is_latched: bool
    qos_policies: Mapping[str, Any]


class _Endpoint(NamedTuple):
    topic: str
    message_type: type
    is_reliable: bool
    lossless: bool
    is_latched: bool
    qos_policies: Mapping[str, Any]

    def create_profile(self) -> QoSProfile:
        profile = create_qos_profile(self.lossless, self.is_reliable, QUEUE_DEPTH, self.is_latched)
        return apply_policies(profile, self.qos_policies)


class AdaptiveSubscription:
    """Subscribes reliably if every publisher is reliable. Best effort matches any publisher, but loses large images."""

    def __init__(
        self, node: Any, topic: str, dispatch: Callable[[ReceivedMessage], None], standby: StandbyParticipant
    ) -> None:
        self.lost_count: int | None = None  # None unless the middleware provides sequence numbers
        self.uses_standby = False
        self._node = node
        self._topic = topic
        self._dispatch = dispatch
        self._standby = standby
        self._endpoint: _Endpoint | None = None
        self._dds_subscription: Any = None
        self._publisher_ids: tuple[bytes, ...] = ()
        self._has_best_effort_publisher = False
        self._sequence_numbers: dict[Hashable, int] = {}  # the last of each publisher
        self._silent_since = time.monotonic()
        self._standby_request: StandbyRequest | None = None
        self._standby_arrival_times: list[float] = []
        self._last_standby_data: bytes | None = None

    @property
    def is_reliable(self) -> bool:
        if self._has_best_effort_publisher or self._endpoint is None:
            return False
        return self._endpoint.qos_policies.get("reliability") != ReliabilityPolicy.BEST_EFFORT

    def get_silence_hint(self) -> str:
        """Return the likely fix for a topic on which nothing arrives."""
        endpoint = self._endpoint
        if endpoint and self._publisher_ids:
            if endpoint.qos_policies.keys() - {"history", "depth"}:
                return "check that its publisher is sending, and is compatible with qos_overrides"
            if self._has_best_effort_publisher and get_type_name(endpoint.message_type) == IMAGE:
                return "if the camera is sending, DDS loses its best-effort images: start it with config/fastdds.xml"
        return "check its name, type and publisher"

    def refresh(self, request: SubscriptionRequest) -> None:
        """Query the publishers, and subscribe again if they or `request` need another type or QoS."""
        endpoint = self._select_endpoint(request)
        if endpoint != self._endpoint:
            self._subscribe(endpoint)
        if not self._publisher_ids or request.is_latched:  # silence is expected
            self._silent_since = time.monotonic()
            self._cancel_standby()
        elif self._endpoint and not self._standby_request and time.monotonic() - self._silent_since > STANDBY_DELAY_S:
            self._standby_request = StandbyRequest(
                endpoint.topic,
                endpoint.message_type,
                endpoint.create_profile(),
                partial(self._on_standby_message, endpoint),
            )
            self._standby.add_request(self._standby_request)

    def close(self) -> None:
        self._cancel_standby()
        if self._dds_subscription:
            self._node.destroy_subscription(self._dds_subscription)
        self._dds_subscription = self._endpoint = None

    def _select_endpoint(self, request: SubscriptionRequest) -> _Endpoint:
        type_by_name = {get_type_name(message_type): message_type for message_type in request.message_types}
        options = request.lossless, request.is_latched, request.qos_policies
        for topic in get_candidate_topics(self._topic, request.message_types):
            publishers = [
                publisher
                for publisher in self._node.get_publishers_info_by_topic(topic)
                if publisher.topic_type in type_by_name
            ]
            self._publisher_ids = tuple(bytes(publisher.endpoint_gid) for publisher in publishers)
            self._has_best_effort_publisher = any(
                publisher.qos_profile.reliability != ReliabilityPolicy.RELIABLE for publisher in publishers
            )
            if publishers:
                message_type = type_by_name[publishers[0].topic_type]
                return _Endpoint(topic, message_type, not self._has_best_effort_publisher, *options)
        if self._endpoint:
            return _Endpoint(self._endpoint.topic, self._endpoint.message_type, self._endpoint.is_reliable, *options)
        # Only images are commonly best effort. A wrong guess costs one more subscription.
        is_reliable = request.lossless or IMAGE not in type_by_name
        return _Endpoint(self._topic, request.message_types[0], is_reliable, *options)

    def _subscribe(self, endpoint: _Endpoint) -> None:
        self.close()
        self._sequence_numbers.clear()
        self._silent_since = time.monotonic()

        def on_message(data: bytes, info: MessageInfo) -> None:
            self._silent_since = time.monotonic()
            if self._standby_request:
                is_duplicate = data == self._last_standby_data
                self._cancel_standby()
                if is_duplicate:
                    return
            self._deliver(endpoint, data, info)

        try:
            self._dds_subscription = create_raw_subscription(
                self._node, endpoint.message_type, endpoint.topic, endpoint.create_profile(), on_message
            )
        except RuntimeError:
            # DDS allows one type for a topic in a process. The old one may still be in use, so retry later.
            return
        self._endpoint = endpoint

    def _on_standby_message(self, endpoint: _Endpoint, data: bytes, info: MessageInfo) -> None:
        """Deliver a standby's message, once the standby has shown that the publisher is not merely silent."""
        if not self.uses_standby:
            arrival_times = self._standby_arrival_times
            arrival_times.append(time.monotonic())
            if (
                len(arrival_times) < MIN_FAILOVER_MESSAGE_COUNT
                or arrival_times[-1] - arrival_times[0] < MIN_FAILOVER_DURATION_S
            ):
                return
            self.uses_standby = True
            self._node.get_logger().warning(
                f"{endpoint.topic} is published, but DDS delivers nothing to this node: using a standby participant"
            )
        self._last_standby_data = data
        self._deliver(endpoint, data, info)

    def _cancel_standby(self) -> None:
        if self._standby_request:
            self._standby.remove_request(self._standby_request)
        self._standby_request = self._last_standby_data = None
        self._standby_arrival_times.clear()
        self.uses_standby = False

    def _deliver(self, endpoint: _Endpoint, data: bytes, info: MessageInfo) -> None:
        """Dispatch a message. Before Kilted, ROS does not identify its publisher, so all in the graph count."""
        publisher_ids: tuple[bytes, ...] = self._publisher_ids
        if gid := info.get("publisher_gid"):
            publisher_ids = (bytes(gid["data"]),)
        sequence_number = info.get("publication_sequence_number")
        if sequence_number and len(publisher_ids) == 1:
            self._count_lost_messages(publisher_ids[0], sequence_number)
        self._dispatch(ReceivedMessage(endpoint.message_type, data, publisher_ids))

    def _count_lost_messages(self, publisher_id: bytes, sequence_number: int) -> None:
        previous_number = self._sequence_numbers.pop(publisher_id, sequence_number)
        self.lost_count = (self.lost_count or 0) + max(sequence_number - previous_number - 1, 0)
        self._sequence_numbers[publisher_id] = sequence_number
        if len(self._sequence_numbers) > MAX_TRACKED_PUBLISHER_COUNT:
            del self._sequence_numbers[next(iter(self._sequence_numbers))]
