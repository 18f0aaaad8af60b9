"""Quantiles of a distribution that has only a CDF."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlefit.special._derivatives import Real, as_float

_LARGEST = 1e300
_MAGNITUDE = np.int64(2**63 - 1)
_ROUNDING = 1e-12  # lets a probability that equals a step's height select that step


def _flip_negatives(bits: jax.Array) -> jax.Array:
    """Map the bits of floats to integers in the same order, and back."""
    return jnp.where(bits < 0, bits ^ _MAGNITUDE, bits)


def _bisect(gap: Callable[[jax.Array], jax.Array], low: Real, high: Real) -> jax.Array:
    """The least float above `low` at which a rising function reaches zero, or else `high`.

    Halving the count of floats between the ends, not their distance, takes 64 steps at any scale.
    """

    def value(rank: jax.Array) -> jax.Array:
        return jax.lax.bitcast_convert_type(_flip_negatives(rank), jnp.float64)

    def halve(state: tuple[Any, Any, Any], _: None) -> tuple[Any, None]:
        below, above, known = state
        middle = (below >> 1) + (above >> 1) + ((below | above) & 1)
        found = gap(value(middle))
        # A hand-written CDF is often NaN below zero, outside its support.
        reached = jnp.where(jnp.isnan(found), value(middle) > 0, found >= 0)
        known = jnp.where(reached, ~jnp.isnan(found), known)
        return (jnp.where(reached, below, middle), jnp.where(reached, middle, above), known), None

    below, above = _flip_negatives(jax.lax.bitcast_convert_type(jnp.stack([low, high]), jnp.int64))
    (_, above, known), _ = jax.lax.scan(halve, (below, above, np.True_), length=64)
    return jnp.where(known, value(above), jnp.nan)


def invert(
    tails: Callable[[jax.Array], tuple[Any, Any]],
    probability: Real,
    low: Real = -np.inf,
    high: Real = np.inf,
    discrete: bool = False,
) -> jax.Array:
    """One quantile between `low` and `high`, from the log-CDF and log-survival of a point."""
    probability = as_float(probability)
    inside = (probability > 0) & (probability < 1)
    level = jnp.where(inside, probability, 0.5)

    @jax.jit  # to be traced once for its three uses
    def gap(y: jax.Array) -> jax.Array:
        # An integral that starts near the end of the floats seems to diverge.
        both = tails(jnp.floor(y) if discrete else y)
        below, above = (jnp.where(tail < np.inf, tail, np.nan) for tail in both)
        found = jnp.where(level < 0.5, below - jnp.log(level), jnp.log1p(-level) - above)
        return jax.lax.stop_gradient(found) + _ROUNDING if discrete else found

    @jax.jit
    def rising_root(probe: jax.Array, low: jax.Array, high: jax.Array) -> tuple[Any, ...]:
        """The root, and what `_trace` reads to find it with no compilation: the gap at `probe`."""
        found = gap(probe)
        if discrete:
            return jnp.floor(_bisect(gap, low, high)) + 0.0, found, True
        root = jax.lax.custom_root(
            gap, level, lambda f, _: _bisect(f, low, high), lambda slope, y: y / slope(1.0)
        )
        return root, found, False

    low, high = jax.lax.stop_gradient((as_float(low), as_float(high)))
    ends = (jnp.clip(end, -_LARGEST, _LARGEST) for end in (low, high))
    root = rising_root(np.float64(1), *ends)[0]
    edge = jnp.where(probability == 0, low, jnp.where(probability == 1, high, jnp.nan))
    return jnp.where(inside, root, edge)


def open_uniform(key: jax.Array) -> jax.Array:
    """A probability to invert: never 0 or 1, whose quantiles may be infinite."""
    return jax.random.uniform(key, dtype=jnp.float64, minval=2.0**-53)
