"""Run a command from a study file: as an argument list, without a shell, and with a timeout."""

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from sysuq_ros.core.cleanup import register_cleanup
from sysuq_ros.core.errors import InputError


class CommandError(Exception):
    """An external command failed, timed out or printed invalid output."""


def require_command_permission(commands: Mapping[str, Sequence[str]], allow_commands: bool) -> None:
    """Raise InputError if a study has `commands` and `allow_commands` is false."""
    if commands and not allow_commands:
        example = " ".join(next(iter(commands.values())))
        raise InputError(f"the study runs commands, such as `{example:.80}`: review them, and add `allow_commands=`")


def run_command(
    command: Sequence[str],
    placeholders: Mapping[str, object],
    working_directory: Path,
    timeout_s: float,
    stdin_text: str = "",
) -> str:
    """Run `command` with each {name} replaced by its value in `placeholders`, and return its standard output.

    Raise CommandError on a timeout or a nonzero exit status. No child process of the command outlives this call.
    """
    arguments = list(command)
    for name, value in placeholders.items():
        arguments = [argument.replace(f"{{{name}}}", str(value)) for argument in arguments]
    try:
        process = subprocess.Popen(
            arguments,
            cwd=working_directory,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            start_new_session=True,
        )
    except OSError as error:
        raise InputError(f"cannot run {arguments[0]}: {error.strerror}; paths are relative to the study file") from None

    def kill_process_group() -> None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    with process, register_cleanup(kill_process_group):
        try:
            stdout, stderr = process.communicate(stdin_text, timeout_s)
        except subprocess.TimeoutExpired:
            raise CommandError(f"timed out after {timeout_s:g} s") from None
        finally:
            kill_process_group()
    if process.returncode:
        raise CommandError(f"exit status {process.returncode}: {get_last_line(stderr):.200}")
    return stdout


def get_last_line(text: str) -> str:
    """Return the last line of `text` that is not blank, stripped, or an empty string."""
    return (text.strip().splitlines() or [""])[-1].strip()
