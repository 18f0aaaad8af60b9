"""Find where a density has its mass, and integrate it there to a tolerance.

A range is cut at its hints, and each piece is covered from its ends by rays, in the log of the
distance from that end. So a singularity at an end, or a heavy tail, is a smooth exponential, and
what lies beyond a ray is its extrapolation. Scouts along each ray show which panels matter. Those
are divided until their Chebyshev series have died away, and none could hide a peak between nodes.
SciPy's rules do not serve: they see a narrow peak as zeros, where its logarithm shows the way.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mlefit._backend.quadrature.panels import (
    NODES,
    LogDensity,
    Panels,
    Rule,
    apply_rule,
    hidden_height,
)
from mlefit._base import Array
from mlefit.special._integration import ESCAPED, FARTHEST, NEAREST, NEAREST_RELATIVE

_PARTS = 4  # into which a panel is divided
_MOST_ROUNDS = 40
_MOST_PANELS = 1024  # of one row in one round
_INVISIBLE = 28.0  # mass this many logs below the total does not change it
_STRAIGHT = 0.2  # a change in the slope of the log mass, across which panels are joined
_LEAST_DECAY = 1e-6  # of a tail's power, to tell it from that of 1 / x
_COARSE_LOG = -1e12  # log-densities below this are rounded too coarsely to show a decay
_LOG_DISTANCES = np.r_[2.0:21:2, 24, 28, 33, 40, 60, 100, 200, 350, 700]
_MESH = np.exp(np.r_[-_LOG_DISTANCES[::-1], 0, _LOG_DISTANCES[:-1]])
_COUNT_MESH = (NODES - 1) * np.r_[0:5, 6, 8, 12, 16, 32 * 4.0 ** np.arange(23), _MESH[-5:]]


class Integral(NamedTuple):
    """By row. Where it diverges, the value and its error are infinite."""

    log_value: Array
    error: Array  # relative, and so also the error of `log_value`
    rules: list[Rule]  # whose masses add up to the values

    @property
    def diverges(self) -> Array:
        return self.log_value == np.inf


def integrate(
    log_density: LogDensity,
    low: ArrayLike,
    high: ArrayLike,
    hints: ArrayLike | None = None,
    *,
    discrete: bool = False,
    tolerance: float = 1e-9,
    negligible: float = 0.0,
    thorough: bool = False,
) -> Integral:
    """Each row's integral from `low` to `high`, which may be infinite. NaN counts as no mass.

    Args:
        hints: points near which there may be mass, for all rows or a row of them for each. Only
            a peak that is narrow and also hidden by other mass, or by a lack of any, needs one.
        discrete: sum over the whole numbers in the range, with its ends, instead.
        tolerance: the relative error to aim for.
        negligible: an absolute error that is not worth reducing.
        thorough: look closely even where the scouts see nothing.
    """
    with np.errstate(all="ignore"):
        low, high = np.broadcast_arrays(*np.atleast_1d(np.asarray(low, float), high))
        rays = _rays(low, high, np.asarray(() if hints is None else hints, float), discrete)
        totals, least = np.full((2, len(low)), -np.inf), np.log(negligible)
        panels, ends, escaped = _scout(log_density, rays, len(low), discrete, least, thorough)
        rules = _refine(log_density, panels, totals, discrete, np.log(tolerance / 4), least)
        if ends.any():
            rules.append(_remainders(log_density, rays, ends, discrete, totals))
        value, error = totals
        value[escaped] = np.inf
        relative = np.where(error == -np.inf, 0.0, np.exp(error - value))
        return Integral(value, np.where(value == np.inf, np.inf, relative), rules)


def _rays(low: Array, high: Array, hints: Array, discrete: bool) -> Panels:
    """One panel from each finite end of each piece, to its middle or to infinity."""
    ends = np.zeros((len(low), hints.shape[-1] + 3))
    ends[:, 3:] = np.where(np.isfinite(hints), hints, 0.0)
    if discrete:  # each whole number has the cell of width one around it
        low, high, ends = np.ceil(low) - 0.5, np.floor(high) + 0.5, np.rint(ends) - 0.5
    ends[:, 0], ends[:, 1] = low, high
    ends = np.sort(np.maximum(np.minimum(ends, high[:, None]), low[:, None]))
    half = ends[:, 1:] / 2 - ends[:, :-1] / 2
    origins = np.array([ends[:, :-1], ends[:, 1:]])
    reaches = np.array([np.ceil(half), np.floor(half)] if discrete else [half, half])
    side, row, _ = at = np.nonzero(np.isfinite(origins) & (reaches > 0))
    origin, reach = origins[at], reaches[at]
    near = np.minimum(np.maximum(np.abs(origin) * NEAREST_RELATIVE, NEAREST), reach / 512)
    return Panels(row, origin, 1.0 - 2 * side, near * (not discrete), reach)


def _scout(
    log_density: LogDensity, rays: Panels, count: int, discrete: bool, least: float, thorough: bool
) -> tuple[Panels, Array, Array]:
    """The panels that matter, which rays have mass beyond each end, and the rows that diverge."""
    far = np.minimum(rays.far, FARTHEST)[:, None]
    distances = np.maximum(np.minimum(_COUNT_MESH if discrete else _MESH, far), rays.near[:, None])
    places = np.minimum(distances, far - 1) + 0.5 if discrete else distances
    scale = np.log(places + 0.5 * discrete)
    found = log_density(rays.points(places), rays.row) + scale
    logs, each = np.where(found < np.inf, found, -np.inf), np.arange(len(far))
    best, tops = logs.argmax(axis=1), np.full(count, -np.inf)
    np.maximum.at(tops, rays.row, logs[each, best])
    floor = np.maximum(tops - _INVISIBLE, least - 3)[rays.row, None]

    rises = logs[:, 1:] - logs[:, :-1]
    matters = (logs >= floor) & (logs > -np.inf)
    ends = np.array([matters[:, 0] & (not discrete), matters[:, -1] & (rays.far == np.inf)])
    peaked = (rises[:, :-1] > 0) & (rises[:, 1:] <= 0)
    matters[:, 1:-1] |= peaked & (logs[:, 1:-1] + 2 * (rises[:, :-1] - rises[:, 1:]) > floor)
    kept = matters[:, 1:] | matters[:, :-1] | (tops == -np.inf)[rays.row, None] | thorough
    kept &= distances[:, 1:] > distances[:, :-1]
    opens, closes = kept.copy(), kept.copy()
    if not (discrete or thorough):
        slopes = rises / (scale[:, 1:] - scale[:, :-1])
        joined = kept[:, 1:] & kept[:, :-1] & (np.abs(slopes[:, 1:] - slopes[:, :-1]) < _STRAIGHT)
        opens[:, 1:] &= ~joined
        closes[:, :-1] &= ~joined
    panels = rays.at(np.nonzero(opens)[0])._replace(
        near=distances[:, :-1][opens], far=distances[:, 1:][closes]
    )
    # A density that rises all the way has overflowed, or soon will.
    overflows = found[each, np.minimum(best + 1, logs.shape[1] - 1)] == np.inf
    rising = (overflows | (distances[each, best] > ESCAPED * (1 + np.abs(rays.origin)))) & matters[
        each, best
    ]
    return panels, ends, rays.row[rising & (rays.far == np.inf)]


def _refine(
    log_density: LogDensity,
    panels: Panels,
    totals: Array,
    discrete: bool,
    log_tolerance: float,
    least: float,
) -> list[Rule]:
    """Add to the logs of each row's integral and of its absolute error."""
    rules = []
    for rounds_left in range(_MOST_ROUNDS if len(panels.row) else -1, -1, -1):
        rule, logs, error = apply_rule(log_density, panels, discrete)
        mass, width = rule.weights.sum(axis=1), panels.far - panels.near
        parts, so_far = rule.top + np.log([mass, error]), totals[0].copy()
        np.logaddexp.at(so_far, panels.row, parts[0])
        allowed = np.maximum(so_far + log_tolerance, least)[panels.row]
        hides = hidden_height(logs) > allowed - _INVISIBLE / 4
        if (divide := (parts[1] > allowed) | hides).any():
            rounding = np.spacing(np.abs(panels.origin) + panels.far) / width
            divide &= (rounding < 1 / 64) & (hides | (error > mass * rounding))
            divide &= (width > NODES if discrete else True) & (rounds_left > 0)
            divide &= (np.bincount(panels.row, divide) * _PARTS <= _MOST_PANELS)[panels.row]
        if last := not divide.any():
            totals[0] = so_far
        else:
            rule, parts = rule.at(~divide), parts[:, ~divide]
            np.logaddexp.at(totals[0], rule.panels.row, parts[0])
        np.logaddexp.at(totals[1], rule.panels.row, parts[1])
        rules += [rule] * bool(len(rule.top))
        if last:
            break
        panels = panels.at(divide).divided(_PARTS, discrete)
    return rules


