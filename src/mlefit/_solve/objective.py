"""Hand a likelihood to optimizers, which see a plain function of scaled coordinates."""

from typing import Any

import numpy as np

from mlefit._base import Array
from mlefit._errors import ModelError
from mlefit._likelihood.protocol import Landscape
from mlefit._likelihood.rows import RowLikelihood
from mlefit._verdict.solution import Stage
from mlefit.optimizers import NelderMead, Objective, Optimizer
from mlefit.optimizers._line_search import minimize_across_kinks

_SIMPLEX_LIMIT = 8  # coordinates, beyond which Nelder-Mead is too slow to help


def scaled_objective(likelihood: Landscape, origin: Array, units: Array) -> Objective:
    """The negative log-likelihood at `origin + units * x`."""

    def place(x: Array) -> Array:
        return (origin + units * x)[None]

    def value_and_gradient(x: Array) -> tuple[float, Array]:
        value, gradient = likelihood.gradients(place(x))
        return -float(value[0]), -gradient[0] * units

    def derivatives(x: Array) -> tuple[float, Array, Array]:
        value, gradient, hessian = likelihood.derivatives(place(x))
        return -float(value[0]), -gradient[0] * units, -hessian[0] * np.outer(units, units)

    return Objective(
        lambda x: -float(likelihood.values(place(x))[0]),
        value_and_gradient,
        derivatives,
        lambda x: -likelihood.traced(origin + units * x),  # type: ignore[attr-defined]
    )


def run_optimizer(likelihood: RowLikelihood, optimizer: Optimizer, start: Array) -> Stage:
    """Let an optimizer climb by itself, in units of the curvature at the start."""
    _, gradient, hessian = likelihood.derivatives(start[None])
    units = 1 / np.sqrt(np.abs(hessian[0].diagonal()))
    units = np.where(np.isfinite(units), units, 1 / np.abs(gradient[0]))
    units = np.where(np.isfinite(units) & (units > 0), units, 1.0)
    units = np.where(likelihood.layout.logarithmic, np.minimum(units, 1), units)
    objective = scaled_objective(likelihood, start, units)
    name = str(getattr(optimizer, "name", type(optimizer).__name__))
    result: Any = optimizer.minimize(objective, np.zeros(likelihood.size))
    end = np.asarray(getattr(result, "x", result))
    if end.shape != start.shape or end.dtype.kind not in "fi":
        raise ModelError(
            f"{name}.minimize must return a vector of length {likelihood.size}, or an object that "
            f"has one as .x; got {result!r}."
        )
    point = start + units * end
    return Stage(name, point, float(likelihood.values(point[None])[0]), objective.evaluations)


def polish(likelihood: Landscape, point: Array, units: Array, pivots: Array) -> Array:
    """Climb without trusting curvature, to reach a maximum on a kink, a step or an edge."""
    distances = 2.0 ** np.arange(-4, 8, 0.25)
    for pivot in pivots:
        scan = np.tile(point, (2 * len(distances) + 1, 1))
        scan[1:, pivot] += units[pivot] * np.r_[distances, -distances]
        point = scan[likelihood.values(scan).argmax()]
    origin, size = np.zeros_like(point), len(point)
    value = likelihood.values(point[None])[0]
    for _ in range(5):
        point = point + units * minimize_across_kinks(
            scaled_objective(likelihood, point, units), origin
        )
        if size <= _SIMPLEX_LIMIT:
            simplex = NelderMead(max_evaluations=400 * size, tolerance=1e-10)
            point = point + units * simplex.minimize(
                scaled_objective(likelihood, point, units), origin
            )
        before, value = value, likelihood.values(point[None])[0]
        if not value > before + 1e-8:
            break
    return point
