"""The recordings on which the system does worst, which a pooled value and its interval do not show."""

from dataclasses import dataclass

from sysuq_ros.evaluation.box_filter import COMPARISONS
from sysuq_ros.evaluation.requirement_checks import RequirementResult
from sysuq_ros.evaluation.results import EvaluationResults
from sysuq_ros.evaluation.slices import Slice
from sysuq_ros.metrics.incursions import AdvisoryScore
from sysuq_ros.metrics.mot import TrackingScores
from sysuq_ros.reports.formatting import format_metric, format_percent

MAX_NAMED_RECORDING_COUNT = 3  # in a sentence


@dataclass(frozen=True)
class RecordingRow:
    """One recording's results, with those of the verdict's tracker if there is one."""

    detector: Slice
    tracker: TrackingScores | None
    advisory: AdvisoryScore | None

    @property
    def missed_incursion_count(self) -> int:
        return sum(item.time_to_alert is None for item in self.advisory.incursions) if self.advisory else 0

    @property
    def miss_rate(self) -> float:
        """The tracker's miss rate, or else the detector's. It is 0 without objects."""
        if self.detector.recall is None:
            return 0.0
        return self.tracker.miss_rate if self.tracker else 1 - self.detector.recall


def rank_recordings(results: EvaluationResults) -> list[RecordingRow]:
    """Return the recordings by missed incursions, then by miss rate, the worst first. A single one is not ranked."""
    if results.slices is None or len(results.recordings) < 2:
        return []
    tracker = results.verdict_tracker if results.has_tracking else ""
    scores = results.trackers[tracker].by_recording if tracker else {}
    advisories = results.incursions[tracker].by_recording if tracker in results.incursions else {}
    rows = [
        RecordingRow(row, scores.get(row.name), advisories.get(row.name))
        for row in results.slices.all
        if row.by == "recording"
    ]
    return sorted(rows, key=lambda row: (-row.missed_incursion_count, -row.miss_rate, -row.detector.boxes))


def describe_weakest_recordings(results: EvaluationResults) -> str:
    """Name the weakest recordings, and count those that are beyond each limit. Return "" if none is ranked."""
    rows = rank_recordings(results)
    sentences = []
    if weakest := [row for row in rows if row.miss_rate or row.missed_incursion_count][:MAX_NAMED_RECORDING_COUNT]:
        sentences.append(f"The worst are {', '.join(map(_describe_row, weakest))}.")
    by_false_positives = sorted((row.detector for row in rows), key=lambda row: -row.false_positives)
    if counts := [f"{row.name} ({row.false_positives:,})" for row in by_false_positives if row.false_positives]:
        sentences.append(
            f"The detector has the most false positives in {', '.join(counts[:MAX_NAMED_RECORDING_COUNT])}."
        )
    if violations := list(filter(None, (_count_violations(results, rows, item) for item in results.requirements))):
        sentences.append(f"Single recordings beyond a limit: {'; '.join(violations)}.")
    return " ".join(sentences)


def _describe_row(row: RecordingRow) -> str:
    text = (
        f"miss rate {format_metric(row.miss_rate)}" if row.tracker else f"recall {format_percent(row.detector.recall)}"
    )
    if row.advisory and row.missed_incursion_count:
        text += f", {row.missed_incursion_count} of {len(row.advisory.incursions)} incursions missed"
    return f"{row.detector.name} ({text})"


def _count_violations(results: EvaluationResults, rows: list[RecordingRow], requirement: RequirementResult) -> str:
    """Describe how many recordings with objects violate `requirement`, if its metric is stored for each recording."""
    rows = [row for row in rows if row.detector.boxes]
    if requirement.where or (requirement.tracker and requirement.tracker != results.verdict_tracker):
        return ""
    if requirement.tracker:
        metric = requirement.name.rpartition(".")[2]
        values = [getattr(row.tracker, metric, None) for row in rows if metric != "motp" or row.miss_rate < 1]
    else:  # the name of a class's metric is no attribute
        values = [getattr(row.detector, requirement.name, None) for row in rows]
    is_met = [COMPARISONS[requirement.sign](value, requirement.limit) for value in values if value is not None]
    return "" if all(is_met) else f"{is_met.count(False):,} of {len(is_met):,} for {requirement.label}"
