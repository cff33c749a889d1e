"""Exit promptly on SIGINT and SIGTERM, with status 130 and without temporary files.

KeyboardInterrupt cannot do this. Python does not run a signal handler until compiled code returns, and an exception
raised in a callback from numba or LLVM crashes the caller, is swallowed or is replaced. A watchdog thread therefore
receives the signal, cleans up and ends the process, without unwinding the main thread's stack.
"""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from sysuq_ros.core.cleanup import run_cleanups
from sysuq_ros.core.temporary_directories import remove_temporary_directories

INTERRUPT_SIGNALS = (signal.SIGINT, signal.SIGTERM)
INTERRUPT_EXIT_STATUS = 130  # as a shell reports Ctrl-C
REMOVAL_ATTEMPT_COUNT = 3  # a worker thread may create a file while its directory is being removed
SHOW_CURSOR = b"\x1b[?25h\n"  # a progress bar hides the cursor


@contextmanager
def exit_on_interrupt() -> Iterator[None]:
    """Run the watchdog for the duration of the context. Call it from the main thread."""
    read_fd, write_fd = os.pipe()
    os.set_blocking(write_fd, False)
    watchdog = threading.Thread(target=_run_watchdog, args=(read_fd,), daemon=True)
    watchdog.start()
    previous_fd = signal.set_wakeup_fd(write_fd)  # the C-level handler writes each signal's number there at once
    # The Python-level handler blocks the main thread, so that it writes nothing more during the cleanup.
    previous_handlers = {
        signal_number: signal.signal(signal_number, lambda *_: watchdog.join())
        for signal_number in INTERRUPT_SIGNALS
        if signal.getsignal(signal_number) is not signal.SIG_IGN  # a background job ignores SIGINT
    }
    try:
        yield
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
        signal.set_wakeup_fd(previous_fd)
        os.close(write_fd)


def _run_watchdog(read_fd: int) -> None:
    """Read signal numbers from `read_fd` until it is closed, and end the process on an interrupt."""
    while received := os.read(read_fd, 1):
        if received[0] in INTERRUPT_SIGNALS:
            try:
                _clean_up()
            finally:
                os._exit(INTERRUPT_EXIT_STATUS)
    os.close(read_fd)


def _clean_up() -> None:
    run_cleanups()
    for _ in range(REMOVAL_ATTEMPT_COUNT):
        with suppress(OSError):
            remove_temporary_directories()
    if os.isatty(2):
        os.write(2, SHOW_CURSOR)
