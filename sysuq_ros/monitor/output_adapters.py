"""Convert one frame of a classifier's or a detector's outputs to drift statistics and a prediction set.

A classifier gives one row of probabilities. A detector gives any number of detections, each with its top score or a
score per class.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import log, nan, sqrt
from typing import Any, NamedTuple, Protocol

import numpy as np

from sysuq_ros.conformal.probabilities import (
    NOT_PROBABILITIES_MESSAGE,
    apply_temperature,
    convert_to_distributions,
    sum_distribution,
)
from sysuq_ros.conformal.sets import scan_ranked_classes
from sysuq_ros.core.arrays import FloatArray, IntArray
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.core.detections import Detections
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.jit import jit
from sysuq_ros.core.model_pipeline import ModelPipeline
from sysuq_ros.monitor.calibration import Calibration
from sysuq_ros.monitor.drift_statistics import Statistic
from sysuq_ros.monitor.health_features import CONFIDENT_SCORE
from sysuq_ros.tracking.score_calibration import MappedScores

MAX_WATCHED_CLASS_COUNT = 24  # classes whose log-probability is a statistic
CLASS_SCORES_WEIGHT = 0.7  # of all those statistics together
DETECTION_COUNT = Statistic("detection count", "scores", falling_weight=0.3, rising_weight=0.2)
DETECTION_CONFIDENCE = Statistic("detection confidence", "scores", falling_weight=0.2, rising_weight=0.1)
MEAN_SET_SIZE = Statistic("mean set size", "scores", falling_weight=0.05, rising_weight=0.15)


class FrameOutputs(NamedTuple):
    labels: list[int]  # the prediction set
    set_size: float | None
    predicted_class: int  # 0 for a detector
    top_scores: FloatArray | None  # of a detector's detections
    model_sha256: str | None = None  # if the outputs carry it, as for the next
    pipeline: ModelPipeline | None = None


class OutputAdapter(Protocol):
    statistics: list[Statistic]

    def convert(self, outputs: Any, rng: np.random.Generator, statistics: FloatArray) -> FrameOutputs:
        """Write the first elements of `statistics`. Invalid `outputs` raise InputError before any draw or write."""

    def create_example(self) -> FloatArray:
        """Return valid outputs."""


def create_output_adapter(calibration: Calibration) -> OutputAdapter:
    return ClassifierAdapter(calibration) if calibration.task == "classifier" else DetectorAdapter(calibration)


class ClassifierAdapter:
    def __init__(self, calibration: Calibration) -> None:
        self.statistics = list_classifier_statistics(calibration.watched, calibration.origin.classes)
        self._calibration = calibration
        self._valid_shapes = ((calibration.classes,), (1, calibration.classes))
        self._watched = np.array(calibration.watched, np.int64)
        self._set_parameters = calibration.sets.pack_parameters() if calibration.sets else None
        self._buffers = np.empty((2, calibration.classes), np.int64)

    def convert(self, outputs: Any, rng: np.random.Generator, statistics: FloatArray) -> FrameOutputs:
        calibration = self._calibration
        try:
            row = np.ascontiguousarray(outputs, np.float64)
        except (TypeError, ValueError):
            raise InputError("the calibration was made for a classifier: give a row of probabilities") from None
        if row.shape not in self._valid_shapes:
            raise InputError(f"got scores of shape {row.shape}: give one frame's {calibration.classes} classes")
        row = row.ravel()
        top_class = _validate_and_fill_statistics(row, self._watched, calibration.floor, statistics)
        if top_class < 0:
            raise InputError(NOT_PROBABILITIES_MESSAGE)
        if self._set_parameters is None:
            return FrameOutputs([], None, top_class, None)
        row = apply_temperature(row, calibration.temperature)
        set_size = _compute_set(row, rng.random(), self._set_parameters, self._buffers)
        return FrameOutputs(self._buffers[1, :set_size].tolist(), set_size, top_class, None)

    def create_example(self) -> FloatArray:
        return np.full(self._calibration.classes, 1 / self._calibration.classes)


class DetectorStatistics:
    """Pools one frame's detections.

    Health estimates whether objects are being lost. So with it, neither few detections nor a frame without a confident
    one counts as drift.
    """

    def __init__(self, has_sets: bool, has_health: bool) -> None:
        self._has_health = has_health
        self.statistics = [DETECTION_COUNT, DETECTION_CONFIDENCE]
        if has_health:
            self.statistics = [DETECTION_CONFIDENCE, replace(DETECTION_COUNT, falling_weight=0.0)]
        if has_sets:
            self.statistics.append(MEAN_SET_SIZE)

    def compute_values(self, top_scores: FloatArray, set_size: float | None) -> list[float]:
        has_detections = len(top_scores) > 0
        if self._has_health and not (has_detections and top_scores.max() >= CONFIDENT_SCORE):
            return [nan] * len(self.statistics)
        values = {
            DETECTION_COUNT.name: sqrt(len(top_scores)),  # the square root stabilises a count's variance
            DETECTION_CONFIDENCE.name: top_scores.sum() / len(top_scores) if has_detections else nan,
            MEAN_SET_SIZE.name: set_size if has_detections and set_size is not None else nan,
        }
        return [values[statistic.name] for statistic in self.statistics]


class DetectorAdapter:
    """Accepts what a `Detector` returns, one frame's `Boxes`, or an array of scores."""

    def __init__(self, calibration: Calibration) -> None:
        self._calibration = calibration
        self._pooling = DetectorStatistics(calibration.sets is not None, calibration.health is not None)
        self.statistics = self._pooling.statistics

    def convert(self, outputs: Any, rng: np.random.Generator, statistics: FloatArray) -> FrameOutputs:
        calibration = self._calibration
        model_sha256 = pipeline = None
        if isinstance(outputs, Detections):
            model_sha256, pipeline = outputs.model_sha256, outputs.pipeline
            outputs = outputs.raw_scores if calibration.classes == 2 else outputs.as_boxes(outputs.classes)
        if isinstance(outputs, MappedScores):
            raise InputError("the monitor takes raw scores, and these are mapped: give it the detections themselves")
        if isinstance(outputs, Boxes):
            outputs = get_detection_scores(calibration, outputs)
        rows = convert_to_distributions(outputs, calibration.classes - 1)
        top_scores = 1 - rows[:, -1]

        labels = []
        set_size = None
        if calibration.sets and len(rows):
            sets = calibration.sets(apply_temperature(rows, calibration.temperature), rng.random(len(rows)))
            top_index = top_scores.argmax()
            labels = [label for label in np.argsort(-rows[top_index]).tolist() if sets[top_index, label]]
            set_size = float(sets.sum() / len(sets))
        elif calibration.sets:
            set_size = 0.0
        statistics[: len(self.statistics)] = self._pooling.compute_values(top_scores, set_size)
        return FrameOutputs(labels, set_size, 0, top_scores, model_sha256, pipeline)

    def create_example(self) -> FloatArray:
        return np.ones((1, self._calibration.classes - 1))


