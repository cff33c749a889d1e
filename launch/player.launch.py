"""Included by replay.launch.xml. It plays the bag once the nodes are active, and ends the launch after that."""

import asyncio
import os
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from launch import Action, LaunchContext, LaunchDescription
from launch.actions import (
    DeclareLaunchArgument,
    EmitEvent,
    ExecuteProcess,
    OpaqueCoroutine,
    OpaqueFunction,
    RegisterEventHandler,
    SetLaunchConfiguration,
)
from launch.event_handlers import OnProcessExit, OnProcessIO, OnShutdown
from launch.events import IncludeLaunchDescription, Shutdown
from launch.events.process import ProcessExited, ProcessIO, SignalProcess
from launch_ros.actions import Node
from launch_ros.ros_adapters import get_ros_node
from launch_ros.utilities import make_namespace_absolute, prefix_namespace
from lifecycle_msgs.msg import State
from lifecycle_msgs.srv import GetState
from rclpy.client import Client

from sysuq_ros.ros.launch_parameters import get_camera_info_topic, parse_boolean
from sysuq_ros.ros.replay import (
    ReplayController,
    ReplayStep,
    build_player_command,
    count_bag_messages,
    format_qos_overrides,
)
from sysuq_ros.ros.supervision import DRAIN_SIGNAL, get_package_executable
from sysuq_ros.ros.transport import get_transport_environment

ARGUMENTS = ("bag", "camera", "runway", "topics", "rate", "delay", "namespace", "recorder")
PIPELINE_NODE_NAMES = ("detector", "monitor", "tracker")
POLL_PERIOD_S = 0.1
RESPONSE_POLL_COUNT = 20  # a request that is sent before discovery completes can be lost


async def _wait_until_active(clients: Sequence[Client]) -> None:
    """Poll each node's GetState service until the node is active."""
    for client in clients:
        while await _get_state_id(client) != State.PRIMARY_STATE_ACTIVE:
            await asyncio.sleep(POLL_PERIOD_S)


async def _get_state_id(client: Client) -> int:
    if client.service_is_ready():
        future = client.call_async(GetState.Request())
        for _ in range(RESPONSE_POLL_COUNT):
            await asyncio.sleep(POLL_PERIOD_S)
            if future.done():
                return future.result().current_state.id
        client.remove_pending_request(future)
    return State.PRIMARY_STATE_UNKNOWN


def _create_replay_actions(context: LaunchContext) -> list[Action]:
    configurations = context.launch_configurations
    bag, camera, runway, other_topics, rate, delay, namespace, recorder = (configurations[name] for name in ARGUMENTS)
    topics = [camera, get_camera_info_topic(camera), runway, *other_topics.replace(",", " ").split()]
    full_namespace = make_namespace_absolute(prefix_namespace(configurations.get("ros_namespace"), namespace)) or "/"
    node_names = [*PIPELINE_NODE_NAMES, *(["recorder"] if parse_boolean("recorder", recorder) else [])]
    directory = TemporaryDirectory(prefix="sysuq_replay_")
    overrides_path = Path(directory.name) / "qos.yaml"
    overrides_path.write_text(format_qos_overrides(topics))
    player = ExecuteProcess(
        cmd=build_player_command(bag, topics, rate, delay, overrides_path),
        name="player",
        additional_env=get_transport_environment(os.environ),
        output="screen",
    )
    controller = ReplayController()
    ros_node = get_ros_node(context)
    clients = [
        ros_node.create_client(GetState, f"{full_namespace.rstrip('/')}/{name}/get_state") for name in node_names
    ]

    def is_pipeline(action: Action) -> bool:
        return (
            isinstance(action, Node)
            and get_package_executable(action.process_details["cmd"]) == "pipeline"
            and action.expanded_node_namespace.strip("/") == full_namespace.strip("/")
        )

    actions_by_step = {
        None: [],
        ReplayStep.PLAY: [player],
        ReplayStep.DRAIN: [EmitEvent(event=SignalProcess(signal_number=DRAIN_SIGNAL, process_matcher=is_pipeline))],
        ReplayStep.SHUT_DOWN: [EmitEvent(event=Shutdown(reason="the bag is finished"))],
    }

    async def start_player(context: LaunchContext) -> None:
        await _wait_until_active(clients)
        actions = actions_by_step[controller.on_nodes_active()]
        await context.emit_event(IncludeLaunchDescription(LaunchDescription(actions)))

    def on_output(event: ProcessIO) -> None:
        controller.on_player_output(event.text.decode(errors="replace"))

    def on_exit(event: ProcessExited, context: LaunchContext) -> list[Action]:
        if context.is_shutdown:
            return []
        if event.action is player:
            return actions_by_step[controller.on_player_exit(event.returncode)]
        return actions_by_step[controller.on_pipeline_exit(event.returncode)] if is_pipeline(event.action) else []

    return [
        SetLaunchConfiguration("sysuq_frame_count", str(count_bag_messages(bag, camera))),
        RegisterEventHandler(OnProcessIO(target_action=player, on_stdout=on_output, on_stderr=on_output)),
        RegisterEventHandler(OnProcessExit(on_exit=on_exit)),
        RegisterEventHandler(OnShutdown(on_shutdown=lambda *_: directory.cleanup())),
        OpaqueCoroutine(coroutine=start_player),
    ]


def generate_launch_description() -> LaunchDescription:
    return LaunchDescription([*map(DeclareLaunchArgument, ARGUMENTS), OpaqueFunction(function=_create_replay_actions)])
