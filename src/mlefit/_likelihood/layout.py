"""The map between an optimizer's free coordinates and the natural entries."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from mlefit._backend.maps import ParameterMap
from mlefit._base import Array
from mlefit._errors import ModelError, listing
from mlefit._likelihood.entries import Entries, consecutive
from mlefit._model.constraints import (
    Constraint,
    Interval,
    Origin,
    free_slope,
    from_free,
    real,
    to_free,
)
from mlefit._trace.parameters import Piece
from mlefit._trace.reuse import remembered


@dataclass(frozen=True, eq=False)
class Layout:
    """Entry-wise constraints have closed forms; coupled ones go through their traces."""

    entries: Entries
    constraints: Mapping[str, Constraint]
    fixed: Array  # by entry; NaN where free

    @classmethod
    def holding(
        cls, entries: Entries, constraints: Mapping[str, Constraint], fixed: Array
    ) -> "Layout":
        """A layout whose fixed values have been checked."""
        for name, constraint in constraints.items():
            if isinstance(constraint, Origin):
                fixed[entries.slices[name]] = np.nan_to_num(fixed[entries.slices[name]])
        layout = cls(entries, constraints, fixed)
        layout.check(fixed, "The fixed value")
        return layout

    def unconstrained(self) -> "Layout":
        """The layout whose coordinates are the natural entries themselves."""
        plain = {name: real(shape) for name, shape in self.entries.shapes.items()}
        return replace(self, constraints=plain, fixed=np.full(len(self.fixed), np.nan))

    @property
    def free_entries(self) -> tuple[int, ...]:
        return tuple(np.flatnonzero(np.isnan(self.fixed)).tolist())

    @cached_property
    def pieces(self) -> tuple[Piece, ...]:
        pieces = []
        for name, constraint in self.constraints.items():
            at = self.entries.slices[name]
            is_open = np.isnan(self.fixed[at])
            if is_open.all():
                pieces.append(Piece(name, constraint, at.start))
            elif isinstance(constraint, Interval) or not is_open.any():
                pieces.append(Piece(name, constraint, at.start, tuple(is_open.tolist())))
            else:
                values = self.fixed[at].reshape(constraint.shape)
                try:
                    pieces.append(Piece(name, constraint.fix(values), at.start))
                except ModelError as error:
                    raise ModelError(f"Parameter {name!r}: {error}") from None
        return tuple(pieces)

    @cached_property
    def coordinates(self) -> dict[str, slice]:
        return consecutive({piece.name: piece.size for piece in self.pieces})

    @cached_property
    def size(self) -> int:
        return sum(piece.size for piece in self.pieces)

    @cached_property
    def owners(self) -> Array:
        """The entry that each coordinate alone determines, or -1 in a coupled constraint."""
        owners = np.full(self.size, -1)
        for piece in self.pieces:
            if piece.elementwise:
                free = np.flatnonzero(np.isnan(self.fixed[self.entries.slices[piece.name]]))
                owners[self.coordinates[piece.name]] = piece.start + free
        return owners

    @cached_property
    def coupled(self) -> bool:
        """Whether some constraint ties entries together."""
        return not all(piece.elementwise for piece in self.pieces)

    @cached_property
    def logarithmic(self) -> Array:
        """Coordinates known to be logs or logits, for which a step of one is a sizeable one."""
        marks = np.zeros(self.size, dtype=bool)
        for piece in self.pieces:
            if piece.size:
                marks[self.coordinates[piece.name]] = piece.constraint.logarithmic()
        return marks

    def extreme(self, point: Array) -> Array:
        """Coordinates so far out that powers of their entries begin to overflow."""
        return np.abs(point) > np.where(self.logarithmic, 120, 1e52)

    def at_last_digits(self, points: Array) -> Array:
        """Coordinates whose entries have hardly any digits left to tell them from a bound."""
        natural, ends = self.natural(points), np.stack([self.entries.low, self.entries.high])
        touching = (np.abs(natural[..., None, :] - ends) < 1e-13 * np.abs(ends)).any(axis=-2)
        return touching[..., self.owners] & (self.owners >= 0)

    def entries_of(self, coordinate: int, point: Array) -> list[int]:
        """The entries to name when a coordinate is in trouble."""
        if self.owners[coordinate] >= 0:
            return [int(self.owners[coordinate])]
        piece = next(p for p in self.pieces if coordinate < self.coordinates[p.name].stop)
        named = piece.constraint.edge_entries(coordinate - self.coordinates[piece.name].start)
        if named is not None:
            return [piece.start + entry for entry in named]
        # At an edge the derivative has vanished, so ask nearer the middle.
        middle = np.where(self.logarithmic, np.clip(point, -1, 1), point)
        moved = self.push(middle, np.eye(self.size)[:, [coordinate]])[:, 0]
        return np.flatnonzero(np.abs(moved) > 1e-12 * np.abs(self.natural(middle))).tolist()

    def natural(self, points: Array) -> Array:
        """The flat entries at each point."""
        if self.coupled:
            return self._each(self._transform.values, points)
        flat = np.broadcast_to(self.fixed, (*points.shape[:-1], len(self.fixed))).copy()
        flat[..., self.owners] = from_free(points, *self._limits)
        return flat

    def push(self, points: Array, directions: Array) -> Array:
        """The change in the entries along each column of `directions`."""
        if self.coupled:
            return self._each(self._transform.jacobian, points) @ directions
        moved = np.zeros((*points.shape[:-1], len(self.fixed), directions.shape[-1]))
        moved[..., self.owners, :] = free_slope(points, *self._limits)[..., None] * directions
        return moved

    @cached_property
    def _limits(self) -> tuple[Array, Array]:
        low, high = self.entries.low[self.owners], self.entries.high[self.owners]
        return np.where(self.logarithmic, low, -np.inf), np.where(self.logarithmic, high, np.inf)

    @cached_property
    def _transform(self) -> ParameterMap:
        key = "transform", *(piece.key() for piece in self.pieces)
        return remembered(key, lambda: ParameterMap(self.pieces))

    def _each(self, method: Callable[[Array, Array], Array], points: Array) -> Array:
        found = method(points.reshape(math.prod(points.shape[:-1]), self.size), self.fixed)
        return found.reshape(*points.shape[:-1], *found.shape[1:])

    def free(self, flat: Array) -> Array:
        """The coordinates of flat entries: NaN where those are NaN or not strictly allowed."""
        flat = np.where(np.isnan(self.fixed), flat, self.fixed)
        point = np.full(self.size, np.nan)
        simple = self.owners >= 0
        point[simple] = to_free(flat[self.owners], *self._limits)[simple]
        for piece in self.pieces:
            value = flat[self.entries.slices[piece.name]].reshape(piece.constraint.shape)
            if not piece.elementwise and not np.isnan(value).any():
                point[self.coordinates[piece.name]] = np.ravel(piece.constraint.unconstrain(value))
        return np.where(np.isfinite(point), point, np.nan)

    def read_start(self, start: Mapping[str, Any] | None) -> Array:
        """The coordinates of the user's start, NaN where none is given."""
        flat = self.entries.read(start, "The start")
        point = self.free(flat)
        for piece in self.pieces if start else ():
            at, coordinates = self.entries.slices[piece.name], self.coordinates[piece.name]
            given = ~np.isnan(flat[at]) & np.isnan(self.fixed[at])
            expected = given.sum() if piece.elementwise else piece.size * given.any()
            if np.isfinite(point[coordinates]).sum() < expected:
                whole = "" if piece.elementwise else ", given whole"
                raise ModelError(
                    f"The start for {piece.name!r} is {listing(f'{v:g}' for v in flat[at])}, but "
                    f"it must be {piece.constraint.describe()}{whole}, and not on the edge. "
                    "Change it, or leave it out."
                )
        return point

    def check(self, flat: Array, role: str) -> None:
        """Refuse given entries that their constraint rules out. The edge is allowed."""
        for name, constraint in self.constraints.items():
            at = self.entries.slices[name]
            value = flat[at]
            if np.isnan(value).all():
                continue
            outside = ((value < self.entries.low[at]) | (value > self.entries.high[at])).any()
            whole = not np.isnan(value).any()
            if outside or (whole and not constraint.contains(value.reshape(constraint.shape))):
                given = listing(f"{v:g}" for v in value[~np.isnan(value)])
                raise ModelError(
                    f"{role} of {name!r} is {given}, but it must be {constraint.describe()}."
                )
