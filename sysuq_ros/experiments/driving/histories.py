"""The predictor's input: the last four seconds of a target vehicle and its neighbors, with backward differences."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import numpy as np
from numpy.typing import NDArray

from sysuq_ros.core.arrays import BoolArray, FloatArray, IntArray
from sysuq_ros.core.jit import jit
from sysuq_ros.experiments.driving.dynamics import (
    HISTORY_STEPS,
    HORIZON_STEPS,
    TIME_STEP_S,
    step_unicycle,
    subtract_angles,
    subtract_angles_jit,
)
from sysuq_ros.experiments.driving.scenes import Scene

MIN_HISTORY_STEPS = 3  # the past frames in which a target must be observed
NEIGHBOR_RADIUS_M = 30.0
TARGET_FEATURE_COUNT = 9
NEIGHBOR_FEATURE_COUNT = 5
SPEED_SCALE = 15.0  # m/s
LATERAL_FEATURES = [1, 3, 5, 6, 7, 10, 12]  # the features that a left-right reflection negates


def get_pose_windows(scene: Scene) -> FloatArray:
    """Return vehicle x frame x window x pose. A window runs from HISTORY_STEPS before to HORIZON_STEPS after."""
    padded_poses = np.pad(scene.poses, ((0, 0), (HISTORY_STEPS, HORIZON_STEPS), (0, 0)), constant_values=np.nan)
    window_length = HISTORY_STEPS + 1 + HORIZON_STEPS
    return np.moveaxis(np.lib.stride_tricks.sliding_window_view(padded_poses, window_length, axis=1), -1, 2)


def get_observed_mask(scene: Scene, history_steps: int) -> BoolArray:
    """Return vehicle x frame: whether the vehicle is observed from `history_steps` before up to the horizon."""
    return np.asarray(np.isfinite(get_pose_windows(scene)[:, :, HISTORY_STEPS - history_steps :, 0]).all(axis=2))


@jit
def _add_control_error(past_poses: FloatArray, acceleration_error: float, turn_rate_error: float) -> FloatArray:
    poses = past_poses.copy()
    states = np.empty((2, 4))
    unused_jacobians = np.empty((1, 2, 4))
    for row in range(len(past_poses)):
        earlier, previous, current = past_poses[row, -3], past_poses[row, -2], past_poses[row, -1]
        previous_speed = (
            (previous[0] - earlier[0]) * np.cos(previous[2]) + (previous[1] - earlier[1]) * np.sin(previous[2])
        ) / TIME_STEP_S
        current_speed = (
            (current[0] - previous[0]) * np.cos(current[2]) + (current[1] - previous[1]) * np.sin(current[2])
        ) / TIME_STEP_S
        states[0, 0] = previous[0]
        states[0, 1] = previous[1]
        states[0, 2] = previous[2]
        states[0, 3] = previous_speed
        for sign, error_scale in ((1, 1.0), (-1, 0.0)):  # the step with the error, minus the step without it
            turn_rate = subtract_angles_jit(current[2], previous[2]) / TIME_STEP_S + error_scale * turn_rate_error
            acceleration = (current_speed - previous_speed) / TIME_STEP_S + error_scale * acceleration_error
            step_unicycle(states, 0, turn_rate, acceleration, unused_jacobians)
            for axis in range(3):
                poses[row, -1, axis] += sign * states[1, axis]
    return poses


@dataclass(frozen=True)
class Histories:
    past_poses: FloatArray  # sample x frame x pose, up to the present; NaN where not observed
    neighbor_sums: FloatArray  # sample x frame x (x, y, vx, vy, 1), summed over the neighbors
    future_positions: FloatArray  # sample x step x (x, y)

    @classmethod
    def from_scene(cls, scene: Scene, vehicles: IntArray, frames: IntArray) -> "Histories":
        """Extract one sample for each pair of indices in `vehicles` and `frames`."""
        windows = get_pose_windows(scene)[:, frames]  # vehicle x sample x frame x pose
        target_windows = windows[vehicles, np.arange(len(frames))]
        past_poses = target_windows[:, : HISTORY_STEPS + 1]
        positions = windows[:, :, : HISTORY_STEPS + 1, :2]
        is_neighbor = np.linalg.norm(positions - past_poses[..., :2], axis=-1) < NEIGHBOR_RADIUS_M
        is_neighbor[vehicles, np.arange(len(frames))] = False
        velocities = np.diff(positions, axis=2, prepend=np.nan) / TIME_STEP_S
        terms = np.concatenate((positions, velocities, np.ones_like(positions[..., :1])), axis=-1)
        neighbor_sums = (np.nan_to_num(terms) * is_neighbor[..., None]).sum(axis=0)
        return cls(past_poses, neighbor_sums, target_windows[:, HISTORY_STEPS + 1 :, :2])

    @classmethod
    def concatenate(cls, parts: Sequence["Histories"]) -> "Histories":
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    def __len__(self) -> int:
        return len(self.past_poses)

    def with_control_error(self, acceleration_error: float, turn_rate_error: float) -> "Histories":
        """Return a copy whose present poses result from these errors in the last control."""
        past_poses = _add_control_error(np.ascontiguousarray(self.past_poses), acceleration_error, turn_rate_error)
        return replace(self, past_poses=past_poses)

    def rotate_to_body_frame(self, vectors: FloatArray) -> FloatArray:
        """Rotate `vectors` (sample x frame x (x, y)) so that x is the target's present heading."""
        rotated = (vectors[..., 0] + 1j * vectors[..., 1]) * np.exp(-1j * self.past_poses[:, -1:, 2])
        return np.stack((rotated.real, rotated.imag), axis=-1)

    def compute_features(self) -> NDArray[np.float32]:
        """Return the network's input, sample x frame x feature: the target's features, then its neighbors'."""
        positions = self.past_poses[..., :2]
        headings = self.past_poses[..., 2:]
        velocities = np.diff(positions, axis=1, prepend=np.nan) / TIME_STEP_S
        target_features = (
            self.rotate_to_body_frame(positions - positions[:, -1:]) / NEIGHBOR_RADIUS_M,
            self.rotate_to_body_frame(velocities) / SPEED_SCALE,
            self.rotate_to_body_frame(np.diff(velocities, axis=1, prepend=np.nan) / TIME_STEP_S) / 4,
            subtract_angles(headings, headings[:, -1:]),
            subtract_angles(np.diff(headings, axis=1, prepend=np.nan), 0.0) / TIME_STEP_S,
            np.isfinite(velocities[..., :1]),
        )
        neighbor_counts = self.neighbor_sums[..., 4:]
        offset_sums = self.neighbor_sums[..., :2] - neighbor_counts * positions
        neighbor_features = (
            self.rotate_to_body_frame(offset_sums) / NEIGHBOR_RADIUS_M / np.maximum(neighbor_counts, 1),
            self.rotate_to_body_frame(self.neighbor_sums[..., 2:4]) / SPEED_SCALE / np.maximum(neighbor_counts, 1),
            np.minimum(neighbor_counts, 5) / 3,
        )
        return np.nan_to_num(np.concatenate((*target_features, *neighbor_features), axis=-1, dtype=np.float32))


def extract_histories(scenes: Sequence[Scene], scored_only: bool) -> Histories:
    """Return every predictable vehicle and frame, or with `scored_only` those that count in the predictor's metrics."""
    parts = []
    for scene in scenes:
        mask = (
            get_observed_mask(scene, MIN_HISTORY_STEPS) & scene.scored_mask
            if scored_only
            else get_observed_mask(scene, 1)
        )
        parts.append(Histories.from_scene(scene, *np.nonzero(mask)))
    return Histories.concatenate(parts)
