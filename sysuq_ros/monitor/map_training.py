"""Train the heads of the health map, without labels, with NumPy.

Only a cell under a confident box shows whether an object there is retained. So a *teacher* first learns that from how
the activations differ from the clean scene's, which it can then judge in every cell. The heads, which never see the
clean scene, learn from the boxes and from the teacher.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from scipy.special import expit

from sysuq_ros.core.arrays import BoolArray, FloatArray, IntArray, RgbImage
from sysuq_ros.core.numerics import limit_blas_threads
from sysuq_ros.monitor.backbone import Backbone
from sysuq_ros.monitor.health_samples import MAX_WEIGHTED_BOX_COUNT, CellSamples, PerturbedFrames, RecordingSamples
from sysuq_ros.monitor.image_features import CellValues, Float32Array
from sysuq_ros.monitor.map_network import (
    FRAME_OUTPUT,
    LEVELS_PER_UNIT,
    OBJECT_OUTPUT,
    OUTPUT_COUNT,
    POSITION_COUNT,
    RETENTION_OUTPUT,
    SIMILARITY_OUTPUT,
    ZERO_LEVEL,
    CellEncoder,
    HeadWeights,
    MapModel,
    Matrix,
    Projection,
    build_head_inputs,
    compute_map_features,
    list_head_shapes,
    predict_cells,
    run_head,
)
from sysuq_ros.monitor.reading import MAX_LEVEL

CHANNEL_COUNT = 64  # principal components of the activations
MAX_STANDARD_SCORE = 6  # of an activation, so that a few extreme faults do not take the components
MIN_COMPONENT_VARIANCE = 1e-3
FRAMES_PER_CHUNK = 16

# Adjacent cells are alike, so each frame keeps a sample: cells from anywhere, and then cells under its boxes.
UNIFORM_CELL_COUNT, BOX_CELL_COUNT = 48, 16
BATCH_UNIFORM_CELL_COUNT, BATCH_BOX_CELL_COUNT = 18, 6
FRAMES_PER_BATCH = 48
TEACHER_FRACTION = 0.3  # of a box cell's target, since whether one box is retained is partly chance
SIMILARITY_SCALE = 0.8  # the mean root of the absolute change at which the similarity is 1 / e
# Loss weights, beside 1 for the similarity.
BOX_WEIGHT, TEACHER_WEIGHT, FRAME_WEIGHT, OBJECT_WEIGHT = 2.0, 0.5, 0.5, 0.3
# How often a frame is drawn, beside once for a fault of the whole image. Local faults are rare, and hard to learn.
SCENE_REPEAT_COUNT = 4
MAX_LOCAL_REPEAT_COUNT = 5
LOCAL_DEVIATION = 0.3  # of a frame's retention targets, from which its fault counts as wholly local

# Without these, a head learns the few calibration scenes by heart, and takes any other scene for a fault. A frame's
# channels are shifted by the difference of two scenes and by noise, and each cell gets further noise.
FRAME_NOISE, CELL_NOISE = 0.3, 0.2
NOISE_POOL_FRAME_COUNT = 600  # drawing the cells' noise anew would take longer than the step

CLEAN_BLIND_FRACTION = 0.005  # of the cells of clean held-out frames, which may lie under the blind threshold
MIN_BLIND_LIMIT, MAX_BLIND_LIMIT = 0.3, 0.5

WEIGHT_DECAY = 0.1
WARM_UP_STEP_COUNT = 50
FIRST_MOMENT_RATE, SECOND_MOMENT_RATE = 0.1, 0.01  # of Adam


class FitSettings(NamedTuple):
    first_width: int
    second_width: int
    learning_rate: float
    epoch_count: int
    max_step_count: int


TEACHER_SETTINGS = FitSettings(24, 12, learning_rate=0.01, epoch_count=10, max_step_count=600)
HEAD_SETTINGS = FitSettings(64, 32, learning_rate=0.006, epoch_count=10, max_step_count=2400)


class Batch(NamedTuple):
    cell_inputs: Float32Array
    frame_inputs: Float32Array
    context_count: int
    targets: Float32Array  # frames x cells x outputs, as are the weights
    weights: Float32Array


@dataclass(frozen=True)
class _CellTable:
    """A row for each training frame. The cell inputs are in 8 bits, in units of 1 / LEVELS_PER_UNIT."""

    cell_inputs: NDArray[np.int8]
    frame_inputs: Float32Array
    cell_changes: NDArray[np.int8]  # the teacher's inputs, as is the next
    frame_changes: Float32Array
    is_retained: BoolArray  # for each box cell


@limit_blas_threads()
def fit_encoder(backbone: Backbone, images: Iterable[RgbImage]) -> CellEncoder:
    """Return an encoder that whitens the principal components of the standardised activations on `images`."""
    rows = np.concatenate([backbone.compute_activations(image)[::2, ::2] for image in images])
    rows = rows.reshape(-1, rows.shape[2]).astype(np.float64)
    means, deviations = rows.mean(axis=0), rows.std(axis=0)
    deviations[deviations <= 1e-6 * np.abs(means)] = np.inf  # a constant channel
    scores = ((rows - means) / deviations).clip(-MAX_STANDARD_SCORE, MAX_STANDARD_SCORE)
    variances, components = np.linalg.eigh(scores.T @ scores / len(scores))
    scales = LEVELS_PER_UNIT / np.sqrt(np.maximum(variances, MIN_COMPONENT_VARIANCE))
    weights = (components * scales / deviations[:, None])[:, ::-1][:, :CHANNEL_COUNT]
    offsets = ZERO_LEVEL - means[None] @ weights
    return CellEncoder(backbone, Projection(weights=Matrix.from_array(weights), offsets=Matrix.from_array(offsets)))


def train_map(
    encoder: CellEncoder, recordings: Sequence[RecordingSamples], frame_folds: Sequence[IntArray], rng: Generator
) -> tuple[MapModel, float, list[RecordingSamples]]:
    """Fit one head without each fold. `frame_folds` has the fold of each clean frame of each recording.

    Returns:
        The ensemble of the heads; the blind threshold; and `recordings` with MAP_FEATURES after each feature vector.
        The last two come only from the head that was trained without a frame's fold.
    """
    cells = [recording.cells for recording in recordings if recording.cells]
    frames = [recording.training_frames for recording in recordings]
    row_folds = np.concatenate([folds[part.frame_indices] for folds, part in zip(frame_folds, frames, strict=True)])
    trainer = HeadTrainer(frames, cells, rng)
    heads = {fold: trainer.fit(row_folds != fold) for fold in np.unique(np.concatenate(frame_folds)).tolist()}

    def predict_held_out(frame_cells: CellValues, folds: IntArray) -> CellValues:
        outputs = np.empty((*frame_cells.shape[:3], OUTPUT_COUNT), np.uint8)
        for fold, head in heads.items():
            fold_rows = np.flatnonzero(folds == fold)
            for rows in _split_rows(len(fold_rows)):
                outputs[fold_rows[rows]] = predict_cells([head], frame_cells[fold_rows[rows]])
        return outputs

    def append_features(part: PerturbedFrames, frame_cells: CellValues, folds: IntArray) -> PerturbedFrames:
        return part.append_features(compute_map_features(predict_held_out(frame_cells, folds[part.frame_indices])))

    extended_recordings = []
    level_counts = np.zeros(MAX_LEVEL + 1)  # in which every recording has the same weight
    for recording, recording_cells, folds in zip(recordings, cells, frame_folds, strict=True):
        outputs = predict_held_out(recording_cells.clean, folds)
        levels = outputs[..., RETENTION_OUTPUT].ravel()
        level_counts += np.bincount(levels, minlength=MAX_LEVEL + 1) / len(levels)
        extended_recordings.append(
            replace(
                recording,
                feature_vectors=np.hstack((recording.feature_vectors, compute_map_features(outputs))),
                training_frames=append_features(recording.training_frames, recording_cells.training, folds),
                validation_frames=append_features(recording.validation_frames, recording_cells.validation, folds),
                cells=None,
            )
        )
    quantile = np.searchsorted(level_counts.cumsum(), CLEAN_BLIND_FRACTION * len(recordings)) / MAX_LEVEL
    stored_heads = tuple(tuple(map(Matrix.from_array, head)) for head in heads.values())
    model = MapModel(backbone=encoder.backbone, projection=encoder.projection, heads=stored_heads)
    return model, round(float(np.clip(quantile, MIN_BLIND_LIMIT, MAX_BLIND_LIMIT)), 2), extended_recordings


class HeadTrainer:
    """Fits heads to subsets of the rows of `frames`, which has each recording's training frames for `cells`."""

    def __init__(self, frames: Sequence[PerturbedFrames], cells: Sequence[CellSamples], rng: Generator) -> None:
        self._rng = rng
        tables = [
            _sample_cells(recording_cells, recording_frames.groups, rows, rng)
            for recording_frames, recording_cells in zip(frames, cells, strict=True)
            for rows in _split_rows(len(recording_frames))
        ]
        self._table = _CellTable(
            *(np.concatenate([getattr(table, column.name) for table in tables]) for column in fields(_CellTable))
        )
        self._is_scene = np.concatenate([part.scene_mask for part in frames])
        self._targets, self._weights = self._build_targets(
            np.concatenate([part.confident_counts for part in frames]),
            np.concatenate([part.retained_counts for part in frames]),
            np.concatenate([part.is_rotated for part in cells]),
        )

    def fit(self, row_mask: BoolArray) -> HeadWeights:
        table, rng = self._table, self._rng
        scenes = table.frame_inputs[row_mask & self._is_scene]
        noise_shape = (NOISE_POOL_FRAME_COUNT, BATCH_UNIFORM_CELL_COUNT + BATCH_BOX_CELL_COUNT, 2 * scenes.shape[1])
        cell_noise = CELL_NOISE * rng.standard_normal(noise_shape, np.float32)

        def draw_batch(rows: IntArray) -> Batch:
            uniform_columns = rng.permutation(UNIFORM_CELL_COUNT)[:BATCH_UNIFORM_CELL_COUNT]
            box_columns = UNIFORM_CELL_COUNT + rng.permutation(BOX_CELL_COUNT)[:BATCH_BOX_CELL_COUNT]
            index = rows[:, None], np.append(uniform_columns, box_columns)
            shifts = rng.choice(scenes, len(rows)) - rng.choice(scenes, len(rows))
            shifts += FRAME_NOISE * rng.standard_normal(shifts.shape, np.float32)
            noise = cell_noise[rng.integers(len(cell_noise) - len(rows)) :][: len(rows)]
            cell_inputs, frame_inputs = _decode(table.cell_inputs[index]), table.frame_inputs[rows] + shifts
            cell_inputs[..., :-POSITION_COUNT] += noise + np.tile(shifts, 2)[:, None]
            return Batch(cell_inputs, frame_inputs, len(uniform_columns), self._targets[index], self._weights[index])

        locality = (self._targets[:, :UNIFORM_CELL_COUNT, RETENTION_OUTPUT].std(axis=1) / LOCAL_DEVIATION).clip(max=1)
        counts = np.where(self._is_scene, SCENE_REPEAT_COUNT, 1 + (MAX_LOCAL_REPEAT_COUNT - 1) * locality**2)
        repeated_rows = np.flatnonzero(row_mask).repeat(np.rint(counts[row_mask]).astype(int))
        return fit_head(HEAD_SETTINGS, table.frame_inputs.shape[1], repeated_rows, draw_batch, rng)

    def _build_targets(
        self, confident_counts: IntArray, retained_counts: IntArray, is_rotated: BoolArray
    ) -> tuple[Float32Array, Float32Array]:
        """A rotation moves every cell, so only the retention of its whole frame is known."""
        table, is_scene = self._table, self._is_scene
        has_boxes = confident_counts > 0
        has_box_cells = has_boxes & ~is_rotated
        retention = np.where(is_scene, 1, retained_counts / confident_counts.clip(1))[:, None]
        frame_weights = np.sqrt(confident_counts.clip(max=MAX_WEIGHTED_BOX_COUNT))[:, None] / 1.5
        box_cells = has_box_cells, slice(UNIFORM_CELL_COUNT, None)
        targets = np.zeros((*table.cell_inputs.shape[:2], OUTPUT_COUNT), np.float32)
        weights = np.ones_like(targets)

        estimates = self._consult_teacher(has_box_cells & ~is_scene, frame_weights)
        estimates = np.where((is_scene | is_rotated)[:, None], retention, estimates)
        estimates[box_cells] += (1 - TEACHER_FRACTION) * (table.is_retained[has_box_cells] - estimates[box_cells])
        targets[..., RETENTION_OUTPUT] = estimates
        weights[..., RETENTION_OUTPUT] = TEACHER_WEIGHT
        weights[(*box_cells, RETENTION_OUTPUT)] = BOX_WEIGHT * frame_weights[has_box_cells]

        changes = table.cell_changes[..., : table.frame_changes.shape[1]].mean(axis=2) / LEVELS_PER_UNIT
        targets[..., SIMILARITY_OUTPUT] = np.exp(-((changes / SIMILARITY_SCALE) ** 4))
        weights[is_rotated, :, SIMILARITY_OUTPUT] = 0
        targets[..., FRAME_OUTPUT] = retention
        weights[..., FRAME_OUTPUT] = FRAME_WEIGHT * np.where(is_scene[:, None], 1, frame_weights)
        targets[:, UNIFORM_CELL_COUNT:, OBJECT_OUTPUT] = 1
        weights[..., OBJECT_OUTPUT] = OBJECT_WEIGHT * has_box_cells[:, None]
        weights[is_rotated & ~has_boxes] = 0
        return targets, weights

    def _consult_teacher(self, row_mask: BoolArray, frame_weights: FloatArray) -> Float32Array:
        """Fit the teacher to the box cells of `row_mask`, and return its estimate for every cell of every row."""
        table = self._table
        output_mask = np.arange(OUTPUT_COUNT) == RETENTION_OUTPUT

        def draw_batch(rows: IntArray) -> Batch:
            columns = slice(UNIFORM_CELL_COUNT, None)
            targets = table.is_retained[rows, :, None].astype(np.float32)
            weights = (frame_weights[rows, None] * output_mask).astype(np.float32)
            return Batch(_decode(table.cell_changes[rows, columns]), table.frame_changes[rows], 0, targets, weights)

        channel_count = table.frame_changes.shape[1]
        teacher = fit_head(TEACHER_SETTINGS, channel_count, np.flatnonzero(row_mask), draw_batch, self._rng)
        logits = [
            run_head(teacher, _decode(table.cell_changes[rows]), table.frame_changes[rows], 0).logits
            for rows in _split_rows(len(row_mask))
        ]
        return np.asarray(expit(np.concatenate(logits)[..., RETENTION_OUTPUT]))


