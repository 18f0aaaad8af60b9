"""Equivalents of XLA's slowest operations that vectorise, for long blocks of rows.

They agree with the originals to rounding. They take longer to compile, so small fits go without.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from mlefit._problem import jaxprs
from mlefit._problem.jaxprs import Equation, Jaxpr, Marks
from mlefit._problem.programs import Density

_SHIFT = 10  # from here up, the asymptotic series below are good to rounding
_BERNOULLI = np.array([1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510])


@jax.custom_jvp
def _power(x: Any, exponent: Any) -> Any:
    """A power whose exponent is free to vary, so that a negative base is outside its domain."""
    return jnp.where(exponent == 0, 1.0, jnp.exp(exponent * jnp.log(x)))


@partial(_power.defjvp, symbolic_zeros=True)
def _power_slope(primals: Any, tangents: Any) -> Any:
    (x, exponent), value = primals, _power(*primals)
    slope = jnp.zeros_like(value)
    if not isinstance(tangents[0], SymbolicZero):
        slope += tangents[0] * (exponent * value / x)
    if not isinstance(tangents[1], SymbolicZero):
        slope += tangents[1] * (value * jnp.where(x == 0, 0.0, jnp.log(x)))
    return value, slope


@jax.custom_jvp
def _digamma(x: Any) -> Any:
    return jax.lax.digamma(x)


@_digamma.defjvp
def _digamma_slope(primals: Any, tangents: Any) -> Any:
    (x,) = primals
    positive = jnp.where(x > 0, x, 1 - x)
    inverse = 1 / (positive + _SHIFT)
    series: Any = 0.0
    for term in _BERNOULLI[::-1]:
        series = (series + term) * inverse**2
    trigamma = inverse * (1 + inverse / 2 + series)
    trigamma += sum(1 / (positive + k) ** 2 for k in range(_SHIFT))
    reflected = (np.pi / jnp.sin(np.pi * (x - jnp.round(x)))) ** 2 - trigamma
    return _digamma(x), tangents[0] * jnp.where(x > 0, trigamma, reflected)


@jax.custom_jvp
def _log_gamma(x: Any) -> Any:
    return jax.lax.lgamma(x)


_log_gamma.defjvps(lambda tangent, _, x: tangent * _digamma(x))

_FASTER = {"pow": _power, "lgamma": _log_gamma, "digamma": _digamma}


def faster(density: Density) -> Jaxpr | None:
    """The trace with its slow operations replaced, if it has any."""
    if not any(e.primitive.name in _FASTER for e in jaxprs.equations(density.jaxpr)):
        return None
    return jaxprs.rewrite(density.jaxpr, _replace, [Marks(["free"])] * len(density.sizes))


def _replace(equation: Equation, marks: list[Marks], _: Jaxpr) -> Equation:
    function = _FASTER.get(equation.primitive.name)
    return equation if function is None or not marks[-1] else jaxprs.calling(function, equation)
