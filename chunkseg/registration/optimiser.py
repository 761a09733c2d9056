"""Preconditioned limited-memory BFGS that evaluates only gradients."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

HISTORY_LENGTH = 6
MIN_CONVERGED_HISTORY_LENGTH = 5
"""With a shorter history, a small step may only reflect a poor estimate of the curvature."""
BACKTRACKING_DIVISOR = 3


class _CurvaturePair(NamedTuple):
    """An accepted step, the change in the gradient over it, and their dot product."""

    step: np.ndarray
    gradient_change: np.ndarray
    curvature: float


def minimise_lbfgs(
    compute_gradient: Callable[[np.ndarray], np.ndarray | None],
    initial_parameters: np.ndarray,
    precondition: Callable[[np.ndarray], np.ndarray],
    measure_step_mm: Callable[[np.ndarray], float],
    *,
    max_step_mm: float,
    min_step_mm: float,
    max_evaluations: int,
) -> np.ndarray:
    """Find the local minimum of a cost near `initial_parameters`.

    A similarity is discontinuous where samples enter or leave the overlap, which stalls SciPy's line
    searches. So the cost is never evaluated: a step is accepted if the mean of the gradients at its ends
    shows a descent.

    Parameters
    ----------
    compute_gradient : callable
        Returns the gradient of the cost at a parameter vector, or None if that vector is infeasible.
    initial_parameters : (N,) ndarray
        Starting point.
    precondition : callable
        Multiplies a vector by an approximation of the inverse Hessian, up to a constant factor.
    measure_step_mm : callable
        Returns the length of a parameter step in mm.
    max_step_mm : float
        Bound on each step, which keeps the search in the basin of the starting point.
    min_step_mm : float
        The search ends when steps are shorter than this.
    max_evaluations : int
        Limit on the calls of `compute_gradient` after the first.

    Returns
    -------
    (N,) ndarray
        The last accepted parameters.
    """
    parameters, gradient = initial_parameters, compute_gradient(initial_parameters)
    history: deque[_CurvaturePair] = deque(maxlen=HISTORY_LENGTH)
    preconditioner_scale, evaluation_count = 1.0, 0
    while gradient is not None and evaluation_count < max_evaluations:
        direction = _compute_direction(gradient, history, precondition, preconditioner_scale)
        direction_mm = measure_step_mm(direction)
        if not direction_mm > 0:
            break

        step_mm = min(direction_mm, max_step_mm) if history else max_step_mm / 4
        while True:
            step = direction * (step_mm / direction_mm)
            new_gradient = compute_gradient(parameters + step)
            evaluation_count += 1
            if new_gradient is not None and _compute_dot_product(gradient + new_gradient, step) < 0:
                break
            step_mm /= BACKTRACKING_DIVISOR
            if step_mm < min_step_mm or evaluation_count >= max_evaluations:
                return parameters
        gradient_change = new_gradient - gradient
        parameters, gradient = parameters + step, new_gradient
        if step_mm < min_step_mm and len(history) >= MIN_CONVERGED_HISTORY_LENGTH:
            break

        curvature = _compute_dot_product(step, gradient_change)
        if curvature > 0:
            history.append(_CurvaturePair(step, gradient_change, curvature))
            preconditioner_scale = curvature / _compute_dot_product(
                gradient_change, precondition(gradient_change)
            )
        else:
            history.clear()
    return parameters


def _compute_direction(
    gradient: np.ndarray,
    history: deque[_CurvaturePair],
    precondition: Callable[[np.ndarray], np.ndarray],
    preconditioner_scale: float,
) -> np.ndarray:
    """Return the quasi-Newton descent direction, by the two-loop recursion."""
    direction, weights = -gradient, []
    for pair in reversed(history):
        weights.append(_compute_dot_product(pair.step, direction) / pair.curvature)
        direction -= weights[-1] * pair.gradient_change
    direction = preconditioner_scale * precondition(direction)
    for pair in history:
        correction = _compute_dot_product(pair.gradient_change, direction) / pair.curvature
        direction += (weights.pop() - correction) * pair.step
    return direction


def _compute_dot_product(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.einsum("i,i", first, second))  # the rounding of BLAS depends on its thread count
