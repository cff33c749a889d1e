"""The search space of each tracker type, the objective, and the cross-entropy search that maximizes it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil, log, log2
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from scipy.special import logit, ndtri
from scipy.stats import qmc

from sysuq_ros.core.arrays import FloatArray
from sysuq_ros.evaluation.metric_registry import MaximumEstimate, MetricInputs
from sysuq_ros.evaluation.requirement_checks import RequirementChecker
from sysuq_ros.evaluation.requirements import Requirement
from sysuq_ros.metrics.confidence_intervals import MetricEstimate
from sysuq_ros.metrics.mot import MotCounts
from sysuq_ros.tracking.settings import TrackerSettings
from sysuq_ros.tracking.tracker_types import TrackerType

SEED = 0
SHARED_ROUND_COUNT = 2  # the first rounds, which search every tracker type
FINAL_ROUND_COUNT = 10  # the remaining rounds, which search only the best type
ELITE_FRACTION = 0.4
INITIAL_STEP_SIZE = 0.25  # the standard deviation of a step, as a fraction of each range
FINAL_STEP_SIZE = 0.18
DISTANCE_PENALTY = 0.002  # on the objective, per squared normalized distance from the initial point
OVERFITTING_PENALTY = 0.005  # on the objective of a fitted type, whose trials run on its own training tracks
SAFETY_MARGIN = 0.1  # by which an estimate should stay inside its limit, as a fraction of the limit's slack
MARGIN_PENALTY = 0.3  # on the objective, per unit of missing margin
# A bound must hold with this fraction of the data, since the best of many trials is optimistically biased.
DATA_FRACTION = 0.6
FREE_FALSE_TRACK_RATIO = 1.4  # to the untuned tracker's false tracks
FALSE_TRACK_PENALTY = 0.06  # on the objective, per doubling beyond that ratio
FALSE_TRACK_PSEUDOCOUNT = 3  # added to both counts, since the ratio of small ones is noise
MIN_PRECISION = 0.1  # in the initial `hit_bonus`
MIN_SLACK = 1e-3
MAX_VIOLATION = 1e3  # also the violation of a metric that the recordings cannot measure


class ParameterRange(NamedTuple):
    """The range of one tracker setting. A normalized coordinate runs from 0 at `low` to 1 at `high`."""

    name: str
    low: float
    initial: float  # for mapped scores; chosen on simulated landings, MOT17 and a third of the airborne clips
    high: float
    is_logarithmic: bool = False

    def denormalize(self, coordinate: float) -> float:
        """Return the value at `coordinate`, rounded to the three significant digits that the data can support."""
        if self.is_logarithmic:
            return float(f"{self.low * (self.high / self.low) ** coordinate:.3g}")
        return float(f"{self.low + coordinate * (self.high - self.low):.3g}")

    def normalize(self, value: float) -> float:
        if self.is_logarithmic:
            return log(value / self.low) / log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)


COMMON_RANGES = (
    ParameterRange("min_score", 0.01, 0.06, 0.9, is_logarithmic=True),
    ParameterRange("min_overlap", 0.06, 0.15, 0.35, is_logarithmic=True),
    ParameterRange("leniency", 0, 2, 6),
    ParameterRange("margin", 1, 4, 16, is_logarithmic=True),
    ParameterRange("acceleration_noise", 0.15, 0.7, 3, is_logarithmic=True),
    ParameterRange("measurement_noise", 0.01, 0.04, 0.1, is_logarithmic=True),
    ParameterRange("low_score_noise", 0, 5, 10),
    ParameterRange("box_share", 0, 0.4, 1),
    ParameterRange("duplicate_overlap", 0.2, 0.6, 1),
    ParameterRange("class_overlap", 0.1, 0.2, 0.9, is_logarithmic=True),
    ParameterRange("label_memory", 5, 50, 200, is_logarithmic=True),
    ParameterRange("label_inertia", 1, 2, 4, is_logarithmic=True),
)
SPRT_RANGES = (
    ParameterRange("confirm_at", 0.7, 4.2, 20, is_logarithmic=True),
    ParameterRange("end_at", -0.5, -3.5, -15, is_logarithmic=True),
    ParameterRange("hit_bonus", -2, 0, 3),
    ParameterRange("confirmed_bonus", 0, 1.5, 4),
    ParameterRange("duplicate_penalty", 0, 2, 5),
    ParameterRange("occlusion_discount", 0, 0.65, 0.95),
    ParameterRange("return_bonus", 0, 3.5, 8),
    ParameterRange("headroom", 0.1, 0.4, 10, is_logarithmic=True),
    ParameterRange("miss_ratio", 0.002, 0.03, 0.7, is_logarithmic=True),
)
HIT_COUNT_RANGES = (
    ParameterRange("confirm_hits", 1, 3, 8),
    ParameterRange("confirm_frames", 1, 5, 10),
    ParameterRange("end_misses", 1, 2, 8),
)


class SearchSpace:
    """The searched settings of one tracker type. Those that `base_settings` changes from the default are fixed.

    `precision` is the fraction of all detections that are true positives. Naive adds up the log odds of mapped scores,
    which each include that prior. If it is under a half, `hit_bonus` starts at the value that cancels it.
    """

    def __init__(self, tracker_type: TrackerType, base_settings: TrackerSettings, precision: float) -> None:
        type_ranges = SPRT_RANGES if tracker_type.has_probability else HIT_COUNT_RANGES
        fixed_names = set(base_settings.model_dump(exclude_defaults=True))
        if tracker_type.trainer:
            fixed_names.add("miss_ratio")
        self.tracker_type = tracker_type
        self._ranges = [parameter for parameter in (*COMMON_RANGES, *type_ranges) if parameter.name not in fixed_names]
        self._base_settings = base_settings
        initial_values = {parameter.name: parameter.initial for parameter in self._ranges}
        if not tracker_type.trainer:
            initial_values["hit_bonus"] = -logit(np.clip(precision, MIN_PRECISION, 0.5))
        self.initial_point = np.array(
            [parameter.normalize(initial_values[parameter.name]) for parameter in self._ranges]
        )

    def build_settings(self, point: FloatArray) -> TrackerSettings:
        """Return the settings at the normalized `point`, with `confirm_hits` at most `confirm_frames`."""
        values = {
            parameter.name: parameter.denormalize(coordinate)
            for parameter, coordinate in zip(self._ranges, point.clip(0, 1), strict=True)
        }
        integer_values = {
            name: round(value) for name, value in values.items() if isinstance(getattr(self._base_settings, name), int)
        }
        settings = self._base_settings.model_copy(update=values | integer_values)
        if "confirm_frames" in values:
            return settings.model_copy(update={"confirm_frames": max(settings.confirm_frames, settings.confirm_hits)})
        return settings.model_copy(update={"confirm_hits": min(settings.confirm_frames, settings.confirm_hits)})


class Constraint(NamedTuple):
    """A requirement, and the estimate of its metric in one trial."""

    requirement: Requirement
    estimate: MetricEstimate | MaximumEstimate

    def compute_violation(self) -> float:
        """Return how far the estimate is beyond the limit, or a negative value if it is inside.

        The unit is the slack: the distance between the limit and the metric's perfect value.
        """
        limit, value = self.requirement.limit, self.estimate.value
        if value is None:
            return MAX_VIOLATION
        if self.requirement.definition.higher_is_better:
            return min((limit - value) / max(1 - limit, MIN_SLACK), MAX_VIOLATION)
        return min((value - limit) / max(limit, MIN_SLACK), MAX_VIOLATION)

    def is_verified(self, significance_level: float) -> bool:
        """Return whether the confidence bound meets the limit too."""
        if isinstance(self.estimate, MetricEstimate):
            bounds = self.estimate.compute_bounds(significance_level, DATA_FRACTION)
        else:
            bounds = self.estimate.compute_bounds(significance_level)
        return self.requirement.compute_verdict(bounds) == "holds"


class TrialScore(NamedTuple):
    """Trials are compared lexicographically, and higher is better."""

    feasibility: float  # the negated constraint violation; 0 if every estimate meets its limit
    verified_count: int  # the number of the user's requirements whose bounds meet their limits too
    objective: float  # HOTA / 2 + MOTA / 4 + IDF1 / 4, minus the penalties


def count_false_tracks(metric_inputs: Sequence[MetricInputs]) -> int:
    return sum(len(inputs.coverage.false_track_ids) for inputs in metric_inputs if inputs.coverage)


def score_trial(
    metric_inputs: Sequence[MetricInputs],
    checker: RequirementChecker,
    untuned_false_track_count: int,
    extra_constraints: Sequence[Constraint] = (),
) -> TrialScore:
    """Score one trial from each recording's `metric_inputs`, under the requirements of `checker`.

    If the user set none of the limits, they are met where that is possible. Otherwise the objective alone decides,
    because the trial that is closest to an unreachable limit can be a poor tracker.
    """
    constraints = [
        Constraint(requirement, checker.estimate_metric(requirement, metric_inputs))
        for requirement in checker.requirements
    ]
    constraints += extra_constraints
    violations = np.array([constraint.compute_violation() for constraint in constraints])
    scores = MotCounts.sum([inputs.counts for inputs in metric_inputs]).compute_scores()
    false_track_ratio = (count_false_tracks(metric_inputs) + FALSE_TRACK_PSEUDOCOUNT) / (
        untuned_false_track_count + FALSE_TRACK_PSEUDOCOUNT
    )
    false_track_penalty = FALSE_TRACK_PENALTY * max(log2(false_track_ratio / FREE_FALSE_TRACK_RATIO), 0)
    objective = scores.hota / 2 + (scores.mota + scores.idf1) / 4 - false_track_penalty
    user_constraints = [constraint for constraint in constraints if constraint.requirement.source == "yours"]
    if not user_constraints:
        return TrialScore(feasibility=-float((violations > 0).any()), verified_count=0, objective=objective)
    # A tracker that reports nothing meets every limit that ignores misses, so it must never rank as the closest.
    limits_misses = np.array([constraint.requirement.definition.penalizes_misses for constraint in constraints], bool)
    miss_penalty = 1 / max(1 - scores.miss_rate, MIN_SLACK) ** 2 * (violations[limits_misses] > 0).any()
    missing_margin = float((violations + SAFETY_MARGIN).clip(0, SAFETY_MARGIN).sum())
    return TrialScore(
        feasibility=-float(np.log1p(violations.clip(0)).sum() + np.log1p(miss_penalty)),
        verified_count=sum(constraint.is_verified(checker.significance_level) for constraint in user_constraints),
        objective=objective - MARGIN_PENALTY * missing_margin,
    )


@dataclass(frozen=True)
class Trial:
    space: SearchSpace
    point: FloatArray
    settings: TrackerSettings
    score: TrialScore


def search_settings(
    spaces: Sequence[SearchSpace], trial_count: int, run_trial: Callable[[SearchSpace, TrackerSettings], TrialScore]
) -> Trial:
    """Return the best trial that the cross-entropy method finds in about `trial_count` calls of `run_trial`.

    A single track identity can make a trial look best by chance, so the result is normally the mean of an elite set,
    and not its best member.
    """
    rng = np.random.default_rng(SEED)
    population_size = max(trial_count // (SHARED_ROUND_COUNT * len(spaces) + FINAL_ROUND_COUNT), 2)
    get_score = attrgetter("score")

    def evaluate_point(space: SearchSpace, point: FloatArray) -> Trial:
        point = 1 - np.abs(1 - np.abs(point))  # reflected at both ends of each range
        settings = space.build_settings(point)
        score = run_trial(space, settings)
        squared_distance = float(((point - space.initial_point) ** 2).sum())
        penalty = DISTANCE_PENALTY * squared_distance + OVERFITTING_PENALTY * bool(space.tracker_type.trainer)
        return Trial(space, point, settings, score._replace(objective=score.objective - penalty))

    def run_round(centre: Trial, step_size: float) -> tuple[Trial, Trial]:
        """Sample a population around `centre`, and return the trial at its elite's mean and its best trial."""
        steps = ndtri(qmc.LatinHypercube(len(centre.point), seed=rng).random(population_size - 1))
        samples = [evaluate_point(centre.space, centre.point + step_size * step) for step in steps]
        elite = sorted([centre, *samples], key=get_score, reverse=True)[: ceil(ELITE_FRACTION * population_size)]
        return evaluate_point(centre.space, np.mean([trial.point for trial in elite], axis=0)), elite[0]

    initial_trials = [evaluate_point(space, space.initial_point) for space in spaces]
    centres = [trial for trial in initial_trials if len(trial.point)]
    best_samples = []
    step_sizes = np.geomspace(INITIAL_STEP_SIZE, FINAL_STEP_SIZE, SHARED_ROUND_COUNT + FINAL_ROUND_COUNT)
    for round_index, step_size in enumerate(step_sizes):
        if round_index == SHARED_ROUND_COUNT:
            centres = sorted(centres, key=get_score)[-1:]
        round_results = [run_round(centre, step_size) for centre in centres]
        centres = [mean for mean, _ in round_results]
        best_samples += [best for _, best in round_results]
    best_mean = max([*initial_trials, *centres], key=get_score)
    # A single sample wins only by meeting requirements that the mean does not.
    return max(
        [best_mean, *sorted(best_samples, key=get_score, reverse=True)],
        key=lambda trial: (trial.score.feasibility, trial.score.verified_count),
    )
