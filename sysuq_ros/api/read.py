"""`read`: iterate over the frames of any recording."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import repeat

import numpy as np
from typing_extensions import Unpack

from sysuq_ros.api.options import PathArgument, ReaderOptions, validate_option_names
from sysuq_ros.api.study_file import normalize_paths
from sysuq_ros.core.arrays import BoolArray, FloatArray, IntArray, RgbImage
from sysuq_ros.core.detections import Detections
from sysuq_ros.core.settings import validate_settings
from sysuq_ros.messages.cdr import NS_PER_SECOND
from sysuq_ros.messages.images import LazyImage
from sysuq_ros.recordings.attachments import name_class_ids
from sysuq_ros.recordings.in_memory import InMemoryRecording, open_memory_source
from sysuq_ros.recordings.reader import open_source
from sysuq_ros.recordings.recording import Recording
from sysuq_ros.recordings.source import ReaderSettings
from sysuq_ros.recordings.synchronization import AlignedBoxes, align_detections, synchronize_source


@dataclass(frozen=True)
class GroundTruth:
    """The labels of one frame. The classes ignore, distractor, non_target and ignore_region do not mark objects."""

    boxes: FloatArray  # left, top, right, bottom in pixels
    labels: IntArray  # indices into `classes`; -1 if the label has no class
    ids: IntArray  # -1 if the label has no track id
    classes: tuple[str, ...]


@dataclass(frozen=True)
class Frame:
    number: int  # the index in the recording, from 0
    stamp: float  # in seconds: a bag's header stamp, or the time in a video
    detections: Detections | None  # as recorded; None if this frame has no detection message
    truth: GroundTruth | None  # None if this frame is not labelled
    lazy_image: LazyImage | None = field(repr=False)

    @cached_property
    def image(self) -> RgbImage | None:
        """The image as height x width x 3, in 8-bit RGB. It is decoded on first access."""
        return None if self.lazy_image is None else np.require(self.lazy_image.decode(), requirements="W")


def read(
    recording: PathArgument | InMemoryRecording,
    *,
    detections: PathArgument | None = None,
    **options: Unpack[ReaderOptions],
) -> Iterator[Frame]:
    """Iterate over a recording in time order, with one frame per image or, without images, per detection message.

    Each assumption and each excluded message causes a warning.

    Args:
        recording: A bag, a video, an image directory, a MOTChallenge directory or a YOLO dataset's data.yaml.
        detections: The detection topic, or a MOT or COCO results file.
        **options: The [reader options](#reader-options), such as `images`, `labels`, `start` and `frame_rate`.

    Returns:
        The frames, each with `image`, `stamp`, `detections`, `truth` and `number`.

    Example:
        >>> frame = next(read("bags/noon_truck_crossing"))
        >>> frame.image.shape
        (288, 480, 3)
        >>> len(frame.detections.boxes) == len(frame.detections.scores)
        True
        >>> frame.truth.classes
        ('aircraft', 'vehicle', 'ignore')
    """
    validate_option_names(read, options, ReaderOptions)
    values = {"detections": None if detections is None else str(detections), **options}
    settings = validate_settings(ReaderSettings, {key: value for key, value in values.items() if value is not None}, "")
    if isinstance(recording, InMemoryRecording):
        source = open_memory_source(recording, settings, False, recording.name)
    else:
        (path,) = normalize_paths(recording)
        source = name_class_ids(open_source(path, settings))
    has_images = bool(source.images and len(source.images.get_stamps_ns()))
    synchronized = synchronize_source(source, use_image_stamps=has_images, for_scoring=False)
    if source.detections:
        aligned = align_detections(source.detections, synchronized.stamps_ns, source.path)
    else:
        aligned = AlignedBoxes.create_empty(len(synchronized.stamps_ns))
    selected = replace(synchronized, detections=aligned.boxes).select_time_range(settings)
    for message in dict.fromkeys([*selected.collect_warnings(), *aligned.warnings]):
        warnings.warn(f"{selected.name}: {message}", stacklevel=2)
    return _iter_frames(selected, aligned.message_mask[selected.source_indices])


def _iter_frames(recording: Recording, has_detections: BoolArray) -> Iterator[Frame]:
    stamps_ns = recording.stamps_ns
    images = recording.images.read_aligned(stamps_ns) if recording.images else repeat(None, len(stamps_ns))
    detection_offsets = recording.detections.get_frame_offsets(len(stamps_ns)).tolist()
    truth_offsets = recording.truth.get_frame_offsets(len(stamps_ns)).tolist()
    for index, image in enumerate(images):
        detections = truth = None
        if has_detections[index]:
            boxes = recording.detections[detection_offsets[index] : detection_offsets[index + 1]]
            detections = Detections(boxes.corners, boxes.score, boxes.label, boxes.class_scores, boxes.classes or None)
        if recording.labelled_mask[index]:
            boxes = recording.truth[truth_offsets[index] : truth_offsets[index + 1]]
            truth = GroundTruth(boxes.corners, boxes.label, boxes.id, boxes.classes)
        stamp_s = int(stamps_ns[index]) / NS_PER_SECOND
        yield Frame(int(recording.source_indices[index]), stamp_s, detections, truth, image)
