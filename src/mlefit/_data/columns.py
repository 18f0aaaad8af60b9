"""Copy, join and check the arrays that columns hold."""

import gc
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import DTypeLike

from mlefit._base import Array
from mlefit._data.sparse import Matrix, check_cells, is_sparse, rows_of_entries
from mlefit._model.designs import Column
from mlefit._threads import on_all_cores

_T = TypeVar("_T")

EXACT_INTEGERS = 2**53  # floats hold every whole number below this
_WORTH_SHARING = 2**21  # cells, among the cores
_FITS_IN_CACHE = 2**17  # cells
_FEWEST_ROWS = 1024  # in a block, so that its work outweighs its calls


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike = float) -> Array:
    """An unfilled array on a 64-byte boundary, which JAX can use without copying it."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.empty(size + 64, dtype=np.uint8)
    offset = -buffer.ctypes.data % 64
    return buffer[offset : offset + size].view(dtype).reshape(shape)


def in_blocks(shape: tuple[int, ...], run: Callable[[slice], _T]) -> list[_T]:
    """The results for blocks of rows that fit the cache, on all cores if there are many."""
    step = max(_FITS_IN_CACHE // max(math.prod(shape[1:]), 1), _FEWEST_ROWS)
    blocks = [slice(start, start + step) for start in range(0, shape[0], step)]
    if math.prod(shape) < _WORTH_SHARING:
        return [run(block) for block in blocks]
    # Neighbouring blocks go to one core, since they share pages of memory.
    share = -(-len(blocks) // 8)
    runs = [blocks[start : start + share] for start in range(0, len(blocks), share)]
    return [one for some in on_all_cores(lambda own: list(map(run, own)), runs) for one in some]


def aligned_copy(values: Array) -> Array:
    """A float64 copy on a 64-byte boundary."""
    if values.size < _WORTH_SHARING:
        copy = aligned_empty(values.shape)
        copy[...] = values
        return copy
    gc.collect(0)  # JAX lets go of an earlier fit's copy only when the collector next runs
    copy = aligned_empty(values.shape)
    in_blocks(values.shape, lambda rows: np.copyto(copy[rows], values[rows]))
    return copy


def side_by_side(vectors: Sequence[Array], length: int) -> Array:
    """A float64 matrix with these columns."""
    matrix = aligned_empty((length, len(vectors)))

    def fill(rows: slice) -> None:
        for index, vector in enumerate(vectors):
            matrix[rows, index] = vector[rows]

    in_blocks(matrix.shape, fill)
    return matrix


def densified(what: str, values: Matrix) -> Array:
    """A matrix as an ordinary array, unless that would be too large."""
    if not is_sparse(values):
        return values
    check_cells(what, values.shape)
    return values.toarray(out=aligned_empty(values.shape))  # type: ignore[union-attr]


def as_floats(column: Column) -> Array:
    """The numbers of a column as floats, with NaN where missing."""
    if column.values.dtype == float:
        return column.values
    floats = aligned_copy(column.values.astype(float))
    if column.gaps is not None:
        floats[column.gaps] = np.nan
    return floats


def own_floats(column: Column) -> Array:
    """The same, in memory that the user cannot change."""
    return aligned_copy(column.values) if column.borrowed else as_floats(column)


def surely_finite(values: Matrix) -> bool:
    """True if all is finite, at the cost of one pass and no copy. A sum's overflow gives False."""
    entries = np.asarray(values.data if is_sparse(values) else values)
    if entries.size < _WORTH_SHARING:
        return math.isfinite(entries.sum())
    return math.isfinite(sum(in_blocks(entries.shape, lambda rows: entries[rows].sum())))


def rows_where(mask: Array) -> Array:
    """The positions along the first axis at which any entry is true."""
    return np.flatnonzero(mask.any(axis=tuple(range(1, mask.ndim))))


def rows_with(test: Callable[[Array], Array], values: Matrix) -> Array:
    """The positions of rows in which some entry passes a test that zero fails."""
    if is_sparse(values):
        return np.unique(rows_of_entries(values)[test(np.asarray(values.data))])
    return rows_where(test(values))


def missing_rows(column: Column) -> Array:
    """The positions of rows with a missing entry."""
    if column.values.dtype == float:
        return rows_with(np.isnan, column.values)
    return np.zeros(0, dtype=int) if column.gaps is None else rows_where(column.gaps)
