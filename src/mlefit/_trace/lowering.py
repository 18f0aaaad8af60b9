"""Turn a JAX trace into a graph of scalar operations, as far as that can be done.

A value that a graph cannot hold is None, and so is whatever depends on it. The rest of the trace
is still read, so that a constant index out of range is found in any function.
"""

import weakref
from collections.abc import Hashable, Sequence
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np
from jax.extend import core

from mlefit._base import Array
from mlefit._trace import arrays, jaxprs, roots
from mlefit._trace.arrays import OutOfRange, as_nodes, each, holding, is_known
from mlefit._trace.derivatives import Differentiator, scalar_rule
from mlefit._trace.draws import LAWS, Draws
from mlefit._trace.graph import (
    FREE,
    QUADRATURE,
    TANGENT,
    Node,
    Unsupported,
    apply,
    leaf,
    make,
    substitute,
)
from mlefit._trace.integrals import integral
from mlefit._trace.jaxprs import NO_DERIVATIVE, Equation, Jaxpr
from mlefit._trace.operations import OPERATIONS, WHOLE_FUNCTIONS, dtype_of

Value = Array | None

_ORDER = 2  # of the derivatives that a graph must be able to give, unless told otherwise
_MOST_NODES = 30_000
_LONGEST_LOOP = 32
_WORTH_REMEMBERING = 8  # operations in a call
_REDUCTIONS = {"sum": "add", "prod": "mul", "max": "max", "min": "min", "and": "and", "or": "or"}
_CUMULATIVE = {"cumsum": "add", "cumprod": "mul", "cummax": "max", "cummin": "min"}
_SCATTERS = {"scatter": None, "scatter-add": "add", "scatter_add": "add", "scatter-sub": "sub"}
_INLINED = {"jit", "closed_call", "core_call", "checkpoint", "remat2"}
_MODES = jax.lax.GatherScatterMode

_library_rules: dict[Hashable, Jaxpr] = {}
_user_rules: weakref.WeakKeyDictionary[Any, dict[Hashable, Jaxpr]] = weakref.WeakKeyDictionary()


def lower(
    traced: Jaxpr,
    inputs: Sequence[Value],
    linear: bool = False,
    values_only: bool = False,
    order: int = _ORDER,
) -> list[Value]:
    """The results as arrays of nodes. With `linear`, linear predictors are kept whole.

    A graph for `values_only` is quicker to make and to run, and must not be differentiated.

    Raises:
        OutOfRange: naming the user's line, if a constant index lies outside its array.
    """
    results = _Lowering(linear, values_only).run(traced, inputs, _ORDER - order)
    return [None if result is None else as_nodes(result) for result in results]


def _known(value: Any) -> Value:
    if jaxprs.is_key(value) or np.asarray(value).dtype.kind not in "fib":
        return None
    value = np.asarray(value)
    return value.astype(dtype_of(value.dtype.kind), copy=False)


def _numbers(array: Array) -> Array:
    """The array as numbers, if all its nodes are constants."""
    if is_known(array) or not array.size or any(node.op != "constant" for node in array.flat):
        return array
    return np.array([node.detail for node in array.flat]).reshape(array.shape)


