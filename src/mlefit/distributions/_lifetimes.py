"""Distributions of lifetimes whose hazard may rise and then fall."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from mlefit._base import Array
from mlefit._model.constraints import positive, real
from mlefit._model.model import model
from mlefit.distributions._shared import Start, average, from_zero, moments, or_one, within
from mlefit.special._derivatives import Real, as_float, polynomial
from mlefit.special._elementary import (
    LOG_ROOT_TWO_PI,
    log1mexp,
    log1p_ratio,
    log_normal_cdf,
    log_sigmoid,
)
from mlefit.special._gamma import stirling_error
from mlefit.special._incomplete import Tails, gamma_tails, log_odds
from mlefit.special._inversion import invert

_BEND = tuple(1 / math.factorial(k + 2) for k in range(12))
# Temme's uniform expansion of the gamma's tails, for shapes 1 / q^2 too large to differentiate in.
_SMALL_Q, _SMALL_SHIFT = 0.02, 0.1
_TEMME = (
    (-1 / 3, 1 / 12, -2 / 135, 1 / 864, 1 / 2835, -139 / 777600, 1 / 25515),
    (-1 / 540, -1 / 288, 1 / 378, -77 / 77760),
    (25 / 6048, -139 / 51840),
)
_LOGNORMAL_Q = 1e-7  # no sample could tell it from zero


def _log_odds(y: Real, shape: Real, scale: Real) -> jax.Array:
    return shape * (jnp.log(or_one(y)) - jnp.log(scale))


@model(shape=positive(), scale=positive())
def log_logistic(y: Real, shape: Real, scale: Real) -> Real:
    """Survival function `1 / (1 + (y / scale)**shape)`, so that `scale` is the median."""
    z = _log_odds(y, shape, scale)
    return within(y > 0, jnp.log(shape) - jnp.log(or_one(y)) + log_sigmoid(z) + log_sigmoid(-z))


def _log_logistic_start(y: Array, weights: Array) -> Start:
    mean, variance = moments(np.log(y), weights)
    return {"shape": math.pi / np.sqrt(3 * variance), "scale": np.exp(mean)}


def _log_logistic_moment(power: int, shape: Real, scale: Real) -> jax.Array:
    angle = power * math.pi / shape
    return jnp.where(shape > power, scale**power * angle / jnp.sin(angle), np.inf)


def _log_logistic_variance(shape: Real, scale: Real) -> jax.Array:
    first, second = (_log_logistic_moment(power, shape, scale) for power in (1, 2))
    return jnp.where(shape > 2, second - first**2, np.inf)


log_logistic = log_logistic.replace(
    discrete=False,
    support=lambda y: y > 0,
    support_description="above 0",
    start=_log_logistic_start,
    mean=lambda shape, scale: _log_logistic_moment(1, shape, scale),
    variance=_log_logistic_variance,
    sampler=lambda key, shape, scale: scale * jnp.exp(jax.random.logistic(key) / shape),
    log_cdf=lambda y, shape, scale: within(y > 0, log_sigmoid(_log_odds(y, shape, scale))),
    log_survival=lambda y, shape, scale: from_zero(y, log_sigmoid(-_log_odds(y, shape, scale))),
    quantile=lambda probability, shape, scale: scale * jnp.exp(log_odds(probability) / shape),
)


def _bend(x: jax.Array) -> jax.Array:
    """(exp(x) - 1 - x) / x^2, which is a half at zero."""
    small = jnp.abs(x) < 0.25
    far = jnp.where(small, 1.0, x)
    series = polynomial(_BEND, jnp.where(small, x, 0.0))
    return jnp.where(small, series, (jnp.expm1(far) - far) / far**2)


@model(mu=real(), sigma=positive(), q=real())
def generalized_gamma(y: Real, mu: Real, sigma: Real, q: Real) -> Real:
    """Prentice's form: lognormal at `q` 0, Weibull at 1, and gamma where `q` equals `sigma`."""
    log_y = jnp.log(or_one(y))
    w, peak = (log_y - mu) / sigma, -stirling_error(as_float(q) ** 2) - LOG_ROOT_TWO_PI
    return within(y > 0, peak - w**2 * _bend(q * w) - jnp.log(sigma) - log_y)


def _standard_tails(w: jax.Array, q: Real) -> Tails:
    """Of `(log(y) - mu) / sigma`."""
    near = (jnp.abs(q) < _SMALL_Q) & (jnp.abs(q * w) < _SMALL_SHIFT)
    small, close, large = jnp.where(near, q, 0.0), jnp.where(near, w, 0.0), jnp.where(near, 1.0, q)
    z = close * jnp.sqrt(2 * _bend(small * close))
    shift = sum(small ** (2 * k + 1) * polynomial(c, small * z) for k, c in enumerate(_TEMME))

    def corrected(sign: float) -> jax.Array:
        tail = log_normal_cdf(sign * z)
        return tail + jnp.log1p(-sign * shift * jnp.exp(-(z**2) / 2 - LOG_ROOT_TWO_PI - tail))

    lower, upper = gamma_tails(1 / large**2, jnp.exp(large * jnp.where(near, 0.0, w)) / large**2)
    return (
        jnp.where(near, corrected(1.0), jnp.where(q > 0, lower, upper)),
        jnp.where(near, corrected(-1.0), jnp.where(q > 0, upper, lower)),
    )


