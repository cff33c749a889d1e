"""The tracker's named zones, with the node in this process and on a fake clock."""

from dataclasses import replace

import numpy as np
import pytest
import yaml
from rclpy.parameter import Parameter
from rclpy.serialization import deserialize_message, serialize_message
from support.manual import REPOSITORY_ROOT
from support.monitor_stub import LIMITS, NOMINAL, send_flag, send_reading
from support.runway import PARKED, SQUARE, TRUCK, make_boxes
from vision_msgs.msg import Detection3DArray
from visualization_msgs.msg import Marker

from sysuq_ros import InputError, evaluate
from sysuq_ros.messages.camera_info import encode_camera_info
from sysuq_ros.messages.cdr import CdrReader
from sysuq_ros.messages.definitions import CAMERA_INFO, DETECTIONS, POLYGON
from sysuq_ros.messages.detections import encode_detections
from sysuq_ros.messages.detections_3d import encode_ground_tracks
from sysuq_ros.messages.polygons import encode_polygon
from sysuq_ros.recordings.bag_storage import Bag
from sysuq_ros.recordings.bag_writer import FRAME_ID, OutputTopic, write_bag
from sysuq_ros.ros.diagnostics import STALE
from sysuq_ros.simulation.ground_robot import ACTORS, CAMERA, CAMERA_POSE, write_ground_robot_bag

DOCK = SQUARE.ravel().tolist()
GATE = np.add(SQUARE, (300, 0)).ravel().tolist()
TWO_ZONES = {"zones": ["dock", "gate"], "dock.polygon": DOCK, "gate.polygon": GATE}
AHEAD = np.array([[0.0, -1], [6, -1], [6, 1], [0, 1]])
METRIC_ZONE = {"camera_pose": list(map(float, CAMERA_POSE)), "zones": ["dock"], "dock.units": "metres"}


def send_frames(local_nodes, count, detections=(), class_name="vehicle", before_frame=None):
    for _ in range(count):
        local_nodes.advance(0.1)
        if before_frame:
            before_frame()
        boxes = make_boxes([(corners, 0.99) for corners in detections], class_name)
        local_nodes.send("detections", encode_detections(local_nodes.now_ns, FRAME_ID, boxes))


def collect_flags(local_nodes, *zone_names):
    """Return the values of each zone's flag, and then those of `incursion`."""
    return [*(local_nodes.collect(f"zones/{name}/incursion") for name in zone_names), local_nodes.collect("incursion")]


def get_last_values(flags):
    return [values[-1] for values in flags]


def set_parameter(tracker, name, value):
    return tracker.host.set_parameters([Parameter(name, value=value)])[0]


def test_each_zone_has_its_own_flag(local_nodes):
    flags = collect_flags(local_nodes, "dock", "gate")
    tracker = local_nodes.start("tracker", **TWO_ZONES)
    send_frames(local_nodes, 8, [PARKED])
    assert get_last_values(flags) == [False, False, False]
    send_frames(local_nodes, 3, [TRUCK])
    assert get_last_values(flags) == [True, False, True]
    assert local_nodes.get_status(tracker, "advisory").summary == "occupied: dock: a track is in the zone"
    assert not any("runway" in f"{status.part} {status.summary}" for status in tracker.get_statuses())
    local_nodes.advance(1.1)
    assert get_last_values(flags) == [True, True, True]


def test_zone_flags_are_true_in_every_state_but_active(local_nodes):
    flags = collect_flags(local_nodes, "dock", "gate")
    host = local_nodes.create("tracker", **TWO_ZONES)
    for transition in (None, "configure", "activate", "deactivate", "activate", "deactivate", "cleanup"):
        for values in flags:
            values.clear()
        if transition:
            getattr(host, f"trigger_{transition}")()
        send_frames(local_nodes, 5)
        assert all(values and all(values) for values in flags), transition
        send_frames(local_nodes, 2)
        assert get_last_values(flags) == [transition != "activate"] * 3


def test_changed_zone_is_unknown_at_once_and_others_keep_their_state(local_nodes):
    dock_flags, gate_flags, _ = flags = collect_flags(local_nodes, "dock", "gate")
    tracker = local_nodes.start("tracker", **TWO_ZONES)
    send_frames(local_nodes, 8)
    dock_flags.clear()
    assert set_parameter(tracker, "gate.polygon", (SQUARE + 20).ravel().tolist()).successful
    assert get_last_values(flags[1:]) == [True, True]
    send_frames(local_nodes, 5)
    assert gate_flags[-1]
    send_frames(local_nodes, 1)
    assert not gate_flags[-1]
    assert not any(dock_flags)


