"""Say why a point is not a regular maximum, or find a better one while trying.

The coordinates are split into a regular set and the pivots that must be held to make it so.
What the profile of each pivot does on its two sides then decides the kind of problem.
"""

import numpy as np

from mlefit._base import Array
from mlefit._problem.problem import Problem
from mlefit._solve import probes
from mlefit._solve.ascent import Peaks, ascend
from mlefit._solve.objective import polish
from mlefit._solve.solution import (
    AT_BOUND,
    NO_MAXIMUM,
    NOT_CONVERGED,
    NOT_IDENTIFIED,
    NOT_SMOOTH,
    Finding,
    Solution,
)
from mlefit._solve.spikes import find_spike
from mlefit._solve.walks import Side, Walker

_ONE_SET = np.zeros(1, dtype=int)
_ROUNDS = 8
_CLIMBING_BUDGET = 1e8  # pivots times the cube of the size, beyond which walks stay straight


def diagnose(problem: Problem, point: Array) -> Solution:
    """The verdict on the end of a climb, which may move on to higher ground first."""
    polished = False
    for attempt in range(_ROUNDS):
        if spike := find_spike(problem, point):
            return spike
        peak, held, noise = _regular_part(problem, point)
        point, value = peak.points[0], float(peak.value[0])
        if spike := find_spike(problem, point):
            return spike
        settled = probes.converged(peak, noise)[0]
        if not held.any():
            if settled:
                return Solution(point, value, peak.basis[0])
            break
        survey = _Survey(problem, peak, held, float(noise[0]))
        higher = [side.higher for pair in survey.sides for side in pair if side.higher is not None]
        findings = [] if higher else survey.findings()
        rough = any(finding.kind == NOT_SMOOTH for finding in findings)
        if not higher and (polished or not rough):
            if settled:
                guides = survey.units(), survey.inland()
                return Solution(point, value, peak.basis[0], _merged(findings), noise[0], *guides)
            break
        if higher:
            point = max(higher, key=lambda at: problem.values(at[None])[0])
            point = ascend(problem, point[None]).points[0]
        if rough or attempt:
            point, polished = polish(problem, point, survey.units(), survey.pivots), True
    return unconverged(problem, point)


def unconverged(problem: Problem, point: Array) -> Solution:
    """A point at which no entry has a standard error."""
    free = tuple(np.flatnonzero(np.isnan(problem.layout.fixed)).tolist())
    value = float(problem.values(point[None])[0])
    return Solution(point, value, np.zeros((problem.size,) * 2), (Finding(NOT_CONVERGED, free),))


def _regular_part(problem: Problem, point: Array) -> tuple[Peaks, Array, Array]:
    """Hold pivots until the maximum over the remaining coordinates is regular."""
    value, gradient, hessian = problem.derivatives(point[None])
    noise = probes.rounding(problem, point[None], _ONE_SET, value)
    bend = -hessian.diagonal(axis1=1, axis2=2)
    curved = (bend > 0) & np.isfinite(bend + gradient)
    scale = np.sqrt(np.where(curved, bend, 1))
    axes = Peaks(
        point[None], value, gradient, np.diag(1 / scale[0])[None], gradient / scale,
        curved * 1.0, scale, _ONE_SET,
    )  # fmt: skip
    held = ~probes.sound_directions(problem, axes, _ONE_SET, noise)[0]
    while True:
        peak = ascend(problem, point[None], held=held[None], max_iterations=1000)
        point = peak.points[0]
        noise = probes.rounding(problem, peak.points, _ONE_SET, peak.value)
        failing = np.flatnonzero(~probes.sound_directions(problem, peak, _ONE_SET, noise)[0])
        if not len(failing):
            return peak, held, noise
        strength = np.abs(peak.strength[0, failing])
        failing = failing[(strength < 1e-9) | (strength == strength.min())]
        directions = np.nan_to_num(peak.scale[0, :, None] * peak.basis[0][:, failing])
        held[_most_involved(directions)] = True


def _most_involved(directions: Array) -> list[int]:
    """One coordinate per direction, by elimination with the largest pivot."""
    directions = directions / np.abs(directions).max(axis=0)
    chosen: list[int] = []
    for _ in range(directions.shape[1]):
        row, column = np.unravel_index(np.abs(directions).argmax(), directions.shape)
        if chosen and not abs(directions[row, column]) > 1e-3:
            break
        chosen.append(int(row))
        ratios = directions[row] / directions[row, column]
        directions = directions - np.outer(directions[:, column], ratios)
    return chosen


