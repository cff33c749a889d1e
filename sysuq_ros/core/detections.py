"""The output of a detector for one image."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sysuq_ros.core.arrays import FloatArray, IntArray
from sysuq_ros.core.boxes import MIN_CLASS_SCORE, NO_ID, PIXEL_DECIMALS, Boxes
from sysuq_ros.core.model_pipeline import ModelPipeline


@dataclass(frozen=True)
class Detections:
    """One frame's boxes, in descending order of raw score."""

    boxes: FloatArray  # left, top, right, bottom, in image pixels
    scores: FloatArray
    labels: IntArray
    class_scores: NDArray[Any] | None  # one column per class; None if the model outputs only the top class
    classes: tuple[str, ...] | None = None  # the names that `labels` index
    model_sha256: str | None = None
    unmapped_scores: FloatArray | None = None  # the model's scores, if a score map produced `scores`
    pipeline: ModelPipeline | None = None  # the preprocessing and decoding of an ONNX model
    vertex_offsets: FloatArray | None = None  # of rotated boxes, as in `Boxes`

    @property
    def raw_scores(self) -> FloatArray:
        return self.scores if self.unmapped_scores is None else self.unmapped_scores

    def as_boxes(self, classes: tuple[str, ...] | None) -> Boxes:
        """Return the valid boxes as frame 0, with raw scores and the rounding that bags and nodes apply.

        `classes` defaults to those of the detections. Without either, each class is named by its index.
        """
        class_scores = None
        class_count = int(self.labels.max(initial=0)) + 1
        if self.class_scores is not None and self.class_scores.shape[1] > 1:
            class_scores = self.class_scores.astype(np.float64)
            class_count = self.class_scores.shape[1]
            class_scores[class_scores < MIN_CLASS_SCORE] = 0
            class_scores[np.arange(len(self.scores)), self.labels] = self.raw_scores
        frame = np.zeros(len(self.scores), np.int64)
        class_names = classes or self.classes
        if class_names is None:
            class_names = tuple(map(str, range(class_count)))
        boxes = Boxes(
            frame,
            self.boxes.round(PIXEL_DECIMALS),
            self.raw_scores,
            self.labels,
            frame + NO_ID,
            class_names,
            class_scores,
            self.vertex_offsets,
        )
        valid_mask = boxes.get_valid_mask()
        return boxes if valid_mask.all() else boxes[valid_mask]
