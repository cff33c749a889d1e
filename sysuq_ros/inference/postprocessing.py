"""Decode the outputs of each detector family into candidate boxes.

A decoder raises ValueError or IndexError for outputs that do not have its layout.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from sysuq_ros.core.arrays import FloatArray
from sysuq_ros.core.box_scaling import MAX_NORMALIZED_COORDINATE, ImageSize
from sysuq_ros.core.boxes import convert_to_corners
from sysuq_ros.core.numerics import softmax

Array = NDArray[Any]
MIN_QUERY_COUNT = 10  # with this many DETR queries, most are background in any image
PROBABILITY_TOLERANCE = 1e-4
CONFIDENT_SCORE = 0.5
YOLO_STRIDES = (8, 16, 32)
P6_STRIDES = (*YOLO_STRIDES, 64)
MAX_END_TO_END_ROW_COUNT = 1000  # exports keep 300 by default
MAX_MULTI_LABEL_CANDIDATES = 30_000  # before NMS, as in Ultralytics
MAX_YOLOX_LOG_SIZE = 20  # a larger value is a size in pixels, not its logarithm
# The mean centre is about 0.5 as an offset from a grid cell, and about half of the input's side in pixels.
MAX_YOLOX_MEAN_OFFSET = 8


class LayoutMismatchError(ValueError):
    """The outputs have the layout's shape but different semantics. The message names the fix."""


class DecoderContext(NamedTuple):
    input_size: ImageSize
    min_score: float
    multi_label: bool = False  # a row gives a candidate for each class, and not only for its best
    top_k: int | None = None  # the candidates that a multi-label DETR keeps; None means one per query
    class_count: int | None = None  # the number of class names, if the model has any


@dataclass(frozen=True)
class Candidates:
    """The boxes with at least the minimum score, in the pixels of the model's input."""

    corners: FloatArray
    scores: Array
    labels: Array
    class_scores: Array | None = None  # None if the model outputs only the top class


Decoder = Callable[[Sequence[Array], DecoderContext], Candidates]


def decode_yolov5(outputs: Sequence[Array], context: DecoderContext) -> Candidates:
    """Decode rows of centre x, centre y, width, height, objectness and class scores."""
    rows = _get_matrix(outputs[0])
    if _has_label_column(rows) and (rows[:, 5] == 0)[rows[:, 4] > 0].any():
        raise LayoutMismatchError(
            "its last column is a class index, so set `layout=` to yolo_end2end or yolo_deepstream"
        )
    if rows[:, 2].min(initial=0) < 0:
        raise LayoutMismatchError("its box sizes are logarithms, so set `layout=` to yolox")
    return _filter_by_objectness(rows[_validate_probabilities(rows[:, 4]) >= context.min_score], context)


def decode_yolov8(outputs: Sequence[Array], context: DecoderContext) -> Candidates:
    """Decode columns of centre x, centre y, width, height and class scores."""
    rows = _get_matrix(outputs[0]).T
    return _validate_pixel_units(_filter_by_class_scores(rows[:, :4], rows[:, 4:], context))


def decode_yolo_end_to_end(outputs: Sequence[Array], context: DecoderContext) -> Candidates:
    """Decode rows of left, top, right, bottom, score and label, which the graph has selected by top-k or NMS."""
    candidates = decode_labelled_rows(outputs, context)
    scores = outputs[0][0, :, 4]
    # Both selections sort by score. Without either, there is a row for each anchor, in the order of the grid.
    anchor_count = _count_anchors(context.input_size, YOLO_STRIDES)
    if len(scores) >= min(anchor_count, MAX_END_TO_END_ROW_COUNT + 1) and (scores[1:] > scores[:-1]).any():
        raise LayoutMismatchError("it has a row for each anchor, before NMS, so set `layout=` to yolo_deepstream")
    return candidates


def decode_labelled_rows(outputs: Sequence[Array], context: DecoderContext) -> Candidates:
    """Decode rows of left, top, right, bottom, score and label."""
    rows = _get_matrix(outputs[0])
    _require(rows.shape[1] == 6 and not 0 < rows[:, :4].max(initial=0) <= MAX_NORMALIZED_COORDINATE)
    return _filter_by_top_score(rows[:, :4], rows[:, 4], rows[:, 5], context)


