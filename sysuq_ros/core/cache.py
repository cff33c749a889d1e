"""A disk cache of arrays, keyed by a hash of their inputs, with least-recently-used eviction."""

import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field

from sysuq_ros.core.files import get_cache_directory
from sysuq_ros.core.settings import Settings
from sysuq_ros.core.temporary_directories import create_temporary_directory

ENTRY_SUFFIX = ".sysuq.npz"  # eviction removes no other files
MANIFEST_KEY = "names of the arrays"


def compute_cache_key(*inputs: Any) -> str:
    return hashlib.sha256(json.dumps(inputs, sort_keys=True, default=str).encode()).hexdigest()


class ArrayCache(Settings):
    folder: Path | None = Field(None, description="By default SYSUQ_CACHE, or ~/.cache/sysuq_ros/results.")
    max_gb: float = Field(10.0, ge=0, description="The size limit. 0 disables the cache.")

    @property
    def root(self) -> Path:
        return self.folder or Path(os.environ.get("SYSUQ_CACHE") or get_cache_directory() / "results")

    def get(self, key: str) -> dict[str, Any] | None:
        """Return the arrays stored under `key`, or None if the entry is missing or corrupt."""
        if not self.max_gb:
            return None
        path = self._get_path(key)
        # A corrupt zip file raises exceptions of many types.
        with suppress(Exception), path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            arrays = dict(archive)
            # The zip directory has no checksum, so a member can go missing without an error.
            if arrays.pop(MANIFEST_KEY).tolist() == list(arrays):
                with suppress(OSError):
                    path.touch()
                return arrays
        return None

    def put(self, entries: Mapping[str, Mapping[str, Any]]) -> None:
        """Store each entry's arrays under its key. A full or read-only disk is not an error."""
        if not self.max_gb:
            return
        with suppress(OSError):
            self.root.mkdir(parents=True, exist_ok=True)
            with create_temporary_directory(self.root) as directory:
                staging_path = Path(directory) / "entry.npz"
                for key, arrays in entries.items():
                    np.savez(staging_path, **{MANIFEST_KEY: list(arrays), **arrays})
                    staging_path.replace(self._get_path(key))
            self._evict_entries()

    def remove(self, key: str) -> None:
        with suppress(OSError):
            self._get_path(key).unlink()

    def _get_path(self, key: str) -> Path:
        return self.root / f"{key}{ENTRY_SUFFIX}"

    def _evict_entries(self) -> None:
        stats = {path: path.stat() for path in self.root.glob(f"*{ENTRY_SUFFIX}")}
        total_bytes = 0
        for path in sorted(stats, key=lambda path: -stats[path].st_mtime_ns):
            total_bytes += stats[path].st_size
            if total_bytes > self.max_gb * 1e9:
                path.unlink()
