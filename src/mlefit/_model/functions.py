"""The arguments of a model's functions, and the names by which pickle finds those functions."""

import functools
import inspect
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

Function = Callable[..., Any]


class Arguments(NamedTuple):
    """The names that a function takes."""

    names: tuple[str, ...]
    takes_any: bool  # whether it has a ** argument


def arguments_of(function: Function, given: int = 0) -> Arguments:
    """The arguments that are left once the first few are `given` by position."""
    if type(function) is functools.partial and not function.keywords:
        given += len(function.args)
        function = function.func
    if type(function) is FunctionType and not vars(function):
        # Fifty times quicker than inspect.signature, and with no cache to go stale.
        code = function.__code__
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        takes_any = bool(code.co_flags & inspect.CO_VARKEYWORDS)
        return Arguments(names[min(given, code.co_argcount) :], takes_any)
    arguments = inspect.signature(function).parameters.values()
    takes_any = any(argument.kind is argument.VAR_KEYWORD for argument in arguments)
    return Arguments(tuple(argument.name for argument in arguments)[given:], takes_any)


def make_findable(function: FunctionType, holder: type, attribute: str) -> None:
    """Give a function a name that pickle can follow, if a `holder` in its module has it.

    A lambda has no such name, and a decorated density has lost its own to the model. The module
    still reaches them, as `normal.sampler` and `normal.log_density`.
    """
    module = sys.modules.get(function.__module__)
    path = function.__qualname__.split(".")
    if module is None or functools.reduce(_attribute, path, module) is function:
        return
    for name, item in list(vars(module).items()):
        if isinstance(item, holder) and getattr(item, attribute) is function:
            function.__qualname__ = f"{name}.{attribute}"
            return


def _attribute(item: object, name: str) -> Any:
    return getattr(item, name, None)
