"""Least squares that is good enough for a start, and costs far less than the fit."""

import importlib
from typing import TYPE_CHECKING

import numpy as np

from mlefit._base import Array
from mlefit._data.sparse import WIDE, Matrix, is_sparse, rows_of_entries

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_MOST_ROWS = 20_000
_ROWS_PER_COLUMN = 50  # in a sample, so that a wide matrix is still well determined
_RIDGE = 1e-12  # beside a unit diagonal; it keeps collinear columns solvable
_SPARSE_STEPS = 200


def least_squares(matrix: Matrix, target: Array, weights: Array | None) -> Array:
    """Weighted coefficients, from a sample of the rows of a long dense matrix."""
    root = np.ones(len(target)) if weights is None else np.sqrt(weights)
    if is_sparse(matrix):
        return _iterated(matrix, target, root)
    width = matrix.shape[1]
    rows = slice(None, None, 1 + len(target) // max(_MOST_ROWS, _ROWS_PER_COLUMN * width))
    scaled, target = matrix[rows] * root[rows, None], target[rows] * root[rows]
    sizes = np.maximum(scaled.max(axis=0), -scaled.min(axis=0))
    sizes[sizes == 0] = 1
    scaled /= sizes
    if width < WIDE:  # the slower way keeps twice the digits, which powers of a year need
        return np.linalg.lstsq(scaled, target)[0] / sizes
    products = scaled.T @ scaled
    products[np.diag_indices(width)] += _RIDGE * np.maximum(products.diagonal(), 1)
    return np.linalg.solve(products, target @ scaled) / sizes


def _iterated(matrix: "csr_array", target: Array, root: Array) -> Array:
    scaled = matrix.copy()
    scaled.data *= root[rows_of_entries(scaled)]
    sizes = np.sqrt(np.bincount(scaled.indices, scaled.data**2, scaled.shape[1]))
    sizes[sizes == 0] = 1
    scaled.data /= sizes[scaled.indices]
    solve = importlib.import_module("scipy.sparse.linalg").lsqr
    return solve(scaled, target * root, atol=1e-8, btol=1e-8, iter_lim=_SPARSE_STEPS)[0] / sizes
