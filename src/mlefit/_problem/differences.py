"""Derivatives from values alone, for the places where JAX has none."""

from collections.abc import Callable

import numpy as np

from mlefit._base import Array

MOST_PARAMETERS = 40  # the cost grows with the square
_WANTED_DROP = 1e-3  # a step of 0.03 standard errors balances rounding against truncation


def steps_for(
    values: Callable[[Array], Array], point: Array, basis: Array, longest: Array
) -> Array:
    """A step length along each column of `basis` that suits the function's own scale."""
    limit = 1 / np.abs(basis / longest[:, None]).max(axis=0)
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
    return steps


def slopes(values: Callable[[Array], Array], point: Array, moves: Array) -> Array:
    """The derivative of a scalar or vector function along each row of `moves`."""
    far, near = (values(point + h * moves) - values(point - h * moves) for h in (1, 0.5))
    return (8 * near - far) / 6


def curvatures(values: Callable[[Array], Array], point: Array, moves: Array) -> Array:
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
