"""Profile-likelihood intervals, curves and regions."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlefit._base import Array, read_only, whole_number
from mlefit._declare.constraints import to_free
from mlefit._display import plots
from mlefit._display.report import Displayed, Report, estimate_header, estimate_rows
from mlefit._errors import ModelError, listing, warn
from mlefit._inference.intervals import Intervals
from mlefit._inference.quantities import Pinning, Quantities
from mlefit._inference.rays import HigherMaximum, Ray, follow, natural
from mlefit._progress import progress_bar
from mlefit._result.record import Record
from mlefit._result.wald import normal_quantile

MAX_POINTS = 2_000


@dataclass
class _Outcome:
    """What a profile has to say besides its numbers."""

    notes: tuple[str, ...] = ()
    better_fit: Any = None

    def caution(self, message: str) -> None:
        self.notes += (message,)
        warn(message)


@contextmanager
def _profiling(fit: Record, progress: bool | None) -> Iterator[_Outcome]:
    """Refuse fits that have no profile, and turn a higher maximum into a fit of its own."""
    problem = fit._live("A profile").problem
    if fit._sampling:
        raise ModelError(
            "Under sampling weights the objective is no likelihood, so it has no profile "
            "intervals. Use Wald intervals or bootstrap()."
        )
    if fit._unbounded:
        raise ModelError(f"There is no height to measure a profile from. {fit.problems[0]}")
    outcome = _Outcome()
    if fit._estimator.robust:
        outcome.caution(
            f"Profiles take the likelihood to be right and ignore this fit's {fit._estimator} "
            "covariance. If the model may be wrong, use Wald intervals or bootstrap()."
        )
    try:
        with problem.reporting(progress_bar(progress, "Profiling", "passes")):
            yield outcome
    except HigherMaximum as higher:
        outcome.better_fit = type(fit)._of(problem, higher.solution, fit._estimator)
        outcome.caution(
            f"Profiling found a higher maximum, {higher.solution.value:.6f} against "
            f"{fit.loglik:.6f}, so it gives no limits here. Carry on from the result's better_fit."
        )


def _follow(pinning: Pinning, rays: list[Ray], labels: Sequence[str], outcome: _Outcome) -> Array:
    """The rays' ends on the natural scale: a bound, or an infinity, where one is open."""
    follow(pinning, rays)
    if doubtful := dict.fromkeys(labels[ray.item] for ray in rays if not ray.settled):
        outcome.caution(
            f"A refit did not converge while profiling {listing(doubtful)}, so the limits may be "
            "too narrow. Check them with bootstrap()."
        )
    ends = [natural(pinning, ray, math.inf if ray.status == "open" else 0) for ray in rays]
    return np.array(
        [e if r.status == "open" or r.end is None else r.end for r, e in zip(rays, ends)]
    )


def _both_sides(pinning: Pinning, root: float) -> list[Ray]:
    return [
        Ray(item, sign * error, root, root)
        for item, error in enumerate(pinning.errors)
        for sign in (-1, 1)
    ]


def _status(ray: Ray, end: float) -> str:
    if ray.status == "crossed":
        return "crossed"
    return "bound" if math.isfinite(end) else "open"


def profile_limits(
    fit: Record, quantities: Quantities, chosen: Array, level: float, progress: bool | None
) -> tuple[Array, Array, _Outcome]:
    """The chosen quantities' ends and how each came about, both of shape (quantities, 2)."""
    root = normal_quantile(level)
    ends, status = np.full((len(chosen), 2), np.nan), np.full((len(chosen), 2), "", dtype=object)
    with _profiling(fit, progress) as outcome:
        if len(chosen):
            pinning = Pinning(fit, quantities, chosen[:, None])
            rays = _both_sides(pinning, root)
            found = _follow(pinning, rays, [quantities.labels[i] for i in chosen], outcome)
            ends = found.reshape(-1, 2)
            status[:] = np.reshape([_status(*pair) for pair in zip(rays, found[:, 0])], (-1, 2))
    return ends, status, outcome


def profile_intervals(
    fit: Record, entries: Sequence[int], level: float, progress: bool | None
) -> Intervals:
    """Intervals for some of a fit's entries; the others are NaN."""
    constant = fit._errors == 0
    ends = np.full((len(fit._values), 2), np.nan)
    status = np.full(ends.shape, "", dtype=object)
    chosen = np.array([entry for entry in entries if not constant[entry]], dtype=int)
    ends[chosen], status[chosen], outcome = profile_limits(
        fit, Quantities.entries_of(fit), chosen, level, progress
    )
    ends[constant], status[constant] = fit._values[constant, None], "fixed"
    method = "profile likelihood"
    return Intervals(
        fit._entries, fit._values, ends, entries, level, method, status, **vars(outcome)
    )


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
        plots.mark_interval(
            ax, self.maximum - normal_quantile(self.level) ** 2 / 2, ends, self.level
        )
        return ax

    def _report(self) -> Report:
        low, high = self.interval
        (row,) = estimate_rows([self.name], [self.estimate], [(high - low) / 4], [low], [high])
        header = estimate_header(self.level)
        remarks = [Intervals.remark(self.status)]
        table = [*header[:2], *header[3:], ""], [[*row[:2], *row[3:], *remarks]]
        return Report("Profile likelihood", "", self.notes, *table)

    def _columns(self) -> dict[str, Any]:
        return {self.name: self.values, "loglik": self.loglik}


