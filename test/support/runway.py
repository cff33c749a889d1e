"""A square runway, with a box on it and one off it."""

import numpy as np

from sysuq_ros.core.boxes import Boxes

SQUARE = np.array([[100.0, 100], [300, 100], [300, 250], [100, 250]])
TRUCK, PARKED = (180, 150, 220, 180), (10, 10, 50, 40)


def make_boxes(detections, name="vehicle"):
    """Return one frame of `detections`, which are (corners, score) pairs, with the class `name`."""
    corners, scores = [box for box, _ in detections], [score for _, score in detections]
    return Boxes.from_columns([0] * len(detections), corners, scores, 0, classes=(name,))
