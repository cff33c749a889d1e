"""What a label file states, in its own frame identifiers and coordinates, and a builder that collects its shapes.

No reader sees the recording. `join.py` alone relates a `LabelDocument` to it.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sysuq_ros.core.arrays import FloatArray
from sysuq_ros.core.box_scaling import ImageSize
from sysuq_ros.core.boxes import NO_ID, Boxes, convert_to_centres, rotate_boxes
from sysuq_ros.core.errors import InputError
from sysuq_ros.messages.detections import MAX_CLASSES

Corners = tuple[float, float, float, float]  # left, top, right, bottom
ClassNumbering = Mapping[Any, str]  # class names by id

RUNWAY_CLASS = "runway"
IGNORE_ATTRIBUTES = ("ignore", "ignored")  # if one is true, the box gets the class `ignore`


class ImageEntry(NamedTuple):
    name: str
    declared_size: ImageSize | None = None
    is_optional: bool = False  # it has no objects, and the recording need not contain it


@dataclass(frozen=True)
class NamedImages:
    """The labelled frames, by image name. `Boxes.frame` indexes `entries`."""

    entries: Sequence[ImageEntry]
    is_exhaustive: bool = True  # if false, every other image is labelled too, and has no objects


@dataclass(frozen=True)
class NumberedFrames:
    """The labelled frames, by number. `Boxes.frame` is the number minus `first_number`."""

    first_number: int
    labelled_indices: range | None = None  # None for all frames
    deleted_ranges: Sequence[range] = ()  # of indices that are not labelled, unless they have a box
    declared_size: ImageSize | None = None
    # Whether a numeric file name replaces an image's position as its number; None if the file does not show it
    uses_numeric_names: bool | None = False
    states_empty_frames: bool = False  # if false, a frame without objects merely has no row


@dataclass(frozen=True)
class LabelDocument:
    origin: object  # the file or directory, for user messages
    frames: NamedImages | NumberedFrames
    boxes: Boxes
    runway_polygons: dict[int, FloatArray] = field(default_factory=dict)  # keyed like `boxes.frame`
    warnings: tuple[str, ...] = ()
    class_numberings: tuple[ClassNumbering, ...] = ()  # those that a file of detections may use for these classes
    image_ids: Sequence[Any] | None = None  # COCO's id of each image entry
    is_normalized: bool = False  # coordinates are fractions of the image size
    quadrilaterals: FloatArray | None = None  # each box's vertices, if they may form a rotated rectangle in pixels


class DocumentBuilder:
    """Collects the images and shapes of one label file."""

    def __init__(self, origin: object, classes: Iterable[str] = ()) -> None:
        self._origin = origin
        self._index_by_class = {name: index for index, name in enumerate(dict.fromkeys(classes))}
        self._entries: list[ImageEntry] = []
        self._rows: list[tuple[float, ...]] = []  # frame index, four corners, class index, track id, rotation
        self._runway_polygons: dict[int, FloatArray] = {}
        self._skipped_shape_counts = Counter[str]()

    def add_image(self, entry: ImageEntry) -> int:
        """Mark an image as labelled, and return the frame index for its shapes."""
        self._entries.append(entry)
        return len(self._entries) - 1

    def add_box(
        self, frame_index: int, class_name: str, corners: Corners, track_id: int = NO_ID, rotation_deg: float = 0.0
    ) -> None:
        """Add the box `corners`, rotated clockwise about its centre by `rotation_deg`."""
        class_index = self._index_by_class.setdefault(class_name, len(self._index_by_class))
        self._rows.append((frame_index, *corners, class_index, track_id, rotation_deg))

    def add_polygon(self, frame_index: int, class_name: str, points: ArrayLike, track_id: int = NO_ID) -> None:
        """Add the frame's runway outline or, for any other class, the bounding box of `points`."""
        if not is_runway(class_name):
            self.add_box(frame_index, class_name, compute_point_bounds(points), track_id)
        elif frame_index in self._runway_polygons:
            frame_name = self._entries[frame_index].name if self._entries else f"frame {frame_index}"
            raise InputError(f"{self._origin}: {frame_name} has several runways: draw one polygon")
        else:
            self._runway_polygons[frame_index] = np.array(points, np.float64).reshape(-1, 2)

    def skip_shape(self, shape_type: str) -> None:
        """Count an unsupported shape, for a warning."""
        self._skipped_shape_counts[shape_type] += 1

    def build(self, frames: NumberedFrames | None = None, warnings: Iterable[str] = ()) -> LabelDocument:
        """Return the document. Without `frames`, its frames are the images that were added."""
        if len(self._index_by_class) > MAX_CLASSES:
            raise InputError(f"{self._origin} has over {MAX_CLASSES:,} classes: check that they are not track ids")
        rows = np.array(self._rows, np.float64).reshape(-1, 8)
        corners, vertex_offsets = apply_rotations(rows[:, 1:5], np.radians(rows[:, 7]))
        boxes = Boxes.from_columns(
            rows[:, 0], corners, 1.0, rows[:, 5], rows[:, 6], list(self._index_by_class), vertex_offsets=vertex_offsets
        )
        shape_warnings = [
            f"{count} labels of an unsupported shape ({shape_type}) were dropped"
            for shape_type, count in self._skipped_shape_counts.items()
        ]
        frames_or_images = frames or NamedImages(self._entries)
        return LabelDocument(self._origin, frames_or_images, boxes, self._runway_polygons, (*warnings, *shape_warnings))


def apply_rotations(corners: FloatArray, angles_rad: FloatArray) -> tuple[FloatArray, FloatArray | None]:
    """Return `Boxes.corners` and `Boxes.vertex_offsets` of `corners`, each rotated about its centre."""
    if not angles_rad.any():
        return corners, None
    envelopes, vertex_offsets = rotate_boxes(convert_to_centres(corners), angles_rad)
    return np.where(angles_rad[:, None] == 0, corners, envelopes), vertex_offsets


def convert_ltwh_to_corners(boxes: FloatArray) -> FloatArray:
    """Convert rows of left, top, width and height to a new array of corners."""
    corners = boxes.copy()
    for axis in range(2):  # NumPy is slow along an axis of length 2
        corners[:, 2 + axis] += corners[:, axis]
    return corners


def compute_point_bounds(points: ArrayLike) -> Corners:
    """Return the axis-aligned bounds of `points`, which are pairs of x and y."""
    pairs = np.array(points, np.float64).reshape(-1, 2)
    (left, top), (right, bottom) = pairs.min(axis=0), pairs.max(axis=0)
    return left, top, right, bottom


def compute_ellipse_bounds(x: float, y: float, radius_x: float, radius_y: float, rotation_deg: float) -> Corners:
    """Return the axis-aligned bounds of a rotated ellipse with the centre (`x`, `y`)."""
    cos = np.cos(np.radians(rotation_deg))
    sin = np.sin(np.radians(rotation_deg))
    half_width = np.hypot(radius_x * cos, radius_y * sin)
    half_height = np.hypot(radius_x * sin, radius_y * cos)
    return x - half_width, y - half_height, x + half_width, y + half_height


def get_filename(path: str) -> str:
    """Return the last component of `path`, which may use either path separator."""
    return path.replace("\\", "/").rpartition("/")[2]


def get_stem(path: str) -> str:
    return get_filename(path).rsplit(".", 1)[0]


def is_runway(class_name: str) -> bool:
    return class_name.lower() == RUNWAY_CLASS


def is_true(value: object) -> bool:
    """Return whether `value` is one of the spellings of true in label files."""
    return str(value).lower() in ("1", "1.0", "true")
