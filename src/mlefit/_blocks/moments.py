"""The mean and variance of a response: by the model's own rules, or else by integration."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mlefit._blocks.integrals import log_mass, support_end, support_start
from mlefit._blocks.rules import Row, at_point, call, rule
from mlefit._model.model import Model
from mlefit.special._derivatives import Real, as_float


class Extent(NamedTuple):
    """Where a density has its mass, as low < y <= high, and the log of that mass."""

    low: Real
    high: Real = np.inf
    log_total: Real = 0.0


def mean_of(model: Model, row: Row) -> jax.Array:
    """NaN if the density has no mean, or does not integrate to one."""
    if model.mean is not None:
        return as_float(call(model, "mean", row))
    return mean_within(model, row, whole_extent(model, row))


def variance_of(model: Model, row: Row) -> jax.Array:
    """Of each entry, if the response is a vector."""
    if model.variance is not None:
        return as_float(call(model, "variance", row))
    return variance_within(model, row, whole_extent(model, row))


def whole_extent(model: Model, row: Row) -> Extent:
    return Extent(support_start(model, row := at_point(model, row, 0)), support_end(model, row))


def mean_within(model: Model, row: Row, extent: Extent) -> jax.Array:
    low, high, total = extent
    above = _moment(model, row, 0.0, 1, Extent(jnp.maximum(low, 0.0), high, total))
    below = _moment(model, row, 0.0, 1, Extent(low, jnp.minimum(high, 0.0), total))
    return jnp.where(jnp.isnan(low), low, above - below)


def variance_within(model: Model, row: Row, extent: Extent) -> jax.Array:
    mean = jax.lax.stop_gradient(mean_within(model, row, extent))  # about which it is least
    return jnp.where(jnp.isfinite(mean), _moment(model, row, mean, 2, extent), np.nan)


def _moment(model: Model, row: Row, center: Real, power: int, extent: Extent) -> jax.Array:
    """The integral of |y - center|^power times the density."""
    weighted = model.replace(log_density=rule(_log_integrand, model, center, power))
    logs = log_mass(weighted, at_point(model, row, 0), extent.low, extent.high)
    return jnp.where(logs == -np.inf, 0.0, jnp.exp(logs - extent.log_total))


def _log_integrand(model: Model, center: Real, power: int, row: Row) -> jax.Array:
    distance = jnp.abs(as_float(row[model.response]) - center)
    return call(model, "log_density", row) + power * jnp.log(distance)
