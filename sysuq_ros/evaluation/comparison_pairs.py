"""Align the old and the new detector on the same frames, and find the boxes on which they differ."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice

import numpy as np

from sysuq_ros.core.arrays import BoolArray, FloatArray, IntArray
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.core.errors import InputError
from sysuq_ros.evaluation.examples import BoxRole, ExampleCandidate, find_overlapping_box, iter_distinct_boxes
from sysuq_ros.messages.cdr import NS_PER_SECOND
from sysuq_ros.metrics.detection import DetectionMatches
from sysuq_ros.metrics.matching import match_one_to_one
from sysuq_ros.recordings.recording import Recording, RecordingMetadata
from sysuq_ros.recordings.timestamps import match_stamps

CONFIRMED_TRACKS = "confirmed"  # the key in a recording's `tracks`
MAX_EXAMPLE_COUNT = 12  # of lost objects, and of gained ones

WeightedBoxes = Iterator[tuple[float, Boxes, str]]  # weight, one box and its description, by descending weight


@dataclass(frozen=True)
class RecordingPair:
    """The same frames and labels, with each side's detections and, if it is tracked, its confirmed tracks."""

    old: Recording
    new: Recording
    matches: tuple[DetectionMatches, DetectionMatches] | None  # old and new; None without labels

    @classmethod
    def from_recordings(cls, old: Recording, new: Recording, min_iou: float) -> RecordingPair:
        """Align both sides, and match each with the ground truth."""
        old, new = _align_recordings(old, new)
        if not old.labelled_mask.any():
            return cls(old, new, None)
        old_matches, new_matches = (
            DetectionMatches.from_boxes(side.detections, side.truth, side.labelled_mask, min_iou) for side in (old, new)
        )
        return cls(old, new, (old_matches, new_matches))

    def has_identical_outputs(self) -> bool:
        """Return whether both sides have the same detections and tracks."""
        old_sets, new_sets = ((side.detections, *side.tracks.values()) for side in (self.old, self.new))
        return all(
            np.array_equal(getattr(old, column), getattr(new, column))
            for old, new in zip(old_sets, new_sets, strict=True)
            for column in ("frame", "corners", "score", "label", "vertex_offsets")
        )

    def select_frames(self, mask: BoolArray | None) -> RecordingPair:
        """Return the frames of `mask`, or all if it is None."""
        if mask is None:
            return self
        matches = self.matches and (self.matches[0].select_frames(mask), self.matches[1].select_frames(mask))
        return RecordingPair(self.old.select_frames(mask), self.new.select_frames(mask), matches)


def _align_recordings(old: Recording, new: Recording) -> tuple[Recording, Recording]:
    """Put both sides on the union of their frames. A side has no detections in a frame without its message."""
    if len(old.truth) != len(new.truth):
        raise InputError(
            f"{old.path}: the two sides begin at different times, so they cover different labels: "
            "remove `start=` and `end=`"
        )
    index_in_old = match_stamps(new.stamps_ns, old.stamps_ns)
    stamps_ns = np.union1d(old.stamps_ns, new.stamps_ns[index_in_old < 0])
    old_indices = np.searchsorted(stamps_ns, old.stamps_ns)
    new_indices = np.where(index_in_old >= 0, old_indices[index_in_old], np.searchsorted(stamps_ns, new.stamps_ns))
    class_by_name: dict[str, str] = {}  # from lower case to the first spelling
    for name in chain(old.truth.classes, old.detections.classes, new.detections.classes):
        class_by_name.setdefault(name.lower(), name)

    def align_boxes(boxes: Boxes, frame_indices: IntArray) -> Boxes:
        names = {name: class_by_name[name.lower()] for name in boxes.classes}
        return boxes.remap_classes(names, tuple(class_by_name.values())).remap_frames(frame_indices)

    def align_mask(mask: BoolArray, frame_indices: IntArray) -> BoolArray:
        return np.isin(np.arange(len(stamps_ns)), frame_indices[mask])

    has_added_frames = len(stamps_ns) > len(old.stamps_ns)
    common = replace(
        old,
        stamps_ns=stamps_ns,
        times_s=old.times_s[0] + (stamps_ns - old.stamps_ns[0]) / NS_PER_SECOND,
        source_indices=old.source_indices[0] + np.arange(len(stamps_ns)) if has_added_frames else old.source_indices,
        labelled_mask=align_mask(old.labelled_mask, old_indices),
        skipped_mask=align_mask(old.skipped_mask, old_indices) & align_mask(new.skipped_mask, new_indices),
        image_id_ranks=None if has_added_frames else old.image_id_ranks,
        truth=align_boxes(old.truth, old_indices),
    )

    def align_side(side: Recording, frame_indices: IntArray) -> Recording:
        return replace(
            common,
            non_finite_mask=align_mask(side.non_finite_mask, frame_indices),
            detections=align_boxes(side.detections, frame_indices),
            tracks={name: align_boxes(boxes, frame_indices) for name, boxes in side.tracks.items()},
        )

    return align_side(old, old_indices), align_side(new, new_indices)


