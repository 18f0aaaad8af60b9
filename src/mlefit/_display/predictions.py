"""Predictions and effects, as tables and as plots."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from mlefit._base import Array, Value
from mlefit._data.columns import as_floats
from mlefit._data.levels import encode
from mlefit._display import plots
from mlefit._display.report import (
    Displayed,
    Report,
    df_column,
    estimate_header,
    estimate_rows,
    p_text,
    with_df,
)
from mlefit._errors import ModelError, listing
from mlefit._model.designs import Column

_SHOWN = 10  # rows


class Source(Protocol):
    """The rows that were predicted for."""

    def column(self, key: Any, role: str) -> Column: ...

    def grouped(self, by: Any) -> tuple[Array, dict[str, list[Any]]]: ...


def group_titles(groups: Mapping[str, Sequence[Any]]) -> list[str]:
    return [", ".join(f"{k} {v}" for k, v in zip(groups, row)) for row in zip(*groups.values())]


@dataclass(frozen=True, eq=False, repr=False)
class Prediction(Displayed):
    """Dicts by name of arrays, with a row for each row of the data or for each of the `groups`.

    One average over all rows has no such axis. Under latent values, `averaged` says which rows are
    averaged over groups, and not for a known one.
    """

    estimates: Mapping[str, Value]
    standard_errors: Mapping[str, Value]
    low: Mapping[str, Value]
    high: Mapping[str, Value]
    _df: Mapping[str, Value]
    level: float
    _labels: Mapping[str, Sequence[str]]
    _title: str
    _notes: Sequence[str]
    _groups: Mapping[str, Sequence[Any]] | None  # by column; empty for one average
    averaged: Array | None = None
    _source: Source | None = None

    @property
    def groups(self) -> list[Any]:
        """The labels of the groups of `by`, which are tuples if it names several columns."""
        labels = list(zip(*(self._groups or {}).values()))
        return [label if len(label) > 1 else label[0] for label in labels]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_source": None}

    def _quantities(self, *more: Mapping[str, Value]) -> Iterator[tuple[str, list[Array]]]:
        """Each entry's label, with its estimates, errors, two ends and degrees of freedom."""
        parts = self.estimates, self.standard_errors, self.low, self.high, self._df, *more
        for name, labels in self._labels.items():
            for k, label in enumerate(labels):
                yield label, [np.reshape(part[name], (-1, len(labels)))[:, k] for part in parts]

    def _titled(self, label: str, count: int) -> list[str]:
        if self._groups is None:
            return [f"{label}, row {row}" for row in range(count)[:_SHOWN]]
        return [f"{label}, {title}" for title in group_titles(self._groups)] or [label]

    def _columns(self) -> dict[str, Any]:
        columns: dict[str, Any] = {}
        for label, (*figures, df) in self._quantities():
            names = (label + suffix for suffix in ("", "_standard_error", "_low", "_high"))
            columns |= dict(zip(names, figures)) | df_column(df, f"{label}_df")
        rows = self._groups or {"row": range(len(next(iter(columns.values()))))}
        return {**rows, **columns} | ({} if self.averaged is None else {"averaged": self.averaged})

    def _report(self) -> Report:
        table, shown, count = [], [], 0
        for label, (*figures, df) in self._quantities():
            table += (rows := estimate_rows(self._titled(label, count := len(df)), *figures))
            shown.append(df[: len(rows)])
        more = [f"The first {_SHOWN} of {count:,} rows are shown."] * (count > len(shown[0]))
        if self.averaged is not None:
            kinds = {"for their own groups": ~self.averaged, "averaged over groups": self.averaged}
            more += [f"Rows {kind}: {own.sum():,}" for kind, own in kinds.items() if own.any()]
        title = "Prediction" if self._groups is None else "Average prediction"
        report = Report(title, "", (), estimate_header(self.level), table, [*more, *self._notes])
        return with_df(report, np.concatenate(shown))

    def plot(self, x: Any = None, by: Any = None, ax: Any = None) -> Any:
        """Draw the predictions with their bands against column `x`, for each group of `by`.

        Averages go against one of their own groups' columns. Returns the matplotlib axes.
        """
        if self._groups == {}:
            return self._intervals(ax)
        source = _Groups(self._groups) if self._groups else self._source
        if source is None:
            raise ModelError("A pickled prediction holds no data to plot against. Predict again.")
        if self._groups:
            left = [name for name in self._groups if name not in (x, by)]
            x, by = x or left.pop(0), by or left or None
        if x is None:
            raise ModelError('Name the column to plot against, as in plot(x="age").')
        column, curves = source.column(x, "x"), []
        places, ticks = encode("x", column) if column.kind != "number" else (as_floats(column), ())
        codes, groups = source.grouped(by) if by is not None else (np.zeros(len(places)), {})
        quantities = list(self._quantities())
        for label, (values, _, low, high, _) in quantities:
            for code, title in enumerate(group_titles(groups) or [""]):
                name = ", ".join(filter(None, [label * (len(quantities) > 1), title]))
                curves.append((name, np.array([places, values, low, high])[:, codes == code]))
        ax = plots.bands(ax, curves, list(map(str, ticks)))
        y = f"{self._title}, with {100 * self.level:g}% intervals"
        plots.label_axes(ax, x if isinstance(x, str) else "x", y)
        return ax

    def _intervals(self, ax: Any) -> Any:
        each = list(self._quantities())
        labels = [title for label, _ in each for title in self._titled(label, 0)]
        values, _, low, high, _ = np.concatenate([figures for _, figures in each], axis=1)
        return plots.intervals(ax, labels, values, low, high, self.level)


