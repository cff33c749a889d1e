"""Declares settings models as ROS parameters, with their descriptions and ranges."""

import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, Field
from pydantic.fields import FieldInfo
from rcl_interfaces.msg import FloatingPointRange, IntegerRange, ParameterDescriptor

from sysuq_ros.core.errors import InputError
from sysuq_ros.core.settings import Settings, SettingsT, split_commas, validate_settings
from sysuq_ros.ros.watchdog import DEFAULT_CONFIGURE_TIMEOUT_S, DEFAULT_HANG_TIMEOUT_S

PACKAGE_URL_PREFIX = "package://sysuq_ros/"
UNCONFIGURED_ONLY = "It can be set only while the node is unconfigured."


class CommonSettings(Settings):
    autostart: bool = Field(True, description="Configure and activate the node when its process starts.")
    lossless: bool = Field(False, description="Drop no message, however slow: for replays. No age is checked.")
    timeout: float = Field(1.0, ge=0.05, le=3600, description="Seconds without a message until an input is stale.")
    check_age: bool = Field(
        True, description="Reject stamps that differ from the clock by over `timeout`. Disable it for another clock."
    )
    bit_depth: int = Field(16, ge=8, le=16, description="The bits that the sensor uses of a 16-bit image.")
    hang_timeout: float = Field(
        DEFAULT_HANG_TIMEOUT_S, ge=1, le=86_400, description="Seconds for one callback, after which the process exits."
    )
    configure_timeout: float = Field(
        DEFAULT_CONFIGURE_TIMEOUT_S, ge=1, le=86_400, description="Seconds to configure, after which the process exits."
    )


class ParameterGroup(NamedTuple):
    """For each NAME in the parameter `list_name`, the fields of `model` are the parameters NAME.FIELD, as in Nav2."""

    list_name: str
    model: type[BaseModel]


class NodeParameters:
    """The parameters of a node. An empty string means no value, and a given value counts as set even at its default."""

    def __init__(
        self,
        node: Any,
        models: Sequence[type[BaseModel]],
        overrides: Mapping[str, Any],
        live_names: Collection[str],
        group: ParameterGroup | None = None,
    ) -> None:
        """Declare each field of `models` on `node`. Raise InputError if a value in `overrides` is invalid."""
        self._node = node
        self._node_name: str = node.get_name()
        self._models = models
        self._group = group
        self._live_names = live_names
        self.names = {name for model in models for name in model.model_fields}
        self._values = {
            name: value for name, value in overrides.items() if name in self.names or self._is_in_group(name)
        }
        self.validate_update(self._values)
        for model in models:
            self._declare(self.read(model), "")
        self._declare_group()

    def is_live(self, name: str) -> bool:
        """Return whether the parameter can be set while the node is configured."""
        return (self._group.list_name if self._group and self._is_in_group(name) else name) in self._live_names

    def read(self, model: type[SettingsT], new_values: Mapping[str, Any] = {}) -> SettingsT:
        """Return the parameters' values as `model`, with `new_values` applied."""
        if model not in self._models:
            raise TypeError(f"{model.__name__} is not in the node's settings_models")
        return self._validate(model, new_values, "")

    def read_group(self, new_values: Mapping[str, Any] = {}) -> dict[str, Any]:
        """Return the group's model for each listed name, with `new_values` applied."""
        if self._group is None:
            return {}
        names = split_commas({**self._values, **new_values}.get(self._group.list_name)) or ()
        return {str(name): self._validate(self._group.model, new_values, f"{name}.") for name in names}

    def get_value(self, name: str) -> Any:
        """Return the value that was given for `name`, or None."""
        return _resolve_package_url(self._values.get(name))

    def validate_update(self, values: Mapping[str, Any]) -> None:
        """Raise InputError if a model is invalid with `values` applied, or if one of them would have no effect."""
        for model in self._models:
            self._validate(model, values, "")
        listed_names = self.read_group(values)
        for name in filter(self._is_in_group, values):
            assert self._group
            if (prefix := name.partition(".")[0]) not in listed_names:
                raise InputError(f"{self._node_name}: {name} has no effect: add '{prefix}' to {self._group.list_name}")

    def update(self, values: Mapping[str, Any]) -> None:
        self._values = {**self._values, **values}
        self._declare_group()

    def _is_in_group(self, name: str) -> bool:
        return self._group is not None and name.partition(".")[2] in self._group.model.model_fields

    def _declare_group(self) -> None:
        for name, settings in self.read_group().items():
            self._declare(settings, f"{name}.")

    def _declare(self, settings: BaseModel, prefix: str) -> None:
        """The model validates first: unlike rclpy it accepts an integer for a float, and its errors name the fix."""
        for field_name, field in type(settings).model_fields.items():
            name = prefix + field_name
            if self._node.has_parameter(name):  # two models share it
                continue
            # A scalar is declared as the model converted it, so that it has the type of its range.
            is_scalar = isinstance(field.default, int | float | str)
            value = getattr(settings, field_name) if is_scalar else self._values.get(name, field.default)
            descriptor = _create_descriptor(field, self.is_live(name))
            self._node.declare_parameter(name, _convert_to_parameter_value(value), descriptor, ignore_override=True)
            self.names.add(name)  # only now, since declaring it calls the node's callback for set parameters

    def _validate(self, model: type[SettingsT], new_values: Mapping[str, Any], prefix: str) -> SettingsT:
        values = {**self._values, **new_values}
        model_values = {
            name: _resolve_package_url(value)
            for name in model.model_fields
            if (value := values.get(prefix + name)) not in (None, "")
        }
        return validate_settings(
            model, model_values, f"{self._node_name}: {prefix[:-1]}" if prefix else self._node_name
        )


def _resolve_package_url(value: Any) -> Any:
    """Expand PACKAGE_URL_PREFIX, since a parameter file cannot know where the package is installed."""
    if isinstance(value, str) and value.startswith(PACKAGE_URL_PREFIX):
        return str(Path(__file__).parents[1] / value.removeprefix(PACKAGE_URL_PREFIX))
    return value


def _convert_to_parameter_value(value: Any) -> Any:
    if value in (None, ()):
        return ""
    if isinstance(value, tuple):
        return list(value)
    return str(value) if isinstance(value, Path) else value


def _create_descriptor(field: FieldInfo, is_live: bool) -> ParameterDescriptor:
    limits = {
        name: getattr(constraint, name)
        for constraint in field.metadata
        for name in ("ge", "gt", "le", "lt")
        if hasattr(constraint, name)
    }
    minimum = limits.get("ge", limits.get("gt"))
    maximum = limits.get("le", limits.get("lt"))
    descriptor = ParameterDescriptor(
        description=field.description or "",
        additional_constraints="" if is_live else UNCONFIGURED_ONLY,
        dynamic_typing=True,
    )
    if minimum is not None and isinstance(field.default, float):
        descriptor.floating_point_range = [
            FloatingPointRange(from_value=float(minimum), to_value=float(maximum or sys.float_info.max))
        ]
    elif minimum is not None:
        descriptor.integer_range = [IntegerRange(from_value=minimum, to_value=maximum or sys.maxsize)]
    return descriptor
