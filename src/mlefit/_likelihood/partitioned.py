"""A likelihood whose rows are Dask partitions, read afresh on every pass."""

import functools
import pickle
import sys
import sysconfig
import uuid
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from mlefit._base import Array, double_precision
from mlefit._data import partitions, pooling
from mlefit._data.intake import Labels, read_table, shaping
from mlefit._data.levels import Levels
from mlefit._data.table import Table
from mlefit._errors import DataError, import_extra
from mlefit._likelihood.density import Density, check_types, trace_density
from mlefit._likelihood.layout import Layout
from mlefit._likelihood.rows import RowLikelihood
from mlefit._likelihood.terms import Terms
from mlefit._model.model import Model

_T = TypeVar("_T")
_FAN_IN = 8
_LARGEST_SAMPLE = 2**22  # numbers

# A scheduler that runs in this process uses the fit's own trace, and needs no second one.
_densities: weakref.WeakValueDictionary[str, Density] = weakref.WeakValueDictionary()
_recent: list[Density] = []  # keeps a worker's traces alive between passes


def shipped(item: Any) -> bytes:
    """Pickle the user's own modules by value: a worker's copy may be absent or out of date."""
    cloudpickle = import_extra("cloudpickle", "dask")
    installed = (sys.base_prefix, *(sysconfig.get_path(name) for name in ("purelib", "platlib")))
    registered = cloudpickle.list_registry_pickle_by_value()
    own = [
        module
        for name, module in list(sys.modules.items())
        if (path := vars(module).get("__file__") if hasattr(module, "__dict__") else None)
        and not (path.startswith(installed) or "site-packages" in path)
        and name.partition(".")[0] != "mlefit"
        and name == module.__name__
        and name not in registered
    ]
    try:
        for module in own:
            cloudpickle.register_pickle_by_value(module)
        return cloudpickle.dumps(item)
    finally:
        for module in own:
            cloudpickle.unregister_pickle_by_value(module)


@dataclass(frozen=True)
class _Job:
    """What a task needs besides its partition. It travels as bytes, to be opened in 64-bit mode."""

    token: str
    payload: bytes  # the model as it was when the fit began, and the arguments of `read_table`
    layout: bytes | None = None
    weight_scale: float = 1.0

    @double_precision
    def run(self, part: Any, index: int, function: Callable[[Any], _T]) -> _T | None:
        """Apply a function to a partition's likelihood, or to its table if it has no layout."""
        model, reading = opened(self.payload)
        place = f" of partition {index}"
        _, table = read_table(model, part, **reading, place=place, allow_empty=True)
        table = replace(table, source=None)
        table = table.scaled(self.weight_scale) if table.sampling else table
        if self.layout is None:
            return function(table)
        layout = opened(self.layout)
        if not len(table):
            return None
        if (density := _densities.get(self.token)) is None:
            density = _densities[self.token] = trace_density(model, layout, table)
            _recent[:] = [*_recent[-7:], density]
        check_types(model, density, table)
        return function(RowLikelihood(model, layout, density, table))


opened = functools.lru_cache(maxsize=8)(pickle.loads)


def _sum(*parts: Sequence[Array] | None) -> Sequence[Array] | None:
    present = [part for part in parts if part is not None]
    return [functools.reduce(np.add, sums) for sums in zip(*present)] or None


@double_precision
def _survey(payload: bytes, part: Any, index: int) -> pooling.Survey | None:
    model, options = opened(payload)
    return pooling.survey(model, part, **options, place=f" of partition {index}", allow_empty=True)


def settled(
    model: Model, parts: Sequence[Any], reading: Mapping[str, Any], with_groups: bool = False
) -> tuple[Model, Labels, Levels]:
    """See `pooling.pooled`. This takes one pass."""
    dask, payload = (
        import_extra("dask", "dask"),
        shipped((model, {**reading, "with_groups": with_groups})),
    )
    run = dask.delayed(functools.partial(_survey, payload), pure=False)
    surveys = dask.compute(*(run(part, index) for index, part in enumerate(parts)))
    return pooling.pooled(model, list(filter(None, surveys)))


