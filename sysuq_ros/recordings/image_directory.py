"""Directories of image files: video frames, frames exported for labelling, and classification datasets."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import cv2
import numpy as np

from sysuq_ros.core.arrays import BoolArray, IntArray, RgbImage
from sysuq_ros.core.errors import InputError, suggest_choice
from sysuq_ros.core.serialization import escape_formula
from sysuq_ros.messages.cdr import NS_PER_SECOND
from sysuq_ros.messages.images import IMAGE_SUFFIXES, LazyImage, read_image_size
from sysuq_ros.recordings.csv_tables import read_table
from sysuq_ros.recordings.source import ImageStream, StampedImages
from sysuq_ros.recordings.timestamps import MAX_STAMP_S

DEFAULT_FRAME_RATE_HZ = 30.0
FRAME_INDEX_FILENAME = "index.csv"
# Seconds and nanoseconds are separate columns, because a spreadsheet keeps only 15 significant digits.
FRAME_INDEX_COLUMNS = ("frame", "file", "sec", "nanosec")
RECORDING_COLUMN = "recording"  # only in an index of several recordings
MAX_NAME_LENGTH = 100  # of a recording's name in a file name

SAMPLED_PAIR_COUNT = 7  # pairs of consecutive images, evenly spaced
THUMBNAIL_SIZE = (8, 8)
# The mean absolute difference between two thumbnails, in grey levels. A car's camera at 10 Hz stays below 10.
MAX_VIDEO_FRAME_DIFFERENCE = 18


@dataclass(frozen=True)
class FrameIndex:
    """The content of index.csv. Element k belongs to frame number k + 1."""

    stamps_ns: IntArray
    filenames: list[str]
    recording_names: list[str] | None  # None in the index of one recording

    def get_recording_mask(self, recording_name: str) -> BoolArray:
        """Return the mask of the frames that were exported from the recording called `recording_name`."""
        if self.recording_names is None:
            return np.ones(len(self.filenames), bool)
        recording_name = escape_formula(recording_name).strip()  # as the index stores it
        if recording_name not in self.recording_names:
            hint = suggest_choice(recording_name, dict.fromkeys(self.recording_names))
            raise InputError(f"`frame_index=` has no frame of a recording called '{recording_name}': {hint}")
        return np.array(self.recording_names) == recording_name


@dataclass(frozen=True)
class ClassificationDataset:
    """Images with one subdirectory per class."""

    files: list[Path]  # in lexicographic order
    labels: IntArray  # indices into `classes`
    classes: tuple[str, ...]  # one empty name if there are no subdirectories

    def read_lazy_image(self, index: int) -> LazyImage:
        return _read_image_file(self.files[index])

    def read_image(self, index: int) -> RgbImage:
        return self.read_lazy_image(index).decode()

    def select_rows(self, indices: IntArray) -> "ClassificationDataset":
        return ClassificationDataset([self.files[index] for index in indices], self.labels[indices], self.classes)


def filter_image_files(files: Iterable[Path]) -> list[Path]:
    return [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]


def list_frame_files(directory: Path) -> list[Path]:
    """Return the images in `directory`, in natural sort order."""
    return sorted(filter_image_files(directory.glob("[!.]*")), key=_get_natural_sort_key)


def list_class_images(directory: Path) -> list[Path]:
    """Return the images in the immediate subdirectories of `directory`, in lexicographic order."""
    return sorted(filter_image_files(directory.glob("[!.]*/[!.]*")), key=str)


def generate_stamps_ns(frame_count: int, frame_rate_hz: float) -> IntArray:
    """Return evenly spaced stamps that start one period after zero."""
    return np.rint(np.arange(1, frame_count + 1) * (NS_PER_SECOND / frame_rate_hz)).astype(np.int64)


def open_image_files(
    files: list[Path], stamps_ns: IntArray, has_timestamps: bool = True, bit_depth: int = 16
) -> ImageStream:
    def read_images() -> StampedImages:
        for stamp_ns, file in zip(stamps_ns.tolist(), files, strict=True):
            yield stamp_ns, _read_image_file(file, bit_depth)

    return ImageStream(lambda: stamps_ns, read_images, files, str(files[0].parent) if files else "", has_timestamps)


def open_image_directory(directory: Path, frame_rate_hz: float | None, bit_depth: int = 16) -> ImageStream:
    """Return the images of `directory`, stamped by `frame_rate_hz`, or else by the index.csv in it."""
    files = list_frame_files(directory)
    index_path = directory / FRAME_INDEX_FILENAME
    if frame_rate_hz or not index_path.exists():
        stamps_ns = generate_stamps_ns(len(files), frame_rate_hz or DEFAULT_FRAME_RATE_HZ)
        return open_image_files(files, stamps_ns, has_timestamps=bool(frame_rate_hz), bit_depth=bit_depth)
    index = read_frame_index(index_path)
    if index.recording_names:
        raise InputError(f"{directory} holds frames of several recordings, to be labelled: give those recordings")
    stamp_by_filename = dict(zip(index.filenames, index.stamps_ns.tolist(), strict=True))
    if unlisted := [file.name for file in files if file.name not in stamp_by_filename]:
        raise InputError(f"{index_path} does not list {unlisted[0]}: remove that image, or give `frame_rate=`")
    files.sort(key=lambda file: stamp_by_filename[file.name])
    return open_image_files(files, np.array([stamp_by_filename[file.name] for file in files]), bit_depth=bit_depth)


def read_classification_dataset(directory: Path) -> ClassificationDataset:
    if files := list_class_images(directory):
        classes, labels = np.unique([file.parent.name for file in files], return_inverse=True)
        return ClassificationDataset(files, labels, tuple(classes.tolist()))
    if files := list_frame_files(directory):
        return ClassificationDataset(files, np.zeros(len(files), np.int64), ("",))
    raise InputError(f"{directory} contains no images: give a directory with one subdirectory per class")


def read_frame_index(path: Path) -> FrameIndex:
    table = read_table(path, FRAME_INDEX_COLUMNS)
    values = table.parse_named_columns(("frame", "sec", "nanosec"))
    if not (is_valid := (np.abs(values) < (2**53, MAX_STAMP_S, NS_PER_SECOND)).all(axis=1)).all():
        raise InputError(
            f"{path}, line {table.rows[is_valid.argmin()].line_number}: frame, sec or nanosec is out of range: "
            "use the file that `sysuq frames` wrote"
        )
    order = np.argsort(values[:, 0])
    frame_numbers, seconds, nanoseconds = values[order].astype(np.int64).T
    stamps_ns = seconds * NS_PER_SECOND + nanoseconds
    filenames = np.array(table.get_text_column("file"))[order].tolist()
    names = np.array(table.get_text_column(RECORDING_COLUMN))[order] if RECORDING_COLUMN in table.header else None
    is_ordered = (np.diff(stamps_ns) > 0) | (False if names is None else names[1:] != names[:-1])
    if not np.array_equal(frame_numbers, np.arange(1, len(frame_numbers) + 1)) or not is_ordered.all():
        raise InputError(
            f"{path} does not list frames 1, 2, 3... in time order: use the file that `sysuq frames` wrote"
        )
    if names is None:
        return FrameIndex(stamps_ns, filenames, None)
    # A file name repeats its recording's name. An edit of only some rows would move their labels to no recording.
    name_parts = [Path(filename).stem.partition("-")[2] for filename in filenames]
    for row in np.flatnonzero(names[1:] != names[:-1]).tolist():
        expected_parts = {convert_to_filename(name.removeprefix("'")) for name in names[row : row + 2]}
        if name_parts[row] == name_parts[row + 1] and len(expected_parts) > 1:
            raise InputError(
                f"{path}: {filenames[row]} and {filenames[row + 1]} are of one recording, which it calls both "
                f"'{names[row]}' and '{names[row + 1]}': use one name"
            )
    return FrameIndex(stamps_ns, filenames, names.tolist())


def convert_to_filename(recording_name: str) -> str:
    """Return the part of an exported image's name that names its recording."""
    return re.sub(r"[^\w-]", "_", recording_name, flags=re.ASCII)[:MAX_NAME_LENGTH]


