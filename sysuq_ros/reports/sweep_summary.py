"""The sweep as prose: the operating range, the monitor's blind spots and its benefit."""

from collections.abc import Sequence

import numpy as np

from sysuq_ros.evaluation.advisory_results import MonitorBenefit, SweepPoints
from sysuq_ros.evaluation.detector_results import DetectorResult
from sysuq_ros.evaluation.requirement_checks import SweptRequirement
from sysuq_ros.evaluation.results import EvaluationResults
from sysuq_ros.evaluation.robustness import Sweep
from sysuq_ros.evaluation.settings import RobustnessSettings
from sysuq_ros.reports.formatting import format_names, format_percent, format_range, format_tracker_name

PERTURBATION_PHRASES = {
    "brightness": "change in brightness",
    "contrast": "change in contrast",
    "jpeg": "JPEG compression",
}
MAX_LISTED_BLIND_SPOT_COUNT = 12


def describe_swept_perturbations(settings: RobustnessSettings) -> str:
    """Return a noun phrase for the sweep's one or two perturbations."""
    names = [axis.perturbation.name for axis in settings.get_axes()]
    return " and ".join(PERTURBATION_PHRASES.get(name, name.replace("_", " ")) for name in names)


def describe_operating_range(results: EvaluationResults, name: str, sweep: Sweep) -> str:
    """Describe where the tracker `name` passes, and where it meets the limits only as measured."""
    tracker, title = results.trackers[name], format_tracker_name(name, results.settings)
    if tracker.tolerated is None:
        return f"Not measured for {title}, whose tracks were recorded."
    swept_range = f"{format_range((sweep.points[0][0], sweep.points[-1][0]))} ({sweep.units[0]})"
    if tracker.operating_range:
        text = f"{title} passes at each sample from {format_range(tracker.operating_range)}, out of {swept_range}."
        if tracker.measured_range and tracker.measured_range != tracker.operating_range:
            text += f" As measured, it meets the limits from {format_range(tracker.measured_range)}."
        return text
    if any(tracker.tolerated):
        samples = f"{sum(tracker.tolerated)} of the {len(sweep.points)} samples"
        return f"{title} passes at {samples}, all connected to the unperturbed one."
    if results.verdict == "holds":
        return f"{title} has no operating range: no passing range of the sweep includes the unperturbed images."
    text = f"{title} has no operating range, since there is no pass on unperturbed images."
    if tracker.measured_range == (sweep.points[0][0], sweep.points[-1][0]):
        text += f" As measured, it meets the limits at every sample from {swept_range}."
    elif tracker.measured_range:
        text += f" As measured, it meets the limits from {format_range(tracker.measured_range)}, out of {swept_range}."
    return text


def describe_detector_robustness(results: EvaluationResults, sweep: Sweep, detector: DetectorResult) -> str:
    worst = min(results.detector_sweep, key=lambda sample: sample.recall or 0)
    amounts = " and ".join(f"{amount:g} ({unit})" for amount, unit in zip(worst.point, sweep.units, strict=True))
    text = (
        f"Its recall is lowest at {amounts}: {format_percent(worst.recall)}, "
        f"against {format_percent(detector.recall)} unperturbed."
    )
    if results.operating_range:
        return f"{text} It passes at each sample from {format_range(results.operating_range)}."
    if passing_count := sum(bool(sample.tolerated) for sample in results.detector_sweep):
        return f"{text} It passes at {passing_count} samples, all connected to the unperturbed one."
    return f"{text} It has no operating range."


def describe_blind_spots(points: SweepPoints, requirements: Sequence[SweptRequirement], sweep: Sweep) -> str:
    """Describe the samples at which a perturbation violates one of `requirements` without an alarm."""
    counted = [requirement for requirement in requirements if requirement.met_unperturbed]
    if not counted:
        return "Unknown: every requirement is violated even on unperturbed images."
    if points:
        amounts = ["/".join(f"{amount:g}" for amount in point) for point in points]
        text = (
            f"At {format_names(amounts, MAX_LISTED_BLIND_SPOT_COUNT)} ({'/'.join(sweep.units)}), a requirement is "
            "violated as measured, and some recordings raise no alarm."
        )
    elif all(all(requirement.met) for requirement in counted):
        text = "None was found, since no sample of the sweep causes a violation."
    else:
        text = "None was found: wherever the perturbation causes a violation, every recording raises the alarm."
    if excluded_labels := [requirement.label for requirement in requirements if not requirement.met_unperturbed]:
        text += f" Not counted, being violated on unperturbed images too: {'; '.join(excluded_labels)}."
    return text


def describe_monitor_benefit(benefit: MonitorBenefit) -> str:
    unmonitored = np.array(benefit.hazard_share_without)
    monitored = np.array(benefit.hazard_share)
    return (
        f"Averaged over the sweep, {format_percent(unmonitored.mean())} of the occupied time is reported clear without "
        f"the monitor, and {format_percent(monitored.mean())} with it. At the worst sample of each, that is "
        f"{format_percent(unmonitored.max())} and {format_percent(monitored.max())}. With it, the advisory is unknown "
        f"for {format_percent(np.array(benefit.unknown_share).mean())} of the time."
    )
