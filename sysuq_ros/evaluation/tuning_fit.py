"""Fit one tuned tracker to labelled recordings: the score map, the settings, the box correction and the rest."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from math import ceil
from operator import add
from typing import NamedTuple

import numpy as np
from scipy.special import logit

from sysuq_ros.core.arrays import BoolArray, IntArray
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.numerics import fit_logistic_regression
from sysuq_ros.core.progress import AdvanceCallback
from sysuq_ros.core.provenance import Provenance
from sysuq_ros.evaluation.advisory_results import AdvisoryRun, AdvisoryScorer
from sysuq_ros.evaluation.cross_validation import TrackerSchedule, iter_training_samples
from sysuq_ros.evaluation.margin_fitting import compute_edge_errors, fit_box_margins, pair_with_truth
from sysuq_ros.evaluation.metric_registry import MetricInputs, compute_metric_inputs
from sysuq_ros.evaluation.requirement_checks import RequirementChecker
from sysuq_ros.evaluation.requirements import Requirement
from sysuq_ros.evaluation.settings import ScoringSettings, TuningSettings
from sysuq_ros.evaluation.subset_scoring import SubsetScorer, add_advisory
from sysuq_ros.evaluation.trackers import get_reported_tracks, merge_tracks, run_fallback_tracker
from sysuq_ros.evaluation.tuning_box_correction import fit_box_correction
from sysuq_ros.evaluation.tuning_search import (
    Constraint,
    SearchSpace,
    TrialScore,
    count_false_tracks,
    score_trial,
    search_settings,
)
from sysuq_ros.metrics.confidence_intervals import MetricEstimate, make_binomial_bounds
from sysuq_ros.metrics.matching import TrackOverlaps, match_detections
from sysuq_ros.metrics.mot import compute_mot_counts
from sysuq_ros.metrics.object_coverage import compute_object_coverage
from sysuq_ros.metrics.score_map_fitting import ScoreHistogram, fit_score_map
from sysuq_ros.metrics.track_costs import ErrorRate, EvaluatedTracks, count_decision_errors, evaluate_tracks
from sysuq_ros.metrics.units import Unit, estimate_by_group
from sysuq_ros.recordings.recording import Recording
from sysuq_ros.tracking.box_correction import BoxCorrection
from sysuq_ros.tracking.box_margins import BoxMargins
from sysuq_ros.tracking.existence_probability import ExistenceModel
from sysuq_ros.tracking.fitted_tracker import FittedTracker
from sysuq_ros.tracking.fitting import NotFittableError, TrainingStatistics, fit_from_statistics
from sysuq_ros.tracking.settings import TrackerSettings
from sysuq_ros.tracking.track_log import TrackLog
from sysuq_ros.tracking.tracker import Tracker
from sysuq_ros.tracking.tracker_types import TRACKER_TYPES

FALSE_ALERT_METRICS = ("false_alerts_per_hour", "false_alert_share")
MAX_FALSE_CONFIRMATION_RATE = 0.99
EXISTENCE_REGULARIZATION = 20.0  # strong, since the frames of a track are highly correlated
PROBE_WEIGHT = 0.1  # small enough that no feature saturates the existence probability


@dataclass(frozen=True)
class TuningRecording:
    """A recording or a segment of one. It caches what does not depend on the tracker."""

    recording: Recording
    settings: ScoringSettings
    unit: Unit | None = None

    @cached_property
    def object_indices(self) -> IntArray:
        """The result of `match_detections`, with one element per detection."""
        recording = self.recording
        return match_detections(
            recording.detections, recording.truth, recording.evaluated_mask, self.settings.match_iou
        )

    @cached_property
    def subset_scorer(self) -> SubsetScorer:
        return SubsetScorer(self.settings, self.recording)

    @cached_property
    def _advisory_scorer(self) -> AdvisoryScorer:
        return AdvisoryScorer(self.recording, self.settings.incursions)

    @cached_property
    def _fallback_tracks(self) -> Boxes:
        return run_fallback_tracker(self.recording.detections, self.recording)

    @cached_property
    def untuned_inputs(self) -> MetricInputs:
        """The metric inputs of the fallback tracker, which is Naive at its defaults."""
        return compute_metric_inputs(self.recording, self._fallback_tracks, self.settings.match_iou, None)

    def run_tracker(self, tracker: Tracker, detections: Boxes | None = None) -> TrackLog:
        """Run `tracker` on the recording's detections, or on `detections`: the same boxes with other scores."""
        detections = self.recording.detections if detections is None else detections
        return TrackerSchedule([tracker], [0]).run(detections, self.recording)

    def compute_metric_inputs(self, tracker: Tracker, log: TrackLog) -> MetricInputs:
        recording, tracks = self.recording, get_reported_tracks(log, tracker.design)
        overlaps = TrackOverlaps.from_boxes(tracks, recording.truth, recording.labelled_mask, self.settings.match_iou)
        return replace(
            self.untuned_inputs,  # its other fields do not depend on the tracker
            counts=compute_mot_counts(overlaps),
            coverage=compute_object_coverage(overlaps),
            unit=self.unit,
            subsets=self.subset_scorer.score_tracks(tracks),
        )

    def score_advisory(self, log: TrackLog, with_fallback: bool, margins: BoxMargins | None) -> AdvisoryRun:
        """Score the advisory of the confirmed tracks and, with `with_fallback`, those of the fallback tracker."""
        tracks = log.get_confirmed_boxes()
        if with_fallback:
            tracks = merge_tracks(tracks, self._fallback_tracks)
        return self._advisory_scorer.score(tracks, self.recording.detections, None, keep_states=False, margins=margins)

    def evaluate_tracks(self, log: TrackLog) -> EvaluatedTracks:
        truth, evaluated_mask = self.recording.truth, self.recording.evaluated_mask
        return evaluate_tracks(log, self.object_indices, truth[evaluated_mask[truth.frame]], evaluated_mask)

    def count_false_confirmations(self, log: TrackLog) -> ErrorRate:
        return count_decision_errors(self.evaluate_tracks(log)).false_confirmations

    def compute_row_masks(self, log: TrackLog) -> tuple[BoolArray, BoolArray]:
        """Return two masks over the rows of `log`: the tracks that the labels can evaluate, and the real tracks."""
        tracks = self.evaluate_tracks(log)
        return np.isin(log.boxes.id, tracks.id), np.isin(log.boxes.id, tracks.id[tracks.is_real])


