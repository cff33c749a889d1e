"""The executables. Each runs one lifecycle node; `pipeline` runs several, which exchange objects without DDS.

Nothing heavy is imported here, so that the flags are published as early as possible.
"""

import os
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from sysuq_ros.core.errors import InputError, format_options_as_parameters, suggest_choice, summarize_error
from sysuq_ros.ros.drain import Drain
from sysuq_ros.ros.node_type import Flag, NodeType
from sysuq_ros.ros.parameter_check import (
    NodeParameterNames,
    ParameterSources,
    check_parameter_names,
    find_unmatched_sections,
)
from sysuq_ros.ros.supervision import DRAIN_SIGNAL, INVALID_SETTINGS_EXIT_CODE, READY_PREFIX
from sysuq_ros.ros.transport import configure_transport
from sysuq_ros.ros.watchdog import FAILURE_EXIT_STATUS, NodeFailureError
from sysuq_ros.tracking.zone_names import list_zone_flag_topics

if TYPE_CHECKING:
    from sysuq_ros.ros.process import ProcessContext

# In the order of data flow.
NODE_TYPES = {
    node_type.name: node_type
    for node_type in (
        NodeType("simulator", "sysuq_ros.nodes.simulator_node", "SimulatorNode", publishes_images=True),
        NodeType("injector", "sysuq_ros.nodes.injector_node", "InjectorNode", publishes_images=True),
        NodeType("detector", "sysuq_ros.nodes.detector_node", "DetectorNode"),
        NodeType("classifier", "sysuq_ros.nodes.classifier_node", "ClassifierNode"),
        NodeType("monitor", "sysuq_ros.nodes.monitor_node", "MonitorNode", (Flag("out_of_calibration"),)),
        NodeType(
            "tracker",
            "sysuq_ros.nodes.tracker_node",
            "TrackerNode",
            (Flag("incursion", "advisory", list_zone_flag_topics),),
        ),
        NodeType("dashboard", "sysuq_ros.nodes.dashboard_node", "DashboardNode", publishes_images=True),
        NodeType("recorder", "sysuq_ros.nodes.recorder_node", "RecorderNode"),
    )
}
NODE_NAMES = tuple(NODE_TYPES)
DEFAULT_STAGES = ("detector", "tracker", "monitor")
STAGES_PARAMETER = "stages"
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
THREAD_JOIN_TIMEOUT_S = 1.0


def run_process(node_names: Sequence[str] | None) -> None:
    """Run the named nodes, or with None those of the parameter `stages`, until a signal or an error ends them."""
    stop_event = threading.Event()
    drain_event = threading.Event()
    for signal_number in STOP_SIGNALS:  # instead of rclpy's handlers, which can interrupt a shutdown
        signal.signal(signal_number, lambda *_: stop_event.set())
    signal.signal(DRAIN_SIGNAL, lambda *_: drain_event.set())
    try:
        if not find_spec("rclpy"):
            raise InputError("the nodes need ROS 2: source its setup.bash first, or try `make live`")
        if node_names is None or any(NODE_TYPES[name].publishes_images for name in node_names):
            configure_transport()
        _initialize_ros()
    except InputError as error:
        sys.exit(_report_error(error))

    from rclpy.executors import SingleThreadedExecutor

    from sysuq_ros.ros.process import ProcessContext

    process = ProcessContext(SingleThreadedExecutor(), ParameterSources.from_arguments(sys.argv))
    process.watchdog.start(STOP_SIGNALS)
    exit_status = 0
    try:
        pipeline_node = _create_nodes(process, node_names)
        process.call_in_loader(lambda: start_nodes(process, pipeline_node))
        _spin(process, stop_event, drain_event)
    except Exception as error:
        exit_status = _report_error(error)
    _shut_down_nodes(process)
    # Finalizing the interpreter takes seconds on a loaded machine, and is unsafe under a hung or loading thread.
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(exit_status)


