"""What the profile of each pivot does on its two sides, and the kind of problem that this is."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mlefit._base import Array
from mlefit._climb.ascent import Peaks, ascend
from mlefit._likelihood.protocol import Likelihood
from mlefit._verdict.asymptotes import Trail, limits, slowing
from mlefit._verdict.solution import AT_BOUND, NO_MAXIMUM, NOT_IDENTIFIED, NOT_SMOOTH, Finding
from mlefit._verdict.walks import Side, Walker

_ARRIVING = 0.2  # of the move behind, which the move ahead is under if it has a finite end
_ITERATIONS = 50
_CLIMBING_BUDGET = 1e8  # pivots times the cube of the size, beyond which walks stay straight


class Survey:
    """The walks along every pivot, and what they mean."""

    def __init__(
        self, likelihood: Likelihood, peak: Peaks, held: Array, ran_off: Array, noise: float
    ) -> None:
        self.likelihood, self.layout, self.held = likelihood, likelihood.layout, held
        self.point, self.basis, self.pivots = (
            peak.points[0],
            peak.basis[0],
            np.flatnonzero(held & ~ran_off),
        )
        affordable = len(self.pivots) * likelihood.size**3 < _CLIMBING_BUDGET
        self.walker = Walker(likelihood, self.point, float(peak.value[0]), noise, 100 * affordable)
        self.natural = self.layout.natural(self.point)
        self.errors = np.linalg.norm(self.layout.push(self.point, self.basis), axis=1)

        # Each pivot moves by one, and the regular coordinates follow as the quadratic says.
        hessian = np.nan_to_num(
            likelihood.derivatives(self.point[None]).hessian[0], posinf=0, neginf=0
        )
        following = self.basis @ (self.basis.T @ hessian[:, self.pivots])
        self.directions = (np.eye(likelihood.size)[:, self.pivots] + following).T
        own = 1e4 / np.sqrt(np.abs(hessian.diagonal()[self.pivots]))
        size = np.abs(self.point[self.pivots])
        logarithmic = self.layout.logarithmic[self.pivots]
        reach = np.where(logarithmic, size + 50, np.maximum(np.minimum(own, 1e25), 4 * size))
        both = np.r_[self.directions, -self.directions]
        distances, falls = (
            self.walker.departures(both, np.tile(reach, 2)) if len(both) else ((), ())
        )
        walks = zip(both, 2 * self.pivots.tolist(), distances, falls)
        sides = [self.walker.walk(*walk) for walk in walks]
        self.sides = list(zip(sides[: len(self.pivots)], sides[len(self.pivots) :]))

    def rises(self) -> list[tuple[int, Array]]:
        """The pivots whose walks found higher points, with those points."""
        walks = zip(self.pivots.tolist(), self.sides)
        return [(k, side.higher) for k, pair in walks for side in pair if side.higher is not None]

    def units(self) -> Array:
        """A length for each coordinate over which the log-likelihood changes appreciably."""
        units = np.linalg.norm(self.basis, axis=1)
        for pivot, pair in zip(self.pivots, self.sides):
            distances = [side.distance for side in pair if not side.straight]
            units[pivot] = 10 * max(distances, default=0.0)
        return np.where(self.layout.logarithmic, np.minimum(units, 1), units)

    def inland(self) -> Array:
        """The point with bounded coordinates that ran off put back where their fall begins."""
        point = self.point.copy()
        for pivot, pair in zip(self.pivots, self.sides):
            if self.layout.logarithmic[pivot]:
                point[pivot] += pair[0].fades * pair[0].distance - pair[1].fades * pair[1].distance
        return point

    def findings(self, trails: Sequence[Trail]) -> list[Finding]:
        walks = zip(self.pivots.tolist(), self.directions, self.sides)
        found = [self._classify(*walk) for walk in walks]
        # Under separation a coefficient can be free to take either sign while the others grow.
        loose = [
            k
            for k, (finding, pair) in enumerate(zip(found, self.sides))
            if finding.kind in (NOT_IDENTIFIED, NOT_SMOOTH) and not all(s.straight for s in pair)
        ]
        running = bool(trails) or any(finding.kind == NO_MAXIMUM for finding in found)
        if loose and (running or (len(self.pivots) > 1 and self._escapes_from_origin())):
            for k in loose:
                found[k] = Finding(NO_MAXIMUM, found[k].entries)
        return found + [self._trail_end(trail) for trail in trails]

    def _escapes_from_origin(self) -> bool:
        ray = np.where(self.held & ~self.layout.logarithmic, self.point, 0)
        distances, falls = self.walker.departures(np.array([ray, -ray]), np.ones(2))
        outward_level = falls[0] == 0 or np.isinf(falls[0])
        return outward_level and self.walker.walk(-ray, None, distances[1], falls[1]).fades

    def _classify(self, pivot: int, direction: Array, pair: tuple[Side, Side]) -> Finding:
        for sign, (ahead, behind) in ((1, pair), (-1, pair[::-1])):
            if ahead.falls or not behind.falls:
                continue
            # A curved crest that falls steadily behind is still rising, though rounding hides it.
            curved = behind.level is None and not ahead.straight and ahead.level is not None
            back = -sign * direction * behind.distance
            if behind.fades or (curved and self.walker.falls_steadily(back, pivot)):
                return self._asymptote(pivot, sign * direction, behind.distance)
        levels = [side.level for side in pair if side.level is not None]
        if not levels:
            return self._kink(pivot, direction, pair)
        alternatives = tuple(self.layout.natural(level) for level in levels)
        moved = np.any([self._moved(other) for other in alternatives], axis=0)
        return Finding(NOT_IDENTIFIED, self._entries(pivot, moved), alternatives=alternatives)

    def _following(self, points: Array) -> Array:
        """The points once the regular coordinates have adapted to the pivots."""
        held = np.tile(self.held, (len(points), 1))
        return ascend(self.likelihood, points, None, held, max_iterations=_ITERATIONS).points

    def _moved(self, natural: Array, errors: float = 1e-2) -> Array:
        change = np.abs(natural - self.natural)
        return ~(change <= errors * self.errors + 1e-9 * np.abs(self.natural))

    def _asymptote(self, pivot: int, direction: Array, distance: float) -> Finding:
        ends = self.point + np.outer([distance, -distance], direction)
        pace = self.layout.natural(ends[0]) - self.natural
        if self.layout.logarithmic[pivot] and self.walker.max_iterations:
            # What follows a parameter to its bound does so on a curve, and comes to rest with it.
            ends = self._following(ends)
        onward, back = self.layout.natural(ends)
        # Next to a bound other than zero an entry has no digits left to move by.
        gap = np.minimum(
            self.natural - self.layout.entries.low, self.layout.entries.high - self.natural
        )
        pinned = (gap < 1e-6 * np.abs(back - self.natural)) & np.isfinite(gap)
        ahead, behind = onward - self.natural, self.natural - back
        arriving = np.abs(ahead) <= _ARRIVING * np.abs(behind)
        return self._running_off(pivot, pace, arriving, pinned)

    def _trail_end(self, trail: Trail) -> Finding:
        pace, earlier = trail.paces(self.layout)
        return self._running_off(trail.pivot, pace, slowing(pace, earlier), np.False_)

    def _running_off(self, pivot: int, pace: Array, arriving: Array, pinned: Any) -> Finding:
        """At a bound if all the entries that move are `arriving` at finite values."""
        moved = self._moved(self.natural + pace)
        entries, ends = (
            self._entries(pivot, moved | pinned),
            limits(self.layout, self.natural, pace, arriving),
        )
        known = tuple((k, float(ends[k])) for k in entries if not np.isnan(ends[k]))
        return Finding(AT_BOUND if (arriving | ~moved).all() else NO_MAXIMUM, entries, limits=known)

    def _kink(self, pivot: int, direction: Array, pair: tuple[Side, Side]) -> Finding:
        """Entries that follow the pivot to any degree share its unknown uncertainty."""
        both = np.array([direction, -direction])
        limit = 1e4 * max(side.distance for side in pair)
        distances, falls = self.walker.departures(both, np.full(2, limit), change=0.5)
        ends = (self.point + 0.99 * distances[:, None] * both)[np.isfinite(falls) & (falls > 0)]
        shift = np.zeros_like(self.natural)
        if len(ends):
            shifts = self.layout.natural(self._following(ends)) - self.natural
            shift = shifts[0] if len(ends) == 1 else (shifts[0] - shifts[1]) / 2
        moved = self._moved(self.natural + shift, errors=0.25)
        return Finding(NOT_SMOOTH, self._entries(pivot, moved))

    def _entries(self, pivot: int, moved: Array) -> tuple[int, ...]:
        """The entries that moved, with the pivot's own if none of its parameter's did."""
        entries = set(np.flatnonzero(moved & np.isnan(self.layout.fixed)).tolist())
        own = self.layout.entries_of(pivot, self.point)
        if self.layout.owners[pivot] >= 0 or not entries.intersection(own):
            entries.update(own)
        return tuple(sorted(entries))
