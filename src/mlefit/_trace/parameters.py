"""How each parameter is made from free coordinates and fixed values, as a trace and as a graph."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate, count
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlefit._base import Array
from mlefit._model.constraints import Constraint, Interval
from mlefit._trace.arrays import holding
from mlefit._trace.fingerprint import fingerprint
from mlefit._trace.graph import FIXED, FREE, Node, leaf, substitute
from mlefit._trace.jaxprs import equations
from mlefit._trace.lowering import lower
from mlefit._trace.reuse import Frozen, freeze, remembered

_MOST_MULTIPLIED = 21  # coordinates of a matrix, beyond which a graph of its entries is too large


def coordinate(index: int) -> Node:
    """The leaf of a free coordinate."""
    return leaf(("coordinate", index), FREE)


def fixed_entry(index: int) -> Node:
    """The leaf of an entry that is held."""
    return leaf(("fixed", index), FIXED)


@lru_cache(maxsize=64)
def _inside(low: float, high: float) -> Node:
    """An entry of an interval, in terms of the first coordinate."""
    traced = jax.make_jaxpr(Interval(low, high).constrain)(np.zeros(1))
    return lower(traced, [holding([coordinate(0)], (1,))])[0].item()  # type: ignore[union-attr]


@dataclass(frozen=True)
class Piece:
    """How one parameter is made from its coordinates and from the fixed values."""

    name: str
    constraint: Constraint
    start: int  # of its entries
    open: tuple[bool, ...] = ()  # the entries that are not fixed, if some are

    @cached_property
    def size(self) -> int:
        return sum(self.open) if self.open else self.constraint.size

    @property
    def elementwise(self) -> bool:
        return isinstance(self.constraint, Interval) or self.size == 0 < len(self.open)

    @cached_property
    def _coupled(self) -> Frozen:
        constraint, known = self.constraint, fingerprint(self.constraint)
        return remembered(
            known and ("constraint", known),
            lambda: freeze(
                lambda free: jnp.reshape(constraint.constrain(free), constraint.shape),
                np.zeros(self.size),
                transparent=known is not None,
            ),
        )

    @property
    def _multiplies_matrices(self) -> bool:
        return any(e.primitive.name == "dot_general" for e in equations(self._coupled.jaxpr))

    def key(self, by_text: bool = False) -> Hashable:
        """Equal only for pieces that compute the same."""
        if self.elementwise:
            return self.constraint if self.size else self.constraint.shape, self.start, self.open
        return self._coupled.key if by_text else self._coupled

    def value(self, free: jax.Array, fixed: jax.Array) -> jax.Array:
        """The parameter, for tracing."""
        if not self.open:
            return self.constraint.constrain(free) if self.elementwise else self._coupled(free)[0]
        known = fixed[self.start : self.start + len(self.open)].reshape(self.constraint.shape)
        if not self.size:
            return known
        spread = jnp.zeros(len(self.open)).at[np.flatnonzero(self.open)].set(free)
        is_open = np.reshape(self.open, known.shape)
        return jnp.where(is_open, self.constraint.constrain(spread), known)

    def nodes(self, first: int) -> Array | None:
        """The parameter as a graph, if it can be one. Its coordinates begin at `first`."""
        shape, free = self.constraint.shape, map(coordinate, count(first))
        if not self.elementwise:
            if self.size > _MOST_MULTIPLIED and self._multiplies_matrices:
                return None
            return lower(self._coupled.jaxpr, [holding(free, (self.size,))])[0]
        origin = coordinate(0)
        entry = _inside(*self.constraint.bounds()) if self.size else origin
        if entry is not origin:
            free = (substitute([entry], {origin: own})[0] for own in free)  # type: ignore[assignment]
        is_open = self.open or [True] * math.prod(shape)
        entries = (
            next(free) if own else fixed_entry(k) for k, own in enumerate(is_open, self.start)
        )
        return holding(entries, shape)


def _with_firsts(pieces: Sequence[Piece]) -> Any:
    return zip(pieces, accumulate((piece.size for piece in pieces), initial=0))


def traced_values(pieces: Sequence[Piece], point: Any, fixed: Any) -> list[jax.Array]:
    """Each parameter at a point, for tracing."""
    return [piece.value(point[k : k + piece.size], fixed) for piece, k in _with_firsts(pieces)]


def graph_values(pieces: Sequence[Piece]) -> list[Array | None]:
    """Each parameter as nodes, or None where a graph cannot hold its constraint."""
    return [piece.nodes(first) for piece, first in _with_firsts(pieces)]
