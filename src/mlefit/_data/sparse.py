"""When a matrix is held sparse, and how large a matrix may be."""

import importlib
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from mlefit._base import MAX_PARAMETERS, Array
from mlefit._errors import DataError

if TYPE_CHECKING:
    from scipy.sparse import csr_array

Matrix: TypeAlias = "Array | csr_array"

MAX_SPARSE_PARAMETERS = 10_000
MAX_DENSE_CELLS = 1_000_000_000  # 8 GB
WIDE = 24  # columns; in a narrower matrix, indexes cost more than the zeros do
_FULLEST = 0.2  # the largest share of entries that are not zero


def is_sparse(values: Matrix) -> bool:
    """Whether a column is a `csr_array`. This does not import SciPy's package, which is slow."""
    return hasattr(values, "indptr")


def scipy_sparse() -> ModuleType:
    """`scipy.sparse`, imported when it is first needed."""
    return importlib.import_module("scipy.sparse")


def stays_sparse(shape: tuple[int, int], filled: int) -> bool:
    """Whether a table holds a matrix as a sparse one, given how many entries are not zero."""
    return shape[1] >= WIDE and filled <= _FULLEST * shape[0] * shape[1]


def most_parameters(sparse: bool) -> int:
    """The limit on a model's size, according to the designs that supply its parameters."""
    return MAX_SPARSE_PARAMETERS if sparse else MAX_PARAMETERS


def check_cells(what: str, shape: tuple[int, ...]) -> None:
    """Refuse a dense matrix that is too large, before it is made."""
    if (cells := shape[0] * shape[-1]) > MAX_DENSE_CELLS:
        raise DataError(
            f"{what} needs a matrix of {shape[0]:,} rows by {shape[-1]:,} columns, or "
            f"{cells * 8 / 1e9:,.0f} GB; the limit is {MAX_DENSE_CELLS:,} cells. Use fewer "
            "columns, or count repeated rows once and pass the counts as weights=."
        )


def rows_of_entries(matrix: "csr_array") -> Array:
    """The row of each stored entry."""
    return np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))


def dense_rows(
    columns: Mapping[str, Matrix], rows: slice | Array = slice(None)
) -> dict[str, Array]:
    """Some rows of each column as an ordinary array, however the column is held."""
    blocks = {name: values[rows] for name, values in columns.items()}
    return {k: v.toarray() if is_sparse(v) else v for k, v in blocks.items()}  # type: ignore[union-attr]


def stacked_rows(parts: Sequence[Matrix]) -> Matrix:
    """Parts of one column, end to end; sparse if any of them is."""
    if not any(map(is_sparse, parts)):
        return np.concatenate(parts)
    return scipy_sparse().vstack(list(map(scipy_sparse().csr_array, parts)), format="csr")


def same_values(first: Matrix, second: Matrix) -> bool:
    """Whether two columns are equal, however each is held."""
    if first.shape != second.shape:
        return False
    if is_sparse(first) or is_sparse(second):
        return not (first != second).sum()
    return np.array_equal(first, second) or np.array_equal(first, second, equal_nan=True)
