"""Score the zones' advisory against ground truth: missed incursions, time under alert, and false alerts.

The fields of `Incursion`, `AdvisoryScore` and `AdvisorySummary` are keys of results.json.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import gammaincinv

from sysuq_ros.core.arrays import BoolArray, FloatArray
from sysuq_ros.core.boxes import IGNORED_CLASSES, Boxes
from sysuq_ros.core.matching import find_overlaps
from sysuq_ros.metrics.confidence_intervals import compute_binomial_bounds
from sysuq_ros.metrics.label_density import compute_event_weights, compute_frame_period, compute_frame_weights
from sysuq_ros.metrics.matching import select_objects
from sysuq_ros.tracking.zones import FrameZone

MIN_ALERTED_FRACTION = 0.5  # of an incursion's frames; with less, the incursion is missed
SECONDS_PER_HOUR = 3600


@dataclass(frozen=True)
class AdvisoryOutput:
    """The advisory's state in each frame of a recording, and the boxes that it was computed from."""

    is_occupied: BoolArray
    is_clear: BoolArray
    box_sets: Sequence[Boxes]
    hold_s: float  # how long an alert outlasts its object
    timeout_s: float  # how long after a frame the state becomes unknown


@dataclass(frozen=True)
class Incursion:
    object: int
    start_s: float
    end_s: float
    time_to_alert: float | None  # in seconds; None if the incursion was missed
    alerted_share: float
    longest_gap: float  # seconds without an alert, including the time before the first alert


@dataclass(frozen=True)
class AdvisoryScore:
    """The score of one tracker's advisory on one recording."""

    incursions: list[Incursion]
    false_alerts: list[float]  # their start times
    false_alerts_represented: float  # their estimated count, including those between labelled frames
    false_seconds: float
    clear_seconds: float
    unknown_frames: int  # labelled frames without a current outline
    occupied_seconds: float
    alerted_seconds: float  # occupied, and reported as occupied
    hazard_seconds: float  # occupied, but reported as clear
    seconds: float
    unknown_seconds: float


@dataclass(frozen=True)
class AdvisorySummary:
    """Totals over recordings. The upper bounds assume independent events. A metric without observations is None."""

    incursions: int
    missed: int
    missed_upper_bound: float
    median_time_to_alert: float | None
    longest_time_to_alert: float | None
    occupied_seconds: float
    alerted_share: float | None  # of the occupied time
    hazard_share: float | None  # of the occupied time, reported as clear
    longest_gap: float | None
    false_alerts: int
    clear_seconds: float
    false_alerts_per_hour: float | None
    false_alerts_per_hour_upper_bound: float | None
    false_alert_share: float | None  # of the clear time
    unknown_share: float | None  # of the total time
    unknown_frames: int


