"""Factorise a batch of sparse symmetric matrices of one pattern, and find parts of their inverses.

Each wave eliminates, all at once, unknowns that are not tied to each other. So independent groups
take a wave for each value in a group, nested ones go from the inside out, and a chain is halved
again and again. Crossed groups leave a Schur complement, which LAPACK takes whole. SciPy's own
factorisations take no batches, and give no entries of an inverse.
"""

from typing import NamedTuple

import numpy as np
import scipy

from mlefit._base import Array
from mlefit._errors import ModelError

MOST_DENSE, MOST_UPDATES = 6000, 60_000_000

# Costs in nanoseconds, which only decide where to stop the waves.
_WAVE, _UPDATE, _DENSE_ENTRY, _DENSE_PRODUCT = 10_000, 10, 10, 0.05
_LEAST_PIVOT = 1e-9  # of its diagonal entry, in a matrix that is not definite
_SMALL = 24  # unknowns, up to which one batched call beats a loop over LAPACK


def scatter(places: Array, values: Array, size: int) -> Array:
    """The sum at each place, for each point along the first axis."""
    if (count := len(values)) > 1:
        places = places.ravel() + np.arange(0, count * size, size)[:, None]
    return np.bincount(places.ravel(), values.ravel(), count * size).reshape(count, size)


class _Wave(NamedTuple):
    """Pivots, with a link for each neighbour of each, and the pairs of links that share a pivot."""

    pivots: Array
    owners: Array  # of the links, among the pivots
    neighbours: Array
    entries: Array
    first: Array
    second: Array
    between: Array  # the entry that joins each pair's neighbours


class Pattern:
    """A matrix is a vector of entries: its diagonal, the given pairs, and then what fills in."""

    def __init__(self, size: int, ends: Array) -> None:
        """`ends` has the two unknowns of each pair, which may repeat, as two rows."""
        self.size, self.waves = size, list[_Wave]()
        high, low = ends.max(axis=0), ends.min(axis=0)
        keys, places = np.unique((high * size + low)[high != low], return_inverse=True)
        self.entries = high.copy()  # of the given pairs
        self.entries[high != low] = size + places
        self.length, self._updates = size + len(keys), 0
        left, entries = np.arange(size), np.arange(size, self.length)
        while len(left) and (pivots := self._pivots(left, keys)) is not None:
            keys, entries = self._eliminate(pivots, keys, entries)
            left = left[~pivots[left]]
        self.dense, within = left, np.searchsorted(left, np.divmod(keys, size))
        self.dense_entries = np.r_[left, entries]
        self.dense_places = tuple(np.c_[np.tile(np.arange(len(left)), (2, 1)), within])

    def _pivots(self, left: Array, keys: Array) -> Array | None:
        """A mask of those with fewer ties than their neighbours, unless the rest is best dense."""
        ends, count = np.array(np.divmod(keys, self.size)), len(left)
        degrees, ranks = np.bincount(ends.ravel(), minlength=self.size), np.zeros(self.size, int)
        ranks[left] = (np.arange(count) % 2 << 32) + np.arange(count) * 2654435761 % 2**32
        ranks += degrees << 33
        pivots = np.zeros(self.size, dtype=bool)
        pivots[left] = True
        pivots[np.where(ranks[ends[0]] > ranks[ends[1]], *ends)] = False
        updates, rest = (degrees[pivots] ** 2).sum() / 2, count - int(pivots.sum())
        saved = _DENSE_ENTRY * (count**2 - rest**2) + _DENSE_PRODUCT * (count**3 - rest**3)
        self._updates += updates
        affordable = self._updates <= MOST_UPDATES
        if affordable and (
            not len(keys) or count > MOST_DENSE or _WAVE + _UPDATE * updates < saved
        ):
            return pivots
        if count > MOST_DENSE:
            raise ModelError(
                f"The latent values are too entangled: {count:,} would have to be solved together, "
                f"and the limit is {MOST_DENSE:,}. Drop a crossed term, or use fewer levels."
            )
        return None

    def _eliminate(self, pivots: Array, keys: Array, entries: Array) -> tuple[Array, Array]:
        """Add a wave, and return the ties that are left with those that it makes."""
        high, low = np.divmod(keys, self.size)
        linked = pivots[high] | pivots[low]
        owners = np.where(pivots[high], high, low)[linked]
        neighbours = (high + low)[linked] - owners
        order = np.argsort(owners * self.size + neighbours)
        owners, neighbours = owners[order], neighbours[order]
        earlier = np.arange(len(owners)) - np.searchsorted(owners, owners)
        first = np.arange(len(owners)).repeat(earlier)
        second = first - np.arange(len(first)) + (np.cumsum(earlier) - earlier).repeat(earlier) - 1
        old = keys[~linked]
        keys, places = _distinct(np.r_[old, neighbours[first] * self.size + neighbours[second]])
        numbers = np.full(len(keys), -1)
        numbers[places[: len(old)]] = entries[~linked]
        numbers[numbers < 0] = np.arange(self.length, self.length + len(keys) - len(old))
        self.length += len(keys) - len(old)
        links = (np.cumsum(pivots) - 1)[owners], neighbours, entries[linked][order]
        pairs = first, second, numbers[places[len(old) :]]
        self.waves.append(_Wave(np.flatnonzero(pivots), *links, *pairs))
        return keys, numbers


