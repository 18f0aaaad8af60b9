"""The highest maximum of one data set: a first climb, a search if one is needed, and a choice."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from mlefit._base import Array
from mlefit._climb.approach import approach, head_start
from mlefit._climb.ascent import Peaks, ascend
from mlefit._climb.curvature import ILL_CONDITIONED
from mlefit._climb.newton import MAX_ITERATIONS, TOLERANCE
from mlefit._errors import DataError, ModelError
from mlefit._likelihood.protocol import Likelihood
from mlefit._solve.candidates import Candidates
from mlefit._solve.choice import best_of, distinct
from mlefit._solve.search import LARGE_MODEL, SEARCH_ITERATIONS, Search, worth_judging
from mlefit._verdict.probes import CONVERGED
from mlefit._verdict.solution import MANY_MAXIMA, SAME_HEIGHT, Finding, Solution

_EASY_CLIMB = 25  # iterations
_DAMPED = ((1e-3, 0.0), (1.0, 1.0), (100.0, 3.0))  # damping and caution
_DAMPED_ITERATIONS = 500
_CLEAR_LEAD = 15.0  # in log-likelihood, which chance hardly gives the wrong maximum of a sample
_MOST_CARRIED = 4
_HESSIAN_ERROR = 3e-7  # relative, from taking it one short step before the top
_INFEASIBLE_NOTE = "No climb was possible from the given start, so a search replaced it."
_IRREGULAR_NOTE = "The given start led to no regular maximum; a search found this point."


def maximize(likelihood: Likelihood, hint: Array, seed: int, search: bool = True) -> Solution:
    """`hint` is a start, NaN where it is silent. Without `search`, it is only climbed from.

    With many rows the search is made on a sample, and on larger ones until its outcome is clear.
    """
    levels = [*likelihood.samples(seed), likelihood]
    start, carried = None, np.zeros((0, likelihood.size))
    for level in range(len(levels) - 1 if likelihood.size > LARGE_MODEL else 0, len(levels)):
        rows = levels[level]
        found, start = _survey(rows, hint, start, carried, seed, search)
        if rows is likelihood:
            break
        carried = _contenders(found, start)
        if len(carried) and _is_clear(found):
            whole = Search(likelihood, found.candidates)
            whole.add(_carry(levels[min(level + 1, len(levels) - 2) :], carried))
            whole.hinted, whole.exhausted = min(found.hinted, 1), found.exhausted
            if _ends_near(found, whole):
                found = whole
                break
    return _outcome(likelihood, found, hint, search)


def _survey(
    rows: Likelihood, hint: Array, start: Array | None, carried: Array, seed: int, search: bool
) -> tuple[Search, Array | None]:
    """The climbs on some of the rows, and the start of the first."""
    hinted, own = not np.isnan(hint).all(), Candidates(rows, hint, seed)
    found = Search(rows, Candidates(rows, np.full(rows.size, np.nan), seed) if hinted else own)
    start = own.first() if start is None else start
    if start is None and (hinted or not search):
        with contextlib.suppress(*[DataError] * search):
            start = own.starts()[0]
    if start is not None:
        large = rows.size > LARGE_MODEL
        steps = MAX_ITERATIONS if hinted or not search else SEARCH_ITERATIONS
        first = _carry([*(rows.samples(seed) if large else ()), rows], start[None], steps)
        found.add(first)
        hard = found.leader is None or first.iterations[0] > _EASY_CLIMB
        if hinted and hard and not large and np.isfinite(first.value[0]):
            found.add(Peaks.join(_damped_climbs(rows, start)))
    found.hinted = len(found.heights) * hinted
    if not search and not hinted and found.heights == [-np.inf]:
        found.climb(own.starts(), 1)
    alone = found.leader if len(carried) < 2 else None
    if search and not (alone and rows.has_one_maximum(alone.points[0])):
        found.climb(carried)
        if not found.is_confirmed():
            found.run(start)
    return found, start


def _damped_climbs(rows: Likelihood, start: Array) -> list[Peaks]:
    """Bold steps over rough ground can land on a plateau, or on a peak's mirror image."""
    climb = partial(ascend, rows, start[None], max_iterations=_DAMPED_ITERATIONS)
    return [climb(damping=damping, caution=caution) for damping, caution in _DAMPED]


def _is_clear(found: Search) -> bool:
    """Whether a sample has one maximum far above any other."""
    return len(found.maxima) < 2 or found.maxima[1].value[0] < found.best - _CLEAR_LEAD


