"""Compare `sysuq evaluate` on MOT17 bags with reference_pipeline.py. Both are timed as complete processes."""

import json
import subprocess
import sys

import numpy as np

from benchmarks.peers.inputs import run_sysuq
from benchmarks.peers.timing import BenchmarkRunner, format_skipped_row

TITLE = "`sysuq evaluate` on MOT17 bags: four trackers and a report, against one tracker"


def assert_similar_results(results, reference):
    """The trackers differ, so HOTA agrees only approximately."""
    np.testing.assert_allclose(results["detector"]["dece"], reference["dece"], atol=0.002)
    np.testing.assert_allclose(results["trackers"]["naive"]["hota"], reference["hota"], atol=0.1)


def iter_rows(runner: BenchmarkRunner):
    if not (sequences := runner.list_mot17_sequences()):
        yield format_skipped_row(TITLE)
        return
    output_directory = runner.temporary_directory / "out"
    bags = [runner.temporary_directory / "bags" / sequence.name for sequence in sequences]
    for sequence, bag in zip(sequences, bags, strict=True):
        run_sysuq("convert", sequence, bag)

    def run_evaluate():
        run_sysuq("evaluate", *bags, "--out", output_directory, "--overwrite")
        return json.loads((output_directory / "results.json").read_text())

    def run_reference():
        stdout = subprocess.check_output([sys.executable, "-m", "benchmarks.peers.reference_pipeline", *bags])
        return json.loads(stdout.splitlines()[-1])

    peers = {"rosbags, trackforge, TrackEval, netcal": run_reference}
    yield runner.compare(TITLE, 3, run_evaluate, peers, assert_similar_results, min_round_count=2)
