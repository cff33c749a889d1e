"""A roll of the camera about its optical axis, and the mapping of boxes back to the upright image."""

import cv2
import numpy as np

from sysuq_ros.core.arrays import FloatArray, RgbImage
from sysuq_ros.perturbations.perturbation_type import Pixels, Seed

# At 45 degrees a box shows nothing of its object's aspect ratio. This bounds the gain on its noise near that angle.
ASPECT_REGULARISATION = 0.02
MAX_ASPECT_TERM = 0.95  # of |width^2 - height^2| / (width^2 + height^2), which is an aspect ratio of about 6


def apply_rotation(image: RgbImage, amount: float, seed: Seed) -> Pixels:
    """Rotate counterclockwise by `amount` degrees. The corners are filled by reflection, as a real camera sees more."""
    height, width = image.shape[:2]
    matrix = cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), amount, 1)
    return cv2.warpAffine(image, matrix, (width, height), borderMode=cv2.BORDER_REFLECT)


def restore_corners(corners: FloatArray, amount: float, image_size: tuple[int, int]) -> FloatArray:
    """Return the boxes in the upright image of objects that have the boxes `corners` after `apply_rotation`.

    An object is modelled as an upright ellipse. A rotation keeps width^2 + height^2 of its box, and multiplies
    width^2 - height^2 by cos(2 angle). At multiples of 90 degrees the result is exact for any shape.
    """
    matrix = cv2.getRotationMatrix2D((image_size[0] / 2, image_size[1] / 2), -amount, 1)
    centres = (corners[:, :2] + corners[:, 2:]) / 2 @ matrix[:, :2].T + matrix[:, 2]
    squared_widths, squared_heights = ((corners[:, 2:] - corners[:, :2]) ** 2).T
    total, difference = squared_widths + squared_heights, squared_widths - squared_heights
    cosine = np.cos(np.radians(2 * amount))
    gain = cosine * (1 + ASPECT_REGULARISATION) / (cosine**2 + ASPECT_REGULARISATION)
    bound = np.maximum(MAX_ASPECT_TERM * total, np.abs(difference))
    difference = (gain * difference).clip(-bound, bound)
    half_sizes = np.sqrt(np.column_stack((total + difference, total - difference)) / 2) / 2
    return np.hstack((centres - half_sizes, centres + half_sizes))
