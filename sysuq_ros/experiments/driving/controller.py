"""Box-constrained iLQR (Tassa et al., 2014) on the planner's cost, initialized with the planner's controls."""

import numpy as np

from sysuq_ros.core.arrays import FloatArray
from sysuq_ros.core.jit import jit
from sysuq_ros.experiments.driving.cost import CONTROL_EFFORT, PlanningProblem, compute_plan_cost, compute_state_cost
from sysuq_ros.experiments.driving.dynamics import HORIZON_STEPS, MAX_CONTROL, MIN_CONTROL, TIME_STEP_S, step_unicycle

MIN_EIGENVALUE = 0.5  # regularizes the control Hessian, which the collision term can make indefinite
CONVERGENCE_TOLERANCE = 0.01  # on the norm of the feedforward step
BACKTRACKING_FACTOR = 0.2
MAX_LINE_SEARCH_STEPS = 5


@jit
def _solve_box_qp(
    a: float, b: float, c: float, g: float, h: float, lower: tuple[float, float], upper: tuple[float, float]
) -> tuple[float, float]:
    """Return the (u, v) between `lower` and `upper` that minimizes (a u^2 + 2 b u v + c v^2) / 2 + g u + h v."""
    u = (b * h - c * g) / (a * c - b * b)
    v = (b * g - a * h) / (a * c - b * b)
    if lower[0] <= u <= upper[0] and lower[1] <= v <= upper[1]:
        return u, v
    minimizer = (0.0, 0.0)
    min_objective = np.inf
    for edge in range(4):
        if edge < 2:
            u = lower[0] if edge else upper[0]
            v = min(max(-(h + b * u) / c, lower[1]), upper[1])
        else:
            v = lower[1] if edge == 2 else upper[1]
            u = min(max(-(g + b * v) / a, lower[0]), upper[0])
        objective = (a * u * u + 2 * b * u * v + c * v * v) / 2 + g * u + h * v
        if objective < min_objective:
            minimizer = (u, v)
            min_objective = objective
    return minimizer


@jit
def _run_backward_pass(
    problem: PlanningProblem,
    states: FloatArray,
    controls: FloatArray,
    jacobians: FloatArray,
    gains: FloatArray,
    unit_probability: FloatArray,
) -> None:
    """Fill `gains` (step x control x 5) with four feedback gains on the state, followed by the feedforward step."""
    value = np.empty((5, 4))  # V, the value function's Hessian, above its gradient
    cost_derivatives = np.empty((5, 4))  # l, in the same layout
    f = np.zeros((4, 6))  # the Jacobian of the dynamics by (state, control)
    q = np.empty((7, 6))  # over (state, control): the Hessian f' V f + l, above the gradient
    value_times_f = np.empty((4, 6))
    f[0, 0] = f[1, 1] = f[2, 2] = f[3, 3] = 1.0
    f[2, 4] = f[3, 5] = TIME_STEP_S
    compute_state_cost(problem, states, HORIZON_STEPS, value, unit_probability)
    effort_curvature = 2 * problem.weights[CONTROL_EFFORT]
    for step in range(HORIZON_STEPS - 1, -1, -1):
        compute_state_cost(problem, states, step, cost_derivatives, unit_probability)
        for i in range(2):
            for j in range(4):
                f[i, 2 + j] = jacobians[step, i, j]
        for j in range(6):
            for i in range(4):
                value_times_f[i, j] = (
                    value[i, 0] * f[0, j] + value[i, 1] * f[1, j] + value[i, 2] * f[2, j] + value[i, 3] * f[3, j]
                )
            q[6, j] = cost_derivatives[4, j] if j < 4 else effort_curvature * controls[step, j - 4]
            for i in range(4):
                q[6, j] += value[4, i] * f[i, j]
            for i in range(6):
                stage_hessian = cost_derivatives[i, j] if i < 4 and j < 4 else effort_curvature * (i == j)
                q[i, j] = (
                    stage_hessian
                    + f[0, i] * value_times_f[0, j]
                    + f[1, i] * value_times_f[1, j]
                    + f[2, i] * value_times_f[2, j]
                    + f[3, i] * value_times_f[3, j]
                )

        # [[a, b], [b, c]] is the regularized control Hessian.
        smallest_eigenvalue = (q[4, 4] + q[5, 5]) / 2 - ((q[4, 4] - q[5, 5]) ** 2 / 4 + q[4, 5] ** 2) ** 0.5
        regularization = max(MIN_EIGENVALUE, abs(smallest_eigenvalue)) - smallest_eigenvalue
        a = q[4, 4] + regularization
        b = q[4, 5]
        c = q[5, 5] + regularization
        lower = (MIN_CONTROL[0] - controls[step, 0], MIN_CONTROL[1] - controls[step, 1])
        upper = (MAX_CONTROL[0] - controls[step, 0], MAX_CONTROL[1] - controls[step, 1])
        u, v = _solve_box_qp(a, b, c, q[6, 4], q[6, 5], lower, upper)
        is_u_free, is_v_free = lower[0] < u < upper[0], lower[1] < v < upper[1]  # a saturated control has no feedback
        coupling = b * (is_u_free and is_v_free)
        gains[step, 0, 4] = u
        gains[step, 1, 4] = v
        for j in range(4):
            gains[step, 0, j] = is_u_free * (coupling * q[5, j] - c * q[4, j]) / (a * c - coupling**2)
            gains[step, 1, j] = is_v_free * (coupling * q[4, j] - a * q[5, j]) / (a * c - coupling**2)
        for i in range(5):  # row 4 of `value` (the gradient) corresponds to column 4 of `gains` (the feedforward step)
            row, gain_u, gain_v = (i, gains[step, 0, i], gains[step, 1, i]) if i < 4 else (6, u, v)
            for j in range(4):
                value[i, j] = q[row, j] + gain_u * q[4, j] + gain_v * q[5, j]
                value[i, j] += (q[row, 4] + a * gain_u + b * gain_v) * gains[step, 0, j]
                value[i, j] += (q[row, 5] + b * gain_u + c * gain_v) * gains[step, 1, j]


