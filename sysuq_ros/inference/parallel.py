"""Parallel maps with bounded read-ahead, and the division of the cores among their threads."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from heapq import heappop, heappush
from pathlib import Path
from queue import SimpleQueue
from typing import Generic, TypeVar

from sysuq_ros.core.progress import AdvanceCallback

Item = TypeVar("Item")
Result = TypeVar("Result")

MEMORY_PER_WORKER_BYTES = 1 << 30  # each worker holds a network's activations
MIN_WORKER_LIMIT = 4
CONTAINER_MEMORY_LIMIT_PATH = Path("/sys/fs/cgroup/memory.max")


def _get_worker_limit() -> int:
    """Return the number of workers that fit in the memory of the machine, or of the container."""
    memory_bytes = 0
    with suppress(AttributeError, OSError, ValueError):  # the file is absent, or holds "max"
        memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        memory_bytes = min(memory_bytes, int(CONTAINER_MEMORY_LIMIT_PATH.read_text()))
    return max(memory_bytes // MEMORY_PER_WORKER_BYTES, MIN_WORKER_LIMIT)


CPU_COUNT = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
WORKER_COUNT = min(CPU_COUNT, _get_worker_limit())  # one frame per core is faster than one frame on all cores
THREADS_PER_WORKER = CPU_COUNT // WORKER_COUNT
MAX_PENDING_ITEMS = 2 * WORKER_COUNT


def map_in_parallel(
    function: Callable[[Item], Result], items: Iterable[Item], advance: AdvanceCallback = lambda: None
) -> Iterator[Result]:
    """Yield `function(item)` for each of `items` in order, and call `advance` after each.

    Unlike `Executor.map`, it reads only MAX_PENDING_ITEMS ahead, so decoded images do not accumulate in memory.
    """
    pending: deque[Future[Result]] = deque()
    pool = ThreadPoolExecutor(WORKER_COUNT)
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > MAX_PENDING_ITEMS:
                yield pending.popleft().result()
                advance()
        while pending:
            yield pending.popleft().result()
            advance()
    finally:
        pool.shutdown(cancel_futures=True)


TaskStream = Generator[Callable[[], Result], None, None]  # advancing it may be slow, as decoding a video is


def run_task_streams(streams: Sequence[TaskStream[Result]]) -> Generator[tuple[int, Result | None], None, None]:
    """Run the tasks of `streams` on every core, and yield each result with its stream's index.

    Each stream's results are in order and end with None. A worker advances the first stream that no other worker is
    advancing, so only as many streams are open as it takes to keep the workers busy. The exception that is raised is
    the one that running the streams one after another would raise, and all earlier streams finish before it.
    """
    scheduler = _Scheduler(streams)
    next_positions = [0] * len(streams)
    reorder_buffer: dict[tuple[int, int], _Outcome[Result]] = {}
    errors: dict[int, BaseException] = {}
    outcomes: SimpleQueue[_Outcome[Result] | None] = SimpleQueue()
    pool = ThreadPoolExecutor(WORKER_COUNT)

    def submit_task() -> None:
        pool.submit(lambda: outcomes.put(scheduler.run_next_task()))

    try:
        for _ in range(MAX_PENDING_ITEMS):
            submit_task()
        running_count = MAX_PENDING_ITEMS
        while running_count:
            running_count -= 1
            if (outcome := outcomes.get()) is None:
                continue
            index = outcome.stream_index
            reorder_buffer[index, outcome.position] = outcome
            while ready := reorder_buffer.pop((index, next_positions[index]), None):
                submit_task()  # one for each consumed outcome, which bounds the buffer and the read-ahead
                running_count += 1
                if ready.error:
                    errors[index] = ready.error
                else:
                    next_positions[index] += 1
                    yield index, ready.result
        if errors:
            raise errors[min(errors)]
    finally:
        scheduler.cancel_from(0)
        pool.shutdown()
        for stream in streams:
            stream.close()


@dataclass(frozen=True)
class _Outcome(Generic[Result]):
    stream_index: int
    position: int
    result: Result | None
    error: BaseException | None = None


class _Scheduler(Generic[Result]):
    def __init__(self, streams: Sequence[TaskStream[Result]]) -> None:
        self._streams = streams
        self._condition = threading.Condition()
        self._idle_streams = [(index, 0) for index in range(len(streams))]  # a heap, with each stream's next position
        self._busy_count = 0
        self._first_cancelled_index = len(streams)

    def run_next_task(self) -> _Outcome[Result] | None:
        """Advance the first idle stream and run its task. Return None if every stream has ended."""
        if not (claim := self._claim_stream()):
            return None
        index, position = claim
        task = None
        try:
            try:
                task = next(self._streams[index], None)
            finally:
                self._release_stream((index, position + 1) if task else None)
            return _Outcome(index, position, task() if task else None)
        except BaseException as error:
            self.cancel_from(index)
            return _Outcome(index, position, None, error)

    def cancel_from(self, stream_index: int) -> None:
        with self._condition:
            self._first_cancelled_index = min(self._first_cancelled_index, stream_index)

    def _claim_stream(self) -> tuple[int, int] | None:
        """Wait for an idle stream and return its index and position, or None once no stream can become idle."""
        with self._condition:
            while not (self._idle_streams and self._idle_streams[0][0] < self._first_cancelled_index):
                if not self._busy_count:
                    self._condition.notify_all()
                    return None
                self._condition.wait()
            self._busy_count += 1
            return heappop(self._idle_streams)

    def _release_stream(self, next_claim: tuple[int, int] | None) -> None:
        with self._condition:
            self._busy_count -= 1
            if next_claim:
                heappush(self._idle_streams, next_claim)
            self._condition.notify()
