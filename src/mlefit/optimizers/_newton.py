"""The default optimizer."""

from dataclasses import dataclass

import numpy as np

from mlefit._base import Array
from mlefit._climb.newton import MAX_ITERATIONS, climb
from mlefit.optimizers._objective import Objective


@dataclass(frozen=True)
class Newton:
    """Damped Newton steps on the exact Hessian, free of units: the counterpart of R's `nlm`."""

    max_iterations: int = MAX_ITERATIONS
    name = "Newton"

    def minimize(self, objective: Objective, start: Array) -> Array:
        def evaluate(points: Array, _: Array) -> tuple[Array, Array, Array]:
            value, gradient, hessian = objective.derivatives(points[0])
            return -np.array([value]), -gradient[None], -hessian[None]

        return climb(evaluate, start[None], max_iterations=self.max_iterations).points[0]
