"""Say why a point is not a regular maximum, or point to a better one.

The coordinates are split into a regular set and the pivots that must be held to make it so.
What the profile of each pivot does on its two sides then decides the kind of problem.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mlefit._base import Array
from mlefit._climb.ascent import FLAT, Peaks, ascend
from mlefit._likelihood.protocol import Likelihood
from mlefit._verdict import probes
from mlefit._verdict.asymptotes import Trail
from mlefit._verdict.noise import rounding, total_noise
from mlefit._verdict.solution import (
    AT_BOUND,
    NO_MAXIMUM,
    NOT_CONVERGED,
    NOT_IDENTIFIED,
    NOT_SMOOTH,
    Finding,
    Solution,
)
from mlefit._verdict.spikes import find_spike
from mlefit._verdict.survey import Survey

_ITERATIONS = 200


class Lead(NamedTuple):
    """Where to climb on from a point: up a pivot's ridge, or else across its rough ground."""

    point: Array
    higher: Array | None
    pivot: int
    units: Array
    pivots: Array


def judge(
    likelihood: Likelihood, point: Array, polished: bool, trails: Sequence[Trail] = ()
) -> Solution | Lead:
    """The verdict on the end of a climb, which may have come up some `trails` that never end.

    A kink is believed only once it has been `polished`.
    """
    ran_off = np.isin(np.arange(len(point)), [trail.pivot for trail in trails])
    peak, held, noise = _regular_part(likelihood, point, ran_off)
    point, value = peak.points[0], float(peak.value[0])
    every_noise = float(total_noise(likelihood, peak.points)[0])
    if spike := find_spike(likelihood, point, every_noise):
        return spike
    found = Solution(point, value, peak.basis[0], noise=every_noise)
    if held.any():
        survey = Survey(likelihood, peak, held, ran_off, float(noise[0]))
        if rises := survey.rises():
            best = int(likelihood.values(np.array([higher for _, higher in rises])).argmax())
            return Lead(point, rises[best][1], rises[best][0], survey.units(), survey.pivots)
        findings = _merged(survey.findings(trails))
        if not polished and any(finding.kind == NOT_SMOOTH for finding in findings):
            return Lead(point, None, -1, survey.units(), survey.pivots)
        inland = trails[0].points[0] if trails else survey.inland()
        found = replace(found, findings=findings, units=survey.units(), inland=inland)
    # At the far end of a trail the crest is known only as well as the formula's digits allow.
    settled = probes.converged(peak, np.maximum(noise, every_noise * bool(trails)))[0]
    return found if settled else unconverged(likelihood, point)


def unconverged(likelihood: Likelihood, point: Array) -> Solution:
    """A point at which no entry has a standard error."""
    free = likelihood.layout.free_entries
    value = float(likelihood.values(point[None])[0])
    return Solution(point, value, np.zeros((likelihood.size,) * 2), (Finding(NOT_CONVERGED, free),))


def _regular_part(likelihood: Likelihood, point: Array, held: Array) -> tuple[Peaks, Array, Array]:
    """Hold pivots until the maximum over the remaining coordinates is regular."""
    value, gradient, hessian = likelihood.derivatives(point[None])
    noise = rounding(likelihood, point[None], None, value)
    bend = -hessian.diagonal(axis1=1, axis2=2)
    curved = (bend > 0) & np.isfinite(bend + gradient)
    scale = np.sqrt(np.where(curved, bend, 1))
    axes = Peaks(
        point[None], value, gradient, np.diag(1 / scale[0])[None], gradient / scale,
        curved * 1.0, scale, np.zeros(1, dtype=int),
    )  # fmt: skip
    far_out = held.any()  # where straight lines say nothing, but for exact flatness
    held = (
        held | ~(curved if far_out else probes.sound_directions(likelihood, axes, None, noise))[0]
    )
    while True:
        peak = ascend(likelihood, point[None], None, held[None], max_iterations=_ITERATIONS)
        point = peak.points[0]
        noise = rounding(likelihood, peak.points, None, peak.value)
        if far_out:
            failing = np.flatnonzero(np.abs(peak.strength[0]) <= FLAT)
        elif peak.iterations[0] >= _ITERATIONS:  # crawling along its weakest direction
            failing = np.abs(peak.strength[:, : np.count_nonzero(~held)]).argmin(axis=1)
        else:
            failing = np.flatnonzero(~probes.sound_directions(likelihood, peak, None, noise)[0])
        if not len(failing):
            return peak, held, noise
        strength = np.abs(peak.strength[0, failing])
        failing = failing[(strength < 1e-9) | (strength == strength.min())]
        held[_leaders(likelihood.layout.logarithmic, peak.scale[0], peak.basis[0][:, failing])] = (
            True
        )


def _leaders(logarithmic: Array, scale: Array, directions: Array) -> list[int]:
    """One coordinate per direction, by elimination."""
    directions = np.nan_to_num(directions)
    directions = directions / np.abs(scale[:, None] * directions).max(axis=0)
    chosen: list[int] = []
    for _ in range(directions.shape[1]):
        sizes = np.abs(scale[:, None] * directions).max(axis=0)
        if chosen and not sizes.max() > 1e-3:
            break
        direction = directions[:, sizes.argmax()]
        chosen.append(probes.leading_coordinate(logarithmic, scale, direction))
        directions = directions - np.outer(
            direction, directions[chosen[-1]] / direction[chosen[-1]]
        )
    return chosen


def _merged(findings: list[Finding]) -> tuple[Finding, ...]:
    """One finding of each kind, the gravest first."""
    merged = []
    for kind in (NO_MAXIMUM, NOT_IDENTIFIED, AT_BOUND, NOT_SMOOTH):
        if same := [finding for finding in findings if finding.kind == kind]:
            entries = tuple(sorted({entry for finding in same for entry in finding.entries}))
            alternatives = tuple(other for finding in same for other in finding.alternatives)
            ends = tuple(sorted(dict(end for finding in same for end in finding.limits).items()))
            merged.append(Finding(kind, entries, alternatives=alternatives, limits=ends))
    return tuple(merged)
