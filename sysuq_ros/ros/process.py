"""What the nodes of one process share: the topic bus, the watchdog and two threads.

The executor's thread runs every callback, and is the only one that destroys rclpy entities, since rclpy does not lock
them against a spinning executor. The loader thread imports modules and configures nodes, so that the flags and the
lifecycle services stay live meanwhile.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, TypeVar

from sysuq_ros.ros.parameter_check import ParameterSources
from sysuq_ros.ros.topics import TopicBus
from sysuq_ros.ros.watchdog import DEFAULT_HANG_TIMEOUT_S, Watchdog

if TYPE_CHECKING:
    from sysuq_ros.ros.lifecycle import ManagedNode

ResultT = TypeVar("ResultT")

SPIN_TIMEOUT_S = 0.1


class ProcessContext:
    """Without an `executor`, as in tests, every call runs in the calling thread."""

    def __init__(self, executor: Any = None, parameter_sources: ParameterSources | None = None) -> None:
        self.executor = executor
        self.parameter_sources = parameter_sources or ParameterSources()
        self.nodes: list[ManagedNode] = []  # in the order of data flow
        self.bus = TopicBus(self.call_soon)
        self.watchdog = Watchdog()
        self.is_loading = False
        self._executor_section = self.watchdog.create_section("a callback", "hang_timeout", DEFAULT_HANG_TIMEOUT_S)
        self._executor_thread = threading.current_thread()
        self._hang_timeout_by_node: dict[str, float] = {}
        self._error: BaseException | None = None
        self._threads: list[threading.Thread] = []
        self._loader_tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        if executor:
            self.start_thread(self._run_loader_tasks, "loader")

    def spin_once(self) -> None:
        """Run one callback, and raise the error that another thread passed to `abort`."""
        with self._executor_section:
            self.executor.spin_once(timeout_sec=SPIN_TIMEOUT_S)
        if self._error:
            raise self._error

    def abort(self, error: BaseException) -> None:
        """End the process with `error`. Any thread can call it."""
        self._error = self._error or error

    def set_hang_timeout(self, node_name: str, timeout_s: float) -> None:
        """Give the executor's callbacks the longest timeout of any node."""
        self._hang_timeout_by_node[node_name] = timeout_s
        self._executor_section.timeout_s = max(self._hang_timeout_by_node.values())

    def call_soon(self, function: Callable[[], None]) -> None:
        """Run `function` in the executor's thread, without waiting for it."""
        if self.executor:
            self.executor.create_task(function)
        else:
            function()

    def call_in_executor(self, function: Callable[[], ResultT]) -> ResultT:
        """Run `function` in the executor's thread, and return its result."""
        if threading.current_thread() is self._executor_thread:
            return function()
        future: Future[ResultT] = Future()

        def run_function() -> None:
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)

        self.call_soon(run_function)
        return future.result()

    def call_in_loader(self, function: Callable[[], None]) -> None:
        """Queue `function` for the loader thread. An exception in it ends the process."""
        if self.executor:
            self._loader_tasks.put(function)
        else:
            function()

    def start_thread(self, target: Callable[[], None], name: str) -> None:
        thread = threading.Thread(target=target, name=name, daemon=True)
        thread.start()
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    def stop_loader(self) -> None:
        self._loader_tasks.put(None)

    def join_threads(self, timeout_s: float) -> None:
        """Wait up to `timeout_s` for all threads. Stop the loader and shut the nodes down first."""
        deadline = time.monotonic() + timeout_s
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _run_loader_tasks(self) -> None:
        while task := self._loader_tasks.get():
            self.is_loading = True
            try:
                task()
            except BaseException as error:
                self.abort(error)
            self.is_loading = False
