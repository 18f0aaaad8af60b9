"""Evaluate a model's one-row rules, such as its CDF or sampler, over many rows."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from mlefit._base import Array, jit
from mlefit._declare.model import Model
from mlefit._errors import ModelError
from mlefit._problem import jaxprs
from mlefit._problem.jaxprs import Marks
from mlefit._problem.problem import Problem
from mlefit._problem.reuse import remembered, snapshot
from mlefit._problem.rows import padded
from mlefit._problem.tracing import explained

_BLOCK = 1024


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


class RowRule:
    """A compiled `function(values, extra)` of one row's parameters and columns, by name.

    It returns a dict of arrays. With `slopes`, their derivatives in the free coordinates follow.
    """

    def __init__(
        self,
        problem: Problem,
        function: Callable[[dict[str, Any], Any], Mapping[str, Any]],
        extra: Any = 0.0,
        slopes: bool = False,
    ) -> None:
        self.problem, self.types = problem, problem.density.types
        self.shapes: dict[str, tuple[int, ...]] = {}
        layout, first = problem.layout, 0 if problem.model.joint else 1

        def flat(point: Any, fixed: Any, extra: Any, *row: Any) -> Any:
            parameters = layout.entries.split(layout.traced(point, fixed))
            result = function(parameters | dict(zip(self.types, row)), extra)
            parts = {name: jnp.asarray(part, dtype=float) for name, part in result.items()}
            self.shapes.update((name, part.shape) for name, part in parts.items())
            return jnp.concatenate([part.ravel() for part in parts.values()])

        columns = problem.table.columns
        row = [
            jax.ShapeDtypeStruct(columns[k].shape[first:], kind) for k, kind in self.types.items()
        ]
        try:
            jaxpr, key = snapshot(
                flat, np.zeros(problem.size), layout.fixed, np.asarray(extra), *row
            )
        except Exception as error:
            context = "Like the density, it is a jax.numpy function of one row."
            raise explained(f"A rule of {problem.model.name}", error, context) from error
        marks = [Marks()] * 3 + [Marks([name]) for name in self.types]
        self.reads = jaxprs.flow(jaxpr, marks)(jaxpr.jaxpr.outvars[0])

        def run(*arguments: Any) -> Any:
            def frozen(*inputs: Any) -> Any:
                return jaxpr_as_fun(jaxpr)(*inputs)[0]

            value = frozen(*arguments)
            return jnp.column_stack([value, jax.jacfwd(frozen)(*arguments)]) if slopes else value

        axes = (0, None, *[0] * (1 + len(row)))
        self._program = remembered(key and ("rows", slopes, key), lambda: jit(jax.vmap(run, axes)))

    def flat(self, points: Array, columns: Mapping[str, Array], extra: Any = 0.0) -> Array:
        """The raveled results. `points` and `extra` have a row for each row, or one for all."""
        count = len(next(iter(columns.values())))
        points = np.broadcast_to(points, (count, self.problem.size))
        extra = extra if np.ndim(extra) else np.broadcast_to(extra, count)
        length, results = 1 if self.problem.model.joint else _BLOCK, []
        for start in range(0, count, length):
            at = slice(start, start + length)
            row = [columns[name][at].astype(kind) for name, kind in self.types.items()]
            point, own, *row = (padded(values, length) for values in (points[at], extra[at], *row))
            results.append(np.asarray(self._program(point, self.problem.layout.fixed, own, *row)))
        return np.concatenate(results)[:count]

    def split(self, flat: Array) -> dict[str, Array]:
        """Raveled results by name, behind the axis of rows."""
        ends = np.cumsum([0, *(int(np.prod(shape)) for shape in self.shapes.values())])
        return {
            name: flat[:, start:end].reshape(len(flat), *shape)
            for (name, shape), start, end in zip(self.shapes.items(), ends, ends[1:])
        }

    def __call__(
        self, points: Array, columns: Mapping[str, Array], extra: Any = 0.0
    ) -> dict[str, Array]:
        return self.split(self.flat(points, columns, extra))
