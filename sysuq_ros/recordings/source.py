"""The streams of a recording before synchronization, and the settings that select them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from math import inf
from pathlib import Path

import numpy as np
from pydantic import Field

from sysuq_ros.core.arrays import BoolArray, FloatArray, IntArray
from sysuq_ros.core.box_scaling import BoxScalingSettings, ImageSize, ImageSizeSetting
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.option_help import OPTION_HELP
from sysuq_ros.messages.images import LazyImage
from sysuq_ros.recordings.timestamps import match_stamps
from sysuq_ros.tracking.outlines import Outlines

StampedImages = Iterator[tuple[int, LazyImage]]  # each with its stamp in nanoseconds


class ReaderSettings(BoxScalingSettings):
    """The topics, files and time range to read. In paths, `{recording}` is replaced with the recording's name."""

    images: str | None = Field(None, description=OPTION_HELP["images"])
    detections: str | None = Field(None, description=OPTION_HELP["detections"])
    ground_truth: str | None = Field(None, description=OPTION_HELP["ground_truth"])
    labels: Path | None = Field(None, description=OPTION_HELP["labels"])
    label_format: str | None = Field(None, description=OPTION_HELP["label_format"])
    labels_size: ImageSizeSetting | None = Field(None, description=OPTION_HELP["labels_size"])
    split: str = Field("val", description=OPTION_HELP["split"])
    frame_index: Path | None = Field(None, description=OPTION_HELP["frame_index"])
    tracks: dict[str, str] = Field({}, description=OPTION_HELP["tracks"])
    runway: str | None = Field(None, description=OPTION_HELP["runway"])
    runway_polygon: tuple[tuple[float, float], ...] | None = Field(None, description=OPTION_HELP["runway_polygon"])
    start: float = Field(0, ge=0, description=OPTION_HELP["start"])
    end: float | None = Field(None, gt=0, description=OPTION_HELP["end"])
    before_labels: float | None = Field(None, ge=0, description=OPTION_HELP["before_labels"])
    frame_rate: float | None = Field(None, ge=1e-3, le=1e6, description=OPTION_HELP["frame_rate"])
    frame_id: str | None = Field(None, description=OPTION_HELP["frame_id"])
    latency: float = Field(0, ge=0, le=60, description=OPTION_HELP["latency"])
    bit_depth: int = Field(16, ge=8, le=16, description=OPTION_HELP["bit_depth"])
    replay: int = Field(1, ge=1, description=OPTION_HELP["replay"])
    salvage: bool = Field(False, description=OPTION_HELP["salvage"])

    def get_time_range_mask(self, times_s: FloatArray, path: Path) -> BoolArray:
        """Return the mask of `times_s` in [`start`, `end`). Raise InputError if it selects nothing."""
        mask = (times_s >= self.start) & (times_s < (self.end or inf))
        if not mask.any():
            raise InputError(
                f"{path} lasts {times_s.max():.1f} s and has no frame between `start=` and `end=`: widen the time range"
            )
        return mask


@dataclass(frozen=True)
class BoxStream:
    """The boxes of one topic or file. `boxes.frame` indexes `stamps_ns`."""

    stamps_ns: IntArray  # ascending
    boxes: Boxes
    origin: str  # the topic or file, for user messages
    image_id_ranks: IntArray | None = None  # each message's rank by COCO image id, which breaks score ties in AP
    warnings: Sequence[str] = ()
    is_from_file: bool = False
    is_rescaled: bool = False  # already scaled to the image size, from the size that the file declares
    states_empty_frames: bool = True  # false for a file with one row per box, in which an empty frame is only implied
    has_class_ids: bool = False  # the class names are the ids of a MOT file, which `name_class_ids` resolves
    class_numberings: Sequence[Mapping[int, str]] = ()  # of labels: those that a file of detections may use


