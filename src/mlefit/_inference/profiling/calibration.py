"""How far a profile must fall for its limits to cover, where the chi-square's fall would not."""

import math

import numpy as np

from mlefit._base import Array, row_lengths
from mlefit._errors import ModelError
from mlefit._inference.profiling.courses import Ray
from mlefit._inference.profiling.quantities import Profiler
from mlefit._result.record import Record
from mlefit._result.wald import normal_quantile, t_quantile
from mlefit._verdict.solution import NOT_SMOOTH

_NUDGE = 1e-2  # of the length over which the log-likelihood changes appreciably
_CLIFF = 1e4  # a fall within a nudge that stands for an impossible row


def on_support_edge(fit: Record) -> Array:
    """Which entries stop where a row would become impossible, and not on a mere kink."""
    likelihood, solution, _ = fit._live("This")
    edge, rough = np.zeros(len(fit._values), dtype=bool), fit._involved_in(NOT_SMOOTH)
    if solution.units is None or not rough.any():
        return edge
    for coordinate in np.flatnonzero(~solution.basis.any(axis=1)).tolist():
        move = np.eye(likelihood.size)[coordinate] * _NUDGE * solution.units[coordinate]
        if (
            likelihood.values(solution.point + np.array([move, -move])).min()
            < solution.value - _CLIFF
        ):
            edge[likelihood.layout.entries_of(coordinate, solution.point)] = True
    return edge & rough


def model_root(fit: Record) -> Array:
    """The root of the covariance that the likelihood's own curvature gives."""
    likelihood, solution, _ = fit._live("A profile")
    return likelihood.layout.push(solution.point, solution.basis)


def interval_roots(fit: Record, gradients: Array, errors: Array, level: float) -> Array:
    """The square root of twice the fall at each quantity's limits; NaN if no fall is known.

    Under a robust covariance, the ratio of the two variances scales the likelihood ratio, as in
    Rao and Scott's test. At the edge of a support the fall itself is exponentially distributed.
    """
    roots, moved = np.full(len(gradients), normal_quantile(level)), gradients != 0
    if (edge := on_support_edge(fit)).any():
        alone = moved.any(axis=1) & ~moved[:, ~edge].any(axis=1)
        roots[alone] = math.sqrt(-2 * math.log1p(-level))
    if not fit._estimator.robust:
        return roots
    ratios = errors / row_lengths(gradients @ model_root(fit))
    return np.where(errors > 0, t_quantile(level, fit._df_of(gradients, errors)) * ratios, np.nan)


def region_roots(fit: Record, pair: tuple[int, int], moves: Array, level: float) -> Array:
    """The same for a joint region, along each of some moves in a pair of entries."""
    if not fit._estimator.robust:
        return np.full(len(moves), math.sqrt(-2 * math.log1p(-level)))  # chi-square, 2 df
    entries, df = list(pair), math.nan
    errors = fit._errors[entries]
    if fit._freedom and abs(fit.correlation[pair]) < 1 - 1e-9:
        df = fit._freedom.joint(np.eye(len(fit._values))[entries])
    if not df > 1:
        raise no_robust_error(f"{fit.labels[pair[0]]} with {fit.labels[pair[1]]}", fit)
    robust, own = (
        row_lengths(moves / errors @ np.linalg.pinv(root[entries] / errors[:, None]).T)
        for root in (fit._root, model_root(fit))
    )
    hotelling = df * math.expm1(-2 * math.log1p(-level) / (df - 1))  # the quantile for two entries
    return math.sqrt(hotelling) * own / robust


def allow_for_flattening(profiler: Profiler, rays: list[Ray]) -> None:
    """Lower each ray's root to the mean of the profile's at the two Wald limits, if that is less.

    A scaled fall can lie far out, where a free scale soaks up the misfit and the profile flattens.
    This keeps the profile's skew, and gives a symmetric one exactly the Wald limits.
    """
    items, directions = np.array([r.item for r in rays]), np.array([r.direction for r in rays])
    errors = row_lengths(profiler.roots)
    whitening = np.linalg.pinv(np.nan_to_num(profiler.roots / errors[:, :, None]))[items]
    lengths = row_lengths((whitening @ (directions / errors[items])[:, :, None])[:, :, 0])
    moves = directions * (np.array([ray.root for ray in rays]) / lengths)[:, None]
    items, moves, point = np.r_[items, items], np.r_[moves, -moves], profiler.solution.point
    guesses = [point + profiler.tangents(items, moves), np.tile(point, (len(items), 1))]
    pinned = profiler.maximize(items, profiler.center[items] + moves, guesses)
    falls = np.where(pinned.settled, profiler.solution.value - pinned.value, np.nan)
    for ray, root in zip(rays, np.sqrt(2 * falls).reshape(2, -1).mean(axis=0)):
        if 0 < root < ray.root:
            ray.root = float(root)


def no_robust_error(name: str, fit: Record) -> ModelError:
    return ModelError(
        f"The fit's {fit._estimator.kind} covariance gives no error for {name}, by which to "
        'scale a profile. If the model itself can be trusted, profile with_covariance("hessian").'
    )
