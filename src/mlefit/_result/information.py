"""A working information for each row, from which leverages are measured.

A row's observed information will not do: between a mean and a scale it is the residual's noise,
and makes the whole indefinite. So each predictor gets the outer product of the row's covariates,
times the curvature in that predictor, and the terms between predictors are left out.

In a GLM with any link, the curvature is a straight line in the score as the response changes. Its
value at a score of zero is the expected information, and is used wherever there is such a line.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import scipy

from mlefit._backend.local import FEWEST_SPARSE, LEAST_LEFT
from mlefit._base import Array
from mlefit._data.sparse import Matrix, is_sparse
from mlefit._likelihood.rows import RowLikelihood
from mlefit._result.covariance import sparse_scores
from mlefit._result.predictors import (
    find_predictors,
    natural_slopes,
    sample_of,
    with_other_response,
)

_STEP = 1e-3  # standard errors, for central differences of the scores
_PROBES = 4  # a curved predictor's curvature is an average over this many directions
_SAME_CURVATURE = 1e-4
_BLOCK = 4096  # rows
_STRAY_ROWS = 0.02  # the share that may be off the line, having lost their digits


class _Local(NamedTuple):
    """A block of rows in one predictor; `scores` and `curvatures` have a column for each probe."""

    at: slice
    covariates: Matrix  # up to a factor for each row
    scores: Array
    curvatures: Array

    def expected(self, other: "_Local") -> Array:
        """The curvatures at a score of zero, on the line through those at another response."""
        rise = other.scores - self.scores
        found = (self.curvatures * other.scores - other.curvatures * self.scores) / rise
        sound = np.abs(rise) > _SAME_CURVATURE * np.abs(self.scores)
        sound &= found > _SAME_CURVATURE**2 * np.abs(self.curvatures)
        return np.where(sound, found, np.nan)


@dataclass(frozen=True)
class WorkingInformation:
    """Gives each row a vector, whose stretch for a predictor times itself is the information.

    With a sparse design the rows stay in the coordinates, and times `mixing` are those vectors.
    """

    point: Array
    basis: Array  # coordinates by directions; each predictor has a stretch of the directions
    edges: Array  # where the stretches start and end
    probes: tuple[Array, ...]  # for each predictor, rows of unit vectors within its stretch
    natural: Array  # the coordinates whose curvature is taken on the natural scale
    sparse: Array | None  # the coordinate of each column, if the rows are sparse
    by_line: tuple[bool, ...] = ()  # the predictors whose expected curvature takes two responses

    @classmethod
    def of(cls, likelihood: RowLikelihood, point: Array, basis: Array) -> "WorkingInformation":
        """The information at a maximum, whose covariance is `basis` times its transpose."""
        predictors = find_predictors(likelihood, point, basis)
        own, edges = split_basis(basis, [sorted(predictor.coordinates) for predictor in predictors])
        rng, probes, natural = np.random.default_rng(0), [], np.zeros(likelihood.size, dtype=bool)
        for predictor in predictors:
            natural[predictor.coordinates] = predictor.additive
            count = 1 if predictor.linear else _PROBES
            probes.append(np.linalg.qr(rng.normal(size=(len(predictor.coordinates), count)))[0].T)
        order = np.concatenate([sorted(predictor.coordinates) for predictor in predictors])
        sparse = order if _may_stay_sparse(likelihood, point, own[order]) else None
        observed = cls(point, own, edges, tuple(probes), natural, sparse)
        lines = np.sum(likelihood.map(observed._lines), axis=0)
        return replace(observed, by_line=tuple(bool(bent and not off) for bent, off in lines))

    @cached_property
    def mixing(self) -> Array:
        return np.eye(self.edges[-1]) if self.sparse is None else self.basis[self.sparse]

    def rows(self, likelihood: RowLikelihood) -> Iterator[tuple[slice, Matrix]]:
        """The vectors of the rows in memory, block by block."""
        other = with_other_response(likelihood, self.point) if any(self.by_line) else None
        parts = [
            self._vectors(likelihood, other if by_line else None, index)
            for index, by_line in enumerate(self.by_line)
        ]
        for pieces in zip(*parts):
            sides: Any = [vectors for _, vectors in pieces]
            yield (
                pieces[0][0],
                np.hstack(sides) if self.sparse is None else scipy.sparse.hstack(sides, "csr"),
            )

    def _lines(self, likelihood: RowLikelihood) -> Array:
        """For each predictor: whether the response moves its curvature, and if off a line."""
        sample, found = sample_of(likelihood), np.zeros((len(self.probes), 2))
        second = with_other_response(sample, self.point)
        third = second and (
            with_other_response(sample, self.point, sample.n_rows // 2)
            or with_other_response(sample, self.point, 1)
        )
        for index in range(len(found)) if second and third else ():
            own, *others = (next(self._local(x, index)) for x in (sample, second, third) if x)
            size = np.abs(own.curvatures)
            if (np.abs(others[0].curvatures - own.curvatures) > _SAME_CURVATURE * size).any():
                agree = np.abs(own.expected(others[0]) / own.expected(others[1]) - 1) < 1e-2
                found[index] = 1, (~agree[size > 0]).mean() > _STRAY_ROWS
        return found

    def _vectors(
        self, likelihood: RowLikelihood, other: RowLikelihood | None, index: int
    ) -> Iterator[tuple[slice, Matrix]]:
        others = other and self._local(other, index)
        for own in self._local(likelihood, index):
            curvatures = np.abs(own.curvatures)
            if others:
                expected = own.expected(next(others))
                curvatures = np.where(np.isnan(expected), curvatures, expected)
            lengths = np.linalg.norm(own.covariates @ self._aims(index), axis=1)
            scale = np.sqrt(curvatures.sum(axis=1)) / lengths
            yield own.at, scaled(own.covariates, np.where(np.isfinite(scale), scale, 0))

    def _aims(self, index: int) -> Array:
        """A predictor's probes, as columns for its rows to be multiplied by."""
        at = stretches(self.edges)[index]
        return self.mixing[at, at] @ self.probes[index].T

    def _local(self, likelihood: RowLikelihood, index: int) -> Iterator[_Local]:
        at, probes, aims = stretches(self.edges)[index], self.probes[index], self._aims(index)
        basis, slopes = self.basis[:, at], natural_slopes(likelihood.layout, self.point)

        def scores(move: Array) -> Iterator[tuple[slice, Matrix]]:
            point = self.point + _STEP * (basis @ move)
            scale = np.where(self.natural, slopes / natural_slopes(likelihood.layout, point), 1)
            if self.sparse is None:
                return _even_blocks(likelihood.scores(point, basis * scale[:, None]))
            picks = scipy.sparse.diags_array(scale, format="csr")[:, self.sparse[at]]
            return _sparse_blocks(likelihood, point, picks)

        for blocks in zip(*map(scores, np.r_[probes, -probes])):
            sides = [values for _, values in blocks]
            along = np.transpose([side @ aim for side, aim in zip(sides, [*aims.T, *aims.T])])
            ahead, behind = np.split(along, 2, axis=1)
            first, opposite = sides[0], sides[len(probes)]
            # A residual of zero leaves the score no direction, but its change has the same one.
            flat = np.abs((first + opposite) @ aims).sum(axis=1) < np.abs(ahead - behind).sum(
                axis=1
            )
            covariates = first + scaled(opposite, np.where(flat, -1.0, 1.0))
            curvatures = (behind - ahead) / (2 * _STEP)
            yield _Local(blocks[0][0], covariates, (ahead + behind) / 2, curvatures)


