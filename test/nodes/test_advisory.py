"""No type of fault may read clear. Most of these tests run over real DDS."""

import time
from itertools import count

import numpy as np
import pytest
from diagnostic_msgs.msg import DiagnosticArray
from geometry_msgs.msg import PolygonStamped
from sensor_msgs.msg import Image
from std_msgs.msg import Bool
from support.runway import PARKED, SQUARE, TRUCK, make_boxes
from support.scenes import write_street_scene
from vision_msgs.msg import Detection2DArray

from sysuq_ros.inference.settings import RUNWAY_CALIBRATION, RUNWAY_MODEL
from sysuq_ros.messages.detections import encode_detections
from sysuq_ros.messages.images import LazyImage, encode_image
from sysuq_ros.messages.polygons import encode_polygon
from sysuq_ros.ros.diagnostics import ERROR, OK, STALE, WARN
from sysuq_ros.simulation.landings import LANDINGS
from sysuq_ros.simulation.world import World, render_jpeg
from sysuq_ros.tracking.settings import TrackerSettings

WORLD = World(LANDINGS["noon_clear"])
MINUTE_NS = 60 * 10**9
HEARTBEAT_COUNT = 12  # for which a flag must stay true


class FakeDetector:
    def __init__(self, graph):
        self._detections = graph.create_publisher("detections", Detection2DArray)
        self._runway = graph.create_publisher("runway", PolygonStamped)

    def create_sender(
        self,
        detections=((PARKED, 0.9),),
        get_stamp_ns=time.time_ns,
        get_frame_id=lambda: "camera",
        outline_frame_id="camera",
    ):
        def send_frame():
            if outline_frame_id:
                self._runway.publish(encode_polygon(time.time_ns(), outline_frame_id, SQUARE))
            self._detections.publish(encode_detections(get_stamp_ns(), get_frame_id(), make_boxes(detections)))

        return send_frame


class FakeCamera:
    def __init__(self, graph):
        self._images = graph.create_publisher("image", Image)
        self._runway = graph.create_publisher("runway", PolygonStamped)
        self._frame_indices = iter_frame_indices()

    def create_sender(self, gain=1, delay_ns=0):
        def send_frame():
            frame_index, stamp_ns = next(self._frame_indices), time.time_ns() - delay_ns
            pixels = render_jpeg(WORLD, frame_index).decode() * gain
            self._runway.publish(encode_polygon(stamp_ns, "camera", WORLD.get_runway_outline(frame_index)))
            self._images.publish(encode_image(stamp_ns, "camera", LazyImage.from_pixels(pixels)))

        return send_frame


def iter_frame_indices():
    """Yield indices that run backwards and forwards, so that the video has no cut."""
    return (abs(step % 60 - 30) for step in count())


def assert_flag_stays_true(graph, flags, send_frame):
    graph.wait_until(lambda: flags and flags[-1].data, send_frame)
    first_index = len(flags)
    graph.wait_until(lambda: len(flags) > first_index + HEARTBEAT_COUNT, send_frame)
    assert all(flag.data for flag in flags[first_index:]), graph.statuses


def test_advisory_is_never_clear_with_invalid_stamps_sources_frames_or_boxes(graph):
    graph.start("tracker_node")
    create_sender, flags = FakeDetector(graph).create_sender, graph.collect("incursion", Bool)
    frame_ids = (f"camera{index % 2}" for index in count())
    second_publisher = graph.create_publisher("detections", Detection2DArray)

    def send_from_two_publishers():
        create_sender()()
        second_publisher.publish(encode_detections(time.time_ns(), "camera", make_boxes([])))

    for send_frame, part, level, cause in (
        (create_sender(get_stamp_ns=lambda: time.time_ns() - MINUTE_NS), "detections", ERROR, "check_age:=false"),
        (create_sender(get_stamp_ns=lambda: time.time_ns() + MINUTE_NS), "detections", ERROR, "in the future"),
        (create_sender(get_stamp_ns=lambda: 0), "detections", ERROR, "no stamp"),
        (create_sender(get_frame_id=frame_ids.__next__), "detections", ERROR, "each camera its own topic"),
        (create_sender(outline_frame_id="map"), "advisory", STALE, "in the frame 'map'"),
        (create_sender([(PARKED, 0.9), (TRUCK, np.nan)]), "boxes", WARN, "not finite"),
        (send_from_two_publishers, "detections", ERROR, "more than one publisher"),
    ):
        graph.wait_for_status("tracker: advisory", OK, "clear", create_sender())
        graph.wait_until(lambda: flags and not flags[-1].data, create_sender())
        graph.wait_for_status(f"tracker: {part}", level, cause, send_frame)
        assert_flag_stays_true(graph, flags, send_frame)
    counts = graph.wait_for_status("tracker: detections", ERROR, action=send_from_two_publishers)
    assert int(counts["refused"]) > 40
    assert int(counts["boxes that are empty or not finite"]) > 5


