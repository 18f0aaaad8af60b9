"""Integrate a joint density around its modes, and differentiate the result exactly.

Laplace's approximation is the rule with one node. The nodes move with the parameters, through the
modes and the curvature there; both enter the gradient by their adjoints.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import scipy

from mlefit._backend.elimination import scatter
from mlefit._backend.latent_kernels import Bound, Finish
from mlefit._base import Array
from mlefit._likelihood.marginal.joint import Joint
from mlefit._likelihood.marginal.modes import Modes, Surface, weighted

NUMBERS = 2**15  # in each array of a pass
MOST_IN_QUADRATURE = 3  # latent values in a group

_WIDEST = 1.3  # of the nodes' spread, for a standard normal value


class _Adjoints(NamedTuple):
    """The derivatives of the log of the integral in what the nodes depend on."""

    modes: Array
    curvature: Array  # in the Hessian's entries, of which those off the diagonal count twice
    slopes: Sequence[Array] | None  # each factor's own, averaged; None where they are at the mode


@lru_cache(maxsize=32)
def gauss_hermite(count: int, dimensions: int) -> tuple[Array, Array]:
    """Gauss-Hermite nodes as (nodes, dimensions), with the logs of their weights."""
    nodes, weights = scipy.special.roots_hermitenorm(count)
    grid = np.indices((count,) * dimensions).reshape(dimensions, -1).T
    return nodes[grid], np.log(weights / weights.sum())[grid].sum(axis=1)


def _inverse_roots(blocks: Array) -> Array:
    """By Gram-Schmidt, since LAPACK is slow on so many small matrices."""
    root, unit = np.zeros_like(blocks), np.eye(blocks.shape[-1])
    for k in range(len(unit)):
        leans = np.vecdot(root.mT, blocks[..., None, k, :])
        column = unit[k] - np.vecdot(root, leans[..., None, :])
        root[..., k] = column / np.sqrt(blocks[..., k, k] - np.vecdot(leans, leans))[..., None]
    return root


class Integral(Surface):
    """Over the latent values of some groups."""

    def __init__(self, joint: Joint) -> None:
        sizes, ties = joint.sizes, np.zeros((2, 0), dtype=int)
        if (width := int(sizes.max())) <= MOST_IN_QUADRATURE:
            self.filled = np.arange(width) < sizes[:, None]  # smaller groups are padded
            slots = (np.cumsum(sizes) - sizes)[:, None] + np.arange(width)
            self.paired = self.filled[:, :, None] & self.filled[:, None]
            ties = np.array(np.broadcast_arrays(slots[:, :, None], slots[:, None]))[:, self.paired]
        super().__init__(joint, ties)
        self.constant = np.count_nonzero(~joint.standard) * np.log(2 * np.pi) / 2

    @cached_property
    def _doubled(self) -> list[Array]:
        return [1.0 + np.not_equal(*own.kernel.pairs)[:, None] for own in self.joint.factors]

    def evaluate(
        self, bounds: Sequence[Bound], modes: Modes, nodes: int, sloped: bool
    ) -> tuple[Array, list[Array]]:
        """The log of the integral, and if asked, the slopes of each factor's rows."""
        if nodes > 1 and not self.quadratic:
            value, adjoints = self._by_quadrature(bounds, modes, nodes, sloped)
        else:
            value = modes.expansion.heights.sum(axis=1) - modes.factorization.log_det / 2
            spread = modes.factorization.inverse() / 2 if sloped else None
            adjoints = None if spread is None else _Adjoints(modes.expansion.gradient, spread, None)
        value = np.where(modes.found, value + self.constant, -np.inf)
        return value, [] if adjoints is None else self._slopes(bounds, modes, adjoints)

    def curvature_gradient(
        self, bounds: Sequence[Bound], modes: Modes, weights: Array
    ) -> tuple[Array, list[Finish]]:
        """That of the Hessian's inner product with a matrix, and each factor's `Bound.adjoint`."""
        pull, finishes = np.zeros_like(modes.values), []
        for k, (factor, bound) in enumerate(zip(self.joint.factors, bounds)):
            own = weights.take(self.entries[k], 1) * self._doubled[k]
            bend, finish = bound.adjoint(modes.values.take(factor.reads, 1), own)
            finishes.append(finish)
            if bend is not None:
                pull += scatter(factor.reads, weighted(factor, bend), self.size)
        return pull, finishes

    def _slopes(self, bounds: Sequence[Bound], modes: Modes, adjoints: _Adjoints) -> list[Array]:
        factors = self.joint.factors
        pull, finishes = self.curvature_gradient(bounds, modes, adjoints.curvature)
        pull += adjoints.modes
        vector, at_mode = modes.factorization.solve(pull), adjoints.slopes is None
        found = [f(vector.take(own.reads, 1), 1.0 * at_mode) for own, f in zip(factors, finishes)]
        found = list(map(weighted, factors, found))
        return found if adjoints.slopes is None else list(map(np.add, found, adjoints.slopes))

    def _roots(self, modes: Modes) -> Array:
        """Upper triangles, as (points, groups, values, values), whose squares are covariances."""
        unit = np.eye(self.filled.shape[1])
        blocks = np.tile(unit, (len(modes.found), self.count, 1, 1))
        blocks[:, self.paired] = modes.expansion.bowl.take(self.ties, 1)
        blocks[~modes.found] = unit
        roots, standard = _inverse_roots(blocks), np.zeros(self.filled.shape)
        standard[self.filled] = self.joint.standard
        # Where the rows' curvature cancels the prior's, a mode says little of the width.
        wide = (np.vecdot(roots, roots) * standard > _WIDEST**2).any(axis=2)
        if wide.any():
            roots[wide] = _inverse_roots((blocks + standard[:, None] * unit)[wide])
        return roots

    def _at_nodes(
        self, bounds: Sequence[Bound], modes: Modes, roots: Array, nodes: int, sloped: bool
    ) -> Iterator[tuple[Array, Array, Array, list[Array]]]:
        """A few nodes at a time: those, the groups' masses, the gradient and the rows' slopes."""
        points, (places, log_weights) = len(roots), gauss_hermite(nodes, roots.shape[-1])
        step = min(len(places), max(1, NUMBERS // (points * self.n_rows)))
        tiled, length = bounds, 1
        for start in range(0, len(places), step):
            some = places[start : start + step]
            if length != (length := len(some)) and points > 1:
                tiled = [bound.take(np.tile(np.arange(points), length)) for bound in bounds]
            moves = (some @ roots.reshape(-1, some.shape[1]).T).reshape(length, points, -1)
            moves = moves if self.filled.all() else moves[:, :, self.filled.ravel()]
            values = (modes.values + moves).reshape(-1, self.size)
            gradient = -values * self.joint.standard
            heights, slopes = self.by_group(gradient * values / 2), []
            for k, (factor, bound) in enumerate(zip(self.joint.factors, tiled)):
                run = bound.slopes if sloped else bound.height
                found = weighted(factor, run(values.take(factor.reads, 1)))
                heights = heights + self.totals(k, found[:, 0])
                if sloped:
                    if not np.isfinite(found.sum()):  # far out, where there is no mass
                        found[~np.isfinite(found)] = 0
                    gradient += scatter(
                        factor.reads, found[:, 1 : 1 + len(factor.reads)], self.size
                    )
                    slopes.append(found[:, 1 + len(factor.reads) :])
            logs = log_weights[start : start + step, None] + some**2 @ self.filled.T / 2
            logs = heights.reshape(length, points, -1) - modes.expansion.heights + logs[:, None]
            yield some, np.where(logs < np.inf, np.exp(logs), 0), gradient, slopes

    def _by_quadrature(
        self, bounds: Sequence[Bound], modes: Modes, nodes: int, sloped: bool
    ) -> tuple[Array, _Adjoints | None]:
        roots, (points, width) = self._roots(modes), (len(modes.found), self.filled.shape[1])
        total, means = np.zeros((points, self.count)), [np.zeros(())] * len(bounds)
        moments = np.zeros((1 + width, points * self.size))  # of the gradient, by 1 and each node
        for some, masses, gradient, slopes in self._at_nodes(bounds, modes, roots, nodes, sloped):
            total += masses.sum(axis=0)
            if sloped:
                pulls = gradient * self.spread(masses.reshape(-1, self.count))
                moments += np.c_[np.ones(len(some)), some].T @ pulls.reshape(len(some), -1)
            for k, own in enumerate(slopes):
                shares = masses.take(self.row_groups[k], 2)
                own = own.reshape(len(some), points, *own.shape[1:])
                means[k] = means[k] + np.einsum("npvr,npr->pvr", own, shares)
        value = (np.log(total) + modes.expansion.heights).sum(axis=1)
        value += np.log(roots.diagonal(axis1=2, axis2=3)).sum(axis=(1, 2))
        if not sloped:
            return value, None
        moments = moments.reshape(-1, points, self.size) / self.spread(total)
        stretch = np.zeros_like(roots)
        stretch[:, self.filled] = moments[1:].transpose(1, 2, 0)
        upper = np.triu(roots.mT @ stretch + np.eye(width)) / (1 + np.eye(width))
        curvature = np.zeros((points, self.pattern.length))
        curvature[:, self.ties] = (roots @ (upper + upper.mT) @ roots.mT / 2)[:, self.paired]
        means = [
            own / total.take(groups, 1)[:, None] for own, groups in zip(means, self.row_groups)
        ]
        return value, _Adjoints(moments[0], curvature, means)