class _Lowering:
    def __init__(self, linear: bool, values_only: bool = False) -> None:
        self.values_only = values_only
        self.linear, self.spent, self.draws = linear, 0, Draws()
        self.calls: dict[Hashable, tuple[Jaxpr, list[Value]]] = {}

    def run(self, traced: Jaxpr, inputs: Sequence[Value], depth: int) -> list[Value]:
        """`depth` counts the derivative rules that this trace lies within."""
        program = jaxprs.inner(traced)
        found: dict[Any, Value] = dict(zip(program.invars, inputs))
        found.update(zip(program.constvars, map(_known, getattr(traced, "consts", ()))))

        def read(variable: Any) -> Value:
            return _known(variable.val) if jaxprs.is_literal(variable) else found.get(variable)

        caller = jaxprs.library_name(traced)
        for equation in program.eqns:
            operands = [read(variable) for variable in equation.invars]
            try:
                drawn = self.draws.primitive(equation, operands, caller)
                results = drawn or self._equation(equation, operands, depth)
            except Unsupported:
                continue
            except OutOfRange as error:
                place = "" if len(error.args) > 1 else jaxprs.source(equation)
                raise OutOfRange(*error.args, *[place] * bool(place)) from None
            found.update(zip(equation.outvars, results))
        return [read(variable) for variable in program.outvars]

    def _equation(self, equation: Equation, operands: list[Value], depth: int) -> Sequence[Value]:
        name = equation.primitive.name
        if name in _INLINED:
            return self._call(
                equation.params.get("jaxpr") or equation.params["call_jaxpr"], operands, depth
            )
        if name == "custom_jvp_call":
            return self._custom(equation, operands, depth)
        if name == "cond":
            return self._branches(equation.params["branches"], operands, depth)
        if name == "platform_index":  # every branch computes the same, and the last is the plainest
            return [np.array(len(equation.params["platforms"]) - 1)]
        self._check_indexes(equation, operands)
        held = all(getattr(v.aval.dtype, "kind", "") in ("f", "i", "b") for v in equation.outvars)
        if not held or any(operand is None for operand in operands):
            return self._only_check(equation, depth)
        try:
            if name == "scan":
                return self._unrolled(equation, operands, depth)  # type: ignore[arg-type]
            return self._primitive(equation, operands)  # type: ignore[arg-type]
        except Unsupported:
            return self._only_check(equation, depth)

    def _only_check(self, equation: Equation, depth: int) -> list[Value]:
        for body in jaxprs.called_by(equation):
            self.run(body, [], depth)
        return []

    def _unrolled(self, equation: Equation, operands: list[Array], depth: int) -> list[Array]:
        """A short loop, step by step. What is scanned or stacked has an axis more outside it."""
        body, length = equation.params["jaxpr"], equation.params["length"]
        if not 0 < length <= _LONGEST_LOOP:
            raise Unsupported("a long loop")
        whole = sum(a.ndim == inside.ndim for a, inside in zip(operands, body.in_avals))
        carried = sum(v.aval.ndim == a.ndim for v, a in zip(equation.outvars, body.out_avals))
        fixed, carry = operands[: whole - carried], operands[whole - carried : whole]
        steps: dict[int, list[Array]] = {}
        for k in range(length)[:: -1 if equation.params["reverse"] else 1]:
            given = [*fixed, *carry, *(scanned[k, ...] for scanned in operands[whole:])]
            try:
                results: Any = self.run(body, given, depth)
            except OutOfRange:  # as for a neighbour that the last step reads and does not use
                raise Unsupported("an index out of range") from None
            if any(result is None for result in results):
                raise Unsupported("a loop")
            carry, steps[k] = results[:carried], list(map(as_nodes, results[carried:]))
        return [*carry, *map(np.stack, zip(*(steps[k] for k in range(length))))]

    def _call(self, traced: Jaxpr, operands: list[Value], depth: int) -> list[Value]:
        name = jaxprs.library_name(traced)
        if name == "gate":  # which serves reverse mode alone
            return operands[1:]
        if name == jaxprs.READY_RULE and all(a is not None and not a.shape for a in operands):
            return _from_template(traced, [as_nodes(a).item() for a in operands], depth)  # type: ignore[arg-type]
        if name == "sampler_key":
            return operands
        known: Any = all(operand is not None for operand in operands) and operands
        if name in LAWS and known:
            (result,) = traced.out_avals
            drawn = self.draws.of_law(LAWS[name], known[0], known[1:], result.shape)
            return [each(lambda x: apply("convert", x, detail=result.dtype.kind), drawn)]
        if name == "_gamma_tail" and self.values_only and known and _is_plain(traced, known):
            (exact,) = self.run(traced, operands, depth)
            return [] if exact is None else [each(_quick_gamma_tail, *known, exact)]
        # A derivative of the function has its name too, but other results.
        if name == "rising_root" and [a.dtype.kind for a in traced.out_avals] == [*"ffb"] and known:
            return self._root(traced, known, depth)
        if name == "integral_of" and [a.dtype.kind for a in traced.out_avals] == [*"ffb"] and known:
            return self._integral(traced, known, depth)
        if name == "quadrature_nodes" and operands[0] is not None:
            values = tuple(operands[0].ravel().tolist())
            nodes = make("nodes", (), values, "f", QUADRATURE)
            return [np.full(operands[0].shape, nodes)]
        if len(traced.eqns) < _WORTH_REMEMBERING or any(operand is None for operand in operands):
            return self.run(traced, operands, depth)
        key = id(traced), depth, *(tuple(operand.flat) for operand in operands)  # type: ignore[union-attr]
        if key not in self.calls:
            self.calls[key] = traced, self.run(traced, operands, depth)
        return self.calls[key][1]

    def _root(self, traced: Jaxpr, operands: list[Array], depth: int) -> list[Value]:
        """See `special._inversion`."""
        *captured, _, low, high = operands
        place = holding([roots.unknown()], ())
        given = _before_the_loop(traced), [*captured, place, low, high], depth
        plain, discrete = _Lowering(self.linear, values_only=True).run(*given)
        if plain is None or discrete is None or {low.shape, high.shape} - {(), plain.shape}:
            return []
        found = each(partial(roots.root, discrete=bool(discrete)), plain, place, low, high)
        if discrete or self.values_only:
            return [found]
        gap = self.run(*given)[0]
        return [] if gap is None else [each(roots.differentiable, found, gap, place)]

    def _integral(self, traced: Jaxpr, operands: list[Array], depth: int) -> list[Value]:
        """See `special._integration`."""
        *captured, _, low, high, check, hints = operands
        place, shape = holding([roots.unknown()], ()), traced.out_avals[0].shape
        given = [*captured, place, low, high, check, hints]
        density, discrete = self.run(_before_the_loop(traced), given, depth)
        if density is None or {x.shape for x in (density, low, high, check)} - {(), shape}:
            return []
        found = each(partial(integral, discrete=bool(discrete)), density, place, low, high, check)
        return [np.broadcast_to(found, shape)]

    def _branches(self, branches: Sequence[Jaxpr], operands: list[Value], depth: int) -> Any:
        which, *rest = operands
        if which is not None and is_known(which):
            return self.run(branches[int(which.clip(0, len(branches) - 1))], rest, depth)
        outcomes = [self.run(branch, rest, depth) for branch in branches]
        if which is None or any(result is None for outcome in outcomes for result in outcome):
            return []
        starts = [as_nodes(which).item()]
        return [
            arrays.window(np.stack([as_nodes(case) for case in cases]), starts, [1], False)[0, ...]
            for cases in zip(*outcomes)
        ]

    def _check_indexes(self, equation: Equation, operands: list[Value]) -> None:
        name, params = equation.primitive.name, equation.params
        shape = equation.invars[0].aval.shape if equation.invars else ()
        if name in ("dynamic_slice", "dynamic_update_slice"):
            reading = name == "dynamic_slice"
            sizes = params["slice_sizes"] if reading else equation.invars[1].aval.shape
            for start, length, size in zip(operands[1 if reading else 2 :], shape, sizes):
                if start is not None and is_known(start := _numbers(start)):
                    arrays.check_starts(start[None], [length], [size])
            return
        if name == "gather" and params["mode"] == _MODES.PROMISE_IN_BOUNDS:
            axes, sizes = params["dimension_numbers"].start_index_map, params["slice_sizes"]
        elif name.startswith("scatter") and not jaxprs.is_within_jax(equation):
            numbers, updates = params["dimension_numbers"], equation.invars[2].aval.shape
            axes = numbers.scatter_dims_to_operand_dims
            sizes = arrays.scattered_sizes(numbers, len(shape), updates)
        else:
            return
        if operands[1] is not None and is_known(starts := _numbers(operands[1])):
            arrays.check_starts(starts, [shape[k] for k in axes], [sizes[k] for k in axes])

    def _primitive(self, equation: Equation, operands: list[Array]) -> list[Array]:
        name, params, shape = (
            equation.primitive.name,
            equation.params,
            equation.outvars[0].aval.shape,
        )
        if (moved := arrays.move(name, operands, params)) is not None:
            return moved
        if self.spent > _MOST_NODES:
            raise Unsupported("a large function")
        if (rule := scalar_rule(equation)) is not None:
            return [self._elementwise(name, rule, operands, equation)]
        self.spent += int(np.prod(shape))
        first = operands[0] if operands else np.zeros(0)
        if name == "dot_general":
            convert = partial(apply, "convert", detail=equation.outvars[0].aval.dtype.kind)
            kinds = {variable.aval.dtype.kind for variable in (*equation.invars, *equation.outvars)}
            a, b = (each(convert, side) if len(kinds) > 1 else side for side in operands)
            return [arrays.dot(a, b, params["dimension_numbers"], self.linear)]
        if name.startswith("reduce_") and (op := _REDUCTIONS.get(name.removeprefix("reduce_"))):
            if first.size > arrays.MOST_ENTRIES:
                raise Unsupported("a long reduction")
            return [arrays.reduction(op, first, params["axes"], self.linear)]
        if name in ("argmax", "argmin") and first.size <= arrays.MOST_ENTRIES:
            return [arrays.position("gt" if name == "argmax" else "lt", first, *params["axes"])]
        if name in _CUMULATIVE and first.size:
            return [arrays.cumulative(_CUMULATIVE[name], first, params["axis"], params["reverse"])]
        if name == "dynamic_slice":
            starts = [as_nodes(start).item() for start in operands[1:]]
            return [arrays.window(first, starts, params["slice_sizes"], self.linear)]
        if name == "gather":
            return [arrays.gather(first, _numbers(operands[1]), params, shape, self.linear)]
        if name in _SCATTERS and is_known(indexes := _numbers(operands[1])):
            return [arrays.scatter(_SCATTERS[name], first, indexes, operands[2], params)]
        if name == "cholesky":
            return [arrays.cholesky(first)]
        if name == "triangular_solve":
            return [arrays.triangular_solve(first, operands[1], params)]
        raise Unsupported(name)

    def _elementwise(
        self, name: str, rule: Any, operands: list[Array], equation: Equation
    ) -> Array:
        kind = equation.outvars[0].aval.dtype.kind
        if name == "convert_element_type" and equation.invars[0].aval.dtype.kind == kind:
            return operands[0]
        if all(map(is_known, operands)):
            # Long arrays of indexes and masks are worked out whole.
            if name == "select_n" and len(operands) == 3:
                return np.where(operands[0], operands[2], operands[1])
            if (
                name in OPERATIONS
                and isinstance(OPERATIONS[name].numpy, np.ufunc)
                and name != "div"
            ):
                return np.asarray(OPERATIONS[name].numpy(*operands))
        result = each(rule, *operands)
        self.spent += result.size
        return result

    def _custom(self, equation: Equation, operands: list[Value], depth: int) -> list[Value]:
        """A function with a derivative rule of its own."""
        traced = equation.params["call_jaxpr"]
        name = jaxprs.library_name(traced)
        if name == "polynomial" and operands[0] is not None:
            coefficients = _coefficients(traced)
            return [each(lambda x: apply("horner", x, detail=coefficients), operands[0])]
        if name.lstrip("_") in WHOLE_FUNCTIONS and operands[-1] is not None:
            results: list[Value] = [each(partial(apply, name.lstrip("_")), operands[-1])]
        else:
            results = self.run(traced, operands, depth)
        moving = [
            position
            for position, operand in enumerate(operands)
            if operand is not None
            and not is_known(operand)
            and any(node.kind == "f" and node.reads & FREE for node in operand.flat)
        ]
        # A graph is differentiated forward in any case.
        if self.values_only or not moving or depth >= _ORDER or name == "forward_mode":
            return results
        if any(value is None for value in (*operands, *results)):
            return []
        arguments = [node for position in moving for node in operands[position].flat]  # type: ignore[union-attr]
        rates = [leaf(("rate", depth, k), TANGENT) for k in range(len(arguments))]
        remaining = iter(rates)
        tangents = [holding(remaining, operands[position].shape) for position in moving]  # type: ignore[union-attr]
        slopes = _Lowering(False).run(_rule(equation, moving), [*operands, *tangents], depth + 1)
        if any(slope is None for slope in slopes):
            return []
        flat = [node for slope in slopes for node in as_nodes(slope).flat]  # type: ignore[arg-type]
        partials = iter(Differentiator().jacobian(flat, rates))

        def with_rule(value: Node) -> Node:
            pairs = [(arguments[k], partial) for k, partial in next(partials).items()]
            return apply("rule", value, *(node for pair in pairs for node in pair))

        return [holding(map(with_rule, as_nodes(r).flat), r.shape) for r in results]  # type: ignore[arg-type, union-attr]


