import time
from pathlib import Path

import numpy as np
import pytest
from mcap.reader import make_reader
from rosbags.highlevel import AnyReader
from sensor_msgs.msg import Image
from std_srvs.srv import Trigger
from support import bags
from support.monitor_stub import ALARM, NOMINAL, WARM_UP, send_advisory, send_flag, send_reading

from sysuq_ros.inference.settings import RUNWAY_CALIBRATION, RUNWAY_MODEL
from sysuq_ros.nodes.event_recorder import EventRecorder
from sysuq_ros.ros.diagnostics import ERROR, OK
from sysuq_ros.tracking.advisory import AdvisoryState

FRAME_PERIOD_S = 0.2


@pytest.fixture
def triggers(monkeypatch):
    """The label and cause of each trigger. No file is written."""
    triggers = []
    monkeypatch.setattr(EventRecorder, "trigger", lambda _, label, cause: triggers.append((label, cause)))
    return triggers


@pytest.fixture
def recorder(local_nodes, tmp_path):
    return local_nodes.start("recorder", folder=tmp_path, on_incursion=True)


def send_readings(local_nodes, reading, count=10):
    for _ in range(count):
        local_nodes.advance(FRAME_PERIOD_S)
        send_reading(local_nodes, reading)


def hold_flag(local_nodes, duration_s):
    """Send a true flag without any reading."""
    for _ in range(round(duration_s / FRAME_PERIOD_S)):
        send_flag(local_nodes, True)
        local_nodes.advance(FRAME_PERIOD_S)


def test_recorder_ignores_start_and_warm_up(local_nodes, recorder, triggers):
    local_nodes.advance(5)
    hold_flag(local_nodes, 5)
    send_readings(local_nodes, WARM_UP)
    send_readings(local_nodes, NOMINAL)
    assert triggers == []


def test_recorder_ignores_warm_up_after_reset(local_nodes, recorder, triggers):
    send_readings(local_nodes, NOMINAL)
    hold_flag(local_nodes, 0.4)
    send_readings(local_nodes, WARM_UP)
    send_readings(local_nodes, NOMINAL)
    assert triggers == []


def test_recorder_ignores_nominal_reading_that_overtakes_flag(local_nodes, recorder, triggers):
    send_readings(local_nodes, WARM_UP)
    send_reading(local_nodes, NOMINAL, flag=True)
    send_flag(local_nodes, False)
    assert triggers == []


def test_recorder_triggers_on_flag_that_readings_do_not_explain(local_nodes, recorder, triggers):
    send_readings(local_nodes, NOMINAL)
    for _ in range(10):
        local_nodes.advance(FRAME_PERIOD_S)
        send_reading(local_nodes, NOMINAL, flag=True)
    assert triggers == [("alarm", "out_of_calibration is true")]


@pytest.mark.parametrize("previous_reading", [None, WARM_UP, NOMINAL])
def test_recorder_triggers_once_per_alarm_with_its_cause(local_nodes, recorder, triggers, previous_reading):
    if previous_reading:
        send_readings(local_nodes, previous_reading)
    send_readings(local_nodes, ALARM)
    assert triggers == [("alarm", ALARM.cause)]


@pytest.mark.parametrize("previous_reading", [WARM_UP, NOMINAL])
def test_recorder_triggers_on_flag_without_readings(local_nodes, recorder, triggers, previous_reading):
    send_readings(local_nodes, previous_reading)
    hold_flag(local_nodes, 2)
    assert triggers == [("alarm", "out_of_calibration is true, and the monitor publishes no readings")]


def test_recorder_triggers_on_silent_monitor(local_nodes, recorder, triggers):
    send_readings(local_nodes, NOMINAL)
    local_nodes.advance(0.6)
    assert triggers == [("alarm", "the monitor is silent")]


