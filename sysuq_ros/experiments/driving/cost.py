"""The five-term cost of Deglurkar et al. (2024), equations 4 to 6, shared by the planner, controller and scoring.

The kernels take `unit_probability`, the array [1.0], as the distribution of a known path, to avoid allocating it.
"""

from math import exp, sqrt
from typing import NamedTuple

import numpy as np

from sysuq_ros.core.arrays import FloatArray
from sysuq_ros.core.jit import jit
from sysuq_ros.experiments.driving.dynamics import HORIZON_STEPS, subtract_angles_jit

COLLISION, GOAL, LANE_OFFSET, HEADING, CONTROL_EFFORT = range(5)  # indices of the cost weights
DEFAULT_WEIGHTS = np.array([20.0, 0.05, 0.3, 0.3, 1.0])
COLLISION_CUTOFF_M = 12.0  # exp(-d^2 / 4) is under 1e-15 at this distance


class PlanningProblem(NamedTuple):
    weights: FloatArray
    goal: FloatArray
    reference: FloatArray  # the lane's x, y and heading at steps 0 to HORIZON_STEPS
    other_paths: FloatArray  # step x axis x vehicle, from step 1; a missing vehicle is beyond COLLISION_CUTOFF_M
    mode_paths: FloatArray  # step x axis x mode: the target vehicle's predicted paths
    mode_probabilities: FloatArray


def compute_planner_weights(planner: str, sigma: FloatArray, avoidance: float) -> FloatArray:
    """Return a row of cost weights for each uncertainty in `sigma`. `planner` is baseline, avoid or lane."""
    weights = np.tile(DEFAULT_WEIGHTS, (len(sigma), 1))
    if planner == "avoid":
        weights[:, COLLISION] *= np.exp(avoidance * sigma)
    elif planner == "lane":
        # Equation 6 times (1 - sigma), which has the same minimum and is defined at sigma = 1.
        weights[:, :LANE_OFFSET] *= (sigma * (1 - sigma))[:, None]
    return weights


@jit
def _compute_collision_cost(
    x: float,
    y: float,
    paths: FloatArray,
    step: int,
    first_path: int,
    probabilities: FloatArray,
    weight: float,
    derivatives: FloatArray,
) -> float:
    """Return weight * exp(-d^2 / 4), and add its gradient and Hessian to `derivatives` unless that is empty.

    d is the expected distance from (x, y) to the paths from `first_path` on, one for each of `probabilities`.
    """
    distance = 0.0
    for mode in range(len(probabilities)):
        path = first_path + mode
        distance += probabilities[mode] * sqrt((x - paths[step, 0, path]) ** 2 + (y - paths[step, 1, path]) ** 2)
    if distance > COLLISION_CUTOFF_M:
        return 0.0
    cost = weight * exp(-distance * distance / 4)
    if len(derivatives):
        dx = dy = dxx = dxy = dyy = 0.0  # partial derivatives of the distance
        for mode in range(len(probabilities)):
            offset_x = x - paths[step, 0, first_path + mode]
            offset_y = y - paths[step, 1, first_path + mode]
            radius = sqrt(offset_x * offset_x + offset_y * offset_y) + 1e-9
            unit_x = offset_x / radius
            unit_y = offset_y / radius
            curvature = probabilities[mode] / radius
            dx = dx + probabilities[mode] * unit_x
            dy = dy + probabilities[mode] * unit_y
            dxx = dxx + curvature * unit_y * unit_y
            dxy = dxy - curvature * unit_x * unit_y
            dyy = dyy + curvature * unit_x * unit_x
        first_derivative = -cost * distance / 2  # of the cost by the distance
        second_derivative = cost * (distance * distance / 4 - 0.5)
        derivatives[4, 0] += first_derivative * dx
        derivatives[4, 1] += first_derivative * dy
        derivatives[0, 0] += second_derivative * dx * dx + first_derivative * dxx
        derivatives[1, 1] += second_derivative * dy * dy + first_derivative * dyy
        derivatives[0, 1] += second_derivative * dx * dy + first_derivative * dxy
        derivatives[1, 0] = derivatives[0, 1]
    return cost


@jit
def compute_state_cost(
    problem: PlanningProblem, states: FloatArray, step: int, derivatives: FloatArray, unit_probability: FloatArray
) -> float:
    """Return the cost of `states[step]`.

    Unless `derivatives` is empty, its first four rows receive the Hessian and its fifth row the gradient.
    """
    weights = problem.weights
    reference = problem.reference
    x = states[step, 0]
    y = states[step, 1]
    goal_weight = weights[GOAL] * (step == HORIZON_STEPS)
    heading_error = subtract_angles_jit(states[step, 2], reference[step, 2])
    cost = 0.0
    if len(derivatives):
        derivatives[:] = 0
        derivatives[4, 2] = 2 * weights[HEADING] * heading_error
        derivatives[2, 2] = 2 * weights[HEADING]
    for axis in range(2):
        lane_error = states[step, axis] - reference[step, axis]
        goal_error = states[step, axis] - problem.goal[axis]
        cost += weights[LANE_OFFSET] * lane_error**2 + goal_weight * goal_error**2
        if len(derivatives):
            derivatives[4, axis] = 2 * (weights[LANE_OFFSET] * lane_error + goal_weight * goal_error)
            derivatives[axis, axis] = 2 * (weights[LANE_OFFSET] + goal_weight)
    if step > 0:
        other_paths = problem.other_paths
        cost += _compute_collision_cost(
            x, y, problem.mode_paths, step - 1, 0, problem.mode_probabilities, weights[COLLISION], derivatives
        )
        for vehicle in range(other_paths.shape[2]):
            if (
                abs(x - other_paths[step - 1, 0, vehicle]) < COLLISION_CUTOFF_M
                and abs(y - other_paths[step - 1, 1, vehicle]) < COLLISION_CUTOFF_M
            ):
                cost += _compute_collision_cost(
                    x, y, other_paths, step - 1, vehicle, unit_probability, weights[COLLISION], derivatives
                )
    return cost + weights[HEADING] * heading_error**2


@jit
def compute_plan_cost(
    problem: PlanningProblem, states: FloatArray, controls: FloatArray, unit_probability: FloatArray, max_cost: float
) -> float:
    """Return the total cost of a plan. No term is negative, so the sum stops early once it exceeds `max_cost`."""
    total = 0.0
    for step in range(HORIZON_STEPS):
        total += problem.weights[CONTROL_EFFORT] * (controls[step, 0] ** 2 + controls[step, 1] ** 2)
    for step in range(HORIZON_STEPS, -1, -1):
        if total > max_cost:
            break
        total += compute_state_cost(problem, states, step, states[:0], unit_probability)
    return total
