"""Quantities that can be profiled, and the maximum of the likelihood when they are pinned."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from mlefit._backend.maps import ParameterMap
from mlefit._base import Array, row_lengths
from mlefit._climb.ascent import ascend
from mlefit._errors import ModelError
from mlefit._likelihood.protocol import Derivatives
from mlefit._model.constraints import free_slope, from_free, to_free
from mlefit._result.record import Record
from mlefit._solve.objective import polish
from mlefit._trace.reuse import Frozen
from mlefit._verdict.solution import AT_BOUND, NO_MAXIMUM, NOT_IDENTIFIED, NOT_SMOOTH

_STIFFNESS = 1e4  # of a penalty, relative to the likelihood's own curvature
_MOST_PAID = 5e-3  # of the log-likelihood to a penalty, for its bridge to the target to be sound
_TIGHTENINGS = 3
_ITERATIONS = 300
RESOLUTION = 1e-10  # the least relative change in a function that a penalty can hold it to


@dataclass(frozen=True)
class Quantities:
    """Numbers that depend on the parameters. They are profiled on the scale of `to_free`."""

    labels: Sequence[str]
    values: Array
    low: Array
    high: Array
    coordinates: Array  # the free coordinate that each one is, or -1
    function: Frozen | None = None  # the user's, whose range is not known; or else the entries

    @property
    def derived(self) -> bool:
        return self.function is not None

    @classmethod
    def entries_of(cls, fit: Record) -> "Quantities":
        layout, entries = fit._live("A profile").likelihood.layout, fit._entries
        coordinates = np.full(len(entries.labels), -1)
        coordinates[layout.owners[layout.owners >= 0]] = np.flatnonzero(layout.owners >= 0)
        return cls(entries.labels, fit._values, entries.low, entries.high, coordinates)


class Profiler:
    """Maximises a fit's likelihood with groups of quantities held at chosen values.

    A quantity that is a coordinate is simply held. Any other is held by a stiff penalty, whose
    maximum lies on the profile exactly and so close to the target that its slope bridges the rest.
    """

    def __init__(self, fit: Record, quantities: Quantities, groups: Array) -> None:
        self.likelihood, self.solution, _ = fit._live("A profile")
        self.layout, self.derived = self.likelihood.layout, quantities.derived
        self.robust = fit._estimator.robust
        self.groups, self.coordinates = groups, quantities.coordinates[groups]
        self.low, self.high = quantities.low[groups], quantities.high[groups]
        self.bounded = np.isfinite(self.low) | np.isfinite(self.high)
        self.penalized = self.coordinates < 0
        point, basis = self.solution.point, self.solution.basis

        # The natural value may have rounded onto its bound, which a coordinate never does.
        self.center = to_free(quantities.values[groups], self.low, self.high)
        self.center = np.where(np.isinf(self.center), 36 * np.sign(self.center), self.center)
        self.center = np.where(self.penalized, self.center, point[self.coordinates])
        self.gradients = 1.0 * (self.coordinates[:, :, None] == np.arange(len(point)))
        if len(indexes := groups[self.penalized]):
            whole = ParameterMap(self.layout.pieces, quantities.function)
            self._maps = {index: whole.only(index) for index in indexes.tolist()}
            slopes = free_slope(self.center, self.low, self.high)[self.penalized, None]
            _, gradients = self.evaluate(np.tile(point, (len(indexes), 1)), indexes, 1)
            self.gradients[self.penalized] = gradients / slopes
        self.roots = self.gradients @ basis

        # A quantity that leans on a held coordinate has no error of its own to set a first step.
        self.held = held = ~basis.any(axis=1)
        reach = np.where(self.layout.logarithmic, 1, 0.1 * np.abs(point) + 1e-6) * held
        if (units := self.solution.units) is not None:
            reach = np.where(held & (units > 0), units, reach)
        self._moves = np.c_[basis, np.diag(reach)[:, held]]
        self.errors = row_lengths(self.gradients @ self._moves)
        if self.derived:  # only the sign matters, and a function that has levelled off needs one
            self.errors = np.where(self.errors > 0, np.maximum(self.errors, 1e-100), 1.0)
        self.errors = np.where(self.bounded, np.fmin(self.errors, 1), self.errors)
        kinds = {finding.kind for finding in self.solution.findings}
        self.drifts = bool(kinds & {AT_BOUND, NO_MAXIMUM, NOT_IDENTIFIED})
        if self.derived and not self.drifts and not self.gradients.any(axis=-1).all():
            raise ModelError(
                "The function has no slope at the estimates, so a profile has no direction to "
                "take. Profile a smooth function and transform its limits, or use bootstrap()."
            )
        self.kinked = held if NOT_SMOOTH in kinds else np.zeros_like(held)
        self.inland = point if self.solution.inland is None else self.solution.inland
        self.stranded = self.inland != point
        self.units = row_lengths(basis) + reach

    def lean(self, gradients: Array) -> Array:
        """The cheapest moves that raise quantities with these gradients: the covariance's."""
        return gradients @ self._moves @ self._moves.T

    def tangents(self, items: Array, directions: Array) -> Array:
        """The move in the coordinates that changes each group by `directions` at least cost."""
        lean = self.lean(self.gradients[items])
        scale = self.errors[items]
        gram = lean @ self.gradients[items].mT / scale[:, :, None] / scale[:, None, :]
        weights = np.linalg.pinv(np.nan_to_num(gram)) @ (directions / scale)[:, :, None]
        return (weights / scale[:, :, None] * lean).sum(axis=1)

    def evaluate(self, points: Array, indexes: Array, order: int) -> list[Array]:
        """A quantity at each point, and its derivatives up to `order`."""
        found = [np.empty((len(points), *[points.shape[1]] * k)) for k in range(order + 1)]
        for index in set(indexes.tolist()):
            at, alone = indexes == index, self._maps[index]
            given = points[at], self.layout.fixed
            found[0][at] = alone.values(*given)[:, 0]
            if order > 0:
                found[1][at] = alone.jacobian(*given)[:, 0]
            if order > 1:
                found[2][at] = alone.curvature(*given, np.ones((len(given[0]), 1)))
        return found

    def _linear_changes(self, points: Array, items: Array) -> Array:
        """Functions' changes over one standard error, or over less if they bend sooner."""
        _, gradients, hessians = self.evaluate(points, self.groups[items, 0], 2)
        slopes = row_lengths(gradients @ self._moves)[:, None]
        steps = self.lean(gradients / slopes)[:, None]
        return slopes * np.fmin(1, slopes / np.abs(steps @ hessians @ steps.mT)[:, 0])

    def _scales(self, items: Array, targets: Array, guesses: Array) -> Array:
        """The quantities' natural units near their targets, in which a miss is penalised."""
        ends = self.low[items], self.high[items]
        if self.derived:
            scales = self._linear_changes(guesses, items)
        else:
            travelled = np.where(self.bounded[items], 0, np.abs(targets - self.center[items]))
            scales = np.maximum(self.errors[items], travelled / 4) * free_slope(targets, *ends)
        least = RESOLUTION / 10 if self.derived else 1e-9
        return np.maximum(scales, least * np.abs(from_free(targets, *ends)))

    def maximize(self, items: Array, targets: Array, guesses: Sequence[Array]) -> "Pinned":
        """The profile of each group in `items` at its targets, from the best of its guesses."""
        scales = self._scales(items, targets, guesses[0])
        pinned = self._climb(items, targets, scales, guesses)
        # Where the likelihood is far steeper than at its maximum, it pulls a function off target.
        for _ in range(_TIGHTENINGS if self.derived else 0):
            paid = _STIFFNESS / 2 * (((pinned.reached - targets) / scales) ** 2)
            if not (loose := paid > _MOST_PAID).any():
                break
            scales = scales * np.where(loose, np.sqrt(_MOST_PAID / 10 / paid).clip(0.01, 0.1), 1)
            at = np.flatnonzero(loose)
            pinned[at] = self._climb(items[at], targets[at], scales[at], [g[at] for g in guesses])
        return pinned

    def _climb(
        self, items: Array, targets: Array, scales: Array, guesses: Sequence[Array]
    ) -> "Pinned":
        rows, columns = np.nonzero(~self.penalized[items])
        coordinates = self.coordinates[items][rows, columns]
        pins = np.full((len(items), self.likelihood.size), np.nan)
        pins[rows, coordinates] = targets[rows, columns]
        held, jobs = ~np.isnan(pins), np.arange(len(items))
        starts = np.where(held, pins, guesses)
        landscape = _Penalized(self, items, targets, scales)
        best = np.zeros(len(jobs), dtype=int)
        if (starts != starts[0]).any():
            heights = landscape.values(np.concatenate(starts), np.tile(jobs, len(starts)))
            best = heights.reshape(len(starts), -1).argmax(axis=0)
        # A step that is left changes a height by its square, but a penalty's bridge by itself.
        tolerance = 1e-6 if self.drifts or self.penalized.any() else 1e-4
        peaks = ascend(
            landscape,
            starts[best, jobs],
            jobs,
            held,
            max_iterations=_ITERATIONS,
            tolerance=tolerance,
        )
        if self.stranded.any():
            # A coordinate that has run off to an edge has no slope to come back by when needed.
            inland = np.where(self.stranded & ~held, self.inland, peaks.points)
            again = ascend(
                landscape, inland, jobs, held, max_iterations=_ITERATIONS, tolerance=tolerance
            )
            better = again.value > peaks.value + 1e-4
            peaks[better] = again[better]
        points = peaks.points
        rough = (self.kinked & ~held).any(axis=1) & np.isfinite(peaks.value)
        for job in np.flatnonzero(rough):
            alone = _Penalized(self, *(part[[job]] for part in (items, targets, scales)))
            pivots = np.flatnonzero(self.kinked & ~held[job])
            points[job] = polish(alone, points[job], self.units * ~held[job], pivots)

        value, gradient = peaks.value, peaks.gradient
        plain = (peaks.distance < tolerance) & (peaks.strength > 1e-6).all(axis=1)
        if len(stale := np.flatnonzero(rough | ~plain | self.penalized.any())):
            value[stale], gradient[stale] = landscape.gradients(points[stale], stale)
        reached, misses = landscape.misses(points, jobs)
        # The penalty took off half of the first-order step from the point reached to the target.
        value = value - _STIFFNESS / 2 * (misses**2).sum(axis=1)
        stretch = free_slope(targets, self.low[items], self.high[items])
        slopes = _STIFFNESS * misses / scales * stretch
        slopes[rows, columns] = gradient[rows, coordinates]
        settled = rough | ~(peaks.distance > 0.03) | ~np.isfinite(value)
        value[~(np.abs(misses) < 0.05).all(axis=1)] = -np.inf
        stuck: Any = (np.abs(misses) > 3e-3).any(axis=1)
        return Pinned(points, value, slopes, reached, stuck, settled)