def find_example_candidates(pair: RecordingPair, min_iou: float, lost: bool) -> list[ExampleCandidate]:
    """Return the largest differences: what only the old side found if `lost`, and otherwise only the new."""
    metadata = pair.old.without_boxes()
    if pair.matches is None:
        side, other_side = (pair.old, pair.new) if lost else (pair.new, pair.old)
        weighted_boxes = _iter_exclusive_detections(side.detections, other_side.detections, metadata, min_iou)
    else:
        matches, other_matches = pair.matches if lost else pair.matches[::-1]
        if metadata.is_trackable:
            weighted_boxes = _iter_exclusive_objects(matches, other_matches)
        else:
            weighted_boxes = _iter_exclusive_labels(matches, other_matches, metadata)
    candidates = []
    for weight, box, description in islice(weighted_boxes, MAX_EXAMPLE_COUNT):
        layers: list[tuple[BoxRole, FloatArray]] = [
            ("truth", box.corners if pair.matches else box.corners[:0]),
            ("old", find_overlapping_box(pair.old.detections, box)),
            ("new", find_overlapping_box(pair.new.detections, box)),
        ]
        candidates.append(ExampleCandidate.from_box(weight, metadata, box, layers, description))
    return candidates


def _iter_exclusive_objects(matches: DetectionMatches, other_matches: DetectionMatches) -> WeightedBoxes:
    """Weight each object by how many more frames `matches` recalls it in than `other_matches` does."""
    _, object_indices, frame_counts = np.unique(matches.objects.id, return_inverse=True, return_counts=True)
    recalled_counts, other_counts = (
        np.bincount(object_indices, side.is_recalled, len(frame_counts)).astype(int)
        for side in (matches, other_matches)
    )
    for index in np.argsort(other_counts - recalled_counts, kind="stable"):
        if recalled_counts[index] <= other_counts[index]:
            return
        rows = np.flatnonzero((object_indices == index) & matches.is_recalled & ~other_matches.is_recalled)
        description = (
            f"detected in {recalled_counts[index]} of {frame_counts[index]} frames, "
            f"and by the other detector in {other_counts[index]}"
        )
        yield float(recalled_counts[index] - other_counts[index]), matches.objects[rows[[len(rows) // 2]]], description


def _iter_exclusive_labels(
    matches: DetectionMatches, other_matches: DetectionMatches, metadata: RecordingMetadata
) -> WeightedBoxes:
    """Weight each label that only `matches` recalls by its size, for labels without ids."""
    labels = matches.objects[matches.is_recalled & ~other_matches.is_recalled]
    for size_px, box in iter_distinct_boxes(replace(labels, score=labels.compute_sizes()), metadata):
        yield size_px, box, f"{size_px:.0f} px"


def _iter_exclusive_detections(
    detections: Boxes, other_detections: Boxes, metadata: RecordingMetadata, min_iou: float
) -> WeightedBoxes:
    """Weight each detection that matches none of `other_detections` by its score."""
    matched_rows, _ = match_one_to_one(detections, other_detections, len(metadata.stamps_ns), min_iou)
    unmatched = detections[np.delete(np.arange(len(detections)), matched_rows)]
    for score, box in iter_distinct_boxes(unmatched, metadata):
        yield score, box, f"score {score:.2f}"
