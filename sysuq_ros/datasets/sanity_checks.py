"""Detect inputs that were probably misread, before any metric is computed.

Misread inputs give metrics that look like results about the detector. A poor detector fits its labels badly under
every reading, and gets its result. If another reading fits clearly better, the run stops and names it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from operator import add

import numpy as np

from sysuq_ros.core.arrays import BoolArray, FloatArray
from sysuq_ros.core.boxes import NO_CLASS, Boxes
from sysuq_ros.core.class_mapping import MAX_LISTED_NAMES, ClassMapping
from sysuq_ros.core.errors import InputError
from sysuq_ros.datasets.class_alignment import ClassPairCounts
from sysuq_ros.datasets.frame_alignment import (
    FrameLookup,
    FrameMisalignment,
    find_frame_misalignment,
    find_label_spacing,
)
from sysuq_ros.datasets.label_fit import MIN_FRAME_COUNT, LabelFit
from sysuq_ros.datasets.scale_alignment import ScaleMisalignment, find_scale_misalignment
from sysuq_ros.datasets.summaries import MAX_SAMPLE_FRAME_COUNT, MIN_CONFIDENT_SCORE, LabelSummary, select_sample
from sysuq_ros.messages.cdr import NS_PER_SECOND
from sysuq_ros.metrics.matching import compute_region_overlap, find_overlapping_pairs, select_objects
from sysuq_ros.recordings.recording import Recording, RecordingMetadata

MIN_MATCH_IOU = 0.5
MIN_EVIDENCE_COUNT = 10  # boxes or frames that a warning needs
MISMATCH_FRACTION = 0.05  # a lower fraction of matched boxes and objects is a mismatch
SAMPLE_IMAGE_COUNT = 10
BLACK_GREY_LEVEL = 16  # 12-bit data that is read as 16-bit stays under this level
MIN_UNFINISHED_FRACTION = 0.2  # of a label file's frames, at its end


@dataclass(frozen=True)
class OverlapCounts:
    """How many boxes overlap the ground truth, and how many objects they overlap."""

    confident_count: int = 0
    matched_confident_count: int = 0
    object_count: int = 0
    matched_object_count: int = 0  # by a box of any score
    distinct_object_count: int = 0
    overlap_count: int = 0  # of pairs of a box and a label, at any IoU

    @classmethod
    def from_boxes(cls, boxes: Boxes, truth: Boxes) -> OverlapCounts:
        """Count the overlaps of two samples, whatever their classes."""
        pairs = find_overlapping_pairs(
            replace(boxes, label=np.full(len(boxes), NO_CLASS)), truth, MAX_SAMPLE_FRAME_COUNT
        )
        overlap_count = len(pairs.iou)
        pairs = pairs.select(pairs.iou >= MIN_MATCH_IOU)
        is_in_region = compute_region_overlap(boxes, truth, MAX_SAMPLE_FRAME_COUNT) >= MIN_MATCH_IOU
        is_matched = np.isin(np.arange(len(boxes)), pairs.first) | is_in_region
        is_confident = boxes.score >= MIN_CONFIDENT_SCORE
        is_object = ~truth.get_reserved_mask()
        masks = (is_confident, is_confident & is_matched, is_object, is_object[np.unique(pairs.second)])
        counts = [int(mask.sum()) for mask in masks] + [len(np.unique(truth.id[is_object])), overlap_count]
        return cls(*counts)

    def __add__(self, other: OverlapCounts) -> OverlapCounts:
        return OverlapCounts(*map(add, astuple(self), astuple(other)))

    @property
    def is_mismatch(self) -> bool:
        return (
            min(self.confident_count, self.object_count) >= MIN_EVIDENCE_COUNT
            and self.matched_confident_count < MISMATCH_FRACTION * self.confident_count
            and self.matched_object_count < MISMATCH_FRACTION * self.object_count
        )


class SanityChecker:
    """Checks one recording at a time, and then all of them together."""

    def __init__(self, class_mapping: ClassMapping, label_summaries: Sequence[LabelSummary], has_model: bool) -> None:
        self._class_mapping = class_mapping
        self._has_model = has_model
        dimensions = np.array([summary.min_object_dimensions for summary in label_summaries], np.float64)
        self._min_object_dimensions = dimensions.min(axis=0)
        self._misreads: list[str] = []  # each names a reading that fits clearly better
        self._warnings: list[str] = []
        self._mismatches: list[str] = []
        self._total_counts = OverlapCounts()
        self._class_pairs: dict[str, ClassPairCounts] = {}  # by the description of the stream

    def check_recording(self, recording: Recording, labels: LabelSummary, confident_frame_mask: BoolArray) -> None:
        """Check `recording`, whose boxes have their original classes. `confident_frame_mask` follows class mapping."""
        truth = self._class_mapping.map_truth(select_sample(recording.truth, recording))
        misreads = []
        end_warnings = list(_check_label_end(recording, labels, confident_frame_mask))
        warnings = [*_check_ignored_labels(labels, self._min_object_dimensions), *end_warnings]
        for tracker_name, boxes in (None, recording.detections), *recording.tracks.items():
            stream = "its detections" if tracker_name is None else f"the tracks of {tracker_name}"
            sample = select_sample(boxes, recording)
            pair_counts = self._class_pairs.setdefault(stream.replace("its", "the", 1), ClassPairCounts())
            pair_counts.add_matches(sample, select_objects(truth), MAX_SAMPLE_FRAME_COUNT)
            sample = self._class_mapping.map_boxes(sample)
            counts = OverlapCounts.from_boxes(sample, truth)
            if misread := _find_misalignment(recording, boxes, stream, self._has_model and tracker_name is None):
                misreads.append(misread)
            elif tracker_name is None:
                warnings += self._check_detections(recording, counts, sample, truth)
            elif counts.is_mismatch:
                warnings.append(f"{stream} match almost no label: check their resolution and frame numbers")
        if end_warnings and not misreads:  # static objects fit at any stride, so only the frame count shows it
            misreads += _check_label_count(recording, labels)
        self._misreads += [f"{recording.name}: {misread}" for misread in misreads]
        self._warnings += [f"{recording.name}: {warning}" for warning in warnings]

    def _check_detections(
        self, metadata: RecordingMetadata, counts: OverlapCounts, detections: Boxes, truth: Boxes
    ) -> Iterator[str]:
        self._total_counts += counts
        if self._has_model and counts.matched_object_count < counts.object_count / 2 and _has_black_images(metadata):
            yield (
                "nearly all of its images are black: check the camera and `images=`, "
                "or set `bit_depth=` for 10-bit or 12-bit data in a 16-bit image"
            )
        elif counts.is_mismatch:
            description = _describe_mismatch(detections, truth, self._has_model)
            self._mismatches.append(f"{metadata.name}: {description}")
            if counts.distinct_object_count >= MIN_EVIDENCE_COUNT:  # a poor detector can miss a few objects throughout
                yield description

    def collect_warnings(self, should_raise: bool) -> list[str]:
        """Return the input warnings of all recordings.

        With `should_raise`, raise InputError if another reading fits, or if almost nothing matches in all of them.
        """
        misreads = self._misreads or list(self._check_class_numbering())
        # A poor detector can miss one object throughout. Recorded boxes that rarely touch it may be in other pixels.
        total = self._total_counts
        is_disjoint = total.overlap_count < MISMATCH_FRACTION * total.object_count and not self._has_model
        if total.is_mismatch and (total.distinct_object_count > 1 or is_disjoint):
            misreads = [*misreads, *self._mismatches]
        if should_raise and misreads:
            raise InputError(f"{misreads[0]}. If the inputs are correct, set `trust_inputs=`")
        return list(dict.fromkeys([*misreads, *self._warnings]))

    def _check_class_numbering(self) -> Iterator[str]:
        for stream, pair_counts in self._class_pairs.items():
            if renumbering := pair_counts.find_renumbering(self._class_mapping.class_by_name):
                pairs = ", ".join(f"{name}={target}" for name, target in list(renumbering.items())[:MAX_LISTED_NAMES])
                yield (
                    f"{stream} fit the labels clearly better with the classes renamed ({pairs}), so the two number "
                    "their classes differently: correct `classes=` or the labels' class list, or give `class_map=`"
                )


def _find_misalignment(recording: Recording, boxes: Boxes, stream: str, is_from_model: bool) -> str | None:
    """Describe the frames or the resolution at which `boxes` fit the labels clearly better, if there are any."""
    fit = LabelFit.from_boxes(boxes, recording.truth, recording.evaluated_mask)
    if len(fit.frames) < MIN_FRAME_COUNT or not boxes:
        return None
    lookup = FrameLookup(recording.source_indices, ~recording.skipped_mask)
    # Moving objects that are scaled can resemble other frames, and the reverse, so the better fit gives the cause.
    candidates: list[FrameMisalignment | ScaleMisalignment] = [
        candidate for candidate in (find_frame_misalignment(fit, lookup), find_scale_misalignment(fit)) if candidate
    ]
    if best := max(candidates, key=lambda candidate: candidate.best_iou, default=None):
        evidence = f"(mean IoU {best.best_iou:.2f}, against {best.current_iou:.2f})"
        if isinstance(best, FrameMisalignment):
            reading, hint = _describe_frame_mapping(best, recording, is_from_model)
        else:
            reading, hint = _describe_scaling(best, is_from_model)
        return f"its labels fit {stream} clearly better {reading} {evidence}: {hint}"
    empty_mask = recording.labelled_mask & (np.diff(recording.truth.get_frame_offsets(len(recording.stamps_ns))) == 0)
    if recording.has_label_file and (spacing := find_label_spacing(fit, lookup, empty_mask)):
        return (
            f"its labels have objects only in single frames, at a stride of {spacing}, but {stream} show them in the "
            "frames between, which count as empty: export only the labelled frames, in a format that lists them, "
            "such as COCO"
        )
    return None


def _describe_frame_mapping(
    misalignment: FrameMisalignment, metadata: RecordingMetadata, is_from_model: bool
) -> tuple[str, str]:
    """Return the reading and the fix."""
    stride, offset = misalignment.mapping
    index_hint = "if the labels are of images from `sysuq frames`, give their index.csv as `frame_index=`"
    if stride != 1:
        reading = f"at a frame stride of {stride:.3g}" + (f" and an offset of {offset:+.0f}" if round(offset) else "")
        return reading, f"{index_hint}; otherwise label and detect at the same frame rate"
    reading = f"at a frame offset of {offset:+.0f}"
    if metadata.has_label_file:
        return (
            reading,
            f"check each file's first frame number (1 in MOT text) and the order of the images; {index_hint}",
        )
    offset_s = offset * np.median(np.diff(metadata.stamps_ns)) / NS_PER_SECOND
    has_latency = offset > 0 and not is_from_model
    return reading, "stamp each message with its image's time" + (
        f", or add {offset_s:.3f} to `latency=`" * has_latency
    )


def _describe_scaling(misalignment: ScaleMisalignment, is_from_model: bool) -> tuple[str, str]:
    """Return the reading and the fix."""
    (scale_x, scale_y), (shift_x, shift_y) = misalignment.scale, misalignment.shift.round()
    reading = f"if those are scaled by {scale_x:.2f} x {scale_y:.2f}"
    if shift_x or shift_y:
        reading += f" and shifted by ({int(shift_x)}, {int(shift_y)}) pixels"
    if is_from_model:
        return reading, "give the resolution of the labels as `labels_size=`, or check `layout=`"
    return (
        reading,
        "give the resolution that is not the image's as `labels_size=`, or `detections_size=` with `detections_fit=`",
    )


def _describe_mismatch(detections: Boxes, truth: Boxes, has_model: bool) -> str:
    def format_extent(boxes: Boxes) -> str:
        right, bottom = boxes.corners[:, 2:].max(axis=0)
        return f"{right:.0f} x {bottom:.0f}"

    hint = "check `layout=` and `labels_size=`" if has_model else "set `detections_size=`"
    return (
        f"its confident boxes match almost no label. They extend to {format_extent(detections)} pixels, and the "
        f"labels to {format_extent(truth)}: if the resolutions differ, {hint}; "
        "otherwise check that the labels belong to these frames"
    )


def _check_ignored_labels(labels: LabelSummary, min_object_dimensions: FloatArray) -> Iterator[str]:
    """Warn if most labels are ignored, unless they are smaller than the objects: a size limit is deliberate."""
    is_size_limit = (labels.ignored_dimensions < min_object_dimensions).any()
    if labels.ignored_count >= max(labels.object_count, MIN_EVIDENCE_COUNT) and not is_size_limit:
        yield (
            f"{labels.ignored_count:,} of its {labels.ignored_count + labels.object_count:,} labels are ignored boxes "
            "or crowds, which never count as false negatives: check the flags in the labels"
        )


def _check_label_end(
    metadata: RecordingMetadata, labels: LabelSummary, confident_frame_mask: BoolArray
) -> Iterator[str]:
    """Warn about unfinished labelling: labelling tools export the frames that nobody has reviewed as empty."""
    last_frame_index = labels.last_frame_index
    if not metadata.has_label_file or last_frame_index is None:
        return
    trailing_mask = metadata.evaluated_mask & (np.arange(len(metadata.stamps_ns)) > last_frame_index)
    min_frame_count = max(MIN_EVIDENCE_COUNT, MIN_UNFINISHED_FRACTION * metadata.evaluated_mask.sum())
    if trailing_mask.sum() >= min_frame_count and confident_frame_mask[trailing_mask].mean() > 0.5:
        end_s = metadata.times_s[last_frame_index + 1] - 1e-4
        yield (
            f"its last {trailing_mask.sum():,} frames have no labels but confident boxes, "
            f"so the labelling may be unfinished: finish it, or set `end=` {end_s:.4f}"
        )


def _check_label_count(metadata: RecordingMetadata, labels: LabelSummary) -> Iterator[str]:
    """Describe the stride at which an export of the recording has as many frames as the labels, if there is one."""
    frame_count = int(metadata.source_indices[-1]) + 1
    label_count = int(metadata.source_indices[labels.last_frame_index]) + 1
    stride = round(frame_count / label_count)
    # The export's first frame is unknown, which changes its count by up to one.
    if label_count >= MIN_FRAME_COUNT and stride > 1 and abs(label_count - frame_count / stride) <= 1:
        yield (
            f"its labels end at frame {label_count} of {frame_count}, as those of a frame stride of {stride} would, "
            "and confident boxes go on: give the index.csv from `sysuq frames` as `frame_index=`, "
            "or for unfinished labels, set `end=`"
        )


def _has_black_images(metadata: RecordingMetadata) -> bool:
    frame_count = len(metadata.stamps_ns)
    stride = -(-frame_count // SAMPLE_IMAGE_COUNT)
    images = (image for _, image in metadata.read_images(range(0, frame_count, stride)))
    is_black = [np.quantile(image[::4, ::4], 0.999) < BLACK_GREY_LEVEL for image in images if image is not None]
    return bool(is_black) and bool(np.mean(is_black) >= 0.9)
