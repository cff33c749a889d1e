"""Real nodes in this process, on a fake clock. No executor spins: the test delivers messages and advances time."""

import time
from collections import defaultdict

import rclpy
from rclpy.parameter import Parameter
from rclpy.serialization import serialize_message

from sysuq_ros.messages.cdr import NS_PER_SECOND
from sysuq_ros.nodes.main import NODE_TYPES
from sysuq_ros.ros.base_node import BaseNode
from sysuq_ros.ros.lifecycle import ManagedNode
from sysuq_ros.ros.process import ProcessContext
from sysuq_ros.ros.subscription import ReceivedMessage
from sysuq_ros.ros.topics import TopicPublisher

START_TIME_NS = 1_700_000_000 * NS_PER_SECOND
STEADY_TIME_OFFSET_NS = START_TIME_NS - 1000 * NS_PER_SECOND
WORKER_TIMEOUT_S = 300


class LocalNodes:
    def __init__(self, monkeypatch):
        rclpy.init(args=[])
        self.now_ns = START_TIME_NS
        self.process = ProcessContext()
        self._messages_by_topic = defaultdict(list)  # one list for each call of `collect`
        self._last_call_ns_by_timer = {}
        self._monkeypatch = monkeypatch
        monkeypatch.setattr(time, "monotonic", lambda: (self.now_ns - STEADY_TIME_OFFSET_NS) / NS_PER_SECOND)
        monkeypatch.setattr(BaseNode, "get_time_ns", lambda _: self.now_ns)
        monkeypatch.setattr(TopicPublisher, "has_subscribers", True)
        publish = TopicPublisher.publish

        def record_and_publish(publisher, message):
            for messages in self._messages_by_topic[publisher.topic.name]:
                messages.append(message)
            publish(publisher, message)

        monkeypatch.setattr(TopicPublisher, "publish", record_and_publish)

    def create(self, name, **parameters):
        """Return the unconfigured ManagedNode `name`."""
        overrides = [Parameter(key, value=_convert_to_parameter_value(value)) for key, value in parameters.items()]
        return ManagedNode(NODE_TYPES[name], self.process, parameter_overrides=overrides)

    def start(self, name, **parameters):
        """Configure and activate the node `name`, and return its BaseNode. Raise what its constructor raises."""
        host = self.create(name, **parameters)
        host.trigger_configure()
        if host.configure_error:
            raise host.configure_error
        host.trigger_activate()
        self._track_timers()
        return host.component

    def send(self, topic, message, publisher_id=0, message_type=None):
        """Deliver a ROS message or its bytes as DDS would, and wait for the workers.

        Bytes are taken as `message_type`, by default the first type that the listeners accept.
        """
        bus_topic = self.process.bus.get_topic(_resolve(topic))
        if not isinstance(message, bytes):
            message_type, message = type(message), serialize_message(message)
        if bus_topic.listeners:
            message_type = message_type or bus_topic.listeners[0].message_types[0]
            bus_topic.dispatch(ReceivedMessage(message_type, message, (publisher_id,)))
        self._wait_for_workers()

    def collect(self, topic):
        """Return a list that gains each object that is published on `topic`, before its serialization."""
        messages = []
        self._messages_by_topic[_resolve(topic)].append(messages)
        return messages

    def advance(self, duration_s):
        """Advance the steady and the ROS clock, and then run each timer that is due, once."""
        self._track_timers()
        self.now_ns += round(duration_s * NS_PER_SECOND)
        for timer, last_call_ns in self._last_call_ns_by_timer.items():
            if self.now_ns - last_call_ns >= timer.timer_period_ns:
                self._last_call_ns_by_timer[timer] = self.now_ns
                timer.callback()
        self._wait_for_workers()

    def get_status(self, node, part):
        with node.lock:
            (status,) = (status for status in node.get_statuses() if status.part == part)
        return status

    def close(self):
        for host in self.process.nodes:
            if host.state != "finalized":
                host.trigger_shutdown()
        self._monkeypatch.undo()
        self.process.bus.close()
        self.process.join_threads(WORKER_TIMEOUT_S)
        for host in self.process.nodes:
            host.destroy_node()
            # It would keep the DDS participant until garbage collection, and localhost discovery finds only 32.
            host._state_machine.destroy_when_not_in_use()
        rclpy.shutdown()

    def _track_timers(self):
        """List the current timers. A node's own run before its heartbeats."""
        timers = [timer for host in self.process.nodes for timer in reversed(list(host.timers))]
        self._last_call_ns_by_timer = {timer: self._last_call_ns_by_timer.get(timer, self.now_ns) for timer in timers}

    def _wait_for_workers(self):
        deadline = time.perf_counter() + WORKER_TIMEOUT_S
        for host in self.process.nodes:
            for port in host.component.inputs.values() if host.component else ():
                while port.is_busy:
                    assert time.perf_counter() < deadline, f"the worker of {port.topic} has hung"
                    time.sleep(0.001)


def _resolve(topic):
    return f"/{topic.lstrip('/')}"


def _convert_to_parameter_value(value):
    return value if isinstance(value, bool | int | float | str | list | tuple) else str(value)
