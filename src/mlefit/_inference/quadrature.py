"""Integrate or sum many log-densities at once, at whatever scale each has.

A range is cut at its hints, and each piece is covered from its ends by panels that are even in
the log of the distance from that end. So a singularity at an end, or a heavy tail, is a smooth
exponential, and what lies beyond the last panel is its extrapolation. Panels are divided until
a pair of nested Clenshaw-Curtis rules agree, and until none could hide a peak between its nodes.
SciPy's rules do not serve: they see a narrow peak as zeros, where its logarithm shows the way.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mlefit._base import Array

# Takes points of shape (m, NODES) and the row that each of the m belongs to.
LogDensity = Callable[[Array, Array], Array]

NODES = 17
_PARTS = 4  # into which a panel is divided
_MOST_ROUNDS = 40
_MOST_PANELS = 2048  # of one row in one round
_NEAREST, _FARTHEST = 1e-290, 1e150  # distances, short of where squares overflow
_NEAREST_RELATIVE = 2.0**-44  # to an end's own size: closer points have few digits of distance
_LARGEST_COUNT = 2.0**52
_INVISIBLE = 40.0  # mass this many logs below the total does not change it
_LEAST_DECAY = 1e-6  # of a tail's power, to tell it from that of 1 / x
_COARSE_LOG = -1e12  # log-densities below this are rounded too coarsely to show a decay
_LOG_DISTANCES = np.r_[3.0:36:3, 36 * 1.5 ** np.arange(9)]
_MESH = np.exp(np.r_[-_LOG_DISTANCES[::-1], 0, _LOG_DISTANCES].clip(-700, 700))


def _clenshaw_curtis(count: int) -> tuple[Array, Array]:
    """Nodes and weights on (0, 1)."""
    angles, degrees = np.linspace(np.pi, 0, count), np.arange(count)
    moments = np.zeros(count)
    moments[::2] = 1 / (1 - degrees[::2] ** 2)
    return (1 + np.cos(angles)) / 2, np.linalg.solve(np.cos(np.outer(degrees, angles)), moments)


_POSITIONS, _WEIGHTS = _clenshaw_curtis(NODES)
_COARSE_WEIGHTS = _clenshaw_curtis(NODES // 2 + 1)[1]


class Integral(NamedTuple):
    """By row. Where it diverges, both fields are infinite."""

    log_value: Array
    error: Array  # relative, and so also the error of `log_value`

    @property
    def diverges(self) -> Array:
        return self.log_value == np.inf


class _Panels(NamedTuple):
    """The points `origin + sign * distance`, for distances from `near` to `far`."""

    row: Array
    origin: Array
    sign: Array
    near: Array
    far: Array

    def at(self, which: Array) -> "_Panels":
        return _Panels(*(field[which] for field in self))

    def cut(self, distances: Array) -> "_Panels":
        """The panels between each one's row of increasing distances."""
        inner = distances.clip(self.near[:, None], self.far[:, None])
        ends = np.c_[self.near, inner, self.far]
        owner, place = np.nonzero(ends[:, 1:] > ends[:, :-1])
        return self.at(owner)._replace(near=ends[owner, place], far=ends[owner, place + 1])

    def spread(self, positions: Array) -> tuple[Array, Array]:
        """Distances at positions from 0 to 1 on the log scale, and that scale's length."""
        length = np.log1p((self.far - self.near) / self.near)[:, None]
        return self.near[:, None] + self.near[:, None] * np.expm1(length * positions), length

    def points(self, distances: Array) -> Array:
        return self.origin[:, None] + self.sign[:, None] * distances


