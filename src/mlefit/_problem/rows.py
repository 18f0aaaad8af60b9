"""Rows in memory, cut to a few fixed sizes so that programs serve data of any length."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache, reduce
from itertools import product
from typing import Any

import jax
import numpy as np

from mlefit._base import Array
from mlefit._data.columns import aligned_copy, aligned_empty
from mlefit._data.table import Table
from mlefit._problem import sprint
from mlefit._problem.fast_math import faster
from mlefit._problem.programs import Density, Style, Task
from mlefit._threads import on_all_cores

_SHORT_STRIDE, _STRIDE = 128, 1024
_POINTS = 64  # whose values one call can find
_BLOCK_NUMBERS = 2**19
_WORTH_A_THREAD = 2**13  # rows times parameters
_SHARES = 8
_started: weakref.WeakSet[Any] = weakref.WeakSet()


def _typed(density: Density, table: Table) -> list[Array]:
    return [table.columns[name].astype(kind, copy=False) for name, kind in density.types.items()]


def _widest(density: Density, table: Table) -> int:
    return max(density.size, *(values[:1].size for values in table.columns.values()))


def padded(values: Array, length: int) -> Array:
    """Pad with copies of a real row: zeros could make derivatives NaN even at weight zero."""
    if len(values) == length:
        return values
    return np.concatenate([values, np.repeat(values[:1], length - len(values), axis=0)])


def _in_parallel(run: Callable[[Any], Array], jobs: Sequence[Any], program: Any) -> list[Array]:
    """Results in order. XLA keeps work of this size on one core, so threads bring in the rest."""
    # Threads that all met a new program would each compile it.
    first = [] if program in _started else [run(job) for job in jobs[:1]]
    _started.add(program)
    return first + on_all_cores(run, jobs[len(first) :])


class Blocks:
    """One data set. Few rows go in one short block, and many in long ones."""

    def __init__(self, density: Density, table: Table) -> None:
        self.density, self.table = density, table
        self.long = len(table) >= _STRIDE and not density.joint
        self.length, self.stride = (len(table), 0) if density.joint else (_STRIDE, _SHORT_STRIDE)
        self.sprints = 0 < density.size <= sprint.MOST_PARAMETERS
        if self.long:
            widest = 2 ** int(np.log2(_widest(density, table)))
            self.length = int(np.clip(_BLOCK_NUMBERS // widest, 4096, 2**16))
            # A GPU has no small cache to stay in, and does best with a whole block at once.
            self.stride = _STRIDE if jax.default_backend() == "cpu" else self.length

    def _block(
        self, columns: list[Array], start: int, length: int, stride: int
    ) -> tuple[Any, Array]:
        """Rows from `start`, padded to a whole stride. Nothing reads what lies beyond that."""
        at = slice(start, start + length)
        count, own = len(columns[0][at]), self.table.weights
        if count == length:
            return [values[at] for values in columns], _ones(length) if own is None else own[at]
        weights, filled = aligned_copy(np.zeros(length)), -(-count // stride) * stride
        weights[:count] = 1 if own is None else own[at]
        block = [aligned_empty((length, *values.shape[1:]), values.dtype) for values in columns]
        for target, values in zip(block, columns):
            target[:count], target[count:filled] = values[at], values[start]
        return block, weights

    @cached_property
    def blocks(self) -> list[tuple[Any, Any]]:
        """The columns and weights of each block, on JAX's default device."""
        columns, stride = _typed(self.density, self.table), self.stride or self.length
        starts = range(0, len(self.table), self.length)
        blocks = [self._block(columns, start, self.length, stride) for start in starts]
        # On a CPU, JAX reads aligned arrays where they lie, and placing them would only cost time.
        return blocks if jax.default_backend() == "cpu" else jax.device_put(blocks)

    def _program(self, density: Density, task: Task) -> Any:
        density = (self.long and density.variant(faster)) or density
        batch = "points" if task.kind == "value" else ""
        sprints = self.sprints and task.kind == "hessian"
        return density.program(task, Style(batch, self.stride, sprints, hot=self.long))

    def total(self, density: Density, task: Task, packed: Array, sets: Array | None) -> Array:
        """A task's sum over all rows, for each packed point."""
        program = self._program(density, task)
        if task.kind == "hessian" and self.sprints:
            plan = np.zeros(density.size + 1)
            return np.array(self._sums(program, list(packed), plan))[:, : -len(plan)]
        if task.kind != "value":
            return np.array(self._sums(program, list(packed)))
        batches = []
        for start in range(0, len(packed), _POINTS):
            part = packed[start : start + _POINTS]
            batches.append(np.full((_POINTS + 1, packed.shape[1]), float(len(part))))
            batches[-1][: len(part)] = part
        return np.concatenate(self._sums(program, batches))[: len(packed)]

    def sprint(self, task: Task, packed: Array, plan: Array) -> Array:
        """See `with_sprint`. The rows must make one block."""
        return np.array(self._sums(self._program(self.density, task), list(packed), plan))

    def _sums(self, program: Any, inputs: list[Array], *plan: Array) -> list[Array]:
        def run(job: tuple[Array, list[Any]]) -> Array:
            return reduce(np.add, (np.asarray(program(job[0], *block, *plan)) for block in job[1]))

        if len(self.table) * self.density.size < _WORTH_A_THREAD:
            return [run((packed, self.blocks)) for packed in inputs]
        # A fixed number of shares keeps the order of addition the same on any machine.
        shares = [self.blocks[start::_SHARES] for start in range(min(_SHARES, len(self.blocks)))]
        sums, step = _in_parallel(run, list(product(inputs, shares)), program), len(shares)
        return [reduce(np.add, sums[at : at + step]) for at in range(0, len(sums), step)]

    def each(self, density: Density, task: Task, packed: Array) -> Iterator[tuple[slice, Array]]:
        """A task's result for each row, a stretch at a time, with the rows' positions."""
        columns, length = _typed(density, self.table), 4 * _STRIDE if self.long else self.length
        for start in range(0, len(self.table), length):
            block = self._block(columns, start, length, length)
            result = np.asarray(density.program(task)(packed, *block))
            count = len(result) if density.joint else min(length, len(self.table) - start)
            yield slice(start, start + count), result[:count]


