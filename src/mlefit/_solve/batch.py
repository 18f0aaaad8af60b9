"""Solve many data sets at once, and give each its own verdict."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from mlefit._base import Array
from mlefit._errors import DataError, ModelError
from mlefit._problem.problem import Problem
from mlefit._solve.ascent import ascend
from mlefit._solve.probes import regular
from mlefit._solve.search import FIRST_WAVE, SAME_HEIGHT, best_of, ranked_starts, unanimous
from mlefit._solve.solution import Solution
from mlefit._solve.solver import maximize

_ITERATIONS = 100  # a data set that needs more is solved by itself
_SEARCHED_ROWS = 200_000  # up to this many rows in all, every data set gets its own search
_CHUNK_NUMBERS = 2**22
_PILOTS = 8


@dataclass
class Solutions:
    """Arrays over data sets for the regular majority, and dicts for the exceptions."""

    points: Array
    value: Array
    basis: Array
    special: dict[int, Solution] = field(default_factory=dict)  # those solved by themselves
    errors: dict[int, str] = field(default_factory=dict)

    @classmethod
    def empty(cls, count: int, size: int) -> "Solutions":
        points, value = np.full((count, size), np.nan), np.full(count, np.nan)
        return cls(points, value, np.full((count, size, size), np.nan))

    def __getitem__(self, index: int) -> Solution:
        return self.special.get(index) or Solution(
            self.points[index], float(self.value[index]), self.basis[index]
        )

    def settle(self, index: int, solve: Callable[[], Solution]) -> None:
        """Record what `solve` returns, or why it could not, without disturbing the others."""
        try:
            found = self.special[index] = solve()
        except (DataError, ModelError) as error:
            self.errors[index] = str(error)
            self.points[index] = self.value[index] = self.basis[index] = np.nan
        else:
            self.points[index], self.value[index] = found.point, found.value
            self.basis[index] = found.basis


def chunks(problem: Problem, sets: Array, copies: int = 1) -> list[Array]:
    """Runs of data sets small enough to keep memory bounded and a progress bar moving."""
    rows = problem.n_rows / problem.n_sets
    step = max(1, int(_CHUNK_NUMBERS / copies / max(8 * problem.size**2, rows, 1000)))
    return [sets[start : start + step] for start in range(0, len(sets), step)]


def refit(
    problem: Problem,
    start: Array,
    advance: Callable[..., object],
    alone: Callable[[Problem, Array], Solution],
) -> Solutions:
    """Climb from one start in every data set, and leave to `alone` those that end irregularly."""
    solutions = Solutions.empty(problem.n_sets, problem.size)
    for index in _climb_all(problem, start, solutions, advance):
        solutions.settle(index, partial(alone, problem.only(index), start))
        advance(1)
    return solutions


def from_nearby(problem: Problem, start: Array) -> Solution:
    """Solve resampled data from the original maximum, with no second opinion."""
    peaks = ascend(problem, start[None], max_iterations=1000)
    if np.isfinite(peaks.value[0] + peaks.gradient.sum()):
        return best_of(problem, peaks)
    return maximize(problem, np.full(problem.size, np.nan), seed=0)


def _climb_all(
    problem: Problem, start: Array, solutions: Solutions, advance: Callable[..., object]
) -> list[int]:
    """Store the regular maxima, and return the data sets that have none yet."""
    left: list[int] = []
    for sets in chunks(problem, np.arange(problem.n_sets)):
        starts = np.tile(start, (len(sets), 1))
        if np.isnan(start).any():
            starts = ranked_starts(problem.select(sets), start, seed=0)[0][:, 0]
        peaks = ascend(problem, starts, sets, max_iterations=_ITERATIONS)
        good = regular(problem, peaks, sets)
        solutions.points[sets], solutions.basis[sets] = peaks.points, peaks.basis
        solutions.value[sets] = np.where(good, peaks.value, -np.inf)
        left += sets[~good].tolist()
        advance(int(good.sum()))
    return left


def search(problem: Problem, seed: int, advance: Callable[..., object]) -> Solutions:
    """Fit every data set with no start.

    With very many, all climb from the maximum of their pooled rows. The least typical and a few
    others are then searched in full, and if that shows a second peak anywhere, all of them are.
    """
    solutions = Solutions.empty(problem.n_sets, problem.size)
    everything, rng = np.arange(problem.n_sets), np.random.default_rng(seed)
    pilots = rng.choice(everything, min(_PILOTS, problem.n_sets), replace=False)
    plain = problem.n_rows > _SEARCHED_ROWS and problem.n_sets > 8 * _PILOTS
    if plain and _search_sets(problem, pilots, solutions, seed, lambda _: None):
        start = np.median(solutions.points[pilots], axis=0)
        left = _climb_all(problem, start, solutions, advance)
        per_row = solutions.value / problem.lengths
        per_row[left] = np.inf
        if _search_sets(problem, np.argsort(per_row)[:_PILOTS], solutions, seed, lambda _: None):
            _search_sets(problem, np.array(left, dtype=int), solutions, seed, advance)
            return solutions
        advance(len(left) - problem.n_sets)
    _search_sets(problem, everything, solutions, seed, advance)
    return solutions


def _search_sets(
    problem: Problem, chosen: Array, solutions: Solutions, seed: int, advance: Callable[..., object]
) -> bool:
    """Search in each chosen data set. False if any turns out to have several maxima."""
    nothing, single = np.full(problem.size, np.nan), True
    for sets in chunks(problem, chosen, copies=16):
        starts, feasible = ranked_starts(problem.select(sets), nothing, seed)
        first = np.argsort(~feasible, axis=1, kind="stable")[:, :FIRST_WAVE]
        first = np.where(np.take_along_axis(feasible, first, 1), first, first[:, :1])
        starts = np.take_along_axis(starts, first[:, :, None], 1)
        shape = starts.shape[:2]
        peaks = ascend(problem, np.concatenate(starts), sets.repeat(shape[1]), None, _ITERATIONS)
        agreed = unanimous(peaks.value.reshape(shape), peaks.strength.reshape(*shape, -1))
        peaks = peaks[:: shape[1]]
        good = agreed & regular(problem, peaks, sets)
        before = solutions.value[sets]
        solutions.points[sets], solutions.basis[sets] = peaks.points, peaks.basis
        solutions.value[sets] = peaks.value
        advance(int(good.sum()))
        for index in sets[~good].tolist():
            solutions.settle(index, partial(maximize, problem.only(index), nothing, seed))
            single &= not solutions[index].others
            advance(1)
        single &= not (np.isfinite(before) & (solutions.value[sets] > before + SAME_HEIGHT)).any()
    return single
