"""A row's log-density as a function of its latent values, with up to three derivatives.

Arrays are (points, quantities, rows). A kernel's `pairs` are those of its latent values that have
a second derivative, and its slopes are in its own variables, which `pull` turns into coordinates.
"""

import contextlib
import copy
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np

from mlefit._backend.blocks import Block
from mlefit._backend.function import Columns, RowFunction, padded, typed
from mlefit._backend.passes import Runner, variables_at
from mlefit._backend.program import program
from mlefit._backend.substitution import by_substitution
from mlefit._base import Array, jit
from mlefit._trace.derivatives import STEPS, Differentiator
from mlefit._trace.graph import FREE, ZERO, Node, Unsupported, dependents, frontier, substitute
from mlefit._trace.latent_predictors import through_predictors
from mlefit._trace.split import datum

Finish = Callable[[Array, float], Array]

_MOST_IN_A_GRAPH = 8  # latent values
_NUMBERS_IN_XLA = 2**18


class Bound(Protocol):
    """A kernel on some rows, at some points."""

    def take(self, points: Array) -> Self:
        """At those of its points."""

    def curvature(self, values: Array) -> Array:
        """The log-density, its gradient in the latent values, and then the pairs' derivatives."""

    def height(self, values: Array) -> Array:
        """The log-density alone."""

    def slopes(self, values: Array) -> Array:
        """The log-density, its gradient in the latent values, and then its slopes."""

    def adjoint(self, values: Array, weights: Array) -> tuple[Array | None, Finish]:
        """The gradient of a weighted sum of the pairs' derivatives, unless that is zero.

        The function gives the slopes of that sum, plus those of the gradient times a vector, and
        of the log-density times a number.
        """

    def pull(self, slopes: Array) -> Array:
        """Their total over the rows, in the coordinates."""

    def by_row(self, slopes: Array) -> Array:
        """Those of a single point, as (rows, coordinates)."""


class Kernel(Protocol):
    pairs: Array  # as two rows
    quadratic: bool
    branches: bool  # whether it may have a kink or a step in the latent values

    def on(self, columns: Columns, count: int) -> Callable[[Array, Array], Bound]:
        """For some rows, a function of the points and the fixed values."""


@lru_cache(maxsize=64)
def latent_kernel(function: RowFunction) -> Kernel:
    """For a function whose last column is the latent values."""
    (count,) = function.columns[-1].shape
    if count <= _MOST_IN_A_GRAPH and (split := function.split) is not None:
        latent = tuple(datum(function.columns[-1], k) for k in range(count))
        with contextlib.suppress(Unsupported):
            return _GraphKernel(function, _derivatives(split.results[0], split.variables, latent))
    return _XlaKernel(function)


class _Staged:
    """Some results, of which all that does not read the latent values is worked out first."""

    def __init__(self, variables: tuple[Node, ...], latent: tuple[Node, ...], nodes: Any) -> None:
        results = tuple(substitute(nodes, {}, settle=True))
        inner = set[Node]().union(*(dependents(results, own) for own in latent))
        early = frontier(results, lambda node: node not in inner)
        self.early, self.late = Runner(variables, early), program((*latent, *early), results)


class _Derivatives:
    def __init__(self, root: Node, variables: tuple[Node, ...], latent: tuple[Node, ...]) -> None:
        moving = [variable for variable in variables if variable.reads & FREE]
        root = through_predictors(root, latent, moving)
        self.given, self.root, differentiator = (variables, latent), root, Differentiator()
        (slopes,) = differentiator.jacobian([root], latent)
        self.first = [slopes.get(k, ZERO) for k in range(len(latent))]
        bends = differentiator.jacobian(self.first, latent, triangle=True)
        self.pairs = [(a, b) for a, own in enumerate(bends) for b in own]
        second = [bends[a][b] for a, b in self.pairs]
        self.curvature = _Staged(*self.given, [root, *self.first, *second])
        self.size = len(moving)
        self.third = Differentiator().jacobian([root, *self.first, *second], [*moving, *latent])
        bent = self.third[1 + len(latent) :]
        inner = set[Node]().union(*(dependents([root, *self.first], own) for own in latent))
        self.branches = any(node.kind != "f" or node.op in STEPS - {"stop"} for node in inner)
        self.straight = not any(k >= self.size for own in bent for k in own)
        # Each result's place: which of those it is a derivative of, and in which direction.
        self.places = [
            (of, k)
            for of, own in enumerate(self.third)
            for k in own
            if k < self.size or of > len(latent)
        ]
        self.adjoint = _Staged(*self.given, [self.third[of][k] for of, k in self.places])

    @cached_property
    def height(self) -> _Staged:
        return _Staged(*self.given, [self.root])

    @cached_property
    def slopes(self) -> _Staged:
        own = [self.third[0].get(k, ZERO) for k in range(self.size)]
        return _Staged(*self.given, [self.root, *self.first, *own])


