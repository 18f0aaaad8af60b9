"""Evaluate one factor on the data, and refuse it unless each row stands alone."""

import builtins
import functools
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mlefit._base import Array
from mlefit._blocks.formulas.expressions import OPERATORS, OtherRows, compiled, plain_name
from mlefit._blocks.formulas.transforms import REMEMBERING, Basis, Memory, formulaic_transforms
from mlefit._data.columns import as_floats, missing_rows, rows_with, surely_finite
from mlefit._data.containers import read_column
from mlefit._data.levels import Levels, encode
from mlefit._errors import DataError, ModelError, import_extra
from mlefit._model.designs import Column, Rows

States = dict[str, dict[str, Any]]  # what each call of a transform remembers

_PROBES = 8  # rows, besides the extreme ones, that are evaluated alone


@dataclass(frozen=True)
class Factor:
    """A factor's values, with what the formula says about how to code them."""

    column: Column
    categorical: bool
    spans_intercept: bool
    contrasts: Any = None  # as formulaic's `C` takes them
    levels: Levels | None = None  # if they are listed


def _categorical(
    data: Any,
    contrasts: Any = None,
    *,
    levels: Iterable[Hashable] | None = None,
    spans_intercept: bool = True,
) -> Factor:
    column = data if isinstance(data, Column) else read_column("C()", data, labelling=True)
    if data is column and column.kind == "boolean":
        column = replace(column, kind="number")  # a flag has the labels of its codes, 0 and 1
    listed = None if levels is None else tuple(dict.fromkeys(levels))
    return Factor(column, True, spans_intercept, contrasts, listed)


@functools.cache
def functions() -> dict[str, Any]:
    """The names that a formula knows besides columns; never the caller's variables."""
    own = {"C": _categorical, "offset": lambda values: values, "exp10": lambda x: 10.0**x}
    theirs = formulaic_transforms().TRANSFORMS
    known = {name: f for name, f in theirs.items() if name not in ("hashed", "Q")}
    return known | REMEMBERING | OPERATORS | own | {"__builtins__": builtins}


def evaluate(
    name: str, source: str, columns: Mapping[str, Column], rows: Rows, states: States
) -> Factor:
    """A factor from the columns that it reads. Transforms learn what `states` does not yet hold."""
    if (plain := plain_name(source)) is not None:
        return _as_factor(columns[plain])
    try:
        factor = _run(name, source, columns, rows.count, rows.frequencies, states)
        if not compiled(source, frozenset(columns)).row_wise:
            _probe(name, source, columns, factor, states)
    except OtherRows:
        raise ModelError(
            f"The term {name} depends on other rows, so it would change on new data. Use center() "
            "or scale(), which remember the fitted data, write the number itself in the formula, "
            "or compute the term as a column first."
        ) from None
    except (DataError, ModelError):
        raise
    except (
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        NameError,
        ArithmeticError,
    ) as error:
        raise DataError(f"The term {name} cannot be evaluated on these data. {error}") from error
    check_finite(f"The term {name}", factor.column, rows)
    return factor


def _as_factor(column: Column) -> Factor:
    if column.kind == "category":
        return Factor(column, True, True)
    floats = column.values.dtype == float
    return Factor(column if floats else Column(as_floats(column)), False, False)


def check_finite(what: str, column: Column, rows: Rows) -> None:
    """Refuse a term that has no value in some rows."""
    if column.values.dtype != float:
        faulty = missing_rows(column)
    elif surely_finite(column.values):
        return
    else:
        faulty = rows_with(lambda entries: ~np.isfinite(entries), column.values)
    if len(faulty):
        raise DataError(
            f"{what} is not finite in {rows.name(faulty)}. Change the term, or remove those rows."
        )


def _run(
    name: str,
    source: str,
    columns: Mapping[str, Column],
    count: int,
    frequencies: Array | None,
    states: States,
) -> Factor:
    def with_rows(value: Any) -> Any:
        if count not in np.shape(value):
            raise OtherRows
        return value

    scope = functions() | {
        "_column": columns.__getitem__,
        "_series": lambda key: _series(columns[key]),
        "_memory": lambda key: Memory(states.setdefault(key, {}), frequencies),
        "_rows": with_rows,
    }
    value = eval(compiled(source, frozenset(columns)).code, scope)
    if isinstance(value, Basis):
        factor = Factor(Column(value.values, labels=value.names), False, value.spans_intercept)
    elif isinstance(value, Factor):
        factor = value
    else:
        column = read_column(name, np.full(count, value) if np.isscalar(value) else value)
        if _has_numeric_levels(column) and not any(map(_has_numeric_levels, columns.values())):
            # pandas leaves scores such as grade.map({"low": 1, "high": 3}) as categories.
            column = Column(np.array([*column.levels, np.nan], dtype=float)[column.values])
        factor = _as_factor(column)
    shape = factor.column.values.shape
    if shape[:1] != (count,) or len(shape) > 2 - factor.categorical:
        raise ValueError(f"It has shape {shape}, and the data have {count} rows.")
    return factor


def _has_numeric_levels(column: Column) -> bool:
    return bool(column.levels) and all(isinstance(level, int | float) for level in column.levels)


def _series(column: Column) -> Any:
    pandas = import_extra("pandas", "formula")
    if column.kind == "category":
        return pandas.Series(pandas.Categorical.from_codes(column.values, column.levels))
    return pandas.Series(column.values, copy=True)


def _probe(
    name: str, source: str, columns: Mapping[str, Column], factor: Factor, states: States
) -> None:
    """Ranks, lags, running sums and group means all differ when some row is on its own."""
    count = len(factor.column)
    if count < 2:
        return
    picked = set(np.linspace(0, count - 1, _PROBES).astype(int).tolist())
    for column in (*columns.values(), factor.column):
        for vector in column.values.reshape(count, -1).T[:_PROBES]:
            picked |= {int(vector.argmin()), int(vector.argmax())}
    for row in picked:
        single = {key: column.take(np.array([row])) for key, column in columns.items()}
        try:
            alone = _run(name, source, single, 1, None, states).column
        except (ValueError, LookupError):
            raise OtherRows from None
        if not _same(alone, factor.column.take(np.array([row]))):
            raise OtherRows


def _same(first: Column, second: Column) -> bool:
    """Whether two single rows are equal, but for rounding that depends on an array's length."""
    if len(missing_rows(first)) or len(missing_rows(second)):
        return len(missing_rows(first)) == len(missing_rows(second))
    if first.kind == "category" or second.kind == "category":
        return encode("", first)[1] == encode("", second)[1]
    one, other = as_floats(first), as_floats(second)
    return one.shape == other.shape and np.allclose(one, other, rtol=1e-12, atol=0)
