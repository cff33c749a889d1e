"""The tracker node in this process, on a fake clock, under random combinations of faults."""

from collections import Counter

import numpy as np
import pytest
from std_msgs.msg import Bool
from support.runway import PARKED, SQUARE, TRUCK, make_boxes

from sysuq_ros.messages.detections import encode_detections
from sysuq_ros.messages.polygons import encode_polygon
from sysuq_ros.monitor.reading import Reading, ReadingLimits
from sysuq_ros.ros.conversions import ReadingMessage, encode_reading
from sysuq_ros.ros.ports import StampedMessage
from sysuq_ros.tracking.advisory import AdvisoryState

STEP_NS = 10**8
NEAR_OBJECT = (120, 0, 280, 360)
# The steps until a fault is detectable: earlier input is still fresh, or a track is not yet confirmed.
DELAY_BY_FAULT = {
    "old stamp": 0,
    "future stamp": 0,
    "zero stamp": 0,
    "repeated stamp": 0,
    "earlier stamp": 0,
    "second publisher": 0,
    "second frame": 0,
    "truncated message": 0,
    "not finite": 0,
    "stall": 10,
    "no outline": 5,
    "flat outline": 0,
    "outline in another frame": 0,
    "second outline": 0,
    "alarm": 0,
    "monitor warm-up": 0,
    "second monitor": 0,
    "dead monitor": 5,
    "truck": 3,
    "near object": 3,
}


class FaultRig:
    def __init__(self, local_nodes):
        self._local_nodes = local_nodes
        self._port = local_nodes.start("tracker").inputs["detections"]
        self._last_stamp_ns = local_nodes.now_ns
        self.advisories = local_nodes.collect("advisory")
        self.flags = local_nodes.collect("incursion")

    def run_step(self, faults):
        self._local_nodes.now_ns += STEP_NS
        if "dead monitor" not in faults:
            self._send_monitor(faults)
        if "no outline" not in faults:
            self._send_outline(faults)
        if "stall" not in faults:
            self._send_detections(faults)
        self._local_nodes.advance(0)

    def get_states(self, first_index):
        return [message.value.advisory.state for message in self.advisories[first_index:]]

    def _send_monitor(self, faults):
        send, now_ns = self._local_nodes.send, self._local_nodes.now_ns
        cause = "fog" if "alarm" in faults else "warming up" if "monitor warm-up" in faults else None
        if "second monitor" in faults:
            send("out_of_calibration", Bool(data=True))
        send("out_of_calibration", Bool(data=bool(cause)))
        reading = Reading(0, [], None, None, 0.0, bool(cause), cause, warming_up=cause == "warming up")
        send("reading", encode_reading(StampedMessage(now_ns, "camera", ReadingMessage(reading, ReadingLimits()))))

    def _send_outline(self, faults):
        send, now_ns = self._local_nodes.send, self._local_nodes.now_ns
        frame_id = "map" if "outline in another frame" in faults else "camera"
        send("runway", encode_polygon(now_ns, frame_id, SQUARE[:2] if "flat outline" in faults else SQUARE))
        if "second outline" in faults:
            send("runway", encode_polygon(now_ns + 1, frame_id, SQUARE + 500), publisher_id=1)

    def _send_detections(self, faults):
        send, now_ns = self._local_nodes.send, self._local_nodes.now_ns
        stamp_by_fault = {
            "old stamp": now_ns - 20 * STEP_NS,
            "future stamp": now_ns + 20 * STEP_NS,
            "zero stamp": 0,
            "repeated stamp": self._last_stamp_ns,
            "earlier stamp": self._last_stamp_ns - STEP_NS,
        }
        stamp_ns = next((stamp_ns for fault, stamp_ns in stamp_by_fault.items() if fault in faults), now_ns)
        detection_by_fault = {"truck": (TRUCK, 0.9), "near object": (NEAR_OBJECT, 0.9), "not finite": (PARKED, np.nan)}
        detections = [(PARKED, 0.9), *(detection for fault, detection in detection_by_fault.items() if fault in faults)]
        data = encode_detections(stamp_ns, "camera", make_boxes(detections))
        rejected_count = self._port.rejected_count
        send("detections", data[:40] if "truncated message" in faults else data)
        if self._port.rejected_count == rejected_count:
            self._last_stamp_ns = stamp_ns
        if "second publisher" in faults:
            send("detections", encode_detections(now_ns + 1, "camera", make_boxes([])), publisher_id=1)
        if "second frame" in faults:
            send("detections", encode_detections(now_ns + 2, "rear", make_boxes([])))


def get_masked_faults(faults):
    """Return the faults of messages that `faults` keeps from being sent."""
    monitor_faults = {"alarm", "monitor warm-up", "second monitor"}
    masked_faults = set()
    if "stall" in faults:
        masked_faults |= set(DELAY_BY_FAULT) - monitor_faults - {"stall", "dead monitor", "second outline"}
    if "no outline" in faults:
        masked_faults |= {"flat outline", "outline in another frame", "second outline"}
    if "dead monitor" in faults:
        masked_faults |= monitor_faults
    return masked_faults


@pytest.mark.parametrize("seed", range(3))
def test_advisory_is_never_clear_during_fault_and_always_recovers(local_nodes, monkeypatch, seed):
    monkeypatch.setattr("sysuq_ros.ros.lifecycle.DIAGNOSTICS_PERIOD_S", 3600.0)  # reports would dominate the run time
    rig, rng, tested_faults = FaultRig(local_nodes), np.random.default_rng(seed), set()
    for _ in range(60):
        for _ in range(40):
            rig.run_step(set())
        assert (rig.get_states(-1), rig.flags[-1]) == ([AdvisoryState.CLEAR], False)
        faults, masked_faults, ages = set(), set(), Counter()
        for _ in range(rng.integers(1, 4)):  # faults start and end while others last
            retained_faults = {fault for fault in sorted(faults) if rng.random() < 0.5}
            faults = retained_faults | set(rng.choice(list(DELAY_BY_FAULT), rng.integers(1, 3)).tolist())
            for _ in range(rng.integers(1, 20)):
                was_detectable = any(ages[fault] > DELAY_BY_FAULT[fault] for fault in faults - masked_faults)
                masked_faults = get_masked_faults(faults)
                first_index = len(rig.advisories)
                rig.run_step(faults)
                ages = Counter({fault: ages[fault] + 1 for fault in faults})
                detectable_faults = {fault for fault in faults if ages[fault] > DELAY_BY_FAULT[fault]}
                if detectable_faults := detectable_faults - masked_faults:
                    tested_faults |= detectable_faults
                    assert AdvisoryState.CLEAR not in rig.get_states(first_index if was_detectable else -1), faults
                    assert rig.flags[-1], faults
    assert tested_faults == set(DELAY_BY_FAULT)


def test_reactivated_tracker_repeats_warm_up(local_nodes):
    rig = FaultRig(local_nodes)
    for _ in range(10):
        rig.run_step(set())
    assert not rig.flags[-1]
    rig.flags.clear()
    (host,) = local_nodes.process.nodes
    host.trigger_deactivate()
    host.trigger_activate()
    for _ in range(5):
        rig.run_step(set())
    assert all(rig.flags)
    rig.run_step(set())
    assert not rig.flags[-1]