@jit
def _run_forward_pass(
    states: FloatArray,
    controls: FloatArray,
    gains: FloatArray,
    step_size: float,
    new_states: FloatArray,
    new_controls: FloatArray,
    jacobians: FloatArray,
) -> None:
    """Roll out the policy `gains` around `states` and `controls`, into `new_states`, `new_controls` and `jacobians`."""
    for step in range(HORIZON_STEPS):
        for i in range(2):
            control = controls[step, i] + step_size * gains[step, i, 4]
            for j in range(4):
                control += gains[step, i, j] * (new_states[step, j] - states[step, j])
            new_controls[step, i] = min(max(control, MIN_CONTROL[i]), MAX_CONTROL[i])
        step_unicycle(new_states, step, new_controls[step, 0], new_controls[step, 1], jacobians)


@jit
def run_ilqr(
    problem: PlanningProblem,
    initial_state: FloatArray,
    initial_controls: FloatArray,
    max_iterations: int,
    unit_probability: FloatArray,
) -> tuple[FloatArray, FloatArray]:
    """Return states and controls within the limits, which cost no more than the clamped `initial_controls`."""
    states = np.zeros((HORIZON_STEPS + 1, 4))
    trial_states = np.zeros((HORIZON_STEPS + 1, 4))
    controls = np.empty((HORIZON_STEPS, 2))
    trial_controls = np.empty((HORIZON_STEPS, 2))
    jacobians = np.empty((HORIZON_STEPS, 2, 4))
    gains = np.zeros((HORIZON_STEPS, 2, 5))
    for j in range(4):
        states[0, j] = trial_states[0, j] = initial_state[j]
    _run_forward_pass(states, initial_controls, gains, 0.0, states, controls, jacobians)
    cost = compute_plan_cost(problem, states, controls, unit_probability, np.inf)
    for _ in range(max_iterations):
        _run_backward_pass(problem, states, controls, jacobians, gains, unit_probability)
        previous_cost = cost
        for attempt in range(MAX_LINE_SEARCH_STEPS):
            step_size = BACKTRACKING_FACTOR**attempt
            _run_forward_pass(states, controls, gains, step_size, trial_states, trial_controls, jacobians)
            trial_cost = compute_plan_cost(problem, trial_states, trial_controls, unit_probability, cost)
            if trial_cost < cost:
                cost = trial_cost
                states, trial_states = trial_states, states
                controls, trial_controls = trial_controls, controls
                break
        squared_step_norm = 0.0
        for step in range(HORIZON_STEPS):
            squared_step_norm += gains[step, 0, 4] ** 2 + gains[step, 1, 4] ** 2
        if cost == previous_cost or squared_step_norm < CONVERGENCE_TOLERANCE**2:
            break
    return states, controls
