"""The exit codes and signals that the executables and the launch files share.

`ros2 launch` runs on the system's Python, so this module imports nothing that pip installs.
"""

import signal
from collections.abc import Sequence
from pathlib import Path

from sysuq_ros.core.errors import InputError

INVALID_SETTINGS_EXIT_CODE = 2  # a restart would fail in the same way
READY_PREFIX = "ready:"  # of the line that a process prints once its nodes are active
DRAIN_SIGNAL = signal.SIGUSR1  # process the frames that have arrived, then exit
EXPECTED_FRAME_COUNT_VARIABLE = "SYSUQ_EXPECTED_FRAME_COUNT"  # a drained process warns if it received fewer


def get_package_executable(command: Sequence[str]) -> str | None:
    """Return the name of this package's executable in `command`, or None. A prefix such as `nice` may precede it."""
    for argument in command:
        if argument == "--ros-args":
            break
        if Path(argument).parent.parts[-2:] == ("lib", "sysuq_ros"):
            return Path(argument).name
    return None


def check_parameter_file(path: str) -> None:
    """Raise InputError if `path` is no file. launch_ros would only warn, and start the nodes with their defaults."""
    if not Path(path).is_file():
        raise InputError(f"the parameter file {path} does not exist: check params:=")


def check_exit_code(command: Sequence[str], exit_code: int) -> None:
    """Raise InputError if `command` is one of this package's executables, and exited because of its settings."""
    executable = get_package_executable(command)
    if executable and exit_code == INVALID_SETTINGS_EXIT_CODE:
        raise InputError(f"{executable} exited with code {exit_code} for invalid settings: see its error above")
