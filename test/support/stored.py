"""Files that earlier releases wrote. They are never regenerated."""

import json
from pathlib import Path

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"


def collect_key_paths(value, path=()):
    """Return the path of every key in the JSON `value`. The items of a list share one path."""
    if isinstance(value, dict):
        return {path}.union(*(collect_key_paths(child, (*path, key)) for key, child in value.items()))
    if isinstance(value, list):
        return {path}.union(*(collect_key_paths(item, path) for item in value))
    return {path}


def find_missing_key_paths(stored_name, results):
    """Return the key paths of a stored results.json that `results` lacks. Each could break a program that reads it."""
    return collect_key_paths(json.loads((STORED_DIRECTORY / stored_name).read_text())) - collect_key_paths(results)
