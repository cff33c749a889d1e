"""Split EuroSAT, and compute or load each network's class probabilities under each noise."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from zipfile import is_zipfile

import numpy as np

from sysuq_ros.core.arrays import FloatArray, RgbImage
from sysuq_ros.core.errors import InputError, require_training_packages
from sysuq_ros.core.files import stage_output
from sysuq_ros.core.numerics import softmax
from sysuq_ros.core.progress import ProgressCallback
from sysuq_ros.experiments.eurosat.settings import EurosatSettings
from sysuq_ros.inference.model import load_classifier
from sysuq_ros.inference.parallel import map_in_parallel
from sysuq_ros.inference.settings import DetectorSettings
from sysuq_ros.perturbations.perturbation import Perturbation
from sysuq_ros.recordings.image_directory import ClassificationDataset

EUROSAT_IMAGE_COUNT = 27_000
SPLIT_SIZES = (3120, 1140, 21_600)  # calibration, validation and training, as in Bhattacharjee and Jung (2024)
NOISE_TYPES = ("gaussian", "shot", "impulse")
MIN_IMAGE_SIZES = {"inception_v3": 75}

# Case names are also the keys of a file of stored logits. A validation case is a noise type and a severity.
CALIBRATION_CASE = "calib"
CLEAN_CASE = "clean"
VALIDATION_CASES = {CLEAN_CASE: ("none", 0)} | {
    f"{noise}{severity}": (noise, severity) for noise in NOISE_TYPES for severity in range(1, 6)
}

CaseProbabilities = dict[str, FloatArray]  # image x class, for CALIBRATION_CASE and each of VALIDATION_CASES


@dataclass(frozen=True)
class DatasetSplit:
    calibration: ClassificationDataset
    validation: ClassificationDataset
    training: ClassificationDataset

    @classmethod
    def from_dataset(cls, dataset: ClassificationDataset) -> "DatasetSplit":
        """Split a seeded permutation of `dataset` in the proportions of SPLIT_SIZES."""
        order = np.random.default_rng(0).permutation(len(dataset.files))
        calibration_count, validation_count, training_count = (
            round(size * len(order) / EUROSAT_IMAGE_COUNT) for size in SPLIT_SIZES
        )
        return cls(
            dataset.select_rows(order[:calibration_count]),
            dataset.select_rows(order[calibration_count : calibration_count + validation_count]),
            dataset.select_rows(order[-training_count:]),
        )

    @cached_property
    def _calibration_images(self) -> list[RgbImage]:
        return _read_images(self.calibration)

    @cached_property
    def _validation_images(self) -> list[RgbImage]:
        return _read_images(self.validation)

    def get_images(self, case: str) -> list[RgbImage]:
        """Return the calibration images, or the validation images with the noise of `case`."""
        if case == CALIBRATION_CASE:
            return self._calibration_images
        noise, severity = VALIDATION_CASES[case]
        images = self._validation_images
        return list(map(Perturbation(f"{noise}_noise", severity=severity), images)) if severity else images


def _read_images(dataset: ClassificationDataset) -> list[RgbImage]:
    return list(map(dataset.read_image, range(len(dataset.files))))


def predict_probabilities(model_path: Path, split: DatasetSplit, progress: ProgressCallback) -> CaseProbabilities:
    classifier = load_classifier(DetectorSettings(model=model_path))
    if classifier.classes != split.training.classes:
        raise InputError(f"{model_path} was trained on other classes: delete it, so that it is trained again")
    image_count = len(split.calibration.files) + len(VALIDATION_CASES) * len(split.validation.files)
    advance = progress(model_path.stem, image_count)
    return {
        case: np.array(list(map_in_parallel(classifier, split.get_images(case), advance)))
        for case in (CALIBRATION_CASE, *VALIDATION_CASES)
    }


def load_stored_probabilities(path: Path, split: DatasetSplit) -> CaseProbabilities:
    """Read an .npz file that holds logits under each case name, with rows in the order of `split`."""
    if not is_zipfile(path):
        raise InputError(f"{path} is not an .npz file: check the path, and see docs/reference/experiments.md")
    validation_count = len(split.validation.labels)
    with np.load(path, allow_pickle=False) as arrays:
        has_all_keys = {CALIBRATION_CASE, "y", *VALIDATION_CASES} <= set(arrays.files)
        if not (has_all_keys and np.array_equal(arrays["y"][:validation_count], split.validation.labels)):
            raise InputError(f"{path} does not hold logits for this split: see docs/reference/experiments.md")
        logits_by_case = {CALIBRATION_CASE: arrays[CALIBRATION_CASE]}
        logits_by_case |= {case: arrays[case][:validation_count] for case in VALIDATION_CASES}
    for case, logits in logits_by_case.items():
        row_count = len(split.calibration.labels) if case == CALIBRATION_CASE else validation_count
        expected_shape = (row_count, len(split.validation.classes))
        if logits.shape != expected_shape:
            raise InputError(
                f"{path}: '{case}' has shape {logits.shape}, not {expected_shape}: see docs/reference/experiments.md"
            )
    return {case: softmax(logits) for case, logits in logits_by_case.items()}


def train_eurosat_network(
    name: str, model_path: Path, dataset: ClassificationDataset, settings: EurosatSettings, progress: ProgressCallback
) -> None:
    """Train the timm network `name` on `dataset`, and write it to `model_path`."""
    require_training_packages("torch", "timm")
    from sysuq_ros.training.classifier import train_classifier

    with stage_output(model_path) as staging_path:
        train_classifier(
            dataset,
            staging_path,
            network_name=name,
            pretrained=name not in settings.from_scratch,
            epochs=settings.epochs,
            image_size=max(settings.image_size, MIN_IMAGE_SIZES.get(name, 0)),
            seed=0,
            progress=progress,
        )
