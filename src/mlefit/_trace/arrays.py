"""Primitives that move, combine or pick the entries of arrays of nodes.

An array is a NumPy array either of numbers, which are known, or of nodes.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import accumulate, product
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from mlefit._base import Array
from mlefit._trace.graph import (
    DATA,
    FREE,
    POINT,
    QUADRATURE,
    ZERO,
    Node,
    Unsupported,
    apply,
    constant,
    make,
)
from mlefit._trace.operations import OPERATIONS

Nodes = Sequence[Node] | Array

MOST_ENTRIES = 4096  # that one primitive may compute one by one
_MOST_CHOICES = 64  # of an index that is not a linear predictor's
_FEWEST_LEVELS = 9  # below this, choosing among parameters is cheaper than a sparse matrix
_MOST_LEVELS = 20_000
_FEWEST_TERMS = 3
_LARGEST_FACTORED = 6

_MODES = jax.lax.GatherScatterMode


class OutOfRange(IndexError):
    """An index that is known when a function is traced lies outside its array."""


def is_known(array: Array) -> bool:
    return array.dtype != object


def holding(nodes: Any, shape: tuple[int, ...]) -> Array:
    """An array of these nodes, in flat order."""
    return np.fromiter(nodes, object, math.prod(shape)).reshape(shape)


def as_nodes(array: Array) -> Array:
    """The array with any known numbers as constant nodes."""
    return holding(map(constant, array.flat), array.shape) if is_known(array) else array


def each(function: Callable[..., Node], *arrays: Array) -> Array:
    """A function of nodes, entry by entry."""
    if all(array.shape == () for array in arrays):
        return holding([function(*(as_nodes(array).item() for array in arrays))], ())
    if math.prod(np.broadcast_shapes(*(array.shape for array in arrays))) > MOST_ENTRIES:
        raise Unsupported("a long array")
    together = np.broadcast_arrays(*map(as_nodes, arrays))
    entries = list(zip(*(array.flat for array in together)))
    results = {operands: function(*operands) for operands in dict.fromkeys(entries)}
    return holding(map(results.__getitem__, entries), together[0].shape)


def _alike(arrays: Sequence[Array]) -> list[Array]:
    return list(arrays) if all(map(is_known, arrays)) else [as_nodes(a) for a in arrays]


def predictor(design: Nodes, coefficients: Nodes, indexed: bool = False) -> Node:
    """Data times coefficients; or if `indexed`, the coefficient that one index picks."""
    detail = "indexed" if indexed else "product", len(design)
    return make("predictor", (*design, *coefficients), detail, "f", FREE | DATA)


def _is_design(node: Node) -> bool:
    return node.reads == DATA


def _is_coefficient(node: Node) -> bool:
    return not node.reads & ~POINT


def _inner_product(left: Nodes, right: Nodes, linear: bool) -> Node:
    for design, coefficients in ((left, right), (right, left)) if linear else ():
        if all(map(_is_design, design)) and all(map(_is_coefficient, coefficients)):
            if design[0].kind == "f" and any(node.reads & FREE for node in coefficients):
                return predictor(design, coefficients)
            if all(node is ZERO for node in coefficients):  # as for a baseline level
                return ZERO
    return _total([apply("mul", a, b) for a, b in zip(left, right)], linear=False)


def _total(terms: Sequence[Node], linear: bool) -> Node:
    if linear and len(terms) >= _FEWEST_TERMS and all(term.op == "mul" for term in terms):
        pairs = [sorted(term.operands, key=_is_coefficient) for term in terms]
        design, coefficients = zip(*pairs)
        return _inner_product(design, coefficients, linear)
    return reduce(lambda a, b: apply("add", a, b), terms) if len(terms) else ZERO


def dot(a: Array, b: Array, dimensions: Any, linear: bool) -> Array:
    """`dot_general`. With `linear`, data times parameters becomes a predictor."""
    (contracted_a, contracted_b), (batch_a, batch_b) = dimensions

    def arranged(array: Array, batch: Any, contracted: Any) -> tuple[Array, tuple[int, ...]]:
        own = [axis for axis in range(array.ndim) if axis not in (*batch, *contracted)]
        sizes = [math.prod(array.shape[k] for k in axes) for axes in (batch, own, contracted)]
        moved = as_nodes(array).transpose(*batch, *own, *contracted)
        return moved.reshape(sizes), tuple(array.shape[axis] for axis in own)

    (left, rows), (right, columns) = (
        arranged(a, batch_a, contracted_a),
        arranged(b, batch_b, contracted_b),
    )
    if left.size * right.shape[1] > 16 * MOST_ENTRIES:
        raise Unsupported("a large product")
    results = (
        _inner_product(row, column, linear and len(row) > 0)
        for lefts, rights in zip(left.tolist(), right.tolist())
        for row, column in product(lefts, rights)
    )
    return holding(results, (*(a.shape[axis] for axis in batch_a), *rows, *columns))


def reduction(op: str, array: Array, axes: Sequence[int], linear: bool) -> Array:
    """Combine the entries along some axes by a binary operation."""
    moved = np.moveaxis(as_nodes(array), axes, range(-len(axes), 0))
    shape = moved.shape[: moved.ndim - len(axes)]

    def combined(terms: list[Node]) -> Node:
        if terms and terms[0].reads & QUADRATURE:
            return apply({"add": "node_sum", "min": "node_min"}[op], terms[0])
        if op == "add" and (not terms or terms[0].kind == "f"):
            return _total(terms, linear)
        if not terms:
            raise Unsupported("an empty reduction")
        return reduce(lambda a, b: apply(op, a, b), terms)

    lines = moved.reshape(math.prod(shape), math.prod(moved.shape[len(shape) :]))
    return holding(map(combined, lines.tolist()), shape)


def position(beats: str, array: Array, axis: int) -> Array:
    """The first place of the greatest or least entry, or of a NaN."""

    def of_line(line: list[Node]) -> Node:
        best, place = line[0], constant(0)
        for k, node in enumerate(line[1:], 1):
            wins = apply("or", apply(beats, node, best), apply("ne", node, node))
            wins = apply("and", wins, apply("eq", best, best))
            best, place = apply("where", wins, node, best), apply("where", wins, constant(k), place)
        return place

    moved = np.moveaxis(as_nodes(array), axis, -1)
    return holding(map(of_line, moved.reshape(-1, moved.shape[-1]).tolist()), moved.shape[:-1])


def cumulative(op: str, array: Array, axis: int, reverse: bool) -> Array:
    """Running totals or products."""
    moved = np.moveaxis(as_nodes(array), axis, -1)[..., :: -1 if reverse else 1]
    lines = moved.reshape(-1, moved.shape[-1]).tolist()
    running = (x for line in lines for x in accumulate(line, lambda a, b: apply(op, a, b)))
    return np.moveaxis(holding(running, moved.shape)[..., :: -1 if reverse else 1], -1, axis)


def _broadcast(x: Array, shape: Any, broadcast_dimensions: Any, **_: Any) -> Array:
    lengths = dict(zip(broadcast_dimensions, x.shape))
    return np.broadcast_to(x.reshape([lengths.get(k, 1) for k in range(len(shape))]), shape)


def _slice(x: Array, start_indices: Any, limit_indices: Any, strides: Any, **_: Any) -> Array:
    places: Any = map(slice, start_indices, limit_indices, strides or [1] * x.ndim)
    return x[*places, ...]


def _pad(x: Array, filler: Array, padding_config: Any, **_: Any) -> Array:
    if any(low < 0 or high < 0 for low, high, _ in padding_config):
        raise Unsupported("negative padding")
    spans = [n + max(n - 1, 0) * gap for n, (_, _, gap) in zip(x.shape, padding_config)]
    padded = np.broadcast_to(filler, [lo + n + hi for n, (lo, hi, _) in zip(spans, padding_config)])
    padded = padded.copy()
    padded[*(slice(lo, lo + n, gap + 1) for n, (lo, _, gap) in zip(spans, padding_config))] = x
    return padded


def _iota(shape: Any, dimension: int, dtype: Any, **_: Any) -> Array:
    return _broadcast(np.arange(shape[dimension], dtype=dtype), shape, [dimension])


_MOVES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "reshape": lambda x, new_sizes, dimensions, **_: x.transpose(
        dimensions or range(x.ndim)
    ).reshape(new_sizes),
    "squeeze": lambda x, dimensions, **_: x.squeeze(tuple(dimensions)),
    "transpose": lambda x, permutation, **_: x.transpose(permutation),
    "rev": lambda x, dimensions, **_: np.flip(x, tuple(dimensions)),
    "slice": _slice,
    "pad": _pad,
    "iota": _iota,
    "tile": lambda x, reps, **_: np.tile(x, reps),
    "concatenate": lambda *parts, dimension, **_: np.concatenate(parts, dimension),
    "stack": lambda *parts, axis, **_: np.stack(parts, axis),
    "unstack": lambda x, axis, **_: [x.take([k], axis).squeeze(axis) for k in range(x.shape[axis])],
    "split": lambda x, sizes, axis, **_: np.split(x, np.cumsum(sizes)[:-1], axis),
}


def move(name: str, arrays: Sequence[Array], params: Any) -> list[Array] | None:
    """The results of a primitive that only rearranges entries, or None for any other."""
    if name not in _MOVES:
        return None
    result = _MOVES[name](*_alike(arrays), **params)
    return result if isinstance(result, list) else [result]


def check_starts(starts: Array, shape: ArrayLike, sizes: ArrayLike) -> None:
    """Refuse known indexes, along the last axis of `starts`, that JAX would clamp or drop."""
    outside = (starts < 0) | (starts > np.subtract(shape, sizes))
    if outside.any():
        at = tuple(np.argwhere(outside)[0])
        length = np.asarray(shape)[at[-1]]
        index = starts[at] - length if starts[at] < 0 else starts[at]  # as it was before wrapping
        raise OutOfRange(f"index {index} is out of range for an axis of length {length}")


def _picked(index: Node, nodes: Sequence[Node]) -> Node:
    """One of many parameters. A function that all of them share is applied after the pick."""
    first = nodes[0]
    if all((node.op, node.detail) == (first.op, first.detail) for node in nodes):
        columns = list(zip(*(node.operands for node in nodes)))
        varied = [len(set(column)) > 1 for column in columns]
        if first.op in OPERATIONS and sum(varied) < 2:
            operands = [_picked(index, c) if v else c[0] for c, v in zip(columns, varied)]
            return apply(first.op, *operands, detail=first.detail)
    return predictor([index], nodes, indexed=True)


def _chosen(index: Node, options: Sequence[Array], linear: bool) -> Array:
    """The option that an index picks, clamped to the range."""

    def pick(*nodes: Node) -> Node:
        many = linear and len(nodes) >= _FEWEST_LEVELS and _is_design(index)
        many &= nodes[0].kind == "f"
        if many and all(map(_is_coefficient, nodes)):
            return _picked(index, nodes)
        if len(nodes) > _MOST_CHOICES:
            raise Unsupported("an index into many values")
        chosen = nodes[0]
        for position, node in enumerate(nodes[1:], 1):
            chosen = apply("where", apply("ge", index, constant(position)), node, chosen)
        return chosen

    flat = np.stack([as_nodes(option) for option in options], axis=-1).reshape(-1, len(options))
    return holding((pick(*line) for line in flat.tolist()), options[0].shape)


def window(array: Array, starts: Sequence[Node], sizes: Sequence[int], linear: bool) -> Array:
    """`dynamic_slice`."""
    for axis, (start, size) in sorted(enumerate(zip(starts, sizes)), key=lambda a: a[1][0].reads):
        places = range(array.shape[axis] - size + 1)
        if start.op == "constant":
            first = min(max(start.detail, 0), places[-1])
            array = array.take(range(first, first + size), axis)
        elif len(places) > _MOST_LEVELS:
            raise Unsupported("an index into a long table")
        else:
            array = _chosen(start, [array.take(range(k, k + size), axis) for k in places], linear)
    return array


def gather(array: Array, indexes: Array, params: Any, shape: Any, linear: bool) -> Array:
    """`gather`, as a window for each vector of indexes. `shape` is the result's."""
    numbers, sizes = params["dimension_numbers"], params["slice_sizes"]
    batch_shape, windows = indexes.shape[:-1], []
    if math.prod(batch_shape) > MOST_ENTRIES:
        raise Unsupported("many indexes")
    paired = dict(zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims))
    for at in np.ndindex(batch_shape):
        own = dict(zip(numbers.start_index_map, as_nodes(indexes[at])))
        starts = [
            own.get(k) or constant(at[paired[k]] if k in paired else 0) for k in range(array.ndim)
        ]
        found = window(array, starts, sizes, linear)
        for axis, start in own.items() if params["mode"] == _MODES.FILL_OR_DROP else ():
            last = constant(array.shape[axis] - sizes[axis])
            inside = apply("and", apply("ge", start, constant(0)), apply("le", start, last))
            filler = np.asarray(params["fill_value"])
            found = each(lambda *a: apply("where", *a), holding([inside], ()), found, filler)
        windows.append(found)
    offsets = [shape[axis] for axis in numbers.offset_dims]
    if not windows:
        return np.empty(shape, array.dtype)
    result = np.stack(_alike(windows)).reshape((*batch_shape, *offsets))
    return np.moveaxis(result, range(len(batch_shape), result.ndim), numbers.offset_dims)


