"""Conversion between vision_msgs/Detection2DArray and Boxes. yolo_msgs/DetectionArray is only decoded."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from sysuq_ros.core.arrays import FloatArray, IntArray
from sysuq_ros.core.boxes import NO_CLASS, NO_ID, Boxes, convert_to_corners, convert_to_rotated_centres, rotate_boxes
from sysuq_ros.core.errors import InputError
from sysuq_ros.messages import detection_kernels as kernels
from sysuq_ros.messages.cdr import ENCAPSULATION_BYTES, CdrWriter

MAX_CLASSES = 30_000
MAX_CLASS_SCORE_COUNT = 30_000_000
FIRST_STRING_ID = 2**52  # ids that are not plain integers are numbered from here


class DetectionDecoder:
    """Decodes the messages of one topic, with consistent class labels and ids across calls."""

    def __init__(self, ros1: bool = False, read_ids: bool = True, yolo: bool = False) -> None:
        self._is_yolo = yolo
        self._has_byte_class_ids = False
        self._read_ids = read_ids  # the table of string ids grows without bound
        # Foxy's type has the same name as Humble's. The layout that consumes a message's bytes exactly is used.
        self._layouts = (kernels.NOETIC,) if ros1 else (kernels.HUMBLE, kernels.FOXY, kernels.CONVERTED_NOETIC)
        self._label_by_class: dict[str, int] = {}
        self._id_by_string: dict[str, int] = {}

    def decode(self, messages: Sequence[bytes]) -> tuple[IntArray, Boxes]:
        """Return the stamps, and the boxes with their best hypothesis. `Boxes.frame` indexes `messages`."""
        data = b"".join(messages)
        message_ends = np.cumsum([len(message) for message in messages], dtype=np.int64)
        layout, stamps, box_table, hypotheses = self._parse(np.frombuffer(data, np.uint8), message_ends)

        labels = self._decode_labels(data, hypotheses, layout)
        box_indices = hypotheses[:, kernels.BOX_INDEX]
        scores = hypotheses.view(np.float64)[:, kernels.SCORE]
        order = np.lexsort((-scores, box_indices))
        best = order[np.diff(box_indices[order], prepend=-1) != 0]
        best_scores = np.full(len(box_table), np.nan)
        best_labels = np.full(len(box_table), NO_CLASS)
        best_scores[box_indices[best]] = scores[best]
        best_labels[box_indices[best]] = labels[best]
        ids = self._decode_ids(data, box_table)

        class_scores = None
        if len(box_indices) > len(best) and (labels != NO_CLASS).all():
            class_scores = self._allocate_class_scores(len(box_table))
            ascending = order[::-1]  # if a box lists a class twice, its best score is assigned last
            class_scores[box_indices[ascending], labels[ascending]] = scores[ascending]

        geometry = box_table.view(np.float64)
        centres = geometry[:, [kernels.CENTRE_X, kernels.CENTRE_Y, kernels.WIDTH, kernels.HEIGHT]]
        corners, vertex_offsets = rotate_boxes(centres, geometry[:, kernels.THETA])
        frame = box_table[:, kernels.MESSAGE_INDEX].copy()
        classes = tuple(self._label_by_class)
        return stamps, Boxes(frame, corners, best_scores, best_labels, ids, classes, class_scores, vertex_offsets)

    def truncate_classes(self, class_count: int) -> None:
        """Discard all but the first `class_count` class names."""
        while len(self._label_by_class) > class_count:
            self._label_by_class.popitem()

    def _parse(self, data: kernels.ByteArray, message_ends: IntArray) -> tuple[int, IntArray, IntArray, IntArray]:
        """Return the first layout that fits every message, and the stamps and tables parsed with it."""
        for layout in self._layouts:
            if self._is_yolo:
                stamps, box_table, hypotheses = kernels.parse_yolo_detections(data, message_ends)
            else:
                stamps, box_table, hypotheses = kernels.parse_detections(data, message_ends, layout)
            if len(stamps) == len(message_ends):
                return layout, stamps, box_table, hypotheses
        message_type = "DetectionArray" if self._is_yolo else "Detection2DArray"
        raise InputError(f"a message is not a {message_type} of any known layout: check the topic's type")

    def _decode_labels(self, data: bytes, hypotheses: IntArray, layout: int) -> IntArray:
        if layout in (kernels.NOETIC, kernels.CONVERTED_NOETIC):
            class_ids, name_indices = np.unique(hypotheses[:, kernels.CLASS_START], return_inverse=True)
            names = list(map(str, class_ids))
        else:
            name_indices, raw_names = _read_unique_strings(data, hypotheses, kernels.CLASS_START)
            # ros_deep_learning writes a class index as one raw byte. A control character reveals that.
            self._has_byte_class_ids |= any(len(name) == 1 and name[0] < ord(" ") for name in raw_names)
            names = [
                str(name[0]) if self._has_byte_class_ids and len(name) == 1 else _decode_string(name)
                for name in raw_names
            ]
        return np.array([self._get_label(name) for name in names], np.int64)[name_indices]

    def _decode_ids(self, data: bytes, box_table: IntArray) -> IntArray:
        if not self._read_ids:
            return np.full(len(box_table), NO_ID)
        id_indices, raw_ids = _read_unique_strings(data, box_table, kernels.ID_START)
        return np.array([self._get_id(_decode_string(raw_id)) for raw_id in raw_ids], np.int64)[id_indices]

    def _allocate_class_scores(self, box_count: int) -> FloatArray:
        class_count = len(self._label_by_class)
        if box_count * class_count > MAX_CLASS_SCORE_COUNT:
            raise InputError(f"the detections have {class_count} classes: put track ids in `id`, not in `class_id`")
        return np.zeros((box_count, class_count))

    def _get_label(self, class_name: str) -> int:
        if class_name not in self._label_by_class and len(self._label_by_class) >= MAX_CLASSES:
            raise InputError(
                f"the detections have over {MAX_CLASSES} classes: put track ids in `id`, not in `class_id`"
            )
        return self._label_by_class.setdefault(class_name, len(self._label_by_class)) if class_name else NO_CLASS

    def _get_id(self, text: str) -> int:
        if text in ("", "-1"):
            return NO_ID
        if text.isdecimal() and len(text) < 16 and str(int(text)) == text:
            return int(text)
        return self._id_by_string.setdefault(text, FIRST_STRING_ID + len(self._id_by_string))


def _read_unique_strings(data: bytes, table: IntArray, column: int) -> tuple[IntArray, list[bytes]]:
    """Return each row's string index, and the distinct strings whose spans start at `column` of `table`."""
    string_indices, spans = kernels.intern_strings(np.frombuffer(data, np.uint8), table, column)
    return string_indices, [data[start:end].removesuffix(b"\0") for start, end in spans.tolist()]


