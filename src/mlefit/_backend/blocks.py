"""Some rows of data as a kernel reads them: what depends on the data alone is worked out once."""

from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache

import numpy as np

from mlefit._backend.designs import Dense, Design, Sparse, dummies
from mlefit._backend.program import program
from mlefit._base import Array, read_only
from mlefit._data.sparse import Matrix, is_sparse
from mlefit._trace.graph import Node, ancestry, name_of
from mlefit._trace.kernel import UNIT, WEIGHT
from mlefit._trace.operations import dtype_of
from mlefit._trace.split import Predictor

_MOST_TRANSPOSED = 2**16  # numbers; a larger design is read where it lies


@lru_cache(maxsize=64)
def ones(length: int) -> Array:
    """An array that is shared, and so cannot be changed."""
    return read_only(np.ones(length))


@lru_cache(maxsize=256)
def _plan(known: tuple[Node, ...], wanted: tuple[Node, ...]) -> tuple[Node, ...]:
    """The known nodes and the leaves that some nodes are made from."""
    given = set(known)
    reached = ancestry(wanted, lambda node: () if node in given else node.operands)
    return tuple(node for node in reached if node in given or node.op == "leaf")


@lru_cache(maxsize=256)
def _whole_column(design: tuple[Node, ...]) -> str | None:
    """The column whose leading entries, in order, a design is."""
    name = name_of(design[0])[1] if design[0].op == "leaf" else None
    plain = (node.op == "leaf" and name_of(node)[1:] == (name, k) for k, node in enumerate(design))
    return name if all(plain) else None


class Block:
    """Columns with the rows along their first axis, or tiles of rows along their first two."""

    def __init__(
        self,
        predictors: Sequence[Predictor],
        columns: Mapping[str, Matrix],
        shape: tuple[int, ...],
        weights: Array | None = None,
    ) -> None:
        self.predictors, self.columns, self.shape, self.weights = (
            predictors,
            columns,
            shape,
            weights,
        )
        self.unit = ones(shape[-1])
        self._known: dict[Node, Array] = {UNIT: self.unit}
        self._lists: dict[tuple[Node, ...], list[Array]] = {}
        if weights is not None:
            self._known[WEIGHT] = weights

    def _leaf(self, node: Node) -> Array:
        _, name, index = name_of(node)
        values = self.columns[name]
        if is_sparse(values):
            values = values[:, [index]].toarray()[:, 0]  # type: ignore[union-attr]
        elif values.ndim > len(self.shape):
            values = values.reshape(*self.shape, -1)[..., index]
        return np.ascontiguousarray(values, dtype_of(node.kind))

    def data(self, nodes: tuple[Node, ...]) -> list[Array]:
        """The values of nodes that depend on the data alone."""
        if nodes not in self._lists:
            known = self._known
            if missing := tuple(node for node in nodes if node not in known):
                inputs = _plan(tuple(known), missing)
                given = (known[node] if node in known else self._leaf(node) for node in inputs)
                # A new dict, so that a thread that is reading the old one is not disturbed.
                known = self._known = known | dict(zip(missing, program(inputs, missing)(*given)))
            self._lists[nodes] = [known[node] for node in nodes]
        return self._lists[nodes]

    def by_row(self, nodes: tuple[Node, ...]) -> Array:
        """`data` as one array, with an axis over the nodes before that over the rows."""
        table = np.empty((*self.shape[:-1], len(nodes), self.shape[-1]), dtype_of(nodes[0].kind))
        inputs = _plan((), nodes)
        for k, values in enumerate(program(inputs, nodes)(*map(self._leaf, inputs))):
            table[..., k, :] = values
        return table

    @cached_property
    def designs(self) -> list[Design]:
        """Each predictor's matrix. Predictors with one design share it."""
        made: dict[tuple[tuple[Node, ...], int], Design] = {}
        keys = [(p.design, p.slots.stop - p.slots.start) for p in self.predictors]
        for key, predictor in zip(keys, self.predictors):
            if key not in made:
                made[key] = self._design(predictor, key[1])
        return [made[key] for key in keys]

    def _design(self, predictor: Predictor, width: int) -> Design:
        if predictor.indexed:
            return dummies(self.by_row(predictor.design)[..., 0, :], width)
        values = self.columns.get(_whole_column(predictor.design) or "")
        if values is None or values.shape[len(self.shape) :] != (width,):
            return Dense(self.by_row(predictor.design))
        if is_sparse(values):
            return Sparse(values)  # type: ignore[arg-type]
        columns = np.asarray(values, float).mT
        small = columns.size <= _MOST_TRANSPOSED or len(self.shape) > 1
        laid_out = columns.ndim == 2 and columns.strides[1] == columns.itemsize
        return Dense(np.ascontiguousarray(columns) if small and not laid_out else columns)


class Gathered:
    """Chosen tiles of a block, one for each point."""

    def __init__(self, block: Block, places: Array) -> None:
        adjacent = (places[1:] - places[:-1] == 1).all()  # and so need no copying
        tiles = slice(places[0], places[-1] + 1) if adjacent else places
        self.block, self.tiles, self.unit = block, tiles, block.unit
        self.weights = None if block.weights is None else block.weights[tiles]
        chosen = {design: design.take(tiles) for design in block.designs}  # type: ignore[union-attr]
        self.designs: list[Design] = [chosen[design] for design in block.designs]

    def data(self, nodes: tuple[Node, ...]) -> list[Array]:
        every = self.block.data(nodes)
        return [v[self.tiles] if v.ndim > 1 and len(v) > 1 else v for v in every]
