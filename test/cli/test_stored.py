"""Files that earlier releases wrote still open, and today's results keep their keys and values.

The calibrations, contracts and fitted trackers of the first release are tested with their own modules.
"""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support.manual import REPOSITORY_ROOT
from support.scenes import read_results, write_street_scene
from support.stored import STORED_DIRECTORY, collect_key_paths, find_missing_key_paths

from sysuq_ros import Monitor, Tracker, evaluate, read
from sysuq_ros.analysis.contract import Contract
from sysuq_ros.core.serialization import read_versioned_json
from sysuq_ros.evaluation import slices
from sysuq_ros.evaluation.external_system import ExternalSystemSettings
from sysuq_ros.evaluation.settings import EvaluationSettings
from sysuq_ros.experiments.driving.settings import DrivingSettings
from sysuq_ros.inference.settings import RUNWAY_MODEL
from sysuq_ros.monitor.calibration import Calibration
from sysuq_ros.tracking.fitted_tracker import FittedTracker

BAGS = REPOSITORY_ROOT / "bags"
RELEASE_DIRECTORY = STORED_DIRECTORY / "e27a38a"


@pytest.fixture
def clone(sysuq):
    """Link the sample bags into the directory that `sysuq` runs in."""
    Path("bags").symlink_to(BAGS)


def load_release_json(name):
    return json.loads((RELEASE_DIRECTORY / name).read_text())


def assert_values_preserved(stored, actual, path=()):
    """Assert that `actual` has every value of `stored`, apart from the version and from text that contains spaces."""
    if isinstance(stored, dict):
        for key in stored.keys() - {"version", "format"}:
            assert key in actual, (*path, key)
            assert_values_preserved(stored[key], actual[key], (*path, key))
    elif isinstance(stored, list):
        assert len(actual) == len(stored), path
        for index, (stored_item, actual_item) in enumerate(zip(stored, actual, strict=True)):
            assert_values_preserved(stored_item, actual_item, (*path, index))
    elif isinstance(stored, str) and " " in stored:
        assert isinstance(actual, str), path
    elif isinstance(stored, float):
        assert actual == pytest.approx(stored, rel=1e-6, abs=1e-9), path
    else:
        assert actual == stored, path


@pytest.fixture
def release_slices(monkeypatch):
    """Omit the truncation slices. They add rows, and so widen the corrected bounds of the weakest slices."""
    monkeypatch.setattr(slices, "TRUNCATION_NAMES", ("", ""))


def test_results_keep_keys_of_first_release(sysuq):
    stored = read_versioned_json(STORED_DIRECTORY / "results-1.json", "results")
    scenes = [write_street_scene(recording["name"], seed) for seed, recording in enumerate(stored["recordings"])]
    sysuq("evaluate", *scenes, "--out", "out")
    assert read_results()["format"] == 1
    stored["unfitted"] = {}  # its keys are data: the trackers that had too few tracks
    assert collect_key_paths(stored) <= collect_key_paths(read_results())


def test_tracked_results_keep_values(sysuq, clone, release_slices):
    sysuq("evaluate", "bags/gusts_clear", "bags/noon_truck_crossing", "--end", 2, "--out", "out")
    stored = load_release_json("results-tracked.json")
    requirement = stored["requirements"][1]
    requirement["bound"] = requirement["interval"][1] = None  # 9.8e20 in that release, and now unbounded
    assert_values_preserved(stored, read_results())


def test_untracked_results_keep_values(sysuq, release_slices):
    truth_path = write_street_scene(Path("scene")) / "gt/gt.txt"
    rows = [line.split(",") for line in truth_path.read_text().splitlines()]
    truth_path.write_text("".join(",".join([frame, "-1", *rest]) + "\n" for frame, _, *rest in rows))
    sysuq("evaluate", "scene", "--out", "out")
    assert_values_preserved(load_release_json("results-untracked.json"), read_results())


def test_external_system_results_keep_values(sysuq):
    Path("study.yaml").write_text(
        'systems: {square: [echo, "{x}"]}\nparameters: {x: [-1, 1]}\nthreshold: 0.5\nevaluations: 8'
    )
    sysuq("evaluate", "study.yaml", "--allow-commands", "--out", "out")
    assert not find_missing_key_paths("results-1-systems.json", read_results())
    assert_values_preserved(load_release_json("results-systems.json"), read_results())


# The values in the next two files depend on the processor that ran the model, so only their keys are compared.


def test_unlabelled_results_keep_keys(sysuq):
    sysuq("frames", BAGS / "noon_truck_crossing", "video", "--every", 20)
    assert Path("video/index.csv").read_text() == (RELEASE_DIRECTORY / "index.csv").read_text()
    sysuq("evaluate", "video", "--model", RUNWAY_MODEL, "--perturbation", "fog", "--out", "out")
    assert not find_missing_key_paths("e27a38a/results-unlabelled.json", read_results())


def test_comparison_results_keep_keys(sysuq):
    sysuq("compare", BAGS / "gusts_clear", *("--detections", "/detections") * 2, "--out", "out")
    assert not find_missing_key_paths("e27a38a/results-comparison.json", read_results())


