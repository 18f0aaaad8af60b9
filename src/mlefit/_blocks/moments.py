"""The mean and variance of a response: by the model's own rules, or else by integration."""

import jax
import jax.numpy as jnp
import numpy as np

from mlefit._blocks.integrals import log_mass, support_start
from mlefit._blocks.rules import Row, at_point, call, rule
from mlefit._model.model import Model
from mlefit.special._derivatives import Real, as_float


def mean_of(model: Model, row: Row) -> jax.Array:
    """NaN if the density has no mean, or does not integrate to one."""
    if model.mean is not None:
        return as_float(call(model, "mean", row))
    start = support_start(model, row := at_point(model, row, 0))
    above = _moment(model, row, 0.0, 1, 0.0, np.inf)
    below = _moment(model, row, 0.0, 1, jnp.where(start == -np.inf, start, 0.0), 0.0)
    return jnp.where(jnp.isnan(start), start, above - below)


def variance_of(model: Model, row: Row) -> jax.Array:
    """Of each entry, if the response is a vector."""
    if model.variance is not None:
        return as_float(call(model, "variance", row))
    mean = jax.lax.stop_gradient(mean_of(model, row))  # about which the moment is least
    start = support_start(model, row := at_point(model, row, 0))
    known = jnp.isfinite(mean + jnp.exp(start))
    return jnp.where(known, _moment(model, row, mean, 2, start, np.inf), np.nan)


def _moment(model: Model, row: Row, center: Real, power: int, low: Real, high: Real) -> jax.Array:
    """The integral of |y - center|^power times the density, over low < y <= high."""
    weighted = model.replace(log_density=rule(_log_integrand, model, center, power))
    logs = log_mass(weighted, row, low, high)
    return jnp.where(logs == -np.inf, 0.0, jnp.exp(logs))


def _log_integrand(model: Model, center: Real, power: int, row: Row) -> jax.Array:
    distance = jnp.abs(as_float(row[model.response]) - center)
    return call(model, "log_density", row) + power * jnp.log(distance)
