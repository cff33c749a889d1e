"""Named zones: their settings, which objects count in each, and their outlines in a recording."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from math import inf
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from sysuq_ros.core.arrays import BoolArray, FloatArray, IntArray
from sysuq_ros.core.boxes import NO_CLASS, Boxes
from sysuq_ros.core.errors import InputError, suggest_choice
from sysuq_ros.core.settings import NameList, Settings, to_lower_case
from sysuq_ros.tracking.ground_camera import CameraSettings, GroundCamera, split_numbers
from sysuq_ros.tracking.occlusion import intersects_polygon
from sysuq_ros.tracking.outlines import FrameOutlines, Outlines, is_polygon
from sysuq_ros.tracking.zone_names import MAX_ZONE_COUNT, RUNWAY, ZONE_NAME_PATTERN

MAX_VERTEX_COUNT = 10_000
MIN_PIXEL_ROW = 16  # no object stands above this row, so a polygon that ends there is in other units
MAX_IMAGE_SIDE_PX = 1e6
UNIT_SPELLINGS = {"meters": "metres", "m": "metres", "px": "pixels"}


def _flatten_vertices(value: Any) -> Any:
    """Accept [[x, y], ...] as well as x, y, x, y..."""
    value = split_numbers(value)
    if isinstance(value, list | tuple) and all(isinstance(item, list | tuple) and len(item) == 2 for item in value):
        return [coordinate for vertex in value for coordinate in vertex]
    return value


def _normalize_units(value: Any) -> Any:
    return UNIT_SPELLINGS.get(value.lower(), to_lower_case(value)) if isinstance(value, str) else value


CoordinateList = Annotated[tuple[float, ...], BeforeValidator(_flatten_vertices)]


class ZoneSettings(Settings):
    polygon: CoordinateList = Field((), description="A fixed outline as x, y, x, y... Without one, `topic` gives it.")
    topic: str = Field("", description="The PolygonStamped topic of the outline. By default zones/NAME/polygon.")
    units: Annotated[Literal["pixels", "metres"], BeforeValidator(_normalize_units)] = Field(
        "pixels", description="pixels in the image, or metres on the ground in base_frame."
    )
    classes: NameList = Field((), description="The classes that occupy the zone, after class_map. By default all.")
    min_size: float = Field(0.0, ge=0, description="Boxes with a smaller square root of their area in pixels do not.")

    @model_validator(mode="after")
    def _validate_polygon(self) -> "ZoneSettings":
        if not self.polygon:
            return self
        if self.topic:
            raise ValueError("both polygon and topic are given: remove one")
        if len(self.polygon) > 2 * MAX_VERTEX_COUNT:
            raise ValueError(f"polygon has over {MAX_VERTEX_COUNT:,} vertices: simplify it")
        if len(self.polygon) % 2 or not is_polygon(self.vertices):
            raise ValueError(
                f"polygon {list(self.polygon)!s:.80} has no area: give three or more corners as x, y, x, y..."
            )
        if not self.is_metric and self.vertices[:, 1].max() < MIN_PIXEL_ROW:
            raise ValueError(
                f"polygon lies above pixel row {MIN_PIXEL_ROW}, so nothing could occupy it: give pixels, "
                "or set units to metres"
            )
        return self

    @property
    def is_metric(self) -> bool:
        return self.units == "metres"

    @property
    def has_filter(self) -> bool:
        return bool(self.classes or self.min_size)

    @property
    def vertices(self) -> FloatArray:
        return np.array(self.polygon, np.float64).reshape(-1, 2)

    def get_topic(self, zone_name: str) -> str:
        """Return the topic of the outline, for a zone without `polygon`."""
        return self.topic or (RUNWAY if zone_name == RUNWAY else f"zones/{zone_name}/polygon")

    def get_member_mask(self, boxes: Boxes) -> BoolArray:
        """Return the mask of `boxes` that occupy the zone if they stand in it. A box without a class has any."""
        mask = boxes.compute_sizes() >= self.min_size if self.min_size else np.ones(len(boxes), bool)
        if self.classes:
            names = {name.lower() for name in self.classes}
            is_listed = boxes.get_class_mask([name for name in boxes.classes if name.lower() in names])
            mask &= is_listed | (boxes.label == NO_CLASS)
        return mask

    def find_unknown_class(self, known_classes: Iterable[str]) -> str | None:
        """Return the first of `classes` that is not in `known_classes`, ignoring letter case."""
        known_names = {name.lower() for name in known_classes}
        return next((name for name in self.classes if name.lower() not in known_names), None)


def validate_zone_names(names: Iterable[str]) -> None:
    """Raise ValueError unless `names` are unique, and each is valid as part of a topic's and a parameter's name."""
    names = list(names)
    if len(names) > MAX_ZONE_COUNT:
        raise ValueError(f"there are {len(names)} zones, and the limit is {MAX_ZONE_COUNT}: merge some")
    for index, name in enumerate(names):
        if not re.fullmatch(ZONE_NAME_PATTERN, name):
            raise ValueError(f"the zone name '{name}' is invalid: use letters, digits and _, and start with a letter")
        if name.lower() in map(str.lower, names[:index]):
            raise ValueError(f"the zone '{name}' is given twice: remove one")


def _validate_zone_map(zones: dict[str, ZoneSettings]) -> dict[str, ZoneSettings]:
    validate_zone_names(zones)
    return zones


ZoneMap = Annotated[
    dict[str, ZoneSettings], BeforeValidator(lambda value: value or {}), AfterValidator(_validate_zone_map)
]


class ZoneLayoutSettings(CameraSettings):
    """The keys of a study that define its zones."""

    zones: ZoneMap = Field(
        {}, description="The zones by name. A recording's runway is a zone even if it is not listed."
    )


def is_in_image(outline: FloatArray, image_size: tuple[int, int] | None) -> bool:
    """Return whether `outline` has an area, and overlaps an image of `image_size`."""
    return is_polygon(outline) and overlaps_image(outline, image_size)


def overlaps_image(polygon: FloatArray, image_size: tuple[int, int] | None) -> bool:
    """Return whether `polygon` overlaps an image of `image_size`, or any image if that is None."""
    width, height = image_size or (MAX_IMAGE_SIDE_PX, MAX_IMAGE_SIDE_PX)
    return intersects_polygon(0.0, 0.0, float(width), float(height), np.require(polygon, np.float64, ["C", "W"]))


def check_camera_pose(zones: Mapping[str, ZoneSettings], has_camera_pose: bool) -> None:
    """Raise InputError if a zone is in metres, and there is no camera pose."""
    for name, zone in zones.items():
        if zone.is_metric and not has_camera_pose:
            raise InputError(f"the zone '{name}' is in metres: set camera_pose to x, y, z, roll, pitch, yaw")


def describe_unknown_class(zone_name: str, class_name: str, known_classes: Iterable[str]) -> str:
    hint = suggest_choice(class_name, list(known_classes))
    return f"the zone '{zone_name}' names '{class_name}', which is not a tracked class: {hint}"


class FrameZone(NamedTuple):
    """A zone, with its outline in each frame of a recording."""

    settings: ZoneSettings
    outlines: FrameOutlines


@dataclass(frozen=True)
class ZoneLayout:
    """The configured zones of one recording, and its camera."""

    settings: Mapping[str, ZoneSettings] = field(default_factory=dict)
    outlines: Mapping[str, Outlines] = field(default_factory=dict)  # in pixels, for each zone
    camera: GroundCamera | None = None  # None without a camera pose

    def align_to_frames(self, runway: Outlines | None, stamps_ns: IntArray, max_age_ns: float) -> dict[str, FrameZone]:
        """Return each zone by name. The recording's `runway` outlines are a zone even without settings."""
        outlines_by_name = {RUNWAY: runway, **self.outlines} if runway else self.outlines
        zones = {}
        for name, outlines in outlines_by_name.items():
            settings = self.settings.get(name) or ZoneSettings()
            max_y = self.camera.last_row if self.camera and settings.is_metric else inf
            zones[name] = FrameZone(settings, outlines.align_to_frames(stamps_ns, max_age_ns, max_y))
        return zones