def test_disabled_age_check_accepts_another_clock_but_no_repeated_stamp(graph):
    graph.start("tracker_node", check_age=False, runway_polygon=",".join(map(str, SQUARE.ravel())))
    create_sender, flags = FakeDetector(graph).create_sender, graph.collect("incursion", Bool)
    graph.wait_for_status(
        "tracker: advisory", OK, action=create_sender(get_stamp_ns=lambda: time.time_ns() - MINUTE_NS)
    )
    stamp_ns = time.time_ns()
    send_repeated_stamp = create_sender(get_stamp_ns=lambda: stamp_ns)
    graph.wait_for_status("tracker: detections", ERROR, "repeats", send_repeated_stamp)
    assert_flag_stays_true(graph, flags, send_repeated_stamp)


def test_object_is_never_clear_at_start_after_stall_or_at_low_score(graph):
    graph.start("tracker_node", max_gap=1)
    create_sender, flags = FakeDetector(graph).create_sender, graph.collect("incursion", Bool)
    advisories = graph.collect("advisory", DiagnosticArray)
    for _ in range(2):
        graph.wait_for_status("tracker: advisory", WARN, "occupied: a track", create_sender([(TRUCK, 0.6)]))
        graph.wait_for_status("tracker: advisory", STALE, "unknown: nothing fresh")
    graph.wait_for_status("tracker: advisory", WARN, "occupied: a track", create_sender([(TRUCK, 0.9)]))
    graph.wait_for_status("tracker: advisory", WARN, "low score", create_sender([(TRUCK, 0.35)]))
    assert_flag_stays_true(graph, flags, create_sender([(TRUCK, 0.35)]))
    assert all(flag.data for flag in flags)
    assert {advisory.header.frame_id for advisory in advisories if advisory.status[0].level == WARN} == {"camera"}
    graph.wait_for_status("tracker: advisory", OK, action=create_sender())


def test_nearer_object_that_hides_runway_is_never_clear(graph):
    graph.start("tracker_node")
    create_sender, flags = FakeDetector(graph).create_sender, graph.collect("incursion", Bool)
    send_near_object = create_sender([((120, 0, 280, 360), 0.9)])  # its bottom edge is far below the outline
    graph.wait_for_status("tracker: advisory", OK, action=create_sender())
    graph.wait_for_status("tracker: advisory", STALE, "a nearer object hides the runway", send_near_object)
    assert_flag_stays_true(graph, flags, send_near_object)


def test_status_names_fix_until_first_outline_arrives(graph):
    graph.start("tracker_node")
    create_sender = FakeDetector(graph).create_sender
    send_without_outline = create_sender(outline_frame_id=None)
    graph.wait_for_status("tracker: advisory", STALE, "no zone is defined", send_without_outline)
    assert "zones and NAME.polygon, or set advisory:=false" in graph.statuses["tracker: advisory"].message
    assert not any("runway" in f"{name} {status.message}" for name, status in graph.statuses.items())
    graph.wait_for_status("tracker: advisory", OK, action=create_sender())
    graph.wait_for_status("tracker: advisory", STALE, "no fresh outline", send_without_outline)
    assert "advisory:=false" not in graph.statuses["tracker: advisory"].message


