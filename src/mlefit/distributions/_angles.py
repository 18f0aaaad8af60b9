"""Distributions on the circle, whose tails are integrated where they are needed."""

import math

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import i0e

from mlefit._base import Array
from mlefit._errors import ModelError
from mlefit._model.constraints import positive, real
from mlefit._model.model import model
from mlefit.distributions._shared import Start, average, within
from mlefit.special._derivatives import Real, as_float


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


def _no_moment() -> None:
    raise ModelError('An angle has no mean or sd on a line. Ask for "loc", its mean direction.')


von_mises = von_mises.replace(
    mean=_no_moment,
    variance=_no_moment,
    discrete=False,
    support=lambda y: np.abs(y) <= math.pi,
    support_description="radians from -pi to pi, as np.angle(np.exp(1j * radians)) gives them",
    start=_von_mises_start,
)
