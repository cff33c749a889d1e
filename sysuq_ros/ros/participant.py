"""DDS participants that do receive: the check of a new one, and a standby for a link that is dead all the same.

A Fast DDS participant can be matched with its publishers and never receive anything. For about 20 s after a process
is killed, publishers still send to its shared-memory port, and create and remove that port's file for each fragment.
A restarted process gets the same port number. If it creates the file at the same moment, a publisher removes it, and
the process listens for good on memory that no publisher can open.
"""

import os
import re
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import rclpy
from rclpy.executors import SingleThreadedExecutor
from rclpy.qos import QoSProfile
from rclpy.signals import SignalHandlerOptions
from rclpy.subscription import Subscription

HAS_MESSAGE_INFO = hasattr(Subscription, "CallbackType")  # on Humble, a callback gets only the message
SPIN_TIMEOUT_S = 0.1
CLOSE_TIMEOUT_S = 2.0
MAX_OPEN_ATTEMPT_COUNT = 5
PORT_LOCK_PATTERN = re.compile(r"(/dev/shm/fast\w+_port\d+)_el")  # held by the participant that listens on the port

MessageInfo = Mapping[str, Any]
RawCallback = Callable[[bytes, MessageInfo], None]


def find_unlinked_ports() -> set[str]:
    """Return the shared-memory ports on which this process listens, but whose file was removed. It needs Linux."""
    try:
        descriptors = list(Path("/proc/self/fd").iterdir())
        mappings = Path("/proc/self/maps").read_text(errors="replace")
    except OSError:
        return set()
    ports = set()
    for descriptor in descriptors:
        with suppress(OSError):  # it was closed meanwhile
            if match := PORT_LOCK_PATTERN.match(str(descriptor.readlink())):
                ports.add(match[1])
    return {port for port in ports if f"{port} (deleted)" in mappings and f"{port}\n" not in mappings}


def open_participant(node_name: str, context: Any = None) -> Any:
    """Return a hidden node on a participant whose port is intact. It must be the first node of `context`.

    The participant is created with the first node, and destroyed with the last.
    """
    known_ports = find_unlinked_ports()
    attempt_count = 0
    while True:
        node = rclpy.create_node(
            f"_sysuq_{node_name}_{os.getpid()}",
            context=context,
            use_global_arguments=False,
            enable_rosout=False,
            start_parameter_services=False,
        )
        attempt_count += 1
        if attempt_count == MAX_OPEN_ATTEMPT_COUNT or find_unlinked_ports() <= known_ports:
            return node
        node.destroy_node()
        os.write(2, b"a publisher removed this process's shared-memory port: opening it again\n")


def create_raw_subscription(
    node: Any, message_type: type, topic: str, profile: QoSProfile, callback: RawCallback
) -> Any:
    def on_message(data: bytes, info: MessageInfo) -> None:
        callback(data, info)

    adapter = on_message if HAS_MESSAGE_INFO else lambda data: callback(data, {})
    return node.create_subscription(message_type, topic, adapter, profile, raw=True)


@dataclass(frozen=True, eq=False)
class StandbyRequest:
    topic: str
    message_type: type
    profile: QoSProfile
    callback: RawCallback  # runs in the main executor's thread


class StandbyParticipant:
    """A second participant, in its own thread, which tells a silent publisher from a dead link, and bypasses the link.

    It exists only while a topic has a publisher and no data. If the publisher is merely silent, nothing else happens,
    so no node restarts or resubscribes in a loop.
    """

    def __init__(self, call_soon: Callable[[Callable[[], None]], None]) -> None:
        self._call_soon = call_soon
        self._requests: frozenset[StandbyRequest] = frozenset()
        self._thread: threading.Thread | None = None

    def add_request(self, request: StandbyRequest) -> None:
        self._requests |= {request}

    def remove_request(self, request: StandbyRequest) -> None:
        self._requests -= {request}

    def refresh(self) -> None:
        if self._requests and not (self._thread and self._thread.is_alive()):
            self._thread = threading.Thread(target=self._run, name="standby", daemon=True)
            self._thread.start()

    def close(self) -> None:
        self._requests = frozenset()
        if self._thread:
            self._thread.join(CLOSE_TIMEOUT_S)

    def _run(self) -> None:
        context = rclpy.Context()
        rclpy.init(args=[], context=context, signal_handler_options=SignalHandlerOptions.NO)
        node = open_participant("standby", context)
        executor = SingleThreadedExecutor(context=context)
        executor.add_node(node)
        subscriptions: dict[StandbyRequest, Any] = {}
        try:
            while requests := self._requests:
                for request in subscriptions.keys() - requests:
                    node.destroy_subscription(subscriptions.pop(request))
                for request in requests - subscriptions.keys():
                    subscriptions[request] = create_raw_subscription(
                        node, request.message_type, request.topic, request.profile, partial(self._forward, request)
                    )
                executor.spin_once(timeout_sec=SPIN_TIMEOUT_S)
        finally:
            executor.shutdown()
            node.destroy_node()
            context.try_shutdown()
            context.destroy()

    def _forward(self, request: StandbyRequest, data: bytes, info: MessageInfo) -> None:
        """Pass a message to the main executor, and wait for it, so that only DDS queues messages."""
        done_event = threading.Event()

        def deliver() -> None:
            done_event.set()
            if request in self._requests:
                request.callback(data, info)

        self._call_soon(deliver)
        while request in self._requests and not done_event.wait(SPIN_TIMEOUT_S):
            pass
