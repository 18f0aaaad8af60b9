"""Does the model describe the data? Simulation, residuals and goodness of fit."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from mlefit._backend.function import Columns
from mlefit._base import Array, whole_number
from mlefit._blocks.completion import completed
from mlefit._data.sparse import dense_rows
from mlefit._data.table import Table
from mlefit._display.report import Displayed, Report
from mlefit._errors import DataError, ModelError, warn
from mlefit._inference.functions.row_rules import RowRule, has_one_response, no_number
from mlefit._inference.resampling import resampling
from mlefit._inference.resampling.simulation import model_draws
from mlefit._likelihood.rows import RowLikelihood
from mlefit._model.model import Model, call_by_name, check_discreteness_known
from mlefit._progress import progress_bar
from mlefit._result.record import Record
from mlefit.special import log1mexp

_WORTH_A_CALL = 8192  # rows times parameters in one data set


def simulate(fit: Record, n: int | None, seed: int) -> dict[str, Any]:
    """See `Fit.simulate`."""
    likelihood, solution, _ = fit._live("Simulation")
    rng = np.random.default_rng(whole_number(seed, "seed", 0))
    drawn = {k: _simulated(part, solution.point, n, rng) for k, part in likelihood.parts.items()}
    return drawn if likelihood.model.parts else drawn[""]


def _simulated(
    likelihood: RowLikelihood, point: Array, n: int | None, rng: np.random.Generator
) -> dict[str, Array]:
    model, columns = likelihood.model, likelihood.table.columns
    built = {name for design in model.designs for name in design.outputs}
    kept = [k for k in (*model.columns, *model.optional_columns) if k in columns and k not in built]
    size = resampling.numbers_per_set(likelihood, True)
    size += sum(math.prod(columns[name].shape) - columns[name].size for name in kept)  # made dense
    most = max(resampling.MAX_SIMULATED_NUMBERS // size, 1)
    count = 1 if n is None else whole_number(n, "n", 1, most)
    drawn = model_draws(likelihood, point, rng, "Simulation")(count)
    own = dense_rows({name: drawn.table.columns[name] for name in kept})
    if model.ranked and (scores := likelihood.table.scores(model.response)):
        own[model.response] = np.array(scores)[own[model.response].astype(int)]
    if n is None:
        return own
    if model.is_extended:  # whose data sets differ in length
        return own | {"data_set": np.arange(count).repeat(np.asarray(drawn.lengths))}
    return {name: values.reshape(count, -1, *values.shape[1:]) for name, values in own.items()}


def _log_tails(model: Model, values: Mapping[str, Any], y: Any) -> Any:
    """The logs of P(Y <= y) and P(Y > y) in one row, from whichever rules the model has."""
    at = {**values, model.response: jnp.where(jnp.isfinite(y), y, 1.0)}
    rules = model.log_cdf, model.log_survival
    below, above = (None if rule is None else call_by_name(rule, at) for rule in rules)
    below = log1mexp(above) if below is None else below
    above = log1mexp(below) if above is None else above
    ends = jnp.where(y < 0, jnp.array([-jnp.inf, 0]), jnp.array([0, -jnp.inf]))
    return jnp.where(jnp.isfinite(y), jnp.array([below, above]), ends)


class Tails:
    """The interval known to hold each row's response, and the log tails on both sides of it."""

    def __init__(self, likelihood: RowLikelihood, purpose: str) -> None:
        self.model = model = likelihood.model
        if not has_one_response(likelihood):
            raise ModelError(f"{purpose} needs independent rows with one response each.")
        check_discreteness_known(model, likelihood.table.columns[model.response])
        model = completed(model)
        self._tails = RowRule(likelihood, lambda values, y: {"logs": _log_tails(model, values, y)})
        self._ends = (interval := model.response_interval) and RowRule(
            likelihood, lambda values, _: dict(zip(("low", "high"), call_by_name(interval, values)))
        )

    def at(self, points: Array, columns: Columns, y: Array) -> Array:
        """The logs of P(Y <= y) and P(Y > y), for each row."""
        if np.isnan(tails := self._tails.flat(points, columns, y)).any(axis=1).all():
            raise no_number(self.model, "CDF")
        return tails

    def __call__(self, points: Array, columns: Columns) -> dict[str, Array]:
        low = high = np.asarray(columns[self.model.response], dtype=float)
        if self._ends:
            low, high = self._ends.flat(points, columns).T
        # An atom at zero, as in a zero-inflated continuous model, belongs to the interval.
        start = np.ceil(low) - 1 if self.model.discrete else np.where(low == 0, -1e-300, low)
        before = through = self.at(points, columns, high)
        if len(wide := np.flatnonzero(start != high)):
            before, own = through.copy(), {name: values[wide] for name, values in columns.items()}
            before[wide] = self.at(points[wide] if points.ndim > 1 else points, own, start[wide])
        return {"low": low, "high": high, "before": before, "through": through}


def _uniform_tails(found: Mapping[str, Array], rng: np.random.Generator) -> Array:
    """The logs of u and 1 - u, for u drawn evenly from the CDF's range over each interval."""
    if found["before"] is found["through"]:
        return found["through"]
    share = rng.random((len(found["low"]), 1))
    return np.logaddexp(np.log(share) + found["before"], np.log1p(-share) + found["through"])


