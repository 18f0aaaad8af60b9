"""Digests of what a fit observed: which rows it kept, and what it knew of each response.

Like the digests of columns, they ignore the order of rows and count frequencies as repeats.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlefit._base import Array
from mlefit._data.intake import read_table
from mlefit._data.selection import column_names
from mlefit._data.table import Table
from mlefit._errors import DataError
from mlefit._likelihood.rows import RowLikelihood
from mlefit._model.model import Model, call_by_name

_MOST_WITNESSES = 12  # columns of the user's data


@dataclass(frozen=True)
class Censoring:
    """How many rows are censored, a digest of their intervals, and the columns that say so."""

    count: float = 0
    digest: str | None = None
    columns: Sequence[str] = ()


def _checksum(values: Array, weights: Array | None) -> int:
    if not len(values):
        return 0
    if values.ndim > 1:
        # A sum over entries would not show which of them share a row.
        values = np.arcsinh(values.clip(-1e300, 1e300)).reshape(len(values), -1)
        values = np.sum([v * np.sqrt(2 + place) for place, v in enumerate(values.T)], axis=0)
    return Table({"": np.asarray(values, dtype=float)}, weights).checksums[""]


def _text(checksum: int) -> str:
    return f"{checksum % 2**64:016x}"


def digest_rows(
    likelihood: RowLikelihood, marked: Callable[[RowLikelihood], tuple[Array, Array]]
) -> tuple[float, str | None]:
    """The number of rows in a mask, and a digest of their values; None if there are none."""
    counts, checksums = zip(*likelihood.map(functools.partial(_summed, marked)))
    return sum(counts), _text(sum(checksums)) if sum(counts) else None


def _summed(
    marked: Callable[[RowLikelihood], tuple[Array, Array]], part: RowLikelihood
) -> tuple[float, int]:
    mask, values = marked(part)
    weights = part.table.row_weights[mask]
    # The checksum of a zero is zero, and zeros are what is most often marked.
    return float(weights.sum()), _checksum(values[mask] + np.pi, weights)


def _intervals(part: RowLikelihood) -> tuple[Array, Array]:
    ends = np.column_stack(interval_ends(part.model, part.table.columns))
    return ends[:, 0] != ends[:, 1], ends


def interval_ends(model: Model, columns: Mapping[str, Array]) -> tuple[Array, Array]:
    """What a censored model knows of each row's response."""
    rule: Any = model.response_interval
    # The rule of ml.censored can work in NumPy, and so compiles nothing.
    return rule.ends(columns, np) if hasattr(rule, "ends") else call_by_name(rule, columns)


def censored_rows(part: RowLikelihood) -> Array:
    """A mask of the rows in memory whose response is known only to lie in an interval."""
    if part.model.uncensored is None:
        return np.zeros(len(part.table), dtype=bool)
    return _intervals(part)[0]


def censoring_of(likelihood: RowLikelihood) -> Censoring:
    model = likelihood.model
    if model.parts:
        each = {name: censoring_of(part) for name, part in sorted(likelihood.parts.items())}
        digest = "".join(own.digest or "" for own in each.values()) or None
        columns = [f"{name}.{column}" for name, own in each.items() for column in own.columns]
        return Censoring(sum(own.count for own in each.values()), digest, columns)
    if model.uncensored is None:
        return Censoring()
    columns = [name for name in model.columns if name not in model.uncensored.columns]
    return Censoring(*digest_rows(likelihood, _intervals), columns)


def witnesses_of(likelihood: RowLikelihood) -> dict[str, str]:
    """For digests of the user's whole columns, the digests of the rows that were kept.

    Two fits that agree on a whole column and differ on what they kept of it used different rows,
    even if their responses add up to the same. One such column is the response with its order.
    """
    if likelihood.model.parts:
        return {k: v for part in likelihood.parts.values() for k, v in witnesses_of(part).items()}
    table, response = likelihood.table, likelihood.model.response
    if len(table.columns) == 1 or likelihood.model.joint:
        return {}  # rows with equal responses are interchangeable, or none can be left out
    if table.source is None:
        return _by_partition(likelihood)
    kept, values = table.original_rows, table.columns[response]
    if table.positions is None:
        return _witness(kept, _placed(kept, values), kept, table.weights)
    names = column_names(table.source)
    witnesses: dict[str, str] = {}
    for name in sorted(names, key=lambda name: name != response)[:_MOST_WITNESSES]:
        if (whole := _reread(table.source, name)) is None:
            continue
        rows, column = whole.original_rows, whole.columns[name]
        if name == response:
            if not np.array_equal(column[np.isin(rows, kept)], values):
                return {}  # the user has changed the data since
            witnesses |= _witness(rows, _placed(rows, column), kept, table.weights)
        witnesses |= _witness(rows, column, kept, table.weights)
    return witnesses


def _reread(source: Any, name: str) -> Table | None:
    """The rows in which a column has a number, or None if it is not of numbers."""
    reader = Model(lambda **_: 0.0, {}, (name,), infinite_columns=(name,))
    try:
        return read_table(reader, source, missing="drop")[1]
    except DataError:
        return None


def _placed(rows: Array, values: Array) -> Array:
    return np.column_stack([rows, values.reshape(len(rows), -1)])


def _witness(rows: Array, values: Array, kept: Array, weights: Array | None) -> dict[str, str]:
    present, values = np.isin(kept, rows), values + np.pi
    chosen = values[np.searchsorted(rows, kept[present])]
    part = _checksum(chosen, None if weights is None else weights[present])
    return {_text(_checksum(values, None)): _text(part)}


def _by_partition(likelihood: RowLikelihood) -> dict[str, str]:
    """Partitions are not read twice, so data are the same if each keeps the same responses."""
    if not likelihood.n_dropped:
        return {}
    responses, places = zip(*likelihood.map(_partition_checksums))
    whole = sum((2 * index + 1) * checksum for index, checksum in enumerate(responses))
    return {_text(whole + likelihood.n_dropped): _text(sum(places))}


def _partition_checksums(part: RowLikelihood) -> tuple[int, int]:
    table = part.table
    places = _checksum(table.original_rows + 1.0, table.weights)
    return table.checksums[part.model.response], places
