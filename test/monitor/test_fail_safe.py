"""Healthy and clear need positive evidence, under random sequences of starts, restarts, gaps and faults."""

import numpy as np
import pytest
from support.monitor import ABSOLUTE_FAULTS, BUFFER_COUNT, RELATIVE_FAULTS, Camera
from support.runway import SQUARE

from sysuq_ros.core.boxes import Boxes
from sysuq_ros.monitor import alarm_state
from sysuq_ros.monitor.alarm_state import AlarmStateMachine, InputFault
from sysuq_ros.monitor.health import HealthEstimator
from sysuq_ros.tracking.advisory import AdvisorySettings, AdvisoryState, AdvisoryStateMachine, format_monitor_cause

SEEDS = range(60)
MAX_EVENT_COUNT = 20
GAPS_S = (1.5, 10.0, 30.0, 60.0, 86_400.0, -10.0, -86_400.0)
NO_BOXES = Boxes.from_columns([], [])


class InvariantViolation(AssertionError):
    pass


class Scenario:
    """Applies random events to a monitor and an advisory, and checks each frame against a model of what is in force.

    The only allowance is the detection delay of a fault that begins in an uninterrupted stream without an alarm.
    """

    def __init__(self, seed: int, camera: Camera) -> None:
        self.rng = np.random.default_rng(seed)
        self.camera = camera
        self.monitor = camera.monitor
        camera.rate_hz = (6, 6, 15, 30)[seed % 4]
        camera.frame_index = 0
        self.monitor.latch = seed % 5 == 0
        self.frames_per_second = max(camera.rate_hz, 10)  # a slower camera's frame counts for 0.1 s
        self.events = []
        self.condition = "clean"
        self.clear_count = 0
        self.start()

    def run(self) -> None:
        if self.rng.random() < 0.7:  # most scenarios get a reference, without which fewer faults are detectable
            self.stream(3 * self.frames_per_second + 1)
        actions = (self.stream, self.change_condition, self.crash, self.skip_time, self.interrupt_input, self.start)
        event_count = self.rng.integers(1, MAX_EVENT_COUNT)
        for index in self.rng.choice(len(actions), event_count, p=(0.3, 0.35, 0.12, 0.12, 0.07, 0.04)):
            action, had_alarm = actions[index], self.monitor.get_status().is_alarm
            action()
            if had_alarm and action in (self.crash, self.skip_time, self.interrupt_input):
                self.check(self.monitor.get_status().is_alarm, "the alarm ended without a frame")
        self.stream(self.frames_per_second + 2)

    def start(self) -> None:
        self.events.append("start")
        self.monitor.restart()
        self.advisory = AdvisoryStateMachine(AdvisorySettings())
        self.has_reference = self.has_alarmed = self.has_result = False
        self.clean_frame_count = self.remaining_delay = 0
        if self.condition in RELATIVE_FAULTS:
            self.condition = "clean"

    def crash(self) -> None:
        self.events.append("crash")
        snapshot = self.monitor.export_snapshot()
        self.monitor.restart()
        assert self.monitor.restore_snapshot(snapshot) is None
        self.advisory = AdvisoryStateMachine(AdvisorySettings())
        self.has_result = False
        self.remaining_delay = -1

    def skip_time(self) -> None:
        gap_s = self.rng.choice(GAPS_S)
        if gap_s > 100 and not self.monitor.get_status().is_alarm:  # the reference expires
            if self.condition in RELATIVE_FAULTS:
                return
            self.has_reference = False
            self.clean_frame_count = 0
        self.events.append(f"gap of {gap_s} s")
        self.camera.stamp_s += gap_s
        self.remaining_delay = -1

    def interrupt_input(self) -> None:
        fault = list(InputFault)[self.rng.integers(len(InputFault))]
        self.events.append(fault.value)
        self.monitor.set_input_fault(fault, "from the node")
        self.check(self.monitor.get_status().out_of_calibration, "the flag is false during an input fault")
        self.has_alarmed |= self.has_result or fault is InputFault.MODEL_MISMATCH
        self.monitor.set_input_fault(fault, None)
        self.remaining_delay = -1

    def change_condition(self) -> None:
        faults = ABSOLUTE_FAULTS + (2 * RELATIVE_FAULTS if self.has_reference else ())
        self.condition = "clean" if self.rng.random() < 0.4 else self.rng.choice(faults)
        self.events.append(str(self.condition))
        if self.remaining_delay >= 0 and self.has_result:
            self.remaining_delay = self.frames_per_second + BUFFER_COUNT
        if self.rng.random() < 0.4:  # the condition changed during an outage
            (self.crash, self.skip_time)[self.rng.integers(2)]()
            self.stream()

    def stream(self, frame_count: int | None = None) -> None:
        frame_count = frame_count or int(self.rng.choice((1, 3, 12, 35, 70), p=(0.2, 0.2, 0.3, 0.2, 0.1)))
        self.events.append(f"{frame_count} frames")
        for _ in range(frame_count):
            reading = self.camera.send_frame(self.condition)
            cause = format_monitor_cause(reading.cause) if reading.out_of_calibration else None
            stamp_ns = round(self.camera.stamp_s * 1e9)
            is_clear = self.advisory.update(stamp_ns, SQUARE, NO_BOXES.corners, NO_BOXES, cause).state is (
                AdvisoryState.CLEAR
            )
            self.check_frame(reading, is_clear)

    def check_frame(self, reading, is_clear: bool) -> None:
        is_trusted = is_clear or not reading.out_of_calibration
        self.has_result = True
        self.clear_count += is_clear
        self.check(not (reading.warming_up and reading.health), "health is not 0 during the warm-up")
        if self.monitor.latch and self.has_alarmed:
            self.check(reading.is_alarm and not is_clear, "the latch was released")
        self.has_alarmed |= reading.is_alarm
        if self.condition == "clean":
            self.clean_frame_count += 1
            self.has_reference |= self.clean_frame_count > 3 * self.frames_per_second
        else:
            self.clean_frame_count = 0
            self.check(not is_trusted or self.remaining_delay > 0, f"healthy or clear under '{self.condition}'")
        # After an alarm, no fault may read healthy until the flag has been false.
        self.remaining_delay = (
            -1 if reading.is_alarm and self.condition != "clean" else max(self.remaining_delay - 1, 0)
        )

    def check(self, is_satisfied: bool, violation: str) -> None:
        if not is_satisfied:
            raise InvariantViolation(f"{violation}, at {self.camera.rate_hz} Hz after: {', '.join(self.events)}")


