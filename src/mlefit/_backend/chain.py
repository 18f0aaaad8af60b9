"""The chain rule from a split's slots to the free coordinates."""

from typing import Any

import numpy as np

from mlefit._backend.maps import GraphMap
from mlefit._base import Array
from mlefit._trace.split import Split


def _with_a_zero(slopes: Any) -> Any:
    if slopes is None:
        return None
    padded = np.zeros((len(slopes), *(length + 1 for length in slopes.shape[1:])))
    padded[tuple(map(slice, slopes.shape))] = slopes
    return padded


class Chain:
    """Most often the slots are just the coordinates, and there is nothing to do."""

    def __init__(self, split: Split, size: int) -> None:
        self.every, self.moving = (
            GraphMap(split.slots, size),
            GraphMap(split.slots[: split.moving], size),
        )
        self.places = self.moving.selection
        self.ordered = self.places is not None and self.places.tolist() == list(range(split.moving))
        self.identity = self.ordered and len(split.slots) == size

    def slots(self, points: Array, fixed: Array) -> Array:
        """The slots' values, fixed ones included."""
        return points if self.identity else self.every.values(points, fixed)

    def push(self, points: Array, fixed: Array, directions: Array) -> Array:
        """The moving slots' change along a direction from each point, or along a matrix of them."""
        if self.ordered:
            return directions
        if self.places is None:
            return np.einsum(
                "psc,pc...->ps...", self.moving.jacobian(points, fixed), directions, optimize=True
            )
        rates = np.zeros((len(points), len(self.moving.nodes) + 1, *directions.shape[2:]))
        rates[:, self.places] = directions
        return rates[:, :-1]

    def pull(
        self, points: Array, fixed: Array, gradient: Array, hessian: Array | None = None
    ) -> tuple[Array, ...]:
        """A gradient in the moving slots, and a Hessian if given, as those in the coordinates."""
        if self.ordered:
            return (gradient,) if hessian is None else (gradient, hessian)
        if (at := self.places) is not None:
            if (at < 0).any():  # coordinates that only another part of a model reads
                gradient, hessian = _with_a_zero(gradient), _with_a_zero(hessian)
            gradient = gradient[:, at]
            return (gradient,) if hessian is None else (gradient, hessian[:, at[:, None], at])
        jacobian = self.moving.jacobian(points, fixed)
        pulled = (gradient[:, None] @ jacobian)[:, 0]
        if hessian is None:
            return (pulled,)
        return pulled, jacobian.mT @ hessian @ jacobian + self.moving.curvature(
            points, fixed, gradient
        )

    def pull_bend(
        self, points: Array, fixed: Array, gradient: Array, bend: Array, directions: Array
    ) -> Array:
        """The Hessian times each direction, from the slots' `bend` along its push."""
        (pulled,) = self.pull(points, fixed, bend)
        if self.places is not None:
            return pulled
        return (
            pulled
            + (self.moving.curvature(points, fixed, gradient) @ directions[..., None])[..., 0]
        )
