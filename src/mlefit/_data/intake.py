"""Turn a user's data into a table, and refuse what cannot be used."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from mlefit._base import Array
from mlefit._data.columns import (
    aligned_copy,
    as_floats,
    densified,
    missing_rows,
    own_floats,
    rows_where,
)
from mlefit._data.containers import read_column
from mlefit._data.gaps import complete_rows, unmeant_gaps
from mlefit._data.levels import Levels, encode, recode
from mlefit._data.selection import (
    GROUPS,
    STRATA,
    WEIGHTS,
    check_indexes,
    equal_lengths,
    select,
    unstack,
)
from mlefit._data.sparse import same_values
from mlefit._data.table import Table
from mlefit._data.text import check_text, first_non_number
from mlefit._errors import DataError, ModelError, listing
from mlefit._model.designs import Column, Rows, TextUse
from mlefit._model.model import Model, call_by_name

Labels = Mapping[str, tuple[str, ...]]

_CHANGED = "The data have changed since the fit. Pass cluster= to a new ml.fit."


def read_table(
    model: Model, data: Any, *, levels: Labels | None = None, many: bool = False, **reading: Any
) -> tuple[Model, Table]:
    """Check and copy the data. The model comes back with the designs it learnt from them.

    `levels` has the labels of an earlier table, whose coding these data are to follow. The groups
    are data sets if there are `many`. `reading` goes to `read_rows`.
    """
    columns, table = read_rows(model, data, levels or {}, **reading)
    if model.designs and not design_rows(model, table, columns).count:  # an empty partition
        return model, replace(table, columns={model.response: np.zeros(0)})
    model, table = _with_columns(model, table, columns, levels or {})
    check_support(model, table)
    return model, with_bin_summaries(model, table, table.groups if many else None)


def read_rows(
    model: Model,
    data: Any,
    levels: Labels,
    *,
    weights: Any = None,
    sampling_weights: Any = None,
    groups: Any = None,
    strata: Any = None,
    missing: str = "raise",
    stacked: bool = False,
    place: str = "",
    allow_empty: bool = False,
) -> tuple[dict[str, Column], Table]:
    """The complete rows of the user's own columns, and a table with all else about those rows.

    `groups` labels clusters or data sets; if `stacked`, the first axis does.
    """
    if missing not in ("raise", "drop"):
        raise ModelError(f'missing must be "raise" or "drop"; got {missing!r}.')
    if weights is not None and sampling_weights is not None:
        raise ModelError("Give either weights or sampling_weights: their product, if need be.")
    sampling = sampling_weights is not None
    extras = {WEIGHTS: sampling_weights if sampling else weights, GROUPS: groups, STRATA: strata}
    if model.joint and extras[WEIGHTS] is not None:
        raise ModelError(
            "A joint model's rows are not independent, so they cannot be weighted. "
            "Pass the weights as a column and use them in the model."
        )
    columns, titles = _read_columns(model, data, extras, levels)
    stacked_length = 0
    if stacked:
        columns, stacked_length = unstack(columns)
    if sampling and not isinstance(sampling_weights, str):
        titles[WEIGHTS] = "sampling_weights"
    columns = equal_lengths(columns, titles, allow_empty or model.is_extended)
    if model.is_extended and not allow_empty and not len(columns[model.response]):
        raise DataError(
            "There are no events. To set a limit, use ml.binned on this model, with one bin over "
            "the whole range and a count of 0."
        )
    table = Table({}, sampling=sampling, place=place, source=data, stacked_length=stacked_length)
    if isinstance(extras[WEIGHTS], str):
        table = replace(table, weights_column=extras[WEIGHTS])
    _check_texts(model, columns, titles, table, levels)
    if WEIGHTS in columns:
        columns[WEIGHTS] = Column(_weights(titles[WEIGHTS], columns[WEIGHTS], table))
        table = replace(table, weights=columns[WEIGHTS].values)
    if STRATA in columns:
        codes, found = _coded(titles[STRATA], columns[STRATA])
        table = replace(table, strata=codes, strata_levels=found)
    if GROUPS in columns:
        table = _with_groups(table, columns[GROUPS], titles[GROUPS])
    elif stacked:
        count = len(next(iter(columns.values()))) // stacked_length
        codes = np.arange(count).repeat(stacked_length)
        table = replace(table, groups=codes, group_levels=tuple(range(count)))

    keep, dropped = complete_rows(model, columns, titles, table.name_rows, missing)
    if keep is None:
        return columns, table
    if not len(keep) and not allow_empty:
        raise DataError("No rows are left: each has a missing value or a weight of zero.")
    kept = {key: column.take(keep) for key, column in columns.items()}
    return kept, replace(table.take(keep), dropped=dropped)


def with_bin_summaries(model: Model, table: Table, sets: Array | None) -> Table:
    """The table with what each bin needs to know of its histogram, if it holds bins."""
    if model.bin_summaries is None:
        return table
    sets = np.zeros(len(table), dtype=int) if sets is None else sets
    summaries = call_by_name(model.bin_summaries, table.columns, sets, table.name_rows)
    return replace(table, columns={**table.columns, **summaries})


def regroup(model: Model, table: Table, groups: Any) -> Table:
    """A table with cluster labels, from a column name or an array with one per original row."""
    columns, titles = _read_columns(model, table.source, {GROUPS: groups}, table.labels)
    columns, rows = equal_lengths(columns, titles, allow_empty=False), table.original_rows
    if rows.max() >= len(columns[GROUPS]):
        raise DataError(_CHANGED)
    check_text(titles[GROUPS], columns[GROUPS], TextUse.LABELS, Table({}).name_rows)
    columns = {key: column.take(rows) for key, column in columns.items()}
    labels = columns.pop(GROUPS)
    if len(lost := missing_rows(labels)):
        raise DataError(
            f"The cluster label is missing in {table.name_rows(lost)}. Fill it in, or pass "
            'cluster= to ml.fit with missing="drop".'
        )
    if any(len(unmeant_gaps(model, *item)) for item in columns.items()):
        raise DataError(_CHANGED)
    fresh = _with_columns(model, table, columns, table.labels)[1]
    fresh = with_bin_summaries(model, fresh, None)
    if not all(
        k in fresh.columns and same_values(fresh.columns[k], v) for k, v in table.columns.items()
    ):
        raise DataError(_CHANGED)
    return _with_groups(table, labels, titles[GROUPS])


def _read_columns(
    model: Model, data: Any, extras: Mapping[str, Any], levels: Labels
) -> tuple[dict[str, Column], dict[str, str]]:
    sources, titles = select(model, data, extras, levels.get(model.response))
    check_indexes(sources, titles)
    uses = [(k, use) for d in model.designs for k, use in d.inputs(sources).items()]
    labels = {k for k, use in uses if use == TextUse.LABELS} - {
        k for k, use in uses if use != TextUse.LABELS
    }
    labels |= {GROUPS, STRATA, *(own.shape[0] for own in model.latents.values() if own.shape)}
    return {k: read_column(titles[k], v, labelling=k in labels) for k, v in sources.items()}, titles


def shaping(model: Model) -> set[int | str]:
    return {length for constraint in model.parameters.values() for length in constraint.shape}


def _check_texts(
    model: Model,
    columns: Mapping[str, Column],
    titles: Mapping[str, str],
    table: Table,
    levels: Labels,
) -> None:
    """This comes before rows are dropped, as a dropped row may hold the only "NA"."""
    uses = dict.fromkeys((shaping(model) - set(levels)) | {GROUPS, STRATA}, TextUse.LABELS)
    for design in model.designs:
        for name, use in design.inputs(columns).items():
            uses[name] = max(use, uses.get(name, use))
    for key, column in columns.items():
        check_text(titles[key], column, uses.get(key, TextUse.AS_WRITTEN), table.name_rows)


def _weights(title: str, column: Column, table: Table) -> Array:
    if column.kind == "category" and column.levels and len(column):
        raise _text_error(title, column, table)
    return own_floats(column)


def _coded(title: str, column: Column) -> tuple[Array, Levels]:
    """Code labels before rows are dropped, so that a group which loses them all is still seen."""
    if column.values.dtype == float and np.isinf(column.values).any():
        raise DataError(f"{title!r} has infinite labels. Give each group a finite number.")
    if not len(absent := missing_rows(column)):
        return encode(title, column)
    codes, present = np.full(len(column), -1), np.delete(np.arange(len(column)), absent)
    codes[present], levels = encode(title, column.take(present))
    return codes, levels


def _with_groups(table: Table, column: Column, title: str) -> Table:
    """Surveys number their clusters afresh in each stratum."""
    codes, levels = _coded(title, column)
    if table.strata is not None and levels and table.strata_levels:
        keys, codes = np.unique(
            table.strata.clip(0) * len(levels) + codes.clip(0), return_inverse=True
        )
        pairs = zip(*np.divmod(keys, len(levels)))
        levels = tuple((table.strata_levels[stratum], levels[own]) for stratum, own in pairs)
    return replace(table, groups=codes, group_levels=levels)


def design_rows(model: Model, table: Table, columns: Mapping[str, Column]) -> Rows:
    """What a design may know of these rows."""
    count = len(next(iter(columns.values()))) if columns else 1
    frequencies = None if table.sampling else table.weights
    return Rows(count, frequencies, table.name_rows, frozenset(model.infinite_columns))


def _with_columns(
    model: Model, table: Table, columns: Mapping[str, Column], levels: Labels
) -> tuple[Model, Table]:
    """Add the model's columns as numbers, with those that its designs build from complete rows."""
    if model.designs:
        rows = design_rows(model, table, columns)
        designs, outputs = zip(*(design.build(columns, rows) for design in model.designs))
        model = model.replace(designs=designs)
        columns = {name: c for some in (columns, *outputs) for name, c in some.items()}
    values, labels = {}, {}
    for name in model.columns + model.optional_columns:
        if (column := columns.get(name)) is None:
            continue
        if model.ranked and name == model.response and len(column):
            column = as_ranks(name, column, name in levels)
        if column.kind != "category" or not len(column):
            values[name] = _numbers(model, name, column)
            if column.labels:
                labels[name] = column.labels
        elif name not in shaping(model) or column.values.ndim != 1:
            raise _text_error(name, column, table)
        elif name in levels:
            estimated = any(name in own.shape for own in model.estimated.values())
            source = "the fit never saw" * estimated  # a latent value of a new group is averaged
            values[name] = aligned_copy(recode(name, column, levels[name], source))
            labels[name] = levels[name]
        else:
            codes, found = encode(name, column)
            values[name], labels[name] = aligned_copy(codes), tuple(map(str, found))
    booleans = frozenset(name for name in values if columns[name].kind == "boolean")
    return model, replace(table, columns=values, labels=labels, booleans=booleans)


