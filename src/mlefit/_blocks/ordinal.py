"""Ordered categories, as the stretches between cuts in an unseen continuous response."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlefit._blocks.naming import with_response
from mlefit._blocks.rules import Row, check_names, independent, needing, rule
from mlefit._blocks.tails import log_between, log_tail
from mlefit._errors import DataError, ModelError
from mlefit._model.constraints import Axes, Origin, positive, real
from mlefit._model.model import Model
from mlefit._model.vectors import Ordered
from mlefit.special._derivatives import Real, as_float
from mlefit.special._inversion import open_uniform

_SCALES = "scale", "sigma", "sd"

Held = dict[str, float]


@dataclass(frozen=True)
class Cuts(Ordered):
    """One between each pair of neighbouring levels."""

    def axes(self, declared: Axes) -> Axes:
        if len(levels := declared[0]) < 2:
            raise DataError(f"Column {self.shape[0]!r} needs at least two categories to be cut.")
        return [[f"{low}|{high}" for low, high in pairwise(levels)]]


def ordinal(model: Model, response: str | None = None) -> Model:
    """Ordered categories: the response is at most level `k` if a draw is at most `cuts[k]`.

    The draw is from `model`, whose first parameter must be a location. That becomes `loc`, which
    is zero unless it gets a formula, and a `scale` or `sigma` is held at 1. `logistic` gives
    proportional odds, and `normal` the ordered probit. The response is numbers, or an ordered
    categorical.

    >>> grades = ml.fit(ml.ordinal(ml.distributions.logistic), [1, 2, 2, 3])
    >>> grades.estimates["cuts"].round(3)  # the log-odds of 1/4 and of 3/4
    array([-1.099,  1.099])
    """
    model = with_response(independent(model, "ordinal"), response)
    location, *others = model.parameters
    if model.parameters[location] != real() or model.discrete or model.designs or model.uncensored:
        raise ModelError(
            "ml.ordinal needs a continuous model whose first parameter is a location, such as "
            f"logistic or normal, unlike {model.name}. Apply ml.regression to its result."
        )
    scales = [k for k in others if k in _SCALES and model.parameters[k] == positive()]
    held, name = {location: 0.0} | dict.fromkeys(scales[:1], 1.0), model.response
    kept = {k: own for k, own in model.parameters.items() if k not in held}
    check_names(["loc", "cuts", "p", *kept], model.columns + model.optional_columns, "ordinal")
    bound = model.replace(discrete=False), held
    return Model(
        rule(_log_density, *bound),
        {"loc": Origin(-np.inf, np.inf), "cuts": Cuts((name,)), **kept},
        model.columns,
        name=f"ordinal({model.name})",
        optional_columns=model.optional_columns,
        response=name,
        discrete=True,
        ranked=True,
        start=rule(_start, name),
        sampler=rule(_draw, *bound),
        log_cdf=rule(_log_tail, *bound, False),
        log_survival=rule(_log_tail, *bound, True),
        quantile=rule(_quantile, *bound),
        row_parameters=rule(_row_parameters, *bound),
    )


def _cut(row: Row, level: Real) -> jax.Array:
    """Where a level ends, measured from the location."""
    cuts, level = as_float(row["cuts"]), jnp.floor(as_float(level))
    inner = (1.0 * (np.arange(len(cuts)) == level)) @ cuts - row["loc"]
    return jnp.where(level < 0, -np.inf, jnp.where(level < len(cuts), inner, np.inf))


def _log_density(model: Model, held: Held, row: Row) -> jax.Array:
    level = row[model.response]
    return log_between(model, needing(row | held), _cut(row, level - 1), _cut(row, level))


def _log_tail(model: Model, held: Held, upper: bool, row: Row) -> jax.Array:
    return log_tail(model, row | held, _cut(row, row[model.response]), upper)


def _quantile(model: Model, held: Held, probability: Real, row: Row) -> jax.Array:
    ends = as_float(row["cuts"]) - row["loc"]
    below = jax.vmap(lambda end: log_tail(model, row | held | {model.response: 0.0}, end, False))
    return as_float((jnp.exp(below(ends)) < probability).sum())


def _draw(model: Model, held: Held, key: jax.Array, row: Row) -> jax.Array:
    return _quantile(model, held, open_uniform(key), row)


def _row_parameters(model: Model, held: Held, row: Row) -> Row:
    """With `p`, the probability of each level."""
    levels = range(len(row["cuts"]) + 1)
    logs = [_log_density(model, held, row | {model.response: 1.0 * level}) for level in levels]
    names = ["loc", "cuts", *(name for name in model.estimated if name not in held)]
    return {name: row[name] for name in names} | {"p": jnp.exp(jnp.stack(logs))}


def _start(response: str, columns: Row) -> dict[str, Any]:
    counts = np.bincount(columns[response].astype(int), columns["weights"])
    below = np.cumsum(counts + 0.01 * counts.mean())
    return {"loc": 0.0, "cuts": np.log(below[:-1] / (below[-1] - below[:-1]))}
