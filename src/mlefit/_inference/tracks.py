"""Follow the profile of a user's function, whose range and natural scale are unknown.

Steps are taken in the parameters, and the function is pinned at whatever value it has there. So
every target can be reached, and a probability of 1e-30 is no harder to find than its logarithm.
"""

from dataclasses import dataclass

import numpy as np

from mlefit._base import Array
from mlefit._inference.quantities import RESOLUTION, Pinning
from mlefit._inference.rays import MOST_STEPS, Ray, Step, falls_of

_SHORT = 1e-3  # a leg of this many standard errors is too short to matter
_LONGEST_LOG_STEP = 5.0
_FAR, _FAR_IN_LOGS = 1e6, 120.0


@dataclass(frozen=True)
class _Leg:
    """A straight line along which the function moves outward. `step` is one standard error."""

    origin: Array
    step: Array

    def at(self, distance: float) -> Array:
        return self.origin + distance * self.step


class _Track:
    """The search for one end of one function's interval."""

    def __init__(self, pinning: Pinning, ray: Ray) -> None:
        self.pinning, self.ray = pinning, ray
        self.index, self.sign = pinning.groups[ray.item, 0], np.sign(ray.direction[0])
        self.logarithmic = pinning.layout.logarithmic
        self.values = [self.outward(pinning.solution.point)[0]]
        ray.path = [Step(0.0, pinning.solution.point, 0.0)]

    def outward(self, point: Array) -> tuple[float, Array]:
        """The function and its gradient, signed so that they grow along this track."""
        value, gradient, _ = self.pinning.evaluate(point, self.index)
        return self.sign * value, self.sign * gradient

    def run(self) -> None:
        distance = self.ray.root
        for _ in range(MOST_STEPS):
            if not (choice := self._next_leg(distance)):
                return
            distance = self._travel(*choice)
            if self.ray.status:
                return
            if self._is_far(self.ray.path[-1].point):
                return self._finish_at_limit(*np.r_[self.values[:1], self.values][-3:])
        self._finish("edge", self.values[-1], settled=False)

    def _is_far(self, point: Array) -> bool:
        limits = np.where(self.logarithmic, _FAR_IN_LOGS, _FAR * self.pinning.units)
        return not (np.abs(point - self.pinning.solution.point) <= limits).all()

    def _legs(self) -> list[_Leg]:
        """Onward as before, along the function's gradient, or off the plateau of a limit."""
        pinning, path = self.pinning, self.ray.path
        origin = path[-1].point
        gradient = self.outward(origin)[1]
        steps = [origin - path[-2].point] if len(path) > 1 else []
        steps.append(pinning.spread @ (gradient / np.abs(gradient).max()))
        if pinning.drifts:
            steps.append(np.where(pinning.held, -origin, 0))
        lengths = [np.nanmax(np.abs(step) / pinning.units, initial=0) for step in steps]
        return [_Leg(origin, step / length) for step, length in zip(steps, lengths) if length > 0]

    def _advances(self, leg: _Leg, distance: float) -> bool:
        value, gradient = self.outward(leg.at(distance))
        least = self.outward(leg.origin)[0]
        return bool(least <= value < np.inf and gradient @ leg.step >= 0)

    def _turning_point(self, leg: _Leg, beyond: float) -> float:
        inside = 0.0
        for _ in range(60):
            middle = (inside + beyond) / 2
            inside, beyond = (middle, beyond) if self._advances(leg, middle) else (inside, middle)
        return inside

    def _next_leg(self, wanted: float) -> tuple[_Leg, float] | None:
        """A leg and a distance on it; or None, having finished at the end of the range."""
        legs = self._legs()
        start, turn = self.outward(self.ray.path[-1].point)[0], None

        def level(leg: _Leg, distance: float) -> bool:
            change = self.outward(leg.at(distance))[0] - start
            return abs(change) <= RESOLUTION * abs(start)

        for leg in legs:
            in_logs = np.abs(leg.step[self.logarithmic]).max(initial=1e-300)
            distance = min(wanted, _LONGEST_LOG_STEP / in_logs)
            while level(leg, distance) and not self._is_far(leg.at(distance)):
                distance += min(distance, _LONGEST_LOG_STEP / in_logs)
            if level(leg, distance):
                continue
            if self._advances(leg, distance):
                return leg, distance
            distance = self._turning_point(leg, distance)
            if distance > _SHORT and not level(leg, 0.9 * distance):
                return leg, 0.9 * distance
            if not level(leg, distance):
                turn = leg, distance
        if turn:
            leg, distance = turn
            gaps = 1e-2, 1e-4, 1e-6
            self._finish_at_limit(*(self.outward(leg.at(distance * (1 - g)))[0] for g in gaps))
        else:
            self._finish_at_limit(start, start, start)
        return None

    def _travel(self, leg: _Leg, distance: float) -> float:
        """Find the crossing on this leg, or else a point to go on from, and how far to go next."""
        pinning, ray = self.pinning, self.ray
        inside, beyond, possible = 0.0, np.inf, True
        for _ in range(MOST_STEPS):
            guess = leg.at(distance)
            value, gradient = self.outward(guess)
            targets = np.array([[self.sign * value]])
            pinned = pinning.maximize(np.array([ray.item]), targets, [guess[None]])
            (fall,), (noise,) = falls_of(pinning, pinned, ray.direction[None])
            root = np.sqrt(2 * max(fall, 0))
            if abs(root - ray.root) < 1e-6 + 10 * noise:
                self._record(value, pinned.points[0], fall)
                self._finish("crossed", value, settled=bool(pinned.settled[0]))
                return distance
            descent = -pinned.slopes[0, 0] * self.sign * (gradient @ leg.step)
            newton = (ray.root - root) * root / descent if fall > 1e-6 + 10 * noise else np.inf
            if root < ray.root - 0.1 and not (possible and np.isfinite(beyond)):
                self._record(value, pinned.points[0], fall)
                return newton if 0 < newton < 3 * distance else 3 * distance
            if root < ray.root:
                inside = distance
            else:
                beyond, possible = distance, bool(np.isfinite(fall))
            if beyond - inside < 1e-9:
                self._finish("edge", self.outward(leg.at(inside))[0])
                return distance
            if inside < distance + newton < min(beyond, 2 * distance + 1):
                distance += newton
            else:
                distance = (inside + beyond) / 2 if np.isfinite(beyond) else 2 * distance
            if np.isinf(beyond) and not self._advances(leg, distance):
                self._record(value, pinned.points[0], fall)
                return distance
        self._finish("edge", self.values[-1], settled=False)
        return distance

    def _record(self, value: float, point: Array, fall: float) -> None:
        travelled = (value - self.values[0]) / abs(self.ray.direction[0])
        self.values.append(value)
        self.ray.path.append(Step(travelled, point, fall))

    def _finish_at_limit(self, first: float, second: float, third: float) -> None:
        """The function has a bound if its values, on the way to the limit, are converging."""
        if third - second > max(0.5 * (second - first), RESOLUTION * abs(third)):
            return self._finish("open", np.inf)
        vanishing = abs(third) < abs(third - first) / 10
        self._finish("edge", 0.0 if vanishing else third)

    def _finish(self, status: str, value: float, settled: bool = True) -> None:
        self.ray.status, self.ray.settled = status, settled
        self.ray.end = np.array([self.sign * value + 0.0])


def follow_functions(pinning: Pinning, rays: list[Ray]) -> None:
    """Give every ray its status and end."""
    for ray in rays:
        _Track(pinning, ray).run()
