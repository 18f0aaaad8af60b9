"""What an optimizer is given, and what it must provide."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import numpy as np

from mlefit._base import Array


@dataclass(eq=False)
class Objective:
    """A function of a flat vector, to be minimised without constraints.

    It is the negative log-likelihood, in coordinates that are zero at the start and scaled by
    the curvature there. Impossible points have the value +inf. Every method takes and returns
    NumPy values; a call on a JAX tracer is traced, so `jax.grad(objective)` works too.
    """

    _value: Callable[[Array], float]
    _value_and_gradient: Callable[[Array], tuple[float, Array]]
    _derivatives: Callable[[Array], tuple[float, Array, Array]]
    _traced: Callable[[Any], Any]
    evaluations: int = 0

    def __call__(self, point: Any) -> Any:
        if isinstance(point, jax.core.Tracer):
            return self._traced(point)
        self.evaluations += 1
        return self._value(np.asarray(point, dtype=float))

    def value_and_gradient(self, point: Any) -> tuple[float, Array]:
        self.evaluations += 1
        return self._value_and_gradient(np.asarray(point, dtype=float))

    def derivatives(self, point: Any) -> tuple[float, Array, Array]:
        """The value, gradient and Hessian, from one pass over the data."""
        self.evaluations += 1
        return self._derivatives(np.asarray(point, dtype=float))

    def gradient(self, point: Any) -> Array:
        return self.value_and_gradient(point)[1]

    def hessian(self, point: Any) -> Array:
        return self.derivatives(point)[2]


class Optimizer(Protocol):
    """Anything with this method can be passed as `optimizer=`."""

    def minimize(self, objective: Objective, start: Array) -> Any:
        """Return the best point found, or an object that has it as `.x`, as SciPy's results do."""