class _Survey:
    """The walks along every pivot, and what they mean."""

    def __init__(self, problem: Problem, peak: Peaks, held: Array, noise: float) -> None:
        self.problem, self.layout, self.held = problem, problem.layout, held
        self.point, self.basis, self.pivots = peak.points[0], peak.basis[0], np.flatnonzero(held)
        affordable = len(self.pivots) * problem.size**3 < _CLIMBING_BUDGET
        self.walker = Walker(problem, self.point, float(peak.value[0]), noise, 100 * affordable)
        self.natural = self.layout.natural(self.point)
        self.errors = np.linalg.norm(self.layout.push(self.point, self.basis), axis=1)

        # Each pivot moves by one, and the regular coordinates follow as the quadratic says.
        hessian = np.nan_to_num(
            problem.derivatives(self.point[None]).hessian[0], posinf=0, neginf=0
        )
        following = self.basis @ (self.basis.T @ hessian[:, self.pivots])
        self.directions = (np.eye(problem.size)[:, self.pivots] + following).T
        own = 1e4 / np.sqrt(np.abs(hessian.diagonal()[self.pivots]))
        size = np.abs(self.point[self.pivots])
        logarithmic = self.layout.logarithmic[self.pivots]
        limits = np.where(logarithmic, size + 50, np.maximum(np.minimum(own, 1e25), 4 * size))
        both = np.r_[self.directions, -self.directions]
        distances, falls = self.walker.departures(both, np.tile(limits, 2))
        walks = zip(both, 2 * self.pivots.tolist(), distances, falls)
        sides = [self.walker.walk(*walk) for walk in walks]
        self.sides = list(zip(sides[: len(self.pivots)], sides[len(self.pivots) :]))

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

    def findings(self) -> list[Finding]:
        walks = zip(self.pivots.tolist(), self.directions, self.sides)
        found = [self._classify(*walk) for walk in walks]
        # Under separation a coefficient can be free to take either sign while the others grow.
        loose = [
            k
            for k, (finding, pair) in enumerate(zip(found, self.sides))
            if finding.kind in (NOT_IDENTIFIED, NOT_SMOOTH) and not all(s.straight for s in pair)
        ]
        if loose and len(self.pivots) > 1 and self._escapes_from_origin():
            for k in loose:
                found[k] = Finding(NO_MAXIMUM, found[k].entries)
        return found

    def _escapes_from_origin(self) -> bool:
        ray = np.where(self.held & ~self.layout.logarithmic, self.point, 0)
        distances, falls = self.walker.departures(np.array([ray, -ray]), np.ones(2))
        outward_level = falls[0] == 0 or np.isinf(falls[0])
        return outward_level and self.walker.walk(-ray, None, distances[1], falls[1]).fades

    def _classify(self, pivot: int, direction: Array, pair: tuple[Side, Side]) -> Finding:
        for sign, (ahead, behind) in ((1, pair), (-1, pair[::-1])):
            if behind.fades and not ahead.falls:
                return self._asymptote(pivot, sign * direction, behind.distance)
        levels = [side.level for side in pair if side.level is not None]
        if not levels:
            return self._kink(pivot, direction, pair)
        alternatives = tuple(self.layout.natural(level) for level in levels)
        moved = np.any([self._moved(other) for other in alternatives], axis=0)
        return Finding(NOT_IDENTIFIED, self._entries(pivot, moved), alternatives=alternatives)

    def _moved(self, natural: Array, errors: float = 1e-2) -> Array:
        change = np.abs(natural - self.natural)
        return ~(change <= errors * self.errors + 1e-9 * np.abs(self.natural))

    def _asymptote(self, pivot: int, direction: Array, distance: float) -> Finding:
        onward, back = (
            self.layout.natural(self.point + d * direction) for d in (distance, -distance)
        )
        # Next to a bound other than zero an entry has no digits left to move by.
        gap = np.minimum(
            self.natural - self.layout.entries.low, self.layout.entries.high - self.natural
        )
        pinned = (gap < 1e-6 * np.abs(back - self.natural)) & np.isfinite(gap)
        entries = self._entries(pivot, self._moved(onward) | pinned)
        ahead, behind = np.abs(onward - self.natural), np.abs(back - self.natural)
        arrives = ((ahead <= 1e-2 * behind) | ~self._moved(onward)).all()
        return Finding(AT_BOUND if arrives else NO_MAXIMUM, entries)

    def _kink(self, pivot: int, direction: Array, pair: tuple[Side, Side]) -> Finding:
        """Entries that follow the pivot to any degree share its unknown uncertainty."""
        both = np.array([direction, -direction])
        limit = 1e4 * max(side.distance for side in pair)
        distances, falls = self.walker.departures(both, np.full(2, limit), change=0.5)
        ends = (self.point + 0.99 * distances[:, None] * both)[np.isfinite(falls) & (falls > 0)]
        shift = np.zeros_like(self.natural)
        if len(ends):
            held = np.tile(self.held, (len(ends), 1))
            shifts = self.layout.natural(ascend(self.problem, ends, None, held, 50).points)
            shifts -= self.natural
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


def _merged(findings: list[Finding]) -> tuple[Finding, ...]:
    """One finding of each kind, the gravest first."""
    merged = []
    for kind in (NO_MAXIMUM, NOT_IDENTIFIED, AT_BOUND, NOT_SMOOTH):
        if same := [finding for finding in findings if finding.kind == kind]:
            entries = tuple(sorted({entry for finding in same for entry in finding.entries}))
            alternatives = tuple(other for finding in same for other in finding.alternatives)
            merged.append(Finding(kind, entries, alternatives=alternatives))
    return tuple(merged)