class TuningFit(NamedTuple):
    """A tuned tracker, and its result on the recordings that it was tuned on."""

    tracker: FittedTracker
    is_feasible: bool  # whether its estimates meet every requirement


class Tuner:
    """Fits tuned trackers under fixed settings and requirements. It calls `advance` after each trial."""

    def __init__(self, settings: TuningSettings, requirements: Sequence[Requirement], advance: AdvanceCallback) -> None:
        self._settings = settings
        self._advance = advance
        self._significance_level = 1 - settings.specification.confidence
        self._confirmation_requirement = build_confirmation_requirement(settings.tracker)
        requirements = [requirement for requirement in requirements if not requirement.definition.is_detector_metric]
        self._checker = RequirementChecker(requirements, "", settings.specification.threshold, self._significance_level)
        self._needs_advisory = any(requirement.definition.needs_zone for requirement in requirements)
        self._limits_false_alerts = any(requirement.metric in FALSE_ALERT_METRICS for requirement in requirements)

    def fit(self, samples: Sequence[TuningRecording], histograms: Sequence[ScoreHistogram]) -> TuningFit:
        """Fit the score map to `histograms`, and search the tracker settings on `samples`."""
        score_map = fit_score_map(histograms)
        mapped_detections = [score_map.apply(sample.recording.detections) for sample in samples]
        sample_detections = list(zip(samples, mapped_detections, strict=True))
        fit_by_type = self._fit_tracker_types(
            [replace(sample.recording, detections=detections) for sample, detections in sample_detections]
        )

        def run_trial(space: SearchSpace, settings: TrackerSettings) -> TrialScore:
            name = space.tracker_type.name
            fitted = fit_by_type[name]
            tracker = Tracker(name, fitted and fitted.model_copy(update={"settings": settings}), settings)
            logs = [sample.run_tracker(tracker, detections) for sample, detections in sample_detections]
            self._advance()
            metric_inputs = self._compute_metric_inputs(tracker, samples, logs, not self._limits_false_alerts)
            return self._score_trial(metric_inputs, samples, logs)

        bins = reduce(add, histograms).bins
        precision = float(bins.true_positive_counts.sum()) / max(int(bins.counts.sum()), 1)
        spaces = [SearchSpace(TRACKER_TYPES[name], self._settings.tracker, precision) for name in fit_by_type]
        best_trial = search_settings(spaces, self._settings.trials, run_trial)
        type_fit = fit_by_type[best_trial.space.tracker_type.name]
        tuned = FittedTracker(
            design=best_trial.space.tracker_type.name,
            settings=best_trial.settings,
            origin=Provenance(),
            numbers=type_fit.numbers if type_fit else (),
            score_map=score_map,
        )
        if not self._confirmation_requirement:
            tuned = self._calibrate_confirmation_rate(tuned, samples)
        tuned = _fit_existence_model(tuned, samples)
        fit = self._check_fit(_fit_margins(tuned, samples), samples)
        if correction := _fit_box_correction(tuned, samples):
            corrected = _fit_margins(tuned.model_copy(update={"box_correction": correction}), samples)
            corrected_fit = self._check_fit(corrected, samples)
            if corrected_fit.is_feasible >= fit.is_feasible:  # the search did not see the correction
                return corrected_fit
        return fit

    def _fit_tracker_types(self, recordings: Sequence[Recording]) -> dict[str, FittedTracker | None]:
        """Return each searchable type's fit, or None if it needs none. A type with too little data is excluded."""
        settings = self._settings
        tracker_types = [TRACKER_TYPES[name] for name in dict.fromkeys(settings.designs)]
        counts = [
            TrainingStatistics.from_samples(iter_training_samples(recording, settings), tracker_types)
            for recording in recordings
        ]
        fit_by_type: dict[str, FittedTracker | None] = {}
        for tracker_type in tracker_types:
            with suppress(NotFittableError):
                fit_by_type[tracker_type.name] = (
                    fit_from_statistics(tracker_type, counts, settings.tracker, Provenance())
                    if tracker_type.trainer
                    else None
                )
        if not fit_by_type:
            raise InputError(
                f"there are too few tracks to fit {', '.join(settings.designs)}: add labelled recordings, or search "
                "naive too"
            )
        return fit_by_type

    def _calibrate_confirmation_rate(self, tuned: FittedTracker, samples: Sequence[TuningRecording]) -> FittedTracker:
        """Set `false_confirmation` to an upper bound on the measured rate, and keep the thresholds.

        Wald's nominal rate does not apply to tuned thresholds.
        """
        tracker = Tracker(fitted=tuned)
        error_rates = [sample.count_false_confirmations(sample.run_tracker(tracker)) for sample in samples]
        estimate = estimate_false_confirmation_rate(error_rates, [sample.unit for sample in samples])
        _, upper_bound = estimate.compute_bounds(self._significance_level)
        rate = min(ceil(100 * upper_bound) / 100, MAX_FALSE_CONFIRMATION_RATE)
        end_at, confirm_at = tuned.settings.bounds
        update = {"false_confirmation": rate, "end_at": end_at, "confirm_at": confirm_at}
        return tuned.model_copy(update={"settings": tuned.settings.model_copy(update=update)})

    def _check_fit(self, tuned: FittedTracker, samples: Sequence[TuningRecording]) -> TuningFit:
        """Check the requirements on `samples`.

        The fallback tracker is disabled only if that reduces the violation under a limit on false alerts.
        """
        tracker = Tracker(fitted=tuned)
        logs = [sample.run_tracker(tracker) for sample in samples]
        metric_inputs = self._compute_metric_inputs(tracker, samples, logs, with_fallback=True)
        feasibility = self._score_trial(metric_inputs, samples, logs).feasibility
        alerts_alone = False
        if self._limits_false_alerts:
            standalone_inputs = self._compute_metric_inputs(tracker, samples, logs, with_fallback=False)
            standalone_feasibility = self._score_trial(standalone_inputs, samples, logs).feasibility
            if alerts_alone := standalone_feasibility > feasibility:
                feasibility = standalone_feasibility
        return TuningFit(tuned.model_copy(update={"alerts_alone": alerts_alone}), is_feasible=feasibility == 0)

    def _compute_metric_inputs(
        self, tracker: Tracker, samples: Sequence[TuningRecording], logs: Sequence[TrackLog], with_fallback: bool
    ) -> list[MetricInputs]:
        """Return each sample's metric inputs, with only the parts that the requirements need."""
        metric_inputs = []
        for sample, log in zip(samples, logs, strict=True):
            inputs = sample.compute_metric_inputs(tracker, log)
            if self._needs_advisory:
                inputs = add_advisory(inputs, sample.score_advisory(log, with_fallback, tracker.box_margins))
            metric_inputs.append(inputs)
        return metric_inputs

    def _score_trial(
        self, metric_inputs: Sequence[MetricInputs], samples: Sequence[TuningRecording], logs: Sequence[TrackLog]
    ) -> TrialScore:
        untuned_false_track_count = count_false_tracks([sample.untuned_inputs for sample in samples])
        if not self._confirmation_requirement:
            return score_trial(metric_inputs, self._checker, untuned_false_track_count)
        error_rates = [sample.count_false_confirmations(log) for sample, log in zip(samples, logs, strict=True)]
        estimate = estimate_false_confirmation_rate(error_rates, [sample.unit for sample in samples])
        constraint = Constraint(self._confirmation_requirement, estimate)
        return score_trial(metric_inputs, self._checker, untuned_false_track_count, [constraint])


