"""Partition a dataset into independent groups, and each recording into the blocks that belong to them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sysuq_ros.core.arrays import BoolArray, IntArray
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.files import hash_files
from sysuq_ros.datasets.dataset import Dataset
from sysuq_ros.datasets.grouping.boxes import iter_continued_label_links, iter_shared_box_links
from sysuq_ros.datasets.grouping.content import DatasetContent
from sysuq_ros.datasets.grouping.links import (
    Link,
    Reason,
    TimeRange,
    compute_overlap_fraction,
    iter_clock_links,
    iter_equal_key_links,
    label_components,
    match_group_name,
)
from sysuq_ros.datasets.grouping.stills import iter_duplicate_links, iter_sequence_links
from sysuq_ros.datasets.grouping.videos import (
    get_descriptors,
    is_scene_change,
    iter_continued_video_links,
    iter_shared_video_links,
)
from sysuq_ros.datasets.settings import compile_group_pattern
from sysuq_ros.metrics.units import ObjectCounts, Unit
from sysuq_ros.recordings.recording import RecordingMetadata
from sysuq_ros.recordings.signatures import get_clock_range

MIN_COPY_FRACTION = 0.5  # of a recording, that a longer one must contain for it to count as a copy
MAX_STILL_GROUP_COUNT = 30  # consecutive stills are the most likely to depend on one another in other ways
MAX_DESCRIBED_GROUP_COUNT = 4  # the others are only counted
MAX_LISTED_NAME_COUNT = 6
INDEPENDENT_REASON = "nothing shared with another recording"
CONSECUTIVE_REASON = "consecutive images"


@dataclass(frozen=True)
class RecordingGroup:
    """One independent unit. The fields are keys of results.json."""

    recordings: list[str]
    reason: str
    images: list[str] = field(default_factory=list)  # the file names, if the recordings are image datasets


class Block(NamedTuple):
    frame_mask: BoolArray | None  # None for a whole recording
    unit: Unit


@dataclass(frozen=True)
class Grouping:
    groups: list[RecordingGroup]
    blocks: list[list[Block]]  # for each recording


class _Items(NamedTuple):
    """What is grouped: each video as a whole, and each still."""

    recording_indices: IntArray
    offsets: IntArray  # of each recording's first item, followed by the number of items
    is_still: BoolArray
    file_paths: list[Path | None]  # of the stills


def find_groups(content: DatasetContent) -> Grouping:
    """Return the groups of `content.dataset`, from what the user states and from what the recordings share."""
    dataset = content.dataset
    items = _list_items(dataset)
    stated_names = _get_stated_names(dataset, items)
    links = list(iter_equal_key_links(stated_names, Reason.STATED))
    videos = [index for index, metadata in enumerate(dataset.metadata) if not metadata.is_image_dataset]
    if len(videos) > 1:
        video_items = items.offsets[videos].tolist()
        is_stated = [stated_names[item] is not None for item in video_items]
        links += _remap_links(_iter_video_links(content, videos, is_stated), video_items)
    if items.is_still.any():
        links += _iter_still_links(content, items)

    frame_counts = np.array([len(metadata.stamps_ns) for metadata in dataset.metadata])
    sizes = np.where(items.is_still, 1, frame_counts[items.recording_indices])
    is_copy = np.zeros(len(sizes), bool)
    for link in links:
        if link.overlap_fraction >= MIN_COPY_FRACTION:
            is_copy[min(link.first, link.second, key=lambda item: (sizes[item], -item))] = True
    group_indices = _merge_consecutive_stills(label_components(len(sizes), links), items.is_still)
    return Grouping(
        _describe_groups(dataset, items, group_indices, links), _build_blocks(dataset, items, group_indices, is_copy)
    )


def describe_joined_groups(groups: Sequence[RecordingGroup]) -> list[str]:
    """Return a sentence for the first groups that join recordings, and one for all groups that join stills."""
    sentences = []
    still_reasons: dict[str, None] = {}
    for group in groups:
        if group.images and group.reason != CONSECUTIVE_REASON:
            still_reasons |= dict.fromkeys(group.reason.split("; "))
        elif not group.images and len(group.recordings) > 1:
            names = ", ".join(group.recordings[:MAX_LISTED_NAME_COUNT])
            if unlisted_count := len(group.recordings[MAX_LISTED_NAME_COUNT:]):
                names += f" and {unlisted_count:,} more"
            sentences.append(f"{names} count as one independent recording ({group.reason})")
    if len(sentences) > MAX_DESCRIBED_GROUP_COUNT:
        omitted_count = len(sentences) - MAX_DESCRIBED_GROUP_COUNT + 1
        sentences[MAX_DESCRIBED_GROUP_COUNT - 1 :] = [f"{omitted_count:,} more groups join several recordings each"]
    if still_reasons:
        sentences.append(f"some images depend on one another, and are kept in one group ({'; '.join(still_reasons)})")
    return sentences


def _list_items(dataset: Dataset) -> _Items:
    file_paths: list[Path | None] = []
    counts = [len(metadata.stamps_ns) if metadata.is_image_dataset else 1 for metadata in dataset.metadata]
    for metadata, count in zip(dataset.metadata, counts, strict=True):
        files = metadata.images.files if metadata.is_image_dataset and metadata.images else []
        file_paths += [files[index] for index in metadata.source_indices] if files else [None] * count
    is_still = np.repeat([metadata.is_image_dataset for metadata in dataset.metadata], counts)
    return _Items(np.repeat(np.arange(len(counts)), counts), np.cumsum([0, *counts]), is_still, file_paths)


def _get_stated_names(dataset: Dataset, items: _Items) -> list[str | None]:
    """Return each item's stated group: its recording's `group`, or else the match of `group_by`."""
    entries = dataset.settings.recordings
    names = [entries[index].group for index in items.recording_indices]
    if dataset.settings.group_by is None:
        return names
    pattern = compile_group_pattern(dataset.settings.group_by)
    matches = []
    for index, file_path in zip(items.recording_indices, items.file_paths, strict=True):
        metadata = dataset.metadata[index]
        texts = (metadata.name, metadata.path) if file_path is None else (file_path.name, metadata.name, file_path)
        matches.append(match_group_name(pattern, *map(str, texts)))
    if not any(matches):
        raise InputError(
            f"`group_by=` '{pattern.pattern}' matches no name or path, such as {dataset.metadata[0].name}: correct it"
        )
    return [name or match for name, match in zip(names, matches, strict=True)]


def _remap_links(links: Iterator[Link], items: Sequence[int]) -> list[Link]:
    return [link._replace(first=items[link.first], second=items[link.second]) for link in links]


def _iter_video_links(content: DatasetContent, indices: Sequence[int], is_stated: Sequence[bool]) -> Iterator[Link]:
    """Yield the links between the recordings at `indices`, by position in `indices`."""
    recordings = [content.dataset.metadata[index] for index in indices]
    videos = [content.images[index].samples for index in indices]
    boxes = [content.boxes[index] for index in indices]
    yield from iter_clock_links(list(map(get_clock_range, recordings)), is_stated)
    # Time ranges of one source share its clock, whatever that is.
    for link in iter_equal_key_links((metadata.fingerprint for metadata in recordings), Reason.SAME_SOURCE):
        ranges: list[TimeRange] = [recordings[index].get_extent()[1:] for index in (link.first, link.second)]
        if ranges[0] == ranges[1]:
            _reject_identical_files(recordings[link.first], recordings[link.second])
        fraction = compute_overlap_fraction(*ranges)
        if fraction or not (is_stated[link.first] and is_stated[link.second]):
            yield link._replace(overlap_fraction=fraction)
    yield from iter_shared_video_links(videos)
    yield from iter_shared_box_links([summary.keys for summary in boxes])
    yield from iter_continued_video_links(videos)
    label_links = chain(
        iter_equal_key_links((summary.static_digest for summary in boxes), Reason.SHARED_BOXES, 1.0),
        iter_continued_label_links([summary.start for summary in boxes], [summary.end for summary in boxes]),
    )
    yield from (link for link in label_links if not is_scene_change(videos[link.first], videos[link.second]))


def _reject_identical_files(first: RecordingMetadata, second: RecordingMetadata) -> None:
    """Raise InputError for a recording that was given twice, which is a mistake in the list of recordings."""
    digests = {hash_files([*item.files, *(item.images.files if item.images else ())]) for item in (first, second)}
    if first.files and len(digests) == 1:
        raise InputError(f"{first.name} and {second.name} are the same recording: pass each once")


def _iter_still_links(content: DatasetContent, items: _Items) -> Iterator[Link]:
    indices = np.unique(items.recording_indices[items.is_still])
    images = [content.images[index] for index in indices]
    image_items = np.concatenate([items.offsets[index] + content.images[index].frame_indices for index in indices])
    descriptors = get_descriptors(np.concatenate([image.samples for image in images]))
    thumbnails = np.concatenate([image.thumbnails for image in images])
    links = chain(iter_duplicate_links(thumbnails, descriptors), iter_sequence_links(descriptors))
    yield from _remap_links(links, image_items.tolist())


def _merge_consecutive_stills(components: IntArray, is_still: BoolArray) -> IntArray:
    """Return each item's group, with the components of stills merged into MAX_STILL_GROUP_COUNT groups at most."""
    still_components, ranks = np.unique(components[is_still], return_inverse=True)
    groups = components.copy()
    if len(still_components) > MAX_STILL_GROUP_COUNT:
        merged_ranks = np.arange(len(still_components)) * MAX_STILL_GROUP_COUNT // len(still_components)
        groups[is_still] = still_components[np.searchsorted(merged_ranks, merged_ranks)][ranks]
    return np.unique(groups, return_inverse=True)[1]


