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
from mlefit._problem import jaxprs
from mlefit._problem.jaxprs import Equation, Jaxpr, Marks
from mlefit._problem.problem import Problem
from mlefit._problem.programs import Density, Task

_SUMS = {"add": operator.add, "sub": operator.sub}


def _nudged(equation: Equation, marks: list[Marks], _: Jaxpr) -> Equation:
    operation = _SUMS.get(equation.primitive.name)
    if operation is None or not any(marks) or equation.outvars[0].aval.dtype != np.float64:
        return equation

    def nudged(a: Any, b: Any) -> Any:
        # One direction for all rows would act as a shift, which a maximum does not feel.
        result = operation(a, b)
        upward = jax.lax.bitcast_convert_type(result, np.int64) & 2 == 0
        return result * jnp.where(upward, 1 + EPSILON, 1 - EPSILON)

    return jaxprs.calling(nudged, equation)


def _jittered(density: Density) -> Jaxpr:
    return jaxprs.rewrite(density.jaxpr, _nudged, [Marks(["free"])] * len(density.sizes))


def formula_error(problem: Problem, points: Array, values: Array) -> Array:
    """How far the log-likelihood of one data set, `values`, moves when sums round otherwise."""
    if not len(points):
        return np.zeros(0)
    packed = problem.pack(points)

    def total(part: Problem) -> Array:
        return part.rows.total(part.density.variant(_jittered), Task("value"), packed, None)  # type: ignore[arg-type]

    jittered, lost = np.sum(problem.map(total), axis=0).T
    # On the edge of a support a nudge makes a row or two impossible, which is no loss of digits.
    edge = (lost > 0) & (lost < problem.n_rows / 4)
    return np.where(edge | ~np.isfinite(values), 0, np.abs(jittered - values))
