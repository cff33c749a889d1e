"""Measure the effect of perturbations on the system, on all frames or on a sample of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import NamedTuple

import numpy as np

from sysuq_ros.core.arrays import BoolArray, IntArray
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.datasets.dataset import Dataset
from sysuq_ros.datasets.summaries import MIN_CONFIDENT_SCORE
from sysuq_ros.evaluation.metric_registry import MetricContext, MetricInputs, estimate_metric
from sysuq_ros.evaluation.requirement_checks import RequirementChecker
from sysuq_ros.evaluation.requirements import Requirement
from sysuq_ros.evaluation.scoring import Scorer
from sysuq_ros.evaluation.settings import EvaluationSettings
from sysuq_ros.evaluation.trackers import TrackerInput
from sysuq_ros.metrics.matching import match_one_to_one
from sysuq_ros.perturbations.schedule import UNPERTURBED, PerturbationChain

COARSE_FRAME_STRIDE = 8  # the coarse sample has one frame in this many
MAX_COARSE_RUN_LENGTH = 20  # consecutive frames in the coarse sample, where a tracker needs them
MAX_UNLABELLED_FRAME_COUNT = 300  # without labels or a monitor; it gives the retention rate to a few percent
MIN_CONFIDENT_DETECTION_COUNT = 10  # with fewer, every detection is a reference
HALVING_RETENTION_RATE = 0.5

FrameMasks = Sequence[BoolArray]  # one for each recording


class StressTarget(NamedTuple):
    requirement: Requirement
    tracker: str | None  # None for a metric of the detector


@dataclass(frozen=True)
class PerturbationEffect:
    retention_rate: float | None  # of the detections on unperturbed images, the fraction that is still made
    metric_values: list[float | None]  # one for each target
    alarm_rate: float | None = None  # the fraction of recordings with an alarm
    hazard_rate: float | None = None  # the fraction of occupied time that reads clear


@dataclass
class _EffectSums:
    reference_count: int = 0
    retained_count: int = 0
    has_alarm: list[bool] = field(default_factory=list)
    metric_inputs: dict[str | None, list[MetricInputs]] = field(default_factory=dict)


class StressProbe:
    """Decides whether a perturbation breaks the system.

    It does so if it violates a requirement. Without requirements, or if one is violated on unperturbed images, it
    does so if it halves the detections.
    """

    def __init__(
        self, targets: Sequence[StressTarget], settings: EvaluationSettings, dataset: Dataset, scorer: Scorer
    ) -> None:
        self._targets = targets
        self._match_iou = settings.match_iou
        self._checker = RequirementChecker((), "", settings.specification.threshold, significance_level=0.0)
        self._dataset = dataset
        self._scorer = scorer
        confident_count = sum(map(dataset.get_confident_detection_count, range(len(dataset))))
        self._min_reference_score = MIN_CONFIDENT_SCORE if confident_count >= MIN_CONFIDENT_DETECTION_COUNT else 0.0
        all_frames = [np.ones(len(metadata.stamps_ns), bool) for metadata in dataset.metadata]
        needs_all_frames = targets or settings.calibration
        self._full_masks = None if needs_all_frames else _sample_evenly(all_frames, MAX_UNLABELLED_FRAME_COUNT)
        (self.unperturbed_effect,) = self.measure_effects([UNPERTURBED])
        self.unperturbed_violations = self.find_violations(self.unperturbed_effect)
        self.uses_halving = not targets or bool(self.unperturbed_violations)
        needs_runs = not self.uses_halving and any(target.tracker for target in targets)
        self._coarse_masks = _sample_coarsely(self._full_masks or all_frames, needs_runs)
        (self._coarse_unperturbed_effect,) = self._measure([UNPERTURBED], self._coarse_masks)

    def find_violations(self, effect: PerturbationEffect) -> list[str]:
        """Return the requirements whose estimate is beyond the limit, or can no longer be measured."""
        return [
            str(target.requirement)
            for target, value, unperturbed_value in zip(
                self._targets, effect.metric_values, self.unperturbed_effect.metric_values, strict=True
            )
            if unperturbed_value is not None and (value is None or not target.requirement.is_met_by(value))
        ]

    def is_breaking(self, effect: PerturbationEffect) -> bool:
        if self.uses_halving:
            return effect.retention_rate is not None and effect.retention_rate <= HALVING_RETENTION_RATE
        return bool(self.find_violations(effect))

    def is_inferred(self, chain: PerturbationChain) -> bool:
        """Return whether the model has already run under `chain`, so that measuring it needs no inference."""
        return chain in self._dataset.perturbation_chains

    def measure_effects(self, chains: Sequence[PerturbationChain]) -> list[PerturbationEffect]:
        """Return the effect of each chain, from a full pass over the frames."""
        return self._measure(chains, self._full_masks)

    def estimate_effects(self, chains: Sequence[PerturbationChain]) -> list[PerturbationEffect]:
        """Approximate `measure_effects`: each unperturbed metric plus its change on the coarse sample."""

        def extrapolate(effect: PerturbationEffect) -> PerturbationEffect:
            values = zip(
                self.unperturbed_effect.metric_values,
                effect.metric_values,
                self._coarse_unperturbed_effect.metric_values,
                strict=True,
            )
            metric_values = [
                full if full is None or perturbed is None or unperturbed is None else full + perturbed - unperturbed
                for full, perturbed, unperturbed in values
            ]
            return replace(effect, metric_values=metric_values)

        return list(map(extrapolate, self._measure(chains, self._coarse_masks)))

    def _measure(self, chains: Sequence[PerturbationChain], masks: FrameMasks | None) -> list[PerturbationEffect]:
        sums_by_chain = [_EffectSums() for _ in chains]
        for index, detections_by_chain in self._dataset.iter_perturbed_detections(chains, masks):
            recording = self._dataset.load_recording(index)
            if masks is not None:
                recording = recording.select_frames(masks[index])
            references = recording.detections[recording.detections.score >= self._min_reference_score]
            for sums, chain, detections in zip(sums_by_chain, chains, detections_by_chain, strict=True):
                self._accumulate(sums, TrackerInput(index, recording, chain, detections), references, masks is None)
        return list(map(self._summarize, sums_by_chain))

    def _accumulate(
        self, sums: _EffectSums, tracker_input: TrackerInput, references: Boxes, has_all_frames: bool
    ) -> None:
        frame_count = len(tracker_input.recording.stamps_ns)
        retained_rows, _ = match_one_to_one(references, tracker_input.detections, frame_count, self._match_iou)
        sums.reference_count += len(references)
        sums.retained_count += len(retained_rows)
        monitor_flags = self._scorer.replay_monitor(tracker_input) if has_all_frames else None
        if monitor_flags is not None:
            sums.has_alarm.append(monitor_flags.has_alarm)
        if tracker_names := {target.tracker for target in self._targets}:
            for name, inputs in self._scorer.compute_metric_inputs(tracker_input, tracker_names, monitor_flags).items():
                sums.metric_inputs.setdefault(name, []).append(inputs)

    def _summarize(self, sums: _EffectSums) -> PerturbationEffect:
        recording_count = max(map(len, sums.metric_inputs.values()), default=0)
        # A tracker whose command failed on any recording has no metrics.
        complete = {name: inputs for name, inputs in sums.metric_inputs.items() if len(inputs) == recording_count}
        return PerturbationEffect(
            retention_rate=sums.retained_count / sums.reference_count if sums.reference_count else None,
            metric_values=[
                self._checker.estimate_metric(requirement, complete[tracker]).value if tracker in complete else None
                for requirement, tracker in self._targets
            ],
            alarm_rate=fmean(sums.has_alarm) if sums.has_alarm else None,
            hazard_rate=_compute_max_hazard_rate(complete),
        )


def _compute_max_hazard_rate(inputs_by_tracker: Mapping[str | None, Sequence[MetricInputs]]) -> float | None:
    rates = [
        estimate_metric("hazard_share", inputs, MetricContext(0)).value
        for inputs in inputs_by_tracker.values()
        if inputs[0].advisory
    ]
    return max((rate for rate in rates if rate is not None), default=None)


def _sample_evenly(masks: FrameMasks, max_frame_count: int) -> FrameMasks:
    frame_indices = np.flatnonzero(np.concatenate(masks))
    return _build_masks(masks, frame_indices[np.linspace(0, len(frame_indices) - 1, max_frame_count).astype(int)])


def _sample_coarsely(masks: FrameMasks, in_runs: bool) -> FrameMasks:
    """Select one in COARSE_FRAME_STRIDE of the frames in `masks`, singly or in runs of consecutive frames."""
    frame_indices = np.flatnonzero(np.concatenate(masks))
    frame_count = len(frame_indices)
    run_length = int(np.clip(frame_count // COARSE_FRAME_STRIDE, 1, MAX_COARSE_RUN_LENGTH)) if in_runs else 1
    phase = min(COARSE_FRAME_STRIDE // 2, frame_count - 1)
    return _build_masks(masks, frame_indices[np.arange(frame_count) // run_length % COARSE_FRAME_STRIDE == phase])


def _build_masks(masks: FrameMasks, frame_indices: IntArray) -> FrameMasks:
    """Return masks of the same lengths as `masks`, that select `frame_indices` of their concatenation."""
    ends = np.cumsum(list(map(len, masks)))
    return np.split(np.isin(np.arange(ends[-1]), frame_indices), ends[:-1])