def _generalized_gamma_tails(y: Real, mu: Real, sigma: Real, q: Real) -> Tails:
    below, above = _standard_tails((jnp.log(or_one(y)) - mu) / sigma, q)
    return within(y > 0, below), from_zero(y, above)


def _log_standard_moment(power: Real, q: Real) -> jax.Array:
    exists = power * q > -1
    span = jnp.where(exists, as_float(power * q), 0.0)
    main = power**2 * (1 + span) * log1p_ratio(span) ** 2 * _bend(-jnp.log1p(span))
    errors = stirling_error(as_float(q) ** 2 / (1 + span)) - stirling_error(as_float(q) ** 2)
    return jnp.where(exists, main - jnp.log1p(span) / 2 + errors, np.inf)


def _generalized_gamma_variance(mu: Real, sigma: Real, q: Real) -> jax.Array:
    first, second = _log_standard_moment(sigma, q), _log_standard_moment(2 * sigma, q)
    variance = jnp.exp(2 * (mu + first)) * jnp.expm1(second - 2 * first)
    return jnp.where(second < np.inf, variance, np.inf)


def _generalized_gamma_start(y: Array, weights: Array) -> list[Start]:
    mean, variance = moments(np.log(y), weights)
    spread = np.sqrt(variance)
    return [
        {"mu": mean + 0.45 * q * spread, "sigma": spread * (1 - 0.22 * q**2), "q": q}
        for q in (0.1, 1.0, -1.0)
    ]


def _draw_generalized_gamma(key: jax.Array, mu: Real, sigma: Real, q: Real) -> jax.Array:
    q = jnp.where(jnp.abs(q) < _LOGNORMAL_Q, _LOGNORMAL_Q, q)
    return jnp.exp(mu + sigma * jnp.log(jax.random.gamma(key, 1 / q**2) * q**2) / q)


generalized_gamma = generalized_gamma.replace(
    discrete=False,
    support=lambda y: y > 0,
    support_description="above 0",
    start=_generalized_gamma_start,
    mean=lambda mu, sigma, q: jnp.exp(mu + _log_standard_moment(sigma, q)),
    variance=_generalized_gamma_variance,
    sampler=_draw_generalized_gamma,
    log_cdf=lambda y, mu, sigma, q: _generalized_gamma_tails(y, mu, sigma, q)[0],
    log_survival=lambda y, mu, sigma, q: _generalized_gamma_tails(y, mu, sigma, q)[1],
    quantile=lambda probability, mu, sigma, q: jnp.exp(
        mu + sigma * invert(lambda w: _standard_tails(w, q), probability)
    ),
)


@model(mu=positive(), shape=positive())
def inverse_gaussian(y: Real, mu: Real, shape: Real) -> Real:
    """Mean `mu` and variance `mu**3 / shape`: the time that a drifting walk takes to a level."""
    inside = or_one(y)
    fall = shape * (inside / mu - 1) ** 2 / (2 * inside)
    return within(y > 0, jnp.log(shape) / 2 - 1.5 * jnp.log(inside) - LOG_ROOT_TWO_PI - fall)


def _inverse_gaussian_tails(y: Real, mu: Real, shape: Real) -> Tails:
    ratio, root = or_one(y) / mu, jnp.sqrt(shape / or_one(y))
    z, mirrored = root * (ratio - 1), 2 * shape / mu + log_normal_cdf(-root * (ratio + 1))
    below, above = log_normal_cdf(z), log_normal_cdf(-z)
    below = below + jnp.log1p(jnp.exp(mirrored - below))
    above = above + log1mexp(jnp.minimum(mirrored - above, -1e-300))
    return within(y > 0, below), from_zero(y, above)


def _inverse_gaussian_start(y: Array, weights: Array) -> Start:
    mean = average(y, weights)
    return {"mu": mean, "shape": 1 / average((y / mean - 1) ** 2 / y, weights)}


def _draw_inverse_gaussian(key: jax.Array, mu: Real, shape: Real) -> jax.Array:
    """Michael, Schucany and Haas's choice between the two roots of a chi-square."""
    first, second = jax.random.split(key)
    half = mu * jax.random.normal(first) ** 2 / (2 * shape)
    ratio = 1 + half + jnp.sqrt(half * (half + 2))
    return mu * jnp.where(jax.random.uniform(second) * (1 + ratio) < 1, ratio, 1 / ratio)


inverse_gaussian = inverse_gaussian.replace(
    discrete=False,
    support=lambda y: y > 0,
    support_description="above 0",
    start=_inverse_gaussian_start,
    mean=lambda mu: mu,
    variance=lambda mu, shape: mu**3 / shape,
    sampler=_draw_inverse_gaussian,
    log_cdf=lambda y, mu, shape: _inverse_gaussian_tails(y, mu, shape)[0],
    log_survival=lambda y, mu, shape: _inverse_gaussian_tails(y, mu, shape)[1],
    quantile=lambda probability, mu, shape: (
        mu * invert(lambda x: _inverse_gaussian_tails(x, 1.0, shape / mu), probability, low=0.0)
    ),
)
