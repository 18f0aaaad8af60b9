"""The whole path from a problem and a start to a solution."""

from dataclasses import replace
from typing import Any

import numpy as np

from mlefit._base import Array
from mlefit._problem import faults
from mlefit._problem.problem import Problem
from mlefit._solve.ascent import ILL_CONDITIONED, Peaks, ascend
from mlefit._solve.diagnosis import unconverged
from mlefit._solve.objective import run_optimizer
from mlefit._solve.probes import regular, rounding
from mlefit._solve.search import (
    SAME_HEIGHT,
    best_of,
    distinct,
    feasible_starts,
    ranked_starts,
    scout,
)
from mlefit._solve.solution import NOISE_MARGIN, Solution, Stage
from mlefit.optimizers import Newton, Optimizer
from mlefit.optimizers._damped import TOLERANCE

_ONE_SET = np.zeros(1, dtype=int)
_CHEAP_HESSIAN = 8  # parameters, up to which a Hessian costs little more than a gradient
_EASY_CLIMB = 25  # iterations
_INFEASIBLE_NOTE = "No climb was possible from the given start, so a search replaced it."
_IRREGULAR_NOTE = "The given start led to no regular maximum; a search found this point."
_TIMID: tuple[dict[str, Any], ...] = (
    {"damping": 1e-3, "caution": 0.0},
    {"damping": 1.0, "caution": 1.0},
    {"damping": 100.0, "caution": 3.0},
)
_LARGE_MODEL = 64  # parameters, beyond which a second opinion on a start costs too much


def solve(
    problem: Problem, given: Array, optimizer: Optimizer, finish: bool, seed: int
) -> Solution:
    """Maximise from the coordinates in `given` that are not NaN, searching for the rest."""
    if not problem.size:
        return maximize(problem, given, seed)
    stages: tuple[Stage, ...] = ()
    if optimizer == Newton() and finish:
        solution = maximize(problem, given, seed)
    else:
        start = _completed(problem, given, seed)
        if not np.isfinite(problem.values(start[None])[0]):
            start = feasible_starts(problem, np.full(problem.size, np.nan), seed)[0]
        stage = run_optimizer(problem, optimizer, start)
        stages, problem.evaluations = (stage,), 0
        if not finish:
            return replace(judge(problem, stage.point), stages=stages)
        solution = maximize(problem, stage.point if np.isfinite(stage.value) else given, seed)
        if np.isnan(given).all():
            solution = _better(solution, maximize(problem, given, seed))
    faults.check_indexes(problem, solution.point[None])
    last = Stage(Newton.name, solution.point, solution.value, problem.evaluations)
    notes = solution.notes + _method_note(problem, solution)
    return replace(solution, stages=(*stages, last), notes=notes)


def _nothing_to_fit(problem: Problem) -> Solution:
    points = np.zeros((1, 0))
    if not np.isfinite(value := problem.values(points)[0]):
        raise faults.impossible_rows(problem, points)
    faults.check_indexes(problem, points)
    return Solution(points[0], float(value), np.zeros((0, 0)))


def _method_note(problem: Problem, solution: Solution) -> tuple[str, ...]:
    if not problem.differenced or solution.findings:
        return ()
    problem.differenced = False
    problem.derivatives(solution.point[None])
    if not problem.differenced:
        return ()
    reason = faults.explain_derivatives(problem, solution.point)
    return (f"Derivatives are finite differences. {reason}.",)


def judge(problem: Problem, point: Array) -> Solution:
    """The verdict on a point as it stands, with no further climbing."""
    faults.check_indexes(problem, point[None])
    peak = ascend(problem, point[None], max_iterations=0)
    if regular(problem, peak, _ONE_SET)[0]:
        return replace(peak.solution(0), point=point)
    if np.isfinite(peak.gradient).all() and np.isfinite(peak.value[0]):
        reached = best_of(problem, ascend(problem, point[None]))
        if reached.findings and reached.value < peak.value[0] + SAME_HEIGHT:
            return replace(reached, point=point, value=float(peak.value[0]))
    return unconverged(problem, point)


def maximize(problem: Problem, given: Array, seed: int) -> Solution:
    """Newton's method from a full or partial start, or from a search where there is none."""
    if not problem.size:
        return _nothing_to_fit(problem)
    if np.isnan(given).all():
        return _search(problem, seed)
    start = _completed(problem, given, seed)
    peaks = _on_all_rows(problem, start[None], seed)
    if np.isinf(peaks.value[0]):
        peaks = ascend(problem, start[None])  # a sample's support may have misled the climb
    if not np.isfinite(peaks.value[0] + peaks.gradient.sum()):
        return _noting(_search(problem, seed), _INFEASIBLE_NOTE)
    easy = peaks.iterations[0] <= _EASY_CLIMB
    costly = problem.size > _LARGE_MODEL or bool(problem.samples(seed))
    if (easy or costly) and regular(problem, peaks, _ONE_SET)[0]:
        return peaks.solution(0)
    if problem.size > _LARGE_MODEL:
        return best_of(problem, peaks)
    if not costly:
        peaks = _with_timid_climbs(problem, peaks, start, ~np.isnan(given))
        if found := _highest_if_regular(problem, peaks):
            return found
    found, peaks = _search(problem, seed), distinct(peaks)
    if found.findings or found.value < peaks.value[0] + SAME_HEIGHT:
        own = best_of(problem, peaks)
        if _better(own, found) is own:
            return own
    return _noting(found, _IRREGULAR_NOTE)


