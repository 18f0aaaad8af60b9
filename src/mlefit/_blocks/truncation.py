"""A density divided by its mass between limits, as for rows that were recorded only there."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlefit._base import Array
from mlefit._blocks.integrals import is_whole, log_mass
from mlefit._blocks.intervals import inside_censoring
from mlefit._blocks.moments import Extent, mean_within, variance_within, whole_extent
from mlefit._blocks.rules import (
    INTERVAL,
    Row,
    at_point,
    call,
    check_names,
    independent,
    merged,
    passed_on,
    rule,
    supported,
)
from mlefit._blocks.tails import (
    Limit,
    both_tails,
    checked_limits,
    has_tails,
    just_below,
    limit_in,
    log_between,
    log_difference,
)
from mlefit._blocks.zeros import ZERO
from mlefit._errors import ModelError
from mlefit._model.model import Model, check_discreteness_known
from mlefit.special._derivatives import Real, as_float
from mlefit.special._incomplete import Tails
from mlefit.special._inversion import invert, open_uniform

Window = tuple[Limit, Limit]


def truncated(model: Model, *, lower: Limit = None, upper: Limit = None) -> Model:
    """The model given that the response is from `lower` to `upper`, ends included.

    Each limit is a number or a column's name; a column may be infinite in some rows. Late entry
    to a survival study is `lower="entry"`, and a count that cannot be zero is `lower=1`. The
    density is integrated, unless the model has `log_cdf` or `log_survival`.

    >>> late = ml.truncated(ml.distributions.exponential, lower=10)
    >>> round(ml.fit(late, [11.0, 12.0, 13.0]).estimates["rate"], 3)
    0.5
    """
    window = checked_limits("truncated", lower=lower, upper=upper)
    if window == (None, None):
        raise ModelError("ml.truncated needs a finite limit: give lower=, upper= or both.")
    model = independent(model, "truncated", keeps_penalty=True)
    return inside_censoring(model, lambda latent: _truncate(latent, window, "truncated"))


def normalized(model: Model, *, lower: Limit = None, upper: Limit = None) -> Model:
    """A density that is known up to a constant, divided by its integral from `lower` to `upper`.

    If the model is `discrete` that is the sum over the whole numbers, ends included. Each limit
    is a number or a column's name, and by default there is none. NaN counts as no mass.

    >>> decay = ml.model(rate=ml.positive())(lambda y, rate: -rate * y)
    >>> round(ml.fit(ml.normalized(decay, lower=0), [1.5, 2.0, 2.5]).estimates["rate"], 3)
    0.5
    """
    low, high = checked_limits("normalized", lower=lower, upper=upper)

    def divided(latent: Model) -> Model:
        if ZERO in latent.parameters and not latent.discrete:
            raise ModelError(
                "An integral would miss the mass at zero. Apply ml.normalized first, and "
                "ml.hurdle to the result."
            )
        if has_tails(latent):
            return (
                _truncate(latent, (low, high), "normalized")
                if (low, high) != (None, None)
                else latent
            )
        window = -np.inf if low is None else low, np.inf if high is None else high
        return _truncate(latent, window, "normalized")

    return inside_censoring(independent(model, "normalized", keeps_penalty=True), divided)


def _truncate(model: Model, window: Window, block: str) -> Model:
    named = [limit for limit in window if isinstance(limit, str)]
    if model.response in named:
        raise ModelError(f"The response {model.response!r} cannot be its own truncation limit.")
    columns = merged(model.columns, named)
    check_names(model.parameters, columns, block)
    demands = [model.support_description] if model.support else []
    demands += [
        f"{words} {limit!r}" if isinstance(limit, str) else f"{words} {limit:g}"
        for words, limit in zip(("at least", "at most"), window)
        if limit not in (None, -np.inf, np.inf)
    ]
    return model.replace(
        name=f"{block}({model.name})",
        columns=columns,
        optional_columns=tuple(name for name in model.optional_columns if name not in columns),
        infinite_columns=merged(model.infinite_columns, named),
        limits=merged(model.limits, (end for end in window if isinstance(end, float))),
        log_density=rule(_log_density, model, window),
        support=rule(_support, model, window),
        support_description=" and ".join(demands) or model.support_description,
        sampler=rule(_draw, model, window),
        log_cdf=rule(_log_cdf, model, window),
        log_survival=rule(_log_survival, model, window),
        log_between=rule(_log_between, model, window),
        quantile=rule(_quantile, model, window),
        mean=rule(_moment, mean_within, model, window),
        variance=rule(_moment, variance_within, model, window),
        log_membership=model.log_membership and rule(_log_membership, model, window),
        **passed_on(model, ["start", "row_parameters"]),
    )


def _limits(window: Window, row: Row) -> tuple[Any, Any]:
    return limit_in(row, window[0], -np.inf), limit_in(row, window[1], np.inf)


def _ends(model: Model, window: Window, row: Row) -> tuple[Any, Any]:
    """The window in the form that `log_between` takes."""
    lower, upper = _limits(window, row)
    low = None if window[0] is None else just_below(model, lower)
    return low, None if window[1] is None else upper


def _given_window(model: Model, window: Window, row: Row, log_value: Real) -> jax.Array:
    total = log_between(model, row, *_ends(model, window, row))
    # Dividing by a mass that has underflowed would make any row infinitely likely.
    return jnp.where(total == -jnp.inf, jnp.nan, log_value - total)


def _log_density(model: Model, window: Window, row: Row) -> jax.Array:
    y, (lower, upper) = row[model.response], _limits(window, row)
    value = _given_window(model, window, row, call(model, "log_density", row))
    return jnp.where((y >= lower) & (y <= upper), value, -jnp.inf)


def _log_cdf(model: Model, window: Window, row: Row) -> jax.Array:
    (low, high), y = _ends(model, window, row), row[model.response]
    part = log_between(model, row, low, y if high is None else jnp.where(y < high, y, high))
    return _given_window(model, window, row, part)


def _log_survival(model: Model, window: Window, row: Row) -> jax.Array:
    (low, high), y = _ends(model, window, row), row[model.response]
    part = log_between(model, row, y if low is None else jnp.where(y > low, y, low), high)
    return _given_window(model, window, row, part)


def _log_between(model: Model, window: Window, first: Real, last: Real, row: Row) -> jax.Array:
    low, high = _ends(model, window, row)
    first = first if low is None else jnp.where(first > low, first, low)
    last = last if high is None else jnp.where(last < high, last, high)
    return _given_window(model, window, row, log_between(model, row, first, last))


def _quantile(model: Model, window: Window, probability: Real, row: Row) -> jax.Array:
    """Found afresh: the model's own quantiles cannot resolve a window far out in a tail."""
    row = at_point(model, row, 0)  # so that new data need no response
    lower, upper = _limits(window, row)
    if model.discrete:
        lower, upper = jnp.ceil(lower), jnp.floor(upper)
    return invert(_tails(model, window, row), probability, lower, upper, bool(model.discrete))


