"""The position and velocity of each confirmed track on the ground, from a Kalman filter of filterpy."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from pydantic import Field

from sysuq_ros.core.arrays import FloatArray
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.core.settings import Settings
from sysuq_ros.messages.detections_3d import GroundTrack
from sysuq_ros.tracking.ground_camera import GroundCamera, get_bottom_centres
from sysuq_ros.tracking.tracker import Tracks

if TYPE_CHECKING:
    from filterpy.kalman import KalmanFilter

EDGE_NOISE_RATIO = 0.03  # the standard deviation of a box's edge, as a ratio to its side
MIN_EDGE_NOISE_PX = 1.0
INITIAL_SPEED_STD = 10.0  # m/s
JACOBIAN_STEP_PX = 0.01
TRUNCATION_MARGIN_PX = 2.0  # a box that ends this near the image's last row may continue below it


class GroundTrackSettings(Settings):
    ground_acceleration: float = Field(
        2.0, gt=0, le=100, description="tracks_3d: the change of an object's relative velocity in 1 s, in m/s."
    )
    tilt_noise: float = Field(
        0.01, ge=0, le=0.5, description="tracks_3d: the standard deviation of the ground's slope and the pitch, in rad."
    )


class _Measurement(NamedTuple):
    position: FloatArray
    covariance: FloatArray
    size: FloatArray  # width and height in metres
    is_truncated: bool


class _TrackFilter(NamedTuple):
    kalman: "KalmanFilter"  # its state is x, y, vx, vy
    measurement: _Measurement  # the latest


class GroundTracker:
    """Filters the ground contacts of tracks with a constant-velocity model, relative to the vehicle."""

    def __init__(self, settings: GroundTrackSettings) -> None:
        from filterpy import common, kalman  # it imports scipy.stats, which only a node with a camera pose needs

        self._create_kalman_filter = kalman.KalmanFilter
        self._compute_process_noise = common.Q_continuous_white_noise
        self._settings = settings
        self._filters: dict[int, _TrackFilter] = {}  # by track id
        self._time_s = 0.0

    def reset(self) -> None:
        self._filters.clear()

    def update(self, camera: GroundCamera, tracks: Tracks, detections: Boxes, time_s: float) -> list[GroundTrack]:
        """Add one frame, and return its confirmed tracks. Those at or above the horizon have no position."""
        interval_s, self._time_s = time_s - self._time_s, time_s
        previous_filters, self._filters = self._filters if interval_s > 0 else {}, {}
        rows = np.flatnonzero(tracks.confirmed)
        if len(rows) == 0:
            return []
        # The detections are the measurements, since the errors of the filtered boxes are correlated over time.
        corners, detection_rows = tracks.boxes[rows], tracks.detections[rows]
        is_detected = detection_rows >= 0
        corners[is_detected] = detections.corners[detection_rows[is_detected]]
        transition = np.eye(4) + interval_s * np.eye(4, k=2)
        process_noise = self._compute_process_noise(
            2, interval_s, self._settings.ground_acceleration**2, block_size=2, order_by_dim=False
        )
        columns = (tracks.ids[rows].tolist(), tracks.labels[rows].tolist(), tracks.existence[rows].tolist())
        ground_tracks = []
        for track_id, label, existence, has_detection, measurement in zip(
            *columns, is_detected.tolist(), _measure_boxes(camera, corners), strict=True
        ):
            if measurement is None:
                continue
            if (track_filter := previous_filters.get(track_id)) is None:
                track_filter = _TrackFilter(self._start_filter(measurement), measurement)
            else:
                track_filter.kalman.predict(F=transition, Q=process_noise)
                if has_detection:
                    track_filter.kalman.update(measurement.position, measurement.covariance)
                    track_filter = track_filter._replace(measurement=measurement)
            self._filters[track_id] = track_filter
            state, covariance = track_filter.kalman.x.copy(), self._compute_covariance(camera, track_filter)
            class_name = detections.classes[label] if label >= 0 else ""
            size = track_filter.measurement.size
            ground_tracks.append(GroundTrack(track_id, class_name, existence, state[:2], state[2:], covariance, size))
        return ground_tracks

    def _start_filter(self, measurement: _Measurement) -> "KalmanFilter":
        kalman = self._create_kalman_filter(dim_x=4, dim_z=2)
        kalman.x = np.append(measurement.position, (0.0, 0.0))
        kalman.H = np.eye(2, 4)
        kalman.P = INITIAL_SPEED_STD**2 * np.eye(4)
        kalman.P[:2, :2] = measurement.covariance
        return kalman

    def _compute_covariance(self, camera: GroundCamera, track_filter: _TrackFilter) -> FloatArray:
        """Add to the filter's covariance the errors that are the same in every frame."""
        offset, height = track_filter.kalman.x[:2] - camera.position[:2], camera.position[2]
        distance = max(float(np.hypot(*offset)), 1e-9)
        range_variance = (self._settings.tilt_noise * (distance**2 + height**2) / height) ** 2
        if track_filter.measurement.is_truncated:  # the object stands anywhere between the camera and that position
            range_variance += distance**2 / 3
        covariance: FloatArray = track_filter.kalman.P.copy()
        covariance[:2, :2] += range_variance * np.outer(offset, offset) / distance**2
        # The ground contact is at the object's near side, and its centre up to half its width away.
        covariance[:2, :2] += (track_filter.measurement.size[0] / 2) ** 2 * np.eye(2)
        return covariance


def _measure_boxes(camera: GroundCamera, corners: FloatArray) -> list[_Measurement | None]:
    """Locate the bottom centre of each box, and propagate the noise of its edges to the ground."""
    steps = JACOBIAN_STEP_PX * np.array([[0, 0], [1, 0], [0, 1]])
    points = camera.locate_pixels((get_bottom_centres(corners)[:, None] + steps).reshape(-1, 2)).reshape(-1, 3, 2)
    gradients = (points[:, 1:] - points[:, :1]) / JACOBIAN_STEP_PX  # of the position, along each image axis
    sizes_px = corners[:, 2:] - corners[:, :2]
    deviations = gradients * np.maximum(EDGE_NOISE_RATIO * sizes_px, MIN_EDGE_NOISE_PX)[:, :, None]
    covariances = deviations.transpose(0, 2, 1) @ deviations
    sizes_m = sizes_px * np.hypot(*gradients[:, 0].T)[:, None]
    is_truncated = np.abs(corners[:, 3] - camera.last_row) <= TRUNCATION_MARGIN_PX
    measurements = map(_Measurement, points[:, 0], covariances, sizes_m, is_truncated.tolist())
    is_located = np.isfinite(points).all(axis=(1, 2))
    return [
        measurement if has_position else None
        for measurement, has_position in zip(measurements, is_located, strict=True)
    ]
