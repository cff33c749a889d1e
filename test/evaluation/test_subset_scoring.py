"""Requirements with `where`."""

from contextlib import redirect_stdout
from dataclasses import replace
from io import StringIO
from pathlib import Path

import numpy as np
import pytest
import yaml
from support import bags
from support.coco import generate_coco_dataset, write_coco_dataset
from support.degradation import write_topics

from sysuq_ros import InputError, evaluate, tune
from sysuq_ros.core.boxes import Boxes

FRAME_COUNT = 40
NS_PER_DAY = 86_400 * 10**9
TAGS = ("night", "night", "night", "day", "day")
DOCK_POLYGON = [0, 0, 400, 0, 400, 1000, 0, 1000]
# Left edge, size, and whether it is labelled and detected. The second is missed by day.
ACTORS = [
    (100, 60, True, True),
    (600, 60, True, True),
    (800, 20, True, True),
    (200, 20, True, False),
    (900, 20, False, True),
]


def write_scene(path, index):
    frames, ids = np.divmod(np.arange(FRAME_COUNT * len(ACTORS)), len(ACTORS))
    left, size, is_labelled, is_detected = np.array(ACTORS)[ids].T
    top = np.random.default_rng(index).uniform((100, -2), (500, 2), (len(ACTORS), 2))[ids]
    top = top[:, 0] + top[:, 1] * frames
    boxes = Boxes.from_columns(frames, np.column_stack((left, top, left + size, top + size)), 0.99, 0, ids, ["person"])
    is_detected &= (ids != 1) | (TAGS[index] == "night")
    topics = {"ground_truth": boxes[is_labelled > 0], "detections": replace(boxes, id=ids * 0 - 1)[is_detected > 0]}
    return write_topics(path, np.array(bags.make_stamps_ns(FRAME_COUNT)) + index * NS_PER_DAY, topics)


@pytest.fixture(scope="module")
def study_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    recordings = [
        {"path": write_scene(directory / f"scene{index}", index).name, "tags": [tag]} for index, tag in enumerate(TAGS)
    ]
    zones = {"dock": {"polygon": DOCK_POLYGON}, "far": {"polygon": [550, 0, 700, 0, 700, 1000, 550, 1000]}}
    (directory / "study.yaml").write_text(yaml.safe_dump({"recordings": recordings, "zones": zones}))
    return directory / "study.yaml"


EXPECTED_VALUES = {
    "recall>0.1": 13 / 20,
    "person.recall>0.1 where size>=32": 8 / 10,
    "recall>0.1 where size>=60, tag=night": 1,
    "recall>0.1 where size>32, tag!=night": 1 / 2,
    "recall>0.1 where zone=dock": 1 / 2,
    "recall>0.1 where zone!=dock, size<32": 1,
    "precision>0.1": 13 / 18,
    "precision>0.1 where size>=32": 1,
    "precision>0.1 where size<32": 1 / 2,
    "ap>0.1 where size>=32, tag=night": 1,
    "miss_rate<0.9 where size>=32": 2 / 10,
    "false_positive_rate<0.9 where size>=32": 0,
    "false_positive_rate<0.9 where size<32": 1 / 2,
    "false_tracks_per_hour<1 where zone=dock": 0,
    "false_tracks_per_hour<1 where zone!=dock": 3600 / 4,
    "alerted_share>0.1 where zone=far": 3 / 5,
    "alerted_share>0.1 where zone=far, tag=night": 1,
}


@pytest.fixture(scope="module")
def requirement_results(study_path):
    empty_requirement = "recall>0.1 where tag=day, tag=night"
    results = evaluate(study_path, designs=["naive"], require=[*EXPECTED_VALUES, empty_requirement])
    return dict(zip([*EXPECTED_VALUES, "empty"], results.requirements, strict=True))


@pytest.mark.parametrize(("text", "expected"), EXPECTED_VALUES.items())
def test_where_measures_only_selected_boxes(requirement_results, text, expected):
    """A tracker loses the frames before it confirms a track."""
    result = requirement_results[text]
    assert result.measured == pytest.approx(expected, abs=0.06 if result.tracker else 1e-9)
    assert result.label.partition(" where ")[2] == text.partition(" where ")[2]


