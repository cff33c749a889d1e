import os
import select
import signal
import subprocess
import sys

import pytest
from support.manual import REPOSITORY_ROOT

from sysuq_ros import evaluate
from sysuq_ros.cli.interrupts import exit_on_interrupt

BAG = REPOSITORY_ROOT / "bags/gusts_clear"

PREAMBLE = """
import signal, sys, threading
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with SIGINT ignored
"""
INTERRUPT_WHILE_WRITING_REPORT = """
from sysuq_ros.cli.main import main

def interrupt(event, arguments):
    if event == "open" and str(arguments[0]).endswith("out/report.html"):
        signal.raise_signal(signal.SIGINT)

sys.addaudithook(interrupt)
main()
"""
INTERRUPT_IN_CALLBACK = """
from sysuq_ros.cli.main import main

def interrupt(frame, event, _):
    if event == "call" and {condition}:
        sys.setprofile(None)
        signal.raise_signal({signal_number})

threading.setprofile(interrupt)
main()
"""
INTERRUPT_IN_ENDLESS_KERNEL = """
import ctypes
from pathlib import Path
import numba
from sysuq_ros.cli.interrupts import exit_on_interrupt
from sysuq_ros.core.files import stage_output

raise_signal = ctypes.CDLL(None)["raise"]
raise_signal.argtypes, raise_signal.restype = [ctypes.c_int], ctypes.c_int

@numba.njit(nogil=True)
def loop_forever(signal_number):
    raise_signal(signal_number)
    while True:
        raise_signal(0)

with exit_on_interrupt(), stage_output(Path("out.txt"), overwrite=True) as staging_path:
    staging_path.write_text("partial")
    loop_forever({signal_number})
"""
INTERRUPT_DURING_EXTERNAL_COMMAND = """
from pathlib import Path
from sysuq_ros.cli.interrupts import exit_on_interrupt
from sysuq_ros.evaluation.external_command import run_command

# The command reads its input first, so that it interrupts only once run_command waits for it.
script = "read line; exec 3> pipe; kill -INT $PPID; exec sleep 60"
with exit_on_interrupt():
    run_command(["sh", "-c", script], {}, Path(), 60, "start")
"""
KERNEL_RETURNS_ARRAY = "frame.f_code.co_name == '_numba_unpickle'"
LLVM_LOADS_KERNEL = "frame.f_code.co_name == '_raw_object_cache_notify'"


def assert_exits_on_interrupt(directory, script, *arguments):
    command = [sys.executable, "-c", PREAMBLE + script, *map(str, arguments)]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (130, "")


@pytest.fixture(scope="module")
def compiled_kernels():
    """Fill the kernel cache, since compiling under a profiler is very slow."""
    evaluate(BAG, end=1)


def test_interrupt_while_writing_preserves_previous_results(tmp_path):
    (tmp_path / "out").mkdir()
    previous_files = {tmp_path / "out" / name: "previous" for name in ("results.json", "report.html")}
    for path, text in previous_files.items():
        path.write_text(text)
    arguments = ("evaluate", BAG, "--end", 1, "--out", "out", "--overwrite")
    assert_exits_on_interrupt(tmp_path, INTERRUPT_WHILE_WRITING_REPORT, *arguments)
    assert list(tmp_path.iterdir()) == [tmp_path / "out"]
    assert {path: path.read_text() for path in (tmp_path / "out").iterdir()} == previous_files


@pytest.mark.parametrize(
    ("signal_number", "condition"),
    [(signal.SIGINT, KERNEL_RETURNS_ARRAY), (signal.SIGTERM, LLVM_LOADS_KERNEL)],
    ids=["numba", "llvm"],
)
def test_interrupt_in_compiled_callback_leaves_no_output(compiled_kernels, tmp_path, signal_number, condition):
    script = INTERRUPT_IN_CALLBACK.format(signal_number=int(signal_number), condition=condition)
    assert_exits_on_interrupt(tmp_path, script, "evaluate", BAG, "--end", 1, "-o", "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_interrupt_in_endless_kernel_removes_staged_output(tmp_path, signal_number):
    (output_path := tmp_path / "out.txt").write_text("complete")
    assert_exits_on_interrupt(tmp_path, INTERRUPT_IN_ENDLESS_KERNEL.format(signal_number=int(signal_number)))
    assert list(tmp_path.iterdir()) == [output_path]
    assert output_path.read_text() == "complete"


def test_interrupt_kills_external_command(tmp_path):
    os.mkfifo(tmp_path / "pipe")  # the command holds it open for as long as it runs
    read_fd = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    try:
        assert_exits_on_interrupt(tmp_path, INTERRUPT_DURING_EXTERNAL_COMMAND)
        assert select.select([read_fd], [], [], 10)[0], "the command is still running"
    finally:
        os.close(read_fd)


def test_exit_on_interrupt_restores_signal_handlers():
    previous_handler = signal.getsignal(signal.SIGTERM)
    with exit_on_interrupt():
        assert signal.getsignal(signal.SIGTERM) is not previous_handler
    assert signal.getsignal(signal.SIGTERM) is previous_handler
