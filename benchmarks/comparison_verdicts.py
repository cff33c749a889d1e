"""Measure how often `compare` gives a wrong verdict, in studies drawn from real clips.

The 81 airborne clips that the detector was not trained on are the population. A study draws clips with replacement, and
each draw is an independent recording. Both sides come from the detector's real output, changed as CHANGES lists.

A margin at the true loss makes either verdict wrong. For a pass, that is the greatest loss over all classes together,
since no class of such a study need be judged. For a failure, it is the greatest loss in any gated metric. With ample
room, the margin is ROOM above that loss, or a third of it.

Each MOT17 sequence is then a study of its own, with simulated misses whose true difference is the margin.

Usage: SYSUQ_DATA=... python -m benchmarks.comparison_verdicts [STUDY_COUNT]
"""

import os
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.airborne import get_model_path, list_held_out_clips
from sysuq_ros.datasets.dataset import load_tracking_dataset
from sysuq_ros.evaluation.comparison_differences import PairedMetric, build_differences
from sysuq_ros.evaluation.comparison_gate import DEFAULT_GATE_METRICS, Gate
from sysuq_ros.evaluation.comparison_lone_group import LoneGroup
from sysuq_ros.evaluation.comparison_metrics import ScoredUnit, count_shared_boxes, iter_paired_metrics
from sysuq_ros.evaluation.cross_validation import TrackerSchedule
from sysuq_ros.evaluation.detector_results import compute_detector_statistics
from sysuq_ros.evaluation.metric_registry import compute_metric_inputs
from sysuq_ros.evaluation.recording_matches import match_boxes
from sysuq_ros.evaluation.settings import EvaluationSettings
from sysuq_ros.metrics.confidence_intervals import MetricEstimate, combine_verdicts
from sysuq_ros.metrics.detection import DetectionMatches
from sysuq_ros.tracking.tracker import Tracker

CLIP_COUNTS = (5, 12, 40)
SIGNIFICANCE_LEVEL = 0.05
ROOM = 0.2
GATE = Gate(DEFAULT_GATE_METRICS)


def drop_boxes(boxes, rng):
    """Drop each box with a probability that is drawn for the clip, and is 0.1 on average."""
    return boxes[rng.random(len(boxes)) > rng.beta(1, 9)]


def add_box_noise(boxes, rng):
    sizes = boxes.corners[:, 2:] - boxes.corners[:, :2]
    return replace(boxes, corners=boxes.corners + np.tile(sizes * rng.normal(0, 0.08, sizes.shape), 2))


# Each returns the old and the new detections.
CHANGES = {
    "cut-off raised to 0.3": lambda boxes, rng: (boxes, boxes[boxes.score >= 0.3]),
    "cut-off raised to 0.5": lambda boxes, rng: (boxes, boxes[boxes.score >= 0.5]),
    "cut-off lowered from 0.4": lambda boxes, rng: (boxes[boxes.score >= 0.4], boxes),
    "simulated misses": lambda boxes, rng: (boxes, drop_boxes(boxes, rng)),
    "simulated box noise": lambda boxes, rng: (boxes, add_box_noise(boxes, rng)),
}


def score_side(recording, detections, settings):
    matches = match_boxes(recording, detections, settings.match_iou)
    statistics = compute_detector_statistics(recording, matches, settings.specification, None)
    tracks = TrackerSchedule([Tracker("naive")], [0]).get_confirmed_boxes(detections, recording)
    return compute_metric_inputs(recording, tracks, settings.match_iou, statistics), matches


def load_units(settings):
    """Return the scored clips under each of CHANGES."""
    rng = np.random.default_rng(0)
    units = {name: [] for name in CHANGES}
    for recording in load_tracking_dataset(settings).iter_recordings():
        for name, change in CHANGES.items():
            sides = (score_side(recording, boxes, settings) for boxes in change(recording.detections, rng))
            inputs, matches = zip(*sides, strict=True)
            units[name].append(ScoredUnit(*inputs, count_shared_boxes(*matches, len(recording.stamps_ns))))
    return units


