"""A working information for each row, from which leverages are measured.

A row's observed information will not do: between a mean and a scale it is the residual's noise,
and makes the whole indefinite. So each predictor gets the outer product of the row's covariates,
times the curvature in that predictor, and the terms between predictors are left out. For the
coefficients of a linear model or a canonical GLM, that is the expected information.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from mlefit._base import Array
from mlefit._problem.problem import Problem
from mlefit._result.predictors import find_predictors, natural_slopes

_STEP = 1e-3  # standard errors, for central differences of the scores
_PROBES = 4  # a curved predictor's curvature is an average over this many directions


@dataclass(frozen=True)
class WorkingInformation:
    """Gives each row a vector, whose stretch for a predictor times itself is the information."""

    point: Array
    basis: Array  # coordinates by directions; each predictor has a stretch of the directions
    edges: Array  # where the stretches start and end
    probes: tuple[Array, ...]  # for each predictor, rows of unit vectors within its stretch
    natural: Array  # the coordinates whose curvature is taken on the natural scale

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
        return cls(point, own, edges, tuple(probes), natural)

    def rows(self, problem: Problem) -> Iterator[tuple[slice, Array]]:
        """The vectors of the rows in memory, block by block."""
        parts = [self._stretch(problem, *pair) for pair in zip(stretches(self.edges), self.probes)]
        for pieces in zip(*parts):
            yield pieces[0][0], np.hstack([vectors for _, vectors in pieces])

    def _stretch(self, problem: Problem, at: slice, probes: Array) -> Iterator[tuple[slice, Array]]:
        basis, layout = self.basis[:, at], problem.layout
        slopes = natural_slopes(layout, self.point)

        def scores(move: Array) -> Iterator[tuple[slice, Array]]:
            point = self.point + _STEP * basis @ move
            scale = np.where(self.natural, slopes / natural_slopes(layout, point), 1)
            return _even_blocks(problem.scores(point, basis * scale[:, None]))

        for blocks in zip(*map(scores, np.r_[probes, -probes])):
            sides = [values for _, values in blocks]
            ahead, behind = sides[: len(probes)], sides[len(probes) :]
            curvature = sum(np.abs(a @ v - b @ v) for a, b, v in zip(ahead, behind, probes))
            covariates = ahead[0] + behind[0]
            # A residual of zero leaves the score no direction, but its change has the same one.
            flat = np.abs(covariates @ probes.T).sum(axis=1) < curvature
            covariates[flat] = ahead[0][flat] - behind[0][flat]
            scale = np.sqrt(curvature / (2 * _STEP)) / np.linalg.norm(covariates @ probes.T, axis=1)
            unknown = ~np.isfinite(scale)
            covariates[unknown], scale[unknown] = 0, 0
            covariates *= scale[:, None]
            yield blocks[0][0], covariates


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
