"""Climb a narrow, curved ridge, along which Newton's straight steps only crawl.

One coordinate, the pivot, leads. The others are carried on from the path so far, and then find
the crest again.
"""

import numpy as np

from mlefit._base import Array
from mlefit._climb.ascent import ascend
from mlefit._likelihood.protocol import Likelihood
from mlefit._verdict.asymptotes import Trail
from mlefit._verdict.noise import total_noise
from mlefit._verdict.spikes import find_spike
from mlefit._verdict.walks import tolerance

_MOST_STEPS, _MOST_SETBACKS = 80, 10
_ITERATIONS, _EASY = 40, 8  # to regain the crest
_SWEPT = 1e4  # a factor
_RUN_UP = np.array([17.0, 16.0])  # in logs
_ON_THE_CREST = 1e-3  # standard errors
_FAR = 2.0  # in logs: a ridge that still rises after this, until it is lost in rounding, has no top


def follow_ridge(likelihood: Likelihood, behind: Array, ahead: Array, pivot: int) -> Trail | Array:
    """The highest point on from two on the crest, or the trail if the rise only fades away."""
    layout = likelihood.layout
    held, is_log = (np.arange(len(ahead)) == pivot)[None], layout.logarithmic[pivot]
    path, value = [behind, ahead], float(likelihood.values(ahead[None])[0])
    step, setbacks = ahead[pivot] - behind[pivot], 0
    for _ in range(_MOST_STEPS):
        longest = 1.0 if is_log else max(abs(path[-1][pivot]), abs(step))
        step = np.clip(step, -longest, longest)
        guesses = _guesses(path, pivot, step)
        guess = guesses[[likelihood.values(guesses).argmax()]]
        peak = ascend(
            likelihood, guess, None, held, max_iterations=_ITERATIONS, tolerance=_ON_THE_CREST / 10
        )
        gain, noise = peak.value[0] - value, total_noise(likelihood, peak.points)[0]
        on_crest = peak.distance[0] ** 2 < max(_ON_THE_CREST**2, 20 * noise) and np.isfinite(gain)
        if on_crest and gain < -tolerance(noise):
            return path[-1]
        if not on_crest and not gain > tolerance(noise):
            step, setbacks = step / 3, setbacks + 1
            if setbacks > _MOST_SETBACKS:
                break
            continue
        if gain < tolerance(noise) and (abs(step) > longest / 4 or _swept_away(path)):
            if len(path) < 3:
                path.append(peak.points[0])
            return Trail(np.array(path), pivot)
        path.append(peak.points[0])
        value = float(peak.value[0])
        step *= 2 if peak.iterations[0] < _EASY else 1
        if layout.extreme(path[-1]).any() or layout.at_last_digits(path[-1])[pivot]:
            break
        if not on_crest and find_spike(likelihood, path[-1], noise):
            return path[-1]
    first, last = path[0][pivot], path[-1][pivot]
    travelled = abs(last - first) if is_log else np.log(abs(last / first))
    far = travelled > _FAR or _swept_away(path)
    return Trail(np.array(path), pivot) if far and len(path) > 2 else path[-1]


def retrace(likelihood: Likelihood, point: Array, pivot: int) -> Trail | Array:
    """Come up again to a bound that a climb has reached, where only rounding could be seen."""
    held, starts = np.tile(np.arange(len(point)) == pivot, (2, 1)), np.tile(point, (2, 1))
    starts[:, pivot] -= np.sign(point[pivot]) * _RUN_UP
    behind, ahead = ascend(likelihood, starts, None, held, max_iterations=5 * _ITERATIONS).points
    return follow_ridge(likelihood, behind, ahead, pivot)


def _swept_away(path: list[Array]) -> bool:
    """Whether a coordinate that follows the pivot has grown all the way, and beyond all measure."""
    sizes = np.abs(path)
    return bool(((np.diff(sizes, axis=0) > 0).all(axis=0) & (sizes[-1] > _SWEPT * sizes[1])).any())


def _guesses(path: list[Array], pivot: int, step: float) -> Array:
    """Points one step on: with the rest unmoved, in a straight line, and growing exponentially."""
    last, length = path[-1], path[-1][pivot] - path[-2][pivot]
    change = last - path[-2]
    moves = [0 * change, change * (step / length)]
    if len(path) > 2:
        earlier = path[-2] - path[-3]
        rate = np.log(change / earlier * (earlier[pivot] / length)) / (
            (length + earlier[pivot]) / 2
        )
        growing = change * np.expm1(rate * step) / -np.expm1(-rate * length)
        moves.append(np.where(np.isfinite(growing), growing, moves[1]))
    guesses = last + np.array(moves)
    guesses[:, pivot] = last[pivot] + step
    return guesses
