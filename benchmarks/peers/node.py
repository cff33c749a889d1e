"""Run benchmarks.detector_node in the interpreter that ROS_PYTHON names, because it needs ROS 2."""

import os
import subprocess

from benchmarks.peers.timing import BenchmarkRunner, format_skipped_row


def iter_rows(runner: BenchmarkRunner):
    if not (python := os.environ.get("ROS_PYTHON")):
        yield format_skipped_row("Detector node", "set ROS_PYTHON to a Python with ROS 2")
        return
    command = [python, "-m", "benchmarks.detector_node", *(["--quick"] if runner.quick else [])]
    yield from subprocess.check_output(command, text=True, env=os.environ | {"PYTHONPATH": ""}).splitlines()