class ZoneTruth:
    """Whether any of `zones` is truly occupied in each frame. Segments at most `grace_s` apart are one event."""

    def __init__(
        self, truth: Boxes, labelled_mask: BoolArray, zones: Collection[FrameZone], times_s: FloatArray, grace_s: float
    ) -> None:
        has_outline = np.logical_and.reduce([zone.outlines.has_outline for zone in zones])
        self._times_s = times_s
        self._grace_s = grace_s
        self._period_s = compute_frame_period(times_s)
        self._labelled_mask = labelled_mask
        self._frame_weights = compute_frame_weights(labelled_mask)
        self._is_known = labelled_mask & has_outline
        self._unknown_frame_count = int((labelled_mask & ~self._is_known).sum())

        # Between labelled frames, the advisory is compared with the most recent labelled frame.
        frames = np.arange(len(times_s))
        self._label_frames = np.maximum.accumulate(frames * labelled_mask)
        is_represented = frames - self._label_frames < self._frame_weights[self._label_frames]
        self._is_covered = is_represented & self._is_known[self._label_frames] & has_outline

        is_reserved = truth.get_reserved_mask()
        is_in_zone = np.zeros(len(truth), bool)
        for settings, outlines in zones:
            is_in_zone |= outlines.get_contact_mask(truth, 0.0) & (settings.get_member_mask(truth) | is_reserved)
        zone_boxes = truth[is_in_zone & has_outline[truth.frame]]
        self._intruders = select_objects(zone_boxes)
        self._is_occupied = self._get_frame_mask(self._intruders)

        # An alert within `grace_s` of an intruder or of an ignored box is not a false alert.
        is_ignored = zone_boxes.get_class_mask(IGNORED_CLASSES) | zone_boxes.get_ignore_region_mask()
        box_times_s = np.sort(times_s[np.append(self._intruders.frame, zone_boxes.frame[is_ignored])])
        window_starts = np.searchsorted(box_times_s, times_s - grace_s)
        self._is_alert_allowed = np.searchsorted(box_times_s, times_s + grace_s, "right") > window_starts

    def score(self, output: AdvisoryOutput) -> AdvisoryScore:
        is_clear = self._is_known & ~self._is_alert_allowed
        is_false_alert = is_clear & output.is_occupied
        durations_s = np.diff(self._times_s, append=self._times_s[-1] + self._period_s)
        timed_out_s = (durations_s - output.timeout_s).clip(0)
        start_frames = self._find_false_alert_starts(is_false_alert, output)
        run_indices = np.cumsum(np.diff(output.is_occupied, prepend=False))
        alert_lengths = np.bincount(run_indices)[run_indices[start_frames]]
        return AdvisoryScore(
            incursions=self._score_incursions(output),
            false_alerts=self._times_s[start_frames].tolist(),
            false_alerts_represented=float(compute_event_weights(alert_lengths, self._labelled_mask).sum()),
            false_seconds=self._sum_duration(is_false_alert),
            clear_seconds=self._sum_duration(is_clear),
            unknown_frames=self._unknown_frame_count,
            occupied_seconds=self._sum_duration(self._is_occupied),
            alerted_seconds=self._sum_duration(self._is_occupied & output.is_occupied),
            hazard_seconds=self._sum_duration(self._is_occupied & output.is_clear),
            seconds=float(durations_s.sum()),
            unknown_seconds=float(np.where(output.is_occupied | output.is_clear, timed_out_s, durations_s).sum()),
        )

    def _score_incursions(self, output: AdvisoryOutput) -> list[Incursion]:
        # An alert detects an incursion only if a box overlaps the intruder: a false positive elsewhere does not count.
        intruders = self._intruders
        is_detected = np.zeros(len(intruders), bool)
        for output_boxes in output.box_sets:
            intruder_columns, output_columns = (
                (boxes.corners, np.zeros(len(boxes), np.int64), boxes.get_frame_offsets(len(self._times_s)))
                for boxes in (intruders, output_boxes)
            )
            is_detected[find_overlaps(*intruder_columns, *output_columns, 0.0)[0]] = True
        incursions = []
        for object_id in np.unique(intruders.id).tolist():
            object_mask = intruders.id == object_id
            has_detection = self._get_frame_mask(intruders[object_mask & is_detected])[self._label_frames]
            for first, last in self._find_segments(self._get_frame_mask(intruders[object_mask])):
                frames = first + np.flatnonzero(self._is_covered[first : last + 1])
                incursions.append(
                    self._score_incursion(
                        object_id, self._times_s[frames], output.is_occupied[frames], has_detection[frames]
                    )
                )
        return sorted(incursions, key=lambda incursion: incursion.start_s)

    def _score_incursion(
        self, object_id: int, times_s: FloatArray, is_alerted: BoolArray, has_detection: BoolArray
    ) -> Incursion:
        """Score one incursion, from the alert state and the detection of the intruder in each of its frames.

        It is missed unless the alert is active in MIN_ALERTED_FRACTION of the frames and, after the first true alert,
        is never inactive for longer than the grace period.
        """
        gap_edges = np.flatnonzero(np.diff(is_alerted, prepend=True, append=True)).reshape(-1, 2)
        edge_times_s = np.append(times_s, times_s[-1] + self._period_s)
        gaps_s = edge_times_s[gap_edges[:, 1]] - edge_times_s[gap_edges[:, 0]]
        is_true_alert = is_alerted & has_detection
        first_alert = int(is_true_alert.argmax())
        has_long_gap = (gaps_s[gap_edges[:, 0] > first_alert] > self._grace_s + 1e-6).any()
        is_caught = is_true_alert.any() and is_alerted.mean() >= MIN_ALERTED_FRACTION and not has_long_gap
        return Incursion(
            object=object_id,
            start_s=float(times_s[0]),
            end_s=float(times_s[-1]),
            time_to_alert=float(times_s[first_alert] - times_s[0]) if is_caught else None,
            alerted_share=float(is_alerted.mean()),
            longest_gap=float(gaps_s.max(initial=0)),
        )

    def _find_false_alert_starts(self, is_false_alert: BoolArray, output: AdvisoryOutput) -> list[int]:
        """Return each false alert's first frame. The tail of a true alert counts only if it exceeds the hold time."""
        start_frames = []
        for first, last in self._find_segments(is_false_alert):
            previous_frame = np.flatnonzero(self._is_known[:first])[-1:]
            is_tail = (self._is_alert_allowed[previous_frame] & output.is_occupied[previous_frame]).any()
            if not is_tail or self._times_s[last] - self._times_s[first] > output.hold_s:
                start_frames.append(first)
        return start_frames

    def _find_segments(self, frame_mask: BoolArray) -> list[tuple[int, int]]:
        """Return each segment's first and last frame. Only a known frame outside `frame_mask` separates segments."""
        frames = np.flatnonzero(frame_mask)
        if len(frames) == 0:
            return []
        has_gap = np.diff(np.cumsum(self._is_known & ~frame_mask)[frames]) > 0
        is_boundary = has_gap & (np.diff(self._times_s[frames]) > self._grace_s)
        first_frames = frames[np.append(True, is_boundary)].tolist()
        last_frames = frames[np.append(is_boundary, True)].tolist()
        return list(zip(first_frames, last_frames, strict=True))

    def _get_frame_mask(self, boxes: Boxes) -> BoolArray:
        return np.bincount(boxes.frame, minlength=len(self._times_s)) > 0

    def _sum_duration(self, frame_mask: BoolArray) -> float:
        """Return the seconds that the labelled frames in `frame_mask` represent."""
        return self._period_s * float(self._frame_weights[frame_mask].sum())


