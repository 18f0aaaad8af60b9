"""Distributions of block maxima and of excesses over a threshold.

A positive `shape` gives a heavy upper tail, and a negative one an upper end point.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln

from mlefit._base import Array
from mlefit._model.constraints import positive, real
from mlefit._model.model import model
from mlefit.distributions._shared import Start, average, median_and_spread, moments, within
from mlefit.special._derivatives import Real, as_float, polynomial
from mlefit.special._elementary import expm1_ratio, log1mexp, log1p_ratio, log_failure
from mlefit.special._inversion import open_uniform

# zeta(k) / k, from k = 2
_ZETAS = (
    *(0.8224670334241132, 0.40068563438653143, 0.27058080842778454, 0.207385551028674),
    *(0.16955717699740822, 0.14404989676884614, 0.12550966952474304, 0.11133426586956469),
)


@model(loc=real(), scale=positive())
def gumbel(y: Real, loc: Real, scale: Real) -> Real:
    """The Gumbel distribution of maxima, with CDF `exp(-exp(-(y - loc) / scale))`."""
    z = (y - loc) / scale
    return -z - jnp.exp(-z) - jnp.log(scale)


def _gumbel_start(y: Array, weights: Array) -> Start:
    mean, variance = moments(y, weights)
    scale = np.sqrt(6 * variance) / math.pi
    return {"loc": mean - np.euler_gamma * scale, "scale": scale}


gumbel = gumbel.replace(
    discrete=False,
    start=_gumbel_start,
    mean=lambda loc, scale: loc + np.euler_gamma * scale,
    variance=lambda scale: (math.pi * scale) ** 2 / 6,
    sampler=lambda key, loc, scale: loc + scale * jax.random.gumbel(key),
    log_cdf=lambda y, loc, scale: -jnp.exp((loc - y) / scale),
    log_survival=lambda y, loc, scale: log_failure(as_float((loc - y) / scale)),
    quantile=lambda probability, loc, scale: loc - scale * jnp.log(-jnp.log(probability)),
)


def _straightened(z: Real, shape: Real) -> tuple[jax.Array, jax.Array]:
    """Whether `z` is inside the end point, and if so log(1 + shape z) / shape."""
    inside = shape * z > -1
    z = jnp.where(inside, z, 0.0)
    return inside, z * log1p_ratio(shape * z)


def _bent(z: jax.Array, shape: Real) -> jax.Array:
    """(exp(shape z) - 1) / shape, which inverts `_straightened`."""
    finite = jnp.where(jnp.isinf(z), 0.0, z)
    bounded = jnp.isinf(z) & (shape * z < 0)
    end = jnp.where(bounded, -1 / jnp.where(bounded, shape, 1.0), z)
    return jnp.where(jnp.isinf(z), end, finite * expm1_ratio(shape * finite))


@model(loc=real(), scale=positive(), shape=real())
def gev(y: Real, loc: Real, scale: Real, shape: Real) -> Real:
    """The generalized extreme value distribution; Gumbel at `shape` 0."""
    inside, z = _straightened((y - loc) / scale, shape)
    return within(inside, -(1 + shape) * z - jnp.exp(-z) - jnp.log(scale))


def _gev_start(y: Array, weights: Array) -> list[Start]:
    # Every sample is possible at shape 0. The second start is for tails that spoil the moments.
    median, spread = median_and_spread(y, weights)
    heavy = {"loc": median - spread / 2.6, "scale": spread, "shape": 0.3}
    return [_gumbel_start(y, weights) | {"shape": 0.0}, heavy]


def _gev_log_cdf(y: Real, loc: Real, scale: Real, shape: Real) -> jax.Array:
    inside, z = _straightened((y - loc) / scale, shape)
    return jnp.where(inside, -jnp.exp(-z), within(y > loc, 0.0))


def _gev_log_survival(y: Real, loc: Real, scale: Real, shape: Real) -> jax.Array:
    inside, z = _straightened((y - loc) / scale, shape)
    return jnp.where(inside, log_failure(-z), within(y < loc, 0.0))


def _gev_quantile(probability: Real, loc: Real, scale: Real, shape: Real) -> jax.Array:
    return loc + scale * _bent(-jnp.log(-jnp.log(probability)), shape)


def _log_gamma_bend(x: Real) -> jax.Array:
    """(log Gamma(1 - x) - Euler's constant times x) / x^2, which is smooth at zero."""
    small = jnp.abs(x := as_float(x)) < 0.02
    far = jnp.where(small, 0.5, x)
    series = polynomial(_ZETAS, jnp.where(small, x, 0.0))
    return jnp.where(small, series, (gammaln(1 - far) - np.euler_gamma * far) / far**2)


def _gev_mean(loc: Real, scale: Real, shape: Real) -> jax.Array:
    slope = np.euler_gamma + shape * _log_gamma_bend(shape)
    return jnp.where(shape < 1, loc + scale * _bent(slope, shape), np.inf)


def _gev_variance(scale: Real, shape: Real) -> jax.Array:
    spread = 4 * _log_gamma_bend(2 * shape) - 2 * _log_gamma_bend(shape)
    variance = scale**2 * jnp.exp(2 * gammaln(1 - shape)) * _bent(spread, shape**2)
    return jnp.where(shape < 0.5, variance, np.inf)


gev = gev.replace(
    discrete=False,
    start=_gev_start,
    mean=_gev_mean,
    variance=_gev_variance,
    sampler=lambda key, loc, scale, shape: _gev_quantile(open_uniform(key), loc, scale, shape),
    log_cdf=_gev_log_cdf,
    log_survival=_gev_log_survival,
    quantile=_gev_quantile,
)


@model(scale=positive(), shape=real())
def generalized_pareto(y: Real, scale: Real, shape: Real) -> Real:
    """The excess `y` over a threshold; exponential at `shape` 0."""
    inside, z = _straightened(y / scale, shape)
    return within(inside & (y >= 0), -(1 + shape) * z - jnp.log(scale))


def _pareto_start(y: Array, weights: Array) -> list[Start]:
    median, _ = median_and_spread(y, weights)
    light = {"scale": average(y, weights), "shape": 0.0}
    return [light, {"scale": 1.2 * median, "shape": 0.5}]


def _pareto_log_survival(y: Real, scale: Real, shape: Real) -> jax.Array:
    inside, z = _straightened(jnp.where(y > 0, y / scale, 0.0), shape)
    return within(inside, -z)


def _pareto_log_cdf(y: Real, scale: Real, shape: Real) -> jax.Array:
    return within(y > 0, log1mexp(jnp.where(y > 0, _pareto_log_survival(y, scale, shape), -1.0)))


def _pareto_quantile(probability: Real, scale: Real, shape: Real) -> jax.Array:
    return scale * _bent(-jnp.log1p(-probability), shape)


generalized_pareto = generalized_pareto.replace(
    discrete=False,
    support=lambda y: y >= 0,
    support_description="0 or more: the excess over the threshold",
    start=_pareto_start,
    mean=lambda scale, shape: jnp.where(shape < 1, scale / (1 - shape), np.inf),
    variance=lambda scale, shape: jnp.where(
        shape < 0.5, (scale / (1 - shape)) ** 2 / (1 - 2 * shape), np.inf
    ),
    sampler=lambda key, scale, shape: _pareto_quantile(open_uniform(key), scale, shape),
    log_cdf=_pareto_log_cdf,
    log_survival=_pareto_log_survival,
    quantile=_pareto_quantile,
)
