"""Models with a probability of their own for a response of zero."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlefit._base import Array
from mlefit._blocks.completion import completed
from mlefit._blocks.intervals import inside_censoring, log_observed
from mlefit._blocks.moments import mean_of, variance_of
from mlefit._blocks.rules import (
    EXACT,
    INTERVAL,
    Row,
    at_point,
    call,
    check_names,
    independent,
    map_response,
    natural_parameters,
    needing,
    rule,
    starts,
    supported,
)
from mlefit._blocks.tails import complement, has_tails, log_sum, log_tail
from mlefit._errors import ModelError
from mlefit._model.constraints import unit_interval
from mlefit._model.model import Model, check_discreteness_known
from mlefit.special._derivatives import Real
from mlefit.special._elementary import log_sigmoid
from mlefit.special._incomplete import log_odds
from mlefit.special._inversion import invert, open_uniform

ZERO = "zero_probability"


def zero_inflated(model: Model) -> Model:
    """Zero with probability `zero_probability`; otherwise a count, perhaps also 0, from `model`.

    The components, for membership probabilities, are the extra zeros and then the counts.
    """
    if not independent(model, "zero_inflated", keeps_penalty=True).discrete:
        raise ModelError(
            f"ml.zero_inflated needs a model of counts. If {model.name} is one, say so with "
            "model.replace(discrete=True). If it is continuous, use ml.hurdle."
        )
    return inside_censoring(model, lambda latent: _with_zeros(latent, "zero_inflated"))


def hurdle(model: Model) -> Model:
    """Zero with probability `zero_probability`; otherwise from `model`, given that it is not 0.

    The model may be continuous. One of counts must have `discrete=True`.
    """
    model = independent(model, "hurdle", keeps_penalty=True)
    return inside_censoring(model, lambda latent: _with_zeros(latent, "hurdle"))


def _with_zeros(model: Model, block: str) -> Model:
    check_names([*model.parameters, ZERO], model.columns + model.optional_columns, block)
    excludes = block == "hurdle" and bool(model.discrete)  # the model's own zeros are removed
    model = model if model.discrete else completed(model)  # an integral would miss the zeros
    tails = has_tails(model)
    if model.discrete:
        quantile = rule(_count_quantile, model, excludes) if tails else None
    else:
        quantile = rule(_continuous_quantile, model) if tails else None
    if excludes:
        sampler = rule(_draw_by_inversion, model) if tails else None
    else:
        sampler = model.sampler and rule(_draw, model)
    return model.replace(
        name=f"{block}({model.name})",
        parameters={**model.parameters, ZERO: unit_interval()},
        log_density=rule(_hurdle_density if block == "hurdle" else _inflated_density, model),
        start=rule(_start, model, block == "hurdle"),
        support=rule(_support, model),
        support_description=("" if model.discrete else "0, or ") + model.support_description,
        sampler=sampler,
        log_cdf=rule(_log_tail, model, excludes, False) if tails else None,
        log_survival=rule(_log_tail, model, excludes, True) if tails else None,
        log_between=None,
        quantile=quantile,
        mean=rule(_mean, model, excludes),
        variance=rule(_variance, model, excludes),
        row_parameters=model.row_parameters and rule(_row_parameters, model),
        log_membership=None if block == "hurdle" else rule(_log_membership, model),
    )


def _log_shares(row: Row) -> tuple[jax.Array, jax.Array]:
    """The log-probabilities of the zeros' part and of the model's."""
    exact = row[EXACT] or {}
    logit = exact[ZERO] if ZERO in exact else log_odds(row[ZERO])
    return log_sigmoid(logit), log_sigmoid(-logit)


def _log_scale(model: Model, excludes: bool, row: Row) -> jax.Array:
    """The log of the factor by which the model's probabilities away from zero are multiplied."""
    share = _log_shares(row)[1]
    if not excludes:
        return share
    nonzero = complement(call(model, "log_density", needing(at_point(model, row, 0))))
    return jnp.where(nonzero == -jnp.inf, jnp.nan, share - nonzero)


