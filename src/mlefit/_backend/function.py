"""A frozen function of the parameters and of one row, such as a density or a CDF."""

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np

from mlefit._backend.blocks import Block
from mlefit._backend.chain import Chain
from mlefit._backend.passes import Runner, runner_of
from mlefit._base import Array, jit
from mlefit._data.sparse import Matrix, is_sparse
from mlefit._trace.graph import DATA, FREE, QUADRATURE, Unsupported, ancestry, name_of
from mlefit._trace.jaxprs import NO_DERIVATIVE, equations, library_name
from mlefit._trace.parameters import Piece, traced_values
from mlefit._trace.reuse import Frozen, remembered
from mlefit._trace.split import Column, Split, split

Columns = Mapping[str, Matrix]

_ROWS_IN_XLA = 1024
_NUMBERS_AT_ONCE = 2**19
_ROWS_IN_QUADRATURE = 8192  # whose nodes stay in cache


def padded(values: Array, length: int) -> Array:
    """Pad with copies of a real row: zeros could make derivatives NaN even at weight zero."""
    if len(values) == length:
        return values
    return np.concatenate([values, np.repeat(values[:1], length - len(values), axis=0)])


def typed(values: Matrix, dtype: str) -> Array:
    """A column as XLA takes it."""
    return (values.toarray() if is_sparse(values) else values).astype(dtype, copy=False)  # type: ignore[union-attr]


