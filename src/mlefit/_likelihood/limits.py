"""Derivatives at points that a formula treats as special cases.

`logsumexp` drops a term whose weight is zero, and a Box-Cox transform switches to the log. Their
values are right there, but JAX differentiates the special case. The limit from inside is right.
"""

from typing import Any

import numpy as np

from mlefit._base import Array
from mlefit._likelihood.protocol import Derivatives
from mlefit._likelihood.rows import RowLikelihood

_CHANGE = 3e-3  # in the log-likelihood over one step, which balances rounding against truncation
_AGREEMENT = 1e-3
_TO_ZERO = np.array([3.0, -3.0, 1.0])  # extrapolates a parabola through steps 1, 2 and 3
_STEPS = 10.0 ** np.arange(-40, 20, 0.5)


class FromInside:
    """A likelihood to be differentiated at a point of the user's, which may be on a bound."""

    def __init__(self, likelihood: RowLikelihood) -> None:
        self._likelihood, layout = likelihood, likelihood.layout
        plain = (layout.owners >= 0) & ~layout.logarithmic
        ends = layout.entries.low, layout.entries.high
        self._ends = [np.where(plain, end[layout.owners], np.nan) for end in ends]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._likelihood, name)

    def gradients(self, points: Array, sets: Array | None = None) -> tuple[Array, Array]:
        return self.derivatives(points)[:2]

    def derivatives(
        self, points: Array, sets: Array | None = None, basis: Array | None = None
    ) -> Derivatives:
        found = self._likelihood.derivatives(points, None, basis)
        for k, point in enumerate(points):
            if limit := _limit(self._likelihood, point, *self._ends):
                own = np.eye(len(point)) if basis is None else basis[k]
                found.gradient[k], found.hessian[k] = limit[0] @ own, own.T @ limit[1] @ own
        return found


def _limit(
    likelihood: RowLikelihood, point: Array, low: Array, high: Array
) -> tuple[Array, Array] | None:
    """The gradient and Hessian from inside, if they are not those at the point."""
    inward = np.where(point == high, -1.0, 1.0 * ((point == low) | (point == 0)))
    if not inward.any():
        return None
    found = Derivatives(*(part[0] for part in likelihood.derivatives(point[None])))
    changes = np.abs(likelihood.values(point + _STEPS[:, None] * inward) - found.value)
    step = _STEPS[max(int(np.argmax(~(changes < _CHANGE))) - 1, 0)] * inward
    near = likelihood.derivatives(point + np.arange(1, 4)[:, None] * step)
    gradient, hessian = (np.tensordot(_TO_ZERO, part, 1) for part in near[1:])
    scale = np.sqrt(np.abs(hessian.diagonal()))
    differs = [
        ~(np.abs(gradient - found.gradient) <= _AGREEMENT * (scale + np.abs(gradient))),
        ~(np.abs(hessian - found.hessian) <= _AGREEMENT * np.outer(scale, scale)),
    ]
    # Where a derivative grows without limit, or is lost in rounding, there is nothing to prefer.
    steady = np.abs(near.hessian[0] - hessian) <= 0.1 * np.outer(scale, scale)
    return (gradient, hessian) if steady.all() and any(part.any() for part in differs) else None
