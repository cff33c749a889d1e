"""Compare reading detections from a bag into arrays with rosbags, which only deserializes the messages."""

import numpy as np
from rosbags.highlevel import AnyReader

from benchmarks.peers.inputs import simulate_crowd
from benchmarks.peers.timing import BenchmarkRunner
from sysuq_ros.core.boxes import convert_to_centres
from sysuq_ros.recordings.bag_writer import encode_box_topic, write_bag
from sysuq_ros.recordings.reader import open_source
from sysuq_ros.recordings.source import BoxStream


def deserialize_messages(path):
    """Deserialize every message of the bag, and return the last one."""
    with AnyReader([path]) as reader:
        for connection, _, data in reader.messages():
            message = reader.deserialize(data, connection.msgtype)
    return message


def assert_same_last_frame(stream: BoxStream, message):
    boxes = stream.boxes.select_frame(len(stream.stamps_ns) - 1)
    pairs = [(detection.bbox, detection.results[0].hypothesis.score) for detection in message.detections]
    expected = [(box.center.position.x, box.center.position.y, box.size_x, box.size_y, score) for box, score in pairs]
    np.testing.assert_allclose(np.column_stack((convert_to_centres(boxes.corners), boxes.score)), expected)


def iter_rows(runner: BenchmarkRunner):
    path = runner.temporary_directory / "crowd"
    frame_count = 500 if runner.quick else 3000
    stream = BoxStream(np.arange(1, frame_count + 1) * 10**9 // 30, simulate_crowd(32, frame_count), "")
    write_bag(path, {"/detections": encode_box_topic(stream)})
    yield runner.compare(
        "A message of about 30 detections from a bag",
        10,
        lambda: open_source(path).detections,
        {"rosbags": lambda: deserialize_messages(path)},
        assert_same_last_frame,
        frame_count,
    )
