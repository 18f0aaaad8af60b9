"""What every profile shares: its refusals, its cautions, and the limits that it finds."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlefit._base import Array
from mlefit._errors import ModelError, listing, warn
from mlefit._inference.intervals import Intervals, two_sided
from mlefit._inference.profiling.calibration import (
    allow_for_flattening,
    interval_roots,
    no_robust_error,
)
from mlefit._inference.profiling.courses import FunctionRay, Ray
from mlefit._inference.profiling.quantities import Profiler, Quantities
from mlefit._inference.profiling.rays import HigherMaximum, follow
from mlefit._progress import progress_bar
from mlefit._result.record import Record

MAX_POINTS = 2_000


@dataclass
class Outcome:
    """What a profile has to say besides its numbers."""

    notes: tuple[str, ...] = ()
    better_fit: Any = None

    def caution(self, message: str) -> None:
        self.notes += (message,)
        warn(message)


@contextmanager
def profiling(fit: Record, progress: bool | None, holder: str = "the result") -> Iterator[Outcome]:
    """Refuse fits that have no profile, and turn a higher maximum into a fit of its own.

    `holder` tells the user where to find that fit.
    """
    likelihood, solution, _ = fit._live("A profile")
    if fit._sampling:
        raise ModelError(
            "Under sampling weights the objective is no likelihood, so it has no profile "
            "intervals. Use Wald intervals or bootstrap()."
        )
    if not solution.trustworthy_value:
        raise ModelError(f"There is no height to measure a profile from. {fit.problems[0]}")
    outcome = Outcome()
    if fit._estimator.robust:
        outcome.notes += (f"The fall at the limits is scaled to the errors: {fit._estimator}.",)
    try:
        with likelihood.reporting(progress_bar(progress, "Profiling", "passes")):
            yield outcome
    except HigherMaximum as higher:
        outcome.better_fit = type(fit)._of(likelihood, higher.solution, fit._estimator)
        outcome.caution(
            f"Profiling found a higher maximum, {higher.solution.value:.6f} against "
            f"{fit._height:.6f}, so it gives no limits here. Carry on from {holder}'s better_fit."
        )


def ends_of(profiler: Profiler, rays: list[Ray], labels: Sequence[str], outcome: Outcome) -> Array:
    """The rays' ends on the natural scale: a bound, or an infinity, where one is open."""
    if profiler.robust:
        allow_for_flattening(profiler, rays)
    follow(profiler, rays)
    if doubtful := dict.fromkeys(labels[ray.item] for ray in rays if not ray.settled):
        outcome.caution(
            f"A refit did not converge while profiling {listing(doubtful)}, so the limits may be "
            "too narrow. Check them with bootstrap()."
        )

    def end(ray: Ray) -> Array:
        if ray.status == "open":
            return ray.natural(math.inf)
        return ray.natural(0) if ray.end is None else ray.end

    return np.array([end(ray) for ray in rays])


def both_sides(profiler: Profiler, roots: Iterable[float]) -> list[Ray]:
    """A ray downward and a ray upward for each quantity."""
    kind = FunctionRay if profiler.derived else Ray
    return [
        kind(profiler, item, sign * error, root)
        for item, (error, root) in enumerate(zip(profiler.errors, roots))
        for sign in (-1, 1)
    ]


def status_of(ray: Ray, end: float) -> str:
    """How an end came about, in the words of `Intervals.status`."""
    if ray.status == "crossed":
        return "crossed"
    return "bound" if math.isfinite(end) else "open"


def profile_limits(
    fit: Record, quantities: Quantities, chosen: Array, roots: Array, progress: bool | None
) -> tuple[Array, Array, Outcome]:
    """The chosen quantities' ends and how each came about, both of shape (quantities, 2)."""
    ends, status = np.full((len(chosen), 2), np.nan), np.full((len(chosen), 2), "", dtype=object)
    with profiling(fit, progress, "profile()" if quantities.derived else "the result") as outcome:
        known, labels = ~np.isnan(roots), np.array(quantities.labels)[chosen]
        if not known.all():
            outcome.caution(str(no_robust_error(listing(labels[~known].tolist()), fit)))
        if known.any():
            profiler = Profiler(fit, quantities, chosen[known, None])
            rays = both_sides(profiler, roots[known])
            found = ends_of(profiler, rays, labels[known].tolist(), outcome)[:, 0]
            ends[known] = found.reshape(-1, 2)
            status[known] = np.reshape([status_of(*pair) for pair in zip(rays, found)], (-1, 2))
    return ends, status, outcome


def entry_roots(fit: Record, entries: Array | list[int], level: float) -> Array:
    """`interval_roots` for some of a fit's entries."""
    fit._live("A profile")
    gradients = 1.0 * np.equal.outer(entries, np.arange(len(fit._values)))
    return interval_roots(fit, gradients, fit._errors[entries], level)


def profile_intervals(
    fit: Record, entries: Sequence[int], level: float, side: str, progress: bool | None
) -> Intervals:
    """Intervals for some of a fit's entries; the others are NaN."""
    constant = fit._errors == 0
    ends = np.full((len(fit._values), 2), np.nan)
    status = np.full(ends.shape, "", dtype=object)
    chosen = np.array([entry for entry in entries if not constant[entry]], dtype=int)
    roots = entry_roots(fit, chosen, two_sided(level, side))
    ends[chosen], status[chosen], outcome = profile_limits(
        fit, Quantities.entries_of(fit), chosen, roots, progress
    )
    ends[constant], status[constant] = fit._values[constant, None], "fixed"
    method = "profile likelihood"
    return Intervals(
        fit._entries, fit._values, ends, entries, level, method, status, **vars(outcome), side=side
    )
