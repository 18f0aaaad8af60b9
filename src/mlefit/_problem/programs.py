"""The compiled programs that evaluate a traced density on a block of rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from mlefit._base import jit
from mlefit._problem.jaxprs import Jaxpr
from mlefit._problem.sprint import with_sprint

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


class Style(NamedTuple):
    """How a program goes about its task."""

    batch: str = ""  # over several "points", or over "tiles" that each have rows of their own
    stride: int = 0  # take this many rows, or tiles, at a time, and stop where the weights end
    sprints: bool = False
    hot: bool = False  # worth a longer compilation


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

    def program(self, task: Task, style: Style = Style()) -> Function:  # noqa: B008
        """A task, compiled on its first call."""
        if (task, style) not in self._programs:
            run: Function = partial(self._run, task)
            if style.batch == "tiles":
                run = _tiled(jax.vmap(run), style.stride)
            else:
                run = _one_by_one(run) if style.batch else run
                run = _strided(run, style.stride) if style.stride else run
            run = with_sprint(run, self.size) if style.sprints else run
            self._programs[task, style] = jit(run, style.hot)
        return self._programs[task, style]

    def inputs(self, point: Any, fixed: Any) -> list[Any]:
        """The leading arguments of the trace."""
        ends = np.cumsum([0, *self.sizes])
        return [*(point[start:end] for start, end in pairwise(ends)), fixed]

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
            return _finite_sum(
                self.contributions(point, fixed, columns), 1.0 if self.joint else weights
            )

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


def _finite_sum(rows: Any, weights: Any) -> jax.Array:
    """The weighted sum of the finite rows, and the number of the others."""
    finite = jnp.isfinite(rows)
    parts = jnp.where(finite, weights * rows, 0), jnp.where(finite, 0.0, weights > 0)
    return jnp.stack([part.sum() for part in parts])


def _one_by_one(run: Function) -> Function:
    """A loop over points, which on a CPU beats one more array axis. A last row has their count."""

    def loop(points: Any, *block: Any) -> jax.Array:
        def fill(index: Any, results: Any) -> Any:
            return results.at[index].set(run(points[index], *block))

        count = points[-1, 0].astype(int)
        return jax.lax.fori_loop(0, count, fill, jnp.zeros((len(points) - 1, 2)))

    return loop


def _strided(run: Function, stride: int) -> Function:
    """Sum over stretches of rows that are short enough to stay in a core's cache."""
    run = jax.jit(run)  # so that finding its shape and calling it share one trace

    def summed(packed: Any, columns: Any, weights: Any) -> jax.Array:
        def stretch(index: Any) -> Any:
            return run(packed, *jax.tree.map(partial(_cut, index, stride), (columns, weights)))

        zero = jnp.zeros(jax.eval_shape(stretch, 0).shape)
        count = jnp.count_nonzero(weights[::stride])
        return jax.lax.fori_loop(0, count, lambda index, total: total + stretch(index), zero)

    return summed


def _tiled(run: Function, stride: int) -> Function:
    """Like `_strided`, for tiles, whose results stay apart."""
    run = jax.jit(run)

    def each(*tiles: Any) -> jax.Array:
        def stretch(index: Any) -> Any:
            return run(*jax.tree.map(partial(_cut, index, stride), tiles))

        def fill(index: Any, results: Any) -> Any:
            return jax.lax.dynamic_update_slice_in_dim(results, stretch(index), index * stride, 0)

        empty = jnp.zeros((len(tiles[0]), jax.eval_shape(stretch, 0).shape[1]))
        return jax.lax.fori_loop(0, jnp.count_nonzero(tiles[-1][::stride, 0]), fill, empty)

    return each


def _cut(index: Any, stride: int, array: Any) -> Any:
    return jax.lax.dynamic_slice_in_dim(array, index * stride, stride)


def _along(function: Function, point: Any, directions: Any) -> tuple[Any, Any]:
    """A function's value, and its derivative along each row of `directions`."""
    return jax.vmap(lambda d: jax.jvp(function, (point,), (d,)), out_axes=(None, 0))(directions)
