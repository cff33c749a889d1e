"""The base class of each node's logic: its settings, inputs, timers, services and statuses."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any, ClassVar

from pydantic import BaseModel
from rclpy.exceptions import InvalidTopicNameException
from rclpy.validate_topic_name import validate_topic_name

from sysuq_ros.core.errors import InputError
from sysuq_ros.core.settings import SettingsT
from sysuq_ros.ros.diagnostics import OK, STALE, Status
from sysuq_ros.ros.lifecycle import ManagedNode
from sysuq_ros.ros.parameter_check import GROUP_PLACEHOLDER
from sysuq_ros.ros.parameters import CommonSettings, ParameterGroup
from sysuq_ros.ros.ports import InputPort, StampedMessage
from sysuq_ros.ros.qos import SUBSCRIPTION
from sysuq_ros.ros.subscription import Decoder, ReceivedMessage, get_candidate_topics
from sysuq_ros.ros.topics import Listener


class BaseNode:
    """A configured node. Its constructor is the `configure` transition, and `cleanup` discards it.

    The constructor runs in the loader thread. Subscriptions and timers exist only while the node is active.
    """

    settings_models: ClassVar[tuple[type[BaseModel], ...]] = ()  # their fields are the node's parameters
    parameter_group: ClassVar[ParameterGroup | None] = None  # it is live if its list is
    live_parameters: ClassVar[tuple[str, ...]] = ()  # those that `update_parameters` accepts while configured

    def __init__(self, host: ManagedNode) -> None:
        self.host = host
        self.name: str = host.get_name()
        self.namespace: str = host.get_namespace()
        self.full_name: str = host.get_fully_qualified_name()
        self.logger = host.get_logger()
        self.common_settings = self.read_settings(CommonSettings)
        self.lock = threading.RLock()  # in a pipeline, messages arrive in an upstream node's worker thread
        self.is_active = False
        self.inputs: dict[str, InputPort] = {}
        self._optional_inputs: set[str] = set()
        self._listeners: list[Listener] = []
        self._timers: list[tuple[float, Callable[[], None]]] = []
        self._services: list[tuple[type, str, Callable[[Any, Any], Any]]] = []
        self._heartbeat_callbacks: list[Callable[[], None]] = []
        self._reset_callbacks: list[Callable[[], None]] = []
        self._start_callbacks: list[Callable[[], None]] = []
        self._active_resources = ExitStack()

    @classmethod
    def get_settings_models(cls) -> tuple[type[BaseModel], ...]:
        return (CommonSettings, *cls.settings_models)

    @classmethod
    def get_parameter_names(cls) -> set[str]:
        group_names = cls.parameter_group.model.model_fields if cls.parameter_group else ()
        return {
            *(name for model in cls.get_settings_models() for name in model.model_fields),
            *(f"{GROUP_PLACEHOLDER}.{name}" for name in group_names),
        }

    @property
    def uses_sim_time(self) -> bool:
        return bool(self.host.get_parameter("use_sim_time").value)

    def get_time_ns(self) -> int:
        """Return the time of the node's ROS clock."""
        return self.host.get_clock().now().nanoseconds

    def is_fresh(self, steady_time_s: float) -> bool:
        """Return whether `steady_time_s`, from `time.monotonic`, is within the last `timeout` seconds."""
        return time.monotonic() - steady_time_s <= self.common_settings.timeout

    def read_settings(self, model: type[SettingsT]) -> SettingsT:
        """Return the parameters' values as `model`, which must be in `settings_models`."""
        return self.host.node_parameters.read(model)

    def subscribe(
        self,
        topic: str,
        decoders: Mapping[type, Decoder],
        handler: Callable[[StampedMessage], None],
        *,
        is_required: bool = True,
        use_worker: bool = False,
        validate: bool = True,
        serialized: bool = False,
    ) -> InputPort:
        """Add an input. Without `is_required`, its silence is no fault. `InputPort` describes the other options."""
        self.check_topic_name(topic)
        port = InputPort(
            self, topic, decoders, handler, use_worker=use_worker, validate=validate, serialized=serialized
        )
        self.inputs[topic] = port
        if not is_required:
            self._optional_inputs.add(topic)
        if self.is_active:
            port.reset()
            self.host.process.bus.add_listener(port.listener)
        return port

    def unsubscribe(self, topic: str) -> None:
        """Remove an input that has no worker."""
        port = self.inputs.pop(topic)
        self._optional_inputs.discard(topic)
        self._reset_callbacks.remove(port.reset)
        self._listeners.remove(port.listener)
        self.host.process.bus.remove_listener(port.listener)

    def check_topic_name(self, topic: str) -> None:
        """Raise InputError unless `topic`, which may be a parameter's value, can be a new input."""
        try:
            validate_topic_name(topic)
            self.host.resolve_topic_name(topic)
        except (InvalidTopicNameException, RuntimeError):
            raise InputError(
                f"{self.name}: '{topic}' is not a valid topic name: use letters, digits, _ and /"
            ) from None
        if topic in self.inputs:
            raise InputError(f"{self.name}: the topic '{topic}' already has another purpose: choose another name")

    def add_listener(
        self,
        resolved_topic: str,
        message_types: tuple[type, ...],
        on_received: Callable[[ReceivedMessage], None],
        on_local: Callable[[Any], None] | None,
        *,
        lossless: bool = False,
        is_latched: bool = False,
    ) -> Listener:
        """Listen on the process's topic bus while the node is active. The callbacks must take `lock` themselves."""
        policies = self.host.get_qos_policies(SUBSCRIPTION, *get_candidate_topics(resolved_topic, message_types))
        listener = Listener(
            self.host, resolved_topic, message_types, on_received, on_local, lossless, is_latched, policies
        )
        self._listeners.append(listener)
        return listener

    def add_timer(self, period_s: float, callback: Callable[[], None]) -> None:
        """Call `callback` under `lock` while the node is active, on the steady clock."""

        def run_callback() -> None:
            with self.lock:
                callback()

        self._timers.append((period_s, run_callback))

    def add_service(self, service_type: type, name: str, callback: Callable[[Any, Any], Any]) -> None:
        """Answer requests under `lock` while the node is configured, even if it is inactive."""

        def run_callback(request: Any, response: Any) -> Any:
            with self.lock:
                return callback(request, response)

        self._services.append((service_type, name, run_callback))

    def add_heartbeat_callback(self, callback: Callable[[], None]) -> None:
        self._heartbeat_callbacks.append(callback)

    def add_reset_callback(self, callback: Callable[[], None]) -> None:
        """Call `callback` at each activation, before `on_activate`."""
        self._reset_callbacks.append(callback)

    def add_start_callback(self, callback: Callable[[], None]) -> None:
        """Call `callback` at each activation, once the node can publish."""
        self._start_callbacks.append(callback)

    def get_statuses(self) -> Iterator[Status]:
        """Yield the status of each input. A subclass adds its own."""
        for name, port in self.inputs.items():
            is_optional = name in self._optional_inputs
            if is_optional and not (port.handled_count or port.rejected_count):
                continue
            status = port.get_status(name)
            if is_optional and status.level == STALE:
                status = status._replace(level=OK, summary=f"nothing on {port.topic} now")
            yield status

    def on_activate(self) -> None:
        """Discard every result from before the gap. It runs under `lock`, before the first message."""

    def on_deactivate(self) -> None:
        """React to the end of the input. It runs under `lock`, after the last message."""

    def update_parameters(self, values: Mapping[str, Any]) -> None:
        """Apply new `values` of `live_parameters`, or raise InputError to reject them."""

    def close(self) -> None:
        """Release what the subclass opened, at cleanup or shutdown."""

    # The host calls the methods below.

    def create_services(self) -> None:
        for service_type, name, callback in self._services:
            service = self.host.create_service(service_type, name, callback)
            self.host.resources.callback(self.host.destroy_service, service)

    def activate(self) -> None:
        bus = self.host.process.bus
        with self.lock:
            for callback in self._reset_callbacks:
                callback()
            self.on_activate()
            self.is_active = True
            for callback in self._start_callbacks:
                callback()
            self._active_resources.callback(self._remove_listeners)
            for listener in self._listeners:
                bus.add_listener(listener)
        for period_s, callback in self._timers:
            timer = self.host.create_timer(period_s, callback, clock=self.host.steady_clock)
            self._active_resources.callback(self.host.destroy_timer, timer)

    def deactivate(self) -> None:
        with self.lock:
            self.is_active = False
            self._active_resources.close()
            self.on_deactivate()

    def _remove_listeners(self) -> None:
        for listener in self._listeners:
            self.host.process.bus.remove_listener(listener)

    def publish_heartbeats(self) -> None:
        with self.lock:
            for callback in self._heartbeat_callbacks:
                callback()
