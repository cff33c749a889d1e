"""A recording whose streams are aligned to one sequence of frames."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sysuq_ros.core.arrays import BoolArray, FloatArray, IntArray, RgbImage
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.files import hash_files
from sysuq_ros.messages.cdr import NS_PER_SECOND
from sysuq_ros.messages.images import LazyImage, read_image_size
from sysuq_ros.recordings.source import ImageStream, ReaderSettings
from sysuq_ros.tracking.outlines import Outlines
from sysuq_ros.tracking.zones import FrameZone, ZoneLayout


class RecordingExtent(NamedTuple):
    """The recording and time range that a model or fit was made from. Stored as a JSON list."""

    fingerprint: str
    start_s: float
    end_s: float

    def overlaps(self, other: Sequence[Any]) -> bool:
        fingerprint, start_s, end_s = other
        return self.fingerprint == fingerprint and self.start_s <= end_s and start_s <= self.end_s


@dataclass(frozen=True)
class RecordingMetadata:
    """A recording without its boxes, which take most of its memory. Every array has one element per frame."""

    name: str
    path: Path
    files: list[Path]  # every input file that the results depend on
    boxes_digest: str | None  # of the ground truth, or else of the recorded detections; independent of the container
    images: ImageStream | None
    declared_image_size: tuple[int, int] | None = field(default=None, kw_only=True)
    outlines: Outlines | None  # of the runway
    zone_layout: ZoneLayout = field(default=ZoneLayout(), kw_only=True)
    stamps_ns: IntArray
    times_s: FloatArray  # since the first frame of the source
    source_indices: IntArray  # zero-based frame indices in the source; preserved by `select_frames`
    labelled_mask: BoolArray
    non_finite_mask: BoolArray  # frames with a non-finite recorded detection
    skipped_mask: BoolArray  # frames that a slow detector did not process
    image_id_ranks: IntArray | None  # rank by COCO image id, which breaks score ties in AP
    is_image_dataset: bool  # independent images, not a video
    is_trackable: bool  # a video whose labels, if any, have track ids
    has_label_file: bool
    states_empty_frames: bool  # a labelled frame without a box is a stated negative, not merely absent from a file
    missing_image_times_s: tuple[float, ...]  # of the labels that were dropped because the camera has a gap there
    stream_origins: dict[str, str]  # the topic or file of each stream
    input_warnings: tuple[str, ...]

    @property
    def evaluated_mask(self) -> BoolArray:
        """The labelled frames that the detector processed, and on which a tracker's decisions are therefore scored."""
        return self.labelled_mask & ~self.skipped_mask

    @cached_property
    def fingerprint(self) -> str:
        """A digest that identifies the scene: of its boxes or, if it has none, of its files."""
        if self.boxes_digest:
            return self.boxes_digest
        if self.images and self.images.hash_pixels:
            return self.images.hash_pixels()[:32]
        image_files = self.images.files if self.images else []
        return hash_files(dict.fromkeys([*self.files, *image_files]))[:32]

    def collect_warnings(self) -> list[str]:
        """Return the unique warnings about dropped input. Image warnings appear once the images have been read."""
        image_warnings = self.images.collect_warnings() if self.images else ()
        return list(dict.fromkeys([*self.input_warnings, *image_warnings]))

    def get_extent(self) -> RecordingExtent:
        return RecordingExtent(self.fingerprint, float(self.times_s[0]), float(self.times_s[-1]))

    def get_frame_zones(self, max_age_s: float) -> dict[str, FrameZone]:
        """Return each zone by name. Its outline is unknown in a frame where the latest is older than `max_age_s`."""
        return self.zone_layout.align_to_frames(self.outlines, self.stamps_ns, max_age_s * NS_PER_SECOND)

    def iter_lazy_images(self) -> Iterator[tuple[int, LazyImage]]:
        """Yield the index and the undecoded image of each frame that has an image."""
        images = self.images.read_aligned(self.stamps_ns) if self.images else ()
        return ((frame_index, image) for frame_index, image in enumerate(images) if image)

    def read_image(self, frame_index: int) -> RgbImage | None:
        ((_, image),) = self.read_images([frame_index])
        return image

    def read_images(self, frame_indices: Sequence[int]) -> Iterator[tuple[int, RgbImage | None]]:
        """Yield each of the ascending `frame_indices` with its decoded image, or None if it has none."""
        images = self.images.read_selected(self.stamps_ns, frame_indices) if self.images else repeat(None)
        return ((index, image.decode() if image else None) for index, image in zip(frame_indices, images, strict=False))

    def find_image_segment(self, frame_index: int) -> int:
        """Return the index of the frame's keyframe in a video, or else 0. Threads may each read one segment."""
        if self.images and self.images.seek and self.images.get_keyframe_stamps_ns:
            with suppress(InputError):
                return int(np.searchsorted(self.images.get_keyframe_stamps_ns(), self.stamps_ns[frame_index], "right"))
        return 0

    def get_image_size(self) -> tuple[int, int] | None:
        """Return the declared width and height, or else those of the first image, or None if they are unknown."""
        with suppress(InputError):  # unreadable images must not prevent the scoring of recorded detections
            return self.declared_image_size or (self.images.size if self.images else None)
        return None

    def get_image_sizes(self, boxes: Boxes) -> FloatArray:
        """Return each frame's width and height. If they are unknown, use the 99th percentile of the boxes' corners."""
        with suppress(InputError):
            if self.images and self.is_image_dataset:
                files = self.images.files
                return np.array([read_image_size(files[index]) for index in self.source_indices], np.float64)
        image_size = self.get_image_size()
        size = image_size or (np.quantile(boxes.corners[:, 2:], 0.99, axis=0).clip(1) if len(boxes) else (1, 1))
        return np.broadcast_to(np.asarray(size, np.float64), (len(self.stamps_ns), 2))

    def describe_frame(self, frame_index: int) -> str:
        """Return the frame's file name in an image dataset, and otherwise the recording's name and the time."""
        if self.is_image_dataset and self.images:
            return self.images.files[self.source_indices[frame_index]].name
        return f"{self.name}, {self.times_s[frame_index]:.1f} s"

    def with_boxes(self, detections: Boxes, truth: Boxes, tracks: dict[str, Boxes]) -> "Recording":
        return Recording(**self._get_metadata_fields(), detections=detections, truth=truth, tracks=tracks)

    def without_boxes(self) -> "RecordingMetadata":
        return RecordingMetadata(**self._get_metadata_fields())

    def _get_metadata_fields(self) -> dict[str, Any]:
        return {item.name: getattr(self, item.name) for item in fields(RecordingMetadata)}


