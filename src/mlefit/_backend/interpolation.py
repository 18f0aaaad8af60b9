"""A costly smooth function of a few numbers, at many rows, from its values on a Chebyshev grid.

The grid grows until the series has died away to the accuracy of the integrals that make the
function costly. Where it does not, every row is evaluated.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.polynomial import chebyshev

from mlefit._base import Array

_TOLERANCE = 1e-9  # of the last two terms, relative to the least value if all have one sign
_FIRST_NODES, _MOST_NODES = 7, 200  # along one axis
_SAVING = 3  # the least number of rows to each point of the grid
_ROWS = 4096


def interpolated(
    function: Callable[[Sequence[Array]], Sequence[Array]], inputs: Sequence[Array]
) -> Sequence[Array]:
    """The flat results of a function whose inputs are each one number, or one for each row."""
    count = max(map(np.size, inputs), default=1)
    inputs = [x if np.size(x) == 1 or np.ptp(x) else x[:1] for x in inputs]
    axes = [k for k, x in enumerate(inputs) if np.size(x) > 1]
    ends = [(inputs[k].min(), inputs[k].max()) for k in axes]
    sizes = np.full(len(axes), _FIRST_NODES)
    while axes and math.prod(sizes) * _SAVING <= count and sizes.max() < _MOST_NODES:
        nodes = (np.interp(chebyshev.chebpts2(n), (-1, 1), own) for n, own in zip(sizes, ends))
        grid = dict(zip(axes, map(np.ravel, np.meshgrid(*nodes, indexing="ij"))))
        found = np.array(
            np.broadcast_arrays(
                grid[axes[0]], *function([grid.get(k, x) for k, x in enumerate(inputs)])
            )
        )[1:]
        if not np.isfinite(found).all():
            break
        signs = np.sign(found[:, :1]) * (found * found[:, :1] > 0).all(axis=1, keepdims=True)
        series = _series(np.where(signs, np.log(np.abs(found)), found).reshape(-1, *sizes))
        scales = np.where(signs[:, 0], 1.0, np.abs(found).max(axis=1))
        lasts = [
            np.abs(series.take([-2, -1], k + 1)).reshape(len(found), -1).max(axis=1)
            for k in range(len(axes))
        ]
        # A slope may be zero but for rounding, beside the function itself.
        unseen = np.abs(found).max(axis=1) <= _TOLERANCE * np.abs(found[0]).min()
        if not (rough := ((lasts > _TOLERANCE * scales) & ~unseen).any(axis=1)).any():
            places = [np.interp(inputs[k], own, (-1, 1)) for k, own in zip(axes, ends)]
            values = _summed(series, places)
            return [sign * np.exp(own) if sign else own for sign, own in zip(signs[:, 0], values)]
        sizes = np.where(rough, 2 * sizes - 1, sizes)
    return function(inputs)


def _series(values: Array) -> Array:
    """The coefficients along all axes but the first."""
    for size in values.shape[1:]:
        basis = chebyshev.chebvander(chebyshev.chebpts2(size), size - 1)
        values = np.tensordot(values, np.linalg.inv(basis), (1, 1))
    return values


def _summed(series: Array, places: Sequence[Array]) -> Array:
    results = np.empty((len(series), len(places[0])))
    for start in range(0, results.shape[1], _ROWS):
        at = slice(start, start + _ROWS)
        *bases, last = (
            chebyshev.chebvander(x[at], n - 1).T for x, n in zip(places, series.shape[1:])
        )
        total = series @ last
        for basis in reversed(bases):
            total = np.einsum("...kr,kr->...r", total, basis)
        results[:, at] = total
    return results