def _hurdle_density(model: Model, row: Row) -> jax.Array:
    is_zero = row[model.response] == 0
    away = needing(row, ~is_zero)
    nonzero = call(model, "log_density", away) + _log_scale(model, bool(model.discrete), away)
    return jnp.where(is_zero, _log_shares(row)[0], nonzero)


def _log_parts(row: Row, may_be_zero: Any, log_model: jax.Array) -> jax.Array:
    zeros, counts = _log_shares(row)
    return jnp.stack([jnp.where(may_be_zero, zeros, -jnp.inf), counts + log_model])


def _inflated_density(model: Model, row: Row) -> jax.Array:
    counts = call(model, "log_density", needing(row))
    return log_sum(_log_parts(row, row[model.response] == 0, counts))


def _log_membership(model: Model, row: Row) -> jax.Array:
    if row[INTERVAL] is None:
        parts = _log_parts(row, row[model.response] == 0, call(model, "log_density", row))
    else:
        low, high = row[INTERVAL]
        parts = _log_parts(row, (low <= 0) & (high >= 0), log_observed(model, row, low, high))
    return parts - log_sum(parts)


def _log_tail(model: Model, excludes: bool, upper: bool, row: Row) -> jax.Array:
    # The tail that leaves out zero is the model's own, rescaled.
    y = row[model.response]
    above = log_tail(model, needing(row, y >= 0), y, upper=True)
    below = log_tail(model, needing(row, y < 0), y, upper=False)
    outer = _log_scale(model, excludes, row) + jnp.where(y >= 0, above, below)
    return jnp.where((y >= 0) == upper, outer, complement(outer))


def _count_quantile(model: Model, excludes: bool, probability: Real, row: Row) -> jax.Array:
    def tails(y: jax.Array) -> tuple[jax.Array, jax.Array]:
        at = row | {model.response: y}
        return _log_tail(model, excludes, False, at), _log_tail(model, excludes, True, at)

    return invert(tails, probability, discrete=True)


def _continuous_quantile(model: Model, probability: Real, row: Row) -> jax.Array:
    zeros = row[ZERO]
    negative = (1 - zeros) * jnp.exp(log_tail(model, row, 0.0, upper=False))
    is_zero = (probability >= negative) & (probability <= negative + zeros)
    within = jnp.where(probability < negative, probability, probability - zeros) / (1 - zeros)
    return jnp.where(is_zero, 0.0, call(model, "quantile", row, jnp.where(is_zero, 0.5, within)))


def _mean(model: Model, excludes: bool, row: Row) -> jax.Array:
    return jnp.exp(_log_scale(model, excludes, row)) * mean_of(model, row)


def _variance(model: Model, excludes: bool, row: Row) -> jax.Array:
    scale = jnp.exp(_log_scale(model, excludes, row))
    return scale * (variance_of(model, row) + (1 - scale) * mean_of(model, row) ** 2)


def _draw(model: Model, key: jax.Array, row: Row) -> Any:
    first, second = jax.random.split(key)
    is_zero = jax.random.uniform(first) < row[ZERO]
    draw = call(model, "sampler", row, second)
    return map_response(model, draw, lambda y: jnp.where(is_zero, 0.0, y))


def _draw_by_inversion(model: Model, key: jax.Array, row: Row) -> jax.Array:
    return _count_quantile(model, True, open_uniform(key), row)


def _row_parameters(model: Model, row: Row) -> Row:
    return natural_parameters(model, row) | {ZERO: row[ZERO]}


def _support(model: Model, columns: Row) -> Array:
    check_discreteness_known(model, columns[model.response])
    return supported(model, columns) | (columns[model.response] == 0)


def _start(model: Model, is_hurdle: bool, columns: Row) -> list[Row]:
    nonzero = columns[model.response] != 0
    zeros = np.clip(np.average(~nonzero, weights=columns.get("weights")), 0.01, 0.99)
    found = [start | {ZERO: zeros} for start in starts(model, columns, nonzero)]
    if is_hurdle:
        return found
    everything = starts(model, columns, supported(model, columns))
    return found + [start | {ZERO: zeros / 4} for start in everything]
