"""The delta method, and the quantities that it must leave without an error."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Protocol

import numpy as np

from mlefit._base import Array, row_lengths
from mlefit._likelihood.layout import Layout
from mlefit._model.constraints import free_slope, from_free, to_free
from mlefit._result.predictors import natural_slopes
from mlefit._result.record import Record
from mlefit._result.verdict import FEW_CLUSTERS
from mlefit._verdict.solution import AT_BOUND, NOT_IDENTIFIED

_PROBE = 3  # standard errors out, to tell a constant from a step or a levelled function


class Linearized(Protocol):
    """Quantities near the estimates, with the errors that their slopes alone would give."""

    values: Array

    @property
    def errors(self) -> Array: ...

    def at(self, point: Array) -> Array:
        """Their values at another point."""

    def at_each(self, points: Array, codes: Array) -> Array:
        """The same with each at the point that its code picks."""

    def along(self, moves: Array) -> Array:
        """Their slopes along each column of `moves`."""

    def moved(self, distances: Array) -> Array:
        """Their values some standard errors along each one's own steepest direction."""


class Jacobian:
    """`Linearized` by a matrix of slopes. `at` takes one point, or one for each quantity."""

    def __init__(
        self, delta: "Delta", at: Callable[[Array], Array], values: Array, slopes: Array
    ) -> None:
        self._delta, self._at, self.values, self.slopes = delta, at, values, slopes
        self.root = slopes @ delta.root
        self.errors = row_lengths(self.root)

    def at(self, point: Array) -> Array:
        return self._at(point)

    def at_each(self, points: Array, codes: Array) -> Array:
        return self._at(points[codes])

    def along(self, moves: Array) -> Array:
        return self.slopes @ moves

    def moved(self, distances: Array) -> Array:
        steps = np.nan_to_num(self.root * (distances / self.errors)[:, None])
        return self._at(self._delta.stepped(steps))


class Delta:
    """For functions of a fit's natural entries, which are all that a stored fit has."""

    def __init__(self, fit: Record) -> None:
        self.fit, self.point, self.root = fit, fit._values, fit._root
        self._alternatives = fit._alternatives
        # What the data do determine of an unidentified entry is judged quantity by quantity.
        kinds = {problem.kind for problem in fit.problems} - {NOT_IDENTIFIED, FEW_CLUSTERS}
        self._tainted, self._grave = fit._involved_in(*kinds), fit._involved_in(*kinds - {AT_BOUND})
        ordinary = from_free(np.full(len(self.point), 0.1), fit._entries.low, fit._entries.high)
        self._ordinary = np.where(self._tainted, ordinary, self.point)

    def stepped(self, steps: Array) -> Array:
        """The points at these multiples of the root's columns, on the scale of logs and logits."""
        source, entries = self.fit._source, self.fit._entries
        if source and source.likelihood.layout.coupled:
            return source.likelihood.layout.natural(source.solution.point + steps @ source.root.T)
        free, moves = to_free(self.point, entries.low, entries.high), steps @ self.root.T
        free = free + moves / free_slope(free, entries.low, entries.high)
        return np.where(moves == 0, self.point, from_free(free, entries.low, entries.high))

    def errors(
        self, quantities: Linearized, hold_bounds: bool = True
    ) -> tuple[Array, Array | None]:
        """The standard errors, NaN where the fit leaves none or a zero would be false.

        With them come the gradients in the entries, if the degrees of freedom need those.
        With `hold_bounds`, entries at a bound count as fixed where others are involved too.
        """
        values, errors = quantities.values, quantities.errors
        void, gradients = np.zeros(len(values), dtype=bool), None
        if self._tainted.any():
            touches = quantities.along(self._tainted_moves) != 0
            void |= touches[:, self._grave[self._tainted]].any(axis=1)
            void |= touches.any(axis=1) & ~((errors > 0) & hold_bounds)
        for other in self._alternatives:  # which fit equally well
            void |= ~(np.abs(quantities.at(other) - values) <= 1e-2 * errors)
        for probe in self._probes():
            if not (flat := (errors == 0) & ~void).any():
                break
            void |= flat & ~np.isclose(quantities.at(probe), values, rtol=1e-12, atol=0)
        if self.fit._freedom:
            gradients = np.nan_to_num(quantities.along(self._entry_moves), posinf=0, neginf=0)
            void |= self.fit._freedom.unsupported(gradients)
        return np.where(void, np.nan, errors), gradients

    def _probes(self) -> Iterator[Array]:
        yield self._ordinary
        for move in self.root.T:
            yield from (self.point + _PROBE * move, self.point - _PROBE * move)

    @cached_property
    def _tainted_moves(self) -> Array:
        return 1.0 * (np.arange(len(self.point))[:, None] == np.flatnonzero(self._tainted))

    @cached_property
    def _entry_moves(self) -> Array:
        """The moves that change one entry each."""
        return np.eye(len(self.point))


class FreeDelta(Delta):
    """For functions of the free coordinates."""

    def __init__(self, fit: Record) -> None:
        super().__init__(fit)
        likelihood, solution, self.root = fit._live("Prediction")
        self.point, self._layout = solution.point, likelihood.layout
        self._alternatives = np.array([self._layout.free(other) for other in self._alternatives])
        self._ordinary = np.where(solution.basis.any(axis=1), self.point, 0.1)
        if self._tainted.any():
            moves = self._layout.push(self.point, np.eye(likelihood.size))
            self._grave = (moves[self._grave] != 0).any(axis=0)
            self._tainted = (moves[self._tainted] != 0).any(axis=0)

    def stepped(self, steps: Array) -> Array:
        return self.point + steps @ self.root.T

    @cached_property
    def _entry_moves(self) -> Array:
        return entry_moves(self._layout, self.point)


def entry_moves(layout: Layout, point: Array) -> Array:
    """The matrix that turns a move in the entries into one in the free coordinates."""
    own, moves = layout.owners >= 0, np.zeros((layout.size, len(layout.fixed)))
    slopes = natural_slopes(layout, point)[own]
    moves[own, layout.owners[own]] = 1 / np.where(slopes == 0, np.inf, slopes)  # as at a bound
    if layout.coupled:
        pushed = layout.push(point, np.eye(layout.size)[:, ~own])
        scale = np.where(pushed.any(axis=1), row_lengths(pushed), np.inf)
        moves[~own] = np.linalg.pinv(pushed / scale[:, None]) / scale
    return moves
