"""Included before the nodes. It writes their parameters, and ends the launch on invalid settings.

An exception is the only way to give `ros2 launch` an exit code other than 0.
"""

import inspect
import json
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from ament_index_python.packages import get_package_prefix
from launch import Action, LaunchContext, LaunchDescription
from launch.actions import DeclareLaunchArgument, IncludeLaunchDescription, OpaqueFunction, RegisterEventHandler
from launch.event_handlers import OnProcessExit, OnShutdown
from launch.events.process import ProcessExited
from launch.logging import get_logger
from launch.substitutions import TextSubstitution
from launch.utilities import normalize_to_list_of_substitutions, perform_substitutions

from sysuq_ros.core.errors import InputError
from sysuq_ros.ros.launch_parameters import (
    LAUNCH_OPTIONS,
    ProcessParameters,
    add_settings,
    check_argument_applied,
    create_process_parameters,
    get_camera_info_topic,
)
from sysuq_ros.ros.supervision import check_exit_code, check_parameter_file

ARGUMENTS = ("params", "sysuq_executable")


def _find_outermost_include() -> IncludeLaunchDescription | None:
    """Return the action with which `ros2 launch`, or another package's file, is including one of this package's files.

    Launch configurations do not tell its arguments from the including file's own variables, and launch has no API for
    the current action. It visits actions recursively, so that action is on the call stack.
    """
    outermost_include = None
    frame = inspect.currentframe()
    while frame := frame.f_back:
        for value in frame.f_locals.values():
            if isinstance(value, IncludeLaunchDescription):
                path = Path(value.launch_description_source.location)
                if path.suffix == ".xml" and path.resolve().parent == Path(__file__).resolve().parent:
                    outermost_include = value
    return outermost_include


def _list_parameters() -> dict[str, list[str]]:
    executable = Path(get_package_prefix("sysuq_ros")) / "lib/sysuq_ros/list_parameters"
    result = subprocess.run([executable], stdout=subprocess.PIPE)
    if result.returncode:
        raise InputError(f"{executable} failed with exit code {result.returncode}: see its error above")
    return json.loads(result.stdout)


def _create_parameters(context: LaunchContext) -> dict[str, ProcessParameters]:
    """Return each executable's parameters. An argument that the launch file does not declare is a node parameter."""
    configurations = context.launch_configurations
    include = _find_outermost_include()
    if include is None:
        get_logger("sysuq_ros").warning("only declared launch arguments apply: set other parameters in params:=FILE")
        return create_process_parameters(configurations["sysuq_executable"], configurations)

    source = include.launch_description_source
    file_name = Path(source.location).name
    declared_names = {argument.name for argument in source.get_launch_description(context).get_launch_arguments()}
    settings = {}
    for name_substitutions, value_substitutions in include.launch_arguments:
        name = perform_substitutions(context, normalize_to_list_of_substitutions(name_substitutions))
        value_parts = normalize_to_list_of_substitutions(value_substitutions)
        if name not in (*declared_names, *LAUNCH_OPTIONS):
            settings[name] = configurations[name]
        elif all(isinstance(part, TextSubstitution) for part in value_parts):  # others may not evaluate the same twice
            check_argument_applied(name, perform_substitutions(context, value_parts), configurations[name], file_name)

    processes = create_process_parameters(
        configurations["sysuq_executable"], configurations, has_simulator=file_name == "demo.launch.xml"
    )
    if settings:
        add_settings(processes.values(), settings, _list_parameters(), declared_names - {"sysuq_executable"})
    return processes


def _write_parameters(context: LaunchContext) -> list[Action]:
    """Write EXECUTABLE.yaml for each process, into the directory that $(var sysuq_parameters) then names."""
    check_parameter_file(context.launch_configurations["params"])
    processes = _create_parameters(context)
    directory = TemporaryDirectory(prefix="sysuq_parameters_")
    for executable, parameters in processes.items():
        (Path(directory.name) / f"{executable}.yaml").write_text(parameters.format_yaml(), encoding="utf-8")
    context.launch_configurations["sysuq_parameters"] = directory.name
    context.launch_configurations["sysuq_camera_info"] = get_camera_info_topic(
        context.launch_configurations.get("camera", "")
    )
    return [RegisterEventHandler(OnShutdown(on_shutdown=lambda *_: directory.cleanup()))]


def _on_process_exit(event: ProcessExited, context: LaunchContext) -> None:
    if not context.is_shutdown:
        check_exit_code(event.cmd, event.returncode)


def generate_launch_description() -> LaunchDescription:
    return LaunchDescription(
        [
            *map(DeclareLaunchArgument, ARGUMENTS),
            OpaqueFunction(function=_write_parameters),
            RegisterEventHandler(OnProcessExit(on_exit=_on_process_exit)),
        ]
    )
