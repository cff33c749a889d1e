"""Converts launch arguments into node parameters, and rejects an argument that would have no effect.

`ros2 launch` runs on the system's Python, so this module imports only what `launch` itself needs.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import yaml

from sysuq_ros.core.errors import InputError, suggest_choice
from sysuq_ros.ros.parameter_check import is_parameter_listed

# Read by `launch` itself.
LAUNCH_OPTIONS = ("launch-prefix", "launch-prefix-filter", "sigterm_timeout", "sigkill_timeout", "emulate_tty")
QOS_OVERRIDE_PREFIX = "qos_overrides."
# rcl merges sections that have the same key, and applies them in the order in which the keys first appear. Under /**,
# an argument would lose to a node's own section in a parameter file that also has /**. This key matches the same nodes.
ANY_NODE = "/**/**"


@dataclass
class ProcessParameters:
    """The parameters of one process that override those of the `params` file."""

    node_names: tuple[str, ...]
    shared_values: dict[str, Any]
    values_by_node: dict[str, dict[str, Any]] = field(default_factory=dict)

    def format_yaml(self) -> str:
        sections = {ANY_NODE: self.shared_values}
        sections |= {f"{ANY_NODE}/{name}": values for name, values in self.values_by_node.items()}
        return yaml.dump(
            {key: {"ros__parameters": values} for key, values in sections.items()},
            Dumper=_ParameterDumper,
            sort_keys=False,
            allow_unicode=True,
        )


class _ParameterDumper(yaml.SafeDumper):
    """Writes YAML that rcl reads the same way: it has no aliases, and takes more unquoted words for booleans."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_quoted_string(self, value: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", value, style='"')


_ParameterDumper.add_representer(str, _ParameterDumper.represent_quoted_string)


def create_process_parameters(
    executable: str, arguments: Mapping[str, str], has_simulator: bool = False
) -> dict[str, ProcessParameters]:
    """Return the parameters of each process that a launch starts, by executable.

    `executable` is the main one, `pipeline` or `monitor_node`. `arguments` are the launch file's declared arguments.
    """

    def parse_booleans(*names: str) -> dict[str, bool]:
        return {name: parse_boolean(name, arguments[name]) for name in names}

    def select_given(name: str) -> dict[str, str]:
        return {name: arguments[name]} if arguments[name] else {}  # otherwise the `params` file has it

    clock_values = parse_booleans("use_sim_time", "check_age")
    # Observers are never lossless, or they could slow the chain.
    observer_values = clock_values | {"lossless": False}
    main_values: dict[str, Any] = clock_values | select_given("calibration")
    processes = {}
    if executable == "pipeline":
        stages: tuple[str, ...] = ("detector", "monitor", "tracker")
        if parse_boolean("injector", arguments["injector"]):
            stages = ("injector", *stages)
        main_values |= {"stages": ",".join(stages), **select_given("model"), "monitor": "required"}
        main_values |= parse_booleans("lossless")
        if arguments["advisory"]:
            main_values |= parse_booleans("advisory")
        observer_values["check_age"] = parse_boolean("watchers_check_age", arguments["watchers_check_age"])
        processes[executable] = ProcessParameters(stages, main_values)
        processes["dashboard_node"] = ProcessParameters(("dashboard",), dict(observer_values))
    else:
        processes[executable] = ProcessParameters(("monitor",), main_values)
    if parse_boolean("recorder", arguments["recorder"]):
        processes["recorder_node"] = ProcessParameters(
            ("recorder",), observer_values | {"folder": arguments["recordings"]}
        )
    if has_simulator:
        processes["simulator_node"] = ProcessParameters(("simulator",), dict(clock_values))
    return processes


def add_settings(
    processes: Iterable[ProcessParameters],
    settings: Mapping[str, str],
    parameter_names_by_node: Mapping[str, Collection[str]],
    argument_names: Collection[str] = (),
) -> None:
    """Add each of `settings`, whose keys are PARAMETER or NODE.PARAMETER, to the processes that read it.

    Raise InputError if none does. `argument_names` are the declared arguments, for suggestions.
    """
    process_by_node = {name: process for process in processes for name in process.node_names}
    for key, text in settings.items():
        node_name, separator, name = key.partition(".")
        if key.startswith(QOS_OVERRIDE_PREFIX):
            raise InputError(f"the launch argument '{key}' names no node: write NODE.{key}")
        owners = [owner for owner, names in parameter_names_by_node.items() if is_parameter_listed(key, names)]
        names_node = bool(separator) and not owners
        if names_node:
            owners = [node_name] if node_name in parameter_names_by_node else []
            if owners and not (
                name.startswith(QOS_OVERRIDE_PREFIX) or is_parameter_listed(name, parameter_names_by_node[node_name])
            ):
                hint = suggest_choice(name, parameter_names_by_node[node_name])
                raise InputError(f"unknown parameter '{name}' in the launch argument '{key}': {hint}")
            if not owners:
                hint = suggest_choice(node_name, process_by_node)
                raise InputError(f"unknown node '{node_name}' in the launch argument '{key}': {hint}")
        elif not owners:
            choices = {*argument_names, *(name for node in process_by_node for name in parameter_names_by_node[node])}
            raise InputError(f"unknown launch argument '{key}': {suggest_choice(key, sorted(choices))}")
        receivers = [process_by_node[owner] for owner in owners if owner in process_by_node]
        if not receivers:
            raise InputError(
                f"{key}:={text} has no effect: it is a parameter of the {' or '.join(owners)}, "
                "which this launch does not start"
            )
        for process in receivers:
            if names_node:
                process.values_by_node.setdefault(node_name, {})[name] = _parse_value(text)
            else:
                process.shared_values[key] = _parse_value(text)


def get_camera_info_topic(camera_topic: str) -> str:
    """Return the CameraInfo topic beside the image topic `camera_topic`, as image_transport names it."""
    namespace, separator, _ = camera_topic.removesuffix("/compressed").rpartition("/")
    return f"{namespace}{separator}camera_info"


def check_argument_applied(name: str, given_value: str, applied_value: str, file_name: str) -> None:
    """Raise InputError if the launch file has replaced the value that was given for its argument `name`."""
    if _parse_value(given_value) != _parse_value(applied_value):
        raise InputError(
            f"{name}:={given_value} has no effect, since {file_name} sets {name}:={applied_value}: "
            "use onboard.launch.xml"
        )


def parse_boolean(name: str, text: str) -> bool:
    value = _parse_value(text)
    if value not in (True, False):
        raise InputError(f"{name}:={text} is not a boolean: give true or false")
    return bool(value)


def _parse_value(text: str) -> Any:
    """Parse `text` as YAML, as `--ros-args -p` does. A value that no parameter can hold stays a string."""
    try:
        value = yaml.safe_load(text)
    except (yaml.YAMLError, ValueError):  # ValueError: an invalid date
        return text
    if isinstance(value, bool | int | float):
        return value
    if value == []:
        return ""
    if isinstance(value, list):
        element_types = set(map(type, value))
        if element_types == {int, float}:  # ROS arrays have one type
            return list(map(float, value))
        if len(element_types) == 1 and element_types <= {bool, int, float, str}:
            return value
    return value if isinstance(value, str) and text.startswith(("'", '"')) else text
