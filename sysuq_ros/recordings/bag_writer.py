"""Write topics as a ROS 2 bag or as one MCAP file."""

import heapq
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from itertools import repeat
from pathlib import Path
from typing import NamedTuple

from sysuq_ros.messages.definitions import COMPRESSED_IMAGE, DETECTIONS, POLYGON, load_typestore
from sysuq_ros.messages.detections import encode_detections
from sysuq_ros.messages.images import encode_compressed_image
from sysuq_ros.messages.polygons import encode_polygon
from sysuq_ros.recordings.source import BoxStream, Source

FRAME_ID = "camera_optical"
IMAGE_TOPIC = "/image_raw/compressed"


class OutputTopic(NamedTuple):
    message_type: str
    messages: Iterable[tuple[int, bytes]]  # the stamp in nanoseconds and the CDR bytes; consumed once


def encode_box_topic(stream: BoxStream) -> OutputTopic:
    """Return `stream` as lazily encoded Detection2DArray messages."""

    def encode_messages() -> Iterator[tuple[int, bytes]]:
        offsets = stream.boxes.get_frame_offsets(len(stream.stamps_ns))
        for index, stamp_ns in enumerate(stream.stamps_ns.tolist()):
            yield stamp_ns, encode_detections(stamp_ns, FRAME_ID, stream.boxes[offsets[index] : offsets[index + 1]])

    return OutputTopic(DETECTIONS, encode_messages())


def encode_source_topics(source: Source) -> dict[str, OutputTopic]:
    """Return the images, detections, ground truth and runway outlines of `source`, by topic name."""
    topics = {}
    if source.images:
        images = source.images.read()
        messages = ((stamp_ns, encode_compressed_image(stamp_ns, FRAME_ID, image)) for stamp_ns, image in images)
        topics[IMAGE_TOPIC] = OutputTopic(COMPRESSED_IMAGE, messages)
    streams = {"/detections": source.detections, "/ground_truth": source.truth}
    topics |= {name: encode_box_topic(stream) for name, stream in streams.items() if stream}
    if source.outlines and source.outlines.stamps is not None:
        outlines = zip(source.outlines.stamps.tolist(), source.outlines.polygons, strict=True)
        messages = ((stamp_ns, encode_polygon(stamp_ns, FRAME_ID, points)) for stamp_ns, points in outlines)
        topics["/runway"] = OutputTopic(POLYGON, messages)
    return topics


def write_bag(path: Path, topics: Mapping[str, OutputTopic]) -> None:
    """Write a bag that Humble and every later distribution can play: sqlite3 storage, metadata version 8."""
    from rosbags.rosbag2 import Writer

    try:
        with Writer(path, version=8) as writer:
            connections = {
                name: writer.add_connection(name, topic.message_type, typestore=load_typestore())
                for name, topic in topics.items()
            }
            for name, stamp_ns, data in _merge_by_stamp(topics):
                writer.write(connections[name], stamp_ns, data)
    except sqlite3.OperationalError as error:  # such as a full disk
        raise OSError(None, str(error), path.name) from None


def write_mcap(path: Path, topics: Mapping[str, OutputTopic]) -> None:
    from sysuq_ros.messages.mcap_writer import McapWriter

    with path.open("wb") as file:
        writer = McapWriter(file, compress=True)
        for name, stamp_ns, data in _merge_by_stamp(topics):
            writer.write_message(name, topics[name].message_type, stamp_ns, data)
        writer.finish()


def _merge_by_stamp(topics: Mapping[str, OutputTopic]) -> Iterator[tuple[str, int, bytes]]:
    """Yield the topic name, stamp and bytes of every message, in stamp order."""
    streams = [zip(topic.messages, repeat(name)) for name, topic in topics.items()]
    for (stamp_ns, data), name in heapq.merge(*streams, key=lambda entry: entry[0][0]):
        yield name, stamp_ns, data