def _before_the_loop(traced: Jaxpr) -> Jaxpr:
    """A search or an integral up to its function's first call, with all but its own result."""
    program = jaxprs.inner(traced)
    end = 1 + next(k for k, e in enumerate(program.eqns) if program.outvars[1] in e.outvars)
    start = program.replace(eqns=program.eqns[:end], outvars=program.outvars[1:])
    return core.ClosedJaxpr(start, traced.consts)


def _is_plain(traced: Jaxpr, operands: list[Array]) -> bool:
    """Whether a call is still of a function with a rule, and is elementwise even under vmap."""
    whole = {equation.primitive.name for equation in traced.eqns} == {"custom_jvp_call"}
    shapes = {operand.shape for operand in operands} - {(), traced.out_avals[0].shape}
    return whole and len(traced.out_avals) == 1 and not shapes


def _quick_gamma_tail(a: Node, x: Node, by_quadrature: Node) -> Node:
    quick = apply("gamma_tail", a, x)
    return apply("where", apply("is_finite", quick), quick, by_quadrature)


@lru_cache(maxsize=256)
def _template(traced: Jaxpr, inputs: tuple[Node, ...], depth: int) -> list[Value]:
    return _Lowering(False).run(traced, [holding([node], ()) for node in inputs], depth)


def _from_template(traced: Jaxpr, operands: list[Node], depth: int) -> list[Value]:
    """Lower a function of numbers once, whatever expressions it is then called on."""
    inputs = tuple(
        leaf(("operand", k), node.reads, node.kind) if node.reads else node
        for k, node in enumerate(operands)
    )
    given = dict(zip(inputs, operands))
    return [
        None
        if result is None
        else holding(substitute(list(as_nodes(result).flat), given), result.shape)
        for result in _template(traced, inputs, depth)
    ]


