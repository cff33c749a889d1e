"""Temporary disk storage for arrays, so that an evaluation holds only one recording in memory."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sysuq_ros.core.arrays import NamedArrays
from sysuq_ros.core.chunks import get_chunk_size
from sysuq_ros.core.temporary_directories import create_temporary_directory, remove_abandoned_directories

# A store keeps about one chunk (4 MB) in memory, so that a small evaluation never touches the disk.
IN_MEMORY_BYTES_PER_ROW = 42
MIN_MAPPED_BYTES = 4 << 20  # smaller files are read, since each live mapping holds a file descriptor


class SpillStore:
    """Writes arrays to .npy files in one temporary directory.

    The directory is removed when the store and all its handles are released, or when the process exits.
    """

    def __init__(self) -> None:
        remove_abandoned_directories()  # also in a run that is too small to spill
        self._in_memory_bytes = 0
        self._file_indices = count()

    def put(self, arrays: NamedArrays) -> "SpilledArrays":
        """Store a snapshot of `arrays`, and return the handle that loads it."""
        return SpilledArrays(self, {name: self._store_array(np.asarray(array)) for name, array in arrays.items()})

    def _store_array(self, array: NDArray[Any]) -> NDArray[Any] | Path:
        if self._in_memory_bytes + array.nbytes <= IN_MEMORY_BYTES_PER_ROW * get_chunk_size():
            self._in_memory_bytes += array.nbytes
            return array.copy()  # a view would keep its base array alive
        path = self._directory / f"{next(self._file_indices)}.npy"
        np.save(path, array, allow_pickle=False)
        return path

    @cached_property
    def _directory(self) -> Path:
        directory = create_temporary_directory()
        weakref.finalize(self, directory.cleanup)
        return Path(directory.name)


@dataclass(frozen=True, eq=False, repr=False)
class SpilledArrays:
    """A handle to arrays in a SpillStore."""

    store: SpillStore  # keeps the directory alive
    sources: Mapping[str, NDArray[Any] | Path]

    def load(self) -> NamedArrays:
        """Return writable arrays. Writing to them does not change the stored data."""
        return {name: _load_array(source) for name, source in self.sources.items()}


def _load_array(source: NDArray[Any] | Path) -> NDArray[Any]:
    if not isinstance(source, Path):
        return source.copy()
    # Copy-on-write, because numba would compile every kernel again for read-only arrays.
    return np.asarray(np.load(source, mmap_mode="c" if source.stat().st_size >= MIN_MAPPED_BYTES else None))
