"""Versioned JSON files and CSV tables."""

import csv
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

from pydantic import PlainSerializer

from sysuq_ros.core.errors import InputError, format_options_as_flags
from sysuq_ros.core.files import read_json

JsonObject = dict[str, Any]
FormatUpgrade = Callable[[JsonObject], JsonObject]  # converts one format version to the next
UserMessage = Annotated[str, PlainSerializer(format_options_as_flags)]  # in files, options are written as flags

JSON_BATCH_SIZE = 5000
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def write_versioned_json(
    path: Path, kind: str, content: Mapping[str, Any], indent: int | None = 1, upgrades: Sequence[FormatUpgrade] = ()
) -> None:
    """Write `content` with its `kind` and its format version, which is 1 plus the number of `upgrades`.

    Without `indent`, `content` may hold iterators, which are streamed as arrays.
    """
    document = {"format": 1 + len(upgrades), "kind": kind, **content}
    with path.open("w", encoding="utf-8") as file:
        if indent is None:
            file.writelines(_iter_json(document))
        else:
            file.write(json.dumps(document, indent=indent, allow_nan=False))
        file.write("\n")


def _iter_json(value: Any) -> Iterator[str]:
    """Encode `value` in pieces. Encoding half a million track rows in one call would take 280 MB."""
    if isinstance(value, Iterator):
        yield "["
        for index, batch in enumerate(iter(lambda: list(islice(value, JSON_BATCH_SIZE)), [])):
            yield (", " if index else "") + json.dumps(batch, allow_nan=False)[1:-1]
        yield "]"
    elif isinstance(value, dict):
        yield "{"
        for index, (key, member) in enumerate(value.items()):
            yield f"{', ' if index else ''}{json.dumps(key)}: "
            yield from _iter_json(member)
        yield "}"
    else:
        yield json.dumps(value, allow_nan=False)


def read_versioned_json(path: Path, kind: str, upgrades: Sequence[FormatUpgrade] = ()) -> JsonObject:
    """Return the content of a file from `write_versioned_json`, upgraded to the latest format."""
    return convert_versioned_json(read_json(path), path, kind, upgrades)


def convert_versioned_json(content: Any, path: Path, kind: str, upgrades: Sequence[FormatUpgrade] = ()) -> JsonObject:
    """Validate and upgrade `content`, which was read from `path`."""
    if not isinstance(content, dict) or content.pop("kind", None) != kind:
        raise InputError(f"{path} is not a {kind} file: check the path")
    latest_version = 1 + len(upgrades)
    if (version := content.pop("format", None)) not in range(1, latest_version + 1):
        raise InputError(
            f"{path} has format {version}, but this release reads up to {latest_version}: upgrade sysuq_ros"
        )
    try:
        for upgrade in upgrades[int(version) - 1 :]:
            content = upgrade(content)
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{path} is damaged, with missing or invalid keys: regenerate it") from None
    return content


def write_csv(path: Path, columns: Mapping[str, Iterable[Any]]) -> None:
    write_csv_chunks(path, list(columns), [columns])


def write_csv_chunks(path: Path, column_names: Sequence[str], chunks: Iterable[Mapping[str, Iterable[Any]]]) -> None:
    """Write a header and the rows of each chunk, whose columns must be in the order of `column_names`."""
    with path.open("w", newline="", encoding="utf-8", errors="replace") as file:
        writer = csv.writer(file)
        writer.writerow(column_names)
        for columns in chunks:
            writer.writerows(zip(*(map(escape_formula, cells) for cells in columns.values()), strict=True))


def escape_formula(cell: Any) -> Any:
    """Prefix a string with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA_PREFIXES) else cell
