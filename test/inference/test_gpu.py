"""Compare CUDA with the CPU. These tests need a real GPU."""

import numpy as np
import pytest
from support.manual import REPOSITORY_ROOT

from sysuq_ros import Detector, evaluate, read
from sysuq_ros.inference.settings import RUNWAY_MODEL

YOLOX_MODEL = "models/yolox_nano_416x256.onnx"
STREET_SEQUENCE = "footage/labelled/ETH-Sunnyday"


@pytest.fixture(scope="module", autouse=True)
def require_cuda():
    model = Detector(RUNWAY_MODEL)
    if model.device != "cuda":
        pytest.skip(f"CUDA is not available: {model.gpu_failure or 'there is no NVIDIA driver'}")


@pytest.fixture(params=["street", "runway"])
def model_and_images(request, data_directory):
    if request.param == "street":
        return data_directory / YOLOX_MODEL, [frame.image for frame in read(data_directory / STREET_SEQUENCE)][::4]
    return RUNWAY_MODEL, [frame.image for frame in read(REPOSITORY_ROOT / "bags/noon_truck_crossing")]


def to_matrix(detections):
    return np.column_stack([detections.boxes / 100, detections.scores, detections.labels])


def test_gpu_detections_match_cpu(model_and_images):
    model_path, images = model_and_images
    cpu_detector = Detector(model_path, device="cpu")
    cuda_detector = Detector(model_path, device="cuda")
    cpu_detections = [cpu_detector(image) for image in images]
    assert sum(len(detections.scores) for detections in cpu_detections) > len(images)
    for image, expected in zip(images, cpu_detections, strict=True):
        np.testing.assert_allclose(to_matrix(cuda_detector(image)), to_matrix(expected), rtol=0, atol=1e-4)


def test_gpu_evaluation_matches_cpu(data_directory):
    metrics = {}
    for device in ("cpu", "cuda"):
        results = evaluate(
            data_directory / STREET_SEQUENCE,
            model=data_directory / YOLOX_MODEL,
            class_map={"person": "pedestrian"},
            device=device,
            sweep=False,
        )
        metrics[device] = [results.detector.recall, *(tracker.mota for tracker in results.trackers.values())]
    assert metrics["cpu"][0] > 0.5
    assert metrics["cuda"] == pytest.approx(metrics["cpu"], abs=1e-3)
