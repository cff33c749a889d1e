"""Measure the time and peak memory of each command as a process, on small and large generated inputs.

Usage: python -m benchmarks.commands [FILTER...]     (only the commands that contain one of the strings)
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from glob import glob
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[1]
MAX_MEMORY_BYTES = 2 << 30
MAX_CPU_TIME_S = 300
# Each pair is a command with a small input and one with a large input.
COMMANDS = (
    ("--help", None),
    ("info bags/gusts_clear", "info hour_bag"),
    ("convert minute {out}", "convert hour {out}"),
    ("frames bags/gusts_clear {out}", "frames camera {out}"),
    ("evaluate bags/*/ -o {out}", "evaluate hour -o {out}"),
    (
        "compare bags/*/ --model runway.onnx --model runway.onnx -o {out}",
        "compare hour --detections det/det.txt --detections det/det.txt -o {out}",
    ),
    (None, "evaluate hours/* -o {out}"),
    ("evaluate minute_unlabelled -o {out}", "evaluate hour_unlabelled -o {out}"),
    ("evaluate bags/*/ --model runway.onnx --perturbation all -o {out}", None),
    ("tune bags/*/ -o {out}.json", "tune hour -o {out}.json"),
    ("track bags/gusts_clear -o {out}.mcap", "track camera --model runway.onnx -o {out}.mcap"),
    ("evaluate minute -o {out}", "evaluate crowd -o {out}"),
    ("evaluate bags/*/ --model runway.onnx -o {out}", "evaluate camera --model runway.onnx --no-sweep -o {out}"),
    ("fit minute --tracker histogram -o {out}", "fit hour --tracker histogram -o {out}"),
    ("track minute --tracker naive -o {out}.txt", "track hour --tracker naive -o {out}.txt"),
    ("track bags/gusts_clear --tracker naive -o {out}", "track hour_bag --tracker naive -o {out}"),
    ("calibrate few_scores.csv -o {out}", "calibrate scores.csv -o {out}"),
    ("calibrate bags/*/ -o {out}", "calibrate hour -o {out}"),
    ("monitor few_scores.csv --calibration scores.json", "monitor scores.csv --calibration scores.json -o {out}"),
    ("monitor minute --calibration minute.json -o {out}", "monitor hour --calibration minute.json -o {out}"),
    ("spec few_costs.csv --threshold 1 --alpha 0.2", "spec costs.csv --threshold 1 --alpha 0.2"),
    ("check contract.json few_costs.csv", "check contract.json costs.csv"),
    ("corrupt runway.onnx --noise 0.1 -o {out}", None),
    ("simulate {out} --landing noon_clear", "simulate {out}"),
)
SETUP_COMMANDS = (
    "convert hour hour_bag",
    "calibrate few_scores.csv -o scores.json",
    "calibrate minute -o minute.json",
    "spec few_costs.csv --threshold 1 --alpha 0.2 -o contract.json",
)


def set_resource_limits():
    for limit_type, limit in ((resource.RLIMIT_DATA, MAX_MEMORY_BYTES), (resource.RLIMIT_CPU, MAX_CPU_TIME_S)):
        resource.setrlimit(limit_type, (limit, limit))


def measure_command(command, kernel_cache_directory):
    """Return the duration in seconds and the peak memory in MB. The inference cache starts empty."""
    with tempfile.TemporaryDirectory() as directory:
        patterns = command.format(out=f"{directory}/out").split()
        arguments = [argument for pattern in patterns for argument in sorted(glob(pattern)) or [pattern]]
        environment = os.environ | {"NUMBA_CACHE_DIR": kernel_cache_directory, "SYSUQ_CACHE": directory}
        start = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, "-m", "sysuq_ros", *arguments],
            env=environment,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            preexec_fn=set_resource_limits,
        )
        _, process.returncode, usage = os.wait4(process.pid, 0)
        assert process.returncode == 0, command
        return time.perf_counter() - start, usage.ru_maxrss / 1024


def format_command(command):
    return f"`{command.format(out='X')}`"


def measure_row(small_command, large_command):
    small_cells = large_cells = "| |"
    with tempfile.TemporaryDirectory() as kernel_cache_directory:
        warm_up_command = small_command or "evaluate minute -o {out}"
        first_s, later_s = (measure_command(warm_up_command, kernel_cache_directory)[0] for _ in range(2))
        if small_command:
            small_cells = f"{format_command(small_command)} | {first_s:.1f} | {later_s:.2f}"
        if large_command:
            duration_s, peak_mb = measure_command(large_command, kernel_cache_directory)
            large_cells = f"{format_command(large_command)} | {duration_s:.1f} | {peak_mb:.0f}"
    return f"| {small_cells} | {large_cells} |"


def main(filters):
    with tempfile.TemporaryDirectory() as directory:
        # In a separate process, because a child's peak memory starts from its parent's.
        subprocess.run([sys.executable, "-m", "benchmarks.large_inputs", directory], check=True, cwd=REPOSITORY_ROOT)
        os.chdir(directory)
        for command in SETUP_COMMANDS:
            subprocess.run([sys.executable, "-m", "sysuq_ros", *command.split()], check=True, stdout=subprocess.DEVNULL)
        print("| Small input | First run, s | Later, s | Large input | s | Peak MB |\n|---|--:|--:|---|--:|--:|")
        for small_command, large_command in COMMANDS:
            if not filters or any(text in f"{small_command} {large_command}" for text in filters):
                print(measure_row(small_command, large_command), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
