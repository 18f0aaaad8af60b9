"""Find where a formula has lost its digits, by rounding its sums the other way.

Once `1 + shape * z` rounds to exactly 1, a density can be smooth, high and quite wrong. Nudging
the parameters does not show that, but nudging the sums does.
"""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlefit._base import EPSILON, Array
from mlefit._problem.density import Density
from mlefit._problem.problem import Problem
from mlefit._trace import jaxprs
from mlefit._trace.jaxprs import Equation, Jaxpr, Marks

_SUMS = {"add": operator.add, "sub": operator.sub}


def _nudged_sum(name: str, a: Any, b: Any) -> Any:
    # One direction for all rows would act as a shift, which a maximum does not feel.
    result = _SUMS[name](a, b)
    upward = jax.lax.bitcast_convert_type(result, np.int64) & 2 == 0
    return result * jnp.where(upward, 1 + EPSILON, 1 - EPSILON)


def _nudged(equation: Equation, marks: list[Marks], _: Jaxpr) -> Equation:
    name = equation.primitive.name
    if name not in _SUMS or not any(marks) or equation.outvars[0].aval.dtype != np.float64:
        return equation
    return jaxprs.calling(_nudged_sum, equation, name)


def _jittered(density: Density) -> Jaxpr:
    marks = [Marks(["parameter"])] * len(density.parameters)
    return jaxprs.rewrite(density.frozen.jaxpr, _nudged, marks)


def formula_error(
    problem: Problem, points: Array, values: Array, sets: Array | None = None
) -> Array:
    """How far the log-likelihood, `values`, moves when sums round otherwise."""
    if not len(points):
        return np.zeros(0)

    def total(part: Problem) -> tuple[Array, Array]:
        return part.variant(_jittered).partial_values(points, sets)  # type: ignore[union-attr]

    jittered, lost = np.sum(problem.map(total), axis=0)
    # On the edge of a support a nudge makes a row or two impossible, which is no loss of digits.
    edge = (lost > 0) & (lost < problem.n_observations / problem.n_sets / 4)
    return np.where(edge | ~np.isfinite(values), 0, np.abs(jittered - values))
