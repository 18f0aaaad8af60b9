"""The profile likelihood of one quantity, as a curve."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mlefit._base import Array, read_only, whole_number
from mlefit._display import plots
from mlefit._display.report import Displayed, Report
from mlefit._errors import ModelError
from mlefit._inference.intervals import interval_table
from mlefit._inference.profiling.calibration import no_robust_error
from mlefit._inference.profiling.courses import Ray
from mlefit._inference.profiling.limits import MAX_POINTS, both_sides, ends_of, profiling, status_of
from mlefit._inference.profiling.quantities import Profiler, Quantities
from mlefit._inference.profiling.rays import falls_of
from mlefit._model.constraints import to_free
from mlefit._result.record import Record

_SMOOTH_PATH = 4  # steps
_LEVELLED = 0.02  # a fall that looks like none in a plot


@dataclass(frozen=True, eq=False, repr=False)
class Profile(Displayed):
    """The log-likelihood at each of `values` of one quantity, maximised over all else.

    `status` says of each end of `interval` whether the profile "crossed" the limit there, reached
    a "bound" first, or stayed "open". If a higher maximum turned up it is in `better_fit`.
    """

    name: str
    estimate: float
    maximum: float
    level: float
    values: Array
    loglik: Array
    interval: tuple[float, float]
    status: tuple[str, ...]
    _limit: float  # the log-likelihood at the interval's ends
    notes: tuple[str, ...] = ()
    better_fit: Any = None

    def plot(self, ax: Any = None) -> Any:
        """Draw the profile with its interval, and return the matplotlib axes."""
        if not len(self.values):
            raise ModelError(self.notes[-1])
        inside = self.values[0] <= self.estimate <= self.values[-1]
        peak = (self.estimate, self.maximum) if inside else None
        ax = plots.curve(ax, self.name, self.values, self.loglik, peak)
        ends = [end for end, status in zip(self.interval, self.status) if status == "crossed"]
        plots.mark_interval(ax, self.maximum, self._limit, ends, self.level)
        if self.status[0] == "crossed" and _spans_decades(self.interval[0], self.values[-1]):
            ax.set_xscale("log")
        return ax

    def _report(self) -> Report:
        ends = np.array([self.interval])
        table = interval_table([self.name], [self.estimate], ends, [self.status], self.level)
        return Report("Profile likelihood", "", self.notes, *table)

    def _columns(self) -> dict[str, Any]:
        return {self.name: self.values, "loglik": self.loglik}


def profile_curve(
    fit: Record,
    quantities: Quantities,
    index: int,
    level: float,
    root: float,
    points: int,
    progress: bool | None,
) -> Profile:
    """One quantity's profile, a little beyond its interval on both sides."""
    points = whole_number(points, "points", 2, MAX_POINTS)
    name, estimate = quantities.labels[index], float(quantities.values[index])
    grid, loglik, ends, status = np.zeros(0), np.zeros(0), np.full(2, np.nan), ("", "")
    with profiling(fit, progress) as outcome:
        if np.isnan(root):
            raise no_robust_error(name, fit)
        profiler = Profiler(fit, quantities, np.array([[index]]))
        rays = both_sides(profiler, [root])
        limits = ends_of(profiler, rays, [name], outcome)[:, 0]
        values = _grid(profiler, rays, limits, points)
        # A higher maximum may still turn up here, and must leave nothing behind.
        loglik = _heights(profiler, rays, values)
        grid, ends, root = values, limits, rays[0].root
        status = status_of(rays[0], ends[0]), status_of(rays[1], ends[1])
    interval = float(ends[0]), float(ends[1])
    curve = read_only(grid), read_only(loglik), interval, status, fit._height - root**2 / 2
    return Profile(name, estimate, fit._height, level, *curve, **vars(outcome))


def _heights(profiler: Profiler, rays: list[Ray], grid: Array) -> Array:
    """The profile on a grid, each climb starting from what the rays found nearby."""
    targets = to_free(grid, profiler.low[0], profiler.high[0])
    places = profiler.center[0, 0] + [
        step.t * ray.direction[0] for ray in rays for step in ray.path
    ]
    visited = np.array([step.point for ray in rays for step in ray.path])
    order = np.argsort(places)
    between = np.transpose([np.interp(targets, places[order], x) for x in visited[order].T])
    if all(ray.status == "crossed" and 1 < len(ray.path) <= _SMOOTH_PATH for ray in rays):
        # A profile that was found so readily bends gently, so a parabola saves most climbs a step.
        three = [order[0], 0, order[-1]]
        spots, wanted = ((x - places[0]) / np.ptp(places) for x in (places[three], targets))
        between = (
            np.vander(wanted, 3) @ np.linalg.pinv(np.vander(spots)) @ (visited[three] - visited[0])
        )
        between += visited[0]
    nearest = visited[np.abs(targets[:, None] - places).argmin(axis=1)]
    pinned = profiler.maximize(np.zeros(len(grid), dtype=int), targets[:, None], [between, nearest])
    falls_of(profiler, pinned, np.zeros((len(grid), 1)))
    return pinned.value


def _spans_decades(low: float, high: float) -> bool:
    return high > 100 * low > 0


def _grid(profiler: Profiler, rays: list[Ray], ends: Array, points: int) -> Array:
    """Even steps, in logs if need be. An open side runs to where the profile has levelled off."""
    span, low, high = ends.copy(), profiler.low[0, 0], profiler.high[0, 0]
    for side in np.flatnonzero(np.isinf(ends)):
        other, other_end = rays[1 - side], ends[1 - side]
        if np.isinf(other_end):
            span[side] = rays[side].natural(8)[0]
        else:
            level = max(step.t for step in other.path if step.fall < _LEVELLED)
            anchor = other.natural(level)[0]
            span[side] = anchor + 2 * (anchor - other_end)
    width, outward = span[1] - span[0], np.array([-1, 1])
    margins = np.fmin(0.15 * width, 0.3 * np.abs(ends - rays[0].natural(0)))
    span += margins * outward * [ray.status == "crossed" for ray in rays]
    # A margin stops short of the quantity's bounds, where there may be no likelihood.
    gaps = np.array([low, high]) - ends
    inner = np.where(gaps == 0, ends - 1e-3 * width * outward, ends + 0.5 * gaps)
    first, last = np.fmax(span[0], inner[0]), np.fmin(span[1], inner[1])
    if rays[0].status == "crossed" and _spans_decades(ends[0], last):
        return np.geomspace(max(ends[0] / 2, inner[0]), last, points)
    return np.linspace(first, last, points)
