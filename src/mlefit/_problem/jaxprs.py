"""Reading and rewriting traced programs."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core, source_info_util

Jaxpr = Any  # closed or open: JAX has one class for both from 0.11 on
Equation = Any
Marks = frozenset[str]
Rule = Callable[[Equation, list[Marks], Jaxpr], Equation]


def _inner(jaxpr: Jaxpr) -> Jaxpr:
    return getattr(jaxpr, "jaxpr", jaxpr)


def called_by(equation: Equation) -> Iterator[Jaxpr]:
    """The programs that an operation runs."""
    for value in equation.params.values():
        for item in value if isinstance(value, tuple) else (value,):
            if hasattr(item, "eqns"):
                yield item


def nested(jaxpr: Jaxpr) -> Iterator[Jaxpr]:
    """A program and all those that it calls."""
    yield jaxpr
    for equation in jaxpr.eqns:
        for program in called_by(equation):
            yield from nested(program)


def equations(jaxpr: Jaxpr) -> Iterator[Equation]:
    """Every operation, at any depth."""
    return (equation for program in nested(jaxpr) for equation in program.eqns)


def constants(jaxpr: Jaxpr) -> Iterator[Any]:
    """Every captured array, at any depth."""
    for program in nested(jaxpr):
        yield from getattr(program, "consts", ())
        for equation in program.eqns:
            yield from (
                v.val for v in equation.invars if isinstance(v, core.Literal) and np.ndim(v.val)
            )


def is_key(array: Any) -> bool:
    """Whether an array holds JAX random keys, which NumPy cannot."""
    return isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def flow(jaxpr: Jaxpr, inputs: Sequence[Marks]) -> Callable[[Any], Marks]:
    """A look-up from each variable to the marks of the inputs that it may depend on."""
    marks = dict(zip(_inner(jaxpr).invars, inputs))

    def marks_of(variable: Any) -> Marks:
        return Marks() if isinstance(variable, core.Literal) else marks.get(variable, Marks())

    for equation in jaxpr.eqns:
        joined = Marks().union(*map(marks_of, equation.invars))
        marks.update((variable, joined) for variable in equation.outvars)
    return marks_of


def rewrite(jaxpr: Jaxpr, rule: Rule, inputs: Sequence[Marks] = ()) -> Jaxpr:
    """A copy, sharing no array with the original, in which `rule` has seen every operation."""
    marks_of = flow(jaxpr, inputs)

    def descend(value: Any, equation: Equation) -> Any:
        if type(value) is tuple:
            return tuple(descend(item, equation) for item in value)
        if not hasattr(value, "eqns"):
            return value
        marks, count = [marks_of(v) for v in equation.invars], len(_inner(value).invars)
        if equation.primitive.name in ("scan", "while") or count > len(marks):
            marks = [Marks().union(*marks)] * count
        return rewrite(value, rule, marks[len(marks) - count :])

    rewritten = []
    for equation in jaxpr.eqns:
        params = {name: descend(value, equation) for name, value in equation.params.items()}
        marks = [marks_of(variable) for variable in equation.invars]
        rewritten.append(rule(equation.replace(params=params), marks, jaxpr))
    copy = _inner(jaxpr).replace(eqns=rewritten)
    if not hasattr(jaxpr, "consts"):
        return copy
    return core.ClosedJaxpr(copy, [c if is_key(c) else np.array(c) for c in jaxpr.consts])


def calling(function: Callable[..., Any], equation: Equation) -> Equation:
    """An operation with the same inputs and outputs that calls `function` instead."""
    shapes = [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in equation.invars]
    (call,) = jax.make_jaxpr(jax.jit(lambda *operands: function(*operands)))(*shapes).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def describe(equation: Equation) -> str:
    """An operation and the user's line that made it, for a message."""
    name = equation.params.get("name") or equation.primitive.name
    return f"`{name}` at {source_info_util.summarize(equation.source_info)}"
