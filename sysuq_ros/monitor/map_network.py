"""From an image to the health map: the backbone, a projection of its activations, and an ensemble of small heads.

A head is a perceptron with two hidden layers that is applied to every cell. It sees the cell, the mean of its
neighbourhood, its position and the mean of the frame. The field names are keys of a calibration.

BLAS runs on one thread here. Its idle threads spin-wait after each product, which would triple the CPU time.
"""

from base64 import b64decode, b64encode
from collections.abc import Sequence
from functools import cache, cached_property
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveInt, model_validator
from scipy.special import expit

from sysuq_ros.core.arrays import RgbImage
from sysuq_ros.core.errors import InputError, summarize_error
from sysuq_ros.core.numerics import limit_blas_threads
from sysuq_ros.core.settings import Settings
from sysuq_ros.monitor.backbone import Backbone, hash_settings
from sysuq_ros.monitor.image_features import CellValues, Float32Array
from sysuq_ros.monitor.reading import MAX_LEVEL

# The projected activations have unit variance, and are stored in 8 bits.
ZERO_LEVEL = 128
LEVELS_PER_UNIT = 20
NEIGHBOURHOOD_SIDE = 5  # in cells
POSITION_COUNT = 2

# A head's outputs for a cell: the probability that an object there is retained; the similarity of its activations to
# the clean image's; the retention of the whole frame; and the odds that the clean image has an object there.
RETENTION_OUTPUT, SIMILARITY_OUTPUT, FRAME_OUTPUT, OBJECT_OUTPUT = range(OUTPUT_COUNT := 4)
MAX_OBJECT_ODDS = 5.0  # otherwise the objects that are still visible would outweigh those that may be hidden
MAP_QUANTILES = (0.02, 0.1, 0.3, 0.5, 0.9)
_OUTPUT_NAMES = ("map retention", "map similarity", "map frame retention")
MAP_FEATURES = (
    *(f"{name} at {quantile:.0%}" for name in _OUTPUT_NAMES[:2] for quantile in MAP_QUANTILES),
    *(f"mean {name}" for name in _OUTPUT_NAMES),
    *(f"{name} at objects" for name in _OUTPUT_NAMES),
)


class Matrix(Settings):
    shape: tuple[PositiveInt, PositiveInt]
    values: str  # little-endian float32 in base64, in row-major order

    @model_validator(mode="after")
    def _validate_values(self) -> "Matrix":
        if len(b64decode(self.values)) != 4 * prod(self.shape) or not np.isfinite(self.to_array()).all():
            raise ValueError(f"the matrix does not hold {self.shape} finite values: run `sysuq calibrate` again")
        return self

    @classmethod
    def from_array(cls, array: NDArray[Any]) -> "Matrix":
        return cls(shape=array.shape, values=b64encode(array.astype("<f4").tobytes()).decode())

    def to_array(self) -> Float32Array:
        return np.frombuffer(b64decode(self.values), "<f4").reshape(self.shape)


class Projection(Settings):
    """Maps the backbone's activations in a cell to levels around ZERO_LEVEL."""

    weights: Matrix
    offsets: Matrix


class HeadWeights(NamedTuple):
    cell: Float32Array  # into the first hidden layer, as are the next two
    frame: Float32Array
    first_bias: Float32Array
    hidden: Float32Array  # into the second, as are the next two
    context: Float32Array  # from the frame's mean of the first
    second_bias: Float32Array
    output: Float32Array
    output_bias: Float32Array


class HeadActivations(NamedTuple):
    first: Float32Array
    context: Float32Array
    second: Float32Array
    logits: Float32Array


class MapModel(Settings):
    backbone: Backbone
    projection: Projection
    heads: tuple[tuple[Matrix, ...], ...] = Field(min_length=1)  # each in the order of HeadWeights

    @model_validator(mode="after")
    def _validate_shapes(self) -> "MapModel":
        channel_count = self.projection.weights.shape[1]
        for head in self.heads:
            shapes = [matrix.shape for matrix in head]
            if (
                self.projection.offsets.shape != (1, channel_count)
                or len(shapes) != len(HeadWeights._fields)
                or shapes != list_head_shapes(channel_count, *shapes[HeadWeights._fields.index("hidden")])
            ):
                raise ValueError("the shapes of its weights do not match: run `sysuq calibrate` again")
        return self


class CellEncoder:
    """A CellNetwork that gives the input of the heads."""

    def __init__(self, backbone: Backbone, projection: Projection) -> None:
        self.backbone = backbone
        self.projection = projection
        self._weights = projection.weights.to_array()
        self._offsets = projection.offsets.to_array()

    @cached_property
    def sha256(self) -> str:
        return hash_settings(self.backbone, self.projection)

    @limit_blas_threads()
    def __call__(self, image: RgbImage) -> CellValues:
        activations = self.backbone.compute_activations(image)
        levels = activations.reshape(-1, activations.shape[2]) @ self._weights + self._offsets
        cells: CellValues = np.rint(levels).clip(0, MAX_LEVEL).astype(np.uint8)
        return cells.reshape(*activations.shape[:2], -1)


