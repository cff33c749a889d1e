"""The monitor's result for one frame."""

import re
from base64 import b64decode, b64encode
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sysuq_ros.core.errors import InputError

# Rows x columns of equal cells that cover the image. Each value is a multiple of 1 / MAX_LEVEL, as on its topic.
HealthMap = NDArray[np.float32]
MAX_LEVEL = 255


@dataclass(slots=True)
class Reading:
    frame: int  # index, from 0
    labels: list[int]  # the prediction set, most probable first; for a detector, that of its top detection
    set_size: float | None  # for a detector, the mean over its detections; None if the calibration had no labels
    mean_set_size: float | None  # over the window
    evidence: float  # of drift, which raises an alarm at 1; it is 1 whenever `out_of_calibration` is true
    out_of_calibration: bool = False  # true during an alarm, and during the warm-up
    cause: str | None = None  # why `out_of_calibration` is true
    onset: int | None = None  # the estimated index of the fault's first frame
    health: float | None = None  # from 0 to 1, and 0 during the warm-up; None without a health model or an image
    signal: str | None = None  # the key in `Monitor.levels` of the value that raised the alarm
    warming_up: bool = False  # `out_of_calibration` is true only because of the warm-up
    # For each cell, the probability that an object there is still found. None without a map model or an image.
    health_map: HealthMap | None = field(default=None, compare=False, repr=False)
    image_size: tuple[int, int] | None = None  # the width and height of the image that `health_map` covers

    @property
    def is_alarm(self) -> bool:
        return self.out_of_calibration and not self.warming_up


class ReadingLimits(NamedTuple):
    """The alarm limits of a reading's values, for a display."""

    set_size: float = inf  # of `mean_set_size`
    health: float | None = None
    health_map: float | None = None  # a cell under it is blind; None if the calibration has no map


def quantise_health_map(health_map: HealthMap) -> NDArray[np.uint8]:
    levels: NDArray[np.uint8] = np.rint(health_map * MAX_LEVEL).astype(np.uint8)
    return levels


def restore_health_map(levels: NDArray[np.uint8]) -> HealthMap:
    """Return the map with `levels`. It is read-only, because consecutive readings share it."""
    health_map = levels.astype(np.float32) / np.float32(MAX_LEVEL)
    health_map.flags.writeable = False
    return health_map


def encode_health_map(health_map: HealthMap) -> str:
    """Return "ROWSxCOLUMNS:" and the levels in base64, in row-major order."""
    row_count, column_count = health_map.shape
    return f"{row_count}x{column_count}:{b64encode(quantise_health_map(health_map).tobytes()).decode()}"


def decode_health_map(text: str) -> HealthMap:
    match = re.fullmatch(r"([1-9]\d{0,3})x([1-9]\d{0,3}):([A-Za-z0-9+/]*={0,2})", text)
    if match and len(match[3]) % 4 == 0:
        shape = int(match[1]), int(match[2])
        levels = np.frombuffer(b64decode(match[3]), np.uint8)
        if len(levels) == shape[0] * shape[1]:
            return restore_health_map(levels.reshape(shape))
    raise InputError(f"health_map is {text!r:.40}, not ROWSxCOLUMNS:BASE64: check the program that publishes it")
