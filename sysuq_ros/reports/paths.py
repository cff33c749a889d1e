"""Removal of absolute paths from saved reports, which are shared with people on other machines."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel

ELIDED_DIRECTORY = ".../"


class PathShortener:
    """Rewrites the absolute paths in a text.

    A path becomes relative to the working directory or to `~`. Any other path that `settings` names keeps only its last
    directory. Unknown paths stay, since they cannot be told from topic names.
    """

    def __init__(self, settings: BaseModel | None = None) -> None:
        replacements = {Path.cwd(): ""}
        replacements.setdefault(Path.home(), "~/")
        paths = _iter_absolute_paths(settings.model_dump() if settings else None)
        for directory in sorted({path.parents[len(path.parents) > 2] for path in paths if path.parents}):
            replacements.setdefault(directory, ELIDED_DIRECTORY)
        self._replacements = {str(directory): text for directory, text in replacements.items() if directory.parents}
        directories = "|".join(map(re.escape, self._replacements)) or "(?!)"
        self._pattern = re.compile(rf"(?<![\w.~/])({directories})(/|$)", re.MULTILINE)

    def shorten(self, value: Any) -> Any:
        """Return `value`, which is a string or JSON data, with its paths rewritten. Other types are unchanged."""
        if type(value) is str:  # a subclass is Jinja's markup, whose parts have been rewritten already
            return self._pattern.sub(self._replace_match, value) if "/" in value else value
        if isinstance(value, dict):
            return {key: self.shorten(member) for key, member in value.items()}
        return list(map(self.shorten, value)) if isinstance(value, list) else value

    def _replace_match(self, match: re.Match[str]) -> str:
        replacement = self._replacements[match[1]]
        return replacement if match[2] else replacement or "."


def _iter_absolute_paths(value: Any) -> Iterator[Path]:
    """Yield the absolute paths in `value`. A string counts if it has a suffix or exists, unlike a topic."""
    if isinstance(value, Mapping | list | tuple):
        for member in value.values() if isinstance(value, Mapping) else value:
            yield from _iter_absolute_paths(member)
    elif isinstance(value, Path | str) and (path := Path(value)).is_absolute():
        is_file_name = isinstance(value, Path) or path.suffix or os.path.exists(path)  # noqa: PTH110  # never raises
        if is_file_name:
            yield path
