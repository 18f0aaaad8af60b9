"""Weighted averages of a rule over rows, overall or by group, with their slopes."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np

from mlefit._backend.function import Columns
from mlefit._backend.local import Stretch
from mlefit._base import Array
from mlefit._data.sparse import is_sparse, scipy_sparse
from mlefit._errors import DataError, ModelError
from mlefit._inference.functions.delta import Delta, Jacobian, Linearized
from mlefit._inference.functions.group_prediction import GroupPrediction
from mlefit._inference.functions.questions import Question
from mlefit._inference.functions.subjects import Subjects, without_groups
from mlefit._likelihood.marginal.likelihood import MarginalLikelihood

_ROWS = 2**16  # in a block
_MOST_SLOPES = 50_000_000  # groups times parameters
_NOT_AVERAGES = "quantile", "sd", "hazard"


def in_groups(question: Question, columns: Columns, average: bool) -> GroupPrediction | None:
    """The rule under latent values, if it reads any: averaged over them, or for known groups."""
    likelihood, reading = question.likelihood, question.rule.reading
    if not (isinstance(likelihood, MarginalLikelihood) and reading and reading.reads.latent):
        return None
    columns = without_groups(columns, reading.index_columns * average)
    grouped = GroupPrediction(likelihood, question.rule, columns, question.extra)
    for name in set(question.outcomes) & set(_NOT_AVERAGES) if grouped.averaged.any() else ():
        raise ModelError(
            f"The average of each group's {name} is not the {name} of the whole population. "
            "Predict for groups that were fitted, or take it from simulate()."
        )
    return grouped


@dataclass(frozen=True, eq=False)
class Averaging:
    """Each row's group, and its share of that group's weight."""

    shares: Array
    codes: Array | None
    groups: Mapping[str, list[Any]]  # by column, the label of each
    weighted: bool

    @classmethod
    def of(cls, question: Question, subjects: Subjects, by: Any) -> "Averaging":
        likelihood = question.likelihood
        weights = subjects.weights(likelihood.model.response, likelihood.table)
        codes, groups = (None, {}) if by is None else subjects.grouped(by)
        shares = np.ones(subjects.count) if weights is None else weights
        totals = np.bincount(codes, shares)[codes] if codes is not None else shares.sum()
        if not np.all(totals > 0):
            raise DataError("The weights of a whole group are zero, so it has no average.")
        averaging = cls(shares / totals, codes, groups, weights is not None)
        if averaging.count * likelihood.size > _MOST_SLOPES:
            raise DataError(
                f"by= makes {averaging.count:,} groups, and the limit is {_MOST_SLOPES:,} for "
                "groups times parameters. Use fewer groups."
            )
        for name in shared_by_rows(question) & groups.keys():
            raise ModelError(
                f"An average is over the whole population of {name!r}, so it cannot go by "
                f"{name!r}. For each fitted group, predict on rows of its own."
            )
        return averaging

    @property
    def count(self) -> int:
        return len(next(iter(self.groups.values()))) if self.groups else 1

    def sums(self, at: slice, shares: Array, factors: Array, matrix: Any = None) -> Array:
        """For each group, the sum over some rows of their factors, or of those times a matrix."""
        weights = shares * factors
        if self.codes is None:
            return (weights.sum() if matrix is None else matrix.T.dot(weights))[None]
        if matrix is None:
            return np.bincount(self.codes[at], weights, self.count)
        parts = weights, self.codes[at], np.arange(len(weights) + 1)
        found = scipy_sparse().csc_array(parts, (self.count, len(weights))) @ matrix
        return found.toarray() if is_sparse(found) else found

    def total(self, at: slice, scale: Any, linear: Linearized, size: int) -> Array:
        """The sums of some values times `scale`, and after each its slopes in the coordinates."""
        sums = partial(self.sums, at, self.shares[at] * scale)
        if len(linear.values) < at.stop - at.start:  # one value stands for all rows
            slopes = sums(np.ones(1))[:, None] * linear.along(np.eye(size))
        elif isinstance(linear, Stretch):
            slopes = linear.totals(sums, self.count)
        else:
            slopes = sums(np.ones(1), linear.along(np.eye(size)))
        return np.hstack([sums(linear.values)[:, None], slopes])

    def over_blocks(self, question: Question, total: Callable[[slice], Array]) -> Array:
        """The sum of a function of each block of rows."""
        count = len(self.shares)
        step = count if question.rule.reading else _ROWS  # latent modes are found once for all
        blocks = (slice(start, min(start + step, count)) for start in range(0, count, step))
        return reduce(np.add, map(total, blocks))


def shared_by_rows(question: Question) -> set[str]:
    """The user's columns that say which latent values a row has."""
    codes = set(question.rule.reading.index_columns if question.rule.reading else ())
    designs = (d for d in question.likelihood.model.designs if codes.intersection(d.outputs))
    return codes.union(*(design.inputs(()) for design in designs))


def near(
    question: Question, delta: Delta, columns: Columns, at: slice
) -> Iterator[tuple[int, slice, Linearized]]:
    """`RowRule.linearized` for one block's columns, with its rows numbered as among all."""
    if (grouped := in_groups(question, columns, average=True)) and not grouped.unknown.all():
        raise ModelError("An average needs latent values that a column assigns to the rows.")
    stretches = (
        grouped.linearized(delta)
        if grouped
        else question.rule.linearized(delta, columns, question.extra, question.smooth)
    )
    for k, own, linear in stretches:
        rows = range(at.start, at.stop)[own]
        yield k, slice(rows.start, rows.stop), linear


def block_of(columns: Columns, at: slice) -> dict[str, Any]:
    return {name: values[at] for name, values in columns.items()}


def averages(
    question: Question, delta: Delta, columns: Columns, averaging: Averaging
) -> Iterator[tuple[int, slice, Linearized]]:
    """Each result's averages in all the groups."""
    size, width, codes = len(delta.point), len(question.results), averaging.codes
    kept: dict[int, list[tuple[int, slice, Linearized]]] = {}

    def with_slopes(at: slice) -> Array:
        total = np.zeros((width, averaging.count, 1 + size))
        kept[at.start] = list(near(question, delta, block_of(columns, at), at))
        for k, own, linear in kept[at.start]:
            total[k] += averaging.total(own, 1.0, linear, size)
        return total

    def values(index: int, points: Array) -> Array:
        def of_rows(own: slice, linear: Linearized) -> Array:
            sums = partial(averaging.sums, own, averaging.shares[own])
            if codes is None or points.ndim == 1:
                return sums(linear.at(points.ravel()))
            if len(linear.values) < own.stop - own.start:  # one value stands for all rows
                return sums(np.concatenate(list(map(linear.at, points)))[codes[own]])
            return sums(linear.at_each(points, codes[own]))

        def summed(at: slice) -> Any:
            return sum(of_rows(own, linear) for k, own, linear in kept[at.start] if k == index)

        return averaging.over_blocks(question, summed)

    for k, total in enumerate(averaging.over_blocks(question, with_slopes)):
        linear = Jacobian(delta, partial(values, k), total[:, 0], total[:, 1:])
        yield k, slice(0, averaging.count), linear
