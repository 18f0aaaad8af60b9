"""A user's function of the estimates, frozen as a program."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlefit._backend.maps import ParameterMap
from mlefit._base import Array
from mlefit._errors import ModelError, listing
from mlefit._likelihood.density import explained
from mlefit._likelihood.entries import Entries
from mlefit._model.constraints import real
from mlefit._trace.fingerprint import fingerprint
from mlefit._trace.parameters import Piece
from mlefit._trace.reuse import freeze

_NUMBERS_AT_ONCE = 2**22


@jax.tree_util.register_pytree_node_class
class Estimates(dict[str, Any]):
    """The parameters by name, which also gives an entry by its label, or a term's as an array."""

    def __init__(self, entries: Entries, values: Sequence[Any]) -> None:
        super().__init__(zip(entries.shapes, values))
        self._entries = entries

    def __missing__(self, key: Any) -> Any:
        found, name = self._entries.find(key), key.partition("[")[0]
        flat, start = self[name].ravel(), self._entries.slices[name].start
        picked = [flat[entry - start] for entry in found]
        return picked[0] if len(picked) == 1 else jnp.stack(picked)

    def get(self, key: Any, default: Any = None) -> Any:
        return default if key not in self else self[key]  # noqa: SIM401

    def __contains__(self, key: object) -> bool:
        return key in self._entries.shapes or key in self._entries.labels

    def tree_flatten(self) -> tuple[list[Any], Entries]:
        return list(self.values()), self._entries

    @classmethod
    def tree_unflatten(cls, entries: Entries, values: Sequence[Any]) -> "Estimates":
        return cls(entries, values)


def by_labels(labels: Sequence[str]) -> Any:
    """The function that gives these entries."""
    return lambda estimates: {label: estimates[label] for label in labels}


def entry_labels(name: str, shape: tuple[int, ...]) -> list[str]:
    """The labels of an array's entries, in flat order."""
    return [f"{name}[{','.join(map(str, at))}]" if at else name for at in np.ndindex(shape)]


@dataclass(frozen=True)
class Formula:
    """A user's function of the estimates dict, frozen as a program of the flat entries."""

    entries: Entries  # of its result
    program: ParameterMap
    named: bool  # whether the function returns a dict

    @classmethod
    def of(cls, function: Any, parameters: Entries, truths: bool = False) -> "Formula":
        """With `truths`, a result of true or false counts as 1 or 0."""
        if isinstance(function, str | list | tuple):
            function = by_labels([parameters.labels[k] for k in parameters.find_all(function)])
        if not callable(function):
            raise ModelError(
                "Expected a label, or a function of the estimates dict, such as "
                f"lambda p: 2 * p[{next(iter(parameters.shapes))!r}]; got {function!r}."
            )
        name = getattr(function, "__name__", "<lambda>").replace("<lambda>", "derived")
        shapes: dict[str, tuple[int, ...]] = {}
        named = False

        def flat(*values: Any) -> Any:
            nonlocal named
            result = function(Estimates(parameters, values))
            named = isinstance(result, Mapping)
            given = result if named else {name: result}
            parts = {str(key): jnp.asarray(part) for key, part in given.items()}
            if not parts or not all(part.size for part in parts.values()):
                raise ModelError("The function must return numbers, but its result is empty.")
            if not truths and any(part.dtype == bool for part in parts.values()):
                raise ModelError(
                    "The function returns true or false, which has no standard error. Return a "
                    "difference, such as a - b in place of a == b."
                )
            shapes.update((key, part.shape) for key, part in parts.items())
            return jnp.concatenate([part.astype(float).ravel() for part in parts.values()])

        inputs = [jax.ShapeDtypeStruct(shape, float) for shape in parameters.shapes.values()]
        try:
            frozen = freeze(flat, *inputs, transparent=fingerprint(function) is not None)
        except Exception as error:
            context = f"It gets a dict of {listing(parameters.shapes)}, and must return numbers."
            raise explained("The function", error, context) from error
        labels = tuple(label for item in shapes.items() for label in entry_labels(*item))
        unbounded = np.full(len(labels), np.inf)
        pieces = [Piece(key, real(shape), 0) for key, shape in parameters.shapes.items()]
        return cls(
            Entries(shapes, labels, -unbounded, unbounded), ParameterMap(pieces, frozen), named
        )

    def at(self, values: Array) -> tuple[Array, Array]:
        """The flat result and its Jacobian."""
        return self.each(values[None])[0], self.program.jacobian(values[None], np.zeros(0))[0]

    def each(self, values: Array) -> Array:
        """The flat result for each row of flat entries."""
        return self.program.values(values, np.zeros(0)).reshape(
            len(values), len(self.entries.labels)
        )

    def each_own(self, values: Array) -> Array:
        """Each entry of the result, at one row of flat entries for all or at its own."""
        if values.ndim == 1:
            return self.each(values[None])[0]
        step = max(_NUMBERS_AT_ONCE // len(values), 1)
        starts = range(0, len(values), step)
        return np.concatenate([self.each(values[k : k + step]).diagonal(k) for k in starts])
