"""Freeze a function that may take latent arrays, and find what each row reads of them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlefit._backend.function import Columns, RowFunction
from mlefit._base import Array
from mlefit._trace.dataflow import columns_behind
from mlefit._trace.latent_reads import Reader, Reads
from mlefit._trace.places import OUTSIDE, Indexes
from mlefit._trace.reuse import Frozen, freeze
from mlefit._trace.split import Column

Shapes = Mapping[str, tuple[int, ...]]

LOOKED_UP, VALUES = "(looked up)", "(latent)"
COPY = "(copy)"  # a column that gives rows with one code different latent values, as in a resample


@dataclass(frozen=True, eq=False)
class Reading:
    """The two columns that a frozen function takes after its own, and how to fill them."""

    reads: Reads
    shapes: Shapes  # of the latent arrays, which lie end to end in one vector
    columns: tuple[Column, ...]

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @property
    def firsts(self) -> dict[str, int]:
        return dict(zip(self.shapes, accumulate(map(math.prod, self.shapes.values()), initial=0)))

    def places(self, name: str) -> Array:
        """The position of each value of one array."""
        shape = self.shapes[name]
        return self.firsts[name] + np.arange(math.prod(shape)).reshape(shape)

    def inputs(self, moving: bool) -> tuple[Column, ...]:
        """All the columns. If the latent values are `moving`, they can be differentiated in."""
        numbers, values = ((size,) for size in self.reads.sizes)
        own = Column(LOOKED_UP, numbers, "float64"), Column(VALUES, values, "float64", moving)
        return *self.columns, *own

    @cached_property
    def _indexing(self) -> RowFunction:
        def indexes(*row: Any) -> jax.Array:
            reader = Reader({c.name: x for c, x in zip(self.columns, row)}, (), (), Reads())
            return jnp.concatenate([reader.value(flow).ravel() for flow in self.reads.indexes])

        shapes = (jax.ShapeDtypeStruct(column.shape, column.dtype) for column in self.columns)
        return RowFunction(
            freeze(indexes, *shapes, transparent=True), (), self.columns, False, True
        )

    @cached_property
    def index_columns(self) -> list[str]:
        """The columns that decide what a row reads."""
        found = columns_behind(self.reads.indexes)
        return [column.name for column in self.columns if column.name in found]

    def locate(self, columns: Columns, count: int) -> tuple[Array, Array]:
        """The looked-up numbers, and the latent values' positions as (values, rows)."""
        indexes: Indexes = {}
        if flows := self.reads.indexes:
            flat = self._indexing.values(np.zeros((1, 0)), np.zeros(0), columns, count).astype(int)
            ends = np.cumsum([flow.size for flow in flows])[:-1]
            indexes = dict(zip((flow.key for flow in flows), np.split(flat, ends, axis=1)))
        positions = self.reads.positions(indexes, count, self.firsts)
        codes = {column.name for column in self.columns if column.dtype == "int64"}
        for own, (_, places) in zip(positions, self.reads.latent.values()):
            for name in columns_behind(places.indexes) & codes:  # JAX would count from the end
                own[(columns[name].reshape(count, -1) < 0).any(axis=1)] = OUTSIDE
        return self.reads.numbers(indexes, count), positions

    def given(self, columns: Columns, count: int, values: Array) -> Columns:
        """The columns with those two, from a row of all the latent `values` for each copy."""
        numbers, positions = self.locate(columns, count)
        copies = columns[COPY] if COPY in columns and len(values) > 1 else 0
        return {**columns, LOOKED_UP: numbers, VALUES: values[copies, positions].T}


def freeze_reading(
    function: Callable[[dict[str, Any], Reader], Any],
    parameters: Shapes,
    columns: Sequence[Column],
    latent: Shapes,
    transparent: bool,
) -> tuple[Frozen, Reading | None]:
    """Trace a function of all its inputs by name, and of the reader of the `latent` ones."""
    inputs = [jax.ShapeDtypeStruct(shape, float) for shape in parameters.values()]
    inputs += [jax.ShapeDtypeStruct(column.shape, column.dtype) for column in columns]
    reads = Reads()

    def traced(*given: Any) -> Any:
        nonlocal reads
        values, reads = (
            dict(zip([*parameters, *(column.name for column in columns)], given)),
            Reads(),
        )
        numbers, read = given[len(values) :] or ((), ())
        reader = Reader({c.name: values[c.name] for c in columns}, numbers, read, reads)
        return function(values | {k: reader.handle(k, v) for k, v in latent.items()}, reader)

    if not latent:
        return freeze(traced, *inputs, transparent=transparent), None
    # How much a function reads is known only once it is traced, but is easy to guess.
    sizes = 0, sum(math.prod(shape[1:]) for shape in latent.values())
    while True:
        vectors = (jax.ShapeDtypeStruct((size,), float) for size in sizes)
        frozen = freeze(traced, *inputs, *vectors, transparent=transparent)
        if sizes == (sizes := reads.sizes):
            return frozen, Reading(reads, dict(latent), tuple(columns))
