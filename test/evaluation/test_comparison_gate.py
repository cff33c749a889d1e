"""Which metrics and classes decide a comparison, and which recordings count as evidence."""

from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from support import bags
from support.comparisons import estimate_error_rates, simulate_skewed_loss
from support.degradation import write_topics
from support.scenes import read_results

from sysuq_ros import InputError, compare
from sysuq_ros.core.boxes import Boxes

FRAME_COUNT = 60
CAR_COUNT = 12  # in each scene
CLASSES = ("car", "bicycle")
NS_PER_DAY = 86_400 * 10**9


def generate_truth(rng):
    """Return CAR_COUNT cars and one bicycle, each in its own lane for the whole scene."""
    frames, ids = np.divmod(np.arange(FRAME_COUNT * (CAR_COUNT + 1)), CAR_COUNT + 1)
    starts, speeds = rng.uniform((0, -3), (1500, 3), (CAR_COUNT + 1, 2)).T
    top_left = np.column_stack((starts[ids] + speeds[ids] * frames, 100 * ids + rng.uniform(0, 20, CAR_COUNT + 1)[ids]))
    return Boxes.from_columns(frames, np.hstack((top_left, top_left + 60)), 0.9, ids // CAR_COUNT, ids, CLASSES)


def make_detections(truth, scene_index):
    """Return the detections of each topic."""
    is_bicycle = truth.label == 1
    offset = replace(truth, corners=truth.corners + 0.01)
    return {
        "exact": truth,
        "loose": replace(truth, corners=truth.corners + np.array([15, 0, 15, 0])),
        "one_bicycle_lost": offset[~is_bicycle | (scene_index > 0)],
        "most_bicycles_lost": offset[~is_bicycle | (scene_index > 2)],
        "all_bicycles_lost": offset[~is_bicycle],
        "half_lost": offset[truth.id % 2 == 0],
        "low_scores": replace(offset, score=np.full(len(truth), 0.7)),
    }


def write_scene(path, scene_index, frames=slice(None), has_ids=True):
    truth = generate_truth(np.random.default_rng(scene_index))
    stamps_ns = np.array(bags.make_stamps_ns(FRAME_COUNT))[frames] + scene_index * NS_PER_DAY
    frame_map = np.full(FRAME_COUNT, -1)
    frame_map[frames] = np.arange(len(stamps_ns))
    topics = make_detections(truth, scene_index) | {
        "ground_truth": truth if has_ids else replace(truth, id=truth.id * 0 - 1)
    }
    return write_topics(path, stamps_ns, {name: boxes.remap_frames(frame_map) for name, boxes in topics.items()})


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    directory = tmp_path_factory.mktemp("scenes")
    return [write_scene(directory / f"scene{index}", index) for index in range(5)]


@pytest.fixture(scope="module")
def clips_and_copies(tmp_path_factory):
    """The first scene cut into three, and three copies of it that each start a frame later."""
    directory = tmp_path_factory.mktemp("lone_group")
    clips = [write_scene(directory / f"clip{start}", 0, slice(start, start + 20)) for start in (0, 20, 40)]
    return clips, [write_scene(directory / f"copy{start}", 0, slice(start, None)) for start in range(3)]


def compare_topic(scenes, topic, margin=0.15, **options):
    return compare(scenes, detections=["/exact", f"/{topic}"], margin=margin, **options)


def get_row(comparison, name):
    return next(row for row in comparison.differences if row.name == name)


def test_gate_lists_small_class_as_not_judged(scenes, tmp_path):
    comparison = compare_topic(scenes, "one_bicycle_lost")
    assert (comparison.verdict, comparison.not_judged) == ("holds", ["bicycle"])
    comparison.save(tmp_path / "out")
    assert "bicycle" in (tmp_path / "out/summary.md").read_text().partition("Not gated")[2]
    skipped_cases = ElementTree.parse(tmp_path / "out/junit.xml").findall(".//testcase[skipped]")
    assert [case.get("name") for case in skipped_cases] == ["bicycle.recall", "bicycle.precision", "bicycle.iou"]


def test_gate_counts_boxes_of_labels_without_ids(tmp_path):
    scenes = [write_scene(tmp_path / str(index), index, has_ids=False) for index in range(3)]
    assert compare_topic(scenes, "one_bicycle_lost").not_judged == []


@pytest.mark.parametrize("gate", ["Bicycle", "bicycle.recall", "recall,bicycle.ap"])
def test_gate_judges_named_small_class(scenes, gate):
    comparison = compare_topic(scenes, "one_bicycle_lost", gate=gate)
    assert (comparison.verdict, comparison.not_judged) == ("undecided", [])


@pytest.mark.parametrize(("topic", "expected"), [("most_bicycles_lost", "undecided"), ("all_bicycles_lost", "fails")])
def test_gate_blocks_on_lost_small_class(scenes, topic, expected):
    comparison = compare_topic(scenes, topic, margin=0.3)
    assert {row.group for row in comparison.select_differences() if row.verdict != "holds"} == {"class"}
    assert comparison.verdict == get_row(comparison, "bicycle.recall").verdict == expected


@pytest.mark.parametrize(
    ("gate", "expected"), [((), "fails"), ("ap", "fails"), ("motp", "fails"), (["recall", "precision"], "holds")]
)
def test_gate_selects_metrics_that_see_loose_boxes(scenes, gate, expected):
    comparison = compare_topic(scenes, "loose", gate=gate)
    assert comparison.verdict == expected
    assert get_row(comparison, "iou").new == pytest.approx(45 / 75)


def test_compare_without_labels_sees_loose_boxes(tmp_path):
    paths = []
    for index in range(3):
        topics = make_detections(generate_truth(np.random.default_rng(index)), index)
        stamps_ns = np.array(bags.make_stamps_ns(FRAME_COUNT)) + index * NS_PER_DAY
        paths.append(write_topics(tmp_path / str(index), stamps_ns, topics))
    assert [row.name for row in compare_topic(paths, "loose").select_differences("undecided")] == ["iou_distance"]


@pytest.mark.parametrize(("gate", "expected_text"), [("recal", "'recall'"), ("bicycel.ap", "'bicycle.ap'")])
def test_gate_rejects_unknown_name(scenes, gate, expected_text):
    with pytest.raises(InputError, match=expected_text):
        compare_topic(scenes, "loose", gate=gate)


@pytest.mark.parametrize(("min_scores", "status"), [((0.8,), 1), ((0.8, 0.6), 0)])
def test_compare_command_takes_min_score_for_each_side(sysuq, scenes, min_scores, status):
    flags = [argument for min_score in min_scores for argument in ("--min-score", min_score)]
    sides = ("--detections", "/exact", "--detections", "/low_scores")
    sysuq("compare", *scenes, *sides, *flags, "--gate", "car.recall", "--out", "out", status=status)
    assert (read_results()["old"]["min_score"], read_results()["new"]["min_score"]) == (0.8, min_scores[-1])


def test_compare_rejects_three_min_scores(scenes):
    with pytest.raises(InputError, match="`min_score=` has 3 values"):
        compare_topic(scenes, "loose", min_score=[0.1, 0.2, 0.3])


@pytest.mark.parametrize(
    ("topic", "expected"), [("exact", "holds"), ("low_scores", "undecided"), ("half_lost", "fails")]
)
def test_lone_group_passes_only_identical_outputs(scenes, clips_and_copies, topic, expected):
    """Neither cutting nor copying the recording changes the verdict."""
    comparisons = [compare_topic(paths, topic, margin=0.01) for paths in (scenes[:1], *clips_and_copies)]
    assert [(comparison.units, comparison.verdict) for comparison in comparisons] == [(1, expected)] * 3


@pytest.mark.parametrize("scene_count", [1, 2])
def test_difference_intervals_stay_within_metric_range(scenes, scene_count):
    for row in compare_topic(scenes[:scene_count], "one_bicycle_lost").differences:
        if row.old is not None and row.name not in ("mota", "false_tracks_per_hour"):
            assert 0 <= row.old + row.interval[0] <= row.new + 1e-9 <= row.old + row.interval[1] + 2e-9 <= 1 + 2e-9


@pytest.mark.parametrize("recording_count", [5, 12, 40])
def test_gate_allows_for_loss_concentrated_in_few_recordings(recording_count):
    """Student's interval alone passes a tenth to a quarter of these studies. The limit allows two standard errors."""
    assert max(estimate_error_rates(simulate_skewed_loss, recording_count, 1000)) <= 0.05 + 0.014
