"""Where the detector fails on one recording: sums for the slices and the score map, and its worst errors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from math import ceil
from typing import NamedTuple

import numpy as np

from sysuq_ros.core.boxes import Boxes
from sysuq_ros.core.numerics import index_unique_values
from sysuq_ros.evaluation.confusion import ConfusionMatrix
from sysuq_ros.evaluation.examples import (
    ErrorExample,
    ExampleCandidate,
    extract_examples,
    find_overlapping_box,
    iter_distinct_boxes,
    select_top_candidates,
)
from sysuq_ros.evaluation.slices import SliceSums, compute_slice_sums
from sysuq_ros.metrics.detection import DetectionMatches
from sysuq_ros.metrics.matching import FALSE_POSITIVE, IGNORED, find_overlapping_pairs
from sysuq_ros.metrics.score_map_fitting import ScoreHistogram
from sysuq_ros.recordings.recording import RecordingMetadata

NEAR_MISS_IOU = 0.1
NEAR_MISS_PENALTY = 2  # on the score; it ranks a badly placed box below every box that overlaps no object
MAX_EXAMPLE_COUNT = 12  # of false negatives, and of false positives
MAX_EXAMPLES_PER_RECORDING = 3  # exceeded only if there are too few recordings to reach MAX_EXAMPLE_COUNT


class _RankedBox(NamedTuple):
    weight: float
    box: Boxes  # one row
    description: str


@dataclass(frozen=True)
class ErrorAnalysis:
    slice_sums: SliceSums
    half_histograms: tuple[ScoreHistogram, ScoreHistogram]  # two folds for the score map, if this is the only recording
    false_negatives: list[ExampleCandidate]
    false_positives: list[ExampleCandidate]
    confusion: ConfusionMatrix


def analyse_errors(
    matches: DetectionMatches,
    metadata: RecordingMetadata,
    tags: Sequence[str],
    recording_count: int,
    min_iou: float,
) -> ErrorAnalysis:
    """Analyse one of `recording_count` recordings. The result holds none of its boxes but the examples."""
    detections = matches.detections
    evaluated_rows = np.flatnonzero(matches.matched_ids != IGNORED)
    middle_row = int(evaluated_rows[len(evaluated_rows) // 2]) if len(evaluated_rows) else 0
    first_half, second_half = (
        ScoreHistogram.from_detections(detections[rows], matches.matched_ids[rows])
        for rows in (slice(middle_row), slice(middle_row, None))
    )
    max_count = max(MAX_EXAMPLES_PER_RECORDING, ceil(MAX_EXAMPLE_COUNT / recording_count))
    false_negatives = [
        ExampleCandidate.from_box(
            weight, metadata, box, [("truth", box.corners), ("detection", find_overlapping_box(detections, box))], text
        )
        for weight, box, text in islice(_rank_false_negatives(matches, metadata), max_count)
    ]
    objects = matches.objects
    false_positives = [
        ExampleCandidate.from_box(
            weight, metadata, box, [("truth", find_overlapping_box(objects, box)), ("detection", box.corners)], text
        )
        for weight, box, text in islice(_rank_false_positives(matches, metadata), max_count)
    ]
    slice_sums = compute_slice_sums(matches, metadata, tags)
    confusion = ConfusionMatrix.from_matches(matches, len(metadata.stamps_ns), min_iou)
    return ErrorAnalysis(slice_sums, (first_half, second_half), false_negatives, false_positives, confusion)


def extract_worst_errors(analyses: Sequence[ErrorAnalysis]) -> tuple[list[ErrorExample], list[ErrorExample]]:
    """Return the worst false negatives and false positives of all recordings, cropped from their images."""
    false_negatives = select_top_candidates(
        chain.from_iterable(analysis.false_negatives for analysis in analyses), MAX_EXAMPLE_COUNT
    )
    false_positives = select_top_candidates(
        chain.from_iterable(analysis.false_positives for analysis in analyses), MAX_EXAMPLE_COUNT
    )
    examples = extract_examples([*false_negatives, *false_positives])  # one pass over each recording
    return examples[: len(false_negatives)], examples[len(false_negatives) :]


def _rank_false_negatives(matches: DetectionMatches, metadata: RecordingMetadata) -> Iterator[_RankedBox]:
    """Yield objects by the number of frames in which they are missed or, without track ids, boxes by their size."""
    missed = matches.objects[~matches.is_recalled]
    sizes_px = missed.compute_sizes()
    if not metadata.is_trackable:
        for size_px, box in iter_distinct_boxes(replace(missed, score=sizes_px), metadata):
            yield _RankedBox(size_px, box, f"{size_px:.0f} px")
        return
    object_ids, object_indices = index_unique_values(matches.objects.id)
    frame_counts = np.bincount(object_indices, minlength=len(object_ids))
    miss_counts = np.bincount(object_indices[~matches.is_recalled], minlength=len(object_ids))
    for index in np.argsort(-miss_counts, kind="stable")[: np.count_nonzero(miss_counts)]:
        rows = np.flatnonzero(missed.id == object_ids[index])
        row = rows[len(rows) // 2]
        description = f"{sizes_px[row]:.0f} px, missed in {miss_counts[index]:,} of its {frame_counts[index]:,} frames"
        yield _RankedBox(float(miss_counts[index]), missed[np.array([row])], description)


def _rank_false_positives(matches: DetectionMatches, metadata: RecordingMetadata) -> Iterator[_RankedBox]:
    """Yield false positives by descending score, with those that overlap an object last."""
    false_positives = matches.detections[matches.matched_ids == FALSE_POSITIVE]
    overlaps = find_overlapping_pairs(false_positives, matches.objects, len(metadata.stamps_ns))
    is_near_miss = np.bincount(overlaps.first[overlaps.iou >= NEAR_MISS_IOU], minlength=len(false_positives)) > 0
    weights = false_positives.score - NEAR_MISS_PENALTY * is_near_miss
    for weight, box in iter_distinct_boxes(replace(false_positives, score=weights), metadata):
        if weight >= 0:
            yield _RankedBox(weight, box, f"score {weight:.2f}")
        else:
            yield _RankedBox(weight, box, f"score {weight + NEAR_MISS_PENALTY:.2f}, near a ground-truth box")
