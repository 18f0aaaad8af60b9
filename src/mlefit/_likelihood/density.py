"""Trace a user's density once, and explain what stops that."""

import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlefit._data.columns import rows_where
from mlefit._data.table import Table
from mlefit._errors import DataError, ModelError, listing, warn
from mlefit._likelihood.entries import latent_shapes
from mlefit._likelihood.layout import Layout
from mlefit._likelihood.reading import Reading, freeze_reading
from mlefit._model.model import Model, call_by_name
from mlefit._trace import jaxprs
from mlefit._trace.arrays import OutOfRange
from mlefit._trace.conventions import absent_logs_vanish
from mlefit._trace.fingerprint import fingerprint
from mlefit._trace.jaxprs import Jaxpr, Marks
from mlefit._trace.reuse import Frozen, remembered
from mlefit._trace.split import Column

Types = Mapping[str, str]

_USE_WHERE = (
    "branches in Python on a parameter or on the data (with `if`, `and`, `or`, `max` or a "
    "loop's length). Use jnp.where(condition, a, b), & and |, or jnp.maximum"
)
_USE_JNP = (
    "hands a parameter or the data to NumPy, SciPy or math, which JAX cannot differentiate. Use "
    "jax.numpy (as jnp.log for np.log) and jax.scipy; to index a NumPy array by data, wrap it in "
    "jnp.asarray"
)
_EXPLANATIONS = (
    (jax.errors.TracerBoolConversionError, _USE_WHERE),
    (jax.errors.TracerArrayConversionError, _USE_JNP),
    (jax.errors.TracerIntegerConversionError, _USE_WHERE),
    (jax.errors.ConcretizationTypeError, _USE_JNP),
    (jax.errors.NonConcreteBooleanIndexError, "selects by a mask. Use jnp.where(mask, a, b)"),
)


@dataclass(frozen=True, eq=False)
class Density:
    """A model's log-density, frozen as a function of the natural parameters and the columns."""

    frozen: Frozen
    parameters: tuple[str, ...]
    columns: tuple[Column, ...]
    caution: str
    reading: Reading | None = None  # of latent values
    _variants: dict[Callable[..., Any], "Density | None"] = field(default_factory=dict)

    @property
    def inputs(self) -> tuple[Column, ...]:
        """The columns that the frozen function takes."""
        return self.reading.inputs(moving=True) if self.reading else self.columns

    @cached_property
    def types(self) -> Types:
        """The type that each column is passed as."""
        return {column.name: column.dtype for column in self.columns}

    @cached_property
    def used(self) -> Marks:
        """The parameters that the result depends on."""
        marks = [Marks([name]) for name in self.parameters]
        return jaxprs.flow(self.frozen.jaxpr, marks)(self.frozen.jaxpr.jaxpr.outvars[0])

    def variant(self, change: Callable[["Density"], Jaxpr | None]) -> "Density | None":
        """The density with a rewritten trace, or None if the change does not apply."""
        if change not in self._variants:
            jaxpr = change(self)
            self._variants[change] = jaxpr and replace(
                self, frozen=replace(self.frozen, jaxpr=jaxpr), _variants={}
            )
        return self._variants[change]


def trace_density(model: Model, layout: Layout, table: Table, uses_all: bool = True) -> Density:
    """The density as it is now, sharing all that was made for any earlier identical one."""
    first, shapes = 0 if model.joint else 1, layout.entries.shapes
    columns = [(k, v.shape[first:], v.dtype.char) for k, v in table.columns.items()]
    known = fingerprint(model.log_density)
    key = known and (
        known,
        model.joint,
        *model.parameters,
        *shapes.items(),
        *latent_shapes(model, table).items(),
        *columns,
        table.booleans,
    )
    density = remembered(key, lambda: _trace(model, shapes, table, transparent=known is not None))
    own = (p.name for p in layout.pieces if p.size and p.name in model.parameters and uses_all)
    in_priors = {name for latent in model.latents.values() for _, name in latent.arguments}
    if unused := [name for name in own if name not in density.used | in_priors]:
        raise ModelError(
            f"The result of {model.name} does not depend on {listing(map(repr, unused))}, which "
            "is declared but unused. Use it in the log-density, or remove it."
        )
    if density.caution:
        warn(density.caution)
    check_types(model, density, table)
    return density


def check_unchanged(model: Model, density: Density, layout: Layout, table: Table) -> None:
    """Refuse to trace more of a model if what it reads could not be copied, and has changed."""
    if fingerprint(model.log_density) is None and isinstance(density.frozen.key, tuple):
        now = _trace(model, layout.entries.shapes, table, transparent=False)
        if now.frozen.key != density.frozen.key:
            raise ModelError(
                f"{model.name} reads a variable that has changed since the fit, by way of a "
                "module or a jitted function. Restore the variable, or fit again."
            )


def check_types(model: Model, density: Density, table: Table) -> None:
    """Refuse fractions in a column that the density needs as an index or a flag."""
    for name, kind in density.types.items():
        values = table.columns[name]
        if kind != values.dtype and len(rows := rows_where(values != values.astype(kind))):
            raise DataError(
                f"{model.name} uses column {name!r} as an index or a flag, but it is "
                f"{values[rows[0]]} in {table.name_rows(rows)}. Give it whole numbers."
            )


