"""Check a density's numerical integrals, by doing them again in another way."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from mlefit._backend.shape import kernel_data
from mlefit._base import Array
from mlefit._likelihood.density import Density
from mlefit._trace import jaxprs
from mlefit._trace.jaxprs import Equation, Jaxpr

if TYPE_CHECKING:
    from mlefit._likelihood.rows import RowLikelihood

_SPREAD_ROWS, _HIGHEST_ROWS = 3, 2
_AMONG = 1024  # rows


def _calls(equation: Equation, name: str) -> bool:
    return (
        equation.primitive.name == "jit" and jaxprs.library_name(equation.params["jaxpr"]) == name
    )


def _witnessed(density: Density) -> Jaxpr:
    """Each integral is cut at the row's own response, where there must be mass, and done finely."""

    def rule(equation: Equation, *_: Any) -> Equation:
        return jaxprs.calling(_first, equation) if _calls(equation, "witness") else equation

    return jaxprs.rewrite(density.frozen.jaxpr, rule)


def _first(points: Any) -> Any:
    """Under vmap a witness is given several points, and still has one result."""
    return points.ravel()[0]


def _zeros(results: tuple[Any, ...], *_: Any) -> list[Any]:
    return [jnp.zeros(*result) for result in results]


def without_integrals(density: Density) -> Jaxpr:
    """The trace with every integral taken to be one."""

    def rule(equation: Equation, *_: Any) -> Equation:
        if not _calls(equation, "integral_of"):
            return equation
        results = tuple((v.aval.shape, v.aval.dtype) for v in equation.outvars)
        return jaxprs.calling(_zeros, equation, results)

    return jaxprs.rewrite(density.frozen.jaxpr, rule)


def integration_error(likelihood: RowLikelihood, point: Array, basis: Array) -> float:
    """How far the integrals' error could move the estimates, in standard errors.

    Every row is taken to be as far out as the worst of a few. The rows with the highest density
    are among those, since mass that an integral misses draws the fit to it.
    """
    return sum(_of_rows(part, point, basis) for part in likelihood.parts.values())


def _of_rows(likelihood: RowLikelihood, point: Array, basis: Array) -> float:
    if not likelihood.function.has_integral:
        return 0.0
    some = likelihood.on(replace(likelihood.table.take(likelihood.spread(_AMONG)), weights=None))
    columns = kernel_data(some.function, some.table.columns)
    rows = [
        *some.spread(_SPREAD_ROWS),
        *np.argsort(-some.contributions(point))[:_HIGHEST_ROWS],
        *(end for values in columns for end in (values.argmin(), values.argmax())),
    ]
    few = some.on(some.table.take(np.unique(rows)))

    def figures(own: Any) -> Array:
        scores = np.concatenate([block for _, block in own.scores(point, basis)])
        return np.c_[own.contributions(point) / np.sqrt(likelihood.n_observations), scores]

    gaps = np.linalg.norm(figures(few.variant(_witnessed)) - figures(few), axis=1)
    return float(np.nan_to_num(gaps.max(), nan=np.inf) * likelihood.n_observations)
