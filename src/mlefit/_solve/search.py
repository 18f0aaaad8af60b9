"""Choose starts, climb from several, and keep the best maximum that can be believed."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mlefit._base import Array
from mlefit._problem import faults
from mlefit._problem.problem import Problem
from mlefit._solve.ascent import Peaks, ascend
from mlefit._solve.candidates import Candidates
from mlefit._solve.diagnosis import diagnose
from mlefit._solve.probes import regular
from mlefit._solve.solution import Solution
from mlefit._solve.spikes import find_spike

SAME_HEIGHT = 1e-5
FIRST_WAVE = 6
_SECOND_WAVE = 24
_SCOUTING_ITERATIONS = 200


def ranked_starts(problem: Problem, given: Array, seed: int) -> tuple[Array, Array]:
    """Starts for each data set, as (sets, starts, coordinates), and which are feasible.

    The best comes first, then the model's own and the origin, then ever less promising ones.
    """
    candidates = Candidates(problem, given, np.random.default_rng(seed))
    ruled = candidates.from_rule()
    ruled = [ruled[:, [k]] for k in range(ruled.shape[1])]
    special = [candidates.improved(start) if np.isnan(start).any() else start for start in ruled]
    special.append(candidates.origin())
    drawn = candidates.random(min(64 * len(candidates.open), 320))
    drawn, feasible = candidates.ranked(np.concatenate([*special, drawn], axis=1))
    best = candidates.improved(drawn[:, :1])
    if not feasible[:, 0].all():
        # A support that moves with the parameters is found by making ever more rows possible.
        drawn, _ = candidates.ranked(np.concatenate([best, candidates.random(2000)], axis=1))
        bests = [candidates.improved(candidates.improved(drawn[:, [k]])) for k in range(4)]
        drawn, _ = candidates.ranked(np.concatenate([*bests, drawn[:, :320]], axis=1))
        best = drawn[:, :1]
    spaced = np.array([1, 3, 7, 15, 30])
    order = np.r_[spaced, np.setdiff1d(np.arange(2 * _SECOND_WAVE, step=2), spaced)]
    starts = np.concatenate([best, *special, drawn[:, order[order < drawn.shape[1]]]], axis=1)
    return starts, candidates.score(starts)[1] == 0


def feasible_starts(problem: Problem, given: Array, seed: int) -> Array:
    """The feasible starts of one data set, or an error that names the impossible rows."""
    starts, feasible = ranked_starts(problem, given, seed)
    if not feasible.any():
        raise faults.impossible_rows(problem, starts[0, :8])
    return starts[0, feasible[0]]


def waves(problem: Problem, starts: Array) -> Iterator[Array]:
    """A few starts, then many more. Each climb of a large model is costly, so it gets fewer."""
    extra = 2 * (problem.model.start is not None)
    first = FIRST_WAVE + extra if problem.size <= 16 else 3 if problem.size <= 200 else 2
    yield starts[:first]
    if problem.size <= 64 and len(starts) > first:
        yield starts[first : first + _SECOND_WAVE]


def scout(problem: Problem, starts: Array) -> Peaks:
    """The distinct ends of climbs from the starts, highest first."""
    ends = []
    for wave in waves(problem, starts):
        peaks = ascend(problem, wave, max_iterations=_SCOUTING_ITERATIONS)
        ends += [peaks[[k]] for k in range(len(wave))]
        if np.ptp(peaks.value) < SAME_HEIGHT and (peaks.strength > 0).all():
            break
    ends.sort(key=lambda end: -end.value[0])
    distinct: list[Peaks] = []
    for end in ends:
        if not distinct or distinct[-1].value[0] - end.value[0] > SAME_HEIGHT:
            distinct.append(end)
        elif distinct[-1].strength.min() < 1e-9 < end.strength.min():
            distinct[-1] = end
    return Peaks.join(distinct)


def best_of(problem: Problem, peaks: Peaks) -> Solution:
    """The highest regular peak, unless a bound, ridge, kink or finite asymptote is higher."""
    is_regular = regular(problem, peaks, np.zeros(len(peaks.value), dtype=int))
    maxima = [
        Solution(p.points, float(p.value), p.basis)
        for p in map(peaks.__getitem__, np.flatnonzero(is_regular))
    ]
    doubtful: list[Solution] = []
    examined = 0
    for k in np.argsort(-peaks.value):
        ceiling = max((found.value for found in maxima), default=-np.inf)
        if is_regular[k] or peaks.value[k] < ceiling + SAME_HEIGHT or examined == 8:
            continue
        if not np.isfinite(peaks.gradient[k]).all():
            continue
        point, examined = peaks.points[k], examined + 1
        if peaks.iterations[k] >= _SCOUTING_ITERATIONS and not find_spike(problem, point):
            point = ascend(problem, point[None]).points[0]
        found = diagnose(problem, point)
        (maxima if found.trustworthy_value else doubtful).append(found)
    if not maxima and not doubtful:
        raise faults.no_derivatives(problem, peaks.points[0])
    if not maxima:
        return min(doubtful, key=lambda found: not found.findings[0].unbounded)
    maxima.sort(key=lambda found: SAME_HEIGHT * bool(found.findings) - found.value)
    best, others = maxima[0], []
    for found in maxima[1:]:
        above = others[-1][1] if others else best.value
        if not found.findings and found.value < above - SAME_HEIGHT:
            others.append((found.point, found.value))
    notes = ()
    if any(found.value > best.value for found in doubtful):
        notes = (
            "Some climbs rose higher without reaching a maximum, as on a spike where a scale "
            "collapses onto one row. This is the highest maximum found.",
        )
    return replace(best, others=tuple(others), notes=notes)
