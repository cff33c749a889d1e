"""Checks of a message's publisher, frame id, age and order. They need no ROS, and take the time as an argument."""

from collections.abc import Hashable
from math import inf
from typing import NamedTuple

from sysuq_ros.core.errors import InputError
from sysuq_ros.messages.cdr import NS_PER_SECOND

MIN_CLOCK_RESET_NS = NS_PER_SECOND  # a larger backward step may be a looping bag or a reset clock


class MessageMetadata(NamedTuple):
    stamp_ns: int
    frame_id: str
    publisher_ids: tuple[Hashable, ...] = ()  # all of the topic's publishers, where ROS does not identify the sender


class MessageValidator:
    """Accepts only a sequence of messages that one live camera could have produced."""

    def __init__(self, timeout_s: float, check_age: bool) -> None:
        self._timeout_s = timeout_s
        self._check_age = check_age
        self._publisher_ids = _ExpiringSet(timeout_s)
        self._frame_ids = _ExpiringSet(timeout_s)
        self._latest_stamp_ns = -inf
        self._reset_stamp_ns: int | None = None

    def validate(self, metadata: MessageMetadata, clock_time_ns: int, steady_time_s: float) -> None:
        """Raise InputError if the message is to be rejected. `clock_time_ns` is the time of the node's ROS clock."""
        publisher_ids = self._publisher_ids.update(metadata.publisher_ids, steady_time_s)
        frame_ids = self._frame_ids.update((metadata.frame_id,), steady_time_s)
        if len(publisher_ids) > 1:
            raise InputError("the topic has more than one publisher: give each source its own topic or namespace")
        if len(frame_ids) > 1:
            raise InputError(
                f"header.frame_id alternates between '{frame_ids[0]}' and '{frame_ids[1]}': "
                "give each camera its own topic"
            )
        if self._check_age:
            self._validate_age(metadata.stamp_ns, clock_time_ns)
        self._validate_order(metadata.stamp_ns)

    def _validate_age(self, stamp_ns: int, clock_time_ns: int) -> None:
        age_s = (clock_time_ns - stamp_ns) / NS_PER_SECOND
        if abs(age_s) <= self._timeout_s:
            return
        if stamp_ns == 0:
            raise InputError("header.stamp is 0, so the message has no stamp: set it to the image's capture time")
        raise InputError(
            f"header.stamp is {abs(age_s):.1f} s {'old' if age_s > 0 else 'in the future'}, and `timeout` is "
            f"{self._timeout_s:g} s: raise it for a slow pipeline, or set check_age:=false for another clock"
        )

    def _validate_order(self, stamp_ns: int) -> None:
        """Accept a large backward step as a clock reset once the next message continues from it."""
        reset_stamp_ns, self._reset_stamp_ns = self._reset_stamp_ns, None
        confirms_reset = reset_stamp_ns is not None and 0 < stamp_ns - reset_stamp_ns <= self._timeout_s * NS_PER_SECOND
        if stamp_ns > self._latest_stamp_ns or confirms_reset:
            self._latest_stamp_ns = stamp_ns
            return
        stamp_text = f"header.stamp {stamp_ns / NS_PER_SECOND:.3f} s"
        if stamp_ns == self._latest_stamp_ns:
            raise InputError(f"{stamp_text} repeats the previous stamp: check that the publisher is not stuck")
        if self._latest_stamp_ns - stamp_ns > MIN_CLOCK_RESET_NS:
            self._reset_stamp_ns = stamp_ns
        raise InputError(
            f"{stamp_text} is older than the previous stamp {self._latest_stamp_ns / NS_PER_SECOND:.3f} s: "
            "publish messages in timestamp order"
        )


class _ExpiringSet:
    """The distinct values that were added in the last `lifetime_s` seconds."""

    def __init__(self, lifetime_s: float) -> None:
        self._lifetime_s = lifetime_s
        self._added_at: dict[Hashable, float] = {}

    def update(self, values: tuple[Hashable, ...], steady_time_s: float) -> list[Hashable]:
        """Add `values`, and return all that have not expired."""
        self._added_at = {
            value: added_at
            for value, added_at in self._added_at.items()
            if steady_time_s - added_at <= self._lifetime_s
        }
        self._added_at |= dict.fromkeys(values, steady_time_s)
        return list(self._added_at)
