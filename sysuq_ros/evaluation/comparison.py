"""Compare two detectors on the same frames, one recording at a time: is the new one worse than the old?"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Literal

from sysuq_ros import __version__
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.progress import ProgressCallback, ignore_progress
from sysuq_ros.core.serialization import UserMessage
from sysuq_ros.core.spill import SpillStore
from sysuq_ros.datasets.dataset import Dataset
from sysuq_ros.datasets.grouping.groups import CONSECUTIVE_REASON, RecordingGroup
from sysuq_ros.datasets.loading import LabelPolicy
from sysuq_ros.evaluation.advisory_results import AdvisoryScorer
from sysuq_ros.evaluation.comparison_agreement import Agreement, compute_unlabelled_differences
from sysuq_ros.evaluation.comparison_differences import Difference, build_differences
from sysuq_ros.evaluation.comparison_gate import Gate
from sysuq_ros.evaluation.comparison_lone_group import LoneGroup
from sysuq_ros.evaluation.comparison_metrics import ScoredUnit, count_shared_boxes, iter_paired_metrics
from sysuq_ros.evaluation.comparison_pairs import (
    CONFIRMED_TRACKS,
    MAX_EXAMPLE_COUNT,
    RecordingPair,
    find_example_candidates,
)
from sysuq_ros.evaluation.cross_validation import cross_validate_trackers
from sysuq_ros.evaluation.detector_results import compute_detector_statistics
from sysuq_ros.evaluation.evidence import Evidence
from sysuq_ros.evaluation.examples import ErrorExample, ExampleCandidate, extract_examples, select_top_candidates
from sysuq_ros.evaluation.metric_registry import MetricInputs, compute_metric_inputs
from sysuq_ros.evaluation.settings import EvaluationSettings
from sysuq_ros.metrics.confidence_intervals import Verdict
from sysuq_ros.metrics.detection import DetectionMatches
from sysuq_ros.recordings.recording import Recording
from sysuq_ros.tracking.tracker_types import TRACKER_TYPES


@dataclass(frozen=True)
class SideSummary:
    source: str  # the model's file, or the topic
    sha256: str | None
    detections: int
    min_score: float


@dataclass(frozen=True, repr=False)
class ComparisonSummary:
    """The content of a comparison's results.json."""

    version: str
    verdict: Verdict
    margin: float
    gate: list[str]  # the metrics that decide; empty without labels
    labelled: bool
    old: SideSummary
    new: SideSummary
    tracker: str | None  # None for image datasets, and for labels without ids
    doubts: list[UserMessage]  # the warnings of the sanity checks, which `cautions` includes
    units: int  # the number of `groups`
    unit: Literal["recordings", "groups of pictures"]
    groups: list[RecordingGroup]
    differences: list[Difference]
    not_judged: list[str]  # the classes with too few objects
    recordings: list[str]
    cautions: list[UserMessage]
    settings: EvaluationSettings  # of the new side

    def select_differences(self, verdict: Verdict | None = None) -> list[Difference]:
        """Return the differences that have `verdict`, or by default all that have a verdict."""
        return [row for row in self.differences if row.verdict and verdict in (None, row.verdict)]


@dataclass(frozen=True, repr=False)
class ComparisonResults(ComparisonSummary):
    lost_examples: list[ErrorExample]
    gained_examples: list[ErrorExample]
    input_files: list[Path]


