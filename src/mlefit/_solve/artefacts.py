"""Tell maxima from hills that the error of a coarse integral has raised."""

import numpy as np

from mlefit._base import Array
from mlefit._climb.approach import head_start
from mlefit._climb.ascent import Peaks, ascend
from mlefit._likelihood.protocol import Likelihood
from mlefit._verdict.solution import SAME_HEIGHT

_LIFTED, _HIGHER = 1.0, 0.01  # in log-likelihood
_ITERATIONS, _TOLERANCE = 24, 0.03


def are_genuine(likelihood: Likelihood, peaks: Peaks, leader: Peaks | None) -> Array:
    """False for each end that the error lifts, unless a finer climb from it beats the leader."""
    genuine = np.ones(len(peaks), dtype=bool)
    if leader is None or (finer := likelihood.finer()) is None:
        return genuine
    if (np.abs(peaks.value - leader.value) < SAME_HEIGHT).all():
        return genuine
    both = Peaks.join([leader, peaks])
    lifts = both.value - finer.values(both.points)
    if len(at := np.flatnonzero(lifts[1:] > np.maximum(lifts[0], 0) + _LIFTED)):
        starts = head_start(finer, both.points[np.r_[0, at + 1]], _TOLERANCE)
        ends = ascend(finer, starts, max_iterations=_ITERATIONS, tolerance=_TOLERANCE)
        # A climb seeks out the error of the rule that it is on, so another judges where it ends.
        heights = (finer.finer() or finer).values(ends.points)
        genuine[at] = heights[1:] > heights[0] + _HIGHER
    return genuine
