"""Copying, cutting or withholding data never improves a verdict."""

import json
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from support import bags, models
from support.drives import render_pan, simulate_drive
from support.scenes import read_results, write_street_scene

from sysuq_ros import InputError, compare, evaluate
from sysuq_ros.datasets.dataset import load_tracking_dataset
from sysuq_ros.evaluation.cross_validation import cross_validate_trackers, fit_tracker
from sysuq_ros.evaluation.settings import TrackingRunSettings
from sysuq_ros.evaluation.tuning import assign_folds

REQUIREMENTS = ["recall>0.7", "ap50>0.7", "miss_rate<0.3", "failing_share<0.5"]
NOISE = 0.02  # a tracker restarts in each clip, which changes its metrics a little
FRAME_COUNT = 48


def cut_into_clips(drive, rng):
    edges = [0, *np.sort(rng.choice(np.arange(8, FRAME_COUNT - 7, 8), 3, replace=False)), FRAME_COUNT]
    return [drive.cut(start, end) for start, end in pairwise(edges)]


def add_copies(drive, rng):
    return [
        drive,
        replace(drive, detections=drive.detections[::-1]),
        *(drive.cut(rng.integers(12), FRAME_COUNT - rng.integers(1, 12)) for _ in range(3)),
    ]


def add_resized_copies(drive, rng):
    return [drive, drive.resize(0.5), drive.cut(3, FRAME_COUNT).resize(1.5)]


def add_relabelled_videos(drive, rng):
    """Only the images link these copies."""
    return [drive, *(drive.cut(start, FRAME_COUNT).relabel(rng) for start in (1, 8))]


def write_under_random_names(directory, drives, rng):
    paths = [drive.write(directory / f"{rng.integers(10**9)}", crf=rng.integers(18, 30)) for drive in drives]
    return sorted(paths)


def get_margins(results):
    """Return how far each requirement's bound is inside its limit."""
    return np.array(
        [
            (result.bound - result.limit) * (1 if result.sign == ">" else -1) if result.bound is not None else -np.inf
            for result in results.requirements
        ]
    )


def evaluate_drives(paths, **options):
    return evaluate(paths, **{"require": REQUIREMENTS, "designs": ["naive"], **options})


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("transform", [cut_into_clips, add_copies, add_resized_copies, add_relabelled_videos])
def test_gates_never_improve_under_transform(sysuq, tmp_path, transform, seed):
    rng = np.random.default_rng(seed)
    drives = [simulate_drive(rng, FRAME_COUNT, recall) for recall in (0.99, 0.95, 0.8, 0.7)]
    if transform is add_relabelled_videos:
        drives = [replace(drive, images=render_pan(rng, FRAME_COUNT)) for drive in drives]
    # Seed 0 transforms every drive, and seed 1 only the best.
    transformed = [
        part for index, drive in enumerate(drives) for part in ([drive] if index and seed else transform(drive, rng))
    ]
    studies = [
        write_under_random_names(tmp_path / name, parts, rng) for name, parts in (("a", drives), ("b", transformed))
    ]

    before, after = map(evaluate_drives, studies)
    assert len(before.groups) == len(after.groups) == 4
    assert (get_margins(after) <= get_margins(before) + NOISE).all()

    def measure_specification(paths):
        output = sysuq("spec", *paths, "--threshold", 0.4, "--alpha", 0.1, "--json", status=3)
        return json.loads(output.out)["upper_bound"]

    assert measure_specification(studies[1]) >= measure_specification(studies[0]) - NOISE

    def measure_comparison(paths):
        """Return the lower bound on the change in recall, for a new detector that misses the objects on the left."""
        for path in paths:
            rows = np.loadtxt(path / "det/det.txt", delimiter=",")
            np.savetxt(path / "det/new.txt", rows[rows[:, 2] > 10 * rows[:, 4]], "%.10g", ",")
        differences = compare(paths, detections=["det/det.txt", "det/new.txt"], gate=["recall"]).differences
        return next(difference.interval[0] for difference in differences if difference.name == "recall")

    assert measure_comparison(studies[1]) <= measure_comparison(studies[0]) + NOISE


def test_independent_recordings_pass_where_their_number_in_clips_does_not(tmp_path):
    rng = np.random.default_rng(0)
    drives = [simulate_drive(rng, FRAME_COUNT, recall) for recall in (0.99, 0.95, 0.8, 0.7) * 4]
    clips = [clip for drive in drives[:4] for clip in cut_into_clips(drive, rng)]
    independent, dependent = (
        evaluate_drives(write_under_random_names(tmp_path / name, parts, rng), require=["recall>0.7"])
        for name, parts in (("a", drives), ("b", clips))
    )
    assert (independent.verdict, dependent.verdict) == ("holds", "undecided")


