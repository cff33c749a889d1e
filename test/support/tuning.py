"""Simulated recordings for tuning, from an overconfident detector with some persistent false positives."""

from pathlib import Path

import numpy as np

from support.degradation import write_topics
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.core.progress import ignore_progress
from sysuq_ros.datasets.dataset import load_tracking_dataset
from sysuq_ros.evaluation.settings import TuningSettings
from sysuq_ros.evaluation.tuning_fit import Tuner, TuningRecording
from sysuq_ros.metrics.score_map_fitting import ScoreHistogram
from sysuq_ros.tracking.tracker import Tracker

FRAME_COUNT = 120
STAMPS_NS = (1 + np.arange(FRAME_COUNT)) * 100_000_000


def simulate_scene(rng):
    """Return one recording's ground truth and detections. The object count and the difficulty are random."""
    object_count = 3 + rng.poisson(8 * rng.lognormal(0, 0.4))
    difficulty = rng.beta(2, 8)
    frames, corners, ids, scores, is_detected = [], [], [], [], []
    for track_id in range(object_count + rng.poisson(10)):
        is_real = track_id < object_count
        steps = np.arange(rng.integers(20, 50) if is_real else min(rng.geometric(0.15), 49))
        top_left = rng.uniform(0, 1500, 2) + np.outer(steps, rng.normal(0, 2, 2))
        frames.append(rng.integers(FRAME_COUNT - 50) + steps)
        corners.append(np.hstack((top_left, top_left + np.array([40, 90]))))
        ids.append(np.full(len(steps), track_id))
        quality = rng.beta(8 * (1 - difficulty), 8 * difficulty) if is_real else rng.beta(2, 4)
        scores.append(np.clip(rng.normal(quality, 0.12, len(steps)), 0.01, 0.99) ** 0.5)
        is_detected.append(rng.random(len(steps)) < (quality if is_real else 0.8))
    frames, corners, ids, scores, is_detected = map(np.concatenate, (frames, corners, ids, scores, is_detected))
    boxes = Boxes.from_columns(frames, corners, 1.0, 0, ids, ["vehicle"])
    noisy_corners = corners + rng.normal(0, 1.5, corners.shape)
    detections = Boxes.from_columns(
        frames[is_detected], noisy_corners[is_detected], scores[is_detected], 0, classes=["vehicle"]
    )
    return boxes[boxes.id < object_count], detections


def write_recordings(directory, rng, recording_count, degrade=lambda detections: detections):
    """Write simulated bags into `directory`, with `degrade` applied to the detections, and return their paths."""
    Path(directory).mkdir(exist_ok=True)
    paths = []
    for index in range(recording_count):
        truth, detections = simulate_scene(rng)
        topics = {"ground_truth": truth, "detections": degrade(detections)}
        paths.append(write_topics(Path(directory, f"r{index:03d}"), STAMPS_NS, topics))
    return paths


def load_tuning_recordings(paths):
    settings = TuningSettings(recordings=paths)
    dataset = load_tracking_dataset(settings, ignore_progress)
    return [TuningRecording(recording, settings) for recording in dataset.iter_recordings()]


def fit_saved_tracker(paths, requirements=(), **options):
    """Return the tracker that `tune` would save under `requirements`, without its five cross-validation fits."""
    recordings = load_tuning_recordings(paths)
    histograms = [ScoreHistogram.from_detections(item.recording.detections, item.object_indices) for item in recordings]
    tuner = Tuner(TuningSettings(recordings=paths, **options), requirements, lambda: None)
    return Tracker(fitted=tuner.fit(recordings, histograms).tracker)
