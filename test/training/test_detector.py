import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from support.scenes import write_squares_scene

from sysuq_ros import Detector, DetectorSettings, evaluate

TRAINING_END_S = 1.2


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    """One run of `sysuq train detector`, in a subprocess, which also shows what libraries print at exit."""
    directory = tmp_path_factory.mktemp("training")
    scenes = [write_squares_scene(directory / f"scene{seed}", seed) for seed in range(3)]
    model_path = directory / "model.onnx"
    arguments = ["train", "detector", *scenes, "--end", str(TRAINING_END_S), "--steps", "150", "-o", model_path]
    process = subprocess.run([sys.executable, "-m", "sysuq_ros", *arguments], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return SimpleNamespace(scenes=scenes, model_path=model_path, stderr=process.stderr)


@pytest.fixture
def evaluate_model(training):
    def run_evaluation(scene, **options):
        return evaluate(scene, model=training.model_path, sweep=False, designs=["naive"], **options)

    return run_evaluation


def has_training_overlap_warning(results):
    return any("trained on" in warning for warning in results.doubts)


def test_training_prints_no_library_messages(training):
    assert [line for line in training.stderr.splitlines() if not line.startswith("note:")] == []


def test_exported_detector_has_metadata(training):
    detector = Detector(DetectorSettings(model=training.model_path))
    assert (detector.layout_name, detector.classes) == ("fcos_dense", ("pedestrian",))


def test_trained_detector_generalizes_to_unseen_scene(evaluate_model, tmp_path):
    results = evaluate_model(write_squares_scene(tmp_path / "unseen", 3))
    assert results.detector.recall > 0.9
    assert results.trackers["naive"].mota > 0.6


def test_evaluation_warns_on_training_frames(evaluate_model, training):
    assert has_training_overlap_warning(evaluate_model(training.scenes[0], start=0))


def test_evaluation_recognises_training_images_with_other_labels(evaluate_model, training, tmp_path):
    scene = shutil.copytree(training.scenes[0], tmp_path / "relabelled")
    labels = np.loadtxt(scene / "gt/gt.txt", delimiter=",")
    labels[:, 2] += 1
    np.savetxt(scene / "gt/gt.txt", labels, "%g", ",")
    assert has_training_overlap_warning(evaluate_model(scene))


def test_evaluation_accepts_frames_after_training_range(evaluate_model, training):
    results = evaluate_model(training.scenes[0], start=TRAINING_END_S)
    assert not has_training_overlap_warning(results)
    assert results.recordings[0].frames == 12
    assert min(results.table("tracks")["first_frame"]) == 13
