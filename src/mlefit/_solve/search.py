"""Choose starts, climb from several, and keep the best maximum that can be believed."""

from dataclasses import replace

import numpy as np

from mlefit._base import Array
from mlefit._problem import faults
from mlefit._problem.problem import Problem
from mlefit._solve.ascent import Peaks, ascend
from mlefit._solve.candidates import Candidates
from mlefit._solve.diagnosis import diagnose
from mlefit._solve.probes import regular
from mlefit._solve.solution import NOISE_MARGIN, Solution
from mlefit._solve.spikes import find_spike, total_noise

SAME_HEIGHT = 1e-5
FIRST_WAVE = 6
_SECOND_WAVE = 24
_SCOUTING_ITERATIONS = 200
_MOST_DIAGNOSES = 4
_SPIKE_NOTE = (
    "Some climbs rose higher without reaching a maximum, as where a scale collapses onto one "
    "row or the formula loses its digits. This is the highest maximum found."
)


def ranked_starts(
    problem: Problem, given: Array, seed: int, wary: bool = False
) -> tuple[Array, Array]:
    """Starts for each data set, as (sets, starts, coordinates), and which are feasible.

    The best comes first, then the model's own and the origin, then ever less promising ones.
    """
    candidates = Candidates(problem, given, np.random.default_rng(seed), wary)
    ruled = list(candidates.from_rule().swapaxes(0, 1)[:, :, None])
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


def scout(problem: Problem, starts: Array, seed: int) -> Peaks:
    """The distinct ends of climbs from a few starts, and from many more if those disagree."""
    extra = 2 * (problem.model.start is not None)
    first = FIRST_WAVE + extra if problem.size <= 16 else 3 if problem.size <= 200 else 2
    peaks = _scouted(problem, starts[:first])
    if problem.size > 64 or unanimous(peaks.value, peaks.strength):
        return distinct(peaks)
    more, feasible = ranked_starts(problem, np.full(problem.size, np.nan), seed, wary=True)
    fresh = feasible[0] & ~(more[0, :, None] == starts[:first]).all(axis=2).any(axis=1)
    if fresh.any():
        peaks = Peaks.join([peaks, _scouted(problem, more[0, fresh][:_SECOND_WAVE])])
    return distinct(peaks)


def _scouted(problem: Problem, starts: Array) -> Peaks:
    return ascend(problem, starts, max_iterations=_SCOUTING_ITERATIONS)


def unanimous(value: Array, strength: Array) -> Array:
    """Whether climbs, along the last axis of `value`, all ended at one height and on a peak."""
    return (np.ptp(value, axis=-1) < SAME_HEIGHT) & (strength > 0).all(axis=(-2, -1))


def distinct(peaks: Peaks) -> Peaks:
    """One peak of each height, highest first: the earliest, unless a later one is sharper."""
    order = np.argsort(-peaks.value, kind="stable")
    breaks = np.flatnonzero(~(np.diff(peaks.value[order]) > -SAME_HEIGHT)) + 1
    blunt = ~(peaks.strength.min(axis=1) > 1e-12)
    return peaks[[min(tied, key=lambda k: (blunt[k], k)) for tied in np.split(order, breaks)]]


def best_of(problem: Problem, peaks: Peaks) -> Solution:
    """The highest regular peak, unless a bound, ridge, kink or finite asymptote is higher."""
    sets = np.zeros(len(peaks.value), dtype=int)
    is_regular = regular(problem, peaks, sets)
    maxima = [peaks.solution(k) for k in np.flatnonzero(is_regular).tolist()]
    doubtful: list[Solution] = []
    usable = np.isfinite(peaks.value + peaks.gradient.sum(axis=1))
    rest = peaks[~is_regular & usable]
    noise = total_noise(problem, rest.points)
    diagnosed = 0
    for k in np.argsort(NOISE_MARGIN * noise - rest.value):
        ceiling = max((found.height for found in maxima), default=-np.inf) + SAME_HEIGHT
        point = rest.points[k]
        if rest.value[k] < ceiling:
            continue
        if spike := find_spike(problem, point):
            doubtful.append(spike)
        elif rest.value[k] - NOISE_MARGIN * noise[k] > ceiling and diagnosed < _MOST_DIAGNOSES:
            if rest.iterations[k] >= _SCOUTING_ITERATIONS:
                point = ascend(problem, point[None]).points[0]
            found, diagnosed = diagnose(problem, point), diagnosed + 1
            found = replace(
                found, noise=max(found.noise, total_noise(problem, found.point[None])[0])
            )
            (maxima if found.trustworthy_value else doubtful).append(found)
    if not maxima and not doubtful:
        raise faults.no_derivatives(problem, peaks.points[0])
    if not maxima:
        return max(doubtful, key=lambda found: (found.findings[0].unbounded, found.value))
    maxima.sort(key=lambda found: SAME_HEIGHT * bool(found.findings) - found.height)
    best = maxima[0]
    others: list[tuple[Array, float]] = []
    for found in maxima[1:]:
        above = others[-1][1] if others else best.value
        if not found.findings and found.value < above - SAME_HEIGHT - 10 * best.noise:
            others.append((found.point, found.value))
    spiky = not best.findings and any(found.value > best.value for found in doubtful)
    return replace(best, others=tuple(others), notes=(_SPIKE_NOTE,) * spiky)
