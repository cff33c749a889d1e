"""The overlap of rotated boxes, and the rotation of tracks. `Boxes` defines `vertex_offsets`."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from sysuq_ros.core.arrays import FloatArray, IntArray
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.core.jit import jit
from sysuq_ros.core.matching import compute_fraction_inside, compute_iou

ComplexArray = NDArray[np.complex128]
VertexOffsetPair = tuple[FloatArray, FloatArray]  # the `vertex_offsets` of two sets of boxes

MAX_VERTEX_COUNT = 19  # of a quadrilateral after four clips. Only rounding errors can make it exceed 8.
OVERLAP_DECIMALS = 12  # so that equal boxes have an IoU of exactly 1


def compute_rotated_overlaps(a: Boxes, a_rows: IntArray, b: Boxes, b_rows: IntArray) -> tuple[FloatArray, FloatArray]:
    """Return `compute_rotated_overlap` for each pair of `a_rows` and `b_rows`."""
    return _compute_overlaps(a.corners, a_rows, b.corners, b_rows, (a.get_vertex_offsets(), b.get_vertex_offsets()))


@jit
def _compute_overlaps(
    a: FloatArray, a_rows: IntArray, b: FloatArray, b_rows: IntArray, vertex_offsets: VertexOffsetPair
) -> tuple[FloatArray, FloatArray]:
    ious = np.empty(len(a_rows))
    fractions = np.empty(len(a_rows))
    for pair in range(len(a_rows)):
        ious[pair], fractions[pair] = compute_rotated_overlap(a, a_rows[pair], b, b_rows[pair], vertex_offsets)
    return ious, fractions


@jit
def compute_rotated_overlap(
    a: FloatArray, i: int, b: FloatArray, j: int, vertex_offsets: VertexOffsetPair
) -> tuple[float, float]:
    """Return the IoU of the boxes with the envelopes a[i] and b[j], and the fraction of the first inside the second.

    The intersection is the first box clipped by each edge of the second (Sutherland and Hodgman, 1974).
    """
    a_offsets, b_offsets = vertex_offsets[0][i], vertex_offsets[1][j]
    if a_offsets[0] == a_offsets[1] == b_offsets[0] == b_offsets[1] == 0:
        return compute_iou(a, i, b, j, 0.0), compute_fraction_inside(a, i, b, j)
    buffers = np.empty((3, MAX_VERTEX_COUNT), np.complex128)  # points are complex numbers
    polygon, clipped, window = buffers[0], buffers[1], buffers[2]
    origin = complex(a[i, 0], a[i, 1])  # large coordinates would cost precision
    _write_vertices(a[i], a_offsets, origin, polygon)
    _write_vertices(b[j], b_offsets, origin, window)
    area_a, area_b = _compute_area(polygon, 4), _compute_area(window, 4)
    vertex_count = 4
    for edge in range(4):
        vertex_count = _clip_polygon(polygon, vertex_count, window[edge], window[(edge + 1) % 4], clipped)
        polygon, clipped = clipped, polygon
    area = _compute_area(polygon, vertex_count)
    return round(area / (area_a + area_b - area), OVERLAP_DECIMALS), round(area / area_a, OVERLAP_DECIMALS)


@jit
def _write_vertices(corners: FloatArray, offsets: FloatArray, origin: complex, vertices: ComplexArray) -> None:
    """Write a box's top, right, bottom and left vertex, relative to `origin`."""
    left, top, right, bottom = corners[0], corners[1], corners[2], corners[3]
    offset_x, offset_y = offsets[0] * (right - left), offsets[1] * (bottom - top)
    vertices[0] = complex(left, top) - origin + offset_x
    vertices[1] = complex(right, top) - origin + 1j * offset_y
    vertices[2] = complex(right, bottom) - origin - offset_x
    vertices[3] = complex(left, bottom) - origin - 1j * offset_y


@jit
def _compute_area(vertices: ComplexArray, vertex_count: int) -> float:
    area = 0.0
    for index in range(vertex_count):
        area += (vertices[index].conjugate() * vertices[(index + 1) % vertex_count]).imag / 2
    return area


@jit
def _clip_polygon(polygon: ComplexArray, vertex_count: int, start: complex, end: complex, clipped: ComplexArray) -> int:
    """Write the part of `polygon` on the inner side of the edge from `start` to `end`, and return its vertex count."""
    direction = (end - start).conjugate()
    clipped_count = 0
    for index in range(vertex_count):
        vertex, next_vertex = polygon[index], polygon[(index + 1) % vertex_count]
        depth, next_depth = (direction * (vertex - start)).imag, (direction * (next_vertex - start)).imag
        if depth >= 0:
            clipped[clipped_count] = vertex
            clipped_count += 1
        if (depth >= 0) != (next_depth >= 0):
            clipped[clipped_count] = vertex + (next_vertex - vertex) * (depth / (depth - next_depth))
            clipped_count += 1
    return clipped_count


class TrackRotations:
    """Gives each track box the rotation of its latest detection. The trackers themselves filter only envelopes."""

    def __init__(self, detections: Boxes) -> None:
        self._vertex_offsets = detections.vertex_offsets
        self._detection_row_by_id: dict[int, int] = {}

    def apply(self, tracks: Boxes, detection_rows: IntArray) -> Boxes:
        """Rotate the next chunk of `tracks`. `detection_rows` has each box's detection, or -1 for a miss."""
        if self._vertex_offsets is None:
            return tracks
        latest_rows = []
        for track_id, row in zip(tracks.id.tolist(), detection_rows.tolist(), strict=True):
            if row >= 0:
                self._detection_row_by_id[track_id] = row
            latest_rows.append(self._detection_row_by_id[track_id])
        return replace(tracks, vertex_offsets=self._vertex_offsets[latest_rows])
