"""Read a system's costs from delimited text with the columns cost, l (or l1, l2, l_name...), z and group."""

import logging
import re
import unicodedata
from collections.abc import Callable, Sequence
from difflib import get_close_matches
from functools import partial
from pathlib import Path

import numpy as np

from sysuq_ros.analysis.failure_probability import Observations
from sysuq_ros.core.arrays import FloatArray
from sysuq_ros.core.errors import InputError
from sysuq_ros.recordings.csv_tables import Table, read_table

FIXED_COLUMNS = ("cost", "z", "group")
UNIT_PATTERN = re.compile(r"\s*(\(.*\)|\[.*\])$")  # as in "Cost (m)"
# A column with such a name is rejected if the table lacks the column that it resembles.
SIMILAR_NAME_PATTERNS = {
    "cost": re.compile(r"cost|(?<![a-z])(c|loss|losses|penalty|error|errors)(?![a-z])"),
    "group": re.compile(r"group|(?<![a-z])grp(?![a-z])"),
}
MIN_TYPO_SIMILARITY = 0.75  # "grp" counts as a misspelling of "group", and "ground" does not
SUMMARY_ROW_NAMES = {"total", "grand total", "sum", "mean", "average"}


def read_costs(
    paths: Sequence[Path],
    level_columns: Sequence[str],
    require_costs: bool,
    get_group: Callable[[Path, str | None], str] | None = None,
) -> tuple[Observations, tuple[str, ...]]:
    """Return the concatenated rows of `paths` and the names of the columns of l.

    If `level_columns` is empty, they are the columns named l, l1, l2... or l_name. `get_group` maps a row's table
    and its cell in the column group, if there is one, to its group.
    """
    levels = [name.lower() for name in level_columns]
    header_hints = () if levels else ("cost",)
    tables = [read_table(path, levels, header_hints, 1, partial(_normalize_name, levels=levels)) for path in paths]
    header = tables[0].header
    levels = levels or [name for name in header if re.fullmatch(r"l(\d+|_.+)?", name)]
    for table in tables:
        _check_columns(table, tables[0], levels)
        _check_rows(table)
    if "cost" not in header:
        _report_missing_costs(tables[0], levels, require_costs)

    def parse_numbers(names: Sequence[str]) -> FloatArray:
        return np.vstack([table.parse_named_columns(names) for table in tables])

    def parse_categories(name: str) -> list[str] | None:
        if name not in header:
            return None
        return [unicodedata.normalize("NFKC", cell).lower() for table in tables for cell in table.get_text_column(name)]

    costs = parse_numbers(["cost"])[:, 0] if "cost" in header else None
    groups = parse_categories("group")
    if get_group:
        row_paths = [path for path, table in zip(paths, tables, strict=True) for _ in table.rows]
        groups = [get_group(path, groups[row] if groups else None) for row, path in enumerate(row_paths)]
    observations = Observations.from_columns(costs, parse_numbers(levels), parse_categories("z"), groups)
    return observations, tuple(levels)


def _normalize_name(cell: str, levels: Sequence[str]) -> str:
    """Return `cell` in lower case, and without its unit if that leaves the name of a column that is read."""
    name = cell.lower()
    bare_name = UNIT_PATTERN.sub("", unicodedata.normalize("NFKC", name))
    is_read = bare_name in ("cost", "group", *levels) or (not levels and re.fullmatch(r"l\d*", bare_name))
    return bare_name if is_read and name not in levels else name


def _check_columns(table: Table, first_table: Table, levels: Sequence[str]) -> None:
    if not levels or not table.rows or not set(levels) <= set(table.header):
        raise InputError(
            f"{table.path} needs rows, and a column l (or l1, l2...): add them, or name the columns with `level=`"
        )
    used_columns = (*FIXED_COLUMNS, *levels)
    if any(table.header.count(name) != (name in first_table.header) for name in used_columns):
        raise InputError(
            f"{table.path} has a duplicate column, or different columns from {first_table.path}: make them agree"
        )
    # Ignoring a cost or group column under another name would make the bound too tight.
    for expected_name, pattern in SIMILAR_NAME_PATTERNS.items():
        for name in table.header if expected_name not in table.header else ():
            is_typo = name[:1] == expected_name[0] and get_close_matches(name, [expected_name], 1, MIN_TYPO_SIMILARITY)
            if name not in used_columns and (is_typo or pattern.search(name)):
                raise InputError(
                    f"{table.path}: the column {name!r} would be ignored: rename it to '{expected_name}', or remove it"
                )


def _report_missing_costs(table: Table, levels: Sequence[str], require_costs: bool) -> None:
    """Raise InputError if `require_costs`, and otherwise name the numeric columns that are ignored."""
    if require_costs:
        raise InputError(f"{table.path} has no column 'cost': add one, or rename the column that holds the costs")
    ignored_names = [
        repr(name)
        for column, name in enumerate(table.header)
        if name not in (*FIXED_COLUMNS, *levels, "") and not table.is_text_column(column)
    ]
    if ignored_names:
        logging.getLogger("sysuq_ros").warning(
            f"{table.path} has no column 'cost', so only l is checked, and not {', '.join(ignored_names)}"
        )


def _check_rows(table: Table) -> None:
    """Reject a trailing summary row, and empty cells in FIXED_COLUMNS."""
    *other_rows, last_row = table.rows
    if last_row.cells[0].lower().rstrip(":") in SUMMARY_ROW_NAMES - {row.cells[0].lower() for row in other_rows}:
        raise InputError(
            f"{table.path}, line {last_row.line_number}: '{last_row.cells[0]}' looks like a summary of the other "
            "rows: remove the row, or rename it"
        )
    for name in FIXED_COLUMNS:
        cells = table.get_text_column(name) if name in table.header else []
        if "" in cells:
            line_number = table.rows[cells.index("")].line_number
            raise InputError(f"{table.path}, line {line_number}: {name} is empty: enter a value")
