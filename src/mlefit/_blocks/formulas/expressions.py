"""The Python inside a formula: which columns it reads, and code that evaluates it row by row."""

import ast
import functools
import re
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from mlefit._blocks.formulas.transforms import REMEMBERING, Basis
from mlefit._errors import ModelError
from mlefit._model.designs import TextUse

_BACKTICKS = re.compile(r"`([^`]*)`")
_ROW_WISE = {
    *REMEMBERING,
    *("C", "I", "offset", "abs", "log", "log2", "log10", "exp", "exp2", "exp10"),
    *("np.where", "np.clip", "np.round"),
    *(f"np.{n}" for n, f in vars(np).items() if isinstance(f, np.ufunc) and not f.signature),
}


class OtherRows(Exception):
    """An expression's value in one row depends on other rows."""


class Program(NamedTuple):
    """An expression, ready to run beside `OPERATORS` and these names.

    `_series(name)` and `_column(name)` give a column, `_rows(value)` checks that a value has
    rows, and `_memory(key)` gives what a transform remembers.
    """

    code: CodeType
    row_wise: bool  # whether it is made only of operations that are known to be


def syntax(source: str) -> ast.expr:
    """The tree of an expression, in which a name between backticks becomes `Q(name)`."""
    quoted = _BACKTICKS.sub(lambda name: f"Q({name[1]!r})", source)
    return ast.parse(quoted.strip(), mode="eval").body


def calls(node: ast.AST, function: str) -> bool:
    """Whether the node is a call of the function of that name."""
    return isinstance(node, ast.Call) and getattr(node.func, "id", None) == function


def _name_of(node: ast.AST) -> str | None:
    if isinstance(node, ast.Call) and calls(node, "Q") and node.args:
        return str(node.args[0].value) if isinstance(node.args[0], ast.Constant) else None
    return node.id if isinstance(node, ast.Name) else None


@functools.lru_cache(maxsize=4096)
def plain_name(source: str) -> str | None:
    """The column's name, if the expression is nothing more."""
    return _name_of(syntax(source))


def remembers(source: str) -> bool:
    """Whether the expression has a transform that learns from the fitted data."""
    return any(calls(node, name) for node in ast.walk(syntax(source)) for name in REMEMBERING)


def categorized(source: str) -> str | None:
    """The column's name, if the expression is nothing more, or `C` of it."""
    node = syntax(source)
    return _name_of(node.args[0] if isinstance(node, ast.Call) and calls(node, "C") else node)


@functools.lru_cache(maxsize=4096)
def names_in(source: str) -> tuple[tuple[str, TextUse], ...]:
    """Each name that is not called, with what its place says of it if it turns out to be text."""
    return tuple(_names(syntax(source), TextUse.UNSAID))


def _names(node: ast.AST, use: TextUse) -> Iterator[tuple[str, TextUse]]:
    if (name := _name_of(node)) is not None:
        yield name, use
        return
    for child in ast.iter_child_nodes(node):
        if not (isinstance(child, ast.Name) and child is getattr(node, "func", None)):
            yield from _names(child, _use_within(node))


def _use_within(node: ast.AST) -> TextUse:
    if isinstance(node, ast.Call) and calls(node, "C"):
        listed = any(keyword.arg == "levels" for keyword in node.keywords)
        return TextUse.AS_WRITTEN if listed else TextUse.CATEGORIES
    if isinstance(node, ast.Attribute):
        return TextUse.AS_WRITTEN if node.attr == "str" else TextUse.CATEGORIES
    if isinstance(node, ast.Compare):
        sides = (getattr(side, "value", None) for side in (node.left, *node.comparators))
        return TextUse.CATEGORIES if any(isinstance(s, str) for s in sides) else TextUse.UNSAID
    return TextUse.UNSAID