def build_confirmation_requirement(settings: TrackerSettings) -> Requirement | None:
    """Return the user's limit on the fraction of false tracks that are confirmed, or None if there is none.

    It is checked like a false positive rate. `evaluate` cannot require this metric, since adding clutter that is
    correctly rejected would improve it.
    """
    if "false_confirmation" not in settings.model_fields_set:
        return None
    return Requirement("false_positive_rate", None, settings.false_confirmation)


def estimate_false_confirmation_rate(error_rates: Sequence[ErrorRate], units: Sequence[Unit | None]) -> MetricEstimate:
    """Estimate the fraction of false tracks that are confirmed, from each recording's counts."""

    def estimate_rows(rows: Sequence[ErrorRate]) -> MetricEstimate:
        counts = [error_rate.count for error_rate in rows]
        totals = [error_rate.of for error_rate in rows]
        return MetricEstimate.from_ratio(counts, totals, count_bounds=make_binomial_bounds(sum(counts), sum(totals)))

    return estimate_by_group(estimate_rows, error_rates, units)


def _fit_box_correction(tuned: FittedTracker, samples: Sequence[TuningRecording]) -> BoxCorrection | None:
    tracker = Tracker(fitted=tuned)
    return fit_box_correction(
        [pair_with_truth(item.recording, item.run_tracker(tracker).get_confirmed_boxes()) for item in samples]
    )