def list_metrics(units):
    metrics = list(iter_paired_metrics(units, GATE, threshold=0, gated_only=True))
    for metric in metrics:  # the bounds are the same at every margin
        vars(metric)["compute_gate_bounds"] = cache(metric.compute_gate_bounds)
    return metrics


def compute_verdict(metrics, margin):
    differences = build_differences(metrics, GATE, margin, SIGNIFICANCE_LEVEL)
    return combine_verdicts(difference.verdict for difference in differences if difference.verdict)


def compute_margins(units):
    """Return the margins for a wrong pass, a wrong failure, a right pass and a right failure."""
    losses = {
        metric.name: (-metric.difference.value, metric.group)
        for metric in list_metrics(units)
        if metric.difference.value is not None
    }
    overall_loss = max(loss for loss, group in losses.values() if group != "class")
    max_loss = max(loss for loss, _ in losses.values())
    return overall_loss, max_loss, max_loss + ROOM, overall_loss / 3


def measure_rates(units, margins, studies):
    """Return the rate of the verdict that goes with each of `margins`."""
    verdicts = []
    for study in studies:
        metrics = list_metrics([units[index] for index in study])
        verdicts.append([compute_verdict(metrics, margin) for margin in margins])
    return (np.array(verdicts) == ["holds", "fails", "holds", "fails"]).mean(axis=0)


def print_rates(units_by_change, study_count):
    print("change, clips: wrong pass, wrong fail at the limit; right pass, right fail with ample room")
    for name, units in units_by_change.items():
        margins = compute_margins(units)
        print(f"{name}: margins {np.round(margins, 3).tolist()}")
        for clip_count in CLIP_COUNTS:
            studies = np.random.default_rng(clip_count).integers(len(units), size=(study_count, clip_count))
            rates = measure_rates(units, margins, studies)
            print(f"{name}, {clip_count}: {', '.join(f'{rate:.1%}' for rate in rates)}", flush=True)


def measure_lone_sequence(recording, cluster_keys, study_count):
    """Return the rates of passes, of failures and of identical outputs, which pass by definition.

    Each side misses whole clusters: 5% of them, and another 6%.
    """
    is_object = ~recording.truth.get_reserved_mask()
    objects, cluster_keys = recording.truth[is_object], cluster_keys[is_object]
    rng = np.random.default_rng(0)
    outcomes = []
    for _ in range(study_count):
        draws = rng.random(cluster_keys.max() + 1)[cluster_keys]
        masks = draws >= 0.05, (draws < 0.05) | (draws >= 0.11)
        matches = tuple(DetectionMatches(objects, mask, objects[mask], objects.id[mask]) for mask in masks)
        lone_group = LoneGroup()
        lone_group.add_recording(matches, recording.times_s)
        estimates = (MetricEstimate.from_ratio([mask.sum()], [len(mask)]) for mask in masks)
        metrics = lone_group.attach_bounds([PairedMetric("recall", None, "Recall", "detector", *estimates)])
        is_identical = np.array_equal(*masks)
        (row,) = build_differences(metrics, Gate(("recall",)), 0.01, SIGNIFICANCE_LEVEL, is_identical)
        outcomes.append((row.verdict == "holds", row.verdict == "fails", is_identical))
    return np.mean(outcomes, axis=0)


def print_lone_sequence_rates(sequences, study_count):
    print("sequence, cluster: pass, fail at the limit; identical outputs")
    for recording in load_tracking_dataset(EvaluationSettings(recordings=sequences)).iter_recordings():
        truth = recording.truth
        for name, keys in {"object": truth.id, "second": recording.times_s[truth.frame].astype(int)}.items():
            rates = measure_lone_sequence(recording, keys, study_count)
            print(f"{recording.name}, {name}: {', '.join(f'{rate:.1%}' for rate in rates)}", flush=True)


def main(study_count=1000):
    settings = EvaluationSettings(recordings=list_held_out_clips(), detector={"model": get_model_path()})
    print_rates(load_units(settings), study_count)
    print_lone_sequence_rates(sorted(Path(os.environ["SYSUQ_DATA"], "tracking/MOT17").iterdir()), study_count)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