def _tails(model: Model, window: Window, row: Row) -> Callable[[jax.Array], Tails]:
    """Both, as a function of the response."""
    if not has_tails(model):
        rules = _log_cdf, _log_survival
        return lambda y: tuple(own(model, window, row | {model.response: y}) for own in rules)  # type: ignore[return-value]
    lower, upper = _limits(window, row)
    ends = jnp.stack([just_below(model, lower), as_float(upper)])
    first, last = zip(*jax.vmap(lambda end: both_tails(model, row, end))(ends))
    total = log_difference(first, last)

    def tails(y: jax.Array) -> Tails:
        at = both_tails(model, row, y)
        return log_difference(first, at) - total, log_difference(at, last) - total

    return tails


def _moment(within: Callable[..., jax.Array], model: Model, window: Window, row: Row) -> jax.Array:
    """NaN unless the density accounts for the window's mass, as it does not for an atom."""
    row = at_point(model, row, 0)  # so that new data need no response
    low, high = _ends(model, window, row)
    total = log_between(model, row, low, high)
    low = whole_extent(model, row).low if low is None else low
    high = np.inf if high is None else high
    low = jnp.where(is_whole(log_mass(model, row, low, high) - total), low, np.nan)
    return within(model, row, Extent(low, high, total))


def _draw(model: Model, window: Window, key: jax.Array, row: Row) -> jax.Array:
    return _quantile(model, window, open_uniform(key), row)


def _log_membership(model: Model, window: Window, row: Row) -> jax.Array:
    if row[INTERVAL] is not None:
        (low, high), (lower, upper) = row[INTERVAL], _limits(window, row)
        row = row | {INTERVAL: (jnp.maximum(low, lower), jnp.minimum(high, upper))}
    return call(model, "log_membership", row)


def _support(model: Model, window: Window, columns: Row) -> Array:
    y, (lower, upper) = columns[model.response], _limits(window, columns)
    if y.ndim != 1:
        raise ModelError(f"{model.name} needs one number per row in column {model.response!r}.")
    check_discreteness_known(model, y)
    return supported(model, columns) & (y >= lower) & (y <= upper)
