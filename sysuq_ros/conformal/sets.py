"""Conformal prediction sets. A class is in the set if its nonconformity score is at most the calibrated threshold.

With classes in descending order of probability p, and one uniform draw u per sample, the class of rank k scores

    APS   p_1 + ... + p_k - u p_k          (Romano et al., 2020)
    RAPS  the APS score + penalty * max(0, k - free_ranks)
    LAC   1 - p_k
"""

import math
from fractions import Fraction
from typing import Annotated, Literal

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BeforeValidator, Field

from sysuq_ros.conformal.probabilities import (
    NOT_PROBABILITIES_MESSAGE,
    as_probability_rows,
    sum_distribution,
    validate_labels,
    validate_probabilities,
)
from sysuq_ros.core.arrays import BoolArray, FloatArray, IntArray
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.jit import jit
from sysuq_ros.core.settings import Settings, to_lower_case, validate_settings

Method = Annotated[Literal["aps", "lac", "raps"], BeforeValidator(to_lower_case)]
IS_LAC, PENALTY, FREE_RANKS, THRESHOLD = range(4)  # indices into the result of `pack_parameters`
MAX_LINEAR_SEARCH_SIZE = 8  # up to this many candidate classes, a linear search is faster than a heap
_RNG = np.random.default_rng()  # shared, since seeding a generator takes longer than computing a set


@jit
def _is_ranked_before(first_probability: float, first_class: int, second_probability: float, second_class: int) -> bool:
    """Order by descending probability, then by class index. It is branchless, to avoid branch mispredictions."""
    return (first_probability > second_probability) | (
        (first_probability == second_probability) & (first_class < second_class)
    )


@jit
def _sift_down(row: FloatArray, heap: IntArray, index: int, size: int) -> None:
    """Restore the heap property below `index`. The root is the class that is ranked first."""
    moving_class = heap[index]
    while 2 * index + 1 < size:
        child = 2 * index + 1
        left, right = heap[child], heap[min(child + 1, size - 1)]
        child += _is_ranked_before(row[right], right, row[left], left)
        if _is_ranked_before(row[moving_class], moving_class, row[heap[child]], heap[child]):
            break
        heap[index] = heap[child]
        index = child
    heap[index] = moving_class


