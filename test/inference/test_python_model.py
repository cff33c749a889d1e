"""Python models: the types that they return, their identity, and every command that runs one."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from support import makers, models
from support.models import find_bright_cells
from support.scenes import read_results, write_squares_scene

from sysuq_ros import Detector, DetectorSettings, InputError, calibrate, compare, evaluate, tune
from sysuq_ros.core.boxes import rotate_boxes
from sysuq_ros.inference.model import load_model

FRAME_COUNT = 12
IMAGE = np.full((64, 128, 3), (200, 100, 50), np.uint8)
BOXES = np.float32([[1, 2, 11, 22], [30, 5, 50, 45], [60, 5, 70, 45]])
SCORES = np.float32([0.5, 0.75, 0.125])
LABELS = np.array([0, 2, 1])
CLASSES = ("car", "bus", "person")
QUICK = {"designs": ["naive"], "sweep": False}


def load(model, **options):
    return load_model(DetectorSettings(model=model, **options))


def get_names(detections):
    return [detections.classes[label] for label in detections.labels]


@pytest.fixture
def scenes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return [write_squares_scene(f"scene{seed}", seed, FRAME_COUNT) for seed in range(2)]


class CountingModel:
    def __init__(self, score_scale=1.0):
        self.score_scale = score_scale
        self.call_count = 0

    def __call__(self, image):
        self.call_count += 1
        boxes, scores, names = find_bright_cells(image)
        return boxes, scores * self.score_scale, names


def make_supervision_result(with_names):
    import supervision

    data = {"class_name": np.array(CLASSES)[LABELS]} if with_names else {}
    return supervision.Detections(xyxy=BOXES, confidence=SCORES, class_id=LABELS, data=data)


def make_ultralytics_result(**columns):
    import torch
    from ultralytics.engine.results import Results

    return [Results(IMAGE, "", dict(enumerate(CLASSES)), **{key: torch.tensor(rows) for key, rows in columns.items()})]


def make_torchvision_result():
    import torch

    boxes = torch.tensor(BOXES, requires_grad=True)
    return {"boxes": boxes, "scores": torch.tensor(SCORES, dtype=torch.bfloat16), "labels": torch.tensor(LABELS)}


@pytest.mark.parametrize(
    ("make_result", "classes"),
    [
        (lambda: (BOXES.tolist(), SCORES.tolist(), ["car", "person", "bus"]), None),
        (lambda: (BOXES, SCORES, LABELS), CLASSES),
        (lambda: make_supervision_result(with_names=True), None),
        (lambda: make_supervision_result(with_names=False), CLASSES),
        (lambda: make_ultralytics_result(boxes=np.column_stack((BOXES, SCORES, LABELS))), None),
        (make_torchvision_result, CLASSES),
    ],
)
def test_python_model_converts_result_type(make_result, classes):
    detections = load(lambda _: make_result(), classes=classes)(IMAGE)
    assert (detections.boxes.tolist(), detections.scores.tolist()) == (BOXES[[1, 0]].tolist(), [0.75, 0.5])
    assert get_names(detections) == ["person", "car"]


def test_python_model_keeps_rotation_of_oriented_boxes():
    import supervision

    (result,) = make_ultralytics_result(obb=np.array([[50, 30, 40, 10, 0.5, 0.9, 1]]))
    corners, vertex_offsets = rotate_boxes(np.array([[50.0, 30, 40, 10]]), np.array([0.5]))
    for value in (result, supervision.Detections.from_ultralytics(result)):
        detections = load(lambda _, value=value: value)(IMAGE)
        np.testing.assert_allclose(detections.boxes, corners, atol=1e-4)
        np.testing.assert_allclose(detections.vertex_offsets, vertex_offsets, atol=1e-4)


def test_python_model_keeps_labels_across_frames():
    import supervision

    results = iter([supervision.Detections.empty(), (BOXES[:1], [1], ["bus"]), [], (BOXES[:2], [1, 1], ["car", "bus"])])
    model = load(lambda _: next(results))
    frames = [model(IMAGE).as_boxes(model.classes) for _ in range(4)]
    assert [frame.classes for frame in frames] == [(), ("bus",), ("bus",), ("bus", "car")]
    assert frames[3].label.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("result", "pattern"),
    [
        (None, "NoneType holds no boxes"),
        ((BOXES, SCORES), "of length 2"),
        ((BOXES, ["a", "b", "c"], SCORES), "scores are not.*order"),
        ((BOXES, LABELS, SCORES), "classes are not integers"),
        ((BOXES, SCORES[:2], LABELS), r"scores have the shape \(2,\)"),
        ((BOXES[None], SCORES, LABELS), r"shape \(1, 3, 4\)"),
        ((BOXES / 128, SCORES, LABELS), "fractions"),
        (([[30, 30, 10, 10]], [0.9], [0]), "not width and height"),
        ((BOXES * np.nan, SCORES, LABELS), "not finite"),
        ((BOXES, SCORES * 100, LABELS), r"12\.5 to 75"),
        ((BOXES, SCORES * np.nan, LABELS), "nan"),
        ((BOXES, SCORES, LABELS + 1), "index 3.*`classes=`"),
        ((BOXES, SCORES, ["car", "car", "persn"]), "did you mean 'person'"),
    ],
)
def test_python_model_rejects_invalid_result(result, pattern):
    with pytest.raises(InputError, match=f"<lambda>.*{pattern}"):
        load(lambda _: result, classes=CLASSES)(IMAGE)


def test_python_model_error_keeps_cause():
    with pytest.raises(InputError, match="ZeroDivisionError") as error:
        load(lambda _: 1 / 0)(IMAGE)
    assert isinstance(error.value.__cause__, ZeroDivisionError)


@pytest.mark.parametrize(
    "options", [{"layout": "yolov8"}, {"device": "cuda"}, {"input_size": "64x64"}, {"batch_size": 4}]
)
def test_python_model_rejects_option_without_effect(options):
    with pytest.raises(InputError, match=f"`{next(iter(options))}=`"):
        load(find_bright_cells, **options)


def test_python_classifier_returns_probabilities():
    model = load(lambda image: image[0, 0] / 350, layout="classifier")
    assert (model.task, model(IMAGE).tolist()) == ("classifier", pytest.approx([4 / 7, 2 / 7, 1 / 7]))
    with pytest.raises(InputError, match="probabilit"):
        model(IMAGE * 0)


def test_ultralytics_model_gets_bgr_and_wrapper_must_pass_it(tmp_path):
    from ultralytics import YOLO

    metadata = {"task": "detect", "imgsz": "[320, 320]", **makers.ULTRALYTICS_METADATA}
    path = models.save_image_dependent_model(tmp_path / "model.onnx", "yolov8", (1, 3, 320, 320), **metadata)
    image = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    yolo = YOLO(str(path), task="detect")
    expected = Detector(path, min_score=0.05)(image)
    assert load(yolo, min_score=0.05)(image).scores == pytest.approx(expected.scores, abs=1e-6)
    assert len(expected.scores)
    with pytest.raises(InputError, match=r"image\[\.\.\., ::-1\]"):
        load(lambda image: yolo(image))(image)


def test_torchvision_detector_runs_and_is_identified_by_its_state():
    import torch
    from torchvision.models.detection import FCOS
    from torchvision.models.detection.anchor_utils import AnchorGenerator

    torch.manual_seed(0)
    backbone = torch.nn.Conv2d(3, 32, 16, 16)
    backbone.out_channels = 32
    network = FCOS(backbone, 3, 64, 128, anchor_generator=AnchorGenerator(((16,),), ((1.0,),)), score_thresh=0.01)
    with pytest.raises(InputError, match=r"eval\(\)"):
        load(network)
    model = load(network.eval(), min_score=0.01, classes=CLASSES)
    image = np.random.default_rng(0).integers(256, size=(64, 128, 3), dtype=np.uint8)
    (expected,) = network([torch.from_numpy(image).permute(2, 0, 1) / 255])
    has_area = (expected["boxes"][:, 2:] > expected["boxes"][:, :2]).all(dim=1)
    assert has_area.any()
    assert model(image).boxes.tolist() == expected["boxes"][has_area].tolist()

    digests = [model.sha256, load(network).sha256]
    network.nms_thresh = 0.3
    digests.append(load(network).sha256)
    backbone.bias.data += 1
    digests.append(load(network).sha256)
    backbone.register_forward_hook(lambda *_: None)
    assert (digests[0] == digests[1], len(set(digests) - {None}), load(network).sha256) == (True, 3, None)


def test_evaluate_gives_same_sweep_for_function_and_onnx_file(scenes):
    def predict_and_overwrite(image):
        result = find_bright_cells(image)
        image[:] = 0
        return result

    options = {"designs": ["naive"], "robustness": {"samples": 3}}
    expected = evaluate(scenes, model=models.save_bright_cell_detector("model.onnx"), **options)
    results = evaluate(scenes, model=predict_and_overwrite, **options)
    assert results.detector.recall == expected.detector.recall == 1
    assert results.table("sweep")["sample_mean"] == expected.table("sweep")["sample_mean"]
    results.save("out")
    assert read_results()["settings"]["detector"]["model"] == "predict_and_overwrite"


def test_cache_is_used_only_for_model_with_version(scenes):
    model = CountingModel()
    call_counts = []
    for version in (None, None, "1", "1", "2"):
        model.model_version, model.call_count = version, 0
        evaluate(scenes[0], model=model, **QUICK)
        call_counts.append(model.call_count)
    assert call_counts == [FRAME_COUNT] * 3 + [0, FRAME_COUNT]


def test_compare_distinguishes_two_instances(scenes):
    comparison = compare(scenes, model=[CountingModel(), CountingModel(score_scale=0.1)])
    assert (comparison.old.detections, comparison.new.detections) == (2 * 2 * FRAME_COUNT, 0)


def test_detector_object_keeps_its_settings_and_shares_cache_of_its_file(scenes, inferences):
    path = models.save_bright_cell_detector("model.onnx")
    evaluate(scenes[0], model=path, **QUICK)
    results = evaluate(scenes[0], model=Detector(path, min_score=0.993), **QUICK)
    assert len(inferences) == FRAME_COUNT
    assert (results.settings.detector.min_score, 0 < results.detector.recall < 1) == (0.993, True)


def test_model_with_predict_batch_gets_lists(scenes):
    batch_sizes = []

    class BatchModel:
        def predict_batch(self, images):
            batch_sizes.append(len(images))
            return list(map(find_bright_cells, images))

    assert evaluate(scenes[0], model=BatchModel(), **QUICK).detector.recall == 1
    assert sorted(batch_sizes) == [4, 8]


def test_calibrate_and_tune_record_identity_of_function(scenes):
    model = CountingModel()
    model.model_version = "1"
    recordings = [write_squares_scene(f"long{seed}", seed, 40) for seed in range(3)]
    calibrated = calibrate(recordings, model=model, use_images=False)
    origin = tune(recordings, model=model, trials=40).fitted.origin
    assert (origin.classes, origin.model_sha256) == (("pedestrian",), load(model).sha256)
    calibrated.save("calibration.json")
    model.model_version = "2"
    with pytest.raises(InputError, match="another model"):
        evaluate(scenes, model=model, calibration="calibration.json")


@pytest.fixture
def module_path(tmp_path, monkeypatch):
    """A module in the directory `study`, which leaves a file when it is imported."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    path = tmp_path / "study" / "cell_model.py"
    path.parent.mkdir()
    path.write_text(
        "from support.models import find_bright_cells as predict\nopen(__file__ + '.imported', 'w').close()"
    )
    yield path
    sys.modules.pop("cell_model", None)


