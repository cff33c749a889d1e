"""Compact descriptions of a recording's content, by which copies and continuations of it are recognised."""

import hashlib
from base64 import b64decode, b64encode
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from sysuq_ros.core.arrays import FloatArray, IntArray
from sysuq_ros.core.boxes import Boxes, convert_to_centres
from sysuq_ros.core.chunks import get_chunk_size
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.row_hashes import hash_rows
from sysuq_ros.core.stored_signature import BOX_KEY_DTYPE, DESCRIPTOR_LENGTH, IMAGE_SAMPLE_DTYPE, StoredSignature
from sysuq_ros.messages.cdr import NS_PER_SECOND
from sysuq_ros.recordings.recording import RecordingMetadata

Thumbnails = NDArray[np.uint8]  # one flattened grey image per row
Records = NDArray[Any]  # a structured array

MIN_REAL_CLOCK_S = 946_684_800  # the year 2000; simulated time, uptime and a video's own stamps are far below it
THUMBNAIL_SIDE = 32
PROJECTION_BATCH_SIZE = 1024
# Wherever two videos overlap, the end of one lies within the other. So every frame is sampled at both ends, and
# END_FRAME_COUNT / FRAME_STRIDE of those coincide with the other's samples.
FRAME_STRIDE = 6
END_FRAME_COUNT = 24
MAX_BOX_KEY_COUNT = 4096  # of each type, for one recording
RATIO_RESOLUTION = 2e-3  # relative, of the scale-invariant box keys
MAX_STORED_BOX_KEY_COUNT = 64
MAX_STORED_STILL_COUNT = 256


@dataclass(frozen=True)
class Signature:
    """The records of `images` and `box_keys` have the frame's index in the source, and its time."""

    clock_range_s: tuple[float, float] | None  # None unless the stamps are from a real clock
    images: Records  # of IMAGE_SAMPLE_DTYPE, in frame order
    box_keys: Records  # of BOX_KEY_DTYPE, in key order

    @classmethod
    def from_stored(cls, stored: StoredSignature) -> "Signature":
        images = np.frombuffer(b64decode(stored.images), IMAGE_SAMPLE_DTYPE)
        return cls(stored.clock_range_s, images, np.frombuffer(b64decode(stored.box_keys), BOX_KEY_DTYPE))


def create_stored_signature(metadata: RecordingMetadata, box_sets: Sequence[Boxes]) -> StoredSignature:
    """Describe a training recording in a few kilobytes. `box_sets` are its labels and its recorded detections."""
    frame_count = len(metadata.stamps_ns)
    if metadata.is_image_dataset:
        frame_indices = np.linspace(0, frame_count - 1, MAX_STORED_STILL_COUNT).astype(np.int64)
    else:  # every phase of FRAME_STRIDE occurs, so some of these are sampled wherever a copy starts
        strides = np.linspace(0, frame_count - 1, END_FRAME_COUNT).astype(np.int64) // FRAME_STRIDE
        frame_indices = strides * FRAME_STRIDE + np.arange(END_FRAME_COUNT) % FRAME_STRIDE
    frame_indices, thumbnails = read_thumbnails(metadata, np.unique(frame_indices.clip(max=frame_count - 1)))
    return StoredSignature(
        clock_range_s=get_clock_range(metadata),
        images=b64encode(
            build_image_samples(metadata, frame_indices, compute_descriptors(thumbnails)).tobytes()
        ).decode(),
        box_keys=b64encode(compute_box_keys(metadata, box_sets)[:MAX_STORED_BOX_KEY_COUNT].tobytes()).decode(),
    )


def get_clock_range(metadata: RecordingMetadata) -> tuple[float, float] | None:
    """Return the first and the last stamp in seconds, or None unless they are from a real clock."""
    start_s, end_s = (metadata.stamps_ns[[0, -1]] / NS_PER_SECOND).tolist()
    return (start_s, end_s) if start_s >= MIN_REAL_CLOCK_S else None


def select_sample_frames(metadata: RecordingMetadata) -> IntArray:
    """Return the indices of the frames whose images are compared: all of an image dataset."""
    indices = np.arange(len(metadata.stamps_ns))
    is_at_end = (indices < END_FRAME_COUNT) | (indices >= len(indices) - END_FRAME_COUNT)
    return indices[is_at_end | (indices % FRAME_STRIDE == 0) | metadata.is_image_dataset]


