"""Train a trajectory predictor in the style of Trajectron++ (Salzmann et al., 2020), without a map. Imports torch."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from sysuq_ros.core.errors import InputError
from sysuq_ros.core.progress import ProgressCallback
from sysuq_ros.experiments.driving.dynamics import HORIZON_STEPS, QUADRATURE_TIMES_S, QUADRATURE_WEIGHTS, TIME_STEP_S
from sysuq_ros.experiments.driving.histories import (
    LATERAL_FEATURES,
    NEIGHBOR_FEATURE_COUNT,
    SPEED_SCALE,
    TARGET_FEATURE_COUNT,
    extract_histories,
)
from sysuq_ros.experiments.driving.predictor import PREDICTOR_LAYOUT, compute_raw_uncertainty
from sysuq_ros.experiments.driving.scenes import Scene
from sysuq_ros.training.export import export_onnx
from sysuq_ros.training.optimization import train_network

MODE_COUNT = 25
HIDDEN_SIZE = 48
BATCH_SIZE = 128
LEARNING_RATE = 4e-3
LABEL_NOISE_M = 0.1  # the standard deviation of labelled positions
DISTANCE_LOSS_WEIGHT = 3.0  # under the likelihood loss alone, the most likely mode is an inaccurate prediction
SIGMA_RANGE_SAMPLE_COUNT = 8000


class PredictorNetwork(nn.Module):
    """An LSTM encoder, and a GRU decoder of Gaussian controls. Exported weights are named after these attributes."""

    def __init__(self) -> None:
        super().__init__()
        self.own = nn.LSTM(TARGET_FEATURE_COUNT, 64, batch_first=True)  # encodes the target
        self.around = nn.LSTM(NEIGHBOR_FEATURE_COUNT, 16, batch_first=True)  # encodes its neighbors
        self.context = nn.Sequential(
            nn.Linear(64 + 16 + TARGET_FEATURE_COUNT, 128), nn.ReLU(), nn.Linear(128, MODE_COUNT + HIDDEN_SIZE)
        )
        self.modes = nn.Parameter(0.5 * torch.randn(MODE_COUNT, HIDDEN_SIZE))
        self.decoder = nn.GRUCell(HIDDEN_SIZE, HIDDEN_SIZE)
        self.start = nn.Linear(HIDDEN_SIZE, 2)
        self.controls = nn.Linear(HIDDEN_SIZE, 5)

    def predict_mixture(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the modes' log probabilities, then by mode and step the displacement, heading and control noise.

        The control noise holds the log standard deviations of turn rate and acceleration, and their correlation.
        """
        target_features = features[..., :TARGET_FEATURE_COUNT]
        neighbor_features = features[..., TARGET_FEATURE_COUNT:]
        encodings = (
            self.own(3 * target_features)[0][:, -1],
            self.around(neighbor_features)[0][:, -1],
            target_features[:, -1],
        )
        context = self.context(torch.cat(encodings, 1))
        decoder_input = (context[:, None, MODE_COUNT:] + self.modes).reshape(-1, HIDDEN_SIZE)
        hidden_state = decoder_input.tanh()
        step_outputs = []
        for _ in range(HORIZON_STEPS):
            hidden_state = self.decoder(decoder_input, hidden_state)
            step_outputs.append(self.controls(hidden_state))
        outputs = torch.stack(step_outputs, 1).reshape(-1, MODE_COUNT, HORIZON_STEPS, 5)
        # A backward difference lags by half a step, so the network corrects the initial heading and speed.
        correction = self.start(decoder_input).reshape(-1, MODE_COUNT, 1, 2)

        turn_rate = 0.2 * outputs[..., 0]
        acceleration = 1.5 * outputs[..., 1]
        heading = 0.05 * correction[..., 0] + TIME_STEP_S * (turn_rate.cumsum(2) - turn_rate)
        initial_speed = SPEED_SCALE * target_features[:, -1, 2, None, None] + 0.5 * correction[..., 1]
        speed = initial_speed + TIME_STEP_S * (acceleration.cumsum(2) - acceleration)
        node_times = torch.tensor(QUADRATURE_TIMES_S)
        node_weights = torch.tensor(QUADRATURE_WEIGHTS)
        node_headings = heading[..., None] + turn_rate[..., None] * node_times
        node_distances = (speed[..., None] + acceleration[..., None] * node_times) * node_weights
        displacements = torch.stack(
            ((node_distances * node_headings.cos()).sum(-1), (node_distances * node_headings.sin()).sum(-1)), -1
        )
        log_stds = (outputs[..., 2:4] + torch.tensor([-3.0, -1.0])).clamp(-6, 2)
        control_noise = torch.cat((log_stds, 0.95 * outputs[..., 4:].tanh()), -1)
        return context[:, :MODE_COUNT].log_softmax(1), displacements, node_headings[..., 1], control_noise

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the modes' probabilities, their positions in the target's body frame, and their control entropy."""
        log_probabilities, displacements, _, noise = self.predict_mixture(features)
        entropy = noise[..., 0] + noise[..., 1] + (1 - noise[..., 2] ** 2).log() / 2 + math.log(2 * math.pi * math.e)
        return log_probabilities.exp(), displacements.cumsum(2), entropy.sum(2)

    def compute_loss(self, features: Tensor, future_positions: Tensor) -> Tensor:
        """Return the mixture's negative log likelihood of `future_positions`, plus its weighted expected distance."""
        log_probabilities, displacements, heading, noise = self.predict_mixture(features)
        # To first order, a control at step j acts on half of that step and on all later steps s up to t.
        t, j, s = torch.meshgrid(*[torch.arange(HORIZON_STEPS)] * 3, indexing="ij")
        sensitivity = (TIME_STEP_S * (s <= t) * ((s > j) + 0.5 * (s == j))).reshape(-1, HORIZON_STEPS).T
        step_derivatives = (
            (0, -displacements[..., 1]),
            (0, displacements[..., 0]),
            (1, TIME_STEP_S * heading.cos()),
            (1, TIME_STEP_S * heading.sin()),
        )
        turn_x, turn_y, accel_x, accel_y = (
            torch.unflatten(derivative @ sensitivity, -1, (HORIZON_STEPS, HORIZON_STEPS))
            * noise[..., None, :, control_index].exp()
            for control_index, derivative in step_derivatives
        )
        rho = noise[..., None, :, 2]
        var_x = (turn_x**2 + accel_x**2 + 2 * rho * turn_x * accel_x).sum(-1) + LABEL_NOISE_M**2
        var_y = (turn_y**2 + accel_y**2 + 2 * rho * turn_y * accel_y).sum(-1) + LABEL_NOISE_M**2
        cov_xy = (turn_x * turn_y + accel_x * accel_y + rho * (turn_x * accel_y + accel_x * turn_y)).sum(-1)
        dx, dy = (displacements.cumsum(2) - future_positions[:, None]).unbind(-1)
        determinant = (var_x * var_y - cov_xy**2).clamp(min=1e-8)
        squared_mahalanobis = (var_y * dx**2 - 2 * cov_xy * dx * dy + var_x * dy**2) / determinant
        mode_nll = (squared_mahalanobis + determinant.log()).sum(2) / 2
        distance = (log_probabilities.exp() * (dx**2 + dy**2 + 1e-6).sqrt().mean(2)).sum(1)
        return (DISTANCE_LOSS_WEIGHT * distance - (log_probabilities - mode_nll).logsumexp(1) / HORIZON_STEPS).mean()


