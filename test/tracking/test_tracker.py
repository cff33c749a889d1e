import numpy as np
import pytest
from support.stored import STORED_DIRECTORY
from support.tracking import BOX, track_scores

from sysuq_ros import InputError, Tracker, TrackerSettings
from sysuq_ros.tracking.state import allocate_tracks
from sysuq_ros.tracking.tracker import needs_fallback_tracker
from sysuq_ros.tracking.tracker_types import TRACKER_TYPES


@pytest.mark.parametrize("type_name", TRACKER_TYPES)
def test_replay_equals_frame_by_frame_updates(type_name, street_dataset, fitted_trackers):
    recording, fitted = street_dataset.load_recording(0), fitted_trackers.get(type_name)
    log = Tracker(type_name, fitted).replay(recording.detections, recording.times_s)
    assert log.confirmed.sum() > 300
    tracker = Tracker(type_name, fitted)
    for frame, stamp_s in enumerate(recording.times_s):
        detections, row_mask = recording.detections.select_frame(frame), log.boxes.frame == frame
        tracks = tracker.update(detections.corners, detections.score, stamp_s)
        assert np.array_equal(tracks.boxes, log.boxes.corners[row_mask])
        assert np.array_equal(tracks.ids, log.published_id[row_mask])
        assert np.array_equal(tracks.lives, log.boxes.id[row_mask])
        assert np.array_equal(tracks.existence, log.boxes.score[row_mask])
        assert np.array_equal(tracks.confirmed, log.confirmed[row_mask])


@pytest.mark.parametrize(("miss_count", "expected_id"), [(10, 1), (25, 2)])
def test_tracker_reidentifies_lost_track_as_tentative_within_memory(miss_count, expected_id):
    *_, lost, redetected = frames = track_scores(Tracker(), [0.9] * 5 + [None] * miss_count + [0.8])
    assert frames[4].confirmed.tolist() == [True]
    assert len(lost) == 0
    assert redetected.ids.tolist() == [expected_id]
    assert redetected.lives.tolist() == [2]
    assert redetected.confirmed.tolist() == [False]
    assert redetected.existence == pytest.approx([0.8])


def test_trackers_number_tracks_independently():
    first, second = Tracker(), Tracker()
    first.update(BOX, [0.9], 0.0)
    assert second.update(BOX, [0.9], 0.0).ids.tolist() == [1]


def test_update_ignores_invalid_boxes():
    reference, tracker = Tracker(), Tracker()
    invalid_boxes = [[np.nan, 10, 50, 90], [10, 10, np.inf, 90], [50, 90, 10, 10], [10, 10, 10, 10], BOX[0]]
    for stamp_s in range(4):
        expected = reference.update(BOX, [0.9], stamp_s)
        actual = tracker.update(invalid_boxes + BOX, [1, 1, 1, 1, np.nan, 0.9], stamp_s)
        assert np.array_equal(actual.boxes, expected.boxes)
        assert np.array_equal(actual.existence, expected.existence)


def test_table_resize_preserves_all_results():
    tracker, boxes = Tracker(), np.arange(5000.0)[:, None] * 100 + BOX
    box_counts = (1, 10, 900, 1200, 5000, 5000)
    frames = [tracker.update(boxes[:count], [0.9] * count, frame / 10) for frame, count in enumerate(box_counts)]
    for count, tracks in zip(box_counts, frames, strict=True):
        assert tracks.ids.tolist() == list(range(1, count + 1))
        np.testing.assert_allclose(tracks.boxes, boxes[:count])


def test_update_ends_tracks_only_at_large_time_steps():
    tracker = Tracker()
    stamps_s = (100.0, 100.1, 100.1, 100.05, 0.0, 0.1, 60.0)
    ids = [tracker.update(BOX, [0.9], stamp_s).ids.tolist() for stamp_s in stamps_s]
    assert ids == [[1], [1], [1], [1], [2], [2], [3]]


@pytest.mark.parametrize(
    ("boxes", "scores", "stamp_s", "pattern"),
    [
        (BOX, [37.0], 0.1, r"scores.*\[0, 1\]"),
        (BOX, [0.5, 0.5], 0.1, r"scores.*\(2,\)"),
        ([1, 2, 3], [1], 0.1, r"boxes.*\(3,\)"),
        (BOX, [1], np.nan, "stamp.*nan"),
    ],
)
def test_update_rejects_invalid_input_without_side_effects(boxes, scores, stamp_s, pattern):
    tracker = Tracker()
    tracker.update(BOX, [0.8], 0.0)
    with pytest.raises(InputError, match=pattern):
        tracker.update(boxes, scores, stamp_s)
    assert tracker.update(BOX, [0.5], 0.1).existence == pytest.approx([0.8])


def test_trainable_type_requires_fitted_file():
    with pytest.raises(InputError, match="sysuq fit --tracker histogram"):
        Tracker("histogram")


def test_tracker_rejects_file_of_other_type(fitted_trackers):
    with pytest.raises(InputError, match="regression tracker, not histogram"):
        Tracker("histogram", fitted_trackers["regression"])


def test_tracker_rejects_window_that_differs_from_fit(fitted_trackers):
    with pytest.raises(InputError, match="window 5, not 9"):
        Tracker("histogram", fitted_trackers["histogram"], TrackerSettings(window=9))


@pytest.mark.parametrize("type_name", ["regression", "histogram"])
def test_tracker_loads_file_format_1(type_name):
    tracker = Tracker(type_name, fitted=STORED_DIRECTORY / f"{type_name}-1.json")
    assert track_scores(tracker, [0.9] * 5)[-1].confirmed.tolist() == [True]


@pytest.mark.parametrize(("min_score", "expected"), [(0.1, False), (0.5, False), (0.95, True)])
def test_fallback_tracker_is_needed_at_high_min_score(min_score, expected):
    assert needs_fallback_tracker(Tracker(settings=TrackerSettings(min_score=min_score))) is expected


@pytest.mark.parametrize("type_name", TRACKER_TYPES)
def test_tracks_do_not_depend_on_uninitialized_rows(type_name, fitted_trackers):
    results = []
    for fill_byte in (0, 255):  # the second makes every float NaN
        tracker = Tracker(type_name, fitted_trackers.get(type_name))
        tracker._table = allocate_tracks(100, tracker.settings)
        tracker._table.view(np.uint8)[:] = fill_byte
        frames = track_scores(tracker, [0.99] * 6 + [None] * 8 + [0.9] * 3)
        results.append([(tracks.ids.tolist(), tracks.existence.tolist(), tracks.boxes.tolist()) for tracks in frames])
    assert results[0] == results[1]
