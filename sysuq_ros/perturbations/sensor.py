"""Faults of the image sensor and its data link: wrong exposure, reduced resolution and tearing."""

import cv2
import numpy as np

from sysuq_ros.core.arrays import RgbImage
from sysuq_ros.perturbations.optics import GAMMA
from sysuq_ros.perturbations.perturbation_type import Pixels, Seed

BAND_COUNT_RANGE = (15, 400)


def apply_exposure(image: RgbImage, amount: float, seed: Seed) -> Pixels:
    """Multiply the intensity by 2 ** `amount`, and clip at full scale."""
    return cv2.convertScaleAbs(image, alpha=2 ** (amount / GAMMA))


def apply_low_resolution(image: RgbImage, amount: float, seed: Seed) -> Pixels:
    """Downsample by the factor `amount` and upsample: bilinearly for an even seed, by nearest neighbour otherwise."""
    height, width = image.shape[:2]
    reduced_size = max(round(width / amount), 1), max(round(height / amount), 1)
    reduced = cv2.resize(image, reduced_size, interpolation=cv2.INTER_AREA)
    return cv2.resize(reduced, (width, height), interpolation=cv2.INTER_NEAREST if seed[0] % 2 else cv2.INTER_LINEAR)


def apply_tearing(image: RgbImage, amount: float, seed: Seed) -> Pixels:
    """Shift bands of rows horizontally, as a link that loses synchronization does. The seed sets the band count."""
    band_count = round(np.exp(np.random.default_rng(seed[0]).uniform(*np.log(BAND_COUNT_RANGE))))
    shifts = np.random.default_rng(seed).normal(0, amount, band_count).round().astype(int) % image.shape[1]
    result = np.empty_like(image)
    bands = zip(np.array_split(image, band_count), np.array_split(result, band_count), shifts, strict=True)
    for source, target, shift in bands:
        wrap_column = image.shape[1] - shift
        target[:, shift:] = source[:, :wrap_column]
        target[:, :shift] = source[:, wrap_column:]
    return result
