from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from support import bags, models
from support.browser import inspect_page
from support.degradation import DEGRADATIONS, generate_traffic, write_topics
from support.scenes import read_results, write_squares_scene

from sysuq_ros import compare, evaluate
from sysuq_ros.recordings.bag_writer import encode_box_topic
from sysuq_ros.recordings.source import BoxStream

FRAME_COUNT = 200
STAMPS_NS = np.array(bags.make_stamps_ns(FRAME_COUNT))
NS_PER_DAY = 86_400 * 10**9
MARKUP_NAME = "<b>@team|[x](y)"


def write_scenes(directory, make_new_detections, scene_count=6, has_labels=True):
    """Write bags with the topics old and new. `make_new_detections` takes the old detections and a generator."""
    paths = []
    for index in range(scene_count):
        rng = np.random.default_rng(index)
        truth, old = generate_traffic(rng, FRAME_COUNT)
        topics = {"old": old, "new": make_new_detections(old, rng)} | ({"ground_truth": truth} if has_labels else {})
        paths.append(write_topics(Path(directory) / f"scene{index}", STAMPS_NS + index * NS_PER_DAY, topics))
    return paths


def jitter_boxes(boxes, rng):
    return replace(boxes, corners=boxes.corners + rng.normal(0, 0.02, boxes.corners.shape))


@pytest.fixture(scope="module")
def vehicle_loss_scenes(tmp_path_factory):
    """The new detector loses a fifth of the vehicles and no aircraft."""
    return write_scenes(tmp_path_factory.mktemp("scenes"), lambda old, rng: old[rng.random(len(old)) > 0.2 * old.label])


@pytest.fixture(scope="module")
def vehicle_loss_differences(vehicle_loss_scenes):
    return {row.name: row for row in compare(vehicle_loss_scenes, detections=["old", "new"]).differences}


@pytest.mark.parametrize("side", ["old", "new"])
def test_compare_reports_same_metrics_as_evaluate(vehicle_loss_scenes, vehicle_loss_differences, side):
    values = {name: getattr(difference, side) for name, difference in vehicle_loss_differences.items()}
    evaluation = evaluate(vehicle_loss_scenes, detections=side, designs=["naive"])
    assert values["vehicle.recall"] == evaluation.detector.by_class["vehicle"].recall
    assert values["precision"] == evaluation.detector.precision
    assert values["hota"] == pytest.approx(evaluation.trackers["naive"].hota)


def test_compare_fails_only_degraded_class(vehicle_loss_differences):
    assert vehicle_loss_differences["aircraft.recall"].verdict == "holds"
    assert vehicle_loss_differences["vehicle.recall"].verdict == "fails"


def test_compare_passes_loss_within_margin(vehicle_loss_scenes):
    assert compare(vehicle_loss_scenes, detections=["old", "new"], margin=0.4).verdict == "holds"


@pytest.mark.parametrize("has_labels", [True, False])
def test_compare_passes_subpixel_jitter(tmp_path, has_labels):
    scenes = write_scenes(tmp_path, jitter_boxes, has_labels=has_labels)
    assert compare(scenes, detections=["old", "new"]).verdict == "holds"


def test_compare_fails_scores_too_low_to_track(tmp_path):
    scenes = write_scenes(tmp_path, lambda old, rng: replace(old, score=old.score / 2))
    failures = compare(scenes, detections=["old", "new"]).select_differences("fails")
    assert [difference.name for difference in failures] == ["tracked.recall", "tracked.precision"]


@pytest.mark.parametrize("degrade", DEGRADATIONS)
def test_compare_without_labels_is_undecided_in_either_order(tmp_path, degrade):
    scenes = write_scenes(tmp_path, lambda old, rng: degrade(old, FRAME_COUNT, 0.5, rng), has_labels=False)
    for sides in (["old", "new"], ["new", "old"]):
        assert compare(scenes, detections=sides).verdict == "undecided"


@pytest.mark.parametrize("has_labels", [True, False])
def test_compare_is_undecided_without_any_detection(tmp_path, has_labels):
    scenes = write_scenes(tmp_path, lambda old, rng: old[:0], scene_count=2, has_labels=has_labels)
    assert compare(scenes, detections=["new", "new"]).verdict == "undecided"


