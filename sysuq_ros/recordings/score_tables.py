"""Read a classifier's stored scores from delimited text or an .npz file."""

import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sysuq_ros.core.arrays import FloatArray, IntArray
from sysuq_ros.core.errors import InputError, suggest_choice
from sysuq_ros.core.files import mark_as_input
from sysuq_ros.recordings.csv_tables import TABLE_SUFFIXES, Table, read_table
from sysuq_ros.recordings.timestamps import MAX_STAMP_S

SCORE_KEYS = ("probabilities", "logits", "scores")
LABEL_KEYS = ("label", "labels", "y", "target", "y_true")
STAMP_KEYS = ("stamp", "stamps", "time", "timestamp")
IGNORED_KEYS = ("", "frame", "index", "id", "file", "path", "unnamed: 0", "y_pred", "pred", "prediction", "predicted")
MAX_COLUMN_MEAN_OFFSET = 10  # from the median column mean, in median standard deviations
MIN_STATISTICS_ROW_COUNT = 20  # to test a column's mean and monotonicity


@dataclass(frozen=True)
class ScoreTable:
    values: FloatArray  # one row per sample, one column per class
    classes: tuple[str, ...] = ()
    labels: list[str] | None = None  # a class name or index per row; empty for an unlabelled row
    stamps_ns: IntArray | None = None
    is_logits: bool | None = None  # None if the file does not specify it
    warnings: tuple[str, ...] = ()


def is_score_file(path: Path) -> bool:
    return path.suffix.lower() in (*TABLE_SUFFIXES, ".npz") or ".npz:" in path.name


def read_scores(path: Path, labels_key: str | None, classes: Sequence[str] | None = None) -> ScoreTable:
    """Read the scores at `path`.

    In an .npz file, FILE.npz:KEY selects the scores and `labels_key` the labels. In text, `classes` selects columns.
    """
    if path.suffix.lower() in TABLE_SUFFIXES:
        return _read_text_scores(path, classes)
    stem, _, scores_key = path.name.partition(".npz:")
    npz_path = path.with_name(f"{stem}.npz") if scores_key else path
    mark_as_input(npz_path)
    try:
        with np.load(npz_path, allow_pickle=False) as arrays:
            return _read_npz_scores(npz_path, arrays, scores_key, labels_key)
    except InputError:
        raise
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile):
        raise InputError(f"{npz_path} is not an .npz file of plain arrays: write it with numpy.savez") from None


def _read_npz_scores(path: Path, arrays: Any, scores_key: str, labels_key: str | None) -> ScoreTable:
    keys = {name.lower(): name for name in arrays.files}
    # The default labels may not belong to an array with a custom key.
    if not labels_key and (not scores_key or scores_key.lower() in SCORE_KEYS):
        labels_key = next((keys[name] for name in LABEL_KEYS if name in keys), None)
    if not scores_key:
        candidates = [keys[name] for name in SCORE_KEYS if name in keys]
        candidates = candidates or [name for name in arrays.files if arrays[name].ndim == 2]
        scores_key = candidates[0] if len(candidates) == 1 else ""
    if scores_key not in arrays or (labels_key and labels_key not in arrays):
        raise InputError(
            f"{path} contains {', '.join(arrays.files[:12])}: choose the scores with {path.name}:KEY, "
            "and give `labels=` the key of the labels"
        )
    values = np.atleast_2d(np.asarray(arrays[scores_key], np.float64))
    values = values.reshape(-1, values.shape[-1])
    stamps_s = next((arrays[keys[name]] for name in STAMP_KEYS if name in keys), None)
    return ScoreTable(
        values,
        classes=tuple(map(str, arrays[keys["classes"]])) if "classes" in keys else (),
        labels=list(map(str, arrays[labels_key].ravel())) if labels_key else None,
        stamps_ns=None if stamps_s is None else _convert_stamps(stamps_s, range(1, len(values) + 1), path, "row"),
        is_logits={"logits": True, "probabilities": False}.get(scores_key.lower()),
    )


