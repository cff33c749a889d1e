"""Chunked processing of long recordings, so that no step needs a copy of all their boxes."""

import ctypes
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sysuq_ros.core.arrays import BoolArray, IntArray
from sysuq_ros.core.boxes import Boxes

_chunk_size = 100_000


class FrameChunk(NamedTuple):
    frames: slice
    rows: list[slice]  # one for each box set
    boxes: list[Boxes]  # frame indices are relative to `frames.start`


def get_chunk_size() -> int:
    """Return the number of rows per chunk. It is approximate, since a frame or a group is never split."""
    return _chunk_size


@contextmanager
def use_chunk_size(row_count: int) -> Iterator[None]:
    """Set the chunk size of the whole process for the duration of the context. Results do not depend on it."""
    global _chunk_size
    previous_size, _chunk_size = _chunk_size, row_count
    try:
        yield
    finally:
        _chunk_size = previous_size


def iter_frame_chunks(box_sets: Sequence[Boxes], frame_count: int) -> Iterator[FrameChunk]:
    """Split the `box_sets` of one recording into consecutive frame ranges of about one chunk size in total."""
    row_count = sum(map(len, box_sets))
    if row_count <= 2 * _chunk_size:
        yield FrameChunk(slice(0, frame_count), [slice(0, len(boxes)) for boxes in box_sets], list(box_sets))
        return
    release_memory(row_count)
    offsets = np.array([boxes.get_frame_offsets(frame_count) for boxes in box_sets])
    boundaries = 1 + np.flatnonzero(np.diff(offsets.sum(axis=0) // _chunk_size))
    for start, stop in pairwise(np.unique([0, *boundaries, frame_count]).tolist()):
        row_slices = [slice(int(set_offsets[start]), int(set_offsets[stop])) for set_offsets in offsets]
        parts = (boxes[rows] for boxes, rows in zip(box_sets, row_slices, strict=True))
        yield FrameChunk(slice(start, stop), row_slices, [replace(part, frame=part.frame - start) for part in parts])
    release_memory(row_count)


def iter_group_masks(group_ids: IntArray) -> Iterator[BoolArray]:
    """Yield row masks of about one chunk size each. Rows with the same group id share a mask."""
    chunk_count = len(group_ids) // _chunk_size + 1
    chunk_indices = (group_ids % chunk_count).astype(np.min_scalar_type(chunk_count))
    release_memory(len(group_ids))
    return (chunk_indices == index for index in range(chunk_count))


def concatenate_columns(chunks: list[Any]) -> list[NDArray[Any]]:
    """Concatenate each column across `chunks`. The list is emptied, so that only one column is ever held twice."""
    pending_columns = [list(parts) for parts in zip(*chunks, strict=True)]
    chunks.clear()
    release_memory(sum(map(len, pending_columns[0])))
    columns = []
    while pending_columns:
        parts = pending_columns.pop(0)
        columns.append(parts[0] if len(parts) == 1 else np.concatenate(parts))
        del parts
        release_memory(len(columns[-1]))
    return columns


def concatenate_boxes(chunks: Iterable[Boxes]) -> Boxes:
    """Concatenate consecutive chunks of one recording. Frame indices are unchanged, and class scores are dropped."""
    chunk_columns = []
    for boxes in chunks:
        rotation = () if boxes.vertex_offsets is None else (boxes.vertex_offsets,)  # in every chunk, or in none
        chunk_columns.append((boxes.corners, boxes.frame, boxes.score, boxes.label, boxes.id, *rotation))
    corners, frame, score, label, ids, *vertex_offsets = concatenate_columns(chunk_columns)
    return Boxes(frame, corners, score, label, ids, boxes.classes, None, *vertex_offsets)


def release_memory(row_count: int) -> None:
    """Return free heap memory to the operating system, if `row_count` processed rows exceed two chunks.

    glibc retains the gaps between freed chunks, which add up to a fifth of a long evaluation's peak memory.
    """
    if row_count <= 2 * _chunk_size:
        return
    if sys.platform == "linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        malloc_trim(0)
