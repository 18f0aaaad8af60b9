"""Bell and McCaffrey's degrees of freedom for a sandwich, and their form for joint tests.

Everything is in the basis in which the working information is the identity. A unit, which is a
cluster or a row, has a share H of it, whose eigenvalues are its leverages. For a contrast c, let
a = (I - H)^(-1/2) c. Omega has c'Hc for each unit on its diagonal, and -(Ha)'(Ha) of each pair of
units off it. The degrees of freedom are tr(Omega)^2 / sum(Omega^2).
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mlefit._base import Array, row_lengths
from mlefit._result.information import stretches

_DEPENDENT = 1e-3  # of a contrast's length, the part that one unit alone may determine
_AMPLE = 200  # degrees of freedom, beyond which an approximation moves no interval visibly
_MOST_PRODUCTS = 2**24  # for one contrast's sum over pairs of units
_MOST_JOINT = 2048  # restrictions times directions, for that sum
_QUARTIC_SAVING = 16  # how much quicker one matrix product is than the sums over units
_BATCH_NUMBERS = 2**18


@dataclass(frozen=True, eq=False)
class Freedom:
    """The shares of the units that matter most, and bounds on all the rest."""

    root: Array  # entries by directions: a gradient times this is a contrast
    edges: Array  # of each predictor's stretch of the directions
    shares: Array  # units by rows by directions; see `factors`
    counts: Array  # how often each unit occurs
    lone: Array  # entries by the directions that one unit alone determines
    rest: Array  # for each entry, the other units' part of sum(Omega^2)
    rest_odds: float  # their greatest h / (1 - h), for a leverage h
    rest_trace: float  # their greatest tr(H) / (1 - h)
    span: float  # the number of neighbouring units that count as one

    def unsupported(self, gradients: Array) -> Array:
        """Which quantities would be unidentified without one unit."""
        if not self.lone.size:
            return np.zeros(len(gradients), dtype=bool)
        return row_lengths(gradients @ self.lone) > _DEPENDENT * row_lengths(gradients @ self.root)

    def each(self, gradients: Array) -> Array:
        """The degrees of freedom of each quantity, given its gradient in the entries."""
        contrasts = gradients @ self.root
        lengths = row_lengths(contrasts)[:, None]
        usable = np.flatnonzero(np.isfinite(lengths) & (lengths > 0))
        df, squares = np.full(len(gradients), np.inf), contrasts.shape[1] ** 2
        # A prediction has a contrast for every row, and must not visit every unit for each.
        many = len(usable) > squares and squares**2 < _QUARTIC_SAVING * self._factors.size
        numbers = squares if many else self._leverages.size
        for at in batches(usable, numbers + gradients.shape[1]):
            scale = lengths[at, None]
            df[at] = self._df(gradients[at, None] / scale, contrasts[at, None] / scale, many)
        return df

    def joint(self, gradients: Array) -> float:
        """The degrees of freedom of the Wishart that matches several quantities' covariance."""
        gradients = gradients / row_lengths(gradients @ self.root)[:, None]
        left, singular, right = np.linalg.svd(gradients @ self.root, full_matrices=False)
        # Of all orthonormal sets this is nearest to the entries, whose bounds are the tightest.
        gradients = left / singular @ left.T @ gradients
        return float(self._df(gradients[None], (left @ right)[None])[0])

    @cached_property
    def _factors(self) -> Array:
        return factors(self.shares, self.edges)

    @cached_property
    def _leverages(self) -> Array:
        return (self._factors**2).sum(axis=2, keepdims=True)

    @cached_property
    def _rest_norms(self) -> Array:
        return row_lengths(self.root) * self.rest**0.25

    @cached_property
    def _total_share(self) -> Array:
        rows = self._factors * np.sqrt(self.counts)[:, None, None]
        return np.tensordot(rows, rows, ([0, 1], [0, 1]))

    @cached_property
    def _quartic(self) -> Array:
        """The kept units' sum(Omega^2), as a quadratic form in a contrast's outer product."""
        width, odds = self.root.shape[1], self._leverages / (1 - self._leverages)
        own, adjusted, leaking = np.zeros((3, width**2, width**2))
        scales = np.ones_like(odds), 1 / np.sqrt(1 - self._leverages), odds
        for at in batches(np.arange(len(self.counts)), width**2):
            for total, scale in zip((own, adjusted, leaking), scales):
                flat = (self._factors[at].mT @ (self._factors[at] * scale[at])).reshape(len(at), -1)
                total += flat.T * self.counts[at] @ flat
        crossed = adjusted.reshape((width,) * 4).swapaxes(1, 2).reshape(adjusted.shape)
        return own + crossed @ crossed - leaking

    def _df(self, gradients: Array, contrasts: Array, by_quartic: bool = False) -> Array:
        """For sets of orthonormal contrasts, of shape (sets, restrictions, directions)."""
        size = contrasts.shape[1]
        # The fourth root of a sum of squared shares is a norm, so the entries' own bound it.
        by_entries = ((np.abs(gradients) @ self._rest_norms) ** 2).sum(axis=1) ** 2
        kept = (np.tensordot(contrasts, self._total_share, 1) * contrasts).sum(axis=(1, 2))
        by_leverage = np.maximum(size - kept, 0) * min(size * self.rest_odds, self.rest_trace)
        variance = 2 * np.minimum(by_entries, by_leverage)
        if by_quartic:
            outer = (contrasts.mT * contrasts).reshape(len(contrasts), -1)
            variance += 2 * np.einsum("si,si->s", outer @ self._quartic, outer)
        else:
            variance = self._with_kept_units(contrasts, variance)
        return np.maximum(size * (size + 1) / variance / self.span, 1)

    def _with_kept_units(self, contrasts: Array, variance: Array) -> Array:
        """Add their part to the total variance of the entries of the contrasts' sandwich."""
        (sets, size, width), (units, rank, _) = contrasts.shape, self._factors.shape
        along = contrasts.reshape(-1, width) @ self._factors.reshape(-1, width).T
        along = along.reshape(sets, size, units, rank).transpose(0, 2, 3, 1)
        leaking = along * np.sqrt(self._leverages / (1 - self._leverages))
        variance = variance + _pairing(along, along) @ self.counts
        between = _pairing(along, leaking) @ self.counts  # exact if the units are balanced
        if units and units * width**2 <= _MOST_PRODUCTS and size * width <= _MOST_JOINT:
            few = np.flatnonzero(size * (size + 1) < (_AMPLE + size) * (variance + between))
            longest = units if size == 1 else max(units, size * width)
            for at in batches(few, size * width * longest):
                between[at] = self._all_pairs(along[at])
                between[at] -= _pairing(leaking[at], leaking[at]) @ self.counts
        return variance + between

    def _all_pairs(self, along: Array) -> Array:
        """The sum over every pair of units, from the second moments of Ha."""
        sets, units, _, size = along.shape
        adjusted = along * np.sqrt(self.counts[:, None, None] / (1 - self._leverages))
        moved = adjusted.transpose(1, 0, 3, 2).reshape(units, sets * size, -1) @ self._factors
        moved = np.ascontiguousarray(moved.reshape(units, sets, -1).transpose(1, 0, 2))
        if size == 1 and units < moved.shape[2]:  # the smaller product has the same squares
            return 2 * ((moved @ moved.mT) ** 2).sum(axis=(1, 2))
        moments = (moved.mT @ moved).reshape(sets, size, -1, size, self.root.shape[1])
        return np.einsum("nsitj,nsitj->n", moments, moments + moments.swapaxes(1, 3))


def factors(shares: Array, edges: Array) -> Array:
    """For each unit, orthogonal rows whose outer products sum to its share.

    A row of `shares` holds one such row for every predictor, side by side.
    """
    parts = []
    for at in stretches(edges):
        rows = shares[:, shares[:, :, at].any(axis=(0, 2)), at]
        parts.append(np.pad(rows, [(0, 0), (0, 0), (at.start, edges[-1] - at.stop)]))
    return np.concatenate(parts, axis=1)


def batches(items: Array, numbers_each: int) -> list[Array]:
    """Cut items so that the work on each batch stays in a core's cache."""
    step = max(1, _BATCH_NUMBERS // max(numbers_each, 1))
    return [items[start : start + step] for start in range(0, len(items), step)]


def _pairing(x: Array, y: Array) -> Array:
    """tr(X) tr(Y) + tr(XY), for X = x'x and Y = y'y on the last two axes."""
    traces = np.einsum("...rq,...rq->...", x, x) * np.einsum("...rq,...rq->...", y, y)
    rank, size = x.shape[-2:]
    if size == 1:
        return 2 * traces
    products = (x.mT @ x) * (y.mT @ y) if size < rank else (x @ y.mT) ** 2
    return traces + products.sum(axis=(-2, -1))
