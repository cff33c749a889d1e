"""A compiled CSV writer for tables with millions of rows of fixed-point numbers.

Python's csv takes twenty times as long, and pyarrow twice as long. Polars is as fast, but importing it costs every
evaluation 0.2 s and 60 MB.
"""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sysuq_ros.core.arrays import FloatArray, IntArray
from sysuq_ros.core.jit import jit, jit_inline
from sysuq_ros.core.serialization import escape_formula

MAX_SCALED_VALUE = 1e17  # in units of the last decimal, so that it fits an int64
MAX_NUMBER_WIDTH = 22  # bytes, including the sign, the decimal point and the delimiter
POWERS_OF_TEN = 10 ** np.arange(19, dtype=np.int64)
COMMA, MINUS, POINT, ZERO, CARRIAGE_RETURN, NEWLINE = b",-.0\r\n"


class TextColumn(NamedTuple):
    categories: Sequence[str]
    indices: IntArray  # row r holds categories[indices[r]]


class NumberColumn(NamedTuple):
    values: NDArray[Any]  # NaN is written as an empty cell
    decimals: int


def write_csv_arrays(
    path: Path, column_names: Sequence[str], chunks: Iterable[Sequence[TextColumn | NumberColumn]]
) -> None:
    """Write a header and the rows of each chunk. A chunk has one or more text columns, then its number columns."""
    with path.open("wb") as file:
        file.write(b",".join(map(_encode_cell, column_names)) + b"\r\n")
        for columns in chunks:
            file.write(_format_chunk(columns).data)


def _encode_cell(text: str) -> bytes:
    line = io.StringIO()
    csv.writer(line).writerow((escape_formula(text), ""))  # alone in its row, an empty cell would be quoted
    return line.getvalue().removesuffix(",\r\n").encode(errors="replace")


def _format_chunk(columns: Sequence[TextColumn | NumberColumn]) -> NDArray[np.uint8]:
    cells: list[bytes] = []
    cell_indices = []
    for column in columns:
        if isinstance(column, TextColumn):
            cell_indices.append(np.asarray(column.indices, np.int64) + len(cells))
            cells += map(_encode_cell, column.categories)
    number_columns = [column for column in columns if isinstance(column, NumberColumn)]
    return _format_rows(
        np.frombuffer(b"".join(cells), np.uint8),
        np.cumsum([0, *map(len, cells)]),
        np.array(cell_indices),
        np.array([column.values for column in number_columns], np.float64),
        np.array([column.decimals for column in number_columns]),
    )


@jit
def _format_rows(
    cell_bytes: NDArray[np.uint8],
    cell_offsets: IntArray,
    cell_indices: IntArray,
    numbers: FloatArray,
    decimals: IntArray,
) -> NDArray[np.uint8]:
    """Return the CSV bytes. `cell_indices` and `numbers` are indexed by [column, row]."""
    row_count = cell_indices.shape[1]
    capacity = row_count * (MAX_NUMBER_WIDTH * len(decimals) + 1)
    for cell in cell_indices.flat:
        capacity += cell_offsets[cell + 1] - cell_offsets[cell] + 1
    buffer = np.empty(capacity, np.uint8)
    offset = 0
    for row in range(row_count):
        for column in range(len(cell_indices)):
            cell = cell_indices[column, row]
            for index in range(cell_offsets[cell], cell_offsets[cell + 1]):
                buffer[offset] = cell_bytes[index]
                offset += 1
            buffer[offset] = COMMA
            offset += 1
        for column in range(len(decimals)):
            offset = _write_number(buffer, offset, numbers[column, row], decimals[column])
            buffer[offset] = COMMA
            offset += 1
        buffer[offset - 1] = CARRIAGE_RETURN
        buffer[offset] = NEWLINE
        offset += 1
    return buffer[:offset]


@jit_inline
def _write_number(buffer: NDArray[np.uint8], offset: int, value: float, decimals: int) -> int:
    """Write `value` in fixed-point notation at `offset`, and return the offset after it."""
    if np.isnan(value):
        return offset
    scaled_value = int(min(abs(value) * POWERS_OF_TEN[decimals] + 0.5, MAX_SCALED_VALUE))
    if value < 0 and scaled_value:
        buffer[offset] = MINUS
        offset += 1
    digit_count = decimals + 1
    while scaled_value >= POWERS_OF_TEN[digit_count]:
        digit_count += 1
    end = offset + digit_count + (decimals > 0)
    for index in range(end - 1, offset - 1, -1):
        if decimals and index == end - 1 - decimals:
            buffer[index] = POINT
        else:
            buffer[index] = ZERO + scaled_value % 10
            scaled_value //= 10
    return end