def _decode_string(raw_string: bytes) -> str:
    return raw_string.rstrip(b"\0").decode(errors="replace")


@lru_cache(maxsize=16)
def _encode_class_names(classes: tuple[str, ...]) -> tuple[kernels.ByteArray, IntArray]:
    strings = [CdrWriter().write_string(name).to_bytes()[ENCAPSULATION_BYTES:] for name in ("", *classes)]
    return np.frombuffer(b"".join(strings), np.uint8), np.cumsum([0, *map(len, strings)])


def encode_detections(stamp_ns: int, frame_id: str, boxes: Boxes) -> bytes:
    """Encode one frame's `boxes` in the layout of Humble and later."""
    if len(boxes) and not NO_CLASS <= boxes.label.min() <= boxes.label.max() < len(boxes.classes):
        raise InputError(f"a box has a label outside its {len(boxes.classes)} classes: give every class a name")
    header = np.frombuffer(CdrWriter().write_header(stamp_ns, frame_id).to_bytes(), np.uint8)
    box_indices = np.arange(len(boxes))
    labels = boxes.label
    scores = boxes.score
    if boxes.class_scores is not None:
        box_indices, labels = np.nonzero(boxes.class_scores)
        order = np.lexsort((-boxes.class_scores[box_indices, labels], box_indices))  # subscribers expect the best first
        box_indices = box_indices[order]
        labels = labels[order]
        scores = boxes.class_scores[box_indices, labels]
    corners, angles_rad = boxes.corners, np.zeros(len(boxes))
    if boxes.vertex_offsets is not None:
        centres, angles_rad = convert_to_rotated_centres(corners, boxes.vertex_offsets)
        corners = np.where(angles_rad[:, None] == 0, corners, convert_to_corners(centres))
    columns = (corners, angles_rad, np.array(boxes.id), box_indices, labels, np.ascontiguousarray(scores))
    return kernels.serialize_detections(header, *columns, *_encode_class_names(boxes.classes)).tobytes()
