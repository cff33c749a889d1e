"""Links between dependent items, the groups that they form, and the links that stamps and stated groups give."""

import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from enum import Enum
from typing import NamedTuple

import numpy as np

from sysuq_ros.core.arrays import FloatArray, IntArray

MAX_ADJOINING_GAP_S = 2.0  # between the stamps of two recordings; a recorder needs less to start the next file
SEARCH_TOLERANCE = 1.0  # a neighbour may be this much farther than the nearest, relatively

TimeRange = tuple[float, float]


class Reason(Enum):
    """The values are the texts in results.json, in the order in which they are listed."""

    STATED = "stated as one group"
    SAME_SOURCE = "same scene"
    SHARED_IMAGES = "shared frames"
    SHARED_BOXES = "shared labels or detections"
    STAMPS = "stamps overlap or adjoin"
    CONTINUED_VIDEO = "the video continues"
    CONTINUED_LABELS = "the labels continue"


class Link(NamedTuple):
    first: int
    second: int
    reason: Reason
    overlap_fraction: float = 0.0  # of the shorter item


def label_components(item_count: int, links: Iterable[Link]) -> IntArray:
    """Return each item's group. Groups are numbered in the order of their first items."""
    parents = list(range(item_count))

    def find_root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    for link in links:
        low, high = sorted((find_root(link.first), find_root(link.second)))
        parents[high] = low
    return np.unique(np.array(list(map(find_root, range(item_count))), np.int64), return_inverse=True)[1]


def compute_overlap_fraction(first: TimeRange, second: TimeRange) -> float:
    """Return the fraction of the shorter range that lies within the other."""
    overlap = min(first[1], second[1]) - max(first[0], second[0])
    shorter_duration = min(first[1] - first[0], second[1] - second[0])
    return max(overlap, 0.0) / shorter_duration if shorter_duration > 0 else float(overlap >= 0)


def match_group_name(pattern: re.Pattern[str], *texts: str) -> str | None:
    """Return the captured groups, or else the whole match, of `pattern` in the first of `texts` that has one."""
    for text in texts:
        if match := pattern.search(text):
            return "/".join(filter(None, match.groups())) or match[0] or None
    return None


def iter_equal_key_links(
    keys: Iterable[Hashable | None], reason: Reason, overlap_fraction: float = 0.0
) -> Iterator[Link]:
    """Link each item to the first one with the same key. None is no key."""
    first_indices: dict[Hashable, int] = {}
    for index, key in enumerate(keys):
        if key is not None and (first_index := first_indices.setdefault(key, index)) != index:
            yield Link(first_index, index, reason, overlap_fraction)


def iter_clock_links(ranges: Sequence[TimeRange | None], is_stated: Sequence[bool]) -> Iterator[Link]:
    """Link the `ranges` on one clock that overlap or adjoin, unless both have a stated group."""
    active: list[tuple[TimeRange, int]] = []  # the earlier ranges that may still reach the next one
    for time_range, index in sorted((time_range, index) for index, time_range in enumerate(ranges) if time_range):
        linked: list[tuple[TimeRange, int]] = []
        unlinked: list[tuple[TimeRange, int]] = []
        for entry in active:
            if entry[0][1] + MAX_ADJOINING_GAP_S >= time_range[0]:
                (unlinked if is_stated[index] and is_stated[entry[1]] else linked).append(entry)
        for other_range, other_index in linked:
            yield Link(other_index, index, Reason.STAMPS, compute_overlap_fraction(other_range, time_range))
        # These are now one group, so the stated and the unstated range that end last represent it.
        by_end = sorted([*linked, (time_range, index)], key=lambda entry: entry[0][1])
        active = [*unlinked, *{is_stated[entry[1]]: entry for entry in by_end}.values()]


def find_neighbours(
    queries: FloatArray, targets: FloatArray, max_count: int, max_distance: float = np.inf
) -> tuple[IntArray, IntArray]:
    """Return the rows of `queries`, ascending, and of `targets` for each query's approximately nearest targets."""
    from scipy.spatial import cKDTree

    if not (len(queries) and len(targets)):
        return np.zeros(0, np.int64), np.zeros(0, np.int64)
    distances, neighbours = cKDTree(targets).query(
        queries, list(range(1, max_count + 1)), SEARCH_TOLERANCE, distance_upper_bound=max_distance
    )
    is_found = np.isfinite(distances)
    return np.nonzero(is_found)[0], neighbours[is_found]
