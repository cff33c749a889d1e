import struct
import threading
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import yaml
from sensor_msgs.msg import CompressedImage, Image
from support import bags
from support.monitor_stub import ALARM, NOMINAL, WARM_UP, send_advisory, send_flag, send_reading
from visualization_msgs.msg import Marker, MarkerArray

from sysuq_ros.core.boxes import Boxes
from sysuq_ros.messages.detections import encode_detections
from sysuq_ros.messages.images import decode_compressed_image, decode_image
from sysuq_ros.monitor.reading import ReadingLimits
from sysuq_ros.nodes import dashboard_markers, dashboard_node
from sysuq_ros.reports import dashboard
from sysuq_ros.reports.overlay import YELLOW
from sysuq_ros.ros.diagnostics import ERROR, OK
from sysuq_ros.tracking.advisory import AdvisoryState

RVIZ_CONFIG = yaml.safe_load((Path(__file__).parents[2] / "config/dashboard.rviz").read_text())
WINDOW_STATE = bytes.fromhex(RVIZ_CONFIG["Window Geometry"]["QMainWindow State"])
BANNER_PIXEL = (2, 200)
DRAWING_PERIOD_S = 0.1
DRAWING_TIMEOUT_S = 90
# The 3D view of rviz in a window of 960 x 600. The image's dock keeps its width, and the borders take 38 pixels.
DOCK_SIDE, DOCK_WIDTH_PX = struct.unpack_from(">ii", WINDOW_STATE, 13)  # of the first dock area; side 0 is the left
SMALL_VIEW_WIDTH_PX = 960 - DOCK_WIDTH_PX - 38
SMALL_VIEW_HEIGHT_PX = 500


class DashboardDriver:
    def __init__(self, local_nodes, **parameters):
        self._local_nodes = local_nodes
        self.node = local_nodes.start("dashboard", **parameters)
        self.images = local_nodes.collect("dashboard/image")
        self.marker_arrays = local_nodes.collect("dashboard/markers")

    @property
    def pixels(self):
        return self.images[-1].value.decode()

    @property
    def markers(self):
        return self.marker_arrays[-1].markers

    def send_image(self, shape=(48, 80, 3)):
        self._local_nodes.send("image", bags.serialize_image(self._local_nodes.now_ns, np.zeros(shape, np.uint8)))

    def draw(self, after_s=DRAWING_PERIOD_S):
        self._local_nodes.advance(after_s)
        self.wait_for_drawing()

    def wait_for_drawing(self):
        deadline = time.perf_counter() + DRAWING_TIMEOUT_S
        while self.node.is_drawing:
            assert time.perf_counter() < deadline, "the drawing thread has hung"
            time.sleep(0.001)

    def assert_banner(self, banner):
        assert tuple(self.pixels[BANNER_PIXEL]) == banner.colour
        assert self.markers[0].text == banner.title


@pytest.fixture
def driver(local_nodes):
    return DashboardDriver(local_nodes)


@pytest.mark.parametrize(
    ("reading", "banner"),
    [(NOMINAL, dashboard.NOMINAL_BANNER), (WARM_UP, dashboard.WARM_UP_BANNER), (ALARM, dashboard.ALARM_BANNER)],
)
def test_banner_follows_reading(local_nodes, driver, reading, banner):
    send_reading(local_nodes, reading)
    driver.draw()
    driver.assert_banner(banner)
    assert local_nodes.get_status(driver.node, "display")[1:3] == (OK, f"showing: {banner.title}")


@pytest.mark.parametrize("reading", [NOMINAL, WARM_UP, ALARM])
def test_banner_shows_fault_when_readings_stop(local_nodes, driver, reading):
    send_reading(local_nodes, reading)
    driver.draw(after_s=2)
    driver.assert_banner(dashboard.NO_HEARTBEAT_BANNER)
    send_flag(local_nodes, True)
    driver.draw()
    driver.assert_banner(dashboard.NO_INPUT_BANNER)
    assert "Health unknown\nlimit 0.75" in [marker.text for marker in driver.markers]


def test_charts_exclude_warm_up_readings(local_nodes, driver):
    for reading in (NOMINAL, WARM_UP, WARM_UP, NOMINAL, NOMINAL):
        send_reading(local_nodes, reading)
        driver.draw()
    traces = [marker.points for marker in driver.markers if len(marker.points) == 3]
    assert [len({point.y for point in points}) for points in traces] == [1, 1, 1]


