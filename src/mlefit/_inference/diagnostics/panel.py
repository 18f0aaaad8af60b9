"""The numbers behind the panel that sets a fit beside its data."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mlefit._base import Array, whole_number
from mlefit._data.table import Table
from mlefit._display.diagnostics import Fitted, Observed, draw_groups, draw_panel
from mlefit._display.predictions import group_titles
from mlefit._errors import ModelError
from mlefit._inference.diagnostics.checking import Tails, normal_scores
from mlefit._inference.functions.row_rules import no_number
from mlefit._inference.functions.subjects import subjects_of
from mlefit._result.record import Record

_MOST_ROWS = 5_000  # drawn by weight from larger or weighted data
_AVERAGED_ROWS = 300
_MOST_GROUPS = 10  # as there are colours


def empirical_masses(low: Array, high: Array, weights: Array) -> tuple[Array, Array, Array]:
    """Turnbull's estimate from closed intervals: where each mass starts and ends, and its size.

    That is the empirical distribution of exact rows, and Kaplan-Meier's under right censoring.
    """
    ends = np.unique(np.r_[low, high])
    first, last = np.searchsorted(ends, low), np.searchsorted(ends, high) + 1
    # Mass goes only to the right end of an innermost interval.
    mass = np.zeros(len(ends))
    closing = np.unique(last - 1)
    opened = np.searchsorted(np.sort(first), closing, side="right")
    mass[closing[np.diff(opened, prepend=0) > 0]] = 1.0
    for _ in range(2000):
        total = np.r_[0, np.cumsum(mass)]
        share = weights / (total[last] - total[first]) / weights.sum()
        change = np.bincount(first, share, len(ends) + 1) - np.bincount(last, share, len(ends) + 1)
        before, mass = mass, mass * np.cumsum(change)[:-1]
        if np.abs(mass - before).max() < 1e-9:
            break
    kept, openings = np.flatnonzero(mass > 0), np.sort(first)
    starts = openings[np.searchsorted(openings, kept, side="right") - 1]
    return ends[starts], ends[kept], mass[kept]


def _evenly_by_weight(weights: Array, count: int, rng: np.random.Generator) -> Array:
    """A row from each equal stretch of weight: exactly the repeated rows, if there are `count`.

    Drawing within each stretch keeps a periodic order of rows from biasing the choice.
    """
    spots = (np.arange(count) + rng.random(count)) / count * weights.sum()
    return np.searchsorted(np.cumsum(weights)[:-1], spots)


def _grid(ends: Array, discrete: bool) -> Array:
    """Values that span the finite ends; for counts, whole ones that start below the least."""
    first, last = ends[np.isfinite(ends)].min(), ends[np.isfinite(ends)].max()
    if discrete:
        step = 1 + (last - first) // 60
        return np.arange(first - 1, last + step, step)
    margin = 0 if last > first else abs(first) / 2 or 1
    return np.linspace(first - margin, last + margin, 201)


def _observed(
    found: Mapping[str, Array], weights: Array, discrete: bool, residuals: Array
) -> Observed:
    low, high = found["low"], found["high"]
    # A continuous response is not at its lower bound, so intervals that touch do not overlap.
    nudged = np.isfinite(low) & (low < high) & (not discrete)
    above = np.where(nudged, np.nextafter(low, np.inf), low)
    starts, places, masses = empirical_masses(above, high, weights)
    # A histogram has no place for mass somewhere beyond the data, or for an atom in a density.
    jumps = np.exp(found["through"][:, 0]) - np.exp(found["before"][:, 0])
    atoms = low[(low == high) & (jumps > 1e-9) & (not discrete)]
    located = np.isfinite(places - starts) & ~np.isin(places, atoms)
    censored = low < high
    label = "Turnbull" if (high[censored] < np.inf).any() else "Kaplan-Meier"
    kind = bool(censored.any()), label if censored.any() else "data"
    return Observed(starts, places, masses, located, residuals, *kind)


def _average_cdf(tails: Tails, point: Array, table: Table, grid: Array) -> Array:
    columns = table.take(np.tile(np.arange(len(table)), len(grid))).columns
    logs = tails.at(point, columns, grid.repeat(len(table)))[:, 0]
    if np.isnan(logs).reshape(len(grid), -1).all(axis=0).any():
        raise no_number(tails.model, "CDF")
    return np.exp(logs).reshape(len(grid), -1).mean(axis=1)


def panel(fit: Record, seed: int, by: Any = None) -> Any:
    """Draw the density, CDF, Q-Q and P-P plots, or one curve for each group. Returns the figure."""
    likelihood, solution, _ = fit._live("The panel of plots")
    likelihood.need_memory("The panel of plots")
    rng, table = np.random.default_rng(whole_number(seed, "seed", 0)), likelihood.table
    rule = Tails(likelihood, "The panel of plots")
    if by is None:
        return draw_panel(fit.model_name, *_compared(rule, solution.point, table, rng))
    codes, groups = subjects_of(likelihood, None, table.columns).grouped(by)
    if len(titles := group_titles(groups)) > _MOST_GROUPS:
        raise ModelError(f"by= makes {len(titles):,} groups, and a plot can show {_MOST_GROUPS}.")
    each = (table.take(np.flatnonzero(codes == code)) for code in range(len(titles)))
    curves = (_compared(rule, solution.point, own, rng) for own in each)
    return draw_groups(fit.model_name, dict(zip(titles, curves)))


def _compared(
    rule: Tails, point: Array, table: Table, rng: np.random.Generator
) -> tuple[Observed, Fitted]:
    weights, discrete = table.row_weights, bool(rule.model.discrete)
    count = int(min(max(table.n_observations, len(table)), _MOST_ROWS))
    found = rule(point, table.take(_evenly_by_weight(weights, count, rng)).columns)
    residuals, shares = normal_scores(found, rng), np.ones(count)
    if len(table) <= _MOST_ROWS:
        found, shares = rule(point, table.columns), weights
    grid = _grid(np.r_[found["low"], found["high"]], discrete)
    averaged = _evenly_by_weight(weights, min(count, _AVERAGED_ROWS), rng)
    cdf = _average_cdf(rule, point, table.take(averaged), grid)
    fitted = Fitted(rule.model.response, discrete, grid, cdf, "truncated(" in rule.model.name)
    return _observed(found, shares, discrete, residuals), fitted
