"""The executable `list_parameters`. `ros2 launch` calls it, since the system's Python cannot import the nodes."""

import json

from sysuq_ros.nodes.main import NODE_TYPES


def get_parameter_names_by_node() -> dict[str, list[str]]:
    return {name: sorted(node_type.import_class().get_parameter_names()) for name, node_type in NODE_TYPES.items()}


def print_parameter_names() -> None:
    print(json.dumps(get_parameter_names_by_node(), indent=2))
