"""Vector functions of the parameters alone, with their derivatives, at a batch of points."""

import copy
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from mlefit._backend.program import program
from mlefit._base import Array, jit
from mlefit._trace.derivatives import Differentiator
from mlefit._trace.graph import (
    FREE,
    TANGENT,
    ZERO,
    Node,
    Unsupported,
    ancestry,
    apply,
    leaf,
    name_of,
    substitute,
)
from mlefit._trace.lowering import lower
from mlefit._trace.parameters import Piece, graph_values, traced_values
from mlefit._trace.reuse import Frozen, remembered


class Map(Protocol):
    """Points are (points, coordinates); `fixed` has a value for each natural entry."""

    def values(self, points: Array, fixed: Array) -> Array:
        """As (points, results)."""

    def jacobian(self, points: Array, fixed: Array) -> Array:
        """As (points, results, coordinates)."""

    def curvature(self, points: Array, fixed: Array, weights: Array) -> Array:
        """The Hessian of a weighted sum of the results, with a row of weights for each point."""


class _Cells:
    """Nodes to be written at flat places in a row of results. Bare inputs are only copied."""

    def __init__(self, nodes: dict[int, Node], width: int) -> None:
        nodes = dict(zip(nodes, substitute(list(nodes.values()), {}, settle=True)))
        self.template = np.zeros(width)
        copies: dict[str, list[tuple[int, int]]] = {}
        for place, node in list(nodes.items()):
            if node.op == "constant":
                self.template[place] = nodes.pop(place).detail
            elif node.op == "leaf":
                source, index = name_of(nodes.pop(place))
                copies.setdefault(source, []).append((place, index))
        self.copies = {source: np.transpose(pairs) for source, pairs in copies.items()}
        inputs = [node for node in ancestry(nodes.values()) if node.op == "leaf"]
        self.inputs, self.places = list(map(name_of, inputs)), list(nodes)
        self.program = program(tuple(inputs), tuple(nodes.values()))

    def __call__(self, **sources: Array) -> Array:
        count = len(sources["coordinate"])
        results = np.empty((count, len(self.template)))
        results[:] = self.template
        for source, (places, indexes) in self.copies.items():
            results[:, places] = sources[source][:, indexes]
        if self.places:
            columns = {k: v[0] if len(v) == 1 else v.T[:, :, None] for k, v in sources.items()}
            found = self.program(*(columns[source][index] for source, index in self.inputs))
            for place, result in zip(self.places, found):
                results[:, place, None] = result
        return results


class GraphMap:
    """Runs in NumPy. A method raises `Unsupported` if a graph cannot hold its derivative."""

    def __init__(self, nodes: Sequence[Node], size: int) -> None:
        self.nodes, self.size = nodes, size

    @cached_property
    def selection(self) -> Array | None:
        """The result that each coordinate is, or -1, if the results are those and constants."""
        moving = {k: node for k, node in enumerate(self.nodes) if node.reads & FREE}
        places = {name_of(node)[1]: k for k, node in moving.items() if node.op == "leaf"}
        plain = len(places) == len(moving)
        return np.array([places.get(k, -1) for k in range(self.size)], dtype=int) if plain else None

    @cached_property
    def _coordinates(self) -> list[Node]:
        return [node for node in ancestry(self.nodes) if node.op == "leaf" and node.reads == FREE]

    @cached_property
    def _values(self) -> _Cells:
        return _Cells(dict(enumerate(self.nodes)), len(self.nodes))

    @cached_property
    def _jacobian(self) -> _Cells:
        indexes = [name_of(node)[1] for node in self._coordinates]
        rows = enumerate(Differentiator().jacobian(self.nodes, self._coordinates))
        cells = {i * self.size + indexes[k]: node for i, row in rows for k, node in row.items()}
        return _Cells(cells, len(self.nodes) * self.size)

    @cached_property
    def _curvature(self) -> _Cells:
        indexes, total = [name_of(node)[1] for node in self._coordinates], ZERO
        for k, node in enumerate(self.nodes):
            if node.operands:  # a result that has no weight must not pass on its NaN
                weight = leaf(("weight", k), TANGENT)
                counts = apply("ne", weight, ZERO)
                total = apply(
                    "add", total, apply("where", counts, apply("mul", weight, node), ZERO)
                )
        differentiator = Differentiator()
        (slopes,) = differentiator.jacobian([total], self._coordinates)
        gradient = [slopes.get(k, ZERO) for k in range(len(indexes))]
        cells = {}
        for i, row in zip(indexes, differentiator.jacobian(gradient, self._coordinates, True)):
            for k, node in row.items():
                cells[i * self.size + indexes[k]] = cells[indexes[k] * self.size + i] = node
        return _Cells(cells, self.size**2)

    def values(self, points: Array, fixed: Array) -> Array:
        return self._values(coordinate=points, fixed=fixed[None])

    def jacobian(self, points: Array, fixed: Array) -> Array:
        flat = self._jacobian(coordinate=points, fixed=fixed[None])
        return flat.reshape(len(points), len(self.nodes), self.size)

    def curvature(self, points: Array, fixed: Array, weights: Array) -> Array:
        flat = self._curvature(coordinate=points, fixed=fixed[None], weight=weights)
        return flat.reshape(len(points), self.size, self.size)


