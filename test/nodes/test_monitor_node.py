"""The monitor node's warm-up, input faults and stored state."""

import time
from itertools import count, cycle

import numpy as np
import pytest
from rclpy.serialization import deserialize_message
from sensor_msgs.msg import Image
from std_msgs.msg import Bool, Float32
from std_srvs.srv import Trigger
from support import bags
from support.cameras import render_frame
from support.classifiers import simulate_classifier_outputs
from support.runway import SQUARE
from vision_msgs.msg import Classification

from sysuq_ros import Detector, Monitor, perturbation
from sysuq_ros.inference.settings import RUNWAY_CALIBRATION, RUNWAY_MODEL
from sysuq_ros.messages.classifications import encode_classification
from sysuq_ros.messages.images import encode_image
from sysuq_ros.nodes import monitor_node
from sysuq_ros.ros.diagnostics import ERROR, OK, STALE, WARN
from sysuq_ros.tracking.advisory import AdvisoryState

FRAME_PERIOD_S = 1 / 6
AMBIGUOUS_ROW = (0.34, 0.33, 0.33)
EMPTY_ZONE = "2,2,30,2,30,30,2,30"
TIMEOUT_S = 90


@pytest.fixture(scope="module")
def calibration(tmp_path_factory):
    """A classifier's calibration, without images."""
    path = tmp_path_factory.mktemp("calibration") / "calibration.json"
    Monitor.calibrate(*simulate_classifier_outputs(3000, 3), false_alarm_every=10_000, classes="abc").save(path)
    return path


@pytest.fixture
def nominal_rows():
    return cycle(simulate_classifier_outputs(2000, 3, seed=1)[0])


def encode_row(stamp_ns, row):
    return encode_classification(stamp_ns, "", dict(zip("abc", row, strict=True)))


def restart_node(host, transitions=("deactivate", "cleanup", "configure", "activate")):
    for transition in transitions:
        getattr(host, f"trigger_{transition}")()
    return host.component


def call_reset(node):
    (service,) = (service for service in node.host.services if service.srv_type is Trigger)
    return service.callback(Trigger.Request(), Trigger.Response())


class ClassifierRig:
    """A monitor node in this process, behind a scripted classifier."""

    def __init__(self, local_nodes, nominal_rows, **parameters):
        self.local_nodes = local_nodes
        self.nominal_rows = nominal_rows
        self.flags = local_nodes.collect("out_of_calibration")
        self.readings = local_nodes.collect("reading")
        self.host = local_nodes.start("monitor", use_images=False, **parameters).host

    def send_frames(self, frame_count, row=None):
        for _ in range(frame_count):
            self.local_nodes.advance(0.1)
            data = encode_row(self.local_nodes.now_ns, row or next(self.nominal_rows))
            self.local_nodes.send("classification", data)

    def raise_alarm(self):
        self.send_frames(5)
        assert not self.flags[-1]
        self.send_frames(150, AMBIGUOUS_ROW)
        assert self.get_status("alarm").level == ERROR

    def get_status(self, part):
        return self.local_nodes.get_status(self.host.component, part)

    def wait_for_store(self):
        assert self.host.component._store.flush(TIMEOUT_S)


@pytest.fixture
def start_rig(local_nodes, calibration, nominal_rows):
    return lambda **parameters: ClassifierRig(local_nodes, nominal_rows, **{"calibration": calibration} | parameters)


class CameraRig:
    """The detector, the monitor and the tracker in this process, behind a camera at 6 Hz."""

    def __init__(self, local_nodes, **monitor_parameters):
        self.local_nodes = local_nodes
        self.frame_indices = count()
        local_nodes.start("detector", model=RUNWAY_MODEL, threads=1)
        self.host = local_nodes.start("monitor", calibration=RUNWAY_CALIBRATION, **monitor_parameters).host
        local_nodes.start("tracker", runway_polygon=EMPTY_ZONE)
        self.flags = local_nodes.collect("out_of_calibration")
        self.healths = local_nodes.collect("health")
        self.advisories = local_nodes.collect("advisory")

    def send_frames(self, frame_count, get_image=render_frame):
        for _ in range(frame_count):
            self.local_nodes.advance(FRAME_PERIOD_S)
            image = get_image(next(self.frame_indices))
            self.local_nodes.send("image", bags.serialize_image(self.local_nodes.now_ns, image))

    def get_alarm_status(self):
        return self.local_nodes.get_status(self.host.component, "alarm")

    def get_advisory_states(self):
        return {message.value.advisory.state for message in self.advisories}


def test_warm_up_is_flagged_without_alarm(local_nodes):
    rig = CameraRig(local_nodes, latch=True)
    rig.send_frames(9)
    assert (set(rig.flags), set(rig.healths), rig.get_advisory_states()) == ({True}, {0}, {AdvisoryState.UNKNOWN})
    assert rig.get_alarm_status()[1:3] == (WARN, "warming up")
    rig.send_frames(8)
    assert (rig.flags[-1], rig.advisories[-1].value.advisory.state) == (False, AdvisoryState.CLEAR)
    assert rig.healths[-1] > 0.8


