"""Recognise a log-likelihood that rises without limit.

Such a climb ends only where floating point does: the last digit of a parameter comes to matter,
or a parameter runs out of range while the slope is still steep.
"""

import numpy as np

from mlefit._base import Array
from mlefit._problem.problem import Problem
from mlefit._solve.probes import UNRESOLVED, rounding
from mlefit._solve.solution import NO_MAXIMUM, Finding, Solution


def find_spike(problem: Problem, point: Array) -> Solution | None:
    """The verdict on a point, if it is on a spike."""
    layout = problem.layout
    value, gradient, _ = (part[0] for part in problem.derivatives(point[None]))
    noise = _noise(problem, point[None])[0]
    natural, logarithmic = layout.natural(point), layout.logarithmic
    gap = np.minimum(natural - layout.entries.low, layout.entries.high - natural)
    touching = (layout.owners >= 0) & (gap < 1e-12 * np.abs(natural))[layout.owners]
    extreme = np.abs(point) > np.where(logarithmic, 150, 1e60)
    pushing = ~(gradient * np.where(logarithmic, np.sign(point), point) < 1e-2)
    culprits = (touching | extreme) & pushing
    if not culprits.any() and not noise > UNRESOLVED:
        return None
    if not culprits.any():
        # Blame the scales whose collapse made rounding matter, or failing that what it hits.
        logs = np.eye(problem.size)[logarithmic]
        eased = _noise(problem, point + 8 * np.r_[logs, -logs]).reshape(2, -1)
        culprits[logarithmic] = eased.min(axis=0, initial=np.inf) < noise / 100
    if not culprits.any():
        nudges = 4 * np.diag(np.spacing(np.abs(point)))
        changes = np.abs(problem.values(point + np.r_[nudges, -nudges]) - value).reshape(2, -1)
        changes = np.where(np.isfinite(changes), changes, 0).max(axis=0)
        culprits = changes >= changes.max() / 10
    entries = {e for at in np.flatnonzero(culprits) for e in layout.entries_of(at, point)}
    finding = Finding(NO_MAXIMUM, tuple(sorted(entries)), unbounded=True)
    return Solution(point, float(value), np.zeros((problem.size,) * 2), (finding,))


def _noise(problem: Problem, points: Array) -> Array:
    values = problem.values(points)
    noise = rounding(problem, points, np.zeros(len(points), dtype=int), values)
    return np.where(np.isfinite(values), noise, np.inf)
