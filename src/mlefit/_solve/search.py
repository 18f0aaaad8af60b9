"""Climb from more and more starts, until the evidence says that the highest maximum is found."""

import numpy as np

from mlefit._base import Array
from mlefit._climb.approach import head_start
from mlefit._climb.ascent import Peaks, ascend
from mlefit._likelihood.protocol import Likelihood
from mlefit._solve import scans
from mlefit._solve.artefacts import are_genuine
from mlefit._solve.candidates import Candidates
from mlefit._verdict.noise import rounding
from mlefit._verdict.probes import NARROW, regular
from mlefit._verdict.solution import NOISE_MARGIN, SAME_HEIGHT

SEARCH_ITERATIONS = 200
LARGE_MODEL = 64  # parameters
WORTH_FINISHING = 1.0  # below the highest maximum

_HUGE_MODEL = 200
_ROUGHLY = 0.03  # standard errors from the top, at which a climb's height is known
_SAME_HILL = 0.5  # standard errors from a regular maximum, from where a climb can only end on it
_NEAR_THE_BEST, _TOP_SHARE = 5.0, 0.25  # in log-likelihood, or of its lead on the median maximum
_LAST_STEPS = 6
_STAGES = 24, 8, 28, 140  # iterations, which add up to those of a search
_FAR_BELOW = 25.0
_SPURT = 2.0  # by which a climb may yet quicken
_FIRST_WAVE, _WAVE, _MOST_WAVES = 5, 24, 12
_ENOUGH_HITS, _LOOKOUTS = 3, 4
_CROWDED = 20  # maxima near the best, among which it may be hit often just for where it lies
_RUGGED = 4  # maxima, among which one wave without news is no longer enough
_MISFIT = 3.0  # the ratio between the scores' variance and the information, either way
_WORK = 2e6  # rows times parameters, beyond which waves are smaller


def worth_judging(peaks: Peaks, best: float) -> Array:
    """All but the ends on narrow ridges far below the best, which are slow to tell from maxima."""
    return (peaks.value > best - _FAR_BELOW) | (peaks.strength.min(axis=1, initial=1) > NARROW)


