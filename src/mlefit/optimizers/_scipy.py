"""The methods of R's `optim` that SciPy has."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mlefit._base import Array
from mlefit.optimizers._objective import Objective


def _minimize(function: Any, start: Array, method: str, **options: Any) -> Array:
    from scipy.optimize import minimize  # slow to import

    jacobian = True if method != "Nelder-Mead" else None
    return minimize(function, start, method=method, jac=jacobian, options=options).x


def _walled(objective: Objective, start: Array) -> Any:
    """The objective with a high, finite wall at impossible points.

    SciPy's line searches stop, or report success, on meeting an infinity.
    """
    first = objective(start)

    def value_and_gradient(point: Array) -> tuple[float, Array]:
        value, gradient = objective.value_and_gradient(point)
        if np.isfinite(value) and np.isfinite(gradient).all():
            return value, gradient
        return first + 1 + (point - start) @ (point - start), 2 * (point - start)

    return value_and_gradient


@dataclass(frozen=True)
class NelderMead:
    """The simplex method, which uses no derivatives."""

    max_evaluations: int = 20_000
    tolerance: float = 1e-6
    name = "Nelder-Mead"

    def minimize(self, objective: Objective, start: Array) -> Array:
        return _minimize(
            objective,
            start,
            "Nelder-Mead",
            initial_simplex=start + np.eye(len(start) + 1, len(start), -1),
            adaptive=len(start) > 2,
            maxfev=self.max_evaluations,
            xatol=self.tolerance,
            fatol=self.tolerance,
        )


@dataclass(frozen=True)
class BFGS:
    """The quasi-Newton method, with exact gradients."""

    max_iterations: int = 2_000
    tolerance: float = 1e-6
    name = "BFGS"

    def minimize(self, objective: Objective, start: Array) -> Array:
        function = _walled(objective, start)
        return _minimize(function, start, "BFGS", maxiter=self.max_iterations, gtol=self.tolerance)


@dataclass(frozen=True)
class LBFGSB:
    """Limited-memory BFGS. The model's constraints stand in for its box bounds."""

    max_iterations: int = 5_000
    tolerance: float = 1e-6
    memory: int = 10
    name = "L-BFGS-B"

    def minimize(self, objective: Objective, start: Array) -> Array:
        return _minimize(
            _walled(objective, start),
            start,
            "L-BFGS-B",
            maxiter=self.max_iterations,
            gtol=self.tolerance,
            ftol=1e-14,
            maxcor=self.memory,
        )
