"""Read one column, from any container, without changing or rounding it."""

import decimal
import itertools
import numbers
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import narwhals as nw
import numpy as np

from mlefit._base import Array
from mlefit._data.columns import (
    EXACT_INTEGERS,
    aligned_copy,
    as_floats,
    densified,
    own_floats,
    side_by_side,
)
from mlefit._data.levels import categories
from mlefit._data.sparse import scipy_sparse, stays_sparse
from mlefit._data.text import first_non_number
from mlefit._errors import DataError
from mlefit._model.designs import Column

_NUMBER_TYPES = (numbers.Real, decimal.Decimal, np.bool_)


def read_column(name: str, source: Any, labelling: bool = False) -> Column:
    """A column of numbers or categories. One that is only `labelling` rows may hold anything."""
    column = _read(name, source)
    if column.kind == "category" and not (labelling or column.declared):
        for level in column.levels[:1]:  # beside any text, all levels have become text
            if not isinstance(level, str):
                raise _unusable(name, type(level).__name__)
    return column


def _unusable(name: str, held: str) -> DataError:
    return DataError(
        f"Column {name!r} holds {held} values. Convert it to real numbers; give dates and "
        "durations as a count of days or seconds."
    )


def _read(name: str, source: Any) -> Column:
    if isinstance(source, np.ma.MaskedArray):
        return _read_masked(name, source)
    if isinstance(source, np.ndarray):
        return _read_array(name, np.asarray(source))
    if isinstance(source, list | tuple):
        return _read_list(name, source)
    if pandas := sys.modules.get("pandas"):
        if isinstance(source, pandas.Series | pandas.Index | pandas.api.extensions.ExtensionArray):
            return _read_pandas(name, source)
        if isinstance(source, pandas.DataFrame):
            return _read_pandas_frame(name, source)
    if (arrow := sys.modules.get("pyarrow")) and isinstance(
        source, arrow.Array | arrow.ChunkedArray
    ):
        return _read_arrow(name, source)
    if nw.dependencies.is_polars_series(source):
        return _read_polars(name, source)
    if isinstance(source, Mapping):
        return _read_variables(name, list(source.items()))
    if hasattr(source, "__dask_graph__"):
        raise DataError(f"This needs column {name!r} in memory. Call .compute() on it first.")
    if hasattr(source, "tocsr"):
        return _read_sparse(name, source)
    wrapped = nw.from_native(source, allow_series=True, pass_through=True)
    if isinstance(wrapped, nw.DataFrame):
        return _read_variables(name, [(s.name, s.to_native()) for s in wrapped.iter_columns()])
    if isinstance(wrapped, nw.Series):
        return _read_pandas(name, wrapped.to_pandas())
    return _read_array(name, np.asarray(source))


def _read_array(name: str, values: Array) -> Column:
    kind = values.dtype.kind
    if kind in "iu" and _beyond_floats(values):
        return Column(values.astype(np.int64 if values.max() < 2**63 else np.uint64))
    if values.dtype == float and (values.ndim > 1 or values.flags.c_contiguous):
        return Column(values, borrowed=True)  # a formula's variable is then copied only once
    if kind in "biuf" or values.dtype.name == "bfloat16":
        return Column(aligned_copy(values), "boolean" if kind == "b" else "number")
    if kind in "mM":
        levels, codes = np.unique(values, return_inverse=True)
        return categories(codes.reshape(values.shape), list(levels))
    if kind in "OSTU":
        return _read_objects(name, values.ravel().tolist(), values.shape)
    raise _unusable(name, str(values.dtype))


def _beyond_floats(values: Array) -> bool:
    highest, lowest = (f.reduce(values, axis=None, initial=0) for f in (np.fmax, np.fmin))
    return max(highest.item(), -lowest.item()) >= EXACT_INTEGERS


def _read_masked(name: str, source: np.ma.MaskedArray) -> Column:
    hidden = np.ma.getmaskarray(source).copy()
    if source.dtype.kind in "OSTU":
        return _read_objects(name, source.ravel().tolist(), source.shape)  # None where masked
    column = _read_array(name, source.filled(0) if source.dtype.kind in "iu" else source.data)
    if column.values.dtype == float:
        values = own_floats(column)
        values[hidden] = np.nan
        return Column(values, column.kind)
    return replace(column, gaps=hidden if column.gaps is None else hidden | column.gaps)