class ParameterMap:
    """A frozen function of the parameters, or by default their flat entries.

    Whatever a graph can hold runs in NumPy, and the rest in XLA.
    """

    def __init__(self, pieces: Sequence[Piece], function: Frozen | None = None) -> None:
        self.pieces, self.function = pieces, function
        results = graph_values(pieces)
        if function is not None:
            results = lower(function.jaxpr, results)
        nodes = [node for result in results if result is not None for node in result.flat]
        self.graph = GraphMap(nodes, sum(piece.size for piece in pieces))
        whole = all(result is not None for result in results)
        self._in_numpy = {"values", "jacobian", "curvature"} if whole else set()
        self._kept: Array | None = None  # the results that are wanted, if not all

    def only(self, index: int) -> "ParameterMap":
        """The map of one result, whose derivatives cost nothing for the others."""
        alone = copy.copy(self)
        alone.graph = GraphMap(self.graph.nodes[index : index + 1], self.graph.size)
        alone._in_numpy, alone._kept = set(self._in_numpy), np.array([index])
        return alone

    def traced(self, point: Any, fixed: Any, kept: Any = None) -> jax.Array:
        """`values` of one point, for tracing."""
        values = traced_values(self.pieces, point, fixed)
        results = values if self.function is None else self.function(*values)
        flat = jnp.concatenate([result.ravel() for result in results])
        return flat if kept is None else flat[kept]

    def _run(self, name: str, of_one: Callable[..., Any], points: Array, *rest: Array) -> Array:
        if name in self._in_numpy:
            try:
                return getattr(self.graph, name)(points, *rest)
            except Unsupported:
                self._in_numpy.discard(name)
        key: Hashable = name, *(piece.key(by_text=True) for piece in self.pieces)
        compiled = remembered((key, self.function and self.function.key), lambda: jit(of_one))
        fixed, *weights = rest
        each = zip(points, *weights)
        return np.array([compiled(point, fixed, self._kept, *own) for point, *own in each])

    def values(self, points: Array, fixed: Array) -> Array:
        return self._run("values", self.traced, points, fixed)

    def jacobian(self, points: Array, fixed: Array) -> Array:
        return self._run("jacobian", jax.jacfwd(self.traced), points, fixed)

    def curvature(self, points: Array, fixed: Array, weights: Array) -> Array:
        def total(point: Any, fixed: Any, kept: Any, weights: Any) -> jax.Array:
            return jnp.where(weights != 0, weights * self.traced(point, fixed, kept), 0).sum()

        return self._run("curvature", jax.jacfwd(jax.jacfwd(total)), points, fixed, weights)
