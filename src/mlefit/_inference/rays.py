"""Find where a profile likelihood has fallen by a given amount, along many rays at once."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mlefit._base import Array
from mlefit._declare.constraints import from_free
from mlefit._inference.quantities import Pinned, Pinning
from mlefit._solve.ascent import ascend
from mlefit._solve.probes import rounding
from mlefit._solve.search import best_of
from mlefit._solve.solution import Solution

MOST_STEPS = 120
_BATCH_NUMBERS = 2**22


class HigherMaximum(Exception):
    """Profiling reached a higher maximum than the fit's."""

    def __init__(self, solution: Solution) -> None:
        self.solution = solution


class Step(NamedTuple):
    """A place on a ray inside the limit, its maximum, and how far that is below the fit's."""

    t: float
    point: Array
    fall: float


@dataclass
class Ray:
    """A walk outward from the estimate, `t` multiples of `direction` along a group's quantities."""

    item: int
    direction: Array
    root: float  # the square root of twice the fall that is sought
    t: float  # the next place to look
    status: str = ""  # "crossed", "edge" where the likelihood or the quantity ends, or "open"
    end: Array | None = None  # the quantities' natural values there
    settled: bool = True
    path: list[Step] = field(default_factory=list)
    beyond: float = np.inf
    tangent: Array = field(default_factory=lambda: np.zeros(0))


def follow(pinning: Pinning, rays: list[Ray]) -> None:
    """Give every ray its status and end."""
    items, directions = np.array([r.item for r in rays]), np.array([r.direction for r in rays])
    for ray, tangent in zip(rays, pinning.tangents(items, directions)):
        ray.path, ray.tangent = [Step(0.0, pinning.solution.point, 0.0)], tangent
    batch = max(2, _BATCH_NUMBERS // pinning.problem.size**2)
    for start in range(0, len(rays), batch):
        for _ in range(MOST_STEPS):
            if not (active := [ray for ray in rays[start : start + batch] if not ray.status]):
                break
            pinned = _look(pinning, active)
            _, noise = falls_of(pinning, pinned, np.array([ray.direction for ray in active]))
            for k, ray in enumerate(active):
                _advance(pinning, ray, pinned, k, noise[k])
    for ray in rays:
        if not ray.status:
            ray.status, ray.settled = "edge", False


def _look(pinning: Pinning, rays: list[Ray]) -> Pinned:
    items = np.array([ray.item for ray in rays])
    targets = pinning.center[items] + np.array([ray.t * ray.direction for ray in rays])
    last = np.array([ray.path[-1].point for ray in rays])
    onward = last + np.array([(ray.t - ray.path[-1].t) * ray.tangent for ray in rays])
    return pinning.maximize(items, targets, [onward, last])


def falls_of(pinning: Pinning, pinned: Pinned, directions: Array) -> tuple[Array, Array]:
    """How far points on a profile are below the maximum, and the rounding error in that.

    Raises:
        HigherMaximum: if a point that is above the maximum, or rising outward, leads to one.
    """
    problem, solution = pinning.problem, pinning.solution
    falls, noise = solution.value - pinned.value, np.zeros(len(pinned.value))
    if pinning.drifts or (falls < 0).any():
        sets = np.zeros(len(falls), dtype=int)
        noise = rounding(problem, pinned.points, sets, problem.values(pinned.points))
    margin = 1e-4 + 10 * (noise + solution.noise)
    rising = ((pinned.slopes * directions).sum(axis=1) > 1e-2) & (falls > margin)
    rising &= np.isfinite(falls) & ~pinning.kinked.any()
    for point in pinned.points[(falls < -margin) | rising]:
        found = best_of(problem, ascend(problem, point[None]))
        if found.trustworthy_value and found.height > solution.value + 1e-5:
            raise HigherMaximum(found)
    return falls, noise


def _advance(pinning: Pinning, ray: Ray, pinned: Pinned, k: int, noise: float) -> None:
    """Newton's method on the root of the fall, which is nearly linear in `t`, kept in a bracket."""
    t, last = ray.t, ray.path[-1]
    fall = pinning.solution.value - pinned.value[k]
    if not np.isfinite(fall):
        return _retreat(pinning, ray)
    if noise > 1e-3 + 10 * pinning.solution.noise and fall < ray.root**2 / 2 + 10 * noise:
        ray.status = "open"
        return

    root = np.sqrt(2 * max(fall, 0))
    if root > ray.root:
        ray.beyond = t
    else:
        ray.tangent = (pinned.points[k] - last.point) / (t - last.t)
        ray.path.append(Step(t, pinned.points[k], fall))
    if root <= ray.root or not pinned.stuck[k]:
        ray.end = pinned.reached[k] if pinned.stuck[k] else natural(pinning, ray, t)
    inside, miss = ray.path[-1].t, abs(root - ray.root)
    if miss < 1e-6 + 10 * noise or ray.beyond - inside < 1e-9 * t:
        ray.status = "edge" if pinned.stuck[k] or miss > 1e-2 else "crossed"
        ray.settled = bool(pinned.settled[k])
        return

    newton = t + (ray.root - root) * root / -(pinned.slopes[k] @ ray.direction)
    if fall < 1e-6 + 10 * noise:  # the slope of a level profile is rounding error
        newton = np.inf
    if np.isfinite(ray.beyond):
        margin = (ray.beyond - inside) * (1e-3 if miss > 0.01 else 0)
        bracketed = inside + margin < newton < ray.beyond - margin
        ray.t = newton if bracketed else (inside + ray.beyond) / 2
        return
    if _has_travelled(pinning, ray, in_logs=120, in_errors=1e9):
        ray.status = "open"
    longest, bounded = 3 * (t - last.t), pinning.bounded[ray.item]
    if bounded.any():
        longest = min(longest, 5 / np.abs(ray.direction[bounded]).max(initial=1e-300))
    ray.t = newton if t < newton < t + longest else t + longest


def _retreat(pinning: Pinning, ray: Ray) -> None:
    """Shorten an impossible step, with no bracket: the guess may be at fault and not the target."""
    t, last = ray.t, ray.path[-1]
    if t - last.t < 1e-9 * max(t, 1):
        level = pinning.drifts and last.fall < 1e-6 and not pinning.kinked.any()
        distant = _has_travelled(pinning, ray, in_logs=15, in_errors=1e4)
        ray.status = "open" if level or distant else "edge"
    ray.t = last.t + (t - last.t) / 4


def _has_travelled(pinning: Pinning, ray: Ray, in_logs: float, in_errors: float) -> bool:
    limits = np.where(pinning.bounded[ray.item], in_logs, in_errors * pinning.errors[ray.item])
    return bool((np.abs(ray.t * ray.direction) > limits).any())


def natural(pinning: Pinning, ray: Ray, t: float) -> Array:
    """The quantities' natural values at a place on a ray."""
    free = pinning.center[ray.item] + np.where(ray.direction == 0, 0, t * ray.direction)
    return from_free(free, pinning.low[ray.item], pinning.high[ray.item])
