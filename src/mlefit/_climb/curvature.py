"""Split symmetric matrices into directions that do not interact, free of units."""

import contextlib

import numpy as np

from mlefit._base import Array

ILL_CONDITIONED = 1e-7  # below this eigenvalue, the plain Hessian's inverse loses too many digits

_WIDE = 48  # from here, a Cholesky factor is much quicker than eigenvectors
_SMALLEST_SCALE = 1e-140
_INVERTED_WHOLE = 64


def spectrum(
    matrix: Array, apart: Array | None = None, orthogonal: bool = False
) -> tuple[Array, Array, Array]:
    """The scale that gives matrices a unit diagonal, and then their curvatures and directions.

    These are eigenvalues, rising, and eigenvectors. Unless they must be `orthogonal`, wide and
    clearly definite matrices get other unit vectors that are conjugate. Coordinates marked
    `apart`, which must have no cross terms, come last and cannot mix with the others.
    """
    scale = np.sqrt(np.abs(matrix.diagonal(axis1=1, axis2=2)))
    scale[scale < _SMALLEST_SCALE] = 1.0
    scaled = matrix / scale[:, :, None]
    scaled /= scale[:, None, :]
    if not max(scaled.max(initial=0), -scaled.min(initial=0)) < 2:
        # Far from a maximum a diagonal can vanish beside the rest of its row.
        sizes = np.abs(scaled).max(axis=2)
        tame = (sizes < 2).all(axis=1, keepdims=True)
        excess = np.sqrt(np.where(tame, 1, sizes.clip(1, 1e300)))
        scale *= excess
        scaled = np.nan_to_num(scaled / excess[:, :, None] / excess[:, None], posinf=1, neginf=-1)
    size = matrix.shape[1]
    if apart is not None:
        scaled *= np.where(apart, 4 * size, 1)[:, :, None]
    if size == 2 and len(matrix) > 32:
        return scale, *_rotated(scaled)
    if size >= _WIDE and not orthogonal:
        with contextlib.suppress(np.linalg.LinAlgError):
            return scale, *_conjugate(scaled, ordered=apart is not None)
    return scale, *np.linalg.eigh(scaled)


def _rotated(matrix: Array) -> tuple[Array, Array]:
    """`eigh` of many 2 x 2 matrices, without a call to LAPACK for each."""
    a, b, c = matrix[:, 0, 0], matrix[:, 1, 0], matrix[:, 1, 1]
    middle, half = (a + c) / 2, (a - c) / 2
    radius = np.sqrt(half * half + b * b)
    near, far = np.maximum(radius + np.abs(half), 1e-150), b
    length = np.sqrt(near * near + far * far)
    cosine, sine = np.where(half < 0, far, near) / length, np.where(half < 0, near, far) / length
    vectors = np.stack([-sine, cosine, cosine, sine], axis=1).reshape(-1, 2, 2)
    return np.stack([middle - radius, middle + radius], axis=1), vectors


def _conjugate(matrix: Array, ordered: bool) -> tuple[Array, Array]:
    rows = np.linalg.cholesky(matrix)
    _invert_triangle(rows)
    strength = 1 / np.vecdot(rows, rows)
    # The least eigenvalue is at least the reciprocal of the inverse's trace.
    if not ((1 / strength).sum(axis=1) < 1 / ILL_CONDITIONED).all():
        raise np.linalg.LinAlgError
    rows *= np.sqrt(strength)[:, :, None]
    if ordered:
        order = strength.argsort(axis=1)
        strength, rows = np.sort(strength, axis=1), np.take_along_axis(rows, order[:, :, None], 1)
    return strength, rows.mT


def _invert_triangle(lower: Array) -> None:
    """In place, by halves. NumPy has no such routine, and SciPy's threads would fight with its."""
    half = lower.shape[1] // 2
    if 2 * half <= _INVERTED_WHOLE:
        lower[:] = np.tril(np.linalg.inv(lower))
        return
    first, second, cross = lower[:, :half, :half], lower[:, half:, half:], lower[:, half:, :half]
    _invert_triangle(first)
    _invert_triangle(second)
    np.negative(second @ (cross @ first), out=cross)
