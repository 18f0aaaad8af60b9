"""The rows that something is predicted for: those fitted, or new ones."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mlefit._base import Array
from mlefit._data.columns import as_floats, missing_rows
from mlefit._data.containers import read_column
from mlefit._data.intake import read_table
from mlefit._data.levels import encode, recode
from mlefit._data.selection import check_indexes, column_names, lookup
from mlefit._data.sparse import dense_rows, same_values
from mlefit._data.table import Table
from mlefit._data.text import check_text
from mlefit._errors import DataError, ModelError, listing, suggestion
from mlefit._inference.functions.row_rules import RowRule
from mlefit._likelihood.density import check_types
from mlefit._likelihood.faults import check_indexes as check_indexes_in_range
from mlefit._likelihood.rows import RowLikelihood
from mlefit._model.designs import Column, TextUse

CHANGED = "The data have changed since the fit. Pass them to this call, or fit again."


@dataclass(frozen=True, eq=False)
class Subjects:
    """Some rows of the user's data, in which further columns can be looked up."""

    data: Any
    count: int
    positions: Array | None = None  # if some were dropped
    fitted: tuple[str, Table] | None = None  # the response and table, if these are the fit's rows

    def name_rows(self, rows: Array) -> str:
        return Table({}, positions=self.positions).name_rows(rows)

    def column(self, key: Any, role: str) -> Column:
        """A complete column by its name, or from an array with an entry for each row."""
        if self.fitted and isinstance(key, str) and not self._has_responses(*self.fitted):
            raise DataError(CHANGED)
        return self._read(key, role)

    def _has_responses(self, name: str, table: Table) -> bool:
        """Whether the rows are still those of a table, in its order, as far as one column shows."""
        if name not in column_names(self.data) or table.columns[name].ndim > 1:
            return self.fitted is not None
        try:
            column = self._read(name, name, gaps=True)
            labels = table.labels.get(name)
            values = recode(name, column, labels) if labels else column.values
        except DataError:
            return False
        return same_values(values, table.columns[name])

    def _read(self, key: Any, role: str, gaps: bool = False) -> Column:
        title, source = role, key
        if isinstance(key, str):
            available, get = lookup(self.data) or ([], None)
            if get is None or key not in available:
                raise DataError(f"The data have no column {key!r}. {suggestion(key, available)}")
            title, source = key, get(key)
        check_indexes({"data": self.data, "own": source}, {"data": "the data", "own": title})
        column = read_column(title, source, labelling=True)
        if not column.values.ndim and isinstance(key, str):
            return column.rearranged(lambda value: np.repeat(value, self.count))
        if self.positions is not None and column.values.ndim and len(column) > self.positions.max():
            column = column.take(self.positions)
        if column.values.shape != (self.count,):
            raise DataError(f"{title!r} must have one value for each row of the data.")
        if not gaps and len(absent := missing_rows(column)):
            raise DataError(f"{title!r} is missing in {self.name_rows(absent)}. Fill it in.")
        return column

    def grouped(self, by: Any) -> tuple[Array, dict[str, list[Any]]]:
        """Each row's group, and by column the label of each. `by` may name several columns."""
        names = column_names(self.data)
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

    def weights(self, response: str, table: Table) -> Array | None:
        """The fit's own, or in new data those of the same name."""
        if self.fitted or table.weights is None:
            return table.weights
        if table.weights_column not in column_names(self.data):
            return table.weights if self._has_responses(response, table) else None
        column = self.column(table.weights_column, "weights")
        if column.kind == "category" or not (as_floats(column) >= 0).all():
            raise DataError(f"The weights in {table.weights_column!r} must be numbers from 0 up.")
        return as_floats(column)


def subjects_of(likelihood: RowLikelihood, data: Any, columns: Mapping[str, Array]) -> Subjects:
    """Of the columns that `rows_for` gave."""
    table, count = likelihood.table, next(iter(columns.values())).shape[0]
    fitted = table.positions, (likelihood.model.response, table)
    return Subjects(table.source, count, *fitted) if data is None else Subjects(data, count)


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
    for name in set(model.optional_columns) & set(named[0] if named else ()) - set(table.columns):
        raise DataError(f"The fit had no column {name!r}, and cannot use one now. Leave it out.")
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
    new = replace(new, columns=filler | dict(new.columns))
    if not model.latents and "int64" in likelihood.density.types.values():
        check_types(model, likelihood.density, new)
        check_indexes_in_range(likelihood.on(new), np.zeros((1, likelihood.size)))
    return without_groups(new.columns, absent)


def _absent_groups(likelihood: RowLikelihood, rule: RowRule, given: Collection[str]) -> set[str]:
    """The columns of codes for latent values that cannot be made from those given."""
    needs = {k: d.inputs(given) for d in likelihood.model.designs for k in d.outputs}
    codes = rule.reading.index_columns if rule.reading else ()
    return {name for name in codes if not set(needs.get(name, [name])) <= set(given)}


def without_groups(columns: Mapping[str, Array], names: Collection[str]) -> Mapping[str, Array]:
    return {k: np.full_like(v, -1) if k in names else v for k, v in columns.items()}
