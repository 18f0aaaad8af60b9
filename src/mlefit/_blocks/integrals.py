"""Probabilities under a model that has only a density."""

import jax
import jax.numpy as jnp
import numpy as np

from mlefit._blocks.rules import NEEDED, Row, at_point, call
from mlefit._model.model import Model
from mlefit.special._derivatives import Real, as_float
from mlefit.special._integration import log_integral

_WHOLE = 1e-6  # the log of a total mass that counts as one
_ROUNDING = 1e-14
_MOST_HINTS = 4


def log_mass(model: Model, row: Row, low: Real, high: Real) -> jax.Array:
    """The log of the density's integral or sum over low < y <= high."""
    low, high = as_float(low), as_float(high)
    if row.get(NEEDED) is not None:
        low, high = jnp.where(row[NEEDED], low, 0.0), jnp.where(row[NEEDED], high, 0.0)

    def log_density(point: jax.Array) -> jax.Array:
        return as_float(call(model, "log_density", at_point(model, row | {NEEDED: None}, point)))

    # Compiled code cannot read peaks from the formula, but they often lie at a parameter.
    values = [as_float(row[name]).ravel() for name in model.estimated]
    hints = jnp.concatenate([np.zeros(0), *values])[:_MOST_HINTS]
    low = jnp.floor(low) + 1 if model.discrete else low
    return log_integral(log_density, low, high, hints, row[model.response], bool(model.discrete))


def is_whole(log_share: jax.Array) -> jax.Array:
    """Whether a share of the mass is one, as far as an integral can tell."""
    return jnp.abs(jax.lax.stop_gradient(log_share)) < _WHOLE


def support_start(model: Model, row: Row) -> jax.Array:
    """The point above which a density has a mass of one, or NaN.

    A formula for positive values or for counts is seldom guarded against the others.
    """
    start, end = jnp.array(np.nan), support_end(model, row)
    for low in (0.0, -1.0, -np.inf) if model.discrete else (0.0, -np.inf):
        start = jnp.where(is_whole(log_mass(model, row, low, end)), low, start)
    return start


def support_end(model: Model, row: Row) -> Real:
    """One, if zero and one have all the mass, since a logit's formula goes on beyond them."""
    if not model.discrete:
        return np.inf
    both = (call(model, "log_density", at_point(model, row | {NEEDED: None}, y)) for y in (0, 1))
    return jnp.where(jnp.abs(jax.lax.stop_gradient(jnp.logaddexp(*both))) < _ROUNDING, 1.0, np.inf)
