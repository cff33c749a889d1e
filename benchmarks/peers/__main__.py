"""Print the speed table. The MOT17 rows need SYSUQ_DATA."""

import argparse
import os
import platform
import sys
import tempfile
import warnings
from contextlib import redirect_stdout
from importlib import import_module
from io import StringIO
from pathlib import Path

from benchmarks.peers.timing import TABLE_HEADER, BenchmarkRunner

SPEED_GROUPS = ("tracking", "sets", "noise", "bags", "scores", "dece", "ap", "evaluate", "sweep", "node")
ACCURACY_GROUPS = ("accuracy", "tuned")


def pin_to_one_core() -> None:
    """Call this before importing any library, since they size their thread pools on import. Children inherit it."""
    os.environ.update(dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"), "1"))
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def print_speed_table(groups: list[str], quick: bool) -> None:
    warnings.filterwarnings("ignore", module="mapie")  # it warns of classes without a calibration sample
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # disables its online version check
    pin_to_one_core()
    stdout = sys.stdout
    with tempfile.TemporaryDirectory() as directory:
        runner = BenchmarkRunner(quick, Path(directory))
        print(f"Python {platform.python_version()} on {platform.machine()}. Ratio is the peer's time over ours.\n")
        print(TABLE_HEADER)
        for group in groups:
            with redirect_stdout(StringIO()):  # the peers print their settings
                for row in import_module(f"benchmarks.peers.{group}").iter_rows(runner):
                    print(row, file=stdout, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join((*SPEED_GROUPS, *ACCURACY_GROUPS)))
    parser.add_argument("--quick", action="store_true", help="a smoke test with small inputs, timed by CPU time")
    options = parser.parse_args()
    if unknown_groups := set(options.groups) - {*SPEED_GROUPS, *ACCURACY_GROUPS}:
        parser.error(f"unknown group {unknown_groups.pop()}")
    if speed_groups := [group for group in SPEED_GROUPS if group in (options.groups or SPEED_GROUPS)]:
        print_speed_table(speed_groups, options.quick)
    sys.argv[1:] = []
    for group in ACCURACY_GROUPS:
        if group in options.groups:
            import_module(f"benchmarks.peers.{group}").main()


if __name__ == "__main__":
    main()
