"""A density's kernel, with the derivatives that a pass over the rows must total."""

from collections.abc import Sequence
from functools import cached_property, lru_cache, reduce
from typing import NamedTuple

from mlefit._trace.derivatives import Differentiator
from mlefit._trace.graph import (
    DATA,
    FALSE,
    FREE,
    ONE,
    QUADRATURE,
    TANGENT,
    TRUE,
    ZERO,
    Node,
    ancestry,
    apply,
    frontier,
    leaf,
    make,
    substitute,
)

WEIGHT, UNIT = leaf(("weight",), DATA), leaf(("unit",), DATA)  # the latter is 1 in every row


class Terms(NamedTuple):
    """What one pass needs. Single parameters' terms are totals; a predictor's are by row."""

    inputs: tuple[Node, ...]
    totals: list[Node]  # the value, the gradient, and the Hessian's lower triangle
    rows: list[Node]  # for each predictor its slope and cross terms; then those of the `pairs`
    pairs: list[tuple[int, int]]  # of predictors that have a second derivative


def is_data(node: Node) -> bool:
    """Whether a node can be worked out once, for all points."""
    return node.reads == DATA or (node.op == "total" and not node.reads)


@lru_cache(maxsize=256)
def kernel_of(root: Node, variables: tuple[Node, ...]) -> "Kernel":
    """The one kernel of this description, with whatever has been derived from it."""
    return Kernel(root, variables)


class Kernel:
    """A row's log-density as a function of a few variables."""

    def __init__(self, root: Node, variables: tuple[Node, ...]) -> None:
        self.root, self.variables = root, variables
        self.moving = [variable for variable in variables if variable.reads & FREE]
        self.singles = sum(variable.reads == FREE for variable in variables)
        self._differentiator = Differentiator()
        self._given: dict[tuple[bool | None, ...], Kernel] = {}

    @cached_property
    def value(self) -> Node:
        return substitute([self.root], {}, settle=True)[0]

    @cached_property
    def tests(self) -> tuple[Node, ...]:
        """The conditions on the data alone that the density branches on."""
        return tuple(node for node in frontier([self.value], is_data) if node.kind == "b")

    @cached_property
    def has_quadrature(self) -> bool:
        """Whether a row can cost as much as dozens."""
        nodes = ancestry([self.value])
        return any(n.reads & (DATA if n.op == "integral" else QUADRATURE) for n in nodes)

    def given(self, outcomes: tuple[bool | None, ...]) -> "Kernel":
        """The kernel of rows in which each test has one outcome, or None for both."""
        if outcomes not in self._given:
            pairs = zip(self.tests, outcomes)
            known = {
                test: TRUE if passed else FALSE for test, passed in pairs if passed is not None
            }
            self._given[outcomes] = kernel_of(substitute([self.root], known)[0], self.variables)
        return self._given[outcomes]

    @cached_property
    def _gradient(self) -> list[Node]:
        (slopes,) = self._differentiator.jacobian([self.root], self.moving)
        return [slopes.get(k, ZERO) for k in range(len(self.moving))]

    def terms(self, kind: str, weighted: bool) -> Terms:
        """For a "gradient", a "hessian", or a "bend": the Hessian times a direction."""
        inputs, first, singles = self.variables, self._gradient, self.singles
        if kind == "bend":
            rates = {
                v: leaf(("rate", k), TANGENT | v.reads & DATA) for k, v in enumerate(self.moving)
            }
            inputs, first = (*inputs, *rates.values()), Differentiator().along(first, rates)
        totals, pairs = [self.root, *first[:singles]], []
        rows = first[singles:]
        if kind == "hessian":
            second = self._differentiator.jacobian(first, self.moving, triangle=True)
            totals += [second[i].get(j, ZERO) for i in range(singles) for j in range(i + 1)]
            rows = []
            for i in range(singles, len(first)):
                rows += [first[i], *(second[i].get(j, ZERO) for j in range(singles))]
                pairs += [(i - singles, j - singles) for j in second[i] if j >= singles]
            rows += [second[i + singles][j + singles] for i, j in pairs]
        settled = substitute([*totals, *rows], {}, settle=True)
        (value, *derivatives), rows = settled[: len(totals)], settled[len(totals) :]
        totaller = _Totaller([value, *rows], WEIGHT if weighted else UNIT)
        return Terms(
            inputs, [totaller.plain(value), *map(totaller.total, derivatives)], rows, pairs
        )


def _product(factors: Sequence[Node]) -> Node:
    return reduce(lambda a, b: apply("mul", a, b), factors, ONE)


class _Totaller:
    """Sums over rows, with as little as possible left inside the sum.

    Only the chain rule's own sums are taken term by term. A user's, such as `y - mu`, may be
    written so that large numbers cancel.
    """

    def __init__(self, needed: Sequence[Node], weight: Node) -> None:
        self.needed, self.weight = set(ancestry(needed)), weight  # by row in any case
        self.found: dict[Node, Node] = {}

    def plain(self, node: Node) -> Node:
        return self._dot(node, self.weight)

    def _dot(self, a: Node, b: Node) -> Node:
        return make("total", (a, b, UNIT), None, "f", (a.reads | b.reads) & ~DATA)

    def total(self, node: Node) -> Node:
        if node not in self.found:
            for part in ancestry([node], self._parts):  # a sum can be too long to recurse down
                if part not in self.found:
                    self.found[part] = ZERO if part is ZERO else self._total(part)
        return self.found[node]

    def _parts(self, node: Node) -> Sequence[Node]:
        """The nodes whose totals make up this one's."""
        if node in self.found:
            return ()
        shared, rest = self._factored(node)
        if shared:
            return () if rest is node else (rest,)
        return node.operands if node.op == "plus" and node not in self.needed else ()

    def _factored(self, node: Node, whole: bool = False) -> tuple[list[Node], Node]:
        """The factors that all rows share, and the rest."""
        shared = []
        while node.reads & DATA and not is_data(node) and not (whole and node in self.needed):
            first, last = node.operands[:1], node.operands[-1:]
            if node.op == "neg":
                shared.append(apply("neg", ONE))
            elif node.op == "div" and not last[0].reads & DATA:
                shared.append(apply("div", ONE, *last))
            elif node.op == "mul" and not first[0].reads & last[0].reads & DATA:
                first, last = (first, last) if first[0].reads & DATA else (last, first)
                shared += last
            else:
                break
            (node,) = first
        return (shared, node) if node.reads & DATA else ([*shared, node], ONE)

    def _total(self, node: Node) -> Node:
        shared, rest = self._factored(node)
        if shared:
            return _product([*shared, self.total(rest)]) if rest is not node else self.plain(ONE)
        if node in self.needed or is_data(node):
            return self.plain(node)
        if node.op == "plus":
            return apply("add", *map(self.total, node.operands))
        if node.op == "where" and not node.operands[0].reads & DATA:
            return apply("where", node.operands[0], *map(self.total, node.operands[1:]))
        if node.op != "mul":
            return self.plain(node)
        sides = sorted((self._factored(side, whole=True) for side in node.operands), key=_is_live)
        (first, a), (second, b) = sides
        if self.weight is WEIGHT:
            a = apply("mul", a, WEIGHT)
        return _product([*first, *second, self._dot(a, b)])


def _is_live(side: tuple[list[Node], Node]) -> bool:
    return not is_data(side[1])