def are_images_independent(files: Sequence[Path]) -> bool:
    """Return whether most sampled pairs of consecutive `files` differ too much to be frames of one video."""
    if len(files) < 3:
        return False
    indices = np.unique(np.linspace(0, len(files) - 2, SAMPLED_PAIR_COUNT).astype(int)).tolist()
    return sum(_is_scene_change(files[index], files[index + 1]) for index in indices) > len(indices) / 2


def _is_scene_change(first_file: Path, second_file: Path) -> bool:
    if read_image_size(first_file) != read_image_size(second_file):
        return True
    first_thumbnail, second_thumbnail = (
        cv2.resize(_read_image_file(file).decode(), THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA)
        for file in (first_file, second_file)
    )
    return bool(cv2.absdiff(first_thumbnail, second_thumbnail).mean() > MAX_VIDEO_FRAME_DIFFERENCE)


def _read_image_file(file: Path, bit_depth: int = 16) -> LazyImage:
    return LazyImage.from_file_bytes(file.read_bytes(), file, bit_depth)


def _get_natural_sort_key(file: Path) -> tuple[list[str | Decimal], str]:
    """Sort frame_9 before frame_10. A name that is one decimal number, such as a time, sorts by its value."""
    parts = re.split(r"(^\d+\.\d+$|\d+)", file.stem.lower())
    return [Decimal(part) if index % 2 else part for index, part in enumerate(parts)], file.name
