from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import solve_ivp
from scipy.optimize import approx_fprime, minimize

from sysuq_ros.experiments.driving.controller import run_ilqr
from sysuq_ros.experiments.driving.cost import (
    DEFAULT_WEIGHTS,
    PlanningProblem,
    compute_plan_cost,
    compute_planner_weights,
    compute_state_cost,
)
from sysuq_ros.experiments.driving.dynamics import MAX_CONTROL, MIN_CONTROL, TIME_STEP_S, step_unicycle
from sysuq_ros.experiments.driving.planner import select_plan
from sysuq_ros.experiments.driving.predictor import Predictor
from sysuq_ros.experiments.driving.samples import extract_samples
from sysuq_ros.experiments.driving.stack import SAFETY, Objectives, run_oracle_stack, run_stack
from sysuq_ros.experiments.driving.traffic_simulation import generate_scene

UNIT_PROBABILITY = np.ones(1)
CONTROL_BOUNDS = list(zip(MIN_CONTROL, MAX_CONTROL, strict=True)) * 6

given_state_and_control = given(st.floats(-3, 3), st.floats(-5, 25), st.floats(-0.7, 0.7), st.floats(-5, 4))
given_seed_and_step = given(st.integers(0, 999), st.sampled_from([0, 3, 6]))


@pytest.fixture(scope="module")
def samples():
    return extract_samples([generate_scene(seed) for seed in range(4)], any_ego=True)[0]


@pytest.fixture(scope="module")
def perturbed_prediction(samples):
    return Predictor()(samples.histories.with_control_error(5, 3))


@pytest.fixture(scope="module")
def planner_plans(samples):
    """The oracle plans without iLQR."""
    return run_oracle_stack(samples.inputs, max_iterations=0)


@pytest.fixture(scope="module")
def control_problems(samples):
    """Forty problems, each with its initial state, the planner's controls and SciPy's minimum cost from those."""
    inputs, prediction = samples.inputs, Predictor()(samples.histories)
    problems = []
    for index, row in enumerate(np.argsort(samples.target_distances_m)[:200:5]):
        problem = PlanningProblem(
            DEFAULT_WEIGHTS,
            inputs.goals[row],
            inputs.references[row],
            inputs.other_paths[row],
            prediction.mode_paths[row],
            prediction.mode_probabilities[row],
        )
        # The offset in heading and speed saturates the controls.
        initial_state = inputs.initial_states[row] + np.array((0, 0, 0.8, 12)) * (index % 4 == 0)
        initial_controls = np.empty((6, 2))
        select_plan(problem, initial_state, inputs.end_states[row], initial_controls, UNIT_PROBABILITY)
        objective = partial(compute_rollout_cost, problem, initial_state)
        reference = minimize(objective, initial_controls.clip(MIN_CONTROL, MAX_CONTROL).ravel(), bounds=CONTROL_BOUNDS)
        problems.append((problem, initial_state, initial_controls, reference.fun))
    return problems


def simulate_rollout(initial_state, controls):
    states, jacobians = np.zeros((len(controls) + 1, 4)), np.empty((len(controls), 2, 4))
    states[0] = initial_state
    for step, control in enumerate(controls):
        step_unicycle(states, step, *control, jacobians)
    return states, jacobians


def compute_rollout_cost(problem, initial_state, flat_controls):
    controls = flat_controls.reshape(6, 2)
    return compute_plan_cost(problem, simulate_rollout(initial_state, controls)[0], controls, UNIT_PROBABILITY, np.inf)


def generate_problem_and_state(seed):
    rng = np.random.default_rng(seed)
    arrays = [rng.normal(0, 2, shape) for shape in (2, (7, 3), (6, 2, 3), (6, 2, 5))]
    return PlanningProblem(DEFAULT_WEIGHTS, *arrays, rng.dirichlet(np.ones(5))), rng.normal(0, 1, 4)


def evaluate_state_cost(problem, step, state):
    """Return the cost, its gradient and its Hessian."""
    derivatives = np.empty((5, 4))
    cost = compute_state_cost(problem, np.tile(state, (7, 1)), step, derivatives, UNIT_PROBABILITY)
    return cost, derivatives[4], derivatives[:4]


@given_state_and_control
def test_step_unicycle_matches_ode_solution(heading, speed, turn_rate, acceleration):
    def compute_derivative(_, state):
        return [state[3] * np.cos(state[2]), state[3] * np.sin(state[2]), turn_rate, acceleration]

    states, _ = simulate_rollout([1, 2, heading, speed], [(turn_rate, acceleration)])
    solution = solve_ivp(compute_derivative, (0, TIME_STEP_S), states[0], rtol=1e-11, atol=1e-11)
    np.testing.assert_allclose(states[1], solution.y[:, -1], atol=1e-7)


