"""Cut Dask collections into partitions that each read like data in memory."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from mlefit._data.selection import check_optional_columns
from mlefit._errors import DataError, ModelError, listing
from mlefit._model.model import Model

EXTRAS = ("weights", "sampling_weights", "groups", "strata")

# Tasks that leave a partition's rows in the order in which they happened to arrive.
_SHUFFLE = re.compile(r"disk.?shuffle|shuffle.?p2p|p2p.?shuffle|hash.?join")


def is_lazy(data: Any) -> bool:
    """Whether data are a Dask collection, or a mapping that holds one."""
    items = data.values() if isinstance(data, Mapping) else [data]
    return any(hasattr(item, "__dask_graph__") for item in items)


def is_frame(data: Any) -> bool:
    """Whether data are a Dask DataFrame."""
    return hasattr(data, "divisions") and data.ndim == 2


def split(model: Model, data: Any, reading: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Delayed partitions, and the arguments with which `read_table` reads each of them."""
    _check_model(model)
    arrays = {
        f"<{key}>": reading[key] for key in EXTRAS if not isinstance(reading.get(key), str | None)
    }
    named = {**reading, **{name.strip("<>"): name for name in arrays}}
    if not (is_frame(data) or isinstance(data, Mapping)):
        return _aligned({model.columns[0]: data} | arrays), named
    present = _wanted(model, data, reading)
    if is_frame(data) and not arrays:
        return _pieces(data[present].simplify()), named
    return _aligned({name: data[name] for name in present} | arrays), named


def _wanted(model: Model, data: Any, reading: Mapping[str, Any]) -> list[Any]:
    """Selecting first lets Dask skip the other columns when it reads files."""
    names = list(data.columns if is_frame(data) else data)
    wanted = {*model.columns, *model.optional_columns}
    wanted -= {name for design in model.designs for name in design.outputs}
    wanted.update(name for design in model.designs for name in design.inputs(names))
    wanted.update(reading[key] for key in EXTRAS if isinstance(reading.get(key), str))
    check_optional_columns(model, [name for name in names if isinstance(name, str)], wanted)
    if model.multivariate or not wanted - {*model.optional_columns} <= {*names}:
        return names  # as variables of the response, or to be offered in a message
    return [name for name in names if name in wanted]


def by_group(model: Model, data: Any, reading: Mapping[str, Any]) -> list[Any]:
    """Delayed partitions that each hold whole groups."""
    return _pieces(data[_wanted(model, data, reading)].shuffle(on=reading["groups"]).simplify())


def _pieces(frame: Any) -> list[Any]:
    """The user's own partitions. Dask's full optimiser would merge them, the more the narrower."""
    return frame.to_delayed(optimize_graph=False)


def _shuffles(pieces: list[Any]) -> frozenset[str]:
    """The names of the shuffles that pieces come out of."""
    names = {key[0] if isinstance(key, tuple) else key for key in getattr(pieces[0], "dask", ())}
    return frozenset(name for name in names if _SHUFFLE.search(str(name)))


def _column_pieces(column: Any) -> list[Any]:
    """Simplifying would give each selection from a shuffled frame a shuffle of its own."""
    pieces = _pieces(column)
    return pieces if _shuffles(pieces) else _pieces(column.simplify())


def _check_model(model: Model) -> None:
    if model.joint:
        raise ModelError(
            "A joint model needs whole columns at once, so it cannot run on Dask data. "
            "Call .compute() on the data first."
        )


def _aligned(columns: Mapping[str, Any]) -> list[Any]:
    """A dict of delayed pieces for each partition. Arrays are cut as the first lazy column is."""
    import dask.array

    leader = next(column for column in columns.values() if is_lazy(column))
    chunks = leader.chunks[0] if hasattr(leader, "chunks") else (np.nan,)
    count = len(chunks) if hasattr(leader, "chunks") else leader.npartitions
    pieces = {}
    for name, column in columns.items():
        if hasattr(column, "divisions"):
            pieces[name] = _column_pieces(column)
        elif np.ndim(column) == 0:
            pieces[name] = [column] * count
        else:
            array = dask.array.asarray(column)
            rows = chunks if array.shape[0] == sum(chunks) else array.chunks[0]
            cut: dict[int, Any] = dict.fromkeys(range(1, array.ndim), -1)
            cut |= {} if rows == array.chunks[0] else {0: rows}
            pieces[name] = list((array.rechunk(cut) if cut else array).to_delayed().ravel())
    if len({len(parts) for parts in pieces.values()}) > 1:
        found = listing(f"{name.strip('<>')} has {len(parts)}" for name, parts in pieces.items())
        raise DataError(
            f"The columns differ in length or in their number of partitions: {found}. "
            "Take them all from one Dask DataFrame, or from arrays of one length."
        )
    origins = {name: _shuffles(parts) for name, parts in pieces.items() if is_lazy(parts[0])}
    if len(set(origins.values())) > 1:
        raise DataError(
            f"The columns {listing(name.strip('<>') for name in origins)} do not come out of one "
            "Dask shuffle, such as a merge or a sort, so their rows may not belong together. "
            "Select them all from one Dask DataFrame, without converting them to arrays, or "
            "call .persist() on it first."
        )
    return [dict(zip(pieces, parts)) for parts in zip(*pieces.values())]
