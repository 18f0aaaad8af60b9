"""Turn a user's data into a table, and refuse what cannot be used."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mlefit._base import Array
from mlefit._data.columns import aligned_copy, encode, missing_rows, read_column, rows_where
from mlefit._data.selection import GROUPS, WEIGHTS, check_indexes, equal_lengths, select, unstack
from mlefit._data.table import Table
from mlefit._declare.model import Column, Model, call_by_name
from mlefit._errors import DataError, ModelError, listing


def read_table(
    model: Model,
    data: Any,
    *,
    weights: Any = None,
    sampling_weights: Any = None,
    groups: Any = None,
    missing: str = "raise",
    stacked: bool = False,
    place: str = "",
    allow_empty: bool = False,
    levels: Mapping[str, tuple[str, ...]] | None = None,
) -> tuple[Model, Table]:
    """Check and copy the data. The model comes back with the designs it learnt from them.

    `groups` labels clusters or data sets. With `stacked`, the first axis runs over data sets.
    `levels` says how text columns were coded in earlier data.
    """
    if missing not in ("raise", "drop"):
        raise ModelError(f'missing must be "raise" or "drop"; got {missing!r}.')
    if weights is not None and sampling_weights is not None:
        raise ModelError("Give either weights or sampling_weights: their product, if need be.")
    sampling = sampling_weights is not None
    extras = {WEIGHTS: sampling_weights if sampling else weights, GROUPS: groups}
    if model.joint and extras[WEIGHTS] is not None:
        raise ModelError(
            "A joint model's rows are not independent, so they cannot be weighted. "
            "Pass the weights as a column and use them in the model."
        )
    sources, titles = select(model, data, extras)
    check_indexes(sources, titles)
    columns = {k: read_column(titles[k], v, dates_as_text=k == GROUPS) for k, v in sources.items()}
    stacked_length = 0
    if stacked:
        columns, stacked_length = unstack(columns)
    columns = equal_lengths(columns, titles, allow_empty)
    table = Table({}, sampling=sampling, place=place, source=data, stacked_length=stacked_length)
    if GROUPS in columns:
        table = _with_groups(table, columns[GROUPS], titles[GROUPS])
    elif stacked:
        count = len(next(iter(columns.values())).values) // stacked_length
        codes = np.arange(count).repeat(stacked_length)
        table = replace(table, groups=codes, group_levels=tuple(range(count)))

    keep, dropped = _complete_rows(model, columns, titles, table, missing)
    if keep is not None:
        if not len(keep) and not allow_empty:
            raise DataError("No rows are left: each has a missing value or a weight of zero.")
        columns = {k: replace(c, values=c.values[keep]) for k, c in columns.items()}
    table = replace(
        table,
        weights=columns.pop(WEIGHTS).values if WEIGHTS in columns else None,
        groups=table.groups if keep is None or table.groups is None else table.groups[keep],
        positions=keep,
        dropped=dropped,
    )
    if model.designs:
        model = model.replace(designs=tuple(design.learn(columns) for design in model.designs))
        columns |= _build(model, columns, table)
    wanted = [name for name in model.columns + model.optional_columns if name in columns]
    table = _with_numbers(model, table, {name: columns[name] for name in wanted}, levels or {})
    check_support(model, table)
    return model, table


def regroup(model: Model, table: Table, groups: Any) -> Table:
    """A table with cluster labels, from a column name or an array with one per original row."""
    _, fresh = read_table(model, table.source, groups=groups, missing="drop", levels=table.labels)
    wanted, found = table.original_rows, fresh.original_rows
    at = np.searchsorted(found, wanted).clip(max=len(found) - 1)
    if len(lost := np.flatnonzero(found[at] != wanted)):
        raise DataError(
            f"The cluster label is missing in {table.name_rows(lost)}. Fill it in, or pass "
            'cluster= to ml.fit with missing="drop".'
        )
    if not all(np.array_equal(fresh.columns[k][at], v) for k, v in table.columns.items()):
        raise DataError("The data have changed since the fit. Pass cluster= to a new ml.fit.")
    assert fresh.groups is not None
    return replace(table, groups=fresh.groups[at], group_levels=fresh.group_levels)


def _with_groups(table: Table, column: Column, title: str) -> Table:
    """Code groups before rows are dropped, so that a group which loses them all is still seen."""
    present = np.ones(len(column.values), dtype=bool)
    present[missing_rows(column)] = False
    if column.kind == "number" and np.isinf(column.values).any():
        raise DataError(f"{title!r} has infinite labels. Give each group a finite number.")
    codes = np.full(len(present), -1)
    codes[present], levels = encode(replace(column, values=column.values[present]))
    return replace(table, groups=codes, group_levels=levels)


def _complete_rows(
    model: Model,
    columns: Mapping[str, Column],
    titles: Mapping[str, str],
    table: Table,
    missing: str,
) -> tuple[Array | None, int]:
    """The positions of the rows to use (None for all), and how many had missing values."""
    unwanted: list[Array] = []
    for key, column in columns.items():
        # One pass and no temporary array in the usual case, where all is finite.
        if column.kind != "text" and np.isfinite(column.values.sum()):
            continue
        if len(rows := missing_rows(column)):
            if missing == "raise" or model.joint:
                remedy = "A joint model cannot skip rows: fill them in, or model the gaps."
                if not model.joint:
                    remedy = 'Fill them in, or pass missing="drop" to leave such rows out.'
                raise DataError(
                    f"Column {titles[key]!r} has missing values in {table.name_rows(rows)}. "
                    + remedy
                )
            unwanted.append(rows)
        if column.kind != "text" and key not in model.infinite_columns:
            infinite = rows_where(np.isinf(column.values))
            if len(infinite) and missing == "raise":
                raise DataError(
                    f"Column {titles[key]!r} is infinite in {table.name_rows(infinite)}. Correct "
                    'those rows, or pass missing="drop" to leave them out. If the density '
                    f"expects it, use model.replace(infinite_columns=({titles[key]!r},))."
                )
            unwanted.append(infinite)
    dropped = len(np.unique(np.concatenate(unwanted))) if unwanted else 0
    if dropped and model.joint:
        raise DataError("A joint model cannot skip rows, and some are infinite. Correct them.")
    if WEIGHTS in columns:
        _check_weights(columns[WEIGHTS], titles[WEIGHTS], table)
        unwanted.append(np.flatnonzero(columns[WEIGHTS].values == 0))
    if not any(len(rows) for rows in unwanted):
        return None, 0
    length = len(next(iter(columns.values())).values)
    return np.delete(np.arange(length), np.concatenate(unwanted)), dropped


def _check_weights(column: Column, title: str, table: Table) -> None:
    if column.kind == "text" and len(column.values):
        raise _text_error(title, column, table)
    if len(rows := np.flatnonzero(column.values < 0)):
        raise DataError(
            f"{title!r} is negative in {table.name_rows(rows)}. Weights must be zero or more."
        )


def _build(model: Model, columns: Mapping[str, Column], table: Table) -> dict[str, Column]:
    built = {k: c for design in model.designs for k, c in design.build(columns).items()}
    for name, column in built.items():
        faults = ~np.isfinite(column.values)
        if faults.any() and (name not in model.infinite_columns or np.isnan(column.values).any()):
            terms = np.array(column.labels)[faults.any(axis=0)] if column.labels else [name]
            raise DataError(
                f"The formula term {listing(terms)} is not finite in "
                f"{table.name_rows(rows_where(faults))}. Correct those rows, or the formula."
            )
    return built


def _with_numbers(
    model: Model,
    table: Table,
    columns: Mapping[str, Column],
    levels: Mapping[str, tuple[str, ...]],
) -> Table:
    """Add the columns, coding text where a parameter's shape asks for one entry per level."""
    shaping = {length for constraint in model.parameters.values() for length in constraint.shape}
    values, labels = {}, {}
    for name, column in columns.items():
        values[name] = column.values
        if column.kind == "text" and len(column.values):
            if name not in shaping or column.values.ndim != 1:
                raise _text_error(name, column, table)
            codes, found = encode(column)
            labels[name] = levels.get(name, found)
            values[name] = aligned_copy(_positions(name, found, labels[name])[codes])
        elif column.labels:
            labels[name] = column.labels
    booleans = frozenset(name for name, column in columns.items() if column.kind == "boolean")
    return replace(table, columns=values, labels=labels, booleans=booleans)


