"""Forward-mode derivatives of a graph, from JAX's own rule for each operation.

Asking JAX once for each operation, and not once for each density, takes the time out of a first
fit. A derivative that is zero by the graph's form is `ZERO`, and costs nothing.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import Any

import jax

from mlefit._trace.graph import (
    FREE,
    ONE,
    TANGENT,
    ZERO,
    Node,
    Unsupported,
    ancestry,
    apply,
    constant,
)
from mlefit._trace.jaxprs import NO_DERIVATIVE, Equation, Jaxpr, is_literal, library_name
from mlefit._trace.operations import OPERATIONS, dtype_of
from mlefit._trace.terms import NOTHING, UNIT, Term

Slopes = dict[int, Node]  # by direction, without the zeros

_NONE: dict[int, Term] = {}
_MOST_SLOPES = 25_000
STEPS = {"floor", "ceil", "sign", "round_away", "round_even", "stop", "root"}
_UNCHANGED = {"copy", "copy_p", "real", "optimization_barrier", "stage"}


def _hypot(x: Node, y: Node) -> list[Node]:
    length = apply("sqrt", apply("add", apply("mul", x, x), apply("mul", y, y)))
    return [length, apply("div", x, length), apply("div", y, length)]


# From JAX 0.12 some derivatives call these, which go to great lengths for their last digit.
_PLAIN_FORMS: dict[str, Callable[..., list[Node]]] = {
    "exp_neg_sq": lambda x: [apply("exp", apply("neg", apply("mul", x, x)))],
    "erf_inv_jvp_scale": lambda _, y: [
        apply("mul", constant(math.sqrt(math.pi) / 2), apply("exp", apply("mul", y, y)))
    ],
    "hypot": _hypot,
}


def scalar_rule(equation: Equation) -> Any:
    """A function from nodes to a node that does what an elementwise primitive does, or None."""
    name, params = equation.primitive.name, equation.params
    result = equation.outvars[0].aval.dtype
    if name in _UNCHANGED and len(equation.invars) == 1:
        return lambda x: x
    if name in _COMPOSED:
        return _COMPOSED[name]
    detail, given = None, equation.invars[0].aval.dtype if equation.invars else result
    if name == "convert_element_type":
        name, detail = "convert", result.kind
    elif name in ("integer_pow", "square"):
        name, detail = "integer_pow", params.get("y", 2)
    elif name == "round":
        name = "round_even" if params["rounding_method"] else "round_away"
    elif name == "div" and result.kind == "i":
        name = "quotient"
    elif name == "bitcast_convert_type" and {result.name, given.name} == {"int64", "float64"}:
        name = "bits" if result.kind == "i" else "from_bits"
    elif name.startswith("shift_") and result.name != "int64":  # a graph's integers do not wrap
        return None
    elif name == "stop_gradient":
        return lambda x: apply("stop", x) if x.kind == "f" else x
    name = "add" if name == "add_any" else name
    return (lambda *nodes: apply(name, *nodes, detail=detail)) if name in OPERATIONS else None


def _select(which: Node, *cases: Node) -> Node:
    if which.kind == "b":
        return apply("where", which, cases[-1], cases[0])
    chosen = cases[0]
    for index, case in enumerate(cases[1:], 1):
        chosen = apply("where", apply("ge", which, constant(index)), case, chosen)
    return chosen


def _polynomial(x: Node, *coefficients: Node) -> Node:
    if all(node.op == "constant" for node in coefficients):
        return apply("horner", x, detail=tuple(float(node.detail) for node in coefficients))
    return reduce(lambda total, term: _multiply_add(total, x, term), coefficients[::-1])


def _multiply_add(a: Node, b: Node, c: Node) -> Node:
    return apply("add", apply("mul", a, b), c)


def _sinpi(x: Node) -> Node:
    whole = apply("round_even", x)
    sine = apply("sin", apply("mul", constant(math.pi), apply("sub", x, whole)))
    even = apply("eq", apply("rem", whole, constant(2.0)), ZERO)
    return apply("where", even, sine, apply("neg", sine))


_COMPOSED: dict[str, Callable[..., Node]] = {
    "select_n": _select,
    "clamp": lambda low, x, high: apply("min", apply("max", x, low), high),
    "pow": lambda x, power: apply("pow", x, apply("convert", power, detail=x.kind)),
    "polynomial": _polynomial,
    "sinpi": _sinpi,
    "fmuladd": _multiply_add,
    "log2": lambda x: apply("div", apply("log", x), constant(math.log(2))),
    "one_minus_square": lambda x: apply("mul", apply("add", ONE, x), apply("sub", ONE, x)),
}


@cache
def _traced_partial(op: str, detail: Any, kinds: tuple[str, ...], position: int) -> Jaxpr | str:
    """JAX's derivative of an operation in one operand, or its reason for having none."""

    def slope(*operands: Any) -> Any:
        def along(x: Any) -> Any:
            moved = (*operands[:position], x, *operands[position + 1 :])
            return OPERATIONS[op].jax(*moved, *[detail] * (detail is not None))

        return jax.jvp(along, (operands[position],), (1.0,))[1]

    try:
        return jax.make_jaxpr(slope)(*(jax.ShapeDtypeStruct((), dtype_of(k)) for k in kinds))
    except NO_DERIVATIVE as error:
        return str(error)


