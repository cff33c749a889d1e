"""Time this package and its peers in interleaved rounds, and format the result as a Markdown table row."""

import gc
import os
import resource
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

TABLE_HEADER = "| Work | Peer | Ours | Peer's time | Ratio | Target | Result |\n|---|---|--:|--:|--:|--:|---|"
WRAPPER_TARGET_RATIO = 1 / 1.15  # a wrapper may take 15% longer than the call that it wraps
MIN_DURATION_S = 1.0  # of the timed rounds of one row
Workload = Callable[[], Any]


def get_cpu_time_s() -> float:
    """Return the CPU time of this process and of its finished children."""
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def format_duration(duration_s: float) -> str:
    scale, unit = (1, "s") if duration_s >= 1 else (1e3, "ms") if duration_s >= 1e-3 else (1e6, "µs")
    value = duration_s * scale
    return f"{value:.3g} {unit}" if value < 999 else f"{value:.0f} {unit}"


def format_row(title: str, peer_name: str, time_s: float, peer_time_s: float, target_ratio: float) -> str:
    ratio = peer_time_s / time_s
    times = f"{format_duration(time_s)} | {format_duration(peer_time_s)}"
    verdict = "met" if ratio >= target_ratio else "**missed**"
    return f"| {title} | {peer_name} | {times} | {ratio:.2f} | {target_ratio:.2g} | {verdict} |"


def format_skipped_row(title: str, reason: str = "set SYSUQ_DATA to a directory with tracking/MOT17") -> str:
    return f"| {title} | | | | | | skipped: {reason} |"


@dataclass
class BenchmarkRunner:
    quick: bool
    temporary_directory: Path

    def list_mot17_sequences(self) -> list[Path]:
        data_directory = os.environ.get("SYSUQ_DATA")
        sequences = sorted(Path(data_directory).resolve().glob("tracking/MOT17/MOT17-*")) if data_directory else []
        return sequences[-2:] if self.quick else sequences

    def compare(
        self,
        title: str,
        target_ratio: float,
        workload: Workload,
        peers: Mapping[str, Workload],
        check: Callable[[Any, Any], object] | None = None,
        item_count: int = 1,
        min_round_count: int = 3,
        prepare: Workload = lambda: None,
    ) -> str:
        """Return a row with the median time per item of `workload` and of the fastest of `peers`.

        An untimed warm-up round passes the result of `workload` and of each peer to `check`. `prepare` runs before each
        round, and is not timed either.
        """
        prepare()
        workloads = [workload, *peers.values()]
        clock = get_cpu_time_s if self.quick else time.perf_counter
        result, *peer_results = (run() for run in workloads)
        if check:
            for peer_result in peer_results:
                check(result, peer_result)
        del result, peer_results
        gc.collect()
        gc.freeze()  # otherwise the workload that triggers a collection pays for traversing every imported library
        round_times_s: list[list[float]] = []
        deadline = time.perf_counter() + (0.1 if self.quick else MIN_DURATION_S)
        while len(round_times_s) < (1 if self.quick else min_round_count) or time.perf_counter() < deadline:
            round_times_s.append([])
            prepare()
            for run in workloads:
                start = clock()
                run()
                round_times_s[-1].append((clock() - start) / item_count)
        gc.unfreeze()
        time_s, *peer_times_s = map(median, zip(*round_times_s, strict=True))
        peer_time_s, peer_name = min(zip(peer_times_s, peers, strict=True))
        return format_row(title, peer_name, time_s, peer_time_s, target_ratio)
