"""Solve many data sets at once, and give each its own verdict."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from mlefit._base import Array
from mlefit._climb.ascent import ascend
from mlefit._errors import DataError, ModelError
from mlefit._likelihood.lockstep import Member, in_lockstep
from mlefit._likelihood.protocol import Likelihood
from mlefit._likelihood.rows import RowLikelihood
from mlefit._solve.choice import best_of
from mlefit._solve.maximum import maximize, quick_tolerance
from mlefit._solve.solver import nothing_to_fit, suiting_threads, with_integrals_checked
from mlefit._verdict.probes import regular
from mlefit._verdict.solution import Solution

Advance = Callable[[int], object]

_ITERATIONS = 100  # a data set that needs more is solved by itself
_CHUNK_NUMBERS = 2**20
_MOST_IN_LOCKSTEP = 256
_PILOTS, _FEWEST_PILOTS = 12, 4


@dataclass
class Solutions:
    """Arrays over data sets for the regular majority, and dicts for the exceptions."""

    points: Array
    value: Array
    basis: Array
    special: dict[int, Solution] = field(default_factory=dict)  # those with more to say
    errors: dict[int, str] = field(default_factory=dict)

    @classmethod
    def empty(cls, count: int, size: int) -> "Solutions":
        points, value = np.full((count, size), np.nan), np.full(count, np.nan)
        return cls(points, value, np.full((count, size, size), np.nan))

    def __getitem__(self, index: int) -> Solution:
        return self.special.get(index) or Solution(
            self.points[index], float(self.value[index]), self.basis[index]
        )

    def solve(
        self,
        likelihood: RowLikelihood,
        sets: Array,
        job: Callable[[Any], Solution],
        advance: Advance,
    ) -> None:
        """Record what a job returns for each data set, or why it could not."""

        def attempt(member: Member) -> Solution | str:
            try:
                return job(member)
            except (DataError, ModelError) as error:
                return str(error)

        for chunk in _chunks(likelihood, sets, copies=16, most=_MOST_IN_LOCKSTEP):
            for index, found in in_lockstep(likelihood, chunk.tolist(), attempt):
                if isinstance(found, str):
                    self.errors[index] = found
                    self.points[index] = self.value[index] = self.basis[index] = np.nan
                else:
                    self.points[index], self.value[index] = found.point, found.value
                    self.basis[index] = found.basis
                    if found.findings or found.others or found.notes:
                        self.special[index] = found
                advance(1)

    def climb(self, likelihood: RowLikelihood, sets: Array, start: Array, advance: Advance) -> None:
        """Climb from one start in each data set, and have the irregular ends judged."""
        left, tolerance = [sets[:0]], quick_tolerance(likelihood.n_rows // likelihood.n_sets)
        for chunk in _chunks(likelihood, sets):
            starts = np.tile(start, (len(chunk), 1))
            peaks = ascend(
                likelihood, starts, chunk, max_iterations=_ITERATIONS, tolerance=tolerance
            )
            good = regular(likelihood, peaks, chunk)
            self.points[chunk], self.value[chunk] = peaks.points, peaks.value
            self.basis[chunk] = peaks.basis
            left.append(chunk[~good])
            advance(int(good.sum()))
        self.solve(
            likelihood, np.concatenate(left), lambda m: _onward(m, self.points[m.index]), advance
        )


def _chunks(
    likelihood: RowLikelihood, sets: Array, copies: int = 1, most: int = 4096
) -> list[Array]:
    """Runs of data sets small enough to keep memory bounded and a progress bar moving."""
    size = max(copies * likelihood.size**2, likelihood.rows_held)
    step = int(np.clip(_CHUNK_NUMBERS / max(size, 1), 1, most))
    return [sets[start : start + step] for start in range(0, len(sets), step)]


def _onward(likelihood: Likelihood, point: Array) -> Solution:
    """Finish a climb, with no second opinion unless it leads nowhere."""
    peaks = ascend(likelihood, point[None], max_iterations=10 * _ITERATIONS)
    if np.isfinite(peaks.value[0] + peaks.gradient.sum()):
        found = best_of(likelihood, peaks)
        if found.trustworthy_value:
            return found
    return maximize(likelihood, np.full(likelihood.size, np.nan), seed=0)


def refit(likelihood: RowLikelihood, start: Array, advance: Advance) -> Solutions:
    """Solve resampled data sets from the original maximum."""
    solutions = Solutions.empty(likelihood.n_sets, likelihood.size)
    with suiting_threads(likelihood):
        solutions.climb(likelihood, np.arange(likelihood.n_sets), start, advance)
    return solutions


def solve_all(
    likelihood: RowLikelihood, hint: Array, search: bool, seed: int, advance: Advance
) -> Solutions:
    """Solve each data set as it would be solved alone.

    If a few of them, the most extreme included, show that the model can have only one maximum,
    any climb reaches it, and so the rest all climb together from one start.
    """
    solutions = Solutions.empty(likelihood.n_sets, likelihood.size)
    job = (
        partial(maximize, hint=hint, seed=seed, search=search)
        if likelihood.size
        else nothing_to_fit
    )
    order = np.random.default_rng(seed).permutation(likelihood.n_sets)
    plain_rows = not (likelihood.model.parts or likelihood.model.latents)
    pilots = np.union1d(order[:_PILOTS], likelihood.extreme_sets() if plain_rows else order)
    pilots = pilots.astype(int)
    rest = np.setdiff1d(order, pilots)
    with suiting_threads(likelihood):
        solutions.solve(likelihood, pilots, job, advance)
        fitted = [k for k in pilots.tolist() if k not in solutions.errors]
        plain = [k for k in fitted if not solutions[k].findings]
        shared = len(rest) and likelihood.size and len(plain) >= _FEWEST_PILOTS
        start = np.median(solutions.points[plain], axis=0) if shared else hint
        tops = ((k, solutions.points[k] if k in plain else start) for k in fitted)
        if shared and all(likelihood.only(k).has_one_maximum(top) for k, top in tops):
            solutions.climb(likelihood, rest, start, advance)
        else:
            solutions.solve(likelihood, rest, job, advance)
    integrates = any(part.function.has_integral for part in likelihood.parts.values())
    for k in set(order.tolist()) - set(solutions.errors) if integrates else ():
        if (checked := with_integrals_checked(likelihood.only(k), solutions[k])).findings:
            solutions.special[k] = checked
    return solutions
