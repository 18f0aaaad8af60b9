"""The course that a ray takes out from the estimate, while `rays.follow` decides how far."""

from typing import NamedTuple

import numpy as np

from mlefit._base import Array
from mlefit._inference.profiling.quantities import RESOLUTION, Pinned, Profiler
from mlefit._model.constraints import from_free

_SHORT = 1e-3  # a leg of this many standard errors is too short to matter
_LONGEST_LOG_STEP = 5.0
_FAR, _FAR_IN_LOGS = 1e6, 120.0


class Step(NamedTuple):
    """A maximum inside the limit, `t` multiples of a ray's direction out, and its fall."""

    t: float
    point: Array
    fall: float


class Ray:
    """A straight walk, `t` multiples of `direction` along a group's quantities."""

    def __init__(self, profiler: Profiler, item: int, direction: Array, root: float) -> None:
        self.profiler, self.item, self.direction = profiler, item, direction
        self.root = root  # the square root of twice the fall that is sought
        self.t, self.inside, self.beyond = 0.0, 0.0, np.inf  # where to look next, in a bracket
        self.rate = direction  # of the targets, as `t` grows
        self.status = ""  # "crossed", "edge" where the likelihood or the quantity ends, or "open"
        self.end: Array | None = None  # the quantities' natural values there
        self.settled = True
        self.path = [Step(0.0, profiler.solution.point, 0.0)]

    def natural(self, t: float) -> Array:
        """The quantities' natural values, some multiples of the direction out."""
        profiler, item = self.profiler, self.item
        free = profiler.center[item] + np.where(self.direction == 0, 0, t * self.direction)
        return from_free(free, profiler.low[item], profiler.high[item])

    def start(self, tangent: Array) -> None:
        """Set out, given the move in the coordinates for one multiple of the direction."""
        self._tangent = tangent
        self.t = self.root

    def aim(self) -> tuple[Array, ...]:
        """The targets at `t`, and then guesses at the maximum there."""
        targets, last = self.profiler.center[self.item] + self.t * self.direction, self.path[-1]
        return targets, last.point + (self.t - last.t) * self._tangent, last.point

    def record(self, point: Array, fall: float) -> None:
        """Note that the maximum at `t` is inside the limit."""
        self._tangent = (point - self.path[-1].point) / (self.t - self.inside)
        self.path.append(Step(self.t, point, fall))
        self.inside = self.t

    def reach(self, found: Pinned, inside: bool) -> bool:
        """Move the end to `t`, and say whether the quantities' range goes that far."""
        if inside or not found.stuck:
            self.end = found.reached if found.stuck else self.natural(self.t)
        return not found.stuck

    def go_on(self, distance: float, near: bool) -> None:
        """Move `t` outward by up to this much. The limit may be `near`."""
        if self._has_travelled(in_logs=_FAR_IN_LOGS, in_errors=1e9):
            self.run_out()
        in_logs = np.abs(self.direction[self.profiler.bounded[self.item]]).max(initial=1e-300)
        self.t += min(distance, _LONGEST_LOG_STEP / in_logs)

    def run_out(self) -> None:
        """Finish, since the profile stays inside the limit as far as it can be followed."""
        self.status = "open"

    def stop_at_wall(self) -> None:
        """Finish, since no step onward is possible."""
        level = (
            self.profiler.drifts and self.path[-1].fall < 1e-6 and not self.profiler.kinked.any()
        )
        self.status = "open" if level or self._has_travelled(in_logs=15, in_errors=1e4) else "edge"

    def _has_travelled(self, in_logs: float, in_errors: float) -> bool:
        profiler, item = self.profiler, self.item
        limits = np.where(profiler.bounded[item], in_logs, in_errors * profiler.errors[item])
        return bool((np.abs(self.t * self.direction) > limits).any())


class _Leg(NamedTuple):
    """A straight line along which a function moves outward. `step` is one standard error."""

    origin: Array
    step: Array

    def at(self, distance: float) -> Array:
        return self.origin + distance * self.step


