"""The keys `incursions`, `zones`, `advisory_sweep` and `monitor` of results.json: the advisory, replayed offline."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, repeat

import numpy as np

from sysuq_ros.core.arrays import BoolArray, IntArray
from sysuq_ros.core.boxes import Boxes, is_reserved_class
from sysuq_ros.core.errors import InputError
from sysuq_ros.evaluation.requirement_checks import SweptRequirement
from sysuq_ros.evaluation.robustness import Robustness
from sysuq_ros.evaluation.settings import IncursionSettings, RobustnessSettings
from sysuq_ros.metrics.incursions import AdvisoryOutput, AdvisoryScore, AdvisorySummary, ZoneTruth, summarize_advisory
from sysuq_ros.monitor.reading import Reading
from sysuq_ros.perturbations.schedule import UNPERTURBED
from sysuq_ros.recordings.recording import Recording
from sysuq_ros.tracking.advisory import (
    CLEAR_CODE,
    HELD_CODE,
    NO_BOXES,
    NON_FINITE_CAUSE,
    Advisory,
    MemberMasks,
    ZoneAdvisory,
    combine_advisories,
    compute_advisory_codes,
    decode_advisory,
    find_degraded_cells,
    format_monitor_cause,
)
from sysuq_ros.tracking.box_margins import BoxMargins
from sysuq_ros.tracking.outlines import NO_OUTLINE, FrameOutlines
from sysuq_ros.tracking.zone_names import RUNWAY
from sysuq_ros.tracking.zones import FrameZone, ZoneSettings, describe_unknown_class

SweepPoints = list[list[float]]


@dataclass(frozen=True)
class MonitorFlags:
    """A monitor's flag in each frame. The advisory follows `causes`, as onboard, and alarm counts `alarm_mask`."""

    causes: list[str | None]  # None where the flag is false
    alarm_mask: BoolArray  # false during the warm-up
    degraded_cells: Boxes  # of the health map, in pixels

    @classmethod
    def from_readings(cls, readings: Iterable[Reading], map_limit: float | None = None) -> "MonitorFlags":
        """Collect `readings`. `map_limit` is the health map's limit, or None if the monitor has no map."""
        causes, is_alarm, cells = [], [], []
        for reading in readings:
            causes.append(reading.cause)
            is_alarm.append(reading.is_alarm)
            cells.append(find_degraded_cells(reading.health_map, reading.image_size, map_limit))
        frames = np.repeat(np.arange(len(cells)), list(map(len, cells)))
        return cls(causes, np.array(is_alarm, bool), Boxes.from_columns(frames, np.concatenate([NO_BOXES, *cells])))

    @property
    def has_alarm(self) -> bool:
        return bool(self.alarm_mask.any())


@dataclass(frozen=True)
class StateRun:
    """Consecutive frames with the same advisory state and cause."""

    first_frame: int  # 1-based
    frames: int
    start_s: float
    state: str
    cause: str


@dataclass(frozen=True)
class AdvisoryRun:
    """One tracker's advisory on one recording, under one perturbation chain."""

    score: AdvisoryScore
    without_monitor: AdvisoryScore
    states: list[StateRun]
    zones: dict[str, "AdvisoryRun"] = field(default_factory=dict)  # the fields above are of all zones together


