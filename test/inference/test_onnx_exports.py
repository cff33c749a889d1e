"""Variants of exported models: input shapes and types, external weights, and outputs with different semantics."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from scipy.special import expit, softmax
from support import models

from sysuq_ros import Classifier, Detector, InputError

IMAGE = np.full((64, 128, 3), (200, 100, 50), np.uint8)
SIGMOID_OUTPUT_NAMES = {
    "rfdetr": ("labels", "dets"),
    "rtdetr_hf": ("logits", "pred_boxes"),
    "detr_sigmoid": ("logits", "boxes"),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def save_mean_classifier(path, shape, element_type, axes, divisor, extra_inputs=()):
    """Save a classifier whose logits are the means of its input over `axes`, divided by `divisor`."""
    nodes = [
        helper.make_node("Cast", ["image"], ["levels"], to=TensorProto.FLOAT),
        helper.make_node("ReduceMean", ["levels"], ["mean"], axes=axes, keepdims=0),
        helper.make_node("Div", ["mean", "divisor"], ["logits"]),
    ]
    inputs = [helper.make_tensor_value_info("image", element_type, shape), *extra_inputs]
    constants = {"divisor": np.float32(divisor)}
    return models.save_model(path, nodes, inputs, ["logits"], constants, {"layout": "classifier"})


def make_detr_outputs(has_background):
    """Return the logits and boxes of 50 queries, of which only the first finds an object."""
    logits = np.random.default_rng(0).normal(-6, 0.5, (1, 50, 3))
    logits[..., -1] += 12 * has_background
    logits[0, 0] = -6, 2, -6
    return logits, np.full((1, 50, 4), 0.5)


def save_detr(path, layout, has_background):
    outputs = list(zip(SIGMOID_OUTPUT_NAMES[layout], make_detr_outputs(has_background), strict=True))
    return models.save_constant_model(path, dict(outputs[::-1] if layout == "rfdetr" else outputs))


@pytest.mark.parametrize(
    ("shape", "element_type", "axes", "divisor"),
    [
        ([4, 3, 8, 8], TensorProto.FLOAT, [2, 3], 1),
        ([1, 8, 16, 3], TensorProto.FLOAT16, [1, 2], 1),
        (["n", "h", "w", 3], TensorProto.UINT8, [1, 2], 255),
        ([3, 8, 8], TensorProto.DOUBLE, [1, 2], 1),
        ([8, 8, 3], TensorProto.UINT8, [0, 1], 255),
    ],
)
def test_image_runner_adapts_image_to_declared_input(path, shape, element_type, axes, divisor):
    probabilities = Classifier(save_mean_classifier(path, shape, element_type, axes, divisor))(IMAGE)
    assert probabilities == pytest.approx(softmax(IMAGE[0, 0] / 255), abs=1e-3)


def test_image_runner_converts_to_luma_for_greyscale_input(path):
    classifier = Classifier(save_mean_classifier(path, [1, 1, 8, 8], TensorProto.UINT8, [1, 2], 1))
    assert classifier.runner.run(IMAGE)[0][0].tolist() == [[124] * 8]


def test_image_runner_rejects_unknown_input(path):
    state = helper.make_tensor_value_info("state", TensorProto.FLOAT, [1])
    with pytest.raises(InputError, match="image, state"):
        Classifier(save_mean_classifier(path, [1, 3, 8, 8], TensorProto.FLOAT, [2, 3], 1, [state]))


def test_image_runner_fills_pixel_mask_with_ones(path):
    logits, boxes = make_detr_outputs(has_background=True)
    nodes = [
        helper.make_node("Cast", ["pixel_mask"], ["mask"], to=TensorProto.FLOAT),
        helper.make_node("ReduceMin", ["mask"], ["mask_minimum"], keepdims=0),
        helper.make_node("Mul", ["mask_minimum", "box_values"], ["boxes"]),
        helper.make_node("Identity", ["logit_values"], ["logits"]),
    ]
    inputs = [
        helper.make_tensor_value_info("pixel_mask", TensorProto.INT64, [2, "h", "w"]),
        models.make_image_input([2, 3, "h", "w"]),
    ]
    constants = {"box_values": np.float32(boxes).repeat(2, 0), "logit_values": np.float32(logits).repeat(2, 0)}
    models.save_model(path, nodes, inputs, ["logits", "boxes"], constants, {"layout": "detr"})
    assert Detector(path)(IMAGE).boxes.tolist() == [[32, 16, 96, 48]]


def test_image_runner_returns_one_image_of_fixed_batch(path):
    outputs = {"labels": [[1], [1]], "boxes": [[[0, 0, 32, 32]]] * 2, "scores": [[0.9], [0.9]]}
    models.save_constant_model(path, outputs, shape=(2, 3, 64, 64))
    assert Detector(path, layout="dfine")(IMAGE).boxes.tolist() == [[0, 0, 64, 32]]


@pytest.mark.parametrize(("scores", "expected"), [([0.9, 0.07, 0.03], [0.9, 0.07, 0.03]), ([0, 0, 0], [1 / 3] * 3)])
def test_classifier_applies_softmax_only_to_logits(path, scores, expected):
    models.save_constant_model(path, {"y": [scores]}, layout="classifier")
    assert Classifier(path)(IMAGE) == pytest.approx(expected)


@pytest.mark.parametrize("image", [np.zeros((8, 8), np.uint8), np.zeros((8, 8, 4), np.uint8), np.zeros((8, 8, 3))])
def test_classifier_rejects_image_that_is_not_uint8_rgb(path, image):
    classifier = Classifier(models.save_constant_model(path, {"y": [[0, 0, 0]]}, layout="classifier"))
    with pytest.raises(InputError, match="uint8 RGB") as error:
        classifier(image)
    assert str(image.shape) in str(error.value)


@pytest.mark.parametrize("layout", SIGMOID_OUTPUT_NAMES)
def test_sigmoid_detr_layout_returns_sigmoid_scores(path, layout):
    detections = Detector(save_detr(path, layout, has_background=False), layout=layout)(IMAGE)
    assert (detections.boxes.tolist(), detections.labels.tolist()) == ([[32, 16, 96, 48]], [1])
    assert detections.scores == pytest.approx([expit(2)])


@pytest.mark.parametrize("layout", SIGMOID_OUTPUT_NAMES)
def test_sigmoid_detr_layout_rejects_background_class(path, layout):
    with pytest.raises(InputError, match=r"`layout=`.* detr$"):
        Detector(save_detr(path, layout, has_background=True), layout=layout)(IMAGE)


def test_detr_layout_rejects_missing_background_class(path):
    with pytest.raises(InputError, match=r"`layout=`.*detr_sigmoid"):
        Detector(save_detr(path, "detr_sigmoid", has_background=False), layout="detr")(IMAGE)


def test_sigmoid_detr_layout_rejects_probabilities(path):
    logits, boxes = make_detr_outputs(has_background=False)
    models.save_constant_model(path, {"logits": expit(logits), "boxes": boxes})
    with pytest.raises(InputError, match=r"rtdetr_hf.*logits"):
        Detector(path, layout="rtdetr_hf")(IMAGE)


def test_yolov8_layout_rejects_normalized_boxes(path):
    models.save_constant_model(path, {"output": np.full((1, 5, 9), 0.5)})
    with pytest.raises(InputError, match=r"yolov8.*pixels"):
        Detector(path, layout="yolov8")(IMAGE)


@pytest.fixture
def weights_path(path):
    """The external weight file of the model at `path`."""
    models.save_bright_cell_detector(path)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights.data")
    return path.with_name("weights.data")


def test_model_digest_depends_on_external_weights(path, weights_path):
    original_digest = Detector(path).provenance.model_sha256
    weights_path.write_bytes(bytes(weights_path.stat().st_size))
    assert Detector(path).provenance.model_sha256 != original_digest


def test_detector_rejects_missing_external_weights(path, weights_path):
    weights_path.unlink()
    with pytest.raises(InputError) as error:
        Detector(path)
    assert str(weights_path) in str(error.value)
