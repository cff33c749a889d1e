"""Compare each layout with its family's own package, on one ONNX file. benchmarks/model_parity.py uses real exports."""

import json

import numpy as np
import pytest
from PIL import Image
from support import makers, models

from sysuq_ros import Classifier, Detector

IMAGE_SIZES = [(1920, 1080), (701, 933), (333, 250)]
DYNAMIC_SHAPE = ("batch", 3, "height", "width")
MIN_SCORE = 0.3
COMPARED_BOX_COUNT = 50


@pytest.fixture(scope="module")
def images():
    rng = np.random.default_rng(0)
    return [rng.integers(256, size=(height, width, 3), dtype=np.uint8) for width, height in IMAGE_SIZES]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def assert_same_detections(detector, image, prediction, tolerance_px=0.01, score_tolerance=1e-5):
    expected = makers.clip_prediction(prediction, image)
    detections = detector(image)
    assert len(detections.scores) == len(expected)
    pixels, scores = makers.measure_differences(expected[:COMPARED_BOX_COUNT], detections)
    assert len(pixels) > 2
    assert pixels.max() < tolerance_px
    assert scores.max() < score_tolerance


@pytest.mark.parametrize("shape", [(1, 3, 320, 320), DYNAMIC_SHAPE])
def test_yolov8_layout_matches_ultralytics(path, images, shape):
    arguments = str({"dynamic": shape == DYNAMIC_SHAPE})
    metadata = {"task": "detect", "imgsz": "[320, 320]", "args": arguments, **makers.ULTRALYTICS_METADATA}
    detector = Detector(models.save_image_dependent_model(path, "yolov8", shape, **metadata), min_score=0.1)
    for image in images:
        assert_same_detections(detector, image, makers.predict_with_ultralytics(path, image, 0.1))


def test_ultralytics_classifier_layout_matches_ultralytics(path, images):
    metadata = {"task": "classify", "imgsz": "[224, 224]", **makers.ULTRALYTICS_METADATA}
    classifier = Classifier(models.save_image_dependent_model(path, "classifier", (1, 3, 224, 224), **metadata))
    for image in images:
        expected = makers.run_ultralytics(path, image, task="classify").probs.data.numpy()
        assert classifier(image) == pytest.approx(expected, abs=1e-6)


def test_torchvision_classifier_layout_matches_torchvision(path, images):
    from torchvision.models import ResNet18_Weights

    transform = ResNet18_Weights.IMAGENET1K_V1.transforms()
    models.save_image_dependent_model(path, "classifier", DYNAMIC_SHAPE)
    classifier = Classifier(path, layout="classifier_torchvision")
    for image in images:
        (expected,) = makers.run_session(path, transform(Image.fromarray(image))[None])[0]
        assert classifier(image) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("layout", "processor_name"),
    [
        ("detr", "DetrImageProcessorPil"),
        ("detr_sigmoid", "DeformableDetrImageProcessorPil"),
        ("rtdetr_hf", "RTDetrImageProcessorPil"),
    ],
)
def test_detr_layout_matches_transformers(path, images, layout, processor_name):
    import transformers

    processor = getattr(transformers, processor_name)()
    models.save_image_dependent_model(path, "detr" if layout == "detr" else "sigmoid", DYNAMIC_SHAPE)
    detector = Detector(path, layout=layout, min_score=MIN_SCORE, max_detections=2000)
    for image in images:
        assert_same_detections(detector, image, makers.predict_with_transformers(path, image, MIN_SCORE, processor))


def test_rfdetr_layout_matches_rfdetr(path, images):
    metadata = json.dumps({"class_names": ["a", "b", "c"], "num_classes": 3})
    models.save_image_dependent_model(path, "rfdetr", (1, 3, 384, 384), rfdetr_inference=metadata)
    detector = Detector(path, min_score=MIN_SCORE)
    for image in images:
        prediction = makers.predict_with_rfdetr(path, image, MIN_SCORE, 384)
        assert_same_detections(detector, image, prediction, 0.5, 5e-4)  # both resize in single precision
