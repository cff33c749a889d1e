"""Zones in a study: their settings, their inputs and their results."""

import json
from pathlib import Path

import numpy as np
import pytest
from support.runway import SQUARE

from sysuq_ros import InputError, evaluate
from sysuq_ros.core.boxes import NO_CLASS, Boxes
from sysuq_ros.simulation.ground_robot import ACTORS, CAMERA_POSE, FRAME_COUNT, FRAME_RATE_HZ, write_ground_robot_bag
from sysuq_ros.tracking.zones import ZoneSettings

AHEAD = {"polygon": [0, -1.5, 6, -1.5, 6, 1.5, 0, 1.5], "units": "metres"}


@pytest.fixture(scope="module")
def robot_bag(tmp_path_factory):
    path = tmp_path_factory.mktemp("robot") / "aisle"
    write_ground_robot_bag(path)
    return path


@pytest.fixture(scope="module")
def results(robot_bag):
    zones = {"people": {**AHEAD, "classes": "Person"}, "anything": AHEAD}
    return evaluate(robot_bag, zones=zones, camera_pose=CAMERA_POSE, designs=["naive"])


@pytest.mark.parametrize(
    "polygon", [SQUARE, SQUARE.tolist(), str(SQUARE.tolist()), "100,100, 300,100, 300,250, 100,250"]
)
def test_zone_polygon_accepts_each_notation(polygon):
    np.testing.assert_array_equal(ZoneSettings(polygon=polygon).vertices, SQUARE)


def test_member_mask_selects_by_class_and_size():
    corners = [(0, 0, 16, 64), (0, 0, 16, 60), (0, 0, 50, 50), (0, 0, 50, 50)]
    boxes = Boxes.from_columns([0] * 4, corners, label=[0, 0, 1, NO_CLASS], classes=("person", "cart"))
    assert ZoneSettings(classes="PERSON", min_size=32).get_member_mask(boxes).tolist() == [True, False, False, True]


@pytest.mark.parametrize(("zone_name", "classes"), [("people", ["person"]), ("anything", ["person", "cart"])])
def test_occupied_time_matches_positions_on_ground(results, zone_name, classes):
    times_s = np.arange(FRAME_COUNT) / FRAME_RATE_HZ
    is_occupied = np.zeros(FRAME_COUNT, bool)
    for actor in ACTORS:
        x, y = actor.get_positions(times_s).T
        is_occupied |= (actor.class_name in classes) & (x <= 6) & (np.abs(y) <= 1.5 + actor.width_m / 2)
    result = results.zones[zone_name]["naive"]
    assert result.occupied_seconds == pytest.approx(is_occupied.sum() / FRAME_RATE_HZ, abs=0.5)
    assert (result.incursions, result.missed, result.false_alerts) == (1 + len(classes), 0, 0)


def test_object_in_two_zones_is_one_incursion(results):
    assert results.incursions["naive"].incursions == results.zones["anything"]["naive"].incursions


def test_report_without_runway_does_not_mention_one(results, tmp_path, capsys):
    results.save(tmp_path / "out")
    results.print_summary()
    page = (tmp_path / "out/report.html").read_text()
    assert 'id="zone-people"' in page
    assert "runway" not in page.lower() + capsys.readouterr().out.lower()
    assert json.loads((tmp_path / "out/results.json").read_text())["zones"]["people"]["naive"]["incursions"] == 2
    assert (tmp_path / "out/zones.csv").read_text().startswith("zone,tracker,recording")


@pytest.mark.parametrize(
    ("zone", "options", "expected_error"),
    [
        (AHEAD, {}, "set camera_pose"),
        ({"polygon": AHEAD["polygon"]}, {}, "set units to metres"),
        ({**AHEAD, "classes": ["persn"]}, {"camera_pose": CAMERA_POSE}, "did you mean 'person'"),
        (AHEAD, {"camera_pose": CAMERA_POSE._replace(yaw=3.1)}, "outside the camera's view"),
        (AHEAD, {"camera_pose": CAMERA_POSE, "camera_info": "rear/camera_info"}, "no CameraInfo"),
        (AHEAD, {"camera_pose": CAMERA_POSE, "image_size": "1280x960"}, "640 x 480 pixels"),
        ({"polygon": SQUARE + 700}, {"image_size": "640x480"}, "outside the camera's view"),
        ({}, {}, "no PolygonStamped topic matches 'zones/dock/polygon'"),
    ],
)
def test_zone_that_could_never_be_occupied_is_rejected(robot_bag, zone, options, expected_error):
    with pytest.raises(InputError, match=expected_error):
        evaluate(robot_bag, zones={"dock": zone}, designs=["naive"], **options)


def test_study_reads_calibration_file_relative_to_itself(results, robot_bag, tmp_path):
    (tmp_path / "camera.yaml").write_text(
        "image_width: 640\nimage_height: 480\ndistortion_model: plumb_bob\n"
        "camera_matrix: {data: [420, 0, 319.5, 0, 420, 239.5, 0, 0, 1]}\n"
        "distortion_coefficients: {data: [-0.25, 0.08, 0.001, -0.0005, 0]}\n"
        "rectification_matrix: {data: [1, 0, 0, 0, 1, 0, 0, 0, 1]}\n"
        "projection_matrix: {data: [360, 0, 319.5, 0, 0, 360, 239.5, 0, 0, 0, 1, 0]}\n"
    )
    study = {"recordings": str(robot_bag), "camera_info": "camera.yaml", "camera_pose": CAMERA_POSE}
    Path(tmp_path / "study.yaml").write_text(json.dumps({**study, "zones": {"anything": AHEAD}, "designs": ["naive"]}))
    assert evaluate(tmp_path / "study.yaml").zones["anything"] == results.zones["anything"]
