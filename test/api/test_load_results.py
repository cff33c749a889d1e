import json
import re

import numpy as np
import pytest
from support.scenes import write_street_scene
from support.stored import STORED_DIRECTORY

from sysuq_ros import InputError, compare, evaluate, load_results
from sysuq_ros.reports.flat_metrics import flatten_metrics


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    """The names of the recordings look like a number and a formula."""
    directory = tmp_path_factory.mktemp("scenes")
    return [write_street_scene(directory / name, seed, frames=40) for seed, name in enumerate(("007", "=1"))]


@pytest.fixture(scope="module", params=["evaluate", "compare"])
def saved_report(request, scenes, tmp_path_factory):
    if request.param == "evaluate":
        report = evaluate(scenes, designs=["naive"], require="recall>0.5")
    else:
        report = compare(scenes, detections=["det/det.txt"] * 2, min_score=(0, 0.5))
    path = tmp_path_factory.mktemp("saved") / "out"
    report.save(path)
    return report, load_results(path)


def test_loaded_metrics_equal_report_metrics(saved_report):
    report, loaded = saved_report
    assert loaded.metrics == report.metrics
    assert {type(value) for value in report.metrics.values()} == {float}
    assert loaded.verdict == report.verdict


def test_metrics_are_named_by_json_path(saved_report):
    report, loaded = saved_report
    if hasattr(report, "trackers"):
        assert report.metrics["trackers.naive.hota"] == report.trackers["naive"].hota == loaded.trackers["naive"].hota
        assert report.metrics["requirements.recall.lower_bound"] == report.requirements[0].interval[0]
    else:
        assert report.metrics["differences.recall.change"] == report.differences[0].change < 0


def test_loaded_tables_equal_report_tables(saved_report):
    report, loaded = saved_report
    for name in report.get_table_builders():
        expected, actual = report.table(name), loaded.table(name)
        assert list(actual) == list(expected)
        for heading, cells in expected.items():
            if isinstance(cells, np.ndarray) and cells.dtype == float:  # the file of boxes is rounded
                np.testing.assert_allclose(np.array(actual[heading], float), cells, atol=0.006)
            else:
                assert actual[heading] == [None if cell == "" else cell for cell in cells], (name, heading)


def test_metric_names_are_unique_and_valid_in_mlflow():
    metrics = flatten_metrics({"detector": dict.fromkeys(("a(b", "a)b", "\x1b/../", "x" * 300), 1)})
    assert len(metrics) == 4
    assert all(re.fullmatch(r"[\w.\- ]{1,250}", name) for name in metrics)


@pytest.mark.parametrize("path", sorted(STORED_DIRECTORY.rglob("results-*.json")), ids=lambda path: path.stem)
def test_load_results_reads_earlier_releases(path):
    loaded = load_results(path)
    for key, value in json.loads(path.read_text()).items():
        assert key in ("format", "kind") or getattr(loaded, key) == value


@pytest.mark.parametrize("filename", ["contract-1.json", "missing"])
def test_load_results_rejects_other_files(filename):
    with pytest.raises(InputError, match=f"{filename}.*check the path"):
        load_results(STORED_DIRECTORY / filename)
