"""Distributions whose tails have no closed form, and so are integrated where they are needed."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import i0e

from mlefit._base import Array
from mlefit._model.constraints import positive, real
from mlefit._model.model import model
from mlefit.distributions._shared import Start, average, moments, within
from mlefit.special._derivatives import Real, as_float
from mlefit.special._elementary import LOG_ROOT_TWO_PI, log_normal_cdf

_HALF_NORMAL_MEAN = math.sqrt(2 / math.pi)


@model(loc=real(), scale=positive(), shape=real())
def skew_normal(y: Real, loc: Real, scale: Real, shape: Real) -> Real:
    """Azzalini's: twice the normal density at `z`, times the normal CDF at `shape * z`."""
    z = (y - loc) / scale
    return log_normal_cdf(shape * z) - z**2 / 2 - jnp.log(scale / 2) - LOG_ROOT_TWO_PI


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
)


@model(loc=real(), concentration=positive())
def von_mises(y: Real, loc: Real, concentration: Real) -> Real:
    """An angle from -pi to pi, with mean direction `loc`; uniform at `concentration` 0."""
    fall = 2 * concentration * jnp.sin((y - loc) / 2) ** 2
    value = -fall - jnp.log(2 * math.pi * i0e(as_float(concentration)))
    return within((y >= -math.pi) & (y <= math.pi), value)


def _von_mises_start(y: Array, weights: Array) -> Start:
    resultant = average(np.exp(1j * y), weights)
    length = np.abs(resultant)
    return {"loc": np.angle(resultant), "concentration": length * (2 - length**2) / (1 - length**2)}


von_mises = von_mises.replace(
    discrete=False,
    support=lambda y: np.abs(y) <= math.pi,
    support_description="radians from -pi to pi, as np.angle(np.exp(1j * radians)) gives them",
    start=_von_mises_start,
)
