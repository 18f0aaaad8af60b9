"""The result of many fits."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from mlefit._api.result import Fit
from mlefit._base import Array, double_precision
from mlefit._data.levels import Finder
from mlefit._display.report import Displayed, Report, to_error
from mlefit._display.summary import words
from mlefit._errors import DataError, ModelError, listing, suggestion
from mlefit._likelihood.entries import Entries
from mlefit._result.verdict import FitProblem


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