def _positions(name: str, found: Sequence[str], known: Sequence[str]) -> Array:
    position = {level: index for index, level in enumerate(known)}
    if unseen := [level for level in found if level not in position]:
        raise DataError(
            f"Column {name!r} has levels that the fit never saw: {listing(unseen)}. "
            f"Use only {listing(known)}."
        )
    return np.array([position[level] for level in found])


def _text_error(name: str, column: Column, table: Table) -> DataError:
    text = column.values.reshape(len(column.values), -1)

    def is_number(item: Any) -> bool:
        return (item or "0").strip().lstrip("+-").replace(".", "", 1).isdigit()

    row, entry = next((at for at in np.ndindex(text.shape) if not is_number(text[at])), (0, 0))
    return DataError(
        f"Column {name!r} holds text or categories, such as {text[row, entry]!r} in "
        f"{table.name_rows(np.array([row]))}. Convert it to numbers. For categories, declare one "
        f"entry per level with ml.real({name!r}), or use a formula with ml.regression."
    )


def unsupported_rows(model: Model, table: Table) -> Array:
    """The positions of rows that the model says no parameter value allows."""
    if model.support is None or not len(table):
        return np.zeros(0, dtype=int)
    return rows_where(~np.asarray(call_by_name(model.support, table.columns), dtype=bool))


def check_support(model: Model, table: Table) -> None:
    """Refuse rows outside the model's support."""
    if len(rows := unsupported_rows(model, table)):
        first = listing(f"{k} = {v[rows[0]]:g}" for k, v in table.columns.items() if v.ndim == 1)
        raise DataError(
            f"{model.name} cannot have produced {table.name_rows(rows)}; the first has {first}. "
            f"Column {model.response!r} must be {model.support_description}. Correct those rows, "
            "or choose another model."
        )