def scattered_sizes(numbers: Any, dimensions: int, updates: Sequence[int]) -> list[int]:
    """The shape of the window that each index of a `scatter` writes, given the updates' shape."""
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    lengths = iter(updates[axis] for axis in numbers.update_window_dims)
    return [1 if axis in dropped else next(lengths) for axis in range(dimensions)]


def scatter(op: str | None, array: Array, indexes: Array, updates: Array, params: Any) -> Array:
    """`scatter` at known indexes, combining by `op` or else overwriting."""
    numbers = params["dimension_numbers"]
    sizes = scattered_sizes(numbers, array.ndim, updates.shape)
    reading = jax.lax.GatherDimensionNumbers(
        numbers.update_window_dims,
        numbers.inserted_window_dims,
        numbers.scatter_dims_to_operand_dims,
        numbers.operand_batching_dims,
        numbers.scatter_indices_batching_dims,
    )
    mode = _MODES.CLIP if params["mode"] == _MODES.CLIP else _MODES.FILL_OR_DROP
    settings = {"dimension_numbers": reading, "slice_sizes": sizes, "mode": mode, "fill_value": -1}
    places = np.arange(array.size).reshape(array.shape)
    result = as_nodes(array).flatten()
    targets = as_nodes(gather(places, indexes, settings, updates.shape, linear=False))
    for target, update in zip(targets.flat, as_nodes(updates).flat):
        if (place := target.detail) >= 0:
            result[place] = apply(op, result[place], update) if op else update
    return result.reshape(array.shape)


