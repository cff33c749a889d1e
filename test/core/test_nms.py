import numpy as np
import pytest

from sysuq_ros.core.boxes import Boxes
from sysuq_ros.core.nms import find_merged_duplicates, sort_by_descending_score

MAX_IOU = 0.4


def compute_reference_iou(first, second):
    intersection = np.prod((np.minimum(first[2:], second[2:]) - np.maximum(first[:2], second[:2])).clip(0))
    return intersection / (np.prod(first[2:] - first[:2]) + np.prod(second[2:] - second[:2]) - intersection)


@pytest.mark.parametrize("seed", range(3))
def test_merged_duplicates_match_greedy_reference(seed):
    rng = np.random.default_rng(seed)
    box_count = 120
    top_left = rng.uniform(0, 30, (box_count, 2))
    original_labels = rng.integers(4, size=box_count)
    boxes = Boxes.from_columns(
        np.sort(rng.choice([0, 1, 3], box_count)),
        np.hstack((top_left, top_left + 20)),
        rng.random(box_count).round(1),  # with ties
        original_labels // 2,
        classes=["a", "b"],
    )
    kept_indices = []
    for index in np.argsort(-boxes.score, kind="stable"):
        if not any(
            (boxes.frame[other], boxes.label[other]) == (boxes.frame[index], boxes.label[index])
            and original_labels[other] != original_labels[index]
            and compute_reference_iou(boxes.corners[other], boxes.corners[index]) > MAX_IOU
            for other in kept_indices
        ):
            kept_indices.append(index)

    assert len(kept_indices) < box_count
    assert np.flatnonzero(~find_merged_duplicates(boxes, original_labels, MAX_IOU)).tolist() == sorted(kept_indices)


@pytest.mark.parametrize("max_iou", [0.05, 0.5, 1.0])
def test_merged_duplicates_match_dense_reference_across_strips(max_iou):
    rng = np.random.default_rng(0)
    box_count = 900
    top_left = rng.uniform(0, 200, (box_count, 2))
    corners = np.hstack((top_left, top_left + np.exp(rng.uniform(2, 4.5, (box_count, 2)))))
    original_labels = rng.integers(-1, 2, size=box_count)  # -1 matches any class
    boxes = Boxes.from_columns(np.zeros(box_count), corners, rng.random(box_count), np.minimum(original_labels, 0))
    sides = (np.minimum(corners[:, None, 2:], corners[:, 2:]) - np.maximum(corners[:, None, :2], corners[:, :2])).clip(
        0
    )
    areas = (corners[:, 2:] - corners[:, :2]).prod(axis=1)
    ious = sides.prod(axis=2) / (areas[:, None] + areas - sides.prod(axis=2))
    conflicts = (ious > max_iou) & (original_labels[:, None] != original_labels)
    kept_mask = np.zeros(box_count, bool)
    for index in np.argsort(-boxes.score):
        kept_mask[index] = not (conflicts[index] & kept_mask).any()
    assert (~find_merged_duplicates(boxes, original_labels, max_iou)).tolist() == kept_mask.tolist()


def test_sort_by_descending_score_equals_stable_argsort():
    rng = np.random.default_rng(0)
    for count in (*range(20), 300, 5000):
        scores = rng.random(count + 3).round(1)
        rows = np.empty(count, np.int64)
        sort_by_descending_score(scores, 2, 2 + count, rows)
        np.testing.assert_array_equal(rows, 2 + np.argsort(-scores[2:-1], kind="stable"))
