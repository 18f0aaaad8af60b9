"""Name the rows, columns and operations behind a log-likelihood that cannot be used."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from mlefit._backend import xla_programs
from mlefit._backend.function import typed
from mlefit._backend.xla_programs import Task
from mlefit._backend.xla_rows import missing_derivatives
from mlefit._base import Array
from mlefit._errors import DataError, ModelError, listing
from mlefit._likelihood.density import Density
from mlefit._likelihood.exactness import without_integrals
from mlefit._trace import jaxprs
from mlefit._trace.jaxprs import NO_DERIVATIVE, Equation, Jaxpr, Marks
from mlefit._trace.parameters import traced_values

if TYPE_CHECKING:
    from mlefit._likelihood.rows import RowLikelihood

WHOLE_DENSITY = (
    "To be integrated, a density must fall away in its tails, and be -inf or NaN outside its "
    "support. ml.normalized(model, lower=..., upper=...) sets the support and supplies the "
    "constant; constrain any parameter whose sign decides whether the tails fall."
)
_FAR_OUT_OF_RANGE = -(2**30)


def _column_marks(density: Density) -> list[Marks]:
    return [Marks()] * len(density.parameters) + [Marks([name]) for name in density.types]


def index_columns(density: Density) -> list[str]:
    """The columns that decide where the density reads from an array."""
    found: set[str] = set()

    def note(equation: Equation, marks: list[Marks], _: Jaxpr) -> Equation:
        if equation.primitive.name in ("gather", "dynamic_slice"):
            found.update(*marks[1:])
        return equation

    jaxprs.rewrite(density.frozen.jaxpr, note, _column_marks(density))
    return sorted(found)


def _strict_indexing(density: Density) -> Jaxpr | None:
    """A trace in which reading past either end of an array, by the data's doing, gives NaN.

    Such a read in the unused branch of a `where` is harmless, and stays so.
    """
    if not index_columns(density):
        return None
    return jaxprs.rewrite(density.frozen.jaxpr, _strict_read, _column_marks(density))


def _strict_read(equation: Equation, marks: list[Marks], jaxpr: Jaxpr) -> Equation:
    name = equation.primitive.name
    if name == "add" and marks[0] and _wraps_negative_index(equation, jaxpr):
        return jaxprs.calling(_unwrapped, equation)
    if name not in ("gather", "dynamic_slice") or not any(marks[1:]):
        return equation
    kind = equation.outvars[0].aval.dtype.kind
    fill = np.nan if kind == "f" else _FAR_OUT_OF_RANGE
    modes = jax.lax.GatherScatterMode
    if kind not in "fi" or equation.params.get("mode") == modes.CLIP:
        return equation
    if name == "gather":
        return equation.replace(
            params={**equation.params, "mode": modes.FILL_OR_DROP, "fill_value": fill}
        )
    return jaxprs.calling(_filled_slice, equation, equation.params["slice_sizes"], fill)


def _unwrapped(index: Any, _: Any) -> Any:
    return index + 0


def _filled_slice(sizes: Sequence[int], fill: float, array: Any, *starts: Any) -> Any:
    fits = [(at >= 0) & (at + size <= n) for at, size, n in zip(starts, sizes, array.shape)]
    return jnp.where(jnp.array(fits).all(), jax.lax.dynamic_slice(array, starts, sizes), fill)


def _wraps_negative_index(addition: Equation, jaxpr: Jaxpr) -> bool:
    """Whether this is the sum in JAX's own `select(i < 0, i + length, i)`."""
    if addition.outvars[0].aval.dtype.kind != "i":
        return False
    for test in jaxpr.eqns:
        if test.primitive.name == "lt" and getattr(test.invars[1], "val", None) == 0:
            wanted = [test.outvars[0], test.invars[0], addition.outvars[0]]
            distinct = wanted[1] is not wanted[2]
            if distinct and any(
                all(any(v is w for v in e.invars) for w in wanted) for e in jaxpr.eqns
            ):
                return True
    return False


def check_indexes(likelihood: RowLikelihood, points: Array) -> None:
    """Refuse data whose codes JAX would clamp or wrap. There is one point for each data set."""
    for part in likelihood.parts.values():
        _check_indexes(part, points)


def _check_indexes(likelihood: RowLikelihood, points: Array) -> None:
    strict = likelihood.variant(_strict_indexing)
    if strict is None:
        return
    if likelihood.lengths is not None:
        sets = np.arange(likelihood.n_sets)
        lost = strict.partial_values(points, sets)[1]
        for index in np.flatnonzero(lost > likelihood.partial_values(points, sets)[1]):
            check_indexes(likelihood.only(int(index)), points[index, None])
        return

    def check(part: RowLikelihood) -> None:
        checked = part.variant(_strict_indexing).contributions(points[0])  # type: ignore[union-attr]
        rows = np.flatnonzero(np.isnan(checked) & ~np.isnan(part.contributions(points[0])))
        if len(rows):
            names = index_columns(part.density)
            aligned = len(checked) == len(part.table)
            place = f" in {part.table.name_rows(rows)}" if aligned else ""
            first = listing(f"{name} = {part.table.columns[name][rows[0]]}" for name in names)
            raise DataError(
                f"Column {listing(map(repr, names))} gives an index out of range{place}"
                f"{f'; the first has {first}' if aligned else ''}. Indexes run from 0 to one "
                "less than the length: subtract 1 from codes that start at 1, and remove rows "
                "whose code is -1 for missing."
            )

    likelihood.map(check)


