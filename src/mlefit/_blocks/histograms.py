"""A model of the counts in a histogram's bins.

Each bin is a row with a Poisson count. Without yields its mean is the total count times the bin's
share of all the bins, which gives the multinomial likelihood, and scores whose mean is zero.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from mlefit._base import Array
from mlefit._blocks.rules import Row, call, check_names, independent, rule, starts, supported
from mlefit._blocks.tails import just_below, log_between, log_sum
from mlefit._errors import DataError, ModelError, listing
from mlefit._model.model import SATURATED, WORTH, Model, check_discreteness_known
from mlefit.distributions import poisson
from mlefit.special._derivatives import Real

COLUMNS, VARIANCE = ("low", "high", "count"), "variance"

_TOTAL, _STRETCHES = "(total)", "(stretches)"
_TOUCHING = 1e-6  # of a bin's width: a gap or an overlap that is only the rounding of its edges
_MOST_STRETCHES = 1000


def binned(model: Model) -> Model:
    """The model of a histogram, with columns `low`, `high` and `count`.

    The density is integrated over each bin, which holds its `low` end and not its `high` one.
    Bins may be uneven, open-ended or leave gaps. The counts are multinomial given the bins, or
    Poisson if the model is `extended`. Only then may they be sums of weights, with the sums of
    the squared weights in a column `variance`.
    """
    model = independent(model, "binned", keeps_penalty=True, keeps_yields=True)
    if others := [name for name in model.columns if name != model.response]:
        raise ModelError(
            f"A histogram has no place for {listing(map(repr, others))}, which {model.name} "
            "reads. Give each group a histogram of its own, and join them with ml.combine."
        )
    if model.multivariate or model.response_interval is not None:
        raise ModelError(
            f"ml.binned needs an uncensored model of one number, unlike {model.name}. For values "
            "beyond a limit, use a bin with an infinite end."
        )
    check_names(model.parameters, (*COLUMNS, VARIANCE), "binned")
    return Model(
        rule(_log_density, model),
        model.parameters,
        COLUMNS,
        name=f"binned({model.name})",
        optional_columns=(VARIANCE,),
        infinite_columns=COLUMNS[:2],
        response="count",
        discrete=True,
        start=rule(_start, model),
        log_cdf=rule(_of_count, model, "log_cdf"),
        log_survival=rule(_of_count, model, "log_survival"),
        quantile=rule(_quantile, model),
        row_parameters=rule(_row_parameters, model),
        log_counts=rule(_log_counts, model),
        histogram_of=model,
        bin_summaries=rule(_summaries, model),
        yields=model.yields,
        penalties=model.penalties,
    )


def _log_counts(model: Model, low: Real, high: Real, row: Row) -> jax.Array:
    def at(first: Any, last: Any) -> tuple[Row, Any, Any]:
        middle = {model.response: first / 2 + last / 2}
        return row | middle, just_below(model, first), just_below(model, last)

    if model.yields:
        return call(model, "log_counts", *at(low, high))
    every = jax.vmap(lambda ends: log_between(model, *at(*ends)))(row[_STRETCHES])
    return (jnp.log(row[_TOTAL]) + log_between(model, *at(low, high)) - log_sum(every))[None]


def _log_mean(model: Model, row: Row) -> jax.Array:
    """Of the count of unweighted events that is as precise as the bin's."""
    return log_sum(_log_counts(model, row["low"], row["high"], row)) - jnp.log(row[WORTH])


def _log_density(model: Model, row: Row) -> jax.Array:
    count, log_mean = row["count"] / row[WORTH], _log_mean(model, row)
    events = count > 0
    misfit = count * jnp.where(events, log_mean - jnp.log(count), 0.0) + count - jnp.exp(log_mean)
    return row[SATURATED] + misfit


def _of_count(model: Model, name: str, row: Row) -> jax.Array:
    count = jnp.round(row["count"] / row[WORTH])
    return call(poisson, name, {"y": count, "mu": jnp.exp(_log_mean(model, row))})


def _quantile(model: Model, probability: Real, row: Row) -> jax.Array:
    mean = jnp.exp(_log_mean(model, row))
    return row[WORTH] * call(poisson, "quantile", {"mu": mean}, probability)


def _row_parameters(model: Model, row: Row) -> Row:
    return {"count": jnp.exp(_log_mean(model, row)) * row[WORTH]}


