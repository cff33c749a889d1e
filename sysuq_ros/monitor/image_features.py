"""Everything that the monitor keeps of an image: drift statistics, a fingerprint, and the appearance for health.

The *appearance* describes light, colour and detail by scale, which a fault changes more than the scene does. It is the
values of GLOBAL_FEATURES, followed by one value per tile for each of TILE_MAPS. The names are stored in calibrations,
so they cannot change.
"""

from math import log, sqrt
from typing import Any, NamedTuple, Protocol

import cv2
import numpy as np
from numpy.typing import NDArray

from sysuq_ros.core.arrays import FloatArray, IntArray, RgbImage
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.jit import jit
from sysuq_ros.monitor.drift_statistics import Statistic

Float32Array = NDArray[np.float32]
Fingerprint = NDArray[np.int32]  # a checksum for each tile, which is negative if the tile is uniform
CellValues = NDArray[np.uint8]  # rows x columns x channels, for the cells of the health map

TILE_COLUMN_COUNT = 8
TILE_ROW_COUNT = 6
TILE_COUNT = TILE_COLUMN_COUNT * TILE_ROW_COUNT
TILE_SIZE_PX = 32  # in the resized image
SAMPLED_BLOCK_COUNT = 8192  # of 2 x 2 pixels, at full resolution
CHECKSUM_MASK = 0x3FFFFFFF
SCALE_COUNT = 5  # scale 0 is the full resolution, scale 1 the resized image, and each further one halves the last
# In grey levels. Less than a noise floor is quantisation, which must not look like a change on a log scale.
STATISTIC_NOISE_FLOOR = 0.25
DETAIL_NOISE_FLOOR = 0.1
MIN_TEXTURE = 0.15  # a tile with less detail is textureless
GREY_QUANTILES = (0.01, 0.1, 0.25, 0.5, 0.75, 0.9, 0.99)
SEAM_QUANTILES = (0.8, 0.93, 0.98)
TILE_RANKS = (1, 7, 16, 24, 36, 46)  # among the 48 tiles, in ascending order

# The rows of the tables that have a column per tile. Both kinds start with the three Haar wavelet details.
HORIZONTAL, VERTICAL, DIAGONAL = range(3)
MAX_EDGE = 3  # in each scale's table
# In the table of sums at full resolution, where a block's level and details are signed sums of its 12 values.
BLOCK_COUNT, LEVEL, SQUARED_LEVEL, COLOUR_NOISE, FLAT_BLOCK_COUNT, CHECKSUM = range(3, 9)

IMAGE_STATISTICS = (
    Statistic("colour noise", "image", falling_weight=0.0, rising_weight=0.3),
    Statistic("fine detail", "image", falling_weight=0.1, rising_weight=0.3),
    Statistic("brightness", "image", falling_weight=0.1, rising_weight=0.1),
    Statistic("contrast", "image", falling_weight=0.1, rising_weight=0.0),
)
# Each of these per-tile maps gives its values at TILE_RANKS.
RANKED_MAPS = (
    *(f"detail at scale {scale}" for scale in range(SCALE_COUNT)),
    *(f"sharpest edge at scale {scale}" for scale in (1, 2, 3)),
    "detail at scale 0 over 2",
    "detail at scale 1 over 3",
    "sharpest edge over detail",
    "flat blocks",
)
GLOBAL_FEATURES = (
    *(f"{name}, rank {rank}" for name in RANKED_MAPS for rank in TILE_RANKS),
    *(
        f"step in detail from scale {scale}, rank {rank}"
        for scale in range(SCALE_COUNT - 1)
        for rank in TILE_RANKS[1::2]
    ),
    *(
        f"{name} at scale {scale}"
        for scale in range(SCALE_COUNT)
        for name in ("range of detail", "direction", "diagonals")
    ),
    *(f"bare tiles at scale {scale}" for scale in (1, 2)),
    *("colour noise", "colour noise over diagonals"),
    *(f"grey level at {quantile:.0%}" for quantile in GREY_QUANTILES),
    *("black share", "dark share", "white share", "commonest grey's share", "full grey range", "inner grey range"),
    *("redness", "blueness", "spread of redness", "spread of blueness", "colour detail"),
    *(f"seam between rows at {quantile:.0%}" for quantile in SEAM_QUANTILES),
)
TILE_MAPS = ("brightness", "detail at scale 0", "detail at scale 1", "detail at scale 3", "colour noise")
APPEARANCE_LENGTH = len(GLOBAL_FEATURES) + len(TILE_MAPS) * TILE_COUNT


