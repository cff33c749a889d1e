"""Recognise the recordings that a model or a tracker was fitted on."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from sysuq_ros.core.stored_signature import StoredSignature
from sysuq_ros.datasets.dataset import Dataset
from sysuq_ros.datasets.grouping.boxes import iter_shared_box_links
from sysuq_ros.datasets.grouping.content import DatasetContent, load_box_sets
from sysuq_ros.datasets.grouping.stills import has_matching_still
from sysuq_ros.datasets.grouping.videos import find_matching_videos, get_descriptors
from sysuq_ros.recordings.signatures import Signature, create_stored_signature, get_clock_range


def create_training_signatures(dataset: Dataset) -> tuple[StoredSignature, ...]:
    return tuple(
        create_stored_signature(metadata, load_box_sets(dataset, index))
        for index, metadata in enumerate(dataset.metadata)
    )


def find_training_recordings(
    content: DatasetContent, extents: Iterable[Sequence[Any]], stored_signatures: Sequence[StoredSignature]
) -> list[str]:
    """Return the names of the recordings that overlap the training data.

    `extents` identify it by a hash of its labels. `stored_signatures` identify it by its images, its boxes and its
    stamps on a real clock, so that neither an edited label nor re-encoding hides it.
    """
    recordings = content.dataset.metadata
    extents = list(extents)
    indices = {
        index
        for index, metadata in enumerate(recordings)
        if extents and any(map(metadata.get_extent().overlaps, extents))
    }
    if stored_signatures:
        signatures = list(map(Signature.from_stored, stored_signatures))
        indices |= _match_clocks(content.dataset, signatures) | _match_boxes(content, signatures)
        images = [image.samples for image in content.images]
        indices |= find_matching_videos([signature.images for signature in signatures], images)
        references = get_descriptors(np.concatenate([signature.images for signature in signatures]))
        indices |= {
            index
            for index, metadata in enumerate(recordings)
            if metadata.is_image_dataset and has_matching_still(references, get_descriptors(images[index]))
        }
    return [recordings[index].name for index in sorted(indices)]


def _match_clocks(dataset: Dataset, signatures: Sequence[Signature]) -> set[int]:
    ranges_s = [signature.clock_range_s for signature in signatures if signature.clock_range_s]
    starts_s, ends_s = np.reshape(ranges_s, (-1, 2)).T
    return {
        index
        for index, clock_range_s in enumerate(map(get_clock_range, dataset.metadata))
        if clock_range_s and ((starts_s <= clock_range_s[1]) & (clock_range_s[0] <= ends_s)).any()
    }


def _match_boxes(content: DatasetContent, signatures: Sequence[Signature]) -> set[int]:
    key_sets = [*(signature.box_keys for signature in signatures), *(boxes.keys for boxes in content.boxes)]
    links = iter_shared_box_links(key_sets)
    return {link.second - len(signatures) for link in links if link.first < len(signatures) <= link.second}
