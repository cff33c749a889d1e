"""Locate the label files in one file, a directory or a zip archive. Archives are read without extraction."""

import os
import re
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any
from xml.etree.ElementTree import Element, ParseError, fromstring

from sysuq_ros.core.errors import InputError, summarize_error
from sysuq_ros.core.files import TextFile, mark_as_input, read_json, read_text
from sysuq_ros.core.settings import MAX_YAML_BYTES
from sysuq_ros.messages.images import IMAGE_SUFFIXES

MAX_TOTAL_BYTES = 1 << 30  # of all label files, uncompressed
MAX_ARCHIVE_MEMBER_COUNT = 1_000_000
LABEL_SUFFIXES = (".json", ".xml", ".txt", ".csv", ".tsv", ".names", ".labels", ".yaml", ".yml")
CONFIG_SUFFIXES = (".yaml", ".yml")
CONFIG_FILENAMES = ("data.yaml", "dataset.yaml", "data.yml")
CLASS_LIST_FILENAMES = ("labels.txt", "classes.txt", "obj.names", "_darknet.labels")  # the last is Roboflow's
LABEL_STUDIO_NOTES_FILENAME = "notes.json"
AUXILIARY_FILENAMES = (*CLASS_LIST_FILENAMES, "index.csv", LABEL_STUDIO_NOTES_FILENAME)
SPLIT_LIST_FILENAMES = ("train.txt", "val.txt", "valid.txt", "test.txt")
HIDDEN_PATH_PATTERN = re.compile(r"(^|/)\.[^./]")

_FileMap = dict[PurePosixPath, TextFile]


@dataclass(frozen=True)
class ArchiveMember:
    """A `TextFile` in a zip archive."""

    archive: zipfile.ZipFile
    entry: zipfile.ZipInfo

    def __str__(self) -> str:
        return f"{self.archive.filename}/{self.entry.filename}"

    def read_text(self, encoding: str) -> str:
        try:
            with self.archive.open(self.entry) as member:
                data = member.read(self.entry.file_size)  # at most the declared size, whatever the actual size is
        except Exception as error:  # the decompressors have no common exception type
            raise InputError(f"{self} cannot be decompressed ({summarize_error(error)}): export it again") from None
        return data.decode(encoding)


@dataclass(frozen=True)
class LabelFiles:
    """The files that the `labels` setting refers to."""

    path: Path
    documents: _FileMap  # the files that contain labels, by relative path
    class_list: TextFile | None  # one class name per line
    benchmark: str | None = None  # the name of the MOTChallenge sequence, if this is its gt/gt.txt
    # The rest of a YOLO export
    config: TextFile | None = None  # its data.yaml
    image_lists: Sequence[TextFile] = ()  # each with one image path per line
    image_names: Sequence[str] = ()  # of its image files
    subset: str | None = None  # the directory's name, if the lists are outside it and may cover other directories
    has_label_studio_notes: bool = False  # Label Studio writes a label file for each completed task

    @classmethod
    def from_path(cls, path: Path) -> "LabelFiles":
        if not path.exists():
            raise InputError(f"`labels=` {path} does not exist: check the path")
        if path.suffix.lower() == ".zip":
            return cls._from_export(path, *_list_archive_members(path), {})
        if not path.is_dir():
            _check_total_size(path, path.stat().st_size)
            class_list = path.absolute().with_name("labels.txt")  # as CVAT writes it
            has_class_list = class_list.is_file() and not class_list.samefile(path)
            return cls(path, {PurePosixPath(path.name): path}, class_list if has_class_list else None)
        all_paths = list_visible_files(path)
        paths = [file for file in all_paths if _is_label_filename(file.name)]
        _check_total_size(path, sum(file.stat().st_size for file in paths))
        files: _FileMap = {PurePosixPath(file.relative_to(path)): file for file in paths}
        outer_files: _FileMap = {PurePosixPath(file): file for file in _iter_outer_files(path)}
        return cls._from_export(path, files, [file.name for file in all_paths], outer_files)

    @classmethod
    def _from_export(cls, path: Path, files: _FileMap, filenames: list[str], outer_files: _FileMap) -> "LabelFiles":
        """Sort `files` by their role. `outer_files` are those of the export that contains the directory `path`."""
        top_depth = min((len(name.parts) for name in files), default=0)
        image_lists = {
            name: file for name, file in files.items() if len(name.parts) == top_depth and _is_image_list(name, file)
        }
        documents = {
            name: file
            for name, file in files.items()
            if name.name.lower() not in AUXILIARY_FILENAMES
            and name.suffix.lower() not in CONFIG_SUFFIXES
            and name not in image_lists
        }
        if not documents:
            raise InputError(f"{path} contains no label file: check the path")
        all_files = [*files.items(), *outer_files.items()]

        def find_file(names: Sequence[str]) -> TextFile | None:
            return next((file for name, file in all_files if name.name.lower() in names), None)

        configs = [file for name, file in files.items() if name.suffix.lower() in CONFIG_SUFFIXES]
        outer_lists = [] if image_lists else [file for name, file in outer_files.items() if _is_image_list(name, file)]
        directory_name = path.resolve().name
        return cls(
            path,
            documents,
            find_file(CLASS_LIST_FILENAMES),
            config=configs[0] if len(configs) == 1 else find_file(CONFIG_FILENAMES),
            image_lists=[*image_lists.values(), *outer_lists],
            image_names=[name for name in filenames if name.lower().endswith(IMAGE_SUFFIXES)],
            subset=directory_name if outer_lists and directory_name != "labels" else None,
            has_label_studio_notes=find_file([LABEL_STUDIO_NOTES_FILENAME]) is not None,
        )

    @property
    def document(self) -> TextFile:
        """The only label file, for a format that has one."""
        if len(self.documents) > 1:
            examples = ", ".join(map(str, list(self.documents)[:3]))
            raise InputError(
                f"{self.path} contains several label files ({examples}): extract it, and give this recording's file"
            )
        return next(iter(self.documents.values()))

    @cached_property
    def json(self) -> Any:
        """The parsed content of `document`."""
        return read_json(self.document)

    def read_class_names(self) -> list[str] | None:
        if self.class_list is None:
            return None
        return [line.strip() for line in read_text(self.class_list).splitlines() if line.strip()]

    def list_paths(self) -> list[Path]:
        """Return the files on disk: the label files with their lists and configuration, or else the archive."""
        files = (*self.documents.values(), self.class_list, self.config, *self.image_lists)
        return [file for file in files if isinstance(file, Path)] or [self.path]


