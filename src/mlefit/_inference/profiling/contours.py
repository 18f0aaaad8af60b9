"""Joint confidence regions for two entries, from the profile likelihood."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlefit._base import Array, read_only, whole_number
from mlefit._display import plots
from mlefit._display.report import Displayed, Report, to_error
from mlefit._errors import ModelError
from mlefit._inference.profiling.calibration import region_roots
from mlefit._inference.profiling.courses import Ray
from mlefit._inference.profiling.limits import MAX_POINTS, ends_of, profiling
from mlefit._inference.profiling.quantities import Profiler, Quantities
from mlefit._model.constraints import free_slope
from mlefit._result.record import Record
from mlefit._result.wald import normal_quantile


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
        if self.better_fit is not None:
            raise ModelError(self.notes[-1])
        return plots.regions(ax, self.names, self.outlines, self.estimate)

    def _report(self) -> Report:
        rows = []
        for level, points in self.outlines.items():
            for name, axis in zip(self.names, points.T):
                ends = (to_error(end, np.ptp(axis) / 10) for end in (axis.min(), axis.max()))
                rows.append([name, f"{100 * level:g}%", *ends])
        header = ["", "Region", "From", "To"]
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
    if not levels:
        raise ModelError("levels must hold at least one confidence level, such as 0.95.")
    for level in levels:
        normal_quantile(level)
    names = fit.labels[pair[0]], fit.labels[pair[1]]
    outlines = {}
    with profiling(fit, progress) as outcome:
        profiler = Profiler(fit, Quantities.entries_of(fit), np.array([pair]))
        first, second = profiler.roots[0] / profiler.errors[0, :, None]
        lengths = np.linalg.norm(first) * np.linalg.norm(second)
        correlation = first @ second / lengths if lengths else 0.0
        if pair[0] == pair[1] or abs(correlation) > 1 - 1e-13:
            raise ModelError(f"{names[0]} determines {names[1]}. Use profile() for one of them.")
        angles = np.linspace(0, 2 * np.pi, points, endpoint=False)
        directions = np.c_[np.cos(angles), np.cos(angles - np.arccos(correlation))].round(14)
        directions = directions * profiler.errors[0]
        moves = directions * free_slope(profiler.center[0], profiler.low[0], profiler.high[0])
        for level in levels:
            roots = region_roots(fit, pair, moves, level)
            rays = [Ray(profiler, 0, direction, root) for direction, root in zip(directions, roots)]
            outlines[level] = read_only(ends_of(profiler, rays, [" and ".join(names)], outcome))
            if any(ray.status != "crossed" for ray in rays):
                outcome.notes += (f"The {100 * level:g}% region reaches a bound, or is open.",)
    estimate = float(fit._values[pair[0]]), float(fit._values[pair[1]])
    return Contour(names, estimate, {} if outcome.better_fit else outlines, **vars(outcome))
