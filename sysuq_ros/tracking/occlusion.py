"""The fraction of a zone on the ground that nearer objects hide from the camera.

A box covers the ground behind its object: all of its pixels are above the object's ground contact, which is at the
box's bottom edge, or lower if the image or a bonnet truncates it. So a box that is not on the zone hides exactly the
part that it overlaps, and an object beyond the zone hides nothing. This needs neither the image size nor a camera pose.
"""

import numpy as np

from sysuq_ros.core.arrays import BoolArray, FloatArray
from sysuq_ros.core.jit import jit

SCAN_LINE_COUNT = 256  # over the height of the zone


@jit
def compute_occluded_fraction(corners: FloatArray, mask: BoolArray, polygon: FloatArray, margin: float) -> float:
    """Return the fraction of the image area of `polygon` inside the union of the boxes `corners[mask]`.

    The left, top and right edges of each box are first moved inward by `margin`.
    """
    occluders = np.empty_like(corners)
    count = 0
    for box in range(len(corners)):
        left, top = corners[box, 0] + margin, corners[box, 1] + margin
        right, bottom = corners[box, 2] - margin, corners[box, 3]
        if mask[box] and intersects_polygon(left, top, right, bottom, polygon):
            occluders[count, 0], occluders[count, 1] = left, top
            occluders[count, 2], occluders[count, 3] = right, bottom
            count += 1
    return _integrate_coverage(occluders[:count], polygon) if count else 0.0


@jit
def intersects_polygon(left: float, top: float, right: float, bottom: float, polygon: FloatArray) -> bool:
    """Return whether the box is inside `polygon`, or intersects one of its edges by the separating axis theorem."""
    is_inside = False
    for index in range(len(polygon)):
        x0, y0, x1, y1 = polygon[index - 1, 0], polygon[index - 1, 1], polygon[index, 0], polygon[index, 1]
        if max(x0, x1) > left and min(x0, x1) < right and max(y0, y1) > top and min(y0, y1) < bottom:
            centre_offset = (y1 - y0) * (left + right - 2 * x0) - (x1 - x0) * (top + bottom - 2 * y0)
            if abs(centre_offset) < abs(y1 - y0) * (right - left) + abs(x1 - x0) * (bottom - top):
                return True
        if (y0 < bottom) != (y1 < bottom):
            is_inside ^= x0 + (bottom - y0) * (x1 - x0) / (y1 - y0) < left
    return is_inside


@jit
def _integrate_coverage(corners: FloatArray, polygon: FloatArray) -> float:
    """Return the fraction of `polygon` inside the union of `corners`, summed over horizontal scan lines."""
    top = bottom = polygon[0, 1]
    for index in range(len(polygon)):
        top, bottom = min(top, polygon[index, 1]), max(bottom, polygon[index, 1])
    crossings = np.empty(len(polygon))
    total_length = covered_length = 0.0
    for line in range(SCAN_LINE_COUNT):
        y = top + (line + 0.5) / SCAN_LINE_COUNT * (bottom - top)
        for index in range(0, _write_crossings(polygon, y, crossings), 2):  # the even-odd rule
            total_length += crossings[index + 1] - crossings[index]
            covered_length += _measure_coverage(corners, crossings[index], crossings[index + 1], y)
    return covered_length / total_length


@jit
def _write_crossings(polygon: FloatArray, y: float, crossings: FloatArray) -> int:
    """Write the ascending x coordinates at which `polygon` crosses row `y` to `crossings`, and return their count."""
    count = 0
    for index in range(len(polygon)):
        x0, y0, x1, y1 = polygon[index - 1, 0], polygon[index - 1, 1], polygon[index, 0], polygon[index, 1]
        if (y0 < y) != (y1 < y):
            x = x0 + (y - y0) * (x1 - x0) / (y1 - y0)
            position = count
            while position > 0 and crossings[position - 1] > x:  # insertion sort
                crossings[position] = crossings[position - 1]
                position -= 1
            crossings[position] = x
            count += 1
    return count


@jit
def _measure_coverage(corners: FloatArray, start_x: float, end_x: float, y: float) -> float:
    """Return the length of the segment from `start_x` to `end_x` in row `y` that is inside any of `corners`."""
    length = 0.0
    while start_x < end_x:
        next_left = next_right = end_x  # of the leftmost box that extends beyond start_x
        for box in range(len(corners)):
            if corners[box, 1] <= y <= corners[box, 3] and corners[box, 2] > start_x and corners[box, 0] < next_left:
                next_left, next_right = corners[box, 0], min(corners[box, 2], end_x)
        length += max(next_right - max(next_left, start_x), 0.0)
        start_x = next_right
    return length
