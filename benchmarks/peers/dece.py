"""Compare D-ECE over the confidence and the box centre with netcal."""

from functools import partial

import numpy as np
from netcal.metrics import ECE

from benchmarks.peers.timing import BenchmarkRunner
from sysuq_ros import pooled_dece

DETECTION_COUNT = 100_000
GROUP_COUNTS = {f"D-ECE of {DETECTION_COUNT:,} detections, pooled": 1, "D-ECE of each of 1,000 tracks": 1000}


def compute_dece(groups):
    return [pooled_dece(features[:, 0], is_correct, features[:, 1:]).value for features, is_correct in groups]


def compute_netcal_dece(groups):
    metric = ECE(bins=10, detection=True)
    return [metric.measure(features, is_correct) for features, is_correct in groups]


def iter_rows(runner: BenchmarkRunner):
    rng = np.random.default_rng(0)
    features = rng.random((DETECTION_COUNT, 3))
    is_correct = (rng.random(DETECTION_COUNT) < features[:, 0] ** 2).astype(int)
    for title, group_count in GROUP_COUNTS.items():
        groups = list(zip(np.split(features, group_count), np.split(is_correct, group_count), strict=True))
        peers = {"netcal": partial(compute_netcal_dece, groups)}
        yield runner.compare(title, 5, partial(compute_dece, groups), peers, np.testing.assert_allclose)
