"""What is known of a node before its module is imported. It needs no ROS."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from sysuq_ros.ros.base_node import BaseNode


class Flag(NamedTuple):
    """A Bool heartbeat that is true from the start of the process, and whenever the node is not active."""

    topic: str
    enabling_parameter: str | None = None  # the flag is not published if this is given as false
    list_other_topics: Callable[[Mapping[str, Any]], list[str]] | None = None  # further flags, from the raw parameters


class NodeType(NamedTuple):
    name: str
    module_name: str
    class_name: str
    flags: tuple[Flag, ...] = ()
    publishes_images: bool = False

    def import_class(self) -> type["BaseNode"]:
        return getattr(import_module(self.module_name), self.class_name)