def test_report_names_joined_recordings(sysuq):
    rng = np.random.default_rng(0)
    first, second = simulate_drive(rng), simulate_drive(rng)
    paths = [first.cut(0, 30).write("early"), first.cut(30, 60).write("late"), second.write("other")]
    output = sysuq("evaluate", *paths, "--out", "out")
    assert [group["recordings"] for group in read_results()["groups"]] == [["early", "late"], ["other"]]
    sentence = "early, late count as one independent recording (the labels continue)"
    assert sentence in Path("out/report.html").read_text()
    assert sentence in " ".join(output.out.split())


def write_detector_bag(path, is_detected, is_published, speed_px=0):
    """Write one labelled object, with a detection message in the frames of `is_published`."""
    stamps_ns = bags.make_stamps_ns(len(is_detected), bags.SECOND_NS)

    def serialize(index, has_box):
        boxes = [((50 + speed_px * index, 50, 20, 20), {"car": 0.9}, "1")] if has_box else []
        return bags.serialize_detections(stamps_ns[index], boxes)

    topics = {
        "/ground_truth": [serialize(index, True) for index in range(len(stamps_ns))],
        "/detections": [serialize(index, is_detected[index]) for index in np.flatnonzero(is_published)],
    }
    return bags.write_bag(path, {name: (bags.DETECTIONS, messages) for name, messages in topics.items()})


@pytest.mark.parametrize("recall", [0.2, 0.5, 0.8])
def test_withheld_empty_messages_change_no_metric(tmp_path, recall):
    is_detected = np.append(False, np.random.default_rng(0).random(199) < recall)
    complete, withheld = (
        evaluate_drives(write_detector_bag(tmp_path / name, is_detected, is_published))
        for name, is_published in (("a", np.ones(200, bool)), ("b", is_detected | (np.arange(200) == 0)))
    )
    assert withheld.detector.recall == complete.detector.recall == is_detected.mean()
    assert withheld.trackers["naive"].miss_rate == complete.trackers["naive"].miss_rate


@pytest.mark.parametrize(("speed_px", "expected_recall"), [(0, 1), (5, 2 / 3), (10, 1 / 3)])
def test_slow_detector_is_scored_on_held_detections(tmp_path, speed_px, expected_recall):
    """A 20 px box keeps an IoU of 0.5 until it has moved by 6.7 px."""
    path = write_detector_bag(tmp_path / "bag", np.ones(30, bool), np.arange(30) % 3 == 0, speed_px)
    assert evaluate_drives(path).detector.recall == pytest.approx(expected_recall)


@pytest.mark.parametrize(("frames", "is_blocked"), [(range(0, 30, 3), False), ((*range(10), *range(20, 30)), True)])
def test_withheld_images_block_pass_but_slow_camera_does_not(tmp_path, frames, is_blocked):
    stamps_ns = bags.make_stamps_ns(30)
    images = [bags.serialize_image(stamps_ns[index], np.zeros((64, 128, 3), np.uint8) + 50) for index in frames]
    topics = {
        "/camera": (bags.IMAGE, images),
        "/ground_truth": bags.make_static_object_topic(stamps_ns, "pedestrian", track_id="1"),
    }
    model = models.save_bright_cell_detector(tmp_path / "cells.onnx")
    results = evaluate_drives(bags.write_bag(tmp_path / "bag", topics), model=model, sweep=False)
    assert ["10 of 30 labelled frames have no image" in warning for warning in results.doubts] == [True] * is_blocked


def test_emptied_label_file_blocks_every_gate(sysuq):
    rng = np.random.default_rng(0)
    paths = [simulate_drive(rng, 30, 0.99).write(f"drive{index}") for index in range(6)]
    limits = ("--threshold", 0.5, "--alpha", 0.9)
    sysuq("spec", *paths[1:], *limits, "-o", "contract.json")
    (paths[0] / "gt/gt.txt").write_text("")
    for index, (flags, status) in enumerate((((), 3), (("--trust-inputs",), 0))):
        sysuq("evaluate", *paths, "--require", "recall>0.5", "--out", f"out{index}", *flags, status=status)
        sysuq("spec", *paths, *limits, *flags, status=status)
        sysuq("check", "contract.json", *paths, *flags, status=status)
    sysuq("tune", *paths, "--require", "miss_rate<0.6", "--trials", 40, "--tracker", "naive", "-o", "t.json", status=3)
    assert compare(paths, detections=["det/det.txt"] * 2).verdict == "undecided"
    assert "drive0: it has no ground-truth box" in read_results("out0")["doubts"][0]


