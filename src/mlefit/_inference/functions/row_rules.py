"""Evaluate a model's one-row rules, such as its CDF or sampler, over many rows."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlefit._backend.function import Columns, RowFunction
from mlefit._backend.local import Neighbourhood, is_linear
from mlefit._base import Array
from mlefit._blocks.completion import completed
from mlefit._errors import ModelError
from mlefit._inference.functions.delta import Delta, Jacobian, Linearized
from mlefit._likelihood.density import check_unchanged, explained
from mlefit._likelihood.entries import consecutive
from mlefit._likelihood.faults import WHOLE_DENSITY
from mlefit._likelihood.reading import Reading, Shapes, freeze_reading
from mlefit._likelihood.rows import RowLikelihood
from mlefit._model.model import Model, check_discreteness_known
from mlefit._trace import jaxprs
from mlefit._trace.fingerprint import fingerprint
from mlefit._trace.graph import Unsupported
from mlefit._trace.jaxprs import Marks
from mlefit._trace.reuse import Frozen, remembered
from mlefit._trace.split import Column

Rule = Callable[[dict[str, Any], Any], Mapping[str, Any]]

_EXTRA = "(extra)"  # which no column of a model can be called
_SLOPES_AT_ONCE = 2**22


def required_rule(
    likelihood: RowLikelihood, name: str, purpose: str, uncensored: bool = False
) -> Callable[..., Any]:
    """A model's own rule, or one from its density, or an error that says how to attach it."""
    model = likelihood.model
    model = model.uncensored or model if uncensored else model
    if getattr(model, name) is None and has_one_response(likelihood):
        check_discreteness_known(model, likelihood.table.columns[model.response])
        model = completed(model)
    if (rule := getattr(model, name)) is None:
        hint = ""
        if name == "sampler" and model.response_interval is not None:
            hint = " Intervals do not show how another response would have been censored."
        raise ModelError(
            f"{purpose} needs the model's {name}, which {model.name} does not have. Attach one "
            f"with model.replace({name}=...).{hint}"
        )
    return rule


def has_one_response(likelihood: RowLikelihood) -> bool:
    """Whether the rows are independent, with one number each to be explained."""
    columns, model = likelihood.table.columns, likelihood.model
    return not model.joint and columns[model.response].ndim == 1


def no_number(model: Model, name: str) -> ModelError:
    """The error for a rule that gives NaN at the estimates."""
    return ModelError(
        f"The {name} of {model.name} gives NaN at the estimates. Check it, if you attached it. If "
        f"not, the density does not integrate to 1 over {model.response!r}. {WHOLE_DENSITY}"
    )


def _frozen(
    function: Rule, parameters: Shapes, columns: tuple[Column, ...], latent: Shapes
) -> tuple[Frozen, Reading | None, Shapes]:
    """The function with its results raveled, what it reads of latent values, and their shapes."""
    known = fingerprint(function, samplers=True)
    shapes: dict[str, tuple[int, ...]] = {}

    def flat(values: dict[str, Any], _: object) -> jax.Array:
        result = function(values, values.pop(_EXTRA))
        parts = {name: jnp.asarray(part, dtype=float) for name, part in result.items()}
        shapes.update((name, part.shape) for name, part in parts.items())
        return jnp.concatenate([part.ravel() for part in parts.values()])

    def trace() -> tuple[Frozen, Reading | None, Shapes]:
        return *freeze_reading(flat, parameters, columns, latent, known is not None), shapes

    return remembered(known and (known, *parameters.items(), *columns, *latent.items()), trace)


