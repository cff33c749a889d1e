"""The `slices` section of results.json: the detector by class, size, region, truncation, recording, time and tag."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Literal, NamedTuple

import numpy as np

from sysuq_ros.core.arrays import FloatArray, IntArray
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.core.numerics import index_unique_values
from sysuq_ros.metrics.confidence_intervals import ClusterSums, compute_cluster_sums
from sysuq_ros.metrics.dece import SCORE_BIN_COUNT, bin_scores
from sysuq_ros.metrics.detection import DetectionMatches
from sysuq_ros.metrics.matching import IGNORED
from sysuq_ros.recordings.recording import RecordingMetadata

SIZE_EDGES_PX = (5, 8, 16, 32, 96)  # of the square root of the box area
SIZE_NAMES = (
    f"under {SIZE_EDGES_PX[0]} px",
    *(f"{low} to {high} px" for low, high in pairwise(SIZE_EDGES_PX)),
    f"{SIZE_EDGES_PX[-1]} px and over",
)
REGION_NAMES = tuple(
    f"{row} {column}".replace("middle centre", "centre")
    for row, column in product(("top", "middle", "bottom"), ("left", "centre", "right"))
)
TRUNCATION_NAMES = ("not truncated", "truncated")
TRUNCATION_MARGIN_PX = 2.0  # a box this close to the image's edge, or beyond it, is truncated
MAX_SEGMENT_COUNT = 6  # per recording
MIN_SEGMENT_DURATION_S = 5.0
FALSE_POSITIVE_WINDOW_S = 10.0  # the false positives of one image region within this time form one cluster
MAX_WEAK_SLICE_COUNT = 8
MAX_WEAK_SLICES_PER_DIMENSION = 2  # for each metric

SliceMetric = Literal["recall", "precision"]


class SliceKey(NamedTuple):
    dimension: str
    name: str


class SliceStatistics(NamedTuple):
    """The additive sums of one slice."""

    recall_sums: FloatArray  # the fields of ClusterSums, over ground-truth boxes
    precision_sums: FloatArray  # the same over detections
    residual_sums: FloatArray  # true positives minus scores, in each score bin

    def merge(self, other: "SliceStatistics") -> "SliceStatistics":
        return SliceStatistics(*(left + right for left, right in zip(self, other, strict=True)))

    def get_cluster_sums(self, metric: SliceMetric) -> ClusterSums:
        return ClusterSums(*(self.recall_sums if metric == "recall" else self.precision_sums).tolist())


SliceSums = dict[SliceKey, SliceStatistics]


@dataclass(frozen=True)
class Slice:
    by: str  # the dimension
    name: str
    boxes: int  # ground-truth boxes
    recall: float | None
    detections: int
    false_positives: int
    precision: float | None
    dece: float | None


@dataclass(frozen=True)
class WeakSlice:
    """A slice on which a metric is below its overall value."""

    by: str
    name: str
    figure: SliceMetric
    measured: float
    overall: float
    bound: float  # the upper confidence bound, corrected for the number of slices
    boxes: int
    beyond_chance: bool  # whether the difference is statistically significant


@dataclass(frozen=True)
class Slices:
    all: list[Slice]
    weakest: list[WeakSlice]  # sorted by bound minus overall value


def compute_slice_sums(matches: DetectionMatches, metadata: RecordingMetadata, tags: Sequence[str]) -> SliceSums:
    """Return the statistics of each slice of one recording."""
    objects = matches.objects
    is_evaluated = matches.matched_ids != IGNORED
    detections = matches.detections[is_evaluated]
    matched_ids = matches.matched_ids[is_evaluated]
    image_sizes = metadata.get_image_sizes(objects)

    if metadata.is_image_dataset:  # the boxes of one image share its lighting and focus
        object_clusters, detection_clusters = objects.frame, detections.frame
    else:  # in a video, misses and false positives persist over frames
        object_clusters = index_unique_values(objects.id)[1]
        windows = (metadata.times_s // FALSE_POSITIVE_WINDOW_S).astype(np.int64)
        false_clusters = windows[detections.frame] * len(REGION_NAMES) + _get_region_indices(detections, image_sizes)
        detection_clusters = index_unique_values(np.where(matched_ids >= 0, 2 * matched_ids, 2 * false_clusters + 1))[1]
    (score_bins,) = bin_scores(detections.score)
    residuals = (matched_ids >= 0) - detections.score

    def sum_by_slice(names: Sequence[str], get_indices: Callable[[Boxes], IntArray]) -> dict[str, SliceStatistics]:
        """Sum the boxes by their index into `names`. A slice with an empty name is omitted."""
        slice_count = len(names)
        indices = get_indices(detections)
        recall_sums = compute_cluster_sums(matches.is_recalled, object_clusters, get_indices(objects), slice_count)
        precision_sums = compute_cluster_sums(matched_ids >= 0, detection_clusters, indices, slice_count)
        residual_sums = np.bincount(indices * SCORE_BIN_COUNT + score_bins, residuals, slice_count * SCORE_BIN_COUNT)
        rows = map(SliceStatistics, recall_sums, precision_sums, residual_sums.reshape(-1, SCORE_BIN_COUNT))
        return {name: statistics for name, statistics in zip(names, rows, strict=True) if name}

    # The image's right and bottom edges cannot be estimated from the boxes.
    known_sizes = image_sizes if metadata.get_image_size() else np.full(image_sizes.shape, np.inf)
    frame_segments, segment_names = _split_into_segments(metadata)
    total = sum_by_slice([metadata.name], lambda boxes: np.zeros(len(boxes), np.int64))
    by_dimension = {
        "class": sum_by_slice(["", *objects.classes], lambda boxes: boxes.label + 1),
        "size": sum_by_slice(SIZE_NAMES, lambda boxes: np.digitize(boxes.compute_sizes(), SIZE_EDGES_PX)),
        "place": sum_by_slice(REGION_NAMES, lambda boxes: _get_region_indices(boxes, image_sizes)),
        "truncation": sum_by_slice(TRUNCATION_NAMES, lambda boxes: _get_truncation_indices(boxes, known_sizes)),
        "recording": total,
        "time": sum_by_slice(segment_names, lambda boxes: frame_segments[boxes.frame]) if segment_names[1:] else {},
        "tag": dict.fromkeys(tags, total[metadata.name]),
    }
    return {
        SliceKey(dimension, name): statistics
        for dimension, slices in by_dimension.items()
        for name, statistics in slices.items()
    }


def _get_region_indices(boxes: Boxes, image_sizes: FloatArray) -> IntArray:
    """Return the cell of a 3 x 3 image grid that holds each box's centre, as an index into REGION_NAMES."""
    column, row = (
        (1.5 * (boxes.corners[:, axis] + boxes.corners[:, axis + 2]) / image_sizes[boxes.frame, axis])
        .clip(0, 2)
        .astype(np.int64)
        for axis in (0, 1)
    )
    return 3 * row + column