def test_where_without_any_label_is_undecided(requirement_results):
    assert (requirement_results["empty"].measured, requirement_results["empty"].verdict) == (None, "undecided")


def test_where_counts_groups_of_selected_recordings(study_path, requirement_results):
    assert requirement_results["recall>0.1 where size>=60, tag=night"].verdict == "holds"
    study = yaml.safe_load(study_path.read_text())
    for recording in study["recordings"][:3]:
        recording["group"] = "one night"
    grouped_path = study_path.with_name("grouped.yaml")
    grouped_path.write_text(yaml.safe_dump(study))
    assert evaluate(grouped_path, designs=["naive"], require="recall>0.1 where tag=night").verdict == "undecided"


def test_where_distance_uses_ground_plane(study_path):
    """A level camera 2 m high, with a focal length of 500 px and the horizon in row 0, sees 4 m in row 250."""
    camera_info = {
        "image_width": 1000,
        "image_height": 1000,
        "camera_matrix": {"rows": 3, "cols": 3, "data": [500, 0, 500, 0, 500, 0, 0, 0, 1]},
        "rectification_matrix": {"rows": 3, "cols": 3, "data": np.eye(3).ravel().tolist()},
        "projection_matrix": {"rows": 3, "cols": 4, "data": [500, 0, 500, 0, 0, 500, 0, 0, 0, 0, 1, 0]},
        "distortion_model": "plumb_bob",
        "distortion_coefficients": {"rows": 1, "cols": 5, "data": [0] * 5},
    }
    camera_path = study_path.with_name("camera.yaml")
    camera_path.write_text(yaml.safe_dump(camera_info))
    options = {"camera_pose": [0, 0, 2, 0, 0, 0], "camera_info": str(camera_path), "designs": ["naive"]}
    results = evaluate(study_path, require="recall>0.1 where distance<4 m", **options)
    boxes = results.table("boxes")
    distances_m = 2 / boxes["bottom"] * np.hypot(500, (boxes["left"] + boxes["right"]) / 2 - 500)
    outcomes = boxes["outcome"][(boxes["kind"] == "label") & (distances_m < 4)]
    assert 0 < len(outcomes) < (boxes["kind"] == "label").sum()
    assert results.requirements[0].measured == pytest.approx((outcomes == "found").mean())


def test_where_size_gives_ap_of_coco_area_range(tmp_path):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    write_coco_dataset(tmp_path, *generate_coco_dataset(0))
    labels_path, detections_path = (str(tmp_path / name) for name in ("labels.json", "detections.json"))
    with redirect_stdout(StringIO()):
        truth = COCO(labels_path)
        reference = COCOeval(truth, truth.loadRes(detections_path), "bbox")
        reference.evaluate()
        reference.accumulate()
        reference.summarize()
    requirements = ["ap>0.1 where size<=32", "ap>0.1 where size>=32 and size<=96"]
    results = evaluate(Path(tmp_path, "images"), labels=labels_path, detections=detections_path, require=requirements)
    assert [result.measured for result in results.requirements] == pytest.approx(reference.stats[3:5])


def test_tune_checks_filtered_requirement(study_path):
    requirements = ["miss_rate<0.6 where size>=32, tag=night", "recall>0.1 where zone=dock"]
    miss_rate, recall = tune(study_path, require=requirements, trials=40).requirements
    assert miss_rate.measured < 0.1
    assert recall.measured == 0.5


@pytest.mark.parametrize(
    ("condition", "expected_text"), [("tag=nigth", "'night'"), ("zone=dok", "'dock'"), ("distance<5", "`camera_pose=`")]
)
def test_where_rejects_condition_that_study_lacks(study_path, condition, expected_text):
    with pytest.raises(InputError, match=expected_text):
        evaluate(study_path, require=f"recall>0.1 where {condition}")
