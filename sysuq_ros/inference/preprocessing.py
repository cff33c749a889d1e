"""Convert an image to a model's input tensor, and convert boxes from that input back to image pixels."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from sysuq_ros.core.arrays import FloatArray, RgbImage
from sysuq_ros.core.box_scaling import ImageSize
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.jit import jit
from sysuq_ros.core.model_pipeline import ChannelValues, Preprocessing

PADDING_GREY_LEVEL = 114
# The fields of `Preprocessing` for each value of the `normalization` setting.
NORMALIZATIONS: dict[str, dict[str, Any]] = {
    "0-1": {"full_scale": 1.0, "mean": (0.0, 0.0, 0.0), "std": (1.0, 1.0, 1.0)},
    "0-255": {"full_scale": 255.0, "mean": (0.0, 0.0, 0.0), "std": (1.0, 1.0, 1.0)},
    "imagenet": {"full_scale": 1.0, "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)},
    "inception": {"full_scale": 1.0, "mean": (0.5, 0.5, 0.5), "std": (0.5, 0.5, 0.5)},
}


@dataclass(frozen=True)
class ImageGeometry:
    """The size and position of an image inside a model's input. Each pair is (x, y), in pixels."""

    image_size: ImageSize
    input_size: ImageSize
    resized_size: ImageSize
    offset: tuple[int, int]  # negative where the image is cropped
    box_scale: tuple[float, float]  # image pixels per input pixel

    def to_image_pixels(self, corners: FloatArray) -> FloatArray:
        """Convert `corners` from input pixels to image pixels, clipped to the image."""
        # `* 2` repeats an (x, y) tuple for both corners.
        return np.minimum(np.maximum((corners - self.offset * 2) * (self.box_scale * 2), 0), self.image_size * 2)


def validate_image(image: RgbImage) -> None:
    if image.ndim != 3 or image.shape[2] != 3 or image.dtype != np.uint8 or image.size == 0:
        raise InputError(f"image has dtype {image.dtype} and shape {image.shape}: pass height x width x 3 uint8 RGB")


