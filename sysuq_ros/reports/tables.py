"""Conversion of typed results to the columns of a flat table."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any

from sysuq_ros.analysis.sublevel_set import SublevelSetSummary

Columns = dict[str, Any]  # lists or arrays of equal length, as pandas.DataFrame takes them
TableBuilders = dict[str, Callable[[], Columns]]


def get_field_names(dataclass_type: Any) -> list[str]:
    return [field.name for field in fields(dataclass_type)]


def tabulate(key_names: Sequence[str], rows: Iterable[tuple[Any, ...]], attribute_names: Sequence[str]) -> Columns:
    """Return a column for each of `key_names` and `attribute_names`.

    A row holds one value for each key, followed by the object whose attributes are read. A dotted name such as
    `rows.units` reads a nested attribute into the column `rows_units`. A missing attribute gives None.
    """
    row_list = list(rows)
    columns = {key_name: [row[index] for row in row_list] for index, key_name in enumerate(key_names)}
    for dotted_name in attribute_names:
        cells = [row[-1] for row in row_list]
        for attribute_name in dotted_name.split("."):
            cells = [getattr(cell, attribute_name, None) for cell in cells]
        columns[dotted_name.replace(".", "_")] = cells
    return columns


def tabulate_records(records: Iterable[Any], attribute_names: Sequence[str]) -> Columns:
    """Return a table with one row for each of `records`, and no key columns."""
    return tabulate([], [(record,) for record in records], attribute_names)


def build_sublevel_set_table(robustness: Mapping[str, Mapping[str, SublevelSetSummary]]) -> Columns:
    """Return one row for each design and cost in `robustness`."""
    rows = [(design, *item) for design, costs in robustness.items() for item in costs.items()]
    return tabulate(["design", "measure"], rows, [*get_field_names(SublevelSetSummary), "intervals"])
