"""Read from a density's formula where it has its peaks, steps and ends, however narrow they are."""

from collections.abc import Collection

from mlefit._trace.graph import MINUS_ONE, ONE, ZERO, Node, ancestry, apply

_STEPS = {"lt", "le", "gt", "ge", "max", "min"}
_KINKS = {"abs", "sign"}
_ENDS = {"log": ZERO, "sqrt": ZERO, "rsqrt": ZERO, "pow": ZERO, "lgamma": ZERO, "log1p": MINUS_ONE}
_LINEAR = {"add", "sub", "neg", "where", "convert", "mul", "div"}
_INVERSES = {"neg": "neg", "log": "exp", "exp": "log", "log1p": "expm1", "expm1": "log1p"}
_MOST = 12  # of each kind


def landmarks(density: Node, place: Node, inner: Collection[Node]) -> tuple[list[Node], list[Node]]:
    """The values of `place` at which the density or its slope may jump, and other notable ones.

    `inner` holds the nodes that depend on it.
    """

    def solve(node: Node, target: Node, both_ways: bool) -> list[Node]:
        """Where a node has a value, if it is a chain of functions that can be undone."""
        while node is not place:
            moving = [k for k, operand in enumerate(node.operands) if operand in inner]
            if both_ways and (node.op == "abs" or _is_square(node)):
                root = target if node.op == "abs" else apply("sqrt", target)
                sides = root, apply("neg", root)
                return [x for side in sides for x in solve(node.operands[0], side, False)]
            if node.op == "where":  # with a harmless stand-in outside the support
                moving = [k for k in moving if k]
            if len(moving) != 1 or (undone := _undone(node, moving[0], target)) is None:
                return []
            node, target = node.operands[moving[0]], undone
        return [target]

    edges, centres = [], []
    for node in ancestry([density], lambda node: node.operands if node in inner else ()):
        moving = [x for x in node.operands if x in inner and x.kind == "f"]
        others = [x for x in node.operands if x not in inner]
        if not moving:
            continue
        if node.op in _KINKS or (node.op in _STEPS and others):
            edges += solve(moving[0], others[0] if others else ZERO, True)
        elif node.op in _ENDS and node.operands[0] in inner:
            centres += solve(moving[0], _ENDS[node.op], True)
        elif node.op not in _LINEAR or (node.op in ("mul", "div") and len(moving) > 1):
            centres += [x for operand in moving for x in solve(operand, ZERO, False)]
    edges = list(dict.fromkeys(edges))[:_MOST]
    return edges, [x for x in dict.fromkeys(centres) if x not in (*edges, ZERO)][:_MOST]


def _is_square(node: Node) -> bool:
    return node.op == "mul" and node.operands[0] is node.operands[1]


def _undone(node: Node, position: int, target: Node) -> Node | None:
    """The value of one operand that gives a node its target."""
    op, other = node.op, node.operands[position - 1]
    if op in _INVERSES:
        return apply(_INVERSES[op], target)
    if op == "where":
        return target
    if op == "sqrt":
        return apply("mul", target, target)
    if op == "add":
        return apply("sub", target, other)
    if op == "sub":
        return apply("sub", other, target) if position else apply("add", target, other)
    if op == "div" and position:
        return None if target is ZERO else apply("div", other, target)
    if op in ("mul", "div"):
        return ZERO if target is ZERO else apply("div" if op == "mul" else "mul", target, other)
    if op == "pow" and not position:
        return ZERO if target is ZERO else apply("pow", target, apply("div", ONE, other))
    return None
