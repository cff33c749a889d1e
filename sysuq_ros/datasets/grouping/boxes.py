"""Link recordings that share boxes, or whose labelled objects move on from one into the other. It needs no images."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sysuq_ros.core.arrays import BoolArray, FloatArray, IntArray
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.datasets.grouping.links import Link, Reason, compute_overlap_fraction, find_neighbours
from sysuq_ros.recordings.signatures import Records

MIN_SHARED_FRAME_COUNT = 6
MIN_SHARED_KEY_FRACTION = 0.3  # of the keys in the frames that two recordings would share
TIME_RESOLUTION_S = 0.02

TRACED_FRAME_COUNT = 12  # labelled frames at each end of a recording
MAX_TRACED_BOX_COUNT = 200
MIN_TOLERANCE_PX = 0.2
NOISE_FACTOR = 1.5  # the tolerance, in multiples of the largest deviation from a constant step
MAX_TOLERANCE_RATIO = 4  # between the two sides of a cut, so that one erratic track does not match every other
MAX_GAP_STEP_COUNT = 2  # between the last labelled frame of one recording and the first of the next
MIN_MOTION_RATIO = 2.0  # of an object's displacement around a cut, to the tolerance
MAX_QUERY_BOX_COUNT = 4  # of each recording
MAX_CANDIDATE_COUNT = 4  # for each of those boxes


def iter_shared_box_links(key_sets: Sequence[Records]) -> Iterator[Link]:
    """Link the recordings that have many of the same box keys at one offset, in frames or in time."""
    records = np.concatenate(key_sets)
    owners = np.repeat(np.arange(len(key_sets)), list(map(len, key_sets)))
    order = np.argsort(records["key"], kind="stable")
    is_repeat = np.append(False, np.diff(records["key"][order]) == 0)[: len(order)]
    # A key is paired only with its first and its previous occurrence, so the number of pairs is linear.
    positions = np.flatnonzero(is_repeat)
    first_positions = np.maximum.accumulate(np.where(is_repeat, 0, np.arange(len(order))))[positions]
    is_third = positions - first_positions > 1
    first_rows = order[np.append(first_positions, positions[is_third] - 1)]
    second_rows = order[np.append(positions, positions[is_third])]
    pair_keys = owners[first_rows] * len(key_sets) + owners[second_rows]
    for pair_key in _select_frequent(pair_keys):
        first, second = divmod(pair_key, len(key_sets))
        if (fraction := _compute_shared_fraction(key_sets[first], key_sets[second])) is not None:
            yield Link(first, second, Reason.SHARED_BOXES, fraction)


def _select_frequent(values: IntArray) -> list[int]:
    unique_values, counts = np.unique(values, return_counts=True)
    return unique_values[counts >= MIN_SHARED_FRAME_COUNT].tolist()


def _compute_shared_fraction(first: Records, second: Records) -> float | None:
    """Return the fraction of the shorter recording that the other contains, or None if they share no frames."""
    _, first_rows, second_rows = np.intersect1d(first["key"], second["key"], assume_unique=True, return_indices=True)
    for field, resolution in (("frame", 1), ("time_s", TIME_RESOLUTION_S)):
        first_times, second_times = first[field] / resolution, second[field] / resolution
        offsets = np.rint(second_times[second_rows] - first_times[first_rows])
        unique_offsets, counts = np.unique(offsets, return_counts=True)
        offset = unique_offsets[counts.argmax()]
        sides = (first_times + offset, second_times)
        ranges = [(float(times.min()), float(times.max())) for times in sides]
        start, end = max(ranges[0][0], ranges[1][0]) - 1, min(ranges[0][1], ranges[1][1]) + 1
        key_count = min(((start < times) & (times < end)).sum() for times in sides)
        frame_count = len(np.unique(first["frame"][first_rows[offsets == offset]]))
        if frame_count >= MIN_SHARED_FRAME_COUNT and counts.max() >= MIN_SHARED_KEY_FRACTION * key_count:
            return compute_overlap_fraction(*ranges)
    return None


class BoundaryObjects(NamedTuple):
    """The objects in the first or the last labelled frame of a recording, traced into the recording."""

    corners: FloatArray
    steps: FloatArray  # the mean change of the corners in each labelled frame, towards the boundary
    tolerances_px: FloatArray

    @classmethod
    def from_truth(cls, objects: Boxes, labelled_frames: IntArray) -> "BoundaryObjects":
        """Follow each box to the nearest one in each of `labelled_frames`, which start at the boundary."""
        traces = [objects.select_frame(int(labelled_frames[0])).corners[:MAX_TRACED_BOX_COUNT]]
        for frame_index in labelled_frames[1:TRACED_FRAME_COUNT].tolist():
            corners = objects.select_frame(frame_index).corners
            if not (len(corners) and len(traces[0])):
                break
            traces.append(corners[_compute_distances(traces[-1], corners).argmin(axis=1)])
        if len(traces) < 3:
            return cls(np.zeros((0, 4)), np.zeros((0, 4)), np.zeros(0))
        steps = -np.diff(traces, axis=0)
        deviations_px = np.abs(steps - steps.mean(axis=0)).max(axis=(0, 2))
        corners = traces[0].copy()  # a view would keep all of the recording's boxes in memory
        return cls(corners, steps.mean(axis=0), MIN_TOLERANCE_PX + NOISE_FACTOR * deviations_px)


def iter_continued_label_links(starts: Sequence[BoundaryObjects], ends: Sequence[BoundaryObjects]) -> Iterator[Link]:
    """Link each recording to one that starts with its last objects, at the positions to which they were moving."""
    queries = [(end.corners + end.steps)[np.argsort(end.tolerances_px)[:MAX_QUERY_BOX_COUNT]] for end in ends]
    targets = [start.corners for start in starts]
    query_owners, target_owners = (np.repeat(np.arange(len(ends)), list(map(len, rows))) for rows in (queries, targets))
    rows, neighbours = find_neighbours(np.concatenate(queries), np.concatenate(targets), MAX_CANDIDATE_COUNT)
    for earlier, later in sorted(
        set(zip(query_owners[rows].tolist(), target_owners[neighbours].tolist(), strict=True))
    ):
        if earlier != later and _is_continuous(ends[earlier], starts[later]):
            yield Link(earlier, later, Reason.CONTINUED_LABELS)


def _is_continuous(end: BoundaryObjects, start: BoundaryObjects) -> bool:
    """Return whether at least half of the objects continue, of which one moves: a parked object is background."""
    for step_count in range(MAX_GAP_STEP_COUNT + 1):
        distances_px = _compute_distances(end.corners + step_count * end.steps, start.corners)
        nearest = distances_px.argmin(axis=1)
        low_px, high_px = np.sort((end.tolerances_px, start.tolerances_px[nearest]), axis=0)
        tolerances_px = np.minimum(high_px, MAX_TOLERANCE_RATIO * low_px)
        sizes_px = (end.corners[:, 2:] - end.corners[:, :2]).min(axis=1)
        is_continued: BoolArray = distances_px.min(axis=1) <= np.minimum(tolerances_px, sizes_px / 2)
        is_continued &= np.abs(end.steps + start.steps[nearest]).max(axis=1) <= tolerances_px
        displacements_px = TRACED_FRAME_COUNT * np.abs(end.steps - start.steps[nearest]).max(axis=1)
        has_motion = (is_continued & (displacements_px > MIN_MOTION_RATIO * tolerances_px)).any()
        if has_motion and 2 * is_continued.sum() >= max(len(end.corners), len(start.corners)):
            return True
    return False


def _compute_distances(first: FloatArray, second: FloatArray) -> FloatArray:
    """Return the largest difference of a coordinate, for each pair of boxes."""
    return np.asarray(np.abs(first[:, None] - second).max(axis=2))
