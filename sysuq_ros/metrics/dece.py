"""Detection expected calibration error, D-ECE (Küppers et al., 2020), with its noise floor.

D-ECE = sum over bins of (fraction of the detections in the bin) * |precision - mean confidence|.

An outcome is 1.0 for a true positive and 0.0 for a false positive.
"""

from dataclasses import dataclass
from math import exp, lgamma, log

import numpy as np
from numpy.typing import ArrayLike

from sysuq_ros.core.arrays import FloatArray, IntArray
from sysuq_ros.core.boxes import convert_to_centres
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.jit import jit
from sysuq_ros.core.numerics import round_to_bins

SCORE_BIN_COUNT = 10  # of the reliability diagram


@dataclass(frozen=True)
class Dece:
    value: float
    noise_floor: float  # the expected D-ECE of a calibrated detector on the same bins

    def __float__(self) -> float:
        return self.value


@dataclass(frozen=True)
class ReliabilityBin:
    low: float
    high: float
    detections: int
    confidence: float | None
    precision: float | None


def dece(
    confidence: ArrayLike,
    correct: ArrayLike,
    boxes: ArrayLike | None = None,
    *,
    confidence_bin: float = 0.05,
    box_bin: float = 50.0,
) -> Dece:
    """Compute the detection expected calibration error (D-ECE) in the bins of Deglurkar et al. (2024).

    Args:
        confidence: Each detection's score.
        correct: Whether each detection is a true positive.
        boxes: Each detection's corners, to also bin by centre and size.
        confidence_bin: The bin width that scores are rounded to.
        box_bin: The bin width for centres and sizes, in pixels.

    Returns:
        The `value`, and the `noise_floor`: the expected D-ECE of a calibrated detector.

    Example:
        >>> dece([0.75] * 4, [1, 0, 0, 0]).value
        0.5
    """
    scores, outcomes = _validate_detections(confidence, correct)
    for name, width in (("confidence_bin", confidence_bin), ("box_bin", box_bin)):
        if not width > 0:
            raise InputError(f"`{name}=` is {width}: give a bin width above 0")
    corners = None if boxes is None else _validate_features("boxes", boxes, len(scores), column_count=4)
    return _compute_single_dece(scores, outcomes, bin_by_rounding(scores, corners, confidence_bin, box_bin))


def pooled_dece(
    confidence: ArrayLike, correct: ArrayLike, features: ArrayLike | None = None, *, bins: int = 10
) -> Dece:
    """Compute D-ECE in netcal's convention, with equal-width bins on [0, 1].

    Args:
        confidence: Each detection's score.
        correct: Whether each detection is a true positive.
        features: Further columns to bin by, such as box position and size, scaled to [0, 1].
        bins: The number of bins for the score and for each feature.

    Example:
        >>> pooled_dece([0.25, 0.75], [0, 1]).value
        0.25
    """
    scores, outcomes = _validate_detections(confidence, correct)
    if not bins >= 1:
        raise InputError(f"`bins=` is {bins}: give a bin count of 1 or more")
    feature_columns = [] if features is None else list(_validate_features("features", features, len(scores)).T)
    for column in feature_columns:
        if column.min() < 0 or column.max() > 1:
            raise InputError(
                f"`features=` ranges from {column.min():g} to {column.max():g}: "
                "divide by the image width or height to scale it to [0, 1]"
            )
    bin_indices = [_bin_uniformly(column, bins) for column in (scores, *feature_columns)]
    return _compute_single_dece(scores, outcomes, bin_indices)


def _validate_detections(confidence: ArrayLike, correct: ArrayLike) -> tuple[FloatArray, FloatArray]:
    scores = np.ascontiguousarray(confidence, np.float64)
    outcomes = np.ascontiguousarray(correct, np.float64)
    if scores.ndim != 1 or scores.shape != outcomes.shape or len(scores) == 0:
        raise InputError(
            f"`confidence=` has shape {scores.shape} and `correct=` has shape {outcomes.shape}: "
            "give both the shape (N,), with N of 1 or more"
        )
    if not (scores.min() >= 0 and scores.max() <= 1):
        raise InputError(
            f"`confidence=` ranges from {scores.min():g} to {scores.max():g}, outside [0, 1]: "
            "apply a sigmoid, and remove any NaN"
        )
    if (is_invalid := (outcomes != 0) & (outcomes != 1)).any():
        raise InputError(f"`correct=` contains {outcomes[is_invalid][0]:g}: give 0 or 1 for each detection")
    return scores, outcomes


