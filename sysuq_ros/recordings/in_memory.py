"""A recording that is built from Python arrays."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sysuq_ros.core.arrays import IntArray, RgbImage
from sysuq_ros.core.box_scaling import BoxScalingSettings
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.external_boxes import BoxConverter
from sysuq_ros.messages.cdr import NS_PER_SECOND
from sysuq_ros.messages.images import LazyImage
from sysuq_ros.recordings.attachments import attach_runway_polygon, scale_boxes_to_images
from sysuq_ros.recordings.source import BoxStream, ImageStream, ReaderSettings, Source, StampedImages

ORIGIN = "arrays"
# The reader settings that apply to arrays.
READER_OPTIONS = ("start", "end", "before_labels", "runway_polygon", "labels_size", *BoxScalingSettings.model_fields)
MAX_STAMP_S = 2**31  # as in a ROS header


@dataclass(frozen=True, eq=False)
class InMemoryRecording:
    """A recording in memory. `evaluate`, `compare`, `tune`, `calibrate` and `read` take it in place of a path.

    It has one frame for each stamp. Boxes are corners in the image's pixels.

    Args:
        name: The name in reports.
        stamps: The time of each frame in seconds, in increasing order.
        detections: For each frame, what a [Python model](python.md#your-own-model) returns, or None if the
            detector skipped it.
        truth: For each frame, `(boxes, class_names)`, `(boxes, class_names, ids)` to score trackers too, another
            type that a Python model returns, or None if it is not labelled.
        images: For each frame, an 8-bit RGB image. Any object with a length and an index will do, so it may load
            each image on demand. The images are not copied.
        classes: The names of the class indices in `detections` and `truth`.

    Example:
        >>> frames = list(read("bags/gusts_clear"))
        >>> recording = Recording.from_arrays(
        ...     "flight",
        ...     [frame.stamp for frame in frames],
        ...     detections=[frame.detections for frame in frames],
        ...     truth=[frame.truth for frame in frames],
        ... )
        >>> evaluate(recording, designs=["naive"]).recordings[0].name
        'flight'
    """

    name: str
    _stamps_ns: IntArray = field(repr=False)
    _detections: BoxStream | None = field(repr=False)
    _truth: BoxStream | None = field(repr=False)
    _images: Sequence[RgbImage] | None = field(repr=False)

    @classmethod
    def from_arrays(
        cls,
        name: str,
        stamps: ArrayLike,
        detections: Iterable[Any] | None = None,
        truth: Iterable[Any] | None = None,
        images: Sequence[RgbImage] | None = None,
        *,
        classes: Sequence[str] | None = None,
    ) -> "InMemoryRecording":
        if not isinstance(name, str) or not name.strip():
            raise InputError(f"the recording's name is {name!r:.60}: give a name, and then the stamps")
        stamps_ns = _convert_stamps(stamps, name)
        if images is not None and not (hasattr(images, "__len__") and len(images) == len(stamps_ns)):
            raise InputError(f"{name}: `images=` must be a sequence with one image for each of {len(stamps_ns)} stamps")
        return cls(
            name,
            stamps_ns,
            _convert_frames(detections, BoxConverter(classes).convert_detections, stamps_ns, f"{name}: `detections=`"),
            _convert_frames(truth, BoxConverter(classes).convert_truth, stamps_ns, f"{name}: `truth=`"),
            images,
        )

    @property
    def path(self) -> Path:
        """What stands for the recording in messages and results. No file has this path."""
        return Path("<memory>", self.name.replace("/", "_"))


Recording = InMemoryRecording  # the public name


def open_memory_images(recording: InMemoryRecording, required: bool) -> ImageStream | None:
    if recording._images is None:
        if required:
            raise InputError(f"the recording {recording.name} has no images: give them to `from_arrays`")
        return None
    reader = _ImageReader(recording.name, recording._stamps_ns, recording._images)
    return ImageStream(reader.get_stamps_ns, reader.read, [], ORIGIN, seek=reader.seek, hash_pixels=reader.hash_pixels)


def open_memory_source(
    recording: InMemoryRecording, settings: ReaderSettings, require_images: bool, name: str
) -> Source:
    """Return what `open_source` does for a path. `require_images` leaves the recorded detections out."""
    for option, field_info in ReaderSettings.model_fields.items():
        if option not in READER_OPTIONS and getattr(settings, option) != field_info.default:
            raise InputError(f"the recording {name} is in memory, and has no topics or files: remove `{option}=`")
    images = open_memory_images(recording, require_images)
    detections = None if require_images else recording._detections
    if images is None and detections is None:
        raise InputError(f"the recording {name} has no detections: give `from_arrays` detections or images")
    source = Source(
        name, recording.path, [], images, detections, recording._truth, declared_image_size=settings.image_size
    )
    if settings.runway_polygon:
        source = attach_runway_polygon(source, np.array(settings.runway_polygon))
    return scale_boxes_to_images(source, settings)


class _ImageReader:
    """It has no closures, so that its stream can be pickled for a Dask worker."""

    def __init__(self, name: str, stamps_ns: IntArray, images: Sequence[RgbImage]) -> None:
        self._name = name
        self._stamps_ns = stamps_ns
        self._images = images
        self._sha256: str | None = None

    def get_stamps_ns(self) -> IntArray:
        return self._stamps_ns

    def read(self) -> StampedImages:
        return zip(self._stamps_ns.tolist(), self.seek(self._stamps_ns), strict=True)

    def seek(self, stamps_ns: IntArray) -> Iterator[LazyImage]:
        indices = np.searchsorted(self._stamps_ns, stamps_ns).tolist()
        return (LazyImage(partial(self._get_image, index)) for index in indices)

    def hash_pixels(self) -> str:
        """Return the digest of the images. Each command opens them anew, so it follows a change between commands."""
        if self._sha256 is None:
            digest = hashlib.sha256()
            for image in map(self._get_image, range(len(self._stamps_ns))):
                digest.update(repr(image.shape).encode())
                digest.update(image.data)
            self._sha256 = digest.hexdigest()
        return self._sha256

    def _get_image(self, index: int) -> RgbImage:
        image = np.ascontiguousarray(self._images[index])
        if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or image.size == 0:
            raise InputError(
                f"{self._name}: image {index} has dtype {image.dtype} and shape {image.shape}: "
                "pass height x width x 3 uint8 RGB"
            )
        image = image.view()
        image.flags.writeable = False
        return image


def _convert_stamps(stamps: ArrayLike, name: str) -> IntArray:
    try:
        stamps_s = np.asarray(stamps, np.float64)
    except (TypeError, ValueError):
        stamps_s = np.empty(0)
    if stamps_s.ndim != 1 or len(stamps_s) == 0:
        raise InputError(f"{name}: the stamps are {stamps!r:.60}: give one number for each frame, in seconds")
    if (is_invalid := ~((stamps_s >= 0) & (stamps_s < MAX_STAMP_S))).any():
        raise InputError(f"{name}: the stamp {stamps_s[is_invalid][0]:g} is outside 0 to {MAX_STAMP_S}: give seconds")
    whole_s = stamps_s.astype(np.int64)
    stamps_ns: IntArray = whole_s * NS_PER_SECOND + ((stamps_s - whole_s) * NS_PER_SECOND).round().astype(np.int64)
    if len(indices := np.flatnonzero(np.diff(stamps_ns) <= 0) + 1):
        raise InputError(
            f"{name}: the stamp {stamps_s[indices[0]]:.6f} s of frame {indices[0]} is not later than the previous one: "
            "give the frames in time order"
        )
    return stamps_ns


def _convert_frames(
    frames: Iterable[Any] | None, convert: Callable[[Any], Boxes], stamps_ns: IntArray, description: str
) -> BoxStream | None:
    """Return the stream of the `frames` that are not None."""
    if frames is None:
        return None
    boxes_by_frame = {}
    frame_count = 0
    for frame_count, frame in enumerate(frames, 1):
        if frame is not None:
            try:
                boxes_by_frame[frame_count - 1] = convert(frame)
            except InputError as error:
                raise InputError(f"{description}, frame {frame_count - 1}: {error}") from None
    if frame_count != len(stamps_ns):
        raise InputError(f"{description} has {frame_count} frames for {len(stamps_ns)} stamps: give one for each")
    if not boxes_by_frame:
        return None
    boxes = Boxes.concatenate(list(boxes_by_frame.values()), [1] * len(boxes_by_frame))
    return BoxStream(stamps_ns[list(boxes_by_frame)], boxes, ORIGIN)
