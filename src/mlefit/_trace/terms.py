"""Derivatives held as products, so that factors cancel and like terms gather.

With x = y / s, the derivative of log(x) in log(s) comes out as the number -1, and not as work for
every row. A term has no negative powers: a quotient is formed at once, as its parts may overflow
where it does not.
"""

from collections.abc import Collection, Iterable
from functools import reduce
from typing import NamedTuple

from mlefit._trace.graph import DATA, ONE, QUADRATURE, ZERO, Node, apply, constant

_BY_ROW = DATA | QUADRATURE


def _place(node: Node) -> tuple[int, int]:
    """Factors that can be multiplied outside the loop over rows come first."""
    return (node.reads & _BY_ROW and node.reads != DATA) * 8 + (node.reads & _BY_ROW), node.rank


def _product(factors: Iterable[Node]) -> Node:
    return reduce(lambda a, b: apply("mul", a, b), factors, ONE)


class Term(NamedTuple):
    """A number times some nodes: those that all rows share, and those that they do not."""

    number: float
    shared: tuple[Node, ...] = ()
    by_row: tuple[Node, ...] = ()

    def node(self) -> Node:
        """The product as a graph."""
        if not self.number:
            return ZERO
        scale = apply("mul", constant(self.number), _product(self.shared))
        return apply("mul", scale, _product(self.by_row))

    def negated(self) -> "Term":
        return Term(-self.number, self.shared, self.by_row)

    def times(self, factor: Node) -> "Term":
        number, shared, by_row = self
        if not number:
            return self
        if factor.op == "constant":
            return Term(number * factor.detail, shared, by_row) if factor.detail else NOTHING
        if factor.op == "neg":
            return self.negated().times(factor.operands[0])
        if factor.reads & _BY_ROW:
            return Term(number, shared, tuple(sorted((*by_row, factor), key=_place)))
        return Term(number, tuple(sorted((*shared, factor), key=_place)), by_row)

    def cancels(self, divisor: Node) -> bool:
        return divisor in self.shared or divisor in self.by_row

    def over(self, divisor: Node) -> "Term":
        number, shared, by_row = self
        if not number:
            return self
        if self.cancels(divisor):
            return Term(number, _without(shared, divisor), _without(by_row, divisor))
        if divisor.op == "constant" or divisor.reads == DATA:
            return self.times(apply("div", ONE, divisor))
        if divisor.reads & _BY_ROW:
            return Term(number, shared).times(apply("div", _product(by_row), divisor))
        return Term(number, (), by_row).times(apply("div", _product(shared), divisor))

    def times_factors(self, expression: Node, whole: Collection[Node]) -> "Term":
        """`times`, taking apart the products and quotients that are not to be kept `whole`."""
        if expression in whole or expression.op not in ("mul", "div"):
            return self.times(expression)
        first, second = expression.operands
        term = self.times_factors(first, whole)
        return term.over(second) if expression.op == "div" else term.times_factors(second, whole)

    def plus(self, other: "Term") -> "Term":
        if not (self.number and other.number):
            return self if self.number else other
        if self[1:] == other[1:]:
            return Term(total, *self[1:]) if (total := self.number + other.number) else NOTHING
        if self.by_row == other.by_row:
            scales = (Term(term.number, term.shared).node() for term in (self, other))
            return Term(1.0, (), self.by_row).times(apply("plus", *scales))
        if self.shared == other.shared:
            rows = (Term(term.number, (), term.by_row).node() for term in (self, other))
            return Term(1.0, self.shared).times(apply("plus", *rows))
        return UNIT.times(apply("plus", self.node(), other.node()))

    def summed_over_nodes(self) -> "Term":
        inside = [factor for factor in self.by_row if factor.reads & QUADRATURE]
        outside = tuple(factor for factor in self.by_row if not factor.reads & QUADRATURE)
        return Term(self.number, self.shared, outside).times(apply("node_sum", _product(inside)))


NOTHING, UNIT = Term(0.0), Term(1.0)


def _without(factors: tuple[Node, ...], one: Node) -> tuple[Node, ...]:
    if one not in factors:
        return factors
    place = factors.index(one)
    return factors[:place] + factors[place + 1 :]
