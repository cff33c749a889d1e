"""Select and decode a bag's topics: images, boxes, runway outlines and classifications."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from itertools import chain, islice, pairwise
from typing import TypeVar

import numpy as np

from sysuq_ros.core.arrays import FloatArray, IntArray
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.core.errors import InputError
from sysuq_ros.messages.cdr import NS_PER_SECOND, CdrReader, is_same_frame_id
from sysuq_ros.messages.classifications import decode_classification
from sysuq_ros.messages.definitions import BOX_TYPES, CLASSIFICATIONS, COMPRESSED_IMAGE, IMAGE, POLYGON, YOLO_DETECTIONS
from sysuq_ros.messages.detections import DetectionDecoder
from sysuq_ros.messages.images import decode_compressed_image, decode_image
from sysuq_ros.messages.polygons import decode_polygon
from sysuq_ros.messages.video import PACKET_READERS, decode_video, identify_codec
from sysuq_ros.recordings.bag_storage import Bag, has_base_name
from sysuq_ros.recordings.score_tables import ScoreTable
from sysuq_ros.recordings.source import BoxStream, ImageStream, ReaderSettings, Source, StampedImages
from sysuq_ros.recordings.timestamps import StampOrder, match_stamps, sort_stamps
from sysuq_ros.tracking.outlines import Outlines

MessageT = TypeVar("MessageT")

SINGLE_IMAGE_TYPES = (IMAGE, COMPRESSED_IMAGE)
IMAGE_TYPES = (IMAGE, *PACKET_READERS)  # includes CompressedImage, which may carry video packets
DECODE_BATCH_BYTES = 4 << 20
# A topic carries interleaved cameras if its frame id changes this often within its first messages.
FRAME_ID_SAMPLE_SIZE = 16
MIN_FRAME_ID_CHANGES = 3


def open_bag_source(
    name: str, bag: Bag, settings: ReaderSettings, track_topics: Mapping[str, str], require_images: bool
) -> Source:
    """Return the streams of `bag`.

    With `require_images`, recorded detections are not read. Without it, an ambiguous camera topic is only a warning.
    """
    topic_by_tracker = {key: bag.find_topic(BOX_TYPES, "`tracks=`", topic) for key, topic in track_topics.items()}
    truth_topic = detections_topic = None
    if not settings.labels:
        truth_topic = _find_named_topic(bag, BOX_TYPES, "ground_truth", settings.ground_truth)
    if not require_images:
        reserved_names = ("ground_truth", "tracks", "probationary_tracks")
        excluded = [topic for topic in bag.list_topics(BOX_TYPES) if has_base_name(topic, *reserved_names)]
        excluded += [topic for topic in (truth_topic, *topic_by_tracker.values()) if topic]
        detections_topic = bag.find_topic(BOX_TYPES, "`detections=`", settings.detections, "detections", excluded)
    images, camera_warnings = find_image_stream(bag, settings, require_images)

    box_topics = {topic for topic in (truth_topic, detections_topic, *topic_by_tracker.values()) if topic}
    streams, box_warnings = _read_box_streams(bag, box_topics, settings)
    if detections_topic:
        stream = streams[detections_topic]
        streams[detections_topic] = replace(
            stream, stamps_ns=stream.stamps_ns - round(settings.latency * NS_PER_SECOND)
        )

    # Other polygon topics, such as a robot's footprint, are not in pixels.
    runway_topic = _find_named_topic(bag, [POLYGON], "runway", settings.runway)
    camera_topic = detections_topic or (images.origin if images else None)
    outlines, outline_warnings = None, list[str]()
    if runway_topic:
        camera_frame_id = settings.frame_id or read_first_frame_id(bag, camera_topic or "")
        outlines, outline_warnings = read_outlines(bag, runway_topic, settings.replay, camera_frame_id)
    return Source(
        name,
        bag.path,
        files=bag.list_existing_files(),
        images=images,
        detections=streams.get(detections_topic or ""),
        truth=streams.get(truth_topic or ""),
        outlines=outlines,
        tracks={key: streams[topic] for key, topic in topic_by_tracker.items() if topic},
        input_warnings=(*bag.collect_warnings(), *camera_warnings, *box_warnings, *outline_warnings),
        runway_origin=runway_topic,
    )


def read_classifications(bag: Bag, settings: ReaderSettings) -> ScoreTable | None:
    """Return the recorded classifications, labelled by the ground truth topic of the same type if there is one."""
    if not (topics := bag.list_topics(CLASSIFICATIONS)):
        return None
    truth_topic = _find_named_topic(bag, CLASSIFICATIONS, "ground_truth", settings.ground_truth)
    excluded = [topic for topic in topics if topic == truth_topic or has_base_name(topic, "prediction_set")]
    topic = bag.find_topic(CLASSIFICATIONS, "`detections=`", settings.detections, "classification", excluded)
    if not topic:
        return None

    order, rows = _decode_sorted(bag, topic, decode_classification, settings.replay)
    warnings = list(order.warnings)
    labels = None
    if truth_topic:
        labels = [""] * len(rows)
        truth_order, truth_rows = _decode_sorted(bag, truth_topic, decode_classification, settings.replay)
        warnings += truth_order.warnings
        for row_index, scores in zip(match_stamps(truth_order.stamps_ns, order.stamps_ns), truth_rows, strict=True):
            if row_index >= 0 and scores:
                labels[row_index] = max(scores, key=scores.__getitem__)
    classes = tuple(dict.fromkeys(name for row in rows for name in row))
    values = np.array([[row.get(name, 0.0) for name in classes] for row in rows]).reshape(len(rows), len(classes))
    return ScoreTable(values, classes, labels, order.stamps_ns, warnings=(*bag.collect_warnings(), *warnings))


def find_image_stream(bag: Bag, settings: ReaderSettings, required: bool) -> tuple[ImageStream | None, list[str]]:
    """Return the camera's images, if any, and warnings. An ambiguous camera topic is an error only if `required`."""
    try:
        topic = _find_camera_topic(bag, settings.images)
    except InputError as error:
        if required or settings.images:
            raise
        return None, [f"the images were not used: {error}"]
    return (open_image_topic(bag, topic, settings) if topic else None), []