class Search:
    """The ends of all climbs so far. The `leader` is the highest that is a regular maximum."""

    def __init__(self, likelihood: Likelihood, candidates: Candidates) -> None:
        self.likelihood, self.candidates = likelihood, candidates
        self.ends: list[Peaks] = []
        self.maxima: list[Peaks] = []  # one regular maximum of each height, highest first
        self.heights: list[float] = []  # of every climb
        self.hinted = 0  # how many of the first climbs came from the user's start
        self.exhausted = False  # whether the last waves still found new maxima near the best
        self._tried: set[bytes] = set()
        self._scanned = -np.inf
        self._resolution = SAME_HEIGHT  # or the leader's rounding error, if that is more

    @property
    def leader(self) -> Peaks | None:
        return self.maxima[0] if self.maxima else None

    @property
    def best(self) -> float:
        return float(self.maxima[0].value[0]) if self.maxima else -np.inf

    def add(self, peaks: Peaks) -> bool:
        """Take in finished climbs. True if one is a new maximum near the best."""
        self.ends.append(peaks)
        self.heights += peaks.value.tolist()
        known = np.array([maximum.value[0] for maximum in self.maxima])
        gaps = np.abs(peaks.value[:, None] - known).min(axis=1, initial=np.inf)
        if (leader := self.leader) is not None and (gaps > self._resolution).any():
            noise = rounding(self.likelihood, leader.points, None, leader.value)[0]
            self._resolution = max(SAME_HEIGHT, NOISE_MARGIN * noise)
        new = (gaps > self._resolution) & worth_judging(peaks, self.best)
        fresh = peaks[new]
        found: list[float] = []
        for k in np.flatnonzero(regular(self.likelihood, fresh, None)) if len(fresh) else ():
            if all(abs(fresh.value[k] - value) > self._resolution for value in found):
                found.append(fresh.value[k])
                self.maxima.append(fresh[[k]])
        self.maxima.sort(key=lambda maximum: -maximum.value[0])
        if not found:
            return False
        middle = self.maxima[len(self.maxima) // 2].value[0]
        return max(found) > self.best - max(_NEAR_THE_BEST, _TOP_SHARE * (self.best - middle))

    def climb(self, starts: Array, most: int | None = None) -> bool:
        """Climb from those of the starts that are new, and `add` the ends."""
        new = list({p.tobytes(): p for p in starts if p.tobytes() not in self._tried}.items())[
            :most
        ]
        if not new:
            return False
        self._tried.update(key for key, _ in new)
        starts = np.array([start for _, start in new])
        peaks = self._race(starts)
        self.heights += [self.best] * int(np.count_nonzero(peaks.iterations < 0))
        peaks = peaks[(peaks.iterations >= 0) & np.isfinite(peaks.value)]
        peaks = peaks[are_genuine(self.likelihood, peaks, self.leader)]
        if not len(peaks):
            return False
        high = peaks.value > self.best - WORTH_FINISHING
        for chosen, steps in ((high, SEARCH_ITERATIONS), (~high, _LAST_STEPS)):
            if len(at := np.flatnonzero(chosen & (peaks.distance < _ROUGHLY))):
                peaks[at] = ascend(self.likelihood, peaks.points[at], max_iterations=steps)
        return self.add(peaks)

    def _race(self, starts: Array) -> Peaks:
        """Climb in stages, dropping out those that gain far too slowly to reach the leader."""
        near: list[Array] = []
        if (leader := self.leader) is not None and self.likelihood.size <= LARGE_MODEL:
            near = [leader.points, np.linalg.inv(leader.basis) / _SAME_HILL]

        def climb(points: Array, steps: int) -> Peaks:
            summits = (part.repeat(len(points), axis=0) for part in near)
            return ascend(
                self.likelihood, points, None, None, *summits,
                max_iterations=steps, tolerance=_ROUGHLY,
            )  # fmt: skip

        peaks = climb(head_start(self.likelihood, starts, _SAME_HILL / 5), done := _STAGES[0])
        going = np.flatnonzero(peaks.iterations >= done)
        for steps in _STAGES[1:]:
            if not len(going):
                break
            before, more = peaks.value[going], climb(peaks.points[going], steps)
            more.iterations[more.iterations >= 0] += done
            peaks[going], done = more, done + steps
            reach = (more.value - before) / steps * SEARCH_ITERATIONS * _SPURT + WORTH_FINISHING
            going = going[(more.iterations >= done) & (more.value + reach > self.best)]
        return peaks

    def is_confirmed(self) -> bool:
        """Whether the likelihood knows where other maxima could be, and all starts there agree."""
        if not self.heights or self.heights[0] == -np.inf:
            return False
        if (starts := self.likelihood.telling_starts(point := self.ends[0].points[0])) is None:
            return False
        moved, floor = np.ptp(starts, axis=0) > 0, self.heights[0] - WORTH_FINISHING
        self.climb(np.concatenate([starts, scans.edges(self.likelihood, point, moved, floor)]))
        return self.is_unanimous()

    def run(self, first: Array | None) -> None:
        """Go on from the climbs so far, of which one began at `first`."""
        likelihood, size = self.likelihood, self.likelihood.size
        self._tried |= set() if first is None else {first.tobytes()}
        starts = self.candidates.starts()
        count = 2 if size <= _HUGE_MODEL else 1
        if size <= LARGE_MODEL:  # coefficients seldom add maxima, and other parameters do
            wanted = 2 * np.count_nonzero(~likelihood.coefficients()) - 1
            count = min(max(_FIRST_WAVE, int(wanted), len(self.candidates.suggested)), _WAVE)
        self._look_around(np.array([s for s in starts if s.tobytes() not in self._tried][:count]))
        if size > LARGE_MODEL or (self.is_unanimous() and self._explains_the_data()):
            return
        count = int(np.clip(_WAVE * _WORK / likelihood.work, 6, _WAVE))
        quiet = 0
        for _ in range(_MOST_WAVES):
            starts = self.candidates.starts(thorough=True)
            if self.maxima:
                parents = np.concatenate([maximum.points for maximum in self.maxima[:3]])
                starts = np.concatenate([self.candidates.recombined(parents, count // 3), starts])
            news = self.climb(starts, count)
            news |= self._look_around(starts[:0])
            quiet = 0 if news else quiet + 1
            hits = sum(abs(height - self.best) < self._resolution for height in self.heights)
            rugged = len(self.maxima) >= _RUGGED
            if quiet > rugged * (1 if hits >= _ENOUGH_HITS else 2) + (0 < hits < _ENOUGH_HITS):
                if not self._tops_the_leader():
                    return
                quiet = 0
        near = sum(maximum.value[0] > self.best - _NEAR_THE_BEST for maximum in self.maxima)
        self.exhausted = quiet < 2 and (hits < _ENOUGH_HITS or near >= _CROWDED)

    def _tops_the_leader(self) -> bool:
        """Whether a higher maximum lies far out on its profiles, or is seen from elsewhere."""
        if (leader := self.leader) is None:
            return False
        point, basis = leader.points[0], leader.basis[0]
        rivals = (m for m in self.maxima[1:_LOOKOUTS] if m.value[0] > self.best - _NEAR_THE_BEST)
        lookouts = [*(m.points[0] for m in rivals), *scans.narrowed(self.likelihood, point, basis)]
        starts = [scans.hills(self.likelihood, self.candidates.options, at) for at in lookouts]
        starts.append(scans.far_sides(self.likelihood, point, basis))
        self.climb(np.concatenate(starts))
        return self.leader is not leader

    def _look_around(self, starts: Array) -> bool:
        """Climb from some starts, and from what can be seen from each new leader."""
        news, parts = False, [starts.reshape(-1, self.likelihood.size)]
        while True:
            if (lookout := self._lookout()) is not None:
                parts.append(scans.hills(self.likelihood, self.candidates.options, lookout))
                basis = None if self.leader is None else self.leader.basis[0]
                parts.append(scans.far_ends(self.likelihood, lookout, basis))
            if not parts:
                return news
            news |= self.climb(np.concatenate(parts))
            parts = []

    def _lookout(self) -> Array | None:
        """The leader, or failing that the highest end, unless that has been looked out from."""
        if self.leader is None and (not self.ends or self._scanned > -np.inf):
            return None
        peaks = self.leader or Peaks.join(self.ends)
        k = int(peaks.value.argmax())
        if not np.isfinite(peaks.value[k]) or abs(peaks.value[k] - self._scanned) < SAME_HEIGHT:
            return None
        self._scanned = peaks.value[k]
        return peaks.points[k]

    def _explains_the_data(self) -> bool:
        """Gan and Jiang's test: at a false maximum the scores seldom vary as the curvature says."""
        if self.leader is None:
            return True
        spread = self.likelihood.score_spread(self.leader.points[0], self.leader.basis[0])
        ratios = np.linalg.eigvalsh(np.nan_to_num(spread))
        return bool(ratios[0] > 1 / _MISFIT and ratios[-1] < _MISFIT)

    def is_unanimous(self) -> bool:
        """Whether all climbs ended at one height, and if that is a maximum's, at one place."""
        heights = [height for height in self.heights if height > -np.inf]
        if self.leader is not None and sum(map(len, self.ends)) > 1:
            ends = Peaks.join(self.ends)
            offsets = ends.points[ends.value > -np.inf] - self.leader.points
            if np.abs(np.linalg.solve(self.leader.basis[0], offsets.T)).max() > _SAME_HILL:
                return False
        return len(heights) > 1 and max(heights) - min(heights) < 100 * SAME_HEIGHT