def as_ranks(name: str, column: Column, known: bool = False) -> Column:
    """Numbers as categories. Text has no order but the alphabet's, unless its type gives one."""
    if column.kind != "category":
        codes, found = encode(name, column)
        return Column(codes, "category", levels=found)
    if not (known or column.ordered) and any(isinstance(level, str) for level in column.levels):
        raise DataError(
            f"Column {name!r} does not say in which order {listing(column.levels)} go. Make it "
            "pandas.Categorical(values, categories=[...], ordered=True) or a polars Enum."
        )
    return column


def _numbers(model: Model, name: str, column: Column) -> Array:
    values = column.values
    if values.dtype == float:
        values = own_floats(column)
        whole_columns = model.joint or name == model.response
        return densified(f"Column {name!r}", values) if whole_columns else values
    if values.dtype == np.int64 and column.kind == "number":
        return values
    floats = as_floats(column)
    if len(np.unique(floats)) < len(np.unique(values)):
        raise DataError(
            f"Column {name!r} has integers beyond 64 bits, which a density cannot tell apart. "
            "Convert it to float, or to text if it holds identifiers."
        )
    return floats


def _text_error(name: str, column: Column, table: Table) -> DataError:
    value, row = first_non_number(column)
    return DataError(
        f"Column {name!r} holds text or categories, such as {value!r} in "
        f"{table.name_rows(np.array([row]))}. Convert it to numbers, or tell the file's reader "
        "how gaps and decimals are written. For categories, declare one entry per level with "
        f"ml.real({name!r}), or use a formula with ml.regression."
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