def train_predictor(
    scenes: Sequence[Scene], output_path: Path, *, step_count: int, seed: int, progress: ProgressCallback
) -> None:
    """Train a predictor on `scenes`, and export it to the ONNX file `output_path`."""
    histories = extract_histories(scenes, scored_only=False)
    if len(histories) < BATCH_SIZE:
        raise InputError(f"training requires {BATCH_SIZE} track segments of 4 s, not {len(histories)}: add scenes")
    features = histories.compute_features()
    future_offsets = histories.future_positions - histories.past_poses[:, -1:, :2]
    future_positions = histories.rotate_to_body_frame(future_offsets).astype(np.float32)
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    network = PredictorNetwork()

    def compute_batch_loss() -> Tensor:
        rows = rng.integers(len(features), size=BATCH_SIZE)
        batch_features = features[rows]
        batch_targets = future_positions[rows]
        reflection_signs = rng.choice(np.array([-1, 1], np.float32), (BATCH_SIZE, 1))
        batch_features[..., LATERAL_FEATURES] *= reflection_signs[..., None]
        batch_targets[..., 1] *= reflection_signs
        return network.compute_loss(torch.as_tensor(batch_features), torch.as_tensor(batch_targets))

    train_network(network, compute_batch_loss, step_count, LEARNING_RATE, progress)
    with torch.no_grad():
        probabilities, _, entropies = network(torch.as_tensor(rng.permutation(features)[:SIGMA_RANGE_SAMPLE_COUNT]))
    raw_sigma = compute_raw_uncertainty(probabilities.numpy(), entropies.numpy())
    metadata = {
        "layout": PREDICTOR_LAYOUT,
        "sigma_range": np.quantile(raw_sigma, (0.01, 0.99), axis=1).tolist(),
        "scenes": [scene.name for scene in scenes],
    }
    export_onnx(
        network,
        torch.as_tensor(features[:1]),
        metadata,
        output_path,
        input_name="histories",
        output_names=("chances", "positions", "entropies"),
        dynamic_batch=True,
    )
