"""Measure how often `evaluate` and `tune` give a wrong verdict, in studies drawn from real clips.

The 81 airborne clips that the detector was not trained on are the population. A study draws clips with replacement, and
each draw is an independent recording. A limit at the true value makes either verdict wrong. A limit at a factor of 3
from it, on the odds for a fraction, leaves ample room.

A full search in each study would take days. So a fit here selects among 24 settings of the Naive tracker, whose counts
are computed once. The folds, the bounds and the verdict are those of `tune`.

Usage: SYSUQ_DATA=... python -m benchmarks.real_verdicts [STUDY_COUNT]
"""

import sys
from dataclasses import replace
from itertools import product

import numpy as np

from benchmarks.airborne import get_model_path, list_held_out_clips
from sysuq_ros.datasets.dataset import load_tracking_dataset
from sysuq_ros.evaluation.detector_results import compute_detector_statistics
from sysuq_ros.evaluation.metric_registry import METRICS, MetricContext, estimate_metric
from sysuq_ros.evaluation.recording_matches import match_boxes
from sysuq_ros.evaluation.requirement_checks import RequirementChecker
from sysuq_ros.evaluation.requirements import Requirement
from sysuq_ros.evaluation.settings import TuningSettings
from sysuq_ros.evaluation.tuning import assign_folds, widen_to_final_tracker
from sysuq_ros.evaluation.tuning_fit import TuningRecording
from sysuq_ros.metrics.confidence_intervals import MetricScale
from sysuq_ros.tracking.settings import TrackerSettings
from sysuq_ros.tracking.tracker import Tracker

CLIP_COUNTS = (5, 12, 40)
EVALUATED_METRICS = ("recall", "precision", "miss_rate", "false_positive_rate", "false_tracks_per_hour")
TUNED_METRICS = ("miss_rate", "false_positive_rate")
CANDIDATES = [
    TrackerSettings(hit_bonus=hit_bonus, min_score=min_score)
    for hit_bonus, min_score in product((-1, -0.5, 0, 0.5, 1, 2), (0, 0.3, 0.45, 0.6))
]
DEFAULT_CANDIDATE = 8
ROOM_FACTOR = 3
CHECKER = RequirementChecker((), "naive", threshold=0.4, significance_level=0.05)


def load_counts(settings):
    """Return the metric inputs of each candidate on each clip."""
    counts = [[] for _ in CANDIDATES]
    for recording in load_tracking_dataset(settings).iter_recordings():
        matches = match_boxes(recording, recording.detections, settings.match_iou)
        detector = compute_detector_statistics(recording, matches, settings.specification, None)
        clip = TuningRecording(recording, settings)
        for candidate_counts, candidate in zip(counts, CANDIDATES, strict=True):
            tracker = Tracker("naive", settings=candidate)
            inputs = clip.compute_metric_inputs(tracker, clip.run_tracker(tracker))
            candidate_counts.append(replace(inputs, detector=detector))
    return counts


def compute_truth(metric, clips):
    return estimate_metric(metric, clips, MetricContext(CHECKER.threshold)).value


def classify_interval(metric, truth, interval):
    """Return whether it gives a wrong pass and a wrong fail at the limit, and a right pass and fail with ample room."""
    definition = METRICS[metric]
    bounds = (-np.inf if interval[0] is None else interval[0], np.inf if interval[1] is None else interval[1])
    limits = truth * np.array([ROOM_FACTOR, 1 / ROOM_FACTOR])
    if definition.scale is MetricScale.FRACTION:
        limits /= limits + 1 - truth
    loose_limit, strict_limit = limits[::-1] if definition.higher_is_better else limits
    at_truth, at_loose, at_strict = (
        Requirement(metric, None, limit).compute_verdict(bounds) for limit in (truth, loose_limit, strict_limit)
    )
    return at_truth == "holds", at_truth == "fails", at_loose == "holds", at_strict == "fails"


def check_metric(metric, truth, clips):
    return CHECKER.check_requirement(Requirement(metric, None, truth), clips)


def measure_evaluation(clips, metric, studies):
    truth = compute_truth(metric, clips)
    results = (check_metric(metric, truth, [clips[index] for index in study]) for study in studies)
    return np.mean([classify_interval(metric, truth, result.interval) for result in results], axis=0)


def measure_tuning(counts, studies):
    """Each fit takes the fewest false positives at a miss rate under that of the default on all clips."""
    sums = np.array(
        [[(c.counts.truth_count, c.counts.match_count, c.counts.track_box_count) for c in row] for row in counts]
    )
    truths = {metric: [compute_truth(metric, clips) for clips in counts] for metric in TUNED_METRICS}
    max_miss_rate = truths["miss_rate"][DEFAULT_CANDIDATE]

    def select_candidate(indices):
        truth_counts, match_counts, box_counts = sums[:, indices].sum(axis=1).T
        violations = (1 - match_counts / truth_counts - max_miss_rate).clip(0)
        return np.lexsort((box_counts - match_counts, violations))[0]

    outcomes = {metric: [] for metric in TUNED_METRICS}
    for study in studies:
        held_out = []
        for fold in assign_folds(np.arange(len(study)), []):
            candidate = select_candidate(np.delete(study, fold))
            held_out += [counts[candidate][index] for index in study[fold]]
        final = select_candidate(study)
        for metric in TUNED_METRICS:
            truth = truths[metric][final]
            result = widen_to_final_tracker(
                Requirement(metric, None, truth),
                check_metric(metric, truth, held_out),
                check_metric(metric, truth, [counts[final][index] for index in study]),
            )
            outcomes[metric].append(classify_interval(metric, truth, result.interval))
    return {metric: np.mean(rows, axis=0) for metric, rows in outcomes.items()}


def print_rates(counts, study_count):
    print("command, metric, clips: wrong pass, wrong fail at the limit; right pass, right fail with ample room")
    for clip_count in CLIP_COUNTS:
        studies = np.random.default_rng(clip_count).integers(len(counts[0]), size=(study_count, clip_count))
        rates = {
            f"evaluate, {metric}": measure_evaluation(counts[DEFAULT_CANDIDATE], metric, studies)
            for metric in EVALUATED_METRICS
        }
        studies = np.random.default_rng((clip_count, 1)).integers(len(counts[0]), size=studies.shape)
        rates |= {f"tune, {metric}": row for metric, row in measure_tuning(counts, studies).items()}
        for name, row in rates.items():
            print(f"{name}, {clip_count}: {', '.join(f'{rate:.1%}' for rate in row)}", flush=True)


def main(study_count=1000):
    settings = TuningSettings(recordings=list_held_out_clips(), detector={"model": get_model_path()})
    print_rates(load_counts(settings), study_count)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
