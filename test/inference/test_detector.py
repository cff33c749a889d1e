import numpy as np
import pytest
from support import models

from sysuq_ros import Detector, DetectorSettings, InputError

# One object of class 1 with score 0.72 in a 128 x 64 image, and its box in each encoding of a 64 x 64 model.
IMAGE = np.zeros((64, 128, 3), np.uint8)
EXPECTED_BOX = [40, 16, 80, 48]
LETTERBOXED = [30, 32, 20, 16]
RESIZED = [20, 16, 40, 48]
NORMALIZED = [60 / 128, 0.5, 40 / 128, 0.5]
YOLOX_OUTPUT = np.zeros((1, 64 + 16 + 4, 7))
YOLOX_OUTPUT[0, 64 + 5] = [30 / 16 - 1, 0, np.log(20 / 16), 0, 0.9, 0.1, 0.8]  # cell (1, 1) at stride 16
YOLOV8_OUTPUT = np.transpose(
    [[[*LETTERBOXED, 0.09, 0.72], [31, 32, 20, 16, 0, 0.5], [9, 30, 4, 4, 0.1, 0.1]]], (0, 2, 1)
)
OUTPUTS = {
    "yolov5": {"out": [[[*LETTERBOXED, 0.9, 0.1, 0.8], [31, 32, 20, 16, 0.9, 0, 0.5], [9, 30, 4, 4, 0.3, 0.3, 0.3]]]},
    "yolov8": {"out": YOLOV8_OUTPUT},
    "yolo11": {"out": YOLOV8_OUTPUT},
    "yolo_end2end": {"out": [[[20, 24, 40, 40, 0.72, 1], [0, 0, 0, 0, 0, 0]]]},
    "yolox": {"out": YOLOX_OUTPUT},
    "detr": {"pred_boxes": [[NORMALIZED, NORMALIZED]], "logits": np.log([[[0.09, 0.72, 0.19], [0.01, 0.01, 0.98]]])},
    "rtdetr": {"labels": [[1, 0]], "boxes": [[RESIZED, RESIZED]], "scores": [[0.72, 0.1]]},
    "rtdetr_ultralytics": {"out": [[[*NORMALIZED, 0.09, 0.72]]]},
    "rtdetr_end2end": {"out": [[[*NORMALIZED, 0.72, 1]]]},
    "fcos_dense": {"out": [[[30], [16], [20], [16], [0.09], [0.72]]]},
    "fcos": {"a": [RESIZED], "b": [0.72], "c": [1]},
}
TOP_CLASS_LAYOUTS = ("yolo_end2end", "rtdetr", "rtdetr_end2end", "fcos")
ULTRALYTICS_METADATA = {"author": "Ultralytics", "task": "detect", "names": "{0: 'a', 1: 'b'}"}


@pytest.fixture
def make_detector(tmp_path):
    def make(exported_layout, metadata=None, **settings):
        path = models.save_constant_model(
            tmp_path / "model.onnx",
            OUTPUTS[exported_layout],
            has_size_input=exported_layout == "rtdetr",
            **(metadata or {}),
        )
        return Detector(DetectorSettings(model=path, **settings))

    return make


@pytest.mark.parametrize("layout", OUTPUTS)
def test_detector_decodes_layout_to_image_pixels(make_detector, layout):
    detections = make_detector(layout, layout=layout, classes=["a", "b"])(IMAGE)
    np.testing.assert_allclose(detections.boxes, [EXPECTED_BOX], atol=1e-4)
    assert detections.scores.tolist() == pytest.approx([0.72])
    assert detections.labels.tolist() == [1]
    if layout not in TOP_CLASS_LAYOUTS:
        np.testing.assert_allclose(detections.class_scores, [[0.09, 0.72]], atol=1e-6)


@pytest.mark.parametrize("layout", ["yolov8", "detr"])
def test_detector_limits_output_to_max_detections(make_detector, layout):
    assert len(make_detector(layout, layout=layout, min_score=0)(IMAGE).scores) > 1
    detections = make_detector(layout, layout=layout, min_score=0, max_detections=1)(IMAGE)
    assert detections.scores.tolist() == pytest.approx([0.72])


@pytest.mark.parametrize(
    ("layout", "middle", "top", "bottom"),
    [
        ("yolov8", [1, 0.2, 0], [114 / 255] * 3, [114 / 255] * 3),
        ("yolox", [0, 51, 255], [0, 51, 255], [114] * 3),
        ("detr", *[[0.515 / 0.229, -0.256 / 0.224, -0.406 / 0.225]] * 3),
    ],
)
def test_preprocessing_follows_layout_convention(make_detector, layout, middle, top, bottom):
    inputs, _ = make_detector(layout, layout=layout).runner.make_inputs(np.full((64, 128, 3), (255, 51, 0), np.uint8))
    np.testing.assert_allclose(inputs["image"][0, :, [30, 0, 63], 9], [middle, top, bottom], atol=1e-5)


@pytest.mark.parametrize(("column", "pattern"), [(0, r"model\.onnx.*finite"), (5, r"model\.onnx.*yolov8")])
def test_detector_rejects_nan_output(tmp_path, column, pattern):
    output = YOLOV8_OUTPUT.copy()
    output[0, column, 0] = np.nan
    path = models.save_constant_model(tmp_path / "model.onnx", {"out": output})
    with pytest.raises(InputError, match=pattern):
        Detector(path, layout="yolov8")(IMAGE)


@pytest.mark.parametrize(("layout", "end2end"), [("yolov8", "False"), ("yolo_end2end", "True")])
def test_detector_reads_ultralytics_metadata(make_detector, layout, end2end):
    detector = make_detector(layout, {**ULTRALYTICS_METADATA, "end2end": end2end})
    assert (detector.layout_name, detector.classes) == (layout, ("a", "b"))


@pytest.mark.parametrize(
    "metadata", [{}, ULTRALYTICS_METADATA, {**ULTRALYTICS_METADATA, "end2end": "True", "head": "RTDETRDecoder"}]
)
def test_detector_requires_layout_if_metadata_is_ambiguous(make_detector, metadata):
    with pytest.raises(InputError, match="`layout=`"):
        make_detector("yolo_end2end", metadata)


@pytest.mark.parametrize(
    ("exported_layout", "layout"),
    [
        ("yolov5", "yolov8"),
        ("yolov8", "yolov5"),
        ("yolov8", "detr"),
        ("rtdetr_end2end", "yolo_end2end"),
        ("yolov5", "yolox"),
    ],
)
def test_detector_rejects_wrong_layout(make_detector, exported_layout, layout):
    with pytest.raises(InputError, match=f"{layout}.*`layout=`"):
        make_detector(exported_layout, layout=layout, classes=["a", "b"])(IMAGE)
