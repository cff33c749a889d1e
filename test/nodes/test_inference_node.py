import json
import threading

import numpy as np
import pytest
from onnx import helper
from sensor_msgs.msg import Image
from support import bags, models
from support.cameras import render_frame

from sysuq_ros import InputError
from sysuq_ros.inference import onnx_model
from sysuq_ros.inference.settings import RUNWAY_CALIBRATION, RUNWAY_MODEL
from sysuq_ros.nodes.inference_node import TEST_IMAGE_SHAPE
from sysuq_ros.ros.diagnostics import ERROR, WARN
from sysuq_ros.ros.subscription import ReceivedMessage


def test_detector_without_model_file_fails_to_configure(local_nodes):
    with pytest.raises(InputError, match=r"absent\.onnx does not exist"):
        local_nodes.start("detector", model="absent.onnx")


def test_busy_detector_takes_newest_frame_and_counts_drops(local_nodes, monkeypatch):
    detector = local_nodes.start("detector", model=RUNWAY_MODEL, threads=1, check_age=False)
    detections = local_nodes.collect("detections")
    started_event, release_event = threading.Event(), threading.Event()
    run = onnx_model.ImageRunner.run

    def run_after_release(runner, image):
        started_event.set()
        assert release_event.wait(60)
        return run(runner, image)

    monkeypatch.setattr(onnx_model.ImageRunner, "run", run_after_release)
    for stamp_ns in range(1, 6):
        message = ReceivedMessage(Image, bags.serialize_image(stamp_ns, render_frame(0)))
        local_nodes.process.bus.get_topic("/image").dispatch(message)
        assert started_event.wait(60)
    release_event.set()
    local_nodes.advance(0)
    assert [message.stamp_ns for message in detections] == [1, 5]
    assert local_nodes.get_status(detector, "image").values["dropped"] == 3


def test_model_that_rejects_only_camera_images_ends_process_after_hang_timeout(local_nodes, monkeypatch):
    detector = local_nodes.start("detector", model=RUNWAY_MODEL, threads=1, hang_timeout=10)
    errors = []
    monkeypatch.setattr(local_nodes.process, "abort", errors.append)
    run = onnx_model.ImageRunner.run

    def run_test_image_only(runner, image):
        if image.shape != TEST_IMAGE_SHAPE:
            raise RuntimeError("out of memory")
        return run(runner, image)

    monkeypatch.setattr(onnx_model.ImageRunner, "run", run_test_image_only)
    for _ in range(4):
        assert not errors
        local_nodes.advance(4)
        local_nodes.send("image", bags.serialize_image(local_nodes.now_ns, render_frame(0)))
        assert local_nodes.get_status(detector, "image").level == ERROR
    assert "out of memory" in str(errors[0])


def test_undecodable_images_never_end_process(local_nodes, monkeypatch):
    detector = local_nodes.start("detector", model=RUNWAY_MODEL, threads=1, hang_timeout=1)
    monkeypatch.setattr(local_nodes.process, "abort", pytest.fail)
    for _ in range(5):
        local_nodes.advance(1)
        local_nodes.send("image", bags.serialize_image(local_nodes.now_ns, render_frame(0), "32FC1"))
    assert detector.inputs["image"].rejected_count == 5


def test_detector_status_names_cuda_failure(local_nodes, monkeypatch):
    def fail_to_create_session(*_):
        raise RuntimeError("libcudnn.so.9 is missing")

    monkeypatch.setattr(onnx_model, "has_nvidia_driver", lambda: True)
    monkeypatch.setattr(onnx_model.OnnxModel, "_create_gpu_session", fail_to_create_session)
    status = local_nodes.get_status(local_nodes.start("detector", model=RUNWAY_MODEL), "model")
    assert status.level == WARN
    assert "libcudnn.so.9 is missing" in status.summary


def test_classifier_publishes_every_class(local_nodes, tmp_path):
    graph_nodes = [helper.make_node("ReduceMean", ["image"], ["logits"], axes=[2, 3], keepdims=0)]
    metadata = {"layout": "classifier", "classes": json.dumps(["r", "g", "b"])}
    inputs = [models.make_image_input([1, 3, 8, 8])]
    model = models.save_model(tmp_path / "model.onnx", graph_nodes, inputs, ["logits"], {}, metadata)
    messages = local_nodes.collect("classification")
    local_nodes.start("classifier", model=model)
    local_nodes.send("image", bags.serialize_image(local_nodes.now_ns, np.full((4, 6, 3), (0, 255, 0), np.uint8)))
    scaled_scores = {name: score * (2 + np.e) for name, score in messages[0].value.items()}
    assert scaled_scores == pytest.approx({"r": 1, "g": np.e, "b": 1})


@pytest.mark.parametrize(("name", "value"), [("min_score", 0.6), ("max_detections", 1)])
def test_detector_warns_of_parameter_that_drops_confident_detections(local_nodes, tmp_path, name, value):
    model = models.save_bright_cell_detector(tmp_path / "model.onnx", "vehicle")
    detector = local_nodes.start("detector", model=model, **{name: value})
    local_nodes.send("image", bags.serialize_image(local_nodes.now_ns, np.full((288, 512, 3), 255, np.uint8)))
    status = local_nodes.get_status(detector, "filters")
    assert status.level == WARN
    assert f"{name}={value}" in status.summary


def test_detector_runs_python_model(local_nodes, tmp_path, monkeypatch):
    source = "def predict(image):\n    return [[1, 2, image.shape[1], 9]], [0.9], ['vehicle']"
    (tmp_path / "node_model.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    detections = local_nodes.collect("detections")
    detector = local_nodes.start("detector", model="node_model:predict")
    local_nodes.send("image", bags.serialize_image(local_nodes.now_ns, np.zeros((20, 30, 3), np.uint8)))
    boxes = detections[0].value
    assert (boxes.corners.tolist(), boxes.classes) == ([[1, 2, 30, 9]], ("vehicle",))
    assert local_nodes.get_status(detector, "model").values["layout"] == "python"


@pytest.mark.parametrize("is_monitor_created_first", [True, False])
def test_detector_takes_preprocessing_of_released_calibration(local_nodes, tmp_path, is_monitor_created_first):
    """A pipeline creates all its nodes before it configures one. A monitor that comes later rejects the detector."""
    model = models.save_image_dependent_model(tmp_path / "model.onnx", "yolov8", (1, 3, "h", "w"), layout="yolov8")
    content = json.loads(RUNWAY_CALIBRATION.read_text())
    content["origin"] |= {"model_sha256": None, "pipeline": None}
    calibration = tmp_path / "calibration.json"
    calibration.write_text(json.dumps(content))
    if is_monitor_created_first:
        local_nodes.create("monitor", calibration=calibration)
        assert local_nodes.start("detector", model=model).model.provenance.preprocessing_mode == "legacy"
    else:
        local_nodes.start("detector", model=model)
        with pytest.raises(InputError, match="`preprocessing=` to legacy"):
            local_nodes.start("monitor", calibration=calibration)
