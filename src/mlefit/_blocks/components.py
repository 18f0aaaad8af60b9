"""A mixture's components, and starts for them from several ways of dividing the rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import Any

import numpy as np

from mlefit._base import Array
from mlefit._blocks.rules import NOTES, Row, starts, supported
from mlefit._model.model import Model

PROPORTIONS = "proportions"

_MOST_ROWS = 20_000
_RANDOM_DIVISIONS = 6

Division = list[Array]  # the positions of each component's rows


@dataclass(frozen=True)
class Group:
    """Copies of one model, side by side in a mixture."""

    model: Model
    count: int
    names: dict[str, str]  # the mixture's name for each of the model's parameters
    stacked: tuple[str, ...]  # those that have a value for each copy
    leader: str | None  # the one that orders the copies


def mixture_starts(groups: Sequence[Group], columns: Row) -> list[Row]:
    """One start or two for each division of the rows."""
    length = len(columns[groups[0].model.response])
    random = np.random.default_rng(0)
    sample = np.sort(random.choice(length, min(length, _MOST_ROWS), replace=False))
    columns = {name: values[sample] for name, values in columns.items() if name not in NOTES}
    columns.setdefault("weights", np.ones(len(sample)))
    count = sum(group.count for group in groups)
    score, weights = _score(columns[groups[0].model.response]), columns["weights"]
    found = []
    for division in _by_position(score, weights, count):
        found += [_start(groups, columns, one) for one in _assignments(groups, division)]
    # Components of one centre and different spreads: the ordering could go either way.
    centre = np.quantile(score, 0.5, weights=weights, method="inverted_cdf")
    rings = _by_rank(np.abs(score - centre), weights, np.sqrt(np.arange(1, count) / count))
    for one in _assignments(groups, rings):
        found.append(_start(groups, columns, one))
        if any(group.leader for group in groups):
            found.append(_start(groups, columns, one, reverse=True))
    # A few rows each suggest components that no threshold separates, such as crossing lines.
    width = sum(values.shape[1] for values in columns.values() if values.ndim > 1)
    size = min(len(sample), 2 * width + 3)
    for _ in range(_RANDOM_DIVISIONS):
        few = [random.choice(len(sample), size, replace=False) for _ in range(count)]
        found.append(_start(groups, columns, few) | {PROPORTIONS: np.full(count, 1 / count)})
    return found


def _score(y: Array) -> Array:
    """The response, or a vector response's first principal component."""
    if y.ndim == 1:
        return y
    flat = y.reshape(len(y), -1)
    standard = (flat - flat.mean(axis=0)) / np.where(flat.std(axis=0) > 0, flat.std(axis=0), 1)
    return standard @ np.linalg.eigh(standard.T @ standard)[1][:, -1]


def _by_rank(score: Array, weights: Array, cuts: Array) -> Division:
    """Runs of the sorted rows. A row that straddles a cut goes to both sides, so none is empty."""
    order = np.argsort(score, kind="stable")
    ends = np.searchsorted(np.cumsum(weights[order]) / weights.sum(), cuts)
    return [order[first : last + 1] for first, last in zip([0, *ends], [*ends, len(order)])]


def _by_position(score: Array, weights: Array, count: int) -> Iterator[Division]:
    cuts = np.arange(1, count) / count
    for skewed in (cuts, cuts**2.5, 1 - (1 - cuts) ** 2.5):
        yield _by_rank(score, weights, skewed)
    # k-means from evenly spaced thresholds, which finds small clusters that lie apart.
    thresholds = score.min() + np.ptp(score) * cuts
    for _ in range(20):
        labels = np.searchsorted(thresholds, score)
        totals = np.bincount(labels, weights, count)
        if not totals.all():
            return
        means = np.bincount(labels, weights * score, count) / totals
        thresholds = (means[1:] + means[:-1]) / 2
    yield [np.flatnonzero(labels == label) for label in range(count)]


def _assignments(groups: Sequence[Group], division: Division) -> Iterator[Division]:
    """The distinct ways to hand the parts to the models; for many parts, the rotations."""
    owners = [index for index, group in enumerate(groups) for _ in range(group.count)]
    rotations = (tuple(owners[i:] + owners[:i]) for i in range(len(owners)))
    for order in dict.fromkeys(permutations(owners) if len(owners) <= 3 else rotations):
        yield [division[part] for part in np.argsort(order, kind="stable")]


def _start(groups: Sequence[Group], columns: Row, division: Division, reverse: bool = False) -> Row:
    start: Row = {}
    totals: list[float] = []
    for group in groups:
        parts = division[len(totals) : len(totals) + group.count]
        each = [_component_start(group.model, columns, rows) for rows in parts]
        order = np.argsort([_leading_value(group, one) for one in each], kind="stable")
        rest = order[::-1] if reverse else order
        totals += [columns["weights"][parts[i]].sum() for i in rest]
        for name in group.names:
            values = [each[i].get(name) for i in (order if name == group.leader else rest)]
            if all(value is not None for value in values):
                stacked = np.array(values, dtype=float)
                start[group.names[name]] = (
                    stacked if name in group.stacked else stacked.mean(axis=0)
                )
    return start | {PROPORTIONS: np.array(totals) / sum(totals)}


def _component_start(model: Model, columns: Row, rows: Array) -> Row:
    y = columns[model.response]
    rows = rows[supported(model, columns)[rows]]
    if not len(rows):
        return {}
    if y.ndim == 1 and any(model.response in c.shape for c in model.parameters.values()):
        rows = np.append(rows, y.argmax())  # the highest code sets the parameter's length
    start = starts(model, columns, rows)[0]
    if not start and model.parameters and y.ndim == 1:
        # With no rule to go by, guess that the first parameter is a location or a mean.
        start = {
            next(iter(model.parameters)): np.average(y[rows], weights=columns["weights"][rows])
        }
    shapes = {name: constraint.shape for name, constraint in model.parameters.items()}
    return {k: v for k, v in start.items() if k in shapes and np.ndim(v) == len(shapes[k])}


def _leading_value(group: Group, start: Row) -> Any:
    if group.leader not in start:
        return 0.0
    value = np.asarray(start[group.leader], dtype=float)
    constraint = group.model.parameters[group.leader]
    if constraint.shape != value.shape:
        constraint = constraint.with_shape(value.shape)
    return np.ravel(constraint.unconstrain(value))[0] if np.isfinite(value).all() else 0.0
