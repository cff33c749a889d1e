"""Fit a calibration to clean outputs of a classifier or a detector. Labels add prediction sets."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from math import ceil, isnan
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sysuq_ros.conformal.probabilities import (
    apply_temperature,
    convert_to_distributions,
    fit_temperature,
    validate_labels,
)
from sysuq_ros.conformal.sets import PredictionSets
from sysuq_ros.core.arrays import FloatArray, IntArray
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.provenance import Provenance
from sysuq_ros.monitor.calibration import Calibration, StatisticSamples
from sysuq_ros.monitor.drift import compute_correlation_lengths
from sysuq_ros.monitor.drift_statistics import Statistic
from sysuq_ros.monitor.health_model import HealthModel
from sysuq_ros.monitor.image_features import IMAGE_STATISTICS, ImageSummary
from sysuq_ros.monitor.output_adapters import (
    MAX_WATCHED_CLASS_COUNT,
    DetectorStatistics,
    compute_classifier_table,
    list_classifier_statistics,
)
from sysuq_ros.monitor.settings import MonitorSettings

MIN_FRAME_COUNT = 30
MAX_STORED_SAMPLE_COUNT = 20_000  # more are subsampled
MIN_EMPTY_RUN_LIMIT = 30  # frames without a detection
EMPTY_RUN_FACTOR = 4  # the limit, as a multiple of the calibration's longest such run
FALSE_POSITIVE_LABEL = -1
UNLABELLED = -2


@dataclass(frozen=True)
class CalibrationContext:
    """The inputs of a calibration other than the model's outputs."""

    settings: MonitorSettings
    provenance: Provenance
    image_statistics: FloatArray | None  # NaN for a frame without an image

    @classmethod
    def from_images(
        cls, settings: MonitorSettings, provenance: Provenance, images: Iterable[ImageSummary | None]
    ) -> "CalibrationContext":
        """Collect the statistics of `images`, and add their resolution to `provenance` if they all have the same."""
        rows = []
        resolutions = set()
        missing_row = np.full(len(IMAGE_STATISTICS), np.nan)
        for image in images:
            rows.append(missing_row if image is None else image.statistics)
            if image is not None:
                resolutions.add(image.resolution)
        table = np.array(rows) if resolutions else None
        resolution = resolutions.pop() if len(resolutions) == 1 else None
        return cls(settings, provenance.model_copy(update={"resolution": resolution}), table)


@dataclass(frozen=True)
class _FittedSets:
    sets: PredictionSets
    temperature: float
    sizes: IntArray | FloatArray  # of each row's set, labelled or not


def calibrate_classifier(
    rows: FloatArray, labels: IntArray | None, context: CalibrationContext, is_video: bool
) -> Calibration:
    """Calibrate on validated probabilities, and each row's class or UNLABELLED. With `is_video`, rows are in order."""
    fitted_sets = None if labels is None else _fit_sets(rows, labels, context.settings)
    # In rounded outputs a zero means "small", and its logarithm must not be an extreme outlier.
    floor = float(rows[rows > 0].min() / 2) if (rows == 0).any() else 1e-300
    watched = np.sort(np.argsort(-rows.mean(axis=0), kind="stable")[:MAX_WATCHED_CLASS_COUNT])
    table, predicted = compute_classifier_table(rows, watched, floor)
    return _build_calibration(
        list_classifier_statistics(watched.tolist(), context.provenance.classes),
        table,
        predicted,
        fitted_sets,
        context,
        is_video,
        task="classifier",
        classes=rows.shape[1],
        watched=watched.tolist(),
        floor=floor,
    )


def calibrate_detector(
    frame_scores: Sequence[ArrayLike],
    labels: Sequence[ArrayLike] | None,
    context: CalibrationContext,
    health: HealthModel | None = None,
) -> Calibration:
    """Calibrate on each frame's detection scores, and each detection's class, FALSE_POSITIVE_LABEL or UNLABELLED."""
    frames = [convert_to_distributions(scores) for scores in frame_scores]
    counts = np.array(list(map(len, frames)), np.int64)
    if not counts.any():
        raise InputError("there is no detection in any frame: add video with objects, or check the model")
    if len({frame.shape[1] for frame in frames if len(frame)}) > 1:
        raise InputError("the frames have scores for different numbers of classes: give the same for each")
    rows = np.concatenate([frame for frame in frames if len(frame)])

    fitted_sets = None
    set_sizes = [None] * len(frames)
    if labels is not None:
        if counts.tolist() != list(map(np.size, labels)):
            raise InputError("labels does not match the shape of scores: give one label for each detection")
        true_labels = np.concatenate([np.ravel(frame_labels) for frame_labels in labels])
        true_labels = np.where(true_labels == FALSE_POSITIVE_LABEL, rows.shape[1] - 1, true_labels)
        validate_labels(true_labels[true_labels >= 0], rows[true_labels >= 0])
        detection_sets = _fit_sets(rows, true_labels.astype(np.int64), context.settings)
        frame_indices = np.repeat(np.arange(len(counts)), counts)
        mean_sizes = np.bincount(frame_indices, detection_sets.sizes, len(counts)) / np.maximum(counts, 1)
        fitted_sets = replace(detection_sets, sizes=mean_sizes)
        set_sizes = mean_sizes.tolist()

    pooling = DetectorStatistics(fitted_sets is not None, health is not None)
    table = np.array(
        [pooling.compute_values(1 - frame[:, -1], size) for frame, size in zip(frames, set_sizes, strict=True)]
    )
    max_empty_run = int(np.diff(np.flatnonzero(np.r_[1, counts, 1])).max()) - 1
    return _build_calibration(
        pooling.statistics,
        table,
        np.zeros(len(table), np.int64),
        fitted_sets,
        context,
        is_video=True,
        task="detector",
        classes=rows.shape[1],
        health=health,
        max_silence=max(MIN_EMPTY_RUN_LIMIT, EMPTY_RUN_FACTOR * max_empty_run),
    )


