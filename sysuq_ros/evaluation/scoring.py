"""The score stage: reduce one recording at a time to the sums that aggregation.py adds up."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from sysuq_ros.core.errors import InputError
from sysuq_ros.core.progress import AdvanceCallback
from sysuq_ros.core.spill import SpillStore
from sysuq_ros.datasets.dataset import Dataset
from sysuq_ros.datasets.grouping.groups import Block
from sysuq_ros.evaluation.advisory_results import AdvisoryRun, AdvisoryScorer, MonitorFlags
from sysuq_ros.evaluation.detector_results import compute_detector_statistics
from sysuq_ros.evaluation.error_analysis import ErrorAnalysis, analyse_errors
from sysuq_ros.evaluation.evidence import Evidence
from sysuq_ros.evaluation.external_command import CommandError
from sysuq_ros.evaluation.metric_registry import MetricInputs
from sysuq_ros.evaluation.recording_matches import MatchCache, match_boxes
from sysuq_ros.evaluation.settings import ScoringSettings
from sysuq_ros.evaluation.subset_scoring import SubsetScorer, add_advisory
from sysuq_ros.evaluation.timeline import QualityTimeline
from sysuq_ros.evaluation.tracker_results import ExistenceResult
from sysuq_ros.evaluation.trackers import TrackerAdapter, TrackerInput
from sysuq_ros.metrics.detection import DetectionMatches
from sysuq_ros.metrics.matching import TrackOverlaps
from sysuq_ros.metrics.units import Unit
from sysuq_ros.monitor.monitor import Monitor
from sysuq_ros.perturbations.schedule import UNPERTURBED, PerturbationChain
from sysuq_ros.recordings.recording import Recording
from sysuq_ros.tracking.track_log import TrackLog


@dataclass(frozen=True)
class TrackerRun:
    """One tracker on one recording, under one chain of perturbations."""

    metric_inputs: MetricInputs
    advisory: AdvisoryRun | None  # None without zones
    existence: ExistenceResult | None  # only for a built-in tracker on unperturbed images


@dataclass
class RecordingResult:
    """The scores of one recording. The parts that its inputs do not allow are None or empty."""

    # For the whole recording, or for each block of an image dataset
    detector_inputs: dict[PerturbationChain, list[MetricInputs]] = field(default_factory=dict)
    # By tracker; None where its command failed
    tracker_runs: dict[str, dict[PerturbationChain, TrackerRun | None]] = field(default_factory=dict)
    has_alarm: dict[PerturbationChain, bool] = field(default_factory=dict)
    error_analysis: ErrorAnalysis | None = None  # with labels
    timeline: QualityTimeline | None = None  # without labels
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _SharedScores:
    """What every tracker's run on one input has in common."""

    matches: DetectionMatches | None  # this and the next are None where no metric needs them
    detector_inputs: MetricInputs | None
    unit: Unit | None
    advisory_scorer: AdvisoryScorer | None
    monitor_flags: MonitorFlags | None


