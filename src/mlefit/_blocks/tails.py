"""Probabilities of intervals under any model, without cancellation or NaN derivatives."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp

from mlefit._blocks.integrals import log_mass, support_end, support_start
from mlefit._blocks.rules import Row, at_point, call, needing
from mlefit._errors import ModelError
from mlefit._model.model import Model
from mlefit.special._derivatives import Real, as_float
from mlefit.special._elementary import log1mexp
from mlefit.special._incomplete import Tails

Limit = float | str | None  # a number, a column's name, or no limit


def checked_limits(block: str, **limits: Any) -> tuple[Limit, Limit]:
    """A lower and an upper limit, with None for one that is infinite."""
    found: list[Limit] = []
    for (name, limit), open_end in zip(limits.items(), (-math.inf, math.inf)):
        if limit is None or isinstance(limit, str):
            found.append(limit)
        elif isinstance(limit, numbers.Real) and not math.isnan(limit) and limit != -open_end:
            found.append(None if limit == open_end else float(limit))
        else:
            raise ModelError(
                f"In ml.{block}, {name} must be a number or a column's name; got {limit!r:.60}. "
                "For a limit that differs between rows, add a column to the data and name it."
            )
    low, high = found
    if isinstance(low, float) and isinstance(high, float) and low >= high:
        first, second = limits
        raise ModelError(f"In ml.{block}, {first} must be below {second}; got {low:g}, {high:g}.")
    return low, high


def limit_in(row: Row, limit: Limit, default: float) -> Any:
    """The value of a limit in a row, or in whole columns."""
    return default if limit is None else row[limit] if isinstance(limit, str) else limit


def has_tails(model: Model) -> bool:
    """Whether the model has a CDF or a survival function; either gives the other."""
    return model.log_cdf is not None or model.log_survival is not None


def complement(log_probability: jax.Array) -> jax.Array:
    """log(1 - p) from log(p), with zero derivatives once p reaches one."""
    certain = log_probability >= 0
    return jnp.where(certain, -jnp.inf, log1mexp(jnp.where(certain, -1.0, log_probability)))


def log_sum(terms: jax.Array) -> jax.Array:
    """logsumexp, with zero derivatives if every term is minus infinity."""
    empty = (terms == -jnp.inf).all()
    return jnp.where(empty, -jnp.inf, jax.nn.logsumexp(jnp.where(empty, 0.0, terms)))


def log_tail(model: Model, row: Row, point: Real, upper: bool) -> jax.Array:
    """log P(Y > point) or log P(Y <= point), for any point including the infinities."""
    wanted, other = ("log_survival", "log_cdf") if upper else ("log_cdf", "log_survival")
    if getattr(model, wanted) is None and getattr(model, other) is not None:
        return complement(log_tail(model, row, point, not upper))
    point = as_float(point)
    infinite = jnp.isinf(point)
    inside = jnp.where(infinite, 1.0, jnp.floor(point) if model.discrete else point)
    if has_tails(model):
        value = call(model, wanted, needing(at_point(model, row, inside), ~infinite))
    else:
        end = support_end(model, row)
        within = jnp.minimum(inside, end) if model.discrete else inside
        ends = (inside, end) if upper else (support_start(model, row), within)
        value = log_mass(model, needing(row, ~infinite), *ends)
    return jnp.where(infinite, jnp.where((point > 0) == upper, -jnp.inf, 0.0), value)


def both_tails(model: Model, row: Row, point: Real) -> Tails:
    """The log-CDF and the log-survival function."""
    return log_tail(model, row, point, upper=False), log_tail(model, row, point, upper=True)


def just_below(model: Model, point: Real) -> jax.Array:
    """The point whose survival function is P(Y >= point)."""
    return jnp.ceil(as_float(point)) - 1 if model.discrete else as_float(point)


def log_between(model: Model, row: Row, low: Real | None, high: Real | None) -> jax.Array:
    """log P(low < Y <= high). None stands for an end that is open in every row."""
    if low is None or high is None:
        return log_tail(model, row, low if high is None else high, upper=high is None)
    if model.log_between is not None:
        return call(model, "log_between", row, low, high)
    return log_mass_and_tail(model, row, low, high)[0]


def log_mass_and_tail(model: Model, row: Row, low: Real, high: Real) -> tuple[jax.Array, jax.Array]:
    """log P(low < Y <= high), and the log of the tail of which it was found as a part."""
    if not has_tails(model):
        return (mass := log_mass(model, row, low, high)), mass
    ends = jnp.stack([as_float(low), as_float(high)])
    below, above = jax.vmap(lambda end: both_tails(model, row, end))(ends)
    tails = (below[0], above[0]), (below[1], above[1])
    return jnp.where(ends[0] >= ends[1], -jnp.inf, log_difference(*tails)), _smaller_side(*tails)[0]


def log_difference(low: Tails, high: Tails) -> jax.Array:
    """The log-probability between two points, from both tails at each."""
    whole, outside = _smaller_side(low, high)
    empty = whole <= outside
    return jnp.where(empty, -jnp.inf, whole + log1mexp(jnp.where(empty, -1.0, outside - whole)))


def _smaller_side(low: Tails, high: Tails) -> tuple[jax.Array, jax.Array]:
    """A tail with and without the interval: the smaller, whose logs still tell the ends apart."""
    from_left = low[0] < low[1]
    return jnp.where(from_left, high[0], low[1]), jnp.where(from_left, low[0], high[1])