def _distinct(keys: Array) -> tuple[Array, Array]:
    """`np.unique` with its inverse, by counting where that is quicker than sorting."""
    if not len(keys) or np.ptp(keys) > 8 * len(keys):
        return np.unique(keys, return_inverse=True)
    offsets = keys - keys.min()
    present = np.bincount(offsets) > 0
    return np.flatnonzero(present) + keys.min(), (np.cumsum(present) - 1)[offsets]


class Factorization:
    """L D L' of each matrix. Where one is not `definite`, it is that of a near one that is."""

    def __init__(self, pattern: Pattern, matrices: Array) -> None:
        self.pattern, self.steps = pattern, list[tuple[Array, Array]]()
        count, size = len(matrices), pattern.size
        self.definite, self.log_det = np.ones((count, size), dtype=bool), np.zeros(count)
        left = matrices.copy() if pattern.length > size else matrices
        for wave in pattern.waves:
            pivots, links = left.take(wave.pivots, 1), left.take(wave.entries, 1)
            if not pivots.min() > 0:
                self.definite[:, wave.pivots] = pivots > 0
                least = _LEAST_PIVOT * np.abs(matrices[:, wave.pivots]) + 1e-300
                pivots = np.fmax(np.abs(pivots), least)
            ratios = links / pivots.take(wave.owners, 1)
            self.steps.append((pivots, ratios))
            self.log_det += np.log(pivots).sum(axis=1)
            if len(wave.owners):
                left[:, :size] -= scatter(wave.neighbours, ratios * links, size)
            if len(wave.between):
                products = ratios.take(wave.first, 1) * links.take(wave.second, 1)
                left -= scatter(wave.between, products, pattern.length)
        if len(pattern.dense):
            self._factor_the_rest(left.take(pattern.dense_entries, 1))

    def _factor_the_rest(self, entries: Array) -> None:
        """Its root is kept inverted if that is cheap, since products can then be batched."""
        dense, (rows, columns) = self.pattern.dense, self.pattern.dense_places
        matrices = np.zeros((len(entries), len(dense), len(dense)))
        matrices[:, rows, columns] = entries
        try:
            self.roots = np.linalg.cholesky(matrices)
        except np.linalg.LinAlgError:
            self.roots = self._shifted_roots(matrices)
        self.log_det += 2 * np.log(self.roots.diagonal(axis1=1, axis2=2)).sum(axis=1)
        small = len(dense) <= _SMALL and np.isfinite(self.log_det).all()
        self._inverted = np.linalg.inv(self.roots) if small else None

    def _shifted_roots(self, matrices: Array) -> Array:
        """Their roots, after a shift of the diagonal where that is needed."""
        scale = np.sqrt(np.abs(matrices.diagonal(axis1=1, axis2=2)))[:, None] + 1e-150
        scaled = np.nan_to_num(matrices / scale / scale.mT, posinf=0, neginf=0).clip(-1e6, 1e6)
        lowest = np.linalg.eigvalsh(scaled)[:, 0]
        improper = np.flatnonzero(
            ~(lowest > _LEAST_PIVOT) | ~np.isfinite(matrices.sum(axis=(1, 2)))
        )
        self.definite[improper[:, None], self.pattern.dense] = False
        shifts = 2 * np.abs(lowest[improper, None, None]) + 1e-6
        scaled[improper] += shifts * np.eye(scaled.shape[1])
        return np.linalg.cholesky(scaled) * np.nan_to_num(scale.mT, nan=1.0)

    def _under_root(self, vectors: Array, transposed: bool) -> Array:
        if self._inverted is not None:
            inverted = self._inverted.mT if transposed else self._inverted
            return (inverted @ vectors[:, :, None])[:, :, 0]
        solve = scipy.linalg.blas.dtrsv
        return np.array([solve(r.T, x, trans=not transposed) for r, x in zip(self.roots, vectors)])

    def solve(self, vectors: Array) -> Array:
        """The inverse of each matrix times its vector."""
        found, pattern = vectors.copy(), self.pattern
        for wave, (pivots, ratios) in zip(pattern.waves, self.steps):
            own = found.take(wave.pivots, 1)
            if len(wave.owners):
                found -= scatter(wave.neighbours, ratios * own.take(wave.owners, 1), pattern.size)
            found[:, wave.pivots] = own / pivots
        if len(pattern.dense):
            found[:, pattern.dense] = self._under_root(found[:, pattern.dense], False)
        return self._substituted(found)

    def coloured(self, noise: Array) -> Array:
        """Standard normal noise, given the inverse as its covariance."""
        found = np.broadcast_to(noise, self.definite.shape).copy()
        for wave, (pivots, _) in zip(self.pattern.waves, self.steps):
            found[:, wave.pivots] /= np.sqrt(pivots)
        return self._substituted(found)

    def _substituted(self, found: Array) -> Array:
        if len(dense := self.pattern.dense):
            found[:, dense] = self._under_root(found[:, dense], True)
        for wave, (_, ratios) in zip(self.pattern.waves[::-1], self.steps[::-1]):
            if len(wave.owners):
                known = ratios * found.take(wave.neighbours, 1)
                found[:, wave.pivots] -= scatter(wave.owners, known, len(wave.pivots))
        return found

    def inverse(self) -> Array:
        """The entries of each inverse that are in the pattern, by Takahashi's recursion."""
        pattern = self.pattern
        found = np.zeros((len(self.log_det), pattern.length))
        if len(pattern.dense):
            if self._inverted is not None:
                whole = self._inverted.mT @ self._inverted
            else:
                whole = np.array([scipy.linalg.lapack.dpotri(r.T)[0].T for r in self.roots])
            found[:, pattern.dense_entries] = whole[:, *pattern.dense_places]
        for wave, (pivots, ratios) in zip(pattern.waves[::-1], self.steps[::-1]):
            own = 1 / pivots
            if count := len(wave.owners):
                sums = ratios * found.take(wave.neighbours, 1)
                if len(wave.between):
                    between = found.take(wave.between, 1)
                    for a, b in ((wave.first, wave.second), (wave.second, wave.first)):
                        sums += scatter(a, between * ratios.take(b, 1), count)
                found[:, wave.entries] = -sums
                own += scatter(wave.owners, ratios * sums, len(wave.pivots))
            found[:, wave.pivots] = own
        return found
