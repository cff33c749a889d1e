import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import bags

from sysuq_ros import InputError
from sysuq_ros.core.boxes import Boxes, convert_to_corners
from sysuq_ros.messages.definitions import DETECTIONS
from sysuq_ros.messages.detections import DetectionDecoder, encode_detections

NAMES = st.text("abcé漢 ", min_size=1, max_size=9)
BOXES = st.lists(
    st.tuples(st.tuples(*[st.floats(1, 4000)] * 4), NAMES, st.floats(0.1, 1), st.integers(-1, 10**12)), max_size=5
)
STAMPS = st.integers(0, 2**31 * 10**9 - 1)


@pytest.mark.parametrize("layout", bags.LAYOUTS)
@given(BOXES, STAMPS, NAMES, st.booleans())
def test_decoder_reads_rosbags_output_in_every_layout(layout, rows, stamp_ns, frame_id, little_endian):
    ros1 = layout == "noetic"
    expected_rows = [(box, len(name) if ros1 else name, score, track_id) for box, name, score, track_id in rows]
    detections = [
        (box, {0 if ros1 else "other": 0.05, name: score}, str(track_id))
        for box, name, score, track_id in expected_rows
    ]
    message = bags.serialize_detections(stamp_ns, detections, layout, frame_id=frame_id, little_endian=little_endian)
    stamps, boxes = DetectionDecoder(ros1).decode([message, message])
    assert stamps.tolist() == [stamp_ns] * 2
    assert boxes.frame.tolist() == [0] * len(rows) + [1] * len(rows)
    for row, (box, name, score, track_id) in enumerate(expected_rows * 2):
        assert boxes.corners[row].tolist() == convert_to_corners(np.array([box]))[0].tolist()
        assert (boxes.classes[boxes.label[row]], boxes.score[row], boxes.id[row]) == (
            str(name),
            score,
            -1 if ros1 else track_id,
        )


@given(BOXES, STAMPS, NAMES)
def test_encode_detections_matches_rosbags(rows, stamp_ns, frame_id):
    centres, names, scores, ids = ([row[k] for row in rows] for k in range(4))
    boxes = Boxes.from_columns(
        [0] * len(rows), convert_to_corners(np.reshape(centres, (-1, 4))), scores, range(len(rows)), ids, names
    )
    data = encode_detections(stamp_ns, frame_id, boxes)
    message = bags.get_layout_typestore("humble").deserialize_cdr(data, DETECTIONS)
    assert bytes(bags.get_layout_typestore("humble").serialize_cdr(message, DETECTIONS)) == data
    assert (message.header.stamp.sec, message.header.stamp.nanosec, message.header.frame_id) == (
        *divmod(stamp_ns, 10**9),
        frame_id,
    )
    for detection, (box, name, score, track_id) in zip(message.detections, rows, strict=True):
        centre, (result,) = detection.bbox.center.position, detection.results
        assert (centre.x, centre.y, detection.bbox.size_x, detection.bbox.size_y) == pytest.approx(box)
        assert (result.hypothesis.class_id, result.hypothesis.score, result.pose.pose.orientation.w) == (name, score, 1)
        assert (detection.id, detection.header) == ("" if track_id < 0 else str(track_id), message.header)


def test_decoder_numbers_string_ids_consistently():
    decoder = DetectionDecoder()
    messages = [
        bags.serialize_detections(1, [((5, 5, 2, 2), {"a": 1}, name) for name in names])
        for names in (["x", "07", "7"], ["07"])
    ]
    first, second = (decoder.decode([message])[1].id.tolist() for message in messages)
    assert len(set(first)) == 3
    assert second == first[1:2]


@pytest.mark.parametrize("layout", bags.LAYOUTS)
def test_decoder_rejects_truncated_message(layout):
    message = bags.serialize_detections(5, [((5, 5, 2, 2), {3 if layout == "noetic" else "a": 1}, "1")] * 2, layout)
    for length in range(len(message)):
        with pytest.raises(InputError):
            DetectionDecoder(layout == "noetic").decode([message[:length]])


@pytest.mark.parametrize("layout", ["humble", "foxy", "noetic"])
@settings(max_examples=400)
@given(st.lists(st.tuples(st.integers(0, 1500), st.binary(min_size=1, max_size=4) | st.just(b"\xff" * 4)), max_size=4))
def test_decoder_bounds_box_count_of_corrupt_message(layout, mutations):
    data = bytearray(
        bags.serialize_detections(5, [((5, 5, 2, 2), {3 if layout == "noetic" else "a": 1}, "1")] * 3, layout)
    )
    for offset, replacement in mutations:
        data[offset : offset + len(replacement)] = replacement
    with contextlib.suppress(InputError):
        assert len(DetectionDecoder(layout == "noetic").decode([bytes(data)])[1]) <= len(data) / 60
