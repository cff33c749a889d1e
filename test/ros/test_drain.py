import math
from itertools import count
from types import SimpleNamespace

import pytest

from sysuq_ros import InputError
from sysuq_ros.ros.drain import Drain
from sysuq_ros.ros.supervision import EXPECTED_FRAME_COUNT_VARIABLE


def create_node(timeout_s=1.0, **port_values):
    defaults = dict.fromkeys(("arrived_at", "handled_at", "rejected_at"), -math.inf)
    defaults |= {"is_busy": False, "handled_count": 0, "rejected_count": 0, "topic": "/camera"}
    port = SimpleNamespace(**defaults | port_values)
    return SimpleNamespace(inputs={"image": port}, port=port, common_settings=SimpleNamespace(timeout=timeout_s))


@pytest.mark.parametrize("activity", ["frames arrive", "last node is busy", "process stalls"])
def test_drain_completes_after_twice_longest_timeout_of_idle_time(activity):
    activity_end_s, longest_timeout_s = 10, 3.0
    first_node, last_node = create_node(), create_node(longest_timeout_s)
    drain = Drain([first_node, last_node])
    assert not drain.is_complete(0.0)
    for tick in count(100 if activity == "process stalls" else 1):
        time_s = last_node.port.arrived_at = tick / 10  # a heartbeat
        last_node.port.is_busy = activity == "last node is busy" and time_s <= activity_end_s
        if activity == "frames arrive" and time_s <= activity_end_s:
            first_node.port.arrived_at = time_s
        if drain.is_complete(time_s) or time_s > 20:
            break
    assert 0 < time_s - activity_end_s - 2 * longest_timeout_s < 1


def test_drain_fails_if_every_frame_was_rejected():
    with pytest.raises(InputError, match="no frame on /camera could be used"):
        Drain([create_node(arrived_at=1.0, rejected_count=9)]).format_summary()


@pytest.mark.parametrize(("handled_count", "has_warning"), [(53, False), (45, True)])
def test_drain_warns_if_frames_of_bag_are_missing(monkeypatch, handled_count, has_warning):
    monkeypatch.setenv(EXPECTED_FRAME_COUNT_VARIABLE, "54")
    summary = Drain([create_node(arrived_at=0, handled_count=handled_count, rejected_count=1)]).format_summary()
    assert summary.startswith(f"finished: {handled_count} handled and 1 refused on /camera")
    assert (f"received {handled_count + 1} of the bag's 54 frames" in summary) is has_warning
