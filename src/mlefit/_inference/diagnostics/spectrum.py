"""The events that each component of an extended or binned fit expects, beside those seen."""

from functools import partial
from typing import Any

import numpy as np

from mlefit._base import Array
from mlefit._display.spectrum import Histogram, draw_spectrum
from mlefit._errors import ModelError
from mlefit._inference.comparison.ingredients import is_ready
from mlefit._inference.functions.row_rules import RowRule
from mlefit._likelihood.rows import RowLikelihood
from mlefit._model.model import WORTH, call_by_name, check_discreteness_known
from mlefit._result.record import Record

_AVERAGED_ROWS = 100
_CURVE = 400  # points
_UNSEEN = 5.0  # events expected where there are none, which chance gives once in 150 times
_WHOLE = 1e-5  # the error in a mass of one that is let pass


def _expected(likelihood: RowLikelihood, point: Array, low: Array, high: Array) -> Array:
    """As (intervals, components), averaged over rows if the components read other columns."""
    model, table = likelihood.model, likelihood.table
    assert model.log_counts is not None
    log_counts = model.log_counts
    rule = RowRule(
        likelihood, lambda values, ends: {"log": call_by_name(log_counts, values, *ends)}, [0.0, 0]
    )
    varied = model.is_extended and len(table.columns) > 1
    rows = likelihood.spread(_AVERAGED_ROWS if varied else 1)
    columns = table.take(np.tile(rows, len(low))).columns
    logs = rule.flat(point, columns, np.c_[low, high].repeat(len(rows), axis=0))
    return np.exp(logs).reshape(len(low), len(rows), -1).mean(axis=1)


def check_components(likelihood: RowLikelihood, point: Array) -> None:
    """Refuse a component that is no whole density where events were recorded."""
    for part in likelihood.parts.values():
        model, columns = part.model, part.table.columns
        events = model.histogram_of or model
        if not model.yields or len(events.columns) > 1 or (is_ready(model) and not model.limits):
            continue
        names = [model.response] if model.is_extended else ["low", "high"]
        seen = [columns[name] for name in names]
        if seen[0].ndim > 1 or (events.discrete is None and not np.any(np.mod(seen, 1))):
            continue
        span = np.array(part.map(partial(_span, names)) or [_span(names, part)])
        if not is_ready(model):
            _check_masses(part, point, span.min(), span.max())
        if model.is_extended and model.limits:
            _check_limits(part, point, span.min(), span.max())


def _span(names: list[str], likelihood: RowLikelihood) -> tuple[float, float]:
    columns = likelihood.table.columns
    return columns[names[0]].min(), columns[names[-1]].max()


def _check_masses(likelihood: RowLikelihood, point: Array, low: float, high: float) -> None:
    """Each must have a mass of at most 1 over the data, and of at least 1 over all values."""
    natural = likelihood.layout.entries.split(likelihood.layout.natural(point))
    counts = _expected(likelihood, point, np.array([low, -np.inf]), np.array([high, np.inf]))
    for name, own in zip(likelihood.model.yields, counts.T):
        over, under = own / natural[name]
        if over > 1 + _WHOLE or under < 1 - _WHOLE:
            mass = f"{over:.6g} over the data alone" if over > 1 else f"only {under:.6g}"
            raise ModelError(
                f"The density behind {name!r} integrates to {mass}, so that would not be a "
                "number of events. Wrap it in ml.normalized(model, lower=..., upper=...), with "
                "the range in which events were recorded."
            )


def _check_limits(likelihood: RowLikelihood, point: Array, low: float, high: float) -> None:
    """Where one is cut off and no event lies beyond, the others must not reach beyond either."""
    model = likelihood.model
    beyond = [(-np.inf, end - bool(model.discrete)) for end in model.limits if -np.inf < end <= low]
    beyond += [(end, np.inf) for end in model.limits if high <= end < np.inf]
    counts = _expected(likelihood, point, *np.transpose(beyond)) if beyond else np.zeros((1, 1))
    if counts.max() / likelihood.weight_scale > _UNSEEN:
        side, source = np.unravel_index(counts.argmax(), counts.shape)
        start, end = beyond[side]
        raise ModelError(
            f"The density behind {model.yields[source]!r} puts {counts.max():.0f} events "
            f"{f'above {start:g}' if end == np.inf else f'below {end:g}'}, where another is cut "
            "off and the data have none. Give each component the range in which events were "
            "recorded, with ml.truncated."
        )


def _binned(likelihood: RowLikelihood) -> tuple[Array, ...]:
    """The ends of the closed bins, their counts, and the weight of one event in each."""
    model, table = likelihood.model, likelihood.table
    if model.histogram_of:
        found = [1.0 * table.columns[name] for name in ("low", "high", model.response, WORTH)]
        return tuple(values[np.isfinite(found[1] - found[0])] for values in found)
    y = table.columns[model.response]
    check_discreteness_known(model, y)
    count = int(np.clip(np.sqrt(likelihood.n_observations), 5, 80))
    edges = np.histogram_bin_edges(y, count)
    if model.discrete:
        step = 1 + np.ptp(y) // count
        edges = np.arange(y.min(), y.max() + step + 1, step) - 0.5
    weights = table.row_weights * table.weight_scale
    counts = np.histogram(y, edges, weights=weights)[0]
    variances = np.histogram(y, edges, weights=weights ** (1 + table.sampling))[0]
    worth = np.where(counts > 0, variances / counts, variances.sum() / counts.sum())
    return edges[:-1], edges[1:], counts, worth


def spectrum(fit: Record) -> Any:
    """Draw the data, the components and their sum, and the pulls; and return the figure."""
    likelihood, solution, _ = fit._live("A plot")
    likelihood.need_memory("A plot")
    model, (low, high, counts, worth) = likelihood.model, _binned(likelihood)
    fitted = Histogram(low, high, _expected(likelihood, solution.point, low, high))
    means = fitted.counts.sum(axis=1)
    pulls = (counts - means) / np.sqrt(means * worth)
    if not (model.histogram_of or model).discrete:
        edges = np.linspace(low.min(), high.max(), _CURVE)
        fine = edges[:-1], edges[1:]
        fitted = Histogram(*fine, _expected(likelihood, solution.point, *fine))
    names = [name.removesuffix("_yield") for name in model.yields]
    label, data = (model.histogram_of or model).response, Histogram(low, high, counts)
    return draw_spectrum(fit.model_name, label, data, np.sqrt(counts * worth), pulls, fitted, names)
