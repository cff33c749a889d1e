"""A model's outputs for a sequence of images, and the monitor's summaries of those images, stored as columns."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import pairwise, repeat
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sysuq_ros.core.arrays import BoolArray, FloatArray, IntArray, NamedArrays, RgbImage
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.messages.cdr import NS_PER_SECOND
from sysuq_ros.monitor.clock import select_map_frames
from sysuq_ros.monitor.image_features import (
    APPEARANCE_LENGTH,
    IMAGE_STATISTICS,
    TILE_COUNT,
    CellNetwork,
    Fingerprint,
    Float32Array,
    ImageSummary,
    summarise_image,
)
from sysuq_ros.monitor.map_network import MapNetwork

if TYPE_CHECKING:
    from sysuq_ros.monitor.calibration import Calibration


Summariser = Callable[[RgbImage, int], ImageSummary | None]  # takes an image and the index of its frame


@dataclass(frozen=True, order=True)
class FeatureLevel:
    """What the engine computes for each image. Each level includes those of a lower `rank`."""

    OUTPUTS: ClassVar["FeatureLevel"]
    IMAGE_SUMMARIES: ClassVar["FeatureLevel"]
    APPEARANCE: ClassVar["FeatureLevel"]

    rank: int
    network: CellNetwork | None = field(default=None, compare=False)
    only_map_frames: bool = field(default=False, compare=False)  # the others get no appearance and no cells

    @classmethod
    def from_network(cls, network: CellNetwork, only_map_frames: bool = False) -> "FeatureLevel":
        return cls(cls.APPEARANCE.rank + 1, network, only_map_frames)

    @classmethod
    def from_calibration(cls, calibration: "Calibration | None", only_map_frames: bool = False) -> "FeatureLevel":
        """Return the level that a monitor with `calibration` needs. None means that there is no monitor.

        Set `only_map_frames` only for video in which every frame has an image.
        """
        if calibration is None:
            return cls.OUTPUTS
        if calibration.health and calibration.health.health_map:
            return cls.from_network(MapNetwork(calibration.health.health_map), only_map_frames)
        return cls.APPEARANCE if calibration.health else cls.IMAGE_SUMMARIES

    @property
    def cache_key(self) -> tuple[int, str | None, bool]:
        return self.rank, self.network.sha256 if self.network else None, self.only_map_frames

    def create_summariser(self, stamps_ns: IntArray) -> Summariser:
        """Return a thread-safe function that summarises the images of a recording with `stamps_ns`."""
        if self < self.IMAGE_SUMMARIES:
            return lambda image, frame_index: None
        map_mask = self.select_frames(stamps_ns)

        def summarise(image: RgbImage, frame_index: int) -> ImageSummary:
            if not map_mask[frame_index]:
                return summarise_image(image, with_appearance=False)
            return summarise_image(image, self >= self.APPEARANCE, self.network)

        return summarise

    def select_frames(self, stamps_ns: IntArray) -> BoolArray:
        """Return the mask of the frames that get all features of this level."""
        if not self.only_map_frames:
            return np.ones(len(stamps_ns), bool)
        return np.array(select_map_frames(((stamps_ns - stamps_ns[:1]) / NS_PER_SECOND).tolist()), bool)


FeatureLevel.OUTPUTS, FeatureLevel.IMAGE_SUMMARIES, FeatureLevel.APPEARANCE = map(FeatureLevel, range(3))


@dataclass(frozen=True)
class ImageSummaryTable:
    """The first five columns have one row per frame. A frame without an image has the resolution 0."""

    statistics: FloatArray
    fingerprint: Fingerprint
    resolution: IntArray
    has_appearance: BoolArray
    cell_shape: IntArray  # zeros for a frame without cells
    appearance: Float32Array  # a row for each frame that has one
    cells: NDArray[np.uint8]  # those of all frames, flattened

    @classmethod
    def from_summaries(cls, summaries: Sequence[ImageSummary | None]) -> "ImageSummaryTable":
        row_count = len(summaries)
        appearances = [summary.appearance for summary in summaries if summary and summary.appearance is not None]
        cells = [summary.cells.ravel() for summary in summaries if summary and summary.cells is not None]
        table = cls(
            np.zeros((row_count, len(IMAGE_STATISTICS))),
            np.zeros((row_count, TILE_COUNT), np.int32),
            np.zeros((row_count, 2), np.int64),
            np.zeros(row_count, bool),
            np.zeros((row_count, 3), np.int64),
            np.array(appearances, np.float32).reshape(-1, APPEARANCE_LENGTH),
            np.concatenate([np.zeros(0, np.uint8), *cells]),
        )
        for row, summary in enumerate(summaries):
            if summary:
                table.statistics[row] = summary.statistics
                table.fingerprint[row] = summary.fingerprint
                table.resolution[row] = summary.resolution
                table.has_appearance[row] = summary.appearance is not None
                table.cell_shape[row] = 0 if summary.cells is None else summary.cells.shape
        return table

    @classmethod
    def concatenate(cls, tables: Sequence["ImageSummaryTable"]) -> "ImageSummaryTable":
        return cls(*(np.concatenate([getattr(table, column.name) for table in tables]) for column in fields(cls)))

    def __iter__(self) -> Iterator[ImageSummary | None]:
        appearances = iter(self.appearance)
        cell_offsets = pairwise(np.append(0, self.cell_shape.prod(axis=1).cumsum()).tolist())
        for row, ((width, height), (start, end)) in enumerate(zip(self.resolution.tolist(), cell_offsets, strict=True)):
            if not width:
                yield None
                continue
            appearance = next(appearances) if self.has_appearance[row] else None
            cells = self.cells[start:end].reshape(self.cell_shape[row]) if end > start else None
            yield ImageSummary(self.statistics[row], self.fingerprint[row], (width, height), appearance, cells)


class SparseClassScores(NamedTuple):
    """The nonzero class scores, in box order. A dense row of 80 classes would take ten times the memory of its box."""

    entry_counts: IntArray  # per box
    columns: IntArray
    values: FloatArray

    @classmethod
    def from_dense(cls, matrix: FloatArray) -> "SparseClassScores":
        rows, columns = np.nonzero(matrix)
        return cls(np.bincount(rows, minlength=len(matrix)), columns, matrix[rows, columns])

    def select_boxes(self, box_mask: BoolArray) -> "SparseClassScores":
        entry_mask = np.repeat(box_mask, self.entry_counts)
        return SparseClassScores(self.entry_counts[box_mask], self.columns[entry_mask], self.values[entry_mask])

    def to_dense(self, class_count: int) -> FloatArray:
        matrix = np.zeros((len(self.entry_counts), class_count))
        matrix[np.repeat(np.arange(len(matrix)), self.entry_counts), self.columns] = self.values
        return matrix


@dataclass(frozen=True)
class ModelOutputs:
    """A detector's `boxes` or a classifier's `probabilities` for `image_count` images."""

    image_count: int
    boxes: Boxes = field(default_factory=lambda: Boxes.from_columns([], []))  # `frame` is the image index
    probabilities: FloatArray | None = None
    image_summaries: ImageSummaryTable | None = None
    class_scores: SparseClassScores | None = None  # of `boxes`; see `with_class_scores`

    @classmethod
    def from_boxes(cls, image_count: int, boxes: Boxes, image_summaries: ImageSummaryTable | None) -> "ModelOutputs":
        class_scores = None if boxes.class_scores is None else SparseClassScores.from_dense(boxes.class_scores)
        return cls(image_count, replace(boxes, class_scores=None), None, image_summaries, class_scores)

    @classmethod
    def concatenate(cls, parts: Sequence["ModelOutputs"]) -> "ModelOutputs":
        image_counts = [part.image_count for part in parts]
        probabilities = [part.probabilities for part in parts if part.probabilities is not None]
        summaries = [part.image_summaries for part in parts if part.image_summaries]
        class_scores = [part.class_scores for part in parts if part.class_scores]
        return cls(
            sum(image_counts),
            Boxes.concatenate([part.boxes for part in parts], image_counts),
            np.concatenate(probabilities) if probabilities else None,
            ImageSummaryTable.concatenate(summaries) if summaries else None,
            SparseClassScores(*map(np.concatenate, zip(*class_scores, strict=True))) if class_scores else None,
        )

    def with_class_scores(self) -> "ModelOutputs":
        """Return a copy whose `boxes` hold the class scores as a dense matrix, as the monitor needs them."""
        if self.class_scores is None:
            return self
        matrix = self.class_scores.to_dense(len(self.boxes.classes))
        return replace(self, boxes=replace(self.boxes, class_scores=matrix), class_scores=None)

    def apply_min_score(self, min_score: float) -> "ModelOutputs":
        """Drop the boxes below `min_score`, as the detector's comparison in single precision would."""
        keep_mask = self.boxes.score >= min(min_score, float(np.float32(min_score)))
        if keep_mask.all():
            return self
        class_scores = self.class_scores and self.class_scores.select_boxes(keep_mask)
        return replace(self, boxes=self.boxes[keep_mask], class_scores=class_scores)

    def iter_frames(self) -> Iterator[FloatArray | Boxes]:
        """Yield the probabilities or the boxes of each image."""
        if self.probabilities is not None:
            return iter(self.probabilities)
        return (
            self.boxes[start:end] for start, end in pairwise(self.boxes.get_frame_offsets(self.image_count).tolist())
        )

    def iter_image_summaries(self) -> Iterator[ImageSummary | None]:
        return iter(self.image_summaries) if self.image_summaries else repeat(None, self.image_count)

    def split_top_scores(self) -> list[FloatArray]:
        """Return the scores of the boxes, as one array per image."""
        return np.split(self.boxes.score, self.boxes.get_frame_offsets(self.image_count)[1:])[:-1]

    def to_arrays(self) -> NamedArrays:
        arrays = {"image_count": np.array(self.image_count), **self.boxes.to_arrays()}
        if self.probabilities is not None:
            arrays["probabilities"] = self.probabilities
        if self.class_scores:
            arrays |= self.class_scores._asdict()
        if self.image_summaries:
            arrays |= vars(self.image_summaries)
        return arrays

    @classmethod
    def from_arrays(cls, arrays: NamedArrays) -> "ModelOutputs":
        summaries = None
        if "resolution" in arrays:
            summaries = ImageSummaryTable(*(arrays[column.name] for column in fields(ImageSummaryTable)))
        class_scores = None
        if "entry_counts" in arrays:
            class_scores = SparseClassScores(*(arrays[name] for name in SparseClassScores._fields))
        boxes = Boxes.from_arrays(arrays)
        return cls(int(arrays["image_count"]), boxes, arrays.get("probabilities"), summaries, class_scores)