def test_zone_can_be_added_and_removed_while_active(local_nodes):
    flags = collect_flags(local_nodes, "gate")
    tracker = local_nodes.start("tracker", zones=["dock"], **{"dock.polygon": DOCK})
    send_frames(local_nodes, 8)
    assert set_parameter(tracker, "zones", ["dock", "gate"]).successful
    send_frames(local_nodes, 8)
    assert get_last_values(flags) == [True, True]
    assert "publish the outline on /zones/gate/polygon" in local_nodes.get_status(tracker, "advisory").summary

    def send_outline():
        local_nodes.send("zones/gate/polygon", encode_polygon(local_nodes.now_ns, FRAME_ID, SQUARE))

    send_frames(local_nodes, 8, before_frame=send_outline)
    assert get_last_values(flags) == [False, False]
    assert set_parameter(tracker, "gate.polygon", GATE).successful
    assert "zones/gate/polygon" not in tracker.inputs
    send_frames(local_nodes, 8)
    assert get_last_values(flags) == [False, False]

    assert set_parameter(tracker, "zones", ["dock"]).successful
    flag_count = len(flags[0])
    send_frames(local_nodes, 3)
    assert (len(flags[0]), get_last_values(flags)) == (flag_count, [True, False])
    assert set_parameter(tracker, "zones", "").successful
    assert flags[1][-1]


@pytest.mark.parametrize(
    ("name", "value", "expected_error"),
    [
        ("dock.polygon", [1.0, 2.0, 3.0], "dock: polygon .* has no area"),
        ("dock.polygon", AHEAD.ravel().tolist(), "set units to metres"),
        ("dock.units", "metres", "set camera_pose"),
        ("dock.classes", ["vehicel"], "did you mean 'vehicle'"),
        ("dock.topic", "outline", "both polygon and topic"),
        ("zones", ["dock", "gate", "loading bay"], "'loading bay' is invalid"),
    ],
)
def test_invalid_zone_is_rejected_at_start_and_while_active(local_nodes, name, value, expected_error):
    parameters = {**TWO_ZONES, "class_map": "vehicle=vehicle"}
    (flags,) = collect_flags(local_nodes)
    tracker = local_nodes.start("tracker", **parameters)
    send_frames(local_nodes, 8)
    reason = set_parameter(tracker, name, value).reason
    send_frames(local_nodes, 1)
    assert not flags[-1]
    with pytest.raises(InputError, match=expected_error) as error:
        local_nodes.start("tracker", **{**parameters, name: value})
    assert reason == str(error.value)


def test_parameter_of_unlisted_zone_is_rejected(local_nodes):
    with pytest.raises(InputError, match="add 'gate' to zones"):
        local_nodes.start("tracker", **{**TWO_ZONES, "zones": ["dock"]})


def test_runway_becomes_a_zone_with_its_first_outline(local_nodes):
    flags = collect_flags(local_nodes, "runway", "gate")
    local_nodes.start("tracker", zones=["gate"], **{"gate.polygon": GATE})
    send_frames(local_nodes, 8, [TRUCK])
    assert (flags[0], flags[2][-1]) == ([], False)
    local_nodes.send("runway", encode_polygon(local_nodes.now_ns, FRAME_ID, SQUARE))
    assert get_last_values(flags) == [True, False, True]


def test_zone_ignores_no_object_until_its_classes_are_verified(local_nodes):
    flags = collect_flags(local_nodes, "dock")
    tracker = local_nodes.start("tracker", zones=["dock"], **{"dock.polygon": DOCK, "dock.classes": "Person"})
    send_frames(local_nodes, 10, [TRUCK])
    assert flags[0][-1]
    assert "'Person' of dock.classes has matched no class" in local_nodes.get_status(tracker, "zone dock").summary
    send_frames(local_nodes, 1, [PARKED], "person")
    send_frames(local_nodes, 10, [TRUCK])
    assert not flags[0][-1]


