from pathlib import Path

import pytest
from support import models
from support.scenes import read_results, write_squares_scene, write_street_scene

from sysuq_ros import evaluate


@pytest.fixture(scope="module")
def street_paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("streets")
    return [write_street_scene(directory / f"scene{seed}", seed) for seed in range(4)]


@pytest.fixture(scope="module")
def default_results(street_paths):
    return evaluate(street_paths, designs=["naive"])


@pytest.fixture(scope="module")
def square_paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("squares")
    return [write_squares_scene(directory / str(seed), seed) for seed in range(6)]


@pytest.fixture
def evaluate_squares(square_paths, tmp_path):
    model_path = models.save_bright_cell_detector(tmp_path / "cells.onnx")
    return lambda **options: evaluate(square_paths, model=model_path, designs=["naive"], **options)


def normalize_whitespace(text):
    return " ".join(text.split())


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ("miss_rate>0.3", "miss_rate<0.3"),
        ("alerted_share>0.9", "alerted_share>0.9"),
        ("pedestrain.recall>0.5", "'pedestrian'"),
        ("nave.hota>0.5", "'naive'"),
    ],
)
def test_evaluate_rejects_inapplicable_requirement(sysuq, street_paths, text, expected_error):
    sysuq("evaluate", street_paths[0], "--require", text, error=expected_error)


def test_default_requirements_limit_three_costs(default_results):
    limits = [(result.name, result.limit) for result in default_results.requirements]
    assert limits == [("miss_rate", 0.45), ("false_positive_rate", 0.11), ("motp", 0.39)]


def test_exit_status_ignores_default_requirements(sysuq, street_paths):
    output = sysuq("evaluate", street_paths[0], "--out", "out").out
    assert read_results()["verdict"] == "undecided"
    assert "default limits" in normalize_whitespace(output)


def test_exit_status_is_0_if_requirements_hold(sysuq, street_paths):
    sysuq("evaluate", *street_paths, "--require", "naive.miss_rate<0.4", "--out", "out", status=0)


def test_exit_status_is_1_if_any_requirement_fails(sysuq, street_paths):
    # The flag is added to the study file's requirement, and does not replace it.
    Path("study.yaml").write_text(f"recordings: {street_paths[0].parent}/scene*\nrequirements: recall>0.99")
    sysuq("evaluate", "study.yaml", "--require", "recall>0.1", "--out", "out", status=1)
    verdicts = {result["limit"]: result["verdict"] for result in read_results()["requirements"]}
    assert verdicts == {0.99: "fails", 0.1: "holds"}


def test_exit_status_is_3_if_bound_exceeds_limit(sysuq, street_paths, default_results):
    miss_rate = default_results.trackers["naive"].miss_rate
    requirement = f"naive.miss_rate<{miss_rate + 0.004}"
    output = sysuq("evaluate", *street_paths, "--require", requirement, "--out", "out", status=3).out
    (result,) = read_results()["requirements"]
    assert (result["measured"], result["verdict"]) == (miss_rate, "undecided")
    assert result["bound"] > result["limit"]
    assert f" {result['recordings_to_decide']} recordings" in normalize_whitespace(output)


def test_single_recording_is_undecided(sysuq, street_paths):
    output = sysuq("evaluate", street_paths[0], "--require", "recall>0.1", status=3).out
    assert "at least two" in normalize_whitespace(output)


@pytest.mark.parametrize("requirement", ["false_tracks_per_hour<1000", "miss_rate<=1"])
def test_tracker_without_output_fails_added_miss_requirement(street_paths, tmp_path, requirement):
    tracks_path = tmp_path / "empty.txt"
    tracks_path.write_text("")
    results = evaluate(street_paths[:3], tracks={"custom": str(tracks_path)}, require=requirement, designs=["naive"])
    verdicts = [(result.tracker, result.verdict, result.source) for result in results.requirements]
    assert verdicts == [("custom", "holds", "yours"), ("custom", "fails", "the paper's")]
    assert results.get_exit_verdict() == "fails"


def test_operating_range_excludes_amounts_without_detections(evaluate_squares):
    results = evaluate_squares(require=["false_positive_rate<0.4"], robustness={"range": (-200, 0)})
    assert results.trackers["naive"].operating_range == (-40, 0)
    assert results.robustness["naive"]["false_positive_rate"].intervals[0][0] > -60


def test_operating_range_requires_identity_amount(evaluate_squares):
    results = evaluate_squares(require=["miss_rate<0.4"], robustness={"range": (10, 40), "samples": 3})
    assert (results.verdict, results.trackers["naive"].operating_range) == ("holds", None)
