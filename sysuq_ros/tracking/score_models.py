"""The fitted score models, which give the SPRT a score's log-likelihood ratio: real track over false track.

Both use the mean and variance of a rolling window of the track's scores.

Regression: the next score is Gaussian around a + b mean + c variance. Real and false tracks each have one such model
for their first score, and one for later scores.

Histogram: real and false tracks each have a smoothed table of the frequency of each mean and variance.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import log, sqrt

import numpy as np

from sysuq_ros.core.arrays import BoolArray, FloatArray
from sysuq_ros.core.jit import jit, jit_inline
from sysuq_ros.tracking.existence_tests import compute_logit
from sysuq_ros.tracking.state import Config, Track

# The offset of each Gaussian model's (a, b, c, standard deviation) in `config.score_model`.
FIRST_REAL, FIRST_FALSE, LATER_REAL, LATER_FALSE, REGRESSION_SIZE = range(0, 17, 4)
MIN_SCORE_STD = 0.05  # saturated scores would otherwise give any lower score a likelihood of zero
RIDGE_PENALTY = 1e-3  # all window variances can be near zero

MEAN_BIN_COUNT = 20
STD_BIN_COUNT = 10
HISTOGRAM_SIZE = MEAN_BIN_COUNT * STD_BIN_COUNT
SMOOTHING_STD_BINS = 1.0
UNIFORM_FRACTION = 0.02  # mixed into both tables, so that a cell that is empty in both has a log ratio of 0


@dataclass(frozen=True)
class WindowStatistics:
    """Statistics of a track's score window, with one row per sample."""

    length: FloatArray
    mean: FloatArray
    variance: FloatArray


@dataclass(frozen=True)
class TrainingSamples:
    """One row for each frame of each tracklet that is known to be real or false."""

    is_real: BoolArray
    score: FloatArray  # NaN for a miss
    window_before: WindowStatistics  # excludes this score
    window_after: WindowStatistics

    @property
    def is_hit(self) -> BoolArray:
        return ~np.isnan(self.score)

    @property
    def is_first(self) -> BoolArray:
        return self.window_before.length == 0


@dataclass(frozen=True)
class ScoreModelTrainer:
    compute_sums: Callable[[TrainingSamples], FloatArray]  # sufficient statistics, which add up over recordings
    fit: Callable[[FloatArray], FloatArray]  # from the sums to `config.score_model`
    parameter_count: int


@jit_inline
def push_score(track: Track, score: float, config: Config) -> None:
    track.scores[track.score_count % config.window] = score
    track.score_count += 1


@jit_inline
def compute_window_statistics(track: Track, config: Config) -> tuple[float, float, float]:
    """Return the length, mean and variance of the score window of `track`."""
    length = min(track.score_count, config.window)
    score_sum = square_sum = 0.0
    for index in range(length):
        score_sum += track.scores[index]
        square_sum += track.scores[index] ** 2
    mean = score_sum / max(length, 1)
    return float(length), mean, max(square_sum / max(length, 1) - mean**2, 0.0)


@jit_inline
def _combine_with_hit(score_log_ratio: float, config: Config) -> float:
    """Return the joint log ratio of a hit and its score. `score_log_ratio` is limited to that of a clipped score."""
    limit = compute_logit(1.0, config)
    return config.hit_log_ratio + min(max(score_log_ratio, -limit), limit)


@jit_inline
def evaluate_regression(track: Track, score: float, config: Config) -> float:
    """Add `score` to the window of `track`, and return the log ratio of this hit."""
    length, mean, variance = compute_window_statistics(track, config)
    push_score(track, score, config)
    real_log_density = _compute_log_density(config, LATER_REAL if length else FIRST_REAL, score, mean, variance)
    false_log_density = _compute_log_density(config, LATER_FALSE if length else FIRST_FALSE, score, mean, variance)
    return _combine_with_hit(real_log_density - false_log_density, config)


@jit_inline
def _compute_log_density(config: Config, offset: int, score: float, mean: float, variance: float) -> float:
    model = config.score_model
    expected_score = min(max(model[offset] + model[offset + 1] * mean + model[offset + 2] * variance, 0.0), 1.0)
    score_std = model[offset + 3]
    return -0.5 * ((score - expected_score) / score_std) ** 2 - log(score_std)


