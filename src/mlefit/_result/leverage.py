"""Measure each cluster's or row's share of the information, and keep the ones that matter."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from mlefit._base import Array
from mlefit._errors import DataError
from mlefit._problem.problem import Problem
from mlefit._result.covariance import Estimator, row_weights, sum_by_cluster
from mlefit._result.freedom import Freedom, batches, factors
from mlefit._result.information import WorkingInformation, stretches
from mlefit._result.wald import row_lengths
from mlefit._verdict.solution import Solution

_ALONE = 1 - 1e-6  # a leverage that counts as 1
_COLLAPSED = 0.03  # a robust error over the model's, far above what that leverage leaves
_NO_LEVERAGE = 1e-13
_LIGHT = 1e-3  # units below this leverage leave every contrast 1,000 degrees of freedom
_FEW_UNITS = 1000  # are all kept, however light
_TYPICAL_RANK = 10  # at most, over which a cluster's total leverage is taken to be spread
_KEPT_NUMBERS = 2**17  # or as many as in the covariance
_FEW_CLUSTERS = 200  # get 8 times the room, since their degrees of freedom show in an interval
_CACHED_NUMBERS = 2**24

Rows = Callable[[Problem], Iterable[tuple[slice, Array]]]


@dataclass
class _Tally:
    """The fields of a `Freedom`, as the units come in."""

    contrasts: Array  # of the entries, each of unit length
    edges: Array
    room: int  # for the numbers in the shares that are kept
    kept: list[tuple[Array, Array]] = field(default_factory=list)  # shares, and their counts
    lone: list[Array] = field(default_factory=list)
    rest: Array = field(default_factory=lambda: np.zeros(1))
    odds: float = 0.0
    trace: float = 0.0

    def light_parts(self, rows: Array) -> Array:
        """Each row's total leverage, and then its share of each entry's variance."""
        parts = np.zeros((len(rows), 1 + len(self.contrasts)))
        parts[:, 0] = np.einsum("rd,rd->r", rows, rows)
        for at in stretches(self.edges):
            entries = np.flatnonzero(self.contrasts[:, at].any(axis=1))
            span = slice(entries.min(initial=len(self.contrasts)), entries.max(initial=0) + 1)
            parts[:, 1:][:, span] += (rows[:, at] @ self.contrasts[span, at].T) ** 2
        return parts

    def add_light(self, parts: Array, counts: Array) -> None:
        """Units so light that their total leverage may stand for the greatest."""
        self.rest = self.rest + (counts / (1 - parts[:, 0])) @ parts[:, 1:] ** 2
        odds = float((parts[:, 0] / (1 - parts[:, 0]))[counts > 0].max(initial=0))
        self.odds, self.trace = max(self.odds, odds), max(self.trace, odds)

    def add(self, shares: Array, counts: Array) -> None:
        for at in stretches(self.edges):
            alone = (shares[:, :, at] ** 2).sum(axis=2) > _ALONE
            if alone.any():
                widths = (at.start, self.edges[-1] - at.stop)
                self.lone.append(np.pad(shares[:, :, at][alone], [(0, 0), widths]))
                shares[:, :, at][alone] = 0
        self.kept.append((shares[:, shares.any(axis=(0, 2))], counts))
        if sum(shares.size for shares, _ in self.kept) > 4 * self.room:
            self.trim()

    def merge(self, other: "_Tally") -> None:
        self.lone, self.rest = self.lone + other.lone, self.rest + other.rest
        self.odds, self.trace = max(self.odds, other.odds), max(self.trace, other.trace)
        for shares, counts in other.kept:
            self.add(shares, counts)

    def trim(self) -> tuple[Array, Array]:
        """Keep the heaviest units that there is room for, and return them."""
        width, rank = self.edges[-1], max((shares.shape[1] for shares, _ in self.kept), default=0)
        weights = [np.einsum("grd,grd->g", shares, shares) for shares, _ in self.kept]
        ordered = np.sort(np.concatenate([[0.0], *weights]))[::-1]
        # Equal units stay or go together, whatever their order.
        least = ordered[min(self.room // max(rank * width, 1), len(ordered) - 1)] * (1 + 1e-4)
        heavy = [(np.zeros((0, rank, width)), np.zeros(0))]
        for (shares, counts), weight in zip(self.kept, weights):
            for at in batches(np.flatnonzero(weight <= least), rank * width // 8):
                self._bound(factors(shares[at], self.edges), counts[at])
            padded = np.zeros(((weight > least).sum(), rank, width))
            padded[:, : shares.shape[1]] = shares[weight > least]
            heavy.append((padded, counts[weight > least]))
        shares, counts = map(np.concatenate, zip(*heavy))
        self.kept = [(shares, counts)]
        return shares, counts

    def _bound(self, rows: Array, counts: Array) -> None:
        units, rank, width = rows.shape
        leverages = (rows**2).sum(axis=2)
        parts = self.light_parts(rows.reshape(-1, width))[:, 1:]
        parts = parts.reshape(units, rank, len(self.contrasts))
        adjusted = (parts / (1 - leverages[:, :, None])).sum(axis=1)
        self.rest = self.rest + counts @ (parts.sum(axis=1) * np.minimum(adjusted, 1))
        most = leverages.max(axis=1, initial=0)
        self.odds = max(self.odds, float((most / (1 - most)).max()))
        self.trace = max(self.trace, float((leverages.sum(axis=1) / (1 - most)).max()))


def measure_freedom(problem: Problem, solution: Solution, estimator: Estimator) -> Freedom | None:
    """What a robust covariance's degrees of freedom depend on; None for any other kind."""
    point, basis = solution.point, solution.basis[:, solution.basis.any(axis=0)]
    if not estimator.robust or not basis.size:
        return None
    information = WorkingInformation.of(problem, point, basis)
    edges, rows = information.edges, _remembering(information.rows, problem)
    bread, meat = np.sum(problem.map(partial(_totals, rows, edges)), axis=0)
    whitening, colouring = _power(meat, edges, -0.5), _power(meat, edges, 0.5)
    spread = problem.layout.push(point, information.basis)
    root = spread @ (_power(bread, edges, -1) @ colouring)

    def whitened(part: Problem) -> Iterator[tuple[slice, Array]]:
        """The rows with their weights, each counted in full."""
        for at, vectors in rows(part):
            weights = row_weights(part, at)[:, None]
            yield at, vectors @ whitening * (weights if part.table.sampling else np.sqrt(weights))

    few = 0 < (estimator.clusters or 0) <= _FEW_CLUSTERS
    room = max(_KEPT_NUMBERS * (8 if few else 1), int(edges[-1]) ** 2)
    start = partial(_Tally, np.nan_to_num(root / row_lengths(root)[:, None]), edges, room)
    tally = start()
    if estimator.clusters:
        _add_clusters(tally, problem, whitened, estimator.clusters)
    else:
        light = _LIGHT * (problem.n_observations > _FEW_UNITS)
        for own in problem.map(lambda part: _add_rows(start(), part, whitened, light)):
            tally.merge(own)
    lone = whitening @ np.concatenate([np.zeros((0, edges[-1])), *tally.lone]).T
    lone = spread @ (lone / np.linalg.norm(whitening @ (bread @ lone), axis=0))
    shares, counts = tally.trim()
    rest = np.zeros(len(root)) + tally.rest, tally.odds, tally.trace
    return Freedom(root, edges, shares, counts, lone, *rest, estimator.span)


