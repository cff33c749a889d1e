"""A camera's intrinsics and lens distortion: between pixels and the normalized image plane, where z is 1.

As in boxes, a pixel's corner has integer coordinates. In CameraInfo its centre has.
"""

from pathlib import Path

import numpy as np
from numpy.polynomial.polynomial import polyval

from sysuq_ros.core.arrays import FloatArray
from sysuq_ros.core.errors import InputError, suggest_choice
from sysuq_ros.core.settings import read_yaml
from sysuq_ros.messages.camera_info import CameraInfo

FISHEYE_MODELS = ("equidistant", "fisheye")
MAX_COEFFICIENT_COUNTS = {"plumb_bob": 8, "rational_polynomial": 8, **dict.fromkeys(FISHEYE_MODELS, 4)}
MAX_RAY_ANGLE_RAD = np.radians(85)  # from the optical axis
RADIUS_SAMPLE_COUNT = 8192
MAX_RADIUS_RATIO = 2.0  # to that of the image's farthest corner; the model is not fitted beyond the image
TANGENTIAL_ITERATION_COUNT = 5


class Lens:
    """The model of the raw image of `info`, or with `is_rectified` that of its rectified image."""

    def __init__(self, info: CameraInfo, is_rectified: bool = False) -> None:
        name, values = ("P", info.projection) if is_rectified else ("K", info.camera_matrix)
        matrix = np.reshape(np.array(values, np.float64), (3, -1))
        if not (np.isfinite(matrix).all() and min(matrix[0, 0], matrix[1, 1], info.width, info.height) > 0):
            raise InputError(f"CameraInfo has no image size, or no focal length in {name}: calibrate the camera")
        offset_x, offset_y, roi_height, roi_width = info.roi
        binning = np.maximum(info.binning, 1)
        width, height = np.array((roi_width or info.width, roi_height or info.height)) // binning
        self.image_size = int(width), int(height)
        self._focal_length = matrix.diagonal()[:2] / binning
        self._principal_point = (matrix[:2, 2] + 0.5 - (offset_x, offset_y)) / binning
        # From the camera's optical frame to the frame in which this model's image plane lies.
        self.rotation: FloatArray = np.eye(3)
        if is_rectified and any(info.rectification):
            self.rotation = np.reshape(np.array(info.rectification, np.float64), (3, 3))

        model = "" if is_rectified else info.distortion_model.lower()
        self._coefficients = _get_coefficients(model, np.array(() if is_rectified else info.distortion, np.float64))
        self._is_fisheye = model in FISHEYE_MODELS
        self._has_tangential_terms = not self._is_fisheye and bool(self._coefficients[2:4].any())
        self.has_distortion = self._is_fisheye or bool(self._coefficients.any())
        self._radii, self._distorted_radii = self._tabulate_radii()

    @property
    def max_radius(self) -> float:
        """The distance from the optical axis, in the normalized plane, up to which the model is one-to-one."""
        return float(self._radii[-1])

    def project(self, points: FloatArray) -> FloatArray:
        """Return the pixels of normalized `points`, which must be within `max_radius`."""
        distorted = points * self._compute_radial_scale(np.hypot(*points.T))[:, None]
        if self._has_tangential_terms:
            distorted += self._compute_tangential_shift(points)
        return distorted * self._focal_length + self._principal_point

    def unproject(self, pixels: FloatArray) -> FloatArray:
        """Return the normalized points of `pixels`. They are NaN where the model has no inverse."""
        distorted = (pixels - self._principal_point) / self._focal_length
        if not self.has_distortion:
            return distorted
        points = self._invert_radial_scale(distorted)
        for _ in range(TANGENTIAL_ITERATION_COUNT if self._has_tangential_terms else 0):
            points = self._invert_radial_scale(distorted - self._compute_tangential_shift(points))
        return points

    def _tabulate_radii(self) -> tuple[FloatArray, FloatArray]:
        """Return ascending radii and their distorted values. A polynomial folds back into the image beyond them."""
        radii = np.tan(np.linspace(0, MAX_RAY_ANGLE_RAD, RADIUS_SAMPLE_COUNT))
        distorted_radii = radii * self._compute_radial_scale(radii)
        corner = np.maximum(np.abs(self._principal_point), np.abs(self.image_size - self._principal_point))
        limit = MAX_RADIUS_RATIO * np.hypot(*(corner / self._focal_length))
        is_valid = (np.diff(distorted_radii) > 0) & (distorted_radii[:-1] < limit)
        count = 1 + int(np.append(is_valid, False).argmin())
        return radii[:count], distorted_radii[:count]

    def _compute_radial_scale(self, radii: FloatArray) -> FloatArray:
        k1, k2, k3, k4, *rational = self._coefficients
        if self._is_fisheye:
            radii = np.maximum(radii, 1e-12)
            angles = np.arctan(radii)
            return np.asarray(angles * polyval(angles**2, (1, k1, k2, k3, k4)) / radii)
        return np.asarray(polyval(radii**2, (1, k1, k2, rational[0])) / polyval(radii**2, (1, *rational[1:])))

    def _invert_radial_scale(self, distorted: FloatArray) -> FloatArray:
        distorted_radii = np.maximum(np.hypot(*distorted.T), 1e-12)
        radii = np.interp(distorted_radii, self._distorted_radii, self._radii, right=np.nan)
        return np.asarray(distorted * (radii / distorted_radii)[:, None])

    def _compute_tangential_shift(self, points: FloatArray) -> FloatArray:
        tangential = self._coefficients[[3, 2]]  # p2 acts on x as p1 does on y
        return np.asarray(2 * points * (points @ tangential)[:, None] + (points**2).sum(axis=1)[:, None] * tangential)


def read_camera_file(path: Path) -> CameraInfo:
    """Read a calibration in the YAML format of ROS's camera_calibration."""
    content = read_yaml(path)

    def read_matrix(key: str, shape: int) -> tuple[float, ...]:
        return tuple(np.array(content[key]["data"], np.float64).reshape(shape).tolist())

    try:
        return CameraInfo(
            "",
            int(content["image_width"]),
            int(content["image_height"]),
            str(content.get("distortion_model", "plumb_bob")),
            read_matrix("distortion_coefficients", -1),
            read_matrix("camera_matrix", 9),
            read_matrix("rectification_matrix", 9),
            read_matrix("projection_matrix", 12),
        )
    except (KeyError, TypeError, ValueError) as error:
        reason = f"it has no key {error}" if isinstance(error, KeyError) else str(error)
        raise InputError(
            f"{path} is not a camera calibration ({reason}): give camera_calibration's YAML file"
        ) from None


def _get_coefficients(model: str, distortion: FloatArray) -> FloatArray:
    """Return the 8 coefficients of `model` in OpenCV's order, padded with zeros."""
    distortion = np.trim_zeros(distortion, "b")
    if len(distortion) and model not in MAX_COEFFICIENT_COUNTS:
        hint = suggest_choice(model, MAX_COEFFICIENT_COUNTS)
        raise InputError(f"CameraInfo has the unsupported distortion_model '{model}': {hint}")
    if len(distortion) > MAX_COEFFICIENT_COUNTS.get(model, 0) or not np.isfinite(distortion).all():
        raise InputError(
            f"CameraInfo's D must have at most {MAX_COEFFICIENT_COUNTS[model]} finite coefficients for {model}: "
            "calibrate the camera with that model"
        )
    return np.pad(distortion, (0, 8 - len(distortion)))
