"""Recognise a log-likelihood that rises without limit.

Such a climb ends only where floating point does: the last digit of a parameter comes to matter,
or a parameter runs out of range while the slope is still steep.
"""

import numpy as np

from mlefit._base import Array
from mlefit._likelihood.protocol import Likelihood
from mlefit._verdict.noise import UNRESOLVED, total_noise
from mlefit._verdict.solution import NO_MAXIMUM, Finding, Solution

_EDGE_REACH = 1e3  # last digits, within which a support's end is taken to touch a row


def find_spike(likelihood: Likelihood, point: Array, noise: float) -> Solution | None:
    """The verdict on a point, if it is on a spike. `noise` is its `total_noise`."""
    layout = likelihood.layout
    value, gradient, _ = (part[0] for part in likelihood.derivatives(point[None]))
    logarithmic = layout.logarithmic
    pushing = ~(gradient * np.where(logarithmic, np.sign(point), point) < 1e-2)
    culprits = layout.extreme(point) & pushing
    # Beside a bound other than zero, the entries run out of digits long before the coordinate.
    if len(far := np.flatnonzero(logarithmic & (np.abs(point) > 14))):
        back = point - 2 * np.sign(point) * np.eye(likelihood.size)[far]
        natural = layout.natural(point)
        unmoved = (np.abs(layout.natural(back) - natural) <= 1e-10 * np.abs(natural)).all(axis=1)
        culprits[far] |= unmoved & (value - likelihood.values(back) > 0.5)
    if not culprits.any() and not noise > UNRESOLVED:
        return None
    on_edge = False
    if not culprits.any():
        nudges = 4 * np.diag(np.spacing(np.maximum(np.abs(point), logarithmic)))
        outside = np.isinf(likelihood.values(point + np.r_[nudges, -nudges] * _EDGE_REACH))
        culprits = outside.reshape(2, -1).any(axis=0)
        on_edge = bool(culprits.any())
    if not culprits.any():
        # Blame the scales whose collapse made rounding matter, or failing that what it hits.
        logs = np.eye(likelihood.size)[logarithmic]
        eased = total_noise(likelihood, point + 8 * np.r_[logs, -logs]).reshape(2, -1)
        culprits[logarithmic] = eased.min(axis=0, initial=np.inf) < noise / 100
    if not culprits.any():
        changes = np.abs(likelihood.values(point + np.r_[nudges, -nudges]) - value).reshape(2, -1)
        changes = np.where(np.isfinite(changes), changes, 0).max(axis=0)
        culprits = changes >= changes.max() / 10
    entries = {e for at in np.flatnonzero(culprits).tolist() for e in layout.entries_of(at, point)}
    finding = Finding(NO_MAXIMUM, tuple(sorted(entries)), unbounded=True, on_edge=on_edge)
    return Solution(point, float(value), np.zeros((likelihood.size,) * 2), (finding,))