def may_rest_on_one_unit(solution: Solution, root: Array) -> bool:
    """A quick screen: along such a direction every score is zero, and so is the sandwich."""
    basis = solution.basis[:, solution.basis.any(axis=0)]
    ratios = np.linalg.svd(np.linalg.lstsq(basis, root)[0], compute_uv=False)
    return not ratios.min(initial=1) > _COLLAPSED * ratios.max(initial=1)


def _remembering(rows: Rows, problem: Problem) -> Rows:
    """Work the rows out once, if they are few and in memory."""
    if problem.n_rows * problem.size > _CACHED_NUMBERS:
        return rows
    try:
        problem.need_memory("Keeping the rows")
    except DataError:
        return rows
    blocks = list(rows(problem))
    return lambda _: blocks


def _totals(rows: Rows, edges: Array, problem: Problem) -> Array:
    """The information, and the scores' variance, in which a sampling weight counts twice."""
    totals = np.zeros((2, edges[-1], edges[-1]))
    for at, vectors in rows(problem):
        for total in totals[: 1 + problem.table.sampling]:
            vectors = vectors * np.sqrt(row_weights(problem, at))[:, None]
            for own in stretches(edges):
                total[own, own] += vectors[:, own].T @ vectors[:, own]
    return totals if problem.table.sampling else totals[[0, 0]]


