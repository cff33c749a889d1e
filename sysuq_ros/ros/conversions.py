"""The wire form of the `reading` and `advisory` topics: a DiagnosticArray.

Nodes of one process exchange `ReadingMessage` and `AdvisoryMessage` themselves, without this conversion.
"""

import json
from collections.abc import Sequence
from functools import lru_cache
from math import isfinite
from typing import Any, NamedTuple

import numpy as np
from diagnostic_msgs.msg import DiagnosticArray
from rclpy.serialization import deserialize_message

from sysuq_ros.core.arrays import FloatArray
from sysuq_ros.core.errors import InputError
from sysuq_ros.monitor.reading import Reading, ReadingLimits, decode_health_map, encode_health_map
from sysuq_ros.ros.diagnostics import ERROR, OK, STALE, WARN, Status
from sysuq_ros.ros.ports import StampedMessage
from sysuq_ros.tracking.advisory import Advisory, AdvisoryState, ZoneAdvisory, combine_advisories
from sysuq_ros.tracking.zone_names import MAX_ZONE_COUNT, RUNWAY

# REP 107 reserves ERROR for a faulty component, which a tracker that raises an alert is not.
LEVEL_BY_ADVISORY_STATE = {AdvisoryState.CLEAR: OK, AdvisoryState.OCCUPIED: WARN, AdvisoryState.UNKNOWN: STALE}
OUTLINE_DECIMALS = 2
FOREIGN_PUBLISHER_HINT = "check that no other program publishes this topic"


class ReadingMessage(NamedTuple):
    reading: Reading
    limits: ReadingLimits


class AdvisoryMessage(NamedTuple):
    advisory: Advisory  # of all zones together
    zones: Sequence[ZoneAdvisory] = ()

    @classmethod
    def from_zones(cls, zones: Sequence[ZoneAdvisory]) -> "AdvisoryMessage":
        return cls(combine_advisories({zone.name: zone.advisory for zone in zones}), zones)

    @property
    def is_runway_only(self) -> bool:
        """Whether the runway is the only zone. The first status is then also the zone's, and no other follows."""
        return len(self.zones) == 1 and self.zones[0].name == RUNWAY

    def has_same_states(self, other: "AdvisoryMessage | None") -> bool:
        """Return whether `other` has the same zones with the same advisories, whatever their outlines."""
        if other is self:
            return True
        return other is not None and [zone[:2] for zone in self.zones] == [zone[:2] for zone in other.zones]


def encode_reading(message: StampedMessage) -> DiagnosticArray:
    """Convert a stamped `ReadingMessage`. A value that is None has no key."""
    reading, limits = message.value
    values = {
        "frame": reading.frame,
        "health": reading.health,
        "set_size": reading.set_size,
        "mean_set_size": reading.mean_set_size,
        "evidence": reading.evidence,
        "set_size_limit": limits.set_size,
        "health_limit": limits.health,
        "onset": reading.onset,
        "warming_up": reading.warming_up or None,
        "health_map": None if reading.health_map is None else encode_health_map(reading.health_map),
        "health_map_limit": limits.health_map,
        "image_size": reading.image_size and "{}x{}".format(*reading.image_size),
    }
    level = ERROR if reading.is_alarm else WARN if reading.out_of_calibration else OK
    known_values = {key: value for key, value in values.items() if value is not None}
    return Status("reading", level, reading.cause or "", known_values).to_array("monitor", message)


def decode_reading(data: bytes) -> ReadingMessage:
    """Decode a serialized `reading`. Its prediction set and signal are not on the wire."""
    statuses = deserialize_message(data, DiagnosticArray).status
    if len(statuses) != 1:
        raise InputError(f"the message has {len(statuses)} statuses instead of 1: {FOREIGN_PUBLISHER_HINT}")
    status, values = statuses[0], _get_values(statuses[0], ("frame", "set_size_limit"))
    width, _, height = values.get("image_size", "").partition("x")
    onset = values.get("onset", "")
    reading = Reading(
        frame=int(values["frame"]),
        labels=[],
        set_size=_parse_number(values, "set_size"),
        mean_set_size=_parse_number(values, "mean_set_size"),
        evidence=_parse_number(values, "evidence") or 0.0,
        out_of_calibration=status.level != OK,
        cause=status.message or None,
        onset=int(onset) if onset.isdecimal() else None,  # bags of release 0.2.0 have "None"
        health=_parse_number(values, "health"),
        warming_up=status.level == WARN and "warming_up" in values,
        health_map=decode_health_map(values["health_map"]) if "health_map" in values else None,
        image_size=(int(width), int(height)) if height else None,
    )
    limits = ReadingLimits(
        float(values["set_size_limit"]),
        _parse_number(values, "health_limit"),
        _parse_number(values, "health_map_limit"),
    )
    return ReadingMessage(reading, limits)


def get_advisory_status(advisory: Advisory, zone_name: str | None = None, outline: FloatArray | None = None) -> Status:
    """Return the status of the zone `zone_name`, or without a name that of all zones together."""
    state, cause = advisory
    values = {"state": state.value, "cause": cause}
    if zone_name:
        values["zone"] = zone_name
    if outline is not None:
        values["outline"] = _format_outline(np.asarray(outline, np.float64).tobytes())
    part = f"zone {zone_name}" if zone_name else "advisory"
    return Status(part, LEVEL_BY_ADVISORY_STATE[state], f"{values['state']}: {cause}", values)


def encode_advisory(message: StampedMessage) -> DiagnosticArray:
    """Convert a stamped `AdvisoryMessage`: a status for all zones together, and then one for each."""
    advisory, zones = message.value
    if message.value.is_runway_only:
        outline = zones[0].outline  # it implies the name
        status = get_advisory_status(advisory, RUNWAY if outline is None else None, outline)
        return status._replace(part="advisory").to_array("tracker", message)
    array = get_advisory_status(advisory).to_array("tracker", message)
    array.status += [
        get_advisory_status(zone.advisory, zone.name, zone.outline).to_message("tracker") for zone in zones
    ]
    return array


def decode_advisory(data: bytes) -> AdvisoryMessage:
    """Decode a serialized `advisory`."""
    advisories, zones = [], []
    for status in deserialize_message(data, DiagnosticArray).status:
        values = _get_values(status, ("state", "cause"))
        advisories.append(Advisory(AdvisoryState(values["state"]), values["cause"]))
        outline = np.array(json.loads(values["outline"]), np.float64).reshape(-1, 2) if "outline" in values else None
        if "zone" in values or outline is not None:
            zones.append(ZoneAdvisory(values.get("zone", RUNWAY), advisories[-1], outline))
    if not advisories:
        raise InputError(f"the message has no status: {FOREIGN_PUBLISHER_HINT}")
    return AdvisoryMessage(advisories[0], zones)


@lru_cache(maxsize=MAX_ZONE_COUNT)
def _format_outline(coordinates: bytes) -> str:
    """Return float64 `coordinates` as JSON. Most outlines are the same in every frame."""
    return json.dumps(np.frombuffer(coordinates).reshape(-1, 2).round(OUTLINE_DECIMALS).tolist())


def _get_values(status: Any, required_keys: tuple[str, ...]) -> dict[str, str]:
    values = {pair.key: pair.value for pair in status.values}
    for key in required_keys:
        if key not in values:
            raise InputError(f"the status has no key '{key}': {FOREIGN_PUBLISHER_HINT}")
    return values


def _parse_number(values: dict[str, str], key: str) -> float | None:
    """Return the value of `key`: None if it is absent, and 0 if it is not finite."""
    if key not in values:
        return None
    number = float(values[key])
    return number if isfinite(number) else 0.0
