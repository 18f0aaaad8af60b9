"""Distributions of counts with no upper limit."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln

from mlefit._base import Array
from mlefit._model.constraints import positive
from mlefit._model.model import model
from mlefit.distributions._shared import Start, average, is_count, moments, within
from mlefit.special._derivatives import Real, as_float
from mlefit.special._elementary import LOG_ROOT_TWO_PI, log1mexp, log1p_ratio, log_quotient
from mlefit.special._gamma import log_gamma_kernel, stirling_error
from mlefit.special._incomplete import Tails, beta_tails, gamma_tails
from mlefit.special._inversion import invert

_COUNTS = "a whole number from 0 up"
# Below these, the textbook formulas lose under three digits to cancellation, and are much quicker.
_LARGE_COUNT, _LARGE_SHAPE = 256, 100.0
_POISSON_DISPERSION = 1e-30  # indistinguishable from zero, which has no reciprocal
_SMALL_MEAN = 10.0
_SMALL_COUNTS = np.arange(64.0)  # all that a mean below _SMALL_MEAN can produce in float64
_LOG_FACTORIALS = np.array([math.lgamma(k + 1) for k in _SMALL_COUNTS])


@model(mu=positive())
def poisson(y: Real, mu: Real) -> Real:
    """Mean and variance `mu`."""
    count, mean = (jnp.where(y < _LARGE_COUNT, 1.0, as_float(value)) for value in (y, mu))
    large = log_gamma_kernel(count, mean) - jnp.log(count)
    plain = y * jnp.log(jnp.where(y > 0, mu, 1.0)) - mu - gammaln(as_float(y) + 1)
    return within(is_count(y), jnp.where(y < _LARGE_COUNT, plain, large))


def _poisson_tails(y: Real, mu: Real) -> Tails:
    above, below = gamma_tails(jnp.floor(jnp.maximum(y, 0)) + 1, mu)
    return within(y >= 0, below), jnp.where(y >= 0, above, 0.0)


@jax.jit  # which lets `_trace` know it by name
def draw_poisson(key: jax.Array, mu: Real) -> jax.Array:
    """Inversion for small means, and Hörmann's transformed rejection for large ones.

    JAX's sampler works in float32, which distorts large counts.
    """
    mu, (first, rest) = as_float(mu), jax.random.split(key)
    masses = jnp.exp(jax.scipy.special.xlogy(_SMALL_COUNTS, mu) - mu - _LOG_FACTORIALS)
    small = (jnp.cumsum(masses) < jax.random.uniform(first)).sum()

    mean = jnp.maximum(mu, _SMALL_MEAN)
    width = 0.931 + 2.53 * jnp.sqrt(mean)
    bend, height = 0.02483 * width - 0.059, 1.1239 + 1.1328 / (width - 3.4)

    def propose(state: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        key, use = jax.random.split(state[0])
        u, v = jax.random.uniform(use, (2,))
        edge = 0.5 - jnp.abs(u - 0.5)
        count = jnp.floor((2 * bend / edge + width) * (u - 0.5) + mean + 0.43)
        rejected = jnp.log(v * height / (bend / edge**2 + width)) > poisson(count, mean)
        return key, count, rejected & jnp.isfinite(mean)

    _, large, _ = jax.lax.while_loop(lambda state: state[2], propose, (rest, mean, np.True_))
    return jnp.where(mu < _SMALL_MEAN, small, large)


poisson = poisson.replace(
    discrete=True,
    support=is_count,
    support_description=_COUNTS,
    start=lambda y, weights: {"mu": average(y, weights) or 0.5 / weights.sum()},
    mean=lambda mu: mu,
    variance=lambda mu: mu,
    sampler=lambda key, mu: draw_poisson(key, mu),  # which, unlike a jitted function, pickles
    log_cdf=lambda y, mu: _poisson_tails(y, mu)[0],
    log_survival=lambda y, mu: _poisson_tails(y, mu)[1],
    quantile=lambda probability, mu: invert(
        lambda y: _poisson_tails(y, mu), probability, low=0.0, discrete=True
    ),
)


def _log_no_events(mu: Real, dispersion: Real) -> jax.Array:
    return -mu * log1p_ratio(dispersion * mu)


def _careful_negative_binomial(y: Real, mu: Real, dispersion: Real) -> jax.Array:
    # Stirling's formula for each factorial, arranged so that nothing cancels at large counts
    # and nothing divides by the dispersion near zero.
    count, mean = jnp.where(y > 0, as_float(y), 1.0), jnp.where(y > 0, mu, 1.0)
    at_count, at_mean = 1 + dispersion * count, 1 + dispersion * mean
    residual = (count - mean) / at_mean
    close = jnp.abs(dispersion * residual) < 0.5
    failures = jnp.where(
        close,
        residual * log1p_ratio(jnp.where(close, dispersion * residual, 0.0)),
        jnp.log(at_count / at_mean) / jnp.where(close, 1.0, dispersion),
    )
    successes = count * log_quotient(mean / at_mean, count / at_count, -residual / at_count)
    errors = stirling_error(dispersion / at_count) - stirling_error(as_float(dispersion))
    peak = errors - stirling_error(1 / count) - 0.5 * jnp.log(count * at_count) - LOG_ROOT_TWO_PI
    above_zero = peak + (successes + failures)
    return jnp.where(y > 0, above_zero, _log_no_events(mu, dispersion))


@model(mu=positive(), dispersion=positive())
def negative_binomial(y: Real, mu: Real, dispersion: Real) -> Real:
    """Mean `mu` and variance `mu + dispersion * mu**2`; Poisson at `dispersion` 0."""
    moderate = (dispersion > 1 / _LARGE_SHAPE) & (dispersion < _LARGE_SHAPE)
    size = 1 / jnp.where(moderate, dispersion, 1.0)
    rising = gammaln(y + size) - gammaln(size) - gammaln(as_float(y) + 1)
    successes = rising + y * (jnp.log(jnp.where(y > 0, mu, 1.0)) - jnp.log(size))
    plain = jnp.where(y > 0, successes, 0.0) - (y + size) * jnp.log1p(mu / size)
    careful = _careful_negative_binomial(y, mu, dispersion)
    return within(is_count(y), jnp.where(moderate & (y < _LARGE_COUNT), plain, careful))


def _negative_binomial_start(y: Array, weights: Array) -> Start:
    mean, variance = moments(y, weights)
    mean = mean or 0.5 / weights.sum()
    return {"mu": mean, "dispersion": max(variance / mean - 1, 0.05) / mean}


def _negative_binomial_tails(y: Real, mu: Real, dispersion: Real) -> Tails:
    size = 1 / jnp.maximum(dispersion, _POISSON_DISPERSION)
    below, above = beta_tails(size, jnp.floor(jnp.maximum(y, 0)) + 1, jnp.log(size) - jnp.log(mu))
    # Zero-truncated fits often run to a huge dispersion, where only the closed form is exact.
    none = _log_no_events(mu, dispersion)
    below, above = jnp.where(y < 1, none, below), jnp.where(y < 1, log1mexp(none), above)
    return within(y >= 0, below), jnp.where(y >= 0, above, 0.0)


def _draw_negative_binomial(key: jax.Array, mu: Real, dispersion: Real) -> jax.Array:
    first, second = jax.random.split(key)
    size = 1 / jnp.maximum(dispersion, _POISSON_DISPERSION)
    return draw_poisson(second, mu * jax.random.gamma(first, size) / size)


negative_binomial = negative_binomial.replace(
    discrete=True,
    support=is_count,
    support_description=_COUNTS,
    start=_negative_binomial_start,
    mean=lambda mu: mu,
    variance=lambda mu, dispersion: mu + dispersion * mu**2,
    sampler=_draw_negative_binomial,
    log_cdf=lambda y, mu, dispersion: _negative_binomial_tails(y, mu, dispersion)[0],
    log_survival=lambda y, mu, dispersion: _negative_binomial_tails(y, mu, dispersion)[1],
    quantile=lambda probability, mu, dispersion: invert(
        lambda y: _negative_binomial_tails(y, mu, dispersion), probability, low=0.0, discrete=True
    ),
)