def test_stated_negatives_block_no_pass(tmp_path):
    stamps_ns = bags.make_stamps_ns(30)
    empty_topic = (bags.DETECTIONS, [bags.serialize_detections(stamp_ns, []) for stamp_ns in stamps_ns])
    detections = bags.make_static_object_topic(stamps_ns, "pedestrian")
    negative = bags.write_bag(tmp_path / "negative", {"/ground_truth": empty_topic, "/detections": detections})
    positive = simulate_drive(np.random.default_rng(0)).write(tmp_path / "positive")
    assert evaluate_drives([positive, negative]).doubts == []


@pytest.fixture(scope="module")
def street_scenes(tmp_path_factory):
    directory = tmp_path_factory.mktemp("streets")
    return [write_street_scene(directory / f"street{seed}", seed) for seed in range(4)]


def fit_held_out_trackers(paths, **options):
    settings = TrackingRunSettings(recordings=paths, designs=["regression"], **options)
    schedules = cross_validate_trackers(load_tracking_dataset(settings), settings).trackers["regression"].schedules
    return [schedule.trackers[0].fitted.numbers for schedule in schedules]


def test_cross_validation_holds_out_whole_groups(street_scenes):
    first, second, *_ = fit_held_out_trackers(street_scenes, group_by="street(?=[01]$)")
    settings = TrackingRunSettings(recordings=street_scenes[2:])
    assert first == second == fit_tracker("regression", load_tracking_dataset(settings), settings).numbers


def test_tuning_folds_hold_whole_groups():
    group_indices = np.random.default_rng(0).integers(9, size=40)
    folds = assign_folds(group_indices, range(0, 40, 7))
    assert sorted(index for fold in folds for index in fold) == list(range(40))
    assert sum(len(set(group_indices[fold])) for fold in folds) == len(set(group_indices))


@pytest.mark.parametrize("evidence", ["images", "boxes"])
def test_fitted_tracker_recognises_edited_training_data(sysuq, street_scenes, evidence):
    rng = np.random.default_rng(0)
    drive = replace(simulate_drive(rng, 120), images=render_pan(rng, 120) if evidence == "images" else None)
    sysuq("fit", street_scenes[0], drive.write("training"), "--tracker", "regression", "-o", "fitted.json")
    excerpt = drive.cut(7, 110)
    edited = excerpt.relabel(rng).resize(0.5) if excerpt.images else replace(excerpt, truth=excerpt.truth[1:])
    options = {"fitted": "fitted.json", "designs": ["regression"]}
    with pytest.raises(InputError, match="fitted on edited"):
        evaluate([street_scenes[1], edited.write("edited")], **options)
    unseen = replace(simulate_drive(rng, 120), images=render_pan(rng, 120))
    assert evaluate([street_scenes[1], unseen.write("unseen")], **options).doubts == []


def test_spec_counts_copied_table_once(sysuq):
    levels = np.random.default_rng(0).random(20)
    rows = "".join(f"0,{level:.3f}\n" for level in levels)
    Path("runs.csv").write_text(f"cost,l\n{rows}")
    Path("copy.csv").write_text(f"cost,l\n{rows}")
    Path("pasted.csv").write_text(f"cost,l\n{rows * 3}")
    for paths in (["runs.csv"], ["runs.csv", "copy.csv"], ["runs.csv", "pasted.csv"]):
        output = sysuq("spec", *paths, "--threshold", 0.5, "--alpha", 0.1, "--json", status=3)
        assert json.loads(output.out)["upper_bound"] == pytest.approx(1 - 0.05 ** (1 / 20))


def test_group_by_regroups_rows_of_table(sysuq):
    Path("runs.csv").write_text("cost,l,group\n" + "".join(f"0,0,Day{run % 3}_run{run}\n" for run in range(60)))
    limits = ("--threshold", 0.5, "--alpha", 0.1, "--json")
    assert json.loads(sysuq("spec", "runs.csv", *limits).out)["units"] == 60
    assert json.loads(sysuq("spec", "runs.csv", *limits, "--group-by", r"Day\d", status=3).out)["units"] == 3