def _coefficients(polynomial: Jaxpr) -> tuple[float, ...]:
    """From the trace of Horner's rule, in which they are the terms added."""
    sums = [equation for equation in polynomial.eqns if equation.primitive.name == "add"]
    return tuple(float(equation.invars[1].val) for equation in reversed(sums))


def _rule(equation: Equation, moving: list[int]) -> Jaxpr:
    """The trace of a custom rule: from the operands and the moving ones' tangents, to slopes."""
    traced = equation.params["call_jaxpr"]
    program = jaxprs.inner(traced)
    shapes = [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in equation.invars]
    key = (program.debug_info.func_src_info, len(program.eqns), tuple(moving), *shapes)
    known = _library_rules if jaxprs.library_name(traced) else _user_rules.setdefault(traced, {})
    if key in known:
        return known[key]
    alone = program.replace(
        eqns=[equation.replace(invars=program.invars)], outvars=equation.outvars
    )
    call = core.jaxpr_as_fun(core.ClosedJaxpr(alone, traced.consts))

    def slopes(*arguments: Any) -> Any:
        operands, tangents = arguments[: len(shapes)], arguments[len(shapes) :]

        def along(*moved: Any) -> Any:
            return call(*(dict(enumerate(operands)) | dict(zip(moving, moved))).values())

        return jax.jvp(along, tuple(operands[k] for k in moving), tangents)[1]

    try:
        known[key] = jax.make_jaxpr(slopes)(*shapes, *(shapes[k] for k in moving))
    except NO_DERIVATIVE as error:
        raise Unsupported(str(error)) from error
    return known[key]
