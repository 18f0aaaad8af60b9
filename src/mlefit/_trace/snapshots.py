"""Copy a model together with the variables that its functions read.

A fit traces rules such as the CDF only when it needs them, and they must then be as they were.
"""

import copy
import dataclasses
import functools
import operator
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any, TypeVar

import numpy as np

from mlefit._trace.fingerprint import global_names, is_library

_T = TypeVar("_T")


def snapshot(item: _T) -> _T:
    """A copy that shares only what cannot change or cannot be copied, such as a jitted helper."""
    return _copied(item, {})


def _copied(item: Any, done: dict[int, Any]) -> Any:
    kind = type(item)
    if kind in (str, bool, int, float, type(None)):
        return item
    if id(item) not in done:
        done[id(item)] = done[~id(item)] = item  # for a cycle to find, and to keep its id in use
        done[id(item)] = _copy(item, kind, done)
    return done[id(item)]


def _copy(item: Any, kind: type, done: dict[int, Any]) -> Any:
    def each(items: Any) -> list[Any]:
        return [_copied(element, done) for element in items]

    if kind is np.ndarray:
        return item.copy()
    if kind is list or kind is dict:
        return each(item) if kind is list else dict(zip(item, each(item.values())))
    if kind is tuple:
        return item if all(map(operator.is_, parts := each(item), item)) else tuple(parts)
    if kind is FunctionType:
        return _copy_function(item, done)
    if kind is MethodType:
        return MethodType(*each((item.__func__, item.__self__)))
    if kind is functools.partial:
        parts = _copied((item.func, item.args), done)
        if parts[0] is item.func and parts[1] is item.args and not item.keywords:
            return item
        return functools.partial(parts[0], *parts[1], **_copied(item.keywords, done))
    if is_library(kind.__module__) and dataclasses.is_dataclass(item):
        # A library's own containers do not change, so only its functions can lead to variables.
        inner = {k: v for k, v in vars(item).items() if callable(v) or type(v) is tuple}
        changes = {k: new for k, new in zip(inner, each(inner.values())) if new is not inner[k]}
        return dataclasses.replace(item, **changes) if changes else item  # type: ignore[type-var]
    if kind is SimpleNamespace or (kind.__bases__ == (object,) and _is_plain_instance(item)):
        own = copy.copy(item)
        vars(own).update(_copied(vars(item), done))
        return own
    return item


def _is_plain_instance(item: Any) -> bool:
    kind = type(item)
    return (
        hasattr(item, "__dict__")
        and kind.__new__ is object.__new__
        and not is_library(kind.__module__)
    )


def _copy_function(function: FunctionType, done: dict[int, Any]) -> FunctionType:
    scope = function.__globals__
    names = () if is_library(scope.get("__name__", "")) else global_names(function.__code__)
    try:
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # one is not yet assigned
        return function
    if not cells and not names:
        return function
    own: dict[str, Any] = {
        key: scope[key] for key in ("__name__", "__package__", "__builtins__") if key in scope
    }
    closure = tuple(CellType() for _ in cells)
    copied = FunctionType(function.__code__, own if names else scope, None, None, closure)
    done[id(function)] = functools.update_wrapper(copied, function)  # before any recursion
    vars(copied).pop("__wrapped__")
    vars(copied).update(vars(function))
    own.update((name, _copied(scope[name], done)) for name in names if name in scope)
    for cell, content in zip(closure, cells):
        cell.cell_contents = _copied(content, done)
    copied.__defaults__ = _copied(function.__defaults__, done)
    copied.__kwdefaults__ = _copied(function.__kwdefaults__, done)
    return copied
