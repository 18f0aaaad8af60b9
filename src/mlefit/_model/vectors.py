"""Constraints that tie the entries of a vector together."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from mlefit._base import Array
from mlefit._errors import ModelError
from mlefit._model.constraints import (
    Constraint,
    Interval,
    Labels,
    Length,
    Shape,
    checked_bounds,
    checked_length,
    checked_shape,
)


@dataclass(frozen=True)
class Coupled(Constraint):
    """A constraint over several entries, of which those in `held` are fixed."""

    shape: tuple[Any, ...] = ()
    held: tuple[tuple[int, float], ...] = ()  # flat index and value

    def fix(self, values: Array) -> Self:
        flat = np.ravel(values)
        held = tuple((int(i), float(flat[i])) for i in np.flatnonzero(~np.isnan(flat)))
        fixed = replace(self, held=held)
        if not fixed._can_hold():
            raise ModelError(f"The fixed entries cannot belong to {self.describe()}.")
        return fixed

    def logarithmic(self) -> Any:
        return True

    def _can_hold(self) -> bool:
        raise NotImplementedError


def _shares(free: jax.Array) -> jax.Array:
    return jax.nn.softmax(jnp.concatenate([free, np.zeros((*free.shape[:-1], 1))], axis=-1))


@dataclass(frozen=True)
class Simplex(Coupled):
    """Rows of positive entries that sum to one.

    The coordinates are log-odds against the last entry of the row that is not held.
    """

    @property
    def _known(self) -> Array:
        known = np.full(self.shape, np.nan)
        for index, value in self.held:
            known.flat[index] = value
        return known.reshape(-1, self.shape[-1])

    @property
    def _sizes(self) -> Array:
        return np.maximum(np.isnan(self._known).sum(axis=1) - 1, 0)

    @property
    def size(self) -> int:
        return int(self._sizes.sum())

    def constrain(self, free: jax.Array) -> jax.Array:
        if not self.held:
            return _shares(free.reshape(*self.shape[:-1], -1))
        rows = []
        for known, own in zip(self._known, jnp.split(free, np.cumsum(self._sizes)[:-1])):
            shares = (1 - np.nansum(known)) * _shares(own)[: np.isnan(known).sum()]
            rows.append(jnp.asarray(np.nan_to_num(known)).at[np.isnan(known)].set(shares))
        return jnp.stack(rows).reshape(self.shape)

    def unconstrain(self, value: Array) -> Array:
        is_open = np.isnan(self._known)
        logs = [np.log(row[own]) for row, own in zip(value.reshape(is_open.shape), is_open)]
        free = np.concatenate([row[:-1] - row[-1:] for row in logs])
        return free + (0 if self.contains(value) else np.nan)

    def contains(self, value: Array) -> bool:
        return bool((value >= 0).all() and (np.abs(value.sum(axis=-1) - 1) < 1e-6).all())

    def bounds(self) -> tuple[float, float]:
        return 0.0, 1.0

    def describe(self) -> str:
        kind = "a vector" if len(self.shape) == 1 else "rows"
        return f"{kind} of positive entries that sum to 1"

    def _can_hold(self) -> bool:
        known = self._known
        left = 1 - np.nansum(known, axis=1)
        fitting = np.where(np.isnan(known).any(axis=1), left > 0, np.abs(left) < 1e-6)
        return bool(fitting.all() and not (known < 0).any())


@dataclass(frozen=True)
class Ordered(Coupled):
    """Increasing entries; coordinates are the first entry and the logs of the gaps."""

    low: float = -np.inf
    high: float = np.inf

    @property
    def size(self) -> int:
        return self.shape[0] - len(self.held)

    @property
    def _anchors(self) -> list[tuple[int, float]]:
        """The held entries, with a bound as one more at either end, counted from the first."""
        ends = (-1, self.low), *self.held, (self.shape[0], self.high)
        return [(i + self._below, value) for i, value in ends if np.isfinite(value)]

    @property
    def _below(self) -> int:
        return int(np.isfinite(self.low))

    def constrain(self, free: jax.Array) -> jax.Array:
        if not (anchors := self._anchors):
            return jnp.cumsum(jnp.concatenate([free[:1], jnp.exp(free[1:])]))
        used, lowest = anchors[0]
        parts = [lowest - jnp.cumsum(jnp.exp(free[:used]))[::-1], jnp.array([lowest])]
        for (i, low), (j, high) in pairwise(anchors):
            steps = jnp.cumsum(_shares(free[used : used + j - i - 1]))[:-1]
            parts += [low + (high - low) * steps, jnp.array([high])]
            used += j - i - 1
        parts.append(anchors[-1][1] + jnp.cumsum(jnp.exp(free[used:])))
        return jnp.concatenate(parts)[self._below :][: self.shape[0]]

    def unconstrain(self, value: Array) -> Array:
        ends = ([end] if np.isfinite(end) else [] for end in self.bounds())
        gaps = np.log(np.diff(np.r_[next(ends), value, next(ends)]))
        if not (anchors := self._anchors):
            return np.r_[value[0], gaps]
        between = [gaps[i : j - 1] - gaps[j - 1] for (i, _), (j, _) in pairwise(anchors)]
        return np.concatenate([gaps[: anchors[0][0]][::-1], *between, gaps[anchors[-1][0] :]])

    def bounds(self) -> tuple[float, float]:
        return self.low, self.high

    def logarithmic(self) -> Array:
        return np.arange(self.size) + len(self._anchors) > 0

    def edge_entries(self, coordinate: int) -> list[int] | None:
        if self.held or np.isfinite(self.high) or not coordinate + self._below:
            return None
        return [coordinate - 1, coordinate][not coordinate :]

    def describe(self) -> str:
        each = Interval(*self.bounds())
        return "a vector of increasing entries" + f", each {each.describe()}" * each.logarithmic()

    def _can_hold(self) -> bool:
        return all(low < high for (_, low), (_, high) in pairwise(self._anchors))


def simplex(k: Shape, *, labels: Labels = None) -> Constraint:
    """`k` positive entries that sum to one, such as mixture weights.

    A shape such as `(3, 3)` has a simplex in each row, as a transition matrix does.
    """
    *rows, width = checked_shape(k, labels) or (0,)
    return Simplex((*rows, checked_length(width, 2)))


def ordered(
    k: Length, *, low: float = -np.inf, high: float = np.inf, labels: Labels = None
) -> Constraint:
    """`k` entries in increasing order between `low` and `high`, such as cut points."""
    return Ordered(
        checked_shape(checked_length(k), labels), (), *checked_bounds("ordered", low, high)
    )