def _trace(
    model: Model, shapes: Mapping[str, tuple[int, ...]], table: Table, transparent: bool
) -> Density:
    def density(values: dict[str, Any], _: object) -> Any:
        own = {name: values[name] for name in (*model.parameters, *table.columns)}
        return _checked_result(model, call_by_name(model.log_density, own))

    def columns(types: Types) -> tuple[Column, ...]:
        first = 0 if model.joint else 1
        return tuple(Column(k, v.shape[first:], types[k]) for k, v in table.columns.items())

    def attempt(types: Types) -> tuple[Frozen, Reading | None]:
        return freeze_reading(density, shapes, columns(types), latent, transparent)

    latent = latent_shapes(model, table)
    types, (frozen, reading) = _first_that_traces(model, table, attempt)
    caution = _check_precision(model, frozen.jaxpr)
    jaxpr = jaxprs.rewrite(frozen.jaxpr, absent_logs_vanish, [Marks(["parameter"])] * len(shapes))
    return Density(replace(frozen, jaxpr=jaxpr), tuple(shapes), columns(types), caution, reading)


def _checked_result(model: Model, result: Any) -> jax.Array:
    if result is None or isinstance(result, tuple | list | dict):
        raise ModelError(f"{model.name} returns {type(result).__name__}. Return the log-density.")
    result = jnp.asarray(result)
    if model.joint and result.ndim > 1:
        raise ModelError(
            f"{model.name} returns shape {result.shape}. A joint model returns a vector of "
            "contributions, or their total."
        )
    if not model.joint and result.shape != ():
        raise ModelError(
            f"{model.name} returns shape {result.shape} for one row, not a scalar. It sees one "
            "row at a time: sum over a vector row's entries, pass data as columns and not from "
            "outside the function, and give a column of scalars the shape (n,), not (n, 1)."
        )
    if jnp.iscomplexobj(result):
        raise ModelError(f"{model.name} returns a complex number. Return its real part.")
    return result.astype(float)


def _first_that_traces(
    model: Model, table: Table, attempt: Callable[[Types], Any]
) -> tuple[Types, Any]:
    """Pass a column as float64 unless the density needs it as an index or a flag.

    Integers overflow without a word, and JAX does arithmetic on booleans in float32.
    """
    floats = {name: values.dtype.name for name, values in table.columns.items()}
    try:
        return floats, attempt(floats)
    except ModelError:
        raise
    except Exception as error:
        failure = error

    def traces(types: Types) -> bool:
        nonlocal failure
        try:
            attempt(types)
        except Exception as error:
            if isinstance(error, (ModelError, OutOfRange, *(kind for kind, _ in _EXPLANATIONS))):
                failure = error
            return False
        return True

    integers = dict.fromkeys(floats, "int64")
    flags = integers | dict.fromkeys(table.booleans, "bool")
    # In a joint model a flag taken for an integer would index where it was meant to mask.
    for types in [flags] if model.joint or flags == integers else [flags, integers]:
        if traces(types):
            for name in types:
                wider = [floats[name], flags[name], types[name]]
                types[name] = next(kind for kind in wider if traces(types | {name: kind}))
            return types, attempt(types)
    first = 0 if model.joint else 1
    shapes = listing(f"{name} {values.shape[first:]}" for name, values in table.columns.items())
    sees = "whole columns" if model.joint else "one row at a time"
    context = f"It sees {sees}, with shapes {shapes}. Check these against the parameters' shapes."
    raise explained(model.name, failure, context) from failure


def explained(name: str, error: Exception, context: str) -> ModelError:
    """Why a function of the user's could not be traced, with their line at fault."""
    if isinstance(error, ModelError):
        return ModelError(str(error))
    if isinstance(error, OutOfRange):
        fault = ", at ".join(error.args)
        return ModelError(
            f"{name} reads past the end of an array: {fault}. "
            "Indexes run from 0 to one less than the length."
        )
    libraries = [str(Path(module.__path__[0]).parent) for module in (jax, np)]
    own = [*libraries, str(Path(__file__).parents[1])]
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((f for f in reversed(frames) if not f.filename.startswith(tuple(own))), None)
    line = f"\n  {frame.filename}:{frame.lineno}: {frame.line}" if frame else ""
    for kind, explanation in _EXPLANATIONS:
        if isinstance(error, kind):
            return ModelError(f"{name} {explanation}.{line}")
    return ModelError(f"{name} raised {type(error).__name__}: {error}{line}\n{context}")


@cache
def _is_narrow(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 8


def _check_precision(model: Model, jaxpr: Jaxpr) -> str:
    """Refuse arithmetic in single precision; return a warning about single-precision constants."""

    for equation in jaxprs.equations(jaxpr):
        if any(_is_narrow(v.aval.dtype) for v in equation.outvars if hasattr(v.aval, "dtype")):
            raise ModelError(
                f"{model.name} computes in float32, which spoils standard errors: "
                f"{jaxprs.describe(equation)}. JAX does so for booleans, 32-bit integers and "
                "float32 arrays. Convert them first with .astype(float)."
            )
    inputs = (v for equation in jaxprs.equations(jaxpr) for v in equation.invars)
    if any(_is_narrow(v.aval.dtype) for v in inputs if hasattr(v.aval, "dtype")):
        return (
            f"{model.name} uses a float32 constant, which is only good to 7 digits. Make it in "
            "float64, or after importing mlefit; copy any array that JAX has already used."
        )
    return ""
