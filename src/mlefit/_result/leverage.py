"""Measure each cluster's or row's share of the information, and keep the ones that matter."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from mlefit._base import Array, row_lengths
from mlefit._errors import DataError
from mlefit._likelihood.rows import RowLikelihood
from mlefit._result.cluster_information import ClusterInformation
from mlefit._result.covariance import Estimator, row_weights, sum_by_cluster
from mlefit._result.freedom import Freedom, batches, factors
from mlefit._result.information import WorkingInformation, scaled, stretches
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

Rows = Callable[[RowLikelihood], Iterable[tuple[slice, Any]]]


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
    least: float = 0.0  # the total leverage up to which a unit is known not to be kept

    def reached(self, at: slice) -> slice:
        """The entries that a stretch of the directions moves."""
        entries = np.flatnonzero(self.contrasts[:, at].any(axis=1))
        return slice(entries.min(initial=len(self.contrasts)), entries.max(initial=0) + 1)

    def light_parts(self, rows: Array) -> Array:
        """Each row's total leverage, and then its share of each entry's variance."""
        parts = np.zeros((len(rows), 1 + len(self.contrasts)))
        parts[:, 0] = np.einsum("rd,rd->r", rows, rows)
        for at in stretches(self.edges):
            span = self.reached(at)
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
        self.least = max(self.least, least)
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
        most = leverages.max(axis=1, initial=0)
        self.add_rest(parts.sum(axis=1), adjusted, leverages.sum(axis=1), most, counts)

    def add_rest(
        self, parts: Array, adjusted: Array, total: Array, most: Array, counts: Array
    ) -> None:
        """Bound units by their shares of the entries, and their total and greatest leverages."""
        self.rest = self.rest + counts @ (parts * np.minimum(adjusted, 1))
        self.odds = max(self.odds, float((most / (1 - most)).max(initial=0)))
        self.trace = max(self.trace, float((total / (1 - most)).max(initial=0)))


def measure_freedom(
    likelihood: RowLikelihood, solution: Solution, estimator: Estimator
) -> Freedom | None:
    """What a robust covariance's degrees of freedom depend on; None for any other kind."""
    point, basis = solution.point, solution.basis[:, solution.basis.any(axis=0)]
    if not estimator.robust or not basis.size:
        return None
    kind = ClusterInformation if likelihood.model.latents else WorkingInformation
    information = kind.of(likelihood, point, basis)
    edges, rows = information.edges, _remembering(information, likelihood)
    bread, meat = np.sum(likelihood.map(partial(_totals, rows, edges)), axis=0)
    mixing = information.mixing
    if information.sparse is not None:
        bread = mixing.T @ bread @ mixing
        meat = mixing.T @ meat @ mixing if likelihood.sampling else bread
    known = likelihood.known_information(point, information.basis)
    bread, meat = bread + known, meat + known
    whitening, colouring, inverse = _powers(meat, edges, -0.5, 0.5, -1)
    inverse = _powers(bread, edges, -1)[0] if likelihood.sampling else inverse
    mixing = whitening if information.sparse is None else mixing @ whitening
    spread = likelihood.layout.push(point, information.basis)
    root = spread @ (inverse @ colouring)

    def weighted(part: RowLikelihood) -> Iterator[tuple[slice, Any]]:
        """The rows with their weights, each counted in full."""
        for at, vectors in rows(part):
            weights = row_weights(part, at)
            yield at, scaled(vectors, weights if part.table.sampling else np.sqrt(weights))

    def whitened(part: RowLikelihood) -> Iterator[tuple[slice, Array]]:
        return ((at, vectors @ mixing) for at, vectors in weighted(part))

    few = 0 < (estimator.clusters or 0) <= _FEW_CLUSTERS
    room = max(_KEPT_NUMBERS * (8 if few else 1), int(edges[-1]) ** 2)
    start = partial(_Tally, np.nan_to_num(root / row_lengths(root)[:, None]), edges, room)
    tally = start()
    if estimator.clusters:
        _add_clusters(tally, likelihood, whitened, estimator.clusters)
    else:
        light = _LIGHT * (likelihood.n_observations > _FEW_UNITS)
        for own in likelihood.map(lambda part: _add_rows(start(), part, weighted, mixing, light)):
            tally.merge(own)
    lone = whitening @ np.concatenate([np.zeros((0, edges[-1])), *tally.lone]).T
    lone = spread @ (lone / np.linalg.norm(whitening @ (bread @ lone), axis=0))
    shares, counts = tally.trim()
    rest = np.zeros(len(root)) + tally.rest, tally.odds, tally.trace
    units = estimator.clusters or likelihood.n_observations
    centring = (units - 1) / (units - estimator.strata) if estimator.strata else 1  # costs one each
    return Freedom(root, edges, shares, counts, lone, *rest, estimator.span * centring)