class MapNetwork:
    """A CellNetwork that gives the OUTPUT_COUNT probabilities of each cell, as levels."""

    def __init__(self, model: MapModel) -> None:
        self._model = model
        self._encoder = CellEncoder(model.backbone, model.projection)
        self._heads = [HeadWeights(*(matrix.to_array() for matrix in head)) for head in model.heads]

    @cached_property
    def sha256(self) -> str:
        return hash_settings(self._model)

    @limit_blas_threads()
    def __call__(self, image: RgbImage) -> CellValues:
        return np.asarray(predict_cells(self._heads, self._encoder(image)[None])[0])

    def validate(self) -> None:
        """Raise InputError unless the stored graph runs, and its outputs fit the weights."""
        try:
            self(np.zeros((2, 2, 3), np.uint8))
        except Exception as error:  # ONNX Runtime's exceptions have no common base class
            raise InputError(
                f"the calibration's backbone does not run ({summarize_error(error)}): run `sysuq calibrate` again"
            ) from None


def list_head_shapes(channel_count: int, first_width: int, second_width: int) -> list[tuple[int, int]]:
    """Return the shape of each of HeadWeights."""
    return [
        *((rows, first_width) for rows in (2 * channel_count + POSITION_COUNT, channel_count, 1)),
        *((rows, second_width) for rows in (first_width, first_width, 1)),
        *((rows, OUTPUT_COUNT) for rows in (second_width, 1)),
    ]


def predict_cells(heads: Sequence[HeadWeights], cells: CellValues) -> CellValues:
    """Return the mean output of `heads` as levels. `cells` is frames x rows x columns x channels."""
    cell_inputs, frame_inputs = build_head_inputs((cells - np.float32(ZERO_LEVEL)) / np.float32(LEVELS_PER_UNIT))
    logits = sum(run_head(head, cell_inputs, frame_inputs).logits for head in heads) / np.float32(len(heads))
    levels: CellValues = np.rint(MAX_LEVEL * expit(logits)).astype(np.uint8)
    return levels.reshape(*cells.shape[:3], OUTPUT_COUNT)


def build_head_inputs(values: Float32Array) -> tuple[Float32Array, Float32Array]:
    """Return frames x cells x inputs, and frames x inputs, for `values` of frames x rows x columns x channels."""
    frame_count, row_count, column_count, channel_count = values.shape
    blurred = _get_blur_matrix(row_count) @ values.reshape(frame_count, row_count, -1)
    blurred = _get_blur_matrix(column_count) @ blurred.reshape(values.shape)
    positions = np.broadcast_to(_get_positions(row_count, column_count), (*values.shape[:3], POSITION_COUNT))
    cell_inputs = np.concatenate((values, blurred, positions), axis=3).reshape(
        frame_count, row_count * column_count, -1
    )
    return cell_inputs, cell_inputs[..., :channel_count].mean(axis=1)


def run_head(
    head: HeadWeights, cell_inputs: Float32Array, frame_inputs: Float32Array, context_count: int | None = None
) -> HeadActivations:
    """Run `head` on any cells of each frame. The first `context_count` stand for the whole frame; by default, all."""
    first = _apply_layer(cell_inputs, head.cell, frame_inputs @ head.frame + head.first_bias)
    np.maximum(first, 0, out=first)
    context_cells = first[:, :context_count]
    context: Any = context_cells.sum(axis=1) / max(context_cells.shape[1], 1)
    second = _apply_layer(first, head.hidden, context @ head.context + head.second_bias)
    np.maximum(second, 0, out=second)
    return HeadActivations(first, context, second, _apply_layer(second, head.output, head.output_bias))


def compute_map_features(outputs: CellValues) -> Float32Array:
    """Return the MAP_FEATURES of each frame of `outputs`, which is frames x rows x columns x OUTPUT_COUNT."""
    levels = outputs.reshape(len(outputs), prod(outputs.shape[1:3]), OUTPUT_COUNT).astype(np.float32)
    estimates = levels[..., :OBJECT_OUTPUT] / np.float32(MAX_LEVEL)
    odds = (levels[..., OBJECT_OUTPUT, None] + 0.5) / (MAX_LEVEL + 0.5 - levels[..., OBJECT_OUTPUT, None])
    odds = odds.clip(max=MAX_OBJECT_ODDS)
    ranks = [int(quantile * levels.shape[1]) for quantile in MAP_QUANTILES]
    quantiles = [np.sort(estimates[..., output])[:, ranks] for output in (RETENTION_OUTPUT, SIMILARITY_OUTPUT)]
    return np.hstack((*quantiles, estimates.mean(axis=1), (estimates * odds).sum(axis=1) / odds.sum(axis=1)))


def _apply_layer(inputs: Float32Array, weights: Float32Array, frame_terms: Float32Array) -> Float32Array:
    outputs = (inputs.reshape(-1, len(weights)) @ weights).reshape(*inputs.shape[:2], -1)
    outputs += frame_terms[:, None]
    return outputs


@cache
def _get_blur_matrix(length: int) -> Float32Array:
    is_near = np.abs(np.subtract.outer(np.arange(length), np.arange(length))) <= NEIGHBOURHOOD_SIDE // 2
    return np.asarray(is_near / is_near.sum(axis=1, keepdims=True), np.float32)


@cache
def _get_positions(row_count: int, column_count: int) -> Float32Array:
    """Return each cell's height and its distance from the middle column, from -2 to 2. Training mirrors the scenes."""
    rows, columns = np.indices((row_count, column_count)) + 0.5
    return np.dstack((4 * rows / row_count - 2, 8 * np.abs(columns / column_count - 0.5) - 2)).astype(np.float32)
