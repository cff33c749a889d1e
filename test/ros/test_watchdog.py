import signal
import subprocess
import sys

import pytest

from sysuq_ros.core import jit
from sysuq_ros.ros.watchdog import CHECK_PERIOD_S, Watchdog

# The main thread blocks in native code, where Python runs no signal handler. PyDLL keeps the GIL, and CDLL releases it.
HUNG_PROGRAM = """
import ctypes, signal, sys, time
from sysuq_ros.ros import watchdog as module
module.SHUTDOWN_TIMEOUT_S = module.GIL_TIMEOUT_MARGIN_S = 1
signal.signal(signal.SIGTERM, lambda *_: None)
watchdog = module.Watchdog()
with watchdog.create_section("the probe", "hang_timeout", float(sys.argv[2])):
    watchdog.start([signal.SIGTERM])
    library, mutex = getattr(ctypes, sys.argv[1])(None), ctypes.create_string_buffer(64)
    time.sleep(0.1)
    print(flush=True)
    library.pthread_mutex_lock(mutex)
    library.pthread_mutex_lock(mutex)
"""


def start_hung_program(library_type, timeout_s):
    command = [sys.executable, "-c", HUNG_PROGRAM, library_type, str(timeout_s)]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    process.stdout.readline()
    return process


def find_hung_section_after(watchdog, duration_s):
    return [watchdog.find_hung_section(CHECK_PERIOD_S) for _ in range(round(duration_s / CHECK_PERIOD_S))][-1]


def test_watchdog_reports_section_after_timeout():
    watchdog = Watchdog()
    section = watchdog.create_section("the probe", "hang_timeout", 2)
    with section:
        assert find_hung_section_after(watchdog, 2) is None
        assert find_hung_section_after(watchdog, CHECK_PERIOD_S) is section
    assert find_hung_section_after(watchdog, 10) is None


def test_watchdog_ignores_suspension_of_process():
    watchdog = Watchdog()
    with watchdog.create_section("the probe", "hang_timeout", 2):
        assert watchdog.find_hung_section(3600) is None


def test_watchdog_ignores_compilation(monkeypatch):
    monkeypatch.setattr(jit, "is_compiling", lambda: True)
    watchdog = Watchdog()
    with watchdog.create_section("the probe", "hang_timeout", 2):
        assert find_hung_section_after(watchdog, 60) is None


@pytest.mark.parametrize(("library_type", "text"), [("CDLL", "hang_timeout=1 s"), ("PyDLL", "Timeout")])
def test_watchdog_ends_process_hung_in_native_code(library_type, text):
    with start_hung_program(library_type, 1) as process:
        assert process.wait(60) == 1
        assert text in process.stderr.read()


def test_sigterm_ends_hung_process():
    with start_hung_program("CDLL", 3600) as process:
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 1
