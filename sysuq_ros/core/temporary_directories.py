"""Temporary directories that are removed on exit or, after SIGKILL, by the next run.

A process holds a lock on a file in each of its directories, which the kernel releases however the process ends. A
directory is removed only if it has that file and the lock is free, so a live run's and a user's are never touched.
"""

import os
import platform
import shutil
import sys
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path

if sys.platform != "win32":
    import fcntl

PREFIX = "sysuq-"
HIDDEN_PREFIX = f".{PREFIX}"
# A network file system may not share locks between hosts, so each host removes only its own directories.
LOCK_FILENAME = f".sysuq-lock-{platform.node()}"

_directories: weakref.WeakSet[tempfile.TemporaryDirectory[str]] = weakref.WeakSet()


def create_temporary_directory(parent: Path | None = None) -> tempfile.TemporaryDirectory[str]:
    """Create a directory that `remove_temporary_directories` knows of. Under `parent`, it is a hidden directory."""
    remove_abandoned_directories()
    if parent:
        remove_abandoned_directories(parent)
    directory = tempfile.TemporaryDirectory(prefix=HIDDEN_PREFIX if parent else PREFIX, dir=parent)
    _directories.add(directory)
    descriptor, lock_path = tempfile.mkstemp(dir=directory.name)
    weakref.finalize(directory, os.close, descriptor)
    if _try_lock(descriptor):
        Path(lock_path).rename(Path(directory.name) / LOCK_FILENAME)  # no other process sees it unlocked
    return directory


def remove_temporary_directories() -> None:
    """Remove every temporary directory. Any thread may call this before the process exits without unwinding."""
    for directory in list(_directories):
        directory.cleanup()


def remove_abandoned_directories(parent: Path | None = None) -> None:
    """Remove the temporary directories of dead processes from `parent`, by default the system's temporary directory."""
    prefix = HIDDEN_PREFIX if parent else PREFIX
    with suppress(OSError):
        for directory in (parent or Path(tempfile.gettempdir())).glob(f"{prefix}*"):
            with suppress(OSError), (directory / LOCK_FILENAME).open("r+b") as lock_file:
                if _try_lock(lock_file.fileno()):
                    shutil.rmtree(directory)  # it refuses a symbolic link


def _try_lock(descriptor: int) -> bool:
    """Return whether the exclusive lock was acquired. It is not on a system without locks."""
    if sys.platform == "win32":
        return False
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True