def fit_head(
    settings: FitSettings, channel_count: int, rows: IntArray, draw_batch: Callable[[IntArray], Batch], rng: Generator
) -> HeadWeights:
    """Minimise the weighted cross-entropy with AdamW. `draw_batch` returns the batch for a sample of `rows`."""
    shapes = list_head_shapes(channel_count, settings.first_width, settings.second_width)
    gains = HeadWeights._make((1, 0.2, 0, 1.4, 0.5, 0, 1, 0))
    head = HeadWeights._make(
        (gain * rng.standard_normal(shape) / np.sqrt(shape[0])).astype(np.float32)
        for gain, shape in zip(gains, shapes, strict=True)
    )
    first_moments, second_moments = ([np.zeros_like(matrix) for matrix in head] for _ in range(2))
    step_count = min(settings.epoch_count * len(rows) // FRAMES_PER_BATCH, settings.max_step_count)
    step_count = max(step_count, 4 * WARM_UP_STEP_COUNT)
    for step in range(1, step_count + 1):
        gradients = compute_gradients(head, draw_batch(rng.choice(rows, FRAMES_PER_BATCH)))
        rate = settings.learning_rate * min(step / WARM_UP_STEP_COUNT, 1) * (1 - step / step_count)
        correction = 1 - (1 - SECOND_MOMENT_RATE) ** step
        for matrix, gradient, first, second in zip(head, gradients, first_moments, second_moments, strict=True):
            first += FIRST_MOMENT_RATE * (gradient - first)
            second += SECOND_MOMENT_RATE * (gradient * gradient - second)
            matrix -= rate * (first / (np.sqrt(second / correction) + 1e-8) + WEIGHT_DECAY * matrix)
    return head


def compute_gradients(head: HeadWeights, batch: Batch) -> HeadWeights:
    """Return the gradients of the weighted cross-entropy, averaged over the cells of `batch`."""
    first, context, second, logits = run_head(head, batch.cell_inputs, batch.frame_inputs, batch.context_count)
    frame_count, cell_count = logits.shape[:2]

    def flatten(values: NDArray[Any]) -> NDArray[Any]:
        return values.reshape(frame_count * cell_count, -1)

    output_errors = flatten((expit(logits) - batch.targets) * batch.weights / (frame_count * cell_count))
    second_errors = output_errors @ head.output.T * flatten(second > 0)
    second_frame_errors = second_errors.reshape(second.shape).sum(axis=1)
    first_errors = (second_errors @ head.hidden.T).reshape(first.shape)
    context_errors = second_frame_errors @ head.context.T / max(batch.context_count, 1)
    first_errors[:, : batch.context_count] += context_errors[:, None]
    first_errors *= first > 0
    first_frame_errors = first_errors.sum(axis=1)
    return HeadWeights(
        cell=flatten(batch.cell_inputs).T @ flatten(first_errors),
        frame=batch.frame_inputs.T @ first_frame_errors,
        first_bias=first_frame_errors.sum(axis=0, keepdims=True),
        hidden=flatten(first).T @ second_errors,
        context=context.T @ second_frame_errors,
        second_bias=second_frame_errors.sum(axis=0, keepdims=True),
        output=flatten(second).T @ output_errors,
        output_bias=output_errors.sum(axis=0, keepdims=True),
    )


def _sample_cells(cells: CellSamples, scene_rows: IntArray, rows: IntArray, rng: Generator) -> _CellTable:
    row_count, column_count = cells.training.shape[1:3]
    indices = rng.integers(row_count * column_count, size=(len(rows), UNIFORM_CELL_COUNT + BOX_CELL_COUNT))
    is_retained = np.zeros((len(rows), BOX_CELL_COUNT), bool)
    starts, ends = cells.box_offsets[rows], cells.box_offsets[rows + 1]
    has_boxes = ends > starts
    boxes = rng.integers(starts[has_boxes, None], ends[has_boxes, None], (has_boxes.sum(), BOX_CELL_COUNT))
    corners = cells.box_corners[boxes]
    points = corners[..., :2] + rng.random((*boxes.shape, 2)) * (corners[..., 2:] - corners[..., :2])
    grid_size = np.array([column_count, row_count])
    indices[has_boxes, UNIFORM_CELL_COUNT:] = (points * grid_size).astype(int).clip(0, grid_size - 1) @ (
        1,
        column_count,
    )
    is_retained[has_boxes] = cells.is_retained[boxes]

    def sample_inputs(values: Float32Array) -> tuple[NDArray[np.int8], Float32Array]:
        cell_inputs, frame_inputs = build_head_inputs(values)
        levels = LEVELS_PER_UNIT * cell_inputs[np.arange(len(rows))[:, None], indices]
        return np.rint(levels).astype(np.int8), frame_inputs

    values = _decode(cells.training[rows] - np.float32(ZERO_LEVEL))
    scene_values = _decode(cells.training[scene_rows[rows]] - np.float32(ZERO_LEVEL))
    return _CellTable(*sample_inputs(values), *sample_inputs(np.sqrt(np.abs(values - scene_values))), is_retained)


def _decode(levels: NDArray[Any]) -> Float32Array:
    return np.asarray(levels * np.float32(1 / LEVELS_PER_UNIT), np.float32)


def _split_rows(row_count: int) -> list[IntArray]:
    return [
        np.arange(start, min(start + FRAMES_PER_CHUNK, row_count)) for start in range(0, row_count, FRAMES_PER_CHUNK)
    ]
