"""The names of zones. A node needs them for its first heartbeat, so this module imports nothing heavy."""

import re
from collections.abc import Mapping
from typing import Any

RUNWAY = "runway"
ZONE_NAME_PATTERN = r"[A-Za-z](_?[A-Za-z0-9]){0,40}"  # valid in the name of a topic
MAX_ZONE_COUNT = 64
ZONE_FLAG_TOPIC = "zones/{}/incursion"


def list_zone_flag_topics(parameters: Mapping[str, Any]) -> list[str]:
    """Return the flag of each zone that the tracker's raw `parameters` name. Invalid names are reported later."""
    value = parameters.get("zones")
    entries = value if isinstance(value, list | tuple) else str(value or "").split(",")
    names = [name for entry in entries if re.fullmatch(ZONE_NAME_PATTERN, name := str(entry).strip())]
    if not names or parameters.get("runway_polygon"):
        names.append(RUNWAY)
    return [ZONE_FLAG_TOPIC.format(name) for name in names[: MAX_ZONE_COUNT + 1]]
