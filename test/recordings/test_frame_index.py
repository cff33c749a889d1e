"""Labels of exported frames, aligned to their bag through index.csv."""

import json
from pathlib import Path

import numpy as np
import pytest
from support import bags

from sysuq_ros import InputError, evaluate
from sysuq_ros.messages.definitions import DETECTIONS, IMAGE

STAMPS_NS = bags.make_stamps_ns(12)
BOX_SPACING_PX = 100  # between frames, so that an off-by-one frame index matches nothing


@pytest.fixture(autouse=True)
def exported_frames(sysuq):
    """The ROS 1 bag old.bag, and every third of its images in frames/."""
    detections = [
        bags.serialize_detections(stamp_ns, [((BOX_SPACING_PX * index + 10, 10, 20, 20), {3: 1.0}, "")], "noetic")
        for index, stamp_ns in enumerate(STAMPS_NS)
    ]
    images = [bags.serialize_image(stamp_ns, np.zeros((4, 4, 3), np.uint8), layout="noetic") for stamp_ns in STAMPS_NS]
    path = bags.write_bag(Path("old.bag"), {"/camera": (IMAGE, images), "/boxes": (DETECTIONS, detections)}, "noetic")
    sysuq("frames", path, "frames", "--every", 3)


def evaluate_bag(labels, **options):
    return evaluate("old.bag", labels=labels, class_map={"3": "car"}, designs=["naive"], **options)


@pytest.fixture
def mot_labels():
    Path("labels.txt").write_text("person\ncar\n")
    rows = [f"{index + 1},1,{BOX_SPACING_PX * 3 * index},0,20,20,1,2,1.0\n" for index in range(3)]
    Path("gt.txt").write_text("".join(rows))
    return "gt.txt"


def test_bag_labels_require_frame_index(sysuq, mot_labels):
    sysuq("evaluate", "old.bag", "--labels", mot_labels, "--out", "out", error="--frame-index")


def test_mot_labels_align_through_frame_index(mot_labels):
    detector = evaluate_bag(mot_labels, frame_index="frames/index.csv").detector
    assert (detector.recall, detector.precision) == (1, 0.75)


def test_coco_labels_cover_only_listed_images():
    content = {
        "categories": [{"id": 5, "name": "Car"}],
        "images": [{"id": 9, "file_name": "task/000002.png"}, {"id": 8, "file_name": "000004.png"}],
        "annotations": [
            {"image_id": 9, "category_id": 5, "bbox": [3 * BOX_SPACING_PX, 0, 20, 20], "attributes": {"track_id": 0}},
            {"image_id": 8, "category_id": 5, "bbox": [9 * BOX_SPACING_PX, 0, 20, 20], "iscrowd": 1.0},
        ],
    }
    Path("frames/coco.json").write_text(json.dumps(content))
    results = evaluate_bag("frames/coco.json")
    assert (results.detector.detections, results.detector.precision) == (1, 1)
    assert results.recordings[0].labelled_frames == 2


@pytest.mark.parametrize(("frame_number", "expected_error"), [(5, r"frame 5\b.*\b4\b"), (0, r"frame 0\b.*\b1\b")])
def test_labels_outside_frame_index_are_rejected(frame_number, expected_error):
    Path("frames/gt.txt").write_text(f"{frame_number},1,0,0,9,9,1,1,1\n")
    with pytest.raises(InputError, match=f"gt.txt.*{expected_error}"):
        evaluate_bag("frames/gt.txt")


def test_frame_index_of_other_recording_is_rejected():
    Path("frames/gt.txt").write_text("1,1,0,0,9,9,1,1,1\n")
    Path("frames/index.csv").write_text("frame,file,sec,nanosec\n1,000001.png,5,0\n")
    with pytest.raises(InputError, match=r"index\.csv.*old\.bag"):
        evaluate_bag("frames/gt.txt")
