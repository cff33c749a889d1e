"""Exports that differ from their layout's plain form: the result of the family's own code, or an error with the fix."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper
from PIL import Image
from scipy.special import expit
from support import models

from sysuq_ros import Detector, InputError
from sysuq_ros.core.model_pipeline import Preprocessing
from sysuq_ros.inference.preprocessing import compute_geometry, make_tensor
from sysuq_ros.messages.detections import DetectionDecoder, encode_detections

IMAGE = np.full((64, 64, 3), (204, 102, 51), np.uint8)
IMAGENET_MEAN = np.array([0.485, 0.456, 0.406])
IMAGENET_STD = np.array([0.229, 0.224, 0.225])
DYNAMIC_SHAPE = (1, 3, "height", "width")
ANCHOR_COUNT = 64 + 16 + 4


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def save_prefixed_model(path, steps, element_type=TensorProto.FLOAT):
    """Save a model that applies `steps`, which are pairs of an operator and a constant, and returns the result."""
    nodes = [helper.make_node("Cast", ["image"], ["step0"], to=TensorProto.FLOAT)]
    constants = {}
    for index, (operator, constant) in enumerate(steps):
        is_gather = operator == "Gather"
        constants[f"constant{index}"] = constant if is_gather else np.float32(constant).reshape(-1, 1, 1)
        inputs = [f"step{index}", f"constant{index}"]
        nodes.append(helper.make_node(operator, inputs, [f"step{index + 1}"], **({"axis": 1} if is_gather else {})))
    image_input = helper.make_tensor_value_info("image", element_type, [1, 3, 64, 64])
    return models.save_model(path, nodes, [image_input], [f"step{len(steps)}"], constants, {})


def get_network_pixel(detector):
    return detector.runner.run(IMAGE)[0][0][0, :, 0, 0]


UNIT_PIXEL = IMAGE[0, 0] / 255
IMAGENET_PIXEL = (UNIT_PIXEL - IMAGENET_MEAN) / IMAGENET_STD


@pytest.mark.parametrize(
    ("layout", "steps", "expected"),
    [
        ("yolov8", [("Div", 255)], UNIT_PIXEL),
        ("yolov5", [("Mul", 1 / 255)], UNIT_PIXEL),
        ("yolo_end2end", [("Gather", [2, 1, 0]), ("Div", 255)], UNIT_PIXEL),
        ("rtdetr_hf", [("Div", 127.5), ("Sub", 1)], UNIT_PIXEL * 2 - 1),
        ("yolox", [("Mul", 255)], IMAGE[0, 0, ::-1]),
        ("yolox", [("Div", 255)], UNIT_PIXEL[::-1]),
        ("detr", [("Sub", IMAGENET_MEAN), ("Div", IMAGENET_STD)], IMAGENET_PIXEL),
        ("rfdetr", [("Add", -255 * IMAGENET_MEAN), ("Div", 255 * IMAGENET_STD)], IMAGENET_PIXEL),
        ("fcos", [("Sub", IMAGENET_MEAN), ("Div", IMAGENET_STD)], IMAGENET_PIXEL),
        ("fcos", [("Sub", [124, 116, 104])], IMAGE[0, 0] - np.array([124, 116, 104])),
    ],
)
def test_detector_omits_preprocessing_that_graph_does(path, layout, steps, expected):
    detector = Detector(save_prefixed_model(path, steps), layout=layout)
    assert get_network_pixel(detector) == pytest.approx(expected, abs=1e-4)


def test_detector_reads_normalization_exported_by_torch(path):
    import torch

    from sysuq_ros.training.export import export_onnx

    class Preprocess(torch.nn.Module):
        def forward(self, image):
            return image.permute(0, 3, 1, 2).flip(1) / 255

    export_onnx(Preprocess(), torch.zeros(1, 64, 64, 3), {"layout": "yolov8"}, path)
    assert get_network_pixel(Detector(path)) == pytest.approx(UNIT_PIXEL, abs=1e-6)


def test_detector_requires_normalization_if_graph_is_ambiguous(path):
    save_prefixed_model(path, [("Sub", 0.5)])
    with pytest.raises(InputError, match=r"-0\.5.*`normalization=`"):
        Detector(path, layout="detr")
    assert get_network_pixel(Detector(path, layout="detr", normalization="0-1")) == pytest.approx(UNIT_PIXEL - 0.5)


def test_options_override_normalization_and_channel_order(path):
    detector = Detector(save_prefixed_model(path, []), layout="yolox", normalization="ImageNet", channel_order="RGB")
    assert get_network_pixel(detector) == pytest.approx(IMAGENET_PIXEL, abs=1e-5)


def test_detector_rejects_normalization_of_uint8_input(path):
    with pytest.raises(InputError, match=r"uint8.*`normalization=`"):
        Detector(save_prefixed_model(path, [], TensorProto.UINT8), layout="yolov8", normalization="0-1")


@pytest.mark.parametrize(
    ("layout", "options", "expected_size"),
    [
        ("rtdetr_hf", {}, (640, 640)),
        ("dfine", {}, (640, 640)),
        ("rtdetr_hf", {"input_size": "960x544"}, (960, 544)),
        ("detr", {}, (1333, 750)),
        ("detr", {"input_size": (640, 640)}, (640, 640)),
        ("yolov8", {}, (640, 384)),
        ("yolov5", {}, (640, 640)),
        ("fcos", {}, (1280, 720)),
        ("detr", {"preprocessing": "legacy"}, (1280, 720)),
        ("yolov8", {"preprocessing": "legacy"}, (1280, 736)),
    ],
)
def test_dynamic_input_takes_default_size_of_layout(path, layout, options, expected_size):
    detector = Detector(models.save_constant_model(path, {"out": [1]}, DYNAMIC_SHAPE), layout=layout, **options)
    inputs, _ = detector.runner.make_inputs(np.zeros((720, 1280, 3), np.uint8))
    assert inputs["image"].shape[:1:-1] == expected_size


@pytest.mark.parametrize("layout", ["rtdetr", "dfine"])
def test_rtdetr_layout_resizes_as_pillow(path, layout):
    image = np.random.default_rng(0).integers(256, size=(270, 480, 3), dtype=np.uint8)
    inputs, _ = Detector(models.save_constant_model(path, {"out": [1]}), layout=layout).runner.make_inputs(image)
    expected = np.asarray(Image.fromarray(image).resize((64, 64), Image.Resampling.BILINEAR)) / 255
    np.testing.assert_allclose(inputs["image"][0].transpose(1, 2, 0), expected, atol=1e-6)


@given(
    st.sampled_from(["stretch", "letterbox", "minimal_letterbox", "pad_bottom_right", "shortest_side"]),
    st.integers(40, 300),
    st.integers(40, 300),
    st.booleans(),
)
def test_geometry_maps_input_pixels_back_to_their_source(resize_mode, width, height, antialias):
    preprocessing = Preprocessing(input_size=(160, 128), resize_mode=resize_mode, size_multiple=32, antialias=antialias)
    image = np.zeros((height, width, 3), np.uint8)
    box = np.array([width // 4, height // 3, width * 3 // 4, height * 2 // 3])
    image[box[1] : box[3], box[0] : box[2]] = 255
    geometry = compute_geometry(preprocessing, image)
    rows, columns = np.nonzero(make_tensor(preprocessing, image, geometry)[0, 0] > 0.5)
    corners = np.array([[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]])
    assert geometry.to_image_pixels(corners)[0] == pytest.approx(box, abs=0.6 * max(geometry.box_scale))


def test_yolox_layout_truncates_resized_side(path):
    rows = np.zeros((1, ANCHOR_COUNT, 6))
    rows[0, 0] = 2, 2, np.log(2), np.log(2), 1, 1
    detector = Detector(models.save_constant_model(path, {"out": rows}), layout="yolox")
    image = np.zeros((62, 100, 3), np.uint8)  # 39.68 rows at the scale 0.64
    assert (detector.runner.make_inputs(image)[0]["image"][0, 0, :, 0] == 0).sum() == 39
    assert detector(image).boxes[0] == pytest.approx(np.array([8, 8, 24, 24]) / 0.64)


@pytest.mark.parametrize("row_count", [ANCHOR_COUNT, ANCHOR_COUNT + 1])
@pytest.mark.parametrize("is_decoded", [False, True])
def test_yolox_layout_decodes_raw_and_decoded_exports(path, row_count, is_decoded):
    """The additional row is the one cell at stride 64. Cell 9 is (1, 1) at stride 8."""
    rows = np.zeros((1, row_count, 7))
    rows[..., :4] = (12, 14, 8, 16) if is_decoded else (0.5, 0.75, 0, np.log(2))
    rows[0, 9, 4:] = 0.9, 0, 0.8
    detections = Detector(models.save_constant_model(path, {"out": rows}), layout="yolox")(IMAGE)
    np.testing.assert_allclose(detections.boxes, [[8, 6, 16, 22]], atol=1e-5)
    assert (detections.scores.tolist(), detections.labels.tolist()) == (pytest.approx([0.72]), [1])


@pytest.mark.parametrize(
    ("layout", "shapes"),
    [
        ("yolo_end2end", [(1, 0, 6)]),
        ("yolo_deepstream", [(1, 0, 6)]),
        ("rtdetr_end2end", [(1, 0, 6)]),
        ("rtdetr_ultralytics", [(1, 0, 6)]),
        ("yolov5", [(1, 0, 7)]),
        ("yolov8", [(1, 6, 0)]),
        ("detr", [(1, 0, 3), (1, 0, 4)]),
        ("rtdetr_hf", [(1, 0, 2), (1, 0, 4)]),
        ("rtdetr", [(1, 0), (1, 0, 4), (1, 0)]),
        ("fcos", [(0, 4), (0,), (0,)]),
    ],
)
def test_detector_returns_no_boxes_for_output_without_rows(path, layout, shapes):
    outputs = {f"out{index}": np.zeros(shape) for index, shape in enumerate(shapes)}
    detections = Detector(models.save_constant_model(path, outputs), layout=layout, classes="a,b")(IMAGE)
    assert detections.boxes.shape == (0, 4)


def make_rows_before_nms():
    rows = np.zeros((1, ANCHOR_COUNT, 6))
    rows[0, 20:23] = [(8, 8, 24, 24, 0.8, 0), (9, 8, 25, 24, 0.9, 0), (9, 8, 25, 24, 0.7, 1)]
    return rows


def test_deepstream_layout_applies_nms(path):
    detections = Detector(models.save_constant_model(path, {"out": make_rows_before_nms()}), layout="yolo_deepstream")(
        IMAGE
    )
    assert (detections.boxes.tolist(), detections.labels.tolist()) == ([[9, 8, 25, 24]] * 2, [0, 1])


@pytest.mark.parametrize(
    ("layout", "output", "hint"),
    [
        ("yolo_end2end", make_rows_before_nms(), "before NMS.*yolo_deepstream"),
        ("yolov5", make_rows_before_nms(), "class index.*yolo_deepstream"),
        ("yolov5", np.tile([0.5, 0.5, -0.1, 3, 0.9, 0.9], (1, ANCHOR_COUNT, 1)), "logarithms.*yolox"),
        ("yolo_end2end", [[[40, 40, 10, 10, 0.9, 0]]], "corner boxes"),
        ("rtdetr_ultralytics", np.tile([0.5, 0.5, 0.1, 0.1, 0.01, 1], (1, 20, 1)), "class index.*rtdetr_end2end"),
    ],
)
def test_detector_rejects_output_of_similar_layout(path, layout, output, hint):
    with pytest.raises(InputError, match=hint):
        Detector(models.save_constant_model(path, {"out": output}), layout=layout)(IMAGE)


def save_rfdetr(path, first_logits, **metadata):
    """Save 20 queries, of which only the first has `first_logits`. The second is discarded, and over twice as wide."""
    logits = np.full((1, 20, len(first_logits)), -6.0)
    logits[0, 0] = first_logits
    boxes = np.full((1, 20, 4), 0.5)
    boxes[0, 1, 2] = 2.1
    metadata = {"rfdetr_inference": json.dumps(metadata)} if metadata else {}
    return models.save_constant_model(path, {"dets": boxes, "labels": logits}, **metadata)


@pytest.mark.parametrize(("options", "expected_labels"), [({}, [1, 0]), ({"multi_label": False}, [1])])
def test_rfdetr_layout_returns_each_class_of_query_without_spare_slot(path, options, expected_labels):
    detections = Detector(save_rfdetr(path, [1, 2, 3]), layout="rfdetr", classes="car,person", **options)(IMAGE)
    assert detections.labels.tolist() == expected_labels
    assert detections.scores == pytest.approx(expit([2, 1][: len(expected_labels)]))
    assert detections.boxes.tolist() == [[16, 16, 48, 48]] * len(expected_labels)


def test_second_class_of_query_survives_message(path):
    boxes = Detector(save_rfdetr(path, [1, 2]), layout="rfdetr")(IMAGE).as_boxes(("car", "person"))
    _, decoded = DetectionDecoder().decode([encode_detections(0, "camera", boxes)])
    assert [decoded.classes[label] for label in decoded.label] == ["person", "car"]


def test_detector_reads_rfdetr_metadata(path):
    metadata = {"class_id_to_name": {1: "person", 3: "car"}, "num_classes": 3, "num_select": 1}
    detector = Detector(save_rfdetr(path, [-6, 1, -6, 2], means=[0.5] * 3, stds=[0.25] * 3, **metadata))
    assert (detector.layout_name, detector.classes) == ("rfdetr", ("0", "person", "2", "car"))
    assert detector(IMAGE).labels.tolist() == [3]
    assert detector.runner.make_inputs(IMAGE)[0]["image"][0, :, 0, 0] == pytest.approx([1.2, -0.4, -1.2], abs=1e-5)


@pytest.mark.parametrize(("metadata", "pattern"), [({"task": "keypoints"}, "keypoints"), ({"stds": [0]}, "stds")])
def test_detector_rejects_unusable_rfdetr_metadata(path, metadata, pattern):
    with pytest.raises(InputError, match=pattern):
        Detector(save_rfdetr(path, [1, 2], **metadata))


def test_multi_label_option_applies_nms_within_each_class(path):
    columns = np.transpose([[[32, 32, 16, 16, 0.9, 0.4], [33, 32, 16, 16, 0.8, 0.5]]], (0, 2, 1))
    detections = Detector(models.save_constant_model(path, {"out": columns}), layout="yolov8", multi_label=True)(IMAGE)
    assert (detections.boxes[:, 0].tolist(), detections.labels.tolist()) == ([24, 25], [0, 1])


def test_multi_label_option_requires_class_scores(path):
    models.save_constant_model(path, {"out": [[[8, 8, 24, 24, 0.9, 0]]]})
    with pytest.raises(InputError, match="`multi_label=`"):
        Detector(path, layout="yolo_end2end", multi_label=True)(IMAGE)


@pytest.mark.parametrize(("batch_axis", "options"), [(3, {}), ("batch", {"batch_size": 3})])
def test_predict_batch_equals_single_calls(path, monkeypatch, batch_axis, options):
    models.save_image_dependent_model(path, "yolov8", (batch_axis, 3, "height", "width"))
    detector = Detector(path, layout="yolov8", **options)
    rng = np.random.default_rng(0)
    images = [rng.integers(256, size=(height, 64, 3), dtype=np.uint8) for height in (64, 64, 64, 64, 32)]
    expected = [detector(image) for image in images]
    runs = []
    run = detector.session.run
    monkeypatch.setattr(detector.session, "run", lambda inputs: runs.append(None) or run(inputs))
    for actual, single in zip(detector.predict_batch(images), expected, strict=True):
        np.testing.assert_allclose(actual.boxes, single.boxes, atol=1e-3)
    assert len(runs) == 3
    assert not np.array_equal(expected[0].scores, expected[1].scores)
