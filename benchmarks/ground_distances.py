"""Distances from boxes against those that KITTI measured, on level ground and on a fitted plane.

Usage: python -m benchmarks.ground_distances DATA

DATA/tracking/KITTI has `label_02` and `calib` of KITTI tracking. The boxes are the labelled ones, so the errors are the
geometry's, without a detector's. Each person is located on a plane that was fitted to the sequence's other objects.
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.stats import chi2

from sysuq_ros.core.arrays import FloatArray
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.messages.camera_info import CameraInfo
from sysuq_ros.tracking.ground_camera import CameraPose, GroundCamera
from sysuq_ros.tracking.ground_tracks import GroundTracker, GroundTrackSettings
from sysuq_ros.tracking.lens import Lens
from sysuq_ros.tracking.tracker import Tracker

MAX_DISTANCE_M = 20
MAX_FIT_DISTANCE_M = 30
FRAME_PERIOD_S = 0.1
LEVEL_POSE = CameraPose(0, 0, 1.65, 0, 0, 0)  # KITTI's nominal camera height
IMAGE_SIZES = {721.5377: (1242, 375), 707.0493: (1224, 370)}  # by focal length; the calibration files have no size


class PersonErrors(NamedTuple):
    """One element for each labelled box within MAX_DISTANCE_M, or for each row of its confirmed track."""

    level: FloatArray  # the relative error of the distance
    fitted: FloatArray
    filtered: FloatArray
    is_in_ellipse: FloatArray  # whether the true position is in the track's 95% ellipse


def fit_pose(points: FloatArray) -> CameraPose:
    """Return the camera's pose above the least-squares plane through `points`, which are in its optical frame."""
    x, y, z = points.T
    (slope_x, slope_z, offset), *_ = np.linalg.lstsq(np.column_stack((x, z, np.ones(len(x)))), y, rcond=None)
    length = np.sqrt(1 + slope_x**2 + slope_z**2)
    return CameraPose(0, 0, offset / length, np.arctan(-slope_x), np.arcsin(-slope_z / length), 0)


def iter_person_errors(directory: Path, sequence: str) -> Iterator[PersonErrors]:
    calibration = dict(
        line.split(maxsplit=1) for line in (directory / f"calib/{sequence}.txt").read_text().splitlines()
    )
    projection = np.array(calibration["P2:"].split(), float).reshape(3, 4)
    lens = Lens(CameraInfo("", *IMAGE_SIZES[projection[0, 0]], "", (), projection[:, :3].ravel().tolist()))
    rows = np.loadtxt(directory / f"label_02/{sequence}.txt", str)
    rows = rows[rows[:, 2] != "DontCare"]
    frames, ids, corners = rows[:, 0].astype(int), rows[:, 1].astype(int), rows[:, 6:10].astype(float)
    points = rows[:, 13:16].astype(float) + np.linalg.solve(projection[:, :3], projection[:, 3])  # for camera 2
    ranges = np.hypot(points[:, 0], points[:, 2])
    is_scored = (rows[:, 2] == "Pedestrian") & (ranges <= MAX_DISTANCE_M)
    for person_id in np.unique(ids[is_scored]):
        mask = is_scored & (ids == person_id)
        pose = fit_pose(points[(ids != person_id) & (ranges <= MAX_FIT_DISTANCE_M)])
        camera = GroundCamera(lens, pose)
        positions = (points[mask] @ pose.compute_rotation().T)[:, :2]
        level_errors = GroundCamera(lens, LEVEL_POSE).compute_distances(corners[mask]) / ranges[mask] - 1
        fitted_errors = camera.compute_distances(corners[mask]) / np.hypot(*positions.T) - 1
        yield PersonErrors(level_errors, fitted_errors, *track_person(camera, frames[mask], corners[mask], positions))


def track_person(camera: GroundCamera, frames: FloatArray, corners: FloatArray, positions: FloatArray) -> FloatArray:
    """Return the last two fields of `PersonErrors`, as tracks_3d gives them."""
    tracker, ground_tracker = Tracker(), GroundTracker(GroundTrackSettings())
    results = []
    for time_s, box, position in zip(frames * FRAME_PERIOD_S, corners, positions, strict=True):
        boxes = Boxes.from_columns([0], box, 0.99)
        tracks = tracker.update(boxes.corners, boxes.score, time_s)
        for track in ground_tracker.update(camera, tracks, boxes, time_s):
            residual = track.position - position
            squared_distance = residual @ np.linalg.solve(track.covariance[:2, :2], residual)
            results.append((np.hypot(*track.position) / np.hypot(*position) - 1, squared_distance <= chi2.ppf(0.95, 2)))
    return np.reshape(results, (-1, 2)).T


def print_errors(name: str, people: list[PersonErrors]) -> None:
    *errors, is_in_ellipse = map(np.concatenate, zip(*people, strict=True))
    cells = ["{:.1%}, {:.1%}".format(*np.quantile(np.abs(values), (0.5, 0.9))) for values in errors]
    cells.insert(2, f"{np.median(errors[1]):+.1%}")
    print(f"| {name} | {len(people)} | {len(errors[0]):,} | {' | '.join(cells)} | {is_in_ellipse.mean():.0%} |")


def main() -> None:
    directory = Path(sys.argv[1]) / "tracking/KITTI"
    print("The median and the 90th percentile of the distance's relative error")
    print("| Sequence | People | Boxes | Level ground | Fitted plane | Its bias | tracks_3d | In the 95% ellipse |")
    all_people = []
    for path in sorted(directory.glob("label_02/*.txt")):
        people = list(iter_person_errors(directory, path.stem))
        print_errors(path.stem, people)
        all_people += people
    print_errors("All", all_people)


if __name__ == "__main__":
    main()
