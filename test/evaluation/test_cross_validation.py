"""No tracker is scored on the data that it was fitted on."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from support import models
from support.scenes import write_squares_scene, write_street_scene

from sysuq_ros import evaluate
from sysuq_ros.core.progress import ignore_progress
from sysuq_ros.datasets.dataset import load_tracking_dataset
from sysuq_ros.evaluation.cross_validation import cross_validate_trackers, fit_tracker
from sysuq_ros.evaluation.settings import TrackingRunSettings


def load_dataset(recordings):
    settings = TrackingRunSettings(recordings=recordings)
    return load_tracking_dataset(settings, ignore_progress), settings


def test_cross_validation_holds_out_each_recording(tmp_path):
    scenes = [write_street_scene(tmp_path / str(seed), seed) for seed in range(3)]
    (tracker,) = cross_validate_trackers(*load_dataset(scenes)).trackers["histogram"].schedules[0].trackers
    assert tracker.fitted.numbers == fit_tracker("histogram", *load_dataset(scenes[1:])).numbers


def test_cross_validation_holds_out_each_half_of_single_recording(tmp_path):
    def fit_halves():
        (schedule,) = cross_validate_trackers(*load_dataset([tmp_path])).trackers["regression"].schedules
        assert schedule.first_frames == [0, 75]
        return [tracker.fitted.numbers for tracker in schedule.trackers]

    rows = np.loadtxt(write_street_scene(tmp_path) / "det/det.txt", delimiter=",")
    original_fits = fit_halves()
    rows[rows[:, 0] <= 75, 6] **= 0.5
    np.savetxt(tmp_path / "det/det.txt", rows, delimiter=",")
    assert [old == new for old, new in zip(original_fits, fit_halves(), strict=True)] == [True, False]


@pytest.fixture
def fitted_file(sysuq):
    sysuq("fit", write_street_scene("first", 1), "--tracker", "histogram", "-o", "fit.json")
    return Path("fit.json")


def test_track_command_matches_evaluation_of_fitted_file(sysuq, fitted_file):
    scene = write_street_scene("second", 2)
    sysuq("track", scene, "--tracker", "histogram", "--fitted", fitted_file, "-o", "tracks.txt")
    Path("study.yaml").write_text(
        "recordings: second\nfitted: {histogram: fit.json}\nstreams: {tracks: {recorded: tracks.txt}}"
    )
    trackers = evaluate("study.yaml").trackers
    assert trackers["recorded"].hota == pytest.approx(trackers["histogram"].hota)


def test_track_command_writes_both_track_topics(sysuq, fitted_file):
    sysuq("track", write_street_scene("second", 2), "--tracker", "histogram", "--fitted", fitted_file, "-o", "tracks")
    assert all(topic in sysuq("info", "tracks").out for topic in ("/tracks", "/probationary_tracks"))


def test_evaluate_rejects_training_recording_of_fitted_file(sysuq, fitted_file):
    Path("study.yaml").write_text(f"recordings: first\nfitted: {{histogram: {fitted_file}}}")
    sysuq("evaluate", "study.yaml", error="fitted on first")


def test_evaluate_rejects_copied_recording(sysuq):
    scene = write_street_scene("first", 1)
    sysuq("evaluate", scene, shutil.copytree(scene, "copy"), error="first and copy")


@pytest.mark.parametrize(
    ("original", "replacement", "expected_error"),
    [
        ('"model_sha256": null', '"model_sha256": "other"', "another model"),
        ('"classes": []', '"classes": ["car"]', "pedestrian"),
    ],
)
def test_fitted_file_rejects_other_detector(sysuq, fitted_file, original, replacement, expected_error):
    fitted_file.write_text(fitted_file.read_text().replace(original, replacement))
    options = ("--fitted", fitted_file, "--model", models.save_bright_cell_detector("cells.onnx"), "-o", "tracks.txt")
    sysuq("track", write_squares_scene("scene"), *options, error=expected_error)
