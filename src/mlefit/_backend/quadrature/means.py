"""The log of a density's mass between two ends in each row, and the means of functions under it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mlefit._backend.quadrature.adaptive import Integral, integrate
from mlefit._backend.quadrature.panels import Panels, Rule, apply_rule
from mlefit._base import Array

Program = Callable[..., Sequence[Array]]

_TOLERANCE, _CHECKING = 1e-8, 1e-10  # on a series' last terms; the integral is far better
_AT_ONCE = 128  # integrals
_FEW = 16  # rows, among which no repeats are looked for
_WORTH_SHARING = 4  # rows to each density
_LEAST_SHARE = 1e-4  # of a shared integral, below which a row's part has too few digits

_last: list[tuple[object, Integral | None]] = [(None, None)]


@dataclass(frozen=True)
class Densities:
    """Programs of a point and the `given` values, each of which is one number or has many rows."""

    log_density: Program
    functions: Program
    count: int  # of the functions
    discrete: bool
    marks: int  # how many of the values are hints, which the programs do not take
    given: Sequence[Array] = ()

    def take(self, rows: Array | slice) -> "Densities":
        return replace(self, given=[x[rows] if x.ndim else x for x in self.given])

    def _inputs(self, rows: Array) -> list[Array]:
        return [x[rows, None] if x.ndim else x for x in self.given[self.marks :]]

    def logs(self, points: Array, rows: Array) -> Array:
        (found,) = self.log_density(points, *self._inputs(rows))
        return found if found.shape == points.shape else np.broadcast_to(found, points.shape)

    def integral(self, low: Array, high: Array) -> Integral:
        """The last is kept, since blocks of rows, and a value and its slopes, ask for the same."""
        key = self.log_density, self.discrete, *(x.tobytes() for x in (low, high, *self.given))
        known, found = _last[0]
        if found is None or known != key:
            _last[0] = key, (found := self._integral(low, high))
        return found

    def _integral(self, low: Array, high: Array) -> Integral:
        hints = np.empty((len(low), self.marks))
        for k, hint in enumerate(self.given[: self.marks]):
            hints[:, k] = hint
        tolerance = _TOLERANCE if np.isnan(hints[0, 0]) else _CHECKING
        return integrate(self.logs, low, high, hints, discrete=self.discrete, tolerance=tolerance)

    def sums(self, rule: Rule, log_masses: Array) -> Array:
        """Each panel's share of its row's mass, and then its share of each mean."""
        rows = rule.panels.row
        shares = rule.weights * np.exp(rule.top - log_masses[rows])[:, None]
        values = np.ones((1 + self.count, *shares.shape))
        for target, found in zip(values[1:], self.functions(rule.points, *self._inputs(rows))):
            target[:] = found
        sums = np.vecdot(values, shares)
        return (np.vecdot(np.where(shares, values, 0), shares) if np.isnan(sums).any() else sums).T


def log_mass_and_means(densities: Densities, *operands: Array) -> Array:
    """Those along a first axis, for operands that are the two ends and then the given values.

    The first of the hints is NaN, but where an integral is being checked.
    """
    (low, high, *given), count, codes = _distinct(operands)
    low, high = np.broadcast_to(low, count), np.broadcast_to(high, count)
    densities = replace(densities, given=given)
    results = np.full((count, 1 + densities.count), np.nan)
    results[high < low if densities.discrete else high <= low, 0] = -np.inf
    left = np.flatnonzero(high >= low if densities.discrete else high > low)
    if len(left) > _FEW and not densities.discrete:
        results[left] = _shared(densities.take(left), low[left], high[left])
        left = left[np.isnan(results[left, 0])]
    for start in range(0, len(left), _AT_ONCE):
        at = left[start : start + _AT_ONCE]
        own = densities.take(at)
        found = own.integral(low[at], high[at])
        totals = np.zeros((len(at), 1 + own.count))
        for rule in found.rules if own.count else ():
            np.add.at(totals, rule.panels.row, own.sums(rule, found.log_value))
        totals[:, 0] = found.log_value
        results[at] = totals
    return results.T[:, codes]


def _distinct(arrays: Sequence[Array]) -> tuple[list[Array], int, Array]:
    """Each combination of the arrays' values once, their number, and the index of each in those."""
    shape = np.broadcast_shapes(*[np.shape(x) for x in arrays])
    flat = [np.broadcast_to(x, shape).ravel() if x.size > 1 else x.ravel()[0] for x in arrays]
    codes = np.arange(count := math.prod(shape))
    if count > _FEW:
        bits = [(1.0 * x).view(np.uint64) for x in flat if x.ndim]
        keys = sum((b ^ b >> np.uint64(29)) * np.uint64(2 * k + 3) for k, b in enumerate(bits))
        _, chosen, inverse = np.unique(keys, return_index=True, return_inverse=True)
        if all((b[chosen][inverse] == b).all() for b in bits):
            flat, count, codes = [x[chosen] if x.ndim else x for x in flat], len(chosen), inverse
    return flat, count, codes.reshape(shape)