def open_image_topic(bag: Bag, topic: str, settings: ReaderSettings) -> ImageStream:
    reader = _ImageTopicReader(bag, topic, settings)
    return ImageStream(
        lambda: reader.get_order().stamps_ns,
        reader.read,
        bag.list_existing_files(),
        topic,
        collect_warnings=reader.collect_warnings,
        read_unordered=reader.read_unordered,
    )


class _ImageTopicReader:
    """Reads raw images, compressed images or video packets from one topic."""

    def __init__(self, bag: Bag, topic: str, settings: ReaderSettings) -> None:
        self._bag = bag
        self._topic = topic
        self._settings = settings
        self._message_type = next(name for name in IMAGE_TYPES if topic in bag.list_topics([name]))
        self._order: StampOrder | None = None
        self._dropped_packet_count = 0

    def get_order(self) -> StampOrder:
        """Return the order of the messages. The first call reads the entire topic."""
        if self._order is None:
            stamps_ns = np.array([stamp_ns for stamp_ns, _ in self.read_unordered()], np.int64)
            self._order = sort_stamps(stamps_ns, self._topic, self._settings.replay)
        return self._order

    def read(self) -> StampedImages:
        """Yield the images that have a valid stamp, in recording order."""
        indexed_images = zip(self.read_unordered(), self.get_order().sorted_indices, strict=True)
        return (stamped_image for stamped_image, sorted_index in indexed_images if sorted_index >= 0)

    def read_unordered(self) -> StampedImages:
        """Yield every image in recording order, without scanning the stamps first."""
        is_ros1 = self._bag.topics[self._topic].is_ros1
        messages = self._bag.read_topic(self._topic)
        if self._message_type in SINGLE_IMAGE_TYPES:
            messages = _filter_by_frame_id(messages, is_ros1, self._topic, self._settings.frame_id)
        if (first_message := next(messages, None)) is None:
            return iter(())
        messages = chain([first_message], messages)
        if self._message_type == IMAGE:
            return (decode_image(data, is_ros1, self._settings.bit_depth) for data in messages)
        read_packet = PACKET_READERS[self._message_type]
        _, packet_format, _ = read_packet(CdrReader(first_message, is_ros1))
        if self._message_type == COMPRESSED_IMAGE and not identify_codec(packet_format):
            return (decode_compressed_image(data, is_ros1, self._settings.bit_depth) for data in messages)
        return decode_video((read_packet(CdrReader(data, is_ros1)) for data in messages), self._set_dropped_count)

    def collect_warnings(self) -> list[str]:
        warnings = self._bag.collect_warnings()
        if count := self._dropped_packet_count:
            warnings.append(f"{count} video packets on {self._topic} could not be decoded and were dropped")
        return warnings + (self._order.warnings if self._order else [])

    def _set_dropped_count(self, packet_count: int) -> None:
        self._dropped_packet_count = packet_count


