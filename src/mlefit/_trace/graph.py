"""A traced function as a graph of scalar operations.

Equal expressions are one object, in every graph alive. So repeated work merges by itself, and
two formulas that leave the same kernel share whatever was derived from it. The rewrites made as
a node is built change no result, but that `log(exp(x))` neither rounds nor overflows.
"""

import threading
import weakref
import zlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from mlefit._trace.operations import OPERATIONS, dtype_of

# What a node depends on, as bits.
FREE, FIXED, DATA, QUADRATURE, TANGENT = 1, 2, 4, 8, 16
POINT = FREE | FIXED

_ARITHMETIC = {"add", "plus", "sub", "mul", "div"}
_COMMUTATIVE = {"add", "plus", "mul", "and", "or", "eq", "ne"}


class Unsupported(Exception):
    """A function needs something that a graph cannot hold, so XLA must run it whole."""


class Node:
    """An operation on other nodes, or a leaf. Never changed once made."""

    __slots__ = ("__weakref__", "detail", "kind", "op", "operands", "rank", "reads")

    op: str
    operands: tuple["Node", ...]
    detail: Any  # a constant's value, a leaf's name, an exponent
    kind: str  # "f", "i" or "b"
    reads: int
    rank: int  # orders nodes by their form alone, so that rounding repeats in any process

    def __repr__(self) -> str:
        return f"<{self.rank}>"


_nodes: weakref.WeakValueDictionary[Hashable, Node] = weakref.WeakValueDictionary()
_lock = threading.RLock()


def make(op: str, operands: tuple[Node, ...], detail: Any, kind: str, reads: int = -1) -> Node:
    """The one node of this description, with no rewriting."""
    # As text, zeros of either sign differ and NaN equals itself.
    key = op, operands, kind, repr(detail) if op == "constant" else detail
    with _lock:
        if (node := _nodes.get(key)) is None:
            if reads < 0:
                reads = 0
                for operand in operands:
                    reads |= operand.reads
            node = _nodes[key] = Node()
            node.op, node.operands, node.detail, node.kind = op, operands, detail, kind
            form = zlib.crc32((op if detail is None else f"{op}{detail!r}").encode())
            node.reads, node.rank = reads, hash((form, *[operand.rank for operand in operands]))
    return node


def constant(value: Any) -> Node:
    """A Python or NumPy number, or a truth value."""
    value = np.asarray(value)
    kind = "i" if value.dtype.kind == "u" else value.dtype.kind
    return make("constant", (), value.item(), kind, 0)


def leaf(name: tuple[Any, ...], reads: int, kind: str = "f") -> Node:
    """An input."""
    return make("leaf", (), (reads, *name), kind, reads)


def name_of(node: Node) -> tuple[Any, ...]:
    """The name that a leaf was given."""
    return node.detail[1:]


ZERO, ONE, MINUS_ONE, TRUE, FALSE = map(constant, (0.0, 1.0, -1.0, True, False))


def apply(op: str, *operands: Node, detail: Any = None) -> Node:
    """An operation, or something simpler that equals it."""
    if (rewrite := _REWRITES.get(op)) and (simpler := rewrite(*operands, detail)) is not None:
        return simpler
    if op not in OPERATIONS:  # `stop` and `rule`, which only differentiation reads
        return make(op, operands, None, "f") if operands[0].reads & FREE else operands[0]
    operation = OPERATIONS[op]
    if op in _ARITHMETIC and operands[0].kind != operands[1].kind:
        raise Unsupported(f"{op} of mixed types")
    if all(operand.op == "constant" for operand in operands):
        values = [dtype_of(operand.kind)(operand.detail) for operand in operands]
        with np.errstate(all="ignore"):
            return constant(operation.numpy(*values, *[detail] * (detail is not None)))
    if op in _COMMUTATIVE and operands[0].rank > operands[1].rank:
        operands = operands[::-1]
    kind = detail if op == "convert" else operation.kind or operands[-1].kind
    reads = operands[0].reads & ~QUADRATURE if op in ("node_sum", "node_min") else -1
    return make(op, operands, detail, kind, reads)


def _negated(node: Node, other: Node) -> bool:
    """Whether a sign is worth moving outward: it is not already outside the loop over rows."""
    return node.op == "neg" and not _stage(other) & ~_stage(node)


def _stage(node: Node) -> int:
    return node.reads | (POINT if node.reads & POINT else 0)


def _add(a: Node, b: Node, _: Any) -> Node | None:
    if a is ZERO or b is ZERO:
        return b if a is ZERO else a
    for term, other in ((a, b), (b, a)):
        if term.op == "neg":
            return apply("sub", other, term.operands[0])
    return None


def _subtract(a: Node, b: Node, _: Any) -> Node | None:
    return a if b is ZERO else apply("add", a, b.operands[0]) if b.op == "neg" else None