def _shared(densities: Densities, low: Array, high: Array) -> Array:
    """Rows that differ only in their ends take parts of one integral, or else are NaN."""
    given, count, codes = _distinct(densities.given)
    codes, results = (
        np.broadcast_to(codes, len(low)),
        np.full((len(low), 1 + densities.count), np.nan),
    )
    if count * _WORTH_SHARING > len(low):
        return results
    first, last = np.full(count, np.inf), np.full(count, -np.inf)
    np.minimum.at(first, codes, low)
    np.maximum.at(last, codes, high)
    for start in range(0, count, _AT_ONCE):
        at = slice(start, start + _AT_ONCE)
        own, rows = replace(densities, given=given).take(at), (codes >= start) & (codes < at.stop)
        whole = own.integral(first[at], last[at])
        if whole.rules:
            below, whose = _Cumulative(own, whole), codes[rows] - start
            parts = below(whose, high[rows]) - below(whose, low[rows])
            share = np.where(parts[:, :1] > _LEAST_SHARE, parts[:, :1], np.nan)
            results[rows] = np.c_[
                np.log(share) + whole.log_value[whose, None], parts[:, 1:] / share
            ]
    return results


class _Cumulative:
    """The `sums` up to any point: whole panels in order, and a part of the next."""

    def __init__(self, densities: Densities, whole: Integral) -> None:
        self.densities, self.log_masses = densities, whole.log_value
        panels = Panels.join([rule.panels for rule in whole.rules])
        sums = np.concatenate([densities.sums(rule, whole.log_value) for rule in whole.rules])
        rights = panels.points(np.c_[panels.near, panels.far]).max(axis=1)
        order = np.lexsort((rights, panels.row))
        self.panels, rows = panels.at(order), panels.row[order]
        self.starts = np.searchsorted(rows, np.arange(len(whole.log_value) + 1))
        places = np.arange(len(rows)) - self.starts[rows]
        self.rights = np.full((len(whole.log_value), places.max() + 1), np.nan)
        self.rights[rows, places] = rights[order]
        self.totals = np.zeros((len(self.rights), places.max() + 2, sums.shape[1]))
        self.totals[rows, places + 1] = sums[order]
        self.totals = self.totals.cumsum(axis=1)

    def __call__(self, rows: Array, ends: Array) -> Array:
        passed = (self.rights[rows] <= ends[:, None]).sum(axis=1)
        found, following = self.totals[rows, passed], self.starts[rows] + passed
        at = np.flatnonzero((following < self.starts[rows + 1]) & np.isfinite(ends))
        panels = self.panels.at(following[at])
        cut = panels.sign * (ends[at] - panels.origin)
        inside = (cut > panels.near) & (cut < panels.far)
        at, panels, cut = at[inside], panels.at(inside), cut[inside]
        if len(at):
            rising = panels.sign > 0
            near, far = np.where(rising, panels.near, cut), np.where(rising, cut, panels.far)
            rule = apply_rule(self.densities.logs, panels._replace(near=near, far=far), False)[0]
            found[at] += self.densities.sums(rule, self.log_masses)
            found[at[(panels.near == 0) | (panels.far == np.inf)]] = np.nan  # in an extrapolation
        return found
