"""The `overview` of an evaluation: its most important findings, and the next steps."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from sysuq_ros.core.serialization import UserMessage
from sysuq_ros.evaluation.detector_results import DetectorResult
from sysuq_ros.evaluation.results import EvaluationResults
from sysuq_ros.evaluation.run_metadata import RunMetadata
from sysuq_ros.evaluation.slices import Slices, WeakSlice
from sysuq_ros.evaluation.stress_search import StressResults
from sysuq_ros.reports.formatting import format_percent, format_range
from sysuq_ros.reports.next_steps import CommandLine, NextStep, iter_next_steps
from sysuq_ros.tracking.fitted_tracker import TUNED

MAX_ITEM_COUNT = 3  # of findings, and of next steps
LOW_RECALL = 0.5
MIN_RECALL_GAP = 0.03  # a smaller gap to the overall recall is a finding only if it is statistically significant
MIN_HAZARD_FRACTION = 0.02  # of the occupied time
MIN_TRACKING_LOSS = 0.1  # the fraction of ground-truth boxes that are detected but not tracked
SLICE_PHRASES = {
    "class": "of the class {}",
    "size": "{}",
    "place": "in the {} of the image",
    "truncation": "that are {} by the edge of the image",
    "recording": "in {}",
    "time": "in {}",
    "tag": "in recordings tagged {}",
}


@dataclass(frozen=True)
class Overview:
    """The top of the report. `findings` and `next_steps` are in order of importance."""

    provenance: RunMetadata
    findings: list[UserMessage]
    next_steps: list[NextStep]


def build_overview(results: EvaluationResults, command_line: CommandLine) -> Overview:
    return Overview(
        provenance=results.details.provenance,
        findings=list(islice(_iter_findings(results), MAX_ITEM_COUNT)),
        next_steps=list(islice(iter_next_steps(results, command_line), MAX_ITEM_COUNT)),
    )


def describe_slice(weak_slice: WeakSlice) -> str:
    """Return the phrase that follows "boxes" to identify `weak_slice`, such as "of the class car"."""
    is_size_range = weak_slice.by == "size" and " to " in weak_slice.name
    return f"of {weak_slice.name}" if is_size_range else SLICE_PHRASES[weak_slice.by].format(weak_slice.name)


def describe_segments(results: EvaluationResults) -> list[str]:
    """Return a sentence for each anomalous segment of an evaluation without labels."""
    segments = zip(results.stretches, results.details.segment_locations, strict=True)
    return [f"In {location}, {segment.reason}." for segment, location in segments]


def _iter_findings(results: EvaluationResults) -> Iterator[str]:
    """Yield the findings in order of importance."""
    detector, slices = results.detector, results.slices
    if detector is None or slices is None:
        yield from _iter_unlabelled_findings(results)
        return
    tracker = results.verdict_tracker if results.has_tracking else None
    advisory = results.incursions.get(tracker) if tracker else None
    if advisory and advisory.missed:
        yield f"The system missed {advisory.missed} of {advisory.incursions} incursions: it gave no sustained alert."
    recall_findings = iter_recall_findings(detector.recall, slices)
    yield from islice(recall_findings, 1)
    for labelled, detected, fraction in detector.confusion.list_confusions()[:1] if detector.confusion else ():
        yield f"The detector classifies {format_percent(fraction)} of the {labelled} boxes as {detected}."
    yield from recall_findings
    yield from _iter_stress_findings(results.stress)
    if advisory and (advisory.hazard_share or 0) > MIN_HAZARD_FRACTION:
        hazard = format_percent(advisory.hazard_share)
        yield f"The system reported clear for {hazard} of the occupied time."
    if tracker:
        yield from _iter_tracker_findings(results, tracker, detector.recall)
    # A tuned tracker already recalibrates the scores.
    if results.recalibration and tracker != TUNED and detector.dece is not None:
        yield (
            f"The scores are miscalibrated, with a D-ECE of {detector.dece:.3f}. Their mean is "
            f"{detector.mean_confidence:.3f}, and the precision {format_percent(detector.precision)}."
        )
    yield from _iter_remaining_findings(detector, slices)


def _iter_unlabelled_findings(results: EvaluationResults) -> Iterator[str]:
    if not any(recording.detections for recording in results.recordings):
        yield "There is no detection in any frame. Either the scenes are empty, or the detector does not work on them."
    segment_descriptions = describe_segments(results)
    yield from segment_descriptions[:1]
    yield from _iter_stress_findings(results.stress)
    yield from segment_descriptions[1:]
    if not segment_descriptions:
        yield "No segment stands out in its detections, its flicker or its images."


def iter_recall_findings(recall: float, slices: Slices) -> Iterator[str]:
    """Yield the findings on misses. A low overall `recall` comes first, since it leaves no slice standing out."""
    weakest = _find_lowest_recall_slice(slices)
    if weakest and not weakest.beyond_chance and weakest.overall - weakest.measured < MIN_RECALL_GAP:
        weakest = None
    if recall < LOW_RECALL:
        yield f"The detector's recall is only {format_percent(recall)}."
    elif weakest is None and recall < 1:
        yield f"The detector misses {format_percent(1 - recall)} of the ground-truth boxes, and no slice stands out."
    if weakest:
        yield _describe_weak_slice(weakest)


def _iter_stress_findings(stress: StressResults) -> Iterator[str]:
    """Yield one finding on the most harmful perturbation, if the stress test ran."""
    if not stress:
        return
    name, worst = next(iter(stress.items()))
    effect = "halves the confident detections" if worst.criterion == "halving" else "violates a requirement"
    if worst.amount is None:
        yield f"No perturbation that was tested {effect}."
        return
    text = f"The perturbation {name} {effect} at {worst.amount:g} ({worst.unit})."
    if len(stress) > 1:
        text += f" No other of the {len(stress)} perturbations tested does so sooner."
    if late_count := sum(point.warning not in (None, "before it", "at it") for point in stress.values()):
        text += f" The monitor gives no timely warning of {late_count} of them."
    yield text


def _iter_tracker_findings(results: EvaluationResults, name: str, detector_recall: float) -> Iterator[str]:
    tracker, sweep = results.trackers[name], results.sweep
    tracker_recall = 1 - tracker.miss_rate
    if detector_recall - tracker_recall > MIN_TRACKING_LOSS:
        yield (
            f"The tracker covers {format_percent(tracker_recall)} of the ground-truth boxes, "
            f"though the detector's recall is {format_percent(detector_recall)}."
        )
    if sweep and tracker.measured_range and not results.stress:
        swept_range = (sweep.points[0][0], sweep.points[-1][0])
        if tracker.measured_range != swept_range:
            amounts = f"{format_range(tracker.measured_range)} ({sweep.units[0]})"
            yield f"As measured, it meets the limits only from {amounts}, of {format_range(swept_range)} tested."


def _iter_remaining_findings(detector: DetectorResult, slices: Slices) -> Iterator[str]:
    """Yield the significant weak slices that `iter_recall_findings` does not cover, then the false positives."""
    lowest_recall_slice = _find_lowest_recall_slice(slices)
    for weak_slice in slices.weakest:
        if weak_slice is not lowest_recall_slice and weak_slice.beyond_chance:
            yield _describe_weak_slice(weak_slice)
    if detector.precision is not None and detector.precision < 1:
        yield f"{format_percent(1 - detector.precision)} of the detections are false positives."


def _find_lowest_recall_slice(slices: Slices) -> WeakSlice | None:
    return next((weak_slice for weak_slice in slices.weakest if weak_slice.figure == "recall"), None)


def _describe_weak_slice(weak_slice: WeakSlice) -> str:
    phrase = describe_slice(weak_slice)
    if weak_slice.figure == "recall":
        text = (
            f"Recall is {format_percent(weak_slice.measured)} for boxes {phrase}, "
            f"against {format_percent(weak_slice.overall)} overall."
        )
    else:
        text = (
            f"Precision is {format_percent(weak_slice.measured)} for detections {phrase}, "
            f"against {format_percent(weak_slice.overall)} overall."
        )
    return text if weak_slice.beyond_chance else f"{text} That is not statistically significant."