_derivatives = lru_cache(maxsize=64)(_Derivatives)


class _GraphKernel:
    def __init__(self, function: RowFunction, derivatives: _Derivatives) -> None:
        self.function, self.derivatives = function, derivatives
        self.pairs = np.array(derivatives.pairs, dtype=int).reshape(-1, 2).T
        self.branches = derivatives.branches
        self.quadratic = derivatives.straight and not self.branches

    def on(self, columns: Columns, count: int) -> Callable[[Array, Array], Bound]:
        assert self.function.split is not None
        block = Block(self.function.split.predictors, columns, (count,))
        return lambda points, fixed: _GraphBound(self, block, points, fixed)


def _at_points(arrays: Sequence[Any], points: Array) -> list[Any]:
    return [x[points] if np.ndim(x) > 1 and len(x) > 1 else x for x in arrays]


class _GraphBound:
    def __init__(self, kernel: _GraphKernel, block: Block, points: Array, fixed: Array) -> None:
        self.function, self.own, self.block = kernel.function, kernel.derivatives, block
        assert self.function.split is not None
        self.split, self.points, self.fixed = self.function.split, points, fixed
        self.variables = variables_at(self.split, block, self.function.chain.slots(points, fixed))
        self.early: dict[_Staged, Sequence[Array]] = {}

    def take(self, points: Array) -> Self:
        some = copy.copy(self)
        some.points, some.variables = self.points[points], _at_points(self.variables, points)
        some.early = {staged: _at_points(own, points) for staged, own in self.early.items()}
        return some

    def _run(self, staged: _Staged, values: Array) -> Sequence[Array]:
        if staged not in self.early:
            data = self.block.data(staged.early.data)
            self.early[staged] = staged.early.program(*self.variables, *data)
        return staged.late(*values.swapaxes(0, 1), *self.early[staged])

    def _stacked(self, staged: _Staged, values: Array) -> Array:
        results = self._run(staged, values)
        found = np.empty((len(values), len(results), values.shape[2]))
        for k, result in enumerate(results):
            found[:, k] = result
        return found

    def curvature(self, values: Array) -> Array:
        return self._stacked(self.own.curvature, values)

    def height(self, values: Array) -> Array:
        return self._stacked(self.own.height, values)

    def slopes(self, values: Array) -> Array:
        return self._stacked(self.own.slopes, values)

    def adjoint(self, values: Array, weights: Array) -> tuple[Array | None, Finish]:
        (count, latent, rows), size = values.shape, self.own.size
        results = list(zip(self.own.places, self._run(self.own.adjoint, values)))
        total = np.zeros((count, size + latent, rows))
        for (of, k), result in results:
            if of > latent:
                total[:, k] += weights[:, of - latent - 1] * result

        def finish(vector: Array, number: float) -> Array:
            for (of, k), result in results:
                if of <= latent and (of or number):
                    total[:, k] += (vector[:, of - 1] if of else number) * result
            return total[:, :size]

        return None if self.own.straight else total[:, size:], finish

    def pull(self, slopes: Array) -> Array:
        split, singles = self.split, len(self.split.singles)
        total = np.zeros((len(slopes), split.moving))
        total[:, list(split.singles)] = slopes[:, :singles] @ self.block.unit
        for k, (predictor, design) in enumerate(zip(split.predictors, self.block.designs), singles):
            total[:, predictor.slots] += design.pull(slopes[None, :, k])[0]
        return self.function.chain.pull(self.points, self.fixed, total)[0]

    def by_row(self, slopes: Array) -> Array:
        rates = self.function.chain.push(self.points, self.fixed, np.eye(self.function.size)[None])
        return self.function.along(self.block, list(slopes[0]), rates[0])[:, 0]


