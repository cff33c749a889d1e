"""Conversion of boxes from a network's input pixels, or from normalized coordinates, to image pixels."""

import re
from dataclasses import replace
from math import isfinite
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field, PositiveInt

from sysuq_ros.core.boxes import Boxes
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.option_help import OPTION_HELP
from sysuq_ros.core.settings import Settings, to_lower_case

ImageSize = tuple[int, int]  # width and height
NORMALIZED_SIZE = (1, 1)
MAX_NORMALIZED_COORDINATE = 2  # a box may extend past the image border
ASPECT_RATIO_TOLERANCE = 0.01


def _split_size(value: Any) -> Any:
    return re.split(r"\s*[xX\N{MULTIPLICATION SIGN},]\s*", value.strip()) if isinstance(value, str) else value


ImageSizeSetting = Annotated[tuple[PositiveInt, PositiveInt], BeforeValidator(_split_size)]
ResizeMode = Annotated[Literal["stretch", "letterbox", "corner", "crop"], BeforeValidator(to_lower_case)]


class BoxScalingSettings(Settings):
    detections_size: ImageSizeSetting | None = Field(None, description=OPTION_HELP["detections_size"])
    detections_fit: ResizeMode | None = Field(None, description=OPTION_HELP["detections_fit"])
    image_size: ImageSizeSetting | None = Field(None, description=OPTION_HELP["image_size"])


def scale_to_image(boxes: Boxes, source_size: ImageSize, resize_mode: str | None, image_sizes: Any) -> Boxes:
    """Convert `boxes` from `source_size` to image pixels. `image_sizes` holds one size, or one size per box."""
    target_sizes = np.asarray(image_sizes, np.float64).reshape(-1, 2)
    scale = source_size / target_sizes
    if (
        resize_mode is None
        and source_size != NORMALIZED_SIZE
        and not np.allclose(scale[:, 0], scale[:, 1], rtol=ASPECT_RATIO_TOLERANCE)
    ):
        raise InputError(
            f"the aspect ratio of {source_size[0]} x {source_size[1]} differs from the image's: "
            "set `detections_fit=` to stretch, letterbox, corner or crop"
        )
    if resize_mode in ("letterbox", "corner", "crop"):
        scale = (np.max if resize_mode == "crop" else np.min)(scale, axis=1, keepdims=True).repeat(2, axis=1)
    offset = (source_size - scale * target_sizes) / 2 * (resize_mode != "corner")
    return replace(boxes, corners=(boxes.corners - np.tile(offset, 2)) / np.tile(scale, 2))


def has_normalized_coordinates(boxes: Boxes) -> bool:
    """Return whether all `boxes` lie within the first two pixels, which real pixel coordinates never do."""
    max_coordinate = np.abs(boxes.corners).max() if len(boxes) else 0.0
    if not isfinite(max_coordinate):
        return has_normalized_coordinates(boxes[boxes.get_finite_mask()])
    return bool(0 < max_coordinate <= MAX_NORMALIZED_COORDINATE and (boxes.corners % 1).any())
