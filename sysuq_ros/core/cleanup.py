"""Cleanup callbacks for a process that exits without unwinding its stack, as a command does on Ctrl-C."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_callbacks: list[Callable[[], object]] = []


@contextmanager
def register_cleanup(callback: Callable[[], object]) -> Iterator[None]:
    """Include `callback` in `run_cleanups` for the duration of the context."""
    _callbacks.append(callback)
    try:
        yield
    finally:
        _callbacks.remove(callback)


def run_cleanups() -> None:
    """Call every registered callback, from any thread. An OSError in one does not skip the others."""
    for callback in _callbacks[::-1]:
        with suppress(OSError):
            callback()
