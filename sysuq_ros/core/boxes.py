"""The bounding boxes of a recording, stored as columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sysuq_ros.core.arrays import BoolArray, FloatArray, IntArray, NamedArrays

NO_CLASS = -1  # the label of a box whose source names no class; it matches any class
NO_ID = -1

MAX_BOXES_PER_FRAME = 20_000
PIXEL_DECIMALS = 6  # after this rounding, the corner and the centre-size format give identical boxes
MIN_ROTATION_RAD = 1e-6  # a smaller angle to an axis is rounding, such as that of pi / 2 in single precision
MIN_CLASS_SCORE = 0.01  # lower class scores are stored as 0, since each hypothesis takes 360 bytes in a message

# Reserved ground-truth classes, which are not detection targets.
IGNORED_CLASSES = ("ignore", "distractor")  # a matching detection is neither a true nor a false positive
NON_TARGET_CLASS = "non_target"  # a matching detection is a false positive
RESERVED_CLASSES = (*IGNORED_CLASSES, NON_TARGET_CLASS)
# An unmatched detection that lies mostly within an ignore region is neither a true nor a false positive.
# "ignore_region" applies to every class, and "ignore_region:person" to one class, like a COCO crowd.
IGNORE_REGION_CLASS = "ignore_region"


def is_ignore_region(class_name: str) -> bool:
    return class_name.partition(":")[0] == IGNORE_REGION_CLASS


def is_reserved_class(class_name: str) -> bool:
    return class_name in RESERVED_CLASSES or is_ignore_region(class_name)


@dataclass(frozen=True)
class Boxes:
    """One row per box, sorted by frame. `label` indexes `classes`. Columns are shared, so never modify them.

    The `corners` of a rotated box are its axis-aligned envelope. Its `vertex_offsets` locate its top vertex from the
    envelope's left, and its right vertex from the envelope's top, as fractions of the side. They are 0 for an unrotated
    box, and stay valid when the corners are shifted or scaled.
    """

    frame: IntArray
    corners: FloatArray  # left, top, right, bottom in pixels
    score: FloatArray
    label: IntArray
    id: IntArray
    classes: tuple[str, ...]
    class_scores: FloatArray | None = None  # one column per class, if the detector provides them
    vertex_offsets: FloatArray | None = None  # None if no box is rotated

    @classmethod
    def from_columns(
        cls,
        frame: ArrayLike,
        corners: ArrayLike,
        score: ArrayLike = 1.0,
        label: ArrayLike = NO_CLASS,
        id: ArrayLike = NO_ID,
        classes: Sequence[str] = (),
        class_scores: FloatArray | None = None,
        vertex_offsets: FloatArray | None = None,
    ) -> "Boxes":
        """Build boxes from rows in any frame order. A scalar is broadcast to its column."""
        frame = np.asarray(frame, np.int64)
        order = slice(None) if _is_sorted(frame) else np.argsort(frame, kind="stable")

        def make_column(values: ArrayLike, dtype: type) -> Any:
            return np.array(np.broadcast_to(np.asarray(values, dtype), np.shape(frame))[order])

        corners = np.asarray(corners, np.float64).reshape(-1, 4)
        return cls(
            make_column(frame, np.int64),
            np.require(corners, requirements=["C", "W"]) if isinstance(order, slice) else corners.take(order, axis=0),
            make_column(score, np.float64),
            make_column(label, np.int64),
            make_column(id, np.int64),
            tuple(classes),
            None if class_scores is None else class_scores[order],
            None if vertex_offsets is None else vertex_offsets[order],
        )

    @classmethod
    def concatenate(cls, parts: Sequence["Boxes"], frame_counts: Sequence[int]) -> "Boxes":
        """Append `parts` in time, shifting each part's frames by the `frame_counts` before it.

        Each part's classes must be a prefix of the longest class list.
        """
        offsets = np.cumsum([0, *frame_counts[:-1]])
        frame = np.concatenate([part.frame + offset for part, offset in zip(parts, offsets, strict=True)])
        corners, score, label, id = (
            np.concatenate([getattr(part, name) for part in parts]) for name in ("corners", "score", "label", "id")
        )
        classes = max((part.classes for part in parts), key=len)
        class_scores = None
        if any(part.class_scores is not None for part in parts):
            class_scores = np.concatenate([part.get_class_scores(classes) for part in parts])
        vertex_offsets = None
        if any(part.vertex_offsets is not None for part in parts):
            vertex_offsets = np.concatenate([part.get_vertex_offsets() for part in parts])
        return cls(frame, corners, score, label, id, classes, class_scores, vertex_offsets)

    @classmethod
    def from_arrays(cls, arrays: NamedArrays) -> "Boxes":
        """Restore boxes from the result of `to_arrays`."""
        frame, corners, score, label, id = (arrays[name] for name in ("frame", "corners", "score", "label", "id"))
        classes = tuple(arrays["classes"].tolist())
        return cls(frame, corners, score, label, id, classes, arrays.get("class_scores"), arrays.get("vertex_offsets"))

    def to_arrays(self) -> NamedArrays:
        return {name: np.asarray(value) for name, value in vars(self).items() if value is not None}

    def __len__(self) -> int:
        return len(self.frame)

    def __getitem__(self, rows: BoolArray | IntArray | slice) -> "Boxes":
        if isinstance(rows, np.ndarray) and rows.dtype == bool:
            if len(rows) == len(self) and rows.all():
                return self
            rows = np.flatnonzero(rows)  # otherwise each column would scan the mask again
            if len(rows) > len(self) / 3 and rows[-1] - rows[0] == len(rows) - 1:
                rows = slice(rows[0], rows[-1] + 1)  # a long contiguous range needs no copy
        corners = self.corners[rows] if isinstance(rows, slice) else self.corners.take(rows, axis=0)
        columns = (self.frame[rows], corners, self.score[rows], self.label[rows], self.id[rows])
        class_scores = None if self.class_scores is None else self.class_scores[rows]
        vertex_offsets = None if self.vertex_offsets is None else self.vertex_offsets[rows]
        return Boxes(*columns, self.classes, class_scores, vertex_offsets)

    def get_frame_offsets(self, frame_count: int) -> IntArray:
        """Return offsets such that the rows of frame k are offsets[k]:offsets[k + 1]."""
        return np.searchsorted(self.frame, np.arange(frame_count + 1))

    def select_frame(self, frame: int) -> "Boxes":
        return self[slice(*np.searchsorted(self.frame, (frame, frame + 1)))]

    def get_class_mask(self, class_names: Sequence[str]) -> BoolArray:
        """Return the mask of rows whose class is in `class_names`."""
        is_selected = [name in class_names for name in self.classes]
        if not any(is_selected):
            return np.zeros(len(self), bool)
        return np.array([*is_selected, False])[self.label]  # NO_CLASS indexes the last element

    def get_reserved_mask(self) -> BoolArray:
        """Return the mask of rows that are not detection targets."""
        return self.get_class_mask(list(filter(is_reserved_class, self.classes)))

    def get_ignore_region_mask(self) -> BoolArray:
        return self.get_class_mask(list(filter(is_ignore_region, self.classes)))

    def get_finite_mask(self) -> BoolArray:
        """Return the mask of rows with a finite score and finite corners."""
        is_finite: BoolArray = np.isfinite(self.corners).all(axis=1) & np.isfinite(self.score)
        return is_finite

    def get_valid_mask(self) -> BoolArray:
        """Return the mask of finite rows with a positive width and height."""
        is_valid = self.get_finite_mask() & (self.corners[:, 2:] > self.corners[:, :2]).all(axis=1)
        return is_valid if self.vertex_offsets is None else is_valid & (_compute_fill_ratios(self.vertex_offsets) > 0)

    def get_vertex_offsets(self) -> FloatArray:
        return np.zeros((len(self), 2)) if self.vertex_offsets is None else self.vertex_offsets

    def get_class_scores(self, classes: Sequence[str]) -> FloatArray:
        """Return one score column per name in `classes`, which must include `self.classes`.

        Without `class_scores`, each box scores 0 for every class except its label.
        """
        scores = self.class_scores
        if scores is None:
            scores = self.score[:, None] * (self.label[:, None] == np.arange(len(self.classes)))
        if tuple(classes[: len(self.classes)]) == self.classes:
            if len(classes) == len(self.classes):
                return scores
            return np.pad(scores, ((0, 0), (0, len(classes) - scores.shape[1])))
        reordered_scores = np.zeros((len(self), len(classes)))
        lower_names = [name.lower() for name in classes]
        reordered_scores[:, [lower_names.index(name.lower()) for name in self.classes]] = scores
        return reordered_scores

    def count_by_class(self) -> dict[str, int]:
        """Return the number of boxes of each class that occurs."""
        counts = np.bincount(self.label[self.label != NO_CLASS], minlength=len(self.classes))
        return {name: int(count) for name, count in zip(self.classes, counts, strict=True) if count}

    def compute_sizes(self) -> FloatArray:
        """Return the square root of each box's area."""
        left, top, right, bottom = self.corners.T
        areas = (right - left) * (bottom - top)
        return np.sqrt(areas if self.vertex_offsets is None else areas * _compute_fill_ratios(self.vertex_offsets))

    def remap_frames(self, frame_map: IntArray) -> "Boxes":
        """Move the boxes of frame k to frame_map[k], and drop them where that is negative."""
        boxes = self[frame_map[self.frame] >= 0]
        boxes = replace(boxes, frame=frame_map[boxes.frame])
        return boxes if _is_sorted(boxes.frame) else boxes[np.argsort(boxes.frame, kind="stable")]

    def remap_classes(self, name_map: Mapping[str, str], classes: Sequence[str]) -> "Boxes":
        """Rename each class by `name_map` and relabel by `classes`. Drop boxes whose class is not in `name_map`."""
        dropped_label = NO_CLASS - 1
        label_map = [classes.index(name_map[name]) if name in name_map else dropped_label for name in self.classes]
        label = np.array([*label_map, NO_CLASS], np.int64)[self.label]
        return replace(self, label=label, classes=tuple(classes), class_scores=None)[label != dropped_label]

    def without_corners(self) -> "Boxes":
        """Drop the corners, which take half of the memory and are not needed after matching."""
        return replace(self, corners=np.empty((len(self), 0)), vertex_offsets=None)

    def without_rotation(self) -> "Boxes":
        """Replace each rotated box with its envelope."""
        return self if self.vertex_offsets is None else replace(self, vertex_offsets=None)


