import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask
from sklearn.ensemble import HistGradientBoostingRegressor

from sysuq_ros import perturbation
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.monitor.health_features import (
    ABSOLUTE_FEATURES,
    RELATIVE_FEATURES,
    FeatureHistory,
    build_feature_vector,
    compute_relative_features,
    select_absolute_features,
)
from sysuq_ros.monitor.health_model import TreeEnsemble
from sysuq_ros.monitor.health_samples import count_retained_boxes
from sysuq_ros.monitor.image_features import APPEARANCE_LENGTH, GLOBAL_FEATURES, sort_short_array, summarise_image


def get_named_features(image):
    return dict(zip(GLOBAL_FEATURES, summarise_image(image, True).appearance, strict=False))


def test_tree_ensemble_matches_scikit_learn():
    rng = np.random.default_rng(0)
    rows = rng.integers(40, size=(3000, 4)).astype(np.float32) / 7
    target = (np.sin(rows[:, 0]) * np.cos(rows[:, 1] * rows[:, 3]) + 1) / 2
    regressor = HistGradientBoostingRegressor(max_iter=30).fit(rows, target)
    predict = TreeEnsemble.model_validate_json(
        TreeEnsemble.from_regressor(regressor, "abcd").model_dump_json()
    ).create_predictor("dcba")
    np.testing.assert_allclose(list(map(predict, rows[:, ::-1].copy())), regressor.predict(rows).clip(0, 1), atol=2e-4)


@given(st.integers(0, 10**6))
def test_retained_boxes_match_pycocotools(seed):
    rng = np.random.default_rng(seed)

    def generate_boxes(frame_count):
        corner = rng.uniform(0, 25, (30, 2))
        corners = np.hstack((corner, corner + rng.uniform(15, 25, (30, 2))))
        return Boxes.from_columns(rng.integers(frame_count, size=30), corners, rng.random(30), rng.integers(2, size=30))

    def as_coco(boxes, frame, min_score):
        corners = boxes.corners[(boxes.frame == frame) & (boxes.score >= min_score)]
        return np.hstack((corners[:, :2], corners[:, 2:] - corners[:, :2]))

    clean, perturbed, sources = generate_boxes(5), generate_boxes(8), rng.integers(5, size=8)
    for frame, counts in enumerate(zip(*count_retained_boxes(clean, perturbed, sources), strict=True)):
        expected, actual = as_coco(clean, sources[frame], 0.5), as_coco(perturbed, frame, 0.3)
        overlaps = np.reshape(mask.iou(expected, actual, [0] * len(actual)), (len(expected), len(actual)))
        assert counts == (len(expected), (overlaps >= 0.5).any(axis=1).sum())


@given(st.lists(st.integers(-3, 3).map(float), max_size=60))
def test_sort_short_array_matches_sorted(values):
    assert sort_short_array(np.array(values)).tolist() == sorted(values)


@given(st.integers(2, 70), st.integers(2, 70), st.sampled_from([(), (1,), (3,)]), st.sampled_from([1, 2, 256]))
def test_features_are_finite_for_any_image(height, width, channels, levels):
    image = np.random.default_rng(height).integers(levels, size=(height, width, *channels), dtype=np.uint8)
    appearance = summarise_image(image, True).appearance
    vector, delta_scales = (
        build_feature_vector(appearance, np.array([0.2, 0.9, 0.4, 0.6])),
        np.ones(len(GLOBAL_FEATURES), np.float32),
    )
    relative_features = compute_relative_features(
        vector, *FeatureHistory(vector, delta_scales).update(vector, 0.1), delta_scales
    )
    assert (len(appearance), len(relative_features)) == (APPEARANCE_LENGTH, len(RELATIVE_FEATURES))
    assert np.isfinite([*vector, *relative_features]).all()
    named = dict(zip(ABSOLUTE_FEATURES, select_absolute_features(vector), strict=True))
    assert [named[name] for name in ABSOLUTE_FEATURES[-5:]] == pytest.approx([0.9, 1.37, 2, 3, 1.9 / 3])


def test_appearance_features_match_their_names():
    grey = np.full((192, 256, 3), 128, np.uint8)
    noisy, stripes, half_black = perturbation("gaussian_noise", 20 / 255)(grey), grey.copy(), grey.copy()
    stripes[:, ::2] += 40
    half_black[96:] = 0
    # Two details, each a quarter of a sum of four independent values, with a mean magnitude of sqrt(2 / pi) sigma.
    deviation = 20 * np.linalg.norm([0.299, 0.587, 0.114]) / 2
    detail = np.exp(get_named_features(noisy)["detail at scale 1, rank 24"]) - 0.1
    assert detail == pytest.approx(2 * deviation * np.sqrt(2 / np.pi), rel=0.03)
    assert get_named_features(stripes)["direction at scale 1"] == pytest.approx(np.log(20.1 / 0.1))
    assert get_named_features(half_black)["black share"] == pytest.approx(0.5)
    assert get_named_features(half_black)["grey level at 90%"] == 128 / 64
    assert get_named_features(grey + np.uint8([60, 0, 0]))["redness"] == pytest.approx(3)
