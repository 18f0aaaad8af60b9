"""Find a rising function's root in every row at once."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from mlefit._base import Array

Gap = Callable[..., Sequence[Array]]

_MAGNITUDE = np.int64(2**63 - 1)
_CLOSE = 2.0**-46  # of a root, which the rounding in a CDF blurs as much
_NO_JUMP = 1e-9  # in the gap, across a bracket that is close
_PILOTS, _ROWS_AT_ONCE = 128, 2048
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
    if not any(varies):
        return _search(gap, discrete, np.full(1, np.nan), *first)[0]
    shape = np.broadcast_shapes(*map(np.shape, operands))
    flat = [
        np.broadcast_to(whole, shape).ravel() if varied else one
        for whole, varied, one in zip(operands, varies, first)
    ]
    starts = np.full(np.prod(shape), np.nan)
    if len(starts) > 4 * _PILOTS:
        # The rows often differ in one respect only, and then a few of them place all the rest.
        place = 1.0 * flat[max(k for k, varied in enumerate(varies) if varied)]
        pilots = np.argsort(place)[np.linspace(0, len(place) - 1, _PILOTS).astype(int)]
        found = _search(gap, discrete, starts[pilots], *_rows_of(flat, pilots))
        starts = np.interp(place, place[pilots], found)
    return _search(gap, discrete, np.rint(starts) if discrete else starts, *flat).reshape(shape)


def _rows_of(operands: Sequence[Array], rows: Array | slice) -> tuple[Array, ...]:
    return tuple(x[rows] if x.ndim else x for x in operands)


def _search(gap: Gap, discrete: bool, at: Array, low: Array, high: Array, *given: Array) -> Array:
    """The secant method within a bracket. A row leaves as soon as it has its root."""
    roots = np.full(len(at), np.nan)
    rows: Array = np.arange(len(at))
    low, high = np.full(len(at), low), np.full(len(at), high)
    if discrete:
        low, high = np.floor(low) - 1, np.floor(high)
    last = last_gap = np.full(len(at), np.nan)
    below, above = np.full(len(at), -np.inf), np.full(len(at), np.inf)  # the gap at the ends
    for step in itertools.count():
        if len(lost := np.flatnonzero(~((low < at) & (at < high)))):
            middle = _middle(low[lost], high[lost])
            at[lost] = np.maximum(np.floor(middle), low[lost] + 1) if discrete else middle
        found = np.empty(len(at))
        for start in range(0, len(at), _ROWS_AT_ONCE):
            some = slice(start, start + _ROWS_AT_ONCE)
            found[some] = np.ravel(gap(at[some], *_rows_of(given, some))[0])
        # A hand-written CDF is often NaN below zero, outside its support.
        reached = (found >= 0) | (np.isnan(found) & (at > 0))
        low, below = np.where(reached, low, at), np.where(reached, below, found)
        high, above = np.where(reached, at, high), np.where(reached, found, above)

        least = 1.0 if discrete else np.abs(at) * (_CLOSE / 2)
        move = np.abs(found * (at - last) / (found - last_gap)) if step else np.abs(at) / 1e5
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
            given = _rows_of(given, keep)
    return roots + 0.0