def _multiply(a: Node, b: Node, _: Any) -> Node | None:
    for factor, other in ((a, b), (b, a)):
        if factor is ONE or factor is MINUS_ONE:
            return other if factor is ONE else apply("neg", other)
        if _negated(factor, other):
            return apply("neg", apply("mul", factor.operands[0], other))
    return None


def _where(test: Node, yes: Node, no: Node, _: Any) -> Node | None:
    if test.op == "constant" or yes is no:
        return no if test is FALSE else yes
    if test.op == "not":
        return apply("where", test.operands[0], no, yes)
    inner = [
        branch.operands[side] if branch.op == "where" and branch.operands[0] is test else branch
        for side, branch in ((1, yes), (2, no))
    ]
    return None if inner[0] is yes and inner[1] is no else apply("where", test, *inner)


def _logic(decisive: Node) -> Callable[[Node, Node, Any], Node | None]:
    def rewrite(a: Node, b: Node, _: Any) -> Node | None:
        for side, other in ((a, b), (b, a)):
            if side.op == "constant" and side.kind == "b":
                return side if side is decisive else other
        return a if a is b else None

    return rewrite


def _undo(op: str) -> Callable[[Node, Any], Node | None]:
    return lambda a, _: a.operands[0] if a.op == op else None


def _log(a: Node, _: Any) -> Node | None:
    if a.op == "where" and "constant" in (a.operands[1].op, a.operands[2].op):  # a safe stand-in
        return apply("where", a.operands[0], *(apply("log", side) for side in a.operands[1:]))
    return a.operands[0] if a.op == "exp" else None


def _integer_power(a: Node, exponent: int) -> Node | None:
    if exponent in (1, 2):
        return a if exponent == 1 else apply("mul", a, a)
    return constant(dtype_of(a.kind)(1)) if exponent == 0 else None


def _polynomial(_: Node, coefficients: tuple[float, ...]) -> Node | None:
    return constant(float(sum(coefficients))) if len(coefficients) < 2 else None


_REWRITES: dict[str, Callable[..., Node | None]] = {
    "add": _add,
    "sub": _subtract,
    "mul": _multiply,
    "div": lambda a, b, _: a if b is ONE else None,
    "neg": _undo("neg"),
    "not": _undo("not"),
    "log": _log,
    "where": _where,
    "and": _logic(FALSE),
    "or": _logic(TRUE),
    "max": lambda a, b, _: b if a.op == "constant" and a.detail == -np.inf else None,
    "convert": lambda a, kind: a if a.kind == kind else None,
    "integer_pow": _integer_power,
    "horner": _polynomial,
}


def ancestry(
    roots: Iterable[Node], needs: Callable[[Node], Sequence[Node]] = lambda node: node.operands
) -> list[Node]:
    """The roots and all that they need, operands first.

    The order depends on the graph alone. It keeps each result close to its use, and puts the test
    of a `where` before its branches.
    """
    order: dict[Node, None] = {}
    for root in roots:
        stack = [root]
        while stack:
            node = stack[-1]
            if node in order:
                stack.pop()
                continue
            if waiting := [operand for operand in needs(node) if operand not in order]:
                stack += waiting[::-1]
            else:
                order[stack.pop()] = None
    return list(order)


def substitute(
    roots: Sequence[Node], replacements: Mapping[Node, Node], settle: bool = False
) -> list[Node]:
    """The roots with some nodes replaced. To `settle` is to drop what only derivatives read."""
    new = dict(replacements)

    def needs(node: Node) -> Sequence[Node]:
        return () if node in new else node.operands[: 1 if settle and node.op == "rule" else None]

    for node in ancestry(roots, needs):
        if node in new:
            continue
        operands = tuple([new[operand] for operand in needs(node)])
        if settle and node.op in ("stop", "rule"):
            new[node] = operands[0]
        elif operands == node.operands:
            new[node] = node
        elif node.op == "predictor":
            new[node] = make(node.op, operands, node.detail, node.kind, node.reads)
        elif node.op in ("root", "integral", "mean"):
            new[node] = make(node.op, operands, node.detail, node.kind)
        else:
            new[node] = apply(node.op, *operands, detail=node.detail)
    return [new[root] for root in roots]


def dependents(roots: Sequence[Node], place: Node) -> set[Node]:
    """The nodes that must be worked out anew for each value of a leaf."""
    inner = {place}
    for node in ancestry(roots):
        if node.reads & QUADRATURE or not inner.isdisjoint(node.operands):
            inner.add(node)
    return inner


def frontier(roots: Sequence[Node], outside: Callable[[Node], Any]) -> list[Node]:
    """The nodes of an earlier stage, constants aside, that the rest of the graph reads."""
    reached = ancestry(roots, lambda node: () if outside(node) else node.operands)
    return [node for node in reached if outside(node) and node.op != "constant"]
