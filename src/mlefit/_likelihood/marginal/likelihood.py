"""The log-likelihood of a model with latent values."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NoReturn, cast

import numpy as np

from mlefit._backend.elimination import MOST_UPDATES, scatter
from mlefit._backend.function import RowFunction
from mlefit._backend.latent_kernels import Bound, latent_kernel
from mlefit._base import Array
from mlefit._data.table import Table
from mlefit._errors import DataError, ModelError, listing
from mlefit._likelihood.layout import Layout
from mlefit._likelihood.marginal.evaluation import Marginal
from mlefit._likelihood.marginal.integral import Integral
from mlefit._likelihood.marginal.joint import Factor, Joint
from mlefit._likelihood.marginal.modes import Modes, Surface
from mlefit._likelihood.marginal.priors import Prior
from mlefit._likelihood.reading import COPY, LOOKED_UP, Reading
from mlefit._likelihood.rows import RowLikelihood
from mlefit._likelihood.terms import Terms
from mlefit._trace.places import OUTSIDE

_SKETCH = 64  # rows
_SAMPLED_LEVELS, _SKETCHED_LEVELS = 48, 6  # at least
_GROUPS_PER_PARAMETER = 10  # without which their scores say little
_TELLING_STARTS, _FAR_IN_LOGS, _VANISHED = 6, 1.8, -8.0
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

    def use(self, nodes: int) -> None:
        self.nodes, self._samples = nodes, {}

    def locate(self) -> tuple[Array, Array]:
        """See `Reading.locate`."""
        numbers, positions = self.reading.locate(self.table.columns, self.n_rows)
        if len(rows := np.flatnonzero((positions == OUTSIDE).any(axis=0))):
            names, columns = self.reading.index_columns, self.table.columns
            raise DataError(
                f"Column {listing(map(repr, names))} gives an index outside a latent array in "
                f"{self.table.name_rows(rows)}; the first has "
                f"{listing(f'{name} = {columns[name][rows[0]]}' for name in names)}. Indexes run "
                "from 0 to one less than the length, even in a branch that is not used."
            )
        return numbers, positions

    def prior_factors(self, copies: int = 1) -> Iterator[Factor]:
        """The priors' terms, for so many copies of all the latent values."""
        for prior in self.priors:
            numbers, positions = prior.reading.locate({}, prior.length)
            if (positions == OUTSIDE).any():
                raise ModelError(f"The log_density of {prior.name!r} reads past the array's end.")
            inputs = prior.reading.inputs(moving=True)
            kernel = latent_kernel(RowFunction.of(prior.frozen, self.layout.pieces, inputs, False))
            reads = np.hstack([positions + k * self.reading.size for k in range(copies)])
            columns = {LOOKED_UP: np.tile(numbers, (copies, 1))}
            yield Factor(kernel, columns, None, reads, np.arange(reads.shape[1]))

    @property
    def standard(self) -> Array:
        """Which of all the latent values are standard normal."""
        plain = [own.log_density is None for own in self.model.latents.values()]
        return np.repeat(plain, np.diff([*self.reading.firsts.values(), self.reading.size]))

    @cached_property
    def joint(self) -> Joint:
        (numbers, positions), table = self.locate(), self.table
        if not len(positions):
            raise ModelError(f"{self.model.name} reads none of its latent values. Remove them.")
        if len(positions) ** 2 * self.n_rows > MOST_UPDATES:
            raise ModelError(
                f"Each row reads {len(positions):,} latent values, and their square times the rows "
                f"may be at most {MOST_UPDATES:,}. Pick each row's values by an index, as u[group]."
            )
        copies = table.columns.get(COPY, np.zeros(1, dtype=int))
        copies = copies - copies.min()
        columns, count = {**table.columns, LOOKED_UP: numbers}, int(copies.max()) + 1
        reads, rows = positions + copies * self.reading.size, np.arange(self.n_rows)
        data = Factor(latent_kernel(self.function), columns, table.weights, reads, rows)
        priors = list(self.prior_factors(count))
        if self.is_sample and priors:
            ends = np.array([*self.reading.firsts.values(), self.reading.size])
            lasts = np.array([positions[positions < end].max(initial=-1) for end in ends[1:]])
            reached = np.arange(ends[-1]) <= lasts.repeat(np.diff(ends))
            priors = [
                own.take(np.flatnonzero(reached[own.reads % ends[-1]].all(axis=0)))
                for own in priors
            ]
        return Joint.of([data, *priors], np.tile(self.standard, count))

    def _sample(self, table: Table) -> "MarginalLikelihood":
        sample = cast(MarginalLikelihood, super()._sample(table))
        sample.is_sample = True
        return sample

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

    def _places_in_joint(self) -> Array:
        """For each of all the latent values, its position among the joint's, or -1."""
        places = np.full(self.reading.size, -1)
        places[self.joint.origins] = np.arange(len(self.joint.origins))
        return places

    def modes(self, point: Array, rng: np.random.Generator | None = None) -> Array:
        """All the latent values' conditional modes; or with `rng`, a draw from around them."""

        def job(integral: Integral, _: Any, modes: Modes) -> Array:
            own = modes.factorization.coloured(noise[integral.joint.origins])
            return np.where(modes.found, (modes.values + own)[0], np.nan)

        noise = rng.normal(size=self.reading.size) if rng else np.zeros(self.reading.size)
        found = np.where(self.standard, noise, np.nan)
        found[self.joint.origins] = np.concatenate(self.marginal.at(point, job))
        return found

    def given_latent(self, point: Array, rng: np.random.Generator | None) -> RowLikelihood:
        modes, given = self.modes(point, rng), copy.copy(self)
        given.latent_values = modes[None]
        return given

    def drawn_afresh(self, point: Array, rng: np.random.Generator, count: int) -> Array:
        """Rows of all the latent values, from their own distribution."""
        noise = rng.normal(size=(count, self.reading.size))
        if not (factors := list(self.prior_factors())):
            return noise
        whole = Joint(factors, np.zeros(self.reading.size, int), self.standard, np.zeros(0, int))
        surface = Surface(whole, np.zeros((2, 0), dtype=int))
        bounds = surface.bind(point[None], self.layout.fixed)
        modes = surface.modes(bounds, 0 * noise[:1])
        if not (modes.found[0] and surface.is_normal(bounds, modes)):
            raise ModelError(
                f"Only normal latent values can be simulated, and {self.model.name} gives some "
                "another log_density. Transform standard normals within the density instead."
            )
        return np.concatenate([modes.values + modes.factorization.coloured(own) for own in noise])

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

    def posterior(self, point: Array, reads: Array) -> tuple[Array, Array]:
        """The modes of sets of latent values, given as (values, sets), and their covariances."""
        modes, places = self.modes(point), self._places_in_joint()[reads]
        pairs = np.array(np.broadcast_arrays(places[:, None], places))
        same = np.where(self.standard[reads], reads[:, None] == reads, np.nan)
        covariances, known = np.where(places < 0, same, 0), (pairs >= 0).all(axis=0)
        covariances[known] = self.marginal.covariances(
            point, modes[self.joint.origins], pairs[:, known]
        )
        return modes[reads], covariances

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
        order, parts = np.argsort(sets, kind="stable"), []
        for at in np.split(order, np.flatnonzero(np.diff(sets[order])) + 1):
            if (index := int(sets[at[0]])) not in self._sets:
                self._sets[index] = self.only(index)  # type: ignore[assignment]
            own = [b if b is None or b.ndim == 2 else b[at] for b in basis]
            parts.append(self._sets[index].row_totals(method, points[at], None, *own))
        return [np.concatenate(totals)[np.argsort(order)] for totals in zip(*parts)]

    def _rows_of_sample(self, size: int, rng: np.random.Generator) -> Array:
        return self._some_levels(size, _SAMPLED_LEVELS, rng)

    def _some_levels(self, size: int, fewest: int, rng: np.random.Generator) -> Array:
        """Whole groups if there are many, or else the rows that some levels of each kind share."""
        data, kinds = self.joint.factors[0], self.joint.groups[self.joint.factors[0].reads[:1]]
        ranks = np.zeros(self.n_rows)
        if self.n_groups < 2 * fewest:
            kinds = data.reads
            # What a prior ties together, as in a chain, is taken from its start.
            for reads in kinds if self.priors else ():
                ranks = np.maximum(ranks, reads - reads.min())
            kinds = kinds[: 0 if self.priors else None]
        for codes in kinds:
            levels, codes = np.unique(codes, return_inverse=True)
            # The values of one level are read together, so they are ranked alike.
            order = np.random.default_rng(rng.bit_generator.state["state"]["state"] + len(levels))
            own = order.permutation(len(levels))
            ranks = np.maximum(ranks, (own * (own >= fewest) / len(levels))[codes])
        return np.sort(data.rows[ranks <= np.partition(ranks, size)[size]])

    def sketch(self) -> RowLikelihood:
        rng = np.random.default_rng(0)
        rows = self._some_levels(min(_SKETCH, self.n_rows - 1), _SKETCHED_LEVELS, rng)
        sketch = self._sample(self.table.take(rows))
        sketch.nodes, sketch.rough = 1, True
        return sketch

    def variant(self, change: Any) -> None:
        return None

    def has_one_maximum(self, point: Array, concave: bool = False) -> bool:
        return False

    def telling_starts(self, point: Array) -> Array | None:
        """If the rows have one maximum without latent values, only the scales can add more."""
        plain, layout = self.given(np.zeros(self.reading.size)), self.layout
        scales = plain.gradients(point[None])[1][0] == 0
        if self.priors or self.terms or not layout.logarithmic[scales].all():
            return None
        entries = [
            k for own in np.flatnonzero(scales).tolist() for k in layout.entries_of(own, point)
        ]
        held = layout.fixed.copy()
        for at in layout.entries.slices.values():  # a correlation matrix is held whole
            if any(at.start <= k < at.stop for k in entries):
                held[at] = layout.natural(point)[at]
        rest = plain.with_layout(replace(layout, fixed=held))
        if rest.size != (~scales).sum() or not rest.has_one_maximum(point[~scales]):
            return None
        usual = np.vstack([self.suggested_starts(), point])[0]
        usual = np.where(scales & ~np.isnan(usual), usual, point)
        signs = np.random.default_rng(0).choice([-1, 1], (_TELLING_STARTS, self.size))
        signs[:2], signs[3::2] = [[-1], [1]], -signs[2::2]
        starts = np.unique(usual + _FAR_IN_LOGS * signs * scales, axis=0)
        return starts if (usual[scales] > _VANISHED).all() else None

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
        yield (
            slice(0, self.n_rows),
            self.row_scores(point) @ basis / self.table.row_weights[:, None],
        )

    def score_spread(self, point: Array, basis: Array) -> Array:
        if self.n_groups < _GROUPS_PER_PARAMETER * self.size:
            return self.information(point, basis)
        return (scores := self.group_scores(point) @ basis).T @ scores + self.penalty(point, basis)

    def example_rows(self) -> Mapping[str, Array]:
        codes = (*self.reading.index_columns, COPY)
        return {name: v for name, v in super().example_rows().items() if name not in codes}
