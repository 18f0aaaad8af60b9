"""The log-likelihood and its derivatives at points that the user chooses."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlefit._base import MAX_GRID_POINTS, Array, Value, double_precision, read_only
from mlefit._display import plots
from mlefit._display.report import Displayed, Report
from mlefit._errors import ModelError, listing
from mlefit._likelihood import faults
from mlefit._likelihood.assembly import make_likelihood
from mlefit._likelihood.layout import Layout
from mlefit._likelihood.limits import FromInside
from mlefit._likelihood.rows import RowLikelihood
from mlefit._model.model import Model, checked_model
from mlefit._progress import progress_bar
from mlefit._solve.nodes import choose_nodes, refine_at

_GRID_NUMBERS = 2**16  # held in memory at once


def _natural_likelihood(
    model: Model, data: Any, weights: Any, missing: str
) -> tuple[RowLikelihood, Layout]:
    """A likelihood whose coordinates are the natural entries, and their constrained layout."""
    likelihood = make_likelihood(_unpenalized(model), data, weights=weights, missing=missing)
    natural = likelihood.with_layout(likelihood.layout.unconstrained())
    choose_nodes(natural, None)
    return natural, likelihood.layout


def _unpenalized(model: Model) -> Model:
    parts = tuple((name, _unpenalized(part)) for name, part in checked_model(model).parts)
    return model.replace(penalties=(), parts=parts)


def _require_all(layout: Layout, flat: Array, remedy: str) -> None:
    if absent := [label for label, x in zip(layout.entries.labels, flat) if np.isnan(x)]:
        raise ModelError(f"There is no value for {listing(absent)}. {remedy}")


def _at(
    model: Model, data: Any, params: Mapping[str, Any], weights: Any, missing: str
) -> tuple[RowLikelihood, Array]:
    likelihood, layout = _natural_likelihood(model, data, weights, missing)
    flat = layout.entries.read(params, "params")
    _require_all(layout, flat, "Give every parameter in params.")
    layout.check(flat, "The value")
    faults.check_indexes(likelihood, flat[None])
    refine_at(likelihood, flat)
    return likelihood, flat[None]


@double_precision
def loglik(
    model: Model,
    data: Any,
    params: Mapping[str, Any],
    *,
    weights: Any = None,
    missing: str = "raise",
) -> float:
    """The log-likelihood at `params`: -inf if it is not finite for some row.

    Like `score`, `information` and `surface`, it leaves out any penalty.
    """
    likelihood, points = _at(model, data, params, weights, missing)
    return float(likelihood.values(points)[0])


def _derivatives(likelihood: RowLikelihood, points: Array) -> tuple[Array, Array]:
    value, gradient, hessian = (part[0] for part in FromInside(likelihood).derivatives(points))
    if not np.isfinite(value):
        raise likelihood.impossible(points)
    if not np.isfinite(hessian).all():
        raise likelihood.not_differentiable(points[0])
    return gradient, hessian


@double_precision
def score(
    model: Model,
    data: Any,
    params: Mapping[str, Any],
    *,
    weights: Any = None,
    missing: str = "raise",
) -> dict[str, Value]:
    """The gradient of the log-likelihood in each entry on the natural scale, by name."""
    likelihood, points = _at(model, data, params, weights, missing)
    return likelihood.layout.entries.split(_derivatives(likelihood, points)[0])


@double_precision
def information(
    model: Model,
    data: Any,
    params: Mapping[str, Any],
    *,
    weights: Any = None,
    missing: str = "raise",
) -> Array:
    """Minus the Hessian of the log-likelihood, over the flattened natural entries."""
    return -_derivatives(*_at(model, data, params, weights, missing))[1]


@dataclass(frozen=True, eq=False, repr=False)
class Surface(Displayed):
    """The log-likelihood on a grid: `loglik` has one axis for each of `grids`."""

    grids: Mapping[str, Array]
    loglik: Array

    @property
    def maximum(self) -> dict[str, float]:
        """The grid point with the highest log-likelihood."""
        at = np.unravel_index(self.loglik.argmax(), self.loglik.shape)
        return {name: float(grid[i]) for (name, grid), i in zip(self.grids.items(), at)}

    def plot(self, ax: Any = None, *, filled: bool = False) -> Any:
        """Draw a curve or contours with the maximum marked, and return the matplotlib axes."""
        if len(self.grids) > 2 or min(self.loglik.shape) < 2 or np.isinf(self.loglik).all():
            raise ModelError(
                "A plot needs one or two grids of several values each, on which the "
                "log-likelihood is somewhere finite. Hold other parameters with fixed=."
            )
        if len(self.grids) == 2:
            return plots.surface(ax, self.grids, self.loglik, filled)
        ((name, grid),) = self.grids.items()
        return plots.curve(ax, name, grid, self.loglik, (self.maximum[name], self.loglik.max()))

    def _report(self) -> Report:
        rows = [
            [
                name,
                f"{len(grid):,}",
                *(f"{x:g}" for x in (grid.min(), grid.max(), self.maximum[name])),
            ]
            for name, grid in self.grids.items()
        ]
        highest = [f"Highest log-likelihood {self.loglik.max():.6f}"]
        return Report(
            "Log-likelihood surface", "", highest, ["", "Points", "From", "To", "Best"], rows
        )

    def _columns(self) -> dict[str, Any]:
        mesh = np.meshgrid(*self.grids.values(), indexing="ij")
        return {
            **{k: axis.ravel() for k, axis in zip(self.grids, mesh)},
            "loglik": self.loglik.ravel(),
        }


def _checked_grids(grids: Mapping[str, Any]) -> dict[str, Array]:
    if not isinstance(grids, Mapping) or not grids:
        raise ModelError('grids must be a dict from names to values, such as {"mu": range(50)}.')
    count = math.prod(len(grid) if hasattr(grid, "__len__") else 1 for grid in grids.values())
    if count > MAX_GRID_POINTS:
        raise ModelError(
            f"The grid has {count:,} points; the limit is {MAX_GRID_POINTS:,}. Make it coarser."
        )
    checked = {}
    for name, grid in grids.items():
        values = np.array(grid)
        numeric = values.dtype.kind in "iuf" and np.isfinite(values).all()
        if values.ndim != 1 or not len(values) or not numeric:
            raise ModelError(f"The grid for {name!r} must be a 1-D sequence of finite numbers.")
        checked[name] = read_only(values.astype(float))
    return checked


@double_precision
def surface(
    model: Model,
    data: Any,
    grids: Mapping[str, Any],
    *,
    fixed: Mapping[str, Any] | None = None,
    weights: Any = None,
    missing: str = "raise",
    progress: bool | None = None,
) -> Surface:
    """The log-likelihood at every combination of the grids, with other entries as in `fixed`."""
    grids = _checked_grids(grids)
    likelihood, layout = _natural_likelihood(model, data, weights, missing)
    flat = layout.entries.read(fixed, "The fixed value")
    varied = [layout.entries.find_one(name) for name in grids]
    for end in (np.min, np.max):
        flat[varied] = [end(grid) for grid in grids.values()]
        _require_all(layout, flat, "Give each parameter a grid, or a value in fixed=.")
        layout.check(flat, "A grid or fixed value")
        refine_at(likelihood, flat)

    shape = tuple(map(len, grids.values()))
    values, step = np.empty(math.prod(shape)), max(_GRID_NUMBERS // len(flat) // 16, 1)
    with progress_bar(progress, "Surface", "points", len(values)) as advance:
        for start in range(0, len(values), step):
            at = np.arange(start, min(start + step, len(values)))
            points = np.tile(flat, (len(at), 1))
            for entry, grid, index in zip(varied, grids.values(), np.unravel_index(at, shape)):
                points[:, entry] = grid[index]
            values[at] = likelihood.values(points)
            advance(len(at))
    result = Surface(grids, read_only(values.reshape(shape)))
    flat[varied] = list(result.maximum.values())
    faults.check_indexes(likelihood, flat[None])
    return result
