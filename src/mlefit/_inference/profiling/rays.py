"""Find where a profile likelihood has fallen by a given amount, along many rays at once."""

from collections.abc import Sequence

import numpy as np

from mlefit._base import Array
from mlefit._climb.ascent import ascend
from mlefit._inference.profiling.courses import Ray
from mlefit._inference.profiling.quantities import Pinned, Profiler
from mlefit._solve.choice import best_of
from mlefit._verdict.noise import rounding
from mlefit._verdict.solution import Solution

_MOST_STEPS = 200
_BATCH_NUMBERS = 2**22


class HigherMaximum(Exception):
    """Profiling reached a higher maximum than the fit's."""

    def __init__(self, solution: Solution) -> None:
        self.solution = solution


def follow(profiler: Profiler, rays: Sequence[Ray]) -> None:
    """Give every ray its status and end."""
    items, directions = np.array([r.item for r in rays]), np.array([r.direction for r in rays])
    for ray, tangent in zip(rays, profiler.tangents(items, directions)):
        ray.start(tangent)
    batch = max(2, _BATCH_NUMBERS // profiler.likelihood.size**2)
    for start in range(0, len(rays), batch):
        own = range(start, min(start + batch, len(rays)))
        for _ in range(_MOST_STEPS):
            if not (active := [k for k in own if not rays[k].status]):
                break
            targets, *guesses = map(np.array, zip(*(rays[k].aim() for k in active)))
            pinned = profiler.maximize(items[active], targets, guesses)
            falls, noise = falls_of(profiler, pinned, directions[active])
            for place, k in enumerate(active):
                _advance(rays[k], pinned[place], falls[place], noise[place])
    for ray in rays:
        if not ray.status:
            ray.status, ray.settled = "edge", False


def falls_of(profiler: Profiler, pinned: Pinned, directions: Array) -> tuple[Array, Array]:
    """How far points on a profile are below the maximum, and the rounding error in that.

    Raises:
        HigherMaximum: if a point that is above the maximum, or rising outward, leads to one.
    """
    likelihood, solution = profiler.likelihood, profiler.solution
    falls, noise = solution.value - pinned.value, np.zeros(len(pinned.value))
    if len(points := pinned.points[doubtful := profiler.drifts | (falls < 0)]):
        sets = np.zeros(len(points), dtype=int)
        noise[doubtful] = rounding(likelihood, points, sets, likelihood.values(points))
    margin = 1e-4 + 10 * (noise + solution.noise)
    rising = ((pinned.slopes * directions).sum(axis=1) > 1e-2) & (falls > margin)
    rising &= np.isfinite(falls) & ~profiler.kinked.any()
    for point in pinned.points[(falls < -margin) | rising]:
        found = best_of(likelihood, ascend(likelihood, point[None]))
        if found.trustworthy_value and found.height > solution.value + 1e-5:
            raise HigherMaximum(found)
    return falls, noise


def _advance(ray: Ray, found: Pinned, fall: float, noise: float) -> None:
    """Newton's method on the root of the fall, which is nearly linear in `t`, kept in a bracket."""
    t, before = ray.t, ray.inside
    if not np.isfinite(fall):
        # No bracket comes of an impossible step: the guess may be at fault, and not the target.
        if t - before < 1e-9 * max(t, 1):
            ray.stop_at_wall()
        ray.t = before + (t - before) / 4
        return
    if noise > 1e-3 + 10 * ray.profiler.solution.noise and fall < ray.root**2 / 2 + 10 * noise:
        return ray.run_out()

    root = np.sqrt(2 * max(fall, 0))
    miss = abs(root - ray.root)
    arrived = miss < 1e-6 + 10 * noise
    if root <= ray.root or arrived:
        ray.record(found.points, fall)
    else:
        ray.beyond = t
    on_target = ray.reach(found, inside=root <= ray.root)
    if arrived or ray.beyond - ray.inside < 1e-9 * t:
        ray.status = "crossed" if on_target and miss <= 1e-2 else "edge"
        ray.settled = bool(found.settled)
        return

    newton = t + (ray.root - root) * root / -(found.slopes @ ray.rate)
    if fall < 1e-6 + 10 * noise:  # the slope of a level profile is rounding error
        newton = np.inf
    if np.isfinite(ray.beyond):
        margin = (ray.beyond - ray.inside) * (1e-3 if miss > 0.01 else 0)
        bracketed = ray.inside + margin < newton < ray.beyond - margin
        ray.t = newton if bracketed else (ray.inside + ray.beyond) / 2
    else:
        longest = 3 * (t - before)
        ray.go_on(newton - t if 0 < newton - t < longest else longest, near=miss < 0.1)