def _noting(solution: Solution, note: str) -> Solution:
    return replace(solution, notes=(*solution.notes, note))


def _with_timid_climbs(problem: Problem, bold: Peaks, start: Array, given: Array) -> Peaks:
    """More climbs from one start, with those that end nearest to it first.

    Bold steps over rough ground can land on a plateau, a lower peak, or a mirror image of the
    one that was meant.
    """
    timid = [ascend(problem, start[None], max_iterations=500, **style) for style in _TIMID]
    peaks = Peaks.join([bold, *timid])
    change = np.abs(peaks.points - start) / (np.abs(peaks.points) + np.abs(start) + 1e-300)
    return peaks[np.argsort(change[:, given].sum(axis=1), kind="stable")]


def _highest_if_regular(problem: Problem, peaks: Peaks) -> Solution | None:
    """The first regular peak that is as high as any."""
    noise = rounding(problem, peaks.points[:1], _ONE_SET, peaks.value[:1])
    highest = peaks.value > peaks.value.max() - SAME_HEIGHT - NOISE_MARGIN * noise
    good = highest & regular(problem, peaks, np.zeros(len(highest), dtype=int))
    return peaks.solution(int(good.argmax())) if good.any() else None


def _better(first: Solution, second: Solution) -> Solution:
    """The higher believable solution, or the first on a tie."""
    if not second.trustworthy_value:
        return first
    margin = -SAME_HEIGHT if first.findings and not second.findings else SAME_HEIGHT
    return second if not first.trustworthy_value or second.height > first.height + margin else first


def _completed(problem: Problem, given: Array, seed: int) -> Array:
    """The start with the most promising values in its gaps."""
    if not np.isnan(given).any():
        return given
    for sample in problem.samples(seed)[:1]:
        start = ranked_starts(sample, given, seed)[0][0, :1]
        if np.isfinite(problem.values(start)[0]):
            return start[0]
    return ranked_starts(problem, given, seed)[0][0, 0]


def _on_all_rows(problem: Problem, points: Array, seed: int, skip: int = 0) -> Peaks:
    """Climb roughly on growing samples, and then to the top."""
    # The last step changes the Hessian by about its length over the root of the rows.
    tolerance = max(TOLERANCE, 2e-9 * problem.n_rows**0.5)
    samples = problem.samples(seed)[skip:]
    for sample in samples:
        points, basis = _roughly_climbed(sample, points)
    if samples and problem.size > _CHEAP_HESSIAN:
        basis *= (samples[-1].n_observations / problem.n_observations) ** 0.5
        points = np.array(
            [_by_gradients(problem, *start, tolerance) for start in zip(points, basis)]
        )
    return ascend(problem, points, tolerance=tolerance)


def _roughly_climbed(sample: Problem, points: Array) -> tuple[Array, Array]:
    """Points near a sample's maxima, with the basis there, which is zero unless it is sound.

    A sample's maximum is itself a standard error out, and may have run off to an edge.
    """
    peaks = ascend(sample, points, max_iterations=100, tolerance=1.0)
    near = (peaks.strength > ILL_CONDITIONED).all(axis=1) & (peaks.distance < 1)
    basis = np.where(near[:, None, None], peaks.basis, 0)
    return peaks.points + (basis @ np.nan_to_num(peaks.slope)[:, :, None])[:, :, 0], basis


def _by_gradients(problem: Problem, point: Array, basis: Array, tolerance: float) -> Array:
    """Newton steps on a sample's Hessian, for as long as they close in quickly."""
    best, distance = point, np.inf
    while basis.any():
        slope = problem.gradients(point[None])[1][0] @ basis
        remaining = float(np.linalg.norm(slope))
        if not remaining < distance / 4:
            return point if remaining < distance else best
        best, point = point, point + basis @ slope
        if np.isfinite(distance) and remaining**2 / distance < tolerance / 2:
            break
        distance = remaining
    return point


def _search(problem: Problem, seed: int) -> Solution:
    """Search on a sample if there are many rows, and on all of them if that does not settle it."""
    nothing = np.full(problem.size, np.nan)
    if problem.samples(seed):
        starts, feasible = ranked_starts(problem.samples(seed)[0], nothing, seed)
        found = _from_sample(problem, starts[0, feasible[0]], seed) if feasible.any() else None
        if found and found.trustworthy_value:
            return found
    return best_of(problem, scout(problem, feasible_starts(problem, nothing, seed), seed))


def _from_sample(problem: Problem, starts: Array, seed: int) -> Solution | None:
    sample = problem.samples(seed)[0]
    peaks = scout(sample, starts, seed)
    good = regular(sample, peaks, np.zeros(len(peaks.value), dtype=int))
    # A sample can misrank maxima whose heights are close.
    close = peaks.value > peaks.value[good].max(initial=-np.inf) - np.sqrt(sample.n_rows)
    points = peaks.points[good & close][:4]
    if not good[0]:
        points = np.r_[points, _roughly_climbed(sample, starts[:2])[0]]
    peaks = _on_all_rows(problem, points, seed, skip=1)
    if not np.isfinite(peaks.value).any():
        # Rows outside the sample have ruled its maxima out, but may allow one of its starts.
        possible = starts[np.isfinite(problem.values(starts))]
        if not len(possible):
            return None
        peaks = ascend(problem, possible[:2])
    return best_of(problem, distinct(peaks))
