"""The adapter for optax transformations."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mlefit._base import Array, jit
from mlefit.optimizers._objective import Objective

_PATIENCE = 500  # steps without a new best point


@dataclass(frozen=True)
class Optax:
    """Any optax transformation, with the stopping rule that optax leaves to its caller.

    Its line searches run inside compiled code, so their evaluations are not counted.
    """

    transformation: Any
    max_iterations: int = 10_000
    tolerance: float = 1e-6
    name: str = "optax"

    def minimize(self, objective: Objective, start: Array) -> Array:
        import optax  # slow to import

        transformation = optax.with_extra_args_support(self.transformation)

        @jit
        def step(point: Any, state: Any, value: Any, gradient: Any) -> tuple[Any, Any]:
            updates, state = transformation.update(
                gradient, state, point, value=value, grad=gradient, value_fn=objective
            )
            return optax.apply_updates(point, updates), state

        point, state = start, jit(transformation.init)(start)
        best, lowest, best_iteration = start, np.inf, 0
        for iteration in range(self.max_iterations):
            value, gradient = objective.value_and_gradient(point)
            if value < lowest:
                best, lowest, best_iteration = np.array(point), value, iteration
            steepest = np.abs(gradient).max()
            if not self.tolerance < steepest < np.inf or iteration - best_iteration > _PATIENCE:
                break
            point, state = step(point, state, np.float64(value), gradient)
        return best
