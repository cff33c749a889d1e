import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from sysuq_ros.core.files import stage_output
from sysuq_ros.core.spill import SpillStore

WRITE_AND_WAIT = """
import sys
from pathlib import Path
import numpy as np
from sysuq_ros.core.files import stage_output
from sysuq_ros.core.spill import SpillStore

spilled = SpillStore().put({"values": np.zeros(1 << 20)})
with stage_output(Path(sys.argv[1]), is_directory=True) as staging_path:
    staging_path.mkdir()
    (staging_path / "results.json").write_text("first")
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def start_run(tmp_path, monkeypatch):
    """A function that starts a run, and returns its process once it has spilled and staged its output."""
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))

    def start_process(output_directory):
        command = [sys.executable, "-c", WRITE_AND_WAIT, output_directory]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        process.stdout.readline()
        assert len(list(tmp_path.rglob("*sysuq-*/"))) >= 2
        return process

    return start_process


def write_results(output_directory):
    with stage_output(output_directory, is_directory=True) as staging_path:
        staging_path.mkdir()
        (staging_path / "results.json").write_text("second")


def list_paths(directory):
    return sorted(str(path.relative_to(directory)) for path in directory.rglob("*"))


@pytest.mark.parametrize("output_exists", [False, True])
def test_next_run_removes_directories_of_killed_run(start_run, tmp_path, output_exists):
    if output_exists:
        (tmp_path / "out").mkdir()
    with start_run(tmp_path / "out") as process:
        process.send_signal(signal.SIGKILL)
    write_results(tmp_path / "out")
    assert list_paths(tmp_path) == ["out", "out/results.json", "tmp"]


def test_next_run_keeps_directories_of_live_run_and_of_user(start_run, tmp_path):
    user_directories = [tmp_path / "tmp/sysuq-demo", tmp_path / ".sysuq-abcd1234"]
    for directory in user_directories:
        directory.mkdir()
    with start_run(tmp_path / "first") as process:
        SpillStore()
        write_results(tmp_path / "second")
        assert len(list(tmp_path.rglob("*.npy"))) == 1
    assert process.returncode == 0
    assert (tmp_path / "first/results.json").read_text() == "first"
    assert all(map(Path.exists, user_directories))