def start_nodes(process: "ProcessContext", pipeline_node: Any = None) -> None:
    """Check the parameters, and configure and activate each node that has `autostart`. It runs in the loader thread."""
    from sysuq_ros.core.jit_processes import request_background_compilation
    from sysuq_ros.ros.lifecycle import ACTIVE, INACTIVE
    from sysuq_ros.ros.parameters import CommonSettings

    _check_parameters(process, pipeline_node)
    nodes = [node for node in process.nodes if node.node_parameters.read(CommonSettings).autostart]
    if {"tracker", "monitor"} <= {node.node_type.name for node in nodes}:
        request_background_compilation("codecs", "tracker")  # the tracker is configured last
    for node in nodes:
        node.trigger_configure()
        if node.configure_error:
            raise node.configure_error

    def activate_nodes() -> None:
        """Activate all in one callback, so that no node misses a frame that another one gets."""
        for node in nodes:
            if node.state == INACTIVE:
                node.trigger_activate()
        if all(node.state == ACTIVE for node in process.nodes):
            _print_line(f"{READY_PREFIX} {', '.join(node.node_type.name for node in process.nodes)}")

    process.call_in_executor(activate_nodes)


def _initialize_ros() -> None:
    import rclpy
    from rclpy.logging import LoggingSeverity, set_logger_level
    from rclpy.signals import SignalHandlerOptions

    set_logger_level("rcl", LoggingSeverity.FATAL)  # it would log the error that it also raises
    try:
        rclpy.init(signal_handler_options=SignalHandlerOptions.NO)
    except RuntimeError as error:
        reason = re.sub(r", at \S+:\d+", "", summarize_error(error))  # without the location in rcl's source
        hint = "check the parameter file and the other arguments"
        if "Sequence should be of same type" in reason:
            hint = "in a list with a decimal number, write every number with a point, as in [0.0, 1.5]"
        raise InputError(f"ROS cannot start ({reason}): {hint}") from None


def _create_nodes(process: "ProcessContext", node_names: Sequence[str] | None) -> Any:
    """Add the nodes to the executor, unconfigured. Return the node `pipeline`, or None for a single node."""
    import rclpy
    from rclpy.clock import Clock, ClockType
    from rclpy.exceptions import ParameterException

    from sysuq_ros.ros.lifecycle import ManagedNode
    from sysuq_ros.ros.participant import open_participant
    from sysuq_ros.ros.topics import REFRESH_PERIOD_S

    pipeline_node = None
    first_node = open_participant("start")
    try:
        if node_names is None:
            pipeline_node = rclpy.create_node("pipeline")
            process.executor.add_node(pipeline_node)
            node_names = _read_stages(pipeline_node)
        for name in node_names:
            process.executor.add_node(ManagedNode(NODE_TYPES[name], process))
    except ParameterException as error:  # of a parameter that ROS declares itself, such as use_sim_time
        raise InputError(f"ROS rejects a parameter ({summarize_error(error)}): correct its value") from None
    finally:
        first_node.destroy_node()
    process.nodes[0].create_timer(REFRESH_PERIOD_S, process.bus.refresh, clock=Clock(clock_type=ClockType.STEADY_TIME))
    return pipeline_node


def _read_stages(pipeline_node: Any) -> list[str]:
    """Return the names in the parameter `stages`, in the order of data flow."""
    from rcl_interfaces.msg import ParameterDescriptor

    descriptor = ParameterDescriptor(
        description="The nodes to run in this process.", read_only=True, dynamic_typing=True
    )
    value = pipeline_node.declare_parameter(STAGES_PARAMETER, list(DEFAULT_STAGES), descriptor).value
    if value in (None, ""):
        value = list(DEFAULT_STAGES)
    entries = value if isinstance(value, list) else str(value).split(",")
    names = [name for entry in entries if (name := str(entry).strip().lower())]
    for name in names or [str(value)]:
        if name not in NODE_TYPES:
            raise InputError(f"unknown stage '{name}' in {STAGES_PARAMETER}: {suggest_choice(name, NODE_NAMES)}")
    return [name for name in NODE_NAMES if name in names]


