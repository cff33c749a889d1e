from dataclasses import replace

import numpy as np
import pytest
from diagnostic_msgs.msg import DiagnosticArray, KeyValue
from rclpy.serialization import serialize_message
from support.runway import SQUARE

from sysuq_ros.core.errors import InputError
from sysuq_ros.monitor.reading import Reading, ReadingLimits, restore_health_map
from sysuq_ros.ros.conversions import (
    AdvisoryMessage,
    ReadingMessage,
    decode_advisory,
    decode_reading,
    encode_advisory,
    encode_reading,
)
from sysuq_ros.ros.diagnostics import ERROR, OK, STALE, WARN
from sysuq_ros.ros.ports import StampedMessage
from sysuq_ros.tracking.advisory import Advisory, AdvisoryState, ZoneAdvisory

LIMITS = ReadingLimits(2.5, 0.6)
NOMINAL_READING = Reading(7, [], 1.0, 1.25, 0.125, health=0.9)
WARM_UP_READING = Reading(0, [], None, None, 1.0, True, "warming up", health=0.0, warming_up=True)
ALARM_READING = Reading(7, [], 1.0, 1.25, 1.0, True, "fog", onset=0, health=0.2)


def encode(reading):
    return encode_reading(StampedMessage(5, "camera", ReadingMessage(reading, LIMITS)))


@pytest.mark.parametrize(("reading", "level"), [(NOMINAL_READING, OK), (WARM_UP_READING, WARN), (ALARM_READING, ERROR)])
def test_reading_survives_round_trip(reading, level):
    array = encode(reading)
    assert array.status[0].level == level
    assert decode_reading(serialize_message(array)) == (reading, LIMITS)


def test_nominal_reading_has_no_onset():
    keys = [pair.key for pair in encode(NOMINAL_READING).status[0].values]
    assert keys == ["frame", "health", "set_size", "mean_set_size", "evidence", "set_size_limit", "health_limit"]


def test_decode_reading_accepts_onset_of_release_0_2():
    array = encode(NOMINAL_READING)
    array.status[0].values.append(KeyValue(key="onset", value="None"))
    assert decode_reading(serialize_message(array)).reading == NOMINAL_READING


@pytest.mark.parametrize(("state", "level"), list(zip(AdvisoryState, (OK, WARN, STALE), strict=True)))
@pytest.mark.parametrize(("names", "status_count"), [(["runway"], 1), (["dock"], 2), (["runway", "dock"], 3)])
def test_advisory_survives_round_trip(state, level, names, status_count):
    message = AdvisoryMessage.from_zones([ZoneAdvisory(name, Advisory(state, "a cause"), SQUARE) for name in names])
    array = encode_advisory(StampedMessage(5, "camera", message))
    decoded = decode_advisory(serialize_message(array))
    assert [status.level for status in array.status] == [level] * status_count
    assert decoded.advisory == message.advisory
    assert [zone[:2] for zone in decoded.zones] == [(name, (state, "a cause")) for name in names]
    np.testing.assert_array_equal(decoded.zones[-1].outline, SQUARE)


def test_reading_carries_health_map():
    health_map = restore_health_map(np.arange(12, dtype=np.uint8).reshape(3, 4) * 20)
    reading = replace(NOMINAL_READING, health_map=health_map, image_size=(640, 480))
    message = StampedMessage(5, "camera", ReadingMessage(reading, ReadingLimits(health_map=0.4)))
    decoded, limits = decode_reading(serialize_message(encode_reading(message)))
    assert (decoded.image_size, limits.health_map) == ((640, 480), 0.4)
    np.testing.assert_array_equal(decoded.health_map, health_map)


def test_decode_rejects_foreign_diagnostics():
    with pytest.raises(InputError, match="0 statuses instead of 1"):
        decode_reading(serialize_message(DiagnosticArray()))
    with pytest.raises(InputError, match="no key 'state'"):
        decode_advisory(serialize_message(encode(NOMINAL_READING)))
