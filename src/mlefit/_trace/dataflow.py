"""A trace as arrays that know how they were made, with the calls on latent arrays opened up."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.extend import source_info_util

from mlefit._base import Array
from mlefit._trace import arrays, jaxprs
from mlefit._trace.fingerprint import array_key
from mlefit._trace.jaxprs import Equation, Jaxpr

# What an array depends on, as bits.
COLUMN, PARAMETER, LATENT = 1, 2, 4
SELECTIONS = "gather", "dynamic_slice", "slice"

_FEW, _LONG = 8, 64  # entries


@dataclass(eq=False)
class Flow:
    """An input with a `name`, something `given` from outside, or a result of an `equation`."""

    shape: tuple[int, ...]
    dtype: Any
    reads: int
    name: str = ""
    given: Any = None
    equation: Equation = None
    operands: tuple["Flow", ...] = ()
    output: int = 0
    whole: bool = False  # it spans a latent array, and is not a few entries picked from one

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def primitive(self) -> str:
        return self.equation.primitive.name if self.equation else ""

    @cached_property
    def key(self) -> Hashable:
        """Equal only where the same is made of the same columns and constants."""
        if not self.equation:
            return self.name or array_key(self.given)
        settings = (
            id(value) if hasattr(value, "eqns") else repr(value)
            for value in self.equation.params.values()
        )
        return self.primitive, self.output, *settings, *(operand.key for operand in self.operands)

    @cached_property
    def constant(self) -> Array:
        """The value of one that reads nothing."""
        if not self.equation:
            return np.asarray(self.given)
        operands = [operand.constant for operand in self.operands]
        with jax.ensure_compile_time_eval():
            moved = arrays.move(self.primitive, operands, self.equation.params)
            return np.asarray((moved or bind(self.equation, operands))[self.output])


def columns_behind(flows: Iterable[Flow]) -> set[str]:
    """The names of the columns that some flows are made from."""
    return {name for f in flows for name in ({f.name} if f.name else columns_behind(f.operands))}


def bind(equation: Equation, operands: Sequence[Any]) -> Sequence[Any]:
    """Run an operation again, as if from the same line of the user's."""
    primitive = equation.primitive
    with source_info_util.user_context(equation.source_info.traceback):
        found = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return found if primitive.multiple_results else [found]


def flows(traced: Jaxpr, inputs: Sequence[Flow], outside: Callable[[Any], Flow]) -> list[Flow]:
    """The results of a trace. `outside` describes a constant or a tracer that it has captured."""
    program = jaxprs.inner(traced)
    found = dict(zip(program.invars, inputs))
    found.update(zip(program.constvars, map(outside, getattr(traced, "consts", ()))))

    def read(variable: Any) -> Flow:
        return outside(variable.val) if jaxprs.is_literal(variable) else found[variable]

    for equation in program.eqns:
        operands = tuple(map(read, equation.invars))
        if (body := _opened(equation, operands)) is not None:
            results = flows(body, operands, outside)
        else:
            results = [_result(equation, operands, k) for k in range(len(equation.outvars))]
        found.update(zip(equation.outvars, results))
    return list(map(read, program.outvars))


def _opened(equation: Equation, operands: Sequence[Flow]) -> Jaxpr | None:
    """The body of a call whose entries may have to be followed one by one."""
    whole = any(operand.whole for operand in operands)
    if equation.primitive.name == "jit":
        long = any(variable.aval.size > _LONG for variable in equation.outvars)
        return equation.params["jaxpr"] if whole or long else None
    if equation.primitive.name == "triangular_solve" and whole:
        small = not operands[0].whole and operands[0].size <= _LONG
        settings = tuple(equation.params.items())
        return jaxprs.calling(_by_inverse, equation, settings).params["jaxpr"] if small else None
    if equation.primitive.name != "custom_jvp_call" or not whole:
        return None
    body = equation.params["call_jaxpr"]
    inner = {e.primitive.name for e in jaxprs.equations(body)}
    return None if "stop_gradient" in inner else body  # which only its own rule can differentiate


def _by_inverse(settings: Any, matrix: jax.Array, sides: jax.Array) -> jax.Array:
    """A solve as a product, as for each group's values under a multivariate normal."""
    unit = np.broadcast_to(np.eye(matrix.shape[-1]), matrix.shape)
    inverse = jax.lax.linalg.triangular_solve(matrix, unit, **dict(settings))
    return inverse @ sides if dict(settings)["left_side"] else sides @ inverse


def _result(equation: Equation, operands: tuple[Flow, ...], output: int) -> Flow:
    aval, reads = equation.outvars[output].aval, 0
    for operand in operands:
        reads |= operand.reads
    picked = equation.primitive.name in SELECTIONS and (reads & COLUMN or aval.size <= _FEW)
    whole = any(operand.whole for operand in operands) and aval.size > 1 and not picked
    return Flow(aval.shape, aval.dtype, reads, "", None, equation, operands, output, whole)