class RowRule:
    """A frozen `function(values, extra)` of one row's parameters and columns, by name.

    It returns a dict of arrays. `extra` has an entry for each row, or is one number for all. Any
    latent arrays take the `latent_values`, which have a row for each copy.
    """

    def __init__(self, likelihood: RowLikelihood, function: Rule, extra: Any = 0.0) -> None:
        check_unchanged(likelihood.model, likelihood.density, likelihood.layout, likelihood.table)
        self.layout, extra = likelihood.layout, np.asarray(extra)
        parameters, own = self.layout.entries.shapes, likelihood.density.reading
        columns = (*likelihood.density.columns, Column(_EXTRA, extra.shape, extra.dtype.name))
        try:
            frozen, self.reading, self.shapes = _frozen(
                function, parameters, columns, own.shapes if own else {}
            )
        except Exception as error:
            context = "Like the density, it is a jax.numpy function of one row."
            raise explained(f"A rule of {likelihood.model.name}", error, context) from error
        self.latent_values = likelihood.latent_values
        self.places = consecutive({name: math.prod(shape) for name, shape in self.shapes.items()})
        marks = [Marks()] * len(parameters) + [Marks([column.name]) for column in columns]
        if self.reading:
            columns = self.reading.inputs(moving=False)
            marks += [Marks(self.reading.index_columns)] * 2
        self.reads = jaxprs.flow(frozen.jaxpr, marks)(frozen.jaxpr.jaxpr.outvars[0]) - {_EXTRA}
        self.function = partial(
            RowFunction.of, frozen, self.layout.pieces, columns, likelihood.model.joint
        )

    def with_extra(self, columns: Columns, extra: Any) -> Columns:
        count = next(iter(columns.values())).shape[0]
        return {**columns, _EXTRA: extra if np.ndim(extra) else np.broadcast_to(extra, count)}

    def _rows(self, columns: Columns, extra: Any) -> tuple[Array, Columns, int]:
        columns = self.with_extra(columns, extra)
        count = columns[_EXTRA].shape[0]
        if self.reading:
            columns = self.reading.given(columns, count, self.latent_values)
        return self.layout.fixed, columns, count

    def flat(self, points: Array, columns: Columns, extra: Any = 0.0) -> Array:
        """The raveled results. `points` has a row for each row, or is one point for all."""
        function = self.function(values_only=True)
        return function.values(np.atleast_2d(points), *self._rows(columns, extra))

    def linearized(
        self, delta: Delta, columns: Columns, extra: float, sloped: bool
    ) -> Iterator[tuple[int, slice, Linearized]]:
        """Each raveled result's index, some rows, and its values there near the estimates.

        A result that is the same in all rows may come once, with a single value.
        """
        function = self.function(values_only=not sloped)
        fixed, given, count = self._rows(columns, extra)
        if function.split is not None and is_linear(function.split):
            with contextlib.suppress(Unsupported):
                near = Neighbourhood(function, delta.point, fixed, delta.root, sloped)
                return near.stretches(given, count)
        return self._by_jacobian(delta, given, count, sloped)

    def _by_jacobian(
        self, delta: Delta, columns: Columns, count: int, sloped: bool
    ) -> Iterator[tuple[int, slice, Linearized]]:
        function = self.function(values_only=not sloped)
        fixed, size = self.layout.fixed, self.layout.size

        def result(k: int, rows: Columns, length: int, points: Array) -> Array:
            return function.values(np.atleast_2d(points), fixed, rows, length)[:, k]

        step = int(np.clip(_SLOPES_AT_ONCE // max(size * math.prod(function.shape), 1), 1, 8192))
        for start in range(0, count, step):
            at, length = slice(start, start + step), min(step, count - start)
            rows = {name: values[at] for name, values in columns.items()}
            values = function.values(delta.point[None], fixed, rows, length)
            slopes = np.zeros((*values.shape, size))
            if sloped:
                for own, found in function.slopes(delta.point, fixed, rows, length, np.eye(size)):
                    slopes[own] = found
            for k in range(values.shape[1]):
                evaluate = partial(result, k, rows, length)
                yield k, at, Jacobian(delta, evaluate, values[:, k], slopes[:, k])

    def split(self, flat: Array) -> dict[str, Array]:
        """Raveled results by name, behind the axis of rows."""
        rows = len(flat)
        return {k: flat[:, at].reshape(rows, *self.shapes[k]) for k, at in self.places.items()}

    def __call__(self, points: Array, columns: Columns, extra: Any = 0.0) -> dict[str, Array]:
        return self.split(self.flat(points, columns, extra))
