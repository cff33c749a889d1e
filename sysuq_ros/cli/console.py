"""Terminal output that the commands share: progress, warnings, tables and the exit status."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from typer import Exit

from sysuq_ros.core.errors import format_options_as_flags
from sysuq_ros.core.progress import AdvanceCallback, ProgressCallback
from sysuq_ros.core.text import escape_control_characters
from sysuq_ros.reports.notes import merge_repeated_notes

if TYPE_CHECKING:
    from rich.table import Column

    from sysuq_ros.reports.report import Report

UNLIMITED_WIDTH = 100_000
LOG_INTERVAL_S = 15
EXIT_STATUS_BY_VERDICT = {None: 0, "holds": 0, "fails": 1, "undecided": 3}


@contextmanager
def show_progress(log_long_tasks: bool = False) -> Iterator[ProgressCallback]:
    """Yield a callback that draws progress bars if stderr is a terminal.

    Otherwise stderr is reserved for errors, and with `log_long_tasks` each task prints periodic lines to stdout.
    """
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    if log_long_tasks and not console.is_terminal:
        yield _start_logged_task
        return
    columns = (*progress.Progress.get_default_columns(), progress.MofNCompleteColumn())
    with progress.Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bars:

        def start_task(description: str, step_count: int) -> AdvanceCallback:
            task_id = bars.add_task(description, total=step_count)
            return lambda: bars.advance(task_id)

        yield start_task


def _start_logged_task(description: str, step_count: int) -> AdvanceCallback:
    completed_count = 0
    last_log_time_s = time.monotonic()

    def advance() -> None:
        nonlocal completed_count, last_log_time_s
        completed_count += 1
        if time.monotonic() - last_log_time_s > LOG_INTERVAL_S:
            last_log_time_s = time.monotonic()
            print(f"{description}: {completed_count:,} of {step_count:,}", flush=True)

    return advance


def print_warnings(warnings: Iterable[str]) -> None:
    """Print `warnings` to stderr, with options written as flags. Repeated ones become one line."""
    for warning in merge_repeated_notes(warnings):
        print(f"note: {escape_control_characters(format_options_as_flags(warning))}", file=sys.stderr)


@contextmanager
def print_logged_warnings() -> Iterator[None]:
    """Print the package's log records as warnings.

    On a terminal, each is printed at once. Otherwise they are printed on exit, except after invalid input, whose error
    must remain the only line.
    """
    deferred: list[str] = []

    def intercept_record(record: logging.LogRecord) -> bool:
        if sys.stderr.isatty():
            print_warnings([record.getMessage()])
        else:
            deferred.append(record.getMessage())
        return False

    logger = logging.getLogger("sysuq_ros")
    logger.addFilter(intercept_record)
    try:
        yield
    except SystemExit as exit_request:
        print_warnings(deferred if exit_request.code != 2 else ())
        raise
    finally:
        logger.removeFilter(intercept_record)


def print_report(report: "Report", output_directory: Path) -> None:
    report.print_summary()
    print_warnings(report.collect_warnings())
    print(f"Report: {output_directory / 'report.html'}")


def format_table(columns: Iterable["Column"], rows: Iterable[Iterable[str]]) -> str:
    """Return the rows as aligned plain text, never wrapped or truncated to the terminal's width."""
    from rich.console import Console
    from rich.table import Table

    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(escape_control_characters, row))
    console = Console(width=UNLIMITED_WIDTH, color_system=None, markup=False, emoji=False)
    with console.capture() as capture:
        console.print(table)
    return "\n".join(line.rstrip() for line in capture.get().splitlines())


def exit_with_verdict(verdict: str | None) -> NoReturn:
    """Exit with the status of `verdict`, which is None if the command had no requirements."""
    raise Exit(EXIT_STATUS_BY_VERDICT[verdict])
