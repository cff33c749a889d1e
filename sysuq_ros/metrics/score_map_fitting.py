"""Fit a score map, which recalibrates a detector's scores, on detections that are matched to ground truth."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add

import numpy as np
from scipy.special import logit, xlogy

from sysuq_ros.core.arrays import BoolArray, FloatArray, IntArray
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.core.numerics import fit_logistic_regression, round_to_bins
from sysuq_ros.metrics.dece import BinnedDetections, bin_scores
from sysuq_ros.metrics.matching import IGNORED
from sysuq_ros.tracking.score_calibration import (
    HIGH,
    LOW,
    REFERENCE_SIZE_PX,
    SCORE_EPSILON,
    SIZE,
    CalibrationCurve,
    ScoreMap,
    map_scores,
)

LOGIT_BIN_WIDTH = 0.1
LOG_SIZE_BIN_WIDTH = 0.2  # of the natural logarithm
IDENTITY_COEFFICIENTS = np.array([0.0, 1.0, 1.0, 0.0])  # the bias, low, high and size terms of the identity map
REGULARIZATION_WEIGHT = 1.0  # towards the identity; it matters only with a few dozen detections
MIN_SLOPE = 0.05  # a constant map would lose the order of the scores
MIN_CLASS_SAMPLE_COUNT = 50  # a per-class curve needs this many true positives, and this many false positives
SIZE_TAIL_FRACTION = 0.02  # the size term is constant beyond this quantile at either end
MIN_LOSS_REDUCTION = 0.01  # the relative reduction of the held-out log loss that justifies another term
MAX_FOLD_COUNT = 6


@dataclass(frozen=True)
class ScoreHistogram:
    """Matched detections, binned by score, class and size. Histograms are additive."""

    bins: BinnedDetections
    classes: tuple[str, ...]

    @classmethod
    def from_detections(cls, detections: Boxes, matched_ids: IntArray) -> "ScoreHistogram":
        """Bin the detections that are not ignored. `matched_ids` is the result of `match_detections`."""
        is_evaluated = matched_ids != IGNORED
        scores = detections.score[is_evaluated]
        sizes_px = detections.without_rotation().compute_sizes()[is_evaluated]  # as `map_scores` measures them
        bin_indices = [
            round_to_bins(logit(scores.clip(SCORE_EPSILON, 1 - SCORE_EPSILON)), LOGIT_BIN_WIDTH),
            detections.label[is_evaluated],
            round_to_bins(
                np.log(sizes_px / REFERENCE_SIZE_PX),
                LOG_SIZE_BIN_WIDTH,
            ),
        ]
        outcomes = (matched_ids[is_evaluated] >= 0).astype(np.float64)
        return cls(BinnedDetections.from_detections(scores, outcomes, bin_indices), detections.classes)

    def __add__(self, other: "ScoreHistogram") -> "ScoreHistogram":
        return replace(self, bins=self.bins + other.bins)

    @property
    def scores(self) -> FloatArray:
        return (self.bins.score_sums / self.bins.counts).clip(SCORE_EPSILON, 1 - SCORE_EPSILON)

    @property
    def labels(self) -> IntArray:
        return self.bins.bin_indices[1]

    @property
    def log_sizes(self) -> FloatArray:
        return LOG_SIZE_BIN_WIDTH * self.bins.bin_indices[2].astype(np.float64)

    def compute_probabilities(self, score_map: ScoreMap) -> FloatArray:
        """Return the mapped score of each bin."""
        corners = REFERENCE_SIZE_PX * np.outer(np.exp(self.log_sizes), [0, 0, 1, 1])
        return map_scores(self.scores, corners, self.labels, score_map.to_table(self.classes))

    def bin_mapped_scores(self, score_map: ScoreMap) -> BinnedDetections:
        """Return the detections in the reliability diagram's bins of the mapped score. Equal bins are not merged."""
        probabilities = self.compute_probabilities(score_map)
        counts = self.bins.counts
        return BinnedDetections(
            bin_scores(probabilities), counts, probabilities * counts, self.bins.true_positive_counts
        )

    def compute_log_loss(self, score_map: ScoreMap) -> float:
        probabilities = self.compute_probabilities(score_map).clip(SCORE_EPSILON, 1 - SCORE_EPSILON)
        positive_counts = self.bins.true_positive_counts
        negative_counts = self.bins.counts - positive_counts
        return -float((xlogy(positive_counts, probabilities) + xlogy(negative_counts, 1 - probabilities)).sum())


