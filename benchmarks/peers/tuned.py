"""Compare the tuned tracker with trackforge's ByteTrack, on the recordings that each tuning fold held out.

ByteTrack is tuned on the same folds. It gets the raw scores or our score map, and one of BYTETRACK_THRESHOLDS,
whichever has the best HOTA on the fold's training recordings.
"""

import os
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from unittest.mock import patch

import numpy as np
import trackforge

from benchmarks.airborne import get_model_path, list_held_out_clips
from benchmarks.peers.tracking import to_trackforge_detections
from sysuq_ros import tune
from sysuq_ros.api.settings import build_settings
from sysuq_ros.api.study_file import load_study
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.datasets.dataset import load_tracking_dataset
from sysuq_ros.evaluation.evidence import Evidence
from sysuq_ros.evaluation.metric_registry import MetricContext, MetricInputs, compute_metric_inputs, estimate_metric
from sysuq_ros.evaluation.settings import TuningSettings
from sysuq_ros.evaluation.tuning import assign_folds, select_sampled_indices
from sysuq_ros.evaluation.tuning_fit import TuningRecording
from sysuq_ros.metrics.score_map_fitting import ScoreHistogram, fit_score_map

BYTETRACK_THRESHOLDS = np.arange(0.2, 0.85, 0.1)
SEEDS = range(5)
SEARCH_OPTIONS = {"designs": ["naive"], "trials": 120}
METRIC_FORMATS = {"hota": ".3f", "idf1": ".3f", "mota": ".3f", "false_tracks_per_hour": ",.0f"}


def split_frames(boxes: Boxes, frame_count: int):
    """Return each frame's detections in trackforge's format."""
    rows = [
        (rectangle, score, label)
        for (rectangle, score, _), label in zip(to_trackforge_detections(boxes), boxes.label.tolist(), strict=True)
    ]
    offsets = boxes.get_frame_offsets(frame_count)
    return [rows[offsets[index] : offsets[index + 1]] for index in range(frame_count)]


def score_bytetrack(item: TuningRecording, frames, **settings) -> MetricInputs:
    tracker = trackforge.BYTETRACK(**settings)
    rows = np.array(
        [
            (frame_index, track_id, label, *rectangle)
            for frame_index, detections in enumerate(frames)
            for track_id, rectangle, _, label, *_ in tracker.update(detections)
        ]
    ).reshape(-1, 7)
    corners = np.hstack((rows[:, 3:5], rows[:, 3:5] + rows[:, 5:]))
    tracks = Boxes.from_columns(rows[:, 0], corners, 1, rows[:, 2], rows[:, 1], item.recording.detections.classes)
    return compute_metric_inputs(item.recording, tracks, item.settings.match_iou, None)


def score_thresholds(item: TuningRecording, detections: Boxes) -> list[MetricInputs]:
    frames = split_frames(detections, len(item.recording.stamps_ns))
    return [
        score_bytetrack(item, frames, track_thresh=threshold, det_thresh=threshold + 0.1)
        for threshold in BYTETRACK_THRESHOLDS
    ]


def compute_metrics(inputs: Sequence[MetricInputs]) -> dict[str, float]:
    return {name: estimate_metric(name, inputs, MetricContext(0)).value for name in METRIC_FORMATS}


def cross_validate_bytetrack(items: list[TuningRecording], folds: list[list[int]]) -> list[MetricInputs]:
    """Return each recording's result with the scores and the threshold that are best on the other folds."""
    histograms = [ScoreHistogram.from_detections(item.recording.detections, item.object_indices) for item in items]
    raw_results = [score_thresholds(item, item.recording.detections) for item in items]
    held_out_results = []
    for fold in folds:
        training_indices = [index for index in range(len(items)) if index not in fold]
        score_map = fit_score_map([histograms[index] for index in training_indices])
        mapped_results = [score_thresholds(item, score_map.apply(item.recording.detections)) for item in items]
        candidates = [
            [by_threshold[threshold_index] for by_threshold in results]
            for results, threshold_index in product((raw_results, mapped_results), range(len(BYTETRACK_THRESHOLDS)))
        ]
        scores = [compute_metrics([candidate[index] for index in training_indices])["hota"] for candidate in candidates]
        held_out_results += [candidates[np.argmax(scores)][index] for index in fold]
    return held_out_results


def print_row(title, tracker_name, runs: list[dict[str, float]]):
    """Print the mean of each metric over `runs`, and its range if there are several."""
    cells = []
    for name, spec in METRIC_FORMATS.items():
        values = [run[name] for run in runs]
        value_range = f" ({min(values):{spec}} to {max(values):{spec}})" if len(runs) > 1 else ""
        cells.append(f"{np.mean(values):{spec}}{value_range}")
    print("|", " | ".join([title, tracker_name, *cells]), "|", flush=True)


def print_bytetrack_rows(title, paths, **options):
    settings = build_settings(TuningSettings, load_study(paths), options)
    dataset = load_tracking_dataset(settings)
    items = [TuningRecording(recording, settings) for recording in dataset.iter_recordings()]
    group_indices = Evidence.from_dataset(dataset).get_fold_indices()
    folds = assign_folds(group_indices, select_sampled_indices(group_indices))
    default_results = [
        score_bytetrack(item, split_frames(item.recording.detections, len(item.recording.stamps_ns))) for item in items
    ]
    print_row(title, "ByteTrack, defaults", [compute_metrics(default_results)])
    print_row(title, "ByteTrack, tuned", [compute_metrics(cross_validate_bytetrack(items, folds))])


def print_tuned_rows(title, paths, **options):
    reports = []
    for seed in SEEDS:
        with patch("sysuq_ros.evaluation.tuning_search.SEED", seed):
            reports.append(tune(paths, **SEARCH_OPTIONS, **options))
    print_row(title, "Naive, untuned", [vars(reports[0].before)])
    print_row(title, "Tuned", [vars(report.after) for report in reports])


def main():
    if "SYSUQ_DATA" not in os.environ:
        print("Tuning is skipped: SYSUQ_DATA is not set.")
        return
    data_directory = Path(os.environ["SYSUQ_DATA"]).absolute()
    pedestrians = [
        path for name in ("footage/labelled", "tracking/MOT15") for path in sorted((data_directory / name).iterdir())
    ]
    yolox_options = {"model": data_directory / "models/yolox_nano_416x256.onnx", "class_map": {"person": "pedestrian"}}
    clips = list_held_out_clips()
    del clips[::3]  # the tracker and the search were developed on these
    print("\n| Detector | Tracker | HOTA | IDF1 | MOTA | False tracks per hour |")
    print("|---" * 6 + "|")
    for title, paths, options in (
        ("YOLOX-Nano", pedestrians, yolox_options),
        ("Airborne", clips, {"model": get_model_path()}),
    ):
        print_bytetrack_rows(title, paths, **options)
        print_tuned_rows(title, paths, **options)
