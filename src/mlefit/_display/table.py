"""Fits side by side, as a paper prints them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, compress
from typing import Any, NamedTuple

import numpy as np

from mlefit._base import Array
from mlefit._display import markup
from mlefit._display.report import Displayed, Report, numbered, p_text, tally
from mlefit._display.summary import informative, words
from mlefit._errors import import_extra, listing
from mlefit._result.record import Record
from mlefit._result.wald import p_values

_FIGURES = "estimate", "standard_error", "low", "high", "p_value"


class _Column(NamedTuple):
    """One fit's part of a table."""

    name: str
    figures: dict[str, Array]  # the `_FIGURES`, by label
    fixed: list[str]
    plain: list[str]  # the parameters that are no coefficients
    totals: dict[str, str]
    errors: str
    problems: list[str]

    @classmethod
    def of(cls, name: str, fit: Record, exp: bool, level: float) -> "_Column":
        entries, values, errors = fit._entries, fit._values, fit._errors
        tested = np.zeros(len(values), dtype=bool)
        for own in entries.coefficients:
            tested[entries.slices[own]] = True
        tests = np.where(tested, p_values(values, errors, fit._df), np.nan)
        figures = np.array([values, errors, *fit._wald(level), tests])
        if exp:
            for figure in (0, 2, 3):
                figures[figure, tested] = np.exp(figures[figure, tested])
            figures[1, tested] *= figures[0, tested]
        totals = {"Observations": tally(fit.n_observations)}
        totals |= {"Rows dropped": tally(fit.n_dropped)} if fit.n_dropped else {}
        if not fit._sampling:
            totals |= {"Log-likelihood": f"{fit.loglik:z.2f}", "AIC": f"{fit.aic:z.2f}"}
        return cls(
            name,
            dict(compress(zip(fit.labels, figures.T), informative(fit))),
            list(compress(fit.labels, fit._fixed)),
            [own for own in entries.shapes if own not in entries.coefficients],
            totals,
            f"{fit._estimator}" + ", penalised" * (fit.penalty is not None),
            [f"{words(own.kind)} ({listing(own.parameters)})" for own in fit.problems],
        )


def _decimals(value: float, digits: int) -> str:
    """So many decimals, or two significant digits of a number that they would show as zero."""
    if not math.isfinite(value):
        return "-" if math.isnan(value) else f"{value}"
    if abs(value) >= 1e12 or 0 < abs(value) < 10.0**-digits / 2:
        return f"{value:.2g}"
    return f"{value:z.{digits}f}"


@dataclass(frozen=True, eq=False, repr=False)
class Table(Displayed):
    """It prints as text, shows as HTML in a notebook, and has `to_` methods for other forms."""

    _fits: Sequence[_Column]
    _exp: bool
    _digits: int
    _level: float

    @classmethod
    def of(
        cls, named: Sequence[tuple[str, Record]], exp: bool, digits: int, level: float
    ) -> "Table":
        names = numbered(name for name, _ in named)
        columns = [_Column.of(name, fit, exp, level) for name, (_, fit) in zip(names, named)]
        return cls(columns, exp, digits, level)

    def _labels(self) -> list[str]:
        """Each parameter's entries stay together, and coefficients come first."""
        labels = dict.fromkeys(label for fit in self._fits for label in fit.figures)
        names = list(dict.fromkeys(label.partition("[")[0] for label in labels))
        names.sort(key=lambda name: any(name in fit.plain for fit in self._fits))
        return sorted(labels, key=lambda label: names.index(label.partition("[")[0]))

    def _cells(self, fit: _Column, label: str) -> tuple[list[str], list[str]]:
        """The estimate with its p-value, and under it the interval."""
        if label not in fit.figures:
            return ["", ""], ["", ""]
        *figures, p = fit.figures[label].tolist()
        digits, width = self._digits, figures[3] - figures[2]
        if 0 < width < 10.0**-digits:  # whose ends would print alike
            digits = min(1 - math.floor(math.log10(width)), 15)
        estimate, error, low, high = (_decimals(x, digits) for x in figures)
        if label in fit.fixed:
            return [estimate, ""], ["fixed", ""]
        first = [estimate + f" ({error})" * (not self._exp), p_text(p, max(self._digits, 3))]
        return first, ["-" if error == "-" else f"[{low}, {high}]", ""]

    def _blocks(self) -> list[list[list[str]]]:
        """The rows of headings, of the parameters, and of the whole fits."""
        fits, rows = self._fits, []
        first, second = "Estimate" + " (SE)" * (not self._exp), f"[{100 * self._level:g}% interval]"
        headings = [["", *[first, "p"] * len(fits)], ["", *[second, ""] * len(fits)]]
        for label in self._labels():
            upper, lower = zip(*(self._cells(fit, label) for fit in fits))
            rows += [[label, *chain(*upper)], ["", *chain(*lower)]]
        keys = dict.fromkeys(key for fit in fits for key in fit.totals)
        totals = [
            [k, *(cell for fit in fits for cell in (fit.totals.get(k, ""), ""))] for k in keys
        ]
        return [headings, rows, totals]

    def _notes(self) -> list[str]:
        kinds = [f"{fit.errors} in {fit.name}" for fit in self._fits]
        kinds = kinds if len({fit.errors for fit in self._fits}) > 1 else [self._fits[0].errors]
        notes = [f"Wald intervals and tests. Standard errors: {'; '.join(kinds)}."]
        if self._exp:
            plain = listing(dict.fromkeys(name for fit in self._fits for name in fit.plain), 20)
            notes.append("Coefficients are exponentiated" + f", unlike {plain}" * bool(plain) + ".")
        return notes + [f"Problem in {f.name}: {own}." for f in self._fits for own in f.problems]

    def _report(self) -> Report:
        header = ["", *(cell for fit in self._fits for cell in (fit.name, None))]
        rows = list(chain(*self._blocks()))
        return Report(
            "Maximum-likelihood estimates", "", (), header, rows, self._notes(), len(rows)
        )

    def to_frame(self) -> Any:
        """A pandas DataFrame with a row for each parameter of each fit, unrounded."""
        rows = [(fit.name, k, *own) for fit in self._fits for k, own in fit.figures.items()]
        columns = ["model", "parameter", *_FIGURES]
        return import_extra("pandas", "table").DataFrame(rows, columns=columns)

    def to_html(self) -> str:
        return self._repr_html_()

    def to_latex(self) -> str:
        """A `tabular`, which needs no package."""
        titles = [fit.name for fit in self._fits]
        return markup.latex(titles, self._blocks(), self._notes())

    def to_markdown(self) -> str:
        report = self._report()
        return markup.markdown([[cell or "" for cell in report.header], *report.rows], report.below)
