"""Small numerical routines that several packages share."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sysuq_ros.core.arrays import FloatArray, IntArray

# Up to this many possible values, a lookup table takes less memory than the copies that sorting makes.
BASE_TABLE_SIZE = 20_000
TABLE_SIZE_PER_ROW = 4

MAX_NEWTON_ITERATIONS = 100
MAX_NEWTON_STEP = 1.0  # per coefficient; a full step can overshoot where the classes hardly overlap
NEWTON_TOLERANCE = 1e-8

_blas_lock = threading.Lock()
_blas_limiters: list[Any] = []  # one entry for each active `limit_blas_threads`


def softmax(logits: ArrayLike) -> FloatArray:
    """Convert a network's logits to probabilities.

    Args:
        logits: An array with the classes along the last axis.

    Example:
        >>> softmax([0, np.log(3)]).round(2).tolist()
        [0.25, 0.75]
    """
    values = np.asarray(logits, np.float64)
    with np.errstate(invalid="ignore"):  # NaN propagates, and is rejected where the result is used
        odds = np.exp(values - values.max(axis=-1, keepdims=True))
    return odds / odds.sum(axis=-1, keepdims=True)


def round_to_bins(values: FloatArray, bin_width: float) -> IntArray:
    """Return the index of the nearest multiple of `bin_width`, as Deglurkar et al. (2024) bin values.

    Halves round up, regardless of floating-point error in the last bit.
    """
    return np.floor(values / bin_width + (0.5 + 1e-9)).astype(np.int64)


def index_unique_values(values: IntArray) -> tuple[IntArray, IntArray]:
    """Return `np.unique(values, return_inverse=True)`.

    For a million dense ids, the lookup table is seven times as fast, and needs a fifth of the memory.
    """
    if len(values) == 0 or values.min() < 0 or values.max() > BASE_TABLE_SIZE + TABLE_SIZE_PER_ROW * len(values):
        unique_values = np.unique(values)
        return unique_values, np.searchsorted(unique_values, values)
    is_present = np.zeros(values.max() + 1, bool)
    is_present[values] = True
    return np.flatnonzero(is_present), (is_present.cumsum() - 1)[values]


def fit_logistic_regression(
    features: FloatArray, successes: FloatArray, trials: FloatArray, prior: FloatArray, penalty: float
) -> FloatArray:
    """Return the coefficients that minimise the binomial log loss plus penalty |coefficients - prior|^2 / 2.

    It uses Newton's method. With the same derivatives, scipy.optimize's trust-exact takes four times as long, and its
    root finders do not converge on some nearly separable data.
    """
    from scipy.special import expit

    coefficients = prior.astype(np.float64)
    for _ in range(MAX_NEWTON_ITERATIONS):
        probabilities = expit(features @ coefficients)
        gradient = features.T @ (trials * probabilities - successes) + penalty * (coefficients - prior)
        variances = trials * probabilities * (1 - probabilities)
        step = np.linalg.solve((features.T * variances) @ features + penalty * np.eye(len(prior)), gradient)
        step_size = np.abs(step).max()
        coefficients -= step / max(step_size / MAX_NEWTON_STEP, 1)
        if step_size < NEWTON_TOLERANCE:
            break
    return coefficients


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Run BLAS on one thread. NumPy and SciPy each have a thread pool, and on small matrices the two contend.

    The limit holds for the whole process, so the first thread to enter sets it, and the last to leave restores it.
    """
    with _blas_lock:
        limiter = _blas_limiters[0] if _blas_limiters else _get_threadpool_controller().limit(limits=1, user_api="blas")
        _blas_limiters.append(limiter)
    try:
        yield
    finally:
        with _blas_lock:
            _blas_limiters.pop()
            if not _blas_limiters:
                limiter.restore_original_limits()


@cache
def _get_threadpool_controller() -> Any:
    import scipy.linalg  # noqa: F401  # the controller finds only libraries that are already loaded
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
