"""Fit a box correction by least squares, and keep it only if it raises the IoU on held-out recordings."""

from collections.abc import Sequence

import numpy as np

from sysuq_ros.core.arrays import FloatArray
from sysuq_ros.core.jit import jit
from sysuq_ros.core.matching import compute_iou
from sysuq_ros.tracking.box_correction import BoxCorrection, correct_box

FOLD_COUNT = 5
MIN_BOX_COUNT = 100  # in each fit
MIN_IOU_GAIN = 0.005  # in the mean over the held-out boxes
SIZE_TAIL_FRACTION = 0.02  # the correction is constant beyond this quantile of the width or height, at either end
RIDGE_PENALTY = 0.005  # per box, on the slopes: width and height can be collinear


def fit_box_correction(pairs: Sequence[tuple[FloatArray, FloatArray]]) -> BoxCorrection | None:
    """Return the correction for each recording's `pair_with_truth`, or None if it does not generalize."""
    pairs = [pair for pair in pairs if len(pair[0])]
    if not pairs:
        return None
    corners, true_corners = (np.concatenate(column) for column in zip(*pairs, strict=True))
    folds = np.repeat(np.arange(len(pairs)) % FOLD_COUNT, [len(pair[0]) for pair in pairs])
    iou_gain = 0.0
    for fold in np.unique(folds):
        is_held_out = folds == fold
        if (~is_held_out).sum() < MIN_BOX_COUNT:
            return None
        table = _fit_least_squares(corners[~is_held_out], true_corners[~is_held_out]).to_table()
        iou_gain += _sum_iou_gains(corners[is_held_out], true_corners[is_held_out], table)
    return _fit_least_squares(corners, true_corners) if iou_gain >= MIN_IOU_GAIN * len(corners) else None


def _fit_least_squares(corners: FloatArray, true_corners: FloatArray) -> BoxCorrection:
    sides, true_sides = corners[:, 2:] - corners[:, :2], true_corners[:, 2:] - true_corners[:, :2]
    centre_shifts = true_corners[:, :2] + true_sides / 2 - corners[:, :2] - sides / 2
    targets = np.hstack((centre_shifts / sides, np.log(true_sides / sides)))
    min_size, max_size = np.quantile(sides, (SIZE_TAIL_FRACTION, 1 - SIZE_TAIL_FRACTION), axis=0)
    features = np.column_stack((np.ones(len(sides)), np.log(sides.clip(min_size, max_size))))
    penalty = RIDGE_PENALTY * len(sides) * np.diag((0, 1, 1))
    weights = np.linalg.solve(features.T @ features + penalty, features.T @ targets)
    values = [*weights.T.tolist(), min_size.tolist(), max_size.tolist()]
    return BoxCorrection(**dict(zip(BoxCorrection.model_fields, values, strict=True)))


@jit
def _sum_iou_gains(corners: FloatArray, true_corners: FloatArray, table: FloatArray) -> float:
    """Correct `corners` in place, and return the total increase of their IoU with `true_corners`."""
    gain = 0.0
    for row in range(len(corners)):
        gain -= compute_iou(corners, row, true_corners, row, 0.0)
        correct_box(corners[row], table)
        gain += compute_iou(corners, row, true_corners, row, 0.0)
    return gain