def _remainders(
    log_density: LogDensity, rays: Panels, ends: Array, discrete: bool, totals: Array
) -> Rule:
    """Add what lies nearer to an end, or farther out, than the panels go, as a power law."""
    outer, chosen = np.nonzero(ends)
    rays, outer = rays.at(chosen), outer == 1
    last = np.where(outer, FARTHEST, rays.near)
    ratio = np.where(outer, 2.0**-10, 8.0)
    points = rays.points(last[:, None] * ratio[:, None] ** np.arange(3))
    points = np.rint(points) if discrete else points
    distances = np.abs(points - rays.origin[:, None])
    logs = log_density(points, rays.row) + np.log(distances)
    decay, next_decay = (np.diff(logs) / np.abs(np.diff(np.log(distances)))).T
    value = logs[:, 0] + np.log(last / distances[:, 0]) * np.where(outer, -decay, decay)
    value = np.where(decay > _LEAST_DECAY, value - np.log(decay), np.inf)
    error = value + np.log(np.fmin(np.abs(decay / next_decay - 1), 1))
    # At an end, a rise may also be a peak narrower than the digits can resolve.
    unresolved = ~outer & (value == np.inf) & ~(np.abs(decay - next_decay) < 0.1)
    matters = (logs[:, 0] > _COARSE_LOG) & (distances[:, 0] > 0)
    value, error = np.where(matters, np.where(unresolved, logs[:, 0], [value, error]), -np.inf)
    for total, part in zip(totals, (value, error)):
        np.logaddexp.at(total, rays.row, part)
    # These weights give the mean of any parabola in the log of the distance.
    mean = np.where(decay > _LEAST_DECAY, -1 / (decay * np.abs(np.log(ratio))), 0)
    weights = np.transpose([mean**2 - 1.5 * mean + 1, 2 * (mean - mean**2), mean**2 - mean / 2])
    beyond = rays._replace(near=last * outer, far=np.where(outer, np.inf, last))
    return Rule(beyond, points, weights, value)
