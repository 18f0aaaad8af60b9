"""Come close to a maximum on gradients alone, where each Hessian costs many of them."""

import numpy as np

from mlefit._base import EPSILON, Array
from mlefit._climb.ascent import ascend
from mlefit._climb.curvature import ILL_CONDITIONED
from mlefit._likelihood.protocol import Landscape, Likelihood

_MOST_STEPS = 40
_MOST_HALVINGS = 8
_LONGEST_LOG_STEP = 2.0
_COSTLY_HESSIAN = 10  # gradients


def head_start(likelihood: Likelihood, points: Array, tolerance: float) -> Array:
    """If Hessians are costly, each point after an approach that takes only the one there."""
    if likelihood.hessian_cost < _COSTLY_HESSIAN:
        return points
    peaks, points = ascend(likelihood, points, max_iterations=0), points.copy()
    sound = (np.abs(peaks.strength) > ILL_CONDITIONED).all(axis=1) & np.isfinite(peaks.value)
    for k in np.flatnonzero(sound):
        points[k] = approach(likelihood, points[k], peaks.basis[k], tolerance)
    return points


def approach(landscape: Landscape, point: Array, basis: Array, tolerance: float) -> Array:
    """L-BFGS, in the directions that a rough Hessian whitens, for as long as it gets on."""

    def evaluate(at: Array) -> tuple[float, Array]:
        value, gradient = landscape.gradients(at[None])
        return value[0], gradient[0] @ basis

    history: list[tuple[Array, Array]] = []
    (value, slope), before = evaluate(point), np.nan
    for _ in range(_MOST_STEPS):
        direction = _corrected(slope, history)
        if not (distance := np.sqrt(direction @ slope)) > 0:
            break
        step = basis @ direction
        if distance * min(1, 1.5 * distance / before) < tolerance:  # at the rate so far
            return point + step
        length = 1 / max(1, np.abs(step * landscape.layout.logarithmic).max() / _LONGEST_LOG_STEP)
        for _ in range(_MOST_HALVINGS):
            new_value, new_slope = evaluate(point + length * step)
            rises = new_value > value - 100 * EPSILON * abs(value)
            if rises and np.isfinite(new_slope).all():
                break
            length /= 3
        else:
            break
        if direction @ (slope - new_slope) > 0:
            history.append((length * direction, slope - new_slope))
        point, value, slope, before = point + length * step, new_value, new_slope, distance
    return point


def _corrected(slope: Array, history: list[tuple[Array, Array]]) -> Array:
    """The two-loop recursion over past steps and the changes in slope that they made."""
    shares = []
    for step, change in reversed(history):
        shares.append(step @ slope / (step @ change))
        slope = slope - shares[-1] * change
    if history:
        step, change = history[-1]
        slope = slope * (step @ change / (change @ change))
    for (step, change), share in zip(history, reversed(shares)):
        slope = slope + (share - change @ slope / (step @ change)) * step
    return slope
