"""Confidence intervals as a dict that also prints."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mlefit._base import Array, Value, read_only
from mlefit._display.report import (
    Displayed,
    Header,
    Report,
    df_column,
    estimate_header,
    estimate_rows,
    with_df,
)
from mlefit._errors import ModelError
from mlefit._likelihood.entries import Entries


def two_sided(level: float, side: str) -> float:
    """The level of the interval that has a one-sided limit as its end."""
    if side == "both":
        return level
    if not 0.5 < level < 1:
        raise ModelError(f"A one-sided level must be between 0.5 and 1; got {level!r}.")
    return 2 * level - 1


def remark(status: Sequence[str]) -> str:
    """What is unusual about an interval's ends, if anything."""
    if "fixed" in status:
        return "fixed"
    if tuple(status) == ("open", "open"):
        return "open at both ends"
    words = {"bound": "{} end at a bound", "open": "open at the {} end"}
    ends = zip(status, ("low", "high"))
    return ", ".join(words[kind].format(end) for kind, end in ends if kind in words)


def interval_table(
    labels: Sequence[str], values: Any, ends: Array, status: Sequence[Sequence[str]], level: float
) -> tuple[Header, list[list[str]]]:
    """The header and rows of estimates with their intervals, rounded to the shorter arm."""
    low, high = ends.T
    with np.errstate(invalid="ignore"):
        arms = np.array([values - low, high - values])
        precision = (
            np.where(arms > 1e-6 * np.nan_to_num(high - low, posinf=0), arms, np.inf).min(axis=0)
            / 2
        )
    rows = estimate_rows(labels, values, precision, low, high)
    header = [cell for cell in estimate_header(level) if cell != "Std. error"]
    return [*header, ""], [[*row[:2], *row[3:], remark(pair)] for row, pair in zip(rows, status)]


def interval_report(
    method: str,
    labels: Sequence[str],
    values: Array,
    ends: Array,
    status: Sequence[Sequence[str]],
    level: float,
    df: Array,
) -> Report:
    table = interval_table(labels, values, ends, status, level)
    return with_df(Report(f"Confidence intervals: {method}", "", (), *table), df)


def interval_columns(values: Array, ends: Array, df: Array) -> dict[str, Any]:
    return {"estimate": values, "low": ends[:, 0], "high": ends[:, 1]} | df_column(df)


class Ends(Displayed, tuple[Value, Value]):
    """`(low, high)`, which prints as a table."""

    _table: tuple[Report, dict[str, Any]]

    @classmethod
    def of(cls, low: Value, high: Value, report: Report, columns: dict[str, Any]) -> "Ends":
        ends = cls((low, high))
        ends._table = report, columns
        return ends

    def _report(self) -> Report:
        return self._table[0]

    def _columns(self) -> dict[str, Any]:
        return self._table[1]


class Intervals(Displayed, dict[str, tuple[Value, Value]]):
    """Maps each parameter's name to `(low, high)`, in its declared shape.

    Attributes:
        status: for profile intervals, maps each entry's label to how its two ends came about:
            "crossed", "bound" (the end is the edge of what is possible), "open" (it is
            infinite) or "fixed".
        better_fit: the higher maximum, if profiling found one. The ends are then NaN.
    """

    def __init__(
        self,
        entries: Entries,
        values: Array,
        ends: Array,
        shown: Sequence[int],
        level: float,
        method: str,
        status: Array | None = None,
        notes: tuple[str, ...] = (),
        better_fit: Any = None,
        df: Array | None = None,
        side: str = "both",
    ) -> None:
        if side != "both":
            method, other = f"{side} limit, {method}", int(side == "lower")
            opened = np.isin(np.arange(len(values)), shown) & (ends[:, 0] != ends[:, 1])
            ends[opened, other] = (entries.low, entries.high)[other][opened]
            if status is not None:
                status[opened, other] = np.where(np.isinf(ends[opened, other]), "open", "bound")
        low, high = (entries.split(read_only(end.copy())) for end in ends.T)
        wanted = np.isin(np.arange(len(values)), shown)
        super().__init__(
            {k: (low[k], high[k]) for k, at in entries.slices.items() if wanted[at].any()}
        )
        self.level, self.method, self.notes, self.better_fit = level, method, notes, better_fit
        self._labels = [entries.labels[entry] for entry in shown]
        self._values, self._ends = values[list(shown)], ends[list(shown)]
        self._df = np.zeros(0) if df is None else df[list(shown)]
        pairs = [] if status is None else [tuple(status[entry]) for entry in shown]
        self.status: dict[str, tuple[str, ...]] = dict(zip(self._labels, pairs))

    def _report(self) -> Report:
        status = [self.status.get(label, ()) for label in self._labels]
        given = self._labels, self._values, self._ends, status, self.level, self._df
        return replace(interval_report(self.method, *given), above=self.notes)

    def _columns(self) -> dict[str, Any]:
        columns = {"parameter": self._labels} | interval_columns(self._values, self._ends, self._df)
        return columns | dict(zip(("low_status", "high_status"), zip(*self.status.values())))
