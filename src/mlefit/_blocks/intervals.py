"""A model whose response is known, in some rows, only to lie in an interval.

Censoring is always the outermost block, since it happens to the data last. Other blocks reach
the model beneath it with `beneath`, and put it back with `censor`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlefit._base import EPSILON, Array
from mlefit._blocks.completion import completed
from mlefit._blocks.integrals import support_start
from mlefit._blocks.rules import (
    INTERVAL,
    ROW_RULES,
    Row,
    at_point,
    call,
    check_names,
    is_block_rule,
    map_response,
    merged,
    needing,
    passed_on,
    rule,
    starts,
    supported,
)
from mlefit._blocks.tails import (
    Limit,
    has_tails,
    just_below,
    limit_in,
    log_mass_and_tail,
    log_tail,
)
from mlefit._errors import ModelError
from mlefit._model.model import Model, check_discreteness_known

_ROUNDING = 32 * EPSILON  # the relative distance within which an interval's ends are one number
_SLIVER = 1e-5  # a share of its tail below which an interval's probability is mostly rounding
_TAIL_ERROR = 1e-11  # the relative error that a computed tail may have


@dataclass(frozen=True)
class Censoring:
    """How the columns say what is known of each response. Called, it gives that interval."""

    response: str
    event: str | None = None
    side: str = "right"
    left: Limit = None
    right: Limit = None
    upper: str | None = None  # if given, the response column holds the intervals' lower ends

    def __call__(self, /, **values: Any) -> tuple[Any, Any]:
        return self.ends(values, jnp)

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns that it reads besides the response."""
        named = (self.event, self.left, self.right, self.upper)
        return tuple(name for name in named if isinstance(name, str))

    def ends(self, row: Row, xp: Any) -> tuple[Any, Any]:
        """The closed interval of one row, or of whole columns."""
        y = xp.asarray(row[self.response], dtype=float)
        if self.upper is not None:
            high = xp.asarray(row[self.upper], dtype=float)
            same = xp.abs(high - y) <= _ROUNDING * xp.minimum(xp.abs(y), xp.abs(high))
            value = xp.where(high == xp.floor(high), high, y)  # a count stays a whole number
            return xp.where(same, value, y), xp.where(same, value, high)
        if self.event is not None:
            open_end = xp.where(
                row[self.event] != 0, y, np.inf if self.side == "right" else -np.inf
            )
            return (y, open_end) if self.side == "right" else (open_end, y)
        left, right = limit_in(row, self.left, -np.inf), limit_in(row, self.right, np.inf)
        seen = xp.clip(y, left, right)
        return xp.where(y <= left, -np.inf, seen), xp.where(y >= right, np.inf, seen)


def censor(model: Model, how: Censoring | None) -> Model:
    """The model of what is recorded, from the model of the response itself."""
    if how is None:
        return model
    columns = merged(model.columns, how.columns)
    check_names(model.parameters, columns, "censored")
    open_ended = [how.response, how.upper] if how.upper else [how.left, how.right]
    has_limits, whole = how.event is None and how.upper is None, completed(model)
    return model.replace(
        name=f"censored({model.name})",
        columns=columns,
        optional_columns=tuple(name for name in model.optional_columns if name not in columns),
        infinite_columns=merged(
            model.infinite_columns, (name for name in open_ended if isinstance(name, str))
        ),
        log_density=rule(_log_density, model, how),
        start=model.start and rule(_start, model, how),
        support=rule(_support, model, how),
        support_description=_describe(model, how),
        sampler=rule(_draw, whole, how) if whole.sampler and has_limits else None,
        log_cdf=rule(_log_tail, model, False),
        log_survival=rule(_log_tail, model, True),
        log_membership=model.log_membership and rule(_log_membership, model, how),
        response_interval=how,
        uncensored=model,
        **passed_on(whole, ["quantile", "mean", "variance", "row_parameters", "log_between"]),
    )


def beneath(model: Model) -> tuple[Model, Censoring | None]:
    """The uncensored model, and its censoring if it has any."""
    if model.uncensored is None or not isinstance(model.response_interval, Censoring):
        return model, None
    for name in (*ROW_RULES, "start", "support"):
        if (function := getattr(model, name)) is not None and not is_block_rule(function):
            raise ModelError(
                f"The {name} attached to {model.name} would be lost, since other blocks go "
                "inside the censoring. Attach it before ml.censored, or after the last block."
            )
    latent = model.uncensored
    if model.penalties != latent.penalties:
        latent = latent.replace(penalties=model.penalties)
    return latent, model.response_interval


def inside_censoring(model: Model, block: Callable[[Model], Model]) -> Model:
    """Apply a block to the response itself, and then censor as before."""
    latent, how = beneath(model)
    return censor(block(latent), how)


