"""The root of a rising function as one node, so that a quantile needs no compiled loop."""

import itertools
from typing import NamedTuple

from mlefit._trace.derivatives import Differentiator
from mlefit._trace.graph import (
    DATA,
    FREE,
    MINUS_ONE,
    ONE,
    Node,
    apply,
    dependents,
    frontier,
    leaf,
    make,
    substitute,
)

_unknowns = itertools.count()


class Search(NamedTuple):
    """The detail of a root, whose operands are its two ends and then what else `gap` reads."""

    gap: Node
    inputs: tuple[Node, ...]  # the unknown first
    discrete: bool


def unknown() -> Node:
    """A leaf that no other search has, and that no predictor takes for a coefficient."""
    return leaf(("unknown", next(_unknowns)), FREE | DATA)


def root(gap: Node, place: Node, low: Node, high: Node, discrete: bool) -> Node:
    """The least value of the leaf `place`, between two ends, at which `gap` reaches zero."""
    (plain,) = substitute([gap], {}, settle=True)
    inner = dependents([plain], place)
    given = frontier([plain], lambda node: node not in inner)
    inputs = {node: leaf(("given", k), DATA, node.kind) for k, node in enumerate([place, *given])}
    search = Search(substitute([plain], inputs)[0], tuple(inputs.values()), discrete)
    return make("root", (low, high, *given), search, "f")


def differentiable(found: Node, gap: Node, place: Node) -> Node:
    """A root with the derivatives that keep its gap at zero."""
    (slope,) = substitute(Differentiator().along([gap], {place: ONE}), {place: found}, settle=True)
    gain, moving = apply("stop", apply("div", MINUS_ONE, slope)), found
    # Each step of the chord method from the root itself makes one more derivative right.
    for _ in range(2):
        moving = apply("rule", found, moving, ONE, substitute([gap], {place: moving})[0], gain)
    return moving
