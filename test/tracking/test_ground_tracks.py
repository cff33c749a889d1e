import runpy

import numpy as np
import pytest
from scipy.stats import chi2
from support.manual import REPOSITORY_ROOT

from sysuq_ros import Tracker
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.simulation.ground_robot import CAMERA, CAMERA_POSE
from sysuq_ros.tracking.ground_camera import GroundCamera
from sysuq_ros.tracking.ground_tracks import EDGE_NOISE_RATIO, GroundTracker, GroundTrackSettings
from sysuq_ros.tracking.lens import Lens

GROUND_CAMERA = GroundCamera(Lens(CAMERA), CAMERA_POSE)


def track_boxes(frames, **settings):
    """Return the ground tracks of each of `frames`, which are lists of corners at 10 Hz."""
    tracker, ground_tracker = Tracker(), GroundTracker(GroundTrackSettings(**settings))
    results = []
    for index, corners in enumerate(frames):
        boxes = Boxes.from_columns([0] * len(corners), corners, 0.99, 0, classes=("person",))
        tracks = tracker.update(boxes.corners, boxes.score, index / 10, boxes.label)
        results.append(ground_tracker.update(GROUND_CAMERA, tracks, boxes, index / 10))
    return results


def make_box(position, noise=(0, 0)):
    """Return the box of 60 x 200 pixels whose bottom centre is at `position`, shifted by `noise` deviations."""
    pixel = GROUND_CAMERA.project_points(np.array([[*position, 0.0]]))[0] + EDGE_NOISE_RATIO * np.multiply(
        noise, (60, 200)
    )
    return np.add(np.tile(pixel, 2), (-30, -200, 30, 0))


def test_ground_track_converges_to_position_and_velocity_and_coasts():
    positions = (6, 2) + np.arange(31)[:, None] / 10 * (-0.5, -1.2)
    (track,) = track_boxes([*([make_box(position)] for position in positions[:-1]), []])[-1]
    np.testing.assert_allclose(track.position, positions[-1], atol=0.01)
    np.testing.assert_allclose(track.velocity, (-0.5, -1.2), atol=0.01)
    assert (track.class_name, track.id) == ("person", 1)


def test_ground_track_covariance_is_consistent_with_its_errors():
    rng = np.random.default_rng(0)
    frames = [[make_box((3.5, 0.5), rng.standard_normal(2))] for _ in range(400)]
    tracks = [tracks[0] for tracks in track_boxes(frames, tilt_noise=0)[20:]]
    # The simulated object has no extent, so that term is removed.
    residuals = [
        (track.position - (3.5, 0.5), track.covariance[:2, :2] - (track.size[0] / 2) ** 2 * np.eye(2))
        for track in tracks
    ]
    distances = np.array([residual @ np.linalg.solve(covariance, residual) for residual, covariance in residuals])
    assert (distances <= chi2.ppf(0.95, 2)).mean() > 0.93
    assert distances.mean() > 1.2  # it is 2 for an object that accelerates as the model assumes


def test_tilt_noise_adds_range_variance():
    frames = [[make_box((8, 0))]] * 5
    (level,), (tilted,) = (track_boxes(frames, tilt_noise=noise)[-1] for noise in (0, 0.001))
    tilted_camera = GroundCamera(Lens(CAMERA), CAMERA_POSE._replace(pitch=CAMERA_POSE.pitch + 0.001))
    expected_shift = 8 - tilted_camera.compute_distances(np.array(frames[0]))[0]
    assert np.sqrt(tilted.covariance[0, 0] - level.covariance[0, 0]) == pytest.approx(expected_shift, rel=0.02)


def test_track_above_horizon_has_no_position():
    assert [track.id for track in track_boxes([[(300, 20, 340, 100), make_box((4, 2))]] * 5)[-1]] == [2]


def test_truncated_box_has_wide_range_variance():
    (complete,), (truncated,) = (track_boxes([[(280, 0, 360, bottom)]] * 5)[-1] for bottom in (470, 480))
    assert np.sqrt(complete.covariance[0, 0]) < 0.25
    assert np.sqrt(truncated.covariance[0, 0]) > 0.5


def test_kitti_distances_are_within_six_percent_on_fitted_plane(data_directory):
    benchmark = runpy.run_path(str(REPOSITORY_ROOT / "benchmarks/ground_distances.py"))
    directory = data_directory / "tracking/KITTI"
    people = [
        person for name in ("0000", "0016", "0017") for person in benchmark["iter_person_errors"](directory, name)
    ]
    assert np.median(np.abs(np.concatenate([person.fitted for person in people]))) < 0.06
