"""The sampling planner: fit cubic splines to end states on the lanes, and select the cheapest feasible one."""

from math import atan2, cos, hypot, sin

import numpy as np

from sysuq_ros.core.arrays import FloatArray, IntArray
from sysuq_ros.core.jit import jit
from sysuq_ros.experiments.driving.cost import PlanningProblem, compute_plan_cost
from sysuq_ros.experiments.driving.dynamics import HORIZON_STEPS, TIME_STEP_S

CANDIDATE_ACCELERATIONS = (-3.0, -2.0, -1.0, -0.5, 0.0, 0.5, 1.0, 2.0)  # m/s^2
LATERAL_OFFSETS_M = (-0.5, 0.0, 0.5)
HORIZON_S = TIME_STEP_S * HORIZON_STEPS
MAX_TRAVERSED_POINTS = 1000  # from one anchor, since lanes can form a loop
STANDSTILL_SPEED = 1e-4  # m/s; below it the direction of travel is undefined

# The feasibility limits of a candidate.
MAX_SPEED = 30.0  # m/s
MAX_DECELERATION = 6.0  # m/s^2
MAX_ACCELERATION = 4.0  # m/s^2
MAX_LATERAL_ACCELERATION = 8.0  # m/s^2, about the friction limit of tyres on a dry road
MAX_CURVATURE = 0.5  # 1/m


@jit
def fill_end_states(
    initial_state: FloatArray,
    goal: FloatArray,
    path_length_m: float,
    anchors: IntArray,
    lane_points: FloatArray,
    links: IntArray,
    end_states: FloatArray,
) -> None:
    """Fill `end_states` (anchor x acceleration x state), with NaN where the ego would reverse or the lanes end.

    An anchor is the index of a lane point next to `goal`, or -1. The recorded ego reaches `goal` after
    `path_length_m`. `links` holds the predecessor and successor of each of `lane_points`, across lanes too.
    """
    end_states[:] = np.nan
    for lane in range(len(anchors)):
        for candidate in range(len(CANDIDATE_ACCELERATIONS) if anchors[lane] >= 0 else 0):
            point = anchors[lane]
            end_speed = initial_state[3] + CANDIDATE_ACCELERATIONS[candidate] * HORIZON_S
            anchor_x, anchor_y, heading = lane_points[point, 0], lane_points[point, 1], lane_points[point, 2]
            anchor_to_goal_m = (goal[0] - anchor_x) * cos(heading) + (goal[1] - anchor_y) * sin(heading)
            remaining_m = (initial_state[3] + end_speed) * HORIZON_S / 2 - path_length_m + anchor_to_goal_m
            direction = int(remaining_m > 0)  # the column of `links`
            for _ in range(MAX_TRAVERSED_POINTS):
                next_point = links[point, direction]
                spacing_m = hypot(
                    lane_points[next_point, 0] - lane_points[point, 0],
                    lane_points[next_point, 1] - lane_points[point, 1],
                )
                if next_point < 0 or abs(remaining_m) < spacing_m:
                    break
                point = next_point
                remaining_m = remaining_m + (spacing_m if direction == 0 else -spacing_m)
            if end_speed >= 0 and (links[point, direction] >= 0 or abs(remaining_m) < 1):
                heading = lane_points[point, 2]
                end_states[lane, candidate, 0] = lane_points[point, 0] + remaining_m * cos(heading)
                end_states[lane, candidate, 1] = lane_points[point, 1] + remaining_m * sin(heading)
                end_states[lane, candidate, 2] = heading
                end_states[lane, candidate, 3] = end_speed


@jit
def _fit_spline(
    initial_state: FloatArray, end_state: FloatArray, lateral_offset_m: float, states: FloatArray, controls: FloatArray
) -> bool:
    """Fill `states` and `controls` from the Hermite spline p + u t + b t^2 + c t^3, and return its feasibility."""
    ux = initial_state[3] * cos(initial_state[2])
    uy = initial_state[3] * sin(initial_state[2])
    end_cos = cos(end_state[2])
    end_sin = sin(end_state[2])
    displacement_x = end_state[0] - lateral_offset_m * end_sin - initial_state[0]
    displacement_y = end_state[1] + lateral_offset_m * end_cos - initial_state[1]
    end_vx = end_state[3] * end_cos
    end_vy = end_state[3] * end_sin
    bx = (3 * displacement_x / HORIZON_S - 2 * ux - end_vx) / HORIZON_S
    by = (3 * displacement_y / HORIZON_S - 2 * uy - end_vy) / HORIZON_S
    cx = (ux + end_vx - 2 * displacement_x / HORIZON_S) / HORIZON_S**2
    cy = (uy + end_vy - 2 * displacement_y / HORIZON_S) / HORIZON_S**2
    heading = initial_state[2]
    previous_turn_rate = 0.0
    previous_acceleration = 0.0
    for step in range(HORIZON_STEPS + 1):
        t = step * TIME_STEP_S
        vx = ux + t * (2 * bx + 3 * cx * t)
        vy = uy + t * (2 * by + 3 * cy * t)
        ax = 2 * bx + 6 * cx * t
        ay = 2 * by + 6 * cy * t
        speed = (vx * vx + vy * vy) ** 0.5
        acceleration = (vx * ax + vy * ay) / max(speed, STANDSTILL_SPEED)
        turn_rate = (vx * ay - vy * ax) / max(speed, STANDSTILL_SPEED) ** 2
        is_speed_feasible = speed < MAX_SPEED and -MAX_DECELERATION <= acceleration <= MAX_ACCELERATION
        is_turn_feasible = (
            abs(turn_rate * speed) <= MAX_LATERAL_ACCELERATION and abs(turn_rate) <= MAX_CURVATURE * speed
        )
        if not (is_speed_feasible and is_turn_feasible):
            return False
        heading = atan2(vy, vx) if speed > STANDSTILL_SPEED else heading
        states[step, 0] = initial_state[0] + t * (ux + t * (bx + t * cx))
        states[step, 1] = initial_state[1] + t * (uy + t * (by + t * cy))
        states[step, 2] = heading
        states[step, 3] = speed
        if step:
            controls[step - 1, 0] = (turn_rate + previous_turn_rate) / 2
            controls[step - 1, 1] = (acceleration + previous_acceleration) / 2
        previous_turn_rate = turn_rate
        previous_acceleration = acceleration
    return True


@jit
def select_plan(
    problem: PlanningProblem,
    initial_state: FloatArray,
    end_states: FloatArray,
    best_controls: FloatArray,
    unit_probability: FloatArray,
) -> bool:
    """Fill `best_controls` from the cheapest feasible candidate, or with zeros, and return whether one exists."""
    states = np.empty((HORIZON_STEPS + 1, 4))
    controls = np.empty((HORIZON_STEPS, 2))
    min_cost = np.inf
    best_controls[:] = 0
    for lane in range(end_states.shape[0]):
        for candidate in range(end_states.shape[1]):
            if np.isnan(end_states[lane, candidate, 0]):
                continue
            for lateral_offset_m in LATERAL_OFFSETS_M:
                if _fit_spline(initial_state, end_states[lane, candidate], lateral_offset_m, states, controls):
                    cost = compute_plan_cost(problem, states, controls, unit_probability, min_cost)
                    if cost < min_cost:
                        min_cost = cost
                        for step in range(HORIZON_STEPS):
                            best_controls[step, 0], best_controls[step, 1] = controls[step, 0], controls[step, 1]
    return min_cost < np.inf
