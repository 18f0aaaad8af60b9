"""Constraints that tie the entries of a vector together."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from mlefit._base import Array
from mlefit._errors import ModelError
from mlefit._model.constraints import Constraint, Length, checked_length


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
    return jax.nn.softmax(jnp.append(free, 0.0))


@dataclass(frozen=True)
class Simplex(Coupled):
    """Positive entries that sum to one; coordinates are log-odds against the last free entry."""

    @property
    def _open(self) -> Array:
        return np.setdiff1d(np.arange(self.shape[0]), [i for i, _ in self.held])

    @property
    def size(self) -> int:
        return self.shape[0] - len(self.held) - 1

    def constrain(self, free: jax.Array) -> jax.Array:
        if not self.held:
            return _shares(free)
        known = np.array([dict(self.held).get(i, 0.0) for i in range(self.shape[0])])
        return jnp.asarray(known).at[self._open].set((1 - known.sum()) * _shares(free))

    def unconstrain(self, value: Array) -> Array:
        logs = np.log(value[self._open])
        return logs[:-1] - logs[-1] + (0 if self.contains(value) else np.nan)

    def contains(self, value: Array) -> bool:
        return bool((value >= 0).all() and abs(value.sum() - 1) < 1e-6)

    def bounds(self) -> tuple[float, float]:
        return 0.0, 1.0

    def describe(self) -> str:
        return "a vector of positive entries that sum to 1"

    def _can_hold(self) -> bool:
        values = [value for _, value in self.held]
        return min(values) >= 0 and sum(values) < 1


@dataclass(frozen=True)
class Ordered(Coupled):
    """Increasing entries; coordinates are the first entry and the logs of the gaps."""

    @property
    def size(self) -> int:
        return self.shape[0] - len(self.held)

    def constrain(self, free: jax.Array) -> jax.Array:
        if not self.held:
            return jnp.cumsum(jnp.concatenate([free[:1], jnp.exp(free[1:])]))
        used, lowest = self.held[0]
        parts = [lowest - jnp.cumsum(jnp.exp(free[:used]))[::-1], jnp.array([lowest])]
        for (i, low), (j, high) in pairwise(self.held):
            steps = jnp.cumsum(_shares(free[used : used + j - i - 1]))[:-1]
            parts += [low + (high - low) * steps, jnp.array([high])]
            used += j - i - 1
        return jnp.concatenate([*parts, self.held[-1][1] + jnp.cumsum(jnp.exp(free[used:]))])

    def unconstrain(self, value: Array) -> Array:
        gaps = np.log(np.diff(value))
        if not self.held:
            return np.r_[value[0], gaps]
        between = [gaps[i : j - 1] - gaps[j - 1] for (i, _), (j, _) in pairwise(self.held)]
        return np.concatenate([gaps[: self.held[0][0]][::-1], *between, gaps[self.held[-1][0] :]])

    def logarithmic(self) -> Array:
        return np.arange(self.size) + len(self.held) > 0

    def edge_entries(self, coordinate: int) -> list[int] | None:
        return [coordinate - 1, coordinate] if coordinate and not self.held else None

    def describe(self) -> str:
        return "a vector of increasing entries"

    def _can_hold(self) -> bool:
        return all(low < high for (_, low), (_, high) in pairwise(self.held))


def simplex(k: Length) -> Constraint:
    """`k` positive entries that sum to one, such as mixture weights."""
    return Simplex((checked_length(k, 2),))


def ordered(k: Length) -> Constraint:
    """`k` real entries in increasing order, such as cut points."""
    return Ordered((checked_length(k),))
