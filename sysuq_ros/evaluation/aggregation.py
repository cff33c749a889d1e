"""The aggregate stage: add up the recordings' results into the sections of `EvaluationResults`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from sysuq_ros import __version__
from sysuq_ros.datasets.dataset import Dataset
from sysuq_ros.evaluation.advisory_results import (
    AdvisoryRun,
    AdvisorySweep,
    MonitorBenefit,
    MonitorResult,
    build_advisory_result,
    build_zone_results,
    find_blind_spots,
    find_requirement_blind_spots,
)
from sysuq_ros.evaluation.cross_validation import CrossValidation
from sysuq_ros.evaluation.detector_results import ModelFile, build_detector_result
from sysuq_ros.evaluation.evidence import Evidence
from sysuq_ros.evaluation.metric_registry import MetricContext, MetricInputs, estimate_metric
from sysuq_ros.evaluation.recommendation import TrackerCandidate, recommend_tracker
from sysuq_ros.evaluation.recording_summary import RecordingSummary
from sysuq_ros.evaluation.requirement_checks import (
    RequirementChecker,
    RequirementSuite,
    find_tolerated_samples,
    get_tolerated_range,
)
from sysuq_ros.evaluation.requirements import Requirement
from sysuq_ros.evaluation.results import EvaluationDetails, EvaluationResults, SweepSample
from sysuq_ros.evaluation.robustness import (
    Robustness,
    build_robustness,
    compute_joint_size,
    describe_sweep,
    has_sublevel_sets,
)
from sysuq_ros.evaluation.run_metadata import RunMetadata
from sysuq_ros.evaluation.scoring import RecordingResult
from sysuq_ros.evaluation.settings import EvaluationSettings, RobustnessSettings
from sysuq_ros.evaluation.slices import aggregate_slices
from sysuq_ros.evaluation.specification_results import build_specification_result
from sysuq_ros.evaluation.timeline import find_suspect_segments
from sysuq_ros.evaluation.tracker_results import TrackerResult, TrackRows, add_decision_errors
from sysuq_ros.metrics.mot import MotCounts
from sysuq_ros.metrics.units import get_group_indices
from sysuq_ros.perturbations.schedule import UNPERTURBED, PerturbationChain
from sysuq_ros.tracking.tracker_types import TRACKER_TYPES

SWEPT_DETECTOR_METRICS = ("recall", "precision", "ap", "ap50", "dece")

RecordingResults = Mapping[str, RecordingResult]  # by recording name, in the dataset's order


def aggregate_results(
    settings: EvaluationSettings,
    dataset: Dataset,
    requirements: Sequence[Requirement],
    cross_validation: CrossValidation | None,
    recording_results: RecordingResults,
    evidence: Evidence | None,
    provenance_warnings: Sequence[str],
) -> EvaluationResults:
    """Build every section that needs no further pass over the recordings.

    Args:
        settings: The evaluation's settings, which the results store.
        dataset: Read only for its summaries.
        requirements: The resolved requirements; empty without labels.
        cross_validation: The built-in trackers, or None if nothing was tracked.
        recording_results: The score stage's output.
        evidence: The groups, and the checks that a pass needs; None without labels.
        provenance_warnings: Differences from what a fitted tracker or calibration was made for.
    """
    results = EvaluationResults(
        version=__version__,
        labelled=dataset.has_labels,
        recordings=_summarize_recordings(dataset, recording_results, provenance_warnings),
        settings=settings,
        details=EvaluationDetails(
            provenance=RunMetadata.from_dataset(dataset),
            input_files=dataset.get_input_files(),
            has_model=dataset.model is not None,
            recordings_with_images=frozenset(metadata.name for metadata in dataset.metadata if metadata.images),
        ),
    )
    if evidence is None:
        timelines = {name: result.timeline for name, result in recording_results.items() if result.timeline}
        return replace(results, stretches=find_suspect_segments(timelines))
    results = _add_detector_sections(results, dataset, recording_results)
    if cross_validation:
        results = _add_tracker_sections(results, requirements, cross_validation, recording_results)
    else:
        results = _add_untracked_sections(results, requirements, dataset, evidence, recording_results)
    verdict = evidence.compute_verdict(result.verdict for result in results.requirements)
    results = replace(results, verdict=verdict, doubts=evidence.input_warnings, groups=evidence.groups)
    return results if evidence.allows_pass else _remove_tolerated_ranges(results)


def _remove_tolerated_ranges(results: EvaluationResults) -> EvaluationResults:
    """Remove what the sweep shows to be tolerated, which is a pass at each of its samples."""
    trackers = {
        name: replace(tracker, tolerated=tracker.tolerated and [False] * len(tracker.tolerated), operating_range=None)
        for name, tracker in results.trackers.items()
    }
    samples = [replace(sample, tolerated=False) for sample in results.detector_sweep]
    return replace(results, trackers=trackers, detector_sweep=samples, operating_range=None)


def _summarize_recordings(
    dataset: Dataset, recording_results: RecordingResults, provenance_warnings: Sequence[str]
) -> list[RecordingSummary]:
    """Return each recording's summary. The first also lists `provenance_warnings`."""
    return [
        RecordingSummary.from_metadata(
            metadata,
            dataset.get_object_count(index),
            dataset.get_detection_count(index),
            [
                *dataset.collect_recording_warnings(index),
                *(provenance_warnings if index == 0 else ()),
                *recording_results[metadata.name].warnings,
            ],
        )
        for index, metadata in enumerate(dataset.metadata)
    ]