def _read_text_scores(path: Path, classes: Sequence[str] | None) -> ScoreTable:
    table = read_table(path, header_hints=(*LABEL_KEYS, *STAMP_KEYS), min_number_count=2)
    header = table.header if len(table.header) > 1 else []
    if header:
        columns = _select_class_columns(table, classes)
    else:
        columns = list(range(max((len(row.cells) for row in table.rows), default=0)))
        first_row = table.read_first_row()
        if len(columns) > 2 and first_row and first_row.cells == list(map(str, columns)):
            table = replace(table, header_line_number=first_row.line_number)  # the default header of pandas
    if len(columns) < 2 or not table.rows:
        raise InputError(f"{path} contains no scores: give one column per class, and optionally `label` and `stamp`")
    label_key, stamp_key = (next((key for key in keys if key in header), None) for keys in (LABEL_KEYS, STAMP_KEYS))
    stamps_ns = None
    if stamp_key:
        line_numbers = [row.line_number for row in table.rows]
        stamps_ns = _convert_stamps(table.parse_named_columns([stamp_key]), line_numbers, path, "line")
    scores = ScoreTable(
        table.parse_columns(columns),
        classes=tuple(header[column] for column in columns) if header else (),
        labels=table.get_text_column(label_key) if label_key else None,
        stamps_ns=stamps_ns,
    )
    if not classes and (column_name := _find_non_score_column(scores)):
        raise InputError(
            f"{path}: the column '{column_name}' does not look like class scores: remove it, "
            "or name the class columns with `classes=`"
        )
    return scores


def _select_class_columns(table: Table, classes: Sequence[str] | None) -> list[int]:
    """Return the columns named by `classes`, or else every column that is neither metadata nor text."""
    if classes:
        if unknown := [name for name in classes if name.lower() not in table.header]:
            raise InputError(f"{table.path} has no column '{unknown[0]}': {suggest_choice(unknown[0], table.header)}")
        return [table.header.index(name.lower()) for name in classes]
    metadata_keys = (*LABEL_KEYS, *STAMP_KEYS, *IGNORED_KEYS)
    return [
        column
        for column, name in enumerate(table.header)
        if name not in metadata_keys and not table.is_text_column(column)
    ]


def _find_non_score_column(scores: ScoreTable) -> str | None:
    """Return the name of a column that is probably not a class.

    Probabilities that sum to 1 are always accepted. Among logits, a column is an outlier if it is integer-valued and
    others are not, has a distant mean, increases strictly, or is named by no label.
    """
    values = scores.values
    if not np.isfinite(values).all() or ((values >= 0).all() and np.allclose(values.sum(axis=1), 1, atol=0.02)):
        return None
    is_integer = (values % 1 == 0).all(axis=0)
    is_outlier = is_integer & ~is_integer.all() & (np.ptp(values, axis=0) > 0)
    if len(values) >= MIN_STATISTICS_ROW_COUNT:
        means = values.mean(axis=0)
        is_outlier |= np.abs(means - np.median(means)) > MAX_COLUMN_MEAN_OFFSET * np.median(values.std(axis=0))
        is_outlier |= (np.diff(values, axis=0) > 0).all(axis=0)
    label_names = {label.lower() for label in scores.labels or ()}
    if label_names & set(scores.classes):
        is_outlier |= ~np.isin(scores.classes, list(label_names))
    column_names = scores.classes or [f"number {column + 1}" for column in range(values.shape[1])]
    return column_names[int(is_outlier.argmax())] if is_outlier.any() else None


def _convert_stamps(stamps_s: ArrayLike, row_numbers: Sequence[int], path: Path, row_noun: str) -> IntArray:
    """Convert one stamp per row from seconds to nanoseconds. An error names its row by `row_noun` and its number."""
    values = np.asarray(stamps_s, np.float64).ravel()
    if len(values) != len(row_numbers):
        raise InputError(f"{path} has {len(values)} stamps for {len(row_numbers)} rows: give one per row, or none")
    if not (is_valid := np.abs(values) < MAX_STAMP_S).all():
        index = int(is_valid.argmin())
        raise InputError(
            f"{path}, {row_noun} {row_numbers[index]}: the stamp {values[index]:g} is not a time in seconds: "
            "correct it, or remove the stamps"
        )
    return np.rint(values * 1e9).astype(np.int64)
