"""The scalar operations of a graph, as NumPy runs them and as JAX knows them.

No derivative is written here: each comes from the JAX function.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy
from jax import lax

from mlefit._base import Array
from mlefit._trace import generators

Function = Callable[..., Any]

_WORTH_A_SERIES = 128  # numbers
_TRIGAMMA_SHIFT = 10  # from here up, the asymptotic series is good to rounding
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)


class Operation(NamedTuple):
    """Both functions take the operands, and then the node's detail if it has one."""

    numpy: Function
    jax: Function
    kind: str = ""  # of the result, if not that of the last operand


def _special(name: str) -> Function:
    """A function of `scipy.special`, which is slow to import and so waits to be needed."""
    return lambda *operands: getattr(scipy.special, name)(*operands)


def _integer_power(x: Array, exponent: int) -> Array:
    """By multiplying, which is many times as fast as `np.power`."""
    if exponent < 0:
        return 1 / _integer_power(x, -exponent)
    if exponent < 2:
        return x**exponent
    half = x if exponent < 4 else _integer_power(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


def horner(x: Any, coefficients: tuple[float, ...]) -> Any:
    """The polynomial with two or more coefficients, from the constant term up."""
    total = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        total += coefficient
        total *= x
    total += coefficients[0]
    return total


def _polygamma(order: Array, x: Array) -> Array:
    """SciPy's goes through the zeta function, which is ten times as slow as this trigamma."""
    if order.size > 1 or order != 1:
        return scipy.special.polygamma(order, x)
    if x.size < _WORTH_A_SERIES or not (x > 0).all():
        return scipy.special.zeta(2.0, x)
    inverse = 1 / (x + _TRIGAMMA_SHIFT)
    square = inverse * inverse
    total = inverse * (1 + inverse / 2 + square * horner(square, _BERNOULLI))
    for step in range(_TRIGAMMA_SHIFT):
        total += 1 / np.square(x + step)
    return total


def row_total(a: Array, b: Array, unit: Array) -> Array:
    """The sum of a product over rows, whose axis a factor may lack. `unit` is 1 in each row."""
    if not a.shape[-1:] == b.shape[-1:] == unit.shape:
        a, b = a * b * unit, unit
    return np.vecdot(a, b)[..., None]


def _digamma(x: Array) -> Array:
    return np.where(x == 0, np.nan, scipy.special.digamma(x))


def _gamma_tail(a: Array, x: Array) -> Array:
    """The one in `special._incomplete` by SciPy's series; NaN where those lose digits."""
    a, x = np.broadcast_arrays(a, x)
    tail, lower = np.full(a.shape, np.nan), x < a + 1
    usable = (a > 0.01) & (a < 200)
    for side, function in ((lower, scipy.special.gammainc), (~lower, scipy.special.gammaincc)):
        tail[side & usable] = function(a[side & usable], x[side & usable])
    return np.where(tail > 1e-100, np.log(tail), np.nan)


def _quotient(top: Array, bottom: Array) -> Array:
    """Of integers, rounded towards zero."""
    return (top - np.fmod(top, bottom)) // bottom


def _round_away(x: Array) -> Array:
    return np.trunc(x + np.copysign(math.nextafter(0.5, 0), x))


def _no_derivative(*_: Any) -> Array:
    raise NotImplementedError("an operation for values only")


_DTYPES = {"f": np.float64, "i": np.int64, "b": np.bool_}


def dtype_of(kind: str) -> Any:
    """The type that holds floats ("f"), integers ("i") or booleans ("b")."""
    return _DTYPES[kind]


_UFUNCS = {
    **{name: name for name in ("exp", "exp2", "expm1", "log", "log1p", "sqrt", "cbrt", "abs")},
    **{name: name for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "nextafter")},
    **{name: name for name in ("sign", "floor", "ceil")},
    **{f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")},
    **{"add": "add", "sub": "subtract", "mul": "multiply", "div": "divide", "neg": "negative"},
    **{"pow": "power", "max": "maximum", "min": "minimum", "rem": "fmod"},
}
_TESTS = {
    **{"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater"},
    **{"ge": "greater_equal", "is_finite": "isfinite"},
}
_SPECIAL = {
    **{"erf": "erf", "erfc": "erfc", "erf_inv": "erfinv", "lgamma": "gammaln", "zeta": "zeta"},
    **{"igamma": "gammainc", "igammac": "gammaincc", "bessel_i0e": "i0e", "bessel_i1e": "i1e"},
}

# JAX builds these from dozens of operations, and gives each a derivative rule of its own.
WHOLE_FUNCTIONS = ("ndtr", "log_ndtr", "ndtri", "erfcx")

OPERATIONS = {
    **{name: Operation(_special(name), _no_derivative) for name in WHOLE_FUNCTIONS},
    **{name: Operation(getattr(np, own), getattr(lax, name)) for name, own in _UFUNCS.items()},
    **{name: Operation(getattr(np, own), getattr(lax, name), "b") for name, own in _TESTS.items()},
    **{name: Operation(_special(own), getattr(lax, name)) for name, own in _SPECIAL.items()},
    "and": Operation(np.bitwise_and, lax.bitwise_and),
    "or": Operation(np.bitwise_or, lax.bitwise_or),
    "xor": Operation(np.bitwise_xor, lax.bitwise_xor),
    "not": Operation(np.invert, lax.bitwise_not),
    "rsqrt": Operation(lambda x: 1 / np.sqrt(x), lax.rsqrt),
    "logistic": Operation(lambda x: 1 / (1 + np.exp(-x)), lax.logistic),
    "integer_pow": Operation(_integer_power, lax.integer_pow),
    "digamma": Operation(_digamma, lax.digamma),
    "polygamma": Operation(_polygamma, lax.polygamma),
    "regularized_incomplete_beta": Operation(_special("betainc"), lax.betainc),
    "quotient": Operation(_quotient, lax.div),
    "round_away": Operation(_round_away, lax.round),
    "round_even": Operation(np.rint, lambda x: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)),
    "convert": Operation(
        lambda x, kind: np.asarray(x).astype(_DTYPES[kind]),
        lambda x, kind: lax.convert_element_type(x, _DTYPES[kind]),
    ),
    "bits": Operation(
        lambda x: np.array(x).view(np.int64), lambda x: lax.bitcast_convert_type(x, np.int64), "i"
    ),
    "from_bits": Operation(
        lambda x: np.array(x).view(np.float64),
        lambda x: lax.bitcast_convert_type(x, np.float64),
        "f",
    ),
    "shift_left": Operation(np.left_shift, lax.shift_left),
    "shift_right_arithmetic": Operation(np.right_shift, lax.shift_right_arithmetic),
    "where": Operation(np.where, lax.select),
    "horner": Operation(horner, horner),
    # A sum that the chain rule made, whose terms may be totalled over rows one by one.
    "plus": Operation(np.add, lax.add),
    "total": Operation(row_total, lambda a, b, unit: (a * b * unit).sum(axis=-1, keepdims=True)),
    "gamma_tail": Operation(_gamma_tail, _no_derivative),
    "subkey": Operation(generators.subkey, _no_derivative),
    "uniform": Operation(generators.uniform, _no_derivative, "f"),
    "draw": Operation(generators.draw, _no_derivative, "f"),
    # Quadrature nodes lie along an axis of their own, in front of the points and the rows.
    "node_sum": Operation(lambda x: x.sum(axis=0), lambda x: x.sum(axis=0)),
    "node_min": Operation(lambda x: x.min(axis=0), lambda x: x.min(axis=0)),
}
