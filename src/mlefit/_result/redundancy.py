"""Count a fit's parameters, leaving out those that no value of the others makes felt.

An aliased column is redundant everywhere. The place of a peak whose share is estimated at zero
is flat only there, and was free to improve the fit, so it counts. The two are told apart by the
rank of the rows' scores at points away from the estimates.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from mlefit._base import Array
from mlefit._likelihood.rows import RowLikelihood
from mlefit._verdict.solution import NO_MAXIMUM, NOT_IDENTIFIED, Solution

_DEPENDENT = 1e-12  # an eigenvalue of the scores' correlations that is only rounding
_MIDDLE = 2.0  # logs and logits within this of zero are well away from their bounds


def count_parameters(likelihood: RowLikelihood, solution: Solution) -> float:
    """Less what a penalty determines: its share of the information in each direction."""
    count, basis = _count_unaliased(likelihood, solution), solution.basis
    if not likelihood.model.is_penalized or not basis.any():
        return count
    shares = np.linalg.eigvalsh(np.nan_to_num(likelihood.penalty(solution.point, basis)))
    return count - float(shares.clip(0, 1).sum())


def _count_unaliased(likelihood: RowLikelihood, solution: Solution) -> int:
    """The number of free parameters, less the redundant ones: R's rank, for a regression."""
    kinds = {finding.kind for finding in solution.findings}
    if not kinds & {NOT_IDENTIFIED, NO_MAXIMUM} or not solution.trustworthy_value:
        return likelihood.size
    regular = solution.basis[:, solution.basis.any(axis=0)]
    held = np.asarray(~regular.any(axis=1))
    directions = np.c_[regular, np.eye(likelihood.size)[:, held]]
    counts = []
    for point in _general_points(likelihood, solution, regular, held):
        if np.isfinite(likelihood.values(point[None])[0]):
            counts.append(count_dependent(sensitivity(likelihood, point, directions)))
            if not counts[-1]:
                break
    return likelihood.size - min(int(held.sum()), min(counts, default=0))


def _general_points(
    likelihood: RowLikelihood, solution: Solution, regular: Array, held: Array
) -> Iterator[Array]:
    """Points at which nothing vanishes by coincidence, or by lying at an edge."""
    random, logarithmic = np.random.default_rng(0), likelihood.layout.logarithmic
    step = regular @ random.normal(size=regular.shape[1]) / np.sqrt(likelihood.size)
    step = np.where(logarithmic, step.clip(-1, 1), step)
    step += held * logarithmic * random.uniform(0.1, 0.5, likelihood.size)
    point = solution.foothold + step
    yield point
    yield solution.point + step / 100  # in case the first is outside the support
    if any(finding.kind != NOT_IDENTIFIED for finding in solution.findings):
        middle = np.where(held & logarithmic, point.clip(-_MIDDLE, _MIDDLE), point)
        yield middle
        yield np.where(logarithmic, middle, point / (1 + np.abs(point).max()))


def sensitivity(likelihood: RowLikelihood, point: Array, directions: Array) -> Array:
    """A symmetric matrix that is singular along whatever changes no row's log-density."""
    if not likelihood.has_scores:
        return likelihood.derivatives(point[None], basis=directions).hessian[0]
    products = np.sum(likelihood.map(partial(_cross_products, point, directions)), axis=0)
    return products + likelihood.known_information(point, directions)


def _cross_products(point: Array, directions: Array, part: RowLikelihood) -> Array:
    return sum(scores.T @ scores for _, scores in part.scores(point, directions))  # type: ignore[return-value]


def count_dependent(matrix: Array) -> int:
    """The size of a symmetric matrix less its rank, whatever the units of its coordinates."""
    if not np.isfinite(matrix).all():
        return len(matrix)
    scale = np.sqrt(np.abs(matrix.diagonal()))
    scale[scale == 0] = 1
    return int((np.abs(np.linalg.eigvalsh(matrix / scale / scale[:, None])) < _DEPENDENT).sum())
