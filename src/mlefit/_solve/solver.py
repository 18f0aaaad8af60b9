"""The whole path from a problem, a start and an optimizer to a solution."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import numpy as np

from mlefit._base import Array
from mlefit._climb.ascent import ascend
from mlefit._problem import faults
from mlefit._problem.problem import Problem
from mlefit._solve.candidates import Candidates
from mlefit._solve.choice import best_of
from mlefit._solve.maximum import maximize
from mlefit._solve.objective import run_optimizer
from mlefit._threads import serial_blas
from mlefit._verdict.diagnosis import unconverged
from mlefit._verdict.probes import regular
from mlefit._verdict.solution import SAME_HEIGHT, Solution, Stage
from mlefit.optimizers import Newton, Optimizer

_TINY_WORK = 4096  # rows times parameters
_TINY_HESSIAN, _HUGE_HESSIAN = 16, 1500  # parameters


def solve(
    problem: Problem, given: Array, optimizer: Optimizer, finish: bool, search: bool, seed: int
) -> Solution:
    """Maximise, with the coordinates in `given` that are not NaN as a hint."""
    if not problem.size:
        return nothing_to_fit(problem)
    stages: tuple[Stage, ...] = ()
    if optimizer != Newton() or not finish:
        stage = run_optimizer(problem, optimizer, _feasible_start(problem, given, seed))
        stages, problem.evaluations = (stage,), 0
        if not finish:
            return replace(_as_it_stands(problem, stage.point), stages=stages)
        given = stage.point if np.isfinite(stage.value) else given
    with suiting_threads(problem):
        solution = maximize(problem, given, seed, search)
    faults.check_indexes(problem, solution.point[None])
    last = Stage(Newton.name, solution.point, solution.value, problem.evaluations)
    notes = solution.notes + _method_note(problem, solution)
    return replace(solution, stages=(*stages, last), notes=notes)


def suiting_threads(problem: Problem) -> AbstractContextManager[None]:
    """BLAS keeps to one thread by itself on tiny work, and its threads pay only on huge work."""
    tiny = problem.n_rows * problem.size < _TINY_WORK and problem.size < _TINY_HESSIAN
    return nullcontext() if tiny or problem.size > _HUGE_HESSIAN else serial_blas


def nothing_to_fit(problem: Problem) -> Solution:
    """The solution when every parameter is fixed."""
    points = np.zeros((1, 0))
    if not np.isfinite(value := problem.values(points)[0]):
        raise problem.impossible(points)
    faults.check_indexes(problem, points)
    return Solution(points[0], float(value), np.zeros((0, 0)))


def _feasible_start(problem: Problem, given: Array, seed: int) -> Array:
    if not np.isnan(given).any() and np.isfinite(problem.values(given[None])[0]):
        return given
    return Candidates(problem, given if np.isnan(given).any() else given * np.nan, seed).starts()[0]


def _method_note(problem: Problem, solution: Solution) -> tuple[str, ...]:
    if not problem.differenced or solution.findings:
        return ()
    problem.differenced = False
    problem.derivatives(solution.point[None])
    if not problem.differenced:
        return ()
    reason = faults.explain_derivatives(problem, solution.point)
    return (f"Derivatives are finite differences. {reason}.",)


def _as_it_stands(problem: Problem, point: Array) -> Solution:
    """The verdict on a point, with no further climbing."""
    faults.check_indexes(problem, point[None])
    peak = ascend(problem, point[None], max_iterations=0)
    if regular(problem, peak, None)[0]:
        return replace(Solution.at(peak, 0), point=point)
    if np.isfinite(peak.gradient).all() and np.isfinite(peak.value[0]):
        reached = best_of(problem, ascend(problem, point[None]))
        if reached.findings and reached.value < peak.value[0] + SAME_HEIGHT:
            return replace(reached, point=point, value=float(peak.value[0]))
    return unconverged(problem, point)