def integrate(
    log_density: LogDensity,
    low: ArrayLike,
    high: ArrayLike,
    hints: ArrayLike | None = None,
    *,
    discrete: bool = False,
    tolerance: float = 1e-9,
    negligible: float = 0.0,
) -> Integral:
    """Each row's integral from `low` to `high`, which may be infinite. NaN counts as no mass.

    Args:
        hints: points near which there may be mass, for all rows or a row of them for each. Only
            a peak that is narrow and also hidden by other mass, or by a lack of any, needs one.
        discrete: sum over the whole numbers in the range, with its ends, instead.
        tolerance: the relative error to aim for.
        negligible: an absolute error that is not worth reducing.
    """
    with np.errstate(all="ignore"):
        low, high = np.broadcast_arrays(*np.atleast_1d(np.asarray(low, float), high))
        rays = _rays(low, high, np.asarray(() if hints is None else hints, float), discrete)
        mesh = np.rint(_MESH) if discrete else _MESH
        panels = rays._replace(far=rays.far.clip(max=_LARGEST_COUNT if discrete else _FARTHEST))
        panels = panels.cut(np.broadcast_to(mesh, (len(rays.row), len(mesh))))
        totals = _refine(log_density, panels, len(low), discrete, tolerance, np.log(negligible))
        _add_remainders(log_density, rays, discrete, totals, np.log(negligible))
        value, error = totals
        relative = np.where(error == -np.inf, 0.0, np.exp(error - value))
        return Integral(value, np.where(value == np.inf, np.inf, relative))


def _rays(low: Array, high: Array, hints: Array, discrete: bool) -> _Panels:
    """One panel from each finite end of each piece, to its middle or to infinity."""
    hints = np.broadcast_to(hints, (len(low), hints.shape[-1]))
    cuts = np.c_[np.where(np.isfinite(hints), hints, 0.0), np.zeros(len(low))]
    if discrete:  # each whole number has the cell of width one around it
        low, high, cuts = np.ceil(low) - 0.5, np.floor(high) + 0.5, np.rint(cuts) - 0.5
    high = np.maximum(low, high)
    ends = np.sort(np.c_[low, cuts.clip(low[:, None], high[:, None]), high], axis=1)
    row, place = np.nonzero(ends[:, 1:] > ends[:, :-1])
    first, last = ends[row, place], ends[row, place + 1]
    half = last / 2 - first / 2
    reach = np.r_[np.ceil(half), np.floor(half)] if discrete else np.r_[half, half]
    origin, sign = np.r_[first, last], np.repeat([1.0, -1.0], len(row))
    near = np.minimum(np.maximum(np.abs(origin) * _NEAREST_RELATIVE, _NEAREST), reach / 64)
    rays = _Panels(np.r_[row, row], origin, sign, near * (not discrete), reach)
    return rays.at(np.isfinite(origin) & (reach > 0))


def _refine(
    log_density: LogDensity,
    panels: _Panels,
    count: int,
    discrete: bool,
    tolerance: float,
    log_negligible: float,
) -> Array:
    """The logs of each row's integral and of its absolute error."""
    totals = np.full((2, count), -np.inf)
    for rounds_left in range(_MOST_ROUNDS, -1, -1):
        if not len(panels.row):
            break
        value, error, hidden, final = _assess(log_density, panels, discrete)
        so_far = totals[0].copy()
        np.logaddexp.at(so_far, panels.row, value)
        allowed = np.maximum(so_far + np.log(tolerance / 8), log_negligible)[panels.row]
        wanted = ~final & ((error > allowed) | (hidden > allowed - _INVISIBLE / 2))
        affordable = np.bincount(panels.row, wanted, count) * _PARTS <= _MOST_PANELS
        divide = wanted & affordable[panels.row] & (rounds_left > 0)
        for total, part in zip(totals, (value, error)):
            np.logaddexp.at(total, panels.row[~divide], part[~divide])
        panels = panels.at(divide)
        cuts = panels.spread(np.arange(1, _PARTS) / _PARTS)[0]
        panels = panels.cut(np.rint(cuts) if discrete else cuts)
    return totals


