"""The player's command line for a replay, and the state machine that starts and ends it.

`ros2 launch` runs on the system's Python, so this module imports only what `launch` itself needs.
"""

import json
import math
from collections.abc import Sequence
from enum import Enum, auto
from pathlib import Path

import yaml

from sysuq_ros.core.errors import InputError
from sysuq_ros.ros.supervision import INVALID_SETTINGS_EXIT_CODE

# By default the player offers the recorded QoS, so a best-effort camera's frames could be lost.
RELIABLE_QOS = {"reliability": "reliable", "history": "keep_all", "durability": "volatile"}
CLOCK_RATE_HZ = "100"
NO_TIMEOUT = "0"  # the player exits with 0 even if its wait for acknowledgements times out
# The player reports these failures only in its log, and exits with 0.
PLAYER_ERROR_TEXTS = ("Failed to play", "Failed to publish message")


def format_qos_overrides(topics: Sequence[str]) -> str:
    """Return the player's QoS override file for `topics`, as JSON, which is valid YAML."""
    return json.dumps(dict.fromkeys(topics, RELIABLE_QOS))


def build_player_command(bag: str, topics: Sequence[str], rate: str, delay: str, overrides_path: Path) -> list[str]:
    """Return the `ros2 bag play` command. Raise InputError if a launch argument is invalid."""
    if not bag or not Path(bag).exists():
        raise InputError(f"the bag {bag} does not exist: check bag:=")
    for topic in topics:
        if not topic.startswith("/"):
            raise InputError(f"the topic '{topic}' is not a full name: give it as `ros2 bag info` lists it")
    if not 0 < _parse_float(rate) < math.inf:
        raise InputError(f"rate:={rate} is invalid: give a number above 0")
    if not 0 <= _parse_float(delay) < math.inf:
        raise InputError(f"delay:={delay} is invalid: give seconds, from 0 up")
    command = ["ros2", "bag", "play", bag, "--clock", CLOCK_RATE_HZ, "--rate", rate, "--disable-keyboard-controls"]
    command += ["--qos-profile-overrides-path", str(overrides_path), "--wait-for-all-acked", NO_TIMEOUT]
    if _parse_float(delay):  # the player rejects 0
        command += ["--delay", delay]
    return [*command, "--topics", *topics]  # only these, or recorded detections would mix with the detector's


def count_bag_messages(bag: str, topic: str) -> int:
    """Return the message count of `topic` in the bag's metadata.yaml, or 0 if that cannot be read."""
    try:
        metadata = yaml.safe_load((Path(bag) / "metadata.yaml").read_bytes())
        entries = metadata["rosbag2_bagfile_information"]["topics_with_message_count"]
        return sum(entry["message_count"] for entry in entries if entry["topic_metadata"]["name"] == topic)
    except (OSError, yaml.YAMLError, LookupError, TypeError):
        return 0


def _parse_float(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


class ReplayStep(Enum):
    PLAY = auto()
    DRAIN = auto()
    SHUT_DOWN = auto()


class ReplayController:
    """Each handler returns the launch's next step, if there is one, or raises InputError to end it with an error."""

    def __init__(self) -> None:
        self._step: ReplayStep | None = None
        self._error_message = ""

    def on_nodes_active(self) -> ReplayStep:
        self._step = ReplayStep.PLAY
        return self._step

    def on_player_output(self, text: str) -> None:
        if any(error_text in text for error_text in PLAYER_ERROR_TEXTS):
            self._error_message = "ros2 bag play could not send the whole bag: see its error above"

    def on_player_exit(self, exit_code: int) -> ReplayStep:
        if exit_code:
            raise InputError(f"ros2 bag play failed with exit code {exit_code}: see its error above")
        if self._error_message:
            raise InputError(self._error_message)
        self._step = ReplayStep.DRAIN
        return self._step

    def on_pipeline_exit(self, exit_code: int) -> ReplayStep | None:
        if exit_code == INVALID_SETTINGS_EXIT_CODE:  # check_exit_code ends the launch
            return None
        if self._step is ReplayStep.DRAIN and exit_code == 0:
            return ReplayStep.SHUT_DOWN
        self._error_message = f"the pipeline exited with code {exit_code} before the end of the bag: replay it again"
        if self._step is not ReplayStep.PLAY:
            raise InputError(self._error_message)
        return None  # launch restarts the pipeline, and the player continues