def test_driving_results_keep_keys():
    """test/experiments compares a driving study with results-1-driving.json, so it covers this file too."""
    first_release = json.loads((STORED_DIRECTORY / "results-1-driving.json").read_text())
    assert not find_missing_key_paths("e27a38a/results-driving.json", first_release)


@pytest.mark.parametrize(
    ("name", "settings_type"),
    [
        *((name, EvaluationSettings) for name in ("tracked", "untracked", "unlabelled", "comparison")),
        ("systems", ExternalSystemSettings),
        ("driving", DrivingSettings),
    ],
)
def test_stored_settings_round_trip(name, settings_type):
    stored = load_release_json(f"results-{name}.json")["settings"]
    assert_values_preserved(stored, settings_type.model_validate(stored).model_dump(mode="json"))


@pytest.mark.parametrize(
    ("name", "file_type"),
    [
        *((f"calibration-{name}.json", Calibration) for name in ("classifier", "detector", "health")),
        *((f"contract-{name}.json", Contract) for name in ("table", "tracker")),
        *((f"tracker-{name}.json", FittedTracker) for name in ("regression", "tuned")),
    ],
)
def test_stored_file_round_trips(tmp_path, name, file_type):
    file_type.load(RELEASE_DIRECTORY / name).save(tmp_path / name)
    assert_values_preserved(load_release_json(name), json.loads((tmp_path / name).read_text()))


@pytest.mark.parametrize("name", ["calibration-detector.json", "calibration-health.json"])
def test_stored_calibration_accepts_clean_frames(name):
    monitor = Monitor.load(RELEASE_DIRECTORY / name)
    frames = read(BAGS / "gusts_clear", end=1)
    assert {monitor.update(frame.detections, frame.image, frame.stamp).is_alarm for frame in frames} == {False}


@pytest.mark.parametrize("name", ["tracker-regression.json", "tracker-tuned.json"])
def test_stored_tracker_confirms_tracks(name):
    tracker = Tracker(fitted=RELEASE_DIRECTORY / name)
    for frame in read(BAGS / "noon_truck_crossing", end=3):
        detections = frame.detections
        tracks = tracker.update(detections.boxes, detections.scores, frame.stamp, detections.labels, detections.classes)
    assert tracks.confirmed.any()


def test_stored_tracker_contract_checks_recording(sysuq):
    output = sysuq("check", RELEASE_DIRECTORY / "contract-tracker.json", BAGS / "gusts_clear", "--json", status=3).out
    assert json.loads(output)["probability"] is not None


@pytest.mark.parametrize("name", ["study-1.yaml", "e27a38a/study.yaml"])
def test_stored_study_file_runs(clone, name):
    Path("config").mkdir()
    report = evaluate(shutil.copy(STORED_DIRECTORY / name, "config"))
    assert len(report.recordings) == 3
    assert report.trackers["naive"].hota > 0.5


@pytest.mark.parametrize("name", ["tracks-1", "e27a38a/tracks"])
def test_stored_track_bag_matches_track_text(name):
    rows = np.loadtxt(STORED_DIRECTORY / f"{name}.txt", delimiter=",")
    corners = np.vstack([frame.detections.boxes for frame in read(STORED_DIRECTORY / name, detections="/tracks")])
    np.testing.assert_allclose(corners[:, 2:] - corners[:, :2], rows[:, 4:6], atol=1e-3)


@pytest.mark.parametrize("name", ["tracks-1.txt", "e27a38a/tracks.txt"])
def test_stored_track_text_can_be_scored(name):
    report = evaluate(BAGS / "gusts_clear", end=1, tracks={"stored": STORED_DIRECTORY / name}, designs=["naive"])
    assert report.trackers["stored"].miss_rate < 0.7


def test_track_writes_stored_text(sysuq):
    sysuq("track", BAGS / "gusts_clear", "--end", 1, "-o", "tracks.txt")
    expected = np.loadtxt(RELEASE_DIRECTORY / "tracks.txt", delimiter=",")
    np.testing.assert_allclose(np.loadtxt("tracks.txt", delimiter=","), expected, atol=1e-3)


def test_viewer_file_keeps_topics(sysuq):
    sysuq("track", BAGS / "gusts_clear", "--end", 0.5, "-o", "viewer.mcap")
    stored, actual = (
        json.loads(sysuq("info", path, "--json").out)["topics"]
        for path in (RELEASE_DIRECTORY / "viewer.mcap", "viewer.mcap")
    )
    assert stored
    assert_values_preserved(stored, actual)


@pytest.mark.parametrize(
    ("name", "bag"), [("index-1.csv", "gusts_clear"), ("e27a38a/index.csv", "noon_truck_crossing")]
)
def test_stored_frame_index_aligns_labels(tmp_path, name, bag):
    (tmp_path / "gt.txt").write_text("".join(f"{frame},1,{10 * frame},10,20,20,1,1,1\n" for frame in (1, 2, 3)))
    frames = read(BAGS / bag, labels=tmp_path / "gt.txt", frame_index=STORED_DIRECTORY / name)
    index_rows = csv.DictReader((STORED_DIRECTORY / name).read_text().splitlines())
    np.testing.assert_allclose(
        [frame.stamp for frame in frames if frame.truth is not None],
        [int(row["sec"]) + int(row["nanosec"]) / 1e9 for row in index_rows],
    )
