"""Compare APS prediction sets and the monitor with TorchCP and MAPIE, on the same probabilities."""

import sys
from functools import partial
from unittest.mock import MagicMock

import numpy as np
import torch
from mapie.classification import SplitConformalClassifier
from sklearn.base import BaseEstimator, ClassifierMixin

from benchmarks.peers.inputs import simulate_classifier_outputs
from benchmarks.peers.timing import BenchmarkRunner
from sysuq_ros import Monitor, PredictionSets, softmax

ERROR_RATE = 0.1
CALIBRATION_SAMPLE_COUNT = 2000
SINGLE_FRAME_COUNT = 300  # frames that are passed one at a time


class IdentityClassifier(ClassifierMixin, BaseEstimator):
    """Takes probabilities as its features, and returns them."""

    def fit(self, probabilities, _=None):
        self.classes_ = np.arange(probabilities.shape[1])
        return self

    def predict_proba(self, probabilities):
        return probabilities

    def predict(self, probabilities):
        return probabilities.argmax(axis=1)


def calibrate_mapie(probabilities, labels, random_state):
    classifier = IdentityClassifier().fit(probabilities)
    model = SplitConformalClassifier(classifier, 1 - ERROR_RATE, "aps", prefit=True, random_state=random_state)
    model.conformalize(probabilities, labels)
    return lambda rows: model.predict_set(rows, conformity_score_params={"include_last_label": "randomized"})[1]


def calibrate_torchcp(probabilities, labels):
    # TorchCP imports these modules, which classification does not need.
    sys.modules.update(dict.fromkeys(("torchcp.graph", "torchcp.llm", "torchcp.regression", "torchsort"), MagicMock()))
    from torchcp.classification.predictor import SplitPredictor
    from torchcp.classification.score import APS

    torch.manual_seed(0)
    predictor = SplitPredictor(APS(score_type="identity"), alpha=ERROR_RATE, device="cpu")
    predictor.calculate_threshold(torch.from_numpy(probabilities), torch.from_numpy(labels))
    return predictor.predict_with_logits


def assert_similar_set_sizes(actual, reference):
    """Each library uses its own random draws, so only the mean set sizes can agree."""
    actual_size, reference_size = (np.mean([np.asarray(row).sum() for row in sets]) for sets in (actual, reference))
    np.testing.assert_allclose(actual_size, reference_size, rtol=0.15)


def check_sets_match_mapie(calibration_rows, labels, test_rows):
    """With the same random draws, and rows renormalized for MAPIE, the sets must be identical."""
    calibration_rows = softmax(np.log(calibration_rows, dtype=float))
    test_rows = softmax(np.log(test_rows))
    random_state = np.random.RandomState(0)
    draws = random_state.uniform(size=len(calibration_rows))
    sets = PredictionSets.calibrate(calibration_rows, labels, ERROR_RATE, draws=draws)
    expected = calibrate_mapie(calibration_rows, labels, np.random.RandomState(0))(test_rows)[..., 0]
    np.testing.assert_array_equal(sets(test_rows, random_state.uniform(size=len(test_rows))), expected)


def apply_per_frame(function, frames):
    return [function(frame) for frame in frames]


def iter_rows_for_classes(runner: BenchmarkRunner, class_count):
    calibration_rows, labels = simulate_classifier_outputs(CALIBRATION_SAMPLE_COUNT, class_count, 0)
    test_rows, _ = simulate_classifier_outputs(1000 if runner.quick else 10_000, class_count, 1)
    calibration_rows = calibration_rows.astype(np.float32)  # the precision of a network's output
    test_rows = test_rows.astype(np.float32)
    check_sets_match_mapie(calibration_rows, labels, test_rows[:SINGLE_FRAME_COUNT])

    predict_sets = PredictionSets.calibrate(calibration_rows, labels, ERROR_RATE)
    monitor = Monitor.calibrate(calibration_rows, labels, ERROR_RATE)
    predict_torchcp = calibrate_torchcp(calibration_rows, labels)
    predict_mapie = calibrate_mapie(calibration_rows, labels, 0)
    frames = list(test_rows[:SINGLE_FRAME_COUNT, None])
    frame_tensors = list(torch.from_numpy(test_rows[:SINGLE_FRAME_COUNT, None]))
    suffix = f"{class_count:,} classes"
    yield runner.compare(
        f"One APS set, {suffix}",
        2,
        partial(apply_per_frame, predict_sets, frames),
        {"TorchCP": partial(apply_per_frame, predict_torchcp, frame_tensors)},
        assert_similar_set_sizes,
        SINGLE_FRAME_COUNT,
    )
    yield runner.compare(
        f"`Monitor.update`, {suffix}",
        10,
        partial(apply_per_frame, monitor.update, frames),
        {"MAPIE's set alone": partial(apply_per_frame, predict_mapie, frames)},
        lambda readings, sets: assert_similar_set_sizes([reading.set_size for reading in readings], sets),
        SINGLE_FRAME_COUNT,
    )
    yield runner.compare(
        f"APS sets for {len(test_rows):,} frames, {suffix}",
        2,
        partial(predict_sets, test_rows),
        {"TorchCP": partial(predict_torchcp, torch.from_numpy(test_rows)), "MAPIE": partial(predict_mapie, test_rows)},
        assert_similar_set_sizes,
    )


def iter_rows(runner: BenchmarkRunner):
    for class_count in (10, 1000):
        yield from iter_rows_for_classes(runner, class_count)
