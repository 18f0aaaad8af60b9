"""Derivatives from values alone, for the places where JAX has none."""

from collections.abc import Callable

import numpy as np

from mlefit._base import Array

MOST_PARAMETERS = 40  # the cost grows with the square
_LONGEST_LOG_STEP = 0.05
_WANTED_DROP = 1e-3  # a step of 0.03 standard errors balances rounding against truncation


def moves_for(values: Callable[[Array], Array], point: Array, basis: Array, logs: Array) -> Array:
    """A row for each column of `basis`, of a length that suits the function's own scale."""
    limit = _LONGEST_LOG_STEP / np.abs(basis * logs[:, None]).max(axis=0)
    steps = np.minimum(1e-3 * np.maximum(np.abs(point @ basis) / (basis**2).sum(axis=0), 1), limit)
    center = values(point[None])[0]
    for _ in range(12):
        moves = (basis * steps).T
        ahead, behind = values(np.concatenate([point + moves, point - moves])).reshape(2, -1)
        bend = np.abs(ahead + behind - 2 * center)
        factor = np.where(np.isfinite(bend), np.clip(np.sqrt(_WANTED_DROP / bend), 1e-3, 30), 0.03)
        factor = np.minimum(factor, limit / steps)
        if (np.abs(np.log(factor)) < 1).all():
            break
        steps = steps * factor
    return (basis * steps).T


def derivatives(
    values: Callable[[Array], Array], point: Array, logs: Array, basis: Array | None = None
) -> tuple[Array, ...]:
    """The gradient, and the Hessian times `basis` if there is one."""
    axes = np.eye(len(point))
    moves = moves_for(
        values, point, axes if basis is None or basis.shape != axes.shape else basis, logs
    )
    if not np.isfinite(moves).all() or not np.linalg.slogdet(moves)[0]:
        moves = moves_for(values, point, axes, logs)
    inverse = np.linalg.inv(moves)
    gradient = inverse @ slopes(values, point, moves)
    if basis is None:
        return (gradient,)
    return gradient, inverse @ _curvatures(values, point, moves) @ (inverse.T @ basis)


def slopes(values: Callable[[Array], Array], point: Array, moves: Array) -> Array:
    """The derivative of a scalar or vector function along each row of `moves`."""
    far, near = (values(point + h * moves) - values(point - h * moves) for h in (1, 0.5))
    return (8 * near - far) / 6


def _curvatures(values: Callable[[Array], Array], point: Array, moves: Array) -> Array:
    """Second derivatives along each pair of rows of `moves`, Richardson-extrapolated."""
    rows, columns = np.triu_indices(len(moves), 1)
    lines = np.concatenate([moves, moves[rows] + moves[columns]])
    center = values(point[None])[0]
    far, near = (
        (values(point + h * lines) + values(point - h * lines) - 2 * center) / h**2
        for h in (1, 0.5)
    )
    bends = (4 * near - far) / 3
    matrix = np.diag(bends[: len(moves)])
    mixed = (bends[len(moves) :] - bends[rows] - bends[columns]) / 2
    matrix[rows, columns] = matrix[columns, rows] = mixed
    return matrix