class ImageSummary(NamedTuple):
    statistics: FloatArray  # the logarithms of IMAGE_STATISTICS
    fingerprint: Fingerprint
    resolution: tuple[int, int]  # width and height
    appearance: Float32Array | None
    cells: CellValues | None = None


class CellNetwork(Protocol):
    """Computes values for each cell of an image. It is thread-safe and picklable."""

    @property
    def sha256(self) -> str: ...

    def __call__(self, image: RgbImage) -> CellValues: ...


def summarise_image(image: RgbImage, with_appearance: bool, network: CellNetwork | None = None) -> ImageSummary:
    """Return the features of an 8-bit RGB or grey `image`. Only health needs the appearance, and the `network`."""
    pixels = np.ascontiguousarray(image)
    has_image_shape = pixels.ndim >= 2 and pixels.shape[2:] in ((), (1,), (3,)) and min(pixels.shape[:2]) >= 2
    if pixels.dtype != np.uint8 or not has_image_shape:
        raise InputError(f"got a {pixels.dtype} image of shape {pixels.shape}: give uint8, RGB or grey")
    height, width = pixels.shape[:2]
    pixels = pixels.reshape(height, width, -1)
    pixels.flags.writeable = False  # like a message's pixels, so that one compiled signature serves both
    sums = _sum_tiles(pixels)
    statistics, fingerprint = _summarise_sums(sums)
    appearance = _extract_appearance(pixels, sums) if with_appearance else None
    return ImageSummary(statistics, fingerprint, (width, height), appearance, network(pixels) if network else None)


@jit
def sort_short_array(values: NDArray[Any]) -> FloatArray:
    """Sort by counting ranks. It has no branch to predict, and compiles seconds faster than NumPy's sort."""
    sorted_values = np.empty(len(values))
    for index in range(len(values)):
        rank = 0
        for other in range(len(values)):
            rank += (values[other] < values[index]) | ((values[other] == values[index]) & (other < index))
        sorted_values[rank] = values[index]
    return sorted_values


@jit
def _sum_tiles(image: RgbImage) -> IntArray:
    """Return the table of sums, from one pass over a sample of blocks. `image` has one channel or three."""
    height, width, channel_count = image.shape
    stride = int(sqrt(height * width / SAMPLED_BLOCK_COUNT)) | 1  # odd, to avoid aliasing with a Bayer or JPEG grid
    green_channel = channel_count // 2
    blue_channel = channel_count - 1
    sums = np.zeros((CHECKSUM + 1, TILE_COUNT), np.int64)
    for y in range(0, height - 1, stride):
        first_tile = y * TILE_ROW_COUNT // height * TILE_COLUMN_COUNT
        for x in range(0, width - 1, stride):
            red = green = blue = level = horizontal = vertical = 0
            for dy, dx, sign in ((0, 0, 1), (0, 1, -1), (1, 0, -1), (1, 1, 1)):
                r = np.int64(image[y + dy, x + dx, 0])
                g = np.int64(image[y + dy, x + dx, green_channel])
                b = np.int64(image[y + dy, x + dx, blue_channel])
                red += sign * int(r)
                green += sign * int(g)
                blue += sign * int(b)
                grey = int(r + g + b)
                level += grey
                horizontal += grey * (1 - 2 * dx)
                vertical += grey * (1 - 2 * dy)
            tile = first_tile + x * TILE_COLUMN_COUNT // width
            sums[BLOCK_COUNT, tile] += 1
            sums[LEVEL, tile] += level
            sums[SQUARED_LEVEL, tile] += level * level
            sums[HORIZONTAL, tile] += abs(horizontal)
            sums[VERTICAL, tile] += abs(vertical)
            sums[DIAGONAL, tile] += abs(red + green + blue)
            # A scene's diagonal detail is similar in all channels, and sensor noise is not.
            sums[COLOUR_NOISE, tile] += abs(red - green) + abs(blue - green)
            sums[FLAT_BLOCK_COUNT, tile] += (horizontal == 0) & (vertical == 0)
            sums[CHECKSUM, tile] = (sums[CHECKSUM, tile] * 1021 + level) & CHECKSUM_MASK
    return sums


