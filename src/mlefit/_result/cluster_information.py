"""A working information for rows that share latent values, which only whole clusters have."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mlefit._base import Array
from mlefit._data.sparse import Matrix
from mlefit._likelihood.rows import RowLikelihood
from mlefit._result.covariance import cluster_scores
from mlefit._result.information import WorkingInformation, split_basis, stretches

_STEP = 1e-3  # standard errors


@dataclass(frozen=True)
class ClusterInformation(WorkingInformation):
    """Each cluster's curvature: in all the plain coordinates, and in each scale by itself.

    A root of it is dealt out among the cluster's rows.
    """

    @classmethod
    def of(cls, likelihood: RowLikelihood, point: Array, basis: Array) -> "ClusterInformation":
        active, scales = basis.any(axis=1), likelihood.layout.logarithmic
        kinds = [np.flatnonzero(active & ~scales), *np.flatnonzero(active & scales)[:, None]]
        own, edges = split_basis(basis, [kind.tolist() for kind in kinds if len(kind)])
        return cls(point, own, edges, (), np.zeros(0), None)

    def rows(self, likelihood: RowLikelihood) -> Iterator[tuple[slice, Matrix]]:
        def scores(move: Array) -> Array:
            return cluster_scores(likelihood, self.point + _STEP * move, self.basis)

        bends = np.stack([(scores(-move) - scores(move)) / (2 * _STEP) for move in self.basis.T], 2)
        clusters = np.unique(np.asarray(likelihood.table.groups), return_inverse=True)[1]
        order, ranks = np.argsort(clusters, kind="stable"), np.empty_like(clusters)
        ranks[order] = np.arange(len(order)) - np.searchsorted(clusters[order], clusters[order])
        vectors = np.zeros((len(clusters), self.edges[-1]))
        for at in stretches(self.edges):
            values, axes = np.linalg.eigh(bends[:, at, at])
            # A scale's curvature is mostly the residual's noise, so each cluster has an equal part.
            values = (
                np.abs(values).mean() + 0 * values if self._is_scale(likelihood, at) else values
            )
            roots = (axes * np.sqrt(values.clip(0))[:, None]).mT[:, ::-1]
            used = ranks < roots.shape[1]
            vectors[used, at] = roots[clusters[used], ranks[used]]
        yield slice(0, len(vectors)), vectors / np.sqrt(likelihood.table.row_weights)[:, None]

    def _is_scale(self, likelihood: RowLikelihood, at: slice) -> bool:
        return bool(self.basis[likelihood.layout.logarithmic, at].any())
