"""The log-likelihood of one or many data sets, wherever their rows live."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mlefit._base import Array
from mlefit._data.intake import regroup
from mlefit._data.table import Table
from mlefit._declare.model import Model
from mlefit._errors import DataError, ModelError
from mlefit._problem import differences, sprint
from mlefit._problem.layout import Layout
from mlefit._problem.programs import MODES, Density, Task
from mlefit._problem.rows import Blocks, Tiles
from mlefit._problem.tracing import trace_density

_T = TypeVar("_T")
_GROWTH = 16
_HOPELESS = -1e30  # below this, NaN derivatives are plain overflow


class Derivatives(NamedTuple):
    """For each point; the gradient and Hessian are with respect to a basis, if one was given."""

    value: Array
    gradient: Array
    hessian: Array


def _unpacked(sums: Array, size: int, basis: Array | None) -> Derivatives:
    gradient, hessian = sums[:, 1 : 1 + size], sums[:, 1 + size :].reshape(len(sums), size, size)
    if basis is not None:
        gradient, hessian = (gradient[:, None] @ basis)[:, 0], hessian @ basis
    return Derivatives(sums[:, 0], gradient, (hessian + hessian.mT) / 2)


class Problem:
    """Values and derivatives at points in the free coordinates of a layout.

    With `lengths`, the table holds several data sets end to end, and `sets` says which one each
    point is for. Values are -inf wherever they are not finite.
    """

    def __init__(
        self,
        model: Model,
        layout: Layout,
        density: Density,
        table: Table,
        lengths: Array | None = None,
    ) -> None:
        self.model, self.layout, self.density, self.table = model, layout, density, table
        self.lengths = lengths
        self.size = layout.size
        self.n_sets = 1 if lengths is None else len(lengths)
        self.n_rows = len(table)
        self.n_dropped = table.dropped
        self.largest_sample = 0 if model.joint else self.n_rows // 8
        self._samples: dict[int, list[Problem]] = {}
        self.n_observations = table.n_observations
        if model.joint and (shape := density.jaxpr.out_avals[0].shape):
            self.n_observations = shape[0]
        self.on_evaluation: Callable[[], object] = lambda: None
        self.evaluations = 0  # of derivatives
        self.differenced = False  # whether any came from finite differences

    @cached_property
    def rows(self) -> Blocks | Tiles:
        if self.lengths is None:
            return Blocks(self.density, self.table)
        return Tiles(self.density, self.table, self.lengths)

    @contextmanager
    def reporting(self, bar: AbstractContextManager[Callable[[], object]]) -> Iterator[None]:
        """Advance a progress bar with each pass over the rows."""
        try:
            with bar as self.on_evaluation:
                yield
        finally:
            self.on_evaluation = lambda: None

    @property
    def has_scores(self) -> bool:
        """Whether the model gives separate contributions, and not only their total."""
        return not self.model.joint or bool(self.density.jaxpr.out_avals[0].shape)

    @property
    def has_groups(self) -> bool:
        return self.table.groups is not None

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

    def with_layout(self, layout: Layout) -> "Problem":
        """The same model and rows in other coordinates."""
        return Problem(
            self.model, layout, trace_density(self.model, layout, self.table), self.table
        )

    def with_groups(self, groups: Any) -> "Problem":
        """The same problem with cluster labels, given for the rows that the user passed."""
        return self.on(regroup(self.model, self.table, groups))

    def on(self, table: Table, lengths: Array | None = None) -> "Problem":
        """The same model on other rows."""
        problem = Problem(self.model, self.layout, self.density, table, lengths)
        problem.on_evaluation = self.on_evaluation
        return problem

    def select(self, sets: Array) -> "Problem":
        """The problem of some of the data sets."""
        if self.lengths is None:
            return self
        lengths = self.lengths[sets]
        shift = (np.cumsum(self.lengths)[sets] - np.cumsum(lengths)).repeat(lengths)
        return self.on(self.table.take(np.arange(lengths.sum()) + shift), lengths)

    def only(self, index: int) -> "Problem":
        """The problem of one data set."""
        return self if self.lengths is None else self.on(self.select(np.array([index])).table)

    def take(self, rows: Array) -> Table:
        """The rows at these sorted positions."""
        return self.table.take(rows)

    def samples(self, seed: int) -> list["Problem"]:
        """Ever larger samples, on which the early work is cheap. Each is spread over all rows."""
        smallest = 1024 * 2 ** max(0, (self.size - 1).bit_length() - 5)
        if self.largest_sample < smallest:
            return []
        if seed not in self._samples:
            sizes = [self.largest_sample // _GROWTH**level for level in range(8)]
            sizes = [size for size in sizes if size >= 4 * smallest] + [smallest]
            rng, larger = np.random.default_rng(seed), self
            self._samples[seed] = []
            for size in sizes:
                rows = (np.arange(size) + rng.random(size)) * (larger.n_rows / size)
                larger = self.on(larger.take(rows.astype(int)))
                self._samples[seed].insert(0, larger)
        return self._samples[seed]

    def map(self, function: Callable[["Problem"], _T]) -> list[_T]:
        """Apply a function to each part of the rows that is in one memory, in order."""
        return [function(self)]

    def pack(self, points: Array, basis: Array | None = None) -> Array:
        """Points with the fixed values and a basis, as programs take them."""
        start = self.size + len(self.layout.fixed)
        packed = np.empty((len(points), start + (0 if basis is None else self.size**2)))
        packed[:, : self.size], packed[:, self.size : start] = points, self.layout.fixed
        if basis is not None:
            packed[:, start:] = basis.mT.reshape(*basis.shape[:-2], self.size**2)
        return packed

    def total(self, task: Task, packed: Array, sets: Array | None) -> Array:
        """A task's sum over rows."""
        self.on_evaluation()
        self.evaluations += len(packed) * (task.kind != "value")
        return self._sum(task, packed, sets)

    def _sum(self, task: Task, packed: Array, sets: Array | None) -> Array:
        return self.rows.total(self.density, task, packed, sets)  # type: ignore[arg-type]

    def partial_values(self, points: Array, sets: Array | None = None) -> tuple[Array, Array]:
        """The log-likelihood of the rows where it is finite, and the number of other rows."""
        if not len(points):
            return np.zeros(0), np.zeros(0)
        sums = self.total(Task("value"), self.pack(points), sets)
        return np.where(np.isfinite(sums[:, 0]), sums[:, 0], -np.inf), sums[:, 1]

    def values(self, points: Array, sets: Array | None = None) -> Array:
        """The log-likelihood at each point."""
        values, impossible = self.partial_values(points, sets)
        return np.where(impossible > 0, -np.inf, values)

    def gradients(self, points: Array, sets: Array | None = None) -> tuple[Array, Array]:
        """The log-likelihood and its gradient."""
        sums = self._differentiate("gradient", points, sets, None)
        return sums[:, 0], sums[:, 1:]

    def derivatives(
        self, points: Array, sets: Array | None = None, basis: Array | None = None
    ) -> Derivatives:
        """The log-likelihood, gradient and Hessian.

        Differentiating along a basis that nearly whitens the Hessian loses digits in proportion
        to the design's condition number, where transforming the plain Hessian loses its square.
        """
        size = self.size
        sums = self._differentiate(
            "hessian", points, sets, np.eye(size) if basis is None else basis
        )
        return _unpacked(sums, size, basis)

    def sprint(self, starts: Array) -> tuple[Array, Derivatives | None]:
        """Move each start to where plain Newton steps converge, if they quickly do.

        The derivatives there come too, if every start converged.
        """
        task, size = Task("hessian"), self.size
        if not self.sprints or task in self.density.unavailable:
            return starts, None
        assert isinstance(self.rows, Blocks)
        plan = np.append(float(sprint.MOST_STEPS), self.layout.logarithmic)
        try:
            found = self.rows.sprint(task, self.pack(starts, np.eye(size)), plan)
        except (NotImplementedError, TypeError, ValueError):
            return starts, None  # the ordinary call that follows records why
        sums, points, counts = found[:, : -size - 1], found[:, -size - 1 : -1], found[:, -1:]
        self.evaluations += int(np.abs(counts).sum())
        if (counts < 0).any():
            return np.where(counts < 0, starts, points), None
        return points, _unpacked(sums, size, None)

    @property
    def sprints(self) -> bool:
        rows = self.rows
        return isinstance(rows, Blocks) and rows.sprints and self.n_rows <= rows.length

    def _differentiate(
        self, kind: str, points: Array, sets: Array | None, basis: Array | None
    ) -> Array:
        packed = self.pack(points, basis)
        sums = np.full(
            (len(points), 1 + self.size * (1 if basis is None else 1 + self.size)), np.nan
        )
        wanted = np.arange(len(points))
        for task in self._tasks(kind):
            try:
                sums[wanted] = self.total(
                    task, packed[wanted], None if sets is None else sets[wanted]
                )
            except (DataError, ModelError):
                raise
            except (NotImplementedError, TypeError, ValueError) as error:
                self.density.unavailable[task] = str(error)
                continue
            if np.isfinite(sums).all():
                return sums
            plausible = (sums[:, 0] > _HOPELESS) & (sums[:, 0] < np.inf)
            wanted = np.flatnonzero(plausible & np.isnan(sums).any(axis=1))
            if not len(wanted):
                break
        for k in wanted:
            own = basis[k] if basis is not None and basis.ndim == 3 else basis
            sums[k] = self._by_differences(points[k], None if sets is None else sets[k], own)
        sums[~np.isfinite(sums[:, 0]), 0] = -np.inf
        return sums

    def _tasks(self, kind: str) -> Iterator[Task]:
        """The ways to differentiate that are still worth trying."""
        for mode in MODES:
            task = Task(kind, mode)
            redundant = mode == MODES[-1] and Task(kind) not in self.density.unavailable
            if task not in self.density.unavailable and not redundant:
                yield task

    def _by_differences(self, point: Array, index: int | None, basis: Array | None) -> Array:
        def values(points: Array) -> Array:
            return self.values(points, None if index is None else np.full(len(points), index))

        value, size = values(point[None]), self.size
        overflowing = not value[0] > _HOPELESS or self.layout.extreme(point).any()
        if size > differences.MOST_PARAMETERS or overflowing:
            return np.r_[value, np.full(size * (1 if basis is None else 1 + size), np.nan)]
        self.differenced = True
        return np.r_[value, differences.derivatives(values, point, basis, self.layout.logarithmic)]

    def traced(self, point: Any) -> Any:
        """The log-likelihood as a JAX function."""
        self.need_memory("An optimizer that traces the objective, as optax's line searches do,")
        columns = [self.table.columns[k].astype(kind) for k, kind in self.density.types.items()]
        weights = 1.0 if self.table.weights is None else self.table.weights
        return self.density.total(point, self.layout.fixed, columns, weights)

    def contributions(self, point: Array, density: Density | None = None) -> Array:
        """The log-density of each row in memory."""
        assert isinstance(self.rows, Blocks)
        blocks = self.rows.each(density or self.density, Task("rows"), self.pack(point[None])[0])
        return np.concatenate([values for _, values in blocks])

    def scores(self, point: Array, basis: Array) -> Iterator[tuple[slice, Array]]:
        """Each row's derivative along the columns of `basis`, block by block."""
        assert isinstance(self.rows, Blocks)
        packed, done = self.pack(point[None])[0], 0
        tasks = list(self._tasks("scores"))
        # A joint model's reverse-mode Jacobian would take one pass for every row.
        for task in sorted(tasks, key=lambda task: self.model.joint and task.mode != "forward"):
            try:
                for at, scores in self.rows.each(self.density, task, packed):
                    if at.start < done:
                        continue
                    if not np.isfinite(scores).all():
                        break
                    done = at.stop
                    yield at, scores @ basis
                else:
                    return
            except (NotImplementedError, TypeError, ValueError) as error:
                self.density.unavailable[task] = str(error)

        def rows(points: Array) -> Array:
            return np.array([self.contributions(at)[done:] for at in points])

        moves = differences.moves_for(self.values, point, basis, self.layout.logarithmic)
        lengths = np.linalg.norm(moves, axis=1) / np.linalg.norm(basis, axis=0)
        scores = differences.slopes(rows, point, moves).T / lengths
        yield slice(done, done + len(scores)), scores