@functools.lru_cache(maxsize=1024)
def compiled(source: str, columns: frozenset[str]) -> Program:
    """The program of an expression in which these names are columns."""
    rewriter = _Rewriter(source, columns)
    tree = ast.Expression(rewriter.operand(syntax(source)))
    return Program(compile(ast.fix_missing_locations(tree), source, "eval"), rewriter.row_wise)


def _call(function: str, argument: ast.expr | str) -> ast.Call:
    node = ast.Constant(argument) if isinstance(argument, str) else argument
    return ast.Call(ast.Name(function, ast.Load()), [node], [])


class _Rewriter(ast.NodeTransformer):
    def __init__(self, source: str, columns: frozenset[str]) -> None:
        self.source, self.columns, self.row_wise = source, columns, True

    def reads_data(self, node: ast.AST) -> bool:
        return any(name in self.columns for name, _ in _names(node, TextUse.UNSAID))

    def operand(self, node: ast.expr) -> ast.expr:
        """An operand of unknown making must have rows, unlike `x.mean()` or `len(x)`."""
        if isinstance(node, ast.List | ast.Tuple):
            node.elts = list(map(self.operand, node.elts))
            return node
        if isinstance(node, ast.Starred):
            node.value = self.operand(node.value)
            return node
        known = _name_of(node) or isinstance(node, ast.BinOp | ast.UnaryOp | ast.Compare)
        known = known or (isinstance(node, ast.Call) and ast.unparse(node.func) in _ROW_WISE)
        if isinstance(getattr(node, "op", None), ast.MatMult):
            known = False
        if known or not self.reads_data(node):
            return self.visit(node)
        self.row_wise = False
        return _call("_rows", self.visit(node))

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return _call("_series", node.id) if node.id in self.columns else node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        if (name := _name_of(node)) is not None:
            return _call("_series", name)
        key, first = ast.unparse(node), node.args and _name_of(node.args[0])
        node.args = list(map(self.operand, node.args))
        for keyword in node.keywords:
            keyword.value = self.operand(keyword.value)
        if not isinstance(node.func, ast.Name):
            node.func = self.visit(node.func)
        elif node.func.id in REMEMBERING:
            node.args.insert(0, _call("_memory", key))
        elif node.func.id == "C" and first and first in self.columns:
            node.args[0] = _call("_column", first)  # which has its codes already
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        if any(isinstance(op, ast.In | ast.NotIn) for op in node.ops):
            raise ModelError(f"`in` does not work row by row, in {self.source}. Use x.isin([...]).")
        node.left, *node.comparators = map(self.operand, (node.left, *node.comparators))
        return node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        logical = isinstance(node.op, ast.Invert | ast.Not)
        operand = _call("_flag" if logical else "_number", self.operand(node.operand))
        return ast.UnaryOp(ast.Invert() if logical else node.op, operand)

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        if isinstance(node.op, ast.BitXor) and not self.reads_data(node.right):
            raise ModelError(f"Write a power with **, not ^, in {self.source}.")
        cast = "_float" if isinstance(node.op, ast.Mult | ast.Pow) else "_number"
        if isinstance(node.op, ast.BitAnd | ast.BitOr | ast.BitXor):
            cast = "_flag"
        for side in ("left", "right"):
            part = getattr(node, side)
            setattr(node, side, _call(cast, self.operand(part)) if self.reads_data(part) else part)
        return node


def _as_flag(values: Any) -> Any:
    if not np.isin(values, (0, 1)).all():
        raise TypeError("~, &, | and ^ need true or false, or 0 or 1, in every row.")
    return values.astype(bool) if hasattr(values, "astype") else np.bool_(values)


def _as_float(kinds: str, values: Any) -> Any:
    if isinstance(values, Basis):
        return values.values
    kind = getattr(getattr(values, "dtype", None), "kind", "O")
    return values.astype(float) if kind in kinds else values


# Flags arrive as floats. NumPy would add booleans as `or`, and let products of integers wrap.
OPERATORS = {
    "_flag": _as_flag,
    "_number": functools.partial(_as_float, "b"),
    "_float": functools.partial(_as_float, "biu"),
}