def _describe_groups(
    dataset: Dataset, items: _Items, group_indices: IntArray, links: Sequence[Link]
) -> list[RecordingGroup]:
    reasons = defaultdict(set)
    for link in links:
        reasons[group_indices[link.first]].add(link.reason)
    order = np.argsort(group_indices, kind="stable")
    groups = []
    for group_index, members in enumerate(np.split(order, np.flatnonzero(np.diff(group_indices[order])) + 1)):
        texts = [reason.value for reason in Reason if reason in reasons[group_index]]
        groups.append(
            RecordingGroup(
                recordings=[dataset.metadata[index].name for index in np.unique(items.recording_indices[members])],
                reason="; ".join(texts) or (CONSECUTIVE_REASON if items.is_still[members[0]] else INDEPENDENT_REASON),
                images=[path.name for item in members if (path := items.file_paths[item])],
            )
        )
    return groups


def _build_blocks(dataset: Dataset, items: _Items, group_indices: IntArray, is_copy: BoolArray) -> list[list[Block]]:
    video_items = np.flatnonzero(~items.is_still)
    video_units = _build_video_units(
        dataset, items.recording_indices[video_items], group_indices[video_items], is_copy[video_items]
    )
    blocks = []
    for index, (start, end) in enumerate(pairwise(items.offsets.tolist())):
        if index in video_units:
            blocks.append([Block(None, video_units[index])])
            continue
        keys = 2 * group_indices[start:end] + is_copy[start:end]
        blocks.append([Block(keys == key, Unit(key // 2, bool(key % 2))) for key in np.unique(keys).tolist()])
    return blocks


def _build_video_units(
    dataset: Dataset, indices: IntArray, group_indices: IntArray, is_copy: BoolArray
) -> dict[int, Unit]:
    """Return each video's unit, by recording index.

    An object in the first labelled frame of a clip may come from the previous clip. The order of the clips is unknown,
    so only the clip with the fewest such objects counts them.
    """
    if len(np.unique(group_indices)) == len(indices):
        return {index: Unit(group) for index, group in zip(indices.tolist(), group_indices.tolist(), strict=True)}
    counts = [_count_objects(dataset, index) for index in indices.tolist()]
    units = {}
    counted_groups = set()
    for row in sorted(range(len(indices)), key=lambda row: (is_copy[row], counts[row][1][None])):
        group = int(group_indices[row])
        object_counts, initial_counts = counts[row]
        shared_counts = initial_counts if group in counted_groups else {}
        units[int(indices[row])] = Unit(group, bool(is_copy[row]), object_counts, shared_counts)
        counted_groups.add(group)
    return units


def _count_objects(dataset: Dataset, index: int) -> tuple[ObjectCounts, ObjectCounts]:
    """Count one recording's objects, and those in its first labelled frame."""
    truth = dataset.load_raw_truth(index)
    objects = truth[~truth.get_reserved_mask()]
    distinct = objects[np.sort(np.unique(objects.id, return_index=True)[1])]
    initial = objects.select_frame(int(dataset.metadata[index].labelled_mask.argmax()))
    total_counts, initial_counts = ({None: len(boxes), **boxes.count_by_class()} for boxes in (distinct, initial))
    return total_counts, initial_counts