def normal_scores(found: Mapping[str, Array], rng: np.random.Generator) -> Array:
    """Quantile residuals, each from its nearer tail so that outliers keep their digits."""
    from scipy.special import ndtri_exp  # slow to import

    below, above = _uniform_tails(found, rng).T
    return ndtri_exp(np.where(below < above, below, above)) * np.where(below < above, 1, -1)


def residuals(fit: Record, seed: int) -> Array:
    """See `Fit.residuals`."""
    likelihood, solution, _ = fit._live("Residuals")
    likelihood.need_memory("Residuals")
    rng = np.random.default_rng(whole_number(seed, "seed", 0))
    # At their modes, latent values would fit part of the noise, and shrink the residuals.
    tails = Tails(likelihood.given_latent(solution.point, rng), "A quantile residual")
    return normal_scores(tails(solution.point, likelihood.table.columns), rng)


@dataclass(frozen=True, repr=False)
class GoodnessOfFit(Displayed):
    """Statistics and bootstrap p-values, under "ks" and "ad"."""

    statistics: Mapping[str, float]
    p_values: Mapping[str, float]
    n: int
    n_failed: int

    def _columns(self) -> dict[str, Any]:
        tests = ["Kolmogorov-Smirnov", "Anderson-Darling"]
        statistics, p_values = list(self.statistics.values()), list(self.p_values.values())
        return {"test": tests, "statistic": statistics, "p_value": p_values}

    def _report(self) -> Report:
        rows = [[name, f"{x:.4g}", f"{p:.3g}"] for name, x, p in zip(*self._columns().values())]
        used = self.n - self.n_failed
        count = f"Parametric bootstrap: {used:,} refits used, {self.n_failed:,} failed"
        return Report("Goodness of fit", "", (), ["", "Statistic", "p-value"], rows, [count])


def _distances(tails: Array) -> Array:
    """Both statistics for data sets of log tails, of shape (sets, rows, 2)."""
    n = tails.shape[1]
    below, above = np.sort(tails, axis=1).transpose(2, 0, 1)
    ranks, uniform = np.arange(1, n + 1), np.exp(below)
    kolmogorov = np.maximum(ranks / n - uniform, uniform - (ranks - 1) / n).max(axis=1)
    return np.c_[kolmogorov, -n - (below + above) @ (2 * ranks - 1) / n]


def _by_set(tails: Tails, points: Array, table: Table) -> Iterator[dict[str, Array]]:
    """The tails of equally long data sets, each at its own point."""
    length = len(table) // len(points)
    if length * points.shape[1] < _WORTH_A_CALL:
        yield tails(points.repeat(length, axis=0), table.columns)
        return
    for start, point in zip(range(0, len(table), length), points):
        yield tails(point, {name: x[start : start + length] for name, x in table.columns.items()})


def goodness_of_fit(fit: Record, n: int, seed: int, progress: bool | None) -> GoodnessOfFit:
    """See `Fit.goodness_of_fit`."""
    purpose = "A goodness-of-fit test"
    likelihood, solution, _ = fit._live(purpose)
    if likelihood.model.parts:
        raise ModelError(f"{purpose} takes one data set. Look at plot(part=) or residuals(part=).")
    if likelihood.model.latents:
        raise ModelError(f"{purpose} needs independent rows. Look at residuals() and plot().")
    if not solution.trustworthy_value:
        raise ModelError(f"{purpose} needs a fitted model. {fit.problems[0]}")
    if fit._estimator.dependent:
        raise ModelError(
            f"{purpose} simulates independent rows, but this fit's {fit._estimator} errors say "
            "that they are not, and it would reject a right model far too often. Look at plot() "
            "or residuals(), or test a fit to rows that are independent, such as one per cluster."
        )
    n = whole_number(n, "n", 1, resampling.MAX_REPLICATES)
    rng = np.random.default_rng(whole_number(seed, "seed", 0))
    rule, table = Tails(likelihood, purpose), resampling.unweighted(likelihood, purpose)
    draw = model_draws(likelihood, solution.point, rng, purpose, same_size=True)
    observed = _distances(_uniform_tails(rule(solution.point, table.columns), rng)[None])[0]

    size, used, exceeding = resampling.numbers_per_set(likelihood, True), 0, np.zeros(2)
    start = solution.foothold
    with progress_bar(progress, "Goodness of fit", "fits", n) as advance:
        for batch, solutions, _ in resampling.refits(draw, size, start, n, advance):
            # A limiting model, such as a t that has become normal, still has a CDF to test.
            good = [
                k not in solutions.errors and solutions[k].trustworthy_value
                for k in range(batch.n_sets)
            ]
            points = np.where(np.array(good)[:, None], solutions.points, start)
            tails = np.concatenate(
                [_uniform_tails(found, rng) for found in _by_set(rule, points, batch.table)]
            ).reshape(batch.n_sets, -1, 2)
            exceeding += (_distances(tails)[good] >= observed).sum(axis=0)
            used += sum(good)
    if not used:
        raise DataError(f"All {n:,} refits failed, so there is no p-value. Simplify the model.")
    if used < n:
        warn(f"{n - used:,} of {n:,} refits failed; the p-values leave those out.")
    named = [dict(zip(("ks", "ad"), x.tolist())) for x in (observed, (exceeding + 1) / (used + 1))]
    return GoodnessOfFit(named[0], named[1], n, n - used)