@given_state_and_control
def test_step_unicycle_jacobian_matches_finite_differences(heading, speed, turn_rate, acceleration):
    _, jacobians = simulate_rollout([1, 2, heading, speed], [(turn_rate, acceleration)])
    expected = approx_fprime(
        [heading, speed, turn_rate, acceleration], lambda x: simulate_rollout([1, 2, *x[:2]], [x[2:]])[0][1, :2], 1e-7
    )
    np.testing.assert_allclose(jacobians[0], expected, atol=1e-5)


@given_seed_and_step
def test_state_cost_matches_formula(seed, step):
    problem, state = generate_problem_and_state(seed)
    other_distances, mode_distances = (
        np.linalg.norm(paths[step - 1].T - state[:2], axis=1) for paths in (problem.other_paths, problem.mode_paths)
    )
    distances = np.append(other_distances, mode_distances @ problem.mode_probabilities)
    expected = (
        20 * np.exp(-(distances**2) / 4).sum() * (step > 0)
        + 0.05 * ((state[:2] - problem.goal) ** 2).sum() * (step == 6)
        + 0.3 * ((state[:2] - problem.reference[step, :2]) ** 2).sum()
        + 0.3 * np.angle(np.exp(1j * (state[2] - problem.reference[step, 2]))) ** 2
    )
    assert evaluate_state_cost(problem, step, state)[0] == pytest.approx(expected)


@given_seed_and_step
def test_state_cost_derivatives_match_finite_differences(seed, step):
    problem, state = generate_problem_and_state(seed)
    evaluate = partial(evaluate_state_cost, problem, step)
    _, gradient, hessian = evaluate(state)
    np.testing.assert_allclose(gradient, approx_fprime(state, lambda x: evaluate(x)[0], 1e-7), atol=1e-4)
    np.testing.assert_allclose(hessian, approx_fprime(state, lambda x: evaluate(x)[1], 1e-7), atol=1e-3)


def test_avoid_planner_weights_match_equation_5():
    scales = compute_planner_weights("avoid", np.array([0.3]), 2) / DEFAULT_WEIGHTS
    np.testing.assert_allclose(scales[0], [np.exp(0.6), 1, 1, 1, 1])


def test_lane_planner_weights_match_equation_6():
    scales = compute_planner_weights("lane", np.array([0.3, 1.0]), 2) / DEFAULT_WEIGHTS
    np.testing.assert_allclose(scales[0] / 0.7, [0.3, 0.3, 1 / 0.7, 1 / 0.7, 1 / 0.7])
    assert scales[1].tolist() == [0, 0, 1, 1, 1]


@pytest.mark.parametrize(("max_iterations", "tolerance"), [(5, 0.02), (100, 0.001)])
def test_ilqr_reaches_scipy_minimum(control_problems, max_iterations, tolerance):
    relative_gaps, saturated_count = [], 0
    for problem, initial_state, initial_controls, reference_cost in control_problems:
        states, controls = run_ilqr(problem, initial_state, initial_controls, max_iterations, UNIT_PROBABILITY)
        np.testing.assert_allclose(states, simulate_rollout(initial_state, controls)[0])
        cost = compute_rollout_cost(problem, initial_state, controls.ravel())
        relative_gaps.append((cost - reference_cost) / (1 + reference_cost))
        saturated_count += np.isin(controls, (*MIN_CONTROL, *MAX_CONTROL)).any()
    assert np.quantile(relative_gaps, 0.9) < tolerance
    assert saturated_count >= 5


@pytest.mark.parametrize("planner", ["baseline", "avoid", "lane"])
def test_stack_respects_control_limits_under_perturbed_history(samples, perturbed_prediction, planner):
    weights = compute_planner_weights(planner, np.resize([0, 0.5, 1], len(samples)), 5)
    objectives = Objectives(weights, perturbed_prediction.mode_paths, perturbed_prediction.mode_probabilities)
    plans = run_stack(samples.inputs, objectives)
    assert ((plans.controls >= MIN_CONTROL) & (plans.controls <= MAX_CONTROL)).all()
    assert np.isfinite(plans.costs).all()


def test_planner_follows_recorded_path(samples, planner_plans):
    assert planner_plans.is_feasible.mean() > 0.9
    assert np.median(np.linalg.norm(planner_plans.states[:, -1, :2] - samples.inputs.goals, axis=1)) < 1.5


def test_safety_cost_is_negative_minimum_distance(samples, planner_plans):
    all_paths = np.concatenate((samples.inputs.other_paths, samples.inputs.target_paths), axis=3)
    min_distances = np.linalg.norm(all_paths - planner_plans.states[:, 1:, :2, None], axis=2).min(axis=(1, 2))
    np.testing.assert_allclose(planner_plans.costs[:, SAFETY], -min_distances)
