"""Multi-object tracking metrics.

They are CLEAR (Bernardin and Stiefelhagen, 2008), IDF1 (Ristani et al., 2016) and HOTA (Luiten et al., 2021). A pair is
one object box and one track box that overlap. An association is one object and one track that have any pair.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from sysuq_ros.core.arrays import BoolArray, FloatArray, IntArray
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.core.jit import jit
from sysuq_ros.core.matching import solve_assignment
from sysuq_ros.core.numerics import index_unique_values
from sysuq_ros.metrics.matching import IOU_TOLERANCE, TrackOverlaps

HOTA_THRESHOLDS = np.arange(0.05, 0.99, 0.05)
CONTINUITY_WEIGHT = 1000.0  # CLEAR prefers the previous frame's match to any higher IoU


@dataclass(frozen=True)
class TrackingScores:
    """Tracking metrics as fractions. An undefined metric takes its worst value."""

    miss_rate: float
    false_positive_rate: float
    motp: float
    mota: float
    idf1: float
    hota: float


@dataclass(frozen=True)
class MotCounts:
    """The sufficient statistics of `TrackingScores`. They are additive over recordings."""

    frame_count: int  # of labelled frames
    truth_count: int  # of ground-truth boxes
    track_box_count: int
    match_count: int
    id_switch_count: int
    iou_sum: float  # over the matches
    identity_match_count: int
    hota_match_counts: FloatArray  # for each of HOTA_THRESHOLDS
    hota_association_sums: FloatArray

    @classmethod
    def sum(cls, recording_counts: Sequence["MotCounts"]) -> "MotCounts":
        sums: list[Any] = [sum(getattr(counts, field.name) for counts in recording_counts) for field in fields(cls)]
        return cls(*sums)

    @classmethod
    def from_row(cls, row: FloatArray) -> "MotCounts":
        hota_columns = row[-2 * len(HOTA_THRESHOLDS) :]
        values: list[Any] = [*row[: -len(hota_columns)], *np.split(hota_columns, 2)]
        return cls(*values)

    def to_row(self) -> FloatArray:
        return np.hstack([getattr(self, field.name) for field in fields(self)])

    def compute_scores(self) -> TrackingScores:
        miss_count = self.truth_count - self.match_count
        false_positive_count = self.track_box_count - self.match_count
        box_count = self.truth_count + self.track_box_count
        # The false-positive rate and MOTA have no worst value, so without objects they are per frame.
        denominator = self.truth_count or self.frame_count
        return TrackingScores(
            miss_rate=miss_count / self.truth_count if self.truth_count else 1.0,
            false_positive_rate=false_positive_count / denominator,
            motp=1 - self.iou_sum / self.match_count if self.match_count else 1.0,
            mota=(self.match_count - false_positive_count - self.id_switch_count) / denominator,
            idf1=2 * self.identity_match_count / max(box_count, 1),
            hota=float(np.sqrt(self.hota_association_sums / np.maximum(box_count - self.hota_match_counts, 1)).mean()),
        )


def count_mot_events(tracks: Boxes, truth: Boxes, labelled_mask: BoolArray, min_iou: float = 0.5) -> MotCounts:
    """Match `tracks` to `truth`, and return the counts."""
    return compute_mot_counts(TrackOverlaps.from_boxes(tracks, truth, labelled_mask, min_iou))


def compute_mot_counts(overlaps: TrackOverlaps) -> MotCounts:
    pairs = overlaps.pairs
    object_lengths = overlaps.count_object_boxes()
    track_lengths = overlaps.count_track_boxes(overlaps.is_evaluated)
    match_count, id_switch_count, iou_sum = _count_clear_events(overlaps)

    keys, associations = index_unique_values(
        overlaps.object_indices[pairs.first] * len(track_lengths) + overlaps.track_indices[pairs.second]
    )
    objects, tracks = np.divmod(keys, max(len(track_lengths), 1))
    matchable_counts = np.bincount(associations, overlaps.is_matchable, len(keys)).astype(np.float64)
    identity_match_count = int(matchable_counts[solve_assignment(objects, tracks, matchable_counts)].sum())

    box_counts = object_lengths[objects] + track_lengths[tracks]
    assigned = overlaps.assign_pairs(_compute_hota_weights(*pairs, associations, box_counts))
    hota_match_counts, hota_association_sums = _compute_hota_sums(assigned, pairs.iou, associations, box_counts)
    return MotCounts(
        frame_count=int(overlaps.labelled_mask.sum()),
        truth_count=len(overlaps.object_indices),
        track_box_count=int(track_lengths.sum()),
        match_count=match_count,
        id_switch_count=id_switch_count,
        iou_sum=iou_sum,
        identity_match_count=identity_match_count,
        hota_match_counts=hota_match_counts,
        hota_association_sums=hota_association_sums,
    )


def _count_clear_events(overlaps: TrackOverlaps) -> tuple[int, int, float]:
    frame_count = len(overlaps.labelled_mask)
    object_offsets = np.searchsorted(overlaps.object_frames, np.arange(frame_count + 1))
    has_tracks = np.bincount(overlaps.track_frames[overlaps.is_evaluated], minlength=frame_count) > 0
    active_frames = np.append(np.flatnonzero(has_tracks & (np.diff(object_offsets) > 0)), frame_count)
    return _match_clear(
        *overlaps.pairs,
        overlaps.is_matchable,
        np.searchsorted(overlaps.pairs.first, object_offsets[active_frames]),
        overlaps.object_indices,
        overlaps.track_indices,
        len(overlaps.object_ids),
    )


@jit
def _match_clear(
    object_rows: IntArray,
    track_rows: IntArray,
    iou: FloatArray,
    is_matchable: BoolArray,
    pair_offsets: IntArray,
    object_indices: IntArray,
    track_indices: IntArray,
    object_count: int,
) -> tuple[int, int, float]:
    """Return CLEAR's match count, id switch count and IoU sum.

    `pair_offsets` delimits the pairs of each frame that has both objects and tracks.
    """
    previous_track = np.full(object_count, -1)
    previous_frame = np.full(object_count, -2)
    match_count = 0
    id_switch_count = 0
    iou_sum = 0.0
    weights = np.empty(len(iou))
    for frame in range(len(pair_offsets) - 1):
        start, end = pair_offsets[frame], pair_offsets[frame + 1]
        for pair in range(start, end):
            weights[pair] = iou[pair] if is_matchable[pair] else 0.0
            object_index = object_indices[object_rows[pair]]
            if (
                is_matchable[pair]
                and previous_frame[object_index] == frame - 1
                and previous_track[object_index] == track_indices[track_rows[pair]]
            ):
                weights[pair] += CONTINUITY_WEIGHT
        for offset in solve_assignment(object_rows[start:end], track_rows[start:end], weights[start:end]):
            object_index = object_indices[object_rows[start + offset]]
            track_index = track_indices[track_rows[start + offset]]
            match_count += 1
            id_switch_count += previous_track[object_index] >= 0 and previous_track[object_index] != track_index
            iou_sum += iou[start + offset]
            previous_track[object_index] = track_index
            previous_frame[object_index] = frame
    return match_count, id_switch_count, iou_sum


@jit
def _compute_hota_weights(
    object_rows: IntArray, track_rows: IntArray, iou: FloatArray, associations: IntArray, box_counts: IntArray
) -> FloatArray:
    """Return each pair's IoU times the global alignment score of its association.

    `associations` holds each pair's association, and `box_counts` each association's object boxes plus track boxes.
    """
    object_row_count = track_row_count = 0
    for pair in range(len(iou)):
        object_row_count = max(object_row_count, object_rows[pair] + 1)
        track_row_count = max(track_row_count, track_rows[pair] + 1)
    object_iou_sums = np.zeros(object_row_count)
    track_iou_sums = np.zeros(track_row_count)
    for pair in range(len(iou)):
        object_iou_sums[object_rows[pair]] += iou[pair]
        track_iou_sums[track_rows[pair]] += iou[pair]
    potential_matches = np.zeros(len(box_counts))
    for pair in range(len(iou)):
        union = object_iou_sums[object_rows[pair]] + track_iou_sums[track_rows[pair]] - iou[pair]
        potential_matches[associations[pair]] += iou[pair] / union
    weights = np.empty(len(iou))
    for pair in range(len(iou)):
        potential = potential_matches[associations[pair]]
        weights[pair] = potential / (box_counts[associations[pair]] - potential) * iou[pair]
    return weights


@jit
def _compute_hota_sums(
    assigned_pairs: IntArray, iou: FloatArray, associations: IntArray, box_counts: IntArray
) -> tuple[FloatArray, FloatArray]:
    """Return the match count and the sum of the matches' association scores, for each of HOTA_THRESHOLDS."""
    association_matches = np.zeros((len(box_counts), len(HOTA_THRESHOLDS)), np.int32)
    for pair in assigned_pairs:
        for level in range(len(HOTA_THRESHOLDS)):
            association_matches[associations[pair], level] += iou[pair] >= HOTA_THRESHOLDS[level] - IOU_TOLERANCE
    match_counts = np.zeros(len(HOTA_THRESHOLDS))
    association_sums = np.zeros(len(HOTA_THRESHOLDS))
    for association in range(len(box_counts)):
        for level in range(len(HOTA_THRESHOLDS)):
            count = float(association_matches[association, level])
            match_counts[level] += count
            association_sums[level] += count**2 / (box_counts[association] - count)
    return match_counts, association_sums
