"""Derivatives at points that a formula treats as special cases.

`logsumexp` drops a term whose weight is zero, and a Box-Cox transform switches to the log. Their
values are right there, but JAX differentiates the special case. The limit from inside is right.
"""

import numpy as np

from mlefit._base import Array
from mlefit._problem.problem import Derivatives, Problem

_CHANGE = 3e-3  # in the log-likelihood over one step, which balances rounding against truncation
_AGREEMENT = 1e-3
_TO_ZERO = np.array([3.0, -3.0, 1.0])  # extrapolates a parabola through steps 1, 2 and 3
_STEPS = 10.0 ** np.arange(-40, 20, 0.5)


def derivatives_from_inside(problem: Problem, point: Array, low: Array, high: Array) -> Derivatives:
    """Those of one point, whose coordinates lie between `low` and `high` or on them."""
    found = Derivatives(*(part[0] for part in problem.derivatives(point[None])))
    inward = np.where(point == high, -1.0, 1.0 * ((point == low) | (point == 0)))
    if not inward.any() or not np.isfinite(found.value):
        return found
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
    if steady.all() and any(part.any() for part in differs):
        return Derivatives(found.value, gradient, hessian)
    return found
