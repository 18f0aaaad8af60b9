"""The skew normal distribution."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from mlefit._base import Array
from mlefit._model.constraints import positive, real
from mlefit._model.model import model
from mlefit.distributions._shared import Start, moments
from mlefit.special._derivatives import Real, as_float, elementwise
from mlefit.special._elementary import LOG_ROOT_TWO_PI, log1mexp, log_normal_cdf
from mlefit.special._incomplete import Tails, log_concave_integral
from mlefit.special._inversion import invert

_HALF_NORMAL_MEAN = math.sqrt(2 / math.pi)


@model(loc=real(), scale=positive(), shape=real())
def skew_normal(y: Real, loc: Real, scale: Real, shape: Real) -> Real:
    """Azzalini's: twice the normal density at `z`, times the normal CDF at `shape * z`."""
    z = (y - loc) / scale
    return log_normal_cdf(shape * z) - z**2 / 2 - jnp.log(scale / 2) - LOG_ROOT_TWO_PI


@jax.jit
@elementwise
def _log_light_tail(z: jax.Array, shape: jax.Array) -> jax.Array:
    """The log-CDF, where `z` is not positive and `shape` is not negative."""
    tilt = log_normal_cdf(shape * z)

    def fall(s: Real) -> jax.Array:
        return s * (s / 2 - z) + (tilt - log_normal_cdf(shape * (z - s)))

    slope = shape * jnp.exp(-((shape * z) ** 2) / 2 - LOG_ROOT_TWO_PI - tilt) - z
    log_density = math.log(2) + tilt - z**2 / 2 - LOG_ROOT_TWO_PI
    return log_density + log_concave_integral(fall, slope, 1 + shape**2)


def _tails(z: Real, shape: Real) -> Tails:
    """The two tails at one distance from zero add up to the normal's two."""
    left = z < 0
    z, shape = jnp.where(left, as_float(z), -z), jnp.where(left, as_float(shape), -shape)
    light = _log_light_tail(z, jnp.where(shape < 0, -shape, shape))
    both = math.log(2) + log_normal_cdf(z)
    outer = jnp.where(shape < 0, both + log1mexp(light - both), light)
    return jnp.where(left, outer, log1mexp(outer)), jnp.where(left, log1mexp(outer), outer)


def _lean(shape: Real) -> Real:
    return shape / (1 + shape**2) ** 0.5


def _skew_normal_start(y: Array, weights: Array) -> list[Start]:
    # The normal is a stationary point, which no climb would leave.
    mean, variance = moments(y, weights)
    shifts = {shape: _HALF_NORMAL_MEAN * _lean(shape) for shape in (2.0, -2.0)}
    scale = np.sqrt(variance / (1 - shifts[2.0] ** 2))
    return [{"loc": mean - scale * by, "scale": scale, "shape": k} for k, by in shifts.items()]


def _draw_skew_normal(key: jax.Array, loc: Real, scale: Real, shape: Real) -> jax.Array:
    folded, plain = jax.random.normal(key, (2,))
    return loc + scale * (shape * jnp.abs(folded) + plain) / jnp.sqrt(1 + shape**2)


skew_normal = skew_normal.replace(
    discrete=False,
    start=_skew_normal_start,
    mean=lambda loc, scale, shape: loc + scale * _HALF_NORMAL_MEAN * _lean(shape),
    variance=lambda scale, shape: scale**2 * (1 - (_HALF_NORMAL_MEAN * _lean(shape)) ** 2),
    sampler=_draw_skew_normal,
    log_cdf=lambda y, loc, scale, shape: _tails((y - loc) / scale, shape)[0],
    log_survival=lambda y, loc, scale, shape: _tails((y - loc) / scale, shape)[1],
    quantile=lambda probability, loc, scale, shape: (
        loc + scale * invert(lambda z: _tails(z, shape), probability)
    ),
)