class AdvisoryScorer:
    """Computes and scores the advisory of each zone on one recording.

    In its methods, `tracks` are those that may raise an alert, `margins` are their tracker's, and `monitor_flags` is
    None without a monitor.
    """

    def __init__(self, recording: Recording, settings: IncursionSettings) -> None:
        self._recording = recording
        self._settings = settings
        self._zones = recording.get_frame_zones(settings.max_outline_age)
        _check_zone_classes(self._zones, recording)
        if not self._zones:  # other recordings have a runway, and here it is never known
            outlines = FrameOutlines([], np.full(len(recording.stamps_ns), NO_OUTLINE))
            self._zones = {RUNWAY: FrameZone(ZoneSettings(), outlines)}
        self._truths: dict[tuple[str, ...], ZoneTruth] = {}  # by the names of the zones

    def compute_zone_advisories(
        self, tracks: Boxes, detections: Boxes, monitor_flags: MonitorFlags | None, margins: BoxMargins | None = None
    ) -> list[list[ZoneAdvisory]]:
        """Return the advisory of each zone in each frame."""
        codes = self._compute_codes(tracks, detections, monitor_flags, margins)
        advisories = self._decode_advisories(codes, monitor_flags)
        return [
            [ZoneAdvisory(name, advisories[name][frame], zone.outlines[frame]) for name, zone in self._zones.items()]
            for frame in range(len(self._recording.stamps_ns))
        ]

    def score(
        self,
        tracks: Boxes,
        detections: Boxes,
        monitor_flags: MonitorFlags | None,
        keep_states: bool,
        margins: BoxMargins | None = None,
    ) -> AdvisoryRun:
        """Score the advisory with and without the monitor. `states` is empty unless `keep_states` is set."""
        codes = unmonitored_codes = self._compute_codes(tracks, detections, monitor_flags, margins)
        if monitor_flags and (any(monitor_flags.causes) or len(monitor_flags.degraded_cells)):
            unmonitored_codes = self._compute_codes(tracks, detections, None, margins)
        advisories = self._decode_advisories(codes, monitor_flags) if keep_states else {}

        def score_zones(*names: str) -> AdvisoryRun:
            score = without_monitor = self._score_codes(names, codes, tracks, detections)
            if unmonitored_codes is not codes:
                without_monitor = self._score_codes(names, unmonitored_codes, tracks, detections)
            return AdvisoryRun(score, without_monitor, [])

        runs = {
            name: replace(score_zones(name), states=list(self._iter_state_runs(advisories.get(name, ()))))
            for name in self._zones
        }
        frames = zip(*advisories.values(), strict=True)
        combined_advisories = [combine_advisories(dict(zip(advisories, frame, strict=True))) for frame in frames]
        combined_run = score_zones(*runs) if len(runs) > 1 else next(iter(runs.values()))
        return replace(combined_run, states=list(self._iter_state_runs(combined_advisories)), zones=runs)

    def _compute_codes(
        self, tracks: Boxes, detections: Boxes, monitor_flags: MonitorFlags | None, margins: BoxMargins | None
    ) -> dict[str, IntArray]:
        is_unreliable = self._recording.non_finite_mask
        if monitor_flags:
            is_unreliable = is_unreliable | np.array(list(map(bool, monitor_flags.causes)))
        return {
            name: compute_advisory_codes(
                self._settings,
                self._settings.timeout,
                self._recording.stamps_ns,
                outlines,
                tracks,
                detections,
                is_unreliable,
                MemberMasks(zone.get_member_mask(tracks), zone.get_member_mask(detections)),
                monitor_flags.degraded_cells if monitor_flags else None,
                margins,
            )
            for name, (zone, outlines) in self._zones.items()
        }

    def _decode_advisories(
        self, codes: Mapping[str, IntArray], monitor_flags: MonitorFlags | None
    ) -> dict[str, list[Advisory]]:
        non_finite_mask = self._recording.non_finite_mask.tolist()
        monitor_causes = monitor_flags.causes if monitor_flags else [None] * len(non_finite_mask)
        unknown_causes = [
            NON_FINITE_CAUSE if is_non_finite else cause and format_monitor_cause(cause)
            for is_non_finite, cause in zip(non_finite_mask, monitor_causes, strict=True)
        ]
        return {name: list(map(decode_advisory, codes[name].tolist(), unknown_causes, repeat(name))) for name in codes}

    def _score_codes(
        self, names: tuple[str, ...], codes: Mapping[str, IntArray], tracks: Boxes, detections: Boxes
    ) -> AdvisoryScore:
        """Score the zones `names` together: occupied if any is, and clear if all are."""
        if names not in self._truths:
            recording, zones = self._recording, [self._zones[name] for name in names]
            self._truths[names] = ZoneTruth(
                recording.truth, recording.labelled_mask, zones, recording.times_s, self._settings.grace
            )
        lowest_codes = np.minimum.reduce([codes[name] for name in names])
        output = AdvisoryOutput(
            is_occupied=lowest_codes <= HELD_CODE,
            is_clear=lowest_codes == CLEAR_CODE,
            box_sets=(tracks, detections),
            hold_s=self._settings.hold_gap,
            timeout_s=self._settings.timeout,
        )
        return self._truths[names].score(output)

    def _iter_state_runs(self, advisories: Sequence[Advisory]) -> Iterator[StateRun]:
        start = 0
        for (state, cause), run in groupby(advisories):
            frame_count = len(list(run))
            first_frame = int(self._recording.source_indices[start]) + 1
            yield StateRun(first_frame, frame_count, float(self._recording.times_s[start]), state.value, cause)
            start += frame_count


def _check_zone_classes(zones: Mapping[str, FrameZone], recording: Recording) -> None:
    """Raise InputError if a zone names a class that no box can have, since it would then always read clear."""
    classes = dict.fromkeys((*recording.truth.classes, *recording.detections.classes))
    known_classes = [name for name in classes if not is_reserved_class(name)]
    for name, zone in zones.items():
        if known_classes and (class_name := zone.settings.find_unknown_class(known_classes)):
            raise InputError(describe_unknown_class(name, class_name, known_classes))


@dataclass(frozen=True)
class RecordingAdvisory(AdvisoryScore):
    states: list[StateRun]


@dataclass(frozen=True)
class AdvisoryResult(AdvisorySummary):
    by_recording: dict[str, RecordingAdvisory]