@pytest.fixture(scope="module")
def half_rate_comparison(tmp_path_factory):
    """One long recording, in which the new topic has every second message of the old."""
    truth, old = generate_traffic(np.random.default_rng(0), 600)
    stamps_ns = np.array(bags.make_stamps_ns(600))
    indices = np.arange(600)
    slow_stream = BoxStream(stamps_ns[::2], old.remap_frames(np.where(indices % 2, -1, indices // 2)), "")
    path = tmp_path_factory.mktemp("half_rate") / "bag"
    write_topics(path, stamps_ns, {"ground_truth": truth, "old": old}, **{"/slow": encode_box_topic(slow_stream)})
    return compare(path, detections=["old", "slow"])


def test_compare_counts_single_recording_as_one_unit(half_rate_comparison):
    assert (half_rate_comparison.unit, half_rate_comparison.units) == ("recordings", 1)


def test_compare_scores_skipped_frames_with_held_detections(half_rate_comparison):
    """A held box misses an object's first frame, and outlasts its last."""
    recall, precision, iou = half_rate_comparison.differences[:3]
    assert -0.05 < recall.change < 0
    assert precision.change < 0
    assert iou.change < -0.02


@pytest.fixture(scope="module")
def image_scenes(tmp_path_factory):
    directory = tmp_path_factory.mktemp("image_scenes")
    return [write_squares_scene(directory / f"scene{seed}", seed) for seed in range(5)]


def write_model_pair(directory):
    """Return a detector that finds every square, and one without detections whose name is markup."""
    old_model = models.save_bright_cell_detector(directory / "cells.onnx")
    new_model = models.save_constant_model(
        directory / f"{MARKUP_NAME}.onnx", {"output": np.zeros((1, 5, 9))}, layout="yolov8", classes='["pedestrian"]'
    )
    return old_model, new_model


@pytest.fixture(scope="module")
def failure_directory(image_scenes, tmp_path_factory):
    directory = tmp_path_factory.mktemp("failure")
    compare(image_scenes, model=write_model_pair(directory)).save(directory / "out")
    return directory / "out"


def test_compare_command_exits_with_status_1_on_failure(sysuq, image_scenes):
    old_model, new_model = write_model_pair(Path())
    output = sysuq("compare", *image_scenes, "--model", old_model, "--model", new_model, "--out", "out", status=1)
    assert "Fail. The new detector is worse" in output.out
    assert (read_results()["verdict"], read_results()["old"]["source"]) == ("fails", "cells.onnx")


def test_compare_command_passes_identical_models(sysuq, image_scenes):
    model = models.save_bright_cell_detector("cells.onnx")
    sysuq("compare", *image_scenes, "--model", model, "--model", model, "--out", "out")
    assert ElementTree.parse("out/junit.xml").find("testsuite").get("failures") == "0"


def test_junit_file_lists_failed_metrics(failure_directory):
    suite = ElementTree.parse(failure_directory / "junit.xml").find("testsuite")
    failed_names = [case.get("name") for case in suite if case.find("failure") is not None]
    assert failed_names == ["overall", "recall", "precision", "iou", "tracked.recall", "tracked.precision"]
    assert (suite.get("tests"), suite.get("failures")) == ("6", "6")


def test_markdown_summary_tabulates_differences(failure_directory):
    assert "| Recall | 1.000 | 0.000 | -1.000 |" in (failure_directory / "summary.md").read_text()


def test_markdown_summary_escapes_model_name(failure_directory):
    assert "\\<b\\>@\N{ZERO WIDTH SPACE}team\\|\\[x\\](y)" in (failure_directory / "summary.md").read_text()


@pytest.fixture(scope="module")
def failure_page(failure_directory):
    return inspect_page(failure_directory / "report.html", failure_directory.parent / "browser")


def test_comparison_page_escapes_model_name(failure_page):
    assert MARKUP_NAME in failure_page["text"]


def test_comparison_page_shows_lost_objects(failure_page):
    assert "detected in 24 of 24 frames, and by the other detector in 0" in failure_page["text"]
    assert len(failure_page["images"]) == 1 + 10
    assert all(failure_page["images"])


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        (("--detections", "old"), "--detections twice"),
        (("--detections", "old", "--detections", "nwe"), "'nwe'"),
        (("--detections", "old", "--detections", "new", "--margin", 5), "--margin"),
        (("unlabelled/scene0", "--detections", "old", "--detections", "new"), "unlabelled/scene0 has no ground truth"),
    ],
)
def test_compare_command_rejects_invalid_input(sysuq, options, expected_text):
    write_scenes("unlabelled", jitter_boxes, scene_count=1, has_labels=False)
    sysuq("compare", *write_scenes("labelled", jitter_boxes, scene_count=1), *options, error=expected_text)
