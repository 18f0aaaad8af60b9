"""Distributions of sizes and waiting times."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln, ndtri

from mlefit._base import Array
from mlefit._model.constraints import positive, real
from mlefit._model.model import model
from mlefit.distributions._shared import Start, average, from_zero, moments, or_one, within
from mlefit.special._derivatives import Real, as_float
from mlefit.special._elementary import LOG_ROOT_TWO_PI, log1mexp, log_failure, log_normal_cdf
from mlefit.special._gamma import log_gamma_kernel
from mlefit.special._incomplete import Tails, gamma_tails
from mlefit.special._inversion import invert, open_uniform

_LARGE_SHAPE = 30.0  # from here the textbook gamma density, which is quicker, starts to cancel


@model(mu=real(), sigma=positive())
def lognormal(y: Real, mu: Real, sigma: Real) -> Real:
    """`log(y)` is normal with mean `mu` and standard deviation `sigma`."""
    log_y = jnp.log(or_one(y))
    fall = 0.5 * ((log_y - mu) / sigma) ** 2
    return within(y > 0, -fall - log_y - jnp.log(sigma) - LOG_ROOT_TWO_PI)


def _lognormal_start(y: Array, weights: Array) -> Start:
    mean, variance = moments(np.log(y), weights)
    return {"mu": mean, "sigma": np.sqrt(variance)}


lognormal = lognormal.replace(
    discrete=False,
    support=lambda y: y > 0,
    support_description="above 0",
    start=_lognormal_start,
    mean=lambda mu, sigma: jnp.exp(mu + sigma**2 / 2),
    variance=lambda mu, sigma: jnp.exp(2 * mu + sigma**2) * jnp.expm1(sigma**2),
    sampler=lambda key, mu, sigma: jnp.exp(mu + sigma * jax.random.normal(key)),
    log_cdf=lambda y, mu, sigma: within(y > 0, log_normal_cdf((jnp.log(or_one(y)) - mu) / sigma)),
    log_survival=lambda y, mu, sigma: from_zero(
        y, log_normal_cdf((mu - jnp.log(or_one(y))) / sigma)
    ),
    quantile=lambda probability, mu, sigma: jnp.exp(mu + sigma * ndtri(as_float(probability))),
)


@model(rate=positive())
def exponential(y: Real, rate: Real) -> Real:
    """Constant hazard `rate`; the mean is `1 / rate`."""
    return within(y >= 0, jnp.log(rate) - rate * y)


exponential = exponential.replace(
    discrete=False,
    support=lambda y: y >= 0,
    support_description="0 or more",
    start=lambda y, weights: {"rate": 1 / average(y, weights)},
    mean=lambda rate: 1 / rate,
    variance=lambda rate: 1 / rate**2,
    sampler=lambda key, rate: jax.random.exponential(key) / rate,
    log_cdf=lambda y, rate: within(y > 0, log1mexp(-rate * or_one(y))),
    log_survival=lambda y, rate: from_zero(y, -rate * y),
    quantile=lambda probability, rate: -jnp.log1p(-probability) / rate,
)


@model(shape=positive(), scale=positive())
def gamma(y: Real, shape: Real, scale: Real) -> Real:
    """Mean `shape * scale` and variance `shape * scale**2`."""
    inside, shape = or_one(y), as_float(shape)
    log_y, constant = jnp.log(inside), shape * jnp.log(scale) + gammaln(shape)
    plain = (shape - 1) * log_y - inside * (1 / scale) - constant
    careful = log_gamma_kernel(shape, inside / scale) - log_y
    return within(y > 0, jnp.where(shape < _LARGE_SHAPE, plain, careful))


def _gamma_start(y: Array, weights: Array) -> Start:
    # An approximate root of the likelihood equation, log(shape) - digamma(shape) = gap.
    mean = average(y, weights)
    gap = -average(np.log(y / mean), weights)
    shape = (3 - gap + np.sqrt((gap - 3) ** 2 + 24 * gap)) / (12 * gap)
    return {"shape": shape, "scale": mean / shape}


def _gamma_tails(y: Real, shape: Real, scale: Real) -> Tails:
    return gamma_tails(shape, jnp.where(y > 0, y / scale, 0.0))


gamma = gamma.replace(
    discrete=False,
    support=lambda y: y > 0,
    support_description="above 0",
    start=_gamma_start,
    mean=lambda shape, scale: shape * scale,
    variance=lambda shape, scale: shape * scale**2,
    sampler=lambda key, shape, scale: scale * jax.random.gamma(key, as_float(shape)),
    log_cdf=lambda y, shape, scale: _gamma_tails(y, shape, scale)[0],
    log_survival=lambda y, shape, scale: _gamma_tails(y, shape, scale)[1],
    quantile=lambda probability, shape, scale: (
        scale * invert(lambda x: gamma_tails(shape, x), probability, low=0.0)
    ),
)


def _weibull_log_hazard(y: Real, shape: Real, scale: Real) -> jax.Array:
    """The log of the cumulative hazard, or zero where `y` is not positive."""
    return jnp.where(y > 0, shape * (jnp.log(or_one(y)) - jnp.log(scale)), 0.0)


@model(shape=positive(), scale=positive())
def weibull(y: Real, shape: Real, scale: Real) -> Real:
    """Survival function `exp(-(y / scale)**shape)`."""
    log_hazard = _weibull_log_hazard(y, shape, scale)
    return within(y > 0, jnp.log(shape) - jnp.log(or_one(y)) + log_hazard - jnp.exp(log_hazard))


def _weibull_start(y: Array, weights: Array) -> Start:
    # The log of a Weibull variable is a reflected Gumbel one, whose moments are known.
    mean, variance = moments(np.log(y), weights)
    shape = math.pi / np.sqrt(6 * variance)
    return {"shape": shape, "scale": np.exp(mean + np.euler_gamma / shape)}


def _weibull_quantile(probability: Real, shape: Real, scale: Real) -> jax.Array:
    return scale * (-jnp.log1p(-probability)) ** (1 / shape)


def _weibull_variance(shape: Real, scale: Real) -> jax.Array:
    first, second = gammaln(1 + 1 / shape), gammaln(1 + 2 / shape)
    return scale**2 * jnp.exp(2 * first) * jnp.expm1(second - 2 * first)


weibull = weibull.replace(
    discrete=False,
    support=lambda y: y > 0,
    support_description="above 0",
    start=_weibull_start,
    mean=lambda shape, scale: scale * jnp.exp(gammaln(1 + 1 / shape)),
    variance=_weibull_variance,
    sampler=lambda key, shape, scale: _weibull_quantile(open_uniform(key), shape, scale),
    log_cdf=lambda y, shape, scale: within(
        y > 0, log_failure(_weibull_log_hazard(y, shape, scale))
    ),
    log_survival=lambda y, shape, scale: from_zero(
        y, -jnp.exp(_weibull_log_hazard(y, shape, scale))
    ),
    quantile=_weibull_quantile,
)
