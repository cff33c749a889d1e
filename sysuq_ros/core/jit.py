"""numba compilation, with a disk cache that is invalidated when a kernel's dependencies change.

numba checks only the file that defines a kernel, and misses edits to callees and constants in other files. So each
module's kernels are cached in a directory named by a hash of its source and of everything that it imports.
"""

import hashlib
import logging
import os
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from io import BytesIO
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import event
from numba.core.caching import IndexDataCacheFile

from sysuq_ros.core.files import get_cache_directory
from sysuq_ros.core.jit_interrupts import offload_first_calls
from sysuq_ros.core.jit_linking import compile_through_ir
from sysuq_ros.core.jit_processes import compile_in_one_process

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

_PACKAGE_PREFIX = "sysuq_ros."
_CHECKSUM_BYTES = 4
# A ROS install and a virtual environment share the cache, and NumPy 1 cannot load NumPy 2's record types.
CACHE_ROOT = Path(os.environ.get("NUMBA_CACHE_DIR") or get_cache_directory()) / f"kernels-numpy-{np.__version__}"
with suppress(OSError):
    CACHE_ROOT.mkdir(parents=True, exist_ok=True)
# On a read-only disk, as in a vehicle, every start compiles.
IS_CACHE_WRITABLE = os.access(CACHE_ROOT, os.W_OK)
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def jit(function: FunctionT, **options: Any) -> FunctionT:
    """Compile `function` in nopython mode on its first call. `options` are passed to `numba.njit`."""
    config = cast(Any, numba.config)
    previous_directory = config.CACHE_DIR
    config.CACHE_DIR = str(CACHE_ROOT / _hash_module(function.__module__))
    try:
        dispatcher: Any = numba.njit(cache=IS_CACHE_WRITABLE, **_OPTIONS, **options)(function)
    finally:
        config.CACHE_DIR = previous_directory
    if config.DISABLE_JIT:
        return function
    compile_through_ir(dispatcher, lambda: numba.njit(no_cpython_wrapper=True, **_OPTIONS, **options)(function))
    if IS_CACHE_WRITABLE:
        dispatcher._cache._cache_file.__class__ = _VerifiedCacheFile
        compile_in_one_process(dispatcher, CACHE_ROOT.parent)
    offload_first_calls(dispatcher)
    return cast(FunctionT, dispatcher)


def jit_inline(function: FunctionT) -> FunctionT:
    """Compile a per-track or per-pair helper for inlining. It has no reference counting, so it cannot allocate."""
    return jit(function, forceinline=True, _nrt=False)


class _VerifiedCacheFile(IndexDataCacheFile):  # type: ignore[misc]
    """Appends a checksum to each cache file, and treats a file that does not match it as a cache miss.

    A power cut can leave a file empty or partly zeroed, and numba would then raise, or run corrupt machine code.
    """

    def save(self, key: Any, data: Any) -> None:
        with suppress(OSError):  # on a full disk, the next start compiles again
            super().save(key, data)

    def _load_index(self) -> Any:
        return super()._load_index() if _has_valid_checksum(self._index_path) else {}

    def _load_data(self, name: str) -> Any:
        return super()._load_data(name) if _has_valid_checksum(self._data_path(name)) else None

    @contextmanager
    def _open_for_write(self, path: str) -> Iterator[BytesIO]:
        buffer = BytesIO()
        yield buffer
        content = buffer.getvalue()
        with super()._open_for_write(path) as file:
            file.write(content + _compute_checksum(content))  # pickle ignores trailing bytes


def _compute_checksum(content: bytes) -> bytes:
    return zlib.crc32(content, 1).to_bytes(_CHECKSUM_BYTES, "little")  # started from 1, so that zeros never match


def _has_valid_checksum(path: str) -> bool:
    try:
        content = Path(path).read_bytes()
    except OSError:
        return False
    return content[-_CHECKSUM_BYTES:] == _compute_checksum(content[:-_CHECKSUM_BYTES])


@cache
def _hash_module(module_name: str) -> str:
    """Hash a module's source and globals. A module with kernels is hashed at its first kernel, after its imports."""
    namespace = vars(sys.modules[module_name])
    digest = hashlib.sha256(Path(namespace["__file__"]).read_bytes())
    for name, value in namespace.items():
        if not name.startswith("_"):  # private globals follow from the source, or are run-time state
            digest.update(_describe_global(value, module_name).encode())
    return digest.hexdigest()[:16]


def _describe_global(value: Any, module_name: str) -> str:
    """Return a constant's value, or the hash of the package module that defines a function, class or instance."""
    if isinstance(value, int | float | str | bytes | np.generic | np.dtype):
        return f"{value!r};"
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{value.tolist()};"
    if isinstance(value, tuple):
        return f"({''.join(_describe_global(element, module_name) for element in value)})"
    source_name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None) or ""
    return _hash_module(source_name) if source_name != module_name and source_name.startswith(_PACKAGE_PREFIX) else ""


class _CompilationListener(event.Listener):  # type: ignore[misc]
    """Logs one warning per process. numba sends the compile event only on a cache miss."""

    has_warned = False
    depth = 0  # of nested compilations, which numba's global lock confines to one thread

    def on_start(self, compile_event: Any) -> None:
        self.depth += 1
        if self.has_warned or not compile_event.data["dispatcher"].py_func.__module__.startswith(_PACKAGE_PREFIX):
            return
        self.has_warned = True
        hint = (
            "Later runs will not, and `sysuq compile` compiles everything ahead"
            if IS_CACHE_WRITABLE
            else "Set NUMBA_CACHE_DIR to a writable directory to cache it"
        )
        logging.getLogger("sysuq_ros").warning(f"this run compiles code, which takes up to half a minute. {hint}")

    def on_end(self, _: Any) -> None:
        self.depth -= 1


_COMPILATION_LISTENER = _CompilationListener()
event.register("numba:compile", _COMPILATION_LISTENER)


@contextmanager
def suppress_compilation_warning() -> Iterator[None]:
    has_warned, _COMPILATION_LISTENER.has_warned = _COMPILATION_LISTENER.has_warned, True
    try:
        yield
    finally:
        _COMPILATION_LISTENER.has_warned = has_warned


def is_compiling() -> bool:
    """Return whether any thread is compiling. It is defined last, since the watchdog can call it during the import."""
    return _COMPILATION_LISTENER.depth > 0
