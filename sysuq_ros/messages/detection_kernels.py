"""Compiled parsers for Detection2DArray and yolo_ros's DetectionArray, and a serializer for Detection2DArray.

The input bytes are untrusted: no read goes past the end of its message.
"""

import numpy as np
from numpy.typing import NDArray

from sysuq_ros.core.arrays import FloatArray, IntArray
from sysuq_ros.core.jit import jit

ByteArray = NDArray[np.uint8]
MessageContext = tuple[int, int, bool, bool]  # alignment origin, end offset, is CDR, is big-endian

# Galactic has Humble's layout. A Noetic bag that was converted to ROS 2 keeps its fields, in CDR.
HUMBLE, FOXY, NOETIC, CONVERTED_NOETIC = range(4)
ONE_BITS = int(np.float64(1).view(np.int64))
POSE_BYTES = 8 * (3 + 4 + 36)
BOX_3D_BYTES = 8 * (3 + 4 + 3)
MAX_PADDING_BYTES = 7  # middlewares pad a CDR message to a multiple of four or eight bytes
# These bound the memory that parsing a message can allocate.
MIN_DETECTION_BYTES = 60
MIN_YOLO_DETECTION_BYTES = 160

# Columns of the parsed box and hypothesis tables, which store floats as their bit patterns.
CENTRE_X, CENTRE_Y, THETA, WIDTH, HEIGHT, MESSAGE_INDEX, ID_START, ID_END = range(8)
SCORE, BOX_INDEX, CLASS_START, CLASS_END = range(4)  # in Noetic, CLASS_START holds the integer class id


@jit
def _read_uint(data: ByteArray, offset: int, size: int, context: MessageContext) -> tuple[int, int]:
    """Return an unsigned field of `size` bytes, and the offset after it.

    Past the end of the message, the value is 0 and the offset still advances, so that callers can check once.
    """
    origin, end, is_cdr, is_big_endian = context
    if is_cdr:
        offset += (origin - offset) & (size - 1)
    value = 0
    if offset + size <= end:
        for k in range(size):
            value = value << 8 | data[offset + (k if is_big_endian else size - 1 - k)]
    return value, offset + size


@jit
def _read_string_span(data: ByteArray, offset: int, context: MessageContext) -> tuple[int, int]:
    """Return the start and end offsets of a string. An invalid one ends past the message."""
    length, offset = _read_uint(data, offset, 4, context)
    end, is_cdr = context[1], context[2]
    if is_cdr and (length == 0 or offset + length > end or data[offset + length - 1] != 0):
        return offset, end + 1  # requiring CDR's terminating NUL keeps one layout from parsing as another
    return offset, offset + length


@jit
def _read_header(data: ByteArray, offset: int, context: MessageContext) -> tuple[int, int]:
    """Return a header's stamp in nanoseconds, and the offset after the header."""
    is_cdr = context[2]
    seconds, offset = _read_uint(data, offset if is_cdr else offset + 4, 4, context)  # ROS 1 has a sequence number
    nanoseconds, offset = _read_uint(data, offset, 4, context)
    if is_cdr and seconds >= 2**31:
        seconds -= 2**32
    return seconds * 1_000_000_000 + nanoseconds, _read_string_span(data, offset, context)[1]


@jit
def _skip_image(data: ByteArray, offset: int, context: MessageContext) -> int:
    offset = _read_uint(data, _read_header(data, offset, context)[1], 4, context)[1] + 4  # height, width
    offset = _read_string_span(data, offset, context)[1] + 1  # encoding, is_bigendian
    length, offset = _read_uint(data, _read_uint(data, offset, 4, context)[1], 4, context)  # step, data
    return offset + length


@jit
def _skip_points(data: ByteArray, offset: int, has_id: bool, double_count: int, context: MessageContext) -> int:
    """Skip a sequence of structures, each with an optional 32-bit id and `double_count` doubles."""
    point_count, offset = _read_uint(data, offset, 4, context)
    for _ in range(point_count):
        offset = _read_uint(data, offset + 4 * has_id, 8, context)[1] + 8 * (double_count - 1)
        if offset > context[1]:
            break
    return offset