def _read_list(name: str, items: Sequence[Any]) -> Column:
    if items and isinstance(items[0], str):
        return _read_objects(name, items, (len(items),))
    try:
        values = np.asarray(items)
    except ValueError as error:
        raise DataError(
            f"The rows of column {name!r} differ in length. Give them all one shape."
        ) from error
    # NumPy turns NaN beside text into "nan", and rounds long integers that are beside NaN.
    if values.dtype.kind in "SU" or (values.dtype.kind == "f" and _beyond_floats(values)):
        values = np.asarray(items, dtype=object)
    return _read_array(name, values)


def _is_missing(item: Any) -> bool:
    pandas = sys.modules.get("pandas")
    if item is None or item is np.ma.masked or (pandas and item is pandas.NA):
        return True
    return not isinstance(item, np.ndarray) and bool(item != item)


def _read_objects(name: str, items: Sequence[Any], shape: tuple[int, ...]) -> Column:
    """Python objects. Only the distinct ones are looked at one by one."""
    position: dict[Any, int] = defaultdict(itertools.count().__next__)
    try:
        codes = np.fromiter(map(position.__getitem__, items), np.intp, len(items)).reshape(shape)
    except TypeError:
        return _read_unhashable(name, items, shape)
    distinct = [item if type(item) is str or not _is_missing(item) else None for item in position]
    present = [item for item in distinct if item is not None]
    if not all(isinstance(item, _NUMBER_TYPES) for item in present):
        return categories(codes, distinct)
    floats = np.array([np.nan if item is None else float(item) for item in distinct])
    exact = not all(isinstance(item, float | np.floating) for item in present)
    if exact and _beyond_floats(floats) and all(item % 1 == 0 for item in present):
        whole = np.array([0 if item is None else int(item) for item in distinct], dtype=object)
        fits = whole.min() >= -(2**63) and whole.max() < 2**63
        values = np.asarray((whole.astype(np.int64) if fits else whole)[codes])
        return Column(values, gaps=np.asarray(np.isnan(floats)[codes]))
    boolean = present and all(isinstance(item, bool | np.bool_) for item in present)
    return Column(aligned_copy(np.asarray(floats[codes])), "boolean" if boolean else "number")


def _read_unhashable(name: str, items: Sequence[Any], shape: tuple[int, ...]) -> Column:
    if any(item is np.ma.masked for item in items):
        return _read_objects(name, [None if i is np.ma.masked else i for i in items], shape)
    first = next(item for item in items if not _is_missing(item))
    if len(shape) != 1 or not isinstance(first, list | np.ndarray):
        held = next((item for item in items if type(item).__hash__ is None), first)
        raise _unusable(name, type(held).__name__)
    gap = np.full(np.shape(first), np.nan)
    return _read_list(name, [gap if _is_missing(item) else item for item in items])


def _read_nullable(
    name: str, floats: Array, boolean: bool, exact: Callable[[], list[Any]] | None
) -> Column:
    """Numbers by way of floats, unless they have an `exact` form that floats would round."""
    if exact is not None and _beyond_floats(floats):
        return _read_objects(name, exact(), floats.shape)
    return Column(aligned_copy(floats), "boolean" if boolean else "number")


def _read_pandas(name: str, source: Any) -> Column:
    pandas, dtype = sys.modules["pandas"], source.dtype
    if isinstance(dtype, np.dtype) and dtype.kind not in "mM":
        return _read_array(name, source.to_numpy())
    array = getattr(source, "array", source)
    if isinstance(dtype, pandas.CategoricalDtype):
        column = categories(array.codes, dtype.categories.tolist(), declared=True, ordered=True)
        return replace(column, ordered=dtype.ordered)
    if isinstance(dtype, pandas.ArrowDtype):
        return _read_arrow(name, array.__arrow_array__())
    if isinstance(array, pandas.arrays.NumpyExtensionArray) or (
        dtype.kind in "iu" and not array.isna().any()
    ):
        return _read_array(name, np.asarray(array))
    if dtype.kind in "biuf":
        floats = array.to_numpy(float, na_value=np.nan)
        exact = array.tolist if dtype.kind in "iu" else None
        return _read_nullable(name, floats, dtype.kind == "b", exact)
    codes, levels = array.factorize()
    return categories(codes, levels.tolist())


