"""An evaluation's results as prose, for the sections of the HTML page and for the terminal."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from sysuq_ros.evaluation.advisory_results import AdvisoryResult
from sysuq_ros.evaluation.detector_results import DetectorResult
from sysuq_ros.evaluation.recommendation import Recommendation
from sysuq_ros.evaluation.results import EvaluationResults
from sysuq_ros.evaluation.robustness import Sweep
from sysuq_ros.evaluation.specification_results import SpecificationResult
from sysuq_ros.reports import sweep_summary
from sysuq_ros.reports.formatting import (
    format_interval,
    format_metric,
    format_names,
    format_number,
    format_percent,
    format_tracker_name,
)
from sysuq_ros.reports.notes import merge_repeated_notes
from sysuq_ros.reports.weakest_recordings import describe_weakest_recordings

MAX_NOISE_FLOOR_RATIO = 1.5  # up to this multiple of its noise floor, a D-ECE may be sampling noise
MAX_PUBLISHED_MIN_SCORE = 0.05  # the highest score threshold at which AP is usually published
MAX_LISTED_CLASS_COUNT = 5


class Answer(NamedTuple):
    question: str
    text: str


def build_answers(results: EvaluationResults) -> dict[str, Answer]:
    """Return the answers for which `results` has data, by topic."""
    detector, sweep, settings = results.detector, results.sweep, results.settings
    if detector is None or sweep is None:
        return {}
    answers = {
        "recall": Answer("What is the detector's recall?", _describe_recall(detector)),
        "ap": Answer("What is its AP?", _describe_average_precision(detector, settings.detector.min_score)),
        "calibration": Answer("Are its scores probabilities?", _describe_calibration(detector)),
    }
    if text := describe_weakest_recordings(results):
        answers["recordings"] = Answer("Which recordings are weakest?", text)
    if recommendation := results.recommendation:
        answers["recommendation"] = Answer(
            "Which tracker should you use?", _describe_recommendation(results, recommendation)
        )
        answers["specification"] = Answer(
            "What does that tracker need of the detector?", _describe_displayed_specification(results, recommendation)
        )
    if not sweep.skipped:
        question = f"How much {sweep_summary.describe_swept_perturbations(settings.robustness)} does it tolerate?"
        if recommendation:
            names = list_verdict_trackers(results) or [results.verdict_tracker]
            text = " ".join(sweep_summary.describe_operating_range(results, name, sweep) for name in names)
        else:
            text = sweep_summary.describe_detector_robustness(results, sweep, detector)
        answers["robustness"] = Answer(question, text)
    if recommendation:
        answers |= _build_onboard_answers(results, sweep)
    return answers


def _build_onboard_answers(results: EvaluationResults, sweep: Sweep) -> dict[str, Answer]:
    """Return the answers on the monitor and the advisory, for the verdict's tracker."""
    tracker = results.verdict_tracker
    monitor = results.monitor
    answers = {}
    if monitor and tracker in monitor.requirement_blind_spots:
        requirements = results.trackers[tracker].requirement_sweep
        text = sweep_summary.describe_blind_spots(monitor.requirement_blind_spots[tracker], requirements, sweep)
        answers["blind_spots"] = Answer("Where are the monitor's blind spots?", text)
    if advisory := results.incursions.get(tracker):
        answers["advisory"] = Answer("Does it alert on incursions?", _describe_advisory(advisory))
        if monitor and tracker in monitor.advisory and advisory.occupied_seconds:
            text = sweep_summary.describe_monitor_benefit(monitor.advisory[tracker])
            answers["monitor_benefit"] = Answer("What is the benefit of the monitor?", text)
    return answers


def list_notes(results: EvaluationResults) -> list[str]:
    """Return a sentence for everything that the evaluation excluded or assumed, with the reason."""
    return merge_repeated_notes(_iter_notes(results))


