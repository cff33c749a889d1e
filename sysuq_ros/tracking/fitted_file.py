"""The file that `sysuq fit` and `sysuq tune` write. Trackers read all of it, and detectors only its score map."""

from pathlib import Path

from sysuq_ros.core.errors import InputError
from sysuq_ros.core.provenance import Provenance
from sysuq_ros.core.serialization import JsonObject, read_versioned_json, write_versioned_json
from sysuq_ros.core.settings import validate_settings
from sysuq_ros.tracking.score_calibration import ScoreMap

FILE_KIND = "fitted tracker"
FORMAT_UPGRADES = (dict, dict)  # formats 2 and 3 only add keys that have defaults


def read_fitted_file(path: Path) -> JsonObject:
    return read_versioned_json(path, FILE_KIND, FORMAT_UPGRADES)


def write_fitted_file(path: Path, content: JsonObject) -> None:
    write_versioned_json(path, FILE_KIND, content, upgrades=FORMAT_UPGRADES)


def read_score_map(path: Path) -> tuple[ScoreMap, Provenance]:
    content = read_fitted_file(path)
    if not content.get("score_map"):
        raise InputError(f"{path} has no score map: use a file written by `sysuq tune`")
    score_map = validate_settings(ScoreMap, content["score_map"], path)
    return score_map, validate_settings(Provenance, content.get("origin"), path)