class Partitions:
    """A user's Dask data, checked and counted in one pass."""

    def __init__(self, model: Model, data: Any, reading: Mapping[str, Any]) -> None:
        self.dask = import_extra("dask", "dask")
        self.data, self.given = data, reading
        self.parts, self.reading = partitions.split(model, data, reading)
        if model.designs or any(isinstance(length, str) for length in shaping(model)):
            model, self.reading["levels"], _ = settled(model, self.parts, self.reading)
        self.model = model
        self.reader = _Job(uuid.uuid4().hex, shipped((model, self.reading)))

        def count(table: Table) -> tuple[float, ...]:
            total = len(table) if table.weights is None else table.weights.sum()
            return len(table), total, table.dropped

        lengths, totals, dropped = np.transpose(self.compute(self.reader, count))
        self.lengths, self.total, self.dropped = (
            lengths.astype(int),
            totals.sum(),
            int(dropped.sum()),
        )
        if not self.lengths.sum():
            raise DataError("The data are empty: no partition has a complete row.")
        if self.reading.get("sampling_weights") is not None:
            self.reader = replace(self.reader, weight_scale=self.total / self.lengths.sum())

    def tasks(self, job: _Job, function: Callable[[Any], Any]) -> list[Any]:
        run = self.dask.delayed(functools.partial(job.run, function=function), pure=False)
        return [run(part, index) for index, part in enumerate(self.parts)]

    def compute(self, job: _Job, function: Callable[[Any], Any]) -> list[Any]:
        return list(self.dask.compute(*self.tasks(job, function)))

    def take(self, rows: Array) -> Table:
        """The rows at these sorted positions, counted through all partitions."""
        ends = np.cumsum(self.lengths)
        own = np.split(rows, np.searchsorted(rows, ends[:-1]))
        tasks = [
            self.dask.delayed(self.reader.run, pure=False)(
                part, index, functools.partial(Table.take, rows=at - start)
            )
            for index, (part, at, start) in enumerate(zip(self.parts, own, ends - self.lengths))
            if len(at)
        ]
        return Table.joined(self.dask.compute(*tasks))

    def head(self) -> Table:
        """Rows from all over the data, which give the columns' shapes and scales."""
        count = self.lengths.sum()
        return self.take(np.linspace(0, count - 1, min(count, 1024)).astype(int))


class PartitionedLikelihood(RowLikelihood):
    """Its `table` is only a sample; all sums run over the partitions."""

    def __init__(
        self, source: Partitions, layout: Layout, density: Density, table: Table, terms: Terms
    ) -> None:
        super().__init__(source.model, layout, density, table, None, terms)
        self.source, self.n_rows, self.n_dropped = source, int(source.lengths.sum()), source.dropped
        total = self.n_rows if table.sampling else source.total
        self.n_observations = int(total) if total % 1 == 0 else float(total)
        self.largest_sample = min(self.n_rows // 8, _LARGEST_SAMPLE // table.width)
        # A new layout carries none of the old one's traces.
        self.job = replace(source.reader, layout=shipped(replace(layout)))
        _densities[self.job.token] = self.density

    @property
    def has_groups(self) -> bool:
        return self.source.reading.get("groups") is not None

    @property
    def has_strata(self) -> bool:
        return self.source.reading.get("strata") is not None

    @property
    def rows_held(self) -> int:
        return len(self.table)

    def need_memory(self, purpose: str) -> None:
        raise DataError(
            f"{purpose} needs all the rows in memory, so it cannot run on Dask data. "
            "Call .compute() on the data, or on a sample of them, and fit that."
        )

    def with_layout(self, layout: Layout) -> RowLikelihood:
        return PartitionedLikelihood(
            self.source, layout, self.density, self.table, self.terms.with_layout(layout)
        )

    def with_groups(self, groups: Any) -> RowLikelihood:
        source = Partitions(self.model, self.source.data, {**self.source.given, "groups": groups})
        if not np.array_equal(source.lengths, self.source.lengths):
            raise DataError("Some cluster labels are missing. Pass cluster= to a new ml.fit.")
        return PartitionedLikelihood(source, self.layout, self.density, self.table, self.terms)

    def take(self, rows: Array) -> Table:
        return self.source.take(rows)

    def map(self, function: Callable[[RowLikelihood], _T]) -> list[_T]:
        found = self.source.compute(self.job, self._within(function))
        return [part for part in found if part is not None]

    def _within(self, function: Callable[[RowLikelihood], _T]) -> Callable[[RowLikelihood], _T]:
        return function

    def row_totals(self, method: str, points: Array, *rest: Array | None) -> Sequence[Array]:
        total = self._within(lambda part: part.total(method, points, *rest))
        parts = self.source.tasks(self.job, total)
        add = self.source.dask.delayed(_sum, pure=False)
        # A fixed tree keeps the order of addition, whichever worker finishes first.
        while len(parts) > 1:
            parts = [
                add(*parts[start : start + _FAN_IN]) for start in range(0, len(parts), _FAN_IN)
            ]
        return parts[0].compute()


class Redrawn(PartitionedLikelihood):
    """New data sets, which `draw` makes from each partition, alike on every pass."""

    def __init__(
        self,
        whole: PartitionedLikelihood,
        draw: Callable[[RowLikelihood], RowLikelihood],
        count: int,
    ) -> None:
        vars(self).update(vars(whole), _variants={}, _samples={})
        self.whole, self.draw, self.n_sets = whole, draw, count
        self.n_rows, self.n_observations = count * whole.n_rows, count * whole.n_observations

    def _within(self, function: Callable[[RowLikelihood], _T]) -> Callable[[RowLikelihood], _T]:
        draw = self.draw  # so that a task carries no more than that
        return lambda part: function(draw(part))

    def only(self, index: int) -> RowLikelihood:
        draw = self.draw
        return Redrawn(self.whole, lambda part: draw(part).only(index), 1)

    def samples(self, seed: int) -> list[RowLikelihood]:
        return []
