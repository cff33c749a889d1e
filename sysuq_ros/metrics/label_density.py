"""Weights for sparsely labelled recordings, so that no metric depends on the label density."""

import numpy as np

from sysuq_ros.core.arrays import BoolArray, FloatArray, IntArray

MAX_STRIDE_RATIO = 5  # to the median stride; a longer gap between labelled frames is an unlabelled segment


def compute_frame_weights(labelled_mask: BoolArray) -> FloatArray:
    """Return the number of frames that each labelled frame represents, up to the next one, and 0 for other frames."""
    median_stride = _compute_median_stride(labelled_mask)
    labelled_frames = np.flatnonzero(labelled_mask)
    strides = np.diff(labelled_frames, append=len(labelled_mask))
    weights = np.zeros(len(labelled_mask))
    weights[labelled_frames] = np.where(strides > MAX_STRIDE_RATIO * median_stride, median_stride, strides)
    return weights


def compute_event_weights(frame_counts: IntArray, labelled_mask: BoolArray) -> FloatArray:
    """Return the inverse probability that an event lasting `frame_counts` frames includes a labelled frame."""
    return np.maximum(_compute_median_stride(labelled_mask) / frame_counts, 1.0)


def compute_frame_period(times_s: FloatArray) -> float:
    """Return the median time between frames in seconds, or 0 for a single frame."""
    return float(np.median(np.diff(times_s))) if len(times_s) > 1 else 0.0


def _compute_median_stride(labelled_mask: BoolArray) -> float:
    strides = np.diff(np.flatnonzero(labelled_mask))
    return float(np.median(strides)) if len(strides) else 1.0