def test_advisory_becomes_unknown_when_tracker_is_silent(local_nodes, driver):
    send_advisory(local_nodes, AdvisoryState.CLEAR)
    assert local_nodes.get_status(driver.node, "display").values["runway"] == "clear"
    driver.draw(after_s=0.6)
    assert local_nodes.get_status(driver.node, "display").values["runway"] == "unknown"


def test_view_prefers_frame_with_boxes_until_it_is_stale(local_nodes, driver):
    first_stamp_ns = local_nodes.now_ns
    driver.send_image()
    local_nodes.send("detections", encode_detections(first_stamp_ns, "", Boxes.from_columns([0], [5, 5, 20, 20])))
    driver.draw(after_s=0.6)
    second_stamp_ns = local_nodes.now_ns
    driver.send_image()
    for after_s, expected_stamp_ns in ((0.1, first_stamp_ns), (0.6, second_stamp_ns), (0.6, 0)):
        driver.draw(after_s)
        assert driver.images[-1].stamp_ns == expected_stamp_ns


def test_malformed_boxes_are_rejected_on_their_topic(local_nodes, driver):
    stamp_ns = local_nodes.now_ns
    driver.send_image()
    local_nodes.send("tracks", encode_detections(stamp_ns, "", Boxes.from_columns([0], [5, 5, 20, 20]))[:60])
    driver.draw()
    assert driver.images[-1].stamp_ns == stamp_ns
    assert local_nodes.get_status(driver.node, "tracks").level == ERROR
    assert local_nodes.get_status(driver.node, "image").level == OK


@pytest.mark.parametrize("shape", [(1, 1, 3), (4000, 1, 3), (1, 4000, 3)])
def test_image_size_is_bounded_for_any_aspect_ratio(driver, shape):
    driver.send_image(shape)
    driver.draw()
    assert driver.images[-1].stamp_ns
    assert driver.pixels.shape[0] < 2200
    assert driver.pixels.shape[1] == 960


def test_markers_fit_small_window_for_extreme_readings(local_nodes, driver):
    for value in (-1e300, 1e300):
        reading = replace(ALARM, cause="a very long cause " * 500, health=value, mean_set_size=value, evidence=value)
        send_reading(local_nodes, reading, ReadingLimits(set_size=-value, health=2.0))
        driver.draw()
    view = RVIZ_CONFIG["Visualization Manager"]["Views"]["Current"]
    assert view["Scale"] == dashboard_markers.PIXELS_PER_METRE
    points = [point for marker in driver.markers for point in marker.points or [marker.pose.position]]
    assert max(abs(point.x - view["X"]) for point in points) * view["Scale"] < SMALL_VIEW_WIDTH_PX / 2
    assert max(abs(point.y - view["Y"]) for point in points) * view["Scale"] < SMALL_VIEW_HEIGHT_PX / 2
    assert max(len(line) for marker in driver.markers for line in marker.text.split("\n")) <= 24


def test_rviz_layout_gives_image_most_of_window_and_fits_markers():
    window = RVIZ_CONFIG["Window Geometry"]
    assert window["Hide Left Dock"] is window["Hide Right Dock"] is False
    assert DOCK_SIDE == 0
    assert 0.7 * window["Width"] < DOCK_WIDTH_PX < window["Width"] - 1.5 * dashboard_markers.PANEL_WIDTH_PX
    image_panel = RVIZ_CONFIG["Visualization Manager"]["Displays"][0]["Name"].encode("utf-16-be")
    visible_flag = b"\1"
    assert WINDOW_STATE.index(image_panel + visible_flag) < WINDOW_STATE.index("Displays".encode("utf-16-be"))


@pytest.mark.parametrize("rate", [0.5, 10.0])
def test_expired_markers_uncover_only_stale_warning(local_nodes, rate):
    driver = DashboardDriver(local_nodes, rate=rate)
    driver.draw(after_s=1 / rate)
    lifetimes_s = {marker.ns: marker.lifetime.sec + marker.lifetime.nanosec / 1e9 for marker in driver.markers}
    assert lifetimes_s == pytest.approx({"dashboard": 1 + 1 / rate, "backdrop": 1 + 1 / rate, "stale_warning": 0})
    warning = [marker for marker in driver.markers if marker.ns == "stale_warning"]
    (backdrop,) = (marker for marker in driver.markers if marker.ns == "backdrop")
    assert "STALE" in [marker.text for marker in warning]
    assert backdrop.type == Marker.CUBE
    assert all(marker.pose.position.z < backdrop.pose.position.z for marker in warning)
    background = RVIZ_CONFIG["Visualization Manager"]["Global Options"]["Background Color"]
    assert tuple(map(int, background.split(";"))) == YELLOW


