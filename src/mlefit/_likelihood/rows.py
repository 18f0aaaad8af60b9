"""The log-likelihood of one or many data sets, wherever their rows live."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from mlefit._backend import shape, xla_programs
from mlefit._backend.function import RowFunction, typed
from mlefit._backend.rows import Rows
from mlefit._backend.xla_rows import HOPELESS
from mlefit._base import Array
from mlefit._data.intake import regroup
from mlefit._data.sparse import dense_rows
from mlefit._data.table import Table
from mlefit._errors import DataError, ModelError
from mlefit._likelihood import differences, faults
from mlefit._likelihood.density import Density
from mlefit._likelihood.layout import Layout
from mlefit._likelihood.nudging import with_nudged_sums
from mlefit._likelihood.protocol import Derivatives
from mlefit._likelihood.terms import Terms
from mlefit._model.model import Model, call_by_name
from mlefit._trace.jaxprs import Jaxpr

_T = TypeVar("_T")
_SMALLEST_SAMPLE, _ROWS_PER_PARAMETER, _GROWTH = 1024, 8, 16
_NO_TERMS = Terms()
_SKETCH, _COSTLY_SKETCH = 128, 24  # rows
_EXAMPLE_NUMBERS = 2**15


class RowLikelihood:
    """Values and derivatives at points in the free coordinates of a layout.

    With `lengths`, the table holds several data sets end to end, and `sets` says which one each
    point is for. Values are -inf wherever they are not finite.
    """

    latent_values: Array = np.zeros((1, 0))  # that the model's rules are given

    def __init__(
        self,
        model: Model,
        layout: Layout,
        density: Density,
        table: Table,
        lengths: Array | None = None,
        terms: Terms = _NO_TERMS,
    ) -> None:
        self.model, self.layout, self.density, self.table = model, layout, density, table
        self.lengths, self.terms = lengths, terms
        self.sampling, self.weight_scale = table.sampling, table.weight_scale
        self.function = RowFunction.of(density.frozen, layout.pieces, density.inputs, model.joint)
        self.size = layout.size
        self.n_sets = 1 if lengths is None else len(lengths)
        self.n_rows = len(table)
        self.n_dropped = table.dropped
        self.largest_sample = self.n_rows // 8
        self._variants: dict[Density, RowLikelihood] = {}
        self._samples: dict[int, list[RowLikelihood]] = {}
        self.n_observations = table.n_observations
        if model.joint and (shape := self.function.shape):
            self.n_observations = shape[0]
        self.on_evaluation: Callable[[], object] = lambda: None
        self.evaluations = 0  # of derivatives
        self.differenced = False  # whether any came from finite differences

    @cached_property
    def rows(self) -> Rows:
        return Rows(self.function, self.table, self.lengths)

    @contextmanager
    def reporting(self, bar: AbstractContextManager[Callable[[], object]]) -> Iterator[None]:
        """Advance a progress bar with each pass over the rows."""
        try:
            with bar as self.on_evaluation:
                yield
        finally:
            self.on_evaluation = lambda: None

    @property
    def work(self) -> float:
        return self.n_rows * self.size

    @property
    def hessian_cost(self) -> int:
        return 1

    @property
    def has_scores(self) -> bool:
        """Whether the model gives separate contributions, and not only their total."""
        return not self.model.joint or bool(self.function.shape)

    @property
    def is_one_unit(self) -> bool:
        """Whether the data are one observation, or like a histogram's bins are no sample."""
        one = self.n_observations == self.n_sets or self.model.histogram_of is not None
        return one or not self.has_scores

    @property
    def parts(self) -> Mapping[str, "RowLikelihood"]:
        """The independent data sets that have a model each."""
        return {"": self}

    def with_parts(self, change: Callable[["RowLikelihood"], "RowLikelihood"]) -> "RowLikelihood":
        """The same model with each part changed, as to other rows."""
        return change(self)

    @property
    def has_groups(self) -> bool:
        return self.table.groups is not None

    @property
    def rows_held(self) -> float:
        """How many rows of one data set are in this memory."""
        return self.n_rows / self.n_sets

    @property
    def has_strata(self) -> bool:
        return self.table.strata is not None

    def need_memory(self, purpose: str) -> None:
        """Refuse work that needs all the rows in one memory, if they are not."""

    def digests(self) -> Mapping[str, str]:
        """A fingerprint of each column, by which to tell whether two fits share their data.

        It starts with the number of dimensions. The response comes first.
        """
        totals, columns = self.map(lambda part: part.table.checksums), self.table.columns
        return {
            name: f"{values.ndim}:{sum(total[name] for total in totals) % 2**64:016x}"
            for name, values in sorted(columns.items(), key=lambda c: c[0] != self.model.response)
        }

    def with_layout(self, layout: Layout) -> "RowLikelihood":
        """The same model and rows in other coordinates."""
        return self._like(layout, self.table, None, self.terms.with_layout(layout))

    def _like(self, layout: Layout, table: Table, lengths: Array | None, terms: Terms) -> Any:
        return RowLikelihood(self.model, layout, self.density, table, lengths, terms)

    def variant(self, change: Callable[[Density], Jaxpr | None]) -> "RowLikelihood | None":
        """The rows in memory under a rewritten density, or None if the change does not apply."""
        density = self.density.variant(change)
        if density is not None and density not in self._variants:
            own = RowLikelihood(self.model, self.layout, density, self.table, self.lengths)
            self._variants[density] = own
        return None if density is None else self._variants[density]

    def given_latent(self, point: Array, rng: np.random.Generator | None) -> "RowLikelihood":
        """With `latent_values` at their modes, or with `rng` drawn from around those."""
        return self

    def by_independent_groups(self) -> "RowLikelihood":
        """With clusters that keep together the rows that share latent values."""
        return self

    def with_groups(self, groups: Any) -> "RowLikelihood":
        """The same likelihood with cluster labels, given for the rows that the user passed."""
        return self.on(regroup(self.model, self.table, groups))

    def rows_as_groups(self) -> "RowLikelihood":
        """The same likelihood with each observation a cluster of its own."""
        self.need_memory("A part without clusters, beside one that has them,")
        if self.table.weights is not None:
            raise DataError(f"Give {self.model.name} clusters too, as it has weights.")
        labels = tuple(object() for _ in range(self.n_rows))
        return self.on(replace(self.table, groups=np.arange(self.n_rows), group_levels=labels))

    def _sample(self, table: Table) -> "RowLikelihood":
        sample = self.on(table)
        sample.terms = self.terms.scaled(sample.n_observations / self.n_observations)
        return sample

    def on(self, table: Table, lengths: Array | None = None) -> "RowLikelihood":
        """The same model on other rows."""
        likelihood = self._like(self.layout, table, lengths, self.terms)
        likelihood.on_evaluation = self.on_evaluation
        return likelihood

    def only(self, index: int) -> "RowLikelihood":
        """The likelihood of one data set."""
        if self.lengths is None:
            return self
        return self.on(self.table.take(np.arange(-self.lengths[index], 0) + self._ends[index]))

    @cached_property
    def _ends(self) -> Array:
        return np.cumsum(self.lengths)  # type: ignore[arg-type]

    def take(self, rows: Array) -> Table:
        """The rows at these sorted positions."""
        return self.table.take(rows)

    def samples(self, seed: int) -> list["RowLikelihood"]:
        """Ever larger samples, on which the early work is cheap. Each is spread over all rows."""
        smallest = max(_SMALLEST_SAMPLE, _ROWS_PER_PARAMETER * self.size)
        # A sparse design's rows are cheap beside its Hessian, and a sample would miss levels.
        if (
            self.model.joint
            or self.n_rows < 4 * smallest
            or self.function.is_sparse(self.table.columns)
        ):
            return []
        if seed not in self._samples:
            sizes = [self.largest_sample // _GROWTH**level for level in range(8)]
            sizes = [size for size in sizes if size >= 4 * smallest] + [smallest]
            rng, larger = np.random.default_rng(seed), self
            self._samples[seed] = []
            for size in sizes:
                if len(rows := larger._rows_of_sample(size, rng)) <= larger.n_rows / 2:
                    larger = self._sample(larger.take(rows))
                    self._samples[seed].insert(0, larger)
        return self._samples[seed]

    def _rows_of_sample(self, size: int, rng: np.random.Generator) -> Array:
        return ((np.arange(size) + rng.random(size)) * (self.n_rows / size)).astype(int)

    def spread(self, count: int) -> Array:
        """The positions of at most so many rows in memory, evenly spaced."""
        count = min(count, len(self.table))
        return np.arange(count) * (len(self.table) - 1) // max(count - 1, 1)

    def sketch(self) -> "RowLikelihood":
        count = _COSTLY_SKETCH if self.function.integrates_each_row else _SKETCH
        if self.model.joint or self.n_rows < 2 * count:
            return self
        return self._sample(self.table.take(self.spread(count)))

    def finer(self) -> "RowLikelihood | None":
        return None

    def example_rows(self) -> Mapping[str, Array]:
        rows = self.spread(
            min(_SMALLEST_SAMPLE, max(_SKETCH, _EXAMPLE_NUMBERS // self.table.width))
        )
        columns = dense_rows(self.table.columns, rows)
        return {name: values.reshape(len(rows), -1) for name, values in columns.items()}

    def suggested_starts(self) -> Array:
        layout, points = self.layout, []
        if self.model.start is not None:
            columns = {"weights": self.table.row_weights * self._scale(), **self.table.columns}
            given = call_by_name(self.model.start, columns)
            for start in [given] if isinstance(given, Mapping) else given:
                usable = {k: v for k, v in start.items() if self._can_start(k, v)}
                points.append(layout.free(layout.entries.read(usable, "The model's start")))
        return np.reshape(points, (len(points), self.size))

    def _can_start(self, name: str, value: Any) -> bool:
        """A rule that counts levels finds too few in a sample or a group that lacks some."""
        declared, shapes = self.model.parameters.get(name), self.layout.entries.shapes
        counted = declared and self.model.response in declared.shape and np.ndim(value)
        return bool(np.isfinite(value).all()) and not (counted and np.shape(value) != shapes[name])

    def _scale(self) -> float:
        """How many of the user's events one unit of weight in the table stands for."""
        return (
            self.n_observations / self.table.n_observations / self.terms.share if self.terms else 1
        )

    def event_totals(self) -> Mapping[str, float]:
        if not (yields := self.model.yields):
            return {}
        counts = 1 if self.model.is_extended else self.table.columns[self.model.response]
        return dict.fromkeys(yields, float((self.table.row_weights * counts).sum() * self._scale()))

    def reads(self) -> Array:
        """Which coordinates are of this model's own parameters."""
        pieces = self.layout.pieces
        return np.repeat(
            [p.name in self.model.parameters for p in pieces], [p.size for p in pieces]
        )

    def coefficients(self) -> Array:
        return self.function.coefficients

    def has_one_maximum(self, point: Array, concave: bool = False) -> bool:
        given = point, self.layout.fixed, self.layout.logarithmic, self.table.columns
        found = shape.has_one_maximum(
            self.function, *given, len(self.table), concave or bool(self.terms)
        )
        return found and self.terms.are_concave(point, self.layout)

    def telling_starts(self, point: Array) -> Array | None:
        return None

    def extreme_sets(self) -> Array:
        """The data sets that hold the least or the greatest of something that the kernel reads."""
        columns = shape.kernel_data(self.function, self.table.columns)
        rows = [end for values in columns for end in (values.argmin(), values.argmax())]
        return np.searchsorted(self._ends, rows, side="right")

    def score_spread(self, point: Array, basis: Array) -> Array:
        def total(part: RowLikelihood) -> Array:
            weights, blocks = part.table.weights, part.scores(point, basis)
            squares = [(s.T if weights is None else s.T * weights[at]) @ s for at, s in blocks]
            return np.sum(squares, axis=0)

        if not self.has_scores or self.n_observations == 1:
            return self.information(point, basis)
        return np.sum(self.map(total), axis=0) + self.penalty(point, basis)

    def information(self, point: Array, basis: Array) -> Array:
        """Minus the Hessian, along a basis."""
        return -self.derivatives(point[None], None, basis[None]).hessian[0]

    def penalty(self, point: Array, basis: Array | None = None) -> Any:
        """See `Terms.penalty`."""
        return self.terms.penalty(point, self.layout.fixed, basis)

    def known_information(self, point: Array, basis: Array) -> Any:
        """The part of the information that no row's score shows."""
        return self.penalty(point, basis)

    def formula_error(self, points: Array, sets: Array | None = None) -> Array:
        if not len(points):
            return np.zeros(0)

        def total(part: RowLikelihood) -> tuple[Array, Array]:
            return part.variant(with_nudged_sums).partial_values(points, sets)  # type: ignore[union-attr]

        values, impossible = self.row_totals("values", points, sets)
        moved, lost = np.sum(self.map(total), axis=0)
        # On the edge of a support a nudge makes a row or two impossible, which loses no digits.
        edge = (lost > 0) & (lost < self.n_observations / self.n_sets / 4)
        return np.where(edge | (impossible > 0) | ~np.isfinite(values), 0, np.abs(moved - values))

    def impossible(self, points: Array) -> DataError | ModelError:
        if self.terms and not self.row_totals("values", points, None)[1].all():
            return self.impossible_penalty()
        return faults.impossible_rows(self, points)

    def impossible_penalty(self) -> ModelError:
        return ModelError(
            f"The penalty of {self.model.name} is not finite at any value tried that the data "
            "allow. Check its formula, or give a start at which it is finite."
        )

    def explain_derivatives(self, point: Array) -> str:
        return faults.explain_derivatives(self, point)

    def not_differentiable(self, point: Array) -> ModelError:
        return ModelError(f"{self.explain_derivatives(point)}.")

    def map(self, function: Callable[["RowLikelihood"], _T]) -> list[_T]:
        """Apply a function to each part of the rows that is in one memory, in order."""
        return [function(self)]

    def row_totals(self, method: str, points: Array, *rest: Array | None) -> Sequence[Array]:
        """See `Rows.total`."""
        return self.rows.total(method, points, self.layout.fixed, *rest)

    def total(self, method: str, points: Array, *rest: Array | None) -> Sequence[Array]:
        """Those, with the terms that count once."""
        sums = self.row_totals(method, points, *rest)
        return self.terms.added(sums, method, points, self.layout.fixed, *rest[1:])

    def partial_values(self, points: Array, sets: Array | None = None) -> tuple[Array, Array]:
        """The log-likelihood of the rows where it is finite, and the weight of the other rows."""
        if not len(points):
            return np.zeros(0), np.zeros(0)
        self.on_evaluation()
        values, impossible = self.total("values", points, sets)
        return np.where(np.isfinite(values), values, -np.inf), impossible

    def values(self, points: Array, sets: Array | None = None) -> Array:
        """The log-likelihood at each point."""
        values, impossible = self.partial_values(points, sets)
        values[impossible > 0] = -np.inf
        return values

    def gradients(self, points: Array, sets: Array | None = None) -> tuple[Array, Array]:
        """The log-likelihood and its gradient."""
        value, gradient = self._differentiate("gradients", points, sets)
        return value, gradient

    def derivatives(
        self, points: Array, sets: Array | None = None, basis: Array | None = None
    ) -> Derivatives:
        """The log-likelihood, gradient and Hessian.

        Differentiating along a basis that nearly whitens the Hessian loses digits in proportion
        to the design's condition number, where transforming the plain Hessian loses its square.
        """
        value, gradient, hessian = self._differentiate("hessians", points, sets, basis)
        if basis is None:
            return Derivatives(value, gradient, hessian)
        hessian = basis.mT @ hessian
        return Derivatives(value, (gradient[:, None] @ basis)[:, 0], (hessian + hessian.mT) / 2)

    def _differentiate(
        self, method: str, points: Array, sets: Array | None, *basis: Any
    ) -> Sequence[Array]:
        """The sums, with finite differences wherever there is a value but no derivative."""
        self.on_evaluation()
        self.evaluations += len(points)
        value, *slopes = sums = self.total(method, points, sets, *basis)
        if math.isfinite(sum(part.sum() for part in sums)):
            return sums
        lacking = np.any(
            [np.isnan(part).reshape(len(part), -1).any(axis=1) for part in slopes], axis=0
        )
        if np.isnan(value).all() and lacking.all():  # as when JAX has refused every mode
            value[:] = self.values(points, sets)
        lacking &= (value > HOPELESS) & (value < np.inf) & ~self.layout.extreme(points).any(axis=1)
        if lacking.any():
            lacking &= ~self.layout.at_last_digits(points).any(axis=1)
        for k in np.flatnonzero(lacking) if self.size <= differences.MOST_PARAMETERS else ():
            own = [b if b is None or b.ndim == 2 else b[k] for b in basis]
            found = self._by_differences(points[k], None if sets is None else sets[k], *own)
            for part, estimate in zip(slopes, found):
                part[k] = estimate
        value[~np.isfinite(value)] = -np.inf
        return sums

    def _by_differences(self, point: Array, index: int | None, *basis: Any) -> Sequence[Array]:
        def values(points: Array) -> Array:
            return self.values(points, None if index is None else np.full(len(points), index))

        self.differenced = True
        wanted = [np.eye(self.size) if own is None else own for own in basis]
        return differences.derivatives(values, point, self.layout.logarithmic, *wanted)

    def traced(self, point: Any) -> Any:
        """The log-likelihood as a JAX function."""
        return self.traced_rows(point) + self.terms.traced(point, self.layout.fixed)

    def traced_rows(self, point: Any) -> Any:
        self.need_memory("An optimizer that traces the objective, as optax's line searches do,")
        columns = [typed(self.table.columns[c.name], c.dtype) for c in self.density.columns]
        weights = self.table.row_weights
        return xla_programs.total(self.function, point, self.layout.fixed, columns, weights)

    def _units(self) -> tuple[Mapping[str, Any], int]:
        """The columns and their length, where a joint model has all its data in one row."""
        if not self.model.joint:
            return self.table.columns, len(self.table)
        return {
            c.name: typed(self.table.columns[c.name], c.dtype)[None] for c in self.density.columns
        }, 1

    def contributions(self, point: Array) -> Array:
        """The log-density of each row in memory."""
        return self.function.values(point[None], self.layout.fixed, *self._units()).ravel()

    def scores(self, point: Array, basis: Array) -> Iterator[tuple[slice, Array]]:
        """Each row's derivative along the columns of `basis`, block by block."""
        done = 0
        for _, slopes in self.function.slopes(point, self.layout.fixed, *self._units(), basis):
            if not np.isfinite(slopes).all():
                break
            scores = slopes.reshape(len(slopes) * slopes.shape[1], basis.shape[1])
            yield slice(done, done + len(scores)), scores
            done += len(scores)
        else:
            return

        def rows(points: Array) -> Array:
            return np.array([self.contributions(at)[done:] for at in points])

        moves = differences.moves_for(self.values, point, basis, self.layout.logarithmic)
        lengths = np.linalg.norm(moves, axis=1) / np.linalg.norm(basis, axis=0)
        scores = differences.slopes(rows, point, moves).T / lengths
        yield slice(done, done + len(scores)), scores
