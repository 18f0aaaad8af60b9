"""What the solver hands over."""

from dataclasses import dataclass

from mlefit._base import Array
from mlefit._climb.ascent import Peaks

NOT_CONVERGED = "not_converged"
AT_BOUND = "at_bound"
NOT_IDENTIFIED = "not_identified"
NO_MAXIMUM = "no_maximum"
NOT_SMOOTH = "not_smooth"
MANY_MAXIMA = "many_maxima"
APPROXIMATE = "approximate"

SAME_HEIGHT = 1e-5  # a difference in log-likelihood that is none
NOISE_MARGIN = 5  # times the rounding error, by which a height may be overstated


@dataclass(frozen=True)
class Finding:
    """One thing wrong at the end of a climb."""

    kind: str
    entries: tuple[int, ...]  # whose standard errors mean nothing
    unbounded: bool = False  # the log-likelihood rises without limit
    alternatives: tuple[Array, ...] = ()  # other natural values that fit just as well
    limits: tuple[tuple[int, float], ...] = ()  # entries that run off, and where to
    on_edge: bool = False  # it does so as an end of the support meets a row
    message: str = ""  # where the kind's usual one does not fit


@dataclass(frozen=True)
class Stage:
    """What one optimizer achieved by itself."""

    optimizer: str
    point: Array
    value: float
    evaluations: int


@dataclass(frozen=True)
class Solution:
    """A point, with `basis @ basis.T` the covariance of the coordinates that have one."""

    point: Array
    value: float
    basis: Array
    findings: tuple[Finding, ...] = ()
    noise: float = 0.0  # the rounding error in `value`, where it was measured
    units: Array | None = None  # with findings: lengths over which the value changes appreciably
    inland: Array | None = None  # the point with coordinates that ran off brought back to a slope
    others: tuple[tuple[Array, float], ...] = ()  # lower maxima, with their values
    notes: tuple[str, ...] = ()
    stages: tuple[Stage, ...] = ()

    @classmethod
    def at(cls, peaks: Peaks, index: int) -> "Solution":
        """A peak that is known to be regular."""
        return cls(peaks.points[index], float(peaks.value[index]), peaks.basis[index])

    @property
    def foothold(self) -> Array:
        """A point from which to climb again: `inland`, if any coordinate ran off."""
        return self.point if self.inland is None else self.inland

    @property
    def height(self) -> float:
        """The value, less what it may owe to rounding."""
        return self.value - NOISE_MARGIN * self.noise

    @property
    def trustworthy_value(self) -> bool:
        """Whether the value is a maximum or a finite supremum, fit to be compared with others."""
        return not any(f.unbounded or f.kind == NOT_CONVERGED for f in self.findings)
