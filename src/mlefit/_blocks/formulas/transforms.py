"""Transforms that remember the fitted data, and count a row of frequency 3 as three rows."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mlefit._base import MAX_PARAMETERS, Array
from mlefit._data.sparse import check_cells
from mlefit._errors import ModelError, import_extra


class Memory(NamedTuple):
    """What one call of a transform has learnt, which is nothing yet if `state` is empty."""

    state: dict[str, Any]
    frequencies: Array | None


@dataclass(frozen=True)
class Basis:
    """Several columns from one transform."""

    values: Array
    names: tuple[str, ...]
    spans_intercept: bool = False

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.values, dtype, copy=copy)

    def __getitem__(self, index: Any) -> Array:
        return self.values[index]


def formulaic_transforms() -> ModuleType:
    """formulaic's own functions."""
    return import_extra("formulaic.transforms", "formula")


def _counted(memory: Memory, x: Array) -> tuple[Array, Array]:
    """The finite rows with their frequencies. The others are reported later, by their place."""
    counts = np.ones(len(x)) if memory.frequencies is None else memory.frequencies
    finite = np.isfinite(x).reshape(len(x), -1).all(axis=1)
    return (x, counts) if finite.all() or not finite.any() else (x[finite], counts[finite])


def _check_width(width: int, x: Array) -> None:
    if width > MAX_PARAMETERS:
        raise ModelError(
            f"A basis of {width:,} columns is beyond the limit of {MAX_PARAMETERS:,} parameters. "
            "Use a smaller one."
        )
    check_cells("A basis", (len(x), width))


def _scale(
    memory: Memory, data: ArrayLike, center: Any = True, scale: Any = True, ddof: float = 1
) -> Array:
    x, state = np.asarray(data, dtype=float), memory.state
    if not state:
        seen, counts = _counted(memory, x)
        if isinstance(center, bool):
            center = np.average(seen, 0, counts) if center else 0.0
        if isinstance(scale, bool):
            # Where frequencies are shares, the lightest row stands for one observation.
            freedom = counts.sum() - ddof * min(counts.min(), 1)
            scale = np.sqrt(counts @ (seen - center) ** 2 / freedom) if scale else 1.0
        state.update(center=center, scale=scale)
    return (x - state["center"]) / state["scale"]


def _center(memory: Memory, data: ArrayLike) -> Array:
    return _scale(memory, data, scale=False)


def _standardize(
    memory: Memory, x: ArrayLike, center: Any = True, rescale: Any = True, ddof: float = 0
) -> Array:
    return _scale(memory, x, center, rescale, ddof)


def _poly(memory: Memory, x: ArrayLike, degree: int = 1, raw: bool = False) -> Basis:
    """Orthonormal polynomials, as in R, by their three-term recurrence."""
    x, state = np.asarray(x, dtype=float), memory.state
    _check_width(degree, x)
    if raw:
        return Basis(x[:, None] ** np.arange(1, degree + 1), tuple(map(str, range(degree))))
    if not state:
        seen, counts = _counted(memory, x)
        if len(np.unique(seen[: 8 * degree])) <= degree and len(np.unique(seen)) <= degree:
            raise ValueError(f"A polynomial of degree {degree} needs more distinct values.")
        shifts, norms = [], [np.sqrt(counts.sum())]
        before, last = np.zeros(len(seen)), np.full(len(seen), 1 / norms[0])
        for _ in range(degree):
            shifts.append(counts @ (seen * last**2))
            following = (seen - shifts[-1]) * last - norms[-1] * before
            norms.append(np.sqrt(counts @ following**2))
            before, last = last, following / norms[-1]
        state.update(shifts=shifts, norms=norms)
    norms, columns = state["norms"], np.zeros((degree + 2, len(x)))
    columns[1] = 1 / norms[0]
    for k, shift in enumerate(state["shifts"]):
        columns[k + 2] = ((x - shift) * columns[k + 1] - norms[k] * columns[k]) / norms[k + 1]
    return Basis(columns[2:].T, tuple(map(str, range(1, degree + 1))))


def _quantiles(x: Array, counts: Array, shares: Array) -> Array:
    """`np.quantile` of the rows, each repeated as often as its frequency says."""
    order = np.argsort(x)
    ends = np.cumsum(counts[order] / min(counts.min(), 1))
    below, fraction = np.divmod(shares * (ends[-1] - 1), 1)
    at = np.searchsorted(ends, [below, below + 1], side="right").clip(max=len(x) - 1)
    low, high = x[order[at]]
    return low + fraction * (high - low)


def _spline_basis(columns: Any, spans_intercept: bool = False) -> Basis:
    return Basis(np.array(list(columns.values())).T, tuple(map(str, columns)), spans_intercept)


def _b_spline(
    memory: Memory,
    x: ArrayLike,
    df: int | None = None,
    knots: ArrayLike | None = None,
    degree: int = 3,
    include_intercept: bool = False,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
    extrapolation: str = "raise",
) -> Basis:
    x, inner = np.asarray(x, dtype=float), (df or 0) - degree - include_intercept
    _check_width(df or degree, x)
    if memory.frequencies is not None and not memory.state and knots is None and inner > 0:
        seen, counts = _counted(memory, x)
        inside = (extrapolation == "extend") | (seen == np.clip(seen, lower_bound, upper_bound))
        shares = np.linspace(0, 1, inner + 2)[1:-1]
        df, knots = None, _quantiles(seen[inside], counts[inside], shares).tolist()
    options = df, knots, degree, include_intercept, lower_bound, upper_bound, extrapolation
    columns = formulaic_transforms().basis_spline(x, *options, _state=memory.state)
    return _spline_basis(columns, include_intercept)


def _cubic_spline(
    kind: str, memory: Memory, x: ArrayLike, df: int | None = None, *more: Any, **options: Any
) -> Basis:
    """Its knots are among the distinct values, so only centring depends on frequencies."""
    spline, x = getattr(formulaic_transforms(), kind), np.asarray(x, dtype=float)
    _check_width(df or 1, x)
    centred = isinstance(asked := options.get("constraints"), str) and asked == "center"
    if centred and memory.frequencies is not None and not memory.state:
        free = spline(x, df and df + 1, *more, **options | {"constraints": None})
        values, counts = _counted(memory, _spline_basis(free).values)
        options["constraints"] = np.average(values, 0, counts)[None]
    return _spline_basis(spline(x, df, *more, **options, _state=memory.state))


REMEMBERING: dict[str, Callable[..., Array | Basis]] = {
    "center": _center,
    "scale": _scale,
    "standardize": _standardize,
    "poly": _poly,
    "bs": _b_spline,
    "cr": functools.partial(_cubic_spline, "natural_cubic_spline"),
    "cs": functools.partial(_cubic_spline, "natural_cubic_spline"),
    "cc": functools.partial(_cubic_spline, "cyclic_cubic_spline"),
}