class FunctionRay(Ray):
    """The walk of a user's function, whose range and natural scale are unknown.

    `t` runs along a leg in the parameters, and the target is whatever value the function has there.
    So every target can be reached, and a probability of 1e-30 is as easy as its logarithm.
    """

    def start(self, tangent: Array) -> None:
        self._sign = np.sign(self.direction[0])
        self._values = [self._outward(self.profiler.solution.point)[0]]
        self._turn(self.root)

    def aim(self) -> tuple[Array, ...]:
        guess = self._leg.at(self.t)
        value, gradient = self._outward(guess)
        self._target, self.rate = self._sign * np.array([[value], [gradient @ self._leg.step]])
        return self._target, guess

    def record(self, point: Array, fall: float) -> None:
        self._values.append(self._sign * self._target[0])
        travelled = (self._values[-1] - self._values[0]) / abs(self.direction[0])
        self.path.append(Step(travelled, point, fall))
        self.inside = self.t

    def reach(self, found: Pinned, inside: bool) -> bool:
        self.end = self._target + 0.0
        return True

    def go_on(self, distance: float, near: bool) -> None:
        if self._is_far(self.path[-1].point):
            self.run_out()
        elif near and self._advances(self._leg, self.t + distance):
            self.t += distance
        else:
            self._turn(distance)

    def run_out(self) -> None:
        self._finish_at_limit(*(2 * self._values[:1] + self._values)[-3:])

    def stop_at_wall(self) -> None:
        self.status, self.end = "edge", np.array([self._sign * self._values[-1] + 0.0])

    def _outward(self, point: Array) -> tuple[float, Array]:
        """The function and its gradient, signed so that they grow along this ray."""
        (value,), (gradient,) = self.profiler.evaluate(
            point[None], self.profiler.groups[self.item], 1
        )
        return self._sign * value, self._sign * gradient

    def _is_far(self, point: Array) -> bool:
        limits = np.where(
            self.profiler.layout.logarithmic, _FAR_IN_LOGS, _FAR * self.profiler.units
        )
        return not (np.abs(point - self.profiler.solution.point) <= limits).all()

    def _legs(self, gradient: Array) -> list[_Leg]:
        """Onward as before, along the function's gradient, or off the plateau of a limit."""
        profiler, origin = self.profiler, self.path[-1].point
        steps = [origin - self.path[-2].point] if len(self.path) > 1 else []
        steps.append(profiler.lean(gradient / np.abs(gradient).max()))
        if profiler.drifts:
            steps.append(np.where(profiler.held, -origin, 0))
        lengths = [np.nanmax(np.abs(step) / profiler.units, initial=0) for step in steps]
        return [_Leg(origin, step / length) for step, length in zip(steps, lengths) if length > 0]

    def _advances(self, leg: _Leg, distance: float) -> bool:
        value, gradient = self._outward(leg.at(distance))
        least = self._outward(leg.origin)[0]
        return bool(least <= value < np.inf and gradient @ leg.step >= 0)

    def _turning_point(self, leg: _Leg, beyond: float) -> float:
        inside = 0.0
        for _ in range(60):
            middle = (inside + beyond) / 2
            inside, beyond = (middle, beyond) if self._advances(leg, middle) else (inside, middle)
        return inside

    def _turn(self, wanted: float) -> None:
        """Take a new leg from the last maximum, or finish at the end of the function's range."""
        (start, gradient), turn = self._outward(self.path[-1].point), None

        def level(leg: _Leg, distance: float) -> bool:
            return abs(self._outward(leg.at(distance))[0] - start) <= RESOLUTION * abs(start)

        for leg in self._legs(gradient):
            in_logs = np.abs(leg.step[self.profiler.layout.logarithmic]).max(initial=1e-300)
            distance = min(wanted, _LONGEST_LOG_STEP / in_logs)
            while level(leg, distance) and not self._is_far(leg.at(distance)):
                distance += min(distance, _LONGEST_LOG_STEP / in_logs)
            if level(leg, distance):
                continue
            if not self._advances(leg, distance):
                distance = self._turning_point(leg, distance)
                if distance <= _SHORT or level(leg, 0.9 * distance):
                    turn = turn if level(leg, distance) else (leg, distance)
                    continue
                distance *= 0.9
            self._leg, self.inside, self.t = leg, 0.0, distance
            return
        values = [start] * 3
        if turn:
            leg, distance = turn
            values = [self._outward(leg.at(distance * (1 - gap)))[0] for gap in (1e-2, 1e-4, 1e-6)]
        self._finish_at_limit(*values)

    def _finish_at_limit(self, first: float, second: float, third: float) -> None:
        """The function has a bound if its values, on the way to the limit, are converging."""
        if third - second > max(0.5 * (second - first), RESOLUTION * abs(third)):
            self.status = "open"
            return
        vanishing = abs(third) < abs(third - first) / 10
        self.status, self.end = "edge", np.array([0.0 if vanishing else self._sign * third + 0.0])
