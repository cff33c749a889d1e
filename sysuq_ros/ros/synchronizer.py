"""Joins the parts of a frame, which arrive on separate topics, by their stamp. It needs neither ROS nor a clock."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

FrameT = TypeVar("FrameT")
PartT = TypeVar("PartT")

MAX_BUFFER_LENGTH = 4096  # in a lossless replay, one topic can be far ahead of another


class StampBuffer(Generic[PartT]):
    """The most recent messages of one topic, by stamp."""

    def __init__(self, clears_on_rewind: bool = True, max_length: int = MAX_BUFFER_LENGTH) -> None:
        """With `clears_on_rewind`, a stamp earlier than the newest one counts as a clock reset, and empties it."""
        self._clears_on_rewind = clears_on_rewind
        self._max_length = max_length
        self._parts: dict[int, PartT] = {}  # in order of arrival

    def __contains__(self, stamp_ns: int) -> bool:
        return stamp_ns in self._parts

    def add(self, stamp_ns: int, part: PartT) -> None:
        if self._clears_on_rewind and self.has_reached(stamp_ns + 1):
            self._parts.clear()
        self._parts.pop(stamp_ns, None)
        self._parts[stamp_ns] = part
        if len(self._parts) > self._max_length:
            del self._parts[next(iter(self._parts))]

    def get(self, stamp_ns: int) -> PartT | None:
        return self._parts.get(stamp_ns)

    def pop(self, stamp_ns: int) -> PartT | None:
        return self._parts.pop(stamp_ns, None)

    def get_latest(self, max_stamp_ns: int) -> PartT | None:
        """Return the newest part whose stamp is at most `max_stamp_ns`."""
        return next((part for stamp_ns, part in reversed(self._parts.items()) if stamp_ns <= max_stamp_ns), None)

    def has_reached(self, stamp_ns: int) -> bool:
        """Return whether the newest stamp is at least `stamp_ns`, so that no earlier part can still arrive."""
        return bool(self._parts) and next(reversed(self._parts)) >= stamp_ns

    def clear(self) -> None:
        self._parts.clear()


class FrameSynchronizer(Generic[FrameT]):
    """Holds each frame until its other parts are in their buffers or `timeout_s` has passed, and keeps their order.

    Args:
        timeout_s: The longest wait of a frame.
        is_incomplete: Tells whether a frame should still wait for a part.
    """

    def __init__(self, timeout_s: float, is_incomplete: Callable[[FrameT], bool]) -> None:
        self._timeout_s = timeout_s
        self._is_incomplete = is_incomplete
        self._pending = deque[tuple[float, FrameT]]()  # with the time of arrival
        self._buffers: list[StampBuffer[Any]] = []

    @property
    def has_frames(self) -> bool:
        return bool(self._pending)

    @property
    def newest_frame(self) -> FrameT:
        """The pending frame that arrived last."""
        return self._pending[-1][1]

    def create_buffer(self, clears_on_rewind: bool = True) -> StampBuffer[Any]:
        """Return a buffer for the parts of one topic, which `clear` also empties."""
        self._buffers.append(StampBuffer(clears_on_rewind))
        return self._buffers[-1]

    def add_frame(self, frame: FrameT, arrived_at: float) -> None:
        self._pending.append((arrived_at, frame))

    def pop_ready_frames(self, now: float) -> Iterator[FrameT]:
        """Remove and yield each frame that is complete or has timed out at `now`, up to the first that is neither."""
        while self._pending:
            arrived_at, frame = self._pending[0]
            if now - arrived_at < self._timeout_s and self._is_incomplete(frame):
                return
            self._pending.popleft()
            yield frame

    def clear(self) -> None:
        """Discard all pending frames and buffered parts."""
        self._pending.clear()
        for buffer in self._buffers:
            buffer.clear()
