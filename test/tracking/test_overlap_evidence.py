from math import ceil, log

import numpy as np
import pytest
from scipy.special import expit, logit
from support.tracking import BOX, track_scores

from sysuq_ros import Tracker, TrackerSettings
from sysuq_ros.tracking.overlap_evidence import find_duplicates

LARGE_BOX = [0, 0, 100, 200]  # contains BOX


@pytest.mark.parametrize("seed", range(10))
def test_find_duplicates_matches_dense_computation(seed):
    rng, count = np.random.default_rng(seed), 20 + 10 * seed  # on both sides of MAX_DENSE_BOX_COUNT
    top_left, sides = rng.uniform(0, 150, (count, 2)), rng.uniform(10, 60, (count, 2))
    corners, scores = np.hstack((top_left, top_left + sides)), rng.integers(1, 9, count) / 10
    extents = np.minimum(corners[:, None, 2:], corners[:, 2:]) - np.maximum(corners[:, None, :2], corners[:, :2])
    ranks = np.argsort(np.argsort(-scores, kind="stable"))
    intersections, areas = extents.clip(0).prod(axis=2) * (ranks < ranks[:, None]), sides.prod(axis=1)

    nested_fractions = np.zeros(count)
    is_duplicate = find_duplicates(corners, scores, 0.3, nested_fractions)
    assert np.array_equal(is_duplicate, (intersections / (areas + areas[:, None] - intersections) > 0.3).any(axis=1))
    assert nested_fractions == pytest.approx((intersections / np.minimum(areas, areas[:, None])).max(axis=1))


@pytest.mark.parametrize(("duplicate_overlap", "expected_labels"), [(1, [0, 1]), (0.6, [1])])
def test_duplicate_overlap_keeps_best_class_of_object(duplicate_overlap, expected_labels):
    tracker = Tracker(settings=TrackerSettings(duplicate_overlap=duplicate_overlap))
    assert tracker.update(BOX * 2, [0.6, 0.8], 0.0, [0, 1]).labels.tolist() == expected_labels


def test_invalid_boxes_suppress_no_detection():
    tracker = Tracker(settings=TrackerSettings(duplicate_overlap=0.01, duplicate_penalty=2))
    invalid_boxes = [[np.nan, 10, 50, 90], [10, 10, np.inf, 90], [50, 90, 10, 10], [20, 20, 20, 20], BOX[0]]
    assert tracker.update(invalid_boxes + BOX, [1, 1, 1, 1, np.nan, 0.9], 0.0).existence == pytest.approx([0.9])


def test_duplicate_penalty_applies_to_lower_scoring_box():
    tracks = Tracker(settings=TrackerSettings(duplicate_penalty=2)).update([*BOX, LARGE_BOX], [0.8, 0.9], 0.0)
    assert tracks.existence == pytest.approx([expit(logit(0.8) - 2), 0.9])


@pytest.mark.parametrize(("occluder", "expected_weight"), [(LARGE_BOX, 0.2), ([300, 0, 400, 200], 1)])
def test_occlusion_discount_delays_end_of_hidden_track(occluder, expected_weight):
    settings = TrackerSettings(occlusion_discount=0.8)
    tracker = Tracker(settings=settings)
    for frame in range(5):
        tracker.update([*BOX, occluder], [0.99, 0.99], frame / 10)
    track_counts = [len(tracker.update([occluder], [0.99], frame / 10)) for frame in range(5, 40)]
    lower_bound, upper_bound = settings.bounds
    miss_count = (upper_bound + settings.headroom - lower_bound) / (-log(settings.miss_ratio) * expected_weight)
    assert track_counts.index(1) + 1 == ceil(miss_count)


def test_confirmed_bonus_sustains_tracks_but_confirms_none():
    settings, low_scores = TrackerSettings(confirmed_bonus=2), [0.2] * 20
    assert track_scores(Tracker(settings=settings), [0.99] * 2 + low_scores)[-1].confirmed.tolist() == [True]
    assert not track_scores(Tracker(), [0.99] * 2 + low_scores)[-1].confirmed.any()
    assert not any(tracks.confirmed.any() for tracks in track_scores(Tracker(settings=settings), low_scores))
