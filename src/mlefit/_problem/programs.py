"""The compiled programs that evaluate a traced density on a block of rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from mlefit._base import jit
from mlefit._problem.jaxprs import Jaxpr

Function = Callable[..., Any]

# Each is tried where those before it give NaN or do not exist: `where` with an overflowing unused
# branch and `while_loop` need forward mode, and `custom_vjp` may allow reverse mode only.
MODES = ("reverse", "forward", "reverse only")


class Task(NamedTuple):
    """A program's job. Each takes a packed point, a block's columns and its weights.

    The packed point holds the coordinates, the fixed values, and for "hessian" a basis.
    Those that sum over rows return the log-likelihood first, and then
        value: the number of rows that are not finite, which the sum leaves out;
        gradient: the gradient;
        hessian: the gradient, and the Hessian times each basis vector.
    The others return something for each row: "rows" its log-density, "scores" its gradient.
    """

    kind: str
    mode: str = MODES[0]


@dataclass(frozen=True, eq=False)
class Density:
    """A frozen trace of a density, with the programs compiled from it so far."""

    jaxpr: Jaxpr  # from each parameter's coordinates, the fixed values, and the columns
    sizes: tuple[int, ...]
    n_entries: int
    types: Mapping[str, str]
    joint: bool
    caution: str = ""
    unavailable: dict[Task, str] = field(default_factory=dict)  # with JAX's reason
    _programs: dict[Any, Function] = field(default_factory=dict)
    _variants: dict[Function, "Density | None"] = field(default_factory=dict)

    @cached_property
    def size(self) -> int:
        return sum(self.sizes)

    def variant(self, change: Callable[["Density"], Jaxpr | None]) -> "Density | None":
        """The density with a rewritten trace, or None if the change does not apply."""
        if change not in self._variants:
            jaxpr = change(self)
            shared = (self.sizes, self.n_entries, self.types, self.joint)
            self._variants[change] = None if jaxpr is None else Density(jaxpr, *shared)
        return self._variants[change]

    def program(self, task: Task, batched: str | None = None) -> Function:
        """A task for one point, for several "points", or for several "tiles" of own rows."""
        if (task, batched) not in self._programs:

            def run(packed: Any, columns: Any, weights: Any) -> Any:
                return self._run(task, packed, columns, weights)

            axes = {"points": (0, None, None), "tiles": 0}
            self._programs[task, batched] = jit(jax.vmap(run, axes[batched]) if batched else run)
        return self._programs[task, batched]

    def inputs(self, point: Any, fixed: Any) -> list[Any]:
        """The leading arguments of the trace."""
        ends = np.cumsum([0, *self.sizes])
        return [*(point[start:end] for start, end in zip(ends, ends[1:])), fixed]

    def contributions(self, point: Any, fixed: Any, columns: Any) -> jax.Array:
        """The log-density of each row."""

        def one(*row: Any) -> jax.Array:
            return jaxpr_as_fun(self.jaxpr)(*self.inputs(point, fixed), *row)[0]

        return jnp.atleast_1d(one(*columns)) if self.joint else jax.vmap(one)(*columns)

    def total(self, point: Any, fixed: Any, columns: Any, weights: Any) -> jax.Array:
        """The log-likelihood of a block. Padding copies a real row and has weight zero."""
        rows = self.contributions(point, fixed, columns)
        return rows.sum() if self.joint else (weights * rows).sum()

    def _run(self, task: Task, packed: Any, columns: Any, weights: Any) -> jax.Array:
        size = self.size
        point, fixed = packed[:size], packed[size : size + self.n_entries]
        forward = task.mode == "forward"
        if task.kind == "rows":
            return self.contributions(point, fixed, columns)
        if task.kind == "scores":
            return self._scores(point, fixed, columns, forward)
        if task.kind == "value":
            rows = self.contributions(point, fixed, columns)
            weights = 1.0 if self.joint else weights
            finite = jnp.isfinite(rows)
            parts = jnp.where(finite, weights * rows, 0), jnp.where(finite, 0.0, weights > 0)
            return jnp.stack([part.sum() for part in parts])

        def total(at: Any) -> jax.Array:
            return self.total(at, fixed, columns, weights)

        def first_order(at: Any) -> tuple[jax.Array, jax.Array]:
            return _along(total, at, jnp.eye(size)) if forward else jax.value_and_grad(total)(at)

        if task.kind == "gradient":
            return jnp.append(*first_order(point))
        basis = packed[size + self.n_entries :].reshape(size, size)
        if task.mode == "reverse only":
            (value, gradient), pull = jax.vjp(first_order, point)
            (curvature,) = jax.vmap(lambda direction: pull((jnp.zeros(()), direction)))(basis)
        else:
            (value, gradient), (_, curvature) = _along(first_order, point, basis)
        return jnp.concatenate([value[None], gradient, curvature.ravel()])

    def _scores(self, point: Any, fixed: Any, columns: Any, forward: bool) -> jax.Array:
        if forward or self.joint:
            differentiate = jax.jacfwd if forward else jax.jacrev
            return differentiate(self.contributions)(point, fixed, columns)

        def one(at: Any, row: Any) -> jax.Array:
            return jaxpr_as_fun(self.jaxpr)(*self.inputs(at, fixed), *row)[0]

        return jax.vmap(jax.grad(one), (None, 0))(point, columns)


def _along(function: Function, point: Any, directions: Any) -> tuple[Any, Any]:
    """A function's value, and its derivative along each row of `directions`."""
    return jax.vmap(lambda d: jax.jvp(function, (point,), (d,)), out_axes=(None, 0))(directions)
