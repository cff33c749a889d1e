"""The state machine that decides `out_of_calibration`, for `Monitor` and so for the nodes.

The flag is false only on positive evidence:

- After a start, a reset, a gap or an input fault, it is true until the image checks have had the frames that they need.
  That is the warm-up. It is not an alarm, and does not latch.
- An alarm ends only after `clear_after` consecutive frames without a fault, and never during a warm-up. Elapsed time,
  a gap, a restored snapshot and a change of cause do not end it.
- With `latch`, an alarm of any cause lasts until `reset`.

Time is an argument: nothing here reads a clock.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from sysuq_ros.monitor.clock import NOMINAL_RATE_HZ, count_nominal_frames

WARM_UP_CAUSE = "warming up"
# In frames at NOMINAL_RATE_HZ. It does not grow with `frozen_after`, because a repeated image prolongs the warm-up.
WARM_UP_FRAME_COUNT = NOMINAL_RATE_HZ
MIN_GAP_S = 1.0
MIN_GAP_STEP_RATIO = 3  # to the previous step, so that a slow camera's frame period is not a gap
# Without an alarm, an older health reference is discarded: the vehicle may have been switched off and moved.
MAX_REFERENCE_AGE_S = 300.0
LOWEST_PRIORITY = 1000  # of an alarm that no rule raised, so that any rule's fault replaces its cause
TOLERANCE = 1e-6


class Fault(NamedTuple):
    """A rule's finding in one frame."""

    cause: str  # for people
    signal: str  # the name of the value that passed its limit
    onset: int  # the estimated index of its first frame
    has_hysteresis: bool = False  # the rule keeps reporting it until the input has been nominal for long enough
    invalidates_health: bool = False  # the input has no information about the scene


class InputFault(Enum):
    """A fault that a node finds between frames. Of several, the first is the cause. The value is the `signal`."""

    MODEL_MISMATCH = "model mismatch"
    STALE_INPUT = "stale input"
    INVALID_INPUT = "invalid input"
    MISSING_IMAGES = "missing images"


class ImageCheck(NamedTuple):
    """What one image adds to the warm-up."""

    duration_s: float  # from FrameClock
    is_repeat: bool  # of a recent image, as from a frozen camera


class AlarmStatus(NamedTuple):
    out_of_calibration: bool = False
    warming_up: bool = False  # the flag is true without an alarm
    cause: str | None = None
    signal: str | None = None
    onset: int | None = None
    is_latched: bool = False
    input_fault: InputFault | None = None  # the one that `cause` describes, while it is active
    is_health_valid: bool = False  # if not, health reads 0

    @property
    def is_alarm(self) -> bool:
        return self.out_of_calibration and not self.warming_up


NOMINAL_STATUS = AlarmStatus(is_health_valid=True)
WARM_UP_STATUS = AlarmStatus(True, True, WARM_UP_CAUSE)


@dataclass(frozen=True)
class StoredAlarm:
    cause: str
    signal: str
    priority: int
    is_latched: bool
    has_images: bool  # if so, it cannot end without them

    def __post_init__(self) -> None:
        if not (self.cause and self.signal):
            raise ValueError("cause and signal must not be empty")


@dataclass(frozen=True)
class AlarmState:
    """The part of the state machine that outlives its process."""

    alarm: StoredAlarm | None
    image_stamp_s: float | None  # of the last image, which dates the health reference


class GapDetector:
    """Finds a step in the stamps, forwards or backwards, that is far longer than the previous one."""

    def __init__(self, nominal_period_s: float) -> None:
        self.stamp_s: float | None = None
        self._step_s = nominal_period_s

    def update(self, stamp_s: float) -> bool:
        """Return whether there is a gap before `stamp_s`."""
        previous_stamp_s, self.stamp_s = self.stamp_s, stamp_s
        if previous_stamp_s is None:
            return False
        previous_step_s, self._step_s = self._step_s, abs(stamp_s - previous_stamp_s)
        # The tolerance makes stamps since 1970 and stamps from zero agree.
        return self._step_s - 1e-4 > MIN_GAP_S and self._step_s - 1e-4 > MIN_GAP_STEP_RATIO * previous_step_s