def parse_xml(file: TextFile) -> Element:
    text = read_text(file).lstrip()
    if "<!DOCTYPE" in text:  # entities can be declared only there
        raise InputError(f"{file} has a DOCTYPE, whose entities could expand without bound: export it again")
    try:
        return fromstring(text)
    except ParseError as error:
        raise InputError(f"{file} is not valid XML ({error}): export it again") from None


def list_visible_files(directory: Path) -> list[Path]:
    """Return the sorted files under `directory`. As in Ultralytics, links are followed and hidden names are skipped."""
    files: list[Path] = []
    visited_directories = set()
    for parent, directory_names, filenames in os.walk(directory, followlinks=True):
        if (real_path := os.path.realpath(parent)) in visited_directories:  # a cycle, or a second link
            directory_names.clear()
            continue
        visited_directories.add(real_path)
        directory_names[:] = sorted(name for name in directory_names if not name.startswith("."))
        files += (Path(parent, name) for name in filenames if not name.startswith("."))
    return sorted(files)


def _iter_outer_files(directory: Path) -> Iterator[Path]:
    """Yield the class lists next to `directory` and, if it is the label directory of a YOLO export, its other files."""
    directory = directory.resolve() if directory.name in ("", "..") else directory.absolute()
    yield from filter(Path.is_file, (directory.parent / name for name in CLASS_LIST_FILENAMES))
    marker_names: tuple[str, ...]
    if "labels" in directory.parts[-2:]:  # labels, labels/SUBSET or SUBSET/labels
        roots, marker_names = directory.parents[:2], (*CONFIG_FILENAMES, LABEL_STUDIO_NOTES_FILENAME)
    elif directory.match("obj_*_data"):
        roots, marker_names = directory.parents[:1], ("obj.data", "obj.names")
    else:
        return
    if root := next((root for root in roots if any((root / name).is_file() for name in marker_names)), None):
        yield from sorted(file for file in root.iterdir() if _is_label_filename(file.name) and file.is_file())


def _is_image_list(name: PurePosixPath, file: TextFile) -> bool:
    if name.suffix.lower() != ".txt" or name.name.lower() in CLASS_LIST_FILENAMES:
        return False
    first_line = read_text(file).lstrip().partition("\n")[0].rstrip().lower()
    return first_line.endswith(IMAGE_SUFFIXES) or name.name.lower() in SPLIT_LIST_FILENAMES


def _is_label_filename(name: str) -> bool:
    return name.lower().endswith(LABEL_SUFFIXES) and not name.lower().startswith(("readme", "."))


def _list_archive_members(path: Path) -> tuple[_FileMap, list[str]]:
    """Return the label files of the zip archive at `path`, and the names of all its files."""
    mark_as_input(path)
    try:
        archive = zipfile.ZipFile(path)
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        raise InputError(f"{path} is not a complete zip archive: export it again") from None
    if len(archive.filelist) > MAX_ARCHIVE_MEMBER_COUNT:
        raise InputError(f"{path} contains over {MAX_ARCHIVE_MEMBER_COUNT:,} files: export fewer at a time")
    visible_entries = [entry for entry in archive.filelist if not HIDDEN_PATH_PATTERN.search(entry.filename)]
    entries = [entry for entry in visible_entries if _is_label_filename(PurePosixPath(entry.filename).name)]
    if any(entry.filename.lower().endswith(CONFIG_SUFFIXES) and entry.file_size > MAX_YAML_BYTES for entry in entries):
        raise InputError(f"{path} contains a YAML file of over {MAX_YAML_BYTES >> 20} MB: remove it")
    _check_total_size(path, sum(entry.file_size for entry in entries))
    if any(entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for entry in entries):
        raise InputError(
            f"{path} uses a compression method other than Deflate, so its size cannot be bounded: "
            "extract it, and give the directory"
        )
    files: _FileMap = {PurePosixPath(entry.filename): ArchiveMember(archive, entry) for entry in entries}
    return files, [entry.filename for entry in visible_entries]


def _check_total_size(path: Path, byte_count: int) -> None:
    if byte_count > MAX_TOTAL_BYTES:
        raise InputError(f"{path} contains over {MAX_TOTAL_BYTES >> 30} GB of labels: export fewer at a time")
