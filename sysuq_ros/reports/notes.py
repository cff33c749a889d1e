"""Merging of the notes and warnings that repeat for many recordings."""

import re
from collections.abc import Iterable

from sysuq_ros.reports.formatting import format_names

# A note starts with its recording's name, which in a comparison may follow the side.
NOTE_PATTERN = re.compile(r"(?P<side>The (?:old|new) detector: )?(?P<name>.+?): (?P<text>.+)", re.DOTALL)
NUMBER_PATTERN = re.compile(r"\d+(?:[,.]\d+)*")


def merge_repeated_notes(notes: Iterable[str]) -> list[str]:
    """Return `notes` in order, with one line for those that differ only in their recording and their numbers."""
    by_template: dict[tuple[str, str] | str, list[re.Match[str]]] = {}
    for note in dict.fromkeys(notes):
        if match := NOTE_PATTERN.fullmatch(note):
            template = NUMBER_PATTERN.sub("#", re.sub(rf"(?<!\w){re.escape(match['name'])}(?!\w)", "", match["text"]))
            by_template.setdefault((match["side"] or "", template), []).append(match)
        else:
            by_template[note] = []
    return [
        line
        for key, matches in by_template.items()
        for line in ([key] if isinstance(key, str) else _merge_matches(key[0], matches))
    ]


def _merge_matches(side: str, matches: list[re.Match[str]]) -> list[str]:
    names = list(dict.fromkeys(match["name"] for match in matches))
    if len(names) == 1:
        return [match[0] for match in matches]
    text = matches[0]["text"]
    example = "" if all(match["text"] == text for match in matches) else f"as in {names[0]}, "
    return [f"{side}{format_names(names)}: {example}{text}"]
