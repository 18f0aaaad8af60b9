"""Freeze a function as it is now, and reuse what was made from it without ever going stale."""

import contextlib
import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import jax
from jax.extend.core import jaxpr_as_fun

from mlefit._trace import jaxprs
from mlefit._trace.fingerprint import array_key
from mlefit._trace.jaxprs import Equation, Jaxpr
from mlefit._trace.lowering import lower

_T = TypeVar("_T")
_CAPACITY = 512
_CONTROL_FLOW = {"scan", "while", "cond"}
_INDEXING = "gather", "scatter", "dynamic_"

# JAX remembers traces of the user's jitted helpers and loop bodies, with the values they captured.
# A context value that is new each time makes it look again, and leaves those caches as they are.
_epoch = jax.make_user_context(0)
_epochs = itertools.count(1)
_kept: OrderedDict[Hashable, Any] = OrderedDict()
_lock = threading.Lock()


@dataclass(frozen=True, eq=False)
class Frozen:
    """The trace of a function, which no later change to the user's variables can reach."""

    jaxpr: Jaxpr
    rules: Sequence[Jaxpr] = ()  # the user's derivative rules, which a program's text leaves out

    def __call__(self, *arguments: Any) -> list[jax.Array]:
        return jaxpr_as_fun(self.jaxpr)(*arguments)

    @cached_property
    def key(self) -> Hashable:
        """Equal only for equal programs. It is slow to make, and so waits for a compilation."""
        if any("callback" in e.primitive.name for e in jaxprs.equations(self.jaxpr)):
            return object()
        programs = self.jaxpr, *self.rules
        arrays = (array_key(array) for program in programs for array in jaxprs.constants(program))
        return (*map(str, programs), *arrays)


def freeze(function: Callable[..., Any], *arguments: Any, transparent: bool = False) -> Frozen:
    """Trace a function. It is `transparent` if it has a fingerprint, and so no jitted helper.

    Raises:
        OutOfRange: if it has a constant index that JAX would clamp.
    """

    def trace() -> Jaxpr:
        return jax.make_jaxpr(lambda *a: function(*a))(*arguments)

    rules = []
    # Under a new epoch JAX traces its own functions afresh too, which takes several times as long.
    if not transparent or _may_be_stale(traced := trace()):
        with _epoch(next(_epochs)):
            traced = trace()
            if any(map(_has_users_rule, jaxprs.equations(traced))):
                rules = _derivative_rules(traced)
    if any(equation.primitive.name.startswith(_INDEXING) for equation in jaxprs.equations(traced)):
        lower(traced, [])
    return Frozen(jaxprs.rewrite(traced, _callbacks_row_by_row), rules)


def _is_users(equation: Equation) -> bool:
    return not all(map(jaxprs.library_name, jaxprs.called_by(equation)))


def _may_be_stale(traced: Jaxpr) -> bool:
    return any(_is_users(e) or _may_hide_users(e) for e in jaxprs.equations(traced))


def _may_hide_users(equation: Equation) -> bool:
    """JAX wraps the body of a loop or branch in functions of its own."""
    bodies = jaxprs.called_by(equation) if equation.primitive.name in _CONTROL_FLOW else ()
    return not all(map(jaxprs.is_ours, bodies))


def _has_users_rule(equation: Equation) -> bool:
    return equation.primitive.name.startswith("custom_") and _is_users(equation)


def _derivative_rules(traced: Jaxpr) -> list[Jaxpr]:
    """Custom rules are traced on first use, so use them now."""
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
