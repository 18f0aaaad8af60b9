"""Recognise a log-likelihood that rises without limit.

Such a climb ends only where floating point does: the last digit of a parameter comes to matter,
or a parameter runs out of range while the slope is still steep. At the end of a support it is
known sooner, by the logarithmic rise.
"""

import numpy as np

from mlefit._base import Array
from mlefit._climb.ascent import ascend
from mlefit._likelihood.protocol import Likelihood
from mlefit._verdict.noise import UNRESOLVED, total_noise
from mlefit._verdict.solution import NO_MAXIMUM, Finding, Solution

_INLAND = 20.0  # in logs
_EDGE_REACH = 1e3  # last digits, within which a support's end is taken to touch a row
_BESIDE_A_POLE = np.array([-1e-7, 1e-7, 1e-6, 1e-5])  # relative steps, the first of them outward
_POLE_FALLS = 1e-3, 10.0  # what a row or two lose with each tenfold step from their pole


def _at_a_pole(likelihood: Likelihood, point: Array, gradient: Array) -> Array:
    """The coordinates that press an end of the support on a row whose density is infinite there."""
    units = np.maximum(np.abs(point), likelihood.layout.logarithmic) * np.sign(gradient)
    pressing = np.zeros(len(point), dtype=bool)
    if len(steep := np.flatnonzero(gradient * units * _BESIDE_A_POLE[1] > _POLE_FALLS[0])):
        moves = _BESIDE_A_POLE[:, None, None] * np.diag(units)[steep]
        outside, *inside = likelihood.values((point - moves).reshape(-1, len(point))).reshape(4, -1)
        near, far = -np.diff(inside, axis=0)
        logarithmic = (near > _POLE_FALLS[0]) & (near < _POLE_FALLS[1]) & (far < 3 * near)
        pressing[steep] = np.isinf(outside) & logarithmic.any()
    return pressing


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
        far = far[unmoved & (value - likelihood.values(back) > 0.5)]
    if len(far):  # a row on a cliff's edge loses as much, but not once the rest have adapted
        held = np.eye(likelihood.size, dtype=bool)[far]
        starts = point - _INLAND * np.sign(point) * held
        inland = ascend(likelihood, starts, None, held, max_iterations=100)
        culprits[far] |= value - inland.value > 1
    on_edge = False
    if not culprits.any():
        culprits = _at_a_pole(likelihood, point, gradient)
        on_edge = bool(culprits.any())
    if not culprits.any() and not noise > UNRESOLVED:
        return None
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
