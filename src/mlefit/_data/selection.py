"""Find a model's columns in the user's data, and line their rows up."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import narwhals as nw
import numpy as np

from mlefit._base import Array
from mlefit._data.columns import densified
from mlefit._data.containers import read_column
from mlefit._data.text import folded
from mlefit._errors import DataError, listing, suggestion
from mlefit._model.designs import Column
from mlefit._model.model import Model

WEIGHTS, GROUPS, STRATA = "<weights>", "<groups>", "<strata>"


def lookup(data: Any) -> tuple[list[str], Callable[[str], Any]] | None:
    """The column names and a way to get one, or None for a bare array."""
    if isinstance(data, Mapping):
        return [name for name in data if isinstance(name, str)], data.__getitem__
    if isinstance(data, list | tuple) and data and isinstance(data[0], Mapping):
        return _by_rows(data)
    if isinstance(data, np.ndarray | list):
        fields = getattr(getattr(data, "dtype", None), "names", None)
        return (list(fields), data.__getitem__) if fields else None  # type: ignore[return-value]
    if hasattr(data, "__dask_graph__"):
        raise DataError("This needs the rows in memory. Call .compute() first.")
    if nw.dependencies.is_pandas_dataframe(data) and data.columns.is_unique:
        own = {str(name): name for name in data.columns.tolist()}  # quicker than narwhals
        return list(own), lambda name: data[own[name]]
    if (arrow := nw.dependencies.get_pyarrow()) and isinstance(data, arrow.RecordBatch):
        data = arrow.table(data)
    try:
        frame = nw.from_native(data, pass_through=True)
    except nw.exceptions.DuplicateError as error:
        raise DataError(f"The table repeats a column name. Rename one. {error}") from error
    if isinstance(frame, nw.LazyFrame):
        raise DataError("This needs the rows in memory. Call .collect() first.")
    if not isinstance(frame, nw.DataFrame):
        return None
    return [str(name) for name in frame.columns], lambda name: frame.get_column(name).to_native()


def column_names(data: Any) -> list[str]:
    """A bare array has none."""
    return named[0] if (named := lookup(data)) else []


def _by_rows(rows: Sequence[Any]) -> tuple[list[str], Callable[[str], Any]]:
    """A key that a row lacks is a missing value."""
    for index, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise DataError(f"Row {index} is a {type(row).__name__}, unlike row 0. Give a dict.")
    names = [name for name in dict.fromkeys(chain.from_iterable(rows)) if isinstance(name, str)]
    return names, lambda name: [row.get(name) for row in rows]


def select(
    model: Model, data: Any, extras: Mapping[str, Any], variables: Sequence[str] | None = None
) -> tuple[dict[str, Any], dict[str, str]]:
    """The source of each needed column, and what to call it in a message.

    `variables` are those that made up a multivariate response in earlier data.
    """
    built = {name for design in model.designs for name in design.outputs}
    names = [name for name in model.columns if name not in built]
    named = lookup(data)
    if named is None:
        names = [*dict.fromkeys([*names, *(k for d in model.designs for k in d.inputs(()))])]
        names = names or [model.response]  # a formula of constants needs only the rows' number
        if len(names) != 1 or isinstance(data, str | None):
            raise DataError(
                f"{model.name} needs the column{'s' * (len(names) > 1)} {listing(names)}. Pass a "
                f"dict or a data frame with such names; got {type(data).__name__}."
            )
        named = names[:1], lambda _: data
    available, get = named
    names += [name for name in model.optional_columns if name in available]
    names += [name for design in model.designs for name in design.inputs(available)]
    titles = {name: name for name in names}
    titles |= {key: value for key, value in extras.items() if isinstance(value, str)}
    check_optional_columns(model, available, titles.values())
    sources = {}
    if model.multivariate and model.response in titles:
        others = {title for key, title in titles.items() if key != model.response}
        # Beside a formula, the columns that are left over are seldom all responses.
        unused = [] if model.designs else [name for name in available if name not in others]
        sources = _response_variables(model.response, variables or unused, available, get)
    own = not model.name.endswith(")")  # a block's columns are not the user's arguments
    for key, name in titles.items():
        if key not in sources and name not in available:
            parameter = " If it is a parameter, declare it." * (name in model.columns and own)
            raise DataError(
                f"The data have no column {name!r}. {suggestion(name, available)}{parameter}"
            )
    sources = {key: sources.get(key) or get(name) for key, name in titles.items()}
    for key, value in extras.items():
        if value is not None and key not in sources:
            sources[key], titles[key] = value, key.strip("<>")
    return sources, titles


def check_optional_columns(model: Model, available: Collection[str], used: Collection[str]) -> None:
    """Refuse to fall back on a default when the data have the column, spelled another way."""
    absent = {folded(name): name for name in model.optional_columns if name not in available}
    for name in available if absent else ():
        if name not in used and (meant := absent.get(folded(name))):
            raise DataError(
                f"{model.name} takes an optional column {meant!r}, and the data have {name!r}. "
                f"Rename it to {meant!r} to use it, or leave it out to use the default."
            )


def _response_variables(
    response: str, names: Sequence[str], available: Collection[str], get: Callable[[str], Any]
) -> dict[str, Any]:
    """The response as a table of variables, unless a column of its own name holds vectors."""
    if not names or list(names) == [response] or not all(name in available for name in names):
        return {}
    if response in available:
        own = get(response)
        if len(getattr(own, "shape", ())) > 1 or read_column(response, own).values.ndim > 1:
            return {}
    return {response: {name: get(name) for name in names}}


def check_indexes(sources: Mapping[str, Any], titles: Mapping[str, str]) -> None:
    """Refuse pandas objects that pandas itself would not pair by position."""
    parts = [(titles[key], source) for key, source in sources.items()]
    parts += [
        part for source in sources.values() if type(source) is dict for part in source.items()
    ]
    pandas = (nw.dependencies.is_pandas_series, nw.dependencies.is_pandas_dataframe)
    indexes = [(name, part.index) for name, part in parts if any(f(part) for f in pandas)]
    for name, index in indexes[1:]:
        if len(index) == len(indexes[0][1]) and not index.equals(indexes[0][1]):
            raise DataError(
                f"{indexes[0][0]!r} and {name!r} have different pandas indexes, so their rows "
                "may not belong together. Align them in one DataFrame, or pass .to_numpy() to "
                "pair them by position."
            )


def unstack(columns: Mapping[str, Column]) -> tuple[dict[str, Column], int]:
    """Lay stacked data sets end to end. A 1-D column is shared by all of them."""
    shape = next((c.values.shape[:2] for c in columns.values() if c.values.ndim > 1), None)
    if shape is None:
        raise DataError(
            "fit_many needs data sets stacked along the first axis, as in shape (data sets, "
            "rows), or by= to name each row's group."
        )

    def flattened(name: str, values: Array) -> Array:
        values = densified(f"Column {name!r}", values)
        if values.shape in ((), shape[1:]):
            values = np.broadcast_to(values, shape).copy()
        if values.shape[:2] != shape:
            raise DataError(
                f"Column {name!r} has shape {values.shape}, but the data are {shape[0]} data "
                f"sets of {shape[1]} rows. Stack it to start with {shape}."
            )
        return values.reshape(shape[0] * shape[1], *values.shape[2:])

    flat = {name: c.rearranged(partial(flattened, name)) for name, c in columns.items()}
    return {name: replace(column, labels=None) for name, column in flat.items()}, shape[1]


def equal_lengths(
    columns: Mapping[str, Column], titles: Mapping[str, str], allow_empty: bool
) -> dict[str, Column]:
    """The columns with single values repeated, or an error if their lengths differ."""
    lengths = {titles[k]: len(c) for k, c in columns.items() if c.values.ndim}
    if len(set(lengths.values())) > 1:
        found = listing(f"{name} has {length}" for name, length in lengths.items())
        raise DataError(f"The columns differ in length: {found}. Give each one entry per row.")
    length = next(iter(lengths.values()), 1)
    if not length and not allow_empty:
        raise DataError(f"The data are empty: no rows in {listing(lengths)}.")
    for key in (WEIGHTS, GROUPS, STRATA):
        if key in columns and columns[key].values.ndim != 1:
            raise DataError(f"{titles[key]!r} must have one value per row, in a 1-D array.")
    return {
        key: c if c.values.ndim else c.rearranged(lambda value: np.repeat(value, length))
        for key, c in columns.items()
    }
