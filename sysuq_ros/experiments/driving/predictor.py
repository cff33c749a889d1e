"""Run a trained trajectory predictor, which gives 25 modes and two uncertainty measures for each target vehicle."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.special import entr

from sysuq_ros.core.arrays import FloatArray
from sysuq_ros.core.errors import InputError
from sysuq_ros.experiments.driving.histories import Histories
from sysuq_ros.inference.onnx_model import OnnxModel

PREDICTOR_LAYOUT = "trajectory_predictor"
DEFAULT_MODEL_PATH = Path(__file__).parents[2] / "models" / "traffic.onnx"  # trained on simulated traffic
UNCERTAINTY_MEASURES = ("sigma_ml", "sigma_k")
BATCH_SIZE = 256


@dataclass(frozen=True)
class Prediction:
    mode_paths: FloatArray  # sample x step x axis x mode
    mode_probabilities: FloatArray  # sample x mode
    sigma: dict[str, FloatArray]  # by uncertainty measure, from 0 to 1

    def compute_errors(self, future_positions: FloatArray) -> FloatArray:
        """Return sample x step: the distance from the most likely mode to `future_positions`."""
        top_paths = self.mode_paths[np.arange(len(self.mode_paths)), :, :, self.mode_probabilities.argmax(axis=1)]
        return np.linalg.norm(top_paths - future_positions, axis=2)


def compute_raw_uncertainty(mode_probabilities: FloatArray, mode_entropies: FloatArray) -> FloatArray:
    """Return a row for each of UNCERTAINTY_MEASURES, before scaling.

    sigma_ml is the entropy of the most likely mode's Gaussians, and sigma_k the entropy of `mode_probabilities`.
    """
    top_entropies = mode_entropies[np.arange(len(mode_probabilities)), mode_probabilities.argmax(axis=1)]
    return np.array([top_entropies, entr(mode_probabilities).sum(axis=1)])


class Predictor:
    def __init__(self, model_path: Path = DEFAULT_MODEL_PATH, device: str = "auto") -> None:
        self.model = OnnxModel(model_path, device)
        metadata = self.model.metadata
        if metadata.get("layout") != PREDICTOR_LAYOUT:
            raise InputError(f"{model_path} is not a trajectory predictor: create one with `sysuq train predictor`")
        self.training_scene_names: list[str] = json.loads(metadata["scenes"])
        self._min_sigma, self._max_sigma = np.array(json.loads(metadata["sigma_range"]))[:, :, None]
        (features_input,) = self.model.inputs
        self.model.warm_up({features_input.name: np.zeros((1, *features_input.shape[1:]))})

    def __call__(self, histories: Histories) -> Prediction:
        features = histories.compute_features()
        input_name = self.model.input_names[0]
        batch_outputs = (
            self.model.run({input_name: features[start : start + BATCH_SIZE]})
            for start in range(0, len(features), BATCH_SIZE)
        )
        probabilities, body_positions, entropies = (
            np.concatenate(batches, dtype=np.float64) for batches in zip(*batch_outputs, strict=True)
        )
        x, y, heading = histories.past_poses[:, -1].T[:, :, None, None]
        cos = np.cos(heading)
        sin = np.sin(heading)
        longitudinal, lateral = body_positions.transpose(3, 0, 2, 1)
        mode_paths = np.stack((x + cos * longitudinal - sin * lateral, y + sin * longitudinal + cos * lateral), axis=2)
        raw_sigma = compute_raw_uncertainty(probabilities, entropies)
        sigma = ((raw_sigma - self._min_sigma) / (self._max_sigma - self._min_sigma + 1e-9)).clip(0, 1)
        sigma_by_measure = dict(zip(UNCERTAINTY_MEASURES, sigma, strict=True))
        return Prediction(np.ascontiguousarray(mode_paths), probabilities, sigma_by_measure)
