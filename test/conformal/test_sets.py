import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import betabinom
from support.classifiers import simulate_classifier_outputs

from sysuq_ros import InputError, Monitor, PredictionSets, softmax
from sysuq_ros.experiments.eurosat.study import predict_mapie_sets


@pytest.mark.parametrize("class_count", [3, 10, 200])
@pytest.mark.parametrize("error_rate", [0.05, 0.1, 0.5])
def test_aps_sets_match_mapie_for_same_draws(class_count, error_rate):
    (rows, labels), (test_rows, _) = (
        simulate_classifier_outputs(3000, class_count),
        simulate_classifier_outputs(500, class_count, seed=1),
    )
    rng = np.random.RandomState(7)
    predictor = PredictionSets.calibrate(rows, labels, error_rate, draws=rng.uniform(size=3000))
    expected = predict_mapie_sets(rows, labels, test_rows, error_rate, np.random.RandomState(7))
    assert np.array_equal(predictor(test_rows, rng.uniform(size=500)), expected)


@given(st.integers(0, 999), st.sampled_from(["aps", "lac", "raps"]), st.integers(2, 40), st.booleans())
def test_prediction_sets_match_score_formulas(seed, method, class_count, has_ties):
    rng, (rows, labels) = np.random.default_rng(seed), simulate_classifier_outputs(99, class_count, seed)
    if has_ties:
        rows = rng.multinomial(4, rows) / 4
    draws, order = rng.random(99), np.argsort(-rows, axis=1, kind="stable")
    scores = (
        np.take_along_axis(np.take_along_axis(rows, order, 1).cumsum(1), order.argsort(1), 1) - draws[:, None] * rows
    )
    scores = {"aps": scores, "lac": 1 - rows, "raps": scores + 0.01 * np.maximum(order.argsort(1) - 1, 0)}[method]
    predictor = PredictionSets.calibrate(rows, labels, 0.2, method, draws=draws)
    assert predictor.threshold == pytest.approx(np.sort(scores[np.arange(99), labels])[79])
    is_decided = np.abs(scores - predictor.threshold) > 1e-9
    assert np.array_equal(predictor(rows, draws)[is_decided], (scores <= predictor.threshold)[is_decided])
    assert predictor(rows, draws)[np.arange(99), labels].sum() >= 80


@pytest.mark.parametrize("error_rate", [0.1, 0.5])
@pytest.mark.parametrize("case", ["plain", "two classes", "one-hot", "scaled"])
def test_monitor_sets_reach_nominal_coverage(case, error_rate):
    rows, labels = simulate_classifier_outputs(
        6000, 2 if case == "two classes" else 10, sharpness=30 if case == "one-hot" else 3
    )
    rows = {"one-hot": np.eye(10)[rows.argmax(axis=1)], "scaled": softmax(3 * np.log(rows + 1e-300))}.get(case, rows)
    monitor = Monitor.calibrate(rows[:2000], labels[:2000], error_rate, temperature_scaling=case == "scaled")
    covered_count = sum(
        label in monitor.update(row).labels for row, label in zip(rows[2000:], labels[2000:], strict=True)
    )
    calibration_count = 1500 if case == "scaled" else 2000
    rank = np.ceil((calibration_count + 1) * (1 - error_rate))
    low, high = betabinom.interval(1 - 0.01 / 8, 4000, rank, calibration_count + 1 - rank)
    assert low <= covered_count <= high


def test_calibrate_reports_minimum_sample_count():
    rows, labels = simulate_classifier_outputs(19)
    PredictionSets.calibrate(rows, labels, 0.05)
    with pytest.raises(InputError, match=r"0\.05.* 19 .* 18"):
        PredictionSets.calibrate(rows[:18], labels[:18], 0.05)