def compute_sample_spacing(table: FloatArray, predicted: IntArray) -> IntArray:
    """Return each column's correlation length in frames.

    Samples are ranked within their `predicted` class, so a long run of one class does not count as correlation.
    """
    centred = table.copy()
    for label in np.unique(predicted):
        centred[predicted == label] -= np.nan_to_num(table[predicted == label]).mean(axis=0)
    return compute_correlation_lengths(centred)


def _fit_sets(rows: FloatArray, labels: IntArray, settings: MonitorSettings) -> _FittedSets:
    """Fit prediction sets to the rows whose label is not negative."""
    labelled_rows = rows[labels >= 0]
    true_labels = labels[labels >= 0]
    temperature = 1.0
    if settings.temperature_scaling and len(labelled_rows) >= 4:  # on a separate split, which coverage requires
        split_mask = np.random.default_rng(settings.seed).permutation(len(labelled_rows)) < len(labelled_rows) // 4
        temperature = fit_temperature(labelled_rows[split_mask], true_labels[split_mask])
        labelled_rows = labelled_rows[~split_mask]
        true_labels = true_labels[~split_mask]
    # The monitor's generator has another seed, because its draws must be independent of these.
    draws = np.random.default_rng((settings.seed, 2)).random(len(labelled_rows))
    sets = PredictionSets.calibrate(
        apply_temperature(labelled_rows, temperature), true_labels, settings.error_rate, settings.method, draws=draws
    )
    members = sets(apply_temperature(rows, temperature), np.random.default_rng((settings.seed, 1)).random(len(rows)))
    return _FittedSets(sets, temperature, members.sum(axis=1))


def _build_calibration(
    statistics: list[Statistic],
    table: FloatArray,
    predicted: IntArray,
    fitted_sets: _FittedSets | None,
    context: CalibrationContext,
    is_video: bool,
    **fields: Any,
) -> Calibration:
    if len(table) < MIN_FRAME_COUNT:
        raise InputError(f"the alarm needs {MIN_FRAME_COUNT} calibration samples, not {len(table)}: add more")
    _validate_channels(context, fitted_sets is not None, fields.get("health") is not None)
    score_column_count = len(statistics)
    if (image_table := context.image_statistics) is not None:
        if len(image_table) != len(table):
            raise InputError(f"got {len(image_table)} images for {len(table)} outputs: give one for each")
        statistics = [*statistics, *IMAGE_STATISTICS]
        table = np.hstack((table, image_table))
    spacings = compute_sample_spacing(table, predicted) if is_video else np.ones(table.shape[1])
    stride = ceil(len(table) / MAX_STORED_SAMPLE_COUNT)
    samples_by_name = {
        statistic.name: StatisticSamples(
            spacing=max(spacing / stride, 1), samples=tuple(None if isnan(value) else value for value in column)
        )
        for statistic, spacing, column in zip(statistics, spacings.tolist(), table[::stride].T.tolist(), strict=True)
    }
    if fitted_sets:
        set_sizes = fitted_sets.sizes[::stride].tolist()
        fields |= {"sets": fitted_sets.sets, "temperature": fitted_sets.temperature, "set_sizes": set_sizes}
    return Calibration(
        settings=context.settings,
        origin=context.provenance,
        block=max(int(spacings[:score_column_count].max()), 2) if is_video else None,
        limit=context.settings.false_alarm_every,
        predicted=predicted[::stride].tolist(),
        statistics=samples_by_name,
        **fields,
    )


def _validate_channels(context: CalibrationContext, has_sets: bool, has_health: bool) -> None:
    """Reject channels of which none can raise an alarm, because the monitor would always read healthy."""
    missing_inputs = {
        "image": context.image_statistics is None and "images",
        "set_size": not has_sets and "labels",
        "health": not has_health and "images and a detector to run on them",
    }
    if all(missing_inputs.get(channel) for channel in context.settings.channels):
        channel = context.settings.channels[0]
        raise InputError(
            f"the {channel} channel needs {missing_inputs[channel]}, and no other is left: give them, or add one"
        )