def test_clock_changes_image_of_unchanged_scene(driver, monkeypatch):
    images = []
    for unix_time_s in (3600.0, 3600.15):
        monkeypatch.setattr(time, "time", lambda unix_time_s=unix_time_s: unix_time_s)
        driver.draw()
        images.append(driver.pixels)
    assert "01:00:00.1 UTC" in [marker.text for marker in driver.markers]
    assert not np.array_equal(*images)


def test_blocked_drawing_does_not_hold_node_lock(local_nodes, driver, monkeypatch):
    has_started, may_finish = threading.Event(), threading.Event()
    draw_dashboard = dashboard.draw_dashboard

    def draw_after_release(*arguments):
        has_started.set()
        may_finish.wait(DRAWING_TIMEOUT_S)
        return draw_dashboard(*arguments)

    monkeypatch.setattr(dashboard, "draw_dashboard", draw_after_release)
    local_nodes.advance(DRAWING_PERIOD_S)
    assert has_started.wait(DRAWING_TIMEOUT_S)
    for _ in range(3):
        driver.send_image()  # its handler takes the lock
        local_nodes.advance(DRAWING_PERIOD_S)
    assert (driver.node.inputs["image"].handled_count, len(driver.images)) == (3, 0)
    may_finish.set()
    driver.wait_for_drawing()
    assert len(driver.images) == 1  # drawings are skipped, not queued


def test_drawing_error_is_reported_and_lets_markers_expire(local_nodes, driver, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(dashboard, "draw_dashboard", lambda *_: 1 / 0)
        driver.draw()
    status = local_nodes.get_status(driver.node, "display")
    assert (status.level, driver.marker_arrays) == (ERROR, [])
    assert "ZeroDivisionError" in status.summary
    driver.draw()
    assert local_nodes.get_status(driver.node, "display").level == OK


def test_jpeg_is_not_encoded_without_subscriber(driver, monkeypatch):
    calls = []
    monkeypatch.setattr(dashboard_node, "encode_image_file", lambda *arguments: calls.append(arguments))
    driver.draw()
    assert (len(driver.images), calls) == (1, [])


def test_reactivation_discards_earlier_state(local_nodes, driver):
    driver.send_image()
    send_reading(local_nodes, NOMINAL)
    driver.node.host.trigger_deactivate()
    driver.wait_for_drawing()
    driver.assert_banner(dashboard.STOPPED_BANNER)
    driver.node.host.trigger_activate()
    driver.draw()
    driver.assert_banner(dashboard.NO_HEARTBEAT_BANNER)
    assert driver.images[-1].stamp_ns == 0


def test_dashboard_over_dds_publishes_jpeg_on_demand_and_last_image_at_shutdown(graph):
    process = graph.start("dashboard_node", width=480)
    assert graph.wait_for_status("dashboard: display", OK)["images drawn"] == "0"
    jpeg_messages = graph.collect("dashboard/image/compressed", CompressedImage, raw=True)
    graph.wait_until(lambda: jpeg_messages)
    jpeg = decode_compressed_image(jpeg_messages[-1])[1]
    assert jpeg.to_file_bytes()[0] == "jpeg"
    np.testing.assert_allclose(jpeg.decode()[BANNER_PIXEL], dashboard.NO_HEARTBEAT_BANNER.colour, atol=8)

    raw_messages = graph.collect("dashboard/image", Image, raw=True)
    marker_arrays = graph.collect("dashboard/markers", MarkerArray)
    graph.wait_until(lambda: raw_messages and marker_arrays)
    assert decode_image(raw_messages[-1])[1].decode().shape == jpeg.decode().shape
    assert len(jpeg_messages[-1]) < len(raw_messages[-1]) / 10

    process.terminate()
    graph.wait_until(lambda: marker_arrays[-1].markers[0].text == dashboard.STOPPED_BANNER.title)
    graph.wait_until(lambda: process.poll() == 0)
