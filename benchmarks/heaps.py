"""Time `evaluate` on mutually overlapping boxes and on as many scattered ones, and measure its Ctrl-C latency.

Usage: python -m benchmarks.heaps
"""

import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

SIZES = ((350, 10), (700, 10), (1400, 10), (300, 300))  # boxes per frame, and frames
SPREADS_PX = {"Scattered": 5000, "Identical": 0, "Nearly identical": 4}
INTERRUPT_COUNT = 5


def write_sequence(directory, box_count, frame_count, spread_px):
    rng = np.random.default_rng(0)
    (directory / "seqinfo.ini").write_text(f"[Sequence]\nframeRate=10\nseqLength={frame_count}\n")
    frame_numbers, object_ids = np.indices((frame_count, box_count)).reshape(2, -1) + 1
    top_left = 100 + rng.uniform(0, spread_px, (box_count, 2))[object_ids - 1]
    for name, constant_columns in (("gt", (40, 80, 1, 1, 1)), ("det", (40, 80, 0.9))):
        jitter = rng.normal(0, min(spread_px, 2), top_left.shape)
        columns = (frame_numbers, object_ids, top_left + jitter, np.tile(constant_columns, (len(frame_numbers), 1)))
        (directory / name).mkdir(exist_ok=True)
        np.savetxt(directory / name / f"{name}.txt", np.column_stack(columns), "%g", ",")


def time_evaluate(directory, interrupt_after_s=None):
    """Return the seconds until the process exits, from its start or from the interrupt."""
    command = [sys.executable, "-m", "sysuq_ros", "evaluate", directory, "-o", directory / "out", "--overwrite"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        if interrupt_after_s:
            time.sleep(interrupt_after_s)
            process.send_signal(signal.SIGTERM)  # handled like SIGINT, which a background job ignores
        start = time.perf_counter()
    assert process.returncode in ((0, 130, -signal.SIGINT, -signal.SIGTERM) if interrupt_after_s else (0,))
    return time.perf_counter() - start


def main(directory):
    write_sequence(directory, 10, 10, SPREADS_PX["Scattered"])
    time_evaluate(directory)  # compiles the kernels
    print(f"| Boxes in a frame | Frames | {', s | '.join(SPREADS_PX)}, s | Slowest Ctrl-C, s |")
    print("|--:" * 6 + "|")
    for box_count, frame_count in SIZES:
        durations_s = []
        for spread_px in SPREADS_PX.values():
            write_sequence(directory, box_count, frame_count, spread_px)
            durations_s.append(time_evaluate(directory))
        latencies_s = [
            time_evaluate(directory, durations_s[-1] * (index + 1) / (INTERRUPT_COUNT + 2))
            for index in range(INTERRUPT_COUNT)
        ]
        cells = " | ".join(f"{value:.1f}" for value in (*durations_s, max(latencies_s)))
        print(f"| {box_count:,} | {frame_count} | {cells} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