@dataclass(frozen=True)
class _Groups:
    """A `Source` whose rows are groups."""

    labels: Mapping[str, Sequence[Any]]

    def column(self, key: Any, role: str) -> Column:
        if not isinstance(key, str) or key not in self.labels:
            raise ModelError(f"{role} must be among the columns of by=: {listing(self.labels)}.")
        if all(type(label) in (int, float) for label in self.labels[key]):
            return Column(np.array(self.labels[key], dtype=float))
        codes, levels = self.grouped(key)
        return Column(codes, "category", levels=tuple(levels[key]))

    def grouped(self, by: Any) -> tuple[Array, dict[str, list[Any]]]:
        names, seen = [by] if isinstance(by, str) else by, dict[tuple[Any, ...], int]()
        if not set(names) <= self.labels.keys():
            raise ModelError(
                f"by must be among the columns of the averages: {listing(self.labels)}."
            )
        rows = zip(*(self.labels[name] for name in names))
        codes = np.array([seen.setdefault(row, len(seen)) for row in rows])
        return codes, dict(zip(names, map(list, zip(*seen))))


@dataclass(frozen=True, eq=False, repr=False)
class Effects(Prediction):
    """Average slopes and contrasts, in dicts by variable, as "x", or by level, as "site[b]"."""

    p_values: Mapping[str, Value] = field(default_factory=dict)

    def _columns(self) -> dict[str, Any]:
        each = list(self._quantities(self.p_values))
        *figures, df, p = np.concatenate([figures for _, figures in each], axis=1)
        columns = {"effect": [label for label, own in each for _ in own[0]]}
        columns |= {name: list(labels) * len(each) for name, labels in (self._groups or {}).items()}
        own = dict(zip(("estimate", "standard_error", "low", "high"), figures))
        return columns | own | df_column(df) | {"p_value": p}

    def _report(self) -> Report:
        report, tests = super()._report(), self._columns()["p_value"]
        rows = [[*row, p_text(p)] for row, p in zip(report.rows, tests)]
        title = f"Average effects on {self._title}"
        return replace(report, title=title, header=[*report.header, "p"], rows=rows)

    def plot(self, ax: Any = None) -> Any:  # type: ignore[override]
        """Draw each effect with its interval, and return the matplotlib axes."""
        ax = self._intervals(ax)
        ax.axvline(0, color="grey", linestyle=":")
        return ax
