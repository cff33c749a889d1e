"""The numbers of a report as one flat mapping, for an experiment tracker such as MLflow."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

# The keys of results.json, and the fields of tuning results, that hold measurements.
METRIC_SECTIONS = (
    *("detector", "recalibration", "trackers", "specification", "robustness", "incursions", "zones", "stress"),
    *("requirements", "differences", "before", "after", "predictor"),
)
OMITTED_KEYS = ("by_recording", "confusion")  # their size grows with the input
ROW_NAME_KEYS = ("tracker", "name")  # they identify a row of `requirements` or `differences`
INVALID_NAME_PATTERN = re.compile(r"[^\w.\- ]+")  # MLflow accepts the other characters on every platform
SIGN_NAMES = str.maketrans({"<": "_lt", ">": "_gt", "!": "_not"})  # in a requirement's `where`
MAX_NAME_LENGTH = 240  # MLflow's limit is 250


def flatten_metrics(sections: Mapping[str, Any]) -> dict[str, float]:
    """Return each number in the METRIC_SECTIONS of `sections`, which is JSON data, by its dotted path."""
    metrics: dict[str, float] = {}
    for section in METRIC_SECTIONS:
        for path, value in _iter_numbers(section, sections.get(section)):
            name = unique_name = INVALID_NAME_PATTERN.sub("_", path.translate(SIGN_NAMES))[:MAX_NAME_LENGTH]
            occurrence = 1
            while unique_name in metrics:
                occurrence += 1
                unique_name = f"{name}_{occurrence}"
            metrics[unique_name] = value
    return metrics


def _iter_numbers(path: str, value: Any) -> Iterator[tuple[str, float]]:
    """Yield the numbers in `value`. Of the lists, only intervals and named rows have any."""
    if isinstance(value, Mapping):
        for key, member in value.items():
            if key == "interval":
                yield from _iter_numbers(path, dict(zip(("lower_bound", "upper_bound"), member, strict=True)))
            elif key not in OMITTED_KEYS:
                yield from _iter_numbers(f"{path}.{key}", member)
    elif isinstance(value, list):
        for row in value if value and isinstance(value[0], Mapping) and "name" in value[0] else ():
            yield from _iter_numbers(".".join([path, *filter(None, map(row.get, ROW_NAME_KEYS))]), row)
    elif isinstance(value, int | float) and not isinstance(value, bool):
        yield path, float(value)