@jit
def _summarise_sums(sums: IntArray) -> tuple[FloatArray, Fingerprint]:
    block_count = sums[BLOCK_COUNT].sum()
    mean = sums[LEVEL].sum() / block_count
    variance = max(sums[SQUARED_LEVEL].sum() / block_count - mean * mean, 0.0)
    statistics = np.empty(4)
    statistics[0] = log(STATISTIC_NOISE_FLOOR + sums[COLOUR_NOISE].sum() / block_count / 4)
    statistics[1] = log(STATISTIC_NOISE_FLOOR + sums[DIAGONAL].sum() / block_count / 6)
    statistics[2] = log(STATISTIC_NOISE_FLOOR + mean / 12)
    statistics[3] = log(STATISTIC_NOISE_FLOOR + sqrt(variance) / 12)

    fingerprint = np.empty(TILE_COUNT, np.int32)
    for tile in range(TILE_COUNT):
        is_uniform = sums[SQUARED_LEVEL, tile] * sums[BLOCK_COUNT, tile] == sums[LEVEL, tile] ** 2
        fingerprint[tile] = -1 - sums[CHECKSUM, tile] if is_uniform else sums[CHECKSUM, tile]
    return statistics, fingerprint


def _extract_appearance(image: RgbImage, sums: IntArray) -> Float32Array:
    # Bilinear sampling without averaging, as in a detector's preprocessing, which preserves the noise that it gets.
    size = (TILE_COLUMN_COUNT * TILE_SIZE_PX, TILE_ROW_COUNT * TILE_SIZE_PX)
    resized: Any = cv2.resize(image, size, interpolation=cv2.INTER_LINEAR)
    if resized.ndim == 2:
        resized = cv2.cvtColor(resized, cv2.COLOR_GRAY2RGB)
    grey: Any = cv2.cvtColor(resized, cv2.COLOR_RGB2GRAY)
    return _compute_appearance(resized, grey, grey.astype(np.float32), sums)


