"""Values that a density reads, but that are integrated out and not estimated."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax

from mlefit._base import Array
from mlefit._errors import ModelError
from mlefit._model.constraints import Constraint, Shape, real
from mlefit._model.functions import Function, arguments_of


@dataclass(frozen=True)
class Latent(Constraint):
    """It stands among a model's parameters, so that blocks pass it on like one.

    `arguments` pairs what its `log_density` takes with the parameters that they now are. A
    formula's effects are reported times its `scales`: standard deviations, and any correlations.
    """

    shape: tuple[Any, ...] = ()
    log_density: Function | None = None
    arguments: tuple[tuple[str, str], ...] = ()
    scales: tuple[str, ...] = ()

    def constrain(self, free: jax.Array) -> jax.Array:
        return free.reshape(self.shape)

    def unconstrain(self, value: Array) -> Array:
        return value.ravel()

    def renamed(self, names: Mapping[str, str]) -> "Latent":
        arguments = tuple((own, names.get(name, name)) for own, name in self.arguments)
        return replace(
            self, arguments=arguments, scales=tuple(names.get(k, k) for k in self.scales)
        )


class Unread(ABC):
    """Stands for a latent array in a trace, until a function of the user's takes it."""

    @abstractmethod
    def apply(self, function: Function, first: tuple[Any, ...], values: Mapping[str, Any]) -> Any:
        """Call the function, in such a way that it reads only the entries that it needs."""

    def __getitem__(self, index: Any) -> Any:
        return self.apply(lambda array: array[index], (), {"array": self})


def latent(shape: Shape, log_density: Function | None = None) -> Constraint:
    """An array of independent standard normals that is integrated out: `u=latent("herd")`.

    A column's name stands for its number of levels. `log_density` gives the array another
    distribution. It takes the whole array and then any parameters by name; its result is summed.
    """
    if log_density is None:
        return Latent(real(shape).shape)
    if not callable(log_density):
        raise ModelError(f"log_density must be a function of the array; got {log_density!r:.60}.")
    names = arguments_of(log_density, 1).names
    return Latent(real(shape).shape, log_density, tuple(zip(names, names)))