@lru_cache(maxsize=8)
def _ones(length: int) -> Array:
    return aligned_copy(np.ones(length))


class Tiles:
    """Many data sets, each cut into tiles of one length. Rows are sorted by set."""

    def __init__(self, density: Density, table: Table, lengths: Array) -> None:
        self.length = int(lengths[0]) if density.joint else _tile_length(lengths)
        self.stride = max(1, 2 * _STRIDE // self.length)
        rows = np.clip(_BLOCK_NUMBERS // _widest(density, table), 4096, 2**16)
        self.count = self.stride * max(1, int(rows) // (self.stride * self.length))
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
        program = (density.variant(faster) or density).program(
            task, Style("tiles", self.stride, hot=True)
        )
        counts = self.tiles_per_set[sets]
        points = np.repeat(np.arange(len(sets)), counts)
        starts = np.cumsum(counts) - counts
        tiles = self.first_tile[sets][points] + np.arange(len(points)) - starts[points]

        def run(start: int) -> Array:
            at = slice(start, start + self.count)
            own, whose = (
                padded(a[at], -(-len(a[at]) // self.stride) * self.stride) for a in (tiles, points)
            )
            columns = [self._gathered(values, own) for values in self.columns]
            weights = self._gathered(self.weights, own)
            weights[len(own) :, 0] = 0
            return np.asarray(program(self._gathered(packed, whose), columns, weights))

        results = _in_parallel(run, range(0, len(tiles), self.count), program)
        return np.add.reduceat(np.concatenate(results)[: len(tiles)], starts)

    def _gathered(self, values: Array, chosen: Array) -> Array:
        """Room for a whole call's tiles, of which only the chosen are filled in."""
        room = aligned_empty((self.count, *values.shape[1:]), values.dtype)
        np.take(values, chosen, axis=0, out=room[: len(chosen)], mode="clip")
        return room


def _tile_length(lengths: Array) -> int:
    """The length, from a short ladder, that wastes least on padding and on tiles."""
    ladder = np.array([8, 16, 24, 32, 48, 64, 104, 128, 160, 200, 256, 384, 512, 768, 1024])
    distinct, counts = np.unique(lengths, return_counts=True)
    cost = counts @ (-(-distinct[:, None] // ladder) * (ladder + 16))
    return int(ladder[cost.argmin()])
