"""The duration that each frame counts for in the checks that average over time, and the frames that get a map."""

from collections.abc import Iterable

from sysuq_ros.core.provenance import Provenance

MIN_DURATION_S = 0.001
MAX_DURATION_S = 0.1  # a slower camera still needs several frames per decision, so it counts as 10 Hz
NOMINAL_RATE_HZ = 30  # the unit of frame limits, and the rate of a calibration that states none
# The least time between two maps. None of these is a multiple of a common frame period, so rounding cannot decide.
MAP_PERIOD_S = 0.1555  # every frame at 6 Hz, and every second one at 10 Hz
FAST_MAP_PERIOD_S = 0.2555  # every eighth frame at 30 Hz, where the detector leaves the least CPU time
MAX_FAST_FRAME_PERIOD_S = 0.0455


def count_nominal_frames(duration_s: float) -> float:
    """Return how many frames at NOMINAL_RATE_HZ one frame counts for, so that a slower camera waits no longer."""
    return max(duration_s * NOMINAL_RATE_HZ, 1.0)


class FrameClock:
    def __init__(self, provenance: Provenance) -> None:
        self.nominal_period_s = 1 / (provenance.frame_rate or NOMINAL_RATE_HZ)
        self._previous_stamp_s: float | None = None

    def advance(self, stamp_s: float | None) -> float:
        """Return the frame's duration in seconds. Unless `stamp_s` is after the last, it is the nominal period."""
        previous_s, self._previous_stamp_s = self._previous_stamp_s, stamp_s
        period_s = self.nominal_period_s
        if stamp_s is not None and previous_s is not None and stamp_s > previous_s:
            period_s = stamp_s - previous_s
        # Rounded, so that stamps since 1970 and stamps from zero give the same readings.
        return MAX_DURATION_S if period_s >= MAX_DURATION_S else max(int(period_s * 1e4 + 0.5) / 1e4, MIN_DURATION_S)


class MapSchedule:
    """Selects the frames on which the backbone runs. It depends only on stamps, so a replay selects the same ones."""

    def __init__(self) -> None:
        self._update_stamp_s: float | None = None
        self._previous_stamp_s: float | None = None

    def is_due(self, stamp_s: float | None) -> bool:
        """Return whether the frame at `stamp_s` needs a map. It always does unless its stamp has advanced."""
        if stamp_s is None or self._update_stamp_s is None or self._previous_stamp_s is None:
            return True
        step_s = stamp_s - self._previous_stamp_s
        period_s = FAST_MAP_PERIOD_S if step_s < MAX_FAST_FRAME_PERIOD_S else MAP_PERIOD_S
        return step_s <= 0 or stamp_s - self._update_stamp_s >= period_s

    def advance(self, stamp_s: float | None, has_map: bool) -> None:
        self._previous_stamp_s = stamp_s
        if has_map:
            self._update_stamp_s = stamp_s


def select_map_frames(times_s: Iterable[float]) -> list[bool]:
    """Return whether each frame gets a map, if all have an image."""
    schedule = MapSchedule()
    mask = []
    for time_s in times_s:
        mask.append(schedule.is_due(time_s))
        schedule.advance(time_s, mask[-1])
    return mask
