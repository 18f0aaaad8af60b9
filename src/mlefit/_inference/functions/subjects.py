"""The rows that something is predicted for: those fitted, or new ones."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlefit._base import Array
from mlefit._data.columns import as_floats, missing_rows
from mlefit._data.containers import read_column
from mlefit._data.intake import read_table
from mlefit._data.levels import encode
from mlefit._data.selection import check_indexes, lookup
from mlefit._data.sparse import dense_rows
from mlefit._data.table import Table
from mlefit._data.text import check_text
from mlefit._errors import DataError, ModelError, listing, suggestion
from mlefit._inference.functions.row_rules import RowRule
from mlefit._likelihood.rows import RowLikelihood
from mlefit._model.designs import Column, TextUse


@dataclass(frozen=True, eq=False)
class Subjects:
    """Some rows of the user's data, in which further columns can be looked up."""

    data: Any
    count: int
    positions: Array | None = None  # if some were dropped

    def name_rows(self, rows: Array) -> str:
        return Table({}, positions=self.positions).name_rows(rows)

    def column(self, key: Any, role: str) -> Column:
        """A complete column by its name, or from an array with an entry for each row."""
        title, source = role, key
        if isinstance(key, str):
            available, get = lookup(self.data) or ([], None)
            if get is None or key not in available:
                raise DataError(f"The data have no column {key!r}. {suggestion(key, available)}")
            title, source = key, get(key)
        check_indexes({"data": self.data, "own": source}, {"data": "the data", "own": title})
        column = read_column(title, source, labelling=True)
        if not column.values.ndim:
            return column.rearranged(lambda value: np.repeat(value, self.count))
        if self.positions is not None and len(column) > self.positions.max():
            column = column.take(self.positions)
        if column.values.shape != (self.count,):
            raise DataError(f"{title!r} must have one value for each row of the data.")
        if len(absent := missing_rows(column)):
            raise DataError(f"{title!r} is missing in {self.name_rows(absent)}. Fill it in.")
        return column

    def grouped(self, by: Any) -> tuple[Array, dict[str, list[Any]]]:
        """Each row's group, and by column the label of each. `by` may name several columns."""
        names = (lookup(self.data) or [()])[0]
        several = isinstance(by, list | tuple) and len(by) and isinstance(by[0], str)
        codes, labels = np.zeros(1, dtype=np.intp), dict[str, list[Any]]()
        for key in by if several and (by[0] in names or len(by) != self.count) else [by]:
            title, column = key if isinstance(key, str) else "group", self.column(key, "by")
            check_text(title, column, TextUse.LABELS, self.name_rows)
            own, levels = encode(title, column)
            keys, codes = (
                np.unique(codes * len(levels) + own, return_inverse=True)
                if labels
                else (np.arange(len(levels)), own)
            )
            labels = {k: [v[key] for key in keys // len(levels)] for k, v in labels.items()}
            labels[title] = [levels[key] for key in keys % len(levels)]
        return codes, labels

    def weights(self, table: Table) -> Array | None:
        """The fit's own, or in new data those of the same name."""
        if self.data is table.source and self.count == len(table):
            return table.weights
        if table.weights_column not in (lookup(self.data) or [()])[0]:
            return None
        column = self.column(table.weights_column, "weights")
        if column.kind == "category" or not (as_floats(column) >= 0).all():
            raise DataError(f"The weights in {table.weights_column!r} must be numbers from 0 up.")
        return as_floats(column)


def subjects_of(likelihood: RowLikelihood, data: Any, columns: Mapping[str, Array]) -> Subjects:
    """Of the columns that `rows_for` gave."""
    table, count = likelihood.table, next(iter(columns.values())).shape[0]
    return Subjects(table.source, count, table.positions) if data is None else Subjects(data, count)


def rows_for(
    likelihood: RowLikelihood, rule: RowRule, data: Any, anywhere: bool = False
) -> Mapping[str, Array]:
    """The fit's own columns, or those of new data with any that the rule ignores filled in.

    The response may be `anywhere`, even outside the support, if it only says where a tail ends.
    """
    model, table = likelihood.model, likelihood.table
    if model.joint:
        raise ModelError("A joint model has no rules for single rows. Use derive() instead.")
    if data is None:
        likelihood.need_memory("Working on the fitted rows")
        return table.columns
    if model.histogram_of:
        raise ModelError("A binned fit predicts for its own bins only. Elsewhere, use derive().")
    designs = tuple(d for d in model.designs if rule.reads.intersection(d.outputs))
    named = lookup(data)
    absent = _absent_groups(likelihood, rule, named[0] if named else ())
    designs = tuple(d for d in designs if absent.isdisjoint(d.outputs))
    wanted = tuple(name for name in table.columns if name in rule.reads - absent)
    if not wanted:
        count = len(named[1](named[0][0]) if named else data)
        if not count:
            raise DataError("The data have no rows, so there is nothing to predict.")
        columns = {name: values[np.zeros(count, int)] for name, values in table.columns.items()}
        return without_groups(columns, absent)
    support = model.support if set(wanted) == set(table.columns) and not anywhere else None
    reader = model.replace(columns=wanted, optional_columns=(), designs=designs, support=support)
    _, new = read_table(reader, data, levels=table.labels)
    for name, values in new.columns.items():
        labels, fitted_labels = new.labels.get(name), table.labels.get(name)
        shape = table.columns[name].shape[1:]
        if values.shape[1:] != shape or (labels and fitted_labels and labels != fitted_labels):
            raise DataError(
                f"Column {name!r} must be as it was in the fit: rows of shape {shape}"
                + (f", for {listing(fitted_labels)}." if fitted_labels else ".")
            )
    first = dense_rows(table.columns, slice(1))
    filler = {k: np.broadcast_to(v, (len(new), *v.shape[1:])) for k, v in first.items()}
    return without_groups(filler | dict(new.columns), absent)


def _absent_groups(likelihood: RowLikelihood, rule: RowRule, given: Collection[str]) -> set[str]:
    """The columns of codes for latent values that cannot be made from those given."""
    needs = {k: d.inputs(given) for d in likelihood.model.designs for k in d.outputs}
    codes = rule.reading.index_columns if rule.reading else ()
    return {name for name in codes if not set(needs.get(name, [name])) <= set(given)}


def without_groups(columns: Mapping[str, Array], names: Collection[str]) -> Mapping[str, Array]:
    return {k: np.full_like(v, -1) if k in names else v for k, v in columns.items()}
