"""The training data of the health model: clean video, and perturbed copies of its frames."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from sysuq_ros.core.arrays import BoolArray, FloatArray, IntArray
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.core.matching import find_overlaps
from sysuq_ros.monitor.health_features import (
    CONFIDENT_SCORE,
    FEATURE_VECTOR_LENGTH,
    RETAINED_SCORE,
    build_feature_vector,
)
from sysuq_ros.monitor.image_features import CellValues, Float32Array

MIN_RETAINED_IOU = 0.5
HARMFUL_RETENTION = 0.5  # a case that retains a smaller fraction of the confident boxes is harmful
HARMLESS_RETENTION = 0.9  # and one that retains a larger fraction is harmless
MAX_WEIGHTED_BOX_COUNT = 4  # more confident boxes add no information about retention


@dataclass(frozen=True)
class PerturbedFrames:
    """A row for each image. Its *source* is the same image without the perturbations."""

    frame_indices: IntArray  # of the clean frame that it was made from
    groups: IntArray  # for a training frame, the row of its source; for a validation frame, its case
    feature_vectors: Float32Array
    source_vectors: Float32Array
    confident_counts: IntArray  # of boxes in the source
    retained_counts: IntArray  # of those
    perturbation_names: tuple[tuple[str, ...], ...]  # none for a scene, which is its own source
    symptoms: tuple[str, ...]  # of the first perturbation

    def __len__(self) -> int:
        return len(self.frame_indices)

    @property
    def retention(self) -> float:
        return float(self.retained_counts.sum() / self.confident_counts.sum())

    @property
    def scene_mask(self) -> BoolArray:
        return np.array([not names for names in self.perturbation_names], bool)

    def select(self, rows: BoolArray | IntArray) -> "PerturbedFrames":
        indices = np.arange(len(self))[rows]
        return PerturbedFrames(
            self.frame_indices[indices],
            self.groups[indices],
            self.feature_vectors[indices],
            self.source_vectors[indices],
            self.confident_counts[indices],
            self.retained_counts[indices],
            tuple(self.perturbation_names[index] for index in indices),
            tuple(self.symptoms[index] for index in indices),
        )

    def append_features(self, features: Float32Array) -> "PerturbedFrames":
        return replace(self, feature_vectors=np.hstack((self.feature_vectors, features)))


@dataclass(frozen=True)
class CellSamples:
    """The encoded cells of each row of a RecordingSamples, and the confident boxes of its training frames' sources."""

    clean: CellValues  # frames x rows x columns x channels, as are the next two
    training: CellValues
    validation: CellValues
    is_rotated: BoolArray  # by training frame
    box_offsets: IntArray  # the boxes of training frame k are those from box_offsets[k] to box_offsets[k + 1]
    box_corners: FloatArray  # as fractions of the image's sides
    is_retained: BoolArray


@dataclass(frozen=True)
class RecordingSamples:
    """The samples of one recording, or of one segment of it. Its frames are those on which health is updated."""

    feature_vectors: Float32Array  # of its clean frames, in time order
    scores: list[FloatArray]  # of their detections
    durations_s: FloatArray  # from FrameClock, since the previous of these frames
    frame_counts: IntArray  # of the camera's frames in each duration
    training_frames: PerturbedFrames  # varied scenes and their perturbed copies
    validation_frames: PerturbedFrames  # runs of frames with one perturbation
    cells: CellSamples | None = None

    @property
    def scene_vectors(self) -> Float32Array:
        return self.training_frames.feature_vectors[self.training_frames.scene_mask]

    def select_perturbed_frames(self) -> PerturbedFrames:
        """Return the training frames that have a retention."""
        frames = self.training_frames
        return frames.select(~frames.scene_mask & (frames.confident_counts > 0))

    def iter_cases(self) -> Iterator[PerturbedFrames]:
        frames = self.validation_frames
        return (frames.select(frames.groups == case) for case in np.unique(frames.groups))

    def select_segment(self, start: int, end: int) -> "RecordingSamples":
        """Return the frames from `start` to `end` without their cells, and the cases that start among them."""

        def find_inside(frames: PerturbedFrames) -> BoolArray:
            return (start <= frames.frame_indices) & (frames.frame_indices < end)

        def select_frames(frames: PerturbedFrames, mask: BoolArray) -> PerturbedFrames:
            return replace(frames.select(mask), frame_indices=frames.frame_indices[mask] - start)

        cases = self.validation_frames.groups
        started_cases = cases[self.validation_frames.frame_indices < start]
        case_mask = np.isin(cases, np.setdiff1d(cases[find_inside(self.validation_frames)], started_cases))
        return RecordingSamples(
            self.feature_vectors[start:end],
            self.scores[start:end],
            self.durations_s[start:end],
            self.frame_counts[start:end],
            select_frames(self.training_frames, find_inside(self.training_frames)),
            select_frames(self.validation_frames, case_mask),
        )


class BoxRetention(NamedTuple):
    """The confident boxes in the source of each perturbed frame."""

    offsets: IntArray  # those of frame k are offsets[k]:offsets[k + 1]
    corners: FloatArray
    is_retained: BoolArray

    def count_boxes(self) -> tuple[IntArray, IntArray]:
        """Return each frame's counts of confident and of retained boxes."""
        return np.diff(self.offsets), np.diff(np.append(0, self.is_retained.cumsum())[self.offsets])


def build_feature_vectors(appearances: Float32Array, scores: Sequence[FloatArray]) -> Float32Array:
    return np.array(list(map(build_feature_vector, appearances, scores)), np.float32).reshape(-1, FEATURE_VECTOR_LENGTH)


def count_retained_boxes(clean: Boxes, perturbed: Boxes, source_frames: IntArray) -> tuple[IntArray, IntArray]:
    """Return, for each `perturbed` frame, the counts of confident boxes in its source and of those retained."""
    return match_retained_boxes(clean, perturbed, source_frames).count_boxes()


def match_retained_boxes(clean: Boxes, perturbed: Boxes, source_frames: IntArray) -> BoxRetention:
    """`source_frames` has the frame of `clean` that each frame of `perturbed` was made from."""
    confident = clean[clean.score >= CONFIDENT_SCORE]
    source_starts, source_ends = (np.searchsorted(confident.frame, source_frames, side) for side in ("left", "right"))
    counts = source_ends - source_starts
    offsets = np.append(0, counts.cumsum())
    frames = np.repeat(np.arange(len(source_frames)), counts)
    expected_corners = confident.corners[np.arange(len(frames)) - offsets[frames] + source_starts[frames]]

    candidates = perturbed[perturbed.score >= RETAINED_SCORE]
    candidate_offsets = candidates.get_frame_offsets(len(source_frames))
    any_class = np.full(max(len(expected_corners), len(candidates)), -1)
    rows, _, iou = find_overlaps(
        expected_corners, any_class, offsets, candidates.corners, any_class, candidate_offsets, 0.0
    )
    return BoxRetention(offsets, expected_corners, np.isin(np.arange(len(frames)), rows[iou >= MIN_RETAINED_IOU]))
