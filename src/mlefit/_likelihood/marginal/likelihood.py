"""The log-likelihood of a model with latent values."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NoReturn, cast

import numpy as np

from mlefit._backend.elimination import scatter
from mlefit._backend.latent_kernels import Bound
from mlefit._base import Array, members
from mlefit._data.table import Table
from mlefit._errors import DataError, ModelError
from mlefit._likelihood.layout import Layout
from mlefit._likelihood.marginal import searching
from mlefit._likelihood.marginal.conditional import modes_at
from mlefit._likelihood.marginal.evaluation import Marginal
from mlefit._likelihood.marginal.factors import joint_of
from mlefit._likelihood.marginal.integral import MOST_IN_QUADRATURE, Integral
from mlefit._likelihood.marginal.joint import Joint
from mlefit._likelihood.marginal.modes import Modes
from mlefit._likelihood.marginal.priors import Prior
from mlefit._likelihood.reading import COPY, Reading
from mlefit._likelihood.rows import RowLikelihood
from mlefit._likelihood.terms import Terms

# For groups of one, two and three values.
_LADDERS = (5, 9, 17, 33, 65, 129, 257), (3, 5, 9, 15, 25, 41, 65), (3, 5, 9, 15, 23)
_SKETCH = 64  # rows
_SAMPLED_LEVELS, _SKETCHED_LEVELS = 48, 6  # at least
_GROUPS_PER_PARAMETER = 10  # without which their scores say little
_INNER_STEPS = 8  # passes that a gradient takes, beside those at the nodes
_INNER_NOISE = 1e-10  # that the modes' last digits leave in the value, for each latent value


class MarginalLikelihood(RowLikelihood):
    """`nodes` is the number for each latent value; one means Laplace's approximation.

    A row's score is its share in its group's, and means nothing by itself.
    """

    priors: Sequence[Prior] = ()
    nodes = 1
    chosen = False  # whether the user gave that number
    is_sample = False  # whose priors end where its rows do
    rough = False  # whether values serve only to rank starts

    @property
    def reading(self) -> Reading:
        assert self.density.reading is not None
        return self.density.reading

    def _like(self, layout: Layout, table: Table, lengths: Array | None, terms: Terms) -> Any:
        other = MarginalLikelihood(self.model, layout, self.density, table, lengths, terms)
        other.priors, other.nodes, other.chosen = self.priors, self.nodes, self.chosen
        return other

    @property
    def width(self) -> int:
        """The most latent values in one group."""
        return int(self.joint.sizes.max())

    @property
    def work(self) -> float:
        width = self.width if self.nodes > 1 else 0
        return super().work * (_INNER_STEPS + self.nodes**width)

    @property
    def hessian_cost(self) -> int:
        return 1 + self.size

    @property
    def ladder(self) -> tuple[int, ...]:
        """The numbers of nodes that are tried."""
        by_laplace = self.is_exact or self.width > MOST_IN_QUADRATURE
        return (1,) if by_laplace else _LADDERS[self.width - 1]

    def use(self, nodes: int) -> None:
        self.nodes, self._samples = nodes, {}

    def with_nodes(self, nodes: int) -> "MarginalLikelihood":
        other = copy.copy(self)
        other.use(nodes)
        return other

    def finer(self) -> RowLikelihood | None:
        """With an even number of nodes: a central one overrates a steep rise beside the mode."""
        above = [nodes - 1 for nodes in self.ladder if nodes - 1 > self.nodes][:2]
        return self.with_nodes(above[-1]) if above and self.nodes > 1 and not self.chosen else None

    @property
    def standard(self) -> Array:
        """Which of all the latent values are standard normal."""
        plain = [own.log_density is None for own in self.model.latents.values()]
        return np.repeat(plain, np.diff([*self.reading.firsts.values(), self.reading.size]))

    def _sample(self, table: Table) -> "MarginalLikelihood":
        sample = cast(MarginalLikelihood, super()._sample(table))
        sample.is_sample = True
        return sample

    @cached_property
    def joint(self) -> Joint:
        return joint_of(self)

    @cached_property
    def marginal(self) -> Marginal:
        return Marginal(self.joint, self.layout, self.rough)

    @property
    def n_groups(self) -> int:
        """The number of independent ones."""
        return int(self.joint.groups[-1]) + 1

    @property
    def is_exact(self) -> bool:
        """Whether the joint density is normal in the latent values, so that one node is enough."""
        return all(factor.kernel.quadratic for factor in self.joint.factors)

    def given_latent(self, point: Array, rng: np.random.Generator | None) -> RowLikelihood:
        modes, given = modes_at(self, point, rng), copy.copy(self)
        given.latent_values = modes[None]
        return given

    def by_independent_groups(self) -> RowLikelihood:
        table, groups = self.table, self.joint.row_groups
        if self.n_groups < 2:
            raise ModelError(
                f"The latent values of {self.model.name} tie all its rows together, which leaves "
                "no independent groups for robust errors or resampling. Use the default errors, "
                'or bootstrap(kind="parametric").'
            )
        if table.groups is None:
            labels = tuple(object() for _ in range(self.n_groups))
            return self.on(replace(table, groups=groups, group_levels=labels))
        clusters = np.empty(self.n_groups, dtype=int)
        clusters[groups] = table.groups
        if len(rows := np.flatnonzero(clusters[groups] != table.groups)):
            raise DataError(
                f"Rows that share latent values must be in one cluster, unlike "
                f'{table.name_rows(rows)}. Use covariance="sandwich" to cluster by those groups.'
            )
        return self

    @cached_property
    def _sets(self) -> dict[int, "MarginalLikelihood"]:
        return {}

    def row_totals(self, method: str, points: Array, *rest: Array | None) -> Sequence[Array]:
        sets, *basis = rest
        if self.lengths is not None and sets is not None:
            return self._by_set(method, points, sets, *basis)
        if method == "hessians":
            return self.marginal.hessians(points, self.nodes, basis[0])
        found = self.marginal.totals(points, self.nodes, sloped=method == "gradients")
        if method == "gradients":
            return found[:, 0], found[:, 1:]
        return found[:, 0], self.n_observations * ~np.isfinite(found[:, 0])

    def _by_set(self, method: str, points: Array, sets: Array, *basis: Any) -> Sequence[Array]:
        places, parts = members(sets), []
        for at in places:
            if (index := int(sets[at[0]])) not in self._sets:
                self._sets[index] = self.only(index)  # type: ignore[assignment]
            own = [b if b is None or b.ndim == 2 else b[at] for b in basis]
            parts.append(self._sets[index].row_totals(method, points[at], None, *own))
        order = np.argsort(np.concatenate(places))
        return [np.concatenate(totals)[order] for totals in zip(*parts)]

    def _rows_of_sample(self, size: int, rng: np.random.Generator) -> Array:
        return searching.some_levels(self, size, _SAMPLED_LEVELS, int(rng.integers(2**32)))

    def sketch(self) -> "MarginalLikelihood":
        rows = searching.some_levels(self, min(_SKETCH, self.n_rows - 1), _SKETCHED_LEVELS, 0)
        sketch = self._sample(self.table.take(rows))
        sketch.nodes, sketch.rough = 1, True
        return sketch

    def variant(self, change: Any) -> None:
        return None

    def has_one_maximum(self, point: Array, concave: bool = False) -> bool:
        return False

    def telling_starts(self, point: Array) -> Array | None:
        return searching.telling_starts(self, point)

    def extreme_sets(self) -> Array:
        return np.zeros(0, dtype=int)

    def formula_error(self, points: Array, sets: Array | None = None) -> Array:
        return np.full(len(points), _INNER_NOISE * np.sqrt(min(self.reading.size, self.n_rows)))

    def given(self, values: Array) -> RowLikelihood:
        """The likelihood of the rows, if all the latent values are these."""
        columns = self.reading.given(self.table.columns, self.n_rows, values[None])
        density = replace(self.density, columns=self.reading.inputs(moving=False), reading=None)
        model = self.model.replace(parameters=self.model.estimated)
        return RowLikelihood(model, self.layout, density, replace(self.table, columns=columns))

    @property
    def has_scores(self) -> bool:
        return self.n_groups > 1

    def contributions(self, point: Array) -> Array:
        """With the latent values at zero, which is enough to show a row that is impossible."""
        return self.given(np.zeros(self.reading.size)).contributions(point)

    def impossible(self, points: Array) -> DataError | ModelError:
        plain = self.given(np.zeros(self.reading.size))
        if not np.isfinite(plain.values(points)).any():
            return plain.impossible(points)
        return ModelError(self.explain_derivatives(points[0]) + ".")

    def explain_derivatives(self, point: Array) -> str:
        return (
            f"The latent values of {self.model.name} have no smooth mode. The density, and any "
            "log_density of theirs, must be finite at zero, have three derivatives in them, and "
            "fall away on all sides. For positive values, make the log latent"
        )

    def traced_rows(self, point: Any) -> NoReturn:
        raise ModelError(
            "An optimizer that traces the objective, as optax's line searches do, cannot integrate "
            "latent values. Use the default."
        )

    def row_scores(self, point: Array) -> Array:
        """In the coordinates. A prior's part in a group's score goes to the group's first row."""

        def job(integral: Integral, bounds: Sequence[Bound], modes: Modes) -> Array:
            slopes = integral.evaluate(bounds, modes, self.nodes, True)[1]
            data, *priors = (bound.by_row(own) for bound, own in zip(bounds, slopes))
            firsts = np.searchsorted(integral.row_groups[0], np.arange(integral.count))
            for groups, own in zip(integral.row_groups[1:], priors):
                data[firsts] += scatter(groups, own.T, integral.count).T
            return data

        found = np.empty((self.n_rows, self.size))
        found[self.joint.factors[0].rows] = np.concatenate(self.marginal.at(point, job))
        return found

    def group_scores(self, point: Array) -> Array:
        return scatter(self.joint.row_groups, self.row_scores(point).T, self.n_groups).T

    def scores(self, point: Array, basis: Array) -> Iterator[tuple[slice, Array]]:
        scores = self.row_scores(point) @ basis
        yield slice(0, self.n_rows), scores / self.table.row_weights[:, None]

    def score_spread(self, point: Array, basis: Array) -> Array:
        if self.n_groups < _GROUPS_PER_PARAMETER * self.size:
            return self.information(point, basis)
        return (scores := self.group_scores(point) @ basis).T @ scores + self.penalty(point, basis)

    def example_rows(self) -> Mapping[str, Array]:
        codes = (*self.reading.index_columns, COPY)
        return {name: v for name, v in super().example_rows().items() if name not in codes}
