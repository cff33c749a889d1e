"""A tracker command in a sweep of brightness and noise, with a monitor."""

import sys

import cv2
import pytest
import yaml
from support.browser import inspect_page
from support.models import save_bright_cell_detector
from support.scenes import write_squares_scene

from sysuq_ros import calibrate, evaluate

FALSE_POSITIVE_LIMIT = 0.11  # the default
TRACKER_SCRIPT = """import sys
rows = [line.split(",") for line in sys.stdin]
assert rows, "no detections"
for row in rows:
    print(row[0], int(float(row[2]) + 8 * float(row[3])), *row[2:6], sep=",")"""


def add_distractor(scene):
    """Add an unlabelled cell that is detected only in brightened images, on too few frames to raise an alarm."""
    for path in map(str, sorted((scene / "img1").iterdir())[:20]):
        image = cv2.imread(path)
        image[48:, :16] = 90
        cv2.imwrite(path, image)


@pytest.fixture(scope="module")
def study_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("external_tracker")
    (directory / "track.py").write_text(TRACKER_SCRIPT)
    model_path = save_bright_cell_detector(directory / "cells.onnx")
    clean_scene = write_squares_scene(directory / "clean", 5, 200)
    calibrate(clean_scene, model=model_path, spoilt_frames=1000, cache={"max_gb": 0}).save(directory / "monitor.json")
    add_distractor(write_squares_scene(directory / "scene", 0, 60))
    study = {
        "recordings": "scene",
        "detector": {"model": "cells.onnx"},
        "calibration": "monitor.json",
        "designs": ["naive"],
        "tracker_commands": {"custom": [sys.executable, "-S", "track.py"]},
        "robustness": {"samples": 5, "second": {"perturbation": "gaussian_noise", "samples": 3}},
        "cache": {"max_gb": 0},
    }
    (directory / "study.yaml").write_text(yaml.safe_dump(study))
    return directory / "study.yaml"


@pytest.fixture(scope="module")
def report(study_path):
    return evaluate(study_path, allow_commands=True)


def index_by_point(report, values):
    return dict(zip(map(tuple, report.sweep.points), values, strict=True))


def test_tracker_command_requires_permission(sysuq, study_path):
    sysuq("evaluate", study_path, error="--allow-commands")


def test_tracker_command_is_scored(report):
    assert report.trackers["custom"].hota == 1


def test_failed_tracker_command_is_outside_sublevel_set(report):
    is_inside = index_by_point(report, report.robustness["custom"]["false_positive_rate"].sample_inside)
    assert not is_inside[-100, 0]  # the command fails without detections, which must not count as no false positives
    assert not is_inside[100, 0]


def test_monitor_flags_perturbations_on_both_axes(report):
    flagged = index_by_point(report, report.monitor.flagged)
    assert (flagged[0, 0], flagged[0, 0.2], flagged[-100, 0]) == (0, 1, 1)


def test_blind_spots_list_only_unflagged_failures(report):
    """At brightness +50 the distractor is a false positive without an alarm. Misses occur only with an alarm."""
    blind_spots = report.monitor.blind_spots["naive"]
    assert blind_spots["false_positive_rate"] == [[50, 0]]
    assert (
        index_by_point(report, report.robustness["naive"]["false_positive_rate"].sample_mean)[50, 0]
        > FALSE_POSITIVE_LIMIT
    )
    assert not all(report.robustness["naive"]["miss_rate"].sample_inside)
    assert blind_spots["miss_rate"] == []


def test_report_page_shows_command_failure_with_monitor_section(report, tmp_path):
    (tmp_path / "report.html").write_text(report.render_html(), encoding="utf-8")
    page = inspect_page(tmp_path / "report.html", tmp_path / "browser")
    assert "custom failed at brightness -100" in page["text"]
    assert "blind spots" in page["text"]
