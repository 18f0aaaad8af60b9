"""The smaller models inside a fit's own at which the chi-square distribution fails.

One lies on an edge, as the Poisson does in the negative binomial. In another some parameter has
no effect, as the place of a peak has none at a height of zero. They are found from the larger
model alone, because the smaller may be written in other terms, or come long after it is stored.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np

from mlefit._base import Array
from mlefit._climb.ascent import ascend
from mlefit._inference.comparison.ingredients import is_ready
from mlefit._likelihood.rows import RowLikelihood
from mlefit._model.vectors import Simplex
from mlefit._result.redundancy import sensitivity
from mlefit._verdict.solution import Solution

# Steps in a log or a logit. A hand-written formula may lose its digits early, and the weight of
# a component that lies far from the others matters until late.
_DEPTHS = np.array([0.0, 4, 8, 12, 16, 20, 28, 36, 100, 110, 600, 610])
_SETTLED = 2e-3  # a change in the log-likelihood between two depths that shows it has a limit
_CLOSE = 0.01  # of that change: near enough to the limit
_FADED = 0.1  # of a slope between two depths, over which a lost parameter's falls by exp(4)
_VANISHED = 1e-12  # of a slope at the start
_MOST_ENTRIES = 32  # of each kind to examine; the first ones of every parameter go first
_MOST_IN_PAIRS = 12
_MOST_FACES = 16
_MOST_ITERATIONS = 50


@dataclass(frozen=True)
class Face:
    """A model that is left when some entries are held.

    Attributes:
        labels: the entries that are held.
        side: -1 at a lower bound, 1 at an upper one, and 0 at a value of zero inside the range.
        loglik: its maximum.
        lost: the entries that have no effect in it.
    """

    labels: Sequence[str]
    side: int
    loglik: float
    lost: Sequence[str]


class _Approach(NamedTuple):
    entries: Sequence[int]
    side: int
    points: Array  # ever nearer to the face
    held: Sequence[int]  # the coordinates that keep a climb on it
    moved: Sequence[int]


def faces_of(likelihood: RowLikelihood, solution: Solution) -> list[Face]:
    """Screen the candidates on a sample, and maximise over all rows on those that pass."""
    if not likelihood.size or not solution.trustworthy_value:
        return []
    sample, labels = (likelihood.samples(0) or [likelihood])[0], likelihood.layout.entries.labels
    start = _beside_the_estimates(likelihood, solution)
    edges = (_confirmed(likelihood, near) for near in _limits(sample, start))
    zeros = () if is_ready(likelihood.model) else _zeros(sample, start)
    faces: list[Face] = []
    for approach in (near for group in (edges, zeros) for near in group if near):
        lost = _lost(sample, approach)
        held = np.isin(np.arange(likelihood.size), [*approach.held, *lost])
        point = approach.points[-1:]
        if held.all():
            height = likelihood.values(point)[0]
        else:
            height = ascend(
                likelihood, point, None, held[None], max_iterations=_MOST_ITERATIONS
            ).value[0]
        if -np.inf < height < solution.value + 1:  # a higher one is lost digits
            named = {e for coordinate in lost for e in _entries_of(likelihood, coordinate, start)}
            held_labels = [labels[entry] for entry in approach.entries]
            lost_labels = [labels[entry] for entry in sorted(named)]
            faces.append(Face(held_labels, approach.side, float(height), lost_labels))
        if len(faces) == _MOST_FACES:
            break
    return faces


def _entries_of(likelihood: RowLikelihood, coordinate: int, point: Array) -> list[int]:
    """Of the two neighbours that share a gap in an ordered vector, the last one."""
    return likelihood.layout.entries_of(coordinate, point)[-1:]


def _beside_the_estimates(likelihood: RowLikelihood, solution: Solution) -> Array:
    """A point off the maximum, where a slope is zero only if its parameter has no effect."""
    step = solution.basis @ np.random.default_rng(0).normal(size=likelihood.size) / likelihood.size
    step = np.where(likelihood.layout.logarithmic, step.clip(-0.1, 0.1), step)
    point = solution.foothold
    return point + step if np.isfinite(likelihood.values((point + step)[None])[0]) else point


def _first_entries(likelihood: RowLikelihood, wanted: Array) -> list[int]:
    entries = likelihood.layout.entries
    place = np.concatenate([np.arange(at.stop - at.start) for at in entries.slices.values()])
    found = np.flatnonzero(wanted & np.isnan(likelihood.layout.fixed))
    return sorted(found[np.argsort(place[found], kind="stable")][:_MOST_ENTRIES].tolist())


def _limits(likelihood: RowLikelihood, start: Array) -> Iterator[_Approach]:
    """The ends of entries' ranges, finite or not, at which the log-likelihood has a limit."""
    layout = likelihood.layout
    bounded = np.isfinite(layout.entries.low) | np.isfinite(layout.entries.high)
    # In a wide model, only an intercept is likely to stand for the log of something.
    leading = np.isin(np.arange(len(bounded)), [piece.start for piece in layout.pieces])
    real = ~bounded & (leading | (layout.size <= _MOST_ENTRIES))
    for entry in _first_entries(likelihood, bounded) + _first_entries(likelihood, real):
        for side in (-1, 1):
            moved, sign = np.flatnonzero(layout.owners == entry), side
            piece = next(p for p in layout.pieces[::-1] if p.start <= entry)
            if isinstance(piece.constraint, Simplex) and side < 0 and piece.size:
                own = np.arange(likelihood.size)[layout.coordinates[piece.name]]
                place = np.isnan(layout.fixed[piece.start : entry]).sum()
                # The coordinates are log-odds against the last entry.
                moved, sign = (own[[place]], -1) if place < len(own) else (own, 1)
            if len(moved):
                points = np.tile(start, (len(_DEPTHS), 1))
                points[:, moved] += sign * _DEPTHS[:, None]
                whole = _Approach([entry], side, points, moved[:1].tolist(), moved.tolist())
                if near := _settled(likelihood, whole):
                    yield near


