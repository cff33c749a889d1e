"""A pinhole camera on a three-degree glide slope. Its axis is horizontal, and its principal point high in the image."""

from dataclasses import dataclass

import cv2
import numpy as np

from sysuq_ros.core.arrays import FloatArray

IMAGE_WIDTH_PX = 480
IMAGE_HEIGHT_PX = 288
FOCAL_LENGTH_PX = 1900.0
NOMINAL_PRINCIPAL_POINT = np.array((IMAGE_WIDTH_PX / 2, 62.0))  # its row is the horizon
GLIDE_SLOPE = np.tan(np.radians(3))
APPROACH_SPEED = 62.0  # m/s
AIMING_POINT_Z_M = 400.0
START_Z_M = -1650.0


@dataclass(frozen=True)
class CameraPose:
    position: FloatArray
    principal_point: FloatArray  # yaw and pitch are small, and are modelled as shifts of this pixel
    roll_transform: FloatArray  # the 2 x 3 affine map from the image without roll to the camera's

    def project_without_roll(self, points: FloatArray) -> FloatArray:
        """Return the pixels of `points`. A pixel's corner, not its center, has integer coordinates."""
        offsets = points - self.position
        return self.principal_point + FOCAL_LENGTH_PX * offsets[..., :2] * (1, -1) / offsets[..., 2:]

    def project(self, points: FloatArray) -> FloatArray:
        return self.project_without_roll(points) @ self.roll_transform[:, :2].T + self.roll_transform[:, 2]

    def compute_ground_homography(self) -> FloatArray:
        """Return the homography from (x, z, 1) on the ground to the image without roll."""
        x, y, z = self.position
        u, v = self.principal_point
        f = FOCAL_LENGTH_PX
        return np.array([[f, u, -f * x - u * z], [0, v, f * y - v * z], [0, 1, -z]])


class BandLimitedNoise:
    """Smooth noise of unit variance: for each channel, a sum of four sinusoids between two frequencies."""

    def __init__(self, rng: np.random.Generator, channel_count: int, min_hz: float, max_hz: float) -> None:
        self._angular_frequencies = 2 * np.pi * rng.uniform(min_hz, max_hz, (channel_count, 4))
        self._phases = rng.uniform(0, 2 * np.pi, (channel_count, 4))

    def __call__(self, time_s: float) -> FloatArray:
        return np.sin(self._angular_frequencies * time_s + self._phases).sum(axis=1) / np.sqrt(2)


class ApproachTrajectory:
    def __init__(self, rng: np.random.Generator, shake_px: float) -> None:
        self._drift = BandLimitedNoise(rng, 5, 0.02, 0.12)
        self._jitter = BandLimitedNoise(rng, 2, 0.5, 2.5)
        self._shake_px = shake_px

    def get_pose(self, time_s: float) -> CameraPose:
        z = START_Z_M + APPROACH_SPEED * time_s
        lateral, vertical, yaw, pitch, roll = self._drift(time_s)
        remaining_m = AIMING_POINT_Z_M - z
        position = np.array([0.004 * remaining_m * lateral, remaining_m * (GLIDE_SLOPE + 0.001 * vertical), z])
        shift_px = self._shake_px * (self._jitter(time_s) + np.array((8 * yaw, 4 * pitch)))
        roll_transform = cv2.getRotationMatrix2D((IMAGE_WIDTH_PX / 2, IMAGE_HEIGHT_PX / 2), self._shake_px * roll, 1)
        return CameraPose(position, NOMINAL_PRINCIPAL_POINT + shift_px, np.asarray(roll_transform, float))
