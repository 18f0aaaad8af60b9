"""Rows in memory, cut to a few fixed sizes so that programs serve data of any length."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import jax
import numpy as np

from mlefit._base import Array
from mlefit._data.table import Table
from mlefit._problem.programs import Density, Task

SMALL_BLOCK, MEDIUM_BLOCK = 256, 4096
_CACHED_NUMBERS = 2**18  # rows times directions that stay in a core's cache


def _typed(density: Density, table: Table) -> list[Array]:
    return [table.columns[name].astype(kind, copy=False) for name, kind in density.types.items()]


def _widest(density: Density, table: Table) -> int:
    return max(density.size, *(values[:1].size for values in table.columns.values()))


def padded(values: Array, length: int) -> Array:
    """Pad with copies of a real row: zeros could make derivatives NaN even at weight zero."""
    if len(values) == length:
        return values
    return np.concatenate([values, np.repeat(values[:1], length - len(values), axis=0)])


class Blocks:
    """One data set."""

    def __init__(self, density: Density, table: Table) -> None:
        self.density, self.table = density, table
        fitting = 2 ** int(np.log2(_CACHED_NUMBERS / max(_widest(density, table), 8)))
        if density.joint:
            self.length = len(table)
        elif len(table) <= 4 * SMALL_BLOCK:
            self.length = SMALL_BLOCK
        elif len(table) <= 8 * MEDIUM_BLOCK:
            self.length = min(max(fitting, 1024), MEDIUM_BLOCK)
        else:
            self.length = max(fitting, 1024)

    @cached_property
    def blocks(self) -> list[tuple[Any, Any]]:
        """The columns and weights of each block, on JAX's default device."""
        columns, n, blocks = _typed(self.density, self.table), len(self.table), []
        ones = np.ones(self.length)
        for start in range(0, n, self.length):
            at, weights = slice(start, start + self.length), ones
            if self.table.weights is not None or at.stop > n:
                weights = np.zeros(self.length)
                weights[: n - start] = 1 if self.table.weights is None else self.table.weights[at]
            blocks.append(([padded(values[at], self.length) for values in columns], weights))
        # Handing a few small arrays over with each call is quicker than placing them first.
        return jax.device_put(blocks) if n > SMALL_BLOCK else blocks

    def total(self, density: Density, task: Task, packed: Array, sets: Array | None) -> Array:
        """A task's sum over all rows, for each packed point."""
        if task.kind != "value":
            return np.array(self._sums(density.program(task), list(packed)))
        count = min(max(2, MEDIUM_BLOCK // self.length), 16)
        batches = [padded(packed[at : at + count], count) for at in range(0, len(packed), count)]
        return np.concatenate(self._sums(density.program(task, "points"), batches))[: len(packed)]

    def _sums(self, program: Any, inputs: list[Array]) -> list[Array]:
        sums = []
        for packed in inputs:
            total: Any = 0
            for block in self.blocks:
                total = total + np.asarray(program(packed, *block))
            sums.append(total)
        return sums

    def each(self, density: Density, task: Task, packed: Array) -> Iterator[tuple[slice, Array]]:
        """A task's result for each row, block by block, with the rows' positions."""
        for index, block in enumerate(self.blocks):
            result = np.asarray(density.program(task)(packed, *block))
            start = index * self.length
            count = len(result) if density.joint else min(self.length, len(self.table) - start)
            yield slice(start, start + count), result[:count]


class Tiles:
    """Many data sets, each cut into tiles of one length. Rows are sorted by set."""

    def __init__(self, density: Density, table: Table, lengths: Array) -> None:
        self.length = int(lengths[0]) if density.joint else _tile_length(lengths)
        width = max(_widest(density, table), 8)
        self.count = int(np.clip(2 ** int(np.log2(_CACHED_NUMBERS / width / self.length)), 1, 256))
        self.tiles_per_set = -(-lengths // self.length)
        self.first_tile = np.cumsum(self.tiles_per_set) - self.tiles_per_set
        owner = np.repeat(np.arange(len(lengths)), self.tiles_per_set)
        offset = (np.arange(len(owner)) - self.first_tile[owner]) * self.length
        columns = _typed(density, table)
        weights = np.ones(len(table)) if table.weights is None else table.weights
        if (lengths % self.length).any():
            within = offset[:, None] + np.arange(self.length)
            real = within < lengths[owner, None]
            rows = ((np.cumsum(lengths) - lengths)[owner, None] + within * real).ravel()
            columns, weights = [values[rows] for values in columns], weights[rows] * real.ravel()
        self.columns = [values.reshape(-1, self.length, *values.shape[1:]) for values in columns]
        self.weights = weights.reshape(-1, self.length)

    def total(self, density: Density, task: Task, packed: Array, sets: Array) -> Array:
        """A task's sum over the rows of `sets[k]` at `packed[k]`, for each k."""
        program, counts = density.program(task, "tiles"), self.tiles_per_set[sets]
        points = np.repeat(np.arange(len(sets)), counts)
        starts = np.cumsum(counts) - counts
        tiles = self.first_tile[sets][points] + np.arange(len(points)) - starts[points]
        results = []
        for start in range(0, len(tiles), self.count):
            at = slice(start, start + self.count)
            chosen = padded(tiles[at], self.count)
            columns = [values[chosen] for values in self.columns]
            result = program(packed[padded(points[at], self.count)], columns, self.weights[chosen])
            results.append(np.asarray(result))
        return np.add.reduceat(np.concatenate(results)[: len(tiles)], starts)


def _tile_length(lengths: Array) -> int:
    """The length, from a short ladder, that wastes least on padding and on tiles."""
    ladder = np.array([8, 16, 24, 32, 48, 64, 104, 128, 160, 200, 256, 384, 512, 768, 1024])
    distinct, counts = np.unique(lengths, return_counts=True)
    cost = counts @ (-(-distinct[:, None] // ladder) * (ladder + 16))
    return int(ladder[cost.argmin()])
