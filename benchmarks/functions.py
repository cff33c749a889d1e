"""Time each public function on a small and a large generated input, after compilation.

Usage: python -m benchmarks.functions
"""

import tempfile
import timeit
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.peers.inputs import render_runway_image, simulate_classifier_outputs, simulate_crowd
from benchmarks.peers.timing import format_duration
from sysuq_ros import (
    Detector,
    Monitor,
    PredictionSets,
    Tracker,
    dece,
    normalised_entropy,
    perturbation,
    softmax,
    specification,
    sublevel_set,
)
from sysuq_ros.inference.settings import RUNWAY_MODEL
from sysuq_ros.perturbations.registry import BUILTIN_PERTURBATIONS

IMAGE_SIZES = ((640, 480), (3840, 2160))
SCORE_SHAPES = ((1000, 10), (50_000, 1000))
rng = np.random.default_rng(0)

# Each `prepare_*` function takes an input size last, and returns the call to time.


def prepare_tracking(object_count):
    boxes = simulate_crowd(object_count, 10)
    tracker = Tracker()

    def track_ten_frames():
        tracker.reset()
        for frame_index in range(10):
            detections = boxes.select_frame(frame_index)
            tracks = tracker.update(detections.corners, detections.score, frame_index / 30)
            _ = tracks.ids, tracks.boxes, tracks.existence, tracks.confirmed

    return track_ten_frames


def prepare_image_call(function, image_size):
    return partial(function, render_runway_image(image_size))


def prepare_monitor_update(image_size):
    images = [rng.integers(256, size=(*image_size[::-1], 3), dtype=np.uint8) for _ in range(2)]
    probabilities, labels = simulate_classifier_outputs(100, 10)
    monitor = Monitor.calibrate(probabilities, labels, images=images * 50)
    return lambda: monitor.update(probabilities[0], images[0])


def prepare_calibration(calibrate, shape):
    return partial(calibrate, *simulate_classifier_outputs(*shape))


def prepare_monitor_load(path, shape):
    Monitor.calibrate(*simulate_classifier_outputs(*shape)).save(path, overwrite=True)
    return partial(Monitor.load, path)


def prepare_score_call(function, shape):
    return partial(function, simulate_classifier_outputs(*shape)[0])


def prepare_dece(detection_count):
    scores = rng.random(detection_count)
    corners = rng.uniform(0, 500, (detection_count, 4)).cumsum(axis=1)
    return partial(dece, scores, rng.random(detection_count) < scores, corners)


def prepare_specification(row_count):
    cost, level = rng.random((2, row_count))
    return partial(specification, cost, level, group=np.arange(row_count) // 10, threshold=0.9, alpha=0.2)


def prepare_sublevel_set(size):
    axis_count, evaluation_count = size
    return partial(sublevel_set, lambda point: point @ point, [(-1, 1)] * axis_count, 0.5, evaluation_count)


def iter_cases(directory):
    """Yield the title, the unit of the input size, the two sizes, and the `prepare_*` function."""
    detector = Detector(RUNWAY_MODEL, threads=1)
    yield "Ten frames of `Tracker.update`, results read", "objects", (10, 5000), prepare_tracking
    yield "`Detector`, with the shipped model", "px", IMAGE_SIZES, partial(prepare_image_call, detector)
    for name in BUILTIN_PERTURBATIONS:
        yield f"`perturbation`: {name}", "px", IMAGE_SIZES, partial(prepare_image_call, perturbation(name, severity=3))
    yield "`Monitor.update` with an image", "px", IMAGE_SIZES, prepare_monitor_update
    for calibrate in (Monitor.calibrate, PredictionSets.calibrate):
        yield f"`{calibrate.__qualname__}`", "scores", SCORE_SHAPES, partial(prepare_calibration, calibrate)
    yield "`Monitor.load`", "scores", SCORE_SHAPES, partial(prepare_monitor_load, directory / "calibration.json")
    for function in (softmax, normalised_entropy):
        yield f"`{function.__name__}`", "scores", SCORE_SHAPES, partial(prepare_score_call, function)
    yield "`dece` with boxes", "detections", (100, 1_000_000), prepare_dece
    yield "`specification` with groups", "rows", (100, 1_000_000), prepare_specification
    yield "`sublevel_set`", "axes x evaluations", ((2, 35), (4, 200)), prepare_sublevel_set


def main():
    print("| Call | Sizes | Small | Large |\n|---|---|--:|--:|")
    with tempfile.TemporaryDirectory() as directory:
        for title, unit, sizes, prepare in iter_cases(Path(directory)):
            durations = (format_duration(min(timeit.repeat(prepare(size), number=1, repeat=3))) for size in sizes)
            size_text = " / ".join(" x ".join(f"{value:,}" for value in np.ravel(size)) for size in sizes)
            print(f"| {title} | {size_text} {unit} |", " | ".join(durations), "|", flush=True)


if __name__ == "__main__":
    main()
