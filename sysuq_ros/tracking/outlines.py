"""A zone's outline in the image, and the test for boxes in contact with it."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, inf

import numpy as np

from sysuq_ros.core.arrays import BoolArray, FloatArray, IntArray
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.core.jit import jit

MAX_OUTLINE_LEAD_NS = 10_000_000  # an outline's stamp may be this much later than its frame's
NO_OUTLINE = -1
MAX_ROW_SPACING_PX = 2.0  # between the rows at which a box's bottom margin is tested
MAX_ROW_COUNT = 64  # on each side of the bottom edge


@dataclass(frozen=True)
class Outlines:
    """Polygons in pixels, with ascending stamps in nanoseconds. Without stamps, one polygon applies to every frame."""

    stamps: IntArray | None
    polygons: list[FloatArray]

    def align_to_frames(self, frame_stamps_ns: IntArray, max_age_ns: float, max_y: float = inf) -> "FrameOutlines":
        """Select each frame's latest outline, unless it is older than `max_age_ns` or degenerate."""
        if self.stamps is None:
            return FrameOutlines(self.polygons, np.zeros(len(frame_stamps_ns), np.int64), max_y)
        latest_indices = np.searchsorted(self.stamps, frame_stamps_ns + MAX_OUTLINE_LEAD_NS, "right") - 1
        is_fresh = frame_stamps_ns - np.append(self.stamps, 0)[latest_indices] <= max_age_ns
        return FrameOutlines(self.polygons, np.where(is_fresh, latest_indices, NO_OUTLINE), max_y)


class FrameOutlines:
    """The outline of each frame of a recording. `polygon_indices` holds an index or NO_OUTLINE per frame.

    `max_y` is the image's last row if the polygons were clipped to the image: see `clamp_bottoms`.
    """

    def __init__(self, polygons: Sequence[FloatArray], polygon_indices: IntArray, max_y: float = inf) -> None:
        self.max_y = max_y
        self.has_outline: BoolArray = np.array([*map(is_polygon, polygons), False])[polygon_indices]
        self.points = np.concatenate([np.empty((0, 2)), *polygons])
        offsets = np.cumsum([0, *map(len, polygons)])
        spans = np.column_stack((offsets[polygon_indices], offsets[polygon_indices + 1]))
        self.spans = spans * self.has_outline[:, None]  # each frame's range of `points`; empty without an outline

    def __getitem__(self, frame: int) -> FloatArray | None:
        return self.points[slice(*self.spans[frame])] if self.has_outline[frame] else None

    def get_contact_mask(self, boxes: Boxes, margin: float) -> BoolArray:
        """Return the mask of `boxes` that are in contact with the outline of their frame."""
        corners = clamp_bottoms(boxes.corners, self.max_y)
        return _get_contact_mask_by_frame(corners, boxes.frame, self.points, self.spans, margin)


def clamp_bottoms(corners: FloatArray, max_y: float) -> FloatArray:
    """Truncate boxes at the image's last row, `max_y`. A zone on the ground can continue below the image."""
    return corners if max_y == inf else np.minimum(corners, (inf, inf, inf, max_y))


def is_polygon(points: FloatArray) -> bool:
    """Return whether `points` are finite and not collinear."""
    return len(points) >= 3 and bool(np.isfinite(points).all()) and np.linalg.matrix_rank(points - points[0]) == 2


@jit
def _get_contact_mask_by_frame(
    corners: FloatArray, frames: IntArray, points: FloatArray, spans: IntArray, margin: float
) -> BoolArray:
    mask = np.zeros(len(corners), np.bool_)
    for box, frame in enumerate(frames):
        mask[box] = is_in_contact(corners[box], points[spans[frame, 0] : spans[frame, 1]], margin)
    return mask


@jit
def is_in_contact(corners: FloatArray, polygon: FloatArray, margin: float) -> bool:
    """Return whether the bottom edge of `corners`, where the object stands, is within `margin` of `polygon`."""
    return _overlaps_band(corners[0] - margin, corners[2] + margin, corners[3], margin, polygon)


@jit
def is_within_margins(corners: FloatArray, polygon: FloatArray, margins: FloatArray) -> bool:
    """Return whether the bottom edge of the box `corners` is within `margins` (`create_margin_table`) of `polygon`."""
    width, height = corners[2] - corners[0], corners[3] - corners[1]
    left = corners[0] - (margins[0, 0] + margins[0, 1] * width)
    right = corners[2] + (margins[1, 0] + margins[1, 1] * width)
    return _overlaps_band(left, right, corners[3], margins[2, 0] + margins[2, 1] * height, polygon)


@jit
def _overlaps_band(left: float, right: float, y: float, margin: float, polygon: FloatArray) -> bool:
    """Return whether `polygon` overlaps the segment from `left` to `right` in a row within `margin` of `y`."""
    row_count = ceil(min(margin / MAX_ROW_SPACING_PX, MAX_ROW_COUNT)) if margin > 0 else 0
    for row in range(-row_count, row_count + 1):
        if _overlaps_polygon(left, right, y + margin * row / max(row_count, 1), polygon):
            return True
    return False


@jit
def _overlaps_polygon(left: float, right: float, y: float, polygon: FloatArray) -> bool:
    """Return whether the horizontal segment from `left` to `right` at `y` is inside `polygon` or crosses an edge."""
    is_inside = crosses_edge = False
    for k in range(len(polygon)):
        x0, y0, x1, y1 = polygon[k - 1, 0], polygon[k - 1, 1], polygon[k, 0], polygon[k, 1]
        if (y0 < y) != (y1 < y):
            x = x0 + (y - y0) * (x1 - x0) / (y1 - y0)
            crosses_edge |= left <= x <= right
            is_inside ^= x < left
    return is_inside or crosses_edge