def _partial(node: Node, position: int) -> Node:
    if node.op in ("integral", "mean"):
        return node.detail.partial(node, position)
    if node.op == "horner":
        slopes = tuple(power * c for power, c in enumerate(node.detail))[1:]
        return apply("horner", node.operands[0], detail=slopes)
    kinds = tuple(operand.kind for operand in node.operands)
    traced = _traced_partial(node.op, node.detail, kinds, position)
    if isinstance(traced, str):
        raise Unsupported(traced)
    return _replay(traced, node.operands)[0]


def _replay(traced: Jaxpr, operands: Sequence[Node]) -> list[Node]:
    """A trace of scalars as nodes."""
    found = dict(zip(traced.jaxpr.invars, operands))

    def read(variable: Any) -> Node:
        return constant(variable.val) if is_literal(variable) else found[variable]

    for equation in traced.eqns:
        inputs = [read(variable) for variable in equation.invars]
        if equation.primitive.name == "jit":
            results = _replay(equation.params["jaxpr"], inputs)
        elif equation.primitive.name == "custom_jvp_call" and (
            plain := _PLAIN_FORMS.get(library_name(equation.params["call_jaxpr"]).strip("_"))
        ):
            results = plain(*inputs)
        elif (rule := scalar_rule(equation)) is not None:
            results = [rule(*inputs)]
        else:
            raise Unsupported(equation.primitive.name)
        found.update(zip(equation.outvars, results))
    return [read(variable) for variable in traced.jaxpr.outvars]


def _sources(node: Node) -> Sequence[Node]:
    """The operands whose derivatives make up a node's own."""
    if node.kind != "f" or node.op in STEPS or not node.reads & (FREE | TANGENT):
        return ()
    if node.op == "mean":
        return node.operands[0].operands
    return node.operands[1::2] if node.op == "rule" else node.operands


class Differentiator:
    """Finds each node's partials once, and gives up on a graph that grows too large to pay."""

    def __init__(self) -> None:
        self._partials: dict[tuple[Node, int], Node] = {}
        self._spent = 0

    def along(self, roots: Sequence[Node], tangents: dict[Node, Node]) -> list[Node]:
        """The roots' derivatives when some leaves move at the given rates."""
        found = self._forward(
            roots, {leaf: {0: UNIT.times(rate)} for leaf, rate in tangents.items()}
        )
        return [slopes.get(0, ZERO) for slopes in found]

    def jacobian(
        self, roots: Sequence[Node], leaves: Sequence[Node], triangle: bool = False
    ) -> list[Slopes]:
        """Each root's derivatives. In a `triangle`, root k has only those in leaves up to k."""
        return self._forward(roots, {leaf: {k: UNIT} for k, leaf in enumerate(leaves)}, triangle)

    def _forward(
        self, roots: Sequence[Node], seeds: dict[Node, dict[int, Term]], triangle: bool = False
    ) -> list[Slopes]:
        order = ancestry(roots, _sources)
        last = dict.fromkeys(order, -1)  # direction that some root needs of each node
        for k, root in enumerate(roots):
            last[root] = k if triangle else len(seeds)
        for node in reversed(order):
            for operand in _sources(node):
                last[operand] = max(last[operand], last[node])
        found = dict(seeds)
        for node in order:
            inputs = [found.get(operand, _NONE) for operand in _sources(node)]
            if not any(inputs):
                continue
            directions = sorted(k for k in set().union(*inputs) if k <= last[node])
            self._spent += len(directions)
            if self._spent > _MOST_SLOPES:
                raise Unsupported("many derivatives")
            slopes = (
                (k, self._chain(node, [s.get(k, NOTHING) for s in inputs])) for k in directions
            )
            found[node] = {k: slope for k, slope in slopes if slope.number}
        return [
            {k: term.node() for k, term in found.get(root, _NONE).items() if k <= i or not triangle}
            for i, root in enumerate(roots)
        ]

    def _chain(self, node: Node, slopes: list[Term]) -> Term:
        op, operands, first = node.op, node.operands, slopes[0]
        if op in ("add", "plus", "sub"):
            return first.plus(slopes[1].negated() if op == "sub" else slopes[1])
        if op == "neg":
            return first.negated()
        if op == "mul":
            return first.times(operands[1]).plus(slopes[1].times(operands[0]))
        if op == "div":  # JAX squares the divisor, which overflows long before the result does
            return first.over(operands[1]).plus(slopes[1].over(operands[1]).times(node).negated())
        if op == "node_sum":
            return first.summed_over_nodes()
        if op == "where":
            return _chosen(operands[0], *slopes[1:])
        if op == "rule":  # the value, and then each argument followed by its partial
            parts = (slope.times(partial) for slope, partial in zip(slopes, operands[2::2]))
        else:
            parts = (
                self._through(node, k, slope) for k, slope in enumerate(slopes) if slope.number
            )
        return reduce(Term.plus, parts, NOTHING)

    def _through(self, node: Node, position: int, slope: Term) -> Term:
        """One operand's share in a node's derivative."""
        if node.op == "pow" and position == 0 and slope.cancels(node.operands[0]):
            return slope.over(node.operands[0]).times(node.operands[1]).times(node)  # one power
        if (node, position) not in self._partials:
            self._partials[node, position] = _partial(node, position)
        return slope.times_factors(self._partials[node, position], (node, *node.operands))


def _chosen(test: Node, yes: Term, no: Term) -> Term:
    if yes == no:
        return yes
    return UNIT.times(apply("where", test, yes.node(), no.node()))
