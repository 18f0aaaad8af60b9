"""Test whether the log-likelihood falls away from a peak as its curvature says it should."""

from typing import Any

import numpy as np

from mlefit._base import Array
from mlefit._climb.ascent import FLAT, Peaks, ascend
from mlefit._likelihood.lockstep import batched
from mlefit._likelihood.protocol import Likelihood
from mlefit._verdict.noise import UNRESOLVED, rounding, sets_or_first, total_noise

CONVERGED = 1e-3  # the largest remaining step, in standard errors
NARROW = 1e-4  # an eigenvalue, below which a straight line says little about a curved ridge
_LEAST_FALL = 0.1  # of that predicted, without which a crest is still rising or level
_VAGUE = 2.0  # a standard error on the log scale
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(5)


def _relative_drops(
    likelihood: Likelihood,
    points: Array,
    sets: Array,
    value: Array,
    moves: Array,
    slope: Array,
    t: Array,
) -> Array:
    """The fall on both sides, `t` standard errors out along each move, over the predicted fall."""
    offsets = np.array([[1.0], [-1.0]]) * t
    probes = points + offsets[:, :, None] * moves
    values = likelihood.values(
        probes.reshape(-1, points.shape[1]), np.concatenate([sets, sets])
    ).reshape(2, -1)
    return (value + offsets * slope - values) / (t**2 / 2)


def _agree(drops: Array, within: float | Array) -> Array:
    ahead, behind = drops - 1
    return (np.abs(ahead + behind) < 2 * within) & (np.maximum(np.abs(ahead), np.abs(behind)) < 0.5)


@batched
def regular(likelihood: Likelihood, peaks: Peaks, sets: Array | None) -> Array:
    """Whether each peak is a converged maximum with a curvature that can be believed."""
    sets = sets_or_first(sets, len(peaks))
    definite = np.isfinite(peaks.value) & (peaks.strength > FLAT).all(axis=1)
    passed = definite & (peaks.distance < CONVERGED)
    if not likelihood.size:
        return passed
    # A bounded parameter that is hardly determined may have run to where its formula is noise.
    variances = np.vecdot(peaks.basis, peaks.basis)
    vague = (variances > _VAGUE**2) @ likelihood.layout.logarithmic
    passed &= ~vague
    if len(at := np.flatnonzero(passed)):
        passed[at] = _passes_at_a_glance(likelihood, peaks if passed.all() else peaks[at], sets[at])
    if len(at := np.flatnonzero(definite & ~passed & (peaks.distance < 1))):
        noise = rounding(likelihood, peaks.points[at], sets[at], peaks.value[at])
        if len(own := np.flatnonzero(vague[at])):
            noise[own] = total_noise(likelihood, peaks.points[at[own]], sets[at[own]])
        sound = sound_directions(likelihood, peaks[at], sets[at], noise).all(axis=1)
        passed[at] = sound & converged(peaks[at], noise) & (noise < UNRESOLVED)
    return passed


def converged(peaks: Peaks, noise: Array) -> Array:
    """Whether the remaining step is negligible, or as short as rounding allows."""
    return peaks.distance**2 < np.maximum(CONVERGED**2, 20 * noise)


def _passes_at_a_glance(likelihood: Likelihood, peaks: Peaks, sets: Array) -> Array:
    """Two evaluations settle most fits: one bad direction spoils a blend of them all."""
    size = likelihood.size
    # Mix the coordinates in uneven shares: equal shares of two eigenvectors can cancel one.
    shares = (1 + 0.3 * np.sin(np.arange(size) * 2.4 + 1)) * (-1.0) ** np.arange(size)
    blend = ((shares * peaks.scale)[:, None] @ peaks.basis)[:, 0] * np.sqrt(peaks.strength)
    blend /= np.sqrt((blend**2).sum(axis=1, keepdims=True))
    moves, slope = (peaks.basis @ blend[:, :, None])[:, :, 0], (peaks.slope * blend).sum(axis=1)
    drops = _relative_drops(
        likelihood, peaks.points, sets, peaks.value, moves, slope, np.ones(len(sets))
    )
    coarse = (np.spacing(np.abs(peaks.points)) * peaks.scale).max(axis=1) > 1e-4
    return _agree(drops, 0.1 / size) & ~coarse & (peaks.strength.min(axis=1) > 1e-9)


