"""Constraints that blocks put on the parameters they make."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from mlefit._base import Array
from mlefit._errors import ModelError
from mlefit._model.constraints import Constraint, Interval, to_free
from mlefit._model.vectors import Ordered


@dataclass(frozen=True)
class Copies(Constraint):
    """Values of one constraint along a first axis, if need be in order of their first coordinate.

    The coordinates are each copy's first one, and then the others copy by copy.
    """

    each: Constraint
    shape: tuple[Any, ...]
    increasing: bool = False
    held: tuple[tuple[int, float], ...] = ()  # flat index and value

    @property
    def size(self) -> int:
        return self.shape[0] * self.each.size - len(self.held)

    @property
    def _known(self) -> Array:
        """The coordinates that are held, a row for each copy, and NaN for the others."""
        known = np.full((self.shape[0], self.each.size), np.nan)
        for index, value in self.held:
            known.flat[index] = to_free(value, *self.each.bounds())
        return known

    @property
    def _leading(self) -> Constraint:
        first = self._known[:, 0]
        if not self.increasing:
            return Interval(-np.inf, np.inf, first.shape)
        return Ordered(first.shape, tuple((i, v) for i, v in enumerate(first.tolist()) if v == v))

    def constrain(self, free: jax.Array) -> jax.Array:
        leading, rest = self._leading, self._known[:, 1:]
        others = jnp.asarray(np.nan_to_num(rest)).at[np.isnan(rest)].set(free[leading.size :])
        rows = jnp.column_stack([leading.constrain(free[: leading.size]), others])
        return jax.vmap(self.each.constrain)(rows).reshape(self.shape)

    def unconstrain(self, value: Array) -> Array:
        rows = np.array([np.ravel(self.each.unconstrain(copy)) for copy in value])
        others = rows[:, 1:][np.isnan(self._known[:, 1:])]
        return np.r_[self._leading.unconstrain(rows[:, 0]), others]

    def contains(self, value: Array) -> bool:
        first = [np.ravel(self.each.unconstrain(copy))[0] for copy in value]
        in_order = not self.increasing or not any(a > b for a, b in pairwise(first))
        return in_order and all(self.each.contains(copy) for copy in value)

    def bounds(self) -> tuple[Any, Any]:
        return self.each.bounds()

    def describe(self) -> str:
        order = ", in increasing order" if self.increasing else ""
        return f"{self.each.describe()} in each component{order}"

    def logarithmic(self) -> Array:
        marks = np.broadcast_to(self.each.logarithmic(), self._known.shape)
        leading = self._leading.logarithmic() | np.full(self._leading.size, marks[0, 0])
        return np.r_[leading, marks[:, 1:][np.isnan(self._known[:, 1:])]]

    def edge_entries(self, coordinate: int) -> list[int] | None:
        if not self.increasing or self.held or not 0 < coordinate < self.shape[0]:
            return None
        stride = int(np.prod(self.shape[1:]))
        return [(coordinate - 1) * stride, coordinate * stride]

    def fix(self, values: Array) -> Constraint:
        if not isinstance(self.each, Interval):
            return super().fix(values)
        flat = np.ravel(values)
        at = np.flatnonzero(~np.isnan(flat))
        fixed = replace(self, held=tuple((int(i), float(flat[i])) for i in at))
        first = fixed._known[:, 0]
        if np.isfinite(fixed._known).sum() < len(at) or (np.diff(first[first == first]) <= 0).any():
            raise ModelError(f"The fixed entries must be {self.describe()}, and not on the edge.")
        return fixed

    def with_shape(self, shape: tuple[int, ...]) -> Self:
        return replace(self, shape=shape, each=self.each.with_shape(shape[1:]))


def copies(constraint: Constraint, count: int, increasing: bool) -> Constraint:
    """The constraint on `count` values of a parameter, stacked along a new first axis."""
    shape = (count, *constraint.shape)
    if isinstance(constraint, Interval) and not increasing:
        return replace(constraint, shape=shape)
    return Copies(constraint, shape, increasing)


@dataclass(frozen=True)
class Contrasts(Constraint):
    """Coefficients of each level's log-odds against the first, whose own row is zero."""

    shape: tuple[Any, ...]
    held: tuple[tuple[int, float], ...] = ()  # flat index and value

    @property
    def _known(self) -> Array:
        known = np.full(self.shape, np.nan)
        known[..., 0, :] = 0
        for index, value in self.held:
            known.flat[index] = value
        return known

    @property
    def size(self) -> int:
        return int(np.isnan(self._known).sum())

    def constrain(self, free: jax.Array) -> jax.Array:
        return jnp.asarray(np.nan_to_num(self._known)).at[np.isnan(self._known)].set(free)

    def unconstrain(self, value: Array) -> Array:
        return value[np.isnan(self._known)] + (np.nan if value[..., 0, :].any() else 0)

    def describe(self) -> str:
        return "a matrix whose first row, for the baseline level, is zero"

    def fix(self, values: Array) -> Constraint:
        if np.nan_to_num(values[..., 0, :]).any():
            raise ModelError(f"The fixed entries cannot belong to {self.describe()}.")
        at = np.flatnonzero(~np.isnan(values))
        return replace(self, held=tuple((int(i), float(values.flat[i])) for i in at))