def _get_detector_inputs(recording_results: RecordingResults, chain: PerturbationChain) -> list[MetricInputs]:
    return [inputs for result in recording_results.values() for inputs in result.detector_inputs[chain]]


def _add_detector_sections(
    results: EvaluationResults, dataset: Dataset, recording_results: RecordingResults
) -> EvaluationResults:
    settings = results.settings
    statistics = [inputs.detector for inputs in _get_detector_inputs(recording_results, UNPERTURBED) if inputs.detector]
    slice_sums = (result.error_analysis.slice_sums for result in recording_results.values() if result.error_analysis)
    return replace(
        results,
        detector=build_detector_result(
            statistics,
            ModelFile.from_model(dataset.model) if dataset.model else None,
            dataset.count_unmatched_detections(),
            dataset.count_unmatched_labels(),
            (result.error_analysis.confusion for result in recording_results.values() if result.error_analysis),
        ),
        slices=aggregate_slices(slice_sums, 1 - settings.specification.confidence),
        sweep=describe_sweep(
            settings.robustness,
            was_run=len(dataset.perturbation_chains) > 1,
            has_model=dataset.model is not None,
            has_images=all(metadata.images for metadata in dataset.metadata),
        ),
    )


def _add_untracked_sections(
    results: EvaluationResults,
    requirements: Sequence[Requirement],
    dataset: Dataset,
    evidence: Evidence,
    recording_results: RecordingResults,
) -> EvaluationResults:
    """Check the requirements on the detector alone, on unperturbed images and over the sweep."""
    assert results.sweep
    specification, robustness = results.settings.specification, results.settings.robustness
    metric_inputs = {chain: _get_detector_inputs(recording_results, chain) for chain in dataset.perturbation_chains}
    checker = RequirementChecker(requirements, "", specification.threshold, 1 - specification.confidence)
    samples = []
    if not results.sweep.skipped:
        tolerated = find_tolerated_samples(
            lambda chain: checker.compute_verdict(metric_inputs[chain]) == "holds", robustness
        )
        for point, chain, is_tolerated in zip(
            results.sweep.points, robustness.build_perturbation_chains(), tolerated, strict=True
        ):
            metrics = {
                name: estimate_metric(name, metric_inputs[chain], MetricContext(0)).value
                for name in SWEPT_DETECTOR_METRICS
            }
            samples.append(SweepSample(point=point, tolerated=is_tolerated, **metrics))
    return replace(
        results,
        requirements=[
            checker.check_requirement(requirement, metric_inputs[UNPERTURBED]) for requirement in requirements
        ],
        untracked=dataset.get_untrackable_reason(),
        units=len(evidence.groups),
        unit=evidence.unit_name,
        detector_sweep=samples,
        operating_range=get_tolerated_range([sample.tolerated for sample in samples], robustness),
    )


