"""The constraint interface, and constraints that bind each entry on its own."""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from mlefit._base import Array
from mlefit._errors import ModelError

Length = int | str  # a column's name stands for its width, or for its number of levels
Shape = Length | tuple[Length, ...]
Labels = Iterable[Any] | None  # of a vector's entries; for an array, those or None for each axis
Axes = Sequence[Sequence[Hashable]]  # the labels along each axis, or a range where it has none


class Labelled(int):
    """A length with a label for each place, which goes wherever blocks take the length."""

    labels: tuple[str, ...]


class Constraint(ABC):
    """The values a parameter may take, as a smooth one-to-one map from free coordinates.

    A subclass sets `shape`, writes `constrain` and `unconstrain`, and overrides `size` when
    there are fewer free coordinates than entries.
    """

    shape: tuple[Any, ...] = ()

    @property
    def size(self) -> int:
        """The number of free coordinates."""
        return math.prod(self.shape)

    @abstractmethod
    def constrain(self, free: jax.Array) -> jax.Array:
        """Map any real vector of length `size` to an allowed value, using `jax.numpy`."""

    @abstractmethod
    def unconstrain(self, value: Array) -> Array:
        """Invert `constrain`. The result is NaN for a value that is not allowed."""

    def bounds(self) -> tuple[Any, Any]:
        """The lowest and highest value of each entry. Wald intervals stay between them."""
        return -np.inf, np.inf

    def describe(self) -> str:
        """Complete the sentence "it must be ..."."""
        return f"allowed by {type(self).__name__}"

    def contains(self, value: Array) -> bool:
        """Whether a value is allowed, counting the edge."""
        return not np.isnan(self.unconstrain(value)).any()

    def fix(self, values: Array) -> "Constraint":
        """The constraint that remains when the entries that are not NaN are held."""
        raise ModelError(f"{type(self).__name__} cannot hold single entries. Fix all of them.")

    def logarithmic(self) -> Any:
        """Which coordinates are logs or logits, so that a step of one is a sizeable one."""
        return False

    def edge_entries(self, coordinate: int) -> list[int] | None:
        """Flat entries that are on an edge once a coordinate runs off; None for all it moves."""
        return None

    def axes(self, declared: Axes) -> Axes:
        """The labels of the entries, from those that the data give the declared shape."""
        return declared

    def with_shape(self, shape: tuple[int, ...]) -> Self:
        """A copy in which column names have given way to lengths."""
        return replace(self, shape=shape)  # type: ignore[type-var]


def to_free(value: Any, low: Any, high: Any, xp: Any = np) -> Any:
    """The identity, log or logit of a value, according to which of its bounds are finite."""
    has_low, has_high = np.isfinite(low), np.isfinite(high)
    above = xp.log(xp.where(has_low, value - np.where(has_low, low, 0), 1.0))
    below = xp.log(xp.where(has_high, np.where(has_high, high, 0) - value, 1.0))
    return xp.where(has_low | has_high, above - below, value)


def from_free(free: Array, low: Any, high: Any) -> Array:
    """Invert `to_free`."""
    has_low, has_high = np.isfinite(low), np.isfinite(high)
    gap = (high - low) / (1 + np.exp(np.abs(free)))
    between = np.where(free < 0, low + gap, high - gap)
    one_sided = np.where(has_low, low + np.exp(free), high - np.exp(-free))
    return np.where(has_low & has_high, between, np.where(has_low | has_high, one_sided, free))


def free_slope(free: Array, low: Any, high: Any) -> Array:
    """The derivative of `from_free`."""
    has_low, has_high = np.isfinite(low), np.isfinite(high)
    between = (high - low) / (2 + 2 * np.cosh(free))
    one_sided = np.exp(np.where(has_low, free, -free))
    return np.where(has_low & has_high, between, np.where(has_low | has_high, one_sided, 1.0))


