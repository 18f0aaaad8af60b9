"""Stretches of a range that are even in the log of the distance from an end, and their rules."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from mlefit._base import Array
from mlefit.special._integration import chebyshev_rule

# Takes a row of points for each of some rows, and the indexes of those rows.
LogDensity = Callable[[Array, Array], Array]

NODES = 33
_POSITIONS, _WEIGHTS, _LAST_TERMS = chebyshev_rule(NODES)
_CELLS = np.arange(NODES) + 0.5
_GENTLE = 0.5  # a change in log mass from one count to the next


class Panels(NamedTuple):
    """The points `origin + sign * distance`, for distances from `near` to `far`."""

    row: Array
    origin: Array
    sign: Array
    near: Array
    far: Array

    @classmethod
    def join(cls, batches: Sequence["Panels"]) -> "Panels":
        return cls(*map(np.concatenate, zip(*batches)))

    def at(self, which: Array) -> "Panels":
        return Panels(*[field[which] for field in self])

    def divided(self, parts: int, discrete: bool) -> "Panels":
        ends = self.spread(np.arange(parts + 1) / parts)[0]
        ends = np.rint(ends) if discrete else ends
        ends[:, 0], ends[:, -1] = self.near, self.far
        owner, place = np.nonzero(ends[:, 1:] > ends[:, :-1])
        return self.at(owner)._replace(near=ends[owner, place], far=ends[owner, place + 1])

    def spread(self, positions: Array) -> tuple[Array, Array]:
        """Distances at positions from 0 to 1 on the log scale, and that scale's length."""
        near = self.near[:, None]
        length = np.log1p((self.far[:, None] - near) / near)
        return near + near * np.expm1(length * positions), length

    def points(self, distances: Array) -> Array:
        return self.origin[:, None] + self.sign[:, None] * distances


class Rule(NamedTuple):
    """Points in each panel, whose masses are the `weights` times exp(`top`)."""

    panels: Panels
    points: Array
    weights: Array
    top: Array

    def at(self, which: Array) -> "Rule":
        return Rule(self.panels.at(which), self.points[which], self.weights[which], self.top[which])


def finite_logs(log_density: LogDensity, points: Array, rows: Array) -> Array:
    """NaN and infinity count as no mass."""
    logs = log_density(points, rows)
    return np.where(logs < np.inf, logs, -np.inf)


def apply_rule(
    log_density: LogDensity, panels: Panels, discrete: bool
) -> tuple[Rule, Array, Array]:
    """The rule, the log of the integrand at its nodes, and its error in units of exp(top)."""
    distances, length = panels.spread(_POSITIONS)
    stretch = distances * length
    if discrete:
        return _summed(log_density, panels, distances, stretch)
    points = panels.points(distances)
    logs = finite_logs(log_density, points, panels.row) + np.log(stretch)
    top, heights = _relative(logs)
    return Rule(panels, points, heights * _WEIGHTS, top), logs, _error(heights)


def _relative(logs: Array) -> tuple[Array, Array]:
    top = logs.max(axis=1)
    return top, np.exp(logs - np.maximum(top, -1e308)[:, None])


def _error(heights: Array) -> Array:
    return np.abs(_LAST_TERMS @ heights.T).max(axis=0)


def _summed(
    log_density: LogDensity, panels: Panels, distances: Array, stretch: Array
) -> tuple[Rule, Array, Array]:
    """Few counts are added up. Over many, a parabola through each three is integrated."""
    width = (panels.far - panels.near)[:, None]
    exact = width <= NODES
    between = panels.points(np.where(exact, panels.near[:, None] + _CELLS, distances))
    points = np.rint(between)
    masses = finite_logs(log_density, points, panels.row)
    logs = masses + np.log(np.where(exact, width > _CELLS, stretch))
    top, heights = _relative(logs)
    weights = np.where(exact, heights, heights * _WEIGHTS)
    if exact.all():
        return Rule(panels, points, weights, top), logs, np.zeros(len(top))
    below, above = (finite_logs(log_density, points + k, panels.row) - masses for k in (-1, 1))
    gentle, offset = (
        ~exact & (np.abs(below) < _GENTLE) & (np.abs(above) < _GENTLE),
        between - points,
    )
    bend = offset**2 / 2 - 1 / 24
    shares = 1 - 2 * bend, np.exp(below) * (bend - offset / 2), np.exp(above) * (bend + offset / 2)
    own, *sides = (np.where(gentle, share, k == 0) for k, share in enumerate(shares))
    error = _error(heights * (own + sum(sides))) * ~exact[:, 0]
    weights = np.hstack([weights * share for share in (own, *sides)])
    return Rule(panels, np.hstack([points, points - 1, points + 1]), weights, top), logs, error


def hidden_height(logs: Array) -> Array:
    """How high a peak could rise unseen beside a panel's highest node."""
    middle = logs.argmax(axis=1).clip(1, NODES - 2)[:, None] + np.arange(-1, 2)
    (a, b, c), (x, y, z) = np.take_along_axis(logs, middle, 1).T, _POSITIONS[middle].T
    left, right = (b - a) / (y - x), (c - b) / (z - y)
    bend = (left - right) / (z - x)
    vertex = (x + y + left / bend) / 2
    rise = bend * (vertex - y) ** 2
    inside = (bend > 0) & (vertex > x) & (vertex < z) & (bend * (z - x) ** 2 > 8)
    return np.where(inside, b + 3 * rise, -np.inf)
