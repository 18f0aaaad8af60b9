"""Where the null of a Wald test lies: on a bound, or where the data lose their hold on an entry."""

import contextlib
from itertools import compress
from typing import NamedTuple

import numpy as np

from mlefit._base import Array, row_lengths
from mlefit._inference.comparison.footing import footing_of
from mlefit._inference.functions.delta import entry_moves
from mlefit._inference.functions.formula import Formula
from mlefit._inference.profiling.calibration import model_root
from mlefit._likelihood.rows import RowLikelihood
from mlefit._result.covariance import outer_products
from mlefit._result.record import Record

_MOST_STEPS = 60  # a square's root is only halved by each
_ON_EDGE = 1e-6  # standard errors
_NEAR, _NEARER = 1e-3, 1e-7  # shares of the way from the null to the estimates
_FADED = 1e-6  # information that vanishes at the null falls by 1e-8 between those two
_EXPLODED = 1e9  # a rise beside which a fall cannot be told from rounding
_DIVERGED = 4.0  # a log that runs off moves by 9 between them


class Place(NamedTuple):
    """All are empty for a regular null."""

    edges: list[str]
    covariance: Array  # of the distances from those edges, up to scale
    lost: list[str]  # entries that the null leaves without effect
    level: bool = False  # whether the likelihood is level in a restriction itself


def place_of_null(fit: Record, formula: Formula) -> Place:
    """A stored fit has no likelihood to ask, and knows only single entries' bounds and zeros."""
    root = fit._root if fit._source is None else model_root(fit)
    if (null := _towards_null(fit, formula, root, 0.0)) is None:
        return Place([], np.zeros((0, 0)), [])
    bounds = ((1, fit._entries.low), (-1, fit._entries.high))
    normals = {
        fit.labels[entry]: sign * fit._root[entry]
        for sign, bound in bounds
        for entry in np.flatnonzero(np.abs(null - bound) < _ON_EDGE * fit._errors)
    }
    lost, level = list[str](), False
    if fit._source and (points := _approach(fit, formula, root)):
        normals |= _at_infinity(fit, *points)
        lost, level = _faded(fit, formula, root, points)
    elif not fit._source:
        lost = _lost_as_stored(fit, null)
    edges: list[str] = []
    rows = np.zeros((0, fit._root.shape[1]))
    for label, normal in normals.items():
        # One of two proportions at zero and the other at one make a single edge.
        more = np.vstack([rows, normal / row_lengths(normal)])
        if np.linalg.matrix_rank(more, _ON_EDGE) > len(rows):
            edges, rows = [*edges, label], more
    return Place(edges, rows @ rows.T, lost, level)


def _lost_as_stored(fit: Record, null: Array) -> list[str]:
    places = {-1: fit._entries.low, 0: 0.0, 1: fit._entries.high}
    for face in footing.faces if (footing := footing_of(fit)) else ():
        reached = np.abs(null - places[face.side]) < _ON_EDGE * fit._errors
        if face.lost and set(face.labels) <= set(compress(fit.labels, reached)):
            return list(face.lost)
    return []


def _towards_null(fit: Record, formula: Formula, root: Array, share: float) -> Array | None:
    """Nearby entries at which the function has this share of its value, by Gauss-Newton steps."""
    entries = fit._values
    values, jacobian = formula.at(entries)
    errors, target = row_lengths(np.where(fit._fixed, 0, jacobian) @ root), share * values
    tested = _tested_part(fit, formula, root)
    for moves in (root, *[tested] * _MOST_STEPS):
        slopes = np.where(fit._fixed, 0, jacobian) @ moves / errors[:, None]
        if not np.isfinite(slopes).all():
            break
        step = np.linalg.lstsq(slopes, (target - values) / errors)[0]
        if not row_lengths(step) > 1e-11:
            break
        for fraction in 0.5 ** np.arange(10):
            values, jacobian = formula.at(moved := entries + fraction * moves @ step)
            if np.isfinite(values).all():
                break
        entries = moved
    return entries if (np.abs(values - target) < _ON_EDGE * errors).all() else None