class RowFunction:
    """It runs in NumPy if it splits, and otherwise in XLA. A `joint` one sees whole columns.

    Points are (rows, coordinates), or have one row that serves for all. One for `values_only` has
    no slopes.
    """

    def __init__(
        self,
        frozen: Frozen,
        pieces: Sequence[Piece],
        columns: Sequence[Column],
        joint: bool,
        values_only: bool = False,
    ) -> None:
        self.values_only = values_only
        self.frozen, self.pieces, self.columns, self.joint = frozen, pieces, columns, joint
        self.size = sum(piece.size for piece in pieces)
        self.shape: tuple[int, ...] = frozen.jaxpr.out_avals[0].shape
        self.beyond_graph: set[str] = set()  # derivatives that turned out to need XLA

    @classmethod
    def of(
        cls,
        frozen: Frozen,
        pieces: Sequence[Piece],
        columns: Sequence[Column],
        joint: bool,
        values_only: bool = False,
    ) -> "RowFunction":
        """The function, with all that was made for it before."""
        key = frozen, values_only, *columns[-1:], *(piece.key() for piece in pieces)
        return remembered(key, lambda: cls(frozen, pieces, columns, joint, values_only))

    @cached_property
    def split(self) -> Split | None:
        given = self.frozen.jaxpr, self.pieces, self.columns, self.values_only
        return None if self.joint else split(*given)

    @cached_property
    def chain(self) -> Chain:
        assert self.split is not None
        return Chain(self.split, self.size)

    @cached_property
    def read_columns(self) -> tuple[str, ...]:
        """Those that the split function reads."""
        assert self.split is not None
        designs = (node for predictor in self.split.predictors for node in predictor.design)
        leaves = (name_of(n) for n in ancestry([*self.split.results, *designs]) if n.op == "leaf")
        return tuple(dict.fromkeys(name[1] for name in leaves if name[0] == "column"))

    @cached_property
    def coefficients(self) -> Array:
        """Which coordinates act only through linear predictors."""
        marks = np.zeros(self.size, dtype=bool)
        if self.split is not None and self.split.predictors:
            singles = ancestry(self.split.slots[slot] for slot in self.split.singles)
            marks[:] = True
            marks[[name_of(n)[1] for n in singles if n.op == "leaf" and n.reads == FREE]] = False
        return marks

    def is_sparse(self, columns: Columns) -> bool:
        """Whether a predictor's design is, in these columns."""
        predictors = () if self.split is None else self.split.predictors
        return any(p.indexed for p in predictors) or any(map(is_sparse, columns.values()))

    def traced(self, point: Any, fixed: Any, row: Sequence[Any]) -> jax.Array:
        """The result, for tracing."""
        return self.frozen(*traced_values(self.pieces, point, fixed), *row)[0]

    def compiled(self, purpose: Hashable, make: Callable[[], Any]) -> Any:
        """Something made for XLA, which any function with the same text shares."""
        if purpose not in self._compiled:
            self._compiled[purpose] = make()
        return self._compiled[purpose]

    @cached_property
    def _compiled(self) -> dict[Hashable, Any]:
        key = self.frozen.key, self.joint, *(piece.key(by_text=True) for piece in self.pieces)
        return remembered(key, dict)

    def values(self, points: Array, fixed: Array, columns: Columns, count: int) -> Array:
        """The flat result for each of `count` rows."""
        if self.split is None:
            return self._in_xla("values", self.traced, points, fixed, columns, count)
        results = np.empty((count, len(self.split.results)))
        for at, _, found in self._in_numpy(self.value_runner, points, fixed, columns, count, 1):
            for k, result in enumerate(found):
                results[at, k] = result
        return results

    def slopes(
        self, point: Array, fixed: Array, columns: Columns, count: int, basis: Array
    ) -> Iterator[tuple[slice, Array]]:
        """Derivatives along the columns of `basis`, as (rows, results, columns), by stretches."""
        if self.split is not None and "slopes" not in self.beyond_graph:
            try:
                runner, rates = (
                    self.slope_runner,
                    self.chain.push(point[None], fixed, basis[None])[0],
                )
            except Unsupported:
                self.beyond_graph.add("slopes")
            else:
                width = len(self.split.results) * basis.shape[1]
                stretches = self._in_numpy(runner, point[None], fixed, columns, count, width)
                return ((at, self.along(rows, found, rates)) for at, rows, found in stretches)
        return self._slopes_in_xla(point, fixed, columns, count, basis)

    @property
    def value_runner(self) -> Runner:
        assert self.split is not None
        return runner_of(self.split.results, self.split.variables, slopes=False)

    @property
    def slope_runner(self) -> Runner:
        assert self.split is not None
        return runner_of(self.split.results, self.split.variables, slopes=True)

    @cached_property
    def has_integral(self) -> bool:
        """Whether it integrates a density numerically."""
        calls = (e for e in equations(self.frozen.jaxpr) if e.primitive.name == "jit")
        return any(library_name(call.params["jaxpr"]) == "integral_of" for call in calls)

    @cached_property
    def integrates_each_row(self) -> bool:
        """Whether rows differ in what is integrated, and not only in the ends."""
        nodes = ancestry(self.split.results) if self.split else []
        inputs = (n.operands[2 + n.detail.marks :] for n in nodes if n.op == "integral")
        return any(node.reads & DATA for own in inputs for node in own)

    @cached_property
    def _has_quadrature(self) -> bool:
        assert self.split is not None
        return any(node.reads & QUADRATURE for node in ancestry(self.split.results))

    def _in_numpy(
        self, runner: Runner, points: Array, fixed: Array, columns: Columns, count: int, width: int
    ) -> Iterator[tuple[slice, Block, Sequence[Array]]]:
        parts = self.split
        assert parts is not None
        step = int(np.clip(_NUMBERS_AT_ONCE // max(width, self.size * (len(points) > 1)), 64, 8192))
        step = min(step, _ROWS_IN_QUADRATURE) if self._has_quadrature else step
        for start in range(0, count, step):
            at = slice(start, min(start + step, count))
            own = {name: columns[name][at] for name in self.read_columns}
            rows = Block(parts.predictors, own, (at.stop - start,))
            slots = self.chain.slots(points[at] if len(points) > 1 else points, fixed)
            yield at, rows, runner.by_row(parts, rows, slots)

    def along(self, rows: Block, slopes: Sequence[Array], rates: Array) -> Array:
        """From the slopes in each variable to those along the slots' `rates`."""
        parts = self.split
        assert parts is not None
        by_row = np.empty((len(slopes), *rows.shape))
        for target, slope in zip(by_row, slopes):
            target[:] = slope
        by_row, singles = by_row.reshape(-1, len(parts.results), *rows.shape).T, len(parts.singles)
        total = by_row[:, :, :singles] @ rates[list(parts.singles)]
        for k, (predictor, design) in enumerate(zip(parts.predictors, rows.designs), singles):
            total += by_row[:, :, k, None] * design.times(rates[predictor.slots].T).T[:, None]
        return total

    def _slopes_in_xla(
        self, point: Array, fixed: Array, columns: Columns, count: int, basis: Array
    ) -> Iterator[tuple[slice, Array]]:
        # Each mode has functions that it cannot do, and NaNs that the other avoids.
        modes = (jax.jacfwd, jax.jacrev) if math.prod(self.shape) > 1 else (jax.jacrev, jax.jacfwd)
        for start in range(0, count, _ROWS_IN_XLA):
            at = slice(start, min(start + _ROWS_IN_XLA, count))
            own = {name: values[at] for name, values in columns.items()}
            flat = np.full((at.stop - start, math.prod(self.shape) * self.size), np.nan)
            for mode in modes:
                with contextlib.suppress(*NO_DERIVATIVE):
                    if not np.isfinite(flat).all():
                        given = point[None], fixed, own, len(flat)
                        found = self._in_xla(mode.__name__, mode(self.traced), *given)
                        flat = np.where(np.isfinite(flat), flat, found)
            yield at, flat.reshape(len(flat), math.prod(self.shape), self.size) @ basis

    def _in_xla(
        self, name: str, of_row: Any, points: Array, fixed: Array, columns: Columns, count: int
    ) -> Array:
        run = self.compiled(name, lambda: jit(jax.vmap(of_row, (0, None, 0))))
        points, length = (
            np.broadcast_to(points, (count, self.size)),
            1 if self.joint else _ROWS_IN_XLA,
        )
        results = []
        for start in range(0, count, length):
            at = slice(start, start + length)
            row = [padded(typed(columns[c.name][at], c.dtype), length) for c in self.columns]
            results.append(np.reshape(run(padded(points[at], length), fixed, row), (length, -1)))
        return np.concatenate(results)[:count]
