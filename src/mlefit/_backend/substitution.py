"""Triangular solves as plain loops, in a program that has been differentiated.

In jaxlib 0.10 a large solve waits for the pool of threads that it runs on. A third derivative has
many solves that can run at once, and on a machine with few cores they then wait for ever.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun

from mlefit._trace import jaxprs
from mlefit._trace.jaxprs import Equation


def by_substitution(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same function, of which there must be one result."""

    def run(*arguments: Any) -> Any:
        traced = jaxprs.rewrite(jax.make_jaxpr(function)(*arguments), _replaced)
        return jaxpr_as_fun(traced)(*jax.tree.leaves(arguments))[0]

    return run


def _replaced(equation: Equation, *_: Any) -> Equation:
    if equation.primitive.name != "triangular_solve":
        return equation
    names = "left_side", "lower", "transpose_a", "unit_diagonal"
    return jaxprs.calling(_solved, equation, *(equation.params[name] for name in names))


def _solved(left: bool, lower: bool, transposed: bool, unit: bool, matrix: Any, sides: Any) -> Any:
    matrix = jnp.tril(matrix) if lower else jnp.triu(matrix)
    flipped, size = transposed == left, matrix.shape[-1]
    matrix, sides = matrix.mT if flipped else matrix, sides if left else sides.mT

    def row(step: Any, found: Any) -> Any:
        k = step if lower != flipped else size - 1 - step
        rest = sides[..., k, :] - jnp.einsum("...j,...jm->...m", matrix[..., k, :], found)
        return found.at[..., k, :].set(rest if unit else rest / matrix[..., k, k, None])

    found = jax.lax.fori_loop(0, size, row, jnp.zeros_like(sides))
    return found if left else found.mT