def may_rest_on_one_unit(solution: Solution, root: Array) -> bool:
    """A quick screen: along such a direction every score is zero, and so is the sandwich."""
    basis = solution.basis[:, solution.basis.any(axis=0)]
    ratios = np.linalg.svd(np.linalg.lstsq(basis, root)[0], compute_uv=False)
    return not ratios.min(initial=1) > _COLLAPSED * ratios.max(initial=1)


def _remembering(information: WorkingInformation, likelihood: RowLikelihood) -> Rows:
    """Work the rows out once, if they are few or sparse, and in memory."""
    rows = information.rows
    many = information.sparse is None and likelihood.n_rows * likelihood.size > _CACHED_NUMBERS
    if many or likelihood.model.parts:
        return rows
    try:
        likelihood.need_memory("Keeping the rows")
    except DataError:
        return rows
    blocks = list(rows(likelihood))
    return lambda _: blocks


def _totals(rows: Rows, edges: Array, likelihood: RowLikelihood) -> Array:
    """The information, and the scores' variance, in which a sampling weight counts twice."""
    totals = np.zeros((2, edges[-1], edges[-1]))
    for at, vectors in rows(likelihood):
        for total in totals[: 1 + likelihood.table.sampling]:
            vectors = scaled(vectors, np.sqrt(row_weights(likelihood, at)))
            for own in stretches(edges):
                total[own, own] += vectors[:, own].T @ vectors[:, own]
    return totals if likelihood.table.sampling else totals[[0, 0]]


def _powers(matrix: Array, edges: Array, *exponents: float) -> Array:
    results = np.zeros((len(exponents), *matrix.shape))
    for at in stretches(edges):
        values, vectors = np.linalg.eigh(matrix[at, at])
        values = np.maximum(values, _NO_LEVERAGE * max(values[-1], _NO_LEVERAGE))
        for result, exponent in zip(results, exponents):
            result[at, at] = vectors * values**exponent @ vectors.T
    return results


def _add_rows(
    tally: _Tally, likelihood: RowLikelihood, rows: Rows, mixing: Array, light: float
) -> _Tally:
    """The rows, which may be sparse, are whitened by `mixing`."""
    own = stretches(tally.edges)
    spans = [tally.reached(at) for at in own]
    aims = [mixing[at, at] @ tally.contrasts[span, at].T for at, span in zip(own, spans)]
    for at, block in rows(likelihood):
        weights = np.ones(block.shape[0])
        if not likelihood.table.sampling:
            weights = np.maximum(row_weights(likelihood, at), 1)
        block = scaled(block, weights**-0.5)
        for some in batches(np.arange(len(weights)), len(tally.contrasts)):
            left, counts = block[some], weights[some]
            vectors = left @ mixing
            leverages = np.array([np.einsum("rd,rd->r", vectors[:, k], vectors[:, k]) for k in own])
            total = leverages.sum(axis=0)
            kept = (total > max(light, tally.least)) | (leverages > _ALONE).any(axis=0)
            tally.add(vectors[kept, None], counts[kept])
            # A light row's total leverage may stand for each of its own.
            left, leverages = left[~kept], np.where(total > light, leverages, total)[:, ~kept]
            parts, adjusted = np.zeros((2, left.shape[0], len(tally.contrasts)))
            for k, span, aim, leverage in zip(own, spans, aims, leverages):
                shares = (left[:, k] @ aim) ** 2
                parts[:, span] += shares
                adjusted[:, span] += shares / (1 - leverage[:, None])
            tally.add_rest(parts, adjusted, total[~kept], leverages.max(axis=0), counts[~kept])
    return tally


def _add_clusters(tally: _Tally, likelihood: RowLikelihood, rows: Rows, count: int) -> None:
    heavy = None
    if count > _FEW_UNITS:
        labels, parts = sum_by_cluster(
            likelihood,
            lambda part: ((at, tally.light_parts(vectors)) for at, vectors in rows(part)),
        )
        rank = min(tally.edges[-1], likelihood.n_rows / count, _TYPICAL_RANK)
        chosen = parts[:, 0] > _LIGHT * rank
        tally.add_light(parts[~chosen], np.ones(count - chosen.sum()))
        if not (heavy := {labels[index] for index in np.flatnonzero(chosen)}):
            return

    def gather(part: RowLikelihood) -> list[tuple[list[object], Array]]:
        levels, groups = part.table.group_levels, part.table.groups
        assert groups is not None
        wanted = np.array([heavy is None or label in heavy for label in levels])[groups]
        vectors, done = np.empty((wanted.sum(), tally.edges[-1])), 0
        for at, block in rows(part):
            vectors[done : (done := done + wanted[at].sum())] = block[wanted[at]]
        found = _shares(vectors, groups[wanted], tally.edges)
        return [([levels[code] for code in codes], shares) for codes, shares in found]

    gathered = likelihood.map(gather)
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
