import numpy as np
import pytest
from support import bags, models
from support.scenes import read_results, write_mot_sequence, write_squares_scene, write_street_scene

from sysuq_ros import evaluate
from sysuq_ros.messages.definitions import DETECTIONS


@pytest.fixture(scope="module")
def street_path(tmp_path_factory):
    return write_street_scene(tmp_path_factory.mktemp("street"))


def write_bag_without_objects(path, false_positive_x):
    stamps_ns = bags.make_stamps_ns(5)
    boxes = [((false_positive_x, 9, 9, 9), {"pedestrian": 0.9}, "")]
    detections = [bags.serialize_detections(stamp_ns, boxes) for stamp_ns in stamps_ns]
    truth = [bags.serialize_detections(stamp_ns, []) for stamp_ns in stamps_ns]
    return bags.write_bag(path, {"/detections": (DETECTIONS, detections), "/ground_truth": (DETECTIONS, truth)})


@pytest.mark.parametrize(("min_score", "expected"), [(None, 0), (0.7, 0.7)])
def test_min_score_filters_recorded_detections_only_if_set(street_path, min_score, expected):
    scores = np.loadtxt(street_path / "det/det.txt", delimiter=",")[:, 6]
    results = evaluate(street_path, min_score=min_score, designs=["baseline"])
    assert (results.settings.detector.min_score, results.detector.detections) == (expected, (scores >= expected).sum())


def test_min_score_default_applies_to_model_outside_study_file(tmp_path):
    study_path = tmp_path / "study.yaml"
    study_path.write_text(f"recordings: {write_squares_scene(tmp_path / 'scene')}\ndetector: {{device: cpu}}")
    model_path = models.save_bright_cell_detector(tmp_path / "cells.onnx")
    assert evaluate(study_path, model=model_path, sweep=False).settings.detector.min_score == 0.2


@pytest.mark.parametrize("flag", ["--model", "--fitted", "--alpha"])
def test_evaluate_rejects_repeated_flag(sysuq, flag):
    sysuq("evaluate", "scene", flag, 1, flag, 2, error=f"{flag} was given 2")


def test_undefined_results_are_stored_as_null(street_path, tmp_path):
    evaluate(street_path, designs=["naive"]).save(tmp_path / "reference")
    empty_path = write_mot_sequence(tmp_path / "empty", 2, [[1, 1, 0, 0, 9, 9, 1]], np.empty((0, 7)))
    tracks_path = tmp_path / "empty.txt"
    tracks_path.write_text("")
    evaluate(empty_path, tracks={"custom": str(tracks_path)}).save(tmp_path / "out")
    reference, actual = read_results(tmp_path / "reference"), read_results(tmp_path / "out")
    assert actual["detector"].keys() == reference["detector"].keys()
    assert actual["trackers"]["custom"].keys() == reference["trackers"]["naive"].keys()
    assert actual["detector"]["precision"] is None


def test_distinct_recordings_without_objects_may_share_stamps(street_path, tmp_path):
    paths = [write_bag_without_objects(tmp_path / name, x) for name, x in (("first", 10), ("second", 50))]
    assert len(evaluate([street_path, *paths], designs=["baseline"]).recordings) == 3


def test_duplicate_recordings_without_objects_are_one_group(street_path, tmp_path):
    paths = [write_bag_without_objects(tmp_path / name, 10) for name in ("original", "duplicate")]
    groups = evaluate([street_path, *paths], designs=["baseline"]).groups
    assert [sorted(group.recordings) for group in groups] == [[street_path.name], ["duplicate", "original"]]
