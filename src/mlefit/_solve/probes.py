"""Test whether the log-likelihood falls away from a peak as its curvature says it should."""

from typing import Any

import numpy as np

from mlefit._base import EPSILON, Array
from mlefit._problem.problem import Problem
from mlefit._solve.ascent import FLAT, Peaks

CONVERGED = 1e-3  # the largest remaining step, in standard errors
UNRESOLVED = 0.1  # rounding that moves the log-likelihood by this much leaves nothing to measure


def rounding(problem: Problem, points: Array, sets: Array, value: Array) -> Array:
    """How far the log-likelihood moves when the last digits of the parameters do."""
    count, size = points.shape
    signs = np.where(np.random.default_rng(0).random((3, size)) < 0.5, -1, 1) * [[1], [2], [3]]
    unit = np.spacing(np.maximum(np.abs(points), problem.layout.logarithmic))
    nudged = points[:, None] + np.r_[signs, -signs] * unit[:, None]
    values = problem.values(nudged.reshape(6 * count, size), sets.repeat(6)).reshape(count, 6)
    changes = np.where(np.isfinite(values), np.abs(values - value[:, None]), 0)
    return np.maximum(changes.max(axis=1), 4 * EPSILON * (1 + np.abs(value)))


def _relative_drops(
    problem: Problem, points: Array, sets: Array, value: Array, moves: Array, slope: Array, t: Array
) -> Array:
    """The fall on both sides, `t` standard errors out along each move, over the predicted fall."""
    offsets = np.array([[1.0], [-1.0]]) * t
    probes = points + offsets[:, :, None] * moves
    values = problem.values(probes.reshape(-1, points.shape[1]), np.tile(sets, 2)).reshape(2, -1)
    return (value + offsets * slope - values) / (t**2 / 2)


def _agree(drops: Array, within: float | Array) -> Array:
    return (np.abs(drops.mean(axis=0) - 1) < within) & (np.abs(drops - 1) < 0.5).all(axis=0)


def regular(problem: Problem, peaks: Peaks, sets: Array) -> Array:
    """Whether each peak is a converged maximum with a curvature that can be believed."""
    definite = np.isfinite(peaks.value) & (peaks.strength > FLAT).all(axis=1)
    passed = definite & (peaks.distance < CONVERGED)
    if not problem.size:
        return passed
    if len(at := np.flatnonzero(passed)):
        passed[at] = _passes_at_a_glance(problem, peaks[at], sets[at])
    if len(at := np.flatnonzero(definite & ~passed & (peaks.distance < 1))):
        noise = rounding(problem, peaks.points[at], sets[at], peaks.value[at])
        sound = sound_directions(problem, peaks[at], sets[at], noise).all(axis=1)
        passed[at] = sound & converged(peaks[at], noise) & (noise < UNRESOLVED)
    return passed


def converged(peaks: Peaks, noise: Array) -> Array:
    """Whether the remaining step is negligible, or as short as rounding allows."""
    return peaks.distance**2 < np.maximum(CONVERGED**2, 20 * noise)


def _passes_at_a_glance(problem: Problem, peaks: Peaks, sets: Array) -> Array:
    """Two evaluations settle most fits: one bad direction spoils a blend of them all."""
    size = problem.size
    # Mix the coordinates in uneven shares: equal shares of two eigenvectors can cancel one.
    shares = (1 + 0.3 * np.sin(np.arange(size) * 2.4 + 1)) * (-1.0) ** np.arange(size)
    blend = ((shares * peaks.scale)[:, None] @ peaks.basis)[:, 0] * np.sqrt(peaks.strength)
    blend /= np.sqrt((blend**2).sum(axis=1, keepdims=True))
    moves, slope = (peaks.basis @ blend[:, :, None])[:, :, 0], (peaks.slope * blend).sum(axis=1)
    drops = _relative_drops(
        problem, peaks.points, sets, peaks.value, moves, slope, np.ones(len(sets))
    )
    coarse = (np.spacing(np.abs(peaks.points)) * peaks.scale).max(axis=1) > 1e-4
    return _agree(drops, 0.1 / size) & ~coarse & (peaks.strength.min(axis=1) > 1e-9)


def sound_directions(problem: Problem, peaks: Peaks, sets: Array, noise: Array) -> Array:
    """Which of each peak's directions have the curvature that the Hessian gives them.

    A skewed or curved likelihood agrees with its quadratic close in, if not one standard error
    out. Along a ridge or an asymptote, the distance at which it would is lost in rounding.
    """
    sound: Any = ~peaks.basis.any(axis=1)
    peak, column = np.nonzero(~sound & (peaks.strength > FLAT))
    moves, slope = peaks.basis[peak, :, column], peaks.slope[peak, column]
    left = np.where(peaks.distance < CONVERGED, peaks.distance, 0)
    nearest = np.maximum(np.sqrt(500 * noise), np.maximum(10 * left, 1e-5))[peak]

    def drops(at: Array, t: Array) -> Array:
        whose = peak[at]
        here = peaks.points[whose], sets[whose], peaks.value[whose]
        return _relative_drops(problem, *here, moves[at], slope[at], t)

    good = np.zeros(len(peak), dtype=bool)
    for factor in (1, 10, 100):
        at = np.flatnonzero(~good)
        t = np.minimum(factor * nearest[at], np.maximum(1, nearest[at] / 2))
        within = 0.02 + np.minimum(8 * noise[peak[at]] / t**2, 0.3)
        near = drops(at, t)
        good[at] = _agree(near, within)
        # A straight line leaves a sharply curved valley at once; extrapolate that quartic away.
        steep = ~good[at] & (near.mean(axis=0) > 1) & (near.mean(axis=0) < 100)
        far = drops(at[steep], 2 * t[steep]).mean(axis=0)
        good[at[steep]] = np.abs((4 * near[:, steep].mean(axis=0) - far) / 3 - 1) < within[steep]
    at = np.flatnonzero(good)
    at = at[~_agree(drops(at, np.ones(len(at))), 0.25)]
    good[at] = _curvature_explains(problem, peaks[peak[at]], sets[peak[at]], moves[at])
    sound[peak, column] = good
    return sound


def _curvature_explains(problem: Problem, peaks: Peaks, sets: Array, moves: Array) -> Array:
    """Whether integrating the curvature along each move gives the fall. Kinks add to it unseen."""
    if not len(moves):
        return np.zeros(0, dtype=bool)
    count = len(moves)
    moves, points = np.r_[moves, -moves], np.tile(peaks.points, (2, 1))
    sets, top = np.tile(sets, 2), np.tile(peaks.value, 2)
    fall = np.full(2 * count, np.inf)
    for _ in range(20):
        if not len(far := np.flatnonzero(~(fall < 1))):
            break
        moves[far] /= 1.5
        fall[far] = top[far] - problem.values(points[far] + moves[far], sets[far])
    nodes, weights = np.polynomial.legendre.leggauss(5)
    explained = -(np.tile(peaks.gradient, (2, 1)) * moves).sum(axis=1)
    for node, weight in zip((nodes + 1) / 2, weights / 2):
        bend = problem.derivatives(points + node * moves, sets, moves[:, :, None]).hessian[:, 0, 0]
        explained -= weight * (1 - node) * bend
    # A side that has risen again has met another peak, which says nothing about this one.
    missing = np.where(fall > 0, np.abs(fall - explained), 0).reshape(2, count).sum(axis=0)
    return ~(missing > 0.3 * np.abs(fall).reshape(2, count).sum(axis=0))
