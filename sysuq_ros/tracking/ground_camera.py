"""A camera above flat ground, which is the plane z = 0 of the vehicle's base frame (REP 103)."""

from math import cos, pi, sin
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field

from sysuq_ros.core.arrays import FloatArray
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.settings import Settings, split_commas
from sysuq_ros.messages.camera_info import CameraInfo
from sysuq_ros.tracking.lens import Lens

OPTICAL_TO_BODY = np.array([[0.0, 0, 1], [-1, 0, 0], [0, -1, 0]])  # z forward and y down, to x forward and z up
VIEW_CONE_SIDE_COUNT = 32
MAX_EDGE_ANGLE_RAD = np.radians(2)  # a distorted edge is a curve, drawn as segments of at most this viewing angle
MAX_PITCH_RAD = pi / 2 + 0.01


class CameraPose(NamedTuple):
    """The pose of the camera's body frame, whose x axis is the optical axis, in metres and radians."""

    x: float
    y: float
    z: float
    roll: float
    pitch: float  # positive looks down
    yaw: float

    def compute_rotation(self) -> FloatArray:
        """Return the rotation from the camera's optical frame to the base frame."""
        roll, pitch, yaw = self[3:]
        roll_matrix = np.array([[1, 0, 0], [0, cos(roll), -sin(roll)], [0, sin(roll), cos(roll)]])
        pitch_matrix = np.array([[cos(pitch), 0, sin(pitch)], [0, 1, 0], [-sin(pitch), 0, cos(pitch)]])
        yaw_matrix = np.array([[cos(yaw), -sin(yaw), 0], [sin(yaw), cos(yaw), 0], [0, 0, 1]])
        return np.asarray(yaw_matrix @ pitch_matrix @ roll_matrix @ OPTICAL_TO_BODY)


def split_numbers(value: Any) -> Any:
    """Accept a list of numbers as text, with or without brackets, and as an array."""
    if isinstance(value, str):
        return split_commas(value.replace("[", "").replace("]", ""))
    return value.tolist() if hasattr(value, "tolist") else value


def _validate_pose(values: tuple[float, ...]) -> tuple[float, ...]:
    if len(values) != len(CameraPose._fields):
        raise ValueError(f"it has {len(values)} values: give x, y, z, roll, pitch, yaw, in metres and radians")
    pose = CameraPose(*values)
    if pose.z <= 0:
        raise ValueError(f"z is {pose.z:g}: give the camera's height above the ground, in metres")
    if abs(pose.pitch) > MAX_PITCH_RAD or max(abs(pose.roll), abs(pose.yaw)) > 2 * pi:
        raise ValueError(
            f"roll, pitch and yaw are {pose.roll:g}, {pose.pitch:g} and {pose.yaw:g}: give radians, "
            "with the pitch from -1.57 to 1.57"
        )
    return values


CameraPoseSetting = Annotated[tuple[float, ...], BeforeValidator(split_numbers), AfterValidator(_validate_pose)]


class GroundCamera:
    """Converts between pixels and points on the ground, in metres."""

    def __init__(self, lens: Lens, pose: CameraPose) -> None:
        self.lens = lens
        self.position = np.array(pose[:3], np.float64)
        self._rotation = pose.compute_rotation() @ lens.rotation.T
        angles = np.linspace(0, 2 * pi, VIEW_CONE_SIDE_COUNT, endpoint=False)
        inner_radius = lens.max_radius * cos(pi / VIEW_CONE_SIDE_COUNT)
        self._cone_normals = np.column_stack((np.cos(angles), np.sin(angles), np.full(len(angles), inner_radius)))

    @property
    def last_row(self) -> float:
        """The y coordinate of the centre of the image's last row."""
        return self.lens.image_size[1] - 0.5

    def locate_pixels(self, pixels: FloatArray) -> FloatArray:
        """Return the x and y on the ground of each of `pixels`. They are NaN at and above the horizon."""
        rays = self.lens.unproject(pixels) @ self._rotation[:, :2].T + self._rotation[:, 2]
        descent = np.where(rays[:, 2:] < 0, -rays[:, 2:], np.nan)
        return np.asarray(self.position[:2] + rays[:, :2] * (self.position[2] / descent))

    def compute_distances(self, corners: FloatArray) -> FloatArray:
        """Return the distance from the base frame's origin to each box's bottom centre; inf without a position."""
        distances = np.hypot(*self.locate_pixels(get_bottom_centres(corners)).T)
        return np.where(np.isnan(distances), np.inf, distances)

    def project_points(self, points: FloatArray) -> FloatArray:
        """Return the pixels of 3-D `points` in the base frame. They are NaN outside the lens model's view cone."""
        rays = (points - self.position) @ self._rotation
        rays[(rays @ self._cone_normals.T <= 0).any(axis=1)] = np.nan
        return self.lens.project(rays[:, :2] / rays[:, 2:])

    def project_polygon(self, polygon: FloatArray) -> FloatArray:
        """Return the outline in pixels of the visible part of `polygon` on the ground. It is empty if none is."""
        rays = (np.column_stack((polygon, np.zeros(len(polygon)))) - self.position) @ self._rotation
        for normal in self._cone_normals[(rays @ self._cone_normals.T < 0).any(axis=0)]:
            rays = _clip_polygon(rays, rays @ normal)
        if self.lens.has_distortion and len(rays):
            rays = _subdivide_edges(rays)
        pixels = self.lens.project(rays[:, :2] / rays[:, 2:])
        for axis, size in enumerate(self.lens.image_size):
            pixels = _clip_polygon(pixels, pixels[:, axis])
            pixels = _clip_polygon(pixels, size - pixels[:, axis])
        return pixels

    def compute_visible_fraction(self, polygon: FloatArray) -> float:
        """Return the approximate fraction of the area of `polygon` on the ground that is inside the image."""
        visible_area = _compute_area(self.locate_pixels(self.project_polygon(polygon)))
        return float(np.nan_to_num(min(visible_area / max(_compute_area(polygon), 1e-12), 1.0)))


