"""Multiply coded factors row by row, and lay the products side by side."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from mlefit._base import Array
from mlefit._blocks.formulas.coding import Coded
from mlefit._data import sparse
from mlefit._data.columns import aligned_empty, in_blocks

if TYPE_CHECKING:
    from scipy.sparse import csr_array

Block = Sequence[Coded]  # the factors of a product, of which the first varies fastest


def width_of(block: Block) -> int:
    """The number of columns in a product."""
    return math.prod(len(factor.labels) for factor in block)


def labels_of(blocks: Sequence[Block]) -> tuple[str, ...]:
    """A name for each column, such as `x:site[T.b]`."""
    return tuple(
        ":".join(filter(None, parts[::-1]))
        for block in blocks
        for parts in itertools.product(*(factor.labels for factor in block[::-1]))
    )


def will_be_sparse(blocks: Sequence[Block], count: int) -> bool:
    """Whether the matrix of so many rows is to be held as a sparse one."""
    shape = count, sum(map(width_of, blocks))
    if not sparse.stays_sparse(shape, 0):
        return False
    rows = (functools.reduce(np.multiply, (f.filled() for f in block)) for block in blocks)
    return sparse.stays_sparse(shape, sum(int(filled.sum()) for filled in rows))


def dense_matrix(blocks: Sequence[Block], count: int) -> Array:
    """The matrix, written once, a stretch of rows at a time."""
    ends = list(itertools.accumulate(map(width_of, blocks), initial=0))
    matrix = aligned_empty((count, ends[-1]))

    def fill(rows: slice) -> None:
        for block, start, stop in zip(blocks, ends, ends[1:]):
            matrix[rows, start:stop] = dense_block(block, rows)

    in_blocks(matrix.shape, fill)
    return matrix


def dense_block(block: Block, rows: slice) -> Array:
    """Some rows of one product."""
    return functools.reduce(_dense_product, (factor.dense(rows) for factor in block))


def _dense_product(first: Array, second: Array) -> Array:
    return (second[:, :, None] * first[:, None, :]).reshape(len(first), -1)


def sparse_matrix(blocks: Sequence[Block]) -> "csr_array":
    """The matrix, without ever holding its zeros."""
    parts = [functools.reduce(_sparse_product, (f.sparse() for f in block)) for block in blocks]
    matrix = sparse.scipy_sparse().hstack(parts, format="csr", dtype=float)
    matrix = matrix.copy() if len(parts) == 1 else matrix  # which may be the user's own numbers
    matrix.eliminate_zeros()
    return matrix


def _sparse_product(first: "csr_array", second: "csr_array") -> "csr_array":
    # Each entry of the second scales a copy of the first's row, and moves it to its own columns.
    copies = first[sparse.rows_of_entries(second)]
    owner, width = sparse.rows_of_entries(copies), first.shape[1]
    values = copies.data * second.data[owner]
    places = copies.indices + width * second.indices[owner]
    shape = first.shape[0], width * second.shape[1]
    return sparse.scipy_sparse().csr_array((values, places, copies.indptr[second.indptr]), shape)
