"""Share the compilation of an empty cache between processes, because numba compiles on one core.

A lock on each kernel makes one process compile it, while the others wait and then load it.
"""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from numba.core import config

if sys.platform != "win32":
    import fcntl

WORKER_MODULE = "sysuq_ros.cli.compile_workloads"
LOCK_TIMEOUT_S = 60  # the holder may be suspended
LOCK_POLL_PERIOD_S = 0.05

_requested_workloads: list[str] = []
_workers: list[subprocess.Popen[bytes]] = []  # a worker exits when its standard input closes


def request_background_compilation(*workload_names: str) -> None:
    """Run these workloads of WORKER_MODULE in another process, from this one's first cache miss until its exit.

    They should hold the kernels that this process needs last.
    """
    _requested_workloads[:] = workload_names


def compile_in_one_process(dispatcher: Any, cache_directory: Path) -> None:
    """Make the numba `dispatcher` load, compile and save under its kernel's lock after a cache miss.

    `cache_directory` is the value of NUMBA_CACHE_DIR for a background process.
    """
    cache = dispatcher._cache
    compile_kernel, save_kernel = dispatcher._compiler.compile, cache.save_overload

    def load_or_compile(argument_types: tuple[Any, ...], return_type: Any) -> Any:
        _start_requested_worker(cache_directory)
        with _hold_lock(Path(cache.cache_path) / f"{dispatcher.__name__}.lock"):
            if (result := cache.load_overload(argument_types, dispatcher.targetctx)) is None:
                result = compile_kernel(argument_types, return_type)
                save_kernel(argument_types, result)
        return result

    dispatcher._compiler.compile = load_or_compile
    cache.save_overload = lambda *_: None  # numba would save again, without the lock


@contextmanager
def _hold_lock(path: Path) -> Iterator[None]:
    """Wait up to LOCK_TIMEOUT_S for the lock on `path`. Without it, a kernel is at worst compiled twice."""
    with ExitStack() as stack:
        with suppress(OSError):
            descriptor = stack.enter_context(path.open("ab")).fileno()
            deadline = time.monotonic() + LOCK_TIMEOUT_S
            while sys.platform != "win32" and time.monotonic() < deadline:
                with suppress(BlockingIOError):
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(LOCK_POLL_PERIOD_S)
        yield


def _start_requested_worker(cache_directory: Path) -> None:
    if _workers or not _requested_workloads or config.NUMBA_DEFAULT_NUM_THREADS == 1:
        return
    with suppress(OSError):
        worker = subprocess.Popen(
            [sys.executable, "-m", WORKER_MODULE, *_requested_workloads],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,  # this process compiles whatever the worker does not, and reports any error
            cwd=Path(__file__).parents[2],  # `-m` imports from there, and not from the user's directory
            env=os.environ | {"NUMBA_CACHE_DIR": str(cache_directory.absolute())},
        )
        _workers.append(worker)