def _validate_features(name: str, features: ArrayLike, row_count: int, column_count: int | None = None) -> FloatArray:
    values = np.asarray(features, np.float64)
    values = values[:, None] if values.ndim == 1 else values
    if values.shape != (row_count, column_count or values.shape[-1]) or not np.isfinite(values).all():
        raise InputError(
            f"`{name}=` has shape {values.shape}: give finite numbers of shape ({row_count}, {column_count or 'any'})"
        )
    return values


@dataclass(frozen=True)
class BinnedDetections:
    """Sums for each non-empty bin. They are additive over recordings."""

    bin_indices: list[IntArray]  # for each feature, each bin's index along it
    counts: IntArray
    score_sums: FloatArray
    true_positive_counts: FloatArray

    @classmethod
    def from_detections(
        cls, scores: FloatArray, outcomes: FloatArray, bin_indices: list[IntArray]
    ) -> "BinnedDetections":
        return cls(bin_indices, np.ones(len(scores), np.int64), scores, outcomes)._merge_equal_bins()

    def __add__(self, other: "BinnedDetections") -> "BinnedDetections":
        return BinnedDetections(
            [np.append(left, right) for left, right in zip(self.bin_indices, other.bin_indices, strict=True)],
            np.append(self.counts, other.counts),
            np.append(self.score_sums, other.score_sums),
            np.append(self.true_positive_counts, other.true_positive_counts),
        )._merge_equal_bins()

    def compute_dece(self) -> Dece:
        values, noise_floors = _compute_errors(
            self.counts, self.score_sums, self.true_positive_counts, np.zeros_like(self.counts), 1
        )
        return Dece(float(values[0]), float(noise_floors[0]))

    def compute_reliability(self) -> list[ReliabilityBin]:
        """Return the reliability diagram, including empty bins. The bins must come from `bin_scores`."""
        columns = (
            np.bincount(self.bin_indices[0], sums, SCORE_BIN_COUNT).tolist()
            for sums in (self.counts, self.score_sums, self.true_positive_counts)
        )
        return [
            ReliabilityBin(
                low=index / SCORE_BIN_COUNT,
                high=(index + 1) / SCORE_BIN_COUNT,
                detections=int(count),
                confidence=score_sum / count if count else None,
                precision=true_positive_count / count if count else None,
            )
            for index, (count, score_sum, true_positive_count) in enumerate(zip(*columns, strict=True))
        ]

    def _merge_equal_bins(self) -> "BinnedDetections":
        cells, cell_count = _compute_cell_indices(self.bin_indices, np.zeros_like(self.counts), 1)
        counts, score_sums, true_positive_counts, member_rows = _sum_by_cell(
            cells, cell_count, self.counts, self.score_sums, self.true_positive_counts
        )
        is_occupied = counts > 0
        bin_indices = [indices[member_rows[is_occupied]] for indices in self.bin_indices]
        return BinnedDetections(
            bin_indices, counts[is_occupied], score_sums[is_occupied], true_positive_counts[is_occupied]
        )


def bin_scores(scores: FloatArray) -> list[IntArray]:
    """Return the bin indices of the reliability diagram, whose only feature is the score."""
    return [_bin_uniformly(scores, SCORE_BIN_COUNT)]


def bin_by_rounding(
    scores: FloatArray, corners: FloatArray | None, confidence_bin: float, box_bin: float | None
) -> list[IntArray]:
    """Return the bin indices of the score and, given `corners` and `box_bin`, of the box centre and size."""
    bin_indices = [round_to_bins(scores, confidence_bin)]
    if corners is not None and box_bin is not None:
        bin_indices += [round_to_bins(feature, box_bin) for feature in convert_to_centres(corners).T]
    return bin_indices