class _Side:
    """One detector with its tracker."""

    def __init__(self, dataset: Dataset, settings: EvaluationSettings, evidence: Evidence) -> None:
        """Run the fit stage."""
        self.dataset = dataset
        self.evidence = evidence
        self.detection_count = 0
        self._settings = settings
        self._store = SpillStore()
        self._tracker = None
        if not dataset.get_untrackable_reason():
            (self._tracker,) = cross_validate_trackers(dataset, settings, evidence=evidence).trackers.values()

    def track_recording(self, index: int) -> Recording:
        """Load a recording with its confirmed tracks. The tracker runs on this side's own frames."""
        recording = self.dataset.load_recording(index)
        if self._tracker is None:
            return replace(recording, tracks={})
        log = self._tracker.schedules[index].run(recording.detections, recording)
        return replace(recording, tracks={CONFIRMED_TRACKS: log.get_confirmed_boxes()})

    def score_unit(self, recording: Recording, matches: DetectionMatches) -> MetricInputs:
        settings = self._settings
        statistics = compute_detector_statistics(recording, matches, settings.specification, self._store)
        if (tracks := recording.tracks.get(CONFIRMED_TRACKS)) is None:
            return MetricInputs.from_detector(statistics)
        unit = compute_metric_inputs(recording, tracks, settings.match_iou, statistics)
        if self.dataset.has_zone:
            scorer = AdvisoryScorer(recording, settings.incursions)
            unit = replace(unit, advisory=scorer.score(tracks, recording.detections, None, keep_states=False).score)
        return unit

    def collect_warnings(self) -> list[str]:
        tracker_warnings = self._tracker.warnings if self._tracker else ()
        return [*self.evidence.collect_warnings(), *tracker_warnings]

    def summarize(self) -> SideSummary:
        min_score = self._settings.detector.min_score
        if model := self.dataset.model:
            return SideSummary(
                _describe_source(self._settings.detector.model), model.sha256, self.detection_count, min_score
            )
        return SideSummary(_describe_source(self._settings.streams.detections), None, self.detection_count, min_score)


def _describe_source(source: object) -> str:
    """Return `source` as it was given, but a file's absolute path without the directories above its own."""
    path = Path(str(source))
    return str(Path(path.parent.name, path.name)) if path.is_absolute() and path.is_file() else str(source)


@dataclass
class _PairedScores:
    """What the pass over the recordings collects."""

    scored_units: list[ScoredUnit] = field(default_factory=list)  # with labels
    agreements: list[Agreement] = field(default_factory=list)  # without labels
    lone_group: LoneGroup = field(default_factory=LoneGroup)
    lost: list[ExampleCandidate] = field(default_factory=list)
    gained: list[ExampleCandidate] = field(default_factory=list)
    is_identical: bool = True

    def add_recording(self, old: _Side, new: _Side, index: int, min_iou: float) -> None:
        pair = RecordingPair.from_recordings(old.track_recording(index), new.track_recording(index), min_iou)
        for frame_mask, unit in old.evidence.get_blocks(index):
            block = pair.select_frames(frame_mask)
            if block.matches is None:
                self.agreements.append(Agreement.from_pair(block, unit, min_iou))
                continue
            old_inputs = replace(old.score_unit(block.old, block.matches[0]), unit=unit)
            new_inputs = replace(new.score_unit(block.new, block.matches[1]), unit=unit)
            shared_counts = count_shared_boxes(*block.matches, len(block.old.stamps_ns))
            self.scored_units.append(ScoredUnit(old_inputs, new_inputs, shared_counts))
            if len(old.evidence.groups) == 1 and not (unit.is_copy or block.old.is_image_dataset):
                self.lone_group.add_recording(block.matches, block.old.times_s)
        for candidates, is_lost in ((self.lost, True), (self.gained, False)):
            candidates += find_example_candidates(pair, min_iou, is_lost)
            candidates[:] = select_top_candidates(candidates, MAX_EXAMPLE_COUNT)
        self.is_identical &= pair.has_identical_outputs()
        old.detection_count += len(pair.old.detections)
        new.detection_count += len(pair.new.detections)