def summarize_advisory(scores: Sequence[AdvisoryScore], confidence: float) -> AdvisorySummary:
    """Aggregate the `scores` of several recordings, with upper bounds at the level `confidence`."""
    incursions = [incursion for score in scores for incursion in score.incursions]
    delays_s = [incursion.time_to_alert for incursion in incursions if incursion.time_to_alert is not None]
    missed_count = len(incursions) - len(delays_s)
    false_alert_count = sum(len(score.false_alerts) for score in scores)
    weighted_alert_count = sum(score.false_alerts_represented for score in scores)
    alert_weight = weighted_alert_count / false_alert_count if false_alert_count else 1.0
    alert_count_bound = float(gammaincinv(false_alert_count + 1, confidence))
    clear_s = sum(score.clear_seconds for score in scores)
    occupied_s = sum(score.occupied_seconds for score in scores)
    return AdvisorySummary(
        incursions=len(incursions),
        missed=missed_count,
        missed_upper_bound=compute_binomial_bounds(missed_count, len(incursions), 1 - confidence)[1],
        median_time_to_alert=float(np.median(delays_s)) if delays_s else None,
        longest_time_to_alert=max(delays_s, default=None),
        occupied_seconds=occupied_s,
        alerted_share=_compute_ratio(sum(score.alerted_seconds for score in scores), occupied_s),
        hazard_share=_compute_ratio(sum(score.hazard_seconds for score in scores), occupied_s),
        longest_gap=max((incursion.longest_gap for incursion in incursions), default=None),
        false_alerts=false_alert_count,
        clear_seconds=clear_s,
        false_alerts_per_hour=_compute_ratio(SECONDS_PER_HOUR * weighted_alert_count, clear_s),
        false_alerts_per_hour_upper_bound=_compute_ratio(SECONDS_PER_HOUR * alert_weight * alert_count_bound, clear_s),
        false_alert_share=_compute_ratio(sum(score.false_seconds for score in scores), clear_s),
        unknown_share=_compute_ratio(
            sum(score.unknown_seconds for score in scores), sum(score.seconds for score in scores)
        ),
        unknown_frames=sum(score.unknown_frames for score in scores),
    )


def _compute_ratio(numerator: float, denominator: float) -> float | None:
    return numerator / denominator if denominator else None
