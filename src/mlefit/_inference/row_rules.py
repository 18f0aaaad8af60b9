"""Evaluate a model's one-row rules, such as its CDF or sampler, over many rows."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlefit._backend.function import Columns, RowFunction
from mlefit._base import Array
from mlefit._declare.model import Model
from mlefit._errors import ModelError
from mlefit._problem.density import check_unchanged, explained
from mlefit._problem.entries import consecutive
from mlefit._problem.problem import Problem
from mlefit._trace import jaxprs
from mlefit._trace.fingerprint import fingerprint
from mlefit._trace.jaxprs import Marks
from mlefit._trace.reuse import Frozen, freeze, remembered
from mlefit._trace.split import Column

Rule = Callable[[dict[str, Any], Any], Mapping[str, Any]]
Shapes = Mapping[str, tuple[int, ...]]

_EXTRA = "(extra)"  # which no column of a model can be called


def required_rule(model: Model, name: str, purpose: str) -> Callable[..., Any]:
    """A model's rule, or an error that says how to attach it."""
    if (rule := getattr(model, name)) is None:
        hint = ""
        if name == "sampler" and model.response_interval is not None:
            hint = " A censored model has one only if left= or right= gives every row's limit."
        raise ModelError(
            f"{purpose} needs the model's {name}, which {model.name} does not have. Attach one "
            f"with model.replace({name}=...).{hint}"
        )
    return rule


def _frozen(
    function: Rule, parameters: Shapes, columns: tuple[Column, ...]
) -> tuple[Frozen, Shapes]:
    """The function with its results raveled, and their shapes."""
    known = fingerprint(function, samplers=True)
    shapes: dict[str, tuple[int, ...]] = {}

    def flat(*inputs: Any) -> jax.Array:
        values = dict(zip([*parameters, *(column.name for column in columns)], inputs))
        result = function(values, values.pop(_EXTRA))
        parts = {name: jnp.asarray(part, dtype=float) for name, part in result.items()}
        shapes.update((name, part.shape) for name, part in parts.items())
        return jnp.concatenate([part.ravel() for part in parts.values()])

    def trace() -> tuple[Frozen, Shapes]:
        inputs = [jax.ShapeDtypeStruct(shape, float) for shape in parameters.values()]
        inputs += [jax.ShapeDtypeStruct(column.shape, column.dtype) for column in columns]
        return freeze(flat, *inputs, transparent=known is not None), shapes

    return remembered(known and (known, *parameters.items(), *columns), trace)


class RowRule:
    """A frozen `function(values, extra)` of one row's parameters and columns, by name.

    It returns a dict of arrays. `extra` has an entry for each row, or is one number for all.
    """

    def __init__(self, problem: Problem, function: Rule, extra: Any = 0.0) -> None:
        check_unchanged(problem.model, problem.density, problem.layout, problem.table)
        self.layout, extra = problem.layout, np.asarray(extra)
        parameters = self.layout.entries.shapes
        columns = (*problem.density.columns, Column(_EXTRA, extra.shape, extra.dtype.name))
        try:
            frozen, self.shapes = _frozen(function, parameters, columns)
        except Exception as error:
            context = "Like the density, it is a jax.numpy function of one row."
            raise explained(f"A rule of {problem.model.name}", error, context) from error
        marks = [Marks()] * len(parameters) + [Marks([column.name]) for column in columns]
        self.reads = jaxprs.flow(frozen.jaxpr, marks)(frozen.jaxpr.jaxpr.outvars[0]) - {_EXTRA}
        self._function = RowFunction.of(frozen, self.layout.pieces, columns, problem.model.joint)

    def _rows(self, columns: Columns, extra: Any) -> tuple[Array, Columns, int]:
        count = next(iter(columns.values())).shape[0]
        extra = extra if np.ndim(extra) else np.broadcast_to(extra, count)
        return self.layout.fixed, {**columns, _EXTRA: extra}, count

    def flat(self, points: Array, columns: Columns, extra: Any = 0.0) -> Array:
        """The raveled results. `points` has a row for each row, or is one point for all."""
        return self._function.values(np.atleast_2d(points), *self._rows(columns, extra))

    def slopes(self, point: Array, columns: Columns, extra: Any = 0.0) -> Array:
        """The raveled results' derivatives in the free coordinates."""
        found = self._function.slopes(point, *self._rows(columns, extra), np.eye(len(point)))
        return np.concatenate([slopes for _, slopes in found])

    def split(self, flat: Array) -> dict[str, Array]:
        """Raveled results by name, behind the axis of rows."""
        places = consecutive({name: math.prod(shape) for name, shape in self.shapes.items()})
        return {
            k: flat[:, places[k]].reshape(len(flat), *shape) for k, shape in self.shapes.items()
        }

    def __call__(self, points: Array, columns: Columns, extra: Any = 0.0) -> dict[str, Array]:
        return self.split(self.flat(points, columns, extra))
