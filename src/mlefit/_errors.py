"""Errors, warnings, and the wording that their messages share."""

import difflib
import importlib
import warnings
from collections.abc import Iterable, Sequence
from sys import _getframe
from types import ModuleType
from typing import Any

_NOT_THE_USERS = "mlefit", "contextlib", "functools"


class DataError(ValueError):
    """The data cannot be used as they are."""


class ModelError(ValueError):
    """The model, or a request made of it, is at fault."""


class FitWarning(UserWarning):
    """A result should not be taken at face value."""


def warn(message: str) -> None:
    """Emit a `FitWarning` that points at the user's own line."""
    frame, level = _getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_USERS:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, FitWarning, stacklevel=level)


def listing(items: Iterable[Any], most: int = 8) -> str:
    """Join items with commas, counting those beyond `most`."""
    words = [str(item) for item in items]
    rest = f" and {len(words) - most:,} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest


def suggestion(name: object, known: Sequence[str]) -> str:
    """The names on offer, led by the likeliest one that was meant."""
    close = difflib.get_close_matches(str(name), known, n=1)
    guess = f"Did you mean {close[0]!r}? " if close else ""
    return f"{guess}Available: {listing(known, 20) or 'none'}."


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module.partition('.')[0]}. Install it, or install mlefit with its "
            f'"{extra}" extra: pip install ".[{extra}]" in the mlefit folder.'
        ) from error
