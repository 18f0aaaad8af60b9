"""Symmetric distributions on the whole line."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtri

from mlefit._base import Array
from mlefit._model.constraints import positive, real
from mlefit._model.model import model
from mlefit.distributions._shared import Start, average, median_and_spread, moments
from mlefit.special._derivatives import Real, as_float
from mlefit.special._elementary import (
    LOG_ROOT_TWO_PI,
    log1mexp,
    log1p_ratio,
    log_normal_cdf,
    log_sigmoid,
)
from mlefit.special._gamma import log_rising
from mlefit.special._incomplete import Tails, beta_tails, log_odds
from mlefit.special._inversion import invert

_NORMAL_DF = 1e30  # indistinguishable from infinity, which the beta function cannot take


@model(mu=real(), sigma=positive())
def normal(y: Real, mu: Real, sigma: Real) -> Real:
    """Mean `mu` and standard deviation `sigma`."""
    return -0.5 * ((y - mu) / sigma) ** 2 - jnp.log(sigma) - LOG_ROOT_TWO_PI


def _normal_start(y: Array, weights: Array) -> Start:
    mean, variance = moments(y, weights)
    return {"mu": mean, "sigma": np.sqrt(variance)}


normal = normal.replace(
    discrete=False,
    start=_normal_start,
    mean=lambda mu: mu,
    variance=lambda sigma: sigma**2,
    sampler=lambda key, mu, sigma: mu + sigma * jax.random.normal(key),
    log_cdf=lambda y, mu, sigma: log_normal_cdf((y - mu) / sigma),
    log_survival=lambda y, mu, sigma: log_normal_cdf((mu - y) / sigma),
    quantile=lambda probability, mu, sigma: mu + sigma * ndtri(as_float(probability)),
)


def _quartile_start(y: Array, weights: Array, upper_quartile: float) -> Start:
    median, spread = median_and_spread(y, weights)
    return {"loc": median, "scale": spread / upper_quartile}


def _t_log_peak(df: Real) -> jax.Array:
    return log_rising(2 / as_float(df), 0.5) - LOG_ROOT_TWO_PI


@model(loc=real(), scale=positive(), df=positive())
def student_t(y: Real, loc: Real, scale: Real, df: Real) -> Real:
    """`loc + scale * T`, where T has `df` degrees of freedom. Normal as `df` grows."""
    square, inverse = ((y - loc) / scale) ** 2, 1 / df
    fall = 0.5 * (1 + inverse) * square * log1p_ratio(square * inverse)
    return _t_log_peak(df) - jnp.log(scale) - fall


def _t_tails(z: Real, df: Real) -> Tails:
    z, df = as_float(z), jnp.minimum(df, _NORMAL_DF)
    # The beta function sees only log |z|, which has no derivatives at the centre.
    central = z**2 * (1 + 1 / df) < 1e-8
    near, far = jnp.where(central, z, 0.0), jnp.where(central, 1.0, jnp.abs(z))
    rise = jnp.exp(_t_log_peak(df)) * near * (1 - (1 + 1 / df) * near**2 / 6)
    outer = beta_tails(df / 2, 0.5, jnp.log(df) - 2 * jnp.log(far))[0] - math.log(2)
    inner = log1mexp(outer)
    return (
        jnp.where(central, jnp.log(0.5 + rise), jnp.where(z < 0, outer, inner)),
        jnp.where(central, jnp.log(0.5 - rise), jnp.where(z < 0, inner, outer)),
    )


student_t = student_t.replace(
    discrete=False,
    start=lambda y, weights: [
        _quartile_start(y, weights, upper_quartile) | {"df": df}
        for df, upper_quartile in ((4.0, 0.74), (1.0, 1.0), (20.0, 0.69))
    ],
    mean=lambda loc, df: jnp.where(df > 1, loc, np.nan),
    variance=lambda scale, df: jnp.where(df > 2, scale**2 / (1 - 2 / df), np.inf),
    sampler=lambda key, loc, scale, df: (
        loc + scale * jax.random.t(key, jnp.minimum(df, _NORMAL_DF))
    ),
    log_cdf=lambda y, loc, scale, df: _t_tails((y - loc) / scale, df)[0],
    log_survival=lambda y, loc, scale, df: _t_tails((y - loc) / scale, df)[1],
    quantile=lambda probability, loc, scale, df: (
        loc + scale * invert(lambda z: _t_tails(z, df), probability)
    ),
)


@model(loc=real(), scale=positive())
def cauchy(y: Real, loc: Real, scale: Real) -> Real:
    """Median `loc`, with quartiles `scale` to either side."""
    return -jnp.log1p(((y - loc) / scale) ** 2) - jnp.log(math.pi * scale)


def _cauchy_log_cdf(z: Real) -> jax.Array:
    outer = jnp.arctan2(1.0, jnp.where(z < 0, -z, z)) / math.pi
    return jnp.where(z < 0, jnp.log(outer), jnp.log1p(-outer))


def _cauchy_quantile(probability: Real, loc: Real, scale: Real) -> jax.Array:
    outer = jnp.minimum(probability, 1 - probability)
    return loc + scale * jnp.sign(probability - 0.5) / jnp.tan(math.pi * outer)


cauchy = cauchy.replace(
    discrete=False,
    start=lambda y, weights: _quartile_start(y, weights, 1.0),
    mean=lambda: np.nan,
    variance=lambda: np.nan,
    sampler=lambda key, loc, scale: loc + scale * jax.random.cauchy(key),
    log_cdf=lambda y, loc, scale: _cauchy_log_cdf((y - loc) / scale),
    log_survival=lambda y, loc, scale: _cauchy_log_cdf((loc - y) / scale),
    quantile=_cauchy_quantile,
)


@model(loc=real(), scale=positive())
def logistic(y: Real, loc: Real, scale: Real) -> Real:
    """The log-odds of the CDF are `(y - loc) / scale`."""
    z = as_float((y - loc) / scale)
    return log_sigmoid(z) + log_sigmoid(-z) - jnp.log(scale)


logistic = logistic.replace(
    discrete=False,
    start=lambda y, weights: _quartile_start(y, weights, math.log(3)),
    mean=lambda loc: loc,
    variance=lambda scale: (math.pi * scale) ** 2 / 3,
    sampler=lambda key, loc, scale: loc + scale * jax.random.logistic(key),
    log_cdf=lambda y, loc, scale: log_sigmoid(as_float((y - loc) / scale)),
    log_survival=lambda y, loc, scale: log_sigmoid(as_float((loc - y) / scale)),
    quantile=lambda probability, loc, scale: loc + scale * log_odds(probability),
)


@model(loc=real(), scale=positive())
def laplace(y: Real, loc: Real, scale: Real) -> Real:
    """Median `loc` and mean absolute deviation `scale`. The likelihood has kinks in `loc`."""
    return -jnp.abs(y - loc) / scale - jnp.log(2 * scale)


def _laplace_start(y: Array, weights: Array) -> Start:
    median, _ = median_and_spread(y, weights)
    return {"loc": median, "scale": average(np.abs(y - median), weights)}


def _laplace_log_cdf(z: Real) -> jax.Array:
    outer = jnp.where(z < 0, z, -z) - math.log(2)
    return jnp.where(z < 0, outer, log1mexp(outer))


def _laplace_quantile(probability: Real, loc: Real, scale: Real) -> jax.Array:
    outer = jnp.minimum(probability, 1 - probability)
    return loc - scale * jnp.sign(probability - 0.5) * jnp.log(2 * outer)


laplace = laplace.replace(
    discrete=False,
    start=_laplace_start,
    mean=lambda loc: loc,
    variance=lambda scale: 2 * scale**2,
    sampler=lambda key, loc, scale: loc + scale * jax.random.laplace(key),
    log_cdf=lambda y, loc, scale: _laplace_log_cdf((y - loc) / scale),
    log_survival=lambda y, loc, scale: _laplace_log_cdf((loc - y) / scale),
    quantile=_laplace_quantile,
)
