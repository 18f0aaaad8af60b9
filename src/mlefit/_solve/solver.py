"""The whole path from a likelihood, a start and an optimizer to a solution."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import numpy as np

from mlefit._base import Array
from mlefit._climb.ascent import ascend
from mlefit._likelihood import faults
from mlefit._likelihood.exactness import integration_error
from mlefit._likelihood.rows import RowLikelihood
from mlefit._solve.artefacts import are_genuine
from mlefit._solve.candidates import Candidates
from mlefit._solve.choice import best_of, distinct
from mlefit._solve.integrals import check_smoothness, with_enough_nodes
from mlefit._solve.maximum import maximize
from mlefit._solve.nodes import refine_at
from mlefit._solve.objective import run_optimizer
from mlefit._solve.search import SEARCH_ITERATIONS
from mlefit._threads import serial_blas
from mlefit._verdict.diagnosis import unconverged
from mlefit._verdict.probes import regular
from mlefit._verdict.solution import APPROXIMATE, MANY_MAXIMA, SAME_HEIGHT, Finding, Solution, Stage
from mlefit.optimizers import Newton, Optimizer

_STILL_IN_THE_RACE = 20.0  # below the best maximum, under too few nodes
_HARMLESS_SHIFT = 0.01  # standard errors
_TINY_WORK = 4096  # rows times parameters
_TINY_HESSIAN, _HUGE_HESSIAN = 16, 1500  # parameters


def solve(
    likelihood: RowLikelihood,
    given: Array,
    optimizer: Optimizer,
    finish: bool,
    search: bool,
    seed: int,
) -> Solution:
    """Maximise, with the coordinates in `given` that are not NaN as a hint."""

    def again(rough: Solution) -> Solution:
        """With more nodes, from each maximum that fewer led to."""
        if not likelihood.size:
            return nothing_to_fit(likelihood)
        others = (
            point for point, value in rough.others if value > rough.value - _STILL_IN_THE_RACE
        )
        starts = np.array([rough.foothold, *others])
        peaks = ascend(likelihood, starts, max_iterations=SEARCH_ITERATIONS)
        peaks = peaks[are_genuine(likelihood, peaks, peaks[:1])]
        best = best_of(likelihood, distinct(likelihood, peaks, None))
        unsearched = tuple(own for own in rough.findings if own.kind == MANY_MAXIMA)
        return replace(best, findings=best.findings or unsearched, notes=rough.notes)

    check_smoothness(likelihood, seed)
    if not likelihood.size:
        return with_enough_nodes(likelihood, nothing_to_fit(likelihood), again)
    stages: tuple[Stage, ...] = ()
    if optimizer != Newton() or not finish:
        stage = run_optimizer(likelihood, optimizer, _feasible_start(likelihood, given, seed))
        while refine_at(likelihood, stage.point):
            stage = run_optimizer(likelihood, optimizer, stage.point)
        stages, likelihood.evaluations = (stage,), 0
        if not finish:
            unmoved = lambda _: _as_it_stands(likelihood, stage.point)
            return replace(with_enough_nodes(likelihood, unmoved(None), unmoved), stages=stages)
        given = stage.point if np.isfinite(stage.value) else given
    with suiting_threads(likelihood):
        solution = maximize(likelihood, given, seed, search)
        solution = with_enough_nodes(likelihood, solution, again)
    faults.check_indexes(likelihood, solution.point[None])
    solution = with_integrals_checked(likelihood, solution)
    last = Stage(Newton.name, solution.point, solution.value, likelihood.evaluations)
    notes = solution.notes + _method_note(likelihood, solution)
    return replace(solution, stages=(*stages, last), notes=notes)


def with_integrals_checked(likelihood: RowLikelihood, solution: Solution) -> Solution:
    """The solution, or the finding that the error of its integrals could have moved it."""
    if not integration_error(likelihood, solution.point, solution.basis) > _HARMLESS_SHIFT:
        return solution
    free = likelihood.layout.free_entries
    return replace(solution, findings=(Finding(APPROXIMATE, free), *solution.findings))


def suiting_threads(likelihood: RowLikelihood) -> AbstractContextManager[None]:
    """BLAS keeps to one thread by itself on tiny work, and its threads pay only on huge work."""
    tiny = likelihood.n_rows * likelihood.size < _TINY_WORK and likelihood.size < _TINY_HESSIAN
    return nullcontext() if tiny or likelihood.size > _HUGE_HESSIAN else serial_blas


def nothing_to_fit(likelihood: RowLikelihood) -> Solution:
    """The solution when every parameter is fixed."""
    points = np.zeros((1, 0))
    if not np.isfinite(value := likelihood.values(points)[0]):
        raise likelihood.impossible(points)
    faults.check_indexes(likelihood, points)
    return Solution(points[0], float(value), np.zeros((0, 0)))


def _feasible_start(likelihood: RowLikelihood, given: Array, seed: int) -> Array:
    if not np.isnan(given).any() and np.isfinite(likelihood.values(given[None])[0]):
        return given
    return Candidates(
        likelihood, given if np.isnan(given).any() else given * np.nan, seed
    ).starts()[0]


def _method_note(likelihood: RowLikelihood, solution: Solution) -> tuple[str, ...]:
    if not likelihood.differenced or solution.findings:
        return ()
    likelihood.differenced = False
    likelihood.derivatives(solution.point[None])
    if not likelihood.differenced:
        return ()
    reason = likelihood.explain_derivatives(solution.point)
    return (f"Derivatives are finite differences. {reason}.",)


def _as_it_stands(likelihood: RowLikelihood, point: Array) -> Solution:
    """The verdict on a point, with no further climbing."""
    faults.check_indexes(likelihood, point[None])
    peak = ascend(likelihood, point[None], max_iterations=0)
    if regular(likelihood, peak, None)[0]:
        return replace(Solution.at(peak, 0), point=point)
    if np.isfinite(peak.gradient).all() and np.isfinite(peak.value[0]):
        reached = best_of(likelihood, ascend(likelihood, point[None]))
        if reached.findings and reached.value < peak.value[0] + SAME_HEIGHT:
            return replace(reached, point=point, value=float(peak.value[0]))
    return unconverged(likelihood, point)
