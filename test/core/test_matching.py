import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.mask import iou as compute_coco_iou
from scipy.optimize import linear_sum_assignment

from sysuq_ros.core.matching import find_overlaps, solve_assignment


def convert_from_coco(boxes):
    return np.hstack((boxes[:, :2], boxes[:, :2] + boxes[:, 2:]))


def to_dense_matrix(rows, columns, values, size):
    matrix = np.zeros((size, size))
    matrix[rows, columns] = values
    return matrix


@pytest.mark.parametrize("has_ties", [False, True])
def test_solve_assignment_reaches_scipy_optimum(has_ties):
    rng = np.random.default_rng(0)
    for _ in range(1500):
        shape = rng.integers(1, 25, 2)
        weights = rng.integers(0, 4, shape) / 3 if has_ties else rng.random(shape)
        weights *= rng.random(shape) < rng.random()
        rows, columns = np.nonzero((weights > 0) | (rng.random(shape) < 0.1))
        pairs = solve_assignment(rows + 5, columns + 3, weights[rows, columns])
        matched_weights = weights[rows, columns][pairs]
        assert len(set(rows[pairs])) == len(set(columns[pairs])) == len(pairs)
        assert (matched_weights > 0).all()
        assert matched_weights.sum() == pytest.approx(weights[linear_sum_assignment(-weights)].sum())


@given(st.integers(0, 999), st.integers(1, 150), st.sampled_from([20, 200, 2000]))
def test_find_overlaps_matches_pycocotools_within_class(seed, box_count, image_size):
    rng = np.random.default_rng(seed)
    a, b = (np.hstack((rng.uniform(0, image_size, (box_count, 2)), rng.uniform(1, 60, (box_count, 2)))) for _ in "ab")
    a_labels, b_labels = rng.integers(-1, 2, (2, box_count))
    is_compatible = (a_labels[:, None] == b_labels) | (a_labels[:, None] < 0) | (b_labels < 0)
    expected = compute_coco_iou(a, b, [0] * box_count) * is_compatible
    offsets = np.array([0, box_count])
    rows, columns, ious = find_overlaps(
        convert_from_coco(a), a_labels, offsets, convert_from_coco(b), b_labels, offsets, 0.0
    )
    np.testing.assert_allclose(to_dense_matrix(rows, columns, ious, box_count), expected, atol=1e-12)
    assert (np.diff(rows) >= 0).all()


@given(st.integers(0, 999), st.sampled_from([0.0, 4.0, 300.0]), st.sampled_from([0, np.nan, np.inf, -np.inf, 1e300]))
def test_find_overlaps_finds_every_pair_despite_outliers(seed, margin, invalid_coordinate):
    rng = np.random.default_rng(seed)
    offsets = np.array([0, 1, 1, 40, 90])
    a, b = (np.hstack((rng.uniform(-900, 900, (90, 2)), rng.lognormal(3, 1.5, (90, 2)))) for _ in "ab")
    frame = np.repeat(range(4), np.diff(offsets))
    padding = margin * np.array([-1, -1, 2, 2])
    expected = compute_coco_iou(a + padding, b + padding, [0] * 90) * (frame[:, None] == frame)
    a, b = convert_from_coco(a), convert_from_coco(b)
    b[-1, rng.integers(4)] = invalid_coordinate
    labels = np.full(90, -1)
    actual = to_dense_matrix(*find_overlaps(a, labels, offsets, b, labels, offsets, margin), 90)
    np.testing.assert_allclose(actual[:, :-1], expected[:, :-1], atol=1e-12)