def test_health_map_topic_carries_map_of_each_reading(local_nodes):
    rig, add_dirt = CameraRig(local_nodes), perturbation("dirt", 0.2)
    readings, maps = local_nodes.collect("reading"), local_nodes.collect("health_map")
    rig.send_frames(3, lambda index: add_dirt(render_frame(index)))
    assert [message.stamp_ns for message in maps] == [message.stamp_ns for message in readings]
    image = deserialize_message(encode_image(*maps[-1]), Image)
    assert (image.encoding, image.height, image.width) == ("mono8", 18, 30)
    np.testing.assert_allclose(np.array(image.data) / 255, readings[-1].value.reading.health_map.ravel(), atol=1e-6)


def test_unpaired_images_release_their_pixels(local_nodes, monkeypatch):
    monkeypatch.setattr(monitor_node, "MAX_BUFFERED_PIXEL_BYTES", 0)
    node = local_nodes.start("monitor", calibration=RUNWAY_CALIBRATION)
    stamps_ns = []
    for _ in range(40):
        local_nodes.advance(0.01)
        stamps_ns.append(local_nodes.now_ns)
        local_nodes.send("image", bags.serialize_image(local_nodes.now_ns, render_frame(0)))
    assert [stamp_ns in node._images for stamp_ns in stamps_ns] == [False] * 24 + [True] * 16


def test_lens_cap_from_start_never_reads_healthy(local_nodes):
    rig, rng = CameraRig(local_nodes), np.random.default_rng(0)
    rig.send_frames(15, lambda _: rng.integers(2, 7, render_frame(0).shape, np.uint8))
    assert (set(rig.flags), rig.get_advisory_states()) == ({True}, {AdvisoryState.UNKNOWN})
    assert rig.get_alarm_status().level == ERROR


def test_reactivation_repeats_warm_up_without_latching(local_nodes):
    rig = CameraRig(local_nodes, latch=True)
    rig.send_frames(12)
    assert not rig.flags[-1]
    rig.flags.clear()
    restart_node(rig.host, ("deactivate", "activate"))
    rig.send_frames(9)
    assert all(rig.flags)
    rig.send_frames(3)
    assert not rig.flags[-1]


def test_health_reference_survives_restart(local_nodes, monkeypatch):
    """The image stays good, so without the stored reference the failed detector would look like an empty scene."""
    rig = CameraRig(local_nodes)
    rig.frame_indices = cycle(range(60, 100))  # with several objects in view
    rig.send_frames(25)
    assert not rig.flags[-1]
    detect = Detector.__call__
    monkeypatch.setattr(Detector, "__call__", lambda detector, image: detect(detector, np.zeros_like(image)))
    rig.send_frames(12)
    assert rig.get_alarm_status().summary.endswith("the detector has lost what it was finding")
    rig.flags.clear()
    restart_node(rig.host)
    rig.send_frames(70)  # longer than an alarm lasts without a fault
    assert all(rig.flags)


@pytest.mark.parametrize(
    "transitions", [("deactivate", "activate"), ("deactivate", "cleanup", "configure", "activate")], ids=len
)
def test_latched_alarm_survives_lifecycle_transitions(start_rig, transitions):
    rig = start_rig(latch=True)
    rig.raise_alarm()
    cause = rig.get_status("alarm").values["cause"]
    rig.flags.clear()
    restart_node(rig.host, transitions)
    rig.send_frames(300)
    assert all(rig.flags)
    assert rig.get_status("alarm").values["cause"] == cause


def test_alarm_survives_gap(start_rig):
    rig = start_rig()
    rig.raise_alarm()
    rig.flags.clear()
    rig.local_nodes.advance(600)
    rig.send_frames(3)
    assert all(rig.flags)


@pytest.mark.parametrize("latch", [True, False])
def test_stale_input_follows_latch(start_rig, latch):
    rig = start_rig(latch=latch)
    rig.send_frames(5)
    rig.local_nodes.advance(1.1)
    assert (rig.flags[-1], rig.get_status("alarm").level) == (True, STALE)
    rig.send_frames(100)
    assert rig.flags[-1] == latch


def test_late_first_frame_does_not_latch(start_rig):
    rig = start_rig(latch=True)
    rig.local_nodes.advance(60)
    rig.send_frames(5)
    assert not rig.flags[-1]


def test_rejected_frames_do_not_end_stale_input(start_rig):
    rig = start_rig()
    rig.send_frames(5)
    rig.send_frames(12, (np.nan, 0.5, 0.5))
    rig.flags.clear()
    rig.send_frames(12, (np.nan, 0.5, 0.5))
    assert set(rig.flags) == {True}


def test_reset_clears_stored_alarm(start_rig):
    rig = start_rig(latch=True)
    rig.raise_alarm()
    assert call_reset(rig.host.component).success
    restart_node(rig.host)
    rig.send_frames(5)
    assert not rig.flags[-1]


