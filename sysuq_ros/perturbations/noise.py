"""Sensor noise by inverse transform sampling: 16 random bits per value index a table of quantiles."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri, pdtr

from sysuq_ros.core.arrays import RgbImage
from sysuq_ros.core.jit import jit
from sysuq_ros.perturbations.perturbation_type import Seed

QUANTILE_COUNT = 1 << 16
SHOT_QUANTILE_COUNT = 1 << 12  # fewer, because shot noise needs one table per grey level
BLOCK_SIZE = 1 << 12
# How `_add_noise` reads its table. For IMPULSE_MODE, the only entry is the number of quantiles in each tail.
ADDITIVE_MODE, PER_LEVEL_MODE, IMPULSE_MODE = range(3)


def apply_gaussian_noise(image: RgbImage, amount: float, seed: Seed) -> RgbImage:
    """Add noise with the standard deviation `amount`, as a fraction of full scale."""
    return _apply_noise(image, _make_gaussian_table(amount), ADDITIVE_MODE, seed)


def apply_shot_noise(image: RgbImage, amount: float, seed: Seed) -> RgbImage:
    """Sample Poisson photon counts, with `amount` photons at full scale."""
    return _apply_noise(image, _make_shot_table(amount), PER_LEVEL_MODE, seed)


def apply_impulse_noise(image: RgbImage, amount: float, seed: Seed) -> RgbImage:
    """Set the fraction `amount` of the values to 0 or 255."""
    table = np.array([round(amount * QUANTILE_COUNT / 2)], np.uint16).view(np.int16)
    return _apply_noise(image, table, IMPULSE_MODE, seed)


def _apply_noise(image: RgbImage, table: NDArray[np.int16], mode: int, seed: Seed) -> RgbImage:
    key = np.random.default_rng(seed).integers(2**64, dtype=np.uint64)
    return _add_noise(image.ravel(), table, mode, key).reshape(image.shape)


def _make_quantile_levels(count: int) -> NDArray[np.float64]:
    return (np.arange(count) + 0.5) / count


@lru_cache(maxsize=32)
def _make_gaussian_table(std: float) -> NDArray[np.int16]:
    return np.rint(255 * std * ndtri(_make_quantile_levels(QUANTILE_COUNT))).astype(np.int16)


@lru_cache(maxsize=32)
def _make_shot_table(photon_count: float) -> NDArray[np.int16]:
    levels = np.arange(256)
    # The CDF of round(255 * Poisson(photon_count * level / 255) / photon_count), with one row per input level.
    cdf = pdtr(np.ceil((levels[:-1] + 0.5) * photon_count / 255) - 1, levels[:, None] * photon_count / 255)
    deltas = [np.searchsorted(cdf[level], _make_quantile_levels(SHOT_QUANTILE_COUNT)) - level for level in levels]
    return np.concatenate(deltas).astype(np.int16)


@jit
def _fill_random_bits(bits: NDArray[np.uint64], key: np.uint64, counter: int) -> None:
    """Fill `bits` by SplitMix64 (Steele et al., 2014), whose only state is a counter."""
    for index in range(len(bits)):
        z = key + np.uint64(counter + index) * np.uint64(0x9E3779B97F4A7C15)
        z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        bits[index] = z ^ (z >> np.uint64(31))


@jit
def _add_noise(values: NDArray[np.uint8], table: NDArray[np.int16], mode: int, key: np.uint64) -> NDArray[np.uint8]:
    result = np.empty_like(values)
    bits = np.empty(BLOCK_SIZE // 4, np.uint64)
    deltas = np.empty(BLOCK_SIZE, np.int16)
    draws = bits.view(np.uint16)
    for start in range(0, len(values), BLOCK_SIZE):
        source = values[start : start + BLOCK_SIZE]
        target = result[start : start + BLOCK_SIZE]
        _fill_random_bits(bits, key, start)
        if mode == IMPULSE_MODE:
            tail_size = np.uint16(table[0])
            for index in range(len(source)):
                deltas[index] = 255 * (np.uint16(~draws[index]) < tail_size) - 255 * (draws[index] < tail_size)
        elif mode == PER_LEVEL_MODE:
            for index in range(len(source)):
                entry = source[index] * SHOT_QUANTILE_COUNT + draws[index] % SHOT_QUANTILE_COUNT
                deltas[index] = table[np.uint32(entry)]
        else:
            for index in range(len(source)):
                deltas[index] = table[draws[index]]
        for index in range(len(source)):
            target[index] = np.minimum(np.maximum(np.int16(source[index] + deltas[index]), 0), 255)
    return result