class _TrackerRuns:
    """One tracker's runs on all recordings."""

    def __init__(self, tracker_name: str, recording_results: RecordingResults) -> None:
        runs_by_recording = {name: result.tracker_runs[tracker_name] for name, result in recording_results.items()}
        chains = next(iter(runs_by_recording.values()))
        self._by_chain = {chain: [runs[chain] for runs in runs_by_recording.values()] for chain in chains}
        self.unperturbed = {name: run for name, runs in runs_by_recording.items() if (run := runs[UNPERTURBED])}
        self.existence_results = [run.existence for run in self.unperturbed.values() if run.existence]
        self.advisory_runs = {name: run.advisory for name, run in self.unperturbed.items() if run.advisory}

    def get_mot_counts(self) -> dict[PerturbationChain, list[MotCounts | None]]:
        """Return each recording's counts under each chain; None where the tracker failed."""
        return {
            chain: [run.metric_inputs.counts if run else None for run in runs] for chain, runs in self._by_chain.items()
        }

    def get_metric_inputs(self, chain: PerturbationChain = UNPERTURBED) -> list[MetricInputs]:
        """Return the metric inputs of the recordings on which the tracker ran."""
        return [run.metric_inputs for run in self._by_chain[chain] if run]

    def is_complete(self, chain: PerturbationChain) -> bool:
        """Return whether the tracker ran on every recording under `chain`."""
        return chain in self._by_chain and all(self._by_chain[chain])

    def get_advisory_sweep(self, chains: Sequence[PerturbationChain]) -> list[list[AdvisoryRun]] | None:
        """Return each recording's advisory under each of `chains`, or None unless all of them exist."""
        if not self.advisory_runs or not all(map(self.is_complete, chains)):
            return None
        return [[run.advisory for run in self._by_chain[chain] if run and run.advisory] for chain in chains]


def _add_tracker_sections(
    results: EvaluationResults,
    requirements: Sequence[Requirement],
    cross_validation: CrossValidation,
    recording_results: RecordingResults,
) -> EvaluationResults:
    settings = results.settings
    specification = settings.specification
    tracker_names = list(next(iter(recording_results.values())).tracker_runs)
    runs = {name: _TrackerRuns(name, recording_results) for name in tracker_names}
    metric_inputs = {name: runs[name].get_metric_inputs() for name in tracker_names}
    custom_trackers = [name for name in tracker_names if name not in TRACKER_TYPES]
    suite = RequirementSuite(requirements, specification, list(cross_validation.trackers), custom_trackers)
    group_indices = get_group_indices([inputs.unit for inputs in metric_inputs[tracker_names[0]]])
    robustness = {
        name: build_robustness(runs[name].get_mot_counts(), group_indices, settings.robustness)
        for name in tracker_names
    }
    trackers = {
        name: _build_tracker_result(runs[name], suite.create_checker(name), robustness[name], settings.robustness)
        for name in tracker_names
    }
    candidates = {}
    for name, tracker in cross_validation.trackers.items():
        decision_errors = [existence.decision_errors for existence in runs[name].existence_results]
        trackers[name] = add_decision_errors(trackers[name], decision_errors, tracker.fitted_on)
        meets_requirements = suite.create_checker(name).is_met_by_estimates(metric_inputs[name])
        candidates[name] = TrackerCandidate(metric_inputs[name], meets_requirements, trackers[name].verdict)
    recommendation = recommend_tracker(candidates, MetricContext(specification.threshold), specification.confidence)
    results = replace(
        results,
        requirements=suite.check_requirements(metric_inputs, recommendation.design),
        unfitted=cross_validation.unfitted,
        trackers=trackers,
        robustness=robustness,
        recommendation=recommendation,
    )
    existence_results = {
        name: runs[name].existence_results
        for name, tracker in cross_validation.trackers.items()
        if tracker.design.has_probability
    }
    results = replace(
        results,
        specification={
            name: build_specification_result(parts, specification) for name, parts in existence_results.items()
        },
        tracks={name: TrackRows.concatenate(part.rows for part in parts) for name, parts in existence_results.items()},
    )
    return _add_advisory_sections(results, runs, recording_results)


