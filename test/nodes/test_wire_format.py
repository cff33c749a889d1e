"""The CDR encoders and decoders, against rclpy's own serialization."""

import numpy as np
from geometry_msgs.msg import PolygonStamped
from rclpy.serialization import deserialize_message, serialize_message
from sensor_msgs.msg import CompressedImage, Image
from vision_msgs.msg import Classification, Detection2DArray

from sysuq_ros.core.boxes import Boxes
from sysuq_ros.messages.classifications import decode_classification, encode_classification
from sysuq_ros.messages.detections import DetectionDecoder, encode_detections
from sysuq_ros.messages.images import (
    LazyImage,
    decode_compressed_image,
    decode_image,
    encode_compressed_image,
    encode_image,
)
from sysuq_ros.messages.polygons import decode_polygon, encode_polygon

STAMP_NS = 12 * 10**9 + 34
PIXELS = np.arange(45, dtype=np.uint8).reshape(3, 5, 3)


def convert_with_rclpy(data, message_type):
    """Return the message that rclpy reads from `data`, and the bytes that rclpy writes for it."""
    message = deserialize_message(data, message_type)
    assert (message.header.stamp.sec, message.header.stamp.nanosec, message.header.frame_id) == (12, 34, "cam")
    return message, serialize_message(message)


def test_detections_with_class_scores_match_rclpy():
    scores = np.array([[0.25, 0.5], [0.75, 0]])
    boxes = Boxes.from_columns(
        [0, 0], [[1, 2, 5, 10], [0, 0, 3, 3]], [0.5, 0.75], [1, 0], [7, -1], ["car", "plane"], scores
    )
    message, data = convert_with_rclpy(encode_detections(STAMP_NS, "cam", boxes), Detection2DArray)
    first = message.detections[0]
    assert (first.bbox.center.position.x, first.bbox.center.position.y, first.bbox.size_y, first.id) == (3, 6, 8, "7")
    hypotheses = [(result.hypothesis.class_id, result.hypothesis.score) for result in first.results]
    assert hypotheses == [("plane", 0.5), ("car", 0.25)]
    decoded_boxes = DetectionDecoder().decode([data])[1]
    assert np.array_equal(decoded_boxes.corners, boxes.corners)
    assert np.array_equal(decoded_boxes.get_class_scores(boxes.classes), scores)


def test_image_matches_rclpy():
    message, data = convert_with_rclpy(encode_image(STAMP_NS, "cam", LazyImage.from_pixels(PIXELS)), Image)
    assert (message.height, message.width, message.step, bytes(message.data)) == (3, 5, 15, PIXELS.tobytes())
    assert np.array_equal(decode_image(data)[1].decode(), PIXELS)


def test_compressed_image_matches_rclpy():
    _, data = convert_with_rclpy(
        encode_compressed_image(STAMP_NS, "cam", LazyImage.from_pixels(PIXELS)), CompressedImage
    )
    assert np.array_equal(decode_compressed_image(data)[1].decode(), PIXELS)


def test_polygon_matches_rclpy():
    message, data = convert_with_rclpy(encode_polygon(STAMP_NS, "cam", np.array([[1, 2], [3, 4.5]])), PolygonStamped)
    assert (message.polygon.points[1].y, decode_polygon(data)[1].tolist()) == (4.5, [[1, 2], [3, 4.5]])


def test_classification_matches_rclpy():
    probabilities = {"a": 0.25, "bcd": 0.75}
    message, data = convert_with_rclpy(encode_classification(STAMP_NS, "cam", probabilities), Classification)
    assert (message.results[1].class_id, decode_classification(data)) == ("bcd", (STAMP_NS, probabilities))