def _power(matrix: Array, edges: Array, exponent: float) -> Array:
    result = np.zeros_like(matrix)
    for at in stretches(edges):
        values, vectors = np.linalg.eigh(matrix[at, at])
        values = np.maximum(values, _NO_LEVERAGE * max(values[-1], _NO_LEVERAGE))
        result[at, at] = vectors * values**exponent @ vectors.T
    return result


def _add_rows(tally: _Tally, problem: Problem, rows: Rows, light: float) -> _Tally:
    for at, vectors in rows(problem):
        counts = np.ones(len(vectors))
        if not problem.table.sampling:
            counts = np.maximum(row_weights(problem, at), 1)
            vectors /= np.sqrt(counts)[:, None]
        heavy = np.einsum("rd,rd->r", vectors, vectors) > light
        tally.add_light(tally.light_parts(vectors[~heavy]), counts[~heavy])
        tally.add(vectors[heavy, None], counts[heavy])
    return tally


def _add_clusters(tally: _Tally, problem: Problem, rows: Rows, count: int) -> None:
    heavy = None
    if count > _FEW_UNITS:
        labels, parts = sum_by_cluster(
            problem, lambda part: ((at, tally.light_parts(vectors)) for at, vectors in rows(part))
        )
        rank = min(tally.edges[-1], problem.n_rows / count, _TYPICAL_RANK)
        chosen = parts[:, 0] > _LIGHT * rank
        tally.add_light(parts[~chosen], np.ones(count - chosen.sum()))
        if not (heavy := {labels[index] for index in np.flatnonzero(chosen)}):
            return

    def gather(part: Problem) -> list[tuple[list[object], Array]]:
        levels, groups = part.table.group_levels, part.table.groups
        assert groups is not None
        wanted = np.array([heavy is None or label in heavy for label in levels])[groups]
        vectors, done = np.empty((wanted.sum(), tally.edges[-1])), 0
        for at, block in rows(part):
            vectors[done : (done := done + wanted[at].sum())] = block[wanted[at]]
        found = _shares(vectors, groups[wanted], tally.edges)
        return [([levels[code] for code in codes], shares) for codes, shares in found]

    gathered = problem.map(gather)
    found = [batch for part in gathered for batch in part]
    if len(gathered) > 1:  # a cluster may have rows in several partitions
        position: dict[object, int] = {}
        codes = [
            np.repeat([position.setdefault(label, len(position)) for label in own], shares.shape[1])
            for own, shares in found
        ]
        vectors = np.concatenate([shares.reshape(-1, tally.edges[-1]) for _, shares in found])
        found = list(_shares(vectors, np.concatenate(codes), tally.edges))  # type: ignore[arg-type]
    for _, shares in found:
        tally.add(shares, np.ones(len(shares)))


def _shares(vectors: Array, codes: Array, edges: Array) -> Iterator[tuple[Array, Array]]:
    """Batches of clusters, each with its rows turned into as few orthogonal ones as will do."""
    order = np.argsort(codes, kind="stable")
    present, starts, sizes = np.unique(codes[order], return_index=True, return_counts=True)
    for size in np.unique(sizes):
        for batch in batches(np.flatnonzero(sizes == size), size * edges[-1]):
            rows = vectors[order[starts[batch, None] + np.arange(size)]]
            shares = np.zeros((len(batch), min(size, np.diff(edges).max()), edges[-1]))
            for at in stretches(edges):
                own = rows[:, :, at]
                tall = size > own.shape[2]
                leverages, axes = np.linalg.eigh(own.mT @ own if tall else own @ own.mT)
                turned = axes.mT * np.sqrt(np.abs(leverages))[:, :, None] if tall else axes.mT @ own
                turned[leverages < _NO_LEVERAGE] = 0
                shares[:, : turned.shape[1], at] = turned[:, ::-1]
            yield present[batch], shares[:, shares.any(axis=(0, 2))]
