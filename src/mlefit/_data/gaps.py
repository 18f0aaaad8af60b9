"""Find the rows that cannot be used, and refuse them or leave them out."""

from collections.abc import Mapping

import numpy as np

from mlefit._base import Array
from mlefit._data.columns import missing_rows, rows_with, surely_finite
from mlefit._data.selection import WEIGHTS
from mlefit._data.text import NameRows
from mlefit._errors import DataError
from mlefit._model.designs import Column
from mlefit._model.model import Model


def complete_rows(
    model: Model,
    columns: Mapping[str, Column],
    titles: Mapping[str, str],
    name_rows: NameRows,
    missing: str,
) -> tuple[Array | None, int]:
    """The positions of the rows to use (None for all), and how many had missing values."""
    unwanted: list[Array] = []
    for key, column in columns.items():
        floats = column.values.dtype == float
        if surely_finite(column.values) if floats else column.gaps is None:
            continue
        if len(rows := unmeant_gaps(model, key, column)):
            if missing == "raise" or model.joint:
                raise _missing_error(model, titles[key], column, name_rows(rows))
            unwanted.append(rows)
        if floats and key not in model.infinite_columns:
            infinite = rows_with(np.isinf, column.values)
            if len(infinite) and missing == "raise":
                raise DataError(
                    f"Column {titles[key]!r} is infinite in {name_rows(infinite)}. Correct "
                    'those rows, or pass missing="drop" to leave them out. If the density '
                    f"expects it, use model.replace(infinite_columns=({titles[key]!r},))."
                )
            unwanted.append(infinite)
    dropped = len(np.unique(np.concatenate(unwanted))) if unwanted else 0
    if dropped and model.joint:
        raise DataError("A joint model cannot skip rows, and some are infinite. Correct them.")
    if WEIGHTS in columns:
        weights = columns[WEIGHTS].values
        if len(rows := np.flatnonzero(weights < 0)):
            raise DataError(
                f"{titles[WEIGHTS]!r} is negative in {name_rows(rows)}. Weights must be zero or "
                "more."
            )
        unwanted.append(np.flatnonzero(weights == 0))
    if not any(len(rows) for rows in unwanted):
        return None, 0
    length = len(next(iter(columns.values())))
    return np.delete(np.arange(length), np.concatenate(unwanted)), dropped


def unmeant_gaps(model: Model, key: str, column: Column) -> Array:
    """The rows with a missing entry, unless the model takes those as they are."""
    meant = key in model.missing_columns and column.values.dtype == float
    return np.zeros(0, dtype=int) if meant else missing_rows(column)


def _missing_error(model: Model, title: str, column: Column, rows: str) -> DataError:
    blanks = any(isinstance(level, str) and not level.strip() for level in column.levels)
    remedy = 'Fill them in, or leave such rows out, as missing="drop" does in a fit.'
    if model.joint:
        remedy = "A joint model cannot skip rows: fill them in."
    if title in model.columns and column.values.dtype == float:
        remedy += f" If the density expects them, use model.replace(missing_columns=({title!r},))."
    return DataError(
        f"Column {title!r} has missing values in {rows}. "
        f"{'Blank text counts as missing. ' * blanks}{remedy}"
    )