def _approach(fit: Record, formula: Formula, root: Array) -> list[Array]:
    """Two points ever nearer to the null, or none if it is outside the constraints."""
    likelihood, solution, _ = fit._live("A test")
    involved, points = formula.at(fit._values)[1].any(axis=0), []
    for share in (_NEAR, _NEARER):
        if (entries := _towards_null(fit, formula, root, share)) is None:
            return []
        # A straight line may take an entry that is not tested out of its range.
        point = likelihood.layout.free(entries)
        point = np.where(np.isnan(point) | ~solution.basis.any(axis=1), solution.point, point)
        if (np.abs(likelihood.layout.natural(point) - entries) > 1e-4 * fit._errors)[
            involved
        ].any():
            return []
        points.append(point)
    return points


def _at_infinity(fit: Record, near: Array, nearer: Array) -> dict[str, Array]:
    """The normals of edges that an entry runs off to, as Student's df does if 1 / df is tested."""
    layout = fit._live("A test").likelihood.layout
    rising = (nearer - near > _DIVERGED) & layout.logarithmic & (layout.owners >= 0)
    entries = [entry for entry in layout.owners[rising] if np.isinf(fit._entries.high[entry])]
    return {fit.labels[entry]: -fit._root[entry] for entry in entries}


def _tested_part(fit: Record, formula: Formula, root: Array) -> Array:
    """Moves of the tested parameters alone. A long correction must not drag the others along."""
    jacobian, part = formula.at(fit._values)[1], np.zeros_like(root)
    for at in fit._entries.slices.values():
        part[at] = root[at] * jacobian[:, at].any()
    return part


def _faded(
    fit: Record, formula: Formula, root: Array, points: list[Array]
) -> tuple[list[str], bool]:
    """The `lost` and `level` of a `Place`, from the scores' spread on the approach."""
    likelihood = fit._live("A test").likelihood
    errors = row_lengths(np.where(fit._fixed, 0, formula.at(fit._values)[1]) @ root)

    def slopes(entries: Array) -> Array:
        return np.where(fit._fixed, 0, formula.at(entries)[1]) @ root / errors[:, None]

    # The first directions change the function as much at both points; the others leave it be.
    size, tested = len(formula.entries.labels), _tested_part(fit, formula, root)
    axes, spreads = np.linalg.svd(slopes(fit._values))[2].T, []
    wanted = slopes(fit._values) @ axes * (np.arange(len(axes)) < size)
    for point in points:
        if not np.isfinite(local := slopes(likelihood.layout.natural(point))).all():
            return [], False
        moves = root @ axes + tested @ np.linalg.pinv(local) @ (wanted - local @ axes)
        spreads.append(
            _spread(likelihood, point, entry_moves(likelihood.layout, point) @ moves, size)
        )
    near, nearer = spreads
    if not np.isfinite(near + nearer).all():
        return [], False
    if (moves := _fading(near[size:, size:], nearer[size:, size:])).size:
        shares = row_lengths(root @ axes[:, size:] @ moves) / row_lengths(root)
        return list(compress(fit.labels, shares > 0.9 * np.nanmax(shares))), False
    return [], bool(_fading(near, nearer).size)


def _spread(likelihood: RowLikelihood, point: Array, basis: Array, tested: int) -> Array:
    """How much the likelihood changes along each direction."""
    if not np.isfinite(likelihood.values(point[None])[0]):
        return np.full((basis.shape[1],) * 2, np.nan)
    if likelihood.has_scores:
        known = likelihood.known_information(point, basis)
        return outer_products(likelihood, point, basis, 1) + known
    # A total has only its curvature, which next to a bound says nothing of the tested directions.
    spread, others = np.eye(basis.shape[1]), basis[:, tested:]
    curvature = others.T @ likelihood.derivatives(point[None]).hessian[0] @ others
    spread[tested:, tested:] = curvature @ curvature
    return spread


def _fading(before: Array, after: Array) -> Array:
    """As orthonormal columns, the directions in which one spread all but vanishes in another."""
    with contextlib.suppress(np.linalg.LinAlgError):
        np.linalg.cholesky(after - _FADED * before)  # the quick way to show that there are none
        return np.zeros((len(before), 0))
    values, vectors = np.linalg.eigh(before)
    informed = values > 1e-13 * values.max(initial=0)
    whitening = vectors[:, informed] / np.sqrt(values[informed])
    ratios, vectors = np.linalg.eigh(whitening.T @ after @ whitening)
    faded = (ratios < _FADED) & (ratios.max(initial=0) < _EXPLODED)
    return np.linalg.qr(whitening @ vectors[:, faded])[0]