def build_advisory_result(runs: Mapping[str, AdvisoryRun], confidence: float) -> AdvisoryResult:
    """Aggregate one tracker's unperturbed `runs`, which are keyed by recording name."""
    summary = summarize_advisory([run.score for run in runs.values()], confidence)
    by_recording = {name: RecordingAdvisory(**vars(run.score), states=run.states) for name, run in runs.items()}
    return AdvisoryResult(**vars(summary), by_recording=by_recording)


def build_zone_results(
    runs_by_tracker: Mapping[str, Mapping[str, AdvisoryRun]], confidence: float
) -> dict[str, dict[str, AdvisoryResult]]:
    """Aggregate the unperturbed runs, which are keyed by tracker and recording, for each zone and tracker."""
    zone_runs: dict[str, dict[str, dict[str, AdvisoryRun]]] = {}
    for tracker_name, runs in runs_by_tracker.items():
        for recording_name, run in runs.items():
            for zone_name, zone_run in run.zones.items():
                zone_runs.setdefault(zone_name, {}).setdefault(tracker_name, {})[recording_name] = zone_run
    return {
        zone_name: {name: build_advisory_result(runs, confidence) for name, runs in by_tracker.items()}
        for zone_name, by_tracker in zone_runs.items()
    }


@dataclass(frozen=True)
class AdvisorySweep:
    """One tracker's advisory metrics, with one value per sample of the sweep."""

    alerted_share: list[float | None]
    hazard_share: list[float | None]
    false_alert_share: list[float | None]
    unknown_share: list[float | None]

    @classmethod
    def from_runs(cls, runs_by_sample: Sequence[Sequence[AdvisoryRun]], confidence: float) -> "AdvisorySweep":
        """Aggregate `runs_by_sample`, which holds each recording's run for each sample."""
        summaries = [summarize_advisory([run.score for run in runs], confidence) for runs in runs_by_sample]
        return cls(
            alerted_share=[summary.alerted_share for summary in summaries],
            hazard_share=[summary.hazard_share for summary in summaries],
            false_alert_share=[summary.false_alert_share for summary in summaries],
            unknown_share=[summary.unknown_share for summary in summaries],
        )


@dataclass(frozen=True)
class MonitorBenefit:
    """The monitor's effect on one tracker's advisory, with one value per sample of the sweep."""

    hazard_share: list[float | None]
    hazard_share_without: list[float | None]  # without the monitor
    unknown_share: list[float | None]

    @classmethod
    def from_runs(cls, runs_by_sample: Sequence[Sequence[AdvisoryRun]], confidence: float) -> "MonitorBenefit":
        """Aggregate `runs_by_sample`, which holds each recording's run for each sample."""
        monitored = AdvisorySweep.from_runs(runs_by_sample, confidence)
        unmonitored = [summarize_advisory([run.without_monitor for run in runs], confidence) for runs in runs_by_sample]
        return cls(monitored.hazard_share, [summary.hazard_share for summary in unmonitored], monitored.unknown_share)


@dataclass(frozen=True)
class MonitorResult:
    flagged: list[float]  # for each sample of the sweep, the fraction of recordings with an alarm
    blind_spots: dict[str, dict[str, SweepPoints]]  # of the sub-level sets, by tracker and cost
    requirement_blind_spots: dict[str, SweepPoints]  # of the requirements, by tracker
    advisory: dict[str, MonitorBenefit]  # for each tracker that completed the sweep


def find_blind_spots(
    alarm_fractions: Sequence[float], robustness: Robustness, settings: RobustnessSettings
) -> dict[str, SweepPoints]:
    """Return for each cost the samples outside its sub-level set at which some recording raised no alarm.

    A cost that exceeds its limit on unperturbed images has none, because no perturbation is the cause.
    """
    is_undetected = _get_undetected_mask(alarm_fractions, settings)
    points = settings.build_points()
    return {
        name: points[is_undetected & ~np.array(cost.sample_inside) & cost.meets_limit].tolist()
        for name, cost in robustness.items()
    }


def find_requirement_blind_spots(
    alarm_fractions: Sequence[float], requirements: Sequence[SweptRequirement], settings: RobustnessSettings
) -> SweepPoints:
    """Return the samples at which a requirement is violated as measured, and some recording raised no alarm.

    A requirement that is violated on unperturbed images is skipped, because no perturbation is the cause.
    """
    is_violated = np.zeros(len(alarm_fractions), bool)
    for requirement in requirements:
        is_violated |= ~np.array(requirement.met) & requirement.met_unperturbed
    is_blind_spot = is_violated & _get_undetected_mask(alarm_fractions, settings)
    points: SweepPoints = settings.build_points()[is_blind_spot].tolist()
    return points


def _get_undetected_mask(alarm_fractions: Sequence[float], settings: RobustnessSettings) -> BoolArray:
    """Return the mask of the perturbed samples at which some recording raised no alarm."""
    is_perturbed = np.array([chain != UNPERTURBED for chain in settings.build_perturbation_chains()], bool)
    return (np.array(alarm_fractions) < 1) & is_perturbed