@jit
def _compute_appearance(resized: RgbImage, grey: RgbImage, level: Float32Array, sums: IntArray) -> Float32Array:
    details = np.zeros((SCALE_COUNT, MAX_EDGE + 1, TILE_COUNT))
    colour_noise = np.empty(TILE_COUNT)
    flat_fractions = np.empty(TILE_COUNT)
    for tile in range(TILE_COUNT):
        block_count = max(sums[BLOCK_COUNT, tile], 1)
        for direction in (HORIZONTAL, VERTICAL, DIAGONAL):
            details[0, direction, tile] = sums[direction, tile] / block_count / 12
        colour_noise[tile] = sums[COLOUR_NOISE, tile] / block_count / 4
        flat_fractions[tile] = sums[FLAT_BLOCK_COUNT, tile] / block_count
    for scale in range(1, SCALE_COUNT):
        level = _downsample_haar(level, details[scale])
    maps = _compute_ranked_maps(details, flat_fractions)

    features = _compute_detail_features(maps, details)
    features.append(log(DETAIL_NOISE_FLOOR + colour_noise.mean()))
    features.append(features[-1] - log(DETAIL_NOISE_FLOOR + details[0, DIAGONAL].mean()))
    _append_grey_features(grey, features)
    _append_colour_features(resized, features)
    _append_seam_features(grey, features)
    for tile in range(TILE_COUNT):  # `level` now has 2 x 2 pixels per tile
        top = 2 * (tile // TILE_COLUMN_COUNT)
        left = 2 * (tile % TILE_COLUMN_COUNT)
        features.append(log(8 + level[top : top + 2, left : left + 2].mean()))  # the offset damps noise near black
    for scale in (0, 1, 3):
        for tile in range(TILE_COUNT):
            features.append(maps[scale, tile])
    for tile in range(TILE_COUNT):
        features.append(log(DETAIL_NOISE_FLOOR + colour_noise[tile]))
    return np.array(features, np.float32)


@jit
def _downsample_haar(level: Float32Array, details: FloatArray) -> Float32Array:
    """Return the next level of a Haar pyramid. Fill `details` with each tile's mean details and its maximum edge."""
    height = level.shape[0] // 2
    width = level.shape[1] // 2
    tile_size = height // TILE_ROW_COUNT
    quarter = np.float32(0.25)
    next_level = np.empty((height, width), np.float32)
    for tile_row in range(TILE_ROW_COUNT):
        columns = np.zeros((MAX_EDGE + 1, width), np.float32)  # summed by column first, which vectorises
        horizontal, vertical, diagonal = columns[HORIZONTAL], columns[VERTICAL], columns[DIAGONAL]
        max_edge = columns[MAX_EDGE]
        for y in range(tile_row * tile_size, (tile_row + 1) * tile_size):
            upper = level[2 * y]
            lower = level[2 * y + 1]
            output_row = next_level[y]
            for x in range(width):
                a = upper[2 * x]
                b = upper[2 * x + 1]
                c = lower[2 * x]
                d = lower[2 * x + 1]
                horizontal_step = abs(a - b + c - d) * quarter
                vertical_step = abs(a + b - c - d) * quarter
                output_row[x] = (a + b + c + d) * quarter
                horizontal[x] += horizontal_step
                vertical[x] += vertical_step
                diagonal[x] += abs(a - b - c + d) * quarter
                max_edge[x] = max(max_edge[x], horizontal_step + vertical_step)
        for x in range(width):
            tile = tile_row * TILE_COLUMN_COUNT + x // tile_size
            for direction in (HORIZONTAL, VERTICAL, DIAGONAL):
                details[direction, tile] += columns[direction, x] / tile_size**2
            details[MAX_EDGE, tile] = max(details[MAX_EDGE, tile], max_edge[x])
    return next_level


@jit
def _compute_ranked_maps(details: FloatArray, flat_fractions: FloatArray) -> FloatArray:
    """Return a row for each of RANKED_MAPS."""
    maps = np.empty((SCALE_COUNT + 7, TILE_COUNT))
    for tile in range(TILE_COUNT):
        for scale in range(SCALE_COUNT):
            maps[scale, tile] = log(
                DETAIL_NOISE_FLOOR + details[scale, HORIZONTAL, tile] + details[scale, VERTICAL, tile]
            )
        for scale in (1, 2, 3):
            maps[SCALE_COUNT + scale - 1, tile] = log(DETAIL_NOISE_FLOOR + details[scale, MAX_EDGE, tile])
        maps[SCALE_COUNT + 3, tile] = maps[0, tile] - maps[2, tile]
        maps[SCALE_COUNT + 4, tile] = maps[1, tile] - maps[3, tile]
        maps[SCALE_COUNT + 5, tile] = maps[SCALE_COUNT, tile] - maps[1, tile]
        maps[SCALE_COUNT + 6, tile] = flat_fractions[tile]
    return maps


@jit
def _compute_detail_features(maps: FloatArray, details: FloatArray) -> list[float]:
    sorted_maps = [sort_short_array(row) for row in maps]
    features = [row[rank] for row in sorted_maps for rank in TILE_RANKS]
    for scale in range(SCALE_COUNT - 1):
        for rank in (TILE_RANKS[1], TILE_RANKS[3], TILE_RANKS[5]):
            features.append(sorted_maps[scale + 1][rank] - sorted_maps[scale][rank])
    for scale in range(SCALE_COUNT):
        horizontal = log(DETAIL_NOISE_FLOOR + details[scale, HORIZONTAL].mean())
        vertical = log(DETAIL_NOISE_FLOOR + details[scale, VERTICAL].mean())
        features.append(sorted_maps[scale][TILE_RANKS[-1]] - sorted_maps[scale][TILE_RANKS[1]])
        features.append(horizontal - vertical)
        features.append(log(DETAIL_NOISE_FLOOR + details[scale, DIAGONAL].mean()) - (horizontal + vertical) / 2)
    for scale in (1, 2):
        textureless_count = 0
        for detail in maps[scale]:
            textureless_count += detail < log(DETAIL_NOISE_FLOOR + scale * MIN_TEXTURE)
        features.append(textureless_count / TILE_COUNT)
    return features


@jit
def _append_grey_features(grey: RgbImage, features: list[float]) -> None:
    sample = grey[::3, ::3]
    cdf = np.zeros(256)
    for y in range(sample.shape[0]):
        for x in range(sample.shape[1]):
            cdf[sample[y, x]] += 1 / sample.size
    mode_fraction = 0.0  # the largest fraction of pixels within four levels
    for level in range(1, 256):
        cdf[level] += cdf[level - 1]
        mode_fraction = max(mode_fraction, cdf[level] - (cdf[level - 4] if level >= 4 else 0))

    level = 0
    for quantile in GREY_QUANTILES:
        while cdf[level] < quantile:
            level += 1
        features.append(level / 64)
    darkest, dark, bright, brightest = features[-7], features[-6], features[-2], features[-1]
    features.append(cdf[8])
    features.append(cdf[32])
    features.append(1 - cdf[246])
    features.append(mode_fraction)
    features.append(log(1 + 64 * (brightest - darkest)))
    features.append(log(1 + 64 * (bright - dark)))


@jit
def _append_colour_features(resized: RgbImage, features: list[float]) -> None:
    sample = resized[4::8, 4::8]
    pixel_count = sample.shape[0] * sample.shape[1]
    means = np.zeros(2)
    mean_squares = np.zeros(2)
    detail = 0.0
    for axis in range(2):  # red minus green, and blue minus green
        for y in range(sample.shape[0]):
            previous_chroma = 0.0
            for x in range(sample.shape[1]):
                chroma = float(sample[y, x, 2 * axis]) - float(sample[y, x, 1])
                means[axis] += chroma / pixel_count
                mean_squares[axis] += chroma * chroma / pixel_count
                detail += abs(chroma - previous_chroma) / pixel_count if x else 0.0
                previous_chroma = chroma
    for axis in range(2):
        features.append(means[axis] / 20)
    for axis in range(2):
        features.append(log(1 + sqrt(max(mean_squares[axis] - means[axis] ** 2, 0.0))))
    features.append(log(1 + detail))


@jit
def _append_seam_features(grey: RgbImage, features: list[float]) -> None:
    """Measure seams: pairs of rows whose gradients differ, while those of the adjacent pairs agree."""
    height, width = grey.shape
    residuals = np.empty(height - 1)
    for y in range(height - 1):
        upper, lower = grey[y], grey[y + 1]
        distance = energy = np.int32(0)
        for x in range(width - 2):
            upper_gradient = np.int32(upper[x + 2]) - np.int32(upper[x])
            lower_gradient = np.int32(lower[x + 2]) - np.int32(lower[x])
            distance += (upper_gradient - lower_gradient) * (upper_gradient - lower_gradient)
            energy += upper_gradient * upper_gradient + lower_gradient * lower_gradient
        residuals[y] = distance / (energy + width)  # 0 for aligned rows, and about 1 for unrelated ones
    seams = np.empty(height - 3)
    for y in range(len(seams)):
        seams[y] = residuals[y + 1] - max(residuals[y], residuals[y + 2])
    seams = sort_short_array(seams)
    for quantile in SEAM_QUANTILES:
        features.append(seams[int(quantile * len(seams))])
