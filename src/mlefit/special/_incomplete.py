"""Logs of the regularised incomplete gamma and beta functions.

The tail that lies away from the mode is a Gauss-Legendre sum over log x, or over its log-odds,
where the integrand is log-concave; the other tail is its complement. Unlike a continued fraction,
this costs the same at every shape, and its derivatives are sums over the same nodes.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from mlefit._base import EPSILON
from mlefit.special._derivatives import Real, as_float, elementwise
from mlefit.special._elementary import log1mexp, log_sigmoid
from mlefit.special._gamma import log_beta_kernel, log_gamma_kernel

Tails = tuple[jax.Array, jax.Array]  # log-probabilities below and above a point

# Squaring the nodes on (0, 1) crowds them towards the start, where the integrand bends most.
_ROOTS, _ROOT_WEIGHTS = np.polynomial.legendre.leggauss(48)
_NODES, _WEIGHTS = ((_ROOTS + 1) / 2) ** 2, _ROOT_WEIGHTS * (_ROOTS + 1) / 2
_DEPTH = 40.0  # the sum stops where the log of the integrand has fallen by this much
_REACHES = 2.0 ** (np.arange(-5, 11) / 4)
_SMALLEST_COMPLEMENT = 1e-10  # below this, rounding leaves it fewer than five digits


@jax.jit
def quadrature_nodes(values: jax.Array) -> jax.Array:
    """Marks a constant vector for a graph to keep whole, along an axis of its own."""
    return values


def log_concave_integral(
    fall: Callable[[Real], jax.Array], slope: jax.Array, curvature: jax.Array
) -> jax.Array:
    """log of the integral of exp(-fall(s)) over s > 0, for a convex `fall` that starts at 0."""
    slope, curvature = jax.lax.stop_gradient((slope, curvature))
    column = (-1,) + (1,) * slope.ndim
    parabola = _DEPTH / (slope / 2 + jnp.hypot(slope / 2, jnp.sqrt(curvature * (_DEPTH / 2))))
    nodes, weights, reaches = (
        quadrature_nodes(values).reshape(column) for values in (_NODES, _WEIGHTS, _REACHES)
    )
    reaches *= parabola
    reach = jnp.min(jnp.where(fall(reaches) >= _DEPTH, reaches, jnp.inf), axis=0)
    reach = jnp.where(EPSILON * curvature * reach < 1e-4, reach, jnp.nan)  # else all is rounding
    terms = weights * jnp.exp(-fall(nodes * reach))
    return jnp.log(reach) + jnp.log(terms.sum(axis=0))


@jax.jit
def _gamma_tail(a: jax.Array, x: jax.Array) -> jax.Array:
    """The lower tail if x < a + 1, and otherwise the upper one. A graph knows it by this name."""
    return _gamma_integral(a, x)


@elementwise
def _gamma_integral(a: jax.Array, x: jax.Array) -> jax.Array:
    lower = x < a + 1
    # One integration by parts raises the lower tail's shape, so that its integrand falls quickly.
    sign, power = jnp.where(lower, -1.0, 1.0), jnp.where(lower, a + 1, a)
    integral = log_concave_integral(
        lambda s: x * jnp.expm1(sign * s) - power * sign * s, sign * (x - power), x
    )
    by_parts = jnp.log1p(x * jnp.exp(integral)) - jnp.log(a)
    return log_gamma_kernel(a, x) + jnp.where(lower, by_parts, integral)


@jax.jit
@elementwise
def _beta_tail(a: jax.Array, b: jax.Array, logit: jax.Array) -> jax.Array:
    """The lower tail if x < (a + 1) / (a + b + 2), and otherwise the upper one."""
    kernel = log_beta_kernel(a, b, logit)
    lower = logit < jnp.log(a + 1) - jnp.log(b + 1)
    a, b, logit = jnp.where(lower, a, b), jnp.where(lower, b, a), jnp.where(lower, logit, -logit)
    x, rest = jnp.exp(log_sigmoid(logit)), jnp.exp(log_sigmoid(-logit))

    def fall(s: Real) -> jax.Array:
        # expm1(-s) is derived from expm1(s): JAX 0.10 confuses the two inside one large sum.
        growth = jnp.expm1(s)
        return (a + 1) * jnp.log1p(rest * growth) + b * jnp.log1p(-x * (growth / (1 + growth)))

    integral = log_concave_integral(fall, (a + 1) * rest - b * x, (a + b + 1) * x * rest)
    return kernel + jnp.log1p((a + b) * x * jnp.exp(integral)) - jnp.log(a)


def _both(tail: jax.Array, lower: Real, at_start: Real, at_end: Real, valid: Real) -> Tails:
    """Both tails from one, with the ends of the range filled in."""
    resolved = tail < -_SMALLEST_COMPLEMENT
    other = jnp.where(resolved, log1mexp(jnp.where(resolved, tail, -1.0)), jnp.nan)
    tail = jnp.minimum(tail, 0.0)
    below, above = jnp.where(lower, tail, other), jnp.where(lower, other, tail)
    below = jnp.where(at_start, -jnp.inf, jnp.where(at_end, 0.0, below))
    above = jnp.where(at_start, 0.0, jnp.where(at_end, -jnp.inf, above))
    return jnp.where(valid, below, jnp.nan), jnp.where(valid, above, jnp.nan)


def gamma_tails(a: Real, x: Real) -> Tails:
    """log P(a, x) and log Q(a, x)."""
    a, x = as_float(a), as_float(x)
    at_start, at_end = x == 0, x == jnp.inf
    tail = _gamma_tail(a, jnp.where(at_start | at_end, 1.0, x))
    return _both(tail, x < a + 1, at_start, at_end, (a > 0) & (x >= 0))


def beta_tails(a: Real, b: Real, logit: Real) -> Tails:
    """log I(x; a, b) and its complement from the log-odds of x, which keep 1 - x accurate."""
    a, b, logit = as_float(a), as_float(b), as_float(logit)
    tail = _beta_tail(a, b, jnp.where(jnp.isinf(logit), 0.0, logit))
    lower = logit < jnp.log(a + 1) - jnp.log(b + 1)
    return _both(tail, lower, logit == -jnp.inf, logit == jnp.inf, (a > 0) & (b > 0))


def log_odds(x: Real) -> jax.Array:
    """log(x / (1 - x)), with zero derivatives where it is infinite."""
    x = as_float(x)
    at_edge = (x == 0) | (x == 1)
    inner = jnp.where(at_edge, 0.5, x)
    edge = jnp.where(x == 0, -jnp.inf, jnp.inf)
    return jnp.where(at_edge, edge, jnp.log(inner) - jnp.log1p(-inner))


def log_gamma_lower(a: Real, x: Real) -> jax.Array:
    """log P(a, x): the log-CDF at x >= 0 of a gamma distribution with shape a and scale 1."""
    return gamma_tails(a, x)[0]


def log_gamma_upper(a: Real, x: Real) -> jax.Array:
    """log Q(a, x) = log(1 - P(a, x)), accurate where Q itself would underflow."""
    return gamma_tails(a, x)[1]


def log_beta_lower(a: Real, b: Real, x: Real) -> jax.Array:
    """log I(x; a, b): the log-CDF at 0 <= x <= 1 of a beta distribution."""
    return beta_tails(a, b, log_odds(x))[0]


def log_beta_upper(a: Real, b: Real, x: Real) -> jax.Array:
    """log(1 - I(x; a, b)), accurate where that would underflow."""
    return beta_tails(a, b, log_odds(x))[1]
