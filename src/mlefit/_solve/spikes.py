"""Recognise a log-likelihood that rises without limit.

Such a climb ends only where floating point does: the last digit of a parameter comes to matter,
or a parameter runs out of range while the slope is still steep.
"""

import numpy as np

from mlefit._base import Array
from mlefit._problem.jitter import formula_error
from mlefit._problem.problem import Problem
from mlefit._solve.probes import UNRESOLVED, rounding
from mlefit._solve.solution import NO_MAXIMUM, Finding, Solution


def find_spike(problem: Problem, point: Array) -> Solution | None:
    """The verdict on a point, if it is on a spike."""
    layout = problem.layout
    value, gradient, _ = (part[0] for part in problem.derivatives(point[None]))
    noise = total_noise(problem, point[None])[0]
    logarithmic = layout.logarithmic
    pushing = ~(gradient * np.where(logarithmic, np.sign(point), point) < 1e-2)
    culprits = layout.extreme(point) & pushing
    # Beside a bound other than zero, the entries run out of digits long before the coordinate.
    if len(far := np.flatnonzero(logarithmic & (np.abs(point) > 14))):
        back = point - 2 * np.sign(point) * np.eye(problem.size)[far]
        natural = layout.natural(point)
        unmoved = (np.abs(layout.natural(back) - natural) <= 1e-10 * np.abs(natural)).all(axis=1)
        culprits[far] |= unmoved & (value - problem.values(back) > 0.5)
    if not culprits.any() and not noise > UNRESOLVED:
        return None
    if not culprits.any():
        # Blame the scales whose collapse made rounding matter, or failing that what it hits.
        logs = np.eye(problem.size)[logarithmic]
        eased = total_noise(problem, point + 8 * np.r_[logs, -logs]).reshape(2, -1)
        culprits[logarithmic] = eased.min(axis=0, initial=np.inf) < noise / 100
    if not culprits.any():
        nudges = 4 * np.diag(np.spacing(np.abs(point)))
        changes = np.abs(problem.values(point + np.r_[nudges, -nudges]) - value).reshape(2, -1)
        changes = np.where(np.isfinite(changes), changes, 0).max(axis=0)
        culprits = changes >= changes.max() / 10
    entries = {e for at in np.flatnonzero(culprits).tolist() for e in layout.entries_of(at, point)}
    finding = Finding(NO_MAXIMUM, tuple(sorted(entries)), unbounded=True)
    return Solution(point, float(value), np.zeros((problem.size,) * 2), (finding,))


def total_noise(problem: Problem, points: Array) -> Array:
    """The rounding error in the log-likelihood, from the parameters or within the formula."""
    values = problem.values(points)
    noise = rounding(problem, points, np.zeros(len(points), dtype=int), values)
    noise = np.maximum(noise, formula_error(problem, points, values))
    return np.where(np.isfinite(values), noise, np.inf)
