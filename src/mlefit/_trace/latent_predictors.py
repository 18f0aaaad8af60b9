"""Differentiate a kernel in the few sums through which it reads its latent values.

However many random effects a formula has, its density sees one number. Three derivatives in that
cost far less than three in each effect, and the chain rule gives the rest.
"""

from collections import defaultdict
from collections.abc import Sequence

from mlefit._trace.derivatives import Differentiator
from mlefit._trace.graph import DATA, FREE, Node, ancestry, apply, dependents, leaf, substitute


def _is_linear(node: Node, inner: set[Node]) -> bool:
    moving = [operand in inner for operand in node.operands]
    return node.op in ("add", "sub", "neg") or (node.op, moving) in (
        ("mul", [True, False]),
        ("mul", [False, True]),
        ("div", [True, False]),
    )


def _predictors(root: Node, latent: Sequence[Node]) -> list[Node]:
    """Follow each latent value through linear operations, until it is used in two ways."""
    inner, nodes = set[Node]().union(*(dependents([root], own) for own in latent)), ancestry([root])
    users = defaultdict(set)
    for node in nodes:
        for operand in node.operands:
            users[operand].add(node)
    found = dict.fromkeys(latent)
    for node in nodes:
        parts = inner.intersection(node.operands)
        if (
            parts
            and _is_linear(node, inner)
            and all(p in found and len(users[p]) == 1 for p in parts)
        ):
            found = dict.fromkeys([*(own for own in found if own not in parts), node])
    return list(found)


def through_predictors(root: Node, latent: Sequence[Node], variables: Sequence[Node]) -> Node:
    """The same kernel, with rules for three derivatives, of which the last may be in a variable."""
    predictors, differentiator = _predictors(root, latent), Differentiator()
    stand_ins = [leaf(("latent predictor", k), FREE | DATA) for k in range(len(predictors))]
    inputs = [*stand_ins, *variables]

    def with_rules(node: Node, order: int) -> Node:
        if not order:
            return node
        (slopes,) = differentiator.jacobian([node], inputs)
        pairs = (
            (inputs[k], with_rules(s, (order - 1) * (k < len(stand_ins))))
            for k, s in slopes.items()
        )
        return apply("rule", node, *(own for pair in pairs for own in pair))

    (core,) = substitute([root], dict(zip(predictors, stand_ins)))
    return substitute([with_rules(core, 3)], dict(zip(stand_ins, predictors)))[0]
