"""The mass that a fitted density gives to each range in which its response might lie.

A hand-written density need not say where its support ends, and may be anything beyond it. So
it is integrated between all the likely ends: zero, one, the data's extremes, and the values of
the parameters and of the row's other columns.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np

from mlefit._backend.quadrature.adaptive import integrate
from mlefit._base import Array
from mlefit._inference.comparison.curves import SAME_MASS, Curves

SPARE_COUNTS = 8  # beyond the data's extremes, each of which may end the support
Atom = float | str  # a value of the response that has a probability, or the column that holds it

_ROUGHEST = 1e-3  # relative error of an integral that still says something
_MOST_PARAMETERS = 8
_MOST_PEAKS = 12
_REACHES = np.array([3.0, 100.0])  # in ranges of the data; far out, formulas overflow or cancel


@dataclass(frozen=True, eq=False)
class Masses:
    """One row's mass in the pieces between `cuts`."""

    curves: Curves
    discrete: bool
    ends: Array  # those that all rows share, the row's response, and its other columns
    heights: Array  # the density at each of them, and then at zero
    cuts: Array
    mass: Array
    error: Array

    @property
    def _shared(self) -> int:
        return len(self.ends) - len(self.curves.others) - 1

    @property
    def observed(self) -> float:
        return float(self.ends[self._shared])

    def between(self, low: float, high: float) -> float:
        """The mass between two of the ends, or NaN if it could not be found."""
        inside = self._pieces(np.array(low), np.array(high))
        mass = self.mass[inside].sum()
        return float(mass) if self.error[inside].sum() <= _ROUGHEST * max(mass, 1) else np.nan

    def _pieces(self, low: Array, high: Array) -> Array:
        margin = 0.5 * self.discrete
        starts, stops = self.cuts[:-1], self.cuts[1:]
        return (starts >= low[..., None] - margin) & (stops <= high[..., None] + margin)

    def completion(self, with_atoms: bool) -> set[Atom] | None:
        """The atoms with which some range has a mass of one, or None if none has.

        An atom is a value whose density is a probability: zero, in a hurdle model, or an end of
        the range, where a response is censored.
        """
        is_shared = np.arange(len(self.ends)) < self._shared
        usable = np.arange(len(self.ends)) != self._shared
        usable &= ~self._mimics_an_atom()
        least = np.where(is_shared, self.curves.least, self.observed)
        most = np.where(is_shared, self.curves.most, self.observed)
        lows = np.flatnonzero(usable & (self.ends <= least))
        highs = np.flatnonzero(usable & (self.ends >= most))
        inside = self._pieces(self.ends[lows, None], self.ends[None, highs])
        mass, error = (np.where(inside, part, 0).sum(axis=2) for part in (self.mass, self.error))
        allowed = SAME_MASS + np.minimum(error, _ROUGHEST)
        choices = sorted(product((False, True), repeat=3), key=sum)
        for at_zero, at_low, at_high in choices if with_atoms else choices[:1]:
            total = mass + (self.heights[-1] if at_zero else 0)
            total = total + (self.heights[lows, None] if at_low else 0)
            total = total + (self.heights[None, highs] if at_high else 0)
            for low, high in np.argwhere((np.abs(total - 1) < allowed) & (mass > 0))[:1]:
                atoms = (0.0, self._atom(lows[low]), self._atom(highs[high]))
                return {atom for atom, used in zip(atoms, (at_zero, at_low, at_high)) if used}
        return None

    def _mimics_an_atom(self) -> Array:
        """Ends one unit beyond a censoring limit, past which the formula keeps its probability.

        That stretch has the atom's mass, as if it were a density.
        """
        mimics, heights = np.zeros(len(self.ends), dtype=bool), self.heights[:-1]
        for limit, step in (
            () if self.discrete else ((self.curves.least, -1), (self.curves.most, 1))
        ):
            mimics |= (self.ends == limit + step) & (heights == heights[self.ends == limit][0])
        return mimics

    def _atom(self, end: int) -> Atom:
        own = end - self._shared - 1
        return self.curves.others[own] if own >= 0 else float(self.ends[end])


def masses_of(curves: Curves, point: Array, discrete: bool) -> list[Masses]:
    """For each row, the sums or the integrals between all its likely ends."""
    entries = curves.likelihood.layout.natural(point)[:_MOST_PARAMETERS]
    reaches = _REACHES * (curves.most - curves.least)
    shared = np.r_[-np.inf, -np.pi, -1, 0, 1, np.pi, 2 * np.pi, np.inf, entries]
    shared = np.r_[shared, curves.least - reaches, curves.most + reaches]
    if discrete:
        spare = np.arange(1, SPARE_COUNTS + 1)
        shared = np.rint(np.r_[shared, curves.least - spare, curves.most + spare])
    shared = np.r_[
        curves.least, curves.most, shared[(shared < curves.least) | (shared > curves.most)]
    ]
    own = np.column_stack([curves.table.columns[name] for name in (curves.column, *curves.others)])
    own = np.rint(own) if discrete else own
    ends = np.c_[np.tile(np.unique(shared), (len(own), 1)), own]
    # A count is a piece by itself, so that a range can start or stop at it.
    cuts = np.sort(np.c_[ends - 0.5, ends + 0.5] if discrete else ends, axis=1)
    row, place = np.nonzero(cuts[:, 1:] > cuts[:, :-1])
    hints = np.c_[_peaks(curves, point), np.tile(entries, (len(own), 1))]
    found = integrate(
        lambda values, pieces: curves(point, values, row[pieces]),
        cuts[row, place],
        cuts[row, place + 1],
        hints[row],
        discrete=discrete,
        tolerance=SAME_MASS / 100,
        negligible=SAME_MASS**2,
        thorough=True,
    )
    mass, error = np.zeros((2, len(own), cuts.shape[1] - 1))
    mass[row, place] = np.exp(found.log_value)
    error[row, place] = np.nan_to_num(mass[row, place] * found.error, posinf=0)
    heights = np.nan_to_num(
        np.exp(curves.at(point, np.c_[ends, np.zeros(len(ends))])), posinf=np.inf
    )
    return [Masses(curves, discrete, *parts) for parts in zip(ends, heights, cuts, mass, error)]


def _peaks(curves: Curves, point: Array) -> Array:
    """The data values at each row's highest local maxima, which may be too narrow to find."""
    logs = np.pad(curves.at(point, curves.sample), ((0, 0), (1, 1)), constant_values=-np.inf)
    peaked = (logs[:, 1:-1] > logs[:, :-2]) & (logs[:, 1:-1] >= logs[:, 2:])
    order = np.argsort(np.where(peaked, -logs[:, 1:-1], np.inf), axis=1)[:, :_MOST_PEAKS]
    return np.where(np.take_along_axis(peaked, order, 1), curves.sample[order], np.nan)
