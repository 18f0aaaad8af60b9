"""Logarithms of probabilities, and ratios that are 0/0 at a limit.

Each branch of a `where` gets an argument at which it is finite, because reverse mode would carry
a NaN out of the unused one.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import erfc

from mlefit.special._derivatives import Real, as_float, polynomial

LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)

_SERIES_RADIUS = 0.02
_LOG1P_RATIO = tuple((-1) ** k / (k + 1) for k in range(12))
_EXPM1_RATIO = tuple(1 / math.factorial(k + 1) for k in range(9))
_MILLS_RATIO = tuple(float((-1) ** k * math.prod(range(1, 2 * k, 2))) for k in range(12))
_LOG_EXPM1_RATIO = (0.0, -1 / 2, 1 / 24, 0.0, -1 / 2880, 0.0, 1 / 181440)


@jax.custom_jvp
def _log1mexp(x: jax.Array) -> jax.Array:
    return jnp.where(x > -math.log(2), jnp.log(-jnp.expm1(x)), jnp.log1p(-jnp.exp(x)))


@_log1mexp.defjvp
def _log1mexp_jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    value = _log1mexp(*primals)
    return value, -jnp.exp(primals[0] - value) * tangents[0]


def log1mexp(x: Real) -> jax.Array:
    """log(1 - exp(x)) for x <= 0: the log of a probability's complement, from its own log."""
    return _log1mexp(as_float(x))


@jax.custom_jvp
def log_sigmoid(x: jax.Array) -> jax.Array:
    """-log(1 + exp(-x)). JAX's own loses its second derivative below about -20."""
    return jnp.minimum(x, 0) - jnp.log1p(jnp.exp(-jnp.abs(x)))


@log_sigmoid.defjvp
def _log_sigmoid_jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    return log_sigmoid(*primals), jnp.exp(log_sigmoid(-primals[0])) * tangents[0]


def log1p_ratio(x: Real) -> jax.Array:
    """log(1 + x) / x, which is 1 at x = 0."""
    x = as_float(x)
    small = jnp.abs(x) < _SERIES_RADIUS
    far = jnp.where(small, 1.0, x)
    return jnp.where(
        small, polynomial(_LOG1P_RATIO, jnp.where(small, x, 0.0)), jnp.log1p(far) / far
    )


def expm1_ratio(x: Real) -> jax.Array:
    """(exp(x) - 1) / x, which is 1 at x = 0."""
    x = as_float(x)
    small = jnp.abs(x) < _SERIES_RADIUS
    far = jnp.where(small, 1.0, x)
    return jnp.where(
        small, polynomial(_EXPM1_RATIO, jnp.where(small, x, 0.0)), jnp.expm1(far) / far
    )


def log_quotient(top: Real, bottom: Real, excess: Real) -> jax.Array:
    """log(top / bottom), given `excess = top - bottom` for when the two are close."""
    close = jnp.abs(excess) < 0.5 * bottom
    near = jnp.log1p(jnp.where(close, excess, 0.0) / bottom)
    return jnp.where(close, near, jnp.log(top) - jnp.log(bottom))


def log_failure(log_hazard: jax.Array) -> jax.Array:
    """log(1 - exp(-H)) from the log of a cumulative hazard H, which may itself underflow."""
    small = log_hazard < -5
    hazard = jnp.exp(jnp.minimum(log_hazard, 10.0))
    series = log_hazard + polynomial(_LOG_EXPM1_RATIO, hazard)
    return jnp.where(small, series, log1mexp(-jnp.where(small, 1.0, hazard)))


def log_normal_cdf(x: Real) -> jax.Array:
    """The log of the standard normal CDF. The log-survival function is its value at -x."""
    x = as_float(x)
    far, positive = x < -15, x > 0
    distance = jnp.where(positive, jnp.minimum(x, 40.0), jnp.where(far, 0.0, -x))
    tail = 0.5 * erfc(distance * math.sqrt(0.5))
    near = jnp.where(positive, jnp.log1p(-tail), jnp.log(jnp.where(positive, 1.0, tail)))
    depth = jnp.where(far, -x, 15.0)
    mills = polynomial(_MILLS_RATIO, depth**-2) / depth
    return jnp.where(far, jnp.log(mills) - 0.5 * depth**2 - LOG_ROOT_TWO_PI, near)
