"""Seeded road traffic: a four-way junction, and a curved three-lane highway with lane changes.

Planar points are complex numbers here, so that multiplying by 1j rotates by a right angle.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from sysuq_ros.core.arrays import FloatArray
from sysuq_ros.experiments.driving.dynamics import TIME_STEP_S
from sysuq_ros.experiments.driving.scenes import LaneGraph, Scene, resample_centerline

FRAME_COUNT = 40
LANE_WIDTH_M = 3.5
ARM_LENGTH_M = 120.0  # from the center of the junction
JUNCTION_RADIUS_M = 11.0
MAX_VEHICLE_COUNT = 8
MIN_SEPARATION_M = 3.0
FIRST_TRAINING_SEED = 1_000_000  # the scenes of a study have lower seeds


class RoadNetwork(NamedTuple):
    lanes: LaneGraph
    routes: list[FloatArray]  # centerlines from an entry to an exit


def generate_scene(seed: int) -> Scene:
    """Return a junction scene for an even `seed`, and a highway scene for an odd one."""
    rng = np.random.default_rng(seed)
    is_junction = seed % 2 == 0
    lanes, routes = _build_junction() if is_junction else _build_highway()
    tracks = list[FloatArray]()
    for _ in range(6 * MAX_VEHICLE_COUNT):
        track = _simulate_vehicle(rng, routes, is_junction)
        if not any((np.linalg.norm(track[:, :2] - other[:, :2], axis=1) < MIN_SEPARATION_M).any() for other in tracks):
            tracks.append(track)
        if len(tracks) == MAX_VEHICLE_COUNT:
            break
    return Scene(f"generated_{seed}", np.array(tracks), 0, np.ones((len(tracks), FRAME_COUNT), bool), lanes)


def _build_lane(points: np.ndarray) -> FloatArray:
    return resample_centerline(np.column_stack((points.real, points.imag)))


@cache
def _build_junction() -> RoadNetwork:
    lanes = {}
    successors = dict[str, list[str]]()
    route_lane_names = []
    t = np.linspace(0, 1, 30)  # the parameter of the quadratic Bezier curve of a turn
    lane_offset = -0.5j * LANE_WIDTH_M
    for arm in range(4):
        lanes[f"in{arm}"] = _build_lane(1j**arm * (np.array([-ARM_LENGTH_M, -JUNCTION_RADIUS_M]) + lane_offset))
        lanes[f"out{arm}"] = _build_lane(1j**arm * (np.array([JUNCTION_RADIUS_M, ARM_LENGTH_M]) + lane_offset))
        for turn in (-1, 0, 1):
            name = f"turn{arm}{turn}"
            exit_arm = (arm + turn) % 4
            start = -JUNCTION_RADIUS_M + lane_offset
            control_point = turn * LANE_WIDTH_M / 2 + lane_offset
            end = 1j**turn * (JUNCTION_RADIUS_M + lane_offset)
            lanes[name] = _build_lane(1j**arm * ((1 - t) ** 2 * start + 2 * t * (1 - t) * control_point + t**2 * end))
            successors.setdefault(f"in{arm}", []).append(name)
            successors[name] = [f"out{exit_arm}"]
            route_lane_names.append((f"in{arm}", name, f"out{exit_arm}"))
    routes = [resample_centerline(np.vstack([lanes[name][:, :2] for name in names])) for names in route_lane_names]
    return RoadNetwork(LaneGraph(lanes, successors), routes)


@cache
def _build_highway() -> RoadNetwork:
    unit_arc = np.exp(1j * np.linspace(0, 1.1, 200))
    lanes = {str(index): _build_lane((400 + index * LANE_WIDTH_M) * unit_arc) for index in range(3)}
    return RoadNetwork(LaneGraph(lanes, {}), list(lanes.values()))


def _simulate_arc_lengths(rng: np.random.Generator, route: FloatArray, is_junction: bool) -> list[float]:
    """Return the distance along `route` at each of FRAME_COUNT + 1 frames.

    The desired speed is a random walk. The vehicle slows for curves, and may yield at the junction.
    """
    desired_speed = rng.uniform(5, 11) if is_junction else rng.uniform(8, 14)
    headings = np.unwrap(route[:, 2])
    curvature = np.abs(np.diff(headings, append=headings[-1]))
    arc_length = rng.uniform(0, 90)
    speed = desired_speed
    stop_line_m = ARM_LENGTH_M - JUNCTION_RADIUS_M
    yield_end_frame = rng.uniform(8, 26) if is_junction and rng.random() < 0.35 else 0
    arc_lengths = []
    for frame in range(FRAME_COUNT + 1):
        arc_lengths.append(arc_length)
        desired_speed = float(np.clip(desired_speed + rng.normal(0, 0.45), 3, 16))
        max_curvature_ahead = curvature[int(arc_length) : int(arc_length) + 16].max(initial=0)
        speed_limit = min(desired_speed, (2.5 / (max_curvature_ahead + 1e-6)) ** 0.5)
        if frame < yield_end_frame and arc_length < stop_line_m:
            speed_limit = min(speed_limit, (3 * max(stop_line_m - 5 - arc_length, 0)) ** 0.5)
        speed = max(speed + TIME_STEP_S * float(np.clip(speed_limit - speed, -3.5, 2)), 0)
        arc_length += speed * TIME_STEP_S
    return arc_lengths


def _simulate_vehicle(rng: np.random.Generator, routes: list[FloatArray], is_junction: bool) -> FloatArray:
    """Return frame x (x, y, heading) on one of `routes`, with measurement noise, and NaN past the route's end."""
    route_index = rng.integers(len(routes))
    route = routes[route_index]
    arc_lengths = _simulate_arc_lengths(rng, route, is_junction)

    def interpolate_positions(centerline: FloatArray) -> np.ndarray:
        indices = np.array(arc_lengths) * len(centerline) / len(route)
        return np.interp(indices, np.arange(len(centerline)), centerline[:, 0] + 1j * centerline[:, 1], right=np.nan)

    positions = interpolate_positions(route)
    if not is_junction and rng.random() < 0.6:  # a lane change, blended with smoothstep
        blend = np.clip((np.arange(FRAME_COUNT + 1) - rng.uniform(0, FRAME_COUNT - 8)) / rng.uniform(6, 10), 0, 1)
        adjacent_route = routes[1 if route_index != 1 else rng.choice((0, 2))]
        positions += blend**2 * (3 - 2 * blend) * (interpolate_positions(adjacent_route) - positions)
    displacements = np.diff(positions)
    lane_headings = route[np.minimum(arc_lengths[1:], len(route) - 1).astype(int), 2]
    headings = lane_headings if is_junction else np.angle(displacements)
    noisy_positions = positions[1:] + [1, 1j] @ rng.normal(0, 0.04, (2, FRAME_COUNT))
    poses = np.column_stack((noisy_positions.real, noisy_positions.imag, headings + rng.normal(0, 0.01, FRAME_COUNT)))
    return np.where(np.isnan(displacements)[:, None], np.nan, poses)
