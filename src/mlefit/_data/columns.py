"""Read one column, from any container, into a private copy."""

import decimal
import gc
import math
import numbers
import sys
from itertools import pairwise
from typing import Any

import narwhals as nw
import numpy as np

from mlefit._base import Array
from mlefit._declare.model import Column
from mlefit._errors import DataError
from mlefit._threads import on_all_cores

_EXACT_INTEGERS = 2**53
_COPIED_AT_ONCE = 2**21
_NUMBER_TYPES = (numbers.Real, decimal.Decimal, np.bool_)


def aligned_empty(shape: tuple[int, ...], dtype: Any = float) -> Array:
    """An unfilled array on a 64-byte boundary, which JAX can use without copying it."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.empty(size + 64, dtype=np.uint8)
    offset = -buffer.ctypes.data % 64
    return buffer[offset : offset + size].view(dtype).reshape(shape)


def aligned_copy(values: Array) -> Array:
    """A float64 copy on a 64-byte boundary."""
    if values.size < _COPIED_AT_ONCE:
        copy = aligned_empty(values.shape)
        copy[...] = values
        return copy
    gc.collect(0)  # JAX lets go of an earlier fit's copy only when the collector next runs
    copy = aligned_empty(values.shape)
    parts = [slice(*ends) for ends in pairwise(np.linspace(0, len(copy), 9).astype(int))]
    on_all_cores(lambda rows: np.copyto(copy[rows], values[rows]), parts)
    return copy


def read_column(name: str, source: Any, dates_as_text: bool = False) -> Column:
    """Numbers become float64, with NaN where missing; text stays text, with None."""
    if not isinstance(source, np.ndarray | list):
        if hasattr(source, "__dask_graph__"):
            raise DataError(f"This needs column {name!r} in memory. Call .compute() on it first.")
        wrapped = nw.from_native(source, allow_series=True, pass_through=True)
        if isinstance(wrapped, nw.DataFrame):
            return _read_frame(name, wrapped)
        if isinstance(wrapped, nw.Series):
            return _read_series(name, wrapped, dates_as_text)
        if hasattr(source, "toarray"):
            raise DataError(f"Column {name!r} is a sparse matrix. Pass {name}.toarray().")
    if isinstance(source, np.ma.MaskedArray):
        hidden = np.ma.getmaskarray(source)
        column = read_column(name, source.data, dates_as_text)
        values = column.values if column.kind == "text" else aligned_copy(column.values)
        values[hidden] = None if column.kind == "text" else np.nan
        return Column(values, column.kind)
    try:
        values = np.asarray(source)
    except ValueError as error:
        raise DataError(
            f"The rows of column {name!r} differ in length. Give them all one shape."
        ) from error
    if values.dtype.kind in "US" and not isinstance(source, np.ndarray):
        values = np.asarray(source, dtype=object)  # NumPy turns NaN beside text into "nan"
    return _read_array(name, values, dates_as_text)


def _read_array(name: str, values: Array, dates_as_text: bool) -> Column:
    kind = values.dtype.kind
    if (
        kind in "iu"
        and values.size
        and max(int(values.max()), -int(values.min())) > _EXACT_INTEGERS
    ):
        if values.max() > np.iinfo(np.int64).max:
            raise DataError(f"Column {name!r} has integers beyond 64 bits. Convert it to float.")
        return Column(values.astype(np.int64))
    if kind in "biuf" or values.dtype.name == "bfloat16":
        return Column(aligned_copy(values), "boolean" if kind == "b" else "number")
    if kind in "UST":
        return Column(np.array(values.astype(str).tolist(), dtype=object), "text")
    if kind in "mM" and dates_as_text:
        return Column(np.where(np.isnat(values), None, values.astype(str)), "text")  # type: ignore[call-overload]
    if kind == "O":
        return _read_objects(name, values, dates_as_text)
    raise _unusable(name, str(values.dtype))


def _unusable(name: str, held: str) -> DataError:
    return DataError(
        f"Column {name!r} holds {held} values. Convert it to real numbers; give dates and "
        "durations as a count of days or seconds."
    )


def _is_missing(item: Any) -> bool:
    pandas = sys.modules.get("pandas")
    if item is None or item is np.ma.masked or (pandas and item is pandas.NA):
        return True
    return bool(np.ndim(item) == 0 and item != item)


def _read_objects(name: str, values: Array, dates_as_text: bool) -> Column:
    items = [None if _is_missing(item) else item for item in values.flat]
    present = [item for item in items if item is not None]
    if all(isinstance(item, _NUMBER_TYPES) for item in present):
        boolean = present and all(isinstance(item, bool | np.bool_) for item in present)
        floats = np.array([np.nan if item is None else float(item) for item in items])
        return Column(floats.reshape(values.shape), "boolean" if boolean else "number")
    if values.ndim == 1 and isinstance(present[0], list | np.ndarray):
        gap = np.full(np.shape(present[0]), np.nan)
        return read_column(name, [gap if item is None else item for item in items])
    for item in present:
        if not dates_as_text and not isinstance(item, (str, *_NUMBER_TYPES)):
            raise _unusable(name, type(item).__name__)
    text = np.array([None if item is None else str(item) for item in items], dtype=object)
    return Column(text.reshape(values.shape), "text")


def _read_series(name: str, series: nw.Series[Any], dates_as_text: bool) -> Column:
    dtype = series.dtype
    if dtype.is_integer() and not series.null_count():
        return _read_array(name, series.to_numpy(), dates_as_text)
    if dtype.is_numeric() or dtype == nw.Boolean:
        values = aligned_copy(series.cast(nw.Float64).to_numpy())
        return Column(values, "boolean" if dtype == nw.Boolean else "number")
    if dtype.is_temporal() and not dates_as_text:
        raise _unusable(name, str(dtype))
    items = np.fromiter(series.to_list(), dtype=object, count=len(series))
    if dtype not in (nw.Categorical, nw.Enum):
        return _read_objects(name, items, dates_as_text)
    text = np.array([None if _is_missing(item) else str(item) for item in items], dtype=object)
    # Only pandas' categoricals and polars' enums give their levels an order of their own.
    levels = dtype.categories if isinstance(dtype, nw.Enum) else None
    if series.implementation.is_pandas_like():
        levels = series.to_native().cat.categories
    return Column(text, "text", None if levels is None else tuple(map(str, levels)))


def _read_frame(name: str, frame: nw.DataFrame[Any]) -> Column:
    values = aligned_copy(np.broadcast_to(0.0, frame.shape))
    for index, series in enumerate(frame.iter_columns()):
        column = _read_series(f"{name}[{series.name}]", series, dates_as_text=False)
        if column.kind == "text":
            raise DataError(
                f"Column {series.name!r} of {name!r} holds text or categories, such as "
                f"{column.values[0]!r}. Code it as numbers, or use a formula with ml.regression."
            )
        values[:, index] = column.values
    return Column(values, labels=tuple(str(label) for label in frame.columns))


def missing_rows(column: Column) -> Array:
    """The positions of rows with a missing entry."""
    values = column.values
    if column.kind == "text":
        return rows_where(np.equal(values, None))  # type: ignore[call-overload]
    return rows_where(np.isnan(values))


def rows_where(mask: Array) -> Array:
    """The positions along the first axis at which any entry is true."""
    return np.flatnonzero(mask.any(axis=tuple(range(1, mask.ndim))))


def encode(column: Column) -> tuple[Array, tuple[Any, ...]]:
    """Codes from zero, and the levels that occur: in a categorical's own order, else sorted."""
    values = column.values.astype(str) if column.kind == "text" else column.values
    found, codes = np.unique(values, return_inverse=True)
    levels = found.tolist()
    if column.kind == "boolean":
        levels = [bool(level) for level in levels]
    elif column.kind == "number" and (found == np.round(found)).all():
        levels = [int(level) for level in levels]
    elif column.labels:
        rank = {label: position for position, label in enumerate(column.labels)}
        order = np.argsort([rank[level] for level in levels])
        codes, levels = np.argsort(order)[codes], [levels[i] for i in order]
    return codes, tuple(levels)