def run_comparison(
    old_settings: EvaluationSettings,
    new_settings: EvaluationSettings,
    margin: float,
    gate_names: Sequence[str] = (),
    progress: ProgressCallback = ignore_progress,
) -> ComparisonResults:
    """Test whether the new side is worse by more than `margin` in a metric of the gate.

    Both settings name the same single tracker, and differ only in their model or their detections, and `min_score`.
    """
    old_dataset = Dataset.open(old_settings, progress, LabelPolicy.ALL_OR_NONE)
    new_dataset = Dataset.open(new_settings, progress, LabelPolicy.ALL_OR_NONE)
    has_labels = old_dataset.has_labels
    untrackable_reason = old_dataset.get_untrackable_reason()
    (tracker_type,) = new_settings.designs
    if TRACKER_TYPES[tracker_type].trainer and not has_labels and not untrackable_reason:
        raise InputError(
            f"the {tracker_type} tracker is fitted on labels, and there are none: choose naive or baseline"
        )
    if gate_names and not has_labels:
        raise InputError("`gate=` needs labels, and there are none: add them, or remove the option")
    gate = Gate.from_names(gate_names, old_dataset.get_object_classes(), not untrackable_reason, old_dataset.has_zone)
    old_dataset.infer_jointly(new_dataset)
    old_dataset.infer()
    old = _Side(old_dataset, old_settings, Evidence.from_dataset(old_dataset))
    new_dataset.infer()
    # If the old side matches the labels, they were read correctly, so a mismatch on the new side is a regression.
    new = _Side(new_dataset, new_settings, old.evidence.for_dataset(new_dataset))

    scores = _PairedScores()
    advance = progress("Comparing", len(old_dataset))
    for index in range(len(old_dataset)):
        scores.add_recording(old, new, index, new_settings.match_iou)
        advance()

    specification = new_settings.specification
    significance_level = 1 - specification.confidence
    if has_labels:
        metrics = scores.lone_group.attach_bounds(
            list(iter_paired_metrics(scores.scored_units, gate, specification.threshold))
        )
        differences = build_differences(
            metrics, gate, margin, significance_level, scores.is_identical, _count_draws_per_unit(old.evidence.groups)
        )
    else:
        differences = compute_unlabelled_differences(scores.agreements, margin, significance_level, scores.is_identical)
    verdicts = [difference.verdict for difference in differences if difference.verdict]
    if new.detection_count == 0 or (has_labels and not differences[0].new):
        verdicts.append("undecided")  # a detector that finds nothing never passes, even if the old one is no better
    warnings = _merge_warnings(old.collect_warnings(), new.collect_warnings())
    if untrackable_reason:
        warnings.append(f"Nothing was tracked, since {untrackable_reason}")
    examples = extract_examples([*scores.lost, *scores.gained])
    return ComparisonResults(
        version=__version__,
        verdict=new.evidence.compute_verdict([old.evidence.compute_verdict(verdicts)]),
        margin=margin,
        gate=gate.names if has_labels else [],
        labelled=has_labels,
        old=old.summarize(),
        new=new.summarize(),
        tracker=None if untrackable_reason else tracker_type,
        doubts=_merge_warnings(old.evidence.input_warnings, new.evidence.input_warnings),
        units=len(old.evidence.groups),
        unit=old.evidence.unit_name,
        groups=old.evidence.groups,
        differences=differences,
        not_judged=_list_unjudged_classes(differences),
        recordings=[metadata.name for metadata in old_dataset.metadata],
        cautions=warnings,
        settings=new_settings,
        lost_examples=examples[: len(scores.lost)],
        gained_examples=examples[len(scores.lost) :],
        input_files=[*old_dataset.get_input_files(), *new_dataset.get_input_files()],
    )


def _count_draws_per_unit(groups: Sequence[RecordingGroup]) -> float:
    """Return the mean number of independent images in a group. One that was joined for a cause counts as 1."""
    return fmean(max(len(group.images), 1) if group.reason == CONSECUTIVE_REASON else 1 for group in groups)


def _list_unjudged_classes(differences: Sequence[Difference]) -> list[str]:
    """Return the classes that the gate includes, and that have no verdict."""
    judged_classes = {row.class_name for row in differences if row.verdict}
    unjudged_classes = (row.class_name for row in differences if row.not_judged and row.class_name)
    return [name for name in dict.fromkeys(unjudged_classes) if name not in judged_classes]


def _merge_warnings(old_warnings: Sequence[str], new_warnings: Sequence[str]) -> list[str]:
    """Return each warning once. One that applies to a single side names that side."""
    return [
        *(warning for warning in old_warnings if warning in new_warnings),
        *(f"The old detector: {warning}" for warning in old_warnings if warning not in new_warnings),
        *(f"The new detector: {warning}" for warning in new_warnings if warning not in old_warnings),
    ]
