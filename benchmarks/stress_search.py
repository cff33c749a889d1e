"""Compare the search for breaking points with an 11-point grid per perturbation, with YOLOX-Nano on real video.

Usage: SYSUQ_DATA=... python -m benchmarks.stress_search
"""

import os
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np

from sysuq_ros import evaluate
from sysuq_ros.evaluation.stress_search import get_identity_amount
from sysuq_ros.inference.onnx_model import ImageRunner
from sysuq_ros.perturbations.registry import BUILTIN_PERTURBATIONS

MAX_MISS_RATE = 0.6  # of the naive tracker, pooled over the recordings
GRID_SAMPLE_COUNT = 11


def run_search(options):
    """Return the results of the search, and the number of images that it ran the model on."""
    calls = []
    run = ImageRunner.run

    def run_and_count(self, image):  # a Mock would retain every image
        calls.append(None)
        return run(self, image)

    with patch.object(ImageRunner, "run", run_and_count):
        return evaluate(**options, perturbation="all"), len(calls)


def main(cache_directory):
    data_directory = Path(os.environ["SYSUQ_DATA"])
    options = {
        "recordings": sorted((data_directory / "footage/labelled").iterdir()),
        "model": data_directory / "models/yolox_nano_416x256.onnx",
        "class_map": {"person": "pedestrian"},
        "end": 8,
        "designs": ["naive"],
        "require": [f"miss_rate<{MAX_MISS_RATE}"],
        "cache": {"folder": cache_directory},
    }
    search, search_inference_count = run_search(options)
    frame_count = sum(recording.frames for recording in search.recordings)
    grid_inference_count = GRID_SAMPLE_COUNT * len(BUILTIN_PERTURBATIONS) * frame_count
    fraction = search_inference_count / grid_inference_count
    print(f"The search took {fraction:.3f} of the grids' {grid_inference_count:,} inferences.")
    object_counts = [recording.objects for recording in search.recordings]
    print("| Perturbation | Search | Grid | Distance, grid steps |\n|---|--:|--:|--:|")
    for name, point in search.stress.items():
        grid = evaluate(**options, robustness={"perturbation": name})
        amounts = np.ravel(grid.sweep.points)
        miss_rates = np.average(grid.robustness["naive"]["miss_rate"].by_recording, axis=0, weights=object_counts)
        identity_amount = get_identity_amount(BUILTIN_PERTURBATIONS[name])
        failing_amounts = amounts[miss_rates >= MAX_MISS_RATE]
        grid_cell, distance_cell = "out of range", ""
        if len(failing_amounts):
            grid_cell = grid_amount = failing_amounts[np.abs(failing_amounts - identity_amount).argmin()]
            if point.breaks_at is not None:
                distance_cell = f"{abs(point.breaks_at - grid_amount) / np.diff(amounts).max():.1f}"
        print(f"| {name} | {point.breaks_at} | {grid_cell} | {distance_cell} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(temporary_directory)
