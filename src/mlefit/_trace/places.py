"""Which entry of an array each row needs, followed back through operations that move entries."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mlefit._base import Array
from mlefit._trace.dataflow import Flow
from mlefit._trace.fingerprint import array_key

Indexes = Mapping[Hashable, Array]  # the values, as (rows, entries), of flows that data decide

OUTSIDE = -1


class Places(NamedTuple):
    """Flat positions, one for each row or one for all, given the `indexes` that they depend on."""

    key: Hashable
    at: Callable[[Indexes], Array]
    indexes: tuple[Flow, ...] = ()

    @classmethod
    def of(cls, positions: Array) -> "Places":
        return cls(array_key(positions), lambda _: positions)

    @property
    def single(self) -> int | None:
        """The position, if it is the same in every row of any data."""
        if self.indexes or np.ptp(found := self.at({})):
            return None
        return int(found[0])

    def through(self, table: Array) -> "Places":
        """The positions that a table has at these."""
        table = table.ravel()

        def at(indexes: Indexes) -> Array:
            return np.where((own := self.at(indexes)) == OUTSIDE, OUTSIDE, table[own])

        if not self.indexes:
            return Places.of(at({}))
        plain = np.array_equal(table, np.arange(len(table)))
        return self if plain else Places((array_key(table), self.key), at, self.indexes)

    def in_operand(self, selection: Flow) -> "Places":
        """Where the entries of a `gather` or a `dynamic_slice` come from."""
        array, *starts = selection.operands
        varied = tuple(flow for flow in starts if flow.reads)

        def at(indexes: Indexes) -> Array:
            given = [indexes[f.key] if f.reads else f.constant.reshape(1, -1) for f in starts]
            own = self.at(indexes)
            within = np.unravel_index(own.clip(0), selection.shape) if selection.shape else ()
            if selection.primitive == "gather":
                places = _gathered(selection, within, given[0])
            else:
                places = [start[:, 0] + offset for start, offset in zip(given, within)]
            inside = own != OUTSIDE
            for place, length in zip(places, array.shape):
                inside = inside & (place >= 0) & (place < length)
            return np.where(inside, np.ravel_multi_index(places, array.shape, "clip"), OUTSIDE)

        if not self.indexes and not varied:
            return Places.of(at({}))
        settings = repr(selection.equation.params.get("dimension_numbers"))
        key = selection.shape, array.shape, settings, self.key, *(flow.key for flow in starts)
        return Places(key, at, self.indexes + varied)


def _gathered(selection: Flow, within: Sequence[Array], starts: Array) -> list[Any]:
    numbers = selection.equation.params["dimension_numbers"]
    array, (*batch_shape, width) = selection.operands[0], selection.operands[1].shape
    batch = [place for axis, place in enumerate(within) if axis not in numbers.offset_dims]
    offsets = (within[axis] for axis in numbers.offset_dims)
    first = np.atleast_1d(np.ravel_multi_index(batch, batch_shape) if batch else 0) * width
    paired = dict(zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims))
    places = []
    for axis in range(len(array.shape)):
        whole = axis in numbers.collapsed_slice_dims
        place = batch[paired[axis]] if axis in paired else 0 if whole else next(offsets)
        if axis in numbers.start_index_map:
            place = (
                place + starts[np.arange(len(starts)), first + numbers.start_index_map.index(axis)]
            )
        places.append(place)
    return places
