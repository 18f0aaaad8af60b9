"""Choose among the ends of climbs, having the verdict on those that are not regular maxima."""

from dataclasses import replace

import numpy as np

from mlefit._base import Array
from mlefit._climb.ascent import Peaks, ascend
from mlefit._likelihood.protocol import Likelihood
from mlefit._solve.objective import polish
from mlefit._solve.ridges import follow_ridge, retrace
from mlefit._solve.search import SEARCH_ITERATIONS, WORTH_FINISHING
from mlefit._verdict.asymptotes import Trail
from mlefit._verdict.diagnosis import judge, unconverged
from mlefit._verdict.noise import rounding, total_noise
from mlefit._verdict.probes import regular
from mlefit._verdict.solution import NOISE_MARGIN, NOT_IDENTIFIED, SAME_HEIGHT, Solution
from mlefit._verdict.spikes import find_spike

_ROUNDS, _ITERATIONS = 8, 500
_MOST_DIAGNOSES = 4
_CRAWLED = 1e-4  # in log-likelihood, short of a ridge's limit
_BLUNT = 1e-12  # an eigenvalue
_SPIKE_NOTE = (
    "Some climbs rose higher without reaching a maximum, as where a scale collapses onto one "
    "row or the formula loses its digits. This is the highest maximum found."
)


def settle(likelihood: Likelihood, point: Array) -> Solution:
    """Follow the verdict's leads to higher ground, until it has none."""
    polished = False
    trails: list[Trail] = []
    for attempt in range(_ROUNDS):
        if isinstance(lead := judge(likelihood, point, polished, trails), Solution):
            return lead
        point = lead.point
        spent = lead.pivots[likelihood.layout.at_last_digits(point)[lead.pivots]]
        if lead.higher is not None or len(spent):
            end = (
                retrace(likelihood, point, spent[0])
                if len(spent)
                else follow_ridge(likelihood, point, lead.higher, lead.pivot)  # type: ignore[arg-type]
            )
            if isinstance(end, Trail):
                point, trails = end.points[-1], [*trails, end]
                continue
            held = np.isin(np.arange(len(point)), [trail.pivot for trail in trails])
            point = ascend(
                likelihood, end[None], None, held[None], max_iterations=_ITERATIONS
            ).points[0]
        if lead.higher is None or attempt:
            point, polished = polish(likelihood, point, lead.units, lead.pivots), True
    return unconverged(likelihood, point)


def distinct(likelihood: Likelihood, peaks: Peaks, leader: Peaks | None) -> Peaks:
    """One peak of each height, highest first: the earliest, unless a later one is sharper."""
    heights = peaks.value
    if leader is not None:  # whose equals may differ from it by its rounding error
        noise = NOISE_MARGIN * rounding(likelihood, leader.points, None, leader.value)
        heights = np.where(np.abs(heights - leader.value) < noise, leader.value, heights)
    order = np.argsort(-heights, kind="stable")
    sharp = peaks.strength.min(axis=1) > _BLUNT
    breaks = np.flatnonzero(~(np.diff(heights[order]) > -SAME_HEIGHT)) + 1
    return peaks[[min(tied, key=lambda k: (not sharp[k], k)) for tied in np.split(order, breaks)]]


def best_of(likelihood: Likelihood, peaks: Peaks) -> Solution:
    """The highest regular peak, unless a bound, ridge, kink or finite asymptote is higher."""
    is_regular = regular(likelihood, peaks, None)
    maxima = [Solution.at(peaks, k) for k in np.flatnonzero(is_regular).tolist()]
    usable = np.isfinite(peaks.value + peaks.gradient.sum(axis=1))
    ceiling = max((found.value for found in maxima), default=-np.inf) + SAME_HEIGHT
    doubtful = _examine(likelihood, peaks[~is_regular & usable & (peaks.value >= ceiling)], maxima)
    crawling = ~is_regular & usable & (peaks.iterations >= SEARCH_ITERATIONS)
    _follow_a_crawler(likelihood, peaks[crawling], maxima)
    if not maxima and not doubtful:
        raise likelihood.not_differentiable(peaks.points[0])
    if not maxima:
        return max(doubtful, key=lambda found: (found.findings[0].unbounded, found.value))
    maxima.sort(key=lambda found: SAME_HEIGHT * bool(found.findings) - found.height)
    best = maxima[0]
    others: list[tuple[Array, float]] = []
    for found in maxima[1:]:
        above = others[-1][1] if others else best.value
        if not found.findings and found.value < above - SAME_HEIGHT - 10 * best.noise:
            others.append((found.point, found.value))
    spiky = not best.findings and any(found.value > best.value for found in doubtful)
    return replace(best, others=tuple(others), notes=(_SPIKE_NOTE,) * spiky)


def _follow_a_crawler(likelihood: Likelihood, peaks: Peaks, maxima: list[Solution]) -> None:
    """A climb that ran out of steps a little lower may be on a ridge that leads as high, or higher.

    It shows the rise too, which has been lost in rounding where a ridge seems to be level.
    """
    best = max(maxima, key=lambda found: found.value, default=None)
    if best is None or any(finding.kind != NOT_IDENTIFIED for finding in best.findings):
        return
    gaps = best.value - peaks.value
    if len(close := np.flatnonzero((gaps > _CRAWLED) & (gaps < WORTH_FINISHING))):
        found = settle(likelihood, peaks.points[close[gaps[close].argmin()]])
        margin = -_CRAWLED if best.findings else SAME_HEIGHT
        if found.trustworthy_value and found.value > best.value + margin:
            maxima[:] = [found, *(own for own in maxima if not own.findings)]


def _examine(likelihood: Likelihood, peaks: Peaks, maxima: list[Solution]) -> list[Solution]:
    """Add those that turn out to be maxima or finite limits to `maxima`, and return the rest."""
    doubtful: list[Solution] = []
    noise, diagnosed = total_noise(likelihood, peaks.points), 0
    for k in np.argsort(NOISE_MARGIN * noise - peaks.value):
        ceiling = max((found.height for found in maxima), default=-np.inf) + SAME_HEIGHT
        point = peaks.points[k]
        if peaks.value[k] < ceiling:
            continue
        if spike := find_spike(likelihood, point, noise[k]):
            doubtful.append(spike)
        elif peaks.value[k] - NOISE_MARGIN * noise[k] > ceiling and diagnosed < _MOST_DIAGNOSES:
            found, diagnosed = settle(likelihood, point), diagnosed + 1
            (maxima if found.trustworthy_value else doubtful).append(found)
    return doubtful