@jit
def _bin_uniformly(values: FloatArray, bin_count: int) -> IntArray:
    # The edges are k * (1 / bin_count), as in np.linspace, so that 0.3 falls in the same bin as in netcal.
    indices = np.empty(len(values), np.int64)
    for row in range(len(values)):
        nearest_edge = int(values[row] * bin_count + 0.5)
        indices[row] = min(nearest_edge - (values[row] < nearest_edge * (1 / bin_count)), bin_count - 1)
    return indices


def compute_grouped_dece(
    scores: FloatArray, outcomes: FloatArray, bin_indices: list[IntArray], groups: IntArray, group_count: int
) -> tuple[FloatArray, FloatArray]:
    """Return the D-ECE and the noise floor of each group. Both are NaN for a group without detections."""
    cells, cell_count = _compute_cell_indices(bin_indices, groups, group_count)
    counts, score_sums, true_positive_counts, member_rows = _sum_by_cell(
        cells, cell_count, np.ones(len(scores), np.int64), scores, outcomes
    )
    is_occupied = counts > 0
    cell_groups = groups[member_rows[is_occupied]]
    return _compute_errors(
        counts[is_occupied], score_sums[is_occupied], true_positive_counts[is_occupied], cell_groups, group_count
    )


def _compute_single_dece(scores: FloatArray, outcomes: FloatArray, bin_indices: list[IntArray]) -> Dece:
    values, noise_floors = compute_grouped_dece(scores, outcomes, bin_indices, np.zeros(len(scores), np.int64), 1)
    return Dece(float(values[0]), float(noise_floors[0]))


def _compute_cell_indices(bin_indices: list[IntArray], groups: IntArray, group_count: int) -> tuple[IntArray, int]:
    """Flatten each row's group and bins into one cell index. Return the indices and their exclusive upper bound."""
    cells = groups
    cell_count = group_count
    for indices in bin_indices if len(groups) else ():
        bin_count = int(np.ptp(indices)) + 1
        if cell_count * bin_count > 2**62:  # compact the indices before int64 overflows
            cells = np.unique(cells, return_inverse=True)[1]
            cell_count = len(cells)
        cells = cells * bin_count + (indices - indices.min())
        cell_count *= bin_count
    if cell_count > 4 * len(cells):  # most cells would be empty
        return np.unique(cells, return_inverse=True)[1], len(cells)
    return cells, cell_count


@jit
def _sum_by_cell(
    cells: IntArray, cell_count: int, row_counts: IntArray, scores: FloatArray, outcomes: FloatArray
) -> tuple[IntArray, FloatArray, FloatArray, IntArray]:
    """Return each cell's sums of `row_counts`, `scores` and `outcomes`, and the index of one of its rows."""
    counts = np.zeros(cell_count, np.int64)
    score_sums = np.zeros(cell_count)
    true_positive_counts = np.zeros(cell_count)
    member_rows = np.zeros(cell_count, np.int64)
    for row in range(len(cells)):
        counts[cells[row]] += row_counts[row]
        score_sums[cells[row]] += scores[row]
        true_positive_counts[cells[row]] += outcomes[row]
        member_rows[cells[row]] = row
    return counts, score_sums, true_positive_counts, member_rows


@jit
def _compute_errors(
    counts: IntArray, score_sums: FloatArray, true_positive_counts: FloatArray, groups: IntArray, group_count: int
) -> tuple[FloatArray, FloatArray]:
    """Return the D-ECE and the noise floor of each group, from the sums of its cells."""
    group_sizes = np.zeros(group_count)
    errors = np.zeros(group_count)
    noise_floors = np.zeros(group_count)
    for cell in range(len(counts)):
        group_sizes[groups[cell]] += counts[cell]
        errors[groups[cell]] += abs(true_positive_counts[cell] - score_sums[cell])
        noise_floors[groups[cell]] += _compute_mean_absolute_deviation(counts[cell], score_sums[cell] / counts[cell])
    return errors / group_sizes, noise_floors / group_sizes


@jit
def _compute_mean_absolute_deviation(n: int, p: float) -> float:
    """Return E|X - n p| for X ~ Binomial(n, p), by de Moivre's formula."""
    if p <= 0 or p >= 1:
        return 0.0
    k = min(int(n * p) + 1, n)
    return 2 * k * exp(lgamma(n + 1) - lgamma(k + 1) - lgamma(n - k + 1) + k * log(p) + (n - k + 1) * log(1 - p))
