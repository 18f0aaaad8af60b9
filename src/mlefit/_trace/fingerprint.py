"""Prove, without tracing it, that a function still computes what it did.

Tracing a small density takes longer than fitting it. So everything a function can read is
compared by value, and whatever cannot be vouched for here is traced afresh by the caller.
"""

import builtins
import dataclasses
import dis
import functools
import hashlib
import sys
from collections.abc import Hashable, Iterator
from itertools import pairwise
from types import CodeType, FunctionType, ModuleType
from typing import Any

import jax
import numpy as np

from mlefit._model.constraints import Labelled
from mlefit._model.model import Model
from mlefit._trace.jaxprs import is_key

_PURE_PACKAGES = {"jax", "math", "mlefit", "numpy", "operator", "_operator", "scipy"}
_PURE_BUILTINS = {"abs", "all", "any", "bool", "dict", "enumerate", "float", "int", "len"} | {
    *("list", "max", "min", "pow", "range", "reversed", "round", "sum", "tuple", "zip"),
    *("isinstance", "slice", "sorted", "str"),
}
_IMPURE_ATTRIBUTES = {"config", "fromfile", "genfromtxt", "io", "load", "loadtxt", "memmap"} | {
    *("pure_callback", "random", "rvs", "experimental", "debug"),
}
_KEYED = "jax", "random"


class _Opaque(Exception):
    """Something that might change without this module seeing it."""


class _Seen(dict[int, int]):
    """The objects met so far, numbered in order, and the rules of a model that do not matter."""

    unread: tuple[str, ...]


def fingerprint(item: Any, samplers: bool = False) -> Hashable | None:
    """A value that differs whenever `item` might behave differently; None if unsure.

    Unless asked, it leaves out models' `samplers`, which a density does not call.
    """
    seen = _Seen()
    seen.unread = ("designs", "start", "support", *["sampler"] * (not samplers))
    try:
        return _walk(item, seen)
    except _Opaque:
        return None


def array_key(array: Any) -> Hashable:
    """An array's type, shape and contents."""
    array = np.asarray(jax.random.key_data(array) if is_key(array) else array)
    return array.dtype.str, array.shape, hashlib.sha1(array.tobytes()).digest()


def _walk(item: Any, seen: _Seen) -> Hashable:
    kind = type(item)
    if kind in (str, bool, int, float, type(None), range):
        return repr(item)
    if kind is Labelled:
        return item.labels
    if kind in (tuple, list):
        return kind, *(_walk(element, seen) for element in item)
    if kind is dict:
        return kind, *((_walk(key, seen), _walk(value, seen)) for key, value in item.items())
    if kind is np.ndarray or isinstance(item, np.generic | jax.Array):
        if item.dtype == object:
            raise _Opaque
        return array_key(item)
    if kind is ModuleType and is_library(item.__name__) and "random" not in item.__name__:
        return item.__name__
    if _is_library_function(item):
        return item.__module__, item.__name__
    if id(item) in seen:
        return seen[id(item)]
    seen[id(item)] = len(seen)
    if kind is FunctionType:
        return _walk_function(item, seen)
    if kind is functools.partial:
        return _walk((item.func, item.args, item.keywords), seen)
    if dataclasses.is_dataclass(item) and kind.__module__.startswith("mlefit."):
        unread = seen.unread if kind is Model else ()
        names = [field.name for field in dataclasses.fields(item) if field.name not in unread]
        return kind, *(_walk(getattr(item, name), seen) for name in names)
    raise _Opaque


def is_library(module: str) -> bool:
    """Whether a module is one of those whose functions depend on their arguments alone."""
    return module.partition(".")[0] in _PURE_PACKAGES


def _is_library_function(item: Any) -> bool:
    """True for a library's own function, but not for its wrapper round one of the user's."""
    module, name = getattr(item, "__module__", None), getattr(item, "__name__", None)
    if not (isinstance(module, str) and isinstance(name, str) and is_library(module)):
        return False
    impure = name in _IMPURE_ATTRIBUTES or "random" in module
    return not impure and getattr(sys.modules.get(module), name, None) is item


def _walk_function(function: FunctionType, seen: _Seen) -> Hashable:
    own = function.__globals__.get("__name__", "").startswith("mlefit.")  # whose globals are fixed
    if not own and _touches_outside(function.__code__):
        raise _Opaque
    read = []
    for name in () if own else global_names(function.__code__):
        if name in function.__globals__:
            read.append(function.__globals__[name])
        elif name not in _PURE_BUILTINS and not _is_exception(getattr(builtins, name, None)):
            raise _Opaque
    try:
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:
        raise _Opaque from None
    state = (read, cells, function.__defaults__, function.__kwdefaults__, vars(function))
    return function.__code__, _walk(state, seen)


def _is_exception(item: Any) -> bool:
    return isinstance(item, type) and issubclass(item, Exception)


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    return (step for part in _with_inner(code) for step in dis.get_instructions(part))


@functools.lru_cache(maxsize=1024)
def global_names(code: CodeType) -> tuple[str, ...]:
    """The globals that code reads."""
    loads = (step for step in _instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    return tuple(dict.fromkeys(step.argval for step in loads))


@functools.lru_cache(maxsize=1024)
def _touches_outside(code: CodeType) -> bool:
    """Whether code imports, reads files, or draws from a generator with a state."""
    for before, step in pairwise(_instructions(code)):
        impure = step.opcode in dis.hasname and step.argval in _IMPURE_ATTRIBUTES
        if step.opname == "IMPORT_NAME" or (impure and (before.argval, step.argval) != _KEYED):
            return True
    return False