class CameraSettings(Settings):
    camera_pose: CameraPoseSetting | None = Field(
        None, description="The camera's x, y, z, roll, pitch, yaw in base_frame, in metres and radians (REP 103)."
    )
    base_frame: str = Field(
        "base_link", min_length=1, description="The vehicle's frame, whose plane z = 0 is the ground."
    )
    camera_info: str = Field(
        "", description="The CameraInfo topic, if it is not camera_info, or a calibration's YAML file."
    )
    rectified: bool = Field(False, description="Whether the detector sees rectified images, as on image_rect.")

    @property
    def camera_file(self) -> Path | None:
        """The value of `camera_info`, if it is a file."""
        return Path(self.camera_info) if self.camera_info.lower().endswith((".yaml", ".yml")) else None

    def create_camera(self, info: CameraInfo, image_size: tuple[int, int] | None) -> GroundCamera:
        """Return the camera at `camera_pose`. Raise InputError if `info` is not for images of `image_size`."""
        assert self.camera_pose
        lens = Lens(info, self.rectified)
        if image_size and lens.image_size != tuple(image_size):
            raise InputError(
                "CameraInfo is for images of {} x {} pixels, and the boxes are in {} x {}: "
                "use the CameraInfo of these images".format(*lens.image_size, *image_size)
            )
        return GroundCamera(lens, CameraPose(*self.camera_pose))


def get_bottom_centres(corners: FloatArray) -> FloatArray:
    """Return the pixel at which each box's object stands on the ground."""
    return np.column_stack(((corners[:, 0] + corners[:, 2]) / 2, corners[:, 3]))


def _clip_polygon(vertices: FloatArray, distances: FloatArray) -> FloatArray:
    """Return the part of a polygon in a half-space, from its vertices' signed `distances` (Sutherland-Hodgman)."""
    is_inside = distances >= 0
    if is_inside.all():
        return vertices
    crosses = is_inside != np.roll(is_inside, -1)
    fractions = distances / np.where(crosses, distances - np.roll(distances, -1), 1)
    intersections = vertices + fractions[:, None] * (np.roll(vertices, -1, axis=0) - vertices)
    return np.asarray(np.stack((vertices, intersections), axis=1)[np.column_stack((is_inside, crosses))])


def _subdivide_edges(rays: FloatArray) -> FloatArray:
    """Insert rays at equal angles along each edge of a polygon, so that none exceeds MAX_EDGE_ANGLE_RAD."""
    starts = rays / np.linalg.norm(rays, axis=1, keepdims=True)
    ends = np.roll(starts, -1, axis=0)
    angles = np.arccos((starts * ends).sum(axis=1).clip(-1, 1)).clip(1e-9)
    counts = np.ceil(angles / MAX_EDGE_ANGLE_RAD).astype(np.int64)
    edges = np.repeat(np.arange(len(rays)), counts)
    offsets = (np.arange(len(edges)) - (counts.cumsum() - counts)[edges]) * (angles / counts)[edges]
    return np.asarray(np.sin(angles[edges] - offsets)[:, None] * starts[edges] + np.sin(offsets)[:, None] * ends[edges])


def _compute_area(polygon: FloatArray) -> float:
    x, y = polygon.T
    return abs(float(x @ np.roll(y, -1) - y @ np.roll(x, -1))) / 2
