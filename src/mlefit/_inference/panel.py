"""The numbers behind the panel that sets a fit beside its data."""

from typing import Any

import numpy as np

from mlefit._base import Array, whole_number
from mlefit._display import plots
from mlefit._inference.checking import interval_rule, log_tails, normal_scores
from mlefit._inference.row_rules import RowRule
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


def panel(fit: Record, seed: int) -> Any:
    """Draw the density, CDF, Q-Q and P-P plots, and return the figure."""
    problem, solution, _ = fit._live("The panel of plots")
    problem.need_memory("The panel of plots")
    model, table = problem.model, problem.table
    rng = np.random.default_rng(whole_number(seed, "seed", 0))
    weights = np.ones(len(table)) if table.weights is None else table.weights
    # Evenly spaced draws by weight are exactly the repeated rows where there are few of those.
    count = int(min(max(problem.n_observations, len(table)), _MOST_ROWS))
    spots = (np.arange(count) + 0.5) / count * weights.sum()
    table = table.take(np.searchsorted(np.cumsum(weights), spots))
    found = interval_rule(problem, "The panel of plots")(solution.point, table.columns)
    places, masses = empirical_masses(found["low"], found["high"], np.ones(count))

    seen = np.r_[found["low"], found["high"]]
    first, last = seen[np.isfinite(seen)].min(), seen[np.isfinite(seen)].max()
    if model.discrete:
        edges = np.arange(first - 1, last + 1, max(1, (last - first) // 100))
    else:
        edges = np.linspace(first, last, 201)
    rule = RowRule(problem, lambda values, y: {"tails": log_tails(model, values, y)})
    rows = np.linspace(0, count - 1, min(count, _AVERAGED_ROWS)).astype(int)
    columns = table.take(np.tile(rows, len(edges))).columns
    logs = rule(solution.point, columns, edges.repeat(len(rows)))["tails"][:, 0]
    cdf = np.exp(logs).reshape(len(edges), -1).mean(axis=1)

    censored = bool((found["low"] < found["high"]).any())
    # Mass that is only known to lie beyond the data has no place in a histogram.
    exact = np.isin(places, found["high"][np.isfinite(found["low"]) & np.isfinite(found["high"])])
    observed = plots.Observed(places, masses, exact, normal_scores(found, rng), censored)
    return plots.panel(fit.model_name, model.response, model.discrete, observed, edges, cdf)