@pytest.mark.parametrize(
    ("mode", "level_without_monitor", "level_on_fault"),
    [("auto", OK, STALE), ("required", STALE, STALE), ("off", OK, OK)],
)
def test_monitor_mode_decides_when_monitor_counts(local_nodes, mode, level_without_monitor, level_on_fault):
    tracker = local_nodes.start("tracker", monitor=mode, runway_polygon=SQUARE.ravel().tolist())
    for flag, level, unknown_cause in (
        (None, level_without_monitor, "silent"),
        (True, level_on_fault, "flag is true"),
        (False, OK, ""),
        (None, level_on_fault, "silent"),
    ):
        for _ in range(20):
            local_nodes.advance(0.1)
            if flag is not None:
                local_nodes.send("out_of_calibration", Bool(data=flag))
            local_nodes.send("detections", encode_detections(local_nodes.now_ns, "camera", make_boxes([(PARKED, 0.9)])))
        status = local_nodes.get_status(tracker, "advisory")
        assert status.level == level
        assert level == OK or unknown_cause in status.summary


def test_pipeline_is_never_clear_with_late_or_black_images(graph):
    graph.start("pipeline", model=RUNWAY_MODEL, calibration=RUNWAY_CALIBRATION, threads=1)
    create_sender, flags = FakeCamera(graph).create_sender, graph.collect("incursion", Bool)
    send_late_image, send_black_image = create_sender(delay_ns=MINUTE_NS), create_sender(gain=0)
    graph.wait_for_status("tracker: advisory", OK, action=create_sender())
    graph.wait_for_status("detector: image", ERROR, "check_age:=false", send_late_image)
    graph.wait_for_status("monitor: alarm", STALE, action=send_late_image)
    assert_flag_stays_true(graph, flags, send_late_image)
    graph.wait_for_status("tracker: advisory", OK, action=create_sender())
    graph.wait_for_status("tracker: advisory", STALE, "the monitor's flag is true", send_black_image)
    assert_flag_stays_true(graph, flags, send_black_image)


def test_monitor_rejects_unknown_class_and_other_camera_only_while_present(graph):
    graph.start("monitor_node", calibration=RUNWAY_CALIBRATION)
    camera, detector = graph.create_publisher("image", Image), graph.create_publisher("detections", Detection2DArray)
    frame_indices, rng = iter_frame_indices(), np.random.default_rng(0)

    def create_sender(class_name="vehicle", frame_id="camera"):
        def send_frame():
            stamp_ns = time.time_ns()
            camera.publish(encode_image(stamp_ns, frame_id, render_jpeg(WORLD, next(frame_indices))))
            detections = [(np.add(PARKED, 40 * index), rng.uniform(0.4, 0.9)) for index in range(6)]
            detector.publish(encode_detections(stamp_ns, "camera", make_boxes(detections, class_name)))

        return send_frame

    graph.wait_for_status("monitor: alarm", OK, action=create_sender())
    graph.wait_for_status("monitor: detections", ERROR, "without the classes bird", create_sender("bird"))
    graph.wait_for_status("monitor: alarm", STALE, action=create_sender("bird"))
    graph.wait_for_status("monitor: alarm", OK, action=create_sender())
    send_rear_image = create_sender(frame_id="rear")
    graph.wait_for_status("monitor: alarm", STALE, action=send_rear_image)
    graph.wait_until(lambda: "the images in 'rear'" in graph.statuses["monitor: detections"].message, send_rear_image)


def test_parameter_at_default_overrides_fitted_file(local_nodes, sysuq, tmp_path):
    (tmp_path / "study.yaml").write_text(
        f"recordings: {write_street_scene('scene', 0)}\ntracker: {{memory: 0, max_gap: 0.5}}"
    )
    sysuq("fit", "study.yaml", "--tracker", "regression", "-o", "fitted.json")
    local_nodes.start(
        "tracker", design="regression", fitted=tmp_path / "fitted.json", max_gap=TrackerSettings().max_gap
    )
    tracks = local_nodes.collect("tracks")
    for _ in range(20):
        local_nodes.advance(1.0)  # with the file's max_gap, each frame would end the track
        local_nodes.send("detections", encode_detections(local_nodes.now_ns, "camera", make_boxes([(PARKED, 0.8)])))
    assert len(tracks[-1].value) == 1


def test_lossless_node_accepts_best_effort_camera_with_warning(graph):
    graph.start("detector_node", model=RUNWAY_MODEL, threads=1, lossless=True)
    camera = graph.create_publisher("image", Image, reliable=False)
    image = LazyImage.from_pixels(WORLD.render_image(0)[:64, :64])
    counts = graph.wait_for_status(
        "detector: image", WARN, "best effort", lambda: camera.publish(encode_image(time.time_ns(), "", image))
    )
    assert int(counts["handled"]) > 0