class Scorer:
    """Scores the detector, the `trackers` and the `monitor` on the recordings of `dataset`.

    `evidence` is None without labels.
    """

    def __init__(
        self,
        settings: ScoringSettings,
        dataset: Dataset,
        trackers: Sequence[TrackerAdapter],
        monitor: Monitor | None,
        match_cache: MatchCache,
        evidence: Evidence | None,
    ) -> None:
        self._settings = settings
        self._dataset = dataset
        self.trackers = trackers
        self._monitor = monitor
        self.match_cache = match_cache
        self._spill_store = SpillStore()
        self._evidence = evidence

    def score_recording(self, index: int, advance: AdvanceCallback) -> RecordingResult:
        """Score recording `index` under each of the dataset's perturbation chains, calling `advance` after each."""
        dataset = self._dataset
        recording = dataset.load_recording(index)
        advisory_scorer = self._create_advisory_scorer(recording)
        result = RecordingResult(tracker_runs={tracker.name: {} for tracker in self.trackers})
        for chain in dataset.perturbation_chains:
            detections = recording.detections if chain == UNPERTURBED else dataset.load_detections(index, chain)
            tracker_input = TrackerInput(index, recording, chain, detections)
            monitor_flags = self.replay_monitor(tracker_input)
            if monitor_flags is not None:
                result.has_alarm[chain] = monitor_flags.has_alarm
            if self._evidence:
                blocks = self._evidence.get_blocks(index)
                matches, detector_inputs = self._score_detector(tracker_input, blocks, result)
                shared = _SharedScores(matches, detector_inputs, blocks[0].unit, advisory_scorer, monitor_flags)
                self._score_trackers(tracker_input, shared, result)
            else:
                result.timeline = QualityTimeline.from_recording(
                    recording, dataset.load_image_features(index), monitor_flags
                )
            advance()
        return result

    def compute_metric_inputs(
        self, tracker_input: TrackerInput, tracker_names: Collection[str | None], monitor_flags: MonitorFlags | None
    ) -> dict[str | None, MetricInputs]:
        """Return the metric inputs of the named trackers, and under None those of the detector.

        The recording may be a subset of its frames. A tracker whose command fails is omitted.
        """
        recording = tracker_input.recording
        matches = match_boxes(recording, tracker_input.detections, self._settings.match_iou)
        detector_inputs = self._compute_detector_inputs(recording, matches, self._has_ap_requirement())
        shared = _SharedScores(matches, detector_inputs, None, self._create_advisory_scorer(recording), monitor_flags)
        metric_inputs: dict[str | None, MetricInputs] = {None: detector_inputs}
        for tracker in self.trackers:
            with suppress(CommandError):
                if tracker.name in tracker_names and (run := self._run_tracker(tracker, tracker_input, shared, False)):
                    metric_inputs[tracker.name] = run.metric_inputs
        return metric_inputs

    def replay_monitor(self, tracker_input: TrackerInput) -> MonitorFlags | None:
        """Return each frame's flag from a restarted monitor, or None without a monitor."""
        if (monitor := self._monitor) is None:
            return None
        monitor.restart()
        monitor.has_warm_up = not tracker_input.recording.is_image_dataset
        outputs = self._dataset.load_outputs(tracker_input.recording_index, tracker_input.perturbations)
        outputs = outputs.with_class_scores()
        times_s = tracker_input.recording.times_s.tolist()
        frames = zip(outputs.iter_frames(), outputs.iter_image_summaries(), times_s, strict=True)
        return MonitorFlags.from_readings((monitor.update(*frame) for frame in frames), monitor.limits.health_map)

    def _score_detector(
        self, tracker_input: TrackerInput, blocks: Sequence[Block], result: RecordingResult
    ) -> tuple[DetectionMatches | None, MetricInputs | None]:
        """Add the detector's scores to `result`, and return what the trackers' runs share of them."""
        recording, index = tracker_input.recording, tracker_input.recording_index
        if tracker_input.is_unperturbed:
            matches = self.match_cache.get_matches(recording)
            tags = self._settings.recordings[index].tags
            result.error_analysis = analyse_errors(
                matches, recording.without_boxes(), tags, len(self._dataset), self._settings.match_iou
            )
        elif self.trackers and not self._settings.requirements:  # the sweep then measures only the trackers' costs
            return None, None
        else:
            matches = match_boxes(recording, tracker_input.detections, self._settings.match_iou)
        with_ap = tracker_input.is_unperturbed or not self.trackers or self._has_ap_requirement()
        block_inputs = [
            self._compute_detector_inputs(recording, matches, with_ap)
            if mask is None
            else self._compute_detector_inputs(recording.select_frames(mask), matches.select_frames(mask), with_ap)
            for mask, _ in blocks
        ]
        result.detector_inputs[tracker_input.perturbations] = [
            replace(inputs, unit=block.unit) for inputs, block in zip(block_inputs, blocks, strict=True)
        ]
        return matches, block_inputs[0]  # a recording that is tracked is one block

    def _score_trackers(self, tracker_input: TrackerInput, shared: _SharedScores, result: RecordingResult) -> None:
        for tracker in self.trackers:
            runs = result.tracker_runs[tracker.name]
            try:
                if run := self._run_tracker(tracker, tracker_input, shared, tracker_input.is_unperturbed):
                    runs[tracker_input.perturbations] = run
            except CommandError as error:
                if tracker_input.is_unperturbed:
                    raise InputError(
                        f"the tracker {tracker.name} failed on {tracker_input.recording.name} ({error}): "
                        "run its command on its own to find the cause"
                    ) from None
                runs[tracker_input.perturbations] = None
                point = ", ".join(
                    f"{step.perturbation_type.name} {step.amount:g}" for step in tracker_input.perturbations
                )
                result.warnings.append(
                    f"{tracker.name} failed at {point} ({error}), so no nearby amount counts as safe"
                )

    def _run_tracker(
        self, tracker: TrackerAdapter, tracker_input: TrackerInput, shared: _SharedScores, with_details: bool
    ) -> TrackerRun | None:
        """Score one tracker. `with_details` adds the advisory's states and a row for each track.

        The output and the overlaps are each as large as the recording, so they are deleted after their last use.
        """
        if (output := tracker.track(tracker_input)) is None:
            return None
        recording = tracker_input.recording
        advisory = None
        if shared.advisory_scorer:
            advisory = shared.advisory_scorer.score(
                output.get_alerting_tracks(tracker_input),
                tracker_input.detections,
                shared.monitor_flags,
                with_details,
                output.box_margins,
            )
        log_segments, score_map = output.log_segments, output.score_map
        overlaps = TrackOverlaps.from_boxes(
            output.confirmed, recording.truth, recording.labelled_mask, self._settings.match_iou
        )
        subsets = SubsetScorer(self._settings, recording).score_tracks(output.confirmed)
        del output
        metric_inputs = MetricInputs.from_overlaps(overlaps, recording, None, with_coverage=shared.matches is not None)
        del overlaps
        existence = None
        if with_details and log_segments and shared.matches and metric_inputs.coverage:
            if score_map:  # a track's D-ECE is that of the scores which the tracker used
                recording = replace(recording, detections=score_map.apply(recording.detections))
            existence = ExistenceResult.from_track_log(
                recording,
                TrackLog.concatenate(segment.load() for segment in log_segments),
                shared.matches.matched_ids,
                metric_inputs.coverage,
                self._settings.specification,
                self._spill_store,
            )
            existence = replace(existence, observations=replace(existence.observations, unit=shared.unit))
        metric_inputs = add_advisory(replace(metric_inputs, unit=shared.unit, subsets=subsets), advisory)
        if detector_inputs := shared.detector_inputs:
            subsets = {**metric_inputs.subsets, **detector_inputs.subsets}
            metric_inputs = replace(metric_inputs, detector=detector_inputs.detector, subsets=subsets)
        return TrackerRun(metric_inputs, advisory, existence)

    def _compute_detector_inputs(self, recording: Recording, matches: DetectionMatches, with_ap: bool) -> MetricInputs:
        spill_store = self._spill_store if with_ap else None
        statistics = compute_detector_statistics(recording, matches, self._settings.specification, spill_store)
        subsets = SubsetScorer(self._settings, recording).score_detector(matches, spill_store)
        return replace(MetricInputs.from_detector(statistics), subsets=subsets)

    def _has_ap_requirement(self) -> bool:
        return any(requirement.metric in ("ap", "ap50") for requirement in self._settings.requirements)

    def _create_advisory_scorer(self, recording: Recording) -> AdvisoryScorer | None:
        has_advisory = self.trackers and self._dataset.has_zone
        return AdvisoryScorer(recording, self._settings.incursions) if has_advisory else None
