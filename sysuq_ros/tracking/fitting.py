"""Fitting of a tracker type's score model on tracks that are known to be real or false."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import log
from typing import NamedTuple

import numpy as np

from sysuq_ros.core.arrays import BoolArray, FloatArray, IntArray, RecordArray
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.jit import jit
from sysuq_ros.core.provenance import Provenance
from sysuq_ros.tracking.fitted_tracker import FittedTracker
from sysuq_ros.tracking.score_models import TrainingSamples, WindowStatistics, compute_window_statistics, push_score
from sysuq_ros.tracking.settings import TrackerSettings
from sysuq_ros.tracking.state import allocate_tracks, create_state
from sysuq_ros.tracking.track_log import TrackLog
from sysuq_ros.tracking.tracker_types import BASELINE_CODE, TrackerType

# Each minimum applies to real tracks and to false tracks.
MIN_TRACK_COUNT = 5
MIN_LATER_SCORE_COUNT = 10


class NotFittableError(InputError):
    """The data has too few real tracks or too few false tracks."""


class TrackCounts(NamedTuple):
    """Totals over either the real tracks or the false tracks."""

    frame_count: int
    miss_count: int
    track_count: int
    later_score_count: int  # excludes each track's first score

    @classmethod
    def from_samples(cls, samples: TrainingSamples, sample_mask: BoolArray) -> "TrackCounts":
        is_hit = samples.is_hit & sample_mask
        masks = (sample_mask, sample_mask & ~is_hit, is_hit & samples.is_first, is_hit & ~samples.is_first)
        return cls(*(int(mask.sum()) for mask in masks))

    @classmethod
    def merge(cls, counts: Iterable["TrackCounts"]) -> "TrackCounts":
        return cls(*map(sum, zip(*counts, strict=True)))

    @property
    def miss_rate(self) -> float:
        return (self.miss_count + 1) / (self.frame_count + 2)  # Laplace's rule of succession, never 0 or 1


@dataclass(frozen=True)
class TrainingStatistics:
    """The sufficient statistics of a recording, whose size does not depend on its length."""

    real_counts: TrackCounts
    false_counts: TrackCounts
    sums: dict[str, FloatArray]  # by tracker type

    @classmethod
    def from_samples(
        cls, chunks: Iterable[TrainingSamples], tracker_types: Sequence[TrackerType]
    ) -> "TrainingStatistics":
        real_counts = []
        false_counts = []
        sums: dict[str, FloatArray] = {}
        for samples in chunks:
            real_counts.append(TrackCounts.from_samples(samples, samples.is_real))
            false_counts.append(TrackCounts.from_samples(samples, ~samples.is_real))
            for tracker_type in tracker_types:
                if tracker_type.trainer:
                    name = tracker_type.name
                    sums[name] = tracker_type.trainer.compute_sums(samples) + sums.get(name, 0)
        return cls(TrackCounts.merge(real_counts), TrackCounts.merge(false_counts), sums)


def extract_training_samples(
    track_log: TrackLog,
    detection_scores: FloatArray,
    tracklet_ids: IntArray,
    is_real: BoolArray,
    settings: TrackerSettings,
) -> TrainingSamples:
    """Return the frames of the tracklets with the sorted `tracklet_ids`, with the score window of `settings`."""
    row_mask = np.isin(track_log.boxes.id, tracklet_ids)
    track_rows = np.searchsorted(tracklet_ids, track_log.boxes.id[row_mask])
    detection_indices = track_log.detection_index[row_mask]
    is_hit = detection_indices >= 0
    scores = np.full(len(detection_indices), np.nan)
    scores[is_hit] = detection_scores[detection_indices[is_hit]]
    tracks = allocate_tracks(len(tracklet_ids), settings)
    before, after = _replay_windows(tracks, track_rows, scores, create_state(BASELINE_CODE, settings))
    return TrainingSamples(is_real[track_rows], scores, WindowStatistics(*before), WindowStatistics(*after))


@jit
def _replay_windows(
    tracks: RecordArray, track_rows: IntArray, scores: FloatArray, state: RecordArray
) -> tuple[FloatArray, FloatArray]:
    """Return the window statistics before and after each of `scores`."""
    config = state[0].config
    before = np.empty((3, len(scores)))
    after = np.empty((3, len(scores)))
    for row in range(len(scores)):
        track = tracks[track_rows[row]]
        before[0, row], before[1, row], before[2, row] = compute_window_statistics(track, config)
        if not np.isnan(scores[row]):
            push_score(track, scores[row], config)
        after[0, row], after[1, row], after[2, row] = compute_window_statistics(track, config)
    return before, after


def fit_from_statistics(
    tracker_type: TrackerType, folds: Sequence[TrainingStatistics], settings: TrackerSettings, provenance: Provenance
) -> FittedTracker:
    """Fit `tracker_type` on all `folds`. Raise NotFittableError if they have too few tracks."""
    assert tracker_type.trainer
    name = tracker_type.name
    real_counts = TrackCounts.merge(fold.real_counts for fold in folds)
    false_counts = TrackCounts.merge(fold.false_counts for fold in folds)
    for track_class, counts in (("real", real_counts), ("false", false_counts)):
        if counts.track_count < MIN_TRACK_COUNT or counts.later_score_count < MIN_LATER_SCORE_COUNT:
            raise NotFittableError(
                f"the {name} tracker needs {MIN_TRACK_COUNT} {track_class} tracks with {MIN_LATER_SCORE_COUNT} later "
                f"detections to fit on, and has {counts.track_count} with {counts.later_score_count}: "
                "add labelled recordings"
            )
    score_model = tracker_type.trainer.fit(np.sum([fold.sums[name] for fold in folds], axis=0))
    parameters = (*_compute_miss_and_hit_log_ratios(real_counts, false_counts), *score_model.tolist())
    return FittedTracker(design=name, settings=settings, origin=provenance, numbers=parameters)


def _compute_miss_and_hit_log_ratios(real_counts: TrackCounts, false_counts: TrackCounts) -> tuple[float, float]:
    false_miss_rate = false_counts.miss_rate
    # A miss must have a negative log ratio, or no track could end.
    real_miss_rate = min(real_counts.miss_rate, false_miss_rate / 2)
    return log(real_miss_rate / false_miss_rate), log((1 - real_miss_rate) / (1 - false_miss_rate))
