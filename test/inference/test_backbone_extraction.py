"""Backbones of hand-built graphs, against a closed form, and of real detectors."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from support import models

from sysuq_ros import Detector
from sysuq_ros.inference import backbone_extraction
from sysuq_ros.inference.backbone_extraction import UnsupportedGraphError, extract_backbone
from sysuq_ros.inference.settings import RUNWAY_MODEL

IMAGE = np.random.default_rng(0).integers(256, size=(64, 128, 3), dtype=np.uint8)
CHANNEL_COUNT = 4


def save_strided_model(path, shape, input_type=TensorProto.FLOAT, layout="yolov8"):
    """Save five convolutions that each average 2 x 2 pixels of the first channel, before a constant output."""
    is_channels_last = shape[-1] == 3
    nodes = [
        helper.make_node("Cast", ["image"], ["float"], to=TensorProto.FLOAT),
        helper.make_node("Transpose", ["float"], ["x0"], perm=(0, 3, 1, 2) if is_channels_last else (0, 1, 2, 3)),
    ]
    constants = {"boxes": np.zeros((1, 5, 8), np.float32)}
    for index in range(5):
        input_count = CHANNEL_COUNT if index else shape[-1 if is_channels_last else 1]
        constants[f"w{index}"] = np.zeros((CHANNEL_COUNT, input_count, 2, 2), np.float32)
        constants[f"w{index}"][:, 0] = 0.25
        nodes.append(helper.make_node("Conv", [f"x{index}", f"w{index}"], [f"x{index + 1}"], strides=[2, 2]))
    nodes.append(helper.make_node("ReduceMean", ["x5"], ["mean"], keepdims=0))
    nodes.append(helper.make_node("Mul", ["boxes", "mean"], ["output"]))
    inputs = [helper.make_tensor_value_info("image", input_type, shape)]
    return models.save_model(path, nodes, inputs, ["output"], constants, {"layout": layout})


@pytest.mark.parametrize(
    ("shape", "input_type", "layout", "gains"),
    [
        ((1, 3, 64, 128), TensorProto.FLOAT, "yolov8", (1 / 255, 0, 0)),
        ((1, 3, 128, 128), TensorProto.FLOAT, "yolov8", (1 / 255, 0, 0)),
        ((1, 3, "height", "width"), TensorProto.FLOAT16, "yolov8", (1 / 255, 0, 0)),
        ((1, 64, 128, 3), TensorProto.UINT8, "yolov8", (1, 0, 0)),
        ((2, 3, 64, 128), TensorProto.FLOAT, "yolox", (0, 0, 1)),
        ((1, 1, 64, 128), TensorProto.FLOAT, "yolov8", np.array([0.299, 0.587, 0.114]) / 255),
    ],
    ids=["plain", "letterbox", "dynamic half", "uint8 channels last", "BGR batch", "grey"],
)
def test_activations_match_closed_form(tmp_path, shape, input_type, layout, gains):
    path = save_strided_model(tmp_path / "m.onnx", shape, input_type, layout)
    options = {"input_size": (128, 64)} if "height" in shape else {}
    activations = extract_backbone(Detector(path, **options), (128, 64)).compute_activations(IMAGE)
    assert activations.shape == (4, 8, 7 * CHANNEL_COUNT)
    first_stage = (IMAGE @ gains).reshape(32, 2, 64, 2).mean(axis=(1, 3)).reshape(4, 8, 8, 8)
    np.testing.assert_allclose(activations[..., 0], first_stage.mean(axis=(1, 3)), rtol=2e-3)
    np.testing.assert_allclose(activations[..., CHANNEL_COUNT], np.log(first_stage.var(axis=(1, 3))), atol=0.01)
    np.testing.assert_allclose(activations[..., -1], first_stage.mean(axis=(1, 3)), rtol=2e-3)


def test_costly_backbone_loses_last_stage_and_resolution(tmp_path, monkeypatch):
    monkeypatch.setattr(backbone_extraction, "MAX_MULTIPLICATION_COUNT", 10**6)
    backbone = extract_backbone(Detector(save_strided_model(tmp_path / "m.onnx", (1, 3, 640, 640))), (1280, 720))
    assert len(backbone.has_mean_square) == 3
    assert backbone.input_size == (352, 192)


def test_shipped_detector_has_stages_up_to_stride_16():
    backbone = extract_backbone(Detector(RUNWAY_MODEL), (480, 288))
    assert backbone.compute_activations(IMAGE).shape == (18, 30, 2 * (16 + 16 + 32) + 48)


def test_yolox_has_stages_up_to_stride_16(data_directory):
    backbone = extract_backbone(Detector(data_directory / "models/yolox_nano_416x256.onnx"), (1280, 720))
    assert backbone.compute_activations(IMAGE).shape == (15, 26, 2 * (16 + 32 + 64) + 128)


def test_model_without_stages_is_unsupported(tmp_path):
    with pytest.raises(UnsupportedGraphError, match="fewer than 2 stages"):
        extract_backbone(Detector(models.save_bright_cell_detector(tmp_path / "m.onnx")), (128, 64))