def log_observed(model: Model, row: Row, low: Any, high: Any) -> jax.Array:
    """The log-density of an exact row, or the log-probability of any closed interval."""
    exact = low == high
    start = just_below(model, low)
    if not has_tails(model):
        start = jnp.where(start == -jnp.inf, support_start(model, row), start)
    mass, tail = log_mass_and_tail(model, needing(row, ~exact), start, high)
    if model.discrete:
        at = at_point(model, row, jnp.where(exact, low, 0))
        return jnp.where(exact, call(model, "log_density", needing(at, exact)), mass)
    # The difference of two nearly equal tails has few digits left, and width times density has
    # them all. It is taken only if the two agree as far as the tails can tell.
    share = jnp.exp(mass - tail)
    narrow = (low < high) & (high - low < jnp.inf) & (share < _SLIVER)
    width = jnp.where(narrow, high - low, 1.0)
    middle = at_point(model, row, jnp.where(narrow, low + width / 2, low))
    product = call(model, "log_density", needing(middle, exact | narrow)) + jnp.log(width)
    agree = jnp.abs(jnp.exp(product - tail) - share) <= _TAIL_ERROR * (1 - tail)
    return jnp.where(exact | (narrow & agree), product, mass)


def _log_density(model: Model, how: Censoring, row: Row) -> jax.Array:
    if jnp.ndim(row[how.response]):
        raise ModelError(f"ml.censored needs one number per row in column {how.response!r}.")
    low, high = how.ends(row, jnp)
    if how.upper is not None:
        return log_observed(model, row, low, high)
    # Each interval has an open end, so one tail is enough.
    value = call(model, "log_density", needing(row, low == high))
    side = how.side if how.event is not None else None
    if side == "right" or how.right is not None:
        beyond = high == jnp.inf
        tail = log_tail(model, needing(row, beyond), just_below(model, low), upper=True)
        value = jnp.where(beyond, tail, value)
    if side == "left" or how.left is not None:
        beyond = low == -jnp.inf
        value = jnp.where(beyond, log_tail(model, needing(row, beyond), high, upper=False), value)
    return value


def _log_tail(model: Model, upper: bool, row: Row) -> jax.Array:
    return log_tail(model, row, row[model.response], upper)


def _log_membership(model: Model, how: Censoring, row: Row) -> jax.Array:
    return call(model, "log_membership", row | {INTERVAL: how.ends(row, jnp)})


def _draw(model: Model, how: Censoring, key: jax.Array, row: Row) -> Any:
    left, right = limit_in(row, how.left, -np.inf), limit_in(row, how.right, np.inf)
    return map_response(model, call(model, "sampler", row, key), lambda y: jnp.clip(y, left, right))


def _typical(model: Model, how: Censoring, columns: Row) -> tuple[Row, Array, Array]:
    """The columns with a finite value from each interval as the response, and the ends."""
    if columns[how.response].ndim != 1:
        raise ModelError(f"ml.censored needs one number per row in column {how.response!r}.")
    low, high = how.ends(columns, np)
    first, last = np.where(np.isfinite(low), low, high), np.where(np.isfinite(high), high, low)
    middle = np.where(np.isfinite(first), first, 0) / 2 + np.where(np.isfinite(last), last, 0) / 2
    middle = np.floor(middle) if model.discrete else middle
    return columns | {how.response: np.where(low == high, low, middle)}, low, high


def _start(model: Model, how: Censoring, columns: Row) -> list[Row]:
    typical, low, high = _typical(model, how, columns)
    return starts(
        model, typical, supported(model, typical) & (np.isfinite(low) | np.isfinite(high))
    )


def _support(model: Model, how: Censoring, columns: Row) -> Array:
    typical, low, high = _typical(model, how, columns)
    check_discreteness_known(model, np.r_[low, high])
    possible = supported(model, typical)
    if how.event is not None:
        event = columns[how.event]
        at_time_zero = (event == 0) & (low == 0)
        return ((event == 0) | (event == 1)) & (possible | at_time_zero)
    if how.upper is None:
        ordered = limit_in(columns, how.left, -np.inf) < limit_in(columns, how.right, np.inf)
        return ordered & (possible | (low < high))
    return (low < high) | ((low == high) & np.isfinite(low) & possible)


def _describe(model: Model, how: Censoring) -> str:
    exact = model.support_description if model.support else "a finite number"
    if how.event is not None:
        return f"{exact}, with {how.event!r} 1 for an exact row and 0 for a censored one"
    if how.upper is not None:
        return f"below {how.upper!r}, or equal to it and {exact}"
    both = how.left is not None and how.right is not None and how.columns
    return f"{exact} unless censored" + (", with the left limit below the right" if both else "")
