import os
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import settings

from sysuq_ros.cli.main import main
from sysuq_ros.inference.onnx_model import ImageRunner

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


class CommandOutput(NamedTuple):
    out: str
    err: str


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and os.environ.get("SYSUQ_NO_SKIPS") and "gpu" not in item.name:
        report.outcome, report.longrepr = "failed", f"only GPU tests may skip with SYSUQ_NO_SKIPS: {report.longrepr}"
    return report


@pytest.fixture(scope="session", autouse=True)
def session_cache(tmp_path_factory):
    """Keep module-scoped fixtures out of the user's inference cache."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("SYSUQ_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path_factory):
    """Give each test an empty inference cache."""
    monkeypatch.setenv("SYSUQ_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def data_directory():
    if not os.environ.get("SYSUQ_DATA"):
        pytest.skip("set SYSUQ_DATA to the directory of real data (see docs/reference/development.md)")
    return Path(os.environ["SYSUQ_DATA"]).absolute()


@pytest.fixture(scope="session")
def mot17(data_directory):
    return sorted((data_directory / "tracking/MOT17").iterdir())


@pytest.fixture
def inferences(monkeypatch):
    """A list that gains the shape of each image that a model is run on."""
    image_shapes = []
    run = ImageRunner.run

    def record_and_run(self, image):
        image_shapes.append(image.shape)
        return run(self, image)

    monkeypatch.setattr(ImageRunner, "run", record_and_run)
    return image_shapes


@pytest.fixture
def sysuq(monkeypatch, capfd, tmp_path):
    """A function that runs the command in tmp_path and checks its exit `status`.

    With `error`, the command must print one error line that contains that text, and create no file.
    """
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments, error=None, status=0):
        monkeypatch.setattr(sys, "argv", ["sysuq", *map(str, arguments)])
        capfd.readouterr()
        files_before = set(tmp_path.rglob("*"))
        with pytest.raises(SystemExit) as exit_info:
            main()
        output = CommandOutput(*capfd.readouterr())
        assert exit_info.value.code == (2 if error else status), output.err
        if error:
            assert error in output.err
            assert len(output.err.splitlines()) == 1
            assert set(tmp_path.rglob("*")) == files_before
        return output

    return run_command