def _small_matrix(matrix: Array) -> list[list[Node]]:
    if matrix.ndim != 2 or len(matrix) > _LARGEST_FACTORED:
        raise Unsupported("a large matrix")
    return as_nodes(matrix).tolist()


def cholesky(matrix: Array) -> Array:
    """The lower factor of a small matrix."""
    given = _small_matrix(matrix)
    factor = np.full(matrix.shape, ZERO)
    for i, j in zip(*np.tril_indices(len(given))):
        rest = apply("sub", given[i][j], _inner_product(factor[i, :j], factor[j, :j], False))
        factor[i, j] = apply("sqrt", rest) if i == j else apply("div", rest, factor[j, j])
    return factor


def triangular_solve(matrix: Array, sides: Array, params: Any) -> Array:
    """Substitution through a small triangular matrix."""
    flipped = params["transpose_a"] == params["left_side"]
    given = _small_matrix(matrix.T if flipped else matrix)
    sides = as_nodes(sides if params["left_side"] else sides.T)
    order = list(range(len(given)))[:: 1 if params["lower"] != flipped else -1]
    solved = np.full(sides.shape, ZERO)
    for column, (count, i) in product(range(sides.shape[1]), enumerate(order)):
        earlier = [k for k in order[:count] if solved[k, column] is not ZERO]
        known = _inner_product([given[i][k] for k in earlier], solved[earlier, column], False)
        rest = apply("sub", sides[i, column], known)
        plain = params["unit_diagonal"] or rest is ZERO
        solved[i, column] = rest if plain else apply("div", rest, given[i][i])
    return solved if params["left_side"] else solved.T
