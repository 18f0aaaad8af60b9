"""What can be predicted of a response by name, whichever rules its model has."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

from mlefit._blocks.integrals import support_start
from mlefit._blocks.moments import mean_of, variance_of
from mlefit._blocks.rules import NOTES, Row, at_point, call, rule
from mlefit._blocks.tails import complement, has_tails, just_below, log_tail
from mlefit._model.model import Model
from mlefit.special._derivatives import Real, as_float


def outcome(model: Model, name: str, values: Row, scores: tuple[float, ...] = ()) -> jax.Array:
    """One of `OUTCOMES` in one row, before any censoring. `scores` are what codes stand for."""
    model = model.uncensored or model
    if model.is_extended:
        model = model.replace(log_density=rule(_log_share, model))
    if scores:
        model = model.replace(
            mean=rule(_mean_score, model, scores), variance=rule(_score_variance, model, scores)
        )
    return OUTCOMES[name](model, dict.fromkeys(NOTES) | values)


def _log_share(model: Model, row: Row) -> jax.Array:
    return call(model, "log_density", row) - jnp.log(sum(row[name] for name in model.yields))


def _masses(model: Model, count: int, row: Row) -> jax.Array:
    logs = [call(model, "log_density", at_point(model, row, code)) for code in range(count)]
    return jnp.exp(jnp.stack(logs))


def _mean_score(model: Model, scores: tuple[float, ...], row: Row) -> jax.Array:
    return (_masses(model, len(scores), row) * as_float(scores)).sum()


def _score_variance(model: Model, scores: tuple[float, ...], row: Row) -> jax.Array:
    squares = (as_float(scores) - _mean_score(model, scores, row)) ** 2
    return (_masses(model, len(scores), row) * squares).sum()


def _log_tail(model: Model, row: Row, y: Real, upper: bool) -> jax.Array:
    """A bare formula is seldom guarded below its support, so the integral from there decides."""
    if has_tails(model):
        return log_tail(model, row, y, upper)
    below = log_tail(model, row, y, upper=False)
    if not upper:
        return jnp.where(below > 0, 0.0, below)
    above = jnp.where(below > -math.log(2), log_tail(model, row, y, upper), complement(below))
    return jnp.where(below == -jnp.inf, 0.0, above)


def _from_log(logs: jax.Array) -> jax.Array:
    """Zero has no slope, whatever its logarithm's is."""
    return jnp.where(logs == -jnp.inf, 0.0, jnp.exp(logs))


def _tail(model: Model, row: Row, upper: bool) -> jax.Array:
    return _from_log(_log_tail(model, row, row[model.response], upper))


def _hazard(model: Model, row: Row) -> jax.Array:
    y, log_density = row[model.response], call(model, "log_density", row)
    if not has_tails(model):
        start = support_start(model, row)
        outside = jnp.isnan(log_density) | (y <= start if model.discrete else y < start)
        log_density = jnp.where(outside, -jnp.inf, log_density)
    return _from_log(log_density - _log_tail(model, row, just_below(model, y), upper=True))


OUTCOMES: dict[str, Callable[[Model, Row], jax.Array]] = {
    "mean": mean_of,
    "sd": lambda model, row: jnp.sqrt(variance_of(model, row)),
    "cdf": partial(_tail, upper=False),
    "survival": partial(_tail, upper=True),
    "hazard": _hazard,
}