def _start(model: Model, columns: Row) -> list[Row]:
    ends = np.array([columns["low"], columns["high"]], dtype=float)
    middles = np.nan_to_num(np.where(np.isfinite(ends), ends, ends[::-1]).mean(axis=0), posinf=0)
    events = {
        model.response: np.floor(middles - 0.25) if model.discrete else middles,
        "weights": columns["count"] * columns["weights"],
    }
    model = model.replace(discrete=bool(model.discrete))
    return starts(model, events, supported(model, events) & (columns["count"] > 0))


def _summaries(
    model: Model, sets: Array, name_rows: Callable[[Array], str], columns: Row
) -> dict[str, Array]:
    """Check the bins, and give each what it needs to know of the others in its data set."""
    if any(columns[name].ndim != 1 for name in COLUMNS):
        raise DataError("The columns low, high and count need one number for each bin.")
    low, high, count = (1.0 * columns[name] for name in COLUMNS)
    _check(model, columns, name_rows)
    worth, totals = np.ones(len(count)), np.bincount(sets, count)
    if VARIANCE in columns:  # Bohm and Zech's scaled Poisson; an empty bin takes the average
        usual = np.nan_to_num(np.bincount(sets, columns[VARIANCE]) / totals, nan=1.0)
        worth = np.where(count > 0, columns[VARIANCE] / count, usual[sets])
    found = {WORTH: worth, SATURATED: _log_peak(count / worth)}
    stretches = _stretches(low, high, sets, name_rows)
    if model.yields:
        return found
    if not totals[sets].all():
        raise DataError("Every count is zero, which says nothing of a shape. Use ml.extended.")
    found[SATURATED] -= (_log_peak(totals) / np.bincount(sets))[sets]
    return found | {_TOTAL: totals[sets], _STRETCHES: stretches()}


def _log_peak(count: Array) -> Array:
    """The Poisson log-probability of a count that is its own mean."""
    return scipy.special.xlogy(count, count) - count - scipy.special.gammaln(count + 1)


def _check(model: Model, columns: Mapping[str, Array], name_rows: Callable[[Array], str]) -> None:
    low, high, count = (columns[name] for name in COLUMNS)
    if VARIANCE in columns and not model.yields:
        raise ModelError(
            "Bins of weighted events need a model with yields, or their errors would be too "
            "small. Use ml.binned(ml.extended(events=model))."
        )
    demands = {"'low' must be below 'high'": low < high, "'count' cannot be negative": count >= 0}
    if VARIANCE in columns:
        positive = (columns[VARIANCE] > 0) | (count == 0)
        demands["'variance' must be positive where 'count' is"] = positive
    else:
        hint = "; for weighted events, add a column 'variance' with the sums of squared weights"
        demands[f"'count' must be a whole number{hint}"] = count % 1 == 0
    for demand, met in demands.items():
        if len(rows := np.flatnonzero(~met)):
            raise DataError(f"In {name_rows(rows)}, {demand}.")
    check_discreteness_known(model, np.r_[low, high], "low")


def _stretches(
    low: Array, high: Array, sets: Array, name_rows: Callable[[Array], str]
) -> Callable[[], Array]:
    """Refuse bins that overlap. The result gives each row the ends of its set's unbroken runs."""
    order = np.lexsort((low, sets))
    first, last, owner = low[order], high[order], sets[order]
    widths = np.nan_to_num(last - first, posinf=np.nan)
    slack = _TOUCHING * np.nan_to_num(np.fmin(widths[1:], widths[:-1]))
    gaps = np.where(owner[1:] == owner[:-1], first[1:] - last[:-1], np.inf)
    if len(clashes := np.flatnonzero(~(gaps >= -slack))):
        k = clashes[0]
        raise DataError(
            f"The bins from {first[k]:g} to {last[k]:g} and from {first[k + 1]:g} to "
            f"{last[k + 1]:g} overlap, in {name_rows(np.sort(order[k : k + 2]))}, so events would "
            "count twice. Correct their edges, or join separate histograms with ml.combine."
        )

    def by_row() -> Array:
        opens = np.flatnonzero(np.r_[True, gaps > slack])
        places = np.arange(len(opens)) - np.searchsorted(owner[opens], owner[opens])
        if places.max() >= _MOST_STRETCHES:
            raise DataError(
                f"The bins leave {places.max():,} gaps; the limit is {_MOST_STRETCHES - 1:,}. "
                "List the empty bins too, with a count of 0."
            )
        ends = np.full((owner[-1] + 1, places.max() + 1, 2), np.inf)
        ends[owner[opens], places] = np.c_[first[opens], last[np.r_[opens[1:], len(last)] - 1]]
        return ends[sets]

    return by_row
