"""The rclpy lifecycle node behind each executable.

It imports nothing heavy, so its flags are published as soon as DDS is up. The node's logic is a `BaseNode`, which it
imports in the loader thread, constructs at `configure` and discards at `cleanup`.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, NamedTuple

from diagnostic_msgs.msg import DiagnosticArray
from lifecycle_msgs.msg import Transition
from lifecycle_msgs.srv import ChangeState
from rcl_interfaces.msg import ParameterDescriptor, SetParametersResult
from rclpy.callback_groups import ReentrantCallbackGroup
from rclpy.clock import Clock, ClockType
from rclpy.lifecycle import LifecycleNode, TransitionCallbackReturn
from rclpy.qos import DurabilityPolicy, QoSProfile
from rclpy.task import Future
from std_msgs.msg import Bool

from sysuq_ros.core.errors import InputError, format_options_as_parameters, suggest_choice, summarize_error
from sysuq_ros.ros.diagnostics import (
    DIAGNOSTICS_PERIOD_S,
    DIAGNOSTICS_TOPIC,
    ERROR,
    OK,
    WARN,
    DiagnosticsReporter,
    Status,
)
from sysuq_ros.ros.node_type import NodeType
from sysuq_ros.ros.process import ProcessContext
from sysuq_ros.ros.qos import (
    PUBLISHER,
    QOS_OVERRIDE_PREFIX,
    SUBSCRIPTION,
    apply_policies,
    create_qos_profile,
    parse_qos_override,
)
from sysuq_ros.ros.topics import TopicPublisher

if TYPE_CHECKING:
    from sysuq_ros.ros.base_node import BaseNode
    from sysuq_ros.ros.parameters import NodeParameters

HEARTBEAT_PERIOD_S = 0.1
UNCONFIGURED, INACTIVE, ACTIVE = "unconfigured", "inactive", "active"
FALSE_STRINGS = ("false", "f", "no", "n", "off", "0", "0.0")  # what pydantic converts to False


class _FailSafeHeartbeat(NamedTuple):
    publisher: TopicPublisher
    value: bool | float


class ManagedNode(LifecycleNode):  # type: ignore[misc]
    def __init__(self, node_type: NodeType, process: ProcessContext, **node_options: Any) -> None:
        super().__init__(node_type.name, **node_options)
        self.node_type = node_type
        self.process = process
        self.component: BaseNode | None = None
        self.resources = ExitStack()  # of the component; released at cleanup, or if its constructor fails
        self.configure_error: Exception | None = None
        self.steady_clock = Clock(clock_type=ClockType.STEADY_TIME)  # it keeps running while a bag is paused
        self.overrides = get_parameter_overrides(self)
        self._node_parameters: NodeParameters | None = None
        self._qos_overrides = [
            parse_qos_override(name, value)
            for name, value in self.overrides.items()
            if name.startswith(QOS_OVERRIDE_PREFIX)
        ]
        for override in self._qos_overrides:
            self.declare_parameter(
                override.parameter_name, None, ParameterDescriptor(dynamic_typing=True, read_only=True)
            )
        self._endpoints: set[tuple[str, str]] = set()  # topic and entity, of each QoS lookup
        self._heartbeats: dict[str, _FailSafeHeartbeat] = {}
        self._flag_parameters: dict[str, Any] = {}
        self._flag_topics: list[str] = []  # the heartbeats that exist in every state
        self._acquired_topics: set[str] = set()  # those that the component uses
        self._update_flags(self.overrides)
        self._diagnostics = DiagnosticsReporter(
            self, self._create_dds_publisher(DiagnosticArray, DIAGNOSTICS_TOPIC, create_qos_profile(lossless=False))
        )
        self.create_timer(HEARTBEAT_PERIOD_S, self._publish_heartbeats, clock=self.steady_clock)
        self.create_timer(DIAGNOSTICS_PERIOD_S, self._publish_diagnostics, clock=self.steady_clock)
        self._make_change_state_asynchronous()
        process.nodes.append(self)

    @property
    def state(self) -> str:
        """The label of the lifecycle state."""
        return self._state_machine.current_state[1]

    @property
    def node_parameters(self) -> "NodeParameters":
        return self._node_parameters or self.declare_settings()

    def declare_settings(self) -> "NodeParameters":
        """Import the node's module and declare its parameters, once. Raise InputError for an invalid value."""
        if self._node_parameters is None:
            from sysuq_ros.ros.parameters import NodeParameters

            node_class = self.node_type.import_class()
            self._node_parameters = NodeParameters(
                self,
                node_class.get_settings_models(),
                self.overrides,
                node_class.live_parameters,
                node_class.parameter_group,
            )
            self.add_on_set_parameters_callback(self._set_parameters_callback)
        return self._node_parameters

    def get_qos_policies(self, entity: str, *topics: str) -> dict[str, Any]:
        """Return the overridden policies of a publisher or subscription on any of the resolved `topics`."""
        self._endpoints.update((topic, entity) for topic in topics)
        return {
            override.policy: override.value
            for override in self._qos_overrides
            if override.entity == entity and override.topic in topics
        }

    def create_topic_publisher(
        self,
        message_type: type,
        topic: str,
        encode: Callable[[Any], Any],
        profile: QoSProfile,
        retains_message: bool = False,
    ) -> TopicPublisher:
        publisher = self._create_dds_publisher(message_type, topic, profile)
        is_durable = profile.durability == DurabilityPolicy.TRANSIENT_LOCAL
        return TopicPublisher(
            self.process.bus, self, publisher, encode, retains_message=retains_message, is_durable=is_durable
        )

    def acquire_heartbeat(self, topic: str, message_type: type, fail_safe_value: bool | float) -> TopicPublisher:
        """Return the publisher of a component's heartbeat. A flag keeps its own through every transition."""
        if topic not in self._heartbeats:
            self._add_heartbeat(topic, message_type, fail_safe_value)
        if topic not in self._acquired_topics:
            self._acquired_topics.add(topic)
            self.resources.callback(self.release_heartbeat, topic)
        return self._heartbeats[topic].publisher

    def release_heartbeat(self, topic: str) -> None:
        """End the component's use of a heartbeat, whose value is then its fail-safe one."""
        self._acquired_topics.discard(topic)
        if heartbeat := self._heartbeats.get(topic):
            heartbeat.publisher.publish(heartbeat.value)
        self._remove_unused_heartbeats()

    def on_configure(self, _: Any) -> Any:
        try:
            self._construct_component()
        except Exception as error:  # rclpy would discard it
            self.configure_error = error
            self.process.call_in_executor(self._release_component)
            return TransitionCallbackReturn.FAILURE
        self.configure_error = None
        return TransitionCallbackReturn.SUCCESS

    def on_activate(self, _: Any) -> Any:
        return self._run_transition(self._activate_component)

    def on_deactivate(self, _: Any) -> Any:
        return self._run_transition(self._deactivate_component)

    def on_cleanup(self, _: Any) -> Any:
        return self._run_transition(self._release_component)

    def on_shutdown(self, _: Any) -> Any:
        return self._run_transition(self._release_component)

    def _run_transition(self, transition: Callable[[], None]) -> Any:
        """Run `transition`. An exception leaves the component in an unknown state, so it ends the process."""
        try:
            transition()
        except Exception as error:
            if self.process.executor is None:
                self.get_logger().error(f"{type(error).__name__}: {summarize_error(error)}")
            self.process.abort(error)
            return TransitionCallbackReturn.ERROR
        return TransitionCallbackReturn.SUCCESS

    def _construct_component(self) -> None:
        from sysuq_ros.ros.parameters import CommonSettings

        settings = self.node_parameters.read(CommonSettings)
        self.process.set_hang_timeout(self.node_type.name, settings.hang_timeout)
        with self.process.watchdog.create_section(
            f"configuring {self.get_name()}", "configure_timeout", settings.configure_timeout
        ):
            self.component = self.node_type.import_class()(self)
        self._check_qos_overrides()
        self.component.create_services()

    def _activate_component(self) -> None:
        assert self.component
        self.process.bus.refresh()  # other nodes' listeners switch to this node's outputs
        self.component.activate()

    def _deactivate_component(self) -> None:
        if self.component and self.component.is_active:
            self.component.deactivate()
            self._publish_heartbeats()

    def _release_component(self) -> None:
        with self.resources:
            self._deactivate_component()
            component, self.component = self.component, None
            if component:
                component.close()

    def _check_qos_overrides(self) -> None:
        """Raise InputError for an override whose topic no node uses, unless it may be meant for another process."""
        sources = self.process.parameter_sources
        for override in self._qos_overrides:
            if sources.is_addressed_to(self.get_name(), override.parameter_name):
                nodes: Sequence[ManagedNode] = [self]
            elif sources.is_shared(override.parameter_name) or not all(node.component for node in self.process.nodes):
                continue
            else:
                nodes = self.process.nodes
            topics = {topic for node in nodes for topic, entity in node._endpoints if entity == override.entity}
            if override.topic not in topics:
                hint = suggest_choice(override.topic, sorted(topics)) if topics else "remove it"
                raise InputError(
                    f"{self.get_name()}: the parameter '{override.parameter_name}' has no effect, since there is no "
                    f"{override.entity} on {override.topic}: {hint}"
                )
        subscription_overrides = [override for override in self._qos_overrides if override.entity == SUBSCRIPTION]
        for other in (override for node in self.process.nodes for override in node._qos_overrides):
            for override in subscription_overrides:
                if other.parameter_name == override.parameter_name and other.value != override.value:
                    raise InputError(
                        f"the parameter '{override.parameter_name}' has two values, but the nodes of a process share "
                        "one subscription: give them the same value"
                    )

    def _create_dds_publisher(self, message_type: type, topic: str, profile: QoSProfile) -> Any:
        policies = self.get_qos_policies(PUBLISHER, self.resolve_topic_name(topic))
        return self.create_publisher(message_type, topic, apply_policies(profile, policies))

    def _update_flags(self, values: Mapping[str, Any]) -> None:
        """Add or remove each flag, by the parameters so far and their new `values`."""
        parameters = self._flag_parameters = {**self._flag_parameters, **values}
        self._flag_topics = [
            topic
            for flag in self.node_type.flags
            if str(parameters.get(flag.enabling_parameter or "")).lower() not in FALSE_STRINGS
            for topic in (flag.topic, *(flag.list_other_topics(parameters) if flag.list_other_topics else ()))
        ]
        for topic in self._flag_topics:
            if topic not in self._heartbeats:
                self._add_heartbeat(topic, Bool, True)
        self._remove_unused_heartbeats()

    def _add_heartbeat(self, topic: str, message_type: type, fail_safe_value: bool | float) -> None:
        convert = bool if message_type is Bool else float
        # A heartbeat repeats, so it is never lossless: a slow subscriber must not block it.
        publisher = self.create_topic_publisher(
            message_type,
            topic,
            lambda value: message_type(data=convert(value)),
            create_qos_profile(lossless=False),
            retains_message=True,
        )
        self._heartbeats[topic] = _FailSafeHeartbeat(publisher, fail_safe_value)

    def _remove_unused_heartbeats(self) -> None:
        for topic in self._heartbeats.keys() - {*self._flag_topics, *self._acquired_topics}:
            self._heartbeats.pop(topic).publisher.close()

    def _publish_heartbeats(self) -> None:
        component = self.component if self.component and self.component.is_active else None
        if component:
            component.publish_heartbeats()
        for topic, heartbeat in list(self._heartbeats.items()):  # the loader thread can add one
            if not (component and topic in self._acquired_topics):
                heartbeat.publisher.publish(heartbeat.value)

    def _publish_diagnostics(self) -> None:
        statuses = []
        if self.component and self.component.is_active:
            with self.component.lock:
                statuses = list(self.component.get_statuses())
        state = self.state
        if self.configure_error and state == UNCONFIGURED:
            level, summary = ERROR, f"configure failed: {describe_error(self.configure_error)}"
        else:
            level, summary = OK if state == ACTIVE else WARN, state
        self._diagnostics.publish(Status("lifecycle", level, summary, {"state": state}), statuses)

    def _set_parameters_callback(self, parameters: Sequence[Any]) -> SetParametersResult:
        names = self.node_parameters.names
        values = {parameter.name: parameter.value for parameter in parameters if parameter.name in names}
        if not values:
            return SetParametersResult(successful=True)
        component = self.component if self.state in (INACTIVE, ACTIVE) else None
        try:
            for name in values:
                if self.state != UNCONFIGURED and not (component and self.node_parameters.is_live(name)):
                    raise InputError(f"{name} cannot be set while the node is {self.state}: run `cleanup` first")
            self.node_parameters.validate_update(values)
            if component:
                with component.lock:
                    component.update_parameters(values)
        except InputError as error:
            return SetParametersResult(successful=False, reason=str(error))
        self.node_parameters.update(values)
        self._update_flags(values)
        return SetParametersResult(successful=True)

    def _make_change_state_asynchronous(self) -> None:
        """Run a requested `configure` in the loader thread, since rclpy's service would block the executor."""
        (service,) = (service for service in self.services if service.srv_type is ChangeState)
        rclpy_callback = service.callback

        def change_state(request: Any, response: Any) -> None:
            try:
                rclpy_callback(request, response)
            except RuntimeError:  # before Kilted, an invalid transition raises
                response.success = False

        async def handle_request(request: Any, response: Any) -> Any:
            label = request.transition.label
            if not (label == "configure" if label else request.transition.id == Transition.TRANSITION_CONFIGURE):
                change_state(request, response)
                return response
            future = Future(executor=self.executor)

            def configure() -> None:
                change_state(request, response)
                if self.configure_error:
                    self.get_logger().error(f"configure failed: {describe_error(self.configure_error)}")
                self.process.call_soon(lambda: future.set_result(None))

            self.process.call_in_loader(configure)
            await future
            return response

        service.callback = handle_request
        service.callback_group = ReentrantCallbackGroup()  # the default group would block the timers meanwhile
        service.callback_group.add_entity(service)


def get_parameter_overrides(node: Any) -> dict[str, Any]:
    """Return every value that the command line and the parameter files give `node`, even for an undeclared name."""
    return {name: override.value for name, override in node._parameter_overrides.items()}


def describe_error(error: Exception) -> str:
    """Return one line for a status or a log: an InputError's message, or another exception's type and message."""
    if isinstance(error, InputError):
        return format_options_as_parameters(" ".join(str(error).splitlines()))
    return f"{type(error).__name__}: {summarize_error(error)}"
