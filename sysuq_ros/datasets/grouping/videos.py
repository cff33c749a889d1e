"""Link videos that share frames or continue one another. A video is given as its image samples.

A shared background links nothing: each test compares the difference between two videos with the motion within them.
Distances are in grey levels.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from sysuq_ros.core.arrays import FloatArray, IntArray
from sysuq_ros.datasets.grouping.links import Link, Reason, compute_overlap_fraction, find_neighbours
from sysuq_ros.recordings.signatures import END_FRAME_COUNT, Records

SEARCH_DIMENSION_COUNT = 12  # of a descriptor, in the k-d tree
MAX_CANDIDATE_COUNT = 4  # other videos that are verified, for each video
MAX_OFFSET_COUNT = 3  # alignments that are verified, for each candidate

CODEC_NOISE = 0.5  # the distance that lossy encoding may add
MAX_COPY_DISTANCE = 6.0
MAX_CONTRAST_RATIO = 0.15  # of the distance between a frame and its copy, to the frame's contrast
MIN_SHARED_FRAME_COUNT = 3
MAX_RESIDUAL_RATIO = 0.5  # of the varying difference between two aligned videos, to their motion
MAX_CHANCE_PROBABILITY = 1e-5  # that one alignment of unrelated videos passes

STEP_FRAME_COUNT = 3
MAX_STEP_RATIO = 1.5  # of the distance across a cut, to that over the STEP_FRAME_COUNT frames beside it
MAX_CUT_RATIO = 0.7  # of the distance across a cut, to that from the farthest of the END_FRAME_COUNT nearest frames
MIN_EARLY_CHANGE = 0.1  # the fraction of that farthest distance that STEP_FRAME_COUNT frames must reach


def get_descriptors(samples: Records) -> FloatArray:
    return np.asarray(samples["descriptor"], np.float64)


def compute_rms(descriptors: FloatArray) -> FloatArray:
    """Return the root mean square of each row: a contrast, or of a difference a distance."""
    return np.asarray(np.sqrt((descriptors**2).mean(axis=-1)))


def iter_shared_video_links(videos: Sequence[Records]) -> Iterator[Link]:
    """Link the `videos` that share frames. The time is O(n log² n) in the number of samples."""
    indices = np.flatnonzero(list(map(len, videos)))
    ends = [np.concatenate((video[:END_FRAME_COUNT], video[END_FRAME_COUNT:][-END_FRAME_COUNT:])) for video in videos]
    scores: dict[int, dict[int, float]] = defaultdict(dict)
    # Two indices differ in some bit, so one of these searches finds a frame's nearest neighbour in another video.
    for bit in range(max(len(indices) - 1, 0).bit_length()):
        has_bit = (np.arange(len(indices)) >> bit & 1).astype(bool)
        for is_query in (has_bit, ~has_bit):
            queries, targets = indices[is_query].tolist(), indices[~is_query].tolist()
            candidates = _score_candidates([ends[index] for index in queries], [videos[index] for index in targets])
            for query, target, score in candidates:
                query_scores = scores[queries[query]]
                query_scores[targets[target]] = max(query_scores.get(targets[target], 0.0), score)
    for index, query_scores in scores.items():
        for other in sorted(query_scores, key=query_scores.__getitem__)[-MAX_CANDIDATE_COUNT:]:
            if (shift_s := _find_time_shift(ends[index], videos[other])) is not None:
                ranges = (
                    (videos[index]["time_s"][[0, -1]] + shift_s).tolist(),
                    videos[other]["time_s"][[0, -1]].tolist(),
                )
                yield Link(index, other, Reason.SHARED_IMAGES, compute_overlap_fraction(*ranges))


def find_matching_videos(references: Sequence[Records], videos: Sequence[Records]) -> set[int]:
    """Return the indices of the `videos` that share frames with any of `references`."""
    return {
        target
        for query, target, _ in _score_candidates(references, videos)
        if _find_time_shift(references[query], videos[target]) is not None
    }


def _score_candidates(queries: Sequence[Records], targets: Sequence[Records]) -> Iterator[tuple[int, int, float]]:
    """Yield (query, target, score) for the targets that hold the nearest neighbours of a query's frames.

    A frame counts by its distance from its video's mean, so that the empty frames of a fixed camera count little.
    """
    if not (sum(map(len, queries)) and sum(map(len, targets))):
        return
    points, target_points = (
        np.concatenate([video["descriptor"][:, :SEARCH_DIMENSION_COUNT] for video in videos]).astype(np.float64)
        for videos in (queries, targets)
    )
    target_indices = np.repeat(np.arange(len(targets)), list(map(len, targets)))
    rows, neighbours = find_neighbours(points, target_points, 1, MAX_COPY_DISTANCE * SEARCH_DIMENSION_COUNT**0.5)
    offsets = np.cumsum([0, *map(len, queries)])
    row_offsets = np.searchsorted(rows, offsets)
    for query in np.flatnonzero(np.diff(row_offsets)).tolist():
        selected = slice(row_offsets[query], row_offsets[query + 1])
        matched = points[rows[selected]]
        deviations = compute_rms(matched - points[offsets[query] : offsets[query + 1]].mean(axis=0))
        weights = deviations / (compute_rms(matched - target_points[neighbours[selected]]) + CODEC_NOISE)
        candidates, candidate_indices = np.unique(target_indices[neighbours[selected]], return_inverse=True)
        scores = np.bincount(candidate_indices, weights)
        for best in np.argsort(scores)[-MAX_CANDIDATE_COUNT:]:
            yield query, int(candidates[best]), float(scores[best])


def _find_time_shift(query: Records, video: Records) -> float | None:
    """Return the time in `video` minus that in `query` of the frames that they share, or None if there are none."""
    first, second = get_descriptors(query), get_descriptors(video)
    squared_distances = (first**2).sum(axis=1)[:, None] + (second**2).sum(axis=1) - 2 * first @ second.T
    squared_deviations = np.repeat(((first - first.mean(axis=0)) ** 2).sum(axis=1), len(second))
    dimension_count = _estimate_dimension_count(first)
    for offsets in _iter_pair_offsets(query, video):
        bins = (offsets - offsets.min()).ravel()
        costs = np.bincount(bins, squared_distances.ravel()) / (np.bincount(bins, squared_deviations) + 1e-9)
        candidates = np.flatnonzero(np.bincount(bins) >= MIN_SHARED_FRAME_COUNT)
        for candidate in candidates[np.argsort(costs[candidates])[:MAX_OFFSET_COUNT]]:
            rows, columns = np.divmod(np.flatnonzero(bins == candidate), len(second))
            if _is_same_video(first[rows], second[columns], dimension_count):
                return float(video["time_s"][columns[0]] - query["time_s"][rows[0]])
    return None


def _iter_pair_offsets(query: Records, video: Records) -> Iterator[IntArray]:
    """Yield the offset of each pair of samples in frames, and if the frame rates differ, also in time."""
    yield video["frame"].astype(np.int64) - query["frame"][:, None]
    periods_s = [np.ptp(samples["time_s"]) / max(np.ptp(samples["frame"]), 1) for samples in (query, video)]
    if 0 < min(periods_s) < 0.99 * max(periods_s):
        periods = np.rint((video["time_s"] - query["time_s"][:, None]) / min(periods_s))
        yield np.unique(periods, return_inverse=True)[1].reshape(periods.shape)


def _estimate_dimension_count(descriptors: FloatArray) -> float:
    """Return the effective number of dimensions in which `descriptors` vary: 1 if only the exposure does."""
    deviations = descriptors - descriptors.mean(axis=0)
    gram = deviations @ deviations.T
    return max(float(np.trace(gram) ** 2 / ((gram**2).sum() + 1e-12)), 1.0)


def _is_same_video(first: FloatArray, second: FloatArray, dimension_count: float) -> bool:
    """Test aligned frames. Unrelated ones reach a ratio r with a probability of about r ** degrees of freedom."""
    max_ratio = min(MAX_RESIDUAL_RATIO, MAX_CHANCE_PROBABILITY ** (1 / ((len(first) - 1) * dimension_count)))
    difference = first - second
    max_distance = CODEC_NOISE + MAX_CONTRAST_RATIO * compute_rms(first.ravel())
    residual, motion = (np.sqrt(rows.var(axis=0).mean()) for rows in (difference, first))
    return bool(compute_rms(difference.ravel()) < max_distance and residual < max_ratio * motion)


def iter_continued_video_links(videos: Sequence[Records]) -> Iterator[Link]:
    """Link each of `videos` to one whose first frame follows its last."""
    indices = [index for index, video in enumerate(videos) if len(video) > STEP_FRAME_COUNT]
    if not indices:
        return
    last_frames, first_frames = (
        get_descriptors(np.concatenate([videos[index][[end]] for index in indices])) for end in (-1, 0)
    )
    for row, neighbour in zip(*find_neighbours(last_frames, first_frames, MAX_CANDIDATE_COUNT), strict=True):
        earlier, later = videos[indices[row]], videos[indices[neighbour]]
        if row != neighbour and _is_continuous(earlier[::-1], later):
            yield Link(indices[row], indices[neighbour], Reason.CONTINUED_VIDEO)


def is_scene_change(earlier: Records, later: Records) -> bool:
    """Return whether both videos have images, and the first of `later` cannot follow the last of `earlier`."""
    if min(len(earlier), len(later)) <= STEP_FRAME_COUNT:
        return False
    before, after = get_descriptors(earlier[::-1][:END_FRAME_COUNT]), get_descriptors(later[:END_FRAME_COUNT])
    max_change = max(compute_rms(side - side[0]).max() for side in (before, after))
    return bool(compute_rms(before[0] - after[0]) > MAX_COPY_DISTANCE + MAX_STEP_RATIO * max_change)


def _is_continuous(before_samples: Records, after_samples: Records) -> bool:
    """Test a cut, given the samples on both sides from the nearest on.

    The scene must be in motion at the cut, because the empty scene of a fixed camera ends and starts any two days.
    """
    before, after = get_descriptors(before_samples), get_descriptors(after_samples)
    cut = compute_rms(before[0] - after[0])
    step = max(compute_rms(side[: STEP_FRAME_COUNT + 1] - side[0]).max() for side in (before, after))
    if cut >= MAX_STEP_RATIO * step + CODEC_NOISE:
        return False
    for side, other_side in ((before, after), (after, before)):
        distances = compute_rms(side - other_side[0])
        max_distance = distances[:END_FRAME_COUNT].max()
        starts_moving = distances[STEP_FRAME_COUNT] ** 2 - cut**2 > (MIN_EARLY_CHANGE * max_distance) ** 2
        # The scene must not return to its state at the cut, as it does to the background.
        if not (starts_moving and cut < MAX_CUT_RATIO * distances[distances[:END_FRAME_COUNT].argmax() :].min()):
            return False
    return True
