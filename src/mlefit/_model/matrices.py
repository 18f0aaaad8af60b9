"""Covariance and correlation matrices.

Coordinates are log standard deviations, then the inverse tanh of the partial correlations below
the diagonal. Units thus touch only the first group, and every entry owns one coordinate.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from mlefit._base import Array
from mlefit._model.constraints import Constraint, Labels, Length, checked_length, checked_shape
from mlefit._model.vectors import Coupled


def _remaining(angles: jax.Array) -> jax.Array:
    """The length left in each row of the Cholesky factor before each column takes its part."""
    log_sech = np.log(2) - jnp.logaddexp(angles, -angles)
    return jnp.exp(log_sech @ np.triu(np.ones(angles.shape), 1))


def _cholesky(angles: jax.Array) -> jax.Array:
    return (jnp.tanh(angles) + np.eye(len(angles))) * _remaining(angles)


@dataclass(frozen=True)
class Symmetric(Coupled):
    """A positive-definite matrix."""

    unit_diagonal: bool = False

    @property
    def _known(self) -> Array:
        known = np.full(self.shape, np.nan)
        if self.unit_diagonal:
            np.fill_diagonal(known, 1.0)
        for index, value in self.held:
            i, j = divmod(index, self.shape[0])
            known[i, j] = known[j, i] = value
        return known

    @property
    def _open(self) -> tuple[Array, tuple[Array, ...]]:
        unknown = np.isnan(self._known)
        return np.flatnonzero(np.diag(unknown)), np.nonzero(np.tril(unknown, -1))

    @property
    def size(self) -> int:
        diagonal, (rows, _) = self._open
        return len(diagonal) + len(rows)

    def constrain(self, free: jax.Array) -> jax.Array:
        known, (diagonal, lower) = self._known, self._open
        spread = jnp.asarray(np.sqrt(np.nan_to_num(np.diag(known))))
        spread = spread.at[diagonal].set(jnp.exp(free[: len(diagonal)]))
        angles = jnp.zeros(self.shape).at[lower].set(free[len(diagonal) :])
        for i, j in np.argwhere(np.tril(~np.isnan(known), -1)):
            factor = _cholesky(angles)
            wanted = known[i, j] / (spread[i] * spread[j]) - factor[i, :j] @ factor[j, :j]
            partial = wanted / (factor[j, j] * _remaining(angles)[i, j])
            angles = angles.at[i, j].set(jnp.arctanh(partial))
        factor = spread[:, None] * _cholesky(angles)
        matrix = factor @ factor.T
        # Adding zero times the product keeps it NaN where no matrix has the known entries.
        return jnp.where(np.isnan(known), matrix, np.nan_to_num(known) + 0 * matrix)

    def unconstrain(self, value: Array) -> Array:
        spread = np.sqrt(np.diag(value))
        correlation = value / np.outer(spread, spread)
        if not self.contains(value) or np.linalg.eigvalsh(correlation)[0] < 1e-15:
            return np.full(self.size, np.nan)
        factor = np.linalg.cholesky(correlation)
        remaining = np.sqrt(np.cumsum(factor[:, ::-1] ** 2, axis=1)[:, ::-1])
        diagonal, lower = self._open
        return np.r_[np.log(spread[diagonal]), np.arctanh(factor[lower] / remaining[lower])]

    def contains(self, value: Array) -> bool:
        spread = np.sqrt(np.diag(value))
        correlation = value / np.outer(spread, spread)
        return bool(
            np.allclose(correlation, correlation.T)
            and (not self.unit_diagonal or np.allclose(spread, 1))
            and np.linalg.eigvalsh(correlation)[0] > -1e-12
        )

    def bounds(self) -> tuple[Array, Array]:
        if self.unit_diagonal:
            return -np.ones(self.shape), np.ones(self.shape)
        return np.where(np.eye(self.shape[0]), 0, -np.inf), np.full(self.shape, np.inf)

    def describe(self) -> str:
        diagonal = " with ones on its diagonal" if self.unit_diagonal else ""
        return f"a symmetric positive-definite matrix{diagonal}"

    def _can_hold(self) -> bool:
        known = self._known
        spread = np.sqrt(np.diag(known))
        too_strong = np.tril(np.abs(known) >= np.outer(spread, spread), -1)
        return not (
            (np.diag(known) <= 0).any()
            or too_strong.any()
            or (self.unit_diagonal and (spread != 1).any())
            or any(known.flat[index] != value for index, value in self.held)
        )


def covariance_matrix(d: Length, *, labels: Labels = None) -> Constraint:
    """A symmetric positive-definite `d` by `d` matrix."""
    return Symmetric(checked_shape(checked_length(d), labels) * 2)


def correlation_matrix(d: Length, *, labels: Labels = None) -> Constraint:
    """A positive-definite `d` by `d` matrix with ones on its diagonal."""
    return Symmetric(checked_shape(checked_length(d, 2), labels) * 2, unit_diagonal=True)
