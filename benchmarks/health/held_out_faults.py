"""Faults that no calibration trains on, and that had no part in the design. `strength` is from 0 to 1."""

import cv2
import numpy as np


def add_mesh(image, strength, rng):
    """Simulate a wire guard in front of the lens."""
    y, x = np.indices(image.shape[:2])
    pitch_px = rng.integers(12, 30)
    is_wire = np.minimum((x + y) % pitch_px, (x - y) % pitch_px) < 0.35 * pitch_px * strength**2
    return np.where(is_wire[..., None], np.uint8(rng.integers(20, 160)), image)


def add_cracks(image, strength, rng):
    """Simulate a window that has shattered around one point."""
    result = image.copy()
    centre = rng.uniform(0.3, 0.7, 2) * image.shape[1::-1]
    for angle in rng.uniform(0, 2 * np.pi, round(160 * strength**2)):
        steps = 25 * np.array([np.cos(angle), np.sin(angle)]) + rng.normal(0, 7, (16, 2))
        cv2.polylines(
            result, [(centre + steps.cumsum(axis=0)).astype(np.int32)], False, (225, 230, 235), 1, cv2.LINE_AA
        )
    return result


def add_zoom_blur(image, strength, rng):
    height, width = image.shape[:2]
    total = np.zeros(image.shape, np.float32)
    for scale in 1 + 0.12 * strength**2 * np.linspace(-1, 1, 5):
        matrix = cv2.getRotationMatrix2D((width / 2, height / 2), 0, scale)
        total += cv2.warpAffine(image, matrix, (width, height), borderMode=cv2.BORDER_REPLICATE)
    return (total / 5).astype(np.uint8)


def misalign_channels(image, strength, rng):
    shift_px = round(30 * strength**2)
    return np.dstack([np.roll(image[..., channel], (channel - 1) * shift_px, 1) for channel in range(3)])


def apply_dithering(image, strength, rng):
    """Simulate a link with few levels and ordered dithering."""
    pattern = np.array([[0, 8, 2, 10], [12, 4, 14, 6], [3, 11, 1, 9], [15, 7, 13, 5]], np.float32) / 16
    thresholds = np.tile(pattern, (len(image) // 4 + 1, image.shape[1] // 4 + 1))[: len(image), : image.shape[1], None]
    step = 255 / round(1 + 15 * (1 - strength) ** 2)
    return (step * np.floor(image / np.float32(step) + thresholds)).clip(0, 255).astype(np.uint8)


def repeat_rows(image, strength, rng):
    """Simulate a decoder that conceals lost slices by repeating the row above."""
    is_lost = np.repeat(rng.random(len(image) // 8 + 1) < 0.85 * strength**2, 8)[: len(image)]
    return image[np.maximum.accumulate(np.where(is_lost, 0, np.arange(len(image))))]


def add_frost(image, strength, rng):
    """Simulate ice crystals that scatter the light."""
    height, width = image.shape[:2]
    x_shift, y_shift = 7 * strength**2 * rng.standard_normal((2, height, width), np.float32)
    y, x = np.indices((height, width), np.float32)
    scattered = cv2.remap(image, x + x_shift, y + y_shift, cv2.INTER_NEAREST, None, cv2.BORDER_REFLECT)
    return cv2.addWeighted(scattered, 1 - 0.4 * strength, np.full_like(image, 225), 0.4 * strength, 0)


def add_smear(image, strength, rng):
    """Simulate a crushed insect: a translucent yellow ellipse, behind which the scene is blurred."""
    height, width = image.shape[:2]
    mask = np.zeros((height, width), np.float32)
    centre = (rng.uniform(0.2, 0.8, 2) * (width, height)).tolist()
    cv2.ellipse(mask, (centre, (0.9 * strength * width, 0.45 * strength * width), rng.uniform(0, 180)), 1, -1)
    mask = cv2.blur(mask, (15, 15))
    layer = cv2.addWeighted(cv2.blur(image, (25, 25)), 0.6, np.full_like(image, (170, 150, 70)), 0.4, 0)
    return cv2.blendLinear(layer, image, mask, 1 - mask)


HELD_OUT_FAULTS = {
    "mesh": add_mesh,
    "cracks": add_cracks,
    "zoom_blur": add_zoom_blur,
    "misaligned_channels": misalign_channels,
    "dithering": apply_dithering,
    "repeated_rows": repeat_rows,
    "frost": add_frost,
    "smear": add_smear,
}
