"""Read `count * log(p)` as zero where the count is, even if p has rounded to zero.

Otherwise the textbook Bernoulli density has a wall of NaN that passes for a support's edge.
"""

import jax.numpy as jnp

from mlefit._problem import jaxprs
from mlefit._problem.jaxprs import Equation, Jaxpr, Marks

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
    log, edge = _LOGS[kind]
    return jaxprs.calling(
        lambda k, p: k * log(jnp.where((k == 0) & (p >= edge), 1.0, p)),
        equation.replace(invars=[count, *other]),
    )
