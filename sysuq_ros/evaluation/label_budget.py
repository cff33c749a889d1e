"""The `label_budget` section of results.json: how many labelled frames would decide an undecided verdict.

The variance of recall or precision has two parts. More labelled frames reduce the part that comes from sampling the
frames of each recording. Only more recordings reduce the rest.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import ceil, inf

import numpy as np

from sysuq_ros.core.arrays import FloatArray
from sysuq_ros.datasets.grouping.groups import RecordingGroup
from sysuq_ros.evaluation.recording_matches import RecordingMatches
from sysuq_ros.evaluation.requirement_checks import RequirementResult
from sysuq_ros.metrics.detection import DetectionMatches
from sysuq_ros.metrics.matching import IGNORED
from sysuq_ros.recordings.recording import RecordingMetadata

MAX_LABELLED_FRACTION = 0.5  # with denser labels, there is no budget to advise


@dataclass(frozen=True)
class LabelBudget:
    labelled_frames: int
    frames: int
    frames_to_decide: int | None  # the estimated total; None if even all frames would not decide it


def estimate_label_budget(
    requirements: Sequence[RequirementResult],
    recordings: Sequence[RecordingMetadata],
    matches_by_recording: Mapping[str, RecordingMatches],
    groups: Sequence[RecordingGroup],
) -> LabelBudget | None:
    """Return the budget that would decide the undecided `requirements`, if they are all on recall or precision."""
    undecided = [requirement for requirement in requirements if requirement.verdict == "undecided"]
    labelled_count = sum(int(metadata.labelled_mask.sum()) for metadata in recordings)
    # `before_labels` drops frames that could be labelled too.
    frame_count = sum(int(np.ptp(metadata.source_indices)) + 1 for metadata in recordings)
    if (
        not undecided
        or labelled_count > MAX_LABELLED_FRACTION * frame_count
        or any(metadata.is_image_dataset for metadata in recordings)
        or not all(_split_name(requirement) for requirement in undecided)
    ):
        return None
    if len(groups) < 2 or not all(requirement.recordings_to_decide for requirement in undecided):
        return LabelBudget(labelled_count, frame_count, None)
    group_by_name = {name: index for index, group in enumerate(groups) for name in group.recordings}
    group_indices = [group_by_name[metadata.name] for metadata in recordings]
    counts: list[list[FloatArray]] = [[] for _ in undecided]
    for metadata in recordings:
        matches = matches_by_recording[metadata.name].load()
        for requirement, requirement_counts in zip(undecided, counts, strict=True):
            requirement_counts.append(_count_by_frame(matches, metadata, requirement))
    labelled_fraction = labelled_count / frame_count
    fraction = max(
        compute_required_fraction(
            compute_sampling_fraction(requirement_counts, group_indices, labelled_fraction),
            (requirement.recordings_to_decide or 0) / len(recordings),
            labelled_fraction,
        )
        for requirement, requirement_counts in zip(undecided, counts, strict=True)
    )
    return LabelBudget(labelled_count, frame_count, ceil(fraction * frame_count) if fraction <= 1 else None)


def compute_sampling_fraction(
    counts: Sequence[FloatArray], group_indices: Sequence[int], labelled_fraction: float
) -> float:
    """Return the fraction of a ratio's variance that comes from labelling only some frames.

    `counts` has for each recording one row per labelled frame, with the ratio's numerator and denominator. Evenly
    spaced frames are a systematic sample, whose variance is estimated from successive differences.
    """
    numerator, denominator = np.concatenate(counts).sum(axis=0)
    residuals = [rows @ (1, -numerator / max(denominator, 1)) for rows in counts]
    group_residuals = np.bincount(group_indices, [values.sum() for values in residuals])
    total_variance = (group_residuals**2).sum() * len(group_residuals) / (len(group_residuals) - 1)
    differences = np.concatenate([np.diff(values) for values in residuals])
    if len(differences) == 0:  # one frame of each recording cannot separate the two parts
        return 1.0
    sampling_variance = (differences**2).mean() / 2 * sum(map(len, counts)) * (1 - labelled_fraction)
    return float(min(sampling_variance / total_variance, 1)) if total_variance > 0 else 0.0


def compute_required_fraction(sampling_fraction: float, variance_ratio: float, labelled_fraction: float) -> float:
    """Return the fraction of frames to label to divide the variance by `variance_ratio`, or infinity."""
    allowed_variance = 1 / variance_ratio - (1 - sampling_fraction)  # of sampling, relative to today's total
    if allowed_variance < 0 or sampling_fraction == 0:
        return inf
    return 1 / (1 + allowed_variance / sampling_fraction * (1 / labelled_fraction - 1))


def _split_name(requirement: RequirementResult) -> tuple[str, str] | None:
    """Return the class ("" for all) and the metric of a requirement on recall or precision, or else None."""
    class_name, _, metric = requirement.name.rpartition(".")
    return (class_name, metric) if requirement.tracker is None and metric in ("recall", "precision") else None


def _count_by_frame(
    matches: DetectionMatches, metadata: RecordingMetadata, requirement: RequirementResult
) -> FloatArray:
    """Return the numerator and the denominator of the requirement's metric in each labelled frame."""
    class_name, metric = _split_name(requirement) or ("", "")
    if metric == "recall":
        boxes, is_correct, is_counted = matches.objects, matches.is_recalled, np.ones(len(matches.objects), bool)
    else:
        boxes, is_correct, is_counted = matches.detections, matches.matched_ids >= 0, matches.matched_ids != IGNORED
    if class_name:
        is_counted &= boxes.get_class_mask([name for name in boxes.classes if name.lower() == class_name.lower()])
    columns = [
        np.bincount(boxes.frame[mask], minlength=len(metadata.stamps_ns))
        for mask in (is_counted & is_correct, is_counted)
    ]
    return np.column_stack(columns)[metadata.labelled_mask].astype(np.float64)
