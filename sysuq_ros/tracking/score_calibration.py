"""A monotonic map from a detector's raw scores to probabilities.

It is the beta calibration of Kull et al. (2017), with a term for the box size, which is the square root of the area:

    logit p = bias + low ln(score) - high ln(1 - score) + size ln(box size / REFERENCE_SIZE_PX)
"""

from collections.abc import Sequence
from dataclasses import replace
from math import exp, log
from typing import Any

import numpy as np
from pydantic import Field

from sysuq_ros.core.arrays import FloatArray, IntArray
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.core.jit import jit, jit_inline
from sysuq_ros.core.settings import Settings

REFERENCE_SIZE_PX = 32.0
SCORE_EPSILON = 1e-4  # scores are clipped to this distance from 0 and 1
MAPPED_TOPIC = "mapped_detections"
BIAS, LOW, HIGH, SIZE, SMALLEST, LARGEST = range(6)  # columns of a curve table, in CalibrationCurve's field order


class MappedScores(np.ndarray[Any, Any]):
    """Marks scores, and slices of them, as calibrated, so that they are not mapped twice."""


class CalibrationCurve(Settings):
    bias: float
    low: float = Field(ge=0)
    high: float = Field(ge=0)
    size: float = 0.0
    smallest: float = Field(REFERENCE_SIZE_PX, gt=0, description="Smaller box sizes, rare in the fit, are clipped.")
    largest: float = Field(REFERENCE_SIZE_PX, gt=0, description="Larger box sizes, rare in the fit, are clipped.")


class ScoreMap(Settings):
    pooled: CalibrationCurve
    by_class: dict[str, CalibrationCurve] = {}  # keys are in lower case; other classes use the pooled curve

    def to_table(self, classes: Sequence[str]) -> FloatArray:
        """Return a row of curve parameters for each of `classes`, and a final row for any other label."""
        curves = [*(self.by_class.get(name.lower(), self.pooled) for name in classes), self.pooled]
        return np.array([[value for _, value in curve] for curve in curves])

    def apply(self, boxes: Boxes) -> Boxes:
        scores = map_scores(boxes.score, boxes.corners, boxes.label, self.to_table(boxes.classes))
        return replace(boxes, score=scores, class_scores=None)


@jit
def map_scores(scores: FloatArray, corners: FloatArray, labels: IntArray, table: FloatArray) -> FloatArray:
    """Return calibrated scores. A score outside [0, 1] is returned unchanged, so that the caller can reject it."""
    mapped_scores = scores.copy()
    for box in range(len(scores)):
        area = (corners[box, 2] - corners[box, 0]) * (corners[box, 3] - corners[box, 1])
        if 0 <= scores[box] <= 1 and area > 0:
            row = labels[box] if 0 <= labels[box] < len(table) else len(table) - 1
            mapped_scores[box] = _evaluate_curve(scores[box], area**0.5, table, row)
    return mapped_scores


@jit_inline
def _evaluate_curve(score: float, size_px: float, table: FloatArray, row: int) -> float:
    score = min(max(score, SCORE_EPSILON), 1 - SCORE_EPSILON)
    size_px = min(max(size_px, table[row, SMALLEST]), table[row, LARGEST])
    score_term = table[row, LOW] * log(score) - table[row, HIGH] * log(1 - score)
    return 1 / (1 + exp(-table[row, BIAS] - score_term - table[row, SIZE] * log(size_px / REFERENCE_SIZE_PX)))
