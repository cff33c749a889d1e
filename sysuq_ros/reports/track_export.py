"""Export a tracked recording as MOT text, as a bag, or as an MCAP file for a viewer."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np

from sysuq_ros.core.boxes import NO_CLASS, Boxes
from sysuq_ros.core.progress import ProgressCallback
from sysuq_ros.evaluation.recording_tracking import StampedReadings, TrackedRecording
from sysuq_ros.messages.annotations import Caption, encode_annotations
from sysuq_ros.messages.cdr import CdrWriter
from sysuq_ros.messages.definitions import ANNOTATIONS, COMPRESSED_IMAGE
from sysuq_ros.messages.images import LazyImage, encode_compressed_image, encode_image_file
from sysuq_ros.monitor.alarm_state import WARM_UP_CAUSE
from sysuq_ros.monitor.reading import Reading
from sysuq_ros.recordings.bag_writer import FRAME_ID, IMAGE_TOPIC, OutputTopic, encode_box_topic, write_bag, write_mcap
from sysuq_ros.recordings.labels.mot_text import write_tracks
from sysuq_ros.recordings.recording import RecordingMetadata
from sysuq_ros.recordings.source import BoxStream
from sysuq_ros.reports.overlay import BLUE, GREEN, RED, WHITE, YELLOW, Colour

CAPTION_HEIGHT_PX = 13.0

CaptionFactory = Callable[[Boxes, int], Caption]  # takes the boxes and a row
ReadingEncoder = Callable[[int, Reading], bytes]  # takes a stamp in nanoseconds and its reading


def write_mot_tracks(tracked: TrackedRecording, path: Path) -> None:
    write_tracks(path, tracked.log.get_confirmed_boxes(), tracked.recording.source_indices)


def write_track_bag(tracked: TrackedRecording, path: Path) -> None:
    write_bag(path, {topic: encode_box_topic(stream) for topic, stream in _build_box_streams(tracked).items()})


def write_viewer_file(tracked: TrackedRecording, path: Path, progress: ProgressCallback) -> list[str]:
    """Write the images, the boxes with their overlays and the monitor's readings as MCAP, and return warnings."""
    streams = _build_box_streams(tracked)
    if tracked.ground_truth:
        streams["/ground_truth"] = tracked.ground_truth
    topics = {topic: encode_box_topic(stream) for topic, stream in streams.items()}
    for topic, stream in streams.items():
        topics[f"/overlay{topic}"] = OutputTopic(ANNOTATIONS, _encode_overlay(stream, *OVERLAY_STYLES[topic]))
    warnings = []
    if tracked.recording.images:
        topics[IMAGE_TOPIC] = OutputTopic(COMPRESSED_IMAGE, _encode_images(tracked.recording, progress))
    else:
        warnings.append("the recording has no images, so a viewer has nothing to draw the boxes over")
    if tracked.monitor_readings:
        topics |= _build_monitor_topics(tracked.monitor_readings)
    write_mcap(path, topics)
    return warnings


def _build_box_streams(tracked: TrackedRecording) -> dict[str, BoxStream]:
    log = tracked.log
    boxes_by_topic = {
        "/detections": tracked.recording.detections,
        "/tracks": log.get_confirmed_boxes(),
        "/probationary_tracks": log.get_published_boxes()[~log.confirmed],
    }
    return {topic: BoxStream(tracked.recording.stamps_ns, boxes, topic) for topic, boxes in boxes_by_topic.items()}


def _encode_images(metadata: RecordingMetadata, progress: ProgressCallback) -> Iterator[tuple[int, bytes]]:
    """Yield (stamp, message). Images that are not encoded yet become JPEG, a tenth of the size of PNG."""
    advance = progress("Writing", len(metadata.stamps_ns))
    for frame_index, image in metadata.iter_lazy_images():
        stamp_ns = int(metadata.stamps_ns[frame_index])
        if not image.file_bytes:
            image = LazyImage.from_file_bytes(encode_image_file(image.decode(), ".jpg"), "a frame")
        yield stamp_ns, encode_compressed_image(stamp_ns, FRAME_ID, image)
        advance()


def _get_class_name(boxes: Boxes, row: int) -> str:
    return "" if boxes.label[row] == NO_CLASS else boxes.classes[boxes.label[row]]


# A detection's caption is above its box, a track's below and a label's inside, so that they never overlap.
def _create_detection_caption(boxes: Boxes, row: int) -> Caption:
    left, top, _, _ = boxes.corners[row].tolist()
    return Caption(left, top, f"{_get_class_name(boxes, row)} {boxes.score[row]:.2f}".strip())


def _create_track_caption(boxes: Boxes, row: int) -> Caption:
    left, _, _, bottom = boxes.corners[row].tolist()
    return Caption(left, bottom + CAPTION_HEIGHT_PX, f"#{boxes.id[row]}")


def _create_label_caption(boxes: Boxes, row: int) -> Caption:
    left, top, _, _ = boxes.corners[row].tolist()
    return Caption(left, top + CAPTION_HEIGHT_PX, _get_class_name(boxes, row))


OVERLAY_STYLES: dict[str, tuple[Colour, CaptionFactory]] = {
    "/detections": (RED, _create_detection_caption),
    "/tracks": (BLUE, _create_track_caption),
    "/probationary_tracks": (YELLOW, _create_track_caption),
    "/ground_truth": (WHITE, _create_label_caption),
}


def _encode_overlay(stream: BoxStream, colour: Colour, create_caption: CaptionFactory) -> Iterator[tuple[int, bytes]]:
    offsets = stream.boxes.get_frame_offsets(len(stream.stamps_ns)).tolist()
    for stamp_ns, (start, end) in zip(stream.stamps_ns.tolist(), pairwise(offsets), strict=True):
        captions = [create_caption(stream.boxes, row) for row in range(start, end)]
        yield stamp_ns, encode_annotations(stamp_ns, stream.boxes.corners[start:end], captions, colour)


def _build_monitor_topics(stamped: StampedReadings) -> dict[str, OutputTopic]:
    def build_topic(message_type: str, encode: ReadingEncoder) -> OutputTopic:
        pairs = zip(stamped.stamps_ns.tolist(), stamped.readings, strict=True)
        return OutputTopic(message_type, ((stamp_ns, encode(stamp_ns, reading)) for stamp_ns, reading in pairs))

    topics = {
        "/out_of_calibration": build_topic("std_msgs/msg/Bool", _create_field_encoder("out_of_calibration", "B")),
        "/overlay/monitor": build_topic(ANNOTATIONS, _encode_banner),
    }
    for field_name in ("health", "set_size"):
        if any(getattr(reading, field_name) is not None for reading in stamped.readings):
            topics[f"/{field_name}"] = build_topic("std_msgs/msg/Float32", _create_field_encoder(field_name, "f"))
    return topics


def _create_field_encoder(field_name: str, struct_format: str) -> ReadingEncoder:
    return lambda _, reading: CdrWriter().write_number(struct_format, getattr(reading, field_name) or 0).to_bytes()


def _encode_banner(stamp_ns: int, reading: Reading) -> bytes:
    health = "" if reading.health is None else f"health {reading.health:.2f}; "
    text, colour = (f"{health}alarm: {reading.cause}", RED) if reading.is_alarm else (f"{health}no alarm", GREEN)
    if reading.warming_up:
        text, colour = WARM_UP_CAUSE, YELLOW
    return encode_annotations(stamp_ns, np.empty((0, 4)), [Caption(4, CAPTION_HEIGHT_PX + 4, text)], colour)
