"""Uneven lighting and lens occlusion. The seed determines the pattern, which is the same in every frame."""

import cv2
import numpy as np

from sysuq_ros.core.arrays import RgbImage
from sysuq_ros.perturbations.noise import apply_gaussian_noise
from sysuq_ros.perturbations.optics import GAMMA
from sysuq_ros.perturbations.perturbation_type import Pixels, Seed

MASK_WIDTH_PX = 160  # objects on the lens are out of focus, so a low-resolution mask suffices
SUNLIGHT_COLOUR = (255, 250, 235)
MUD_COLOUR = (70, 52, 35)
LAMP_COLOURS = ((1, 0.55, 0.15), (1, 0.8, 0.5), (0.7, 0.9, 1))  # sodium, halogen and LED
MAX_NOISE_PER_STOP = 0.003  # the standard deviation at night, as a fraction of full scale
DROP_BLUR_PX = MASK_WIDTH_PX / 40  # a water drop averages over 1/40 of the image width
BLOB_EDGE_RANGE = 0.4  # the range of the noise field over which a blob fades out


def apply_glare(image: RgbImage, amount: float, seed: Seed) -> Pixels:
    """Add a light source in the upper two thirds, which saturates the radius `amount` and veils the remainder."""
    rng = np.random.default_rng(seed[0])
    x, y = _make_mask_grid(image)
    distance = np.hypot(x - rng.uniform(0.1, 0.9), y - rng.uniform(0, 2 / 3) * y.max())
    opacity = 1.5 / (1 + (distance / amount) ** 2) ** 1.5
    return blend_layers(image, _make_solid_layer(image, SUNLIGHT_COLOUR), opacity)


def apply_night(image: RgbImage, amount: float, seed: Seed) -> Pixels:
    """Reduce the daylight by `amount` stops, and add up to six lamps, sensor noise and the camera's denoising."""
    rng = np.random.default_rng(seed[0])
    x, y = _make_mask_grid(image)
    daylight = 2 ** (-amount / GAMMA)
    gain = np.full((*x.shape, 3), daylight)
    for _ in range(rng.integers(7)):
        distance = np.hypot(x - rng.random(), y - rng.random() * y.max())
        lamplight = rng.uniform(0.3, 1.2) * (1 - daylight) / (1 + (distance / rng.uniform(0.04, 0.2)) ** 2) ** 1.5
        gain += lamplight[..., None] * rng.choice(LAMP_COLOURS)
    gain = gain if image.ndim == 3 else gain.mean(axis=2)
    relit: Pixels = cv2.multiply(image, cv2.resize(gain.astype(np.float32), image.shape[1::-1]), dtype=cv2.CV_8U)
    noisy = apply_gaussian_noise(relit, MAX_NOISE_PER_STOP * amount * rng.integers(4) / 3, seed)
    return cv2.GaussianBlur(noisy, (3, 3), rng.uniform(0.2, 1))


def apply_dirt(image: RgbImage, amount: float, seed: Seed) -> Pixels:
    """Occlude the fraction `amount` of the image with opaque, soft-edged blobs."""
    rng = np.random.default_rng(seed[0])
    colour = rng.uniform(0.2, 1.8) * np.array(MUD_COLOUR)
    return blend_layers(image, _make_solid_layer(image, colour), _generate_blob_mask(image, amount, rng))


def apply_water(image: RgbImage, amount: float, seed: Seed) -> Pixels:
    """Blur and refract the fraction `amount` of the image, as water drops do."""
    rng = np.random.default_rng(seed[0])
    opacity = _generate_blob_mask(image, amount, rng)
    height, width = opacity.shape
    blurred = cv2.GaussianBlur(cv2.resize(image, (width, height)), (0, 0), DROP_BLUR_PX)
    rows, columns = np.indices(opacity.shape, np.float32)
    x_shift, y_shift = (DROP_BLUR_PX * _generate_smooth_noise(opacity.shape, 12, rng) for _ in range(2))
    refracted = cv2.remap(blurred, columns + x_shift, rows + y_shift, cv2.INTER_LINEAR, None, cv2.BORDER_REFLECT)
    return blend_layers(image, cv2.resize(refracted, image.shape[1::-1]), opacity)


def apply_cover(image: RgbImage, amount: float, seed: Seed) -> Pixels:
    """Occlude the fraction `amount` from one side with a uniform colour, like tape, a leaf or a dead sensor region."""
    rng = np.random.default_rng(seed[0])
    x, y = _make_mask_grid(image)
    angle = np.pi / 2 * rng.integers(4) + rng.choice([0, rng.uniform(-0.7, 0.7)])
    projection = x * np.cos(angle) + y * np.sin(angle)
    grey_level = float(rng.choice([0, rng.uniform(0, 220)]))
    return blend_layers(
        image, _make_solid_layer(image, (grey_level,) * 3), projection <= np.quantile(projection, amount)
    )


def _make_mask_grid(image: RgbImage) -> tuple[Pixels, Pixels]:
    """Return the x and y coordinates of each mask pixel, in units of the image width."""
    height = int(np.clip(round(MASK_WIDTH_PX * image.shape[0] / image.shape[1]), 2, 4 * MASK_WIDTH_PX))
    y, x = np.indices((height, MASK_WIDTH_PX)) / MASK_WIDTH_PX
    return x, y


def _generate_smooth_noise(shape: tuple[int, ...], column_count: int, rng: np.random.Generator) -> Pixels:
    """Return a noise field with a standard deviation of about 1, interpolated from `column_count` columns."""
    samples = rng.standard_normal((max(column_count * shape[0] // shape[1], 2), column_count), np.float32)
    return cv2.resize(samples, (shape[1], shape[0]), interpolation=cv2.INTER_CUBIC)


def _generate_blob_mask(image: RgbImage, fraction: float, rng: np.random.Generator) -> Pixels:
    """Return opacities that exceed 0.5 on `fraction` of the mask."""
    shape = _make_mask_grid(image)[0].shape
    column_count = int(rng.integers(5, 20))
    field = _generate_smooth_noise(shape, column_count, rng) + 0.3 * _generate_smooth_noise(
        shape, 3 * column_count, rng
    )
    return 0.5 + (np.quantile(field, fraction) - field) / BLOB_EDGE_RANGE


def _make_solid_layer(image: RgbImage, colour: tuple[float, ...] | Pixels) -> Pixels:
    pixel = np.array(colour if image.ndim == 3 else np.mean(colour), np.uint8)
    return np.repeat(np.broadcast_to(pixel, image[:1].shape), len(image), axis=0)


def blend_layers(image: RgbImage, layer: Pixels, opacity: Pixels) -> Pixels:
    """Return `layer` over `image`. `opacity` is clipped to 0 to 1, and resized to the image."""
    weights = cv2.resize(opacity.clip(0, 1).astype(np.float32), image.shape[1::-1])
    return cv2.blendLinear(layer, image, weights, 1 - weights)
