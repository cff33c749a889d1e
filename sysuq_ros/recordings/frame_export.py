"""Select the frames to label, and write them as image files with the index that joins them to their recordings."""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from sysuq_ros.core.arrays import IntArray
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.serialization import write_csv
from sysuq_ros.messages.cdr import NS_PER_SECOND
from sysuq_ros.recordings.image_directory import (
    FRAME_INDEX_COLUMNS,
    FRAME_INDEX_FILENAME,
    RECORDING_COLUMN,
    convert_to_filename,
)
from sysuq_ros.recordings.source import ImageStream

GOLDEN_RATIO = (1 + 5**0.5) / 2
BISECTION_STEP_COUNT = 100


def select_budget_frames(stamps_by_recording: Mapping[str, IntArray], budget: int) -> dict[str, IntArray]:
    """Return the indices of `budget` frames, evenly spaced over the time of all recordings. Each gets at least one."""
    if budget < len(stamps_by_recording):
        raise InputError(
            f"`budget=` {budget} is less than one frame for each of {len(stamps_by_recording)} recordings: raise it"
        )
    frame_counts = np.array(list(map(len, stamps_by_recording.values())))
    periods_ns = [np.median(np.diff(stamps)) if len(stamps) > 1 else 1 for stamps in stamps_by_recording.values()]
    durations_ns = frame_counts * periods_ns
    low_rate, high_rate = 0.0, 1.0  # in frames per nanosecond
    for _ in range(BISECTION_STEP_COUNT):
        rate = (low_rate + high_rate) / 2
        is_low = (rate * durations_ns).clip(1, frame_counts).sum() < budget
        low_rate, high_rate = (rate, high_rate) if is_low else (low_rate, rate)
    cumulative_counts = np.floor((high_rate * durations_ns).clip(1, frame_counts).cumsum() + 0.5).astype(np.int64)
    selected_counts = np.diff(cumulative_counts, prepend=0)
    # The phase differs between recordings, so that similar ones, such as landings, are not all sampled at one stage.
    phases = (0.5 + GOLDEN_RATIO * np.arange(len(frame_counts))) % 1
    return {
        name: ((np.arange(count) + phase) * frame_count / count).astype(np.int64)
        for name, count, frame_count, phase in zip(
            stamps_by_recording, selected_counts, frame_counts, phases, strict=True
        )
    }


def export_frames(
    images_by_recording: Mapping[str, ImageStream],
    indices_by_recording: Mapping[str, IntArray],
    output_directory: Path,
    advance: Callable[[], None],
) -> None:
    """Write the frames at `indices_by_recording` and their index.csv, calling `advance` after each image.

    File names start with the frame's number in the index, so that every labelling tool sorts them in that order.
    """
    has_several_recordings = len(images_by_recording) > 1
    rows: list[tuple[object, ...]] = []
    output_directory.mkdir()
    for name, images in images_by_recording.items():
        stamps_ns, indices = images.get_stamps_ns(), indices_by_recording[name].tolist()
        name_suffix = f"-{convert_to_filename(name)}" if has_several_recordings else ""
        for image, index in zip(images.read_selected(stamps_ns, indices), indices, strict=True):
            assert image
            codec, data = image.to_file_bytes()
            filename = f"{len(rows) + 1:06d}{name_suffix}.{codec.replace('jpeg', 'jpg')}"
            (output_directory / filename).write_bytes(data)
            rows.append((len(rows) + 1, filename, *divmod(int(stamps_ns[index]), NS_PER_SECOND), name))
            advance()
    column_names = (*FRAME_INDEX_COLUMNS, *([RECORDING_COLUMN] if has_several_recordings else []))
    write_csv(output_directory / FRAME_INDEX_FILENAME, dict(zip(column_names, zip(*rows, strict=True), strict=False)))
