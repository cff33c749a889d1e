"""Sort a topic's messages by stamp, and match the stamps of two topics."""

from typing import NamedTuple

import numpy as np

from sysuq_ros.core.arrays import BoolArray, IntArray
from sysuq_ros.core.errors import InputError
from sysuq_ros.messages.cdr import NS_PER_SECOND

MAX_REORDERING_NS = NS_PER_SECOND  # a larger backward step is a loop or a restart
MAX_SIMULATION_START_NS = 10 * NS_PER_SECOND  # the largest second stamp for which a first stamp of 0 is valid
MAX_OUTLIER_RUN_LENGTH = 10  # messages; a longer excursion is another pass
MAX_STAMP_S = 9e9  # int64 nanoseconds overflow just above this
TOLERANCE_PERIOD_FRACTION = 0.25
MAX_TOLERANCE_NS = NS_PER_SECOND // 20


class StampOrder(NamedTuple):
    stamps_ns: IntArray  # the valid stamps, strictly ascending
    sorted_indices: IntArray  # each message's index in `stamps_ns`, or -1 if it is dropped
    warnings: list[str]


def sort_stamps(stamps_ns: IntArray, topic: str, replay: int) -> StampOrder:
    """Sort the stamps of pass number `replay`, and drop unset and duplicate ones."""
    warnings = []
    valid_indices = np.flatnonzero(stamps_ns != 0)
    if len(valid_indices) == 0 and len(stamps_ns) > 1:
        raise InputError(f"every header.stamp on {topic} is zero: stamp each message with its image's time")
    # A simulation clock starts at zero. Anywhere else, zero means that the stamp was not set.
    starts_at_zero = len(stamps_ns) > 0 and stamps_ns[0] == 0
    if starts_at_zero and (len(valid_indices) == 0 or stamps_ns[valid_indices[0]] <= MAX_SIMULATION_START_NS):
        valid_indices = np.append(0, valid_indices)
    if unstamped_count := len(stamps_ns) - len(valid_indices):
        warnings.append(f"{unstamped_count} messages on {topic} have no stamp and were dropped")

    if (is_outlier := _find_outlier_stamps(stamps_ns[valid_indices])).any():
        warnings.append(
            f"{is_outlier.sum()} messages on {topic} are stamped far from their neighbours and were dropped"
        )
        valid_indices = valid_indices[~is_outlier]

    steps_ns = np.diff(stamps_ns[valid_indices], prepend=stamps_ns[valid_indices[:1]])
    pass_numbers = np.cumsum(steps_ns < -MAX_REORDERING_NS) + 1
    if len(valid_indices) and replay > pass_numbers[-1]:
        raise InputError(f"{topic} has {pass_numbers[-1]} passes, not {replay}: lower `replay=`")
    if other_pass_count := int((pass_numbers != replay).sum()):
        warnings.append(
            f"time jumps back on {topic}: pass {replay} of {pass_numbers[-1]} was used and {other_pass_count} "
            "messages were dropped (`replay=` selects another pass)"
        )
    valid_indices = valid_indices[pass_numbers == replay]

    unique_stamps_ns, first_occurrences = np.unique(stamps_ns[valid_indices], return_index=True)
    duplicate_count = len(valid_indices) - len(unique_stamps_ns)
    if duplicate_count > max(len(valid_indices) / 3, 1):
        raise InputError(
            f"{duplicate_count} of {len(valid_indices)} messages on {topic} have a duplicate stamp: "
            "record one message per frame"
        )
    if duplicate_count:
        warnings.append(f"{duplicate_count} messages on {topic} have a duplicate stamp and were dropped")
    sorted_indices = np.full(len(stamps_ns), -1)
    sorted_indices[valid_indices[first_occurrences]] = np.arange(len(unique_stamps_ns))
    return StampOrder(unique_stamps_ns, sorted_indices, warnings)


def _find_outlier_stamps(stamps_ns: IntArray) -> BoolArray:
    """Return the mask of short runs of `stamps_ns` that jump ahead or back, after which the earlier time resumes.

    In a loop or a restart, time does not resume.
    """
    is_outlier = np.zeros(len(stamps_ns), bool)
    steps_ns = np.diff(stamps_ns)
    for index in (np.flatnonzero(steps_ns < -MAX_REORDERING_NS) + 1).tolist():
        lengths = range(1, MAX_OUTLIER_RUN_LENGTH + 1)
        # Each run ends just before the backward jump, or starts with it.
        for start, stop in (run for length in lengths for run in ((index - length, index), (index, index + length))):
            if start < 0 or stop >= len(stamps_ns):
                continue
            if start == 0:
                is_excursion = stop == 1  # a pass of one message
            else:
                jump_ns = steps_ns[start - 1] if stop == index else steps_ns[stop - 1]
                is_excursion = stamps_ns[stop] - stamps_ns[start - 1] > 0 and jump_ns > MAX_REORDERING_NS
            if is_excursion:
                is_outlier[start:stop] = True
                break
    return is_outlier


def compute_tolerance_ns(*stamp_arrays: IntArray) -> float:
    """Return the largest difference between two stamps of one frame: a fraction of the shortest median period."""
    periods_ns = [float(np.median(np.diff(stamps_ns))) for stamps_ns in stamp_arrays if len(stamps_ns) > 1]
    return min([MAX_TOLERANCE_NS, *(TOLERANCE_PERIOD_FRACTION * period_ns for period_ns in periods_ns)])


def match_stamps(stamps_ns: IntArray, frame_stamps_ns: IntArray) -> IntArray:
    """Return the index of the nearest frame for each stamp, or -1 if none is within the tolerance.

    The matching is one-to-one: of several stamps with the same nearest frame, only the closest gets it.
    """
    if len(frame_stamps_ns) == 0:
        return np.full(len(stamps_ns), -1)
    right = np.searchsorted(frame_stamps_ns, stamps_ns).clip(0, len(frame_stamps_ns) - 1)
    left = (right - 1).clip(0)
    is_left_nearer = np.abs(frame_stamps_ns[left] - stamps_ns) <= np.abs(frame_stamps_ns[right] - stamps_ns)
    frame_indices = np.where(is_left_nearer, left, right)
    distances_ns = np.abs(frame_stamps_ns[frame_indices] - stamps_ns)
    order = np.argsort(distances_ns, kind="stable")
    is_closest = np.zeros(len(stamps_ns), bool)
    is_closest[order[np.unique(frame_indices[order], return_index=True)[1]]] = True
    return np.where(is_closest & (distances_ns <= compute_tolerance_ns(stamps_ns, frame_stamps_ns)), frame_indices, -1)