def _fit_margins(tuned: FittedTracker, samples: Sequence[TuningRecording]) -> FittedTracker:
    tracker = Tracker(fitted=tuned)
    errors = [compute_edge_errors(item.recording, item.run_tracker(tracker).get_confirmed_boxes()) for item in samples]
    return tuned.model_copy(update={"margins": fit_box_margins(errors)})


def _fit_existence_model(tuned: FittedTracker, samples: Sequence[TuningRecording]) -> FittedTracker:
    """Return `tuned` with a logistic model of whether a track is real, if its type has an existence probability.

    Each feature is read from a run in which only that feature has a weight, so the regression gets exactly the values
    that the tracker computes.
    """
    if not TRACKER_TYPES[tuned.design].has_probability:
        return tuned
    feature_names = list(ExistenceModel.model_fields)
    feature_columns = []
    for name in feature_names:
        probe_model = ExistenceModel(**(dict.fromkeys(feature_names, 0.0) | {name: PROBE_WEIGHT}))
        tracker = Tracker(fitted=tuned.model_copy(update={"existence": probe_model}))
        logs = [sample.run_tracker(tracker) for sample in samples]
        feature_columns.append(logit(np.concatenate([log.boxes.score for log in logs])) / PROBE_WEIGHT)
    # The existence model does not affect the rows of a log, so the last run's logs apply to every feature.
    is_evaluated, is_real = np.hstack(
        [sample.compute_row_masks(log) for sample, log in zip(samples, logs, strict=True)]
    )
    features = np.column_stack(feature_columns)[is_evaluated]
    prior_weights = np.array([name == "mean_score" for name in feature_names], np.float64)
    targets = is_real[is_evaluated].astype(np.float64)
    weights = fit_logistic_regression(
        features, targets, np.ones(len(features)), prior_weights, EXISTENCE_REGULARIZATION
    )
    existence_model = ExistenceModel(**dict(zip(feature_names, weights.tolist(), strict=True)))
    return tuned.model_copy(update={"existence": existence_model})
