"""Extract planning samples from scenes: an ego at one frame, the nearest vehicle as its target, and the lanes ahead."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sysuq_ros.core.arrays import BoolArray, FloatArray, IntArray
from sysuq_ros.core.errors import InputError
from sysuq_ros.experiments.driving.dynamics import HISTORY_STEPS, HORIZON_STEPS, TIME_STEP_S, subtract_angles
from sysuq_ros.experiments.driving.histories import MIN_HISTORY_STEPS, Histories, get_observed_mask, get_pose_windows
from sysuq_ros.experiments.driving.planner import CANDIDATE_ACCELERATIONS, fill_end_states
from sysuq_ros.experiments.driving.scenes import LaneGraph, Scene

MAX_OTHER_VEHICLES = 16
MAX_LANE_COUNT = 4
LANE_SEARCH_RADIUS_M = 4.5
LANE_SEARCH_POINT_COUNT = 48  # the nearest lane points that are tested for each pose
MIN_PATH_LENGTH_M = 1.0  # an ego that moves less over the horizon is parked, and is excluded
MISSING_COORDINATE = 1e9


class PlanningInputs(NamedTuple):
    """The arrays that the stack's kernel reads, with a row for each sample."""

    initial_states: FloatArray
    goals: FloatArray
    references: FloatArray  # the recorded ego poses, projected on the lanes
    end_states: FloatArray  # of the planner's candidates
    other_paths: FloatArray  # sample x step x axis x vehicle; MISSING_COORDINATE where a vehicle is missing
    target_paths: FloatArray  # the target's true future, in the same layout


