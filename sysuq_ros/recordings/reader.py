"""Detect the container type of a path, and open it as a `Source`."""

from collections import Counter
from dataclasses import replace
from enum import Enum
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sysuq_ros.core.boxes import has_track_ids
from sysuq_ros.core.errors import InputError
from sysuq_ros.messages.definitions import COMPRESSED_IMAGE, DETECTIONS
from sysuq_ros.recordings.attachments import (
    FrameNaming,
    attach_labels_and_results,
    attach_runway_polygon,
    attach_track_file,
    expand_path,
    scale_boxes_to_images,
)
from sysuq_ros.recordings.bag_reader import find_image_stream, open_bag_source
from sysuq_ros.recordings.bag_storage import Bag
from sysuq_ros.recordings.bag_writer import IMAGE_TOPIC
from sysuq_ros.recordings.image_directory import (
    DEFAULT_FRAME_RATE_HZ,
    are_images_independent,
    generate_stamps_ns,
    list_class_images,
    list_frame_files,
    open_image_directory,
    open_image_files,
)
from sysuq_ros.recordings.labels import mot_text
from sysuq_ros.recordings.mot import is_mot_sequence, open_mot_images, open_mot_source
from sysuq_ros.recordings.source import ImageStream, ReaderSettings, Source
from sysuq_ros.recordings.video import is_video, open_video
from sysuq_ros.recordings.yolo import is_yolo_dataset, read_yolo_dataset

BAG_FILE_PATTERNS = ("metadata.yaml", "*.db3*", "*.mcap*")
ROBOFLOW_LABEL_FILENAME = "_annotations.coco.json"  # in the image directory


class ContainerType(Enum):
    """The values are the descriptions in error messages."""

    BAG = "a bag"
    MOT_SEQUENCE = "a MOTChallenge sequence"
    VIDEO = "a video"
    IMAGE_DIRECTORY = "an image directory"
    YOLO_DATASET = "a YOLO dataset"
    CLASS_DIRECTORIES = "a directory with images in subdirectories"


IMAGE_FILE_CONTAINERS = (ContainerType.IMAGE_DIRECTORY, ContainerType.YOLO_DATASET)
FRAME_NAMINGS = {ContainerType.BAG: FrameNaming.NONE} | dict.fromkeys(IMAGE_FILE_CONTAINERS, FrameNaming.FILENAMES)


class TopicSummary(NamedTuple):
    message_type: str
    message_count: int  # the number read, not the number declared


def detect_container_type(path: Path) -> ContainerType:
    if not path.exists():
        raise InputError(f"{path} does not exist: check the path")
    if is_yolo_dataset(path):
        return ContainerType.YOLO_DATASET
    if not path.is_dir():
        return ContainerType.VIDEO if is_video(path) else ContainerType.BAG
    if is_mot_sequence(path):
        return ContainerType.MOT_SEQUENCE
    if any(any(path.glob(pattern)) for pattern in BAG_FILE_PATTERNS):
        return ContainerType.BAG
    if is_yolo_dataset(path / "data.yaml"):
        raise InputError(f"{path} contains a YOLO dataset: give {path / 'data.yaml'}")
    frame_files = list_frame_files(path)
    # Comparing counts makes the result robust to a stray image or a thumbnail directory.
    if len(list_class_images(path)) > len(frame_files):
        return ContainerType.CLASS_DIRECTORIES
    if frame_files:
        return ContainerType.IMAGE_DIRECTORY
    if videos := sorted(filter(is_video, path.iterdir())):
        raise InputError(f"{path} is a directory of videos: give the video files, as in {path}/*{videos[0].suffix}")
    return ContainerType.BAG  # the bag reader reports what is missing


def get_recording_name(path: Path) -> str:
    """Return the default name of the recording at `path`: its directory name, or its file name without suffix."""
    path = path.absolute() if path.name not in ("", "..") else path.resolve()
    if path.name == "data.yaml":
        return path.parent.name
    return path.name if path.is_dir() else Path(path.name.removesuffix(".zstd")).stem


def open_source(
    path: Path, settings: ReaderSettings | None = None, require_images: bool = False, name: str = ""
) -> Source:
    """Open the recording at `path` together with the label, result and track files that `settings` names.

    With `require_images`, a recording without images is an error, and recorded detections are not read.
    """
    settings = settings or ReaderSettings()
    name = name or get_recording_name(path)
    container_type = detect_container_type(path)

    results_path = None
    if settings.detections and settings.detections.lower().endswith(".json"):
        results_path = None if require_images else expand_path(settings.detections, name)
        settings = settings.model_copy(update={"detections": None})
    roboflow_path = path / ROBOFLOW_LABEL_FILENAME
    if container_type is ContainerType.IMAGE_DIRECTORY and not settings.labels and roboflow_path.is_file():
        settings = settings.model_copy(update={"labels": roboflow_path})
    track_files, track_topics = _partition_tracks(settings.tracks, name)

    if container_type is ContainerType.BAG:
        bag = Bag(path, settings.salvage)
        source = open_bag_source(name, bag, settings, track_topics, require_images or bool(results_path))
    else:
        _reject_topics(path, container_type, settings, track_topics)
        source = _open_file_source(name, path, container_type, settings, require_images)
    if require_images and not (source.images and len(source.images.get_stamps_ns())):
        raise _create_no_images_error(path)
    source = replace(source, declared_image_size=settings.image_size or source.declared_image_size)

    dataset = read_yolo_dataset(path, settings.split) if container_type is ContainerType.YOLO_DATASET else None
    naming = FRAME_NAMINGS.get(container_type, FrameNaming.NUMBERS)
    source = attach_labels_and_results(source, naming, settings, dataset, results_path)
    if container_type in IMAGE_FILE_CONTAINERS:
        source = _detect_image_dataset(source, container_type)
    if settings.runway_polygon:
        source = attach_runway_polygon(source, np.array(settings.runway_polygon))
    for tracker_name, track_file in track_files.items():
        source = attach_track_file(source, tracker_name, track_file)
    return scale_boxes_to_images(source, settings)


