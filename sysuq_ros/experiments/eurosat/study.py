"""Measure APS set sizes and the monitor's alarm delay on EuroSAT, for each network and noise."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from sysuq_ros.conformal.probabilities import apply_temperature, fit_temperature, normalised_entropy
from sysuq_ros.conformal.sets import PredictionSets
from sysuq_ros.core.arrays import BoolArray, FloatArray, IntArray, RgbImage
from sysuq_ros.core.progress import ProgressCallback
from sysuq_ros.experiments.eurosat.networks import (
    CALIBRATION_CASE,
    CLEAN_CASE,
    VALIDATION_CASES,
    CaseProbabilities,
    DatasetSplit,
    load_stored_probabilities,
    predict_probabilities,
    train_eurosat_network,
)
from sysuq_ros.experiments.eurosat.report import EurosatReport
from sysuq_ros.experiments.eurosat.results import CaseRow
from sysuq_ros.experiments.eurosat.settings import EurosatSettings
from sysuq_ros.monitor.monitor import Monitor
from sysuq_ros.recordings.image_directory import read_classification_dataset

ERROR_RATES = (0.05, 0.1, 0.2)
DELAY_TRIAL_COUNT = 21  # odd, so that the median is one of the delays
CLEAN_FRAME_COUNT = 50  # before the distribution shift
MAX_DELAY_FRAMES = 500

Frame = tuple[FloatArray, RgbImage]  # class probabilities, and the image that they were predicted from


def run_eurosat_study(settings: EurosatSettings, progress: ProgressCallback) -> EurosatReport:
    split = DatasetSplit.from_dataset(read_classification_dataset(settings.data_directory))
    # Load the stored logits first, so that an invalid file is rejected before any training.
    stored = {f"{path.stem} (stored)": load_stored_probabilities(path, split) for path in settings.stored_logits}
    probabilities = {}
    reused_models = []
    for name in settings.networks:
        model_path = settings.model_directory / f"{name}.onnx"
        if model_path.exists():
            reused_models.append(model_path)
        else:
            train_eurosat_network(name, model_path, split.training, settings, progress)
        probabilities[name] = predict_probabilities(model_path, split, progress)
    probabilities |= stored
    networks = {name: list(_evaluate_network(cases, split)) for name, cases in probabilities.items()}
    return EurosatReport(networks, split, probabilities, reused_models)


def predict_mapie_sets(
    calibration_probabilities: FloatArray,
    calibration_labels: IntArray,
    test_probabilities: FloatArray,
    error_rate: float,
    random_state: np.random.RandomState,
) -> BoolArray:
    """Return MAPIE's randomized APS sets for `test_probabilities`, as a row x class mask."""
    from mapie.classification import SplitConformalClassifier
    from sklearn.base import BaseEstimator, ClassifierMixin

    class IdentityClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
        """An estimator whose input is the class probabilities."""

        def fit(self, probabilities: FloatArray, _: Any = None) -> "IdentityClassifier":
            self.classes_ = np.arange(probabilities.shape[1])
            return self

        def predict_proba(self, probabilities: FloatArray) -> FloatArray:
            return probabilities

        def predict(self, probabilities: FloatArray) -> IntArray:
            return probabilities.argmax(axis=1)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        estimator = IdentityClassifier().fit(calibration_probabilities)
        model = SplitConformalClassifier(estimator, 1 - error_rate, "aps", prefit=True, random_state=random_state)
        model.conformalize(calibration_probabilities, calibration_labels)
        _, sets = model.predict_set(test_probabilities, conformity_score_params={"include_last_label": "randomized"})
        return sets[:, :, 0]


def _measure_median_delay(monitor: Monitor, clean_frames: Sequence[Frame], noisy_frames: Sequence[Frame]) -> int | None:
    """Return the median count of independent `noisy_frames` until the alarm, or None if it exceeds MAX_DELAY_FRAMES."""
    rng = np.random.default_rng(0)
    delays = []
    for _ in range(DELAY_TRIAL_COUNT):
        monitor.reset()
        for index in rng.integers(len(clean_frames), size=CLEAN_FRAME_COUNT):
            monitor.update(*clean_frames[index])
        indices = rng.integers(len(noisy_frames), size=MAX_DELAY_FRAMES)
        alarms = (monitor.update(*noisy_frames[index]).is_alarm for index in indices)
        delays.append(next((delay for delay, is_alarm in enumerate(alarms, 1) if is_alarm), np.inf))
    median_delay = np.median(delays)
    return int(median_delay) if np.isfinite(median_delay) else None


def _evaluate_network(probabilities_by_case: CaseProbabilities, split: DatasetSplit) -> Iterator[CaseRow]:
    """Yield a row for each of VALIDATION_CASES and ERROR_RATES."""
    calibration = probabilities_by_case[CALIBRATION_CASE]
    calibration_labels = split.calibration.labels
    labels = split.validation.labels
    temperature = fit_temperature(calibration, calibration_labels)
    image_monitor = Monitor.calibrate(calibration, calibration_labels, images=split.get_images(CALIBRATION_CASE))
    score_monitor = Monitor.calibrate(calibration, calibration_labels)
    clean_frames = list(zip(probabilities_by_case[CLEAN_CASE], split.get_images(CLEAN_CASE), strict=True))
    for case, (noise, severity) in VALIDATION_CASES.items():
        probabilities = probabilities_by_case[case]
        noisy_frames = list(zip(probabilities, split.get_images(case), strict=True))
        delay_with_images = _measure_median_delay(image_monitor, clean_frames, noisy_frames)
        delay_from_scores = _measure_median_delay(score_monitor, clean_frames, noisy_frames)
        for error_rate in ERROR_RATES:
            random_state = np.random.RandomState(0)  # reproduces MAPIE's draws
            draws = random_state.uniform(size=len(calibration_labels))
            set_predictor = PredictionSets.calibrate(calibration, calibration_labels, error_rate, draws=draws)
            sets = set_predictor(probabilities, random_state.uniform(size=len(probabilities)))
            mapie_sets = predict_mapie_sets(
                calibration, calibration_labels, probabilities, error_rate, np.random.RandomState(0)
            )
            yield CaseRow(
                noise=noise,
                severity=severity,
                accuracy=float((probabilities.argmax(axis=1) == labels).mean()),
                entropy=float(normalised_entropy(probabilities).mean()),
                scaled_entropy=float(normalised_entropy(apply_temperature(probabilities, temperature)).mean()),
                delay_with_images=delay_with_images,
                delay_from_scores=delay_from_scores,
                error_rate=error_rate,
                threshold=set_predictor.threshold,
                set_size=float(sets.sum(axis=1).mean()),
                mapie_set_size=float(mapie_sets.sum(axis=1).mean()),
                coverage=float(sets[np.arange(len(labels)), labels].mean()),
            )