def compute_geometry(preprocessing: Preprocessing, image: RgbImage) -> ImageGeometry:
    """Validate `image`, and return its position in the input tensor."""
    validate_image(image)
    height, width = image.shape[:2]
    mode = preprocessing.resize_mode
    if mode == "center_square":
        width = height = min(width, height)
    multiple = preprocessing.size_multiple
    input_size = preprocessing.input_size or (width + -width % multiple, height + -height % multiple)
    resized_size = input_size
    offset = (0, 0)
    if mode == "shortest_side":
        input_size = resized_size = _fit_shortest_side(width, height, *input_size)
    elif mode == "center_crop":
        resized_size = _compute_size_before_crop(width, height, input_size, preprocessing.crop_fraction)
        offset = (-round((resized_size[0] - input_size[0]) / 2), -round((resized_size[1] - input_size[1]) / 2))
    elif mode not in ("stretch", "center_square"):
        scale = min(input_size[0] / width, input_size[1] / height) if preprocessing.input_size else 1.0
        to_pixels = int if preprocessing.truncates_size else round
        resized_size = (max(to_pixels(width * scale), 1), max(to_pixels(height * scale), 1))
        padding = (input_size[0] - resized_size[0], input_size[1] - resized_size[1])
        if mode == "minimal_letterbox":
            padding = (padding[0] % multiple, padding[1] % multiple)
            input_size = (resized_size[0] + padding[0], resized_size[1] + padding[1])
        if mode != "pad_bottom_right":
            offset = (padding[0] // 2, padding[1] // 2)
        if preprocessing.uniform_box_scale:
            return ImageGeometry((width, height), input_size, resized_size, offset, (1 / scale, 1 / scale))
    box_scale = (width / resized_size[0], height / resized_size[1])
    return ImageGeometry((width, height), input_size, resized_size, offset, box_scale)


def make_tensor(preprocessing: Preprocessing, image: RgbImage, geometry: ImageGeometry) -> NDArray[np.float32]:
    """Return the input tensor, of shape 1 x 3 x height x width."""
    pixels: NDArray[Any] = image
    if preprocessing.resize_mode == "center_square":
        side = geometry.image_size[0]
        top, left = ((length - side) // 2 for length in image.shape[:2])
        pixels = pixels[top : top + side, left : left + side]
    if geometry.resized_size != geometry.image_size:
        pixels = _resize_image(pixels, geometry.resized_size, preprocessing)
    left, top = geometry.offset
    width, height = geometry.input_size
    if preprocessing.resize_mode == "center_crop":
        pixels = pixels[-top : height - top, -left : width - left]
        left = top = 0
    rows = np.ascontiguousarray(pixels).reshape(len(pixels), -1)
    rows.flags.writeable = False  # like a message's buffer, so that numba compiles one specialization
    tensor = np.empty((1, 3, height, width), np.float32)
    coefficients = _compute_coefficients(preprocessing.full_scale, preprocessing.mean, preprocessing.std)
    _fill_planes(tensor[0], rows, left, top, preprocessing.bgr, coefficients)
    return tensor


def _fit_shortest_side(width: int, height: int, max_long_side: int, max_short_side: int) -> ImageSize:
    """Return the largest size within both limits. The shorter side is rounded and the longer truncated, as in DETR."""
    short_side, long_side = sorted((width, height))
    target: float = max_short_side
    if long_side / short_side * max_short_side > max_long_side:
        target = max_long_side * short_side / long_side
    if round(target) == short_side:
        return width, height
    short_side, long_side = max(round(target), 1), int(target * long_side / short_side)
    return (short_side, long_side) if width < height else (long_side, short_side)


def _compute_size_before_crop(width: int, height: int, crop_size: ImageSize, crop_fraction: float) -> ImageSize:
    """Return the size from which `crop_size` is cropped. As in torchvision, only a square keeps the aspect ratio."""
    min_width, min_height = (round(side / crop_fraction) for side in crop_size)
    if min_width != min_height:
        return min_width, min_height
    if width <= height:
        return min_width, int(min_width * height / width)
    return int(min_height * width / height), min_height


def _resize_image(image: RgbImage, size: ImageSize, preprocessing: Preprocessing) -> NDArray[Any]:
    if not preprocessing.antialias:
        pixels: NDArray[Any] = image.astype(np.float32) if preprocessing.float_resize else image
        return cv2.resize(pixels, size, interpolation=cv2.INTER_LINEAR)
    from PIL import Image  # slow to import, and most layouts do not need it

    return np.asarray(Image.fromarray(image).resize(size, Image.Resampling.BILINEAR))


@lru_cache(maxsize=8)
def _compute_coefficients(full_scale: float, means: ChannelValues, stds: ChannelValues) -> NDArray[np.float32]:
    """Return the gain and shift of each channel: input = pixel * gain - shift."""
    return np.array([(full_scale / 255 / std, mean / std) for mean, std in zip(means, stds, strict=True)], np.float32)


@jit
def _fill_planes(
    planes: NDArray[np.float32], rows: NDArray[Any], left: int, top: int, bgr: bool, coefficients: NDArray[np.float32]
) -> None:
    """Pad, deinterleave and normalize in one pass, because the network evicts the CPU cache between frames."""
    width = rows.shape[1] // 3
    for y in range(planes.shape[1]):
        is_image_row = 0 <= y - top < len(rows)
        for channel in range(3):
            line = planes[channel, y]
            gain = coefficients[channel, 0]
            shift = coefficients[channel, 1]
            if not is_image_row or width < len(line):
                line[:] = np.float32(PADDING_GREY_LEVEL) * gain - shift
            if is_image_row:
                source = rows[y - top, 2 - channel if bgr else channel :]
                target = line[left:]
                for x in range(np.uint64(width)):
                    target[x] = np.float32(source[np.uint64(3) * x]) * gain - shift
