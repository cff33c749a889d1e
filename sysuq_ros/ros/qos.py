"""QoS profiles, and the standard `qos_overrides.<topic>.<publisher|subscription>.<policy>` parameters.

rclpy's QoSOverridingOptions is not used: it would fix the reliability of a subscription that adapts to its publishers,
and it ignores a misspelled policy.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from rclpy.duration import Duration
from rclpy.qos import DurabilityPolicy, HistoryPolicy, LivelinessPolicy, QoSProfile, ReliabilityPolicy

from sysuq_ros.core.errors import InputError, suggest_choice

QOS_OVERRIDE_PREFIX = "qos_overrides."
PUBLISHER = "publisher"
SUBSCRIPTION = "subscription"
MAX_DEPTH = 2**31 - 1

_ENUM_POLICIES = {
    "history": (HistoryPolicy, ("keep_last", "keep_all", "system_default")),
    "reliability": (ReliabilityPolicy, ("reliable", "best_effort", "system_default")),
    "durability": (DurabilityPolicy, ("volatile", "transient_local", "system_default")),
    "liveliness": (LivelinessPolicy, ("automatic", "manual_by_topic", "system_default")),
}
_DURATION_POLICIES = ("deadline", "lifespan", "liveliness_lease_duration")
_POLICY_NAMES = (*_ENUM_POLICIES, "depth", *_DURATION_POLICIES)


class QosOverride(NamedTuple):
    parameter_name: str
    topic: str
    entity: str  # PUBLISHER or SUBSCRIPTION
    policy: str
    value: Any  # as QoSProfile takes it


def create_qos_profile(lossless: bool, reliable: bool = True, depth: int = 10, is_latched: bool = False) -> QoSProfile:
    return QoSProfile(
        depth=depth,
        history=HistoryPolicy.KEEP_ALL if lossless else HistoryPolicy.KEEP_LAST,
        reliability=ReliabilityPolicy.RELIABLE if reliable else ReliabilityPolicy.BEST_EFFORT,
        durability=DurabilityPolicy.TRANSIENT_LOCAL if is_latched else DurabilityPolicy.VOLATILE,
    )


def apply_policies(profile: QoSProfile, policies: Mapping[str, Any]) -> QoSProfile:
    """Set `policies`, by name, in `profile` and return it."""
    for name, value in policies.items():
        setattr(profile, name, value)
    return profile


def parse_qos_override(parameter_name: str, value: Any) -> QosOverride:
    """Parse a parameter whose name starts with QOS_OVERRIDE_PREFIX. Raise InputError if it is invalid."""
    parts = parameter_name.split(".")
    if len(parts) != 4 or not parts[1].startswith("/"):
        raise InputError(
            f"unknown parameter '{parameter_name}': write {QOS_OVERRIDE_PREFIX}/FULL/TOPIC.{SUBSCRIPTION}.POLICY, "
            f"or {PUBLISHER} for an output"
        )
    _, topic, entity, policy = parts
    for part, choices in ((entity, (PUBLISHER, SUBSCRIPTION)), (policy, _POLICY_NAMES)):
        if part not in choices:
            raise InputError(f"unknown '{part}' in the parameter '{parameter_name}': {suggest_choice(part, choices)}")
    return QosOverride(parameter_name, topic, entity, policy, _parse_policy_value(parameter_name, policy, value))


def _parse_policy_value(parameter_name: str, policy: str, value: Any) -> Any:
    if policy in _ENUM_POLICIES:
        policy_type, choices = _ENUM_POLICIES[policy]
        if str(value).lower() not in choices:
            raise InputError(f"{parameter_name}: unknown value '{value}': {suggest_choice(str(value), choices)}")
        return policy_type[value.upper()]
    if policy == "depth":
        if type(value) is not int or not 1 <= value <= MAX_DEPTH:
            raise InputError(f"{parameter_name}: the value must be an integer from 1 to {MAX_DEPTH}, not {value!r}")
        return value
    if type(value) is not int or value < 0:
        raise InputError(f"{parameter_name}: the value must be an integer of nanoseconds from 0 up, not {value!r}")
    return Duration(nanoseconds=value)