@dataclass(frozen=True)
class Recording(RecordingMetadata):
    """The metadata and the boxes of a recording. `Boxes.frame` indexes `stamps_ns`."""

    detections: Boxes  # if the frames are the images, empty until a detector has run
    truth: Boxes
    tracks: dict[str, Boxes]  # recorded tracks, by tracker name

    def select_frames(self, keep_mask: BoolArray) -> "Recording":
        """Return a recording of the frames in `keep_mask`, re-indexed from 0."""
        new_indices = np.where(keep_mask, keep_mask.cumsum() - 1, -1)
        return replace(
            self,
            stamps_ns=self.stamps_ns[keep_mask],
            times_s=self.times_s[keep_mask],
            source_indices=self.source_indices[keep_mask],
            labelled_mask=self.labelled_mask[keep_mask],
            non_finite_mask=self.non_finite_mask[keep_mask],
            skipped_mask=self.skipped_mask[keep_mask],
            image_id_ranks=None if self.image_id_ranks is None else self.image_id_ranks[keep_mask],
            detections=self.detections.remap_frames(new_indices),
            truth=self.truth.remap_frames(new_indices),
            tracks={name: boxes.remap_frames(new_indices) for name, boxes in self.tracks.items()},
        )

    def select_time_range(self, settings: ReaderSettings) -> "Recording":
        """Return the frames that `start`, `end` and `before_labels` of `settings` select."""
        keep_mask = settings.get_time_range_mask(self.times_s, self.path)
        if settings.before_labels is not None and self.labelled_mask.any():
            label_times_s = np.append(self.times_s[self.labelled_mask], np.inf)
            time_to_label_s = label_times_s[np.searchsorted(label_times_s, self.times_s)] - self.times_s
            keep_mask &= time_to_label_s <= settings.before_labels + 1e-9
        if self.is_image_dataset and self.labelled_mask.any():  # only a tracker needs unlabelled frames
            keep_mask &= self.labelled_mask
        if not keep_mask.any():
            raise InputError(f"{self.path} has no labelled frame between `start=` and `end=`: widen the time range")
        return self if keep_mask.all() else self.select_frames(keep_mask)