class AlarmStateMachine:
    """Turns each frame's faults, and the input faults between frames, into an `AlarmStatus`.

    Args:
        clear_after: Consecutive frames without a fault that end an alarm.
        latch: Keep an alarm until `reset`.
        nominal_period_s: The frame period to assume before the second stamp.
        min_warm_up_s: The total duration of images that the health check needs.
        requires_images: After a gap, wait for images if there were any before it.
    """

    _is_warm: bool  # the image checks have had their frames

    def __init__(
        self, clear_after: int, latch: bool, nominal_period_s: float, min_warm_up_s: float, requires_images: bool
    ) -> None:
        self.latch = latch
        self.has_warm_up = True
        self.revision = 0  # changes with the stored alarm
        self._clear_after = clear_after
        self._nominal_period_s = nominal_period_s
        self._min_warm_up_s = min_warm_up_s
        self._requires_images = requires_images
        self.restart()

    def restart(self) -> None:
        """Return to the initial state."""
        self.frame_count = 0
        self._input_faults: dict[InputFault, Fault] = {}
        self.reset()

    def reset(self) -> None:
        """End the alarm and its latch, and start a warm-up. Active input faults stay active."""
        self._alarm: Fault | None = None
        self._priority = LOWEST_PRIORITY  # of the rule that names the alarm; 0 is the highest
        self._is_latched = False
        self._hold_frame_count = 0  # for which the alarm outlasts the last fault
        self._cause_hold_frame_count = 0  # the same, for the fault that names it
        self._has_result = False  # a frame has been read without an input fault
        self._has_images = False
        self._has_unusable_frame = False
        self._frame_gaps = GapDetector(self._nominal_period_s)
        self._image_gaps = GapDetector(self._nominal_period_s)
        self.revision += 1
        self._start_warm_up()
        self._latch_input_faults()

    def update(self, stamp_s: float | None, image: ImageCheck | None, faults: Sequence[Fault | None]) -> AlarmStatus:
        """Take one frame, and return the status after it. `faults` has each rule's finding, by priority.

        Frames without stamps are independent samples, and frames without images have no image checks. A stream
        that never has a stamp, or never has an image, has no warm-up.
        """
        if stamp_s is not None:
            is_after_gap = self._frame_gaps.update(stamp_s)
            if (image is not None and self._image_gaps.update(stamp_s)) or is_after_gap:
                self._start_warm_up()
        if image is not None:
            self._has_images = True
            if not self._is_warm:
                self._advance_warm_up(image)
        is_video = self.has_warm_up and self._frame_gaps.stamp_s is not None
        self._is_waiting = is_video and self._has_images and not self._is_warm
        self.frame_count += 1

        if not self._input_faults:
            self._has_result = True
            if self._alarm and not self._is_latched:
                self._advance_recovery()
        self._has_unusable_frame = False
        if any(faults):
            for priority, fault in enumerate(faults):
                if fault:
                    self._has_unusable_frame |= fault.invalidates_health
                    self._raise_alarm(fault, priority)
        return self.get_status()

    def set_input_fault(self, input_fault: InputFault, cause: str | None) -> None:
        """Start `input_fault` or change its `cause`. With None, end it and start a warm-up."""
        active_fault = self._input_faults.get(input_fault)
        if cause is not None:
            onset = active_fault.onset if active_fault else self.frame_count
            self._input_faults[input_fault] = Fault(cause or input_fault.value, input_fault.value, onset)
            self._latch_input_faults()
        elif active_fault:
            del self._input_faults[input_fault]
            self._start_warm_up()

    def raise_unknown_alarm(self, cause: str, signal: str) -> None:
        """Raise an alarm for a state that is lost, and that may have been an alarm."""
        self._raise_alarm(Fault(cause, signal, self.frame_count), LOWEST_PRIORITY)

    def get_status(self) -> AlarmStatus:
        if self._input_faults:
            return self._get_input_fault_status()
        if alarm := self._alarm:
            is_health_valid = not (self._is_waiting or self._has_unusable_frame)
            return AlarmStatus(True, False, *alarm[:3], self._is_latched, None, is_health_valid)
        return WARM_UP_STATUS if self._is_waiting else NOMINAL_STATUS

    def is_reference_expired(self, stamp_s: float | None) -> bool:
        """Return whether the health reference is too old for an image at `stamp_s`. An alarm's never is."""
        if stamp_s is None or self._image_gaps.stamp_s is None or self._alarm:
            return False
        return stamp_s - self._image_gaps.stamp_s > MAX_REFERENCE_AGE_S

    def export_state(self) -> AlarmState:
        """Return the state to store. Input faults that have not latched are omitted: a new process finds its own."""
        alarm, stamp_s = self._alarm, self._image_gaps.stamp_s
        return AlarmState(
            alarm and StoredAlarm(alarm.cause, alarm.signal, self._priority, self._is_latched, self._has_images),
            None if stamp_s is None else float(stamp_s),
        )

    def restore_state(self, state: AlarmState) -> None:
        """Continue from `state`, as after a gap. Call `reset` first."""
        self._image_gaps.stamp_s = state.image_stamp_s
        if stored := state.alarm:
            self._raise_alarm(Fault(stored.cause, stored.signal, self.frame_count), stored.priority)
            self._is_latched |= stored.is_latched
            self._has_images = stored.has_images

    def _start_warm_up(self) -> None:
        self._is_waiting = True  # for a first frame, or for the image checks
        self._is_warm = False
        self._warm_up_frame_count = 0.0
        self._warm_up_s = 0.0
        if self._alarm:  # the frames without a fault must be consecutive
            self._hold_frame_count = self._clear_after
        elif not self._requires_images:  # an optional camera may be gone for good
            self._has_images = False

    def _advance_warm_up(self, image: ImageCheck) -> None:
        self._warm_up_frame_count += count_nominal_frames(image.duration_s)
        self._warm_up_s += image.duration_s
        self._is_warm = (
            self._warm_up_frame_count > WARM_UP_FRAME_COUNT - TOLERANCE
            and self._warm_up_s > self._min_warm_up_s - TOLERANCE
            and not image.is_repeat  # a camera that cycles through buffers is flagged later than one that has stopped
        )

    def _advance_recovery(self) -> None:
        self._hold_frame_count -= 1
        self._cause_hold_frame_count -= 1
        if self._hold_frame_count < 0 and not self._is_waiting:
            self._alarm = None
            self.revision += 1

    def _raise_alarm(self, fault: Fault, priority: int) -> None:
        """Start or prolong the alarm. Its cause is the fault of highest priority that would still keep it active."""
        if self._alarm is None or priority < self._priority or self._cause_hold_frame_count < 0:
            self._alarm = fault
            self._priority = priority
            self.revision += 1
        if self.latch and not self._is_latched:
            self._is_latched = True
            self.revision += 1
        hold_frame_count = 1 if fault.has_hysteresis else self._clear_after
        self._hold_frame_count = max(self._hold_frame_count, hold_frame_count)
        if priority == self._priority:
            self._cause_hold_frame_count = hold_frame_count

    def _is_alarming(self, input_fault: InputFault) -> bool:
        """Return whether `input_fault` is an alarm. Before the first result, its sources may still be starting."""
        return self._has_result or input_fault is InputFault.MODEL_MISMATCH

    def _latch_input_faults(self) -> None:
        for input_fault, fault in self._input_faults.items():
            if self.latch and self._is_alarming(input_fault):
                self._raise_alarm(fault, LOWEST_PRIORITY)

    def _get_input_fault_status(self) -> AlarmStatus:
        input_fault = next(candidate for candidate in InputFault if candidate in self._input_faults)
        fault = self._input_faults[input_fault]
        if self._is_alarming(input_fault):
            return AlarmStatus(True, False, *fault[:3], self._is_latched, input_fault)
        if self._alarm:  # restored from a snapshot, and more informative than a source that is still starting
            return AlarmStatus(True, False, *self._alarm[:3], self._is_latched)
        return AlarmStatus(True, True, fault.cause, input_fault=input_fault)
