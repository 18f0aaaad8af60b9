"""The joint density of data and latent values, as rows that each read a few of those values."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import scipy

from mlefit._backend.function import Columns
from mlefit._backend.latent_kernels import Kernel
from mlefit._base import Array


@dataclass(frozen=True, eq=False)
class Factor:
    """Rows of one form: the data, or a batch of a prior's terms."""

    kernel: Kernel
    columns: Columns
    weights: Array | None
    reads: Array  # (values, rows)
    rows: Array  # their positions in the table, if they are data

    def take(self, rows: Array | slice) -> "Factor":
        columns = {name: values[rows] for name, values in self.columns.items()}
        weights = None if self.weights is None else self.weights[rows]
        return Factor(self.kernel, columns, weights, self.reads[:, rows], self.rows[rows])


@dataclass(frozen=True, eq=False)
class Joint:
    """The data are the first factor. Rows and latent values are sorted by independent group."""

    factors: Sequence[Factor]
    groups: Array  # of each latent value
    standard: Array  # which are standard normal, and so in no prior's factor
    origins: Array  # where each was before

    @classmethod
    def of(cls, factors: Sequence[Factor], standard: Array) -> "Joint":
        """Groups that no data bear on are left out, since they integrate to one."""
        ties = [(own.reads[:-1].ravel(), own.reads[1:].ravel()) for own in factors]
        ends: Array = np.concatenate(ties, axis=1)
        groups = np.arange(size := len(standard))
        if ends.size:
            graph = scipy.sparse.coo_array((np.ones(ends.shape[1], bool), ends), (size, size))
            groups = scipy.sparse.csgraph.connected_components(graph, directed=False)[1]
        observed = np.bincount(groups[factors[0].reads[0]], minlength=size) > 0
        origins = np.flatnonzero(observed[groups])
        origins = origins[np.argsort(groups[origins], kind="stable")]
        places = np.full(size, -1)
        places[origins] = np.arange(len(origins))
        sorted_factors = []
        for own in (replace(own, reads=places[own.reads]) for own in factors):
            order = np.argsort(own.reads[0], kind="stable")
            sorted_factors.append(own.take(order[own.reads[0, order] >= 0]))
        renumbered = (np.cumsum(observed) - 1)[groups[origins]]
        return cls(sorted_factors, renumbered, standard[origins], origins)

    @property
    def sizes(self) -> Array:
        """The number of latent values in each group."""
        return np.bincount(self.groups)

    @property
    def row_groups(self) -> Array:
        """The group of each row of the table."""
        data, found = self.factors[0], np.empty(len(self.factors[0].rows), dtype=int)
        found[data.rows] = self.groups[data.reads[0]]
        return found

    def stretches(self, rows: int) -> Iterator["Joint"]:
        """Runs of whole groups with about so many rows."""
        first = self.factors[0].reads[0]
        count = max(1, round(len(first) / rows))
        cuts = self.groups[first[np.arange(1, count) * len(first) // count]]
        ends = np.unique(np.r_[0, np.searchsorted(self.groups, cuts), len(self.groups)])
        for start, stop in pairwise(ends.tolist()):
            spans = (slice(*np.searchsorted(own.reads[0], [start, stop])) for own in self.factors)
            some = (own.take(at) for own, at in zip(self.factors, spans) if at.stop > at.start)
            factors, at = (
                [replace(own, reads=own.reads - start) for own in some],
                slice(start, stop),
            )
            groups = self.groups[at] - self.groups[start]
            yield Joint(factors, groups, self.standard[at], self.origins[at])