def _changes(likelihood: RowLikelihood, points: Array) -> Array:
    """From each point to the next, in units of the change that shows a limit."""
    changes = np.nan_to_num(np.abs(np.diff(likelihood.values(points))), nan=np.inf, posinf=np.inf)
    return changes / (_SETTLED * max(1, likelihood.n_rows / 1024))


def _settled(likelihood: RowLikelihood, approach: _Approach) -> _Approach | None:
    """The approach up to where the log-likelihood has reached its limit, if it has one."""
    changes = _changes(likelihood, approach.points)
    if not (changes < 1).any():
        return None
    last = int(np.argmax(changes < 1))
    # A real parameter in large units also changes little, but by no less from step to step.
    is_log = likelihood.layout.logarithmic[list(approach.held)].all()
    if not is_log and not changes[last:].min() < _FADED * changes[: last + 1].max():
        return None
    # Go on while that gains digits, and no farther: slopes must still show.
    while last + 1 < len(changes) and changes[last] > max(changes[last + 1], _CLOSE):
        last += 1
    return approach._replace(points=approach.points[[0, last, last + 1]])


def _confirmed(likelihood: RowLikelihood, approach: _Approach) -> _Approach | None:
    """The approach, if the rows outside the sample allow its limit too."""
    return approach if _changes(likelihood, approach.points[-2:])[0] < 1 / _CLOSE else None


def _zeros(likelihood: RowLikelihood, start: Array) -> Iterator[_Approach]:
    """Entries, alone or in pairs like a wave's two amplitudes, whose zero silences another."""
    layout = likelihood.layout
    inside = (layout.entries.low < 0) & (layout.entries.high > 0)
    simple = [e for e in _first_entries(likelihood, inside) if e in layout.owners]
    pairs = combinations(simple, 2) if len(simple) <= _MOST_IN_PAIRS else ()
    at_zero = layout.free(np.where(inside, 0.0, layout.natural(start)))
    silencing: set[int] = set()
    for entries in (*((entry,) for entry in simple), *pairs):
        if silencing.isdisjoint(entries):
            moved = np.isin(layout.owners, entries)
            held = np.flatnonzero(moved).tolist()
            approach = _Approach(
                entries, 0, np.array([start, np.where(moved, at_zero, start)]), held, held
            )
            if _lost(likelihood, approach):
                silencing.update(entries if len(entries) == 1 else ())
                yield approach


def _lost(likelihood: RowLikelihood, approach: _Approach) -> list[int]:
    """The coordinates whose slopes fade away on the approach."""
    values, slopes = likelihood.gradients(approach.points)
    first, before, after = np.abs(slopes[[0, -2, -1]])
    faded = (after < _VANISHED * first) | ((after < _FADED * before) & bool(approach.side))
    faded[list(approach.moved)] = False
    return np.flatnonzero(faded & np.isfinite(values).all()).tolist()


def edge_correlation(
    likelihood: RowLikelihood, solution: Solution, faces: Sequence[Face]
) -> dict[str, dict[str, float]]:
    """The correlations that the entries with edges would have if they had no bounds."""
    layout = likelihood.layout
    labels = list(dict.fromkeys(f.labels[0] for f in faces if f.side and not f.lost))
    if len(labels) < 2 or layout.coupled:
        return {}
    natural, point = likelihood.with_layout(layout.unconstrained()), layout.natural(solution.point)
    free = np.flatnonzero(np.isnan(layout.fixed))
    at = np.searchsorted(free, [layout.entries.labels.index(label) for label in labels])
    directions = np.eye(len(point))[:, free]
    covariance = _inverse(-natural.derivatives(point[None]).hessian[0][np.ix_(free, free)])
    if covariance is None and likelihood.has_scores:
        covariance = _inverse(sensitivity(natural, point, directions))
    if covariance is None:
        return {}
    errors = np.sqrt(covariance.diagonal()[at])
    correlation = covariance[np.ix_(at, at)] / np.outer(errors, errors)
    return {label: dict(zip(labels, row.tolist())) for label, row in zip(labels, correlation)}


def _inverse(information: Array) -> Array | None:
    """Up to each coordinate's scale, and over any aliased columns; None if it is indefinite."""
    scale = np.sqrt(np.abs(information.diagonal()))
    scale[scale == 0] = 1
    scaled = information / np.outer(scale, scale)
    if not np.isfinite(scaled).all() or np.linalg.eigvalsh(scaled)[0] < -1e-9:
        return None
    return np.linalg.pinv(scaled, 1e-12, hermitian=True)
