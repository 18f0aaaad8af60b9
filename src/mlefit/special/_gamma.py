"""Combinations of log-gamma functions in which the large terms cancel on paper."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln

from mlefit.special._derivatives import Real, as_float, elementwise, polynomial
from mlefit.special._elementary import LOG_ROOT_TWO_PI, log1p_ratio, log_quotient, log_sigmoid

_STIRLING_FROM = 10.0
_RISING_PRODUCT = tuple(np.poly(-np.arange(1, _STIRLING_FROM))[::-1].tolist())  # (x+1)...(x+9)
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)


def _stirling_series(inverse: jax.Array) -> jax.Array:
    return inverse * polynomial(_STIRLING, inverse**2)


@jax.jit
@elementwise
def stirling_error(inverse: jax.Array) -> jax.Array:
    """log Gamma(x) less Stirling's formula, as a function of 1/x that is smooth at zero."""
    # Stepping up to the series by recurrence compiles far faster than gammaln's derivatives do.
    large, x = inverse < 1 / _STIRLING_FROM, 1 / inverse
    raised = x + _STIRLING_FROM
    steps = (
        (raised - 0.5) * jnp.log(raised)
        - (x + 0.5) * jnp.log(x)
        - jnp.log(polynomial(_RISING_PRODUCT, x))
        - _STIRLING_FROM
    )
    return _stirling_series(jnp.where(large, inverse, 1 / raised)) + jnp.where(large, 0.0, steps)


def log_rising(step: Real, count: Real) -> jax.Array:
    """log of (1)(1 + step)...(1 + (count - 1) step), for any real count; smooth at step 0."""
    span = step * count
    errors = stirling_error(step / (1 + span)) - stirling_error(step)
    return count * (log1p_ratio(span) - 1) + (count - 0.5) * jnp.log1p(span) + errors


def log_gamma_ratio(x: Real, step: Real) -> jax.Array:
    """log(Gamma(x + step) / Gamma(x)) for x > 0 and x + step > 0, however large x is."""
    x, step = as_float(x), as_float(step)
    least = jnp.minimum(x, x + step)
    large = least > _STIRLING_FROM
    big, rise = jnp.where(large, x, _STIRLING_FROM), jnp.where(large, step, 0.0)
    stirling = (
        (big - 0.5) * log_quotient(big + rise, big, rise)
        + rise * (jnp.log(big + rise) - 1)
        + (_stirling_series(1 / (big + rise)) - _stirling_series(1 / big))
    )
    value = jnp.where(large, stirling, gammaln(x + step) - gammaln(x))
    return jnp.where(least > 0, value, jnp.nan)


def log_beta(a: Real, b: Real) -> jax.Array:
    """The log of the beta function B(a, b), for a, b > 0."""
    a, b = as_float(a), as_float(b)
    # Not minimum and maximum, which share the derivative between tied arguments.
    small, large = jnp.where(a < b, a, b), jnp.where(a < b, b, a)
    return jnp.where(small > 0, gammaln(small) - log_gamma_ratio(large, small), jnp.nan)


def log_gamma_kernel(a: Real, x: Real) -> jax.Array:
    """log(x^a exp(-x) / Gamma(a)), measured from its peak so that a large `a` costs no digits."""
    peak = 0.5 * jnp.log(a) - LOG_ROOT_TWO_PI - stirling_error(1 / a)
    return peak + (a * log_quotient(x, a, x - a) - (x - a))


def _log_sigmoid_change(start: jax.Array, end: jax.Array) -> jax.Array:
    close = jnp.abs(end - start) < 1
    growth = jnp.expm1(jnp.where(close, start - end, 0.0))
    near = -jnp.log1p(jnp.exp(log_sigmoid(-start)) * growth)
    return jnp.where(close, near, log_sigmoid(end) - log_sigmoid(start))


def log_beta_kernel(a: Real, b: Real, logit: Real) -> jax.Array:
    """log(x^a (1 - x)^b / B(a, b)) from the log-odds of x, also measured from its peak."""
    mode = log_quotient(a, b, a - b)
    errors = stirling_error(1 / jnp.stack(jnp.broadcast_arrays(a + b, a, b)))
    peak = errors[0] - errors[1] - errors[2] - 0.5 * jnp.log(1 / a + 1 / b) - LOG_ROOT_TWO_PI
    return peak + (a * _log_sigmoid_change(mode, logit) + b * _log_sigmoid_change(-mode, -logit))
