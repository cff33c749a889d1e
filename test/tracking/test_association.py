import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment
from support.tracking import BOX

from sysuq_ros import InputError, Tracker, TrackerSettings
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.core.class_mapping import build_class_mapping
from sysuq_ros.core.matching import solve_assignment


def make_duplicate_boxes(count):
    return np.tile([0.0, 0, 20, 20], (count, 1)), np.random.default_rng(0).uniform(0.6, 1, count)


def test_association_prefers_box_of_equal_height():
    tracker = Tracker()
    tracker.update([[0, 0, 50, 100]], [0.9], 0.0)
    shorter, shifted = [0, 0, 50, 75], [12, 0, 62, 100]  # the first has the higher IoU
    assert tracker.update([shorter, shifted], [0.9, 0.9], 0.1).detections.tolist() == [1, 0]


def test_association_separates_overlapping_boxes_of_different_classes():
    tracker = Tracker()
    tracker.update(BOX, [0.9], 0.0, labels=[0])
    tracks = tracker.update([[10, 45, 50, 110]], [0.9], 0.1, labels=[1])  # such as a bicycle under its rider
    assert (tracks.ids.tolist(), tracks.labels.tolist(), tracks.detections.tolist()) == ([1, 2], [0, 1], [-1, 0])


def test_track_with_alternating_labels_takes_majority_label():
    tracker = Tracker()
    for frame, label in enumerate([1, 0, 0, 1, 0, 0, 0, 1]):
        tracks = tracker.update([[10, 10, 70, 50]], [0.8], frame / 10, [label])
    assert (tracks.ids.tolist(), tracks.confirmed.tolist(), tracks.labels.tolist()) == ([1], [True], [0])


def test_class_mapping_suppresses_duplicate_detections_of_merged_classes():
    corners = [[0, 0, 20, 20], [1, 0, 21, 20], [0, 1, 20, 21], [100, 0, 120, 20], [0, 0, 20, 20]]
    boxes = Boxes.from_columns(
        [0, 0, 0, 0, 1], corners, [0.8, 0.9, 0.7, 0.5, 0.6], [0, 1, 2, 0, 0], classes=["van", "truck", "dog"]
    )
    mapping = build_class_mapping((), False, boxes.classes, {"van": "car", "truck": "car", "dog": "dog"})
    assert mapping.map_detections(boxes).score.tolist() == [0.9, 0.7, 0.5, 0.6]
    assert len(mapping.map_boxes(boxes)) == 5


def test_association_assigns_one_track_to_each_duplicate_box():
    corners, scores = make_duplicate_boxes(1200)
    tracker = Tracker()
    for frame in range(3):
        tracks = tracker.update(corners, scores, frame / 10)
    assert sorted(tracks.detections) == list(range(1200))


def test_association_rejects_too_many_overlapping_pairs():
    corners, scores = make_duplicate_boxes(6000)
    tracker = Tracker()
    tracker.update(corners, scores, 0.0)
    with pytest.raises(InputError, match="non-maximum suppression"):
        tracker.update(corners, scores, 0.1)


def test_assignment_matches_scipy_on_dense_weights():
    weights = np.random.default_rng(0).random((300, 300))
    rows, columns = np.indices(weights.shape).reshape(2, -1)
    expected = weights[linear_sum_assignment(weights, maximize=True)].sum()
    assert weights.ravel()[solve_assignment(rows, columns, weights.ravel())].sum() == pytest.approx(expected)


@pytest.mark.parametrize(("label_memory", "label_inertia", "expected_count"), [(5, 1, 10), (50, 1, 20), (5, 2, 20)])
def test_label_outlasts_votes_for_other_class(label_memory, label_inertia, expected_count):
    tracker = Tracker(settings=TrackerSettings(label_memory=label_memory, label_inertia=label_inertia))
    labels = [tracker.update(BOX, [0.5], frame / 10, [int(frame >= 20)]).labels[0] for frame in range(60)]
    assert labels[20:].count(0) == expected_count