def test_degraded_cells_close_only_zone_that_they_cover(local_nodes):
    flags = collect_flags(local_nodes, "dock", "gate")
    tracker = local_nodes.start("tracker", **TWO_ZONES)
    health_map = np.ones((12, 16), np.float32)
    health_map[:2] = 0  # the sky

    def send_map():
        reading = replace(NOMINAL, health_map=health_map, image_size=(640, 480))
        send_reading(local_nodes, reading, LIMITS._replace(health_map=0.5))

    send_frames(local_nodes, 8, before_frame=send_map)
    assert get_last_values(flags) == [False, False, False]
    health_map[3:6, 11:14] = 0
    send_frames(local_nodes, 1, before_frame=send_map)
    assert get_last_values(flags) == [False, True, True]
    assert local_nodes.get_status(tracker, "zone gate").summary == "gate is unknown: the detector is blind in the zone"


@pytest.mark.parametrize(
    ("camera", "offset_m", "expected_cause"),
    [
        (None, 0, "no CameraInfo on /camera_info"),
        (CAMERA._replace(frame_id="rear"), 0, "in the frame 'rear'"),
        (CAMERA._replace(camera_matrix=(0,) * 9), 0, "calibrate the camera"),
        (CAMERA, -5, "outside the camera's view"),
    ],
)
def test_metric_zone_is_unknown_without_a_view_of_it(local_nodes, camera, offset_m, expected_cause):
    flags = collect_flags(local_nodes, "dock")
    polygon = np.add(AHEAD, (offset_m, 0)).ravel().tolist()
    tracker = local_nodes.start("tracker", **METRIC_ZONE, **{"dock.polygon": polygon})
    if camera:
        local_nodes.send("camera_info", encode_camera_info(0, camera))
    send_frames(local_nodes, 10)
    status = local_nodes.get_status(tracker, "zone dock")
    assert status.level == STALE
    assert expected_cause in status.summary
    assert all(flags[0])


def test_metric_zone_is_occupied_by_box_that_extends_below_image(local_nodes):
    tracker = local_nodes.start("tracker", **METRIC_ZONE, **{"dock.polygon": AHEAD.ravel().tolist()})
    local_nodes.send("camera_info", encode_camera_info(0, CAMERA))
    send_frames(local_nodes, 4, [(200, -100, 440, 700)])
    status = local_nodes.get_status(tracker, "zone dock")
    assert status.values["state"] == "occupied"
    assert 0.7 < float(status.values["fraction in view"]) < 0.85


@pytest.fixture(scope="module")
def robot_messages(tmp_path_factory):
    """The simulated robot's messages by topic, and outlines of a zone that grows and is missing for two seconds."""
    path = tmp_path_factory.mktemp("robot") / "bag"
    write_ground_robot_bag(path, seed=1)
    bag = Bag(path, False)
    messages = {
        topic: [(CdrReader(data).read_stamp(), bytes(data)) for data in bag.read_topic(topic)] for topic in bag.topics
    }
    messages["/zones/path/polygon"] = [
        (stamp_ns, encode_polygon(stamp_ns, "base_link", AHEAD * (0.8 + index / 300)))
        for index, (stamp_ns, _) in enumerate(messages["/detections"])
        if not 60 <= index < 80
    ]
    return messages


def test_lossless_replay_equals_evaluator_for_every_zone(local_nodes, robot_messages, tmp_path):
    config = yaml.safe_load((REPOSITORY_ROOT / "config/ground_robot.yaml").read_text())["/**/tracker"][
        "ros__parameters"
    ]
    zones = {
        **{name: config[name] for name in config["zones"]},
        "path": {"units": "metres"},
        "far": {"polygon": [200.0, 180.0, 440.0, 180.0, 440.0, 260.0, 200.0, 260.0], "min_size": 50},
    }
    message_types = {"/camera_info": CAMERA_INFO, "/zones/path/polygon": POLYGON}
    topics = {name: OutputTopic(message_types.get(name, DETECTIONS), rows) for name, rows in robot_messages.items()}
    write_bag(tmp_path / "bag", topics)
    results = evaluate(tmp_path / "bag", zones=zones, camera_pose=config["camera_pose"], designs=["naive"])

    parameters = {f"{name}.{key}": value for name, zone in zones.items() for key, value in zone.items()}
    parameters |= {key: config[key] for key in ("camera_pose", "class_map")}
    advisories = local_nodes.collect("advisory")
    local_nodes.start("tracker", lossless=True, zones=list(zones), **parameters)
    for topic in ("/detections", "/zones/path/polygon", "/camera_info"):  # the worst order
        for _, data in robot_messages[topic]:
            local_nodes.send(topic, data)
    local_nodes.advance(0.1)
    frames = list({message.stamp_ns: message.value for message in advisories if message.frame_id}.values())

    def list_states(result):
        return [run.state for run in result["naive"].by_recording["bag"].states for _ in range(run.frames)]

    assert [frame.advisory.state.value for frame in frames] == list_states(results.incursions)
    for index, name in enumerate(zones):
        expected_states = list_states(results.zones[name])
        assert set(expected_states) == {"clear", "occupied", "unknown"}
        assert [frame.zones[index].advisory.state.value for frame in frames] == expected_states, name


