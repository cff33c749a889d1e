"""The warm-up, gaps, input faults and the latch, through `Monitor`."""

import numpy as np
import pytest
from support.classifiers import generate_images, simulate_classifier_outputs
from support.monitor import Camera, process_clip

from sysuq_ros import Monitor
from sysuq_ros.monitor.alarm_state import MAX_REFERENCE_AGE_S, WARM_UP_CAUSE, InputFault

ROWS = simulate_classifier_outputs(300)[0]


def count_warm_up_frames(readings):
    return sum(reading.warming_up for reading in readings)


def start_camera(**options):
    camera = Camera(**options)
    assert not camera.send_frames(40)[-1].out_of_calibration
    return camera


@pytest.mark.parametrize(
    ("rate_hz", "max_duration_s"), [(6, 1.5), (7.5, 1.2), (10, 1), (12, 1), (25, 1), (30, 1), (60, 0.7), (500, 0.7)]
)
def test_warm_up_duration_is_bounded(rate_hz, max_duration_s):
    readings = Camera(rate_hz).send_frames(int(2 * rate_hz) + 1)
    frame_count = count_warm_up_frames(readings)
    assert 0.5 < frame_count / rate_hz <= max_duration_s
    assert not any(reading.out_of_calibration for reading in readings[frame_count:])


def test_warm_up_reading_is_flagged_without_alarm():
    reading = Camera().send_frame()
    assert (reading.out_of_calibration, reading.warming_up, reading.is_alarm) == (True, True, False)
    assert (reading.cause, reading.health, reading.signal, reading.onset) == (WARM_UP_CAUSE, 0, None, None)


def test_status_is_warming_up_before_first_frame():
    status = Monitor.calibrate(ROWS).get_status()
    assert (status.out_of_calibration, status.is_alarm, status.is_health_valid) == (True, False, False)


def test_warm_up_does_not_latch():
    assert not Camera(latch=True).send_frames(10)[-1].out_of_calibration


def test_warm_up_skips_unstamped_images():
    assert not Camera().monitor.update(*process_clip("clean")[0]).out_of_calibration


def test_warm_up_skips_scores_without_images():
    assert not Camera().send_frame("no image").out_of_calibration


def test_warm_up_waits_for_images():
    camera = Camera()
    camera.send_frame()
    assert all(reading.warming_up for reading in camera.send_frames(20, "no image"))


def test_warm_up_ignores_long_frozen_after():
    monitor = Monitor.calibrate(ROWS, frozen_after=300)
    frames = enumerate(zip(ROWS, generate_images(40), strict=False))
    assert count_warm_up_frames(monitor.update(*frame, index / 30) for index, frame in frames) == 29


def test_warm_up_follows_reset():
    camera = start_camera()
    camera.monitor.reset()
    assert count_warm_up_frames(camera.send_frames(20)) == 9


@pytest.mark.parametrize(("gap_s", "frame_count"), [(0.5, 0), (1.0, 9), (1e6, 9), (-1e6, 9)])
def test_warm_up_follows_gap(gap_s, frame_count):
    camera = start_camera()
    camera.stamp_s += gap_s
    assert count_warm_up_frames(camera.send_frames(20)) == frame_count


def test_warm_up_follows_gap_in_images_alone():
    camera = start_camera()
    camera.send_frames(12, "no image")
    assert count_warm_up_frames(camera.send_frames(20)) == 9


def test_slow_camera_period_is_no_gap():
    assert not Camera(rate_hz=0.1).send_frames(12)[-1].out_of_calibration


@pytest.mark.parametrize("gap_s", [10, -10, MAX_REFERENCE_AGE_S - 1])
def test_gap_keeps_health_reference(gap_s):
    camera = start_camera()
    camera.stamp_s += gap_s
    assert all(reading.out_of_calibration for reading in camera.send_frames(200, "no detections"))


def test_reference_expires_without_alarm():
    camera = start_camera()
    camera.stamp_s += MAX_REFERENCE_AGE_S
    assert not any(reading.is_alarm for reading in camera.send_frames(40, "no detections"))


def test_reference_of_alarm_never_expires():
    camera = start_camera()
    camera.send_frames(10, "no detections")
    camera.stamp_s += 1e6
    assert all(reading.is_alarm for reading in camera.send_frames(200, "no detections"))


@pytest.mark.parametrize("fault", ["frozen", "lens cap"])
def test_alarm_does_not_end_without_images(fault):
    camera = start_camera()
    camera.send_frames(12, fault)
    assert all(reading.is_alarm for reading in camera.send_frames(100, "no image"))


def test_gap_restarts_recovery_count():
    camera = start_camera()
    camera.send_frames(1, "other model")
    camera.send_frames(45)
    camera.stamp_s += 10
    assert sum(reading.is_alarm for reading in camera.send_frames(60)) == 50


@pytest.mark.parametrize("fault", InputFault)
def test_input_fault_is_alarm_after_first_result(fault):
    camera = start_camera()
    camera.monitor.set_input_fault(fault, "a cause")
    status, reading = camera.monitor.get_status(), camera.send_frame()
    assert (status.is_alarm, status.cause, status.input_fault) == (True, "a cause", fault)
    assert (reading.is_alarm, reading.cause, reading.health) == (True, "a cause", 0)


@pytest.mark.parametrize("fault", InputFault)
@pytest.mark.parametrize("latch", [False, True])
def test_input_fault_ends_in_warm_up_unless_latched(fault, latch):
    camera = start_camera(latch=latch)
    camera.monitor.set_input_fault(fault, "a cause")
    camera.monitor.set_input_fault(fault, None)
    expected_causes = ["a cause"] * 100 if latch else [WARM_UP_CAUSE] * 9 + [None] * 91
    assert [reading.cause for reading in camera.send_frames(100)] == expected_causes


@pytest.mark.parametrize("fault", InputFault)
def test_only_model_mismatch_latches_before_first_result(fault):
    camera = Camera(latch=True)
    camera.monitor.set_input_fault(fault, "a cause")
    camera.send_frame("no image")
    camera.monitor.set_input_fault(fault, None)
    assert camera.send_frames(20)[-1].out_of_calibration == (fault is InputFault.MODEL_MISMATCH)


def test_reset_releases_latch():
    camera = start_camera(latch=True)
    camera.send_frames(12, "frozen")
    camera.monitor.reset()
    assert not camera.send_frames(10)[-1].out_of_calibration


def test_reset_keeps_active_input_fault():
    camera = start_camera()
    camera.monitor.set_input_fault(InputFault.STALE_INPUT, "a cause")
    camera.monitor.reset()
    assert camera.send_frames(20)[-1].cause == "a cause"


def test_alarm_revision_changes_only_with_alarm():
    camera = start_camera()
    revisions, flags = [], []
    for condition in ["clean"] * 5 + ["other model"] * 5 + ["clean"] * 60:
        flags.append(camera.send_frame(condition).is_alarm)
        revisions.append(camera.monitor.alarm_revision)
    assert np.flatnonzero(np.diff(revisions)).tolist() == np.flatnonzero(np.diff(flags)).tolist() == [4, 59]
