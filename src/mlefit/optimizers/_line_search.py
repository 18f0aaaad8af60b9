"""First-order methods that SciPy lacks, on one bisecting line search."""

from dataclasses import dataclass

import numpy as np

from mlefit._base import Array
from mlefit.optimizers._objective import Objective

State = tuple[Array, float, Array]  # a point, with its value and gradient


def _search(
    objective: Objective, state: State, direction: Array, length: float, strong: bool
) -> tuple[State, float] | None:
    """Double, then bisect, to a step that meets the Wolfe conditions; else the best one seen."""
    point, value, gradient = state
    slope, low, high, best = gradient @ direction, 0.0, np.inf, None
    for _ in range(60):
        trial = point + length * direction
        new_value, new_gradient = objective.value_and_gradient(trial)
        new_slope = new_gradient @ direction
        if not (new_value < value + 1e-4 * length * slope and np.isfinite(new_slope)):
            high = length
        else:
            best = (trial, new_value, new_gradient), length
            if new_slope < (0.1 if strong else 0.9) * slope:
                low = length
            elif strong and new_slope > -0.1 * slope:
                high = length
            else:
                break
        length = 2 * length if np.isinf(high) else (low + high) / 2
    return best


@dataclass(frozen=True)
class CG:
    """Fletcher-Reeves conjugate gradients, restarted every `n` steps as in R's `optim`."""

    max_iterations: int = 5_000
    tolerance: float = 1e-6
    name = "CG"

    def minimize(self, objective: Objective, start: Array) -> Array:
        state = (start, *objective.value_and_gradient(start))
        direction, length = -state[2], 1 / max(float(np.linalg.norm(state[2])), 1)
        for iteration in range(1, self.max_iterations + 1):
            gradient = state[2]
            if np.abs(gradient).max() < self.tolerance:
                break
            if (found := _search(objective, state, direction, length, strong=True)) is None:
                break
            state, length = found
            carried = (state[2] @ state[2]) / (gradient @ gradient) * direction
            restart = iteration % len(start) == 0 or state[2] @ (carried - state[2]) >= 0
            direction = -state[2] if restart else carried - state[2]
        return state[0]


def minimize_across_kinks(objective: Objective, start: Array) -> Array:
    """BFGS with a weak Wolfe search, which converges on kinks where Newton's method stalls."""
    state = (start, *objective.value_and_gradient(start))
    inverse = np.eye(len(start))
    for _ in range(200 + 100 * len(start)):
        direction = -inverse @ state[2]
        if not direction @ state[2] < 0:
            break
        if (found := _search(objective, state, direction, 1.0, strong=False)) is None:
            break
        step, change = found[0][0] - state[0], found[0][2] - state[2]
        state = found[0]
        if (bend := step @ change) > 0:
            image = inverse @ change
            inverse += np.outer(step, (1 + change @ image / bend) * step - image) / bend
            inverse -= np.outer(image, step) / bend
    return state[0]
