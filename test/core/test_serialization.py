import csv
import json

import pytest

from sysuq_ros import InputError
from sysuq_ros.core.serialization import JSON_BATCH_SIZE, read_versioned_json, write_csv, write_versioned_json


def test_write_csv_escapes_formulas(tmp_path):
    write_csv(tmp_path / "a.csv", {"name": ["=1+1"], "value": [-2.5]})
    assert list(csv.reader((tmp_path / "a.csv").read_text().splitlines()))[1] == ["'=1+1", "-2.5"]


def test_read_versioned_json_rejects_newer_format(tmp_path):
    (tmp_path / "a.json").write_text('{"format": 99, "kind": "results"}')
    with pytest.raises(InputError, match="format 99"):
        read_versioned_json(tmp_path / "a.json", "results")


@pytest.mark.parametrize("row_count", [0, 1, 2 * JSON_BATCH_SIZE + 1])
def test_write_versioned_json_streams_rows(tmp_path, row_count):
    rows = [{"id": index} for index in range(row_count)]
    content = {"name": "caf\udce9", "scores": {"recall": 0.5}}  # as Python decodes a file name that is not UTF-8
    path = tmp_path / "results.json"
    write_versioned_json(path, "results", {**content, "tracks": {"naive": iter(rows)}}, indent=None)
    expected = {"format": 1, "kind": "results", **content, "tracks": {"naive": rows}}
    assert path.read_text() == json.dumps(expected) + "\n"