def _contenders(found: Search, start: Array | None) -> Array:
    """Points from which to climb on more rows. The first is where the hint led."""
    sample, ends = found.likelihood, Peaks.join(found.ends)
    close = found.best - np.sqrt(sample.n_rows)  # a sample can misrank these
    points = [maximum.points for maximum in found.maxima if maximum.value[0] > close]
    points = points[:_MOST_CARRIED]
    own = abs(ends.value[0] - found.best) < SAME_HEIGHT
    if ends.value.max() > found.best + SAME_HEIGHT or (found.hinted and not own):
        # A coordinate that has run off to an edge on the sample could not come back.
        feasible = start is not None and np.isfinite(ends.value[0])
        origin = start[None] if feasible else found.candidates.starts()[:1]  # type: ignore[index]
        points.insert(0, _roughly(sample, origin)[0])
    return np.concatenate([np.zeros((0, sample.size)), *points])


def _roughly(sample: Likelihood, points: Array) -> tuple[Array, Array]:
    """Points near a sample's maxima, with the basis there, which is zero unless it is sound."""
    steps = 0 if sample.size > LARGE_MODEL else 100  # a large model's steps are costly on any rows
    peaks = ascend(sample, points, max_iterations=steps, tolerance=1.0)
    sound = (peaks.strength > ILL_CONDITIONED).all(axis=1)
    near = np.asarray(sound & (peaks.distance < 1))
    step = (peaks.basis @ np.where(near[:, None], peaks.slope, 0)[:, :, None])[:, :, 0]
    usable = np.asarray(near if steps else sound)
    return peaks.points + np.where(near[:, None], step, 0), np.where(
        usable[:, None, None], peaks.basis, 0
    )


def quick_tolerance(rows: int) -> float:
    """For costly climbs. A step changes the Hessian by its length over the root of the rows."""
    return min(_HESSIAN_ERROR * rows**0.5, CONVERGED / 2)


def _carry(levels: Sequence[Likelihood], points: Array, steps: int = MAX_ITERATIONS) -> Peaks:
    """Climb roughly on ever more rows, and to the top on the last."""
    *samples, likelihood = levels
    costly = samples or likelihood.hessian_cost > 1
    tolerance = quick_tolerance(likelihood.n_rows) if costly else TOLERANCE
    for sample in samples[-1:] if likelihood.size > LARGE_MODEL else samples:
        points, bases = _roughly(sample, points)
    if samples:
        bases *= (samples[-1].n_observations / likelihood.n_observations) ** 0.5
        pairs = zip(points, bases)
        points = np.array(
            [approach(likelihood, p, b, tolerance) if b.any() else p for p, b in pairs]
        )
    else:
        points = head_start(likelihood, points, tolerance)
    return ascend(likelihood, points, max_iterations=steps, tolerance=tolerance)


def _ends_near(sample: Search, whole: Search) -> bool:
    """Whether all the rows bear a sample out. Rows outside it may have ruled its maxima out."""
    if max(whole.heights) == -np.inf:
        return False
    if not sample.leader:  # a feature too faint for the sample may be one of many
        return not whole.leader
    if len(sample.heights) == 1 or sample.is_unanimous() or not whole.leader:
        return True
    moved = np.linalg.solve(sample.leader.basis[0], (whole.leader.points - sample.leader.points)[0])
    return bool(moved @ moved < 25 + 4 * len(moved))


def _outcome(likelihood: Likelihood, found: Search, hint: Array, search: bool) -> Solution:
    if sum(map(len, found.ends)) == 1 and found.leader:
        return Solution.at(found.leader, 0)
    hinted, layout, peaks = not np.isnan(hint).all(), likelihood.layout, Peaks.join(found.ends)
    if not search and peaks.value.max() == -np.inf:
        raise ModelError(
            "The log-likelihood is not finite at the start, and search=False allows no other. "
            "Give a start at which every row is possible, or allow the search."
        )
    # Of maxima that are equal the hint's own wins, and then the nearest to it, or to zero.
    offsets = layout.natural(peaks.points) - (layout.natural(hint) if hinted else 0)
    order = np.lexsort((np.nansum(offsets**2, axis=1), np.arange(len(peaks)) >= found.hinted))
    order = order[
        (worth_judging(peaks, found.best) | (np.arange(len(peaks)) < found.hinted))[order]
    ]
    best = best_of(likelihood, distinct(likelihood, peaks[order], found.leader))
    own = peaks.value[: found.hinted].max(initial=-np.inf)
    known = any(abs(value - own) < SAME_HEIGHT for _, value in best.others)
    if hinted and not best.findings and best.value > own + SAME_HEIGHT and not known:
        best = replace(
            best, notes=(*best.notes, _IRREGULAR_NOTE if own > -np.inf else _INFEASIBLE_NOTE)
        )
    if found.exhausted and not best.findings:
        free = layout.free_entries
        best = replace(best, findings=(Finding(MANY_MAXIMA, free),))
    return best