def test_command_imports_model_from_working_directory(sysuq, scenes, module_path):
    module_path.rename("cell_model.py")
    sysuq("evaluate", scenes[0], "--model", "cell_model:predict", "--no-sweep", "-o", "out")
    assert read_results()["detector"]["recall"] == 1
    assert "--model cell_model:predict" in json.dumps(read_results())


@pytest.mark.parametrize(("name", "cause"), [("absent_module:predict", "ModuleNotFoundError"), ("math:pi", "3.14")])
def test_command_rejects_name_that_is_no_model(sysuq, scenes, module_path, name, cause):
    sysuq("evaluate", scenes[0], "--model", name, error=cause)


@pytest.mark.parametrize(
    "command",
    [
        ("evaluate",),
        ("evaluate", "--dry-run"),
        ("tune", "-o", "out"),
        ("calibrate", "-o", "out"),
        ("track", "-o", "out.txt"),
    ],
)
def test_study_file_imports_model_only_with_permission(sysuq, scenes, module_path, command):
    study = module_path.with_name("study.yaml")
    study.write_text("recordings: [../scene0]\ndetector: {model: 'cell_model:predict'}\nrobustness: {sweep: false}")
    sysuq(*command, study, error="--allow-commands")
    assert not Path(f"{module_path}.imported").exists()
    if command[0] in ("evaluate", "track"):
        sysuq(*command, study, "--allow-commands")
        assert Path(f"{module_path}.imported").exists()
