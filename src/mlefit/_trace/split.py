"""Split a function of one row into linear predictors and a kernel of a few numbers.

The kernel's variables are single parameters and the predictors. They are all linear in one vector
of slots, which hold coordinates or functions of them. Nothing in a kernel says how wide a design
is, so an edit to a formula leaves it as it was.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mlefit._base import Array
from mlefit._trace.arrays import holding, predictor
from mlefit._trace.graph import (
    DATA,
    FIXED,
    FREE,
    ONE,
    POINT,
    Node,
    ancestry,
    frontier,
    leaf,
    name_of,
    substitute,
)
from mlefit._trace.jaxprs import Jaxpr
from mlefit._trace.lowering import lower
from mlefit._trace.operations import dtype_of
from mlefit._trace.parameters import Piece, graph_values

_FEWEST_SUMMED = 4  # terms written out, as in a + b * x + c * z, that make a predictor
_MOST_READ_SINGLY = 2**17  # numbers in a row


class Column(NamedTuple):
    """A data column as a function sees it."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    moving: bool = False  # whether it is to be differentiated in, as latent values are


@dataclass(frozen=True)
class Predictor:
    """A row of a design, or an index that stands for a row of dummies, times some slots."""

    design: tuple[Node, ...]
    indexed: bool
    slots: slice


@dataclass(frozen=True, eq=False)
class Split:
    """The results in terms of the variables and the data, and the variables in terms of slots."""

    results: tuple[Node, ...]
    variables: tuple[Node, ...]  # single parameters, then predictors, then fixed values
    singles: tuple[int, ...]  # the slots of the single parameters
    predictors: tuple[Predictor, ...]
    slots: tuple[Node, ...]  # those that move, then the fixed values
    moving: int


def datum(column: Column, index: int) -> Node:
    """The leaf of one entry in a row of a column."""
    return leaf(("column", column.name, index), DATA | FREE * column.moving, column.dtype[0])


def _row_of(column: Column) -> Array | None:
    size = math.prod(column.shape)
    held = column.dtype[0] in "fib" and dtype_of(column.dtype[0])(0).dtype == column.dtype
    if size > _MOST_READ_SINGLY or not held:
        return None
    return holding((datum(column, index) for index in range(size)), column.shape)


def split(
    traced: Jaxpr, pieces: Sequence[Piece], columns: Sequence[Column], values_only: bool = False
) -> Split | None:
    """Split a trace from parameters and columns to one array. None if a graph cannot hold it."""
    entries: dict[Node, Node] = {}

    def standing_in(node: Node) -> Node:
        # An entry of a coupled constraint moves fewer of a row's operations than a coordinate does.
        if not node.operands:
            return node
        return entries.setdefault(node, leaf(("entry", len(entries)), FREE))

    parameters = [
        nodes
        if nodes is None or piece.elementwise
        else holding(map(standing_in, nodes.flat), nodes.shape)
        for piece, nodes in zip(pieces, graph_values(pieces))
    ]
    order = 2 + any(column.moving for column in columns)
    (result,) = lower(traced, [*parameters, *map(_row_of, columns)], True, values_only, order)
    if result is None:
        return None
    meanings = {stand_in: node for node, stand_in in entries.items()}
    return _around_kernel(_with_sums_as_predictors(list(result.flat)), meanings)


def _is_input(node: Node) -> bool:
    return node.op in ("leaf", "predictor")


def _with_sums_as_predictors(roots: list[Node]) -> list[Node]:
    """Gather long sums of parameters times data."""
    terms: dict[Node, list[tuple[Node, Node]]] = {}
    for node in ancestry(roots, lambda node: () if _is_input(node) else node.operands):
        if node.op == "leaf" and not node.reads & ~POINT:
            terms[node] = [(ONE, node)]
        elif node.op == "mul":
            design, coefficient = sorted(node.operands, key=lambda side: side.reads != DATA)
            if design.reads == DATA and coefficient.op == "leaf" and coefficient in terms:
                terms[node] = [(design, coefficient)]
        elif node.op == "add" and all(operand in terms for operand in node.operands):
            terms[node] = terms[node.operands[0]] + terms[node.operands[1]]
    sums = {
        node: predictor(*zip(*pairs))  # type: ignore[arg-type]
        for node, pairs in terms.items()
        if len(pairs) >= _FEWEST_SUMMED and node.reads & DATA and node.reads & FREE
    }
    return substitute(roots, sums) if sums else roots


def _around_kernel(roots: list[Node], meanings: dict[Node, Node]) -> Split:
    inputs = frontier(roots, _is_input)
    singles = sorted((node for node in inputs if node.reads == FREE), key=name_of)
    predictors = [node for node in inputs if node.op == "predictor"]
    held = [node for node in inputs if node.reads == FIXED]
    coefficients: dict[Node, tuple[Node, ...]] = {node: (node,) for node in singles}
    coefficients |= {node: node.operands[node.detail[1] :] for node in predictors}

    # In the coordinates' own order, the slots are usually just the coordinates.
    groups = list(dict.fromkeys(coefficients.values()))
    groups.sort(key=lambda group: name_of(group[0]) if group[0].op == "leaf" else ("other",))
    slots: list[Node] = []
    places = {}
    for group in groups:
        places[group] = slice(len(slots), len(slots) + len(group))
        slots += group

    moving = len(slots)
    variables = {
        node: leaf(("variable", k), node.reads)
        for k, node in enumerate([*singles, *predictors, *held])
    }
    return Split(
        tuple(substitute(roots, variables)),
        tuple(variables.values()),
        tuple(places[coefficients[node]].start for node in singles),
        tuple(
            Predictor(
                node.operands[: node.detail[1]],
                node.detail[0] == "indexed",
                places[coefficients[node]],
            )
            for node in predictors
        ),
        (*(substitute(slots, meanings) if meanings else slots), *held),
        moving,
    )