def read_thumbnails(metadata: RecordingMetadata, frame_indices: IntArray) -> tuple[IntArray, Thumbnails]:
    """Return those of the ascending `frame_indices` that have a readable image, and their thumbnails."""
    read_indices: list[int] = []
    thumbnails = np.empty((len(frame_indices), THUMBNAIL_SIDE**2), np.uint8)
    with suppress(InputError):  # recorded detections are scored even if the images are unreadable
        for frame_index, image in metadata.read_images(frame_indices.tolist()):
            if image is not None:
                grey = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
                thumbnail = cv2.resize(grey, (THUMBNAIL_SIDE, THUMBNAIL_SIDE), interpolation=cv2.INTER_AREA)
                thumbnails[len(read_indices)] = thumbnail.ravel()
                read_indices.append(frame_index)
    return np.array(read_indices, np.int64), thumbnails[: len(read_indices)]


def compute_descriptors(thumbnails: Thumbnails) -> NDArray[np.float16]:
    """Project each thumbnail, without its mean, to DESCRIPTOR_LENGTH values.

    The random projection approximately preserves distances: the root mean square difference of two descriptors is
    that of their thumbnails, in grey levels.
    """
    batches = np.array_split(thumbnails, len(thumbnails) // PROJECTION_BATCH_SIZE + 1)
    return np.concatenate([(batch @ _get_projection()).astype(np.float16) for batch in batches])


def build_image_samples(
    metadata: RecordingMetadata, frame_indices: IntArray, descriptors: NDArray[np.float16]
) -> Records:
    samples = np.zeros(len(frame_indices), IMAGE_SAMPLE_DTYPE)
    samples["frame"], samples["time_s"] = metadata.source_indices[frame_indices], metadata.times_s[frame_indices]
    samples["descriptor"] = descriptors
    return samples


@cache
def _get_projection() -> NDArray[np.float32]:
    """Return random signs from a hash, because stored descriptors must not depend on NumPy's generator."""
    random_bytes = hashlib.shake_128(b"sysuq_ros").digest(THUMBNAIL_SIDE**2 * DESCRIPTOR_LENGTH // 8)
    signs = 2.0 * np.unpackbits(np.frombuffer(random_bytes, np.uint8)).reshape(-1, DESCRIPTOR_LENGTH) - 1
    return ((signs - signs.mean(axis=0)) / THUMBNAIL_SIDE).astype(np.float32)


def compute_box_keys(metadata: RecordingMetadata, box_sets: Sequence[Boxes]) -> Records:
    """Hash the boxes that occur only once, so that a parked object identifies nothing.

    A long recording keeps its smallest hashes (MinHash), so that copies keep the same boxes.
    """
    parts = [np.zeros(0, BOX_KEY_DTYPE)]
    for boxes in box_sets:
        max_key = np.uint64((2**64 - 1) // max(len(boxes) // MAX_BOX_KEY_COUNT, 1))
        for start in range(0, len(boxes), get_chunk_size()):
            chunk = boxes[start : start + get_chunk_size()]
            for features in _iter_box_features(chunk.corners):
                keys = hash_rows(np.rint(features.clip(-1e15, 1e15)).astype(np.int64))
                frame_indices = chunk.frame[keys <= max_key]
                part = np.zeros(len(frame_indices), BOX_KEY_DTYPE)
                part["key"] = keys[keys <= max_key]
                part["frame"], part["time_s"] = metadata.source_indices[frame_indices], metadata.times_s[frame_indices]
                parts.append(part)
    records = np.concatenate(parts)
    records = records[np.lexsort((records["frame"], records["key"]))]
    _, first_rows, counts = np.unique(records["key"], return_index=True, return_counts=True)
    # A detection may equal its label, so a key is unique if it occurs in one frame.
    return records[first_rows[records["frame"][first_rows] == records["frame"][first_rows + counts - 1]]]


def _iter_box_features(corners: FloatArray) -> Iterator[FloatArray]:
    """Yield the features that survive a conversion of the format, and then those that survive resizing."""
    yield corners + 1e-3  # so that half pixels round in the same direction after any rounding error
    x, y, width, height = convert_to_centres(corners).T
    yield np.arcsinh(np.column_stack((x / width, y / height, width / height))) / RATIO_RESOLUTION