def run_scenarios() -> int:
    """Return the number of frames that read clear."""
    camera = Camera()
    clear_count = 0
    for seed in SEEDS:
        scenario = Scenario(seed, camera)
        scenario.run()
        clear_count += scenario.clear_count
    return clear_count


def test_monitor_never_reads_healthy_or_clear_under_fault():
    assert run_scenarios() > 300  # a flag that is always true would also be safe


@pytest.mark.parametrize(
    ("target", "name", "replacement"),
    [
        pytest.param(
            AlarmStateMachine, "_advance_warm_up", lambda self, _: setattr(self, "_is_warm", True), id="start"
        ),
        pytest.param(alarm_state, "MIN_GAP_S", np.inf, id="gap"),
        pytest.param(alarm_state, "MAX_REFERENCE_AGE_S", 5.0, id="reference after gap"),
        pytest.param(AlarmStateMachine, "restore_state", lambda *_: None, id="stored alarm"),
        pytest.param(HealthEstimator, "restore_state", lambda *_: None, id="stored reference"),
        pytest.param(AlarmStateMachine, "_latch_input_faults", lambda _: None, id="input fault latch"),
        pytest.param(
            "sysuq_ros.monitor.monitor",
            "ImageCheck",
            lambda duration_s, _: alarm_state.ImageCheck(duration_s, False),
            id="repeated images",
        ),
    ],
)
def test_scenarios_detect_broken_state_machine(monkeypatch, target, name, replacement):
    monkeypatch.setattr(*([f"{target}.{name}"] if isinstance(target, str) else [target, name]), replacement)
    with pytest.raises(InvariantViolation):
        run_scenarios()
