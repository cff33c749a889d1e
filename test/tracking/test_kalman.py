import numpy as np
from filterpy.common import Q_continuous_white_noise
from filterpy.kalman import KalmanFilter
from hypothesis import given
from hypothesis import strategies as st

from sysuq_ros import Tracker, TrackerSettings
from sysuq_ros.core.boxes import convert_to_centres, convert_to_corners
from sysuq_ros.tracking.kalman import INITIAL_VELOCITY_NOISE_S


@given(st.integers(0, 999))
def test_kalman_filter_matches_filterpy(seed):
    rng, settings = np.random.default_rng(seed), TrackerSettings(end_misses=99, min_overlap=0.01)
    tracker, stamp_s, box = Tracker("baseline", settings=settings), 0.0, np.array([500.0, 400, 200, 300])
    spectral_densities = np.repeat([settings.acceleration_noise, settings.growth_noise], 2) ** 2
    reference = KalmanFilter(dim_x=8, dim_z=4)
    reference.x, reference.H = np.append(box, np.zeros(4)), np.eye(4, 8)
    reference.P = np.diag([*[0.03**2] * 4, *INITIAL_VELOCITY_NOISE_S * spectral_densities])
    tracker.update(convert_to_corners(box[None]), [0.9], stamp_s)
    for _ in range(30):
        dt = rng.uniform(0.01, 0.2)
        stamp_s, box = stamp_s + dt, box + rng.normal(1, 2, 4)
        process_noise = np.kron(Q_continuous_white_noise(2, dt), np.diag(spectral_densities))
        reference.predict(F=np.kron([[1, dt], [0, 1]], np.eye(4)), Q=process_noise)
        if rng.random() < 0.3:
            tracks = tracker.update([], [], stamp_s)
            reference.x[6:] = 0
        else:
            size_residual = np.sum((box[2:] / reference.x[2:4] - 1) ** 2)
            reference.update(box, R=(0.03 * (1 + 8 * 0.1)) ** 2 * (1 + 50 * size_residual))
            tracks = tracker.update(convert_to_corners(box[None]), [0.9], stamp_s)
        np.testing.assert_allclose(convert_to_centres(tracks.boxes), [reference.x[:4]], atol=1e-8)


def test_camera_motion_shifts_unmatched_track():
    tracker, boxes = Tracker(), np.array([[x, 0.0, x + 50, 100] for x in range(0, 1000, 200)])
    tracker.update(boxes, [1] * 5, 0.0)
    tracks = tracker.update(boxes[1:] + np.array([10, 0, 10, 0]), [1] * 4, 0.1)
    np.testing.assert_allclose(tracks.boxes[0], [10 * 0.85 * 3 / 4, 0, 50 + 10 * 0.85 * 3 / 4, 100])
