"""Inputs and outputs of bounding boxes."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from math import inf

from vision_msgs.msg import Detection2DArray

from sysuq_ros.core.box_scaling import BoxScalingSettings, has_normalized_coordinates, scale_to_image
from sysuq_ros.core.boxes import PIXEL_DECIMALS, Boxes
from sysuq_ros.core.errors import InputError
from sysuq_ros.messages.detections import DetectionDecoder, encode_detections
from sysuq_ros.ros.base_node import BaseNode
from sysuq_ros.ros.diagnostics import RECENT_WINDOW_S, WARN, Status
from sysuq_ros.ros.ports import OutputPort, StampedMessage

EXAMPLE_BOXES = Boxes.from_columns([0], [0, 0, 1, 1])  # to compile kernels before the first message
INVALID_BOXES_KEY = "boxes that are empty or not finite"
# The message type of yolo_ros is accepted too, if its package is installed.
DETECTION_MESSAGE_TYPES = (
    Detection2DArray,
    *([import_module("yolo_msgs.msg").DetectionArray] if find_spec("yolo_msgs") else []),
)


def create_detection_decoder(message_type: type) -> DetectionDecoder:
    return DetectionDecoder(read_ids=False, yolo=message_type is not Detection2DArray)


def create_box_output(node: BaseNode, topic: str) -> OutputPort:
    """Return a port that publishes a StampedMessage of Boxes as a Detection2DArray."""
    encode_detections(0, "", EXAMPLE_BOXES)  # compile now
    return OutputPort(node, topic, Detection2DArray, lambda message: encode_detections(*message))


class BoxScaler:
    """Converts an external detector's boxes to image pixels, by the node's `BoxScalingSettings`."""

    def __init__(self, node: BaseNode) -> None:
        self._settings = node.read_settings(BoxScalingSettings)
        if self._settings.detections_size and not self._settings.image_size:
            raise InputError(f"{node.name}: detections_size needs the camera's size too: set image_size")
        self(EXAMPLE_BOXES)  # a missing `detections_fit` fails the configuration

    def __call__(self, boxes: Boxes) -> Boxes:
        settings = self._settings
        if settings.detections_size:
            return scale_to_image(boxes, settings.detections_size, settings.detections_fit, settings.image_size)
        if has_normalized_coordinates(boxes):  # such boxes would never touch a zone
            raise InputError("the boxes are fractions of the image: set detections_size to 1x1, and image_size")
        return boxes


class DetectionsInput:
    """The `detections` topic. Boxes are rounded and filtered like a recording's, so that a replay gives equal results.

    The second argument of `handler` tells whether a box was not finite, and so could have been anywhere.
    """

    def __init__(self, node: BaseNode, handler: Callable[[StampedMessage, bool], None]) -> None:
        self._handler = handler
        self._scale_boxes = BoxScaler(node)
        self._accepted_class_count = 0  # in the last message that was handled
        self._discarded_at = -inf  # steady seconds
        decoders = {}
        for message_type in DETECTION_MESSAGE_TYPES:
            decoder = create_detection_decoder(message_type)
            decoder.decode([encode_detections(0, "", EXAMPLE_BOXES[:0])])  # compile now
            decoders[message_type] = partial(self._decode_boxes, decoder)
        self.port = node.subscribe("detections", decoders, self._handle_boxes)

    def get_statuses(self) -> Iterator[Status]:
        if time.monotonic() - self._discarded_at <= RECENT_WINDOW_S:
            summary = f"{self.port.topic} has {INVALID_BOXES_KEY}, which are discarded: check the detector"
            yield Status("boxes", WARN, summary)

    def _decode_boxes(self, decoder: DetectionDecoder, data: bytes) -> Boxes:
        decoder.truncate_classes(self._accepted_class_count)  # a rejected class name must not affect later messages
        boxes = self._scale_boxes(decoder.decode([data])[1])
        return replace(boxes, corners=boxes.corners.round(PIXEL_DECIMALS))

    def _handle_boxes(self, message: StampedMessage) -> None:
        boxes = message.value
        has_non_finite_box = False
        if not (valid_mask := boxes.get_valid_mask()).all():
            if not valid_mask.any():  # it must not count as an empty frame
                raise InputError("no box has a size and a score: fill in bbox and results")
            self.port.discarded_counts[INVALID_BOXES_KEY] += int((~valid_mask).sum())
            self._discarded_at = time.monotonic()
            has_non_finite_box = not boxes.get_finite_mask().all()
            message = message._replace(value=boxes[valid_mask])
        self._handler(message, has_non_finite_box)
        self._accepted_class_count = len(boxes.classes)
