"""Random keys and draws as nodes, so that a sampler needs no compilation.

A key is an integer, from which new keys and uniform draws are hashed. The numbers are not those of
JAX's own generator, so only keys that descend from `sampler_key` are read in this way.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np

from mlefit._base import Array
from mlefit._trace import arrays, jaxprs
from mlefit._trace.graph import ONE, Node, Unsupported, apply
from mlefit._trace.jaxprs import Equation

# Functions of JAX's and of this package's, whose loops one of NumPy's generators stands in for.
LAWS = {
    "_poisson": "poisson",
    "_randint": "integers",
    "draw_poisson": "poisson",
    "draw_binomial": "binomial",
}
_BITS_TO_FLOAT = {"shift_right_logical", "or", "bitcast_convert_type"}


@jax.jit
def sampler_key(seed: Any) -> jax.Array:
    """The key that one row's sampler is given."""
    return jax.random.key(seed, impl="threefry2x32")


def _subkeys(keys: Array, shape: tuple[int, ...], drawing: bool) -> Array:
    """A key for each place along the axes that follow the keys' own."""
    if shape[: keys.ndim] != keys.shape or np.prod(shape) > arrays.MOST_ENTRIES:
        raise Unsupported("many draws")
    places = range(int(np.prod(shape[keys.ndim :])))
    made = (apply("subkey", key, detail=~k if drawing else k) for key in keys.flat for k in places)
    return arrays.holding(made, shape)


class Draws:
    """The draws in one trace."""

    def __init__(self) -> None:
        self._streams: dict[Hashable, int] = {}

    def of_law(
        self, law: str, keys: Array, parameters: Sequence[Array], shape: tuple[int, ...]
    ) -> Array:
        """Draws from one of NumPy's generators."""
        if any(parameter.shape not in ((), shape) for parameter in parameters):
            raise Unsupported("axes that vmap may have moved")

        def draw(*operands: Node) -> Node:
            # Rows use up a stream at a pace that depends on the law, so laws cannot share one.
            stream = self._streams.setdefault((law, *operands), len(self._streams))
            return apply("draw", *operands, detail=(law, stream))

        return arrays.each(draw, _subkeys(keys, shape, drawing=True), *parameters)

    def primitive(
        self, equation: Equation, operands: Sequence[Any], caller: str
    ) -> list[Array] | None:
        """The results of an operation on keys or random bits, or None for any other."""
        if not operands or operands[0] is None or not equation.outvars:
            return None
        name, result, first = equation.primitive.name, equation.outvars[0].aval, operands[0]
        if caller == "_uniform" and name in _BITS_TO_FLOAT:
            return [first]
        if not jax.dtypes.issubdtype(equation.invars[0].aval.dtype, jax.dtypes.prng_key):
            return None
        if caller == "_uniform" and name == "random_bits":
            # The bits are on their way to become a float from 1 to 2, so they start as one.
            keys = _subkeys(first, result.shape, drawing=True)
            return [arrays.each(lambda key: apply("add", ONE, apply("uniform", key)), keys)]
        if name == "random_split":
            return [_subkeys(first, result.shape, drawing=False)]
        if name == "random_fold_in" and jaxprs.is_literal(count := equation.invars[1]):
            return [arrays.each(lambda key: apply("subkey", key, detail=int(count.val)), first)]
        if any(operand is None for operand in operands):
            return None
        if name == "random_gamma":
            law = "log_gamma" if equation.params["log_space"] else "gamma"
            return [self.of_law(law, first, operands[1:], result.shape)]
        return arrays.move(name, operands, equation.params)
