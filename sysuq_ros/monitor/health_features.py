"""The inputs of the two health estimates. Training replays the same code over clean video.

A *feature vector* is an image's appearance, followed by the values of SCORE_FEATURES. With a health map, those of
MAP_FEATURES follow, which only the absolute estimate reads. A *reference* is a mean of recent feature vectors.
A *reference delta* is the change since the reference, and a *frame delta* since the previous frame.
The feature names are stored in calibrations, so they cannot change.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from math import ceil, sqrt
from typing import NamedTuple

import numpy as np

from sysuq_ros.core.arrays import FloatArray
from sysuq_ros.core.jit import jit
from sysuq_ros.monitor.image_features import (
    APPEARANCE_LENGTH,
    GLOBAL_FEATURES,
    TILE_COUNT,
    TILE_MAPS,
    Float32Array,
    sort_short_array,
)

CONFIDENT_SCORE = 0.5  # a clean frame's boxes count from this score
RETAINED_SCORE = 0.3  # and are retained if the perturbed frame has a matching box from this score

SCORE_FEATURES = ("top score", "sum of squared scores", "confident boxes", "boxes found", "mean of the top three")
GLOBAL_FEATURE_COUNT = len(GLOBAL_FEATURES)
FEATURE_VECTOR_LENGTH = APPEARANCE_LENGTH + len(SCORE_FEATURES)
SCORE_COLUMNS = slice(APPEARANCE_LENGTH, FEATURE_VECTOR_LENGTH)
TOP_SCORE_COLUMN = APPEARANCE_LENGTH + SCORE_FEATURES.index("top score")
DELTA_RANKS = (
    GLOBAL_FEATURE_COUNT // 2,
    GLOBAL_FEATURE_COUNT * 3 // 4,
    GLOBAL_FEATURE_COUNT * 9 // 10,
    GLOBAL_FEATURE_COUNT - 4,
    GLOBAL_FEATURE_COUNT - 1,
)
TILE_DELTA_RANKS = (12, 24, 38, 46)
RATIO_OFFSET = 0.1  # added to both terms of a ratio of scores, so that 0 over 0 is 1

ABSOLUTE_FEATURES = (*GLOBAL_FEATURES, *SCORE_FEATURES)
RELATIVE_FEATURES = (
    *(f"{name} in appearance, rank {rank}" for name in ("jump", "move") for rank in DELTA_RANKS),
    "restlessness",
    *(
        f"{part} in {name}"
        for name in TILE_MAPS
        for part in (*map("move of rank {}".format, TILE_DELTA_RANKS), "likeness")
    ),
    *(f"{name} {part}" for name in SCORE_FEATURES for part in ("now", "before", "over before")),
)

# As FrameClock counts them, which is at most 0.1 s per frame.
REFERENCE_LAG_S = 1.0  # long enough to detect a fault before it enters the reference
REFERENCE_TIME_CONSTANT_S = 0.5
FRAME_DELTA_TIME_CONSTANT_S = 1.5
# As fractions of the nominal change over one second.
INITIAL_FRAME_DELTA = 0.5
MIN_FRAME_DELTA = 0.1  # so that a slight motion in a static scene is not a large delta


class Baseline(NamedTuple):
    """What a feature vector is compared with."""

    reference: Float32Array  # a mean of the feature vectors of about a second ago
    frame_deltas: Float32Array  # the maximum since then, at each of DELTA_RANKS
    scene_variability: float  # the mean frame delta at that time


class BufferedFrame(NamedTuple):
    feature_vector: Float32Array
    duration_s: float
    frame_deltas: Float32Array
    scene_variability: float


class FeatureHistory:
    """The sliding baseline. `delta_scales` is each global feature's nominal change over a second of clean video."""

    def __init__(self, first_vector: Float32Array, delta_scales: Float32Array) -> None:
        self.reference = first_vector
        self.frame_delta_scales = INITIAL_FRAME_DELTA * delta_scales  # adapts to the scene
        self._delta_scales = delta_scales
        self._min_frame_deltas = MIN_FRAME_DELTA * delta_scales
        self.previous_vector = first_vector
        self._buffer: deque[BufferedFrame] = deque()  # too recent for the reference
        self._buffer_duration_s = 0.0

    def update(self, feature_vector: Float32Array, duration_s: float) -> Baseline:
        """Add a frame, and return its baseline."""
        scales = self.frame_delta_scales
        ranked_deltas = rank_deltas(feature_vector, self.previous_vector, scales)
        scene_variability = float((scales / self._delta_scales).sum()) / GLOBAL_FEATURE_COUNT
        deltas = np.abs(feature_vector[:GLOBAL_FEATURE_COUNT] - self.previous_vector[:GLOBAL_FEATURE_COUNT])
        deltas += self._min_frame_deltas
        self.frame_delta_scales = scales + (duration_s / FRAME_DELTA_TIME_CONSTANT_S) * (deltas - scales)
        self.previous_vector = feature_vector

        self._buffer.append(BufferedFrame(feature_vector, duration_s, ranked_deltas, scene_variability))
        self._buffer_duration_s += duration_s
        while self._buffer_duration_s > REFERENCE_LAG_S + 1e-6:
            oldest = self._buffer.popleft()
            self._buffer_duration_s -= oldest.duration_s
            gain = oldest.duration_s / REFERENCE_TIME_CONSTANT_S
            self.reference = self.reference + gain * (oldest.feature_vector - self.reference)
        max_deltas = np.maximum.reduce([frame.frame_deltas for frame in self._buffer])
        return Baseline(self.reference, max_deltas, self._buffer[0].scene_variability)

    def iter_buffer(self, max_length: int) -> Iterator[BufferedFrame]:
        """Yield the frames that are not yet in the reference. Adjacent ones are merged to stay within `max_length`."""
        frames = list(self._buffer)
        stride = max(ceil(len(frames) / max_length), 1)
        for start in range(0, len(frames), stride):
            group = frames[start : start + stride]
            yield group[0]._replace(
                duration_s=sum(frame.duration_s for frame in group),
                frame_deltas=np.maximum.reduce([frame.frame_deltas for frame in group]),
            )

    def set_buffer(self, frames: Iterable[BufferedFrame]) -> None:
        self._buffer = deque(frames)
        self._buffer_duration_s = sum(frame.duration_s for frame in self._buffer)


