"""A working information for each row, from which leverages are measured.

A row's observed information will not do: between a mean and a scale it is the residual's noise,
and makes the whole indefinite. So each predictor gets the outer product of the row's covariates,
times the curvature in that predictor, and the terms between predictors are left out.

In a GLM with any link, the curvature is a straight line in the score as the response changes. Its
value at a score of zero is the expected information, and is used wherever there is such a line.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mlefit._base import Array
from mlefit._problem.problem import Problem
from mlefit._result.predictors import (
    find_predictors,
    natural_slopes,
    sample_of,
    with_other_response,
)

_STEP = 1e-3  # standard errors, for central differences of the scores
_PROBES = 4  # a curved predictor's curvature is an average over this many directions
_SAME_CURVATURE = 1e-4
_STRAY_ROWS = 0.02  # the share that may be off the line, having lost their digits


class _Local(NamedTuple):
    """A block of rows in one predictor; `scores` and `curvatures` have a column for each probe."""

    at: slice
    covariates: Array  # up to a factor for each row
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
    """Gives each row a vector, whose stretch for a predictor times itself is the information."""

    point: Array
    basis: Array  # coordinates by directions; each predictor has a stretch of the directions
    edges: Array  # where the stretches start and end
    probes: tuple[Array, ...]  # for each predictor, rows of unit vectors within its stretch
    natural: Array  # the coordinates whose curvature is taken on the natural scale
    by_line: tuple[bool, ...] = ()  # the predictors whose expected curvature takes two responses

    @classmethod
    def of(cls, problem: Problem, point: Array, basis: Array) -> "WorkingInformation":
        """The information at a maximum, whose covariance is `basis` times its transpose."""
        predictors = find_predictors(problem, point, basis)
        edges = np.cumsum([0, *(len(predictor.coordinates) for predictor in predictors)])
        own, natural = np.zeros((problem.size, edges[-1])), np.zeros(problem.size, dtype=bool)
        rng, probes = np.random.default_rng(0), []
        for predictor, at in zip(predictors, stretches(edges)):
            coordinates = sorted(predictor.coordinates)
            triangle = np.asarray(np.linalg.qr(basis[coordinates].T, mode="r"))
            own[coordinates, at] = triangle.T * np.sign(triangle.diagonal())
            natural[coordinates] = predictor.additive
            count = 1 if predictor.linear else _PROBES
            probes.append(np.linalg.qr(rng.normal(size=(len(coordinates), count)))[0].T)
        observed = cls(point, own, edges, tuple(probes), natural)
        lines = np.sum(problem.map(observed._lines), axis=0)
        return replace(observed, by_line=tuple(bool(bent and not off) for bent, off in lines))

    def rows(self, problem: Problem) -> Iterator[tuple[slice, Array]]:
        """The vectors of the rows in memory, block by block."""
        other = with_other_response(problem, self.point) if any(self.by_line) else None
        parts = [
            self._vectors(problem, other if by_line else None, index)
            for index, by_line in enumerate(self.by_line)
        ]
        for pieces in zip(*parts):
            yield pieces[0][0], np.hstack([vectors for _, vectors in pieces])

    def _lines(self, problem: Problem) -> Array:
        """For each predictor: whether the response moves its curvature, and if off a line."""
        sample, found = sample_of(problem), np.zeros((len(self.probes), 2))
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
        self, problem: Problem, other: Problem | None, index: int
    ) -> Iterator[tuple[slice, Array]]:
        others = other and self._local(other, index)
        for own in self._local(problem, index):
            curvatures = np.abs(own.curvatures)
            if others:
                expected = own.expected(next(others))
                curvatures = np.where(np.isnan(expected), curvatures, expected)
            lengths = np.linalg.norm(own.covariates @ self.probes[index].T, axis=1)
            scale = (np.sqrt(curvatures.sum(axis=1)) / lengths)[:, None]
            yield own.at, np.where(np.isfinite(scale), own.covariates * scale, 0)

    def _local(self, problem: Problem, index: int) -> Iterator[_Local]:
        basis, probes = self.basis[:, stretches(self.edges)[index]], self.probes[index]
        slopes = natural_slopes(problem.layout, self.point)

        def scores(move: Array) -> Iterator[tuple[slice, Array]]:
            point = self.point + _STEP * basis @ move
            scale = np.where(self.natural, slopes / natural_slopes(problem.layout, point), 1)
            return _even_blocks(problem.scores(point, basis * scale[:, None]))

        for blocks in zip(*map(scores, np.r_[probes, -probes])):
            sides = [values for _, values in blocks]
            along = np.transpose([side @ v for side, v in zip(sides, [*probes, *probes])])
            ahead, behind = np.split(along, 2, axis=1)
            first, opposite = sides[0], sides[len(probes)]
            covariates = first + opposite
            # A residual of zero leaves the score no direction, but its change has the same one.
            flat = np.abs(covariates @ probes.T).sum(axis=1) < np.abs(ahead - behind).sum(axis=1)
            covariates[flat] = first[flat] - opposite[flat]
            curvatures = (behind - ahead) / (2 * _STEP)
            yield _Local(blocks[0][0], covariates, (ahead + behind) / 2, curvatures)


def stretches(edges: Array) -> list[slice]:
    return [slice(start, end) for start, end in pairwise(edges.tolist())]


def _even_blocks(
    blocks: Iterator[tuple[slice, Array]], length: int = 4096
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
