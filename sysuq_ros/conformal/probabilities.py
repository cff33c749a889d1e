"""Validation of class probabilities, temperature scaling, and normalised entropy."""

import numpy as np
from numpy.typing import ArrayLike

from sysuq_ros.core.arrays import FloatArray, IntArray
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.jit import jit

SUM_TOLERANCE = 0.02  # wide enough for float16 and for rounded tables
MAX_CLASSES = 100_000
NOT_PROBABILITIES_MESSAGE = (
    "the scores are not probabilities (finite, from 0 to 1, summing to 1): apply a softmax to logits"
)


@jit
def sum_distribution(row: FloatArray) -> float:
    """Return the sum of `row`, or NaN if it is not a probability distribution."""
    total = 0.0
    negative_count = 0
    for value in row:
        total += value
        negative_count += value < 0
    return total if negative_count == 0 and abs(total - 1) <= SUM_TOLERANCE else np.nan


def as_probability_rows(probabilities: ArrayLike, class_count: int | None = None) -> FloatArray:
    """Return `probabilities` as a contiguous samples x classes array. Only the shape is checked."""
    rows = np.ascontiguousarray(probabilities, np.float64)
    if rows.ndim != 2 or not 2 <= rows.shape[1] <= MAX_CLASSES or class_count not in (None, rows.shape[1]):
        raise InputError(
            f"the scores have shape {rows.shape}: pass one row per sample with {class_count or 'two or more'} classes"
        )
    return rows


def validate_probabilities(probabilities: ArrayLike, class_count: int | None = None) -> FloatArray:
    """Return `as_probability_rows`, after checking that each row is a probability distribution."""
    rows = as_probability_rows(probabilities, class_count)
    with np.errstate(invalid="ignore"):
        invalid_rows = np.flatnonzero(~(np.abs(rows.sum(axis=1) - 1) <= SUM_TOLERANCE) | (rows.min(axis=1) < 0))
    if len(invalid_rows):
        raise InputError(f"row {invalid_rows[0] + 1}: {NOT_PROBABILITIES_MESSAGE}")
    return rows


def validate_labels(labels: ArrayLike, rows: FloatArray) -> IntArray:
    """Return `labels` as integers, after checking that there is one valid class index for each of `rows`."""
    values = np.asarray(labels)
    row_count, class_count = rows.shape
    if (
        values.shape != (row_count,)
        or values.dtype.kind not in "biuf"
        or not np.isin(values, np.arange(class_count)).all()
    ):
        raise InputError(
            f"invalid labels: pass a class index from 0 to {class_count - 1} for each of the {row_count} rows"
        )
    return values.astype(np.int64)


def apply_temperature(probabilities: FloatArray, temperature: float) -> FloatArray:
    """Return the softmax of the logits divided by `temperature`."""
    if temperature == 1:
        return probabilities
    odds = (probabilities / probabilities.max(axis=-1, keepdims=True)) ** (1 / temperature)
    return odds / odds.sum(axis=-1, keepdims=True)


def fit_temperature(probabilities: FloatArray, labels: IntArray) -> float:
    """Return the maximum-likelihood temperature (Guo et al., 2017)."""
    from scipy.optimize import minimize_scalar

    def compute_log_loss(log_temperature: float) -> float:
        scaled_probabilities = apply_temperature(probabilities, float(np.exp(log_temperature)))
        likelihoods = scaled_probabilities[np.arange(len(labels)), labels]
        return float(-np.log(np.maximum(likelihoods, 1e-300)).mean())

    return float(np.exp(minimize_scalar(compute_log_loss, bounds=(-3, 3), method="bounded").x))


def normalised_entropy(probabilities: ArrayLike) -> FloatArray:
    """Return the entropy, scaled from 0 for a one-hot output to 1 for a uniform one.

    Args:
        probabilities: An array with the classes along the last axis.

    Example:
        >>> normalised_entropy([[0.5, 0.5], [0.9, 0.1]]).round(2).tolist()
        [1.0, 0.47]
    """
    values = np.asarray(probabilities, np.float64)
    return -(values * np.log(np.maximum(values, 1e-300))).sum(axis=-1) / np.log(values.shape[-1])


def convert_to_distributions(scores: ArrayLike, class_count: int | None = None) -> FloatArray:
    """Convert each detection's class scores to a distribution. A final background class gets 1 minus the top score."""
    rows = np.asarray(scores, np.float64)
    rows = rows[:, None] if rows.ndim == 1 else rows
    if rows.size == 0:
        return np.empty((0, 1 + (class_count or 1)))
    if rows.ndim != 2 or class_count not in (None, 1, rows.shape[1]):
        raise InputError(
            f"the scores have shape {rows.shape}: pass one row of {class_count or 'class'} scores per detection"
        )
    if not (rows.min() >= 0 and rows.max() <= 1):
        raise InputError("detection scores must be probabilities in [0, 1]: apply a sigmoid, and remove any NaN")
    top_scores = rows.max(axis=1, keepdims=True)
    if class_count == 1:
        return np.hstack((top_scores, 1 - top_scores))
    return np.hstack((rows * top_scores / np.maximum(rows.sum(axis=1, keepdims=True), 1e-300), 1 - top_scores))
