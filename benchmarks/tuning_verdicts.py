"""Measure how often the truth is past a bound of `tune`, in simulated studies of ten recordings.

The true value of a metric is that of the tuned tracker on 300 other recordings. A bound is never tighter than the saved
tracker's own on its recordings. So a study runs its five cross-validation fits only if the truth is past that one.

Usage: python -m benchmarks.tuning_verdicts [STUDY_COUNT [TRIAL_COUNT]]
"""

import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

import numpy as np

from sysuq_ros import tune
from sysuq_ros.evaluation.requirement_checks import RequirementChecker
from sysuq_ros.evaluation.settings import TuningSettings
from sysuq_ros.evaluation.tuning_fit import TuningRecording
from sysuq_ros.metrics.mot import MotCounts

sys.path.append(str(Path(__file__).parents[1] / "test"))
from support.tuning import fit_saved_tracker, load_tuning_recordings, write_recordings

LIMITS = {
    "loose": {"miss_rate": 0.35, "false_positive_rate": 0.2},
    "tight": {"miss_rate": 0.16, "false_positive_rate": 0.06},
}


@cache
def load_population() -> list[TuningRecording]:
    with tempfile.TemporaryDirectory() as directory:
        return load_tuning_recordings(write_recordings(directory, np.random.default_rng(10**6), 300))


def compute_true_scores(tracker):
    counts = [
        recording.compute_metric_inputs(tracker, recording.run_tracker(tracker)).counts
        for recording in load_population()
    ]
    return MotCounts.sum(counts).compute_scores()


def check_saved_tracker(paths, require, trial_count):
    """Return the tracker that `tune` would save, and its results on the recordings that it was tuned on."""
    settings = TuningSettings(recordings=paths, requirements=require)
    tracker = fit_saved_tracker(paths, settings.requirements, trials=trial_count)
    recordings = load_tuning_recordings(paths)
    inputs = [item.compute_metric_inputs(tracker, item.run_tracker(tracker)) for item in recordings]
    checker = RequirementChecker((), "", settings.specification.threshold, 1 - settings.specification.confidence)
    return tracker, [checker.check_requirement(requirement, inputs) for requirement in settings.requirements]


def run_study(limits, trial_count, seed):
    """Return for each requirement whether the truth is past its bound."""
    require = [f"{name}<{limit}" for name, limit in limits.items()]
    with tempfile.TemporaryDirectory() as directory:
        paths = write_recordings(directory, np.random.default_rng(seed), 10)
        tracker, results = check_saved_tracker(paths, require, trial_count)
        true_scores = compute_true_scores(tracker)
        if any(getattr(true_scores, result.name) > (result.bound or np.inf) for result in results):
            tuning = tune(paths, require=require, trials=trial_count)
            assert tuning.fitted.settings == tracker.settings
            results = tuning.requirements
    return [getattr(true_scores, result.name) > (result.bound or np.inf) for result in results]


def main(study_count=200, trial_count=100):
    with ProcessPoolExecutor() as pool:
        for name, limits in LIMITS.items():
            is_past = np.array(list(pool.map(partial(run_study, limits, trial_count), range(study_count))))
            print(f"{name}: the truth was past {is_past.sum()} of {is_past.size} bounds", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
