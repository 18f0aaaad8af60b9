"""Differentiation rules that keep compiled programs small."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

Real = Any  # a number, a NumPy array or a JAX array


def as_float(value: Real) -> jax.Array:
    """Widen to float64; JAX would compute with narrow integers in float32."""
    return jnp.asarray(value, dtype=jnp.float64)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def polynomial(coefficients: tuple[float, ...], x: jax.Array) -> jax.Array:
    """The polynomial with these coefficients, from the constant term up."""
    total = jnp.zeros_like(x)
    for coefficient in reversed(coefficients):
        total = jax.lax.add(jax.lax.mul(total, x), coefficient)  # quicker to trace than * and +
    return total


@polynomial.defjvp
def _polynomial_jvp(
    coefficients: tuple[float, ...], primals: Sequence[Any], tangents: Sequence[Any]
) -> tuple[jax.Array, jax.Array]:
    slopes = tuple(power * c for power, c in enumerate(coefficients))[1:]
    return polynomial(coefficients, *primals), polynomial(slopes, *primals) * tangents[0]


def elementwise(function: Callable[..., Any]) -> Callable[..., Any]:
    """Differentiate an elementwise function in its own arguments, then apply the chain rule.

    Its cost then does not grow with the number of parameters behind those arguments. The inner
    derivatives are taken in forward mode, so it may use `while_loop`, and a `where` may discard
    a NaN.
    """

    @jax.custom_jvp
    def forward_mode(*arguments: Any) -> Any:  # a graph knows it by this name
        return function(*arguments)

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]

        def with_slopes(*arguments: Any) -> Any:
            def of_moving(*values: Any) -> Any:
                return function(*(dict(enumerate(arguments)) | dict(zip(moving, values))).values())

            def along(direction: Real) -> Any:
                point = [arguments[i] for i in moving]
                steps = [jnp.full_like(value, direction[k]) for k, value in enumerate(point)]
                return jax.jvp(of_moving, point, steps)

            return jax.vmap(along, out_axes=(None, 0))(np.eye(len(moving)))

        def chain(slope: jax.Array) -> Any:
            return sum(slope[k] * tangents[i] for k, i in enumerate(moving))

        value, slopes = elementwise(with_slopes)(*primals)
        return value, jax.tree.map(chain, slopes)

    forward_mode.defjvp(rule, symbolic_zeros=True)
    return forward_mode
