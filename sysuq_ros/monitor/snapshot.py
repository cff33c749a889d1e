"""The stored form of a monitor's alarm, its latch and its health reference."""

import json

from sysuq_ros.core.errors import InputError
from sysuq_ros.core.settings import Settings, validate_settings
from sysuq_ros.monitor.alarm_state import AlarmState
from sysuq_ros.monitor.health import HealthState
from sysuq_ros.monitor.rules import RuleState

KIND = "monitor snapshot"
FORMAT = 1


class Snapshot(Settings):
    """No field has a default, so that a missing key cannot read as the absence of an alarm."""

    kind: str
    format: int
    calibration_sha256: str
    alarm_state: AlarmState
    rules: RuleState
    health: HealthState | None


def encode_snapshot(
    calibration_sha256: str, alarm_state: AlarmState, rules: RuleState, health: HealthState | None
) -> str:
    return Snapshot(
        kind=KIND,
        format=FORMAT,
        calibration_sha256=calibration_sha256,
        alarm_state=alarm_state,
        rules=rules,
        health=health,
    ).model_dump_json()


def decode_snapshot(text: str | bytes, calibration_sha256: str) -> Snapshot:
    """Parse `text`, or raise InputError unless it is a complete snapshot of the calibration with that hash."""
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"it is not valid JSON ({error})") from None
    expected_header = {"kind": KIND, "format": FORMAT, "calibration_sha256": calibration_sha256}
    for key, expected in expected_header.items():
        actual = content.get(key) if isinstance(content, dict) else None
        if actual != expected:
            raise InputError(f"its {key} is {actual!r:.70}, not {expected!r}")
    return validate_settings(Snapshot, content, "")