def _check_parameters(process: "ProcessContext", pipeline_node: Any) -> None:
    from sysuq_ros.ros.lifecycle import get_parameter_overrides
    from sysuq_ros.ros.qos import QOS_OVERRIDE_PREFIX

    for node in process.nodes:
        node.declare_settings()
    all_names = []
    for node in (*process.nodes, *filter(None, [pipeline_node])):
        override_names = get_parameter_overrides(node).keys()
        # The nodes check QoS overrides themselves, once their topics are known.
        qos_names = {name for name in override_names if name.startswith(QOS_OVERRIDE_PREFIX)}
        names = NodeParameterNames(node.get_name(), {*node.get_parameters_by_prefix(""), *qos_names}, override_names)
        all_names.append(names)
        for section in find_unmatched_sections(process.parameter_sources, names):
            node.get_logger().warning(
                f"{section.path} sets {', '.join(sorted(section.parameter_names))} only for a '{names.node_name}' in "
                f"another namespace: write /**/{names.node_name} to address {node.get_fully_qualified_name()}"
            )
    is_pipeline = pipeline_node is not None
    for name in sorted(check_parameter_names(process.parameter_sources, all_names, _list_all_parameters, is_pipeline)):
        pipeline_node.get_logger().warning(f"the parameter '{name}' has no effect: its node is not in stages")


def _list_all_parameters() -> Iterator[tuple[str, Collection[str]]]:
    """Yield each executable's name and parameter names."""
    yield "pipeline", (STAGES_PARAMETER,)
    for node_type in NODE_TYPES.values():
        yield f"{node_type.name}_node", node_type.import_class().get_parameter_names()


def _spin(process: "ProcessContext", stop_event: threading.Event, drain_event: threading.Event) -> None:
    drain = None
    while not stop_event.is_set():
        process.spin_once()
        if not drain_event.is_set():
            continue
        components = [node.component for node in process.nodes if node.component]
        if len(components) < len(process.nodes):
            if process.is_loading:
                continue
            return
        drain = drain or Drain(components)
        if drain.is_complete(time.monotonic()):
            print(drain.format_summary(), flush=True)
            return


def _shut_down_nodes(process: "ProcessContext") -> None:
    """Shut every node down and leave DDS, without waiting for a hung or loading thread."""
    import rclpy

    from sysuq_ros.ros.lifecycle import ACTIVE, INACTIVE, UNCONFIGURED

    process.stop_loader()
    for node in process.nodes:  # upstream first, so that nothing is passed to a node that has stopped
        if node.state in (UNCONFIGURED, INACTIVE, ACTIVE):
            node.trigger_shutdown()
    process.bus.close()
    process.join_threads(THREAD_JOIN_TIMEOUT_S)
    if not process.is_loading:
        for node in process.executor.get_nodes():
            node.destroy_node()
        rclpy.try_shutdown()


def _report_error(error: Exception) -> int:
    """Print `error`, and return the exit status."""
    if isinstance(error, InputError):
        _print_line(f"error: {format_options_as_parameters(' '.join(str(error).splitlines()))}")
        return INVALID_SETTINGS_EXIT_CODE
    if isinstance(error, NodeFailureError):
        _print_line(f"error: {error}: exiting, so that launch restarts the process")
    else:
        traceback.print_exception(error)
    return FAILURE_EXIT_STATUS


def _print_line(line: str) -> None:
    """Print without ROS's logger, whose level could hide the line."""
    print(line, file=sys.stderr, flush=True)


# The entry points, which have the executables' names.
simulator_node = partial(run_process, ["simulator"])
injector_node = partial(run_process, ["injector"])
detector_node = partial(run_process, ["detector"])
classifier_node = partial(run_process, ["classifier"])
monitor_node = partial(run_process, ["monitor"])
tracker_node = partial(run_process, ["tracker"])
dashboard_node = partial(run_process, ["dashboard"])
recorder_node = partial(run_process, ["recorder"])
pipeline = partial(run_process, None)
