"""Fit each of the groups of rows that are in one memory."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from mlefit._api.fits import Fits
from mlefit._api.result import Fit
from mlefit._base import Array, read_only, row_lengths
from mlefit._data.intake import check_support, read_table, unsupported_rows
from mlefit._data.table import Table
from mlefit._errors import DataError
from mlefit._inference.diagnostics.spectrum import check_components
from mlefit._likelihood import faults
from mlefit._likelihood.assembly import make_layout
from mlefit._likelihood.density import trace_density
from mlefit._likelihood.entries import Entries
from mlefit._likelihood.layout import Layout
from mlefit._likelihood.rows import RowLikelihood
from mlefit._likelihood.terms import Terms
from mlefit._model.model import Model
from mlefit._progress import progress_bar
from mlefit._result.covariance import choose_estimator
from mlefit._result.verdict import FitProblem
from mlefit._solve import batch
from mlefit._trace.snapshots import snapshot
from mlefit._verdict.solution import NOT_CONVERGED

NO_ROWS = "each row has a missing value or a weight of zero."


class Options(NamedTuple):
    """Those of `fit_many` that are not about reading the data."""

    start: Mapping[str, Any] | None
    fixed: Mapping[str, Any] | None
    search: bool
    covariance: str | None
    seed: int


def fit_groups(
    model: Model, data: Any, reading: Mapping[str, Any], options: Options, progress: bool | None
) -> Fits:
    """A group that cannot be fitted has a problem that says why. `reading` goes to `read_table`."""
    start, fixed, search, covariance, seed = options
    model, table, lengths = _read_groups(model, data, reading)
    layout = make_layout(model, table, fixed)
    hint, results = layout.read_start(start), _Results(layout, len(lengths), covariance)
    results.fail(_unusable_groups(model, table, lengths))
    count = len(lengths) - len(results.failures)
    with progress_bar(progress, f"Fitting {model.name}", "fits", count) as advance:
        for groups, rows in _batches(table, lengths, results.failures, model.joint):
            first = rows.take(np.arange(lengths[groups[0]])) if model.joint else rows
            density = trace_density(model, layout, first)
            given = snapshot(model), layout, density, rows, lengths[groups]
            likelihood = RowLikelihood(*given, Terms.of(model, layout))
            plain = choose_estimator(likelihood, covariance, None, False).kind == "hessian"
            solutions = batch.solve_all(likelihood, hint, search, seed, advance)
            faults.check_indexes(likelihood, np.nan_to_num(solutions.points))
            if model.yields and 0 not in solutions.errors:
                check_components(likelihood.only(0), solutions.points[0])
            results.add(groups, likelihood, solutions, plain)
    sizes = (
        np.bincount(np.asarray(table.groups), table.weights, len(lengths))
        if table.weights is not None
        else lengths
    )
    arrays = map(read_only, (results.loglik, sizes, results.values, results.errors))
    loglik, sizes, values, errors = arrays
    known = model.name, table.group_levels, loglik, sizes, tuple(results.problems), table.dropped
    return Fits(*known, layout.entries, values, errors, results.fit)


def not_fitted(entries: Entries, reason: str) -> tuple[FitProblem, ...]:
    return (FitProblem(NOT_CONVERGED, entries.labels, f"Not fitted: {reason}"),)


class _Results:
    """The numbers of each group, and the means to make its whole fit."""

    def __init__(self, layout: Layout, count: int, covariance: str | None) -> None:
        self.layout, self.covariance = layout, covariance
        self.values, self.errors = np.full((2, count, len(layout.fixed)), np.nan)
        self.loglik, self.failures = np.full(count, np.nan), set[int]()
        self.problems: list[tuple[FitProblem, ...]] = [()] * count
        self._parts: list[tuple[RowLikelihood, batch.Solutions]] = []
        self._places = np.zeros((count, 2), dtype=int)  # each group's part, and its set in that

    def fail(self, reasons: Mapping[int, str]) -> None:
        for group, reason in reasons.items():
            self.problems[group] = not_fitted(self.layout.entries, reason)
            self.values[group] = self.errors[group] = np.nan
            self.failures.add(group)

    def add(
        self, groups: Array, likelihood: RowLikelihood, solutions: batch.Solutions, plain: bool
    ) -> None:
        """If the covariance is `plain`, only the irregular groups need a whole fit made."""
        self._places[groups, 0], self._places[groups, 1] = len(self._parts), np.arange(len(groups))
        self._parts.append((likelihood, solutions))
        self.values[groups] = self.layout.natural(solutions.points)
        penalties = (
            list(map(likelihood.penalty, solutions.points)) if likelihood.model.penalties else 0
        )
        self.loglik[groups] = solutions.value - penalties
        self.errors[groups] = row_lengths(self.layout.push(solutions.points, solutions.basis))
        self.fail({int(groups[index]): reason for index, reason in solutions.errors.items()})
        irregular = [index for index, solution in solutions.special.items() if solution.findings]
        for group in groups[irregular] if plain else groups:
            if group not in self.failures:
                one = self.fit(group, errors_only=True)
                self.errors[group], self.problems[group] = one._errors, one.problems

    def fit(self, group: int, errors_only: bool = False) -> Fit:
        part, index = self._places[group]
        likelihood, solutions = self._parts[part]
        alone = likelihood.only(index)
        alone.n_dropped = 0  # the table's count is for all groups together
        estimator = choose_estimator(alone, self.covariance, None, False)
        return Fit._of(alone, solutions[index], estimator, errors_only)


def _read_groups(model: Model, data: Any, reading: Mapping[str, Any]) -> tuple[Model, Table, Array]:
    """The rows sorted by group, and their number in each. One bad row fails only its own group."""
    read, table = read_table(model.replace(support=None), data, many=True, **reading)
    groups = np.asarray(table.groups)
    if (groups[1:] < groups[:-1]).any():
        table = table.take(np.argsort(groups, kind="stable"))
    starts = np.searchsorted(np.asarray(table.groups), np.arange(len(table.group_levels) + 1))
    return read.replace(support=model.support), table, np.diff(starts)


def _unusable_groups(model: Model, table: Table, lengths: Array) -> dict[int, str]:
    """The groups that have no rows left, or rows outside the model's support, with the reason."""
    assert table.groups is not None
    empty = np.flatnonzero(lengths == 0)
    reasons = dict.fromkeys(empty.tolist(), NO_ROWS)
    for group in np.unique(table.groups[unsupported_rows(model, table)]).tolist():
        try:
            check_support(
                model, table.take(np.arange(*np.searchsorted(table.groups, [group, group + 1])))
            )
        except DataError as error:
            reasons[group] = str(error)
    return reasons


def _batches(
    table: Table, lengths: Array, skipped: set[int], joint: bool
) -> Iterator[tuple[Array, Table]]:
    """Groups that can share a program, with their rows. A joint model's rows are not padded."""
    assert table.groups is not None
    kinds = lengths.copy() if joint else np.ones_like(lengths)
    kinds[list(skipped)] = 0
    for kind in np.unique(kinds[kinds > 0]):
        chosen = kinds == kind
        rows = table if chosen.all() else table.take(np.flatnonzero(chosen[table.groups]))
        yield np.flatnonzero(chosen), rows
