"""The `where` clause of a requirement, such as `size>=32, tag=night`: its parser, and the boxes that it selects."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sysuq_ros.core.arrays import BoolArray
from sysuq_ros.core.boxes import PIXEL_DECIMALS, Boxes
from sysuq_ros.core.errors import InputError, suggest_choice

if TYPE_CHECKING:
    from sysuq_ros.tracking.ground_camera import GroundCamera
    from sysuq_ros.tracking.zones import FrameZone

UNIT_BY_KEY = {"size": "px", "distance": "m"}  # the keys that take a number
NAME_KEYS = ("tag", "zone")
COMPARISONS: Mapping[str, Callable[[Any, float], Any]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
SEPARATOR_PATTERN = re.compile(r",|\s+and\s+(?=\w+\s*[<>=!])", re.IGNORECASE)
CONDITION_PATTERN = re.compile(r"\s*(?P<key>\w+)\s*(?P<sign>[<>=!]=?)\s*(?P<value>\S.*?)\s*")


class Condition(NamedTuple):
    key: str
    sign: str
    value: str

    def __str__(self) -> str:
        return "".join(self)

    def is_met_by_name(self, is_present: Any) -> Any:
        """Apply = or != to whether the tag is present, or to whether each box is in the zone."""
        return is_present == (self.sign == "=")


@dataclass(frozen=True)
class BoxFilter:
    """Conditions that must all be met. `tag` selects recordings, and the other keys select boxes."""

    conditions: tuple[Condition, ...]

    @classmethod
    def from_text(cls, text: str) -> BoxFilter:
        return cls(tuple(dict.fromkeys(map(_parse_condition, SEPARATOR_PATTERN.split(text)))))

    def __str__(self) -> str:
        return ", ".join(map(str, self.conditions))

    def get_conditions(self, *keys: str) -> list[Condition]:
        return [condition for condition in self.conditions if condition.key in keys]

    def validate(self, tags: Collection[str], zone_names: Collection[str], has_pose: bool) -> None:
        """Raise InputError for a condition that a study with these tags and zones cannot evaluate."""
        for condition in self.conditions:
            if condition.key == "distance" and not has_pose:
                raise InputError(f"'where {condition}' needs the camera's pose: give `camera_pose=`")
            names = {name.lower() for name in (tags if condition.key == "tag" else zone_names)}
            if condition.key in NAME_KEYS and condition.value not in names:
                hint = suggest_choice(condition.value, sorted(names)) if names else f"add {condition.key}s to it"
                raise InputError(f"'where {condition}' names no {condition.key} of the study: {hint}")

    def includes_recording(self, tags: Collection[str]) -> bool:
        names = {tag.lower() for tag in tags}
        return all(condition.is_met_by_name(condition.value in names) for condition in self.get_conditions("tag"))

    def get_mask(self, boxes: Boxes, zones: Mapping[str, FrameZone], camera: GroundCamera | None) -> BoolArray:
        """Return the mask of the `boxes` that meet the conditions on size, distance and zone.

        `zones` are those of the boxes' recording, by name in lower case.
        """
        mask = np.ones(len(boxes), bool)
        for condition in self.get_conditions("size"):
            mask &= COMPARISONS[condition.sign](boxes.compute_sizes().round(PIXEL_DECIMALS), float(condition.value))
        for condition in self.get_conditions("distance"):
            assert camera
            mask &= COMPARISONS[condition.sign](camera.compute_distances(boxes.corners), float(condition.value))
        for condition in self.get_conditions("zone"):
            zone = zones.get(condition.value)
            mask &= condition.is_met_by_name(zone.outlines.get_contact_mask(boxes, 0.0) if zone else False)
        return mask


class SubsetKey(NamedTuple):
    """Identifies the metric inputs of a filter: the detector's, or a tracker's."""

    where: BoxFilter
    is_detector: bool


def _parse_condition(text: str) -> Condition:
    if not (match := CONDITION_PATTERN.fullmatch(text.lower())):
        raise InputError(f"cannot parse the condition {text.strip()!r:.60}: write it as 'where size>=32, tag=night'")
    key, sign, value = match["key"], match["sign"].replace("==", "="), match["value"]
    if key in NAME_KEYS:
        if sign not in ("=", "!="):
            raise InputError(f"the condition {text.strip()!r:.60} compares a name: write {key}={value}")
        return Condition(key, sign, value.strip("'\""))
    if key not in UNIT_BY_KEY:
        raise InputError(f"'where' has no key '{key}': {suggest_choice(key, [*UNIT_BY_KEY, *NAME_KEYS])}")
    number = re.fullmatch(rf"(\d+\.?\d*|\.\d+)\s*({UNIT_BY_KEY[key]})?", value)
    if sign not in COMPARISONS or not number:
        raise InputError(
            f"cannot parse the condition {text.strip()!r:.60}: write it as {key}>=20 or {key}<20, in {UNIT_BY_KEY[key]}"
        )
    return Condition(key, sign, np.format_float_positional(float(number[1]), trim="-"))