def decode_yolox(outputs: Sequence[Array], context: DecoderContext) -> Candidates:
    """Decode YOLOv5 rows whose centre is an offset from a grid cell and whose size is a logarithm, both in strides.

    An export with `--decode_in_inference` has applied the grid already.
    """
    rows = _get_matrix(outputs[0])
    strides = P6_STRIDES if len(rows) == _count_anchors(context.input_size, P6_STRIDES) else YOLO_STRIDES
    grid = _make_yolox_grid(context.input_size, strides)
    _require(len(rows) == len(grid))
    columns = rows[:, :5].T.copy()  # each reduction would otherwise stride over the whole output
    indices = np.flatnonzero(_validate_probabilities(columns[4]) >= context.min_score)
    if columns[0].mean() > MAX_YOLOX_MEAN_OFFSET:
        return _filter_by_objectness(rows[indices], context)
    _require(columns[2:4].max() < MAX_YOLOX_LOG_SIZE)
    rows = rows[indices]
    grid = grid[indices]
    rows[:, :4] = np.hstack((rows[:, :2] + grid[:, :2], np.exp(rows[:, 2:4]))) * grid[:, 2:]
    return _filter_by_objectness(rows, context)


def decode_detr(outputs: Sequence[Array], context: DecoderContext) -> Candidates:
    """Decode softmax logits, whose last class is the background, and normalized centre boxes."""
    logits = _get_logits(outputs[0])
    if _is_majority(logits.max(axis=1) < 0) and not _is_majority(logits[:, -1] > logits[:, :-1].max(axis=1) + 1):
        raise LayoutMismatchError("it has no background class, so set `layout=` to rfdetr, rtdetr_hf or detr_sigmoid")
    centre_boxes = _scale_to_pixels(_get_matrix(outputs[1]), context.input_size)
    return _filter_by_class_scores(centre_boxes, softmax(logits)[:, :-1], context)


def decode_detr_sigmoid(outputs: Sequence[Array], context: DecoderContext) -> Candidates:
    """Decode sigmoid logits, with no background class, and normalized centre boxes."""
    return _decode_sigmoid_queries(outputs, context, None)


def decode_rfdetr(outputs: Sequence[Array], context: DecoderContext) -> Candidates:
    """Decode as `decode_detr_sigmoid`. A fine-tuned head has one more slot than classes, which is untrained."""
    has_spare_slot = context.class_count == outputs[0].shape[-1] - 1
    return _decode_sigmoid_queries(outputs, context, context.class_count if has_spare_slot else None)


def decode_labelled_boxes(outputs: Sequence[Array], context: DecoderContext) -> Candidates:
    """Decode three separate outputs: corners, scores and labels."""
    corners, scores, labels = outputs[:3]
    return _validate_pixel_units(_filter_by_top_score(corners.reshape(-1, 4), scores.ravel(), labels.ravel(), context))


def decode_rtdetr_ultralytics(outputs: Sequence[Array], context: DecoderContext) -> Candidates:
    """Decode rows of a normalized centre box and class scores."""
    rows = _get_matrix(outputs[0])
    if _has_label_column(rows) and rows[:, 5].any():
        raise LayoutMismatchError("its last column is a class index, so set `layout=` to rtdetr_end2end")
    return _filter_by_class_scores(_scale_to_pixels(rows[:, :4], context.input_size), rows[:, 4:], context)


def decode_rtdetr_end_to_end(outputs: Sequence[Array], context: DecoderContext) -> Candidates:
    """Decode rows of a normalized centre box, score and label."""
    rows = _get_matrix(outputs[0])
    _require(rows.shape[1] == 6)
    corners = convert_to_corners(_scale_to_pixels(rows[:, :4], context.input_size))
    return _filter_by_top_score(corners, rows[:, 4], rows[:, 5], context)


def _decode_sigmoid_queries(outputs: Sequence[Array], context: DecoderContext, slot_count: int | None) -> Candidates:
    logits = _get_logits(outputs[0])
    if _is_majority((logits[:, -1] > 0) & (logits.argmax(axis=1) == logits.shape[1] - 1)):
        raise LayoutMismatchError("its last class is the background, so set `layout=` to detr")
    centre_boxes = _scale_to_pixels(_get_matrix(outputs[1]), context.input_size)
    return _filter_by_class_scores(centre_boxes, expit(logits[:, :slot_count]), context, context.top_k or len(logits))


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError


def _get_matrix(output: Array) -> Array:
    """Return the first matrix of a batched output, as float32."""
    _require(output.ndim == 3)
    return np.asarray(output[0], np.float32)


