"""How far each row or cluster moves the estimates, which sets the acceleration of BCa."""

from typing import NamedTuple

import numpy as np

from mlefit._base import Array
from mlefit._likelihood.rows import RowLikelihood
from mlefit._result.covariance import cluster_scores, row_weights
from mlefit._verdict.solution import Solution


class Influence(NamedTuple):
    """A row's influence is its score along `basis`, times the transpose of `root`."""

    likelihood: RowLikelihood
    point: Array
    basis: Array
    root: Array

    @classmethod
    def of(cls, likelihood: RowLikelihood, solution: Solution) -> "Influence | None":
        """The influence on the entries, or None where the model gives no scores."""
        binned = any(part.model.histogram_of for part in likelihood.parts.values())
        if binned or not likelihood.has_scores:
            return None
        basis = solution.basis[:, solution.basis.any(axis=0)]
        return cls(likelihood, solution.point, basis, likelihood.layout.push(solution.point, basis))

    def accelerations(self, by_cluster: bool) -> Array:
        """A sixth of the skewness of the influence, which the jackknife only approximates."""
        likelihood, point, basis, root = self
        moments = np.zeros((2, len(root)))
        root = np.nan_to_num(root / np.abs(root).max(axis=1, initial=0)[:, None])
        if by_cluster:
            influence = cluster_scores(likelihood, point, basis) @ root.T
            moments += _moments(influence, np.ones((2, len(influence))))
        elif likelihood.model.latents:
            return self._replace(likelihood=likelihood.by_independent_groups()).accelerations(True)
        elif basis.size:
            powers = np.array([[2], [3]] if likelihood.sampling else [[1], [1]])

            def summed(part: RowLikelihood) -> Array:
                blocks = part.scores(point, basis @ root.T)
                return np.sum([_moments(x, row_weights(part, at) ** powers) for at, x in blocks], 0)

            moments += np.sum(likelihood.map(summed), axis=0)
            moments[0] += np.vecdot(root.dot(likelihood.known_information(point, basis)), root)
        return np.nan_to_num(moments[1] / (6 * moments[0] ** 1.5))


def _moments(influence: Array, weights: Array) -> list[Array]:
    squares = influence * influence
    return [weights[0] @ squares, weights[1] @ (squares * influence)]
