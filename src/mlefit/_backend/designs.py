"""Design matrices, dense or sparse, with the three products that the chain rule needs."""

from typing import TYPE_CHECKING

import numpy as np

from mlefit._base import Array

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_WIDE = 24  # columns, from which a symmetric product repays its square roots
_FEW_POINTS = 8
_ROWS_AT_ONCE = 2048
_SCALED_AT_ONCE = 2**18  # numbers


class Dense:
    """One matrix for all points, as (columns, rows), or a stack with one for each."""

    def __init__(self, columns: Array) -> None:
        self.columns = columns

    def times(self, coefficients: Array) -> Array:
        """From (points, columns) to (points, rows)."""
        if self.columns.ndim == 2:
            if 1 < len(coefficients) < _FEW_POINTS and not self.columns.flags.c_contiguous:
                return np.ascontiguousarray((self.columns.T @ coefficients.T).T)  # twice as quick
            return coefficients @ self.columns
        return (coefficients[:, None] @ self.columns)[:, 0]

    def pull(self, rows: Array) -> Array:
        """From (terms, points, rows) to (terms, points, columns)."""
        if self.columns.ndim == 2:
            # Unlike `@`, this lets other threads run although its result is small.
            return np.dot(rows.reshape(-1, rows.shape[2]), self.columns.T).reshape(
                *rows.shape[:2], -1
            )
        return (self.columns @ rows.transpose(1, 2, 0)).transpose(2, 0, 1)

    def add_gram(self, other: "Design", weights: Array, total: Array) -> None:
        """Add X' diag(weights) Z to `total`, for each point."""
        if isinstance(other, Sparse):
            return other.add_gram(self, weights, total.mT)
        if self.columns.ndim == 3:
            total += (self.columns * weights[:, None]) @ other.columns.mT
        elif other is self and len(self.columns) >= _WIDE and (weights <= 0).all():
            for own, root in zip(total, np.sqrt(-weights)):
                for start in range(0, len(root), _ROWS_AT_ONCE):
                    at = slice(start, start + _ROWS_AT_ONCE)
                    scaled = self.columns[:, at] * root[at]
                    own -= scaled @ scaled.T
        else:
            step = max(1, _SCALED_AT_ONCE // self.columns.size)
            for start in range(0, len(weights), step):
                at = slice(start, start + step)
                total[at] += (self.columns * weights[at, None]) @ other.columns.T

    def times_each(self, coefficients: Array) -> Array:
        """Each row times coefficients of its own."""
        return np.vecdot(self.columns.T, coefficients)

    def take(self, tiles: Array | slice) -> "Dense":
        """Some matrices of a stack."""
        return Dense(self.columns[tiles])


class Dummies(Dense):
    """A stack of indicator matrices, by which an infinite coefficient spoils no other row."""

    def __init__(self, columns: Array, codes: Array) -> None:
        self.columns, self.codes = columns, codes

    def take(self, tiles: Array | slice) -> Dense:
        return Dummies(self.columns[tiles], self.codes[tiles])

    def times(self, coefficients: Array) -> Array:
        return np.take_along_axis(coefficients, self.codes, axis=1)


class Sparse:
    """One matrix for all points, as (rows, columns)."""

    def __init__(self, matrix: "csr_array") -> None:
        self.matrix = matrix
        self.transposed = matrix.T

    def times(self, coefficients: Array) -> Array:
        return np.ascontiguousarray((self.matrix @ coefficients.T).T)

    def pull(self, rows: Array) -> Array:
        return (self.transposed @ rows.reshape(-1, rows.shape[2]).T).T.reshape(*rows.shape[:2], -1)

    def add_gram(self, other: "Design", weights: Array, total: Array) -> None:
        for own, point in zip(total, weights):
            if isinstance(other, Dense):
                own += self.transposed @ (other.columns * point).T
                continue
            scaled = other.matrix.copy()
            scaled.data *= point.repeat(np.diff(scaled.indptr))
            product = (self.by_column @ scaled).tocoo()
            own[product.coords] += product.data

    @property
    def by_column(self) -> "csr_array":
        if self.transposed.format != "csr":
            self.transposed = self.transposed.tocsr()
        return self.transposed

    def times_each(self, coefficients: Array) -> Array:
        return self.matrix.multiply(coefficients).sum(axis=1)


Design = Dense | Sparse


def dummies(codes: Array, levels: int) -> Design:
    """The matrix with a 1 in each row's column. Codes are clamped to the range, as JAX does."""
    codes = codes.clip(0, levels - 1)
    if codes.ndim > 1:
        return Dummies(1.0 * (codes[:, None] == np.arange(levels)[:, None]), codes)
    from scipy.sparse import csr_array  # slow to import

    starts = np.arange(len(codes) + 1)
    return Sparse(csr_array((np.ones(len(codes)), codes, starts), (len(codes), levels)))
