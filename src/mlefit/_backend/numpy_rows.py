"""Sums over rows in NumPy and BLAS, with no compilation."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from mlefit._backend import grouping
from mlefit._backend.blocks import Block, Gathered
from mlefit._backend.function import RowFunction
from mlefit._backend.grouping import Columns
from mlefit._backend.passes import Pass, capacity, pass_of
from mlefit._backend.tiling import Tiling
from mlefit._base import Array, members
from mlefit._data.sparse import is_sparse
from mlefit._data.table import Table
from mlefit._threads import on_all_cores
from mlefit._trace.kernel import Kernel, kernel_of
from mlefit._trace.split import Split

_SHORTEST_BLOCK, _BLOCK, _LONG_BLOCK = 2**10, 2**13, 2**16  # rows
_DESIGN_BLOCK, _WORTH_SHARING, _LARGEST_SHARED = 2**19, 2**18, 2**22  # numbers
_SHARES = 8
_MOST_COPIED = 2**23  # numbers, in sorting rows by their branches
_FEWEST_IN_BRANCH = 128  # rows, below which calls cost more than arithmetic
_HELD_AT_ONCE = 2**19  # points times rows, in each of a predictor's terms
_LONGEST_TILE, _WIDEST_TILE = 2048, 64
_WEAK = 1e4  # the squared length of a direction along which the plain Hessian has lost digits


def _width(columns: Columns) -> int:
    return sum(math.prod(values.shape[1:]) for values in columns.values())


def _has_sparse_design(split: Split, columns: Columns) -> bool:
    return any(p.indexed for p in split.predictors) or any(map(is_sparse, columns.values()))


class OneSet:
    """One data set, in blocks that each have the kernel that suits their rows."""

    def __init__(self, split: Split, kernel: Kernel, columns: Columns, weights: Any, count: int):
        self.split = split
        self.shared = count * _width(columns) >= _WORTH_SHARING  # among the cores
        self.blocks: list[tuple[Kernel, Block]] = []
        whole = Block(split.predictors, columns, (count,))
        tests = [test.reshape(test.shape[-1:]) for test in whole.data(kernel.tests)]
        fewest = 1 if kernel.has_quadrature else _FEWEST_IN_BRANCH
        small = count * _width(columns) <= _MOST_COPIED
        for outcomes, rows in grouping.patterns(tests, fewest) if small else ():
            own = {name: values[rows] for name, values in columns.items()}
            self._add(
                kernel.given(outcomes),
                own,
                weights if weights is None else weights[rows],
                len(rows),
            )
        if not self.blocks:
            self._add(kernel.given(grouping.outcomes(tests)), columns, weights, count)

    def _add(self, kernel: Kernel, columns: Columns, weights: Array | None, count: int) -> None:
        columns, weights = grouping.merged(columns, weights, count)
        count = count if weights is None else len(weights)
        longest = _LONG_BLOCK if self.shared else _BLOCK
        if _has_sparse_design(self.split, columns):
            longest = _LONG_BLOCK
        elif self.shared:  # a block of the design stays in cache between its two products
            longest = int(np.clip(_DESIGN_BLOCK // _width(columns), _SHORTEST_BLOCK, longest))
        length = -(-count // -(-count // min(longest, 4 * capacity(kernel))))
        for start in range(0, count, length):
            at = slice(start, min(start + length, count))
            own = columns if length == count else {k: v[at] for k, v in columns.items()}
            weighting = None if weights is None else weights[at]
            block = Block(self.split.predictors, own, (at.stop - start,), weighting)
            self.blocks.append((kernel, block))

    def sums(self, kind: str, slots: Array, rates: Array | None, _: Any) -> list[Array]:
        split, count = self.split, len(slots)
        jobs = [(pass_of(k, kind, block.weights is not None), block) for k, block in self.blocks]
        shapes = [(count, *shape) for shape in jobs[0][0].shapes(split)]

        def total(share: Sequence[tuple[Pass, Block]]) -> list[Array]:
            sums = [np.zeros(shape) for shape in shapes]
            for own, block in share:
                step = max(1, _HELD_AT_ONCE // block.shape[0]) if split.predictors else count
                if count <= step:
                    own.add(split, block, slots, rates, sums)
                    continue
                for start in range(0, count, step):
                    at = slice(start, start + step)
                    moving = None if rates is None else rates[at]
                    own.add(split, block, slots[at], moving, [part[at] for part in sums])
            return sums

        if not self.shared or math.prod(shapes[-1]) > _LARGEST_SHARED:
            return total(jobs)
        # A fixed number of shares keeps the order of addition the same on any machine.
        shares = [jobs[start::_SHARES] for start in range(min(_SHARES, len(jobs)))]
        return [reduce(np.add, parts) for parts in zip(*on_all_cores(total, shares))]


class TiledSets:
    """Many short data sets, of which each point gathers its own tiles."""

    def __init__(
        self, split: Split, kernel: Kernel, columns: Columns, weights: Any, lengths: Array
    ) -> None:
        choices = np.quantile(lengths, np.linspace(0, 1, 9), method="higher")
        self.split, self.tiling = split, Tiling(lengths, np.minimum(choices, _LONGEST_TILE))
        tiled = {name: self.tiling.tiled(values) for name, values in columns.items()}  # type: ignore[arg-type]
        self.block = Block(split.predictors, tiled, self.tiling.shape, self.tiling.weights(weights))
        self.kernel = kernel.given(grouping.outcomes(self.block.data(kernel.tests)))

    def sums(self, kind: str, slots: Array, rates: Array | None, sets: Array) -> list[Array]:
        own = pass_of(self.kernel, kind, self.block.weights is not None)
        tiles, owners, starts = self.tiling.spread(sets)
        sums = [np.zeros((len(tiles), *shape)) for shape in own.shapes(self.split)]
        shared = len(tiles) * self.tiling.length >= _WORTH_SHARING
        step = max(1, own.numbers * (4 if shared else 1) // self.tiling.length)

        def add(start: int) -> None:
            at = slice(start, start + step)
            moving = None if rates is None else rates[owners[at]]
            rows = Gathered(self.block, tiles[at])
            own.add(self.split, rows, slots[owners[at]], moving, [total[at] for total in sums])

        add(0)  # by itself, since it works out what depends on the data alone
        rest = range(step, len(tiles), step)
        on_all_cores(add, rest) if shared else list(map(add, rest))
        return sums if starts is None else [np.add.reduceat(total, starts) for total in sums]


class SeparateSets:
    """Many data sets that are long or wide enough to repay a call each."""

    def __init__(
        self, split: Split, kernel: Kernel, columns: Columns, weights: Any, lengths: Array
    ) -> None:
        self.sets = []
        for end, length in zip(np.cumsum(lengths).tolist(), lengths.tolist()):
            at = slice(end - length, end)
            own = {name: values[at] for name, values in columns.items()}
            self.sets.append(
                OneSet(split, kernel, own, weights if weights is None else weights[at], length)
            )

    def sums(self, kind: str, slots: Array, rates: Array | None, sets: Array) -> list[Array]:
        places = members(sets)
        parts = [
            self.sets[sets[at[0]]].sums(kind, slots[at], None if rates is None else rates[at], None)
            for at in places
        ]
        order = np.argsort(np.concatenate(places))
        return [np.concatenate(totals)[order] for totals in zip(*parts)]


class NumpyRows:
    """Its methods raise `Unsupported` if a graph cannot hold the derivative that they need."""

    def __init__(self, density: RowFunction, table: Table, lengths: Array | None) -> None:
        assert density.split is not None
        self.density, self.chain, split = density, density.chain, density.split
        columns = {name: table.columns[name] for name in density.read_columns}
        given = split, kernel_of(split.results[0], split.variables), columns, table.weights
        self.rows: OneSet | TiledSets | SeparateSets
        if lengths is None:
            self.rows = OneSet(*given, len(table))
            return
        wide = split.moving > _WIDEST_TILE or any(map(is_sparse, columns.values()))
        apart = (wide and split.predictors) or lengths.mean() > _LONGEST_TILE
        self.rows = (SeparateSets if apart else TiledSets)(*given, lengths)

    def values(self, points: Array, fixed: Array, sets: Array | None) -> Sequence[Array]:
        return self.rows.sums("value", self.chain.slots(points, fixed), None, sets)  # type: ignore[arg-type]

    def gradients(self, points: Array, fixed: Array, sets: Array | None) -> Sequence[Array]:
        value, gradient = self.rows.sums("gradient", self.chain.slots(points, fixed), None, sets)  # type: ignore[arg-type]
        return value, *self.chain.pull(points, fixed, gradient)

    def hessians(
        self, points: Array, fixed: Array, sets: Array | None, basis: Array | None
    ) -> Sequence[Array]:
        chain, slots = self.chain, self.chain.slots(points, fixed)
        value, in_slots, hessian = self.rows.sums("hessian", slots, None, sets)  # type: ignore[arg-type]
        if self.density.split.predictors:  # type: ignore[union-attr]
            hessian += hessian.mT
            hessian /= 2
        gradient, hessian = chain.pull(points, fixed, in_slots, hessian)
        if basis is None:
            return value, gradient, hessian
        # Only differentiating along a weak direction itself keeps the digits of its curvature.
        basis = np.broadcast_to(basis, (len(points), *basis.shape[-2:]))
        bends = hessian @ basis
        lengths = (np.abs(hessian.diagonal(axis1=1, axis2=2))[:, None] @ basis**2)[:, 0]
        own, column = np.nonzero(lengths > _WEAK)
        if len(own):
            directions, at = basis[own, :, column], points[own]
            rates = chain.push(at, fixed, directions)
            found = self.rows.sums("bend", slots[own], rates, None if sets is None else sets[own])  # type: ignore[arg-type]
            bends[own, :, column] = chain.pull_bend(at, fixed, in_slots[own], found[1], directions)
        return value, gradient, bends
