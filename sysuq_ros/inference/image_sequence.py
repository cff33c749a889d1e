"""A reference to the images of a recording, and its division into segments that decode independently."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from sysuq_ros.core.arrays import IntArray
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.files import hash_files
from sysuq_ros.messages.images import LazyImage
from sysuq_ros.recordings.reader import open_images
from sysuq_ros.recordings.source import ImageStream, ReaderSettings

# The reader settings that affect the images. The others must not enter the cache key.
IMAGE_READER_FIELDS = {"images", "frame_id", "frame_rate", "bit_depth", "split", "replay", "salvage"}
MIN_SEGMENT_FRAME_COUNT = 200  # each segment opens the file and starts a decoder

IndexedImages = Iterator[tuple[int, LazyImage | None]]  # a frame without an image has None


@dataclass(frozen=True)
class ImageSequence:
    """The images of a recording at `stamps`. Unless they are in memory, a pickled copy holds only the path."""

    path: Path
    reader_settings: ReaderSettings
    stamps: IntArray
    images_sha256: str
    stream: ImageStream | None = field(default=None, repr=False)

    @classmethod
    def from_images(
        cls, path: Path, reader_settings: ReaderSettings, stamps: IntArray, images: ImageStream
    ) -> "ImageSequence":
        image_settings = ReaderSettings(**reader_settings.model_dump(include=IMAGE_READER_FIELDS))
        return cls(
            path.resolve(),
            image_settings,
            stamps,
            images.hash_pixels() if images.hash_pixels else hash_files(images.files),
            images,
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"stream": self.stream if self.stream and self.stream.hash_pixels else None}

    def get_identity(self) -> tuple[object, ...]:
        """Return a key that is equal for two sequences of the same images."""
        return self.path, self.images_sha256, self.reader_settings.model_dump_json(), self.stamps.tobytes()

    def limit_frames(self, frame_count: int) -> "ImageSequence":
        return replace(self, stamps=self.stamps[:frame_count])

    def split_into_segments(self, frame_indices: Sequence[int]) -> list[Callable[[], IndexedImages]]:
        """Verify the files' digest, and return readers that together yield the ascending `frame_indices`.

        A video is split at keyframes. The segments depend only on the file and `frame_indices`, not on the machine.
        """
        images = self.stream or open_images(self.path, self.reader_settings)
        if images.files and hash_files(images.files) != self.images_sha256:
            raise make_changed_file_error(self.path)
        if not (images.seek and frame_indices and np.isin(self.stamps, images.get_stamps_ns()).all()):
            return [partial(self._read_sequentially, images, frame_indices)]
        boundaries = [0]
        if len(self.stamps) > MIN_SEGMENT_FRAME_COUNT and images.get_keyframe_stamps_ns:
            for row in np.searchsorted(self.stamps[list(frame_indices)], images.get_keyframe_stamps_ns()).tolist():
                if (
                    row < len(frame_indices)
                    and frame_indices[row] - frame_indices[boundaries[-1]] >= MIN_SEGMENT_FRAME_COUNT
                ):
                    boundaries.append(row)
        segments = (list(frame_indices[start:end]) for start, end in pairwise([*boundaries, len(frame_indices)]))
        return [partial(self._read_by_seeking, images.seek, segment) for segment in segments]

    def _read_sequentially(self, images: ImageStream, frame_indices: Sequence[int]) -> IndexedImages:
        selected = set(frame_indices)
        return ((index, image) for index, image in enumerate(images.read_aligned(self.stamps)) if index in selected)

    def _read_by_seeking(
        self, seek: Callable[[IntArray], Iterator[LazyImage]], frame_indices: list[int]
    ) -> IndexedImages:
        return zip(frame_indices, seek(self.stamps[frame_indices]), strict=True)


def make_changed_file_error(path: Path | str) -> InputError:
    return InputError(f"{path} differs from the file that the study started with: give every worker the same files")
