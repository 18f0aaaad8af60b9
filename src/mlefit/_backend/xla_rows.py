"""Sums over rows in XLA. Rows are cut to a few fixed sizes, so that programs serve any data."""

import math
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property, reduce
from itertools import product
from typing import Any

import jax
import numpy as np

from mlefit._backend import xla_programs
from mlefit._backend.function import RowFunction, padded, typed
from mlefit._backend.tiling import Tiling
from mlefit._backend.xla_programs import MODES, Style, Task
from mlefit._base import Array
from mlefit._data.columns import aligned_copy, aligned_empty
from mlefit._data.table import Table
from mlefit._errors import DataError, ModelError
from mlefit._threads import on_all_cores
from mlefit._trace.jaxprs import NO_DERIVATIVE

HOPELESS = -1e30  # below this log-likelihood, NaN derivatives are plain overflow

_SHORT_STRIDE, _STRIDE = 128, 1024
_POINTS = 64  # whose values one call can find
_BLOCK_NUMBERS = 2**19
_WORTH_A_THREAD = 2**13  # rows times parameters
_SHARES = 8
_TILE_LENGTHS = np.unique(8 * np.ceil(2 ** np.arange(0, 7.1, 1 / 3))).astype(int)
_started: weakref.WeakSet[Any] = weakref.WeakSet()


def _longest_block(density: RowFunction) -> int:
    widest = max(1, density.size, *(math.prod(column.shape) for column in density.columns))
    return int(np.clip(_BLOCK_NUMBERS >> int(np.log2(widest)), 4096, 2**16))


def _in_parallel(run: Callable[[Any], Array], jobs: Sequence[Any], program: Any) -> list[Array]:
    """Results in order. XLA keeps work of this size on one core, so threads bring in the rest."""
    # Threads that all met a new program would each compile it.
    first = [] if program in _started else [run(job) for job in jobs[:1]]
    _started.add(program)
    return first + on_all_cores(run, jobs[len(first) :])