@jit
def scan_ranked_classes(
    row: FloatArray, total: float, draw: float, parameters: FloatArray, label: int, heap: IntArray, members: IntArray
) -> tuple[int, float]:
    """Visit classes in rank order until one is `label` or, if `label` is -1, until one scores above the threshold.

    Returns the number of classes before that one, which are written to `members`, and its nonconformity score.
    `total` is the sum of `row`, and `heap` is a work array.
    """
    # A member and the classes below it have a mass of at least 1 - threshold, and it is the most probable of them.
    min_probability = row[label] if label >= 0 else (1 - parameters[THRESHOLD] - 1e-9) * total / len(row)
    size = 0
    for k in range(len(row)):
        heap[size] = k
        size += row[k] >= min_probability
    use_linear_search = size <= MAX_LINEAR_SEARCH_SIZE
    for index in range(-1 if use_linear_search else size // 2 - 1, -1, -1):
        _sift_down(row, heap, index, size)
    mass = score = 0.0
    for rank in range(size):
        index = 0
        best_class = heap[0]
        for k in range(1, size - rank if use_linear_search else 0):
            is_better = _is_ranked_before(row[heap[k]], heap[k], row[best_class], best_class)
            index = k if is_better else index
            best_class = heap[k] if is_better else best_class
        probability = row[best_class] / total
        mass += probability
        penalty = parameters[PENALTY] * max(rank + 1 - parameters[FREE_RANKS], 0.0)
        score = 1 - probability if parameters[IS_LAC] else mass - draw * probability + penalty
        if best_class == label or (label < 0 and score > parameters[THRESHOLD]):
            return rank, score
        members[rank] = best_class
        heap[index] = heap[size - 1 - rank]
        if not use_linear_search:
            _sift_down(row, heap, 0, size - 1 - rank)
    return size, score


@jit
def _score_true_classes(rows: FloatArray, labels: IntArray, draws: FloatArray, parameters: FloatArray) -> FloatArray:
    scores = np.empty(len(rows))
    heap = np.empty(rows.shape[1], np.int64)
    members = np.empty(rows.shape[1], np.int64)
    for k in range(len(rows)):
        total = sum_distribution(rows[k])
        scores[k] = scan_ranked_classes(rows[k], total, draws[k], parameters, labels[k], heap, members)[1]
    return scores


@jit
def _compute_membership_masks(rows: FloatArray, draws: FloatArray, parameters: FloatArray) -> BoolArray:
    masks = np.zeros(rows.shape, np.bool_)
    heap = np.empty(rows.shape[1], np.int64)
    members = np.empty(rows.shape[1], np.int64)
    for k in range(len(rows)):
        total = sum_distribution(rows[k])
        if np.isnan(total):
            raise ValueError
        for rank in range(scan_ranked_classes(rows[k], total, draws[k], parameters, -1, heap, members)[0]):
            masks[k, members[rank]] = True
    return masks


class PredictionSets(Settings):
    """A conformal predictor whose sets contain the true class with probability 1 - error_rate. Sets may be empty.

    Create one with `calibrate`. Each parameter is a field, whose description is in `model_fields`.

    Example:
        >>> rule = PredictionSets.calibrate([[0.8, 0.2], [0.3, 0.7]] * 10, labels=[0, 1] * 10, method="lac")
        >>> rule([[0.9, 0.1], [0.5, 0.5]]).tolist()
        [[True, False], [False, False]]
    """

    method: Method = Field("aps", description="aps, lac or raps.")
    error_rate: float = Field(0.1, gt=0, lt=1, description="The probability that a set misses the true class.")
    penalty: float = Field(0.01, ge=0, description="RAPS: added to the score for each rank beyond `free_ranks`.")
    free_ranks: int = Field(2, ge=0, description="RAPS: the number of ranks without a penalty.")
    classes: int = Field(2, ge=2, description="The number of classes.")
    threshold: float = Field(0.0, ge=-1e-9, description="The maximum nonconformity score of a class in the set.")

    @classmethod
    def calibrate(
        cls,
        probabilities: ArrayLike,
        labels: ArrayLike,
        error_rate: float = 0.1,
        method: str = "aps",
        *,
        draws: ArrayLike | None = None,
        **raps: float,
    ) -> "PredictionSets":
        """Fit the threshold on labelled samples. `draws` holds one uniform number per row, and is seeded by default."""
        rows = validate_probabilities(probabilities)
        fields = {"method": method, "error_rate": error_rate, "classes": rows.shape[1], **raps}
        predictor = validate_settings(cls, fields, "")
        exact_rate = Fraction(str(predictor.error_rate))  # in floating point, 20 * (1 - 0.05) need not be 19
        rank = math.ceil((len(rows) + 1) * (1 - exact_rate))
        if rank > len(rows):
            min_count = math.ceil(1 / exact_rate) - 1
            raise InputError(
                f"an error rate of {error_rate} needs {min_count} calibration samples, not {len(rows)}: add more"
            )
        draws = np.random.default_rng(0).random(len(rows)) if draws is None else draws
        scores = _score_true_classes(
            rows, validate_labels(labels, rows), _validate_draws(draws, len(rows)), predictor.pack_parameters()
        )
        return predictor.model_copy(update={"threshold": float(np.partition(scores, rank - 1)[rank - 1])})

    def __call__(self, probabilities: ArrayLike, draws: ArrayLike | None = None) -> BoolArray:
        """Return a membership mask for each row of `probabilities`. By default, `draws` are new random numbers."""
        rows = as_probability_rows(probabilities, self.classes)
        draws = _RNG.random(len(rows)) if draws is None else _validate_draws(draws, len(rows))
        try:
            return _compute_membership_masks(rows, draws, self.pack_parameters())
        except ValueError:
            raise InputError(NOT_PROBABILITIES_MESSAGE) from None

    def pack_parameters(self) -> FloatArray:
        return np.array([self.method == "lac", self.penalty * (self.method == "raps"), self.free_ranks, self.threshold])


def _validate_draws(draws: ArrayLike, row_count: int) -> FloatArray:
    values = np.ascontiguousarray(draws, np.float64)
    if values.shape != (row_count,):
        raise InputError(f"draws has shape {values.shape}: pass one number for each of the {row_count} rows")
    return values