@dataclass(frozen=True)
class Pinned:
    """Points on profiles."""

    points: Array
    value: Array
    slopes: Array  # of the profile in each quantity
    reached: Array  # the quantities' natural values
    stuck: Array  # short of the target, at the end of a quantity's range
    settled: Array  # whether the climb converged

    def __getitem__(self, index: Any) -> "Pinned":
        return Pinned(*(getattr(self, field.name)[index] for field in fields(self)))

    def __setitem__(self, index: Any, other: "Pinned") -> None:
        for field in fields(self):
            getattr(self, field.name)[index] = getattr(other, field.name)


class _Penalized:
    """The log-likelihood less a penalty for missing targets. `sets` says which job's."""

    def __init__(self, profiler: Profiler, items: Array, targets: Array, scales: Array) -> None:
        self.profiler, self.likelihood, self.layout = profiler, profiler.likelihood, profiler.layout
        self.groups, self.penalized = profiler.groups[items], profiler.penalized[items]
        self.targets = from_free(targets, profiler.low[items], profiler.high[items])
        self.scales = scales

    def _terms(self, points: Array, jobs: Array, order: int) -> Iterator[tuple[Any, ...]]:
        """For each place in a group: the rows that penalise it, its miss, and the miss's slopes."""
        for column in np.flatnonzero(self.penalized.any(axis=0)):
            rows = np.flatnonzero(self.penalized[jobs, column])
            at = jobs[rows], column
            value, *slopes = self.profiler.evaluate(points[rows], self.groups[at], order)
            parts = value - self.targets[at], *slopes
            yield rows, column, *((part.T / self.scales[at]).T for part in parts)

    def misses(self, points: Array, jobs: Array) -> tuple[Array, Array]:
        """The quantities' values, and how far they are from their targets in their own scales."""
        misses = np.zeros((len(jobs), self.groups.shape[1]))
        for rows, column, miss in self._terms(points, jobs, 0):
            misses[rows, column] = miss
        return self.targets[jobs] + misses * self.scales[jobs], misses

    def values(self, points: Array, sets: Array | None = None) -> Array:
        jobs = np.zeros(len(points), dtype=int) if sets is None else sets
        misses = self.misses(points, jobs)[1]
        values = self.likelihood.values(points) - _STIFFNESS / 2 * (misses**2).sum(axis=1)
        return np.where(np.isnan(values), -np.inf, values)

    def gradients(self, points: Array, sets: Array | None = None) -> tuple[Array, Array]:
        jobs = np.zeros(len(points), dtype=int) if sets is None else sets
        value, gradient = self.likelihood.gradients(points)
        for rows, _, miss, slope in self._terms(points, jobs, 1):
            value[rows] -= _STIFFNESS / 2 * miss**2
            gradient[rows] -= _STIFFNESS * miss[:, None] * slope
        return np.where(np.isnan(value), -np.inf, value), gradient

    def derivatives(
        self, points: Array, sets: Array | None = None, basis: Array | None = None
    ) -> Derivatives:
        jobs = np.zeros(len(points), dtype=int) if sets is None else sets
        found = self.likelihood.derivatives(points, None, basis)
        for rows, _, miss, slope, bend in self._terms(points, jobs, 2):
            slope = slope[:, None]
            if basis is not None:
                slope, bend = slope @ basis[rows], basis[rows].mT @ bend @ basis[rows]
            found.value[rows] -= _STIFFNESS / 2 * miss**2
            found.gradient[rows] -= _STIFFNESS * miss[:, None] * slope[:, 0]
            found.hessian[rows] -= _STIFFNESS * (slope.mT * slope + miss[:, None, None] * bend)
        found.value[np.isnan(found.value)] = -np.inf
        return found