@dataclass(frozen=True)
class ImageStream:
    """Lazy access to the images of one topic, video or directory."""

    get_stamps_ns: Callable[[], IntArray]  # ascending; for a bag, the first call reads the entire topic
    read: Callable[[], StampedImages]  # yields each stamp once, approximately in order
    files: list[Path]
    origin: str  # the topic, file or directory
    has_timestamps: bool = True  # if false, the stamps define only the order
    collect_warnings: Callable[[], list[str]] = list  # about the images read so far
    read_unordered: Callable[[], StampedImages] | None = None  # set if `read` must first scan all stamps
    seek: Callable[[IntArray], Iterator[LazyImage]] | None = None  # by stamp; set if `read` decodes every frame
    get_keyframe_stamps_ns: Callable[[], IntArray] | None = None  # where `seek` can start decoding
    hash_pixels: Callable[[], str] | None = None  # set if the images are in memory, where no file identifies them

    @cached_property
    def size(self) -> ImageSize | None:
        """The width and height of the first image."""
        with closing(image for _, image in (self.read_unordered or self.read)()) as images:
            first_image = next(images, None)
        if first_image is None:
            return None
        height, width = first_image.decode().shape[:2]
        return width, height

    def read_aligned(self, frame_stamps_ns: IntArray) -> Iterator[LazyImage | None]:
        """Yield the image that matches each of `frame_stamps_ns` in order, or None if no image does."""
        stamps_ns = self.get_stamps_ns()
        frame_by_stamp = dict(zip(stamps_ns.tolist(), match_stamps(stamps_ns, frame_stamps_ns).tolist(), strict=True))
        frames_with_image = set(frame_by_stamp.values())
        reorder_buffer = dict[int, LazyImage]()
        images = self.read()
        for frame_index in range(len(frame_stamps_ns)):
            while frame_index in frames_with_image and frame_index not in reorder_buffer:
                stamp_ns, image = next(images)
                reorder_buffer[frame_by_stamp[stamp_ns]] = image
            yield reorder_buffer.pop(frame_index, None)
        if len(frame_stamps_ns) and frame_stamps_ns[-1] >= stamps_ns[-1:].max(initial=0):
            next(images, None)  # runs the reader's end-of-stream checks

    def read_selected(self, frame_stamps_ns: IntArray, frame_indices: Sequence[int]) -> Iterator[LazyImage | None]:
        """Yield the items of `read_aligned` at the ascending `frame_indices`, seeking where possible."""
        if self.seek and np.isin(stamps_ns := frame_stamps_ns[list(frame_indices)], self.get_stamps_ns()).all():
            return self.seek(stamps_ns)
        selected = set(frame_indices)
        return (image for index, image in enumerate(self.read_aligned(frame_stamps_ns)) if index in selected)


@dataclass(frozen=True)
class Source:
    """The streams of one recording, each with its own stamps."""

    name: str
    path: Path
    files: list[Path]  # every input file that the results depend on
    images: ImageStream | None = None
    detections: BoxStream | None = None
    truth: BoxStream | None = None
    outlines: Outlines | None = None
    tracks: dict[str, BoxStream] = field(default_factory=dict)
    input_warnings: tuple[str, ...] = ()
    is_image_dataset: bool = False  # independent images, whose stamps define only the order
    declared_image_size: ImageSize | None = None  # the `image_size` setting, or that of a seqinfo.ini
    runway_origin: str | None = None

    @property
    def image_size(self) -> ImageSize | None:
        return self.declared_image_size or (self.images.size if self.images else None)

    def get_stream_origins(self) -> dict[str, str]:
        """Return the topic or file of each stream, by role. The roles are keys in results.json."""
        streams = {"images": self.images, "detections": self.detections, "ground truth": self.truth}
        streams |= {f"tracks of {name}": stream for name, stream in self.tracks.items()}
        origins = {role: stream.origin for role, stream in streams.items() if stream}
        return origins | {"runway": self.runway_origin} if self.runway_origin else origins

    def collect_warnings(self) -> list[str]:
        """Return the unique warnings about dropped input. Image warnings appear once the images have been read."""
        box_streams = filter(None, (self.detections, *self.tracks.values()))
        box_warnings = [warning for stream in box_streams for warning in stream.warnings]
        image_warnings = self.images.collect_warnings() if self.images else ()
        return list(dict.fromkeys([*self.input_warnings, *box_warnings, *image_warnings]))


class CorruptionLog:
    """Handles corruption in a bag or video: an error by default, and a warning with `salvage`."""

    def __init__(self, path: Path, salvage: bool) -> None:
        self._path = path
        self._salvage = salvage
        self._causes: list[str] = []

    def report(self, cause: str) -> None:
        if not self._salvage:
            raise InputError(f"{self._path} is truncated or corrupt: {cause}. Set `salvage=` to use the intact part")
        if cause not in self._causes:
            self._causes.append(cause)

    def collect_warnings(self) -> list[str]:
        return [
            f"the recording is truncated or corrupt, and only its intact part was used: {cause}"
            for cause in self._causes
        ]


def create_file_stream(boxes: Boxes, stamps_ns: IntArray, origin: object) -> BoxStream:
    """Return the stream of a file that identifies frames by number, not by stamp."""
    if len(boxes) and boxes.frame[-1] >= len(stamps_ns):
        raise InputError(
            f"{origin} refers to frame {boxes.frame[-1] + 1}, but the last frame is {len(stamps_ns)}: "
            "check that the file belongs to this recording"
        )
    return BoxStream(stamps_ns, boxes, str(origin), is_from_file=True)
