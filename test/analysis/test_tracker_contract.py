import json
from pathlib import Path

import numpy as np
import pytest
from support.scenes import write_mot_sequence
from support.stored import STORED_DIRECTORY

from sysuq_ros import Tracker, evaluate
from sysuq_ros.analysis.contract import Contract
from sysuq_ros.analysis.tracker_contract import create_risk_estimate

FORMAT_1_PATH = STORED_DIRECTORY / "contract-1-tracker.json"


@pytest.fixture(scope="module")
def scene_path(tmp_path_factory):
    """A 40-frame sequence with one example of each outcome. Object 3 is never detected."""
    truth = [[frame, index, 200 * index, 0, 50, 50, 1] for frame in range(1, 41) for index in (1, 2, 3)]
    detected_frames = [
        (1, range(1, 41), 1.0),  # tracked throughout
        (2, range(21, 41), 1.0),  # tracked in half of its frames
        (4, range(1, 11), 1.0),  # a false track
        (5, range(1, 41, 8), 0.2),  # clutter, which starts five rejected tracks
    ]
    detections = [
        [frame, -1, 200 * index, 0, 50, 50, score] for index, frames, score in detected_frames for frame in frames
    ]
    return write_mot_sequence(tmp_path_factory.mktemp("scene"), 40, truth, detections)


@pytest.fixture(scope="module")
def results(scene_path):
    return evaluate(scene_path, designs=["naive"])


def compute_onboard_risk(contract_path, score, clutter_count=0):
    """Return the risk after 20 frames of one object with `score`, and `clutter_count` non-repeating detections."""
    risk_estimate = create_risk_estimate(Contract.load(contract_path))
    tracker = Tracker()
    scores = np.array([score] + [0.2] * clutter_count)
    for frame in range(20):
        clutter = [
            [100 * index, 100 * frame + 99, 100 * index + 9, 100 * frame + 108] for index in range(clutter_count)
        ]
        risk = risk_estimate.update(tracker.update([[0, 0, 50, 50], *clutter], scores, frame / 10), scores)
    return risk


def test_specification_counts_objects_and_false_tracks(results):
    result = results.specification["naive"]
    assert (result.objects, result.failing_objects, result.never_detected, result.false_tracks) == (3, 2, 1, 1)
    assert result.probability == 3 / 4


def test_track_table_includes_rejected_clutter(results):
    table = results.specification["naive"].by_track
    assert (table.tracks, table.probability) == (3 + 5, 1 / 8)


def test_false_track_rate_excludes_rejected_clutter(results):
    assert results.trackers["naive"].false_tracks_per_hour == pytest.approx(3600 / 4)


@pytest.mark.parametrize("clutter_count", [0, 30])
def test_onboard_risk_is_independent_of_clutter(sysuq, scene_path, clutter_count):
    flags = ("--level", "mean_confidence", "--threshold", 0.4, "--alpha", 0.5)
    sysuq("spec", scene_path, *flags, "-o", "contract.json", status=3)
    expected = 1 / 4 + 3 / 4 * 2 / 3  # a quarter is never detected, and two of the three tracks at this level fail
    assert compute_onboard_risk(Path("contract.json"), 1.0, clutter_count) == pytest.approx(expected)


def test_format_1_contract_keeps_risk_table():
    content = json.loads(FORMAT_1_PATH.read_text())
    (term,) = (term for term in content["terms"] if term["level"] == [0.6])
    assert content["format"] == 1
    assert compute_onboard_risk(FORMAT_1_PATH, 0.6) == term["failures"] / term["count"]


def test_format_1_contract_is_checked_on_objects(sysuq, scene_path):
    assert json.loads(sysuq("check", FORMAT_1_PATH, scene_path, "--json", status=3).out)["probability"] == 3 / 4