def test_stored_alarm_applies_only_to_its_calibration(start_rig, tmp_path):
    rig = start_rig(latch=True)
    rig.raise_alarm()
    restart_node(rig.host, ("deactivate", "cleanup"))
    Monitor.calibrate(*simulate_classifier_outputs(2000, 3), classes="abc").save(tmp_path / "other.json")
    rig.host.trigger_shutdown()
    rig = start_rig(latch=True, calibration=tmp_path / "other.json")
    rig.send_frames(5)
    assert not rig.flags[-1]


@pytest.mark.parametrize("replay_parameter", ["lossless", "use_sim_time"])
def test_replay_neither_reads_nor_writes_state(start_rig, state_directory, replay_parameter):
    live_rig = start_rig(latch=True)
    live_rig.raise_alarm()
    live_rig.host.trigger_shutdown()
    (path,) = state_directory.rglob("*.json")
    snapshot = path.read_bytes()
    rig = start_rig(latch=True, **{replay_parameter: True})
    rig.send_frames(30)
    assert not rig.flags[-1]
    rig.host.trigger_shutdown()
    assert path.read_bytes() == snapshot


def test_pause_of_lossless_replay_raises_only_flag(start_rig):
    rig = start_rig(latch=True, lossless=True)
    rig.send_frames(5)
    rig.local_nodes.advance(1.1)
    assert (rig.flags[-1], rig.get_status("alarm").level) == (True, STALE)
    rig.send_frames(1)
    assert not any(message.value.reading.out_of_calibration for message in rig.readings)


@pytest.mark.parametrize("content", [b"", b"{", b"\xff\xfe", b'{"format": 999}'])
def test_corrupt_state_file_raises_alarm_until_reset(start_rig, content):
    rig = start_rig(latch=True)
    path = rig.get_status("state file").values["path"]
    restart_node(rig.host, ("deactivate", "cleanup"))
    path.write_bytes(content)
    rig.flags.clear()
    restart_node(rig.host, ("configure", "activate"))
    rig.send_frames(100)
    assert all(rig.flags)
    status = rig.get_status("state file")
    assert status.level == WARN
    assert str(path) in status.summary
    call_reset(rig.host.component)
    rig.send_frames(5)
    assert (rig.flags[-1], rig.get_status("state file").level) == (False, OK)


def test_unwritable_state_directory_is_reported(start_rig, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ROS_HOME", str(tmp_path / "file"))
    monkeypatch.setenv("ROS_LOG_DIR", str(tmp_path))
    rig = start_rig()
    rig.send_frames(15)
    rig.wait_for_store()
    status = rig.get_status("state file")
    assert (status.level, rig.flags[-1]) == (WARN, False)
    assert f"cannot write {tmp_path}" in status.summary
    assert "set ROS_HOME" in status.summary


def test_latched_alarm_survives_sigkill_until_reset(graph, calibration, nominal_rows, state_directory):
    parameters = {"calibration": calibration, "latch": True, "use_images": False, "timeout": 60}
    process = graph.start("monitor_node", **parameters)
    publisher = graph.create_publisher("classification", Classification)

    def send_nominal():
        publisher.publish(encode_row(time.time_ns(), next(nominal_rows)))

    def send_ambiguous():
        for _ in range(8):
            publisher.publish(encode_row(time.time_ns(), AMBIGUOUS_ROW))

    graph.wait_for_status("monitor: alarm", OK, action=send_nominal)
    cause = graph.wait_for_status("monitor: alarm", ERROR, action=send_ambiguous)["cause"]
    graph.wait_until(lambda: any('"is_latched":true' in read_compact(path) for path in state_directory.rglob("*.json")))
    process.kill()
    process.wait()

    flags = graph.collect("out_of_calibration", Bool)
    graph.start("monitor_node", **parameters)
    assert graph.wait_for_status("monitor: alarm", ERROR)["cause"] == cause
    graph.wait_for_status("monitor: classification", OK, action=send_nominal)
    first_index = len(flags)
    graph.wait_until(lambda: len(flags) > first_index + 20, lambda: [send_nominal() for _ in range(4)])
    assert all(flag.data for flag in flags)
    assert graph.call_service("monitor/reset", Trigger).success
    graph.wait_until(lambda: not flags[-1].data, send_nominal)


def read_compact(path):
    return path.read_text().replace(" ", "")


def test_camera_frozen_from_start_never_reads_healthy(graph):
    stamps_ns = count(time.time_ns(), round(FRAME_PERIOD_S * 1e9))  # independent of this machine's speed
    parameters = {"model": RUNWAY_MODEL, "calibration": RUNWAY_CALIBRATION, "check_age": False, "timeout": 60}
    graph.start("pipeline", threads=1, runway_polygon=SQUARE.ravel().tolist(), **parameters)
    camera = graph.create_publisher("image", Image)
    flags, incursions = graph.collect("out_of_calibration", Bool), graph.collect("incursion", Bool)
    healths = graph.collect("health", Float32)

    def send_image():
        camera.publish(bags.serialize_image(next(stamps_ns), render_frame(10)))

    graph.wait_until(lambda: flags and incursions and healths)
    graph.wait_for_status("monitor: alarm", ERROR, action=send_image)
    assert all(message.data for message in flags + incursions)
    assert max(message.data for message in healths) < 0.5