def _assess(
    log_density: LogDensity, panels: _Panels, discrete: bool
) -> tuple[Array, Array, Array, Array]:
    """The logs of each panel's mass, error and possible hidden mass; and if it is indivisible."""
    width = panels.far - panels.near
    distances, length = panels.spread(_POSITIONS)
    scale = np.log(distances * length)
    weights = np.tile(_WEIGHTS, (len(width), 1))
    exact = discrete & (width <= NODES)
    cells = np.arange(NODES) + 0.5
    distances[exact], scale[exact] = panels.near[exact, None] + cells, 0.0
    weights[exact] = cells < width[exact, None]
    points = panels.points(distances)
    logs = (_smoothed if discrete else _finite)(log_density, points, panels.row) + scale
    logs[weights == 0] = -np.inf

    top = logs.max(axis=1)
    relative = np.nan_to_num(np.exp(logs - top[:, None]))
    mass = (relative * weights).sum(axis=1)
    error = np.where(exact, 0.0, np.abs(mass - relative[:, ::2] @ _COARSE_WEIGHTS))
    rounding = np.spacing(np.abs(points).max(axis=1)) / width
    hidden = _hidden_height(logs)
    final = exact | (rounding > 1 / 64) | ((error < mass * rounding) & (hidden == -np.inf))
    return top + np.log(mass), top + np.log(error), hidden, final


def _hidden_height(logs: Array) -> Array:
    """How high a peak could rise unseen beside a node that stands well above its neighbours."""
    padded = np.pad(np.where(np.isfinite(logs), logs, np.nan), ((0, 0), (2, 2)), "edge")
    drops = np.array([logs - padded[:, shift : shift + NODES] for shift in (0, 1, 3, 4)])
    drop = np.fmax.reduce(drops)
    steep_peak = ~(drops[1:3] < 0).any(axis=0) & (drop > 2)
    return np.where(steep_peak, logs + 2 * drop, -np.inf).max(axis=1)


def _finite(log_density: LogDensity, points: Array, rows: Array) -> Array:
    logs = log_density(points, rows)
    return np.where(logs < np.inf, logs, -np.inf)


def _smoothed(log_density: LogDensity, points: Array, rows: Array) -> Array:
    """A nearly smooth function whose integral over each cell is its whole number's mass."""
    whole = np.rint(points)
    logs, offset = _finite(log_density, whole, rows), points - whole
    if (between := offset.any(axis=1)).any():
        below, above = (
            _finite(log_density, whole[between] + step, rows[between]) - logs[between]
            for step in (-1, 1)
        )
        gentle = (np.abs(below) < 0.5) & (np.abs(above) < 0.5)
        below, above, offset = np.expm1(below), np.expm1(above), offset[between]
        change = offset * (above - below) / 2 + (offset**2 / 2 - 1 / 24) * (above + below)
        logs[between] += np.where(gentle, np.log1p(change), 0.0)
    return logs


def _add_remainders(
    log_density: LogDensity, rays: _Panels, discrete: bool, totals: Array, log_negligible: float
) -> None:
    """Add what lies nearer to an end, or farther out, than the panels go, as a power law."""
    inner, outer = np.flatnonzero(rays.near > 0), np.flatnonzero(rays.far == np.inf)
    rays = rays.at(np.r_[inner, outer])
    if not len(rays.row):
        return
    is_outer = np.arange(len(rays.row)) >= len(inner)
    last = np.where(is_outer, _LARGEST_COUNT if discrete else _FARTHEST, rays.near)
    ratio = np.where(is_outer, 2.0**-10, 8.0)
    points = rays.points(last[:, None] * ratio[:, None] ** np.minimum(np.arange(NODES), 2))
    points = np.rint(points) if discrete else points
    distances = np.abs(points - rays.origin[:, None])[:, :3]
    logs = log_density(points, rays.row)[:, :3] + np.log(distances)
    decay, next_decay = (np.diff(logs) / np.abs(np.diff(np.log(distances)))).T
    least = np.maximum(totals[0, rays.row] - _INVISIBLE, max(log_negligible, _COARSE_LOG))
    matters = (logs[:, 0] >= least) & (distances[:, 0] > 0)
    value = logs[:, 0] + np.log(last / distances[:, 0]) * np.where(is_outer, -decay, decay)
    value = np.where(decay > _LEAST_DECAY, value - np.log(decay), np.inf)
    error = value + np.log(np.fmin(np.abs(decay / next_decay - 1), 1))
    # At an end, a rise may also be a peak narrower than the digits can resolve.
    unresolved = ~is_outer & (value == np.inf) & ~(np.abs(decay - next_decay) < 0.1)
    value, error = (np.where(unresolved, logs[:, 0], part) for part in (value, error))
    for total, part in zip(totals, (value, error)):
        np.logaddexp.at(total, rays.row[matters], part[matters])