def _build_tracker_result(
    runs: _TrackerRuns, checker: RequirementChecker, robustness: Robustness, settings: RobustnessSettings
) -> TrackerResult:
    def is_met_by_bounds(chain: PerturbationChain) -> bool:
        return runs.is_complete(chain) and checker.compute_verdict(runs.get_metric_inputs(chain)) == "holds"

    metric_inputs = runs.get_metric_inputs()
    counts = MotCounts.sum([inputs.counts for inputs in metric_inputs])
    tolerated, tolerated_by_estimates, requirement_sweep = None, [], []
    if has_sublevel_sets(robustness):
        chains = settings.build_perturbation_chains()
        requirement_sweep = checker.measure_sweep(
            metric_inputs, [runs.get_metric_inputs(chain) if runs.is_complete(chain) else None for chain in chains]
        )
        is_met = {chain: all(item.met[index] for item in requirement_sweep) for index, chain in enumerate(chains)}
        is_met[UNPERTURBED] = all(item.met_unperturbed for item in requirement_sweep)
        tolerated = find_tolerated_samples(is_met_by_bounds, settings)
        tolerated_by_estimates = find_tolerated_samples(is_met.__getitem__, settings)
    false_track_rate = estimate_metric("false_tracks_per_hour", metric_inputs, MetricContext(checker.threshold))
    return TrackerResult(
        **vars(counts.compute_scores()),
        id_switches=counts.id_switch_count,
        false_tracks_per_hour=false_track_rate.value,
        verdict=checker.compute_verdict(metric_inputs),
        tolerated=tolerated,
        operating_range=get_tolerated_range(tolerated or [], settings),
        measured_range=get_tolerated_range(tolerated_by_estimates, settings),
        requirement_sweep=requirement_sweep,
        joint_size=compute_joint_size(robustness),
        by_recording={name: run.metric_inputs.counts.compute_scores() for name, run in runs.unperturbed.items()},
    )


def _add_advisory_sections(
    results: EvaluationResults, runs: Mapping[str, _TrackerRuns], recording_results: RecordingResults
) -> EvaluationResults:
    """Add the advisory's results, and the monitor's over the sweep."""
    settings = results.settings
    confidence = settings.specification.confidence
    chains = settings.robustness.build_perturbation_chains()
    sweeps = {name: sweep for name, tracker_runs in runs.items() if (sweep := tracker_runs.get_advisory_sweep(chains))}
    monitor = None
    if settings.calibration and settings.robustness.sweep:
        alarm_rates = [fmean(result.has_alarm[chain] for result in recording_results.values()) for chain in chains]
        blind_spots = {
            name: find_blind_spots(alarm_rates, robustness, settings.robustness)
            for name, robustness in results.robustness.items()
            if has_sublevel_sets(robustness)
        }
        benefits = {name: MonitorBenefit.from_runs(sweep, confidence) for name, sweep in sweeps.items()}
        requirement_blind_spots = {
            name: find_requirement_blind_spots(alarm_rates, tracker.requirement_sweep, settings.robustness)
            for name, tracker in results.trackers.items()
            if name in blind_spots
        }
        monitor = MonitorResult(alarm_rates, blind_spots, requirement_blind_spots, benefits)
    return replace(
        results,
        incursions={
            name: build_advisory_result(tracker_runs.advisory_runs, confidence)
            for name, tracker_runs in runs.items()
            if tracker_runs.advisory_runs
        },
        zones=build_zone_results({name: item.advisory_runs for name, item in runs.items()}, confidence),
        advisory_sweep={name: AdvisorySweep.from_runs(sweep, confidence) for name, sweep in sweeps.items()},
        monitor=monitor,
    )
