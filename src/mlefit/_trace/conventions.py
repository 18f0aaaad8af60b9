"""Read `count * log(p)` as zero where the count is, even if p has rounded to zero.

Otherwise the textbook Bernoulli density has a wall of NaN that passes for a support's edge.
"""

from typing import Any

import jax.numpy as jnp

from mlefit._trace import jaxprs
from mlefit._trace.jaxprs import Equation, Jaxpr, Marks

_LOGS = {"log": (jnp.log, 0), "log1p": (jnp.log1p, -1)}
_PRODUCTS = {"xlogy": "log", "xlog1py": "log1p"}


def absent_logs_vanish(equation: Equation, marks: list[Marks], jaxpr: Jaxpr) -> Equation:
    """A rewriting rule, for traces in which what depends on a parameter is marked."""
    if len(marks) != 2 or bool(marks[0]) == bool(marks[1]):
        return equation
    count, other = equation.invars[::-1] if marks[0] else equation.invars
    kind = None
    if equation.primitive.name == "mul" and not hasattr(count, "val"):
        source = next((e for e in jaxpr.eqns if e.outvars and e.outvars[0] is other), None)
        kind, other = (source.primitive.name, source.invars[:1]) if source else (None, None)
    elif equation.primitive.name == "custom_jvp_call" and marks[1]:
        name = equation.params["call_jaxpr"].jaxpr.debug_info.func_name
        kind, other = _PRODUCTS.get(name), [other]
    if kind not in _LOGS:
        return equation
    return jaxprs.calling(_counted_log, equation.replace(invars=[count, *other]), kind)


def _counted_log(kind: str, count: Any, p: Any) -> Any:
    log, edge = _LOGS[kind]
    return count * log(jnp.where((count == 0) & (p >= edge), 1.0, p))
