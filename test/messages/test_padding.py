"""Middlewares pad a CDR message to a multiple of four or eight bytes."""

import pytest
from support import bags

from sysuq_ros import InputError
from sysuq_ros.messages.definitions import YOLO_DETECTIONS
from sysuq_ros.messages.detections import DetectionDecoder

STAMP_NS = 5 * bags.SECOND_NS


def serialize_box(layout):
    if layout == "yolo":
        box = {"center": {"position": {"x": 50, "y": 40}}, "size": {"x": 20, "y": 10}}
        detections = [{"class_name": "car", "score": 0.5, "id": "7", "bbox": box}]
        return bags.serialize_message("humble", YOLO_DETECTIONS[0], STAMP_NS, detections=detections)
    return bags.serialize_detections(STAMP_NS, [((50, 40, 20, 10), {"car": 0.5}, "7")], layout)


@pytest.mark.parametrize("layout", ["humble", "galactic", "foxy", "yolo"])
def test_detection_decoder_accepts_padding_of_up_to_seven_bytes(layout):
    messages = [serialize_box(layout) + bytes(padding) for padding in range(9)]
    stamps_ns, boxes = DetectionDecoder(yolo=layout == "yolo").decode(messages[:8])
    assert stamps_ns.tolist() == [STAMP_NS] * 8
    assert boxes.corners.tolist() == [[40, 35, 60, 45]] * 8
    assert (boxes.classes, boxes.id.tolist()) == (("car",), [7] * 8)
    with pytest.raises(InputError, match="known layout"):
        DetectionDecoder(yolo=layout == "yolo").decode(messages[8:])
