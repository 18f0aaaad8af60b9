"""Find where a profile likelihood has fallen by a given amount, along many rays at once."""

from dataclasses import dataclass, field

import numpy as np

from mlefit._base import Array
from mlefit._declare.constraints import from_free
from mlefit._inference.quantities import Pinned, Pinning
from mlefit._solve.ascent import ascend
from mlefit._solve.probes import rounding
from mlefit._solve.search import best_of
from mlefit._solve.solution import Solution

_MOST_STEPS = 120
_BATCH_NUMBERS = 2**22


class HigherMaximum(Exception):
    """Profiling reached a higher maximum than the fit's."""

    def __init__(self, solution: Solution) -> None:
        self.solution = solution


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
    path: list[tuple[float, Array, float]] = field(default_factory=list)  # t, point and fall inside
    beyond: float = np.inf
    tangent: Array | None = None


def follow(pinning: Pinning, rays: list[Ray]) -> None:
    """Give every ray its status and end."""
    solution = pinning.solution
    items, directions = np.array([r.item for r in rays]), np.array([r.direction for r in rays])
    for ray, tangent in zip(rays, pinning.tangents(items, directions)):
        ray.path, ray.tangent = [(0.0, solution.point, 0.0)], tangent
    batch = max(2, _BATCH_NUMBERS // pinning.problem.size**2)
    for start in range(0, len(rays), batch):
        for _ in range(_MOST_STEPS):
            if not (active := [ray for ray in rays[start : start + batch] if not ray.status]):
                break
            pinned = _look(pinning, active)
            falls = solution.value - pinned.value
            noise = np.zeros(len(active))
            if pinning.drifts or (falls < 0).any():
                sets = np.zeros(len(active), dtype=int)
                noise = rounding(
                    pinning.problem, pinned.points, sets, pinning.problem.values(pinned.points)
                )
            for k in np.flatnonzero(falls < -1e-4 - 10 * (noise + solution.noise)):
                _hand_over_if_higher(pinning, pinned.points[k])
            for k, ray in enumerate(active):
                _advance(pinning, ray, pinned, k, noise[k])
    for ray in rays:
        ray.status, ray.settled = ray.status or "edge", ray.settled and bool(ray.status)


def _look(pinning: Pinning, rays: list[Ray]) -> Pinned:
    items = np.array([ray.item for ray in rays])
    targets = pinning.center[items] + np.array([ray.t * ray.direction for ray in rays])
    last = np.array([ray.path[-1][1] for ray in rays])
    onward = last + np.array([(ray.t - ray.path[-1][0]) * ray.tangent for ray in rays])  # type: ignore[operator]
    return pinning.maximize(items, targets, [onward, last])


def _hand_over_if_higher(pinning: Pinning, point: Array) -> None:
    found = best_of(pinning.problem, ascend(pinning.problem, point[None]))
    if found.trustworthy_value and found.height > pinning.solution.value + 1e-5:
        raise HigherMaximum(found)


def _advance(pinning: Pinning, ray: Ray, pinned: Pinned, k: int, noise: float) -> None:
    """Newton's method on the root of the fall, which is nearly linear in `t`, kept in a bracket."""
    t, (inside, inside_point, inside_fall) = ray.t, ray.path[-1]
    fall = pinning.solution.value - pinned.value[k]
    travelled = np.abs(t * ray.direction)
    bounded = pinning.bounded[ray.item]
    distant = (travelled > np.where(bounded, 15, 1e4 * pinning.errors[ray.item])).any()
    if not np.isfinite(fall):
        # The guess may be at fault and not the target, so shorten the step without a bracket.
        ray.t = inside + (t - inside) / 4
        if t - inside < 1e-9 * max(t, 1):
            level = pinning.drifts and (distant or inside_fall < 1e-6) and not pinning.kinked.any()
            ray.status = "open" if level or distant else "edge"
        return
    if noise > 1e-3 + 10 * pinning.solution.noise and fall < ray.root**2 / 2 + 10 * noise:
        ray.status = "open"
        return

    root = np.sqrt(2 * max(fall, 0))
    if root > ray.root:
        ray.beyond = t
    else:
        ray.tangent = (pinned.points[k] - inside_point) / (t - inside)
        ray.path.append((t, pinned.points[k], fall))
        inside = t
    if root <= ray.root or not pinned.stuck[k]:
        ray.end = pinned.reached[k] if pinned.stuck[k] else natural(pinning, ray, t)
    if abs(root - ray.root) < 1e-6 + 10 * noise or ray.beyond - inside < 1e-9 * t:
        ray.status = "edge" if pinned.stuck[k] or abs(root - ray.root) > 1e-2 else "crossed"
        ray.settled = bool(pinned.settled[k])
        return

    newton = t + (ray.root - root) * root / -(pinned.slopes[k] @ ray.direction)
    if np.isfinite(ray.beyond):
        margin = (ray.beyond - inside) * (1e-3 if abs(root - ray.root) > 0.01 else 0)
        ray.t = (
            newton if inside + margin < newton < ray.beyond - margin else (inside + ray.beyond) / 2
        )
        return
    if (travelled > np.where(bounded, 120, 1e9 * pinning.errors[ray.item])).any():
        ray.status = "open"
    longest = 3 * (t - ray.path[-2][0])
    if bounded.any():
        longest = min(longest, 5 / np.abs(ray.direction[bounded]).max(initial=1e-300))
    ray.t = newton if t < newton < t + longest else t + longest


def natural(pinning: Pinning, ray: Ray, t: float) -> Array:
    """The quantities' natural values at a place on a ray."""
    from_center = np.where(ray.direction == 0, 0, t * ray.direction)
    return from_free(
        pinning.center[ray.item] + from_center, pinning.low[ray.item], pinning.high[ray.item]
    )