@dataclass(frozen=True)
class Samples:
    scene_indices: IntArray
    frame_indices: IntArray
    target_distances_m: FloatArray  # at the present frame
    inputs: PlanningInputs
    histories: Histories

    @classmethod
    def concatenate(cls, parts: Sequence["Samples"]) -> "Samples":
        input_columns = zip(*(part.inputs for part in parts), strict=True)
        return cls(
            np.concatenate([part.scene_indices for part in parts]),
            np.concatenate([part.frame_indices for part in parts]),
            np.concatenate([part.target_distances_m for part in parts]),
            PlanningInputs(*(np.ascontiguousarray(np.concatenate(column)) for column in input_columns)),
            Histories.concatenate([part.histories for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.scene_indices)


def extract_samples(scenes: Sequence[Scene], any_ego: bool) -> tuple[Samples, dict[str, int]]:
    """Return the samples of `scenes`, and the count of excluded samples by reason.

    With `any_ego`, every moving vehicle is used as the ego. Otherwise only the recording vehicle is.
    """
    excluded_counts = Counter[str]()
    scene_samples = (_extract_from_scene(scene, index, any_ego, excluded_counts) for index, scene in enumerate(scenes))
    parts = [samples for samples in scene_samples if samples is not None]
    nonzero_counts = dict(+excluded_counts)
    if not parts:
        reasons = ", ".join(f"{reason} ({count})" for reason, count in nonzero_counts.items()) or "no track lasts 4 s"
        raise InputError(
            f"no scene gives a planning sample: {reasons}; see docs/reference/experiments.md for the requirements"
        )
    return Samples.concatenate(parts), nonzero_counts


def _find_candidates(scene: Scene, any_ego: bool) -> tuple[IntArray, IntArray]:
    """Return the ego and frame indices at which a track starts before the frame and lasts until the horizon."""
    is_observed = np.isfinite(scene.poses[..., 0])
    vehicle_count, frame_count = is_observed.shape
    first_frames = is_observed.argmax(axis=1)[:, None]
    last_frames = frame_count - 1 - is_observed[:, ::-1].argmax(axis=1)[:, None]
    frames = np.arange(frame_count)
    is_ego = any_ego | (np.arange(vehicle_count) == scene.ego_index)
    ego_indices, frame_indices = np.nonzero(
        (frames > first_frames) & (frames + HORIZON_STEPS <= last_frames) & is_ego[:, None]
    )
    return ego_indices, frame_indices


def _extract_from_scene(scene: Scene, scene_index: int, any_ego: bool, excluded_counts: Counter[str]) -> Samples | None:
    """Return the samples of `scene`, or None if it has none, and add the excluded ones to `excluded_counts`."""
    windows = get_pose_windows(scene)
    egos, frames = _find_candidates(scene, any_ego)
    ego_poses = windows[egos, frames, HISTORY_STEPS - 1 :]  # from the previous frame to the horizon
    distances = np.linalg.norm(scene.poses[:, frames, :2] - ego_poses[:, 1, :2], axis=2)  # vehicle x sample
    distances[egos, np.arange(len(egos))] = np.nan
    is_eligible = get_observed_mask(scene, MIN_HISTORY_STEPS)[:, frames] & np.isfinite(distances)
    eligible_distances = np.where(is_eligible, distances, np.inf)
    path_lengths = np.linalg.norm(np.diff(ego_poses[:, 1:, :2], axis=1), axis=2).sum(axis=1)
    keep_mask = np.ones(len(egos), bool)

    def exclude_invalid(reason: str, valid_mask: BoolArray | np.bool_) -> None:
        """`reason` is a key of `samples.left_out` in results.json."""
        excluded_counts[reason] += int((keep_mask & ~valid_mask).sum())
        keep_mask[~valid_mask] = False

    exclude_invalid("a gap in the ego's track", np.isfinite(ego_poses).all(axis=(1, 2)))
    exclude_invalid("the ego is parked", path_lengths >= MIN_PATH_LENGTH_M)
    exclude_invalid("no other vehicle with 1.5 s of history and 3 s of future", is_eligible.any(axis=0))
    if scene.lanes is None or not keep_mask.any():
        exclude_invalid("the scene has no lanes", np.zeros(len(egos), bool))
        return None
    references, anchors = _project_on_lanes(scene.lanes, np.nan_to_num(ego_poses[:, 1:]))
    exclude_invalid("no lane along the ego's path", np.isfinite(references).all(axis=(1, 2)))
    rows = np.flatnonzero(keep_mask)
    if len(rows) == 0:
        return None

    ego_poses = ego_poses[rows]
    frames = frames[rows]
    targets = eligible_distances.argmin(axis=0)[rows]
    initial_states = _compute_initial_states(ego_poses)
    goals = ego_poses[:, -1, :2].copy()
    end_states = np.empty((len(rows), MAX_LANE_COUNT, len(CANDIDATE_ACCELERATIONS), 4))
    lane_points, links = scene.lanes.points, scene.lanes.links
    for index, row in enumerate(rows):
        fill_end_states(
            initial_states[index], goals[index], path_lengths[row], anchors[row], lane_points, links, end_states[index]
        )

    future_positions = windows[:, frames, HISTORY_STEPS + 1 :, :2].copy()  # vehicle x sample x step x axis
    future_positions[targets, np.arange(len(rows))] = future_positions[egos[rows], np.arange(len(rows))] = np.nan
    other_paths = _select_nearest_paths(future_positions, ego_poses[:, 2:, :2])
    histories = Histories.from_scene(scene, targets, frames)
    target_paths = histories.future_positions[..., None]
    inputs = PlanningInputs(initial_states, goals, references[rows], end_states, other_paths, target_paths)
    return Samples(np.full(len(rows), scene_index), frames, distances[targets, rows], inputs, histories)


def _compute_initial_states(ego_poses: FloatArray) -> FloatArray:
    """Return the present pose `ego_poses[:, 1]` with the speed along its heading, from a backward difference."""
    displacements = ego_poses[:, 1, :2] - ego_poses[:, 0, :2]
    headings = ego_poses[:, 1, 2]
    speeds = (displacements[:, 0] * np.cos(headings) + displacements[:, 1] * np.sin(headings)) / TIME_STEP_S
    return np.column_stack((ego_poses[:, 1], speeds))


def _select_nearest_paths(future_positions: FloatArray, ego_paths: FloatArray) -> FloatArray:
    """Return sample x step x axis x vehicle for the MAX_OTHER_VEHICLES that pass closest to `ego_paths`."""
    distances = np.nan_to_num(np.linalg.norm(future_positions - ego_paths, axis=3), nan=MISSING_COORDINATE)
    nearest_vehicles = distances.min(axis=2).argsort(axis=0)[:MAX_OTHER_VEHICLES]
    paths = np.nan_to_num(future_positions[nearest_vehicles, np.arange(len(ego_paths))], nan=MISSING_COORDINATE)
    padded_paths = np.full((len(ego_paths), HORIZON_STEPS, 2, MAX_OTHER_VEHICLES), MISSING_COORDINATE)
    padded_paths[..., : len(nearest_vehicles)] = paths.transpose(1, 2, 3, 0)
    return padded_paths


def _project_on_lanes(lanes: LaneGraph, poses: FloatArray) -> tuple[FloatArray, IntArray]:
    """Project `poses` (sample x step x pose) on the nearest lane of similar heading.

    Return the projections (NaN without a lane), and the anchors: the nearest point of each lane next to the last pose.
    """
    distances, point_indices = lanes.tree.query(
        poses[..., :2], LANE_SEARCH_POINT_COUNT, distance_upper_bound=LANE_SEARCH_RADIUS_M
    )
    point_indices = point_indices.clip(max=len(lanes.points) - 1)
    heading_errors = np.abs(subtract_angles(lanes.points[point_indices, 2], poses[..., 2:]))
    is_aligned = np.isfinite(distances) & (heading_errors < np.pi / 4)
    # A lane in the opposite direction is the fallback, for example during overtaking.
    fallback_costs = np.where(heading_errors > 3 * np.pi / 4, distances + LANE_SEARCH_RADIUS_M, np.inf)
    match_costs = np.where(is_aligned, distances, fallback_costs)
    best_indices = np.take_along_axis(point_indices, match_costs.argmin(axis=2)[..., None], 2)[..., 0]
    x, y, heading = np.moveaxis(lanes.points[best_indices], -1, 0)
    heading = np.where(is_aligned.any(axis=2), heading, heading + np.pi)
    longitudinal = (poses[..., 0] - x) * np.cos(heading) + (poses[..., 1] - y) * np.sin(heading)
    projections = np.stack((x + longitudinal * np.cos(heading), y + longitudinal * np.sin(heading), heading), axis=-1)
    projections[np.isinf(match_costs.min(axis=2))] = np.nan

    anchors = np.full((len(poses), MAX_LANE_COUNT), -1)
    for row, (goal_points, aligned_mask) in enumerate(zip(point_indices[:, -1], is_aligned[:, -1], strict=True)):
        aligned_points = goal_points[aligned_mask]
        first_indices = np.sort(np.unique(lanes.lane_indices[aligned_points], return_index=True)[1])[:MAX_LANE_COUNT]
        anchors[row, : len(first_indices)] = aligned_points[first_indices]
    return projections, anchors
