"""Finds parameters that were given but that no node would read. ROS ignores them silently.

rclpy merges all sources into one mapping for each node, so the command line and the files are parsed again here to
tell whom a parameter was meant for.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from sysuq_ros.core.errors import InputError, suggest_choice

WILDCARDS = ("**", "*")
PARAMETERS_KEY = "ros__parameters"
MIN_NODE_NAME_SIMILARITY = 0.8
GROUP_PLACEHOLDER = "NAME"  # in a list of parameters, NAME.polygon stands for that parameter of every zone


def is_parameter_listed(name: str, listed_names: Collection[str]) -> bool:
    _, separator, field_name = name.partition(".")
    return name in listed_names or (bool(separator) and f"{GROUP_PLACEHOLDER}.{field_name}" in listed_names)


class ParameterSection(NamedTuple):
    """The parameters of one `-p` argument, or of one section of a parameter file."""

    node_name: str | None  # without its namespace; None for any node
    parameter_names: frozenset[str]
    path: str | None  # None for the command line


@dataclass(frozen=True)
class ParameterSources:
    sections: Sequence[ParameterSection] = field(default_factory=tuple)

    @classmethod
    def from_arguments(cls, arguments: Sequence[str]) -> "ParameterSources":
        """Parse a command line that `rclpy.init` has accepted."""
        sections = []
        for option, value in pairwise(arguments):
            if option in ("-p", "--param"):
                node_name, _, name = value.partition(":=")[0].rpartition(":")
                sections.append(ParameterSection(_get_base_name(node_name), frozenset([name]), None))
            elif option == "--params-file":
                sections += _read_sections(value)
        return cls(sections)

    def is_addressed_to(self, node_name: str, parameter_name: str) -> bool:
        """Return whether the parameter was given for that node by name."""
        return any(
            section.node_name == node_name and parameter_name in section.parameter_names for section in self.sections
        )

    def is_shared(self, parameter_name: str) -> bool:
        """Return whether the parameter may be meant for another process: only a file's wildcard section has it."""
        sections = [
            section
            for section in self.sections
            if section.node_name is None and parameter_name in section.parameter_names
        ]
        return bool(sections) and all(section.path for section in sections)


class NodeParameterNames(NamedTuple):
    node_name: str
    declared_names: Collection[str]
    override_names: Collection[str]  # what ROS delivered to the node


def check_parameter_names(
    sources: ParameterSources,
    nodes: Sequence[NodeParameterNames],
    list_all_parameters: Callable[[], Iterator[tuple[str, Collection[str]]]],
    is_pipeline: bool = False,
) -> set[str]:
    """Raise InputError for a parameter that has no effect. Return those that a pipeline got for an omitted stage.

    `nodes` are those of this process. `list_all_parameters` yields each executable's name and parameter names. It
    imports their modules, so it is called only for a name that this process does not know.
    """
    process_names = {name for node in nodes for name in node.declared_names}
    omitted_stage_names = set()
    for node in nodes:
        command_line_names = {
            name
            for section in sources.sections
            if section.node_name == node.node_name and section.path is None
            for name in section.parameter_names
        }
        for name in sorted({*node.override_names, *command_line_names} - set(node.declared_names)):
            is_addressed = sources.is_addressed_to(node.node_name, name)
            if not is_addressed and name in process_names:
                continue
            is_shared = not is_addressed and sources.is_shared(name)
            owner_name = next(
                (owner for owner, names in list_all_parameters() if is_parameter_listed(name, names)), None
            )
            if owner_name is None:
                choices = set(node.declared_names if is_addressed else process_names)
                if is_shared:
                    choices.update(*(names for _, names in list_all_parameters()))
                raise InputError(
                    f"{node.node_name}: unknown parameter '{name}': {suggest_choice(name, sorted(choices))}"
                )
            if is_shared:
                continue
            if is_addressed or not is_pipeline:
                raise InputError(
                    f"{node.node_name}: the parameter '{name}' has no effect here: give it to {owner_name}"
                )
            omitted_stage_names.add(name)
        for name in sorted(command_line_names - set(node.override_names)):
            raise InputError(
                f"-p {node.node_name}:{name} has no effect, since ROS applies it only in the root namespace: "
                f"write -p {name}, or use the section /**/{node.node_name} of a parameter file"
            )
    for section in sources.sections:
        _check_node_name(section, sources, nodes)
    return omitted_stage_names


def find_unmatched_sections(sources: ParameterSources, node: NodeParameterNames) -> list[ParameterSection]:
    """Return the files' sections for the node's name if none of them reached it, as when the namespace differs."""
    sections = [section for section in sources.sections if section.path and section.node_name == node.node_name]
    return [] if any(section.parameter_names <= set(node.override_names) for section in sections) else sections


def _check_node_name(section: ParameterSection, sources: ParameterSources, nodes: Sequence[NodeParameterNames]) -> None:
    node_by_name = {node.node_name: node for node in nodes}
    name = section.node_name
    if name is None or name in node_by_name:
        return
    if section.path is None:
        (parameter_name,) = section.parameter_names
        raise InputError(f"unknown node '{name}' in -p {name}:{parameter_name}: {suggest_choice(name, node_by_name)}")
    # A file can also configure other programs and renamed nodes, such as tracker2. So a name counts as misspelled only
    # if it resembles a node that has no section, and the section has only that node's parameters.
    base_name = name.removesuffix("_node")
    for match in get_close_matches(base_name.lower(), node_by_name, n=1, cutoff=MIN_NODE_NAME_SIMILARITY):
        is_suffixed = base_name != match and base_name.startswith(match) and not base_name[len(match) :].isalpha()
        has_section = any(other.node_name == match for other in sources.sections)
        if not (is_suffixed or has_section) and section.parameter_names <= set(node_by_name[match].declared_names):
            raise InputError(f"{section.path}: unknown node '{name}': did you mean '{match}'?")


def _get_base_name(node_pattern: str) -> str | None:
    name = node_pattern.rstrip("/").rpartition("/")[2]
    return None if not name or name in WILDCARDS else name


def _read_sections(path: str) -> list[ParameterSection]:
    import yaml

    try:
        # rcl does not resolve YAML's tags, and launch writes !!python/tuple. BaseLoader constructs only strings.
        document = yaml.load(Path(path).read_bytes(), yaml.BaseLoader)
    except (OSError, yaml.YAMLError):  # rcl has read it, but it can be a pipe
        return []
    return list(_find_sections(document, "", path))


def _find_sections(tree: Any, node_pattern: str, path: str) -> Iterator[ParameterSection]:
    for key, value in tree.items() if isinstance(tree, Mapping) else ():
        if key == PARAMETERS_KEY:
            yield ParameterSection(_get_base_name(node_pattern), frozenset(_flatten_names(value)), path)
        else:
            yield from _find_sections(value, f"{node_pattern}/{key}", path)


def _flatten_names(tree: Any) -> Iterator[str]:
    for key, value in tree.items() if isinstance(tree, Mapping) else ():
        if isinstance(value, Mapping):
            yield from (f"{key}.{name}" for name in _flatten_names(value))
        else:
            yield key
