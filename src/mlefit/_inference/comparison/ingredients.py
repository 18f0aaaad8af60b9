"""The densities from which the building blocks made a model."""

import functools
from collections.abc import Hashable, Iterator
from dataclasses import is_dataclass

from mlefit._model.model import Model
from mlefit._trace.fingerprint import fingerprint


def ingredients(model: Model) -> frozenset[Hashable]:
    """Their identities. Models of the same ones lack the same constants, if they lack any."""
    parts = _inside(model, bool(model.discrete))
    return frozenset(fingerprint(part) or getattr(part, "__code__", id(part)) for part in parts)


def is_ready(model: Model) -> bool:
    """Whether all are mlefit's own distributions, which are known to be complete."""
    parts = _inside(model, bool(model.discrete))
    return all(_is_from("mlefit.distributions", part) for part in parts)


def _inside(item: object, discrete: bool) -> Iterator[object]:
    """A hurdle counts as one, since it gives a continuous density an atom."""
    parts: tuple[object, ...] = ()
    if isinstance(item, Model) and item.parts:
        parts = tuple(part for _, part in item.parts)
    elif isinstance(item, dict):
        parts = tuple(item.values())
    elif isinstance(item, Model):
        yield from list(_inside(item.log_density, discrete)) or [item.log_density]
    elif isinstance(item, tuple):
        parts = item
    elif isinstance(item, functools.partial):
        parts = (item.func, *item.args) if _is_from("mlefit._blocks", item.func) else ()
    elif _is_from("mlefit._blocks.zeros", item) and not discrete:
        yield item
    elif _is_from("mlefit._blocks", item):
        parts = tuple(cell.cell_contents for cell in getattr(item, "__closure__", None) or ())
        parts += tuple(vars(item).values()) if is_dataclass(item) else ()
    for part in parts:
        yield from _inside(part, discrete)


def _is_from(package: str, item: object) -> bool:
    return str(getattr(item, "__module__", "")).startswith(package)
