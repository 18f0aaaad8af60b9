"""Find a rising function's root in every row at once."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from mlefit._base import Array

Gap = Callable[..., Sequence[Array]]

_MAGNITUDE = np.int64(2**63 - 1)
_CLOSE = 2.0**-46  # of a root, which the rounding in a CDF blurs as much
_NO_JUMP = 1e-9  # in the gap, across a bracket that is close
_SECANT_STEPS = 10  # after which every other step halves the bracket


def _flipped(bits: Array) -> Array:
    """Map the bits of floats to integers in the same order, and back."""
    return bits ^ (bits >> 63 & _MAGNITUDE)


def _middle(low: Array, high: Array) -> Array:
    """Halving the count of floats between the ends, not their distance, suits any scale."""
    below, above = _flipped(low.view(np.int64)), _flipped(high.view(np.int64))
    return _flipped((below >> 1) + (above >> 1) + ((below | above) & 1)).view(float)


def least_root(gap: Gap, discrete: bool, *operands: Array) -> Array:
    """What `special._inversion` finds by bisection. The operands are its ends, then the gap's."""
    varies = [np.size(x) > 1 and not (x == x.flat[0]).all() for x in operands]
    first = [np.ravel(x)[0] for x in operands]
    start = _search(gap, discrete, np.full(1, np.nan), *first)[0]
    if not any(varies):
        return start
    shape = np.broadcast_shapes(*map(np.shape, operands))
    flat = [
        np.broadcast_to(x, shape).ravel() if v else c for x, v, c in zip(operands, varies, first)
    ]
    return _search(gap, discrete, np.full(np.prod(shape), start), *flat).reshape(shape)


def _search(gap: Gap, discrete: bool, at: Array, low: Array, high: Array, *given: Array) -> Array:
    """The secant method within a bracket. A row leaves as soon as it has its root."""
    roots, rows = np.full(len(at), np.nan), np.arange(len(at))
    low, high = np.full(len(at), low), np.full(len(at), high)
    if discrete:
        low, high = np.floor(low) - 1, np.floor(high)
    last = last_gap = np.full(len(at), np.nan)
    below, above = np.full(len(at), -np.inf), np.full(len(at), np.inf)  # the gap at the ends
    for step in itertools.count():
        if len(lost := np.flatnonzero(~((low < at) & (at < high)))):
            middle = _middle(low[lost], high[lost])
            at[lost] = np.maximum(np.floor(middle), low[lost] + 1) if discrete else middle
        found = np.broadcast_to(np.ravel(gap(at, *given)[0]), at.shape)
        # A hand-written CDF is often NaN below zero, outside its support.
        reached = (found >= 0) | (np.isnan(found) & (at > 0))
        low, below = np.where(reached, low, at), np.where(reached, below, found)
        high, above = np.where(reached, at, high), np.where(reached, found, above)

        least = 1.0 if discrete else np.abs(at) * (_CLOSE / 2)
        move = np.abs(found * (at - last) / (found - last_gap)) if step else np.abs(at) / 1000
        move = np.maximum(np.rint(move) if discrete else move, least)
        last, last_gap, at = at, found, np.where(reached, at - move, at + move)
        if step > _SECANT_STEPS and step % 2:
            at[:] = np.nan

        done = ~(np.nextafter(low, np.inf) < high)
        if discrete:
            done |= high - low <= 1
        else:
            done |= (high - low <= 2 * least) & (above - below < _NO_JUMP)
        if done.any():
            roots[rows[done]] = np.where(np.isnan(above), np.nan, high)[done]
            if done.all():
                break
            keep = np.flatnonzero(~done)
            state = rows, at, last, last_gap, low, high, below, above
            rows, at, last, last_gap, low, high, below, above = (x[keep] for x in state)
            given = tuple(x[keep] if x.ndim else x for x in given)
    return roots + 0.0
