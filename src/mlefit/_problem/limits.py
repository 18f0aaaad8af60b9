"""Derivatives at points that a formula treats as special cases.

`logsumexp` drops a term whose weight is zero, and a Box-Cox transform switches to the log. Their
values are right there, but JAX differentiates the special case. The limit from inside is right.
"""

from typing import Any

import numpy as np

from mlefit._base import Array
from mlefit._problem.problem import Problem
from mlefit._problem.protocol import Derivatives

_CHANGE = 3e-3  # in the log-likelihood over one step, which balances rounding against truncation
_AGREEMENT = 1e-3
_TO_ZERO = np.array([3.0, -3.0, 1.0])  # extrapolates a parabola through steps 1, 2 and 3
_STEPS = 10.0 ** np.arange(-40, 20, 0.5)


class FromInside:
    """A problem to be differentiated at a point of the user's choosing, which may be on a bound."""

    def __init__(self, problem: Problem) -> None:
        self._problem, layout = problem, problem.layout
        plain = (layout.owners >= 0) & ~layout.logarithmic
        ends = layout.entries.low, layout.entries.high
        self._ends = [np.where(plain, end[layout.owners], np.nan) for end in ends]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._problem, name)

    def gradients(self, points: Array, sets: Array | None = None) -> tuple[Array, Array]:
        return self.derivatives(points)[:2]

    def derivatives(
        self, points: Array, sets: Array | None = None, basis: Array | None = None
    ) -> Derivatives:
        found = self._problem.derivatives(points, None, basis)
        for k, point in enumerate(points):
            if limit := _limit(self._problem, point, *self._ends):
                own = np.eye(len(point)) if basis is None else basis[k]
                found.gradient[k], found.hessian[k] = limit[0] @ own, own.T @ limit[1] @ own
        return found


def _limit(problem: Problem, point: Array, low: Array, high: Array) -> tuple[Array, Array] | None:
    """The gradient and Hessian from inside, if they are not those at the point."""
    inward = np.where(point == high, -1.0, 1.0 * ((point == low) | (point == 0)))
    if not inward.any():
        return None
    found = Derivatives(*(part[0] for part in problem.derivatives(point[None])))
    changes = np.abs(problem.values(point + _STEPS[:, None] * inward) - found.value)
    step = _STEPS[max(int(np.argmax(~(changes < _CHANGE))) - 1, 0)] * inward
    near = problem.derivatives(point + np.arange(1, 4)[:, None] * step)
    gradient, hessian = (np.tensordot(_TO_ZERO, part, 1) for part in near[1:])
    scale = np.sqrt(np.abs(hessian.diagonal()))
    differs = [
        ~(np.abs(gradient - found.gradient) <= _AGREEMENT * (scale + np.abs(gradient))),
        ~(np.abs(hessian - found.hessian) <= _AGREEMENT * np.outer(scale, scale)),
    ]
    # Where a derivative grows without limit, or is lost in rounding, there is nothing to prefer.
    steady = np.abs(near.hessian[0] - hessian) <= 0.1 * np.outer(scale, scale)
    return (gradient, hessian) if steady.all() and any(part.any() for part in differs) else None