def _compute_fill_ratios(vertex_offsets: FloatArray) -> FloatArray:
    """Return each box's area as a fraction of its envelope's."""
    top, right = vertex_offsets.T
    fill_ratios: FloatArray = top * right + (1 - top) * (1 - right)
    return fill_ratios


def _is_sorted(values: IntArray) -> bool:
    return bool((values[1:] >= values[:-1]).all())


def has_track_ids(truth: Boxes) -> bool:
    """Return whether any object in `truth` has an id. Ground truth without objects counts as having ids."""
    ids = truth.id[~truth.get_reserved_mask()]
    return len(ids) == 0 or bool((ids != NO_ID).any())


def convert_to_corners(centres: NDArray[Any]) -> FloatArray:
    """Convert rows of (centre x, centre y, width, height) to (left, top, right, bottom)."""
    centre = centres[:, :2].astype(np.float64)
    half_size = centres[:, 2:4] / 2
    return np.concatenate((centre - half_size, centre + half_size), axis=1)


def convert_to_centres(corners: FloatArray) -> FloatArray:
    """Convert rows of (left, top, right, bottom) to (centre x, centre y, width, height)."""
    return np.hstack(((corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]))


def rotate_boxes(centres: NDArray[Any], angles_rad: FloatArray) -> tuple[FloatArray, FloatArray | None]:
    """Return the `corners` and `vertex_offsets` of centre-size boxes, rotated clockwise on screen by `angles_rad`."""
    with np.errstate(all="ignore"):
        if not angles_rad.any():
            return convert_to_corners(centres), None
        quarter_turns, angles_rad = np.divmod(angles_rad + MIN_ROTATION_RAD, np.pi / 2)
        angles_rad = np.where(angles_rad < 2 * MIN_ROTATION_RAD, 0, angles_rad - MIN_ROTATION_RAD)
        width, height = np.where(quarter_turns % 2 == 1, centres[:, [3, 2]].T, centres[:, 2:4].T)
        cos, sin = np.cos(angles_rad), np.sin(angles_rad)
        envelope_sizes = np.column_stack((width * cos + height * sin, width * sin + height * cos))
        corners = convert_to_corners(np.hstack((centres[:, :2], envelope_sizes)))
        return corners, np.column_stack((height * sin, width * sin)) / envelope_sizes if angles_rad.any() else None


def convert_to_rotated_centres(corners: FloatArray, vertex_offsets: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the arguments of `rotate_boxes` that give these boxes. A sheared box keeps its area and its top edge."""
    centres = convert_to_centres(corners)
    envelope_width, envelope_height = centres[:, 2:].T
    edge_x, edge_y = (1 - vertex_offsets[:, 0]) * envelope_width, vertex_offsets[:, 1] * envelope_height
    width = np.hypot(edge_x, edge_y)
    height = _compute_fill_ratios(vertex_offsets) * envelope_height * (envelope_width / width)
    return np.column_stack((centres[:, :2], width, height)), np.arctan2(edge_y, edge_x)
