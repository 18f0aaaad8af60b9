"""Checked data: complete rows of numbers, with their weights and groups."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from mlefit._base import Array
from mlefit._data.sparse import Matrix, is_sparse, rows_of_entries, stacked_rows
from mlefit._errors import listing


@dataclass(frozen=True, eq=False)
class Table:
    """The rows that a model is fitted to. Rows of weight zero are already gone.

    A 2-D column that is mostly zeros may be a `scipy.sparse.csr_array`; never the response.
    `dense_rows` gives ordinary arrays.
    """

    columns: Mapping[str, Array]
    weights: Array | None = None
    sampling: bool = False  # the weights are sampling weights, not frequencies
    weight_scale: float = 1.0  # what sampling weights were divided by, to average one
    groups: Array | None = None  # codes of clusters, or of the data sets of `fit_many`
    group_levels: tuple[Any, ...] = ()
    strata: Array | None = None  # codes; a cluster's label then has its stratum's in front
    strata_levels: tuple[Any, ...] = ()
    positions: Array | None = None  # each row's place in the user's data, if not its own
    dropped: int = 0
    labels: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # of widths and levels
    booleans: frozenset[str] = frozenset()
    place: str = ""  # where the rows are from, such as " of partition 3"
    source: Any = None  # the user's own data, in which clusters may later be looked up by name
    weights_column: str | None = None  # their name in the user's data
    stacked_length: int = 0  # rows per data set, if data sets were stacked

    def __len__(self) -> int:
        return next(iter(self.columns.values())).shape[0]

    @property
    def row_weights(self) -> Array:
        """The weights, or ones."""
        return np.ones(len(self)) if self.weights is None else self.weights

    @property
    def n_observations(self) -> float:
        """The number of rows, counting each as often as its frequency says."""
        total = len(self) if self.weights is None or self.sampling else float(self.weights.sum())
        return int(total) if total % 1 == 0 else total

    @property
    def width(self) -> int:
        """The count of numbers in a row, with the zeros of any sparse column."""
        return sum(math.prod(values.shape[1:]) for values in self.columns.values())

    @property
    def original_rows(self) -> Array:
        """Each row's place in the user's data."""
        return np.arange(len(self)) if self.positions is None else self.positions

    def scores(self, name: str) -> tuple[float, ...]:
        """The numbers that a column's codes stand for, if its levels are numbers."""
        try:
            return tuple(map(float, self.labels.get(name, ())))
        except ValueError:
            return ()

    def scaled(self, weight_scale: float) -> "Table":
        """The table with its sampling weights divided by a constant."""
        assert self.weights is not None
        return replace(self, weights=self.weights / weight_scale, weight_scale=weight_scale)

    def take(self, rows: Array) -> "Table":
        """The table of the rows at these positions."""
        return replace(
            self,
            columns={name: values[rows] for name, values in self.columns.items()},
            weights=None if self.weights is None else self.weights[rows],
            groups=None if self.groups is None else self.groups[rows],
            strata=None if self.strata is None else self.strata[rows],
            positions=rows if self.positions is None else self.positions[rows],
        )

    @staticmethod
    def joined(tables: Sequence["Table"]) -> "Table":
        """The rows of several tables of one model, without groups or places in the user's data."""
        first = tables[0]
        columns = {k: stacked_rows([table.columns[k] for table in tables]) for k in first.columns}
        weights = None if first.weights is None else stacked_rows([t.row_weights for t in tables])
        return replace(
            first, columns=columns, weights=weights, groups=None, strata=None, positions=None
        )

    def name_rows(self, rows: Array) -> str:
        """Rows as the user would count them, for a message."""
        shown = rows[:8] if self.positions is None else self.positions[rows[:8]]
        length = self.stacked_length
        words = [f"{r % length} of data set {r // length}" if length else r for r in shown]
        rest = f" and {len(rows) - 8:,} more" if len(rows) > 8 else ""
        plural = "s" if len(rows) > 1 else ""
        return f"row{plural} {listing(words)}{rest}{self.place} (counting from 0)"

    @cached_property
    def checksums(self) -> dict[str, int]:
        """A sum over each column that ignores row order and counts weights as repeats."""
        counts = np.round(self.row_weights * 2**20).astype(np.uint64)
        return {name: _checksum(values, counts) for name, values in self.columns.items()}


def _checksum(values: Matrix, counts: Array) -> int:
    if is_sparse(values):  # zeros add nothing, so the sum is that of the dense matrix
        values, counts = np.asarray(values.data), counts[rows_of_entries(values)]
    total = 0
    for start in range(0, len(values), 16_384):
        block = slice(start, start + 16_384)
        bits = (values[block] + 0.0).reshape(len(counts[block]), -1).view(np.uint64)
        mixed = (bits ^ (bits >> np.uint64(31))) * np.uint64(0x9E3779B97F4A7C15)
        mixed ^= mixed >> np.uint64(29)
        total += int(mixed.sum(axis=1) @ counts[block])
    return total % 2**64