def test_tracks_3d_and_markers_follow_simulated_person(local_nodes, robot_messages):
    tracks, marker_arrays = local_nodes.collect("tracks_3d"), local_nodes.collect("ground_markers")
    local_nodes.start("tracker", lossless=True, **METRIC_ZONE, **{"dock.polygon": AHEAD.ravel().tolist()})
    frames = [data for _, data in robot_messages["/detections"][:36]]
    local_nodes.send("detections", frames[0])
    assert not tracks  # an empty array would mean that nothing is there
    local_nodes.send("camera_info", encode_camera_info(0, CAMERA))
    for data in frames[1:]:
        local_nodes.send("detections", data)
    local_nodes.advance(0.1)

    message = deserialize_message(encode_ground_tracks(*tracks[-1]), Detection3DArray)
    (detection,) = message.detections
    position, velocity = (result.pose.pose.position for result in detection.results)
    assert message.header.frame_id == "base_link"
    assert [result.hypothesis.class_id for result in detection.results] == ["person", "velocity"]
    np.testing.assert_allclose((position.x, position.y), ACTORS[0].get_positions(np.array([3.5]))[0], atol=0.25)
    np.testing.assert_allclose((velocity.x, velocity.y), (0, -9 / 7), atol=0.5)
    assert detection.bbox.size.z == pytest.approx(ACTORS[0].height_m, rel=0.15)
    assert detection.results[0].pose.covariance[0] > detection.results[0].pose.covariance[7] > 0

    markers = marker_arrays[-1].markers
    assert serialize_message(marker_arrays[-1])
    assert {marker.header.frame_id for marker in markers} == {"base_link"}
    assert "dock: occupied" in [marker.text for marker in markers]
    assert [[point.x, point.y] for point in markers[1].points[:-1]] == AHEAD.tolist()
    (cylinder,) = (marker for marker in markers if marker.type == Marker.CYLINDER)
    assert cylinder.pose.position.x == position.x


def test_lossless_frame_is_unknown_if_its_reading_times_out(local_nodes):
    flags = local_nodes.collect("incursion")
    local_nodes.start("tracker", lossless=True, timeout=0.5, **TWO_ZONES)
    send_frames(local_nodes, 8, before_frame=lambda: send_reading(local_nodes, NOMINAL))
    assert flags[-1] is False
    send_frames(local_nodes, 10, before_frame=lambda: send_flag(local_nodes, False))
    assert flags[-1] is True


@pytest.mark.parametrize("size_source", ["parameter", "monitor"])
def test_pixel_zone_outside_image_is_unknown(local_nodes, size_source):
    flags = collect_flags(local_nodes, "dock", "gate")
    beyond_corner = [600, 560, 720, 440, 720, 560]  # only its bounding box overlaps the image
    parameters = {"image_size": "640x480"} if size_source == "parameter" else {}
    tracker = local_nodes.start("tracker", **TWO_ZONES | {"gate.polygon": beyond_corner}, **parameters)

    def send_image_size():
        send_reading(local_nodes, replace(NOMINAL, image_size=(640, 480)))

    send_frames(local_nodes, 10, before_frame=send_image_size if size_source == "monitor" else None)
    assert get_last_values(flags) == [False, True, True]
    assert "outside the 640x480 image: give gate.polygon" in local_nodes.get_status(tracker, "zone gate").summary


def test_outline_left_of_image_is_unknown_without_image_size(local_nodes):
    tracker = local_nodes.start("tracker", zones=["dock"])

    def send_outline():
        local_nodes.send("zones/dock/polygon", encode_polygon(local_nodes.now_ns, FRAME_ID, SQUARE - (1000, 0)))

    send_frames(local_nodes, 10, before_frame=send_outline)
    assert "outside the image: give the outline on" in local_nodes.get_status(tracker, "zone dock").summary
