"""foxglove_msgs/ImageAnnotations, which Foxglove and Lichtblick draw over the image with the same stamp."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sysuq_ros.core.arrays import FloatArray
from sysuq_ros.messages.cdr import NS_PER_SECOND
from sysuq_ros.messages.definitions import ANNOTATIONS, load_typestore

LINE_LIST = 4  # the annotation type in which each pair of points is a line
EDGE_INDICES = np.array([0, 1, 2, 1, 2, 1, 2, 3, 2, 3, 0, 3, 0, 3, 0, 1])  # x and y of each edge's end points
LINE_THICKNESS = 2.0
FONT_SIZE = 12.0
FILL_RGBA = (0.0, 0.0, 0.0, 0.0)
TEXT_BACKGROUND_RGBA = (0.0, 0.0, 0.0, 0.6)


class Caption(NamedTuple):
    x: float  # x and y locate the lower left corner
    y: float
    text: str


def encode_annotations(
    stamp_ns: int, corners: FloatArray, captions: Sequence[Caption], colour: tuple[int, int, int]
) -> bytes:
    """Encode boxes and captions in one RGB `colour`. An empty message clears the previous annotations."""
    store = load_typestore()
    types: dict[str, Any] = store.types
    point_type = types["foxglove_msgs/msg/Point2"]
    colour_type = types["foxglove_msgs/msg/Color"]
    timestamp = types["builtin_interfaces/msg/Time"](*divmod(stamp_ns, NS_PER_SECOND))
    foreground = colour_type(*(channel / 255 for channel in colour), 1.0)
    background = colour_type(*TEXT_BACKGROUND_RGBA)
    lines = types["foxglove_msgs/msg/PointsAnnotation"](
        timestamp=timestamp,
        type=LINE_LIST,
        points=[point_type(x, y) for x, y in corners[:, EDGE_INDICES].reshape(-1, 2).tolist()],
        outline_color=foreground,
        outline_colors=[],
        fill_color=colour_type(*FILL_RGBA),
        thickness=LINE_THICKNESS,
        metadata=[],
    )
    text_type = types["foxglove_msgs/msg/TextAnnotation"]
    texts = [
        text_type(timestamp, point_type(x, y), text, FONT_SIZE, foreground, background, []) for x, y, text in captions
    ]
    message = types[ANNOTATIONS](
        timestamp, circles=[], points=[lines] if len(corners) else [], texts=texts, metadata=[]
    )
    return bytes(store.serialize_cdr(message, ANNOTATIONS, little_endian=True))
