"""Reading and hashing input files, and atomic output that never replaces an input."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any, Protocol

from sysuq_ros.core.errors import InputError
from sysuq_ros.core.temporary_directories import create_temporary_directory, remove_abandoned_directories

BAG_SUFFIXES = (".db3", ".mcap", ".bag", ".zstd")
READ_BLOCK_BYTES = 1 << 20


class TextFile(Protocol):
    """A file, or a member of an archive."""

    def read_text(self, encoding: str) -> str: ...


@dataclass
class _ProtectionScope:
    input_paths: set[Path]
    output_paths: set[Path] = field(default_factory=set)  # existing files that will be replaced


_protection_scopes: list[_ProtectionScope] = []
_content_hashes: dict[bytes, str] = {}  # keyed by a hash of the files' paths, sizes and change times


def get_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sysuq_ros"


def read_text(path: TextFile) -> str:
    """Read a UTF-8 file and mark it as an input."""
    if isinstance(path, Path):
        mark_as_input(path)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: check the path, or save the file as UTF-8") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from None


def read_json(path: TextFile) -> Any:
    try:
        return json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}): check the path, or regenerate the file") from None


def hash_files(paths: Iterable[Path]) -> str:
    """Return the SHA-256 of the files' concatenated contents. Unchanged files are read only once per process."""
    paths = list(paths)
    mark_as_input(*paths)
    metadata_digest = hashlib.sha256()  # the paths themselves would take a kilobyte per frame of an image directory
    for path in paths:
        stat = path.stat()
        metadata_digest.update(repr((os.path.realpath(path), stat.st_size, stat.st_ctime_ns)).encode())
    if (key := metadata_digest.digest()) not in _content_hashes:
        _content_hashes[key] = _hash_contents(paths)
    return _content_hashes[key]


def _hash_contents(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(READ_BLOCK_BYTES):
                digest.update(block)
    return digest.hexdigest()


@contextmanager
def protect_inputs(input_paths: Iterable[Path] = ()) -> Iterator[None]:
    """Prevent `input_paths`, and every file read in this context, from being replaced even with `overwrite`.

    Whichever comes second, the read or the write, raises InputError.
    """
    _protection_scopes.append(_ProtectionScope(set(input_paths)))
    try:
        yield
    finally:
        _protection_scopes.pop()


def mark_as_input(*paths: Path) -> None:
    """Add `paths` to the inputs of every active `protect_inputs` context."""
    for scope in _protection_scopes:
        _check_disjoint(paths, scope.output_paths)
        scope.input_paths.update(paths)


def _check_replaceable(path: Path) -> None:
    if not path.is_file():
        return
    if path.suffix.lower() in BAG_SUFFIXES or path.name == "metadata.yaml":
        raise InputError(f"{path} belongs to a bag, and bags are never replaced: choose another output path")
    for scope in _protection_scopes:
        _check_disjoint(scope.input_paths, [path])
        scope.output_paths.add(path)


def _check_disjoint(input_paths: Iterable[Path], output_paths: Iterable[Path]) -> None:
    for output_path, input_path in product(output_paths, input_paths):
        if input_path.exists() and input_path.samefile(output_path):
            raise InputError(
                f"{output_path} is an input of this command, and cannot be replaced: choose another output path"
            )


def check_output_path(path: Path, *, overwrite: bool = False, is_directory: bool = False) -> None:
    """Raise InputError unless `path` is unused or may be replaced. Call it before long work too, to fail early."""
    if is_directory:
        remove_abandoned_directories(path)
    if not path.exists() or (is_directory and path.is_dir() and not any(path.iterdir())):
        return
    if path.is_dir() != is_directory:
        raise InputError(
            f"{path} exists and is {'not ' if is_directory else ''}a directory: choose another output path"
        )
    if not overwrite:
        raise InputError(f"{path} exists: choose another output path, or remove it first")
    _check_replaceable(path)


@contextmanager
def stage_output(path: Path, *, overwrite: bool = False, is_directory: bool = False) -> Iterator[Path]:
    """Yield a staging path with the same name as `path`, and move it to `path` if the context exits normally.

    In an existing directory, only the files that were written are replaced.
    """
    check_output_path(path, overwrite=overwrite, is_directory=is_directory)
    path = path.resolve()
    is_merge = path.is_dir()
    # A rename is atomic only within one file system.
    staging_parent = path if is_merge else next(parent for parent in path.parents if parent.exists())
    with create_temporary_directory(staging_parent) as directory:
        staging_path = Path(directory) / path.name
        yield staging_path
        if is_merge:
            for staged_file in staging_path.iterdir():
                _check_replaceable(path / staged_file.name)
            for staged_file in staging_path.iterdir():
                staged_file.replace(path / staged_file.name)
        else:
            check_output_path(path, overwrite=overwrite, is_directory=is_directory)
            path.parent.mkdir(parents=True, exist_ok=True)
            staging_path.replace(path)
