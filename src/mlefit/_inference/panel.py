"""The numbers behind the panel that sets a fit beside its data."""

from typing import Any

import numpy as np

from mlefit._base import Array, whole_number
from mlefit._display.diagnostics import Fitted, Observed, draw_panel
from mlefit._inference.checking import interval_rule, log_tails, normal_scores
from mlefit._inference.row_rules import RowRule
from mlefit._problem.problem import Problem
from mlefit._result.record import Record

_MOST_ROWS = 5_000  # drawn by weight from larger or weighted data
_AVERAGED_ROWS = 300


def empirical_masses(low: Array, high: Array, weights: Array) -> tuple[Array, Array]:
    """Turnbull's estimate from closed intervals: where it has mass, and how much.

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
    return ends[mass > 0], mass[mass > 0]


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


def _average_cdf(problem: Problem, point: Array, rows: Array, grid: Array) -> Array:
    rule = RowRule(problem, lambda values, y: {"tails": log_tails(problem.model, values, y)})
    columns = problem.table.take(np.tile(rows, len(grid))).columns
    logs = rule(point, columns, grid.repeat(len(rows)))["tails"][:, 0]
    return np.exp(logs).reshape(len(grid), -1).mean(axis=1)


def panel(fit: Record, seed: int) -> Any:
    """Draw the density, CDF, Q-Q and P-P plots, and return the figure."""
    problem, solution, _ = fit._live("The panel of plots")
    problem.need_memory("The panel of plots")
    model, table = problem.model, problem.table
    rng = np.random.default_rng(whole_number(seed, "seed", 0))
    rule = interval_rule(problem, "The panel of plots")
    weights = np.ones(len(table)) if table.weights is None else table.weights

    count = int(min(max(table.n_observations, len(table)), _MOST_ROWS))
    drawn = _evenly_by_weight(weights, count, rng)
    found = rule(solution.point, table.take(drawn).columns)
    residuals = normal_scores(found, rng)
    if len(table) <= _MOST_ROWS:
        found, shares = rule(solution.point, table.columns), weights
    else:
        shares = np.ones(count)
    low, high = found["low"], found["high"]
    places, masses = empirical_masses(low, high, shares)
    # Mass that is only known to lie beyond the data has no place in a histogram.
    located = np.isin(places, high[np.isfinite(low) & np.isfinite(high)])
    observed = Observed(places, masses, located, residuals, bool((low < high).any()))

    grid = _grid(np.r_[low, high], model.discrete)
    averaged = _evenly_by_weight(weights, min(count, _AVERAGED_ROWS), rng)
    cdf = _average_cdf(problem, solution.point, averaged, grid)
    return draw_panel(fit.model_name, observed, Fitted(model.response, model.discrete, grid, cdf))