class _XlaKernel:
    quadratic, branches = False, True

    def __init__(self, function: RowFunction) -> None:
        self.function, (count,) = function, function.columns[-1].shape
        self.pairs = np.array(np.tril_indices(count))
        # Forward mode is spared the NaNs of a `where`'s unused branch.
        self._jacobian = jax.jacfwd if count <= _MOST_IN_A_GRAPH else jax.jacrev

    def on(self, columns: Columns, count: int) -> Callable[[Array, Array], Bound]:
        own = [typed(columns[c.name], c.dtype) for c in self.function.columns[:-1]]
        return lambda points, fixed: _XlaBound(self, own, points, fixed)

    def height(self, point: Any, values: Any, fixed: Any, row: Any) -> Any:
        return self.function.traced(point, fixed, [*row, values]).reshape(1)

    def curvature(self, *given: Any) -> Any:
        gradient = self._jacobian(self.height, 1)
        second = jax.jacfwd(gradient, 1)(*given)[0][*self.pairs]
        return jnp.concatenate([self.height(*given), gradient(*given)[0], second])

    def slopes(self, *given: Any) -> Any:
        found = self._jacobian(self.height, (1, 0))(*given)
        return jnp.concatenate([self.height(*given), *(own[0] for own in found)])

    def adjoint(self, point: Any, values: Any, fixed: Any, row: Any, weights: Any) -> Any:
        total = self._jacobian(lambda *at: weights @ self.curvature(*at, fixed, row), (1, 0))
        return jnp.concatenate(total(point, values))


class _XlaBound:
    def __init__(self, kernel: _XlaKernel, columns: Any, points: Array, fixed: Array) -> None:
        self.kernel, self.columns, self.points, self.fixed = kernel, columns, points, fixed

    def take(self, points: Array) -> Self:
        return type(self)(self.kernel, self.columns, self.points[points], self.fixed)

    def _run(self, name: str, *arrays: Array) -> Array:
        kernel, (count, latent, rows) = self.kernel, arrays[0].shape
        length = int(np.clip(_NUMBERS_IN_XLA // latent**2, 1, 1024 if rows > 1 else 1))
        axes = 0, 0, None, *[0] * len(arrays)
        run = kernel.function.compiled(
            ("latent", name), lambda: jit(jax.vmap(by_substitution(getattr(kernel, name)), axes))
        )
        points, found = np.broadcast_to(self.points, (count, self.points.shape[1])), []
        for start in range(0, count * rows, length):
            flat = padded(np.arange(start, min(start + length, count * rows)), length)
            point, row = np.divmod(flat, rows)
            values, *rest = (array[point, :, row] for array in arrays)
            found.append(
                run(points[point], values, self.fixed, [c[row] for c in self.columns], *rest)
            )
        return np.concatenate(found)[: count * rows].reshape(count, rows, -1).mT.copy()

    def curvature(self, values: Array) -> Array:
        return self._run("curvature", values)

    def height(self, values: Array) -> Array:
        return self._run("height", values)

    def slopes(self, values: Array) -> Array:
        return self._run("slopes", values)

    def adjoint(self, values: Array, weights: Array) -> tuple[Array | None, Finish]:
        def derivatives(vector: Array, number: float) -> Array:
            every = np.concatenate([np.full_like(vector[:, :1], number), vector, weights], axis=1)
            return self._run("adjoint", values, every)

        count = values.shape[1]
        return derivatives(0 * values, 0)[:, :count], lambda *a: derivatives(*a)[:, count:]

    def pull(self, slopes: Array) -> Array:
        return slopes.sum(axis=2)

    def by_row(self, slopes: Array) -> Array:
        return slopes[0].T