def _compute_gram_matrices(samples: TrainingSamples) -> FloatArray:
    """Return the Gram matrix of (1, mean, variance, score) for each of the four Gaussian models."""
    window = samples.window_before
    columns = np.column_stack((np.ones(len(samples.score)), window.mean, window.variance, samples.score))
    groups = (
        columns[samples.is_hit & position_mask & class_mask]
        for position_mask in (samples.is_first, ~samples.is_first)
        for class_mask in (samples.is_real, ~samples.is_real)
    )
    return np.array([group.T @ group for group in groups])


def _fit_regression(gram_matrices: FloatArray) -> FloatArray:
    return np.concatenate([_fit_linear_gaussian(gram_matrix) for gram_matrix in gram_matrices])


def _fit_linear_gaussian(gram_matrix: FloatArray) -> FloatArray:
    """Return (a, b, c, standard deviation) by ridge regression."""
    sample_count = gram_matrix[0, 0]
    means = gram_matrix[0, 1:] / sample_count
    scatter = gram_matrix[1:, 1:] - sample_count * np.outer(means, means)
    slopes = np.linalg.solve(scatter[:2, :2] + RIDGE_PENALTY * np.eye(2), scatter[:2, 2])
    residual_weights = np.append(-slopes, 1)
    variance = residual_weights @ scatter @ residual_weights / sample_count
    return np.array([means @ residual_weights, *slopes, max(variance, MIN_SCORE_STD**2) ** 0.5])


@jit_inline
def evaluate_histogram(track: Track, score: float, config: Config) -> float:
    """Add `score` to the window of `track`, and return the log ratio of this hit."""
    push_score(track, score, config)
    length, mean, variance = compute_window_statistics(track, config)
    # Each score is in `length` consecutive windows, and must count once.
    return _combine_with_hit(config.score_model[_get_cell_index(mean, variance)] / length, config)


@jit
def _get_cell_index(mean: float, variance: float) -> int:
    scaled_std = 2 * sqrt(variance)  # in [0, 1]; the root spreads the typical small variances over several bins
    mean_bin = min(int(mean * MEAN_BIN_COUNT), MEAN_BIN_COUNT - 1)
    return mean_bin * STD_BIN_COUNT + min(int(scaled_std * STD_BIN_COUNT), STD_BIN_COUNT - 1)


@jit
def _count_cells(means: FloatArray, variances: FloatArray) -> FloatArray:
    counts = np.zeros(HISTOGRAM_SIZE)
    for row in range(len(means)):
        counts[_get_cell_index(means[row], variances[row])] += 1
    return counts


def _compute_histograms(samples: TrainingSamples) -> FloatArray:
    """Return the number of windows in each cell, for real tracks and for false tracks."""
    window = samples.window_after
    masks = (samples.is_hit & samples.is_real, samples.is_hit & ~samples.is_real)
    return np.array([_count_cells(window.mean[mask], window.variance[mask]) for mask in masks])


def _fit_histogram(histograms: FloatArray) -> FloatArray:
    real_probabilities, false_probabilities = map(_smooth_histogram, histograms)
    return np.log(real_probabilities / false_probabilities).ravel()


def _smooth_histogram(counts: FloatArray) -> FloatArray:
    import cv2

    table = counts.reshape(MEAN_BIN_COUNT, STD_BIN_COUNT)
    smoothed = np.asarray(
        cv2.GaussianBlur(table, (0, 0), SMOOTHING_STD_BINS, borderType=cv2.BORDER_REFLECT), np.float64
    )
    return (1 - UNIFORM_FRACTION) * smoothed / smoothed.sum() + UNIFORM_FRACTION / HISTOGRAM_SIZE


REGRESSION_TRAINER = ScoreModelTrainer(_compute_gram_matrices, _fit_regression, REGRESSION_SIZE)
HISTOGRAM_TRAINER = ScoreModelTrainer(_compute_histograms, _fit_histogram, HISTOGRAM_SIZE)