@dataclass(frozen=True)
class Interval(Constraint):
    """Every entry lies between `low` and `high`, either of which may be infinite."""

    low: float
    high: float
    shape: tuple[Any, ...] = ()

    def constrain(self, free: jax.Array) -> jax.Array:
        free = free.reshape(self.shape)
        if math.isinf(self.high):
            return free if math.isinf(self.low) else self.low + jnp.exp(free)
        if math.isinf(self.low):
            return self.high - jnp.exp(-free)
        # Measure from the end nearer to zero, where floats are densest.
        if abs(self.high) < abs(self.low):
            return self.high - (self.high - self.low) * jax.nn.sigmoid(-free)
        return self.low + (self.high - self.low) * jax.nn.sigmoid(free)

    def unconstrain(self, value: Array) -> Array:
        return np.ravel(to_free(value, self.low, self.high))

    def bounds(self) -> tuple[float, float]:
        return self.low, self.high

    def logarithmic(self) -> bool:
        return math.isfinite(self.low) or math.isfinite(self.high)

    def describe(self) -> str:
        if math.isinf(self.high):
            return "a finite number" if math.isinf(self.low) else f"above {self.low:g}"
        if math.isinf(self.low):
            return f"below {self.high:g}"
        return f"between {self.low:g} and {self.high:g}"


@dataclass(frozen=True)
class Origin(Interval):
    """A location that other parameters absorb. It is held at zero, and takes no intercept."""


def checked_length(length: Length, least: int = 1) -> Length:
    """A whole number of at least `least`, or a column's name."""
    if isinstance(length, str):
        return length
    if not hasattr(length, "__index__") or operator.index(length) < least:
        raise ModelError(
            f"A parameter's length must be a whole number from {least} up, or the name of a "
            f"data column; got {length!r}."
        )
    return length if isinstance(length, Labelled) else operator.index(length)


def checked_shape(shape: Shape, labels: Labels = None) -> tuple[Length, ...]:
    """The lengths, with any labels. Labels alone make a vector."""
    lengths = tuple(map(checked_length, shape if isinstance(shape, tuple | list) else (shape,)))
    if labels is None:
        return lengths
    each = list(labels) if len(lengths) > 1 else [labels]
    if len(each) != max(len(lengths), 1):
        raise ModelError(f"labels needs a list, or None, for each axis of the shape {lengths}.")
    return tuple(map(_labelled, lengths or [None], each))


def _labelled(length: Length | None, labels: Labels) -> Length:
    if labels is None and length is not None:
        return length
    if isinstance(labels, str | set) or not isinstance(labels, Iterable):
        raise ModelError(f'labels must be a list, such as ["slope", "bend"]; got {labels!r}.')
    if isinstance(length, str):
        raise ModelError(f"Column {length!r} labels the entries. Give a number, or no labels.")
    names = tuple(map(str, labels))
    if not len(set(names)) == len(names) == (length or len(names) or 1):
        raise ModelError(f"labels needs a different name for each entry of {length}; got {names}.")
    labelled = Labelled(len(names))
    labelled.labels = names
    return labelled


def interval(low: float, high: float, shape: Shape = (), *, labels: Labels = None) -> Constraint:
    """Entries between `low` and `high`; either may be infinite."""
    return Interval(*checked_bounds("interval", low, high), checked_shape(shape, labels))


def checked_bounds(name: str, low: float, high: float) -> tuple[float, float]:
    if any(np.ndim(end) or isinstance(end, str | None) for end in (low, high)) or not low < high:
        raise ModelError(f"{name} needs two numbers with low < high; got {low} and {high}.")
    return float(low), float(high)


def real(shape: Shape = (), *, labels: Labels = None) -> Constraint:
    """Any real entries. `real("X")` takes its length and labels from data column `X`.

    >>> line = ml.model(b=ml.real(2, labels=["level", "slope"]))(
    ...     lambda y, x, b: ml.distributions.normal(y, b[0] + b[1] * x, 1.0)
    ... )
    >>> ml.fit(line, {"x": [0, 1, 2], "y": [1, 3, 4]}).labels
    ['b[level]', 'b[slope]']
    """
    return interval(-math.inf, math.inf, shape, labels=labels)


def positive(shape: Shape = (), *, labels: Labels = None) -> Constraint:
    """Entries above zero."""
    return interval(0, math.inf, shape, labels=labels)


def unit_interval(shape: Shape = (), *, labels: Labels = None) -> Constraint:
    """Entries between zero and one."""
    return interval(0, 1, shape, labels=labels)
