"""A fitted correction of the systematic difference between a tracker's boxes and the ground truth.

It is the bounding-box regression of Girshick et al. (2014), with the log width and log height as the only features. It
changes the reported box, and not the filter.
"""

from math import exp, log
from typing import Annotated

import numpy as np
from pydantic import Field, FiniteFloat

from sysuq_ros.core.arrays import FloatArray
from sysuq_ros.core.jit import jit_inline
from sysuq_ros.core.settings import Settings

# The rows of a table. Each of the first three has the weights of the four offsets, in BoxCorrection's field order.
BIAS, LOG_WIDTH, LOG_HEIGHT, MIN_LOG_SIZE, MAX_LOG_SIZE = range(5)
MAX_OFFSET = 0.5  # in box sides for the centre, and on the log scale for the size

Weights = tuple[FiniteFloat, FiniteFloat, FiniteFloat]  # the bias, and those of ln width and ln height in pixels
Size = tuple[Annotated[FiniteFloat, Field(gt=0)], Annotated[FiniteFloat, Field(gt=0)]]  # width and height in pixels


class BoxCorrection(Settings):
    shift_x: Weights  # in widths
    shift_y: Weights  # in heights
    log_width_ratio: Weights
    log_height_ratio: Weights
    min_size: Size  # the features are clipped to this range, so that they are never extrapolated
    max_size: Size

    def to_table(self) -> FloatArray:
        weights = np.transpose((self.shift_x, self.shift_y, self.log_width_ratio, self.log_height_ratio))
        return np.vstack((weights, np.pad(np.log((self.min_size, self.max_size)), ((0, 0), (0, 2)))))


@jit_inline
def correct_box(corners: FloatArray, table: FloatArray) -> None:
    """Apply the correction in `table` to `corners`, which must have a positive size."""
    log_width = min(max(log(corners[2] - corners[0]), table[MIN_LOG_SIZE, 0]), table[MAX_LOG_SIZE, 0])
    log_height = min(max(log(corners[3] - corners[1]), table[MIN_LOG_SIZE, 1]), table[MAX_LOG_SIZE, 1])
    for axis in range(2):
        side = corners[axis + 2] - corners[axis]
        centre = corners[axis] + side * (0.5 + _compute_offset(table, axis, log_width, log_height))
        half_side = side / 2 * exp(_compute_offset(table, axis + 2, log_width, log_height))
        corners[axis] = centre - half_side
        corners[axis + 2] = centre + half_side


@jit_inline
def _compute_offset(table: FloatArray, column: int, log_width: float, log_height: float) -> float:
    offset = table[BIAS, column] + table[LOG_WIDTH, column] * log_width + table[LOG_HEIGHT, column] * log_height
    return float(min(max(offset, -MAX_OFFSET), MAX_OFFSET))
