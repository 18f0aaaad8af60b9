"""One pass of a kernel over a block of rows, and the chain rule from its variables to the slots."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from mlefit._backend.blocks import Block, Gathered
from mlefit._backend.program import program
from mlefit._base import Array
from mlefit._trace.derivatives import Differentiator
from mlefit._trace.graph import FREE, ZERO, Node, frontier, substitute
from mlefit._trace.kernel import Kernel, is_data
from mlefit._trace.operations import row_total
from mlefit._trace.split import Split

Rows = Block | Gathered

_NUMBERS = 2**14  # in each array of a pass: enough to repay a call, and few enough to stay in cache
_QUADRATURE_COST = 16


def capacity(kernel: Kernel) -> int:
    """The points times rows that one call should take."""
    return _NUMBERS // _QUADRATURE_COST if kernel.has_quadrature else _NUMBERS


class Runner:
    """A program for some results of the variables and the data."""

    def __init__(self, inputs: tuple[Node, ...], results: Sequence[Node]) -> None:
        self.data = tuple(frontier(results, is_data))
        self.program = program((*inputs, *self.data), tuple(results))

    def __call__(
        self, split: Split, rows: Rows, numbers: int, slots: Array, rates: Array | None = None
    ) -> Iterator[tuple[Any, tuple[Array, ...]]]:
        """The results for a few points at a time, with the places of those points."""
        variables = variables_at(split, rows, slots)
        variables += [] if rates is None else variables_at(split, rows, rates)
        data, count = rows.data(self.data), len(slots)
        step = count if isinstance(rows, Gathered) else numbers // len(rows.unit)
        if count == 1 or step < 2:
            for k in range(count):
                own = [v[k] if v.shape[1] > 1 else v[k, 0] for v in variables]
                yield slice(k, k + 1), self.program(*own, *data)
        elif count <= step:
            yield slice(None), self.program(*variables, *data)
        else:
            for start in range(0, count, step):
                at = slice(start, start + step)
                yield at, self.program(*[v[at] for v in variables], *data)

    def by_row(self, split: Split, rows: Block, slots: Array) -> tuple[Array, ...]:
        """The results at one point, or with a point for each row."""
        if len(slots) == 1:
            return next(self(split, rows, 1, slots))[1]
        linear = (d.times_each(slots[:, p.slots]) for p, d in zip(split.predictors, rows.designs))
        singles, held = slots.T[list(split.singles)], slots.T[split.moving :]
        return self.program(*singles, *linear, *held, *rows.data(self.data))


@lru_cache(maxsize=256)
def runner_of(results: tuple[Node, ...], variables: tuple[Node, ...], slopes: bool) -> Runner:
    """For some results, or for their `slopes` in each variable that moves, in turn."""
    if slopes:
        moving = [variable for variable in variables if variable.reads & FREE]
        rows = Differentiator().jacobian(results, moving)
        results = tuple(row.get(k, ZERO) for k in range(len(moving)) for row in rows)
    return Runner(variables, substitute(results, {}, settle=True))


def variables_at(split: Split, rows: Rows, slots: Array) -> list[Array]:
    """The variables as (points, 1), or for predictors as (points, rows)."""
    columns = slots.T[:, :, None]
    linear = (d.times(slots[:, p.slots]) for p, d in zip(split.predictors, rows.designs))
    return [*(columns[slot] for slot in split.singles), *linear, *columns[split.moving :]]


class ValuePass:
    """Totals the rows that are finite, and the weights of the others."""

    def __init__(self, kernel: Kernel) -> None:
        self.runner, self.numbers = Runner(kernel.variables, [kernel.value]), capacity(kernel)

    def shapes(self, split: Split) -> list[tuple[int, ...]]:
        return [(), ()]

    def add(
        self, split: Split, rows: Rows, slots: Array, _: Array | None, sums: list[Array]
    ) -> None:
        unit = rows.unit
        weights = unit if rows.weights is None else rows.weights
        for at, (values,) in self.runner(split, rows, self.numbers, slots):
            total = row_total(values, weights, unit)
            if not np.isfinite(total).all():
                finite = np.isfinite(values)
                total = row_total(np.where(finite, values, 0.0), weights, unit)
                sums[1][at] += row_total(1.0 - finite, weights, unit)[..., 0]
            sums[0][at] += total[..., 0]


class DerivativePass:
    """Totals the value and the slots' gradient or bend. A Hessian is right once symmetrised."""

    def __init__(self, kernel: Kernel, kind: str, weighted: bool) -> None:
        terms = kernel.terms(kind, weighted)
        self.runner = Runner(terms.inputs, [*terms.totals, *terms.rows])
        self.second, self.pairs, self.numbers = kind == "hessian", terms.pairs, capacity(kernel)
        self.counts = len(terms.totals), len(terms.rows)

    def shapes(self, split: Split) -> list[tuple[int, ...]]:
        return [(), (split.moving,), (split.moving,) * 2][: 2 + self.second]

    def add(
        self, split: Split, rows: Rows, slots: Array, rates: Array | None, sums: list[Array]
    ) -> None:
        totals = np.empty((self.counts[0], len(slots), 1))
        terms = np.empty((self.counts[1], len(slots), len(rows.unit)))
        targets = [*totals, *terms]
        for at, results in self.runner(split, rows, self.numbers, slots, rates):
            for target, result in zip(targets, results):
                target[at] = result
        singles, across, down, triangle = _places(split.singles)
        totals = totals[:, :, 0].T
        sums[0] += totals[:, 0]
        sums[1][:, singles] += totals[:, 1 : 1 + len(singles)]
        if self.second:
            sums[2][:, across, down] += totals[:, triangle]
        if not split.predictors:
            return
        if rows.weights is not None:
            terms *= rows.weights
        step, designs = 1 + len(singles) * self.second, rows.designs
        for k, (predictor, design) in enumerate(zip(split.predictors, designs)):
            pulled = design.pull(terms[k * step : (k + 1) * step])
            sums[1][:, predictor.slots] += pulled[0]
            if step > 1:
                sums[2][:, singles, predictor.slots] += 2 * pulled[1:].swapaxes(0, 1)
        for (i, j), weights in zip(self.pairs, terms[len(designs) * step :]):
            block = sums[2][:, split.predictors[i].slots, split.predictors[j].slots]
            designs[i].add_gram(designs[j], weights if i == j else 2 * weights, block)


@lru_cache(maxsize=256)
def _places(singles: tuple[int, ...]) -> tuple[Array, ...]:
    """The single parameters' slots, those of each pair of them, and each pair's total."""
    slots, (i, j) = np.array(singles, dtype=int), np.indices((len(singles),) * 2).reshape(2, -1)
    high, low = np.maximum(i, j), np.minimum(i, j)
    return slots, slots[i], slots[j], 1 + len(singles) + high * (high + 1) // 2 + low


Pass = ValuePass | DerivativePass


@lru_cache(maxsize=512)
def pass_of(kernel: Kernel, kind: str, weighted: bool) -> Pass:
    """The pass for a "value", or for one of the kinds in `Kernel.terms`."""
    return ValuePass(kernel) if kind == "value" else DerivativePass(kernel, kind, weighted)