def profile_curve(
    fit: Record,
    quantities: Quantities,
    index: int,
    level: float,
    points: int,
    progress: bool | None,
) -> Profile:
    """One quantity's profile, a little beyond its interval on both sides."""
    root, points = normal_quantile(level), whole_number(points, "points", 2, MAX_POINTS)
    name, estimate = quantities.labels[index], float(quantities.values[index])
    grid, loglik, ends, status = np.zeros(0), np.zeros(0), np.full(2, np.nan), ("", "")
    with _profiling(fit, progress) as outcome:
        pinning = Pinning(fit, quantities, np.array([[index]]))
        rays = _both_sides(pinning, root)
        ends = _follow(pinning, rays, [name], outcome)[:, 0]
        status = _status(rays[0], ends[0]), _status(rays[1], ends[1])
        grid = _grid(pinning, rays, ends, points)
        targets = to_free(grid, pinning.low[0], pinning.high[0])
        path = sorted(
            (
                (pinning.center[0, 0] + t * ray.direction[0], at)
                for ray in rays
                for t, at, _ in ray.path
            ),
            key=lambda step: step[0],
        )
        places, visited = (np.array(part) for part in zip(*path))
        between = np.transpose([np.interp(targets, places, column) for column in visited.T])
        nearest = visited[np.abs(targets[:, None] - places).argmin(axis=1)]
        items = np.zeros(points, dtype=int)
        loglik = pinning.maximize(items, targets[:, None], [between, nearest]).value
    interval = float(ends[0]), float(ends[1])
    curve = read_only(grid), read_only(loglik)
    return Profile(name, estimate, fit.loglik, level, *curve, interval, status, **vars(outcome))


def _grid(pinning: Pinning, rays: list[Ray], ends: Array, points: int) -> Array:
    """Evenly spaced values. An open side runs to where the profile has levelled off."""
    span = ends.copy()
    center = natural(pinning, rays[0], 0)[0]
    for side in np.flatnonzero(np.isinf(ends)):
        other = rays[1 - side]
        level = [t for t, _, fall in other.path if fall < 0.02][-1]
        near = natural(pinning, other, level)[0]
        reach = ends[1 - side] if np.isfinite(ends[1 - side]) else natural(pinning, other, 4)[0]
        anchor = center if np.isinf(ends[1 - side]) else near
        span[side] = anchor + 2 * (anchor - reach)
    width = span[1] - span[0]
    span += 0.15 * width * np.array([-1, 1]) * [ray.status == "crossed" for ray in rays]
    gaps = np.array([pinning.low[0, 0], pinning.high[0, 0]]) - ends
    inner = np.where(gaps == 0, ends + 1e-3 * width * np.array([1, -1]), ends + 0.5 * gaps)
    return np.linspace(np.fmax(span[0], inner[0]), np.fmin(span[1], inner[1]), points)


@dataclass(frozen=True, eq=False, repr=False)
class Contour(Displayed):
    """Joint confidence regions for two entries, with the others maximised out.

    `outlines` maps each level to points round its region, one to a row. Where the region is
    unbounded a point is infinite.
    """

    names: tuple[str, str]
    estimate: tuple[float, float]
    outlines: Mapping[float, Array]
    notes: tuple[str, ...] = ()
    better_fit: Any = None

    def plot(self, ax: Any = None) -> Any:
        """Draw the regions, and return the matplotlib axes."""
        return plots.regions(ax, self.names, self.outlines, self.estimate)

    def _report(self) -> Report:
        header = ["Level", *(f"{name} {end}" for name in self.names for end in ("from", "to"))]
        rows = [
            [f"{100 * level:g}%", *(f"{end(axis):.5g}" for axis in points.T for end in (min, max))]
            for level, points in self.outlines.items()
        ]
        return Report("Profile confidence regions", "", self.notes, header, rows)

    def _columns(self) -> dict[str, Any]:
        levels = [level for level, points in self.outlines.items() for _ in points]
        points = np.concatenate([np.zeros((0, 2)), *self.outlines.values()])
        return {"level": levels, **dict(zip(self.names, points.T))}


def profile_regions(
    fit: Record, pair: tuple[int, int], levels: Any, points: int, progress: bool | None
) -> Contour:
    """Rays leave the estimate at even angles in the metric of the covariance."""
    levels = list(levels) if np.ndim(levels) else [levels]
    points = whole_number(points, "points", 4, MAX_POINTS)
    for level in levels:
        normal_quantile(level)
    names = fit.labels[pair[0]], fit.labels[pair[1]]
    outlines = {}
    with _profiling(fit, progress) as outcome:
        pinning = Pinning(fit, Quantities.entries_of(fit), np.array([pair]))
        first, second = pinning.roots[0] / pinning.errors[0, :, None]
        lengths = np.linalg.norm(first) * np.linalg.norm(second)
        correlation = first @ second / lengths if lengths else 0.0
        if pair[0] == pair[1] or abs(correlation) > 1 - 1e-13:
            raise ModelError(f"{names[0]} determines {names[1]}. Use profile() for one of them.")
        angles = np.linspace(0, 2 * np.pi, points, endpoint=False)
        directions = np.c_[np.cos(angles), np.cos(angles - np.arccos(correlation))].round(14)
        for level in levels:
            root = math.sqrt(-2 * math.log1p(-level))  # chi-square with two degrees of freedom
            rays = [Ray(0, direction * pinning.errors[0], root, root) for direction in directions]
            outlines[level] = read_only(_follow(pinning, rays, [" and ".join(names)], outcome))
            if any(ray.status != "crossed" for ray in rays):
                outcome.notes += (f"The {100 * level:g}% region reaches a bound, or is open.",)
    estimate = float(fit._values[pair[0]]), float(fit._values[pair[1]])
    return Contour(names, estimate, {} if outcome.better_fit else outlines, **vars(outcome))
