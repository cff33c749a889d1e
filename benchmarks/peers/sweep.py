"""Compare an evaluation with a brightness sweep over 720p JPEG frames with the same number of bare network runs."""

from dataclasses import replace

import cv2
import numpy as np

from benchmarks.peers.detector import IMAGE_SIZE, make_network_workload, save_slow_detector
from benchmarks.peers.inputs import render_runway_image
from benchmarks.peers.timing import WRAPPER_TARGET_RATIO, BenchmarkRunner
from sysuq_ros.evaluation.evaluator import run_evaluation
from sysuq_ros.evaluation.results import EvaluationResults
from sysuq_ros.evaluation.settings import EvaluationSettings
from sysuq_ros.messages.images import LazyImage, encode_image_file
from sysuq_ros.recordings.bag_writer import encode_source_topics, write_bag
from sysuq_ros.recordings.source import ImageStream, Source
from sysuq_ros.simulation.camera import IMAGE_HEIGHT_PX, IMAGE_WIDTH_PX
from sysuq_ros.simulation.landings import FRAME_COUNT, LANDINGS
from sysuq_ros.simulation.recording import create_landing_source
from sysuq_ros.tracking.tracker_types import TRACKER_TYPES

LANDING_NAMES = ("haze_truck_crossing", "dusk_truck_stopped", "gusts_truck_crossing")
FRAME_INDICES = range(FRAME_COUNT // 2, FRAME_COUNT // 2 + 40)


def resize_source(source: Source) -> Source:
    """Return `source` with JPEG images and ground truth at IMAGE_SIZE."""
    images, truth = source.images, source.truth
    assert images and truth

    def read_images():
        for stamp_ns, image in images.read():
            jpeg = encode_image_file(cv2.resize(image.decode(), IMAGE_SIZE), ".jpg")
            yield stamp_ns, LazyImage.from_file_bytes(jpeg, source.name)

    scale = np.divide(IMAGE_SIZE * 2, (IMAGE_WIDTH_PX, IMAGE_HEIGHT_PX) * 2)
    return replace(
        source,
        images=ImageStream(images.get_stamps_ns, read_images, [], source.name),
        truth=replace(truth, boxes=replace(truth.boxes, corners=truth.boxes.corners * scale)),
        outlines=None,
    )


def assert_all_trackers_ran(results: EvaluationResults, _):
    assert set(results.trackers) == set(TRACKER_TYPES), results.unfitted


def iter_rows(runner: BenchmarkRunner):
    directory = runner.temporary_directory
    model_path = save_slow_detector(directory)
    for name in LANDING_NAMES:
        source = resize_source(create_landing_source(LANDINGS[name], FRAME_INDICES))
        write_bag(directory / name, encode_source_topics(source))
    settings = EvaluationSettings(
        recordings=[directory / name for name in LANDING_NAMES],
        detector={"model": model_path, "device": "cpu"},
        robustness={"samples": 3} if runner.quick else {},
        cache={"max_gb": 0},
    )
    inference_count = len(LANDING_NAMES) * len(FRAME_INDICES) * len(settings.robustness.build_perturbation_chains())
    run_network = make_network_workload(model_path, render_runway_image(IMAGE_SIZE))

    def run_network_only():
        for _ in range(inference_count):
            run_network()

    yield runner.compare(
        f"A sweep over 720p JPEG frames with four designs, for each of {inference_count:,} inferences",
        WRAPPER_TARGET_RATIO,
        lambda: run_evaluation(settings),
        {"ONNX Runtime": run_network_only},
        assert_all_trackers_ran,
        inference_count,
        min_round_count=1,
    )
