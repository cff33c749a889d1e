"""The training sets of the two health estimates: the perturbed frames, and augmentations that need no inference."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from itertools import cycle, repeat
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from sysuq_ros.core.arrays import BoolArray, FloatArray, IntArray
from sysuq_ros.monitor.health_features import (
    CONFIDENT_SCORE,
    FEATURE_VECTOR_LENGTH,
    GLOBAL_FEATURE_COUNT,
    REFERENCE_LAG_S,
    RETAINED_SCORE,
    SCORE_COLUMNS,
    SCORE_FEATURES,
    TOP_SCORE_COLUMN,
    FeatureHistory,
    compute_relative_features,
    rank_deltas,
    select_absolute_features,
)
from sysuq_ros.monitor.health_samples import (
    MAX_WEIGHTED_BOX_COUNT,
    PerturbedFrames,
    RecordingSamples,
    build_feature_vectors,
)
from sysuq_ros.monitor.image_features import APPEARANCE_LENGTH, GLOBAL_FEATURES, Float32Array

CLEAN_FRAMES_PER_PERTURBED_FRAME = 1.5
EMPTY_SCENE_FRACTION = 0.1  # copied without detections: in an empty scene, health is what objects would retain

# For the absolute estimate.
SCENE_WEIGHT = 2.0
EMPTIED_SCENE_FRACTION = 0.5  # of the varied scenes, which lose their detections
MAX_DARK_HIGHLIGHT_RATIO = 0.5  # to the clean frame's highlights
DARK_FRAME_WEIGHT = 2.5
SCENE_JITTER = 0.15

# For the relative estimate.
PLAYBACK_SPEEDS = (1, 1, 4, 12)  # faster playback stands for more dynamic scenes
MAX_REFERENCE_AGE_S = 6.0
SCENE_CUT_FRACTION = 0.4  # of the samples with full retention, whose reference is an unrelated scene
DEPARTURE_FRACTION = 0.3
SPARSE_BOX_COUNT = 2  # fewer confident boxes can all leave at once
DYNAMIC_SCENE_QUANTILE = 0.6  # of scene variability, above which any number can
DETECTOR_FAILURE_COUNT = 1200  # attempts, whatever the number of perturbed frames; only crowded frames yield a sample
MAX_DETECTOR_FAILURE_FRACTION = 0.3  # of the perturbed frames
DETECTOR_FAILURE_WEIGHT = 2.5  # in a dynamic scene, these must outweigh the departures
CROWDED_BOX_COUNT = 3
MAX_FAILURE_SCORE_FACTOR = 0.6

HIGHLIGHT_COLUMN = GLOBAL_FEATURES.index("grey level at 90%")
CONFIDENT_COUNT_COLUMN = APPEARANCE_LENGTH + SCORE_FEATURES.index("confident boxes")


class TrainingSet(NamedTuple):
    features: Float32Array
    retention: FloatArray
    weights: FloatArray


@dataclass(frozen=True)
class _SampleTable:
    """A row for each feature vector, with its target and its baseline."""

    vectors: Float32Array
    retention: FloatArray
    weights: FloatArray
    references: Float32Array
    frame_deltas: Float32Array
    scene_variability: FloatArray
    is_clean: BoolArray

    def __len__(self) -> int:
        return len(self.vectors)

    @classmethod
    def concatenate(cls, tables: Sequence["_SampleTable"]) -> "_SampleTable":
        return cls(*(np.concatenate([getattr(table, column.name) for table in tables]) for column in fields(cls)))

    def select(self, mask: BoolArray) -> "_SampleTable":
        return _SampleTable(*(getattr(self, column.name)[mask] for column in fields(self)))

    def copy_without_detections(self, mask: BoolArray) -> "_SampleTable":
        table = self.select(mask)
        table.vectors[:, SCORE_COLUMNS] = table.references[:, SCORE_COLUMNS] = 0
        return table


class _Playback:
    """A clean recording at one speed, with the baseline that the monitor would have at each frame."""

    def __init__(
        self, recording: RecordingSamples, perturbed: PerturbedFrames, speed: int, delta_scales: Float32Array
    ) -> None:
        self.recording = recording
        self.perturbed = perturbed
        self._speed = speed
        vectors = recording.feature_vectors
        histories = [FeatureHistory(vector, delta_scales) for vector in vectors[:speed]]
        baselines = []
        frame_delta_scales = []
        for history, vector, duration_s in zip(cycle(histories), vectors, recording.durations_s.tolist()):
            frame_delta_scales.append(history.frame_delta_scales)
            baselines.append(history.update(vector, duration_s))
        self._frame_delta_scales = np.array(frame_delta_scales)
        self.references, self._frame_deltas, self._scene_variability = map(np.array, zip(*baselines, strict=True))

    def build_samples(
        self,
        frame_indices: IntArray,
        vectors: Float32Array,
        source_vectors: Float32Array,
        retention: FloatArray,
        weights: FloatArray,
        reference_pool: Float32Array,
        rng: Generator,
    ) -> _SampleTable:
        """Return samples in which each of `vectors` replaces its frame. `reference_pool` is from all recordings.

        If a source is a variation of its frame, the earlier frames are shifted by the same difference.
        """
        clean_vectors = self.recording.feature_vectors
        variations = np.zeros_like(vectors)
        variations[:, :FEATURE_VECTOR_LENGTH] = source_vectors - clean_vectors[frame_indices, :FEATURE_VECTOR_LENGTH]
        references = self.references[self._sample_reference_frames(frame_indices, rng)] + variations
        references[:, SCORE_COLUMNS] = references[:, SCORE_COLUMNS].clip(0)
        previous_vectors = clean_vectors[np.maximum(frame_indices - self._speed, 0)] + variations
        is_cut = (retention == 1) & (rng.random(len(frame_indices)) < SCENE_CUT_FRACTION)
        pool_rows = rng.integers(len(reference_pool), size=is_cut.sum())
        references[is_cut] = previous_vectors[is_cut] = reference_pool[pool_rows]
        frame_deltas = self._frame_deltas[frame_indices]
        for row, frame_index in enumerate(frame_indices):
            deltas = rank_deltas(vectors[row], previous_vectors[row], self._frame_delta_scales[frame_index])
            frame_deltas[row] = np.maximum(frame_deltas[row], deltas)
        is_clean = (vectors == clean_vectors[frame_indices]).all(axis=1)
        scene_variability = self._scene_variability[frame_indices]
        return _SampleTable(vectors, retention, weights, references, frame_deltas, scene_variability, is_clean)

    def _sample_reference_frames(self, frame_indices: IntArray, rng: Generator) -> IntArray:
        """Return frames whose references are as distant in time as a held one can be, in either direction."""
        count = len(frame_indices)
        ages_s = MAX_REFERENCE_AGE_S ** rng.random(count) * rng.choice((-1, 1), count, p=(0.3, 0.7))
        offsets = ((REFERENCE_LAG_S - ages_s) / self.recording.durations_s.mean()).astype(np.int64)
        return (frame_indices + self._speed * offsets).clip(0, len(self.references) - 1)


def build_training_sets(
    recordings: Sequence[RecordingSamples], delta_scales: Float32Array, rng: Generator
) -> tuple[TrainingSet, TrainingSet]:
    """Return the training sets of the absolute estimate and of the relative estimate."""
    playbacks = []
    for recording in recordings:
        frames = recording.select_perturbed_frames()
        for index, speed in enumerate(PLAYBACK_SPEEDS):
            subset = frames.select(np.arange(index, len(frames), len(PLAYBACK_SPEEDS)))
            playbacks.append(_Playback(recording, subset, speed, delta_scales))
    reference_pool = np.concatenate([playback.references for playback in playbacks])
    # Every recording gives the same number of clean samples, whatever its length and its object count.
    perturbed_count = sum(len(playback.perturbed) for playback in playbacks)
    clean_count = int(np.ceil(CLEAN_FRAMES_PER_PERTURBED_FRAME * perturbed_count / len(playbacks)))
    table = _SampleTable.concatenate(
        [_sample_observed_frames(playback, clean_count, reference_pool, rng) for playback in playbacks]
    )
    empty_scenes = table.copy_without_detections(rng.random(len(table)) < EMPTY_SCENE_FRACTION)
    table = _SampleTable.concatenate([table, empty_scenes])
    table = _SampleTable.concatenate([table, _simulate_departures(table, rng)])
    absolute_set = _build_absolute_set(table, recordings, rng)

    failure_fraction = min(DETECTOR_FAILURE_COUNT / perturbed_count, MAX_DETECTOR_FAILURE_FRACTION)
    failures = [_simulate_detector_failures(playback, failure_fraction, reference_pool, rng) for playback in playbacks]
    table = _SampleTable.concatenate([table, *failures])
    baselines = (table.references, table.frame_deltas, table.scene_variability)
    relative_rows = map(compute_relative_features, table.vectors, *baselines, repeat(delta_scales))
    return absolute_set, TrainingSet(np.array(list(relative_rows)), table.retention, table.weights)


def _sample_observed_frames(
    playback: _Playback, clean_count: int, reference_pool: Float32Array, rng: Generator
) -> _SampleTable:
    """Return the perturbed frames, and `clean_count` random clean ones."""
    clean_vectors, perturbed = playback.recording.feature_vectors, playback.perturbed
    clean_indices = rng.integers(len(clean_vectors), size=clean_count)
    weights = np.sqrt(np.minimum(perturbed.confident_counts, MAX_WEIGHTED_BOX_COUNT))
    return playback.build_samples(
        np.append(perturbed.frame_indices, clean_indices),
        np.concatenate((perturbed.feature_vectors, clean_vectors[clean_indices])),
        np.concatenate((perturbed.source_vectors, clean_vectors[clean_indices, :FEATURE_VECTOR_LENGTH])),
        np.append(perturbed.retained_counts / perturbed.confident_counts, np.ones(clean_count)),
        np.append(weights * len(weights) / max(weights.sum(), 1), np.ones(clean_count)),
        reference_pool,
        rng,
    )


def _build_absolute_set(table: _SampleTable, recordings: Sequence[RecordingSamples], rng: Generator) -> TrainingSet:
    scenes = np.concatenate([recording.scene_vectors for recording in recordings])
    scenes[rng.random(len(scenes)) < EMPTIED_SCENE_FRACTION, SCORE_COLUMNS] = 0
    dark = np.concatenate([_select_dark_vectors(recording) for recording in recordings])
    dark[:, SCORE_COLUMNS] = _sample_low_confidence_scores(table, len(dark), rng)
    rows = select_absolute_features(np.concatenate((table.vectors, scenes, dark)))
    retention = np.concatenate((table.retention, np.ones(len(scenes)), np.zeros(len(dark))))
    weights = np.concatenate((table.weights, np.full(len(scenes), SCENE_WEIGHT), np.full(len(dark), DARK_FRAME_WEIGHT)))
    # To avoid overfitting a few scenes, shift each sample by a fraction of the difference of two clean frames.
    clean = np.concatenate([recording.feature_vectors[:, :GLOBAL_FEATURE_COUNT] for recording in recordings])
    first, second = rng.integers(len(clean), size=(2, len(rows)))
    rows[:, :GLOBAL_FEATURE_COUNT] += SCENE_JITTER * (clean[first] - clean[second])
    return TrainingSet(rows, retention, weights)


def _select_dark_vectors(recording: RecordingSamples) -> Float32Array:
    """Return the darkened frames, which get a retention of 0 when they have no confident detection.

    A real night degrades a detector far more than a dimmed day does. So in the dark, no detections is no empty scene.
    """
    perturbed = recording.select_perturbed_frames()
    clean_highlights = perturbed.source_vectors[:, HIGHLIGHT_COLUMN]
    is_dark = perturbed.feature_vectors[:, HIGHLIGHT_COLUMN] < MAX_DARK_HIGHLIGHT_RATIO * clean_highlights
    return perturbed.feature_vectors[is_dark]


def _sample_low_confidence_scores(table: _SampleTable, count: int, rng: Generator) -> Float32Array:
    """Return the score features of `count` random samples without a confident detection."""
    candidates = table.vectors[table.vectors[:, TOP_SCORE_COLUMN] < CONFIDENT_SCORE, SCORE_COLUMNS]
    empty_frame = np.zeros_like(table.vectors[:1, SCORE_COLUMNS])  # so that there is always a candidate
    candidates = np.vstack((candidates, empty_frame))
    return candidates[rng.integers(len(candidates), size=count)]


def _simulate_departures(table: _SampleTable, rng: Generator) -> _SampleTable:
    """Return clean frames of sparse or dynamic scenes, with the scores of a scene whose objects have left."""
    is_sparse = table.references[:, CONFIDENT_COUNT_COLUMN] < SPARSE_BOX_COUNT
    is_dynamic = table.scene_variability > np.quantile(table.scene_variability, DYNAMIC_SCENE_QUANTILE)
    departures = table.select(table.is_clean & (is_sparse | is_dynamic) & (rng.random(len(table)) < DEPARTURE_FRACTION))
    departures.vectors[:, SCORE_COLUMNS] = _sample_low_confidence_scores(table, len(departures), rng)
    return departures


def _simulate_detector_failures(
    playback: _Playback, fraction: float, reference_pool: Float32Array, rng: Generator
) -> _SampleTable:
    """Return clean images of crowded scenes with their scores scaled down, as from a failed detector."""
    recording, perturbed = playback.recording, playback.perturbed
    is_crowded = recording.feature_vectors[perturbed.frame_indices, CONFIDENT_COUNT_COLUMN] >= CROWDED_BOX_COUNT
    frame_indices = perturbed.frame_indices[is_crowded & (rng.random(len(perturbed)) < fraction)]
    factors = rng.uniform(0, MAX_FAILURE_SCORE_FACTOR, len(frame_indices))
    scores = []
    retention = []
    for frame_index, factor in zip(frame_indices, factors, strict=True):
        clean_scores = recording.scores[frame_index]
        scaled = factor * clean_scores
        scores.append(scaled[scaled >= min(clean_scores.min(), RETAINED_SCORE)])  # the rest is below the score cut-off
        retention.append(np.mean(scaled[clean_scores >= CONFIDENT_SCORE] >= RETAINED_SCORE))
    vectors = recording.feature_vectors[frame_indices]
    sources = vectors[:, :FEATURE_VECTOR_LENGTH].copy()
    vectors[:, :FEATURE_VECTOR_LENGTH] = build_feature_vectors(sources, scores)
    weights = np.full(len(frame_indices), DETECTOR_FAILURE_WEIGHT)
    return playback.build_samples(frame_indices, vectors, sources, np.array(retention), weights, reference_pool, rng)
