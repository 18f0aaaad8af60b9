"""Reading and rewriting traced programs."""

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend import core, source_info_util

Jaxpr = Any  # closed or open: JAX has one class for both from 0.11 on
Equation = Any
Marks = frozenset[str]
Rule = Callable[[Equation, list[Marks], Jaxpr], Equation]

NO_DERIVATIVE = NotImplementedError, TypeError, ValueError  # how JAX says that it has none
READY_RULE = "ready_rule"  # the name of a ready distribution's function, called by a block
_LIBRARIES = str(Path(jax.__file__).parent), str(Path(__file__).parents[1])


def inner(jaxpr: Jaxpr) -> Jaxpr:
    """A program without its constants."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def is_literal(variable: Any) -> bool:
    return isinstance(variable, core.Literal)


def library_name(jaxpr: Jaxpr) -> str:
    """The name of the function that was traced, if it is JAX's or this package's."""
    name, _, place = inner(jaxpr).debug_info.func_src_info.partition(" at ")
    return name if place.startswith(_LIBRARIES) else ""


def is_ours(jaxpr: Jaxpr) -> bool:
    """Whether the function that was traced is this package's."""
    return inner(jaxpr).debug_info.func_src_info.partition(" at ")[2].startswith(_LIBRARIES[1])


def called_by(equation: Equation) -> Iterator[Jaxpr]:
    """The programs that an operation runs."""
    for value in equation.params.values():
        for item in value if isinstance(value, tuple) else (value,):
            if hasattr(item, "eqns"):
                yield item


def nested(jaxpr: Jaxpr, ready: bool = False) -> Iterator[Jaxpr]:
    """A program and all those that it calls. By default, not the ready rules among them."""
    yield jaxpr
    for equation in jaxpr.eqns:
        for program in called_by(equation):
            if ready or library_name(program) != READY_RULE:
                yield from nested(program, ready)


def equations(jaxpr: Jaxpr, ready: bool = False) -> Iterator[Equation]:
    """Every operation of the `nested` programs."""
    return (equation for program in nested(jaxpr, ready) for equation in program.eqns)


def constants(jaxpr: Jaxpr) -> Iterator[Any]:
    """Every captured array, at any depth."""
    for program in nested(jaxpr):
        yield from getattr(program, "consts", ())
        for equation in program.eqns:
            yield from (v.val for v in equation.invars if is_literal(v) and np.ndim(v.val))


def is_key(array: Any) -> bool:
    """Whether an array holds JAX random keys, which NumPy cannot."""
    return isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def flow(jaxpr: Jaxpr, inputs: Sequence[Marks]) -> Callable[[Any], Marks]:
    """A look-up from each variable to the marks of the inputs that it may depend on."""
    marks = dict(zip(inner(jaxpr).invars, inputs))

    def marks_of(variable: Any) -> Marks:
        return Marks() if is_literal(variable) else marks.get(variable, Marks())

    for equation in jaxpr.eqns:
        joined = Marks().union(*map(marks_of, equation.invars))
        marks.update((variable, joined) for variable in equation.outvars)
    return marks_of


def rewrite(jaxpr: Jaxpr, rule: Rule, inputs: Sequence[Marks] = ()) -> Jaxpr:
    """The program after `rule` has seen every operation. It shares no array with the original."""
    marks_of = flow(jaxpr, inputs)

    def descend(value: Any, equation: Equation) -> Any:
        if type(value) is tuple:
            items = tuple(descend(item, equation) for item in value)
            return value if all(map(operator.is_, items, value)) else items
        if not hasattr(value, "eqns") or library_name(value) == "polynomial":
            return value
        marks, count = [marks_of(v) for v in equation.invars], len(inner(value).invars)
        if equation.primitive.name in ("scan", "while") or count > len(marks):
            marks = [Marks().union(*marks)] * count
        again = _rewritten_once if library_name(value) == READY_RULE else rewrite
        return again(value, rule, tuple(marks[len(marks) - count :]))

    rewritten = []
    for equation in jaxpr.eqns:
        if next(called_by(equation), None) is not None:
            params = {name: descend(value, equation) for name, value in equation.params.items()}
            if not all(map(operator.is_, params.values(), equation.params.values())):
                equation = equation.replace(params=params)
        rewritten.append(rule(equation, [marks_of(v) for v in equation.invars], jaxpr))
    consts = getattr(jaxpr, "consts", None)
    if not consts and all(map(operator.is_, rewritten, jaxpr.eqns)):
        return jaxpr
    copy = inner(jaxpr).replace(eqns=rewritten)
    if consts is None:
        return copy
    return core.ClosedJaxpr(copy, [c if is_key(c) else np.array(c) for c in consts])


_rewritten_once = lru_cache(maxsize=256)(rewrite)


def calling(function: Callable[..., Any], equation: Equation, *settings: Any) -> Equation:
    """An operation with the same inputs and outputs that is `function(*settings, *inputs)`."""
    shapes = tuple(jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in equation.invars)
    call = _traced_call(function, settings, shapes)
    return call.replace(
        invars=equation.invars, outvars=equation.outvars, source_info=equation.source_info
    )


@lru_cache(maxsize=256)
def _traced_call(function: Callable[..., Any], settings: Any, shapes: Any) -> Equation:
    return jax.make_jaxpr(jax.jit(lambda *a: function(*settings, *a)))(*shapes).eqns[0]


def source(equation: Equation) -> str:
    """The user's line that made an operation."""
    return source_info_util.summarize(equation.source_info)


def is_within_jax(equation: Equation) -> bool:
    """Whether an update by index is a step of a JAX function, which may drop some on purpose."""
    files = [frame.file_name for frame in equation.source_info.traceback.frames]
    update = next((k for k, name in enumerate(files[:-1]) if name.endswith("array_methods.py")), -1)
    return update >= 0 and files[update + 1].startswith(_LIBRARIES[0])


def describe(equation: Equation) -> str:
    """An operation and the user's line that made it, for a message."""
    return f"`{equation.params.get('name') or equation.primitive.name}` at {source(equation)}"
