import json

import numpy as np
import pytest
from support.classifiers import simulate_classifier_outputs
from support.monitor import Camera, load_calibration

from sysuq_ros import Monitor
from sysuq_ros.monitor.alarm_state import InputFault
from sysuq_ros.monitor.monitor import SNAPSHOT_CAUSE

ROWS, LABELS = simulate_classifier_outputs(3000)
SHIFTED_ROWS = simulate_classifier_outputs(300, seed=2, sharpness=0.5)[0]


def restore_in_new_monitor(monitor, latch=False):
    restored = Monitor(monitor.calibration, latch)
    assert restored.restore_snapshot(monitor.export_snapshot()) is None
    return restored


def raise_alarm(fault, latch=False):
    camera = Camera(latch=latch)
    camera.send_frames(40)
    assert camera.send_frames(20, fault)[-1].is_alarm
    return camera


def edit_snapshot(key_path, value):
    def edit(snapshot):
        parent = content = json.loads(snapshot)
        for key in key_path[:-1]:
            parent = parent[key]
        parent[key_path[-1]] = value
        if value is ...:
            del parent[key_path[-1]]
        return json.dumps(content)

    return edit


@pytest.mark.parametrize("fault", ["no detections", "inverted", "frozen", "lens cap"])
def test_restored_alarm_lasts_as_long_as_fault(fault):
    camera = raise_alarm(fault)
    cause = camera.monitor.get_status().cause
    camera.monitor = restore_in_new_monitor(camera.monitor)
    assert camera.monitor.get_status().cause == cause
    assert all(reading.is_alarm for reading in camera.send_frames(200, fault))


@pytest.mark.parametrize("fault", ["no detections", "frozen", "lens cap"])
def test_restored_alarm_ends_after_recovery(fault):
    camera = raise_alarm(fault)
    camera.monitor = restore_in_new_monitor(camera.monitor)
    assert not camera.send_frames(100)[-1].out_of_calibration


def test_restored_latch_lasts_until_reset():
    camera = raise_alarm("lens cap", latch=True)
    camera.monitor = restore_in_new_monitor(camera.monitor, latch=False)
    assert camera.send_frames(200)[-1].is_alarm
    camera.monitor.reset()
    assert not restore_in_new_monitor(camera.monitor).get_status().is_alarm


def test_restored_reference_detects_fault_that_began_meanwhile():
    camera = Camera()
    camera.send_frames(40)
    camera.monitor = restore_in_new_monitor(camera.monitor)
    assert all(reading.out_of_calibration for reading in camera.send_frames(200, "no detections"))


def test_restored_nominal_state_only_warms_up():
    camera = Camera(latch=True)
    camera.send_frames(40)
    camera.monitor = restore_in_new_monitor(camera.monitor, latch=True)
    assert [reading.cause for reading in camera.send_frames(20)] == ["warming up"] * 9 + [None] * 11


@pytest.mark.parametrize("latch", [False, True])
def test_snapshot_holds_input_fault_only_if_latched(latch):
    camera = Camera(latch=latch)
    camera.send_frames(20)
    camera.monitor.set_input_fault(InputFault.STALE_INPUT, "a cause")
    assert restore_in_new_monitor(camera.monitor, latch).get_status().is_alarm == latch


@pytest.mark.parametrize(
    ("channel", "rows", "is_video"),
    [("scores", SHIFTED_ROWS, False), ("set_size", SHIFTED_ROWS, False), ("scores", np.full((700, 5), 0.2), True)],
    ids=["drift", "set size", "outliers"],
)
def test_restored_score_alarm_does_not_wait_for_new_evidence(channel, rows, is_video):
    monitor = Monitor.calibrate(ROWS, LABELS, channels=[channel], clear_after=2)
    for index, row in enumerate(rows):
        monitor.update(row, stamp=index / 30 if is_video else None)
    monitor = restore_in_new_monitor(monitor)
    assert all(monitor.update(row, stamp=0.0 if is_video else None).is_alarm for row in rows[:30])


def test_restored_no_detection_alarm_does_not_wait_for_new_evidence():
    monitor = Monitor(load_calibration())
    for _ in range(load_calibration().max_silence + 1):
        monitor.update([])
    monitor = restore_in_new_monitor(monitor)
    assert all(monitor.update([]).is_alarm for _ in range(100))


@pytest.mark.parametrize("rate_hz", [6, 120])
def test_snapshot_size_is_bounded(rate_hz):
    camera = Camera(rate_hz)
    camera.send_frames(2 * rate_hz)
    camera.send_frames(rate_hz, "no detections")
    assert len(camera.monitor.export_snapshot()) < 50_000


def test_snapshot_states_kind_and_format():
    snapshot = Camera().monitor.export_snapshot()
    assert json.loads(snapshot).items() >= {"kind": "monitor snapshot", "format": 1}.items()


def test_calibration_hash_survives_saving(tmp_path):
    monitor = Monitor.calibrate(ROWS, LABELS)
    monitor.save(tmp_path / "calibration.json")
    assert Monitor.load(tmp_path / "calibration.json").calibration_sha256 == monitor.calibration_sha256
    assert Monitor.calibrate(ROWS[1:], LABELS[1:]).calibration_sha256 != monitor.calibration_sha256


@pytest.fixture(scope="module")
def alarm_snapshot():
    return raise_alarm("no detections").monitor.export_snapshot()


@pytest.mark.parametrize(
    ("corrupt", "reason"),
    [
        (lambda snapshot: b"", "JSON"),
        (lambda snapshot: snapshot[:-1], "JSON"),
        (lambda snapshot: b"\xff\x00\x81" * 9, "JSON"),
        (lambda snapshot: "[" * 10**6, "JSON"),
        (lambda snapshot: "null", "kind is None"),
        (edit_snapshot(["format"], 2), "format is 2"),
        (edit_snapshot(["calibration_sha256"], "abc"), "calibration_sha256 is 'abc'"),
        (edit_snapshot(["alarm_state", "alarm"], ...), "alarm_state.alarm"),
        (edit_snapshot(["alarm_state", "alarm", "cause"], ""), "cause"),
        (edit_snapshot(["alarm_state", "image_stamp_s"], np.nan), "image_stamp_s"),
        (edit_snapshot(["health", "drop", "reference"], [0.0]), "drop.reference"),
        (edit_snapshot(["health", "drop", "reference", 3], np.nan), "drop.reference.3"),
        (edit_snapshot(["health", "history", "frame_delta_scales", 0], 0), "frame_delta_scales.0"),
        (edit_snapshot(["rules", "drift_tests"], [{"index": 999, "alarm_surprisal": 1}]), "drift test 999"),
    ],
)
def test_invalid_snapshot_raises_alarm(alarm_snapshot, corrupt, reason):
    monitor = Monitor(load_calibration())
    assert reason in monitor.restore_snapshot(corrupt(alarm_snapshot))
    assert (monitor.get_status().is_alarm, monitor.get_status().cause) == (True, SNAPSHOT_CAUSE)


@pytest.mark.parametrize("latch", [False, True])
def test_invalid_snapshot_alarm_follows_latch(latch):
    camera = Camera(latch=latch)
    camera.monitor.restore_snapshot(b"")
    assert sum(reading.is_alarm for reading in camera.send_frames(100)) == (100 if latch else 50)