class _Blocks:
    """One data set. Few rows go in one short block, and many in long ones."""

    def __init__(self, density: RowFunction, table: Table) -> None:
        self.density, self.table = density, table
        self.long = len(table) >= _STRIDE and not density.joint
        self.length, self.stride = (len(table), 0) if density.joint else (_STRIDE, _SHORT_STRIDE)
        if self.long:
            self.length = _longest_block(density)
            # A GPU has no small cache to stay in, and does best with a whole block at once.
            self.stride = _STRIDE if jax.default_backend() == "cpu" else self.length

    def _block(self, start: int) -> tuple[list[Array], Array]:
        """Rows from `start`, padded to a whole stride. Nothing reads what lies beyond that."""
        at, stride = slice(start, start + self.length), self.stride or self.length
        columns = [typed(self.table.columns[c.name][at], c.dtype) for c in self.density.columns]
        count = len(columns[0])
        weights, filled = aligned_copy(np.zeros(self.length)), -(-count // stride) * stride
        weights[:count] = 1 if self.table.weights is None else self.table.weights[at]
        if count == self.length:
            return columns, weights
        block = [aligned_empty((self.length, *v.shape[1:]), v.dtype) for v in columns]
        for target, values in zip(block, columns):
            target[:count], target[count:filled] = values, values[0]
        return block, weights

    @cached_property
    def blocks(self) -> list[tuple[Any, Any]]:
        """The columns and weights of each block, on JAX's default device."""
        blocks = [self._block(start) for start in range(0, len(self.table), self.length)]
        # On a CPU, JAX reads aligned arrays where they lie, and placing them would only cost time.
        return blocks if jax.default_backend() == "cpu" else jax.device_put(blocks)

    def total(self, task: Task, packed: Array, _: Any) -> Array:
        """A task's sum over all rows, for each packed point."""
        style = Style("points" if task.kind == "value" else "", self.stride, hot=self.long)
        program = xla_programs.program(self.density, task, style)
        if task.kind != "value":
            return np.array(self._sums(program, list(packed)))
        batches = []
        for start in range(0, len(packed), _POINTS):
            part = packed[start : start + _POINTS]
            batches.append(np.full((_POINTS + 1, packed.shape[1]), float(len(part))))
            batches[-1][: len(part)] = part
        return np.concatenate(self._sums(program, batches))[: len(packed)]

    def _sums(self, program: Any, inputs: list[Array]) -> list[Array]:
        def run(job: tuple[Array, list[Any]]) -> Array:
            return reduce(np.add, (np.asarray(program(job[0], *block)) for block in job[1]))

        if len(self.table) * self.density.size < _WORTH_A_THREAD:
            return [run((packed, self.blocks)) for packed in inputs]
        # A fixed number of shares keeps the order of addition the same on any machine.
        shares = [self.blocks[start::_SHARES] for start in range(min(_SHARES, len(self.blocks)))]
        sums, step = _in_parallel(run, list(product(inputs, shares)), program), len(shares)
        return [reduce(np.add, sums[at : at + step]) for at in range(0, len(sums), step)]


class _Tiles:
    """Many data sets. Those of a joint model all have one length."""

    def __init__(self, density: RowFunction, table: Table, lengths: Array) -> None:
        self.density = density
        self.tiling = tiling = Tiling(lengths, lengths[:1] if density.joint else _TILE_LENGTHS)
        self.stride = max(1, 2 * _STRIDE // tiling.length)
        self.count = self.stride * max(1, _longest_block(density) // (self.stride * tiling.length))
        self.columns = [
            tiling.tiled(typed(table.columns[c.name], c.dtype)) for c in density.columns
        ]
        self.weights: Any = tiling.weights(table.row_weights)

    def total(self, task: Task, packed: Array, sets: Any) -> Array:
        """A task's sum over the rows of `sets[k]` at `packed[k]`, for each k."""
        program = xla_programs.program(self.density, task, Style("tiles", self.stride, hot=True))
        tiles, points, starts = self.tiling.spread(sets)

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
        sums = np.concatenate(results)[: len(tiles)]
        return sums if starts is None else np.add.reduceat(sums, starts)

    def _gathered(self, values: Array, chosen: Array) -> Array:
        """Room for a whole call's tiles, of which only the chosen are filled in."""
        room = aligned_empty((self.count, *values.shape[1:]), values.dtype)
        np.take(values, chosen, axis=0, out=room[: len(chosen)], mode="clip")
        return room


def missing_derivatives(density: RowFunction) -> dict[Task, str]:
    """The tasks that JAX has refused so far, with its reasons."""
    return density.compiled("refused", dict)


class XlaRows:
    """A derivative that JAX has in no mode is NaN."""

    def __init__(self, density: RowFunction, table: Table, lengths: Array | None) -> None:
        self.density, self.size = density, density.size
        self.rows = _Blocks(density, table) if lengths is None else _Tiles(density, table, lengths)

    def values(self, points: Array, fixed: Array, sets: Array | None) -> Sequence[Array]:
        return list(self.rows.total(Task("value"), _packed(points, fixed), sets).T)

    def gradients(self, points: Array, fixed: Array, sets: Array | None) -> Sequence[Array]:
        sums = self._differentiate("gradient", _packed(points, fixed), sets, 1 + self.size)
        return sums[:, 0], sums[:, 1:]

    def hessians(
        self, points: Array, fixed: Array, sets: Array | None, basis: Array | None
    ) -> Sequence[Array]:
        size, wanted = self.size, np.eye(self.size) if basis is None else basis.mT
        directions = np.zeros((len(points), size, size))
        directions[:, : wanted.shape[-2]] = wanted
        packed = np.c_[_packed(points, fixed), directions.reshape(len(points), size**2)]
        sums = self._differentiate("hessian", packed, sets, 1 + size + size**2)
        bends = sums[:, 1 + size :].reshape(directions.shape)[:, : wanted.shape[-2]].mT
        return sums[:, 0], sums[:, 1 : 1 + size], (bends + bends.mT) / 2 if basis is None else bends

    def _differentiate(self, kind: str, packed: Array, sets: Any, width: int) -> Array:
        sums, wanted = np.full((len(packed), width), np.nan), np.arange(len(packed))
        refused = missing_derivatives(self.density)
        for task in (Task(kind, mode) for mode in MODES):
            if task in refused or (task.mode == MODES[-1] and Task(kind) not in refused):
                continue
            try:
                sums[wanted] = self.rows.total(
                    task, packed[wanted], sets if sets is None else sets[wanted]
                )
            except (DataError, ModelError):
                raise
            except NO_DERIVATIVE as error:
                refused[task] = str(error)
                continue
            plausible = (sums[:, 0] > HOPELESS) & (sums[:, 0] < np.inf)
            if not len(wanted := np.flatnonzero(plausible & np.isnan(sums).any(axis=1))):
                break
        return sums


def _packed(points: Array, fixed: Array) -> Array:
    return np.c_[points, np.broadcast_to(fixed, (len(points), len(fixed)))]