def scaled(rows: Any, factors: Array) -> Any:
    """Each row times its factor. A factor of zero clears a row, whatever it held."""
    if is_sparse(rows):
        return scipy.sparse.diags_array(factors, format="csr") @ rows
    rows = rows * factors[:, None]
    rows[factors == 0] = 0
    return rows


def _may_stay_sparse(likelihood: RowLikelihood, point: Array, mixing: Array) -> bool:
    """Whether the scores are sparse, and their products keep enough digits in the coordinates."""
    if likelihood.size < FEWEST_SPARSE or not all(
        likelihood.map(lambda part: sparse_scores(sample_of(part), point) is not None)
    ):
        return False
    information = (np.linalg.inv(mixing) ** 2).sum(axis=0)
    return bool((information @ mixing**2).max() * LEAST_LEFT < 1)


def _sparse_blocks(
    likelihood: RowLikelihood, point: Array, picks: Any
) -> Iterator[tuple[slice, Any]]:
    if (scores := sparse_scores(likelihood, point)) is None:
        blocks = _even_blocks(likelihood.scores(point, picks.toarray()))
        return ((at, scipy.sparse.csr_array(values)) for at, values in blocks)
    ends = [*range(0, likelihood.n_rows, _BLOCK), likelihood.n_rows]
    return ((at, scores[at] @ picks) for at in stretches(np.array(ends)))


def split_basis(basis: Array, kinds: Sequence[Sequence[int]]) -> tuple[Array, Array]:
    """Directions that each move one kind of coordinate, and where each kind's start and end."""
    edges = np.cumsum([0, *map(len, kinds)])
    own = np.zeros((len(basis), edges[-1]))
    for coordinates, at in zip(map(list, kinds), stretches(edges)):
        triangle = np.asarray(np.linalg.qr(basis[coordinates].T, mode="r"))
        own[coordinates, at] = triangle.T * np.sign(triangle.diagonal())
    return own, edges


def stretches(edges: Array) -> list[slice]:
    return [slice(start, end) for start, end in pairwise(edges.tolist())]


def _even_blocks(
    blocks: Iterator[tuple[slice, Array]], length: int = _BLOCK
) -> Iterator[tuple[slice, Array]]:
    """Blocks of one length, as passes at different points need not cut the rows alike."""
    start, rest = 0, np.zeros(0)
    for _, values in blocks:
        rest = np.concatenate([rest, values]) if len(rest) else values
        while len(rest) >= length:
            yield slice(start, start + length), rest[:length]
            start, rest = start + length, rest[length:]
    if len(rest):
        yield slice(start, start + len(rest)), rest
