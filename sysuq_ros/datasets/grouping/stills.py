"""Link stills that are duplicates, or consecutive frames of one video."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from sysuq_ros.core.arrays import FloatArray, IntArray
from sysuq_ros.datasets.grouping.links import Link, Reason, find_neighbours, iter_equal_key_links
from sysuq_ros.datasets.grouping.videos import MAX_COPY_DISTANCE, SEARCH_DIMENSION_COUNT, compute_rms
from sysuq_ros.recordings.signatures import Thumbnails

MAX_CANDIDATE_COUNT = 8  # that are verified, for each still
MAX_CONTRAST_RATIO = 0.1  # of the distance between a still and its copy, to the still's contrast
MAX_PIXEL_DIFFERENCE = 8  # between the thumbnails of a still and its copy; a small object makes a larger one
VERIFICATION_BATCH_SIZE = 2048

MAX_STEP_CONTRAST_RATIO = 0.7  # of the distance between consecutive frames; unrelated images have about 1.4
FRAME_LAG = 3
MAX_LAG_RATIO = 0.8  # of the distance between consecutive frames, to that between frames FRAME_LAG apart


def iter_duplicate_links(thumbnails: Thumbnails, descriptors: FloatArray) -> Iterator[Link]:
    """Link each still to its copies, which may be re-encoded or resized."""
    is_distinct = np.ones(len(thumbnails), bool)
    for link in iter_equal_key_links((row.tobytes() for row in thumbnails), Reason.SHARED_IMAGES, 1.0):
        is_distinct[link.second] = False
        yield link
    indices = np.flatnonzero(is_distinct)
    pairs = indices[np.column_stack(_find_similar_pairs(descriptors[indices], descriptors[indices]))]
    pairs = np.unique(np.sort(pairs[pairs[:, 0] != pairs[:, 1]]), axis=0)
    for batch in np.array_split(pairs, len(pairs) // VERIFICATION_BATCH_SIZE + 1):
        difference = thumbnails[batch[:, 0]].astype(np.float32) - thumbnails[batch[:, 1]]
        is_copy = np.abs(difference - difference.mean(axis=1, keepdims=True)).max(axis=1) <= MAX_PIXEL_DIFFERENCE
        yield from (Link(first, second, Reason.SHARED_IMAGES, 1.0) for first, second in batch[is_copy].tolist())


def has_matching_still(references: FloatArray, descriptors: FloatArray) -> bool:
    """Return whether any of `descriptors` is that of a still in `references`, which have no thumbnails to verify.

    The match must therefore be far closer than the reference is to the other references, which share its background.
    """
    rows, neighbours = _find_similar_pairs(references, descriptors)
    for row, neighbour in zip(rows, neighbours, strict=True):
        nearest_other = np.delete(compute_rms(references - references[row]), row).min(initial=np.inf)
        if compute_rms(references[row] - descriptors[neighbour]) < MAX_CONTRAST_RATIO * nearest_other:
            return True
    return False


def _find_similar_pairs(queries: FloatArray, targets: FloatArray) -> tuple[IntArray, IntArray]:
    max_distance = MAX_COPY_DISTANCE * SEARCH_DIMENSION_COUNT**0.5 / 2
    rows, neighbours = find_neighbours(
        queries[:, :SEARCH_DIMENSION_COUNT], targets[:, :SEARCH_DIMENSION_COUNT], MAX_CANDIDATE_COUNT, max_distance
    )
    is_similar = np.zeros(len(rows), bool)
    for batch in np.array_split(np.arange(len(rows)), len(rows) // VERIFICATION_BATCH_SIZE + 1):
        first, second = queries[rows[batch]], targets[neighbours[batch]]
        is_similar[batch] = compute_rms(first - second) < MAX_CONTRAST_RATIO * compute_rms(first)
    return rows[is_similar], neighbours[is_similar]


def iter_sequence_links(descriptors: FloatArray) -> Iterator[Link]:
    """Link each run of similar consecutive stills that drifts, as a video does. Those of a fixed camera scatter."""
    steps = compute_rms(np.diff(descriptors, axis=0))
    scene_starts = np.flatnonzero(steps >= MAX_STEP_CONTRAST_RATIO * compute_rms(descriptors[1:])) + 1
    for start, end in pairwise([0, *scene_starts.tolist(), len(descriptors)]):
        if end - start > FRAME_LAG:
            lagged = compute_rms(descriptors[start + FRAME_LAG : end] - descriptors[start : end - FRAME_LAG])
            if steps[start : end - 1].mean() < MAX_LAG_RATIO * lagged.mean():
                yield from (Link(index - 1, index, Reason.CONTINUED_VIDEO) for index in range(start + 1, end))
