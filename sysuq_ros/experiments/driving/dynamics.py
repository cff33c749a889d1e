"""Unicycle dynamics with state (x, y, heading, speed) and piecewise constant control (turn rate, acceleration).

x' = x + integral of (v + a t) cos(heading + w t) dt. Three Gauss-Legendre nodes give the integral to about a nanometre
within the control limits, and unlike the closed form they need no special case for a turn rate near zero.
"""

from math import cos, pi, sin
from typing import Any

from sysuq_ros.core.arrays import FloatArray
from sysuq_ros.core.jit import jit

TIME_STEP_S = 0.5
HORIZON_STEPS = 6
HISTORY_STEPS = 8  # the past steps in the predictor's input
MIN_CONTROL = (-0.7, -5.0)  # rad/s, m/s^2
MAX_CONTROL = (0.7, 4.0)
QUADRATURE_TIMES_S = (TIME_STEP_S * (1 - 0.6**0.5) / 2, TIME_STEP_S / 2, TIME_STEP_S * (1 + 0.6**0.5) / 2)
QUADRATURE_WEIGHTS = (TIME_STEP_S * 5 / 18, TIME_STEP_S * 8 / 18, TIME_STEP_S * 5 / 18)


def subtract_angles(first: Any, second: Any) -> Any:
    """Return `first - second`, wrapped to [-pi, pi)."""
    return (first - second + pi) % (2 * pi) - pi


subtract_angles_jit = jit(subtract_angles)


@jit
def step_unicycle(states: FloatArray, step: int, turn_rate: float, acceleration: float, jacobians: FloatArray) -> None:
    """Integrate `states[step]` into `states[step + 1]`.

    `jacobians[step]` receives the derivatives of the new x and y by heading, speed, `turn_rate` and `acceleration`.
    """
    x, y, heading, speed = states[step, 0], states[step, 1], states[step, 2], states[step, 3]
    for column in range(4):
        jacobians[step, 0, column] = jacobians[step, 1, column] = 0.0
    for node in range(3):
        time_s = QUADRATURE_TIMES_S[node]
        node_speed = speed + acceleration * time_s
        weighted_cos = QUADRATURE_WEIGHTS[node] * cos(heading + turn_rate * time_s)
        weighted_sin = QUADRATURE_WEIGHTS[node] * sin(heading + turn_rate * time_s)
        x = x + node_speed * weighted_cos
        y = y + node_speed * weighted_sin
        for axis, tangent, normal in ((0, weighted_cos, -weighted_sin), (1, weighted_sin, weighted_cos)):
            jacobians[step, axis, 0] += node_speed * normal
            jacobians[step, axis, 1] += tangent
            jacobians[step, axis, 2] += node_speed * normal * time_s
            jacobians[step, axis, 3] += tangent * time_s
    states[step + 1, 0] = x
    states[step + 1, 1] = y
    states[step + 1, 2] = heading + turn_rate * TIME_STEP_S
    states[step + 1, 3] = speed + acceleration * TIME_STEP_S