def open_images(path: Path, settings: ReaderSettings) -> ImageStream:
    """Open only the images of the recording at `path`. Raise InputError if it has none."""
    images: ImageStream | None
    match detect_container_type(path):
        case ContainerType.BAG:
            images, _ = find_image_stream(Bag(path, settings.salvage), settings, required=True)
        case ContainerType.MOT_SEQUENCE:
            images = open_mot_images(path, required=True, settings=settings)
        case ContainerType.VIDEO:
            images = open_video(path, settings.salvage)
        case ContainerType.IMAGE_DIRECTORY:
            images = open_image_directory(path, settings.frame_rate, settings.bit_depth)
        case ContainerType.CLASS_DIRECTORIES | ContainerType.YOLO_DATASET:
            files = list_class_images(path) if path.is_dir() else read_yolo_dataset(path, settings.split).image_files
            stamps_ns = generate_stamps_ns(len(files), DEFAULT_FRAME_RATE_HZ)
            images = open_image_files(files, stamps_ns, has_timestamps=False, bit_depth=settings.bit_depth)
    if images is None:
        raise _create_no_images_error(path)
    return images


def describe_recording(path: Path, salvage: bool = False) -> tuple[dict[str, TopicSummary], list[str]]:
    """Return the recording's topics and warnings. Other containers list the topics that `sysuq convert` writes."""
    if detect_container_type(path) is ContainerType.BAG:
        bag = Bag(path, salvage)
        counts = Counter(topic for topic, _ in bag.read_messages(bag.topics))
        topics = {name: TopicSummary(bag.topics[name].message_type, counts[name]) for name in sorted(bag.topics)}
        return topics, bag.collect_warnings()
    source = open_source(path, ReaderSettings(salvage=salvage))
    streams = {"/detections": source.detections, "/ground_truth": source.truth}
    topics = {name: TopicSummary(DETECTIONS, len(stream.stamps_ns)) for name, stream in streams.items() if stream}
    if source.images:
        topics[IMAGE_TOPIC] = TopicSummary(COMPRESSED_IMAGE, sum(1 for _ in source.images.read()))
    return topics, source.collect_warnings()


def _partition_tracks(tracks: dict[str, str], recording_name: str) -> tuple[dict[str, Path], dict[str, str]]:
    """Split the `tracks` setting into MOT files and topics, each by tracker name."""
    files = {}
    topics = {}
    for tracker_name, location in tracks.items():
        path = expand_path(location, recording_name)
        if path.is_dir():
            path /= f"{recording_name}.txt"
        if path.suffix or path.is_file():
            files[tracker_name] = path
        else:
            topics[tracker_name] = location
    return files, topics


def _reject_topics(
    path: Path, container_type: ContainerType, settings: ReaderSettings, track_topics: dict[str, str]
) -> None:
    """Raise InputError if a topic is requested from a container that is not a bag."""
    if track_topics:
        raise InputError(
            f"{next(iter(track_topics.values()))} does not exist, and {path} has no topics: give `tracks=` a MOT file"
        )
    if options := [f"`{name}=`" for name in ("images", "ground_truth", "runway") if getattr(settings, name)]:
        raise InputError(f"{path} is {container_type.value} and has no topics: remove {' and '.join(options)}")


def _create_no_images_error(path: Path) -> InputError:
    return InputError(f"{path} has no images: give a recording with a camera topic, img1/ or a video")


def _open_file_source(
    name: str, path: Path, container_type: ContainerType, settings: ReaderSettings, require_images: bool
) -> Source:
    """Open any container but a bag. Its detections, if any, are in a MOT file."""
    detections_path = expand_path(settings.detections, name) if settings.detections else None
    if container_type is ContainerType.MOT_SEQUENCE:
        return open_mot_source(name, path, settings, detections_path, require_images)
    if container_type is ContainerType.CLASS_DIRECTORIES:
        raise InputError(f"{path} has its images in subdirectories: give each image directory, as in {path}/*/")
    images = open_images(path, settings)
    if detections_path is None:
        return Source(name, path, list(images.files), images)
    detections = mot_text.read_detections(detections_path, images.get_stamps_ns())
    return Source(name, path, [*images.files, detections_path], images, detections)


def _detect_image_dataset(source: Source, container_type: ContainerType) -> Source:
    """Mark images without stamps as a dataset if their labels have no track ids or their content is independent."""
    assert source.images
    if source.images.has_timestamps:
        return source
    lacks_track_ids = source.truth is not None and not has_track_ids(source.truth.boxes)
    if container_type is ContainerType.YOLO_DATASET or lacks_track_ids:
        return replace(source, is_image_dataset=True)
    if are_images_independent(source.images.files):
        warning = "consecutive images look unrelated, so they count as independent: for a video, give `frame_rate=`"
        return replace(source, is_image_dataset=True, input_warnings=(*source.input_warnings, warning))
    warning = f"the images have no stamps, so {DEFAULT_FRAME_RATE_HZ:g} Hz was assumed: give `frame_rate=`"
    return replace(source, input_warnings=(warning, *source.input_warnings))
