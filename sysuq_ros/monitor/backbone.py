"""The first stages of a detector, which a calibration stores, and their activations for each cell of an image.

The monitor runs them apart from the detector, on one CPU thread. So it needs nothing from the detector at run time.
"""

import hashlib
from base64 import b64decode
from functools import lru_cache
from typing import Any

import cv2
import numpy as np
from pydantic import PositiveInt, model_validator

from sysuq_ros.core.arrays import RgbImage
from sysuq_ros.core.settings import Settings
from sysuq_ros.monitor.image_features import Float32Array

INPUT_NAME = "sysuq/image"  # 1 x channels x height x width, in float32
PADDING_COLOUR = (114, 114, 114)
MAX_INPUT_SIDE_PX = 16_384
LOG_SEVERITY_FATAL = 4
MAX_ACTIVATION = 1e15  # an overflow in half precision must not reach the head as NaN


class Backbone(Settings):
    """Each size is a width and a height. The field names are keys of a calibration."""

    # An ONNX model in base64. For each tapped convolution, it returns the mean of each cell, and then the mean square
    # unless a cell has only one position.
    graph: str
    has_mean_square: tuple[bool, ...]  # by convolution
    colour_matrix: tuple[tuple[float, float, float, float], ...]  # by input channel: the gains of RGB, and an offset
    input_size: tuple[PositiveInt, PositiveInt]
    resized_size: tuple[PositiveInt, PositiveInt]  # of the image, at the top left of the input
    grid_size: tuple[PositiveInt, PositiveInt]  # the cells that cover the image
    antialias: bool

    @model_validator(mode="after")
    def _validate_sizes(self) -> "Backbone":
        if max(self.input_size) > MAX_INPUT_SIDE_PX or min(np.subtract(self.input_size, self.resized_size)) < 0:
            raise ValueError(f"input_size {self.input_size} does not fit resized_size: run `sysuq calibrate` again")
        return self

    def compute_activations(self, image: RgbImage) -> Float32Array:
        """Return rows x columns x features: the mean and the log variance of each channel in each cell."""
        interpolation = cv2.INTER_AREA if self.antialias else cv2.INTER_LINEAR
        pixels: Any = cv2.resize(image, self.resized_size, interpolation=interpolation)
        if pixels.ndim == 2:
            pixels = cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)
        right, bottom = np.subtract(self.input_size, self.resized_size).tolist()
        pixels = cv2.copyMakeBorder(pixels, 0, bottom, 0, right, cv2.BORDER_CONSTANT, value=PADDING_COLOUR)
        column_count, row_count = self.grid_size
        matrix = np.array(self.colour_matrix, np.float32)
        tensor = matrix[:, :3] @ np.array(cv2.split(pixels), np.float32).reshape(3, -1)
        tensor += matrix[:, 3:]
        outputs = _load_session(self.graph).run(None, {INPUT_NAME: tensor.reshape(1, -1, *pixels.shape[:2])})
        pooled = (output[0, :, :row_count, :column_count] for output in outputs)

        features = []
        for has_mean_square in self.has_mean_square:
            features.append(mean := next(pooled))
            if has_mean_square:
                mean_square = next(pooled)
                # The floor is relative, because activations have any scale. It lies above the rounding error.
                features.append(np.log(np.maximum(mean_square - mean * mean, 0) + 1e-5 * mean_square + 1e-9))
        activations: Float32Array = np.concatenate(features).clip(-MAX_ACTIVATION, MAX_ACTIVATION)
        activations[np.isnan(activations)] = MAX_ACTIVATION
        return activations.transpose(1, 2, 0)


def hash_settings(*settings: Settings) -> str:
    return hashlib.sha256("".join(part.model_dump_json() for part in settings).encode()).hexdigest()


def create_session(graph: bytes) -> Any:
    """Return an ONNX Runtime session on one CPU thread."""
    import onnxruntime  # slow to import, and most monitors of stored scores never need it

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = LOG_SEVERITY_FATAL
    return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])


@lru_cache(maxsize=4)
def _load_session(graph: str) -> Any:
    return create_session(b64decode(graph))