def _iter_notes(results: EvaluationResults) -> Iterator[str]:
    for name, reason in results.unfitted.items():
        yield f"{format_tracker_name(name, results.settings)} was not scored: {reason}."
    if detector := results.detector:
        if counts := detector.unmatched_detections:
            yield f"Detections of unlabelled classes were excluded (see `class_map=`): {_list_counts(counts)}."
        if counts := detector.unmatched_labels:
            yield f"The detector lacks these classes, so their boxes count as misses: {_list_counts(counts)}."
    for recording in results.recordings:
        yield from (f"{recording.name}: {note}." for note in recording.notes)
    partial_recordings = [
        item for item in results.recordings if results.labelled and item.labelled_frames < item.frames
    ]
    if partial_recordings:
        frame_count = sum(item.frames for item in partial_recordings)
        unlabelled_count = frame_count - sum(item.labelled_frames for item in partial_recordings)
        names = format_names([item.name for item in partial_recordings])
        yield f"{names}: {unlabelled_count:,} of {frame_count:,} frames have no labels, and were not scored."
    # Without this sentence, a reader could take robustness that was never tested for a pass.
    if results.sweep and results.sweep.skipped and not results.stress:
        yield f"Robustness was not measured. The sweep did not run: {results.sweep.skipped}."
    if results.untracked:
        yield f"Nothing was tracked, since {results.untracked}."
    advisory = results.incursions.get(results.verdict_tracker) if results.has_tracking else None
    if advisory and advisory.unknown_frames:
        names = format_names([name for name, score in advisory.by_recording.items() if score.unknown_frames])
        frames = f"{advisory.unknown_frames:,} labelled frames"
        yield f"{names}: {frames} have no current outline, so the advisory is unknown."


def _list_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} ({count:,})" for name, count in counts.items())


def list_verdict_trackers(results: EvaluationResults) -> list[str]:
    """Return the trackers that a requirement applies to: one, unless the user named or supplied several."""
    return list(dict.fromkeys(requirement.tracker for requirement in results.requirements if requirement.tracker))


def describe_verdict_subject(results: EvaluationResults) -> str:
    """Return a singular noun phrase for what the verdict is about."""
    titles = [format_tracker_name(name, results.settings) for name in list_verdict_trackers(results)]
    if not titles:
        return "the detector alone" if results.has_tracking else "the detector"
    return f"the detector with the tracker{'s' * (len(titles) > 1)} {' and '.join(titles)}"


def describe_recalibration(results: EvaluationResults) -> str:
    """Return what a score map gains on held-out recordings, or "" if the gain is negligible."""
    recalibration = results.recalibration
    if recalibration is None or results.detector is None:
        return ""
    if not results.has_tracking:
        return f"Recalibrating the scores would leave a D-ECE of {recalibration.dece:.3f}."

    def format_change(before: float | None, after: float | None) -> str:
        return f"from {format_metric(before)} to {format_metric(after)}"

    text = f"Recalibrating the scores alone takes D-ECE {format_change(results.detector.dece, recalibration.dece)}"
    raw, mapped = results.trackers.get("naive"), recalibration.naive
    if raw is None or mapped is None:
        return f"{text}."
    return (
        f"{text}, Naive's miss rate {format_change(raw.miss_rate, mapped.miss_rate)}, and its "
        f"false-positive rate {format_change(raw.false_positive_rate, mapped.false_positive_rate)}."
    )


def _describe_recall(detector: DetectorResult) -> str:
    by_class = [
        f"{format_percent(result.recall)} of {name}" for name, result in detector.by_class.items() if result.boxes
    ]
    suffix = f": {', '.join(by_class)}" if 1 < len(by_class) <= MAX_LISTED_CLASS_COUNT else ""
    return f"It detects {format_percent(detector.recall)} of the ground-truth boxes{suffix}."


def _describe_average_precision(detector: DetectorResult, min_score: float | None) -> str:
    text = f"COCO's AP is {format_number(detector.ap)}, and AP50 {format_number(detector.ap50)}."
    threshold = min_score or detector.lowest_score or 0
    if threshold > MAX_PUBLISHED_MIN_SCORE and detector.ap != 1:
        hint = "record the low-confidence detections too"
        if detector.model:
            hint = "give `min_score=` 0.001, and for YOLO the detector settings multi_label: true and nms_iou: 0.7"
        text += f" The score threshold of {threshold:.2f} lowers both: to compare with published results, {hint}."
    return text


def _describe_calibration(detector: DetectorResult) -> str:
    if detector.dece is None:
        return "Unknown: it made no detection that can be scored against the ground truth."
    assert detector.noise_floor is not None and detector.mean_confidence is not None and detector.precision is not None
    bias = detector.mean_confidence - detector.precision
    if detector.dece <= MAX_NOISE_FLOOR_RATIO * detector.noise_floor:
        assessment = "That is indistinguishable from a calibrated detector"
    elif abs(bias) < detector.dece / 2:  # the errors of the score bins mostly cancel
        assessment = "It is overconfident at some scores and underconfident at others"
    else:
        assessment = f"It is {'overconfident' if bias > 0 else 'underconfident'}"
    return (
        f"Its D-ECE is {detector.dece:.3f}, with a noise floor of {detector.noise_floor:.3f}. {assessment}: the mean "
        f"score is {detector.mean_confidence:.3f}, and the precision {format_percent(detector.precision)}."
    )


