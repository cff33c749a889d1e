"""Measure sparse labels and the check for misread labels, on fully labelled recordings with recorded detections.

python -m benchmarks.sparse_labels RECORDING...
"""

import sys
from collections import Counter
from dataclasses import replace

import numpy as np

from sysuq_ros.core.errors import InputError
from sysuq_ros.datasets.dataset import Dataset
from sysuq_ros.datasets.sanity_checks import SanityChecker
from sysuq_ros.datasets.settings import DatasetSettings
from sysuq_ros.datasets.summaries import LabelSummary
from sysuq_ros.evaluation.recording_matches import match_boxes
from sysuq_ros.metrics.detection import DetectionCounts, estimate_precision, estimate_recall
from sysuq_ros.metrics.matching import IGNORED
from sysuq_ros.recordings.frame_export import select_budget_frames

STUDY_COUNT = 1000
BUDGET = 240
DENSE_STRIDE = 5
MAX_RECALL_ERROR = 0.05


def count_by_frame(recording):
    """Return the fields of DetectionCounts for each frame."""
    matches = match_boxes(recording, recording.detections, 0.5)
    objects, detections = matches.objects.frame, matches.detections.frame
    rows = (
        objects,
        objects[matches.is_recalled],
        detections[matches.matched_ids != IGNORED],
        detections[matches.matched_ids >= 0],
        objects,
    )
    return np.column_stack([np.bincount(frames, minlength=len(recording.stamps_ns)) for frames in rows])


def select_budget_counts(counts, budget):
    stamps = {str(index): np.arange(len(rows)) for index, rows in enumerate(counts)}
    return [rows[frames] for rows, frames in zip(counts, select_budget_frames(stamps, budget).values(), strict=True)]


def report_errors(counts, rng):
    """Print the RMSE of recall on these recordings, for a budget and for as many dense labels."""
    truth_count, recalled_count = np.concatenate(counts).sum(axis=0)[:2]
    errors = []
    for _ in range(STUDY_COUNT):
        shuffled = [counts[index] for index in rng.permutation(len(counts))]
        dense = np.concatenate([rows[::DENSE_STRIDE] for rows in shuffled])[:BUDGET]
        totals = np.array([np.concatenate(select_budget_counts(shuffled, BUDGET)).sum(axis=0), dense.sum(axis=0)])
        errors.append(totals[:, 1] / totals[:, 0] - recalled_count / truth_count)
    budget_rmse, dense_rmse = np.sqrt(np.mean(np.square(errors), axis=0))
    print(f"RMSE of recall from {BUDGET} frames: {budget_rmse:.3f} by budget, {dense_rmse:.3f} from a few recordings")


def report_coverage(counts, rng):
    """Print how often a 95% bound from two frames of each recording is on the wrong side of the pooled value."""
    total = np.concatenate(counts).sum(axis=0)
    for recording_count in (5, 12, 40):
        error_counts = Counter()
        for _ in range(STUDY_COUNT):
            study = [counts[index] for index in rng.integers(len(counts), size=recording_count)]
            units = [
                DetectionCounts(*rows[:, :4].sum(axis=0), rows[:, 4].max())
                for rows in select_budget_counts(study, 2 * recording_count)
            ]
            for name, estimate, expected in (
                ("recall", estimate_recall, total[1] / total[0]),
                ("precision", estimate_precision, total[3] / total[2]),
            ):
                lower, upper = estimate(units).compute_bounds(0.05)
                error_counts.update({f"{name} lower": int(lower > expected), f"{name} upper": int(upper < expected)})
        print(
            f"{recording_count} recordings:",
            *(f"{name} {count / STUDY_COUNT:.1%}," for name, count in error_counts.items()),
        )


def corrupt_truth(recording, stride=1, offset=0, scale=1.0):
    """Return `recording` with the labels of frame `offset + k * stride` on frame k, and no others."""
    indices, remainders = np.divmod(np.arange(len(recording.stamps_ns)) - offset, stride)
    frame_map = np.where((remainders == 0) & recording.labelled_mask, indices, -1).clip(-1)
    truth = recording.truth.remap_frames(frame_map)
    labelled_mask = np.isin(np.arange(len(frame_map)), frame_map)
    return replace(recording, truth=replace(truth, corners=truth.corners * scale), labelled_mask=labelled_mask)


def report_misreads(dataset, recordings):
    """Print how many recordings, each checked alone, are rejected under each corruption of their labels."""
    class_mapping = dataset.build_class_mapping(dataset.detector_classes)

    def compute_recall(recording):
        return match_boxes(recording, recording.detections, 0.5).is_recalled.mean()

    for corruption in ({}, {"offset": 1}, {"offset": 30}, {"stride": 6}, {"scale": 0.9}, {"scale": 2}):
        outcomes = Counter()
        for recording in recordings:
            corrupted = corrupt_truth(recording, **corruption)
            if not corrupted.truth:
                continue
            summary = LabelSummary.from_truth(corrupted.truth)
            checker = SanityChecker(class_mapping, [summary], has_model=False)
            checker.check_recording(corrupted, summary, np.zeros_like(corrupted.labelled_mask))
            try:
                checker.collect_warnings(should_raise=True)
            except InputError as error:
                outcomes["named" if "clearly better" in str(error) else "no match"] += 1
            else:
                is_close = abs(compute_recall(corrupted) - compute_recall(recording)) <= MAX_RECALL_ERROR
                outcomes["same recall" if is_close else "wrong recall"] += 1
        print(corruption or "correct labels", dict(outcomes))


def main():
    dataset = Dataset.open(DatasetSettings(recordings=sys.argv[1:]))
    recordings = list(dataset.iter_recordings())
    report_misreads(dataset, recordings)
    counts = list(map(count_by_frame, recordings))
    rng = np.random.default_rng(0)
    report_errors(counts, rng)
    report_coverage(counts, rng)


if __name__ == "__main__":
    main()
