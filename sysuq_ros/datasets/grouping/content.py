"""Read what the links are found from: each recording's signature, boundary objects and thumbnails."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sysuq_ros import __version__
from sysuq_ros.core.arrays import IntArray, NamedArrays
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.core.cache import compute_cache_key
from sysuq_ros.datasets.dataset import Dataset
from sysuq_ros.datasets.grouping.boxes import BoundaryObjects
from sysuq_ros.recordings.signatures import (
    Records,
    Thumbnails,
    build_image_samples,
    compute_box_keys,
    compute_descriptors,
    read_thumbnails,
    select_sample_frames,
)


@dataclass(frozen=True)
class ImageContent:
    frame_indices: IntArray
    samples: Records
    thumbnails: Thumbnails  # empty unless the recording is an image dataset


@dataclass(frozen=True)
class BoxContent:
    keys: Records
    start: BoundaryObjects
    end: BoundaryObjects
    static_digest: bytes | None  # of the labelled boxes, if none of them ever moves


class DatasetContent:
    """Each property takes one pass over the recordings, on first use."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset

    @cached_property
    def images(self) -> list[ImageContent]:
        new_entries: dict[str, NamedArrays] = {}
        contents = []
        advance = self.dataset.progress("Grouping", len(self.dataset))
        for index, metadata in enumerate(self.dataset.metadata):
            arrays = self._load_images(index, new_entries)
            samples = build_image_samples(metadata, arrays["frame_indices"], arrays["descriptors"])
            contents.append(ImageContent(arrays["frame_indices"], samples, arrays["thumbnails"]))
            advance()
        if new_entries:
            self.dataset.settings.cache.put(new_entries)
        return contents

    @cached_property
    def boxes(self) -> list[BoxContent]:
        return list(map(self._summarize_boxes, range(len(self.dataset))))

    def _load_images(self, index: int, new_entries: dict[str, NamedArrays]) -> NamedArrays:
        """Return the cached arrays of one recording, or compute them and add them to `new_entries`."""
        metadata = self.dataset.metadata[index]
        frame_indices = select_sample_frames(metadata) if metadata.images else np.zeros(0, np.int64)
        key = None
        if metadata.images and metadata.images.files:
            sequence = self.dataset.get_image_sequence(index)
            stamps_digest = hashlib.sha256(metadata.stamps_ns.tobytes()).hexdigest()
            key = compute_cache_key(
                "thumbnails",
                __version__,
                sequence.images_sha256,
                sequence.reader_settings.model_dump(mode="json"),
                stamps_digest,
                metadata.is_image_dataset,
            )
            if arrays := self.dataset.settings.cache.get(key):
                return arrays
        frame_indices, thumbnails = read_thumbnails(metadata, frame_indices)
        arrays = {
            "frame_indices": frame_indices,
            "descriptors": compute_descriptors(thumbnails),
            "thumbnails": thumbnails if metadata.is_image_dataset else thumbnails[:0].copy(),
        }
        if key:
            new_entries[key] = arrays
        return arrays

    def _summarize_boxes(self, index: int) -> BoxContent:
        metadata = self.dataset.metadata[index]
        truth, detections = load_box_sets(self.dataset, index)
        labelled_frames = np.flatnonzero(metadata.labelled_mask) if metadata.labelled_mask.any() else np.zeros(1, int)
        return BoxContent(
            compute_box_keys(metadata, (truth, detections)),
            BoundaryObjects.from_truth(truth, labelled_frames),
            BoundaryObjects.from_truth(truth, labelled_frames[::-1]),
            _hash_static_boxes(truth),
        )


def load_box_sets(dataset: Dataset, index: int) -> tuple[Boxes, Boxes]:
    """Return one recording's labelled objects and its recorded detections, which are empty if a model runs."""
    truth = dataset.load_raw_truth(index)
    detections = truth[:0] if dataset.uses_model(index) else dataset.load_outputs(index).boxes
    return truth[~truth.get_reserved_mask()], detections


def _hash_static_boxes(objects: Boxes) -> bytes | None:
    if len(objects) == 0:
        return None
    corners = objects.select_frame(int(objects.frame[0])).corners
    if not all(np.isin(objects.corners[:, column], corners[:, column]).all() for column in range(4)):
        return None
    return hashlib.sha256(np.unique(corners, axis=0).tobytes()).digest()