def _describe_recommendation(results: EvaluationResults, recommendation: Recommendation) -> str:
    best = recommendation.design
    best_title = format_tracker_name(best, results.settings)
    if best in recommendation.silent:
        miss_rate = format_percent(results.trackers[best].miss_rate)
        text = f"None: even {best_title} misses {miss_rate} of the ground-truth boxes."
    elif len(recommendation.ranking) == 1:
        text = f"Only {best_title} was scored."
    else:
        second = recommendation.ranking[1]
        second_title = format_tracker_name(second, results.settings)
        if recommendation.clear_winner:
            text = f"{best_title}, which {recommendation.reason}."
        else:
            text = f"There is no clear winner between {best_title} and {second_title}."
            if recommendation.reason:
                text += f" {best_title} ranks first, since it {recommendation.reason}."
        text += (
            f" In {recommendation.merit}, {best_title} has {recommendation.merits[best]:.3f} and {second_title} "
            f"{recommendation.merits[second]:.3f}."
        )
        lead = recommendation.lead
        if lead and None not in lead and lead[0] != lead[1]:  # the interval of a tie has zero width
            text += f" The confidence interval of the difference is {format_interval(lead)}."
    custom_scores = [
        f"{name} has HOTA {tracker.hota:.3f}" for name, tracker in results.trackers.items() if not tracker.built_in
    ]
    return f"{text} Of your own trackers, {', '.join(custom_scores)}." if custom_scores else text


def _describe_displayed_specification(results: EvaluationResults, recommendation: Recommendation) -> str:
    """Describe the specification of the verdict's tracker, or else of the best tracker that has one."""
    tracker, settings = results.verdict_tracker, results.settings
    sentences = []
    if tracker not in results.specification:
        sentences.append(
            f"{format_tracker_name(tracker, settings)} is absent, since its existence probability is unknown."
        )
    if name := next((name for name in (tracker, *recommendation.ranking) if name in results.specification), None):
        title = format_tracker_name(name, settings)
        sentences.append(_describe_specification(results.specification[name], title, settings.specification.bin_width))
    return " ".join(sentences)


def _describe_specification(result: SpecificationResult, title: str, bin_width: float) -> str:
    """Describe P(C > c), and the D-ECE that keeps it under alpha. Only a requirement gives it a verdict."""
    text = (
        f"With {title}, P(C > c) is {format_number(result.probability)}: {result.failing_objects:,} of "
        f"{result.objects:,} objects are insufficiently tracked, and {result.false_tracks:,} tracks are false."
    )
    if result.allowed_level is None:
        return f"{text} In these data, no limit on l keeps it under alpha = {result.alpha:g}."
    half_width = bin_width / 2
    prefix = f"from {result.lowest_level - half_width:.2f} (none was lower) up to" if result.lowest_level else "under"
    allowed_limit = min(result.allowed_level + half_width, 1)
    text += f" As measured, it is under alpha = {result.alpha:g} if each l stays {prefix} {allowed_limit:.2f}"
    if result.assured_level is None:
        return f"{text}, though there are too few rows for a confidence bound."
    assured_limit = min(result.assured_level + half_width, 1)
    return f"{text} ({assured_limit:.2f} at {format_percent(result.confidence)} confidence)."


def _describe_advisory(result: AdvisoryResult) -> str:
    if not result.incursions:
        text = "No incursion occurred while the outline was known."
    else:
        text = f"It missed {result.missed} of {result.incursions} incursions"
        if result.median_time_to_alert is not None:
            longest = format_number(result.longest_time_to_alert, 1)
            text += f". On those detected, the median time to alert was {result.median_time_to_alert:.1f} s"
            text += f", and the longest {longest} s"
        text += (
            f". The alert was active for {format_percent(result.alerted_share)} of the occupied time, and "
            f"{format_percent(result.hazard_share)} was reported clear."
        )
    if not result.clear_seconds:
        return f"{text} False alerts are unknown: no time was known to be clear."
    return f"{text} False alerts: {result.false_alerts} in {result.clear_seconds:,.0f} s of clear time."
