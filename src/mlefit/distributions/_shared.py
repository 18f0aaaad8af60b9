"""Summaries for starting values, and pieces of rules that several families use."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlefit._base import Array
from mlefit.special._derivatives import Real, as_float

Start = dict[str, Any]


def average(y: Array, weights: Array) -> Any:
    """The weighted mean, without the checks and the temporary array of `np.average`."""
    return np.einsum("i,i...", weights, y) / weights.sum()


def moments(y: Array, weights: Array) -> tuple[Any, Any]:
    """The weighted mean and variance."""
    mean = average(y, weights)
    squares = y - mean
    squares *= squares
    return mean, average(squares, weights)


def median_and_spread(y: Array, weights: Array) -> tuple[Any, Any]:
    """The weighted median and half the interquartile range, or a mean deviation if that is 0."""
    uneven = weights if np.ptp(weights) else None  # weights need a full sort
    low, median, high = np.quantile(y, [0.25, 0.5, 0.75], weights=uneven, method="inverted_cdf")
    return median, (high - low) / 2 or average(np.abs(y - median), weights)


def is_count(y: Any) -> Any:
    """Which entries of a NumPy or JAX array are whole numbers from zero up."""
    if isinstance(y, np.ndarray):  # whose remainder is ten times slower than its floor
        return (y >= 0) & (y == np.floor(y)) & (y < np.inf)
    return (y >= 0) & (y % 1 == 0)


def or_one(y: Real) -> jax.Array:
    """`y`, or a stand-in where it is not positive, which keeps unused derivatives finite."""
    return jnp.where(y > 0, as_float(y), 1.0)


def from_zero(y: Real, log_survival: Real) -> jax.Array:
    """The log-survival function of a response that is positive."""
    return jnp.where(y > 0, log_survival, 0.0)


def within(possible: Real, log_density: Real) -> jax.Array:
    """The log-density where a value is possible, and minus infinity elsewhere."""
    return jnp.where(possible, log_density, -jnp.inf)
