"""Convert one frame's boxes from the types of other libraries. Each is recognized by its members, and never imported.

The types are a tuple, supervision's `Detections`, Ultralytics' `Results`, torchvision's dict, and this package's own.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sysuq_ros.core.arrays import FloatArray, IntArray
from sysuq_ros.core.box_scaling import has_normalized_coordinates
from sysuq_ros.core.boxes import MAX_BOXES_PER_FRAME, NO_CLASS, NO_ID, Boxes, rotate_boxes
from sysuq_ros.core.detections import Detections
from sysuq_ros.core.errors import InputError, suggest_choice

MAX_CLASS_COUNT = 30_000
SCORE_TOLERANCE = 1e-4
SUPERVISION_VERTICES_KEY = "xyxyxyxy"
OTHER_TYPES = "supervision's Detections, Ultralytics' Results or torchvision's dict"


class _Columns(NamedTuple):
    corners: Any
    scores: Any
    labels: Any  # class names or indices; None means that the boxes have no class
    ids: Any = None
    classes: Sequence[str] | None = None  # the names that the indices in `labels` refer to
    class_scores: Any = None
    vertex_offsets: FloatArray | None = None


def to_array(value: Any) -> NDArray[Any]:
    """Return a copy of `value`, which may be a torch tensor on any device."""
    if hasattr(value, "detach"):
        tensor = value.detach().cpu()
        value = (tensor.double() if tensor.is_floating_point() else tensor).numpy()  # NumPy has no bfloat16
    return np.array(value)


def unwrap_batch(value: Any) -> Any:
    """Return the only item of a list, as Ultralytics and torchvision return it for one image, or else `value`."""
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def is_ultralytics_result(value: Any) -> bool:
    return hasattr(value, "orig_img") and hasattr(value, "names")


class BoxConverter:
    """Converts the frames of one source. A class keeps its label, so each result's classes extend the previous one's.

    Args:
        classes: All class names, by index. By default, a name is added when it first occurs, and an index without a
            name is its own name.
    """

    def __init__(self, classes: Sequence[str] | None = None) -> None:
        self._has_fixed_classes = bool(classes)
        self._classes = tuple(classes or ())
        self._label_by_name = {name: label for label, name in reversed(list(enumerate(self._classes)))}

    def convert_detections(self, value: Any) -> Boxes:
        """Return the scored boxes in `value` as frame 0, or raise InputError."""
        columns = _extract_columns(unwrap_batch(value), is_truth=False)
        if columns.scores is None and len(columns.corners):
            raise InputError("the detections have no scores: give each box one, from 0 to 1")
        boxes = self._build_boxes(columns._replace(ids=None))
        if not ((boxes.score >= -SCORE_TOLERANCE) & (boxes.score <= 1 + SCORE_TOLERANCE)).all():
            raise InputError(
                f"the scores range from {boxes.score.min():.3g} to {boxes.score.max():.3g}: map them to [0, 1]"
            )
        boxes.score.clip(0, 1, out=boxes.score)
        return boxes

    def convert_truth(self, value: Any) -> Boxes:
        """Return the labelled boxes in `value` as frame 0, or raise InputError."""
        return self._build_boxes(_extract_columns(unwrap_batch(value), is_truth=True)._replace(scores=None))

    def _build_boxes(self, columns: _Columns) -> Boxes:
        corners = _convert_numbers(columns.corners, "boxes")
        if corners.size and (corners.ndim != 2 or corners.shape[1] != 4):
            raise InputError(f"the boxes have the shape {corners.shape}: give rows of left, top, right and bottom")
        corners = corners.reshape(-1, 4)
        box_count = len(corners)
        if box_count > MAX_BOXES_PER_FRAME:
            raise InputError(f"there are {box_count} boxes: keep at most {MAX_BOXES_PER_FRAME} in a frame")
        if not np.isfinite(corners).all():
            raise InputError("a box is not finite: check the weights and the precision")
        if 2 * (corners[:, 2:] < corners[:, :2]).any(axis=1).sum() > box_count:
            raise InputError("the boxes end before they start: give left, top, right and bottom, not width and height")

        scores = np.ones(box_count) if columns.scores is None else _convert_numbers(columns.scores, "scores")
        ids = np.full(box_count, NO_ID) if columns.ids is None else _convert_integers(columns.ids, "track ids")
        labels = np.full(box_count, NO_CLASS) if columns.labels is None else self._convert_labels(columns)
        for name, column in (("scores", scores), ("classes", labels), ("track ids", ids)):
            if column.shape != (box_count,):
                raise InputError(f"the {name} have the shape {column.shape}: give one for each of {box_count} boxes")
        class_scores = None
        if columns.class_scores is not None and tuple(columns.classes or self._classes) == self._classes:
            class_scores = columns.class_scores if columns.class_scores.shape[1] == len(self._classes) else None
        frames = np.zeros(box_count, np.int64)
        boxes = Boxes(frames, corners, scores, labels, ids, self._classes, class_scores, columns.vertex_offsets)
        if has_normalized_coordinates(boxes):
            raise InputError("the boxes are fractions of the image: give them in its pixels")
        return boxes

    def _convert_labels(self, columns: _Columns) -> IntArray:
        values = to_array(columns.labels)
        if values.dtype.kind in "UO" and all(isinstance(value, str) for value in values.flat):
            return np.array(list(map(self._get_label, values.ravel().tolist())), np.int64).reshape(values.shape)
        indices = _convert_integers(values, "classes")
        names = columns.classes or (self._classes if self._has_fixed_classes else None)
        index_limit = len(names) if names else MAX_CLASS_COUNT
        if (is_invalid := (indices < NO_CLASS) | (indices >= index_limit)).any():
            raise InputError(
                f"the class index {indices[is_invalid][0]} is outside 0 to {index_limit - 1}: check `classes=`"
            )
        if names is not None and tuple(names) == self._classes:
            return indices
        if names is None:
            class_count = indices.max(initial=-1) + 1 if columns.class_scores is None else columns.class_scores.shape[1]
            names = list(map(str, range(class_count)))
        if self._has_fixed_classes:  # only the names that occur must be among them
            occurring_names = [names[index] for index in indices.ravel().tolist()]
            return np.where(indices == NO_CLASS, NO_CLASS, list(map(self._get_label, occurring_names))).astype(np.int64)
        return np.array([*map(self._get_label, names), NO_CLASS], np.int64)[indices]

    def _get_label(self, name: str) -> int:
        if name not in self._label_by_name:
            if self._has_fixed_classes:
                raise InputError(f"the class '{name}' is not in `classes=`: {suggest_choice(name, self._classes):.200}")
            if len(self._classes) == MAX_CLASS_COUNT:
                raise InputError(f"there are over {MAX_CLASS_COUNT} class names: remove scores and ids from them")
            self._label_by_name[name] = len(self._classes)
            self._classes += (name,)
        return self._label_by_name[name]


def _extract_columns(value: Any, is_truth: bool) -> _Columns:
    if isinstance(value, Detections):
        return _Columns(
            value.boxes, value.raw_scores, value.labels, None, value.classes, value.class_scores, value.vertex_offsets
        )
    if is_ultralytics_result(value):
        return _extract_ultralytics_columns(value)
    if hasattr(value, "xyxy") and hasattr(value, "confidence"):
        return _extract_supervision_columns(value)
    if all(hasattr(value, name) for name in ("boxes", "labels", "ids", "classes")):  # the `truth` of a frame of `read`
        return _Columns(value.boxes, None, value.labels, value.ids, value.classes)
    if isinstance(value, Mapping) and {"boxes", "labels"} <= value.keys():
        return _Columns(value["boxes"], value.get("scores"), value["labels"], value.get("ids"))
    if isinstance(value, tuple | list):
        if len(value) == 0:
            return _Columns((), (), ())
        if is_truth and len(value) in (2, 3):
            return _Columns(value[0], None, *value[1:])
        if not is_truth and len(value) == 3:
            return _Columns(*value)
    tuple_form = "(boxes, class_names) or (boxes, class_names, ids)" if is_truth else "(boxes, scores, class_names)"
    length = f" of length {len(value)}" if isinstance(value, tuple | list) else ""
    raise InputError(f"the type {type(value).__name__}{length} holds no boxes: give {tuple_form}, {OTHER_TYPES}")


def _extract_ultralytics_columns(result: Any) -> _Columns:
    classes = [str(result.names.get(index, index)) for index in range(max(result.names, default=-1) + 1)]
    if (oriented := getattr(result, "obb", None)) is not None:
        rows = _convert_numbers(oriented.xywhr, "boxes")
        corners, vertex_offsets = rotate_boxes(rows[:, :4], rows[:, 4])
        return _Columns(corners, oriented.conf, oriented.cls, oriented.id, classes, None, vertex_offsets)
    if result.boxes is None:
        raise InputError("the Ultralytics result has no boxes: use a detection model")
    return _Columns(result.boxes.xyxy, result.boxes.conf, result.boxes.cls, result.boxes.id, classes)


def _extract_supervision_columns(detections: Any) -> _Columns:
    labels = detections.data.get("class_name", detections.class_id)
    columns = _Columns(detections.xyxy, detections.confidence, labels, detections.tracker_id)
    if SUPERVISION_VERTICES_KEY not in detections.data:
        return columns
    vertices = _convert_numbers(detections.data[SUPERVISION_VERTICES_KEY], "boxes").reshape(-1, 4, 2)
    first_edges, second_edges = vertices[:, 1] - vertices[:, 0], vertices[:, 2] - vertices[:, 1]
    centre_boxes = np.column_stack((vertices.mean(axis=1), np.hypot(*first_edges.T), np.hypot(*second_edges.T)))
    corners, vertex_offsets = rotate_boxes(centre_boxes, np.arctan2(first_edges[:, 1], first_edges[:, 0]))
    return columns._replace(corners=corners, vertex_offsets=vertex_offsets)


def _convert_numbers(values: Any, name: str) -> FloatArray:
    try:
        return np.ascontiguousarray(to_array(values), np.float64)
    except (TypeError, ValueError):
        raise InputError(f"the {name} are not an array of numbers: check the order of the tuple") from None


def _convert_integers(values: Any, name: str) -> IntArray:
    numbers = _convert_numbers(values, name)
    if not (np.isfinite(numbers) & (numbers == numbers.round())).all():
        raise InputError(f"the {name} are not integers: check the order of the tuple")
    return numbers.astype(np.int64)
