"""Reuse compiled programs across fits without ever serving a stale one."""

import contextlib
import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun

from mlefit._base import jit
from mlefit._problem import jaxprs
from mlefit._problem.fingerprint import array_key, fingerprint
from mlefit._problem.jaxprs import Equation, Jaxpr

_T = TypeVar("_T")
_CAPACITY = 128

# JAX remembers traces of the user's jitted helpers and loop bodies, with the values they captured.
# A context value that is new each time makes it look again, and leaves those caches as they are.
_epoch = jax.make_user_context(0)
_epochs = itertools.count(1)
_kept: OrderedDict[Hashable, Any] = OrderedDict()
_lock = threading.Lock()


def snapshot(function: Callable[..., Any], *arguments: Any) -> tuple[Jaxpr, Hashable | None]:
    """Trace a function as it is now. The key, if any, is equal only for equal programs."""
    with _epoch(next(_epochs)):
        traced = jax.make_jaxpr(lambda *a: function(*a))(*arguments)
        programs = [traced]
        names = {equation.primitive.name for equation in jaxprs.equations(traced)}
        if any(name.startswith("custom_") for name in names):
            programs += _derivative_rules(traced)
    frozen = jaxprs.rewrite(traced, _callbacks_row_by_row)
    if any("callback" in name for name in names):
        return frozen, None
    arrays = (array_key(array) for program in programs for array in jaxprs.constants(program))
    return frozen, (*map(str, programs), *arrays)


def _derivative_rules(traced: Jaxpr) -> list[Jaxpr]:
    """Custom rules are traced on first use and are not in a program's text, so use them."""
    function = jaxpr_as_fun(traced)
    shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in traced.in_avals]
    for differentiate in (lambda *a: jax.vjp(function, *a)[1], lambda *a: jax.jvp(function, a, a)):
        with contextlib.suppress(Exception):  # the fit reports a missing derivative
            return [jax.make_jaxpr(differentiate)(*shapes)]
    return []


def _callbacks_row_by_row(equation: Equation, *_: Any) -> Equation:
    if equation.params.get("vmap_method", "") is None:
        return equation.replace(params={**equation.params, "vmap_method": "sequential"})
    return equation


def remembered(key: Hashable | None, make: Callable[[], _T]) -> _T:
    """What was made for this key, if recently. Nothing is kept for the key None."""
    if key is None:
        return make()
    with _lock:
        if key in _kept:
            _kept.move_to_end(key)
            return _kept[key]
    made = make()
    with _lock:
        _kept[key] = made
        if len(_kept) > _CAPACITY:
            _kept.popitem(last=False)
    return made


def compiled(
    purpose: str,
    function: Callable[..., Any],
    arguments: Sequence[Any],
    transform: Callable[[Callable[..., Any]], Callable[..., Any]] = lambda function: function,
) -> Callable[..., Any]:
    """A jitted `transform` of a function that returns one array, as that function is now.

    Other programs call its `__wrapped__`.
    """
    frozen, key = snapshot(function, *arguments)
    return remembered(
        key and (purpose, key), lambda: jit(transform(lambda *a: jaxpr_as_fun(frozen)(*a)[0]))
    )


def compiled_transform(
    pieces: Any, natural: Callable[..., Any], size: int, entries: int
) -> Callable[..., Any]:
    """A program whose first column is `natural(point, fixed)`, and the rest its Jacobian."""

    def with_jacobian(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *a: jnp.column_stack([function(*a), jax.jacfwd(function)(*a)])

    shapes = [jax.ShapeDtypeStruct((length,), float) for length in (size, entries)]
    key = fingerprint(pieces)
    return remembered(
        key and ("transform", key), lambda: compiled("transform", natural, shapes, with_jacobian)
    )
