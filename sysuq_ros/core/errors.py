"""The exception for invalid input, and helpers for its messages.

A message names an option as a Python argument in backticks, such as `frame_rate=`. The command line and the nodes
rewrite that to their own syntax.
"""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec

MAX_SUMMARY_LENGTH = 300
_OPTION_PATTERN = re.compile(r"`(\w+)=`")


class InputError(ValueError):
    """Invalid input. The message is one line that names the cause and the fix.

    Example:
        >>> try:
        ...     Tracker("nave")
        ... except InputError as error:
        ...     print(error)
        unknown tracker 'nave': did you mean 'naive'?
    """


def suggest_choice(value: str, choices: Iterable[str]) -> str:
    """Return a hint for a `value` that is not in `choices`: the closest match, or else all choices."""
    names = list(choices)
    close_matches = get_close_matches(value.lower(), names, n=1)
    return f"did you mean '{close_matches[0]}'?" if close_matches else f"choose from {', '.join(names)}"


def summarize_error(error: BaseException) -> str:
    """Return the truncated first line of a library's `error`, for quoting in an InputError."""
    lines = str(error).strip().splitlines()
    return lines[0][:MAX_SUMMARY_LENGTH] if lines else type(error).__name__


def format_options_as_flags(message: str) -> str:
    """Rewrite the options in `message` as command-line flags."""
    return _OPTION_PATTERN.sub(lambda option: "--" + option[1].replace("_", "-"), message)


def format_options_as_parameters(message: str) -> str:
    """Rewrite the options in `message` as node parameters."""
    return _OPTION_PATTERN.sub(r"the parameter \1", message)


def require_training_packages(*packages: str) -> None:
    """Raise InputError unless `packages`, which belong to the `train` extra, are installed."""
    if missing := [name for name in packages if not find_spec(name)]:
        raise InputError(f"this command needs {' and '.join(missing)}: install the extra, with pip install '.[train]'")
