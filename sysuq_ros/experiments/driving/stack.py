"""Run the planner and the controller on many samples, and score the plans against the true future."""

from concurrent.futures import ThreadPoolExecutor
from os import cpu_count
from typing import NamedTuple

import numpy as np

from sysuq_ros.core.arrays import BoolArray, FloatArray
from sysuq_ros.core.jit import jit
from sysuq_ros.experiments.driving.controller import run_ilqr
from sysuq_ros.experiments.driving.cost import DEFAULT_WEIGHTS, PlanningProblem, compute_plan_cost
from sysuq_ros.experiments.driving.dynamics import HORIZON_STEPS
from sysuq_ros.experiments.driving.planner import select_plan
from sysuq_ros.experiments.driving.samples import PlanningInputs

COST_TITLES = {"holistic": "Holistic cost", "safety": "Safety cost"}
HOLISTIC, SAFETY = range(2)  # the columns of `Plans.costs`
BATCH_SIZE = 256  # samples in one task of the thread pool


class Objectives(NamedTuple):
    """The cost weights and the prediction that the stack plans with, with a row for each sample."""

    weights: FloatArray
    mode_paths: FloatArray  # sample x step x axis x mode
    mode_probabilities: FloatArray


class Plans(NamedTuple):
    """The stack's output, with a row for each sample."""

    states: FloatArray
    controls: FloatArray
    is_feasible: BoolArray  # whether the planner had a feasible candidate
    costs: FloatArray  # given the true future of every vehicle


def run_stack(inputs: PlanningInputs, objectives: Objectives, max_iterations: int = 5) -> Plans:
    """Plan every sample, and refine each plan with up to `max_iterations` of iLQR."""
    sample_count = len(inputs.initial_states)
    plans = Plans(
        states=np.empty((sample_count, HORIZON_STEPS + 1, 4)),
        controls=np.empty((sample_count, HORIZON_STEPS, 2)),
        is_feasible=np.empty(sample_count, bool),
        costs=np.empty((sample_count, len(COST_TITLES))),
    )

    def plan_batch(start: int) -> None:
        _fill_plans(start, min(start + BATCH_SIZE, sample_count), inputs, objectives, max_iterations, plans)

    with ThreadPoolExecutor(cpu_count()) as pool:
        list(pool.map(plan_batch, range(0, sample_count, BATCH_SIZE)))
    return plans


def run_oracle_stack(inputs: PlanningInputs, max_iterations: int = 5) -> Plans:
    """Run the baseline stack on the target's true future. Every reported cost is relative to these plans."""
    sample_count = len(inputs.initial_states)
    weights = np.tile(DEFAULT_WEIGHTS, (sample_count, 1))
    return run_stack(inputs, Objectives(weights, inputs.target_paths, np.ones((sample_count, 1))), max_iterations)


@jit
def _fill_plans(
    start: int, stop: int, inputs: PlanningInputs, objectives: Objectives, max_iterations: int, plans: Plans
) -> None:
    """Fill the rows `start:stop` of `plans`."""
    initial_controls = np.empty((HORIZON_STEPS, 2))
    unit_probability = np.ones(1)
    default_weights = DEFAULT_WEIGHTS.copy()
    for row in range(start, stop):
        initial_state = inputs.initial_states[row]
        goal = inputs.goals[row]
        reference = inputs.references[row]
        other_paths = inputs.other_paths[row]
        target_path = inputs.target_paths[row]

        problem = PlanningProblem(
            objectives.weights[row],
            goal,
            reference,
            other_paths,
            objectives.mode_paths[row],
            objectives.mode_probabilities[row],
        )
        end_states = inputs.end_states[row]
        plans.is_feasible[row] = select_plan(problem, initial_state, end_states, initial_controls, unit_probability)
        states, controls = run_ilqr(problem, initial_state, initial_controls, max_iterations, unit_probability)
        plans.states[row] = states
        plans.controls[row] = controls

        true_problem = PlanningProblem(default_weights, goal, reference, other_paths, target_path, unit_probability)
        total_cost = compute_plan_cost(true_problem, states, controls, unit_probability, np.inf)
        plans.costs[row, HOLISTIC] = total_cost / (HORIZON_STEPS + 1)
        plans.costs[row, SAFETY] = -min(
            _compute_min_distance(states, other_paths), _compute_min_distance(states, target_path)
        )


@jit
def _compute_min_distance(states: FloatArray, paths: FloatArray) -> float:
    """Return the minimum distance in metres from `states` to `paths` (step x axis x vehicle, from step 1)."""
    min_squared_distance = np.inf
    for step in range(HORIZON_STEPS):
        for vehicle in range(paths.shape[2]):
            offset_x = states[step + 1, 0] - paths[step, 0, vehicle]
            offset_y = states[step + 1, 1] - paths[step, 1, vehicle]
            min_squared_distance = min(min_squared_distance, offset_x**2 + offset_y**2)
    return min_squared_distance**0.5