def impossible_rows(likelihood: RowLikelihood, points: Array) -> DataError | ModelError:
    """The error for data that none of the points, the most promising first, could explain."""
    check_indexes(likelihood, points[:1])
    plain = likelihood.function.has_integral and likelihood.variant(without_integrals)
    if plain and np.isfinite(plain.values(points)).any():
        return ModelError(
            f"Under every parameter value tried, an integral of {likelihood.model.name} diverges, "
            f"is zero, or shows that the density is incomplete. {WHOLE_DENSITY}"
        )

    def find(part: RowLikelihood) -> tuple[int, int, str]:
        faults = np.array([~np.isfinite(part.contributions(point)) for point in points])
        always = faults.all(axis=0)
        rows = np.flatnonzero(always if always.any() else faults[0])
        if not len(rows) or faults.shape[1] != len(part.table):
            return len(rows), faults.shape[1], "the data"
        values = {name: v[rows[0]] for name, v in part.table.columns.items() if v.ndim == 1}
        first = listing(f"{name} = {value:g}" for name, value in values.items())
        where = part.table.name_rows(rows) + (f"; the first has {first}" if first else "")
        return len(rows), faults.shape[1], where

    found = likelihood.map(find)
    where = next((text for count, _, text in found if count), "the data")
    remedy = "Correct or remove such rows, or use a model whose support includes them"
    if all(count == total for count, total, _ in found):
        remedy = (
            "Check the density's formula and constraints, or give a start at which it is finite"
        )
    if names := index_columns(likelihood.density):
        remedy += f"; check too that {listing(names)} indexes from 0 and stays in range"
    return DataError(
        f"Under every parameter value tried, the log-density of {likelihood.model.name} is not "
        f"finite for {where}. {remedy}."
    )


def explain_derivatives(likelihood: RowLikelihood, point: Array) -> str:
    """Why JAX gives no derivative at a point: the operation, and the rows if only some."""
    refused = missing_derivatives(likelihood.function)
    reason = refused.get(Task("hessian"))
    if reason and Task("hessian", "forward") in refused:
        return (
            f"JAX cannot differentiate {likelihood.model.name} twice ({reason.splitlines()[0]}); "
            "ml.special has the incomplete gamma and beta functions with all derivatives"
        )
    found = [text for text in likelihood.map(lambda part: _nan_derivative(part, point)) if text]
    return found[0] if found else f"JAX's derivatives of {likelihood.model.name} are not finite"


def _nan_derivative(likelihood: RowLikelihood, point: Array) -> str:
    density, fixed, table = likelihood.function, likelihood.layout.fixed, likelihood.table
    traced, columns = (
        density.frozen.jaxpr,
        [typed(table.columns[c.name], c.dtype) for c in density.columns],
    )
    steps = [e for e in traced.eqns if getattr(e.outvars[0].aval, "dtype", 0) == np.float64]
    steps = [e for e in steps if not isinstance(e.outvars[0], core.DropVar)]
    exposed = traced.jaxpr.replace(outvars=[equation.outvars[0] for equation in steps])
    run = core.jaxpr_as_fun(core.ClosedJaxpr(exposed, traced.consts))

    def bends(function: Any) -> Sequence[Any]:
        def slope(at: Any) -> Any:
            return jax.jvp(function, (at,), (np.ones_like(point),))[1]

        return jax.jvp(slope, (point,), (np.ones_like(point),))[1]

    try:
        by_row = jax.jit(
            lambda c: bends(lambda at: xla_programs.contributions(density, at, fixed, c))
        )(columns)
    except NO_DERIVATIVE:
        return ""
    if not len(rows := np.flatnonzero(~np.isfinite(by_row))):
        return ""
    row = columns if density.joint else [values[rows[0]] for values in columns]

    def each_step(at: Any) -> Any:
        return run(*traced_values(density.pieces, at, fixed), *row)

    # An operation that is itself not finite sits in an unused branch, or the row would not be.
    outcomes = zip(steps, *jax.jit(lambda: (each_step(point), bends(each_step)))())
    faulty = (e for e, x, bend in outcomes if np.isfinite(x).all() and not np.isfinite(bend).all())
    place = f" in {table.name_rows(rows)}" if len(by_row) == len(table) else ""
    return (
        f"The derivative of {jaxprs.describe(next(faulty, steps[-1]))} is not finite{place}; "
        "to avoid that, give the operation a harmless input there with jnp.where"
    )
