"""Ends a process whose callback hangs, so that launch restarts it, and one that does not stop after a signal."""

import faulthandler
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Collection
from types import TracebackType
from typing import NoReturn
from weakref import WeakSet

FAILURE_EXIT_STATUS = 1
DEFAULT_HANG_TIMEOUT_S = 20.0
DEFAULT_CONFIGURE_TIMEOUT_S = 1800.0  # TensorRT can take many minutes to build an engine
SHUTDOWN_TIMEOUT_S = 8.0  # under the 10 s after which launch sends SIGKILL
CHECK_PERIOD_S = 0.25
GIL_TIMEOUT_MARGIN_S = 5.0  # so that the Python thread, whose message is better, reports first


class NodeFailureError(RuntimeError):
    """A fault that a restart of the process may clear."""


class WatchedSection:
    """A context manager around code that must finish within `timeout_s`. One thread uses it, repeatedly."""

    def __init__(self, description: str, parameter_name: str, timeout_s: float) -> None:
        self.description = description
        self.parameter_name = parameter_name
        self.timeout_s = timeout_s
        self.thread_id: int | None = None  # None outside the section
        self.elapsed_s = 0.0

    def __enter__(self) -> None:
        self.elapsed_s = 0.0
        self.thread_id = threading.get_ident()

    def __exit__(self, *_: type[BaseException] | BaseException | TracebackType | None) -> None:
        self.thread_id = None


class Watchdog:
    def __init__(self) -> None:
        self._sections = WeakSet[WatchedSection]()
        self._lock = threading.Lock()

    def create_section(self, description: str, parameter_name: str, timeout_s: float) -> WatchedSection:
        section = WatchedSection(description, parameter_name, timeout_s)
        with self._lock:
            self._sections.add(section)
        return section

    def start(self, stop_signals: Collection[int]) -> None:
        """Start the watchdog's thread. Call it from the main thread, with Python handlers set for `stop_signals`."""
        # Python runs a handler only when the main thread is not hung, but writes to this pipe at once.
        read_descriptor, write_descriptor = os.pipe()
        os.set_blocking(write_descriptor, False)
        signal.set_wakeup_fd(write_descriptor, warn_on_full_buffer=False)
        threading.Thread(target=self._run, args=(read_descriptor, stop_signals), name="watchdog", daemon=True).start()

    def find_hung_section(self, interval_s: float) -> WatchedSection | None:
        """Add `interval_s` to every running section, and return one that has exceeded its timeout.

        Compilation is not counted, and neither is a suspension of the whole process, which shows as a long interval.
        """
        if _is_compiling():
            return None
        for section in self._get_running_sections():
            section.elapsed_s += min(interval_s, 2 * CHECK_PERIOD_S)
            if section.elapsed_s > section.timeout_s:
                return section
        return None

    def _get_running_sections(self) -> list[WatchedSection]:
        with self._lock:
            return [section for section in self._sections if section.thread_id is not None]

    def _run(self, signal_descriptor: int, stop_signals: Collection[int]) -> None:
        checked_at = time.monotonic()
        while True:
            # Native code that hangs with the GIL also stops this thread. faulthandler's timer needs no GIL.
            timeouts_s = [section.timeout_s for section in self._get_running_sections()]
            _exit_after(max(timeouts_s, default=DEFAULT_HANG_TIMEOUT_S) + GIL_TIMEOUT_MARGIN_S)
            has_signal = select.select([signal_descriptor], [], [], CHECK_PERIOD_S)[0]
            if has_signal and any(number in stop_signals for number in os.read(signal_descriptor, 64)):
                _exit_after(SHUTDOWN_TIMEOUT_S + 1)
                time.sleep(SHUTDOWN_TIMEOUT_S)
                _exit_with_error(f"the process did not stop within {SHUTDOWN_TIMEOUT_S:g} s of the signal")
            previous_checked_at, checked_at = checked_at, time.monotonic()
            if section := self.find_hung_section(checked_at - previous_checked_at):
                _exit_with_error(
                    f"{section.description} has hung{_describe_location(section.thread_id)} for over "
                    f"{section.parameter_name}={section.timeout_s:g} s: exiting, so that launch restarts the process"
                )


def _is_compiling() -> bool:
    """Return whether numba is compiling, without importing it into a process that has no kernels."""
    is_compiling = getattr(sys.modules.get("sysuq_ros.core.jit"), "is_compiling", None)
    return bool(is_compiling and is_compiling())


def _describe_location(thread_id: int | None) -> str:
    frame = sys._current_frames().get(thread_id or 0)
    return f" at {frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""


def _exit_after(timeout_s: float) -> None:
    """Replace the deadline at which the process prints every thread's stack and exits with status 1."""
    faulthandler.dump_traceback_later(timeout_s, exit=True, file=2)


def _exit_with_error(message: str) -> NoReturn:
    try:
        os.write(2, f"error: {message}\n".encode())  # the hung thread may hold the lock of sys.stderr
    finally:
        os._exit(FAILURE_EXIT_STATUS)