def _find_named_topic(bag: Bag, message_types: Sequence[str], name: str, requested: str | None) -> str | None:
    """Return the topic `requested` by the option `name`, or else the topic called `name`. Never guess another."""
    excluded = [topic for topic in bag.list_topics(message_types) if not has_base_name(topic, name)]
    return bag.find_topic(message_types, f"`{name}=`", requested, name, excluded)


def _find_camera_topic(bag: Bag, requested: str | None) -> str | None:
    """Return the camera topic. A depth topic is used only if it is `requested`."""
    candidates = [] if requested else bag.list_topics(SINGLE_IMAGE_TYPES)
    depth_topics = [topic for topic in candidates if _is_depth_topic(bag, topic)]
    topic = bag.find_topic(IMAGE_TYPES, "`images=`", requested, "image", depth_topics)
    if topic is None and depth_topics:
        raise InputError(
            f"{bag.path} has only images with a depth encoding: if {depth_topics[0]} is the camera, "
            "name it with `images=`"
        )
    return topic


def _is_depth_topic(bag: Bag, topic: str) -> bool:
    """Return whether the encoding of the first message, together with the topic name, suggests depth images."""
    with closing(data for data in bag.read_topic(topic)) as messages:
        first_message = next(messages, None)
    if first_message is None:
        return False
    reader = CdrReader(first_message, bag.topics[topic].is_ros1)
    reader.read_header()
    if topic in bag.list_topics([IMAGE]):
        reader.read_number("I")  # height
        reader.read_number("I")  # width
    encoding = reader.read_string().lower()
    if encoding.startswith(("16uc1", "16sc1", "32fc1")) or "depth" in encoding:
        return True
    return "mono16" in encoding and re.search("depth|disparity", topic.lower()) is not None


def _filter_by_frame_id(messages: Iterable[bytes], is_ros1: bool, topic: str, frame_id: str | None) -> Iterator[bytes]:
    """Return the messages with `frame_id`. Without one, return all, or raise InputError if cameras are interleaved."""

    def read_frame_id(data: bytes) -> str:
        with suppress(InputError):  # the decoder reports a malformed message
            return CdrReader(data, is_ros1).read_header()[1]
        return ""

    if frame_id:
        return (data for data in messages if is_same_frame_id(read_frame_id(data), frame_id))
    remaining = iter(messages)
    sample = list(islice(remaining, FRAME_ID_SAMPLE_SIZE))
    frame_ids = list(map(read_frame_id, sample))
    change_count = sum(not is_same_frame_id(*pair) for pair in pairwise(frame_ids))
    # Some drivers put an image counter in frame_id, so the ids must also repeat.
    if change_count >= MIN_FRAME_ID_CHANGES and len(set(frame_ids)) <= len(frame_ids) / 2:
        names = ", ".join(sorted(set(frame_ids)))
        raise InputError(f"{topic} carries several cameras, with the frame ids {names}: choose one with `frame_id=`")
    return chain(sample, remaining)