def select_absolute_features(feature_vectors: Float32Array) -> Float32Array:
    """Return ABSOLUTE_FEATURES, and any MAP_FEATURES, along the last axis of `feature_vectors`."""
    parts = feature_vectors[..., :GLOBAL_FEATURE_COUNT], feature_vectors[..., APPEARANCE_LENGTH:]
    return np.concatenate(parts, axis=-1)


@jit
def build_feature_vector(appearance: Float32Array, top_scores: FloatArray) -> Float32Array:
    """Return `appearance`, followed by the SCORE_FEATURES of the detections' `top_scores`."""
    first = second = third = sum_of_squares = 0.0
    confident_count = box_count = 0
    for score in top_scores:
        third = max(third, min(second, score))
        second = max(second, min(first, score))
        first = max(first, score)
        sum_of_squares += score * score
        confident_count += score >= CONFIDENT_SCORE
        box_count += score >= RETAINED_SCORE
    vector = np.empty(FEATURE_VECTOR_LENGTH, np.float32)
    for index in range(APPEARANCE_LENGTH):
        vector[index] = appearance[index]
    score_features = (first, sum_of_squares, float(confident_count), float(box_count), (first + second + third) / 3)
    for index, value in enumerate(score_features):
        vector[APPEARANCE_LENGTH + index] = value
    return vector


@jit
def rank_deltas(feature_vector: Float32Array, other_vector: Float32Array, scales: Float32Array) -> Float32Array:
    """Return the absolute differences of the global features, in units of `scales`, at DELTA_RANKS."""
    deltas = np.empty(GLOBAL_FEATURE_COUNT)
    for index in range(GLOBAL_FEATURE_COUNT):
        deltas[index] = abs(feature_vector[index] - other_vector[index]) / scales[index]
    deltas = sort_short_array(deltas)
    return np.array([deltas[rank] for rank in DELTA_RANKS], np.float32)


@jit
def compute_relative_features(
    feature_vector: Float32Array,
    reference: Float32Array,
    frame_deltas: Float32Array,
    scene_variability: float,
    delta_scales: Float32Array,
) -> Float32Array:
    """Return the values of RELATIVE_FEATURES. The middle three parameters are the fields of a Baseline."""
    features: list[float] = [np.float64(value) for value in frame_deltas]
    for value in rank_deltas(feature_vector, reference, delta_scales):
        features.append(value)
    features.append(scene_variability)

    for start in range(GLOBAL_FEATURE_COUNT, APPEARANCE_LENGTH, TILE_COUNT):
        tile_map = feature_vector[start : start + TILE_COUNT]
        reference_map = reference[start : start + TILE_COUNT]
        deltas = np.empty(TILE_COUNT)
        for tile in range(TILE_COUNT):
            deltas[tile] = abs(tile_map[tile] - reference_map[tile])
        deltas = sort_short_array(deltas)
        for rank in TILE_DELTA_RANKS:
            features.append(deltas[rank])
        features.append(_compute_correlation(tile_map, reference_map))  # high under most faults, low after a turn

    for index in range(APPEARANCE_LENGTH, FEATURE_VECTOR_LENGTH):
        features.append(feature_vector[index])
        features.append(reference[index])
        features.append((feature_vector[index] + RATIO_OFFSET) / (reference[index] + RATIO_OFFSET))
    return np.array(features, np.float32)


@jit
def _compute_correlation(first: Float32Array, second: Float32Array) -> float:
    first_mean = first.mean()
    second_mean = second.mean()
    product = first_square = second_square = 0.0
    for tile in range(len(first)):
        product += (first[tile] - first_mean) * (second[tile] - second_mean)
        first_square += (first[tile] - first_mean) ** 2
        second_square += (second[tile] - second_mean) ** 2
    return product / sqrt(first_square * second_square + 1e-3)  # 0 if either is constant
