"""Brightness, contrast, fog, blur and compression, after ImageNet-C (Hendrycks and Dietterich, 2019)."""

from typing import Any

import cv2
import numpy as np

from sysuq_ros.core.arrays import RgbImage
from sysuq_ros.perturbations.perturbation_type import Pixels, Seed

PLASMA_SIDE_PX = 256
GAMMA = 2.2  # the grey level is approximately proportional to intensity ** (1 / GAMMA)


def apply_brightness(image: RgbImage, amount: float, seed: Seed) -> Pixels:
    # OpenCV is many times slower with a scalar that is not a valid uint8.
    operation: Any = cv2.add if amount > 0 else cv2.subtract
    return operation(image, (abs(round(amount)),) * 4)


def apply_contrast(image: RgbImage, amount: float, seed: Seed) -> Pixels:
    """Multiply each value's distance from its channel mean by `amount`."""
    channel_count = image.shape[2] if image.ndim == 3 else 1
    means = np.array(cv2.mean(image)[:channel_count])
    table = (means + amount * (np.arange(256)[:, None] - means)).round().clip(0, 255).astype(np.uint8)
    return cv2.LUT(image, table.reshape(256, 1, channel_count))


def apply_fog(image: RgbImage, amount: float, seed: Seed, decay: float | None = None) -> Pixels:
    """Return (image + amount * plasma) * peak / (peak + amount). By default, denser fog has a rougher plasma."""
    decay = decay or float(np.interp(amount, (1.5, 2, 2.5, 3), (2, 2, 1.6, 1.4)))
    height, width = image.shape[:2]
    side = max(height, width)
    layer = cv2.resize(255 * _generate_plasma(np.random.default_rng(seed), decay), (side, side))[:height, :width]
    peak = float(image.max()) / 255
    gain = peak / (peak + amount)
    layer = cv2.merge([layer] * image.shape[2]) if image.ndim == 3 else layer
    return cv2.addWeighted(image, gain, layer, gain * amount, 0, dtype=cv2.CV_8U)


def _generate_plasma(rng: np.random.Generator, decay: float) -> Pixels:
    """Return a periodic diamond-square height map with values from 0 to 1."""
    heights = np.zeros((1, 1))
    roughness = 1.0
    while len(heights) < PLASMA_SIDE_PX:
        right = np.roll(heights, -1, 1)
        below = np.roll(heights, -1, 0)
        offsets = rng.uniform(-roughness, roughness, (3, *heights.shape))
        centres = (heights + right + below + np.roll(right, -1, 0)) / 4 + offsets[0]
        refined = np.empty((2 * len(heights), 2 * len(heights)))
        refined[::2, ::2] = heights
        refined[1::2, 1::2] = centres
        refined[::2, 1::2] = (heights + right + centres + np.roll(centres, 1, 0)) / 4 + offsets[1]
        refined[1::2, ::2] = (heights + below + centres + np.roll(centres, 1, 1)) / 4 + offsets[2]
        heights = refined
        roughness = roughness / decay**2
    return ((heights - heights.min()) / np.ptp(heights)).astype(np.float32)


def apply_defocus(image: RgbImage, amount: float, seed: Seed) -> Pixels:
    """Convolve with a disc of radius `amount`. Its edge is antialiased, so the blur is continuous in the radius."""
    offsets = np.arange(-np.ceil(amount), np.ceil(amount) + 1)
    outer_radius = max(amount + 0.5, 1 + amount / 2)
    kernel = np.clip(outer_radius - np.hypot(*np.meshgrid(offsets, offsets)), 0, 1)
    return cv2.filter2D(image, -1, kernel / kernel.sum())


def apply_motion_blur(image: RgbImage, amount: float, seed: Seed, length: float | None = None) -> Pixels:
    """Convolve with a one-sided Gaussian line of standard deviation `amount`, within 45 degrees of horizontal."""
    rng = np.random.default_rng(seed)
    radius = int(np.ceil(2 * length if length else 3 * amount))
    angle = rng.uniform(-np.pi / 4, np.pi / 4)
    distances = np.arange(radius + 1)
    kernel = np.zeros((2 * radius + 1, radius + 1))
    rows, columns = np.rint(distances * [[np.sin(angle)], [np.cos(angle)]]).astype(int)
    np.add.at(kernel, (radius + rows, columns), np.exp(-0.5 * (distances / amount) ** 2))
    return cv2.filter2D(image, -1, kernel / kernel.sum(), anchor=(0, radius), borderType=cv2.BORDER_REPLICATE)


def apply_jpeg(image: RgbImage, amount: float, seed: Seed) -> Pixels:
    """Encode and decode as JPEG with the quality `amount`."""
    channel_order = slice(None, None, -1 if image.ndim == 3 else 1)  # OpenCV's codecs use BGR
    encoded = cv2.imencode(".jpg", image[..., channel_order], [cv2.IMWRITE_JPEG_QUALITY, round(amount)])[1]
    return np.ascontiguousarray(np.asarray(cv2.imdecode(encoded, cv2.IMREAD_UNCHANGED))[..., channel_order])