def merge_into_folds(histograms: Sequence[ScoreHistogram]) -> list[ScoreHistogram]:
    """Return at most MAX_FOLD_COUNT folds. Histogram i goes to fold i % MAX_FOLD_COUNT."""
    return [reduce(add, histograms[fold::MAX_FOLD_COUNT]) for fold in range(min(len(histograms), MAX_FOLD_COUNT))]


def build_training_sets(folds: list[ScoreHistogram]) -> list[ScoreHistogram]:
    """Return for each of two or more `folds` the sum of the others."""
    return [reduce(add, folds[:index] + folds[index + 1 :]) for index in range(len(folds))]


def fit_score_map(histograms: Sequence[ScoreHistogram]) -> ScoreMap:
    """Fit a score map. Class and size terms are added only if they lower the cross-validated log loss."""
    folds = merge_into_folds(histograms)
    total = reduce(add, folds)
    if len(folds) < 2:
        return _fit_terms(total, by_class=False, by_size=False)
    training_sets = build_training_sets(folds)

    def compute_loss(by_class: bool, by_size: bool) -> float:
        return sum(
            fold.compute_log_loss(_fit_terms(training_set, by_class, by_size))
            for fold, training_set in zip(folds, training_sets, strict=True)
        )

    loss = compute_loss(by_class=False, by_size=False)
    class_loss = compute_loss(by_class=True, by_size=False) if len(np.unique(total.labels)) > 1 else loss
    by_class = class_loss < (1 - MIN_LOSS_REDUCTION) * loss
    by_size = compute_loss(by_class, by_size=True) < (1 - MIN_LOSS_REDUCTION) * (class_loss if by_class else loss)
    return _fit_terms(total, by_class, by_size)


def _fit_terms(histogram: ScoreHistogram, by_class: bool, by_size: bool) -> ScoreMap:
    class_curves = {}
    for label, name in enumerate(histogram.classes if by_class else ()):
        bin_mask = histogram.labels == label
        positive_count = histogram.bins.true_positive_counts[bin_mask].sum()
        if min(positive_count, histogram.bins.counts[bin_mask].sum() - positive_count) >= MIN_CLASS_SAMPLE_COUNT:
            class_curves[name.lower()] = _fit_curve(histogram, bin_mask, by_size)
    pooled_curve = _fit_curve(histogram, np.ones(len(histogram.labels), bool), by_size)
    return ScoreMap(pooled=pooled_curve, by_class=class_curves)


def _fit_curve(histogram: ScoreHistogram, bin_mask: BoolArray, by_size: bool) -> CalibrationCurve:
    scores = histogram.scores[bin_mask]
    counts = histogram.bins.counts[bin_mask].astype(np.float64)
    positive_counts = histogram.bins.true_positive_counts[bin_mask]
    log_sizes = histogram.log_sizes[bin_mask]
    log_size_range = _compute_trimmed_range(log_sizes, counts) if by_size and len(counts) else (0.0, 0.0)
    features = np.column_stack((np.ones(len(scores)), np.log(scores), -np.log1p(-scores), log_sizes))
    features[:, SIZE] = features[:, SIZE].clip(*log_size_range)

    # A negative slope is fixed at 0, and the other coefficients are fitted again.
    is_free = np.ones(len(IDENTITY_COEFFICIENTS), bool)
    while True:
        coefficients = fit_logistic_regression(
            features * is_free, positive_counts, counts, IDENTITY_COEFFICIENTS * is_free, REGULARIZATION_WEIGHT
        )
        negative_terms = [term for term in (LOW, HIGH) if coefficients[term] < 0]
        if not negative_terms:
            break
        is_free[negative_terms[0]] = False
    coefficients[LOW] = max(coefficients[LOW], MIN_SLOPE - coefficients[HIGH])
    values = [*coefficients, *(REFERENCE_SIZE_PX * np.exp(log_size_range))]
    return CalibrationCurve(**dict(zip(CalibrationCurve.model_fields, map(float, values), strict=True)))


def _compute_trimmed_range(values: FloatArray, weights: FloatArray) -> tuple[float, float]:
    """Return the weighted quantiles of `values` at SIZE_TAIL_FRACTION from either end."""
    order = np.argsort(values)
    cumulative_fractions = weights[order].cumsum() / weights.sum()
    low, high = values[order[np.searchsorted(cumulative_fractions, (SIZE_TAIL_FRACTION, 1 - SIZE_TAIL_FRACTION))]]
    return float(low), float(high)