def _read_arrow(name: str, source: Any) -> Column:
    arrow = sys.modules["pyarrow"]
    types, kind = arrow.types, source.type
    if types.is_integer(kind) and not source.null_count:
        return _read_array(name, np.asarray(source))
    exact = types.is_integer(kind) or types.is_decimal(kind)
    if exact or types.is_floating(kind) or types.is_boolean(kind):
        floats = np.asarray(source.cast("float64", safe=False))
        return _read_nullable(name, floats, kind == "bool", source.to_pylist if exact else None)
    if types.is_nested(kind) or types.is_null(kind) or isinstance(kind, arrow.BaseExtensionType):
        return _read_objects(name, source.to_pylist(), (len(source),))
    declared = types.is_dictionary(kind)
    coded = source if declared else source.dictionary_encode()
    if isinstance(coded, arrow.ChunkedArray):
        coded = coded.combine_chunks()  # which gives all chunks one dictionary
    codes = np.asarray(coded.indices.cast("int64").fill_null(-1))
    levels = coded.dictionary.to_pylist()
    return categories(codes, levels, declared=declared, ordered=declared and kind.ordered)


def _read_polars(name: str, series: Any) -> Column:
    polars, dtype = sys.modules["polars"], series.dtype
    if dtype in (polars.Int64, polars.UInt64) and not series.null_count():
        return _read_array(name, series.to_numpy())
    if dtype.is_numeric() or dtype == polars.Boolean:
        floats, exact = series.cast(polars.Float64).to_numpy(), not dtype.is_float()
        return _read_nullable(
            name, floats, dtype == polars.Boolean, series.to_list if exact else None
        )
    if dtype in (polars.String, polars.Categorical, polars.Enum):
        if dtype != polars.Enum:  # a Categorical's own codes are shared with other columns
            text = series.cast(polars.String)
            series = text.cast(polars.Enum(text.drop_nulls().unique()))
        codes = series.to_physical().cast(polars.Int64).fill_null(-1).to_numpy()
        levels = series.dtype.categories.to_list()
        return categories(
            codes, levels, declared=dtype != polars.String, ordered=dtype == polars.Enum
        )
    if dtype.is_temporal():
        codes = series.rank("dense").cast(polars.Int64).fill_null(0).to_numpy() - 1
        return categories(codes, series.drop_nulls().unique().sort().to_list())
    if dtype == polars.Array and dtype.inner.is_float():
        return _read_array(name, series.to_numpy())
    return _read_objects(name, series.to_list(), (len(series),))


def _read_pandas_frame(name: str, frame: Any) -> Column:
    if frame.columns.has_duplicates:
        repeated = frame.columns[frame.columns.duplicated()][0]
        raise DataError(f"{name!r} repeats a column name, {repeated!r}. Rename one.")
    if all(dtype == np.float64 for dtype in frame.dtypes):
        return Column(aligned_copy(frame.to_numpy()), labels=tuple(map(str, frame.columns)))
    return _read_variables(name, list(frame.items()))


def _read_variables(name: str, variables: Sequence[tuple[Any, Any]]) -> Column:
    """A matrix with a labelled column for each variable."""
    vectors: list[Array] = []
    for label, source in variables:
        column = read_column(f"{name}[{label}]", source)
        if column.kind == "category" and column.levels and len(column):
            value, row = first_non_number(column)
            raise DataError(
                f"Column {label!r} of {name!r} holds text or categories, such as {value!r} in row "
                f"{row} (counting from 0). Leave it out, code it as numbers, or use a formula "
                "with ml.regression."
            )
        if column.values.ndim != 1 or (vectors and len(column) != len(vectors[0])):
            raise DataError(
                f"Column {label!r} of {name!r} has shape {column.values.shape}. Give each "
                "variable one number per row."
            )
        vectors.append(as_floats(column))
    matrix = side_by_side(vectors, len(vectors[0]) if vectors else 0)
    return Column(matrix, labels=tuple(str(label) for label, _ in variables))


def _read_sparse(name: str, source: Any) -> Column:
    if source.dtype.kind not in "biuf" or source.ndim != 2:
        return _read_array(name, source.toarray())
    matrix = scipy_sparse().csr_array(source, dtype=float, copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    sparse = stays_sparse(matrix.shape, matrix.nnz)
    return Column(matrix if sparse else densified(f"Column {name!r}", matrix))
