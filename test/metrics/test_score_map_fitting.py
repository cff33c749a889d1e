import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from sysuq_ros.core.boxes import Boxes
from sysuq_ros.core.numerics import fit_logistic_regression
from sysuq_ros.metrics.matching import FALSE_POSITIVE
from sysuq_ros.metrics.score_map_fitting import ScoreHistogram, fit_score_map


def simulate_detections(rng, compute_probabilities, detection_count=4000):
    """Return random boxes, and their true-positive probabilities `compute_probabilities(scores, labels, sizes)`."""
    scores, labels = rng.uniform(0.05, 0.99, detection_count), rng.integers(2, size=detection_count)
    sizes = np.exp(rng.uniform(2, 5, detection_count))
    corners = np.outer(sizes, [0, 0, 1, 1])
    boxes = Boxes.from_columns(np.zeros(detection_count), corners, scores, labels, classes=["Car", "bus"])
    return boxes, compute_probabilities(scores, labels, sizes)


def simulate_histogram(rng, compute_probabilities, detection_count=4000):
    boxes, probabilities = simulate_detections(rng, compute_probabilities, detection_count)
    matched_ids = np.where(rng.random(detection_count) < probabilities, 1, FALSE_POSITIVE)
    return ScoreHistogram.from_detections(boxes, matched_ids)


def test_logistic_regression_equals_scikit_learn():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(500, 3))
    outcomes = rng.random(500) < expit(features @ [1, -2, 0.5])
    expected = LogisticRegression(alpha=3, fit_intercept=False, tol=1e-10).fit(features, outcomes).coef_[0]
    actual = fit_logistic_regression(features, 1.0 * outcomes, np.ones(500), np.zeros(3), 3)
    assert actual == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("class_effect", "size_effect"), [(0, 0), (2, 0), (0, 1), (2, 1)])
def test_fit_score_map_recovers_true_model(class_effect, size_effect):
    def compute_probabilities(scores, labels, sizes):
        return expit(2 * np.log(scores) - np.log1p(-scores) - class_effect * labels + size_effect * np.log(sizes / 32))

    rng = np.random.default_rng(0)
    score_map = fit_score_map([simulate_histogram(rng, compute_probabilities) for _ in range(5)])
    boxes, probabilities = simulate_detections(rng, compute_probabilities)
    assert np.abs(score_map.apply(boxes).score - probabilities).mean() < 0.012
    assert sorted(score_map.by_class) == (["bus", "car"] if class_effect else [])
    assert bool(score_map.pooled.size) == bool(size_effect)


@given(st.integers(0, 1000), st.sampled_from([0, 1, 5, 300]), st.floats(-3, 3), st.floats(-8, 8))
def test_fit_score_map_is_strictly_increasing(seed, detection_count, slope, intercept):
    def compute_probabilities(scores, labels, sizes):
        return expit(intercept + 6 * slope * (scores - 0.5))

    rng = np.random.default_rng(seed)
    score_map = fit_score_map([simulate_histogram(rng, compute_probabilities, detection_count) for _ in range(2)])
    scores = np.linspace(0.001, 0.999, 50)
    boxes = Boxes.from_columns(np.zeros(50), np.tile([0, 0, 30, 30], (50, 1)), scores, 0, classes=["car"])
    assert (np.diff(score_map.apply(boxes).score) > 0).all()