def _get_truncation_indices(boxes: Boxes, image_sizes: FloatArray) -> IntArray:
    """Return whether each box reaches the image's edge, as an index into TRUNCATION_NAMES."""
    is_truncated = np.zeros(len(boxes), bool)
    for axis in (0, 1):
        is_truncated |= boxes.corners[:, axis] <= TRUNCATION_MARGIN_PX
        is_truncated |= boxes.corners[:, axis + 2] >= image_sizes[boxes.frame, axis] - TRUNCATION_MARGIN_PX
    return is_truncated.astype(np.int64)


def _split_into_segments(metadata: RecordingMetadata) -> tuple[IntArray, list[str]]:
    """Split a recording into segments of equal duration. Return each frame's segment, and the segment names."""
    times_s = metadata.times_s
    segment_count = 1
    if not metadata.is_image_dataset:
        segment_count = int(np.clip((times_s[-1] - times_s[0]) // MIN_SEGMENT_DURATION_S, 1, MAX_SEGMENT_COUNT))
    edges_s = np.linspace(times_s[0], times_s[-1], segment_count + 1)
    names = [f"{metadata.name}, {start:.0f} to {end:.0f} s" for start, end in pairwise(edges_s)]
    return np.digitize(times_s, edges_s[1:-1]), names


def aggregate_slices(recording_sums: Iterable[SliceSums], significance_level: float) -> Slices:
    """Sum the slices over recordings, and return the non-empty ones, grouped by dimension, and the weakest."""
    totals: SliceSums = {}
    for sums in recording_sums:
        for key, statistics in sums.items():
            totals[key] = totals[key].merge(statistics) if key in totals else statistics
    keys_by_dimension = defaultdict(list)
    for key, statistics in totals.items():
        if statistics.get_cluster_sums("recall").sum_n or statistics.get_cluster_sums("precision").sum_n:
            keys_by_dimension[key.dimension].append(key)
    slices = {key: totals[key] for keys in keys_by_dimension.values() for key in keys}
    return Slices(
        all=[_build_slice(key, statistics) for key, statistics in slices.items()],
        weakest=_select_weakest(slices, significance_level),
    )


def _build_slice(key: SliceKey, statistics: SliceStatistics) -> Slice:
    recall = statistics.get_cluster_sums("recall")
    precision = statistics.get_cluster_sums("precision")
    return Slice(
        by=key.dimension,
        name=key.name,
        boxes=int(recall.sum_n),
        recall=recall.success_rate,
        detections=int(precision.sum_n),
        false_positives=int(precision.sum_n - precision.sum_y),
        precision=precision.success_rate,
        dece=float(np.abs(statistics.residual_sums).sum() / precision.sum_n) if precision.sum_n else None,
    )


def _select_weakest(slices: SliceSums, significance_level: float) -> list[WeakSlice]:
    corrected_level = significance_level / (2 * max(len(slices), 1))  # Bonferroni, over slices and both metrics
    candidates = [
        *_iter_weak_slices(slices, "recall", corrected_level),
        *_iter_weak_slices(slices, "precision", corrected_level),
    ]
    counts = Counter[tuple[str, str]]()
    selected = []
    for candidate in sorted(candidates, key=lambda candidate: candidate.bound - candidate.overall):
        counts[candidate.by, candidate.figure] += 1
        if counts[candidate.by, candidate.figure] <= MAX_WEAK_SLICES_PER_DIMENSION:
            selected.append(candidate)
    # Misses are the safety hazard, so the weakest recall slice is listed even if precision slices fill the list.
    weakest_recall = [candidate for candidate in selected if candidate.figure == "recall"][:1]
    return list(dict.fromkeys([*selected[: MAX_WEAK_SLICE_COUNT - 1], *weakest_recall]))


def _iter_weak_slices(
    slices: Mapping[SliceKey, SliceStatistics], metric: SliceMetric, significance_level: float
) -> Iterator[WeakSlice]:
    slice_sums = {key: statistics.get_cluster_sums(metric) for key, statistics in slices.items()}
    recording_sums = (sums for key, sums in slice_sums.items() if key.dimension == "recording")
    total = ClusterSums(*map(sum, zip(*recording_sums, strict=True)))
    overall_rate = total.success_rate
    for key, sums in slice_sums.items():
        rate = None if key == ("truncation", TRUNCATION_NAMES[0]) else sums.success_rate  # it is nearly all boxes
        if rate is not None and overall_rate is not None and rate < overall_rate - 1e-9:
            bound = sums.compute_upper_bound(total.compute_correlation(), significance_level)
            yield WeakSlice(*key, metric, rate, overall_rate, bound, int(sums.sum_n), bound < overall_rate)