def list_classifier_statistics(watched_classes: Sequence[int], class_names: Sequence[str]) -> list[Statistic]:
    weight = CLASS_SCORES_WEIGHT / max(2 * len(watched_classes), 1)
    names = dict(enumerate(class_names))
    return [
        Statistic("confidence", "scores", falling_weight=0.2, rising_weight=0.1),
        *(
            Statistic(f"score of class {label}", "scores", weight, weight, f"score of class {names.get(label, label)}")
            for label in watched_classes
        ),
    ]


def get_class_order(calibration: Calibration, class_names: Sequence[str]) -> list[int] | slice:
    """Return the index that reorders columns with `class_names` for `calibration`. Unnamed classes keep their order."""
    expected_names = [name.lower() for name in calibration.origin.classes]
    actual_names = [name.lower() for name in class_names]
    if not expected_names or not actual_names or expected_names == actual_names:
        return slice(None)
    if sorted(expected_names) != sorted(actual_names):
        unmatched_names = ", ".join(sorted(set(expected_names) ^ set(actual_names))[:8])
        raise InputError(
            f"the calibration was made for other classes (one side lacks {unmatched_names}): "
            "make it again with this model"
        )
    return [actual_names.index(name) for name in expected_names]


def get_detection_scores(calibration: Calibration, boxes: Boxes) -> FloatArray:
    """Return the scores of `boxes` in the shape and class order of `calibration`."""
    class_count = calibration.classes - 1
    if class_count == 1:
        return boxes.score
    if len(boxes) and boxes.label.min() < 0:
        raise InputError(
            "the calibration was made with class scores, and these detections have no class: make it again"
        )
    if calibration.origin.classes:
        calibration.origin.check_model("the calibration", None, boxes.classes)
        return boxes.get_class_scores(calibration.origin.classes)
    # A calibration from plain arrays has no names, so its classes match by number, or else by position.
    numeric_names = calibration.get_class_names()[:class_count]
    if set(boxes.classes) <= set(numeric_names):
        return boxes.get_class_scores(numeric_names)
    if len(boxes.classes) > class_count:
        raise InputError(
            f"the calibration was made for {class_count} classes, not {len(boxes.classes)}: "
            "make it again with this model"
        )
    return np.pad(boxes.get_class_scores(boxes.classes), ((0, 0), (0, class_count - len(boxes.classes))))


@jit
def compute_classifier_table(rows: FloatArray, watched: IntArray, floor: float) -> tuple[FloatArray, IntArray]:
    """Return each row's statistics, and its top class."""
    table = np.empty((len(rows), 1 + len(watched)))
    top_classes = np.empty(len(rows), np.int64)
    for index in range(len(rows)):
        top_classes[index] = _fill_statistics(rows[index], watched, floor, table[index])
    return table, top_classes


@jit
def _fill_statistics(row: FloatArray, watched: IntArray, floor: float, statistics: FloatArray) -> int:
    """Write the top class's log odds and the centred log-probabilities of `watched`, and return the top class."""
    top_class = 0
    for label in range(len(row)):
        top_class = label if row[label] > row[top_class] else top_class
    remainder = 0.0
    for label in range(len(row)):
        remainder += row[label] if label != top_class else 0.0
    statistics[0] = log(row[top_class] / max(remainder, floor))
    mean = 0.0
    for index in range(len(watched)):
        statistics[1 + index] = log(max(row[watched[index]], floor))
        mean += statistics[1 + index] / len(watched)
    for index in range(len(watched)):
        statistics[1 + index] -= mean
    return top_class


@jit
def _validate_and_fill_statistics(row: FloatArray, watched: IntArray, floor: float, statistics: FloatArray) -> int:
    """Return the top class, or -1 if `row` is not a probability distribution."""
    return -1 if np.isnan(sum_distribution(row)) else _fill_statistics(row, watched, floor, statistics)


@jit
def _compute_set(row: FloatArray, draw: float, parameters: FloatArray, buffers: IntArray) -> int:
    """Write the prediction set to `buffers[1]`, and return its size."""
    return scan_ranked_classes(row, sum_distribution(row), draw, parameters, -1, buffers[0], buffers[1])[0]
