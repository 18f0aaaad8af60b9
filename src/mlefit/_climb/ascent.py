"""Climb a log-likelihood, and resolve its curvature at the top however ill-conditioned."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlefit._base import Array
from mlefit._climb.curvature import ILL_CONDITIONED, spectrum
from mlefit._climb.newton import MAX_ITERATIONS, climb
from mlefit._likelihood.lockstep import batched
from mlefit._likelihood.protocol import Landscape

FLAT = 1e-26  # an eigenvalue below which collinearity is exact to rounding
_LONGEST_LOG_STEP = 4.0


@dataclass
class Peaks:
    """The ends of a batch of climbs.

    The columns of `basis` are directions one standard error long and uncorrelated, so that
    `basis @ basis.T` is the covariance. They are zero for held coordinates.
    """

    points: Array
    value: Array
    gradient: Array  # in the free coordinates
    basis: Array
    slope: Array  # the gradient along each direction: the remaining step in standard errors
    strength: Array  # each direction's eigenvalue in the unit-diagonal information
    scale: Array  # the root of the information's diagonal
    iterations: Array  # negative if the climb was cut short

    def __len__(self) -> int:
        return len(self.value)

    def __getitem__(self, index: Any) -> "Peaks":
        return Peaks(*[part[index] for part in vars(self).values()])

    def __setitem__(self, index: Any, other: "Peaks") -> None:
        for part, new in zip(vars(self).values(), vars(other).values()):
            part[index] = new

    @classmethod
    def join(cls, batches: Sequence["Peaks"]) -> "Peaks":
        return cls(*map(np.concatenate, zip(*(vars(batch).values() for batch in batches))))

    @property
    def distance(self) -> Array:
        return np.sqrt(np.vecdot(self.slope, self.slope))


@batched
def ascend(
    landscape: Landscape,
    points: Array,
    sets: Array | None = None,
    held: Array | None = None,
    summits: Array | None = None,
    rulers: Array | None = None,
    *,
    max_iterations: int = MAX_ITERATIONS,
    **options: Any,
) -> Peaks:
    """Climb from each point, leaving alone the coordinates marked in its row of `held`.

    A climb is cut short once it is within 1 of its known summit, as measured by its ruler.
    """
    count, size = points.shape
    sets = np.zeros(count, dtype=int) if sets is None else sets
    full_gradient = np.zeros_like(points)

    def evaluate(at: Array, items: Array) -> tuple[Array, Array, Array]:
        if held is None:
            return landscape.derivatives(at, sets[items])
        # A step's rounding error can swamp a held coordinate whose units are tiny.
        found = landscape.derivatives(np.where(held[items], points[items], at), sets[items])
        full_gradient[items] = found.gradient
        return found.value, *_without(found.gradient, found.hessian, held[items])

    def reaches_summit(at: Array, items: Array) -> Array:
        offsets = (rulers[items] @ (at - summits[items])[:, :, None])[:, :, 0]  # type: ignore[index]
        return np.vecdot(offsets, offsets) < 1

    options["pointless"] = None if summits is None else reaches_summit
    longest = np.where(landscape.layout.logarithmic, _LONGEST_LOG_STEP, np.inf)
    end = climb(evaluate, points, longest, max_iterations=max_iterations, **options)
    scale, strength, basis = _whiten(end.hessian, held)
    slope = (end.gradient[:, None] @ basis)[:, 0]
    if held is not None:
        directions = np.arange(size) < (~held).sum(axis=1)[:, None]
        end.points[held] = points[held]
        basis = basis * (~held[:, :, None] & directions[:, None, :])
    gradient = end.gradient if held is None else np.where(held, full_gradient, end.gradient)
    peaks = Peaks(end.points, end.value, gradient, basis, slope, strength, scale, end.iterations)
    if np.abs(strength).min(initial=1) >= ILL_CONDITIONED:
        return peaks
    weak = (np.abs(strength) < ILL_CONDITIONED).any(axis=1) & np.isfinite(slope).all(axis=1)
    weak &= peaks.iterations >= 0
    for _ in range(2):
        # A climb that has used up its steps is at no top whose curvature could be resolved.
        if len(at := np.flatnonzero(weak & (peaks.iterations < max(max_iterations, 1)))):
            peaks[at] = _sharpen(landscape, peaks[at], sets[at], max_iterations)
    return peaks


def _without(gradient: Array, hessian: Array, held: Array) -> tuple[Array, Array]:
    """Derivatives that keep Newton's method from moving the held coordinates."""
    crossed = held[:, :, None] | held[:, None, :]
    return np.where(held, 0, gradient), np.where(crossed, -np.eye(held.shape[1]), hessian)


def _whiten(
    hessian: Array, held: Array | None = None, orthogonal: bool = False
) -> tuple[Array, Array, Array]:
    bowl = -hessian
    if not np.isfinite(bowl.sum()):
        bowl[~np.isfinite(bowl).all(axis=(1, 2))] = 0
    scale, strength, basis = spectrum(bowl, held, orthogonal)
    basis /= scale[:, :, None]
    basis /= np.sqrt(np.maximum(np.abs(strength), 1e-16))[:, None, :]
    return scale, strength, basis


def _sharpen(landscape: Landscape, peaks: Peaks, sets: Array, max_iterations: int) -> Peaks:
    """Climb on along the peaks' own directions, in which the Hessian is nearly the identity."""
    basis = peaks.basis
    first = landscape.derivatives(peaks.points, sets, basis)
    lengths = ((peaks.scale[:, :, None] * basis) ** 2).sum(axis=1)
    flat = ~(np.abs(first.hessian.diagonal(axis1=1, axis2=2)) > FLAT * lengths) | (lengths == 0)

    def place(offsets: Array, items: Any) -> Array:
        return peaks.points[items] + (basis[items] @ offsets[:, :, None])[:, :, 0]

    def evaluate(offsets: Array, items: Array) -> tuple[Array, Array, Array]:
        found = landscape.derivatives(place(offsets, items), sets[items], basis[items])
        return found.value, *_without(found.gradient, found.hessian, flat[items])

    end = climb(
        evaluate,
        np.zeros_like(peaks.points),
        max_iterations=max_iterations,
        leave_saddles=False,
        initial=(first.value, *_without(first.gradient, first.hessian, flat)),
    )
    # The symmetric root keeps each new direction closest to the old one that it refines.
    scale, eigenvalues, root = _whiten(end.hessian, orthogonal=True)
    root = root @ (root * scale[:, :, None] * np.sqrt(np.abs(eigenvalues))[:, None, :]).mT
    refined = basis @ root
    strength = 1 / ((peaks.scale[:, :, None] * refined) ** 2).sum(axis=1)
    bends = -(root * (end.hessian @ root)).sum(axis=1)
    concave = (bends > 0.99) | (eigenvalues[:, :1] > 0)
    strength = np.where(lengths == 0, 1.0, np.where(flat, 0.0, np.where(concave, 1, -1) * strength))
    slope = (end.gradient[:, None] @ root)[:, 0]
    points, iterations = place(end.points, slice(None)), peaks.iterations + end.iterations
    return Peaks(
        points, end.value, peaks.gradient, refined, slope, strength, peaks.scale, iterations
    )