def _read_box_streams(bag: Bag, topics: set[str], settings: ReaderSettings) -> tuple[dict[str, BoxStream], list[str]]:
    """Decode `topics` in one pass over the bag. Return a stream for each, and warnings."""
    yolo_topics = bag.list_topics(YOLO_DETECTIONS)
    decoders = {topic: DetectionDecoder(bag.topics[topic].is_ros1, yolo=topic in yolo_topics) for topic in topics}
    pending_messages: dict[str, list[bytes]] = {topic: [] for topic in topics}
    batches: dict[str, list[tuple[IntArray, Boxes]]] = {topic: [] for topic in topics}

    def decode_pending() -> None:
        for topic, messages in pending_messages.items():
            try:
                selected = _filter_by_frame_id(messages, bag.topics[topic].is_ros1, "the topic", settings.frame_id)
                batches[topic].append(decoders[topic].decode(list(selected)))
            except InputError as error:
                raise InputError(f"{bag.path}, {topic}: {error}") from None
            messages.clear()

    pending_bytes = 0
    for topic, data in bag.read_messages(topics):
        pending_messages[topic].append(data)
        pending_bytes += len(data)
        if pending_bytes > DECODE_BATCH_BYTES:
            decode_pending()
            pending_bytes = 0
    decode_pending()

    streams = {}
    warnings = []
    for topic in sorted(topics):
        stamp_batches, box_batches = zip(*batches[topic], strict=True)
        message_counts = list(map(len, stamp_batches))
        if settings.frame_id and not sum(message_counts):
            raise InputError(
                f"{bag.path}: no message on {topic} is in the frame '{settings.frame_id}': check `frame_id=`"
            )
        order = sort_stamps(np.concatenate(stamp_batches), topic, settings.replay)
        boxes = Boxes.concatenate(box_batches, message_counts)
        streams[topic] = BoxStream(order.stamps_ns, boxes.remap_frames(order.sorted_indices), topic)
        warnings += order.warnings
    return streams, warnings


def read_outlines(bag: Bag, topic: str, replay: int, expected_frame_id: str) -> tuple[Outlines, list[str]]:
    """Decode a zone's outlines. One that is not in `expected_frame_id` has other coordinates, and becomes empty."""
    other_frame_ids = set()

    def decode_outline(data: bytes, is_ros1: bool) -> tuple[int, FloatArray]:
        stamp_ns, points = decode_polygon(data, is_ros1)
        frame_id = CdrReader(data, is_ros1).read_header()[1]
        if is_same_frame_id(frame_id, expected_frame_id):
            return stamp_ns, points
        other_frame_ids.add(frame_id)
        return stamp_ns, points[:0]

    order, polygons = _decode_sorted(bag, topic, decode_outline, replay)
    warnings = list(order.warnings)
    if other_frame_ids:
        warnings.append(
            f"outlines on {topic} are in the frame '{min(other_frame_ids)}', not in the frame "
            f"'{expected_frame_id}', and were dropped"
        )
    return Outlines(order.stamps_ns, polygons), warnings


def read_first_frame_id(bag: Bag, topic: str) -> str:
    """Return header.frame_id of the first message. It is empty for video packets."""
    if topic not in bag.list_topics([*BOX_TYPES, *SINGLE_IMAGE_TYPES]):
        return ""
    return next((CdrReader(data, bag.topics[topic].is_ros1).read_header()[1] for data in bag.read_topic(topic)), "")


def _decode_sorted(
    bag: Bag, topic: str, decode: Callable[[bytes, bool], tuple[int, MessageT]], replay: int
) -> tuple[StampOrder, list[MessageT]]:
    """Decode `topic`, and return its stamp order and its valid messages in that order."""
    decoded = [decode(data, bag.topics[topic].is_ros1) for data in bag.read_topic(topic)]
    order = sort_stamps(np.array([stamp_ns for stamp_ns, _ in decoded], np.int64), topic, replay)
    return order, [decoded[index][1] for index in np.argsort(order.sorted_indices) if order.sorted_indices[index] >= 0]