@batched
def sound_directions(
    likelihood: Likelihood, peaks: Peaks, sets: Array | None, noise: Array
) -> Array:
    """Which of each peak's directions have the curvature that the Hessian gives them.

    A skewed or curved likelihood agrees with its quadratic close in, if not one standard error
    out. Along a ridge or an asymptote, the distance at which it would is lost in rounding.
    """
    owners = sets_or_first(sets, len(peaks))
    sound: Any = ~peaks.basis.any(axis=1)
    peak, column = np.nonzero(~sound & (peaks.strength > FLAT))
    moves, slope = peaks.basis[peak, :, column], peaks.slope[peak, column]
    left = np.where(peaks.distance < CONVERGED, peaks.distance, 0)
    nearest = np.maximum(np.sqrt(500 * noise), np.maximum(10 * left, 1e-5))[peak]

    def drops(at: Array, t: Array) -> Array:
        whose = peak[at]
        here = peaks.points[whose], owners[whose], peaks.value[whose]
        return _relative_drops(likelihood, *here, moves[at], slope[at], t)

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
    straight, at = good.copy(), np.flatnonzero(good)
    at = at[~_agree(drops(at, np.ones(len(at))), 0.25)]
    good[at] = _curvature_explains(likelihood, peaks[peak[at]], owners[peak[at]], moves[at])
    # Beside a curved crest a straight line misleads both ways, so there the profile decides.
    doubted = ~straight
    doubted[at] = good[at]
    weakest = peaks.strength.argmin(axis=1)[peak] == column  # the profile would slide along that
    at = np.flatnonzero(doubted & weakest & (peaks.strength[peak, column] < NARROW))
    falls = _crest_drops(likelihood, peaks[peak[at]], owners[peak[at]], moves[at], noise[peak[at]])
    good[at] = np.where(straight[at], (falls > _LEAST_FALL).all(axis=0), _agree(falls, 0.1))
    sound[peak, column] = good
    return sound


def leading_coordinate(logarithmic: Array, scale: Array, direction: Array) -> int:
    """The coordinate to hold so as to stop a direction: if it can be, one that may run off."""
    shares = np.abs(np.nan_to_num(scale * direction))
    eligible = logarithmic & (shares > 0.1 * shares.max())
    return int((np.abs(direction) * eligible if eligible.any() else shares).argmax())


def _crest_drops(
    likelihood: Likelihood, peaks: Peaks, sets: Array, moves: Array, noise: Array
) -> Array:
    """The profile's fall on both sides along each move, over the predicted fall."""
    if not len(moves):
        return np.zeros((2, 0))
    logarithmic, held = likelihood.layout.logarithmic, np.asarray(~peaks.basis.any(axis=2))
    for own, scale, move in zip(held, peaks.scale, moves):
        own[leading_coordinate(logarithmic, scale, move)] = True
    near = 0.1 / np.maximum(np.abs(moves * logarithmic).max(axis=1), 1)
    t = np.minimum(np.maximum(near, np.sqrt(2000 * noise)), 1)
    starts = np.concatenate([peaks.points + side * t[:, None] * moves for side in (1, -1)])
    ends = ascend(likelihood, starts, np.tile(sets, 2), np.tile(held, (2, 1)), max_iterations=50)
    return (peaks.value - ends.value.reshape(2, -1) + 4 * noise) / (t**2 / 2)


def _curvature_explains(likelihood: Likelihood, peaks: Peaks, sets: Array, moves: Array) -> Array:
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
        fall[far] = top[far] - likelihood.values(points[far] + moves[far], sets[far])
    explained = -(np.tile(peaks.gradient, (2, 1)) * moves).sum(axis=1)
    for node, weight in zip((_NODES + 1) / 2, _WEIGHTS / 2):
        bend = likelihood.derivatives(points + node * moves, sets, moves[:, :, None]).hessian[
            :, 0, 0
        ]
        explained -= weight * (1 - node) * bend
    # A side that has risen again has met another peak, which says nothing about this one.
    missing = np.where(fall > 0, np.abs(fall - explained), 0).reshape(2, count).sum(axis=0)
    return ~(missing > 0.3 * np.abs(fall).reshape(2, count).sum(axis=0))
