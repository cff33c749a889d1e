import numpy as np

from sysuq_ros.metrics.label_density import compute_frame_weights

FRAMES = np.arange(1000)


def test_frame_weights_cover_frames_between_labels():
    assert compute_frame_weights(FRAMES % 5 == 0).sum() == 1000


def test_frame_weights_exclude_unlabelled_segments():
    assert compute_frame_weights((FRAMES < 100) | (FRAMES >= 900)).sum() == 200
    assert compute_frame_weights((FRAMES % 5 == 0) & (FRAMES < 500)).sum() == 500
