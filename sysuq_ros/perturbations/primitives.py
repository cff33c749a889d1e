"""Random image operations that train the health model on more than named faults, and random variations of a scene.

The seed draws an operation's form, and the amount, from 0 to 1, sets its strength. They are not for sweeps, because
two seeds give unrelated faults.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import cv2
import numpy as np
from numpy.random import Generator

from sysuq_ros.core.arrays import RgbImage
from sysuq_ros.perturbations.lens import blend_layers
from sysuq_ros.perturbations.perturbation_type import (
    REFERENCE_WIDTH_PX,
    TRIAL_LEVEL_COUNT,
    UNSPECIFIC_SYMPTOM,
    PerturbationType,
    Pixels,
    Seed,
)
from sysuq_ros.perturbations.registry import BUILTIN_PERTURBATIONS

MAX_ZOOM = 1.7
LOCAL_PERTURBATION_NAMES = ("gaussian_noise", "contrast", "defocus", "motion_blur", "exposure", "low_resolution")
LEVELS = np.arange(256) / 255

_Primitive = Callable[[RgbImage, float, Generator], Pixels]


def apply_scene_variation(image: RgbImage, amount: float, seed: Seed) -> Pixels:
    """Mirror, zoom and re-expose `image`, into another scene that a healthy camera could give."""
    rng = np.random.default_rng(seed[0])
    height, width = image.shape[:2]
    varied: Any = image
    if rng.random() < 0.6:
        crop_height, crop_width = np.maximum(np.array([height, width]) / MAX_ZOOM ** rng.random(), 1).astype(int)
        top, left = rng.integers((height - crop_height + 1, width - crop_width + 1))
        crop = image[top : top + crop_height, left : left + crop_width]
        varied = cv2.resize(crop, (width, height), interpolation=cv2.INTER_CUBIC)
    if rng.random() < 0.5:
        varied = cv2.flip(varied, 1)
    if rng.random() < 0.75:
        saturation = rng.uniform(0.5, 1.4)
        varied = cv2.transform(varied, saturation * np.eye(3) + (1 - saturation) / 3)
        gains = 2 ** (rng.uniform(-0.55, 0.3) + rng.normal(0, 0.07, 3))
        varied = _apply_curves(varied, gains * LEVELS[:, None] ** (1.4 ** rng.uniform(-1, 1)))
    return np.asarray(varied)


def _apply_sparse_filter(image: RgbImage, amount: float, rng: Generator) -> Pixels:
    """Add shifted copies, which gives ghosts and streaks, or ringing with negative weights."""
    tap_count = int(rng.integers(2, 7))
    reach_px = amount * image.shape[1] / 25 * 4 ** -rng.random(2)
    weights = rng.dirichlet(np.full(tap_count, 4.0))
    if rng.random() < 0.25:
        weights, reach_px = -5 * amount * weights, reach_px / 3
        weights[0] += 1 - weights.sum()
    offsets = rng.normal(0, 1, (tap_count, 2)) * reach_px
    offsets[0] = 0
    total: Any = np.zeros(image.shape, np.float32)
    for weight, offset in zip(weights.tolist(), np.rint(offsets).astype(int).tolist(), strict=True):
        total = cv2.addWeighted(total, 1, np.roll(image, offset, (0, 1)), weight, 0, dtype=cv2.CV_32F)
    return np.asarray(cv2.add(total, 0.0, dtype=cv2.CV_8U))


def _apply_warp(image: RgbImage, amount: float, rng: Generator) -> Pixels:
    height, width = image.shape[:2]
    deviations_px = amount * width / 50 * rng.permutation([1, rng.random()])
    shape, interpolation = _draw_field_form(image, rng)
    x_shift, y_shift = (
        cv2.resize(deviation * rng.standard_normal(shape, np.float32), (width, height), interpolation=interpolation)
        for deviation in deviations_px.tolist()
    )
    columns, rows = np.arange(width, dtype=np.float32), np.arange(height, dtype=np.float32)[:, None]
    return cv2.remap(image, x_shift + columns, y_shift + rows, cv2.INTER_LINEAR, None, cv2.BORDER_REFLECT)


def _apply_tone_curve(image: RgbImage, amount: float, rng: Generator) -> Pixels:
    """Map the levels through steps, or through a random curve that need not rise."""
    if rng.random() < 0.25:
        step_count = 2 + 30 * (1 - amount) ** 3
        return _apply_curves(image, (np.floor(step_count * LEVELS[:, None]) + rng.random()) / step_count)
    knots = np.linspace(0, 1, rng.integers(2, 7))
    curves = [np.interp(LEVELS, knots, rng.uniform(-0.3, 1.3, len(knots))) for _ in range(rng.choice([1, 3]))]
    return _apply_curves(image, amount * np.column_stack(curves) + (1 - amount) * LEVELS[:, None])


def _apply_colour_matrix(image: RgbImage, amount: float, rng: Generator) -> Pixels:
    change = rng.normal(0, 0.6, (3, 3)) if rng.random() < 0.5 else np.diag(rng.uniform(-1.2, 1.5, 3))
    return cv2.transform(image, np.column_stack((np.eye(3) + amount * change, amount * rng.normal(0, 30, 3))))


def _apply_gain_field(image: RgbImage, amount: float, rng: Generator) -> Pixels:
    gain = cv2.exp(2 * amount * (_generate_field(image, rng) - rng.uniform(-0.2, 1)))
    return cv2.multiply(image, cv2.merge([gain] * 3), dtype=cv2.CV_8U)


def _apply_additive_field(image: RgbImage, amount: float, rng: Generator) -> Pixels:
    gains = 100 * amount**1.5 * (rng.normal(0, 1, 3) if rng.random() < 0.5 else np.ones(3))
    field = _generate_field(image, rng)
    return cv2.add(image, cv2.merge([gain * field for gain in gains.tolist()]), dtype=cv2.CV_8U)


def _apply_overlay(image: RgbImage, amount: float, rng: Generator) -> Pixels:
    """Cover part of the image with one colour, through a mask of any grain from single pixels to half the image."""
    colour = rng.uniform(-40, 295) + rng.choice([8, 70]) * rng.normal(0, 1, 3)
    layer = np.repeat(np.full_like(image[:1], colour.clip(0, 255)), len(image), axis=0)
    opacity = min(rng.uniform(0.5, 1.6), 1)
    return blend_layers(image, layer, opacity * _apply_threshold(_generate_field(image, rng), 0.85 * amount**1.5, rng))


def _apply_veil(image: RgbImage, amount: float, rng: Generator) -> Pixels:
    """Blend a blurred copy towards one colour, with an opacity that varies slowly."""
    height, width = image.shape[:2]
    reduction = 1 + 6 * amount * rng.random() ** 2 * width / REFERENCE_WIDTH_PX
    reduced_size = max(round(width / reduction), 1), max(round(height / reduction), 1)
    blurred: Any = cv2.resize(cv2.resize(image, reduced_size, interpolation=cv2.INTER_AREA), (width, height))
    colour = rng.uniform(60, 250) + rng.normal(0, 8, 3)
    layer = np.repeat(np.full_like(image[:1], colour.clip(0, 255)), height, axis=0)
    return blend_layers(blurred, layer, 1 - 30 ** (-amount * np.exp(rng.normal(0, 0.4, rng.integers(1, 5, 2)))))


def _apply_locally(image: RgbImage, amount: float, rng: Generator) -> Pixels:
    """Apply a named perturbation or an opaque layer to one or a few regions."""
    if rng.random() < 0.35:
        colour = rng.uniform(-20, 260) + rng.normal(0, 20, 3)
        texture = colour + rng.uniform(0, 15) * rng.normal(0, 1, (*rng.integers(1, 30, 2), 1))
        layer = cv2.resize(texture.clip(0, 255).astype(np.uint8), image.shape[1::-1])
    else:
        perturbation_type = BUILTIN_PERTURBATIONS[rng.choice(LOCAL_PERTURBATION_NAMES)]
        amounts = perturbation_type.scale_trial_amounts(image.shape[1])
        level = rng.integers(TRIAL_LEVEL_COUNT // 2, len(amounts))
        layer = perturbation_type.apply(image, amounts[level], (int(rng.integers(2**31)), 0))
    interpolation = cv2.INTER_NEAREST if rng.random() < 0.3 else cv2.INTER_CUBIC
    samples = rng.standard_normal(rng.integers(2, 9, 2), np.float32)
    field = cv2.resize(samples, image.shape[1::-1], interpolation=interpolation)
    return blend_layers(image, layer, _apply_threshold(field, 0.7 * amount, rng))


def _apply_curves(image: RgbImage, curves: Pixels) -> Pixels:
    """Apply `curves`, which has a row for each level, and one column or one for each channel."""
    table = np.broadcast_to(255 * curves.clip(0, 1), (256, 3)).round().astype(np.uint8)
    return cv2.LUT(image, np.ascontiguousarray(table).reshape(256, 1, 3))


def _draw_field_form(image: RgbImage, rng: Generator) -> tuple[tuple[int, int], int]:
    """Return the shape of a field's samples, and their interpolation. Half of the fields are stripes or streaks."""
    exponents = rng.random(2) if rng.random() < 0.5 else np.full(2, rng.random())
    row_count, column_count = np.ceil(2 * (np.array(image.shape[:2]) / 4) ** exponents).astype(int).tolist()
    return (row_count, column_count), cv2.INTER_NEAREST if rng.random() < 0.3 else cv2.INTER_CUBIC


