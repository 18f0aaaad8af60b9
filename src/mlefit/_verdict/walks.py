"""Walk away from a point along a doubtful direction, and see what the log-likelihood does."""

from dataclasses import dataclass

import numpy as np

from mlefit._base import Array
from mlefit._climb.ascent import ascend
from mlefit._likelihood.protocol import Likelihood
from mlefit._verdict.noise import rounding

_NOTICEABLE = 1e-2


def tolerance(noise: float) -> float:
    """The least change in the log-likelihood that counts, given its rounding error."""
    return max(1e-7, 10 * noise)


@dataclass
class Side:
    """What one walk found. Distances are multiples of the walk's direction."""

    distance: float  # to where the straight line first leaves the level, or to its end
    straight: bool = False  # the straight line never leaves the level
    level: Array | None = None  # a distant point that is as high as the start
    higher: Array | None = None
    falls: bool = False  # by a finite amount, whatever the other coordinates do
    fades: bool = False  # and that fall dies away towards the start without ever reaching zero


@dataclass(frozen=True)
class Walker:
    """Walks from one point, at which rounding moves the log-likelihood by `noise`."""

    likelihood: Likelihood
    point: Array
    value: float
    noise: float
    max_iterations: int  # for re-maximising over the other coordinates

    @property
    def tolerance(self) -> float:
        return tolerance(self.noise)

    def departures(
        self, directions: Array, limits: Array, change: float = _NOTICEABLE
    ) -> tuple[Array, Array]:
        """How far along each straight line the value first changes so much, and its fall there."""
        change = max(change, 10 * self.tolerance)

        def falls(distances: Array) -> Array:
            return self.value - self.likelihood.values(self.point + distances[:, None] * directions)

        low, high = np.log(limits) - 150, np.log(limits)
        fall = falls(limits)
        for step in range(36):
            # Go on only where the change sets in so abruptly that it has been overshot.
            if step >= 16 and not (np.abs(fall) > 100 * change).any():
                break
            middle = (low + high) / 2
            found = falls(np.exp(middle))
            left = np.abs(found) > change
            low, high = np.where(left, low, middle), np.where(left, middle, high)
            fall = np.where(left, found, fall)
        distances = np.exp(high + 1e-9)  # clear of a step, which would pass for rounding
        fall = falls(distances)
        # Far along an asymptote a density's formula loses its digits; that is no change.
        ends = self.point + distances[:, None] * directions
        noise = rounding(self.likelihood, ends, None, self.value - fall)
        real = np.isinf(fall) | (np.abs(fall) > np.maximum(change, 10 * noise))
        return distances, np.where(real, fall, 0.0)

    def profile(self, guess: Array, pivot: int | None) -> tuple[Array, float, Array]:
        """The best point with the pivot as in `guess`, its fall, and the gradient there."""
        if pivot is not None and self.max_iterations:
            held = np.arange(len(guess))[None] == pivot
            end = ascend(
                self.likelihood, guess[None], None, held, max_iterations=self.max_iterations
            ).points
            guess = end[0]
        value, gradient = self.likelihood.derivatives(guess[None])[:2]
        return guess, self.value - float(value[0]), gradient[0]

    def walk(self, direction: Array, pivot: int | None, distance: float, fall: float) -> Side:
        """Follow the profile of a pivot on from where its straight line left the level."""
        side = Side(distance)
        if fall == 0:
            side.straight, side.level = True, self.point + distance / 2 * direction
            return side
        near, near_point = 0.0, self.point
        logarithmic = pivot is not None and self.likelihood.layout.logarithmic[pivot]
        for _ in range(14 if logarithmic else 8):
            guess = self._guess(direction, near, near_point, distance)
            point, fall, gradient = self.profile(guess, pivot)
            if abs(fall) > self.tolerance and not self._is_noise(point, fall):
                break
            near, near_point = distance, point
            if side.level is None or abs(fall) < self.tolerance / 10:
                side.level = point
            distance += min(7 * distance, 4) if logarithmic else 7 * distance
        else:
            return side
        if fall < 0:
            side.higher = point
        elif np.isfinite(fall):
            side.falls = True
            found = (distance, point, fall, gradient)
            side.fades = self._fades(direction, pivot, near, near_point, *found)
        return side

    def falls_steadily(self, move: Array, pivot: int) -> bool:
        """Whether the profile falls in proportion to the distance, unlike past a ridge's end."""
        half, whole = (self.profile(self.point + share * move, pivot)[1] for share in (0.5, 1))
        return 0.35 * whole < half < 0.65 * whole

    def _is_noise(self, point: Array, fall: float) -> bool:
        noise = rounding(self.likelihood, point[None], None, np.array([self.value - fall]))
        return bool(np.isfinite(fall) and abs(fall) < 10 * noise[0])

    def _guess(self, direction: Array, near: float, near_point: Array, distance: float) -> Array:
        """The better of carrying the path straight on, and setting off afresh from its end."""
        guesses = [near_point + (distance - near) * direction]
        if near:
            guesses.append(self.point + (near_point - self.point) * distance / near)
        return guesses[int(self.likelihood.values(np.array(guesses)).argmax())]

    def _fades(
        self,
        direction: Array,
        pivot: int | None,
        near: float,
        near_point: Array,
        distance: float,
        point: Array,
        fall: float,
        gradient: Array,
    ) -> bool:
        """Tell an asymptote from a maximum, or from the end of a ridge.

        Going back by three times the fall over its slope ends a linear or quadratic fall, but
        leaves a twentieth of an exponential one.
        """
        least, far = max(1e-4, 100 * self.tolerance), np.inf
        for _ in range(30):
            if least < fall < 300 * least or (far == np.inf and fall <= least):
                break
            if fall <= least:
                near, near_point = distance, point
            else:
                far = distance
            distance = (near + far) / 2
            guess = self._guess(direction, near, near_point, distance)
            point, fall, gradient = self.profile(guess, pivot)
        back = 3 * fall / -(gradient @ direction)
        if not 0 < back < 0.6 * distance:
            return False
        # A coordinate that ran to its bound on the way out may not return, so start afresh too.
        guesses = (
            point + (self.point - point) * back / distance,
            self.point + (distance - back) * direction,
        )
        return 1e-3 * fall < min(self.profile(guess, pivot)[1] for guess in guesses) < 0.6 * fall
