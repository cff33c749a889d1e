"""geometry_msgs/PolygonStamped, with x and y in pixels."""

import numpy as np

from sysuq_ros.core.arrays import FloatArray
from sysuq_ros.messages.cdr import CdrReader, CdrWriter


def decode_polygon(message: bytes, ros1: bool = False) -> tuple[int, FloatArray]:
    """Return the stamp in nanoseconds, and the x and y of each point."""
    reader = CdrReader(message, ros1)
    stamp_ns, _ = reader.read_header()
    points = [[reader.read_number("f") for _ in "xyz"][:2] for _ in range(reader.read_number("I"))]
    return stamp_ns, np.array(points, np.float64).reshape(-1, 2)


def encode_polygon(stamp_ns: int, frame_id: str, points: FloatArray) -> bytes:
    writer = CdrWriter().write_header(stamp_ns, frame_id).write_number("I", len(points))
    for x, y in points.tolist():
        writer.write_numbers("f", (x, y, 0))
    return writer.to_bytes()
