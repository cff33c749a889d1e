"""A vectorised hash of the rows of a matrix. Stored signatures hold its results, so it must never change."""

import numpy as np
from numpy.typing import NDArray

from sysuq_ros.core.arrays import IntArray

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def hash_rows(rows: IntArray) -> NDArray[np.uint64]:
    keys = np.ones(len(rows), np.uint64)
    for column in rows.T:
        keys = (keys + column.view(np.uint64)) * _MULTIPLIER
        keys ^= keys >> np.uint64(29)
    return keys * _MULTIPLIER
