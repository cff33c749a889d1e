"""A calibration or a fitted file keeps the preprocessing and decoding that it was made with."""

import json
import shutil
from pathlib import Path

import pytest
from support import models
from support.scenes import write_squares_scene

from sysuq_ros import Detector, InputError, evaluate
from sysuq_ros.inference.onnx_model import ImageRunner
from sysuq_ros.inference.settings import RUNWAY_CALIBRATION, RUNWAY_MODEL

LEGACY_SIZE = (128, 64)  # the images' own
NATIVE_SIZE = (640, 320)


@pytest.fixture
def model_path(tmp_path, monkeypatch):
    """A YOLO model that takes any size, beside a scene."""
    monkeypatch.chdir(tmp_path)
    write_squares_scene("scene", frames=6)
    return models.save_image_dependent_model(Path("model.onnx"), "yolov8", (1, 3, "height", "width"), layout="yolov8")


@pytest.fixture
def input_sizes(monkeypatch):
    """A set that gains the size of each tensor that a network gets."""
    sizes = set()
    run = ImageRunner.run

    def run_and_record(runner, image):
        outputs, geometry = run(runner, image)
        sizes.add(geometry.input_size)
        return outputs, geometry

    monkeypatch.setattr(ImageRunner, "run", run_and_record)
    return sizes


def write_stored_file(template_path, detector, is_released):
    """Copy a stored file, with the origin that this release or release 0.2.0 writes for `detector`."""
    origin = detector.provenance.model_dump(mode="json", exclude={"pipeline"} if is_released else None)
    path = Path("stored.json")
    path.write_text(json.dumps(json.loads(template_path.read_text()) | {"origin": origin}))
    return path


@pytest.mark.parametrize(("is_released", "expected_size"), [(True, LEGACY_SIZE), (False, NATIVE_SIZE)])
@pytest.mark.parametrize("command", ["track", "evaluate"])
def test_fitted_file_selects_its_preprocessing(sysuq, model_path, input_sizes, command, is_released, expected_size):
    fitted = write_stored_file(RUNWAY_MODEL.with_name("runway_tuned.json"), Detector(model_path), is_released)
    options = ("--no-sweep", "--class-map", "0=pedestrian", "--trust-inputs") if command == "evaluate" else ()
    sysuq(command, "scene", "--model", model_path, "--fitted", fitted, "-o", "out", *options)
    assert input_sizes == {expected_size}


def test_released_calibration_selects_legacy_preprocessing(model_path):
    calibration = write_stored_file(RUNWAY_CALIBRATION, Detector(model_path), is_released=True)
    assert (
        Detector(model_path, calibration=calibration).pipeline == Detector(model_path, preprocessing="legacy").pipeline
    )
    with pytest.raises(InputError, match=r"release 0\.2\.0.*`preprocessing=`"):
        Detector(model_path, calibration=calibration, preprocessing="native")


def test_released_calibration_accepts_native_preprocessing_that_is_unchanged():
    assert Detector(RUNWAY_MODEL, calibration=RUNWAY_CALIBRATION, preprocessing="native").pipeline.mode == "native"


@pytest.mark.parametrize(
    "options",
    [
        {"layout": "yolov5"},
        {"layout": "fcos_dense"},
        {"input_size": "320x320"},
        {"preprocessing": "legacy"},
        {"normalization": "0-255"},
        {"channel_order": "bgr"},
        {"antialias": True},
        {"multi_label": True},
        {"nms_iou": 0.7},
    ],
)
def test_calibration_rejects_other_pipeline_and_names_option(model_path, options):
    calibration = write_stored_file(RUNWAY_CALIBRATION, Detector(model_path), is_released=False)
    with pytest.raises(InputError, match=f"stored.json was made with .*`{next(iter(options))}=`"):
        Detector(model_path, calibration=calibration, **options)


def test_calibration_accepts_alias_of_its_layout(model_path):
    calibration = write_stored_file(RUNWAY_CALIBRATION, Detector(model_path), is_released=False)
    assert Detector(model_path, calibration=calibration, layout="yolo11", max_detections=5).layout_name == "yolo11"


def test_calibrate_records_pipeline_and_monitor_rejects_another(sysuq, tmp_path):
    shutil.copytree(RUNWAY_MODEL.parents[2] / "bags/gusts_clear", tmp_path / "bag")
    model = ("bag", "--model", RUNWAY_MODEL, "--end", 20)
    sysuq("calibrate", *model, "--no-images", "-o", "calibration.json")
    sysuq("monitor", *model, "--calibration", "calibration.json", "--channel-order", "bgr", error="--channel-order")


@pytest.mark.parametrize("options", [{"antialias": True}, {"preprocessing": "legacy"}, {"multi_label": True}])
def test_cache_key_covers_pipeline(model_path, inferences, options):
    common = {
        "model": model_path,
        "class_map": {"0": "pedestrian"},
        "sweep": False,
        "trust_inputs": True,
        "designs": ["naive"],
    }
    for run_options in ({}, {"preprocessing": "native"}, options):
        evaluate("scene", **common, **run_options)
    assert len(inferences) == 2 * 6