@jit
def parse_detections(data: ByteArray, message_ends: IntArray, layout: int) -> tuple[IntArray, IntArray, IntArray]:
    """Return the stamps, box table and hypothesis table of concatenated Detection2DArray messages.

    The stamps stop before the first malformed message.
    """
    stamps = np.empty(len(message_ends), np.int64)
    boxes = np.empty((len(data) // MIN_DETECTION_BYTES + 1, 8), np.int64)
    hypotheses = np.empty((len(data) // POSE_BYTES + 1, 4), np.int64)
    box = hypothesis = start = message_count = 0
    for end in message_ends:
        is_cdr = layout != NOETIC
        if is_cdr and (end - start < 4 or data[start] != 0 or data[start + 1] > 1):
            break
        has_string_ids = layout in (HUMBLE, FOXY)
        offset = start + 4 * is_cdr
        context = (offset, end, is_cdr, is_cdr and data[start + 1] == 0)
        stamps[message_count], offset = _read_header(data, offset, context)
        detection_count, offset = _read_uint(data, offset, 4, context)
        for _ in range(detection_count):
            result_count, offset = _read_uint(data, _read_header(data, offset, context)[1], 4, context)
            for _ in range(result_count):
                row = hypotheses[hypothesis]
                row[CLASS_START], offset = (
                    _read_string_span(data, offset, context) if has_string_ids else _read_uint(data, offset, 8, context)
                )
                row[CLASS_END] = offset
                row[BOX_INDEX] = box
                row[SCORE], offset = _read_uint(data, offset, 8, context)
                offset += POSE_BYTES
                if offset > end:
                    break
                hypothesis += 1
            for column in range(5):
                boxes[box, column], offset = _read_uint(data, offset, 8, context)
            if layout != HUMBLE:
                offset = _skip_image(data, offset, context) + (layout == FOXY)  # Foxy's is_tracking
            boxes[box, ID_START], offset = (
                _read_string_span(data, offset, context) if has_string_ids else (offset, offset)
            )
            boxes[box, ID_END] = offset
            boxes[box, MESSAGE_INDEX] = message_count
            if offset > end:
                break
            box += 1
        if not end - MAX_PADDING_BYTES * is_cdr <= offset <= end:
            break
        start = end
        message_count = message_count + 1
    return stamps[:message_count], boxes[:box], hypotheses[:hypothesis]


@jit
def parse_yolo_detections(data: ByteArray, message_ends: IntArray) -> tuple[IntArray, IntArray, IntArray]:
    """Return the tables of `parse_detections` for concatenated DetectionArray messages."""
    stamps = np.empty(len(message_ends), np.int64)
    boxes = np.empty((len(data) // MIN_YOLO_DETECTION_BYTES + 1, 8), np.int64)
    hypotheses = np.empty((len(boxes), 4), np.int64)
    box = start = message_count = 0
    for end in message_ends:
        if end - start < 4 or data[start] != 0 or data[start + 1] > 1:
            break
        context = (start + 4, end, True, data[start + 1] == 0)
        stamps[message_count], offset = _read_header(data, start + 4, context)
        detection_count, offset = _read_uint(data, offset, 4, context)
        for _ in range(detection_count):
            offset = _read_uint(data, offset, 4, context)[1]  # class_id
            hypotheses[box, CLASS_START], offset = _read_string_span(data, offset, context)
            hypotheses[box, CLASS_END] = offset
            hypotheses[box, BOX_INDEX] = box
            hypotheses[box, SCORE], offset = _read_uint(data, offset, 8, context)
            boxes[box, ID_START], offset = _read_string_span(data, offset, context)
            boxes[box, ID_END] = offset
            boxes[box, MESSAGE_INDEX] = message_count
            for column in range(5):
                boxes[box, column], offset = _read_uint(data, offset, 8, context)
            offset = _read_string_span(data, offset + BOX_3D_BYTES, context)[1]  # bbox3d and its frame_id
            offset = _read_uint(data, offset, 4, context)[1] + 4  # the mask's height and width
            offset = _skip_points(data, offset, False, 2, context)  # the mask's outline
            offset = _skip_points(data, offset, True, 3, context)  # keypoints
            offset = _skip_points(data, offset, True, 4, context)  # keypoints3d
            offset = _read_string_span(data, offset, context)[1]  # their frame_id
            if offset > end:
                break
            box += 1
        if not end - MAX_PADDING_BYTES <= offset <= end:
            break
        start = end
        message_count = message_count + 1
    return stamps[:message_count], boxes[:box], hypotheses[:box]


@jit
def intern_strings(data: ByteArray, table: IntArray, column: int) -> tuple[IntArray, IntArray]:
    """Deduplicate the strings whose spans are table[:, column : column + 2], with an open-addressing hash table.

    Returns each row's string index, and the span of each distinct string.
    """
    slots = np.full(2 * len(table) + 1, -1)
    string_indices = np.empty(len(table), np.int64)
    spans = np.empty((len(table), 2), np.int64)
    string_count = 0
    for row in range(len(table)):
        start, end = table[row, column], table[row, column + 1]
        hash_value = 0
        for offset in range(start, end):
            hash_value = (hash_value * 16777619 ^ data[offset]) & 0xFFFFFFFF
        slot = hash_value % len(slots)
        while slots[slot] >= 0:
            other_start = spans[slots[slot], 0]
            is_equal = spans[slots[slot], 1] - other_start == end - start
            for k in range(end - start):
                is_equal = is_equal and data[start + k] == data[other_start + k]
            if is_equal:
                break
            slot = (slot + 1) % len(slots)
        if slots[slot] < 0:
            slots[slot] = string_count
            spans[string_count, 0] = start
            spans[string_count, 1] = end
            string_count += 1
        string_indices[row] = slots[slot]
    return string_indices, spans[:string_count]


@jit
def _write_uint(buffer: ByteArray, offset: int, size: int, value: int) -> int:
    offset += (4 - offset) & (size - 1)
    for k in range(size):
        buffer[offset + k] = value >> 8 * k & 0xFF
    return offset + size


@jit
def _write_bytes(buffer: ByteArray, offset: int, source: ByteArray, start: int, end: int) -> int:
    offset += -offset & 3
    for k in range(end - start):
        buffer[offset + k] = source[start + k]
    return offset + end - start


@jit
def serialize_detections(
    header: ByteArray,
    corners: FloatArray,
    angles_rad: FloatArray,
    ids: IntArray,
    box_indices: IntArray,
    labels: IntArray,
    scores: FloatArray,
    names: ByteArray,
    name_offsets: IntArray,
) -> ByteArray:
    """Return a Detection2DArray in Humble's layout.

    `header` is the message up to the end of its header. `corners` are those before the rotation by `angles_rad`.
    `box_indices`, `labels` and `scores` have one row per hypothesis. `names` holds the class names as CDR strings,
    preceded by the empty string.
    """
    capacity = len(header) + 8 + len(ids) * (len(header) + 80)
    for label in labels:
        capacity += name_offsets[label + 2] - name_offsets[label + 1] + POSE_BYTES + 20
    buffer = np.zeros(capacity, np.uint8)
    score_bits = scores.view(np.int64)
    box = np.zeros(5)
    box_bits = box.view(np.int64)
    offset = _write_uint(buffer, _write_bytes(buffer, 0, header, 0, len(header)), 4, len(ids))
    stop = 0
    for row in range(len(ids)):
        start = stop
        while stop < len(box_indices) and box_indices[stop] == row:
            stop += 1
        offset = _write_uint(buffer, _write_bytes(buffer, offset, header, 4, len(header)), 4, stop - start)
        for k in range(start, stop):
            offset = _write_bytes(buffer, offset, names, name_offsets[labels[k] + 1], name_offsets[labels[k] + 2])
            offset = _write_uint(buffer, offset, 8, score_bits[k])
            _write_uint(buffer, offset + 48, 8, ONE_BITS)  # pose.orientation.w
            offset += POSE_BYTES
        box[CENTRE_X] = (corners[row, 0] + corners[row, 2]) / 2
        box[CENTRE_Y] = (corners[row, 1] + corners[row, 3]) / 2
        box[THETA] = angles_rad[row]
        box[WIDTH] = corners[row, 2] - corners[row, 0]
        box[HEIGHT] = corners[row, 3] - corners[row, 1]
        for bits in box_bits:
            offset = _write_uint(buffer, offset, 8, int(bits))
        digit_count = int(ids[row] == 0)
        remainder = ids[row]
        while remainder > 0:
            digit_count = digit_count + 1
            remainder = remainder // 10
        offset = _write_uint(buffer, offset, 4, digit_count + 1)
        remainder = ids[row]
        for index in range(digit_count - 1, -1, -1):
            buffer[offset + index] = 48 + remainder % 10
            remainder = remainder // 10
        offset += digit_count + 1
    return buffer[:offset]