def _get_logits(output: Array) -> Array:
    logits = _get_matrix(output)
    if len(logits) >= MIN_QUERY_COUNT and logits.min() >= 0 and 0 < logits.max() <= 1:
        raise LayoutMismatchError("its scores are already probabilities, so export it with logits")
    return logits


def _is_majority(query_mask: Array) -> bool:
    return len(query_mask) >= MIN_QUERY_COUNT and bool(query_mask.mean() > 0.5)


def _has_label_column(rows: Array) -> bool:
    """Return whether `rows` has six columns, of which the last holds only integers, as no sigmoid does."""
    return rows.shape[1] == 6 and len(rows) >= MIN_QUERY_COUNT and not (rows[:, 5] % 1).any()


def _validate_probabilities(values: Array) -> Array:
    _require(values.size == 0 or (values.min() >= -PROBABILITY_TOLERANCE and values.max() <= 1 + PROBABILITY_TOLERANCE))
    return values


def _validate_pixel_units(candidates: Candidates) -> Candidates:
    if len(candidates.corners) and 0 < candidates.corners.max() <= MAX_NORMALIZED_COORDINATE:
        raise LayoutMismatchError(
            "its boxes are fractions of the image, so check `layout=`, or export it with boxes in pixels"
        )
    return candidates


def _scale_to_pixels(normalized_boxes: Array, input_size: ImageSize) -> Array:
    """Scale centre boxes to `input_size`. Only most must be normalized: RF-DETR's sizes have no upper bound."""
    _require(normalized_boxes.shape[1] == 4)
    _require(2 * int((normalized_boxes > MAX_NORMALIZED_COORDINATE).any(axis=1).sum()) <= len(normalized_boxes))
    return normalized_boxes * (*input_size, *input_size)


def _filter_by_objectness(rows: Array, context: DecoderContext) -> Candidates:
    return _validate_pixel_units(_filter_by_class_scores(rows[:, :4], rows[:, 5:] * rows[:, 4:5], context))


def _filter_by_class_scores(
    centre_boxes: Array, class_scores: Array, context: DecoderContext, max_pair_count: int | None = None
) -> Candidates:
    """Keep each row's best class or, if multi-label, the best `max_pair_count` pairs of a row and a class."""
    top_scores = _validate_probabilities(class_scores.max(axis=1))
    indices = np.flatnonzero(top_scores >= context.min_score)
    class_scores = class_scores[indices]
    corners = convert_to_corners(centre_boxes[indices])
    if not context.multi_label:
        return Candidates(corners, top_scores[indices], class_scores.argmax(axis=1), class_scores)
    rows, labels = np.nonzero(class_scores >= context.min_score)
    order = np.argsort(-class_scores[rows, labels], kind="stable")[: max_pair_count or MAX_MULTI_LABEL_CANDIDATES]
    rows, labels = rows[order], labels[order]
    scores = class_scores[rows, labels]
    # A message has no label besides its best hypothesis, so a box omits the better classes, which have their own boxes.
    class_scores = class_scores[rows]
    class_scores[class_scores >= scores[:, None]] = 0
    class_scores[np.arange(len(rows)), labels] = scores
    return Candidates(corners[rows], scores, labels, class_scores)


def _filter_by_top_score(corners: Array, scores: Array, labels: Array, context: DecoderContext) -> Candidates:
    _require(corners.shape == (len(scores), 4) and not (labels % 1).any())
    keep_mask = _validate_probabilities(scores) >= context.min_score
    _require(bool((labels[keep_mask] >= 0).all()))
    confident_corners = corners[scores >= CONFIDENT_SCORE]
    # Dropping such boxes as empty would look like an empty scene.
    if 2 * (confident_corners[:, 2:] < confident_corners[:, :2]).any(axis=1).sum() > len(confident_corners):
        raise LayoutMismatchError("its boxes end before they start, so check `layout=`, or export it with corner boxes")
    return Candidates(corners[keep_mask].astype(np.float64), scores[keep_mask], labels[keep_mask])


def _count_anchors(input_size: ImageSize, strides: Sequence[int]) -> int:
    return sum((input_size[0] // stride) * (input_size[1] // stride) for stride in strides)


@lru_cache(maxsize=4)
def _make_yolox_grid(input_size: ImageSize, strides: tuple[int, ...]) -> Array:
    """Return the x index, y index and stride of every grid cell."""
    width, height = input_size
    cells = [(x, y, stride) for stride in strides for y in range(height // stride) for x in range(width // stride)]
    return np.array(cells, np.float32)
