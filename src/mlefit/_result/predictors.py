"""Find the coordinates that act on each row through one number, as a predictor's coefficients do.

Their scores are the row's residual times its covariates. So they all change by one factor when the
response does, and also when the parameters do if the predictor is linear.
"""

from dataclasses import dataclass, replace

import numpy as np

from mlefit._base import Array
from mlefit._likelihood.layout import Layout
from mlefit._likelihood.rows import RowLikelihood

_SAMPLE = 2048  # rows
_REACH = 0.5  # standard errors out, where no residual is zero by construction
_SAME_FACTOR = 1e-6
_STRAY_ROWS = 0.02  # the share that may disagree, having lost their digits to cancellation
_MOST_PREDICTORS = 12  # each costs passes over the rows


@dataclass
class Predictor:
    """Some coordinates, with the factors by which each sampled row's residual changed."""

    coordinates: list[int]
    factors: Array  # under other parameters, and under another response; NaN where unknown
    linear: bool = True  # in the natural entries
    additive: bool = False  # whether several of them act on one row

    def matches(self, factors: Array) -> Array:
        """For both changes: 1 if the factors agree, -1 if not, and 0 if no row has both."""
        gaps = np.abs(factors / self.factors - 1)
        shared, strays = (~np.isnan(gaps)).sum(axis=1), (gaps > _SAME_FACTOR).sum(axis=1)
        return np.where(strays > _STRAY_ROWS * shared, -1, np.sign(shared))


def natural_slopes(layout: Layout, point: Array) -> Array:
    """The slope of each coordinate's own entry, or 1 in a coupled constraint."""
    slopes = layout.push(point, np.ones((layout.size, 1)))[layout.owners, 0]
    return np.where(layout.owners >= 0, slopes, 1.0)


def find_predictors(likelihood: RowLikelihood, point: Array, basis: Array) -> list[Predictor]:
    """Group the coordinates that `basis` moves."""
    active = np.flatnonzero(basis.any(axis=1))
    if len(active) == 1:
        return [Predictor(active.tolist(), np.zeros((2, 0)))]
    shares = np.random.default_rng(0).normal(size=basis.shape[1])
    move = _REACH * basis @ shares / np.linalg.norm(shares)
    factors = np.concatenate(likelihood.map(lambda part: _factors(part, point, move)), axis=2)
    found: list[Predictor] = []
    # Dense columns go first, for the sparse ones to be compared with.
    for coordinate in active[np.argsort(np.isnan(factors[active, 0]).sum(axis=1), kind="stable")]:
        _place(int(coordinate), factors[coordinate], found)
    found.sort(key=lambda predictor: -len(predictor.coordinates))
    for extra in found[_MOST_PREDICTORS:]:
        found[_MOST_PREDICTORS - 1].coordinates += extra.coordinates
        found[_MOST_PREDICTORS - 1].linear = False
    return found[:_MOST_PREDICTORS]


def _place(coordinate: int, factors: Array, found: list[Predictor]) -> None:
    """Join a predictor that agrees, or else one that acts on other rows, or else start one."""
    matches = np.reshape([predictor.matches(factors) for predictor in found], (-1, 2))
    by_parameters, by_response = matches.T
    choices = np.flatnonzero(np.r_[by_parameters > 0, by_response > 0, by_parameters == 0])
    if not len(choices):
        found.append(Predictor([coordinate], factors))
        return
    index = choices[0] % len(found)
    predictor = found[index]
    predictor.coordinates.append(coordinate)
    predictor.factors = np.where(np.isnan(predictor.factors), factors, predictor.factors)
    predictor.linear &= bool(by_parameters[index] >= 0)
    predictor.additive |= bool(by_parameters[index] > 0)


def _factors(likelihood: RowLikelihood, point: Array, move: Array) -> Array:
    """How the scores change, by coordinate, kind of change and sampled row."""
    sample = sample_of(likelihood)
    for _ in range(30):
        if np.isfinite(sample.values(np.array([point + move, point - move]))).all():
            break
        move = move / 2
    here = _scores(sample, point + move)
    if sample is not likelihood and (unseen := (move != 0) & ~here.any(axis=0)).any():
        sample = sample_of(likelihood, _rows_acted_on(likelihood, point + move, unseen))
        here = _scores(sample, point + move)
    other = with_other_response(sample, point + move)
    changed = _scores(other, point + move) if other else here
    factors = np.array([_scores(sample, point - move) / here, changed / here])
    factors[1, changed == here] = np.nan
    return np.where(np.isfinite(factors) & (factors != 0), factors, np.nan).transpose(2, 0, 1)


def _scores(likelihood: RowLikelihood, point: Array) -> Array:
    blocks = [scores for _, scores in likelihood.scores(point, np.eye(likelihood.size))]
    return np.concatenate(blocks) / natural_slopes(likelihood.layout, point)


def sample_of(likelihood: RowLikelihood, extra: Array | None = None) -> RowLikelihood:
    """Rows from all over the data, and the `extra` ones."""
    if likelihood.model.joint or likelihood.n_rows <= _SAMPLE:
        return likelihood
    rows = np.random.default_rng(0).choice(likelihood.n_rows, _SAMPLE, replace=False)
    return likelihood.on(likelihood.table.take(np.union1d(rows, rows if extra is None else extra)))


def _rows_acted_on(likelihood: RowLikelihood, point: Array, coordinates: Array) -> Array:
    """For each of some coordinates, the first row in which it has a score."""
    first = np.full(coordinates.sum(), -1)
    for at, scores in likelihood.scores(point, np.eye(likelihood.size)[:, coordinates]):
        new = (first < 0) & scores.any(axis=0)
        first[new] = at.start + (scores[:, new] != 0).argmax(axis=0)
    return first[first >= 0]


def with_other_response(
    likelihood: RowLikelihood, point: Array, rank: int = 0
) -> RowLikelihood | None:
    """Every row with another of the data's responses, if the model allows that at a point.

    It is the one of this `rank` among those that differ from the row's own. The least are the
    likeliest to be allowed.
    """
    name, table = likelihood.model.response, likelihood.table
    response = table.columns.get(name)
    if likelihood.model.joint or response is None or response.ndim > 1:
        return None
    if len(values := np.unique(response)) < 2:
        return None
    rank = min(rank, len(values) - 2)
    changed = np.asarray(np.where(response > values[rank], values[rank], values[rank + 1]))
    other = likelihood.on(replace(table, columns={**table.columns, name: changed}))
    return other if np.isfinite(other.values(point[None])[0]) else None
