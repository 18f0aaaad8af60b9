"""The log of an integral as one node, whose derivatives are means under its own density.

An "integral" has as operands its two ends, its hints, and what else the integrand reads. A "mean"
has that node as its one operand. The derivatives of both are means again, with the mass that an
end or a step takes along when it moves.
"""

from functools import lru_cache
from typing import NamedTuple

from mlefit._trace.derivatives import Differentiator, Slopes
from mlefit._trace.graph import (
    DATA,
    FREE,
    ZERO,
    Node,
    apply,
    constant,
    dependents,
    frontier,
    leaf,
    make,
    substitute,
)
from mlefit._trace.landmarks import landmarks

_BESIDE = 1e-12  # relative, to reach either side of a step
_FIRST_EDGE = 3  # among the operands, after the ends and the witness


class Integrand(NamedTuple):
    """The detail of both kinds of node. A mean's has the `function` that is averaged."""

    log_density: Node
    inputs: tuple[Node, ...]  # the variable first
    discrete: bool
    edges: int  # how many of the hints after the first may be steps
    marks: int  # how many hints there are
    function: Node | None = None

    def partial(self, node: Node, position: int) -> Node:
        """The node's derivative in one of the integral's operands."""
        whole = node if self.function is None else node.operands[0]
        if (index := position - 1 - self.marks) > 0:
            score = _slopes(self.log_density, self.inputs).get(index, ZERO)
            if self.function is None:
                return _mean(whole, score)
            own = _slopes(self.function, self.inputs).get(index, ZERO)
            both = apply("add", own, apply("mul", self.function, score))
            return apply("sub", _mean(whole, both), apply("mul", node, _mean(whole, score)))
        if self.discrete or position == 2 or position >= _FIRST_EDGE + self.edges:
            return ZERO
        low, high, place = *whole.operands[:2], whole.operands[position]
        if position < 2:
            flux = self._flux(node, whole, place)
            return flux if position else apply("neg", flux)
        gap = apply("add", apply("mul", apply("abs", place), constant(_BESIDE)), constant(1e-290))
        gap = apply("stop", gap)
        counts = apply("and", apply("lt", low, place), apply("lt", place, high))
        for other in whole.operands[_FIRST_EDGE:position]:  # one step may be written in two ways
            same = apply("le", apply("abs", apply("sub", place, other)), gap)
            counts = apply("and", counts, apply("not", same))
        sides = (self._flux(node, whole, apply(op, place, gap)) for op in ("sub", "add"))
        return apply("where", counts, apply("sub", *sides), ZERO)

    def _flux(self, node: Node, whole: Node, place: Node) -> Node:
        """How fast the node changes as mass is added at a place."""
        values = dict(zip(self.inputs, (place, *whole.operands[2 + self.marks :])))
        log_density, function = substitute([self.log_density, self.function or ZERO], values)
        density = apply("exp", apply("sub", log_density, whole))
        flux = apply("mul", density, apply("sub", function, node)) if self.function else density
        return apply("where", apply("gt", density, ZERO), flux, ZERO)


@lru_cache(maxsize=1024)
def _slopes(node: Node, inputs: tuple[Node, ...]) -> Slopes:
    moving = [k for k, given in enumerate(inputs) if k and given.reads & FREE]
    (slopes,) = Differentiator().jacobian([node], [inputs[k] for k in moving])
    return {moving[k]: slope for k, slope in slopes.items()}


def _mean(whole: Node, function: Node) -> Node:
    if function.op == "constant":
        return function
    return make("mean", (whole,), whole.detail._replace(function=function), "f")


def integral(
    log_density: Node, place: Node, low: Node, high: Node, witness: Node, discrete: bool
) -> Node:
    """The log of the integral, or of the sum, of a density in the leaf `place`."""
    (plain,) = substitute([log_density], {}, settle=True)
    edges, centres = landmarks(plain, place, dependents([plain], place))
    inner = dependents([log_density], place)
    given = frontier([log_density], lambda node: node not in inner)
    inputs = {
        node: leaf(("integrand", k), node.reads & FREE | DATA, node.kind)
        for k, node in enumerate([place, *given])
    }
    hints = witness, *edges, *(apply("stop", centre) for centre in centres)
    (inside,) = substitute([log_density], inputs)
    detail = Integrand(inside, tuple(inputs.values()), discrete, len(edges), len(hints))
    return make("integral", (low, high, *hints, *given), detail, "f")