def test_recorder_ignores_silence_while_it_was_inactive(local_nodes, recorder, triggers):
    send_readings(local_nodes, NOMINAL)
    recorder.host.trigger_deactivate()
    local_nodes.advance(5)
    recorder.host.trigger_activate()
    local_nodes.advance(0.2)
    send_readings(local_nodes, NOMINAL)
    assert triggers == []


def test_recorder_triggers_once_per_incursion(local_nodes, recorder, triggers):
    for state in (AdvisoryState.CLEAR, AdvisoryState.OCCUPIED, AdvisoryState.OCCUPIED):
        send_advisory(local_nodes, state, "a truck")
    assert triggers == [("incursion", "a truck")]


def test_alarm_over_dds_writes_file_that_commands_read(graph, sysuq, tmp_path):
    stages = "simulator,injector,detector,tracker,monitor"
    output_directory = tmp_path / "recordings"
    graph.start("pipeline", stages=stages, model=RUNWAY_MODEL, calibration=RUNWAY_CALIBRATION, threads=1, timeout=3)
    # A lossless node applies `timeout` to heartbeats too, so a loaded machine does not look like a dead monitor.
    graph.start("recorder_node", folder=output_directory, before=60, after=1, timeout=10, lossless=True)
    graph.wait_for_status("monitor: alarm", OK)
    graph.wait_for_status("recorder: reading", OK)
    assert graph.call_service("monitor/reset", Trigger).success
    graph.wait_for_status("monitor: alarm", OK)
    min_reading_count = int(graph.wait_for_status("recorder: reading", OK)["handled"]) + 31
    graph.wait_until(lambda: int(graph.wait_for_status("recorder: reading", OK)["handled"]) > min_reading_count)
    assert not list(output_directory.iterdir())  # neither warm-up is an alarm
    assert graph.set_parameter("injector", "amount", 0.2).successful
    graph.wait_until(lambda: list(output_directory.glob("*.mcap")))

    (path,) = output_directory.glob("*_alarm.mcap")
    with path.open("rb") as file:
        (metadata,) = make_reader(file).iter_metadata()
    assert metadata.metadata["cause"]
    with AnyReader([path]) as reader:  # it uses the file's embedded definitions
        messages = [
            (connection.topic, reader.deserialize(data, connection.msgtype))
            for connection, _, data in reader.messages()
        ]
    names = ("image", "detections", "ground_truth", "runway", "tracks", "reading", "health_map", "advisory")
    assert {topic for topic, _ in messages} == {f"/{name}" for name in names}
    levels = [message.status[0].level for topic, message in messages if topic == "/reading"]
    assert levels.count(ord(OK)) > 30
    assert levels[-1] == ord(ERROR)

    sysuq("frames", path, "frames")
    assert len(list(Path("frames").rglob("*.png"))) == sum(topic == "/image" for topic, _ in messages)
    sysuq("calibrate", path, "-o", "calibration.json")
    assert "low health" in sysuq("monitor", path, "--calibration", RUNWAY_CALIBRATION).out
    sysuq("evaluate", path, "--out", "simulated")
    Path("gt.txt").write_text("1,1,10,10,20,20,1,1,1\n")
    sysuq("evaluate", path, "--labels", "gt.txt", "--frame-index", "frames/index.csv", "--out", "out")
    assert "unknown" in Path("out/advisory.csv").read_text()


def test_save_service_records_until_quota_and_node_survives(graph, tmp_path):
    output_directory = tmp_path / "recordings"
    graph.start("recorder_node", folder=output_directory, after=60, max_disk_mb=1)
    camera = graph.create_publisher("image", Image)

    def send_image():
        camera.publish(bags.serialize_image(time.time_ns(), np.zeros((100, 100, 3), np.uint8)))

    graph.wait_for_status("recorder: image", OK, action=send_image)
    assert graph.call_service("recorder/save", Trigger).success
    graph.wait_for_status("recorder: files", ERROR, "max_disk_mb=1", send_image)
    assert 0.9e6 < sum(path.stat().st_size for path in output_directory.iterdir()) <= 1e6
    graph.wait_for_status("recorder: image", OK, action=send_image)