def _generate_field(image: RgbImage, rng: Generator) -> Pixels:
    """Return a noise field of the size of `image`, with a standard deviation of about 1."""
    shape, interpolation = _draw_field_form(image, rng)
    return cv2.resize(rng.standard_normal(shape, np.float32), image.shape[1::-1], interpolation=interpolation)


def _apply_threshold(field: Pixels, fraction: float, rng: Generator) -> Pixels:
    """Return opacities that exceed 0.5 on about `fraction` of `field`, with edges of a random softness."""
    threshold = float(np.quantile(field[::5, ::7], fraction))
    return np.clip(0.5 + (threshold - field) * 30 ** rng.uniform(0.2, 1), 0, 1)


def _apply_with_generator(apply: _Primitive, image: RgbImage, amount: float, seed: Seed) -> Pixels:
    return apply(image, amount, np.random.default_rng(seed[0]))


def _define_primitive(name: str, apply: _Primitive) -> PerturbationType:
    return replace(
        SCENE_VARIATION,
        name=f"random {name}",
        apply=partial(_apply_with_generator, apply),
        trial_amounts=np.linspace(0.08, 1, TRIAL_LEVEL_COUNT).round(3).tolist(),
    )


SCENE_VARIATION = PerturbationType(
    "scene variation",
    apply_scene_variation,
    unit="strength",
    limits=(0, 1),
    neutral=0,
    sweep_range=(0, 1),
    severities=(),
    trial_amounts=(1,),
    symptoms=(UNSPECIFIC_SYMPTOM,),
)
_OVERLAY = _define_primitive("overlay", _apply_overlay)
_LOCAL_FAULT = _define_primitive("local fault", _apply_locally)
# A type that is listed twice is drawn twice as often.
PRIMITIVES = (
    _define_primitive("filter", _apply_sparse_filter),
    _define_primitive("warp", _apply_warp),
    _define_primitive("tone curve", _apply_tone_curve),
    _define_primitive("colour matrix", _apply_colour_matrix),
    _define_primitive("gain field", _apply_gain_field),
    _define_primitive("additive field", _apply_additive_field),
    _define_primitive("veil", _apply_veil),
    *(_OVERLAY, _OVERLAY, _LOCAL_FAULT, _LOCAL_FAULT),
    # A camera that is mounted wrongly. The named rotation has few large angles, and only one direction.
    replace(
        BUILTIN_PERTURBATIONS["rotation"],
        name="random orientation",
        trial_amounts=(180, 180, 180, 165, -165, 135, -135, 90, -90, -90, -60, -30, -10),
    ),
)
