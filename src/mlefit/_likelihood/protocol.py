"""What the climb, the verdict and the search need of a log-likelihood."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from mlefit._base import Array
from mlefit._errors import DataError, ModelError
from mlefit._likelihood.layout import Layout


class Derivatives(NamedTuple):
    """For each point; the gradient and Hessian are with respect to a basis, if one was given."""

    value: Array
    gradient: Array
    hessian: Array


class Landscape(Protocol):
    """Anything that can be climbed. Points are rows of free coordinates.

    It may hold several data sets, and `sets` then says which one each point is for. A value that
    is not finite is -inf.
    """

    layout: Layout

    def values(self, points: Array, sets: Array | None = None) -> Array: ...

    def gradients(self, points: Array, sets: Array | None = None) -> tuple[Array, Array]: ...

    def derivatives(
        self, points: Array, sets: Array | None = None, basis: Array | None = None
    ) -> Derivatives: ...


class Likelihood(Landscape, Protocol):
    """A landscape that can also be searched and judged."""

    size: int
    n_rows: int
    n_observations: float

    @property
    def work(self) -> float:
        """What a Hessian costs, in rows times parameters."""

    @property
    def hessian_cost(self) -> int:
        """How many passes for a gradient a Hessian takes."""

    def partial_values(self, points: Array, sets: Array | None = None) -> tuple[Array, Array]:
        """The log-likelihood of the rows where it is finite, and the weight of the other rows."""

    def formula_error(self, points: Array, sets: Array | None = None) -> Array:
        """How far the values move when the sums inside the density round otherwise."""

    def samples(self, seed: int) -> Sequence["Likelihood"]:
        """Ever larger samples of the rows, on which early work is cheap. There may be none."""

    def sketch(self) -> "Likelihood":
        """A few rows, which are enough to tell a plausible start from a wild one."""

    def finer(self) -> "Likelihood | None":
        """The same with far more exact integrals, if its own are coarse."""

    def example_rows(self) -> Mapping[str, Array]:
        """Some rows of each column, as (rows, width), which show the data's scales."""

    def suggested_starts(self) -> Array:
        """The model's own starts, NaN where they are silent or not allowed."""

    def coefficients(self) -> Array:
        """Which coordinates act only through a linear predictor."""

    def event_totals(self) -> Mapping[str, float]:
        """For each parameter that is a yield, the number of events that it is a part of."""

    def has_one_maximum(self, point: Array) -> bool:
        """Whether the density's form rules out a maximum other than the one at this point."""

    def telling_starts(self, point: Array) -> Array | None:
        """If its form confines any other maximum to a few coordinates, starts far out in those."""

    def score_spread(self, point: Array, basis: Array) -> Array:
        """The scores' sum of squares along a maximum's basis: the identity, if the model fits."""

    def impossible(self, points: Array) -> DataError | ModelError:
        """The error for data that none of the points, the most promising first, could explain."""

    def not_differentiable(self, point: Array) -> ModelError:
        """The error for a model that is finite but cannot be climbed."""
