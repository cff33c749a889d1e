"""`load_results`: read what a report's `save` wrote."""

import csv
from contextlib import suppress
from io import StringIO
from pathlib import Path
from typing import Any

from sysuq_ros.api.options import PathArgument
from sysuq_ros.core.errors import InputError, suggest_choice
from sysuq_ros.core.files import read_json, read_text
from sysuq_ros.core.serialization import FORMULA_PREFIXES, convert_versioned_json
from sysuq_ros.reports.flat_metrics import flatten_metrics
from sysuq_ros.reports.tables import Columns

# These columns hold users' names, which stay text even if they look like numbers.
NAME_COLUMNS = ("class", "recording", "tracker", "name", "design", "system", "zone")
RESULT_TYPES = ("results", "comparison", "eurosat results")  # values of the key `kind`
CELL_CONSTANTS = {"": None, "True": True, "False": False}


class JsonSection(dict[str, Any]):
    """An object of results.json. Its keys are also attributes, as in the report that wrote it."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"these results have no '{name}': {suggest_choice(name, self)}")
        return self[name]


class StoredResults:
    """Saved results. Each key of results.json is an attribute."""

    def __init__(self, path: Path) -> None:
        self._directory = path.parent
        content = read_json(path)
        stored_type = content.get("kind") if isinstance(content, dict) else None
        result_type = stored_type if stored_type in RESULT_TYPES else "results"
        self._sections = _convert_objects(convert_versioned_json(content, path, str(result_type)))

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_sections"), name)

    def __repr__(self) -> str:
        return f"<StoredResults with the keys {list(self._sections)} and the tables {self._list_table_names()}>"

    @property
    def metrics(self) -> dict[str, float]:
        """The report's `metrics`."""
        return flatten_metrics(self._sections)

    def table(self, name: str) -> Columns:
        """Return the table `name` as columns for pandas.DataFrame. An empty cell is None."""
        table_names = self._list_table_names()
        if name == "detections" and "boxes" in table_names:  # it has no file, since the table of boxes includes it
            columns = self.table("boxes")
            rows = [row for row, kind in enumerate(columns["kind"]) if kind == "detection"]
            return {heading: [cells[row] for row in rows] for heading, cells in columns.items()}
        if column_names := self._sections.get("empty_tables", {}).get(name):  # a table without rows has no file
            return {column_name: [] for column_name in column_names}
        if name not in table_names:
            hint = suggest_choice(name, table_names) if table_names else "copy its CSV file next to results.json"
            raise InputError(f"{self._directory} has no table '{name}': {hint}")
        path = self._directory / f"{name}.csv"
        try:
            columns_with_headings = list(zip(*csv.reader(StringIO(read_text(path))), strict=True))
        except (csv.Error, ValueError):
            raise InputError(f"{path} is damaged, with rows of unequal length: save the results again") from None
        return {heading: _parse_column(heading, cells) for heading, *cells in columns_with_headings}

    def _list_table_names(self) -> list[str]:
        return sorted(path.stem for path in self._directory.glob("*.csv"))


def _convert_objects(value: Any) -> Any:
    """Replace each object in the JSON data `value` with a JsonSection."""
    if isinstance(value, dict):
        return JsonSection({key: _convert_objects(member) for key, member in value.items()})
    return list(map(_convert_objects, value)) if isinstance(value, list) else value


def _parse_column(heading: str, cells: list[str]) -> list[Any]:
    if heading not in NAME_COLUMNS:
        for number_type in (int, float):
            with suppress(ValueError):
                return [CELL_CONSTANTS[cell] if cell in CELL_CONSTANTS else number_type(cell) for cell in cells]
    return [cell[1:] if cell[:1] == "'" and cell[1:2] in FORMULA_PREFIXES else cell or None for cell in cells]


def load_results(path: PathArgument) -> StoredResults:
    """Read the results that `save`, `sysuq evaluate` or `sysuq compare` wrote, also those of an earlier release.

    Args:
        path: The output directory, or its results.json.

    Returns:
        The results, with an attribute for each key of results.json, and the report's `metrics` and `table`.

    Example:
        >>> evaluate("bags/gusts_clear", designs=["naive"]).save("saved")
        >>> results = load_results("saved")
        >>> results.metrics["trackers.naive.hota"] == results.trackers["naive"].hota
        True
        >>> results.table("trackers")["tracker"]
        ['naive']
    """
    path = Path(path)
    return StoredResults(path / "results.json" if path.is_dir() else path)
