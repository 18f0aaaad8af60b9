"""Compiled programs that total a whole density, and its derivatives, over a block of rows."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from mlefit._backend.function import RowFunction
from mlefit._base import jit

Function = Callable[..., Any]

# Each is tried where those before it give NaN or do not exist: `where` with an overflowing unused
# branch and `while_loop` need forward mode, and `custom_vjp` may allow reverse mode only.
MODES = ("reverse", "forward", "reverse only")


class Task(NamedTuple):
    """A program's job. Each takes a packed point, a block's columns and its weights.

    The packed point holds the coordinates, the fixed values, and for "hessian" a basis.
    Each returns the log-likelihood first, and then
        value: the weight of the rows that are not finite, which the sum leaves out;
        gradient: the gradient;
        hessian: the gradient, and the Hessian times each basis vector.
    """

    kind: str
    mode: str = MODES[0]


class Style(NamedTuple):
    """How a program goes about its task."""

    batch: str = ""  # over several "points", or over "tiles" that each have rows of their own
    stride: int = 0  # take this many rows, or tiles, at a time, and stop where the weights end
    hot: bool = False  # worth a longer compilation


def program(density: RowFunction, task: Task, style: Style) -> Function:
    """A task, compiled on its first call."""

    def make() -> Function:
        run: Function = partial(_run, density, task)
        if style.batch == "tiles":
            return jit(_by_stretches(jax.vmap(run), style.stride, apart=True), style.hot)
        run = _one_by_one(run) if style.batch else run
        return jit(
            _by_stretches(run, style.stride, apart=False) if style.stride else run, style.hot
        )

    return density.compiled((task, style), make)


def contributions(density: RowFunction, point: Any, fixed: Any, columns: Any) -> jax.Array:
    """The log-density of each row, for tracing."""
    one = partial(density.traced, point, fixed)
    return jnp.atleast_1d(one(columns)) if density.joint else jax.vmap(one)(columns)


def total(density: RowFunction, point: Any, fixed: Any, columns: Any, weights: Any) -> jax.Array:
    """The log-likelihood of a block, for tracing."""
    rows = contributions(density, point, fixed, columns)
    return rows.sum() if density.joint else (weights * rows).sum()


def _run(density: RowFunction, task: Task, packed: Any, columns: Any, weights: Any) -> jax.Array:
    size = density.size
    end = len(packed) - size**2 * (task.kind == "hessian")
    point, fixed = packed[:size], packed[size:end]
    if task.kind == "value":
        rows = contributions(density, point, fixed, columns)
        finite, weights = jnp.isfinite(rows), 1.0 if density.joint else weights
        parts = jnp.where(finite, weights * rows, 0), jnp.where(finite, 0.0, weights)
        return jnp.stack([part.sum() for part in parts])

    def at_point(at: Any) -> jax.Array:
        return total(density, at, fixed, columns, weights)

    def first_order(at: Any) -> tuple[jax.Array, jax.Array]:
        if task.mode == "forward":
            return _along(at_point, at, jnp.eye(size))
        return jax.value_and_grad(at_point)(at)

    if task.kind == "gradient":
        return jnp.append(*first_order(point))
    basis = packed[end:].reshape(size, size)
    if task.mode == "reverse only":
        (value, gradient), pull = jax.vjp(first_order, point)
        (curvature,) = jax.vmap(lambda direction: pull((jnp.zeros(()), direction)))(basis)
    else:
        (value, gradient), (_, curvature) = _along(first_order, point, basis)
    return jnp.concatenate([value[None], gradient, curvature.ravel()])


def _one_by_one(run: Function) -> Function:
    """A loop over points, which on a CPU beats one more array axis. A last row has their count."""

    def loop(points: Any, *block: Any) -> jax.Array:
        def fill(index: Any, results: Any) -> Any:
            return results.at[index].set(run(points[index], *block))

        count = points[-1, 0].astype(int)
        return jax.lax.fori_loop(0, count, fill, jnp.zeros((len(points) - 1, 2)))

    return loop


def _by_stretches(run: Function, stride: int, apart: bool) -> Function:
    """Take stretches that stay in cache: of rows, to be summed, or of tiles, kept apart."""
    run = jax.jit(run)  # so that finding its shape and calling it share one trace

    def loop(packed: Any, columns: Any, weights: Any) -> jax.Array:
        def stretch(index: Any) -> Any:
            cut = partial(
                jax.lax.dynamic_slice_in_dim, start_index=index * stride, slice_size=stride
            )
            return run(cut(packed) if apart else packed, *jax.tree.map(cut, (columns, weights)))

        def gather(index: Any, results: Any) -> Any:
            if apart:
                return jax.lax.dynamic_update_slice_in_dim(
                    results, stretch(index), index * stride, 0
                )
            return results + stretch(index)

        first, *rest = jax.eval_shape(stretch, 0).shape
        count = jnp.count_nonzero(weights.reshape(len(weights), -1)[::stride, 0])
        return jax.lax.fori_loop(
            0, count, gather, jnp.zeros((len(packed) if apart else first, *rest))
        )

    return loop


def _along(function: Function, point: Any, directions: Any) -> tuple[Any, Any]:
    """A function's value, and its derivative along each row of `directions`."""
    return jax.vmap(lambda d: jax.jvp(function, (point,), (d,)), out_axes=(None, 0))(directions)
