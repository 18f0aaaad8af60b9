"""Find where a formula has lost its digits, by rounding its sums the other way.

Once `1 + shape * z` rounds to exactly 1, a density can be smooth, high and quite wrong. Nudging
the parameters does not show that, but nudging the sums does.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlefit._base import EPSILON
from mlefit._likelihood.density import Density
from mlefit._trace import jaxprs
from mlefit._trace.jaxprs import Equation, Jaxpr, Marks

# The sums, and the functions that often come close to the 1 from which a formula subtracts them.
_ROUNDED = {"add", "sub", "exp", "pow", "logistic", "tanh", "cos", "erf", "erfc"}


def _nudged_result(name: str, *operands: Any) -> Any:
    # One direction for all rows would act as a shift, which a maximum does not feel.
    result = getattr(jax.lax, name)(*operands)
    upward = jax.lax.bitcast_convert_type(result, np.int64) & 2 == 0
    return result * jnp.where(upward, 1 + EPSILON, 1 - EPSILON)


def _nudged(equation: Equation, marks: list[Marks], _: Jaxpr) -> Equation:
    name = equation.primitive.name
    if name not in _ROUNDED or not any(marks) or equation.outvars[0].aval.dtype != np.float64:
        return equation
    return jaxprs.calling(_nudged_result, equation, name)


def with_nudged_sums(density: Density) -> Jaxpr:
    """The trace with each sum that involves a parameter nudged by one rounding error."""
    marks = [Marks(["parameter"])] * len(density.parameters)
    return jaxprs.rewrite(density.frozen.jaxpr, _nudged, marks)
