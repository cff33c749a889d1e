import ast
import subprocess
import sys
from pathlib import Path

import pytest
from support import models

import sysuq_ros
from sysuq_ros import Detector, DetectorSettings
from sysuq_ros.inference.model import load_model


def test_engine_import_does_not_load_onnx_runtime():
    modules = ", ".join(f"sysuq_ros.inference.{name}" for name in ("model", "settings", "outputs", "engine"))
    subprocess.run(
        [sys.executable, "-c", f"import sys, {modules}; assert 'onnxruntime' not in sys.modules"], check=True
    )


def test_session_attribute_is_read_only_in_inference_package():
    package_directory = Path(sysuq_ros.__file__).parent
    readers = {
        path.relative_to(package_directory).parts[0]
        for path in package_directory.rglob("*.py")
        if ".session" in (source := path.read_text(encoding="utf-8"))
        and any(isinstance(node, ast.Attribute) and node.attr == "session" for node in ast.walk(ast.parse(source)))
    }
    assert readers == {"inference"}


@pytest.mark.parametrize(("layout", "task"), [("classifier", "classifier"), ("yolov8", "detector")])
def test_load_model_selects_task_by_layout(tmp_path, layout, task):
    path = models.save_constant_model(tmp_path / "model.onnx", {"out": [[1, 2]]}, layout=layout)
    assert load_model(DetectorSettings(model=path)).task == task


def test_resolved_settings_are_independent_of_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = Detector(models.save_bright_cell_detector("model.onnx"), min_score=0.4)
    settings = model.resolved_settings
    monkeypatch.chdir(tmp_path.parent)
    assert settings.device == model.device
    assert load_model(settings).provenance == model.provenance


def test_detector_reuses_session(tmp_path):
    path = models.save_bright_cell_detector(tmp_path / "model.onnx")
    session = Detector(path).session
    assert Detector(path, session=session).session is session
