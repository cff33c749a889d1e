"""Decides when a process that received DRAIN_SIGNAL has no frame left to process."""

import math
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from sysuq_ros.core.errors import InputError
from sysuq_ros.ros.supervision import EXPECTED_FRAME_COUNT_VARIABLE

if TYPE_CHECKING:
    from sysuq_ros.ros.base_node import BaseNode

TIMER_MARGIN_S = 0.5  # for the timers that release a waiting frame
MAX_POLL_INTERVAL_S = 0.2  # a longer interval is a stall, during which messages may have queued


class Drain:
    def __init__(self, nodes: Sequence["BaseNode"]) -> None:
        """`nodes` are in the order of data flow."""
        self._ports = [port for node in nodes for port in node.inputs.values()]
        # Only the first node's inputs count as sources: later nodes may receive heartbeats, which never stop.
        self._source_ports = list(nodes[0].inputs.values())
        # A frame can wait for `timeout` in the monitor, and again in the tracker.
        self._required_idle_time_s = 2 * max(node.common_settings.timeout for node in nodes) + TIMER_MARGIN_S
        self._idle_time_s = 0.0
        self._polled_at: float | None = None

    def is_complete(self, steady_time_s: float) -> bool:
        """Return whether the nodes have been idle for long enough. Call it between callbacks."""
        previous_polled_at, self._polled_at = self._polled_at, steady_time_s
        if previous_polled_at is None or self._has_activity_since(previous_polled_at):
            self._idle_time_s = 0.0
        else:
            self._idle_time_s += min(steady_time_s - previous_polled_at, MAX_POLL_INTERVAL_S)
        return self._idle_time_s > self._required_idle_time_s

    def format_summary(self) -> str:
        """Return the frame counts of the sources. Raise InputError if no frame was handled."""
        ports = [port for port in self._source_ports if port.arrived_at > -math.inf]
        if not self._source_ports:
            return "finished: there is no input"
        if not ports:
            raise InputError(f"no frame came on {self._source_ports[0].topic}: check that the source has such a topic")
        if not any(port.handled_count for port in ports):
            raise InputError(f"no frame on {ports[0].topic} could be used: the node's status gives the reason")
        summary = "finished: " + ", ".join(
            f"{port.handled_count} handled and {port.rejected_count} refused on {port.topic}" for port in ports
        )
        # DDS does not report messages that were sent before discovery completed.
        received_count = ports[0].handled_count + ports[0].rejected_count
        expected_count = os.environ.get(EXPECTED_FRAME_COUNT_VARIABLE, "")
        if expected_count.isdecimal() and received_count < int(expected_count):
            summary += (
                f"\nwarning: the pipeline received {received_count} of the bag's {expected_count} frames: "
                "with lossless:=true, raise delay:= if the first are missing, or timeout:= if the last are"
            )
        return summary

    def _has_activity_since(self, steady_time_s: float) -> bool:
        return any(port.is_busy for port in self._ports) or any(
            max(port.arrived_at, port.handled_at, port.rejected_at) >= steady_time_s for port in self._source_ports
        )
