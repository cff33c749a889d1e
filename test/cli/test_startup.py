import os
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support.manual import REPOSITORY_ROOT

import sysuq_ros


@pytest.mark.parametrize(
    ("command", "expected_text", "heavy_packages"),
    [
        ((), "evaluate", {"numpy", "pydantic", "numba"}),
        (("evaluate",), "--frame-rate", {"numpy", "numba"}),  # Typer itself imports pydantic for a subcommand
    ],
)
def test_help_imports_no_heavy_package(command, expected_text, heavy_packages):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "sysuq_ros", *command, "--help"], capture_output=True, text=True
    )
    assert expected_text in result.stdout
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert not imported & heavy_packages


def test_ros_package_version_matches_python_package():
    assert ElementTree.parse(REPOSITORY_ROOT / "package.xml").findtext("version") == sysuq_ros.__version__


def test_kernel_runs_without_writable_cache(tmp_path):
    # A file where a directory is expected prevents writing even for root.
    (tmp_path / "file").touch()
    package_directory = shutil.copytree(
        Path(sysuq_ros.__file__).parent, tmp_path / "sysuq_ros", ignore=shutil.ignore_patterns("__pycache__", "models")
    )
    (package_directory / "metrics/__pycache__").touch()
    environment = os.environ | dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(tmp_path / "file"))
    code = "import sysuq_ros; print(sysuq_ros.dece([0.75], [1]).value)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment) == b"0.25\n"


def test_loading_model_starts_no_telemetry(tmp_path):
    """With telemetry, ONNX Runtime stores a device id and an event queue in the home directory."""
    code = (
        "from sysuq_ros.inference.settings import RUNWAY_MODEL; from sysuq_ros.inference.onnx_model import OnnxModel; "
        "OnnxModel(RUNWAY_MODEL, 'cpu')"
    )
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    environment |= dict.fromkeys(("HOME", "XDG_CACHE_HOME"), str(tmp_path))
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
    assert not list(tmp_path.rglob(".onnxruntime"))
