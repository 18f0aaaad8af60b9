"""Fit one model to many data sets."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from mlefit._api.result import Fit
from mlefit._base import Array, double_precision, read_only, row_lengths, whole_number
from mlefit._data.intake import check_support, read_table, unsupported_rows
from mlefit._data.levels import Finder
from mlefit._data.table import Table
from mlefit._declare.model import Model, checked_model
from mlefit._display.report import Displayed, Report, to_error
from mlefit._display.summary import words
from mlefit._errors import DataError, ModelError, listing, suggestion, warn
from mlefit._problem import faults
from mlefit._problem.assembly import make_layout
from mlefit._problem.density import trace_density
from mlefit._problem.entries import Entries
from mlefit._problem.problem import Problem
from mlefit._progress import progress_bar
from mlefit._result.covariance import choose_estimator
from mlefit._result.verdict import FitProblem
from mlefit._solve import batch
from mlefit._trace.snapshots import snapshot
from mlefit._verdict.solution import NOT_CONVERGED


@dataclass(frozen=True, eq=False, repr=False)
class Fits(Displayed):
    """Many fits, with a leading axis over `groups`. `fits[group]` is that group's whole `Fit`.

    A group that could not be fitted at all has NaN estimates, and a problem that says why.
    """

    model_name: str
    groups: tuple[Any, ...]
    loglik: Array
    n_observations: Array
    problems: tuple[tuple[FitProblem, ...], ...]
    n_dropped: int
    _entries: Entries
    _values: Array
    _errors: Array
    _make_fit: Callable[[int], Fit] | None

    @property
    def estimates(self) -> dict[str, Array]:
        return self._entries.split(self._values)

    @property
    def standard_errors(self) -> dict[str, Array]:
        return self._entries.split(self._errors)

    @property
    def ok(self) -> Array:
        return np.array([not problems for problems in self.problems])

    def __len__(self) -> int:
        return len(self.groups)

    def __iter__(self) -> Iterator[Fit]:
        return (self._fit_at(index) for index in range(len(self)))

    @cached_property
    def _find(self) -> Finder:
        return Finder(self.groups)

    def __contains__(self, group: object) -> bool:
        return self._find(group) is not None

    def __getitem__(self, group: Any) -> Fit:
        if (index := self._find(group)) is None:
            raise KeyError(f"No group {group!r}. {suggestion(group, list(map(str, self.groups)))}")
        return self._fit_at(index)

    @double_precision
    def _fit_at(self, index: int) -> Fit:
        if np.isnan(self.loglik[index]):
            raise DataError(self.problems[index][0].message)
        if self._make_fit is None:
            raise ModelError(
                "Stored fits hold only their table. Store fits[group] for a whole Fit."
            )
        return self._make_fit(index)

    def __reduce__(self) -> tuple[Any, ...]:
        return Fits, tuple(vars(replace(self, _make_fit=None)).values())

    def _verdicts(self) -> list[str]:
        return [", ".join(problem.kind for problem in problems) for problems in self.problems]

    def _columns(self) -> dict[str, Any]:
        columns: dict[str, Any] = {}
        for label, values, errors in zip(self._entries.labels, self._values.T, self._errors.T):
            columns |= {label: values, f"{label}_standard_error": errors}
        fixed = {"loglik": self.loglik, "n_observations": self.n_observations, "ok": self.ok}
        own = {"group": list(self.groups), **fixed, "problems": self._verdicts()}
        # A parameter may be called "group"; it keeps its name and the label's column gives way.
        own = {f"{name}_" if name in columns else name: values for name, values in own.items()}
        return dict([next(iter(own.items())), *columns.items(), *own.items()])

    def _tally(self) -> str:
        kinds = Counter(words(problem.kind) for problems in self.problems for problem in problems)
        groups = listing(self.groups[index] for index in np.flatnonzero(~self.ok))
        counts = listing(f"{kind} {count:,}" for kind, count in kinds.items())
        return f"{(~self.ok).sum():,} of {len(self):,} fits have problems ({counts}): {groups}."

    def _report(self) -> Report:
        rows = [
            [
                str(group),
                *(f"{to_error(x, e)} ({to_error(e, e)})" for x, e in zip(xs[:3], es)),
                words(verdict) or "ok",
            ]
            for group, xs, es, verdict in zip(
                self.groups[:10], self._values, self._errors, self._verdicts()
            )
        ]
        above = [] if self.ok.all() else [self._tally()]
        above += [f"Incomplete rows dropped {self.n_dropped:,}"] * bool(self.n_dropped)
        below = ["Standard errors are in brackets. to_frame() has every group and parameter."]
        status = "All converged" if self.ok.all() else "PROBLEMS"
        title = f"{len(self):,} maximum-likelihood fits: {self.model_name}"
        return Report(title, status, above, ["", *self._entries.labels[:3], ""], rows, below)


@double_precision
def fit_many(
    model: Model,
    data: Any,
    *,
    by: Any = None,
    start: Mapping[str, Any] | None = None,
    fixed: Mapping[str, Any] | None = None,
    search: bool = True,
    weights: Any = None,
    covariance: str | None = None,
    missing: str = "raise",
    seed: int = 0,
    progress: bool | None = None,
) -> Fits:
    """Fit a model to data sets stacked along the first axis, or to the groups that `by` labels.

    `by` is a column name or an array. In stacked data, a 1-D column is shared by all data sets.
    The other arguments are those of `fit`, and hold for every data set.

    Warns:
        FitWarning: once, if any of the fits has problems.
    """
    seed, support = whole_number(seed, "seed", 0), checked_model(model).support
    reading = {"weights": weights, "groups": by, "missing": missing, "stacked": by is None}
    model, table = read_table(model.replace(support=None), data, **reading)  # type: ignore[arg-type]
    model = model.replace(support=support)
    assert table.groups is not None
    if (np.diff(table.groups) < 0).any():
        table = table.take(np.argsort(table.groups, kind="stable"))
    layout = make_layout(model, table, fixed)
    given, count = layout.read_start(start), len(table.group_levels)
    entries, everything = layout.entries, tuple(layout.entries.labels)
    values, errors = np.full((2, count, len(everything)), np.nan)
    loglik, places = np.full(count, np.nan), np.zeros((count, 2), dtype=int)
    failures = _unusable_groups(model, table)
    parts: list[tuple[Problem, batch.Solutions]] = []

    def make_fit(index: int, errors_only: bool = False) -> Fit:
        problem, solutions = parts[places[index, 0]]
        alone = problem.only(places[index, 1])
        alone.n_dropped = 0  # the table's count is for all groups together
        estimator = choose_estimator(alone, covariance, None, False)
        return Fit._of(alone, solutions[places[index, 1]], estimator, errors_only)

    problems: list[tuple[FitProblem, ...]] = [()] * count
    with progress_bar(progress, f"Fitting {model.name}", "fits", count - len(failures)) as advance:
        for groups, rows, lengths in _batches(table, failures, model.joint):
            density = trace_density(
                model, layout, rows.take(np.arange(lengths[0])) if model.joint else rows
            )
            problem = Problem(snapshot(model), layout, density, rows, lengths)
            plain = choose_estimator(problem, covariance, None, False).kind == "hessian"
            solutions = batch.solve_all(problem, given, search, seed, advance)
            faults.check_indexes(problem, np.nan_to_num(solutions.points))
            places[groups, 0], places[groups, 1] = len(parts), np.arange(len(groups))
            parts.append((problem, solutions))
            values[groups], loglik[groups] = layout.natural(solutions.points), solutions.value
            errors[groups] = row_lengths(layout.push(solutions.points, solutions.basis))
            failures |= {groups[index]: message for index, message in solutions.errors.items()}
            for group in groups[list(solutions.special)] if plain else groups:
                if group not in failures:
                    one = make_fit(group, errors_only=True)
                    errors[group], problems[group] = one._errors, one.problems
    for group, message in failures.items():
        problems[group] = (FitProblem(NOT_CONVERGED, everything, f"Not fitted: {message}"),)
        values[group] = errors[group] = np.nan
    if len(failures) == count:
        raise DataError(f"None of the data sets could be fitted. The first: {problems[0][0]}")
    sizes = np.bincount(table.groups, table.weights, count)  # type: ignore[arg-type]
    arrays = read_only(values), read_only(errors)
    known = model.name, table.group_levels, read_only(loglik), read_only(sizes), tuple(problems)
    result = Fits(*known, table.dropped, entries, *arrays, make_fit)
    if not result.ok.all():
        warn(f"{result._tally()} The first: {next(filter(None, problems))[0]}")
    return result


def _unusable_groups(model: Model, table: Table) -> dict[int, str]:
    """The groups that have no rows left, or rows outside the model's support, with the reason."""
    assert table.groups is not None
    empty = np.flatnonzero(np.bincount(table.groups, minlength=len(table.group_levels)) == 0)
    reasons = dict.fromkeys(empty.tolist(), "each row has a missing value or a weight of zero.")
    for group in np.unique(table.groups[unsupported_rows(model, table)]).tolist():
        try:
            check_support(
                model, table.take(np.arange(*np.searchsorted(table.groups, [group, group + 1])))
            )
        except DataError as error:
            reasons[group] = str(error)
    return reasons


def _batches(
    table: Table, skipped: Mapping[int, str], joint: bool
) -> Iterator[tuple[Array, Table, Array]]:
    """Groups that can share a program, with their rows and lengths. A joint one's is not padded."""
    assert table.groups is not None
    lengths = np.bincount(table.groups, minlength=len(table.group_levels))
    kinds = lengths.copy() if joint else np.ones_like(lengths)
    kinds[list(skipped)] = 0
    for kind in np.unique(kinds[kinds > 0]):
        chosen = kinds == kind
        rows = table if chosen.all() else table.take(np.flatnonzero(chosen[table.groups]))
        yield np.flatnonzero(chosen), rows, lengths[chosen]
