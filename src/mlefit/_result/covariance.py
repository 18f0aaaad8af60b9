"""Covariance estimators, worked in the basis in which the information is the identity."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlefit._backend.local import LEAST_LEFT, sparse_slopes
from mlefit._base import Array, whole_number
from mlefit._errors import DataError, ModelError, listing, suggestion
from mlefit._likelihood.marginal.likelihood import MarginalLikelihood
from mlefit._likelihood.rows import RowLikelihood
from mlefit._verdict.solution import Solution

_NAMES = {
    "hessian": "observed information",
    "opg": "outer product of scores",
    "sandwich": "sandwich (HC0)",
    "cluster": "cluster sandwich, {clusters:,} clusters",
    "hac": "HAC (Newey-West), {lags}",
}


@dataclass(frozen=True)
class Estimator:
    """A kind of covariance, with the settings that it ended up using."""

    kind: str
    lags: int | None = None
    clusters: int | None = None
    strata: int | None = None

    @property
    def robust(self) -> bool:
        return self.kind not in ("hessian", "opg")

    @property
    def dependent(self) -> bool:
        """Whether it allows for dependence between rows."""
        return self.kind in ("cluster", "hac")

    @property
    def span(self) -> float:
        """How many neighbouring rows count as one: the sum of the squares of the lags' weights."""
        window = (self.lags or 0) + 1
        return (2 * window**2 + 1) / (3 * window)

    def __str__(self) -> str:
        lags = "1 lag" if self.lags == 1 else f"{self.lags} lags"
        strata = (
            f", {self.strata:,} {'strata' if self.strata > 1 else 'stratum'}" if self.strata else ""
        )
        name = "sandwich" if self.strata and not self.clusters else _NAMES[self.kind]
        return name.format(lags=lags, clusters=self.clusters) + strata


def choose_estimator(
    likelihood: RowLikelihood, kind: Any, lags: int | None, clustered: bool
) -> Estimator:
    """Check a request before any work is done on it."""
    if kind is None:
        surveyed = likelihood.sampling or likelihood.has_strata
        kind = "cluster" if clustered else "sandwich" if surveyed else "hessian"
    if not isinstance(kind, str) or kind.lower() not in _NAMES:
        raise ModelError(f"Unknown covariance {kind!r}. {suggestion(kind, list(_NAMES))}")
    kind = "cluster" if clustered and kind.lower() == "sandwich" else kind.lower()
    if clustered != (kind == "cluster"):
        raise ModelError(
            f"cluster= gives the cluster sandwich, so it cannot go with covariance={kind!r}. "
            "Leave one out."
            if clustered
            else 'covariance="cluster" needs cluster=, a column name or an array of labels.'
        )
    if lags is not None and kind != "hac":
        raise ModelError('lags= belongs to covariance="hac". Ask for that, or leave it out.')
    composed = likelihood.model.parts or likelihood.model.histogram_of
    if kind != "hessian" and composed and all(p.is_one_unit for p in likelihood.parts.values()):
        raise ModelError(
            f"The {kind} covariance needs a sample of rows, and {likelihood.model.name} has only "
            "histograms or single observations. Use the default errors, or the bootstrap."
        )
    if kind != "hessian" and likelihood.model.latents:
        likelihood.by_independent_groups()  # which says why, if there are none
    misaligned = clustered and any(
        part.model.joint and part.has_groups and part.n_observations != part.n_rows
        for part in likelihood.parts.values()
    )
    if (kind != "hessian" and not likelihood.has_scores) or misaligned:
        raise ModelError(
            f"The {kind} covariance needs the score of each row, but {likelihood.model.name} "
            "does not return one contribution per row. Return the vector, not its sum."
        )
    if likelihood.model.latents and kind == "hac":
        raise ModelError('Latent values take no HAC errors. covariance="sandwich" goes by group.')
    if kind != "hac":
        return Estimator("cluster" if likelihood.model.latents and kind == "sandwich" else kind)
    likelihood.need_memory("The HAC covariance")
    if likelihood.has_strata:
        raise ModelError("HAC errors are for one series, and take no strata=. Leave one out.")
    if lags is None:
        usual = int(4 * (likelihood.n_observations / 100) ** (2 / 9))
        return Estimator(kind, min(usual, max(int(likelihood.n_observations) - 1, 0)))
    return Estimator(kind, whole_number(lags, "lags", 0, int(likelihood.n_observations) - 1))


def with_units(likelihood: RowLikelihood, estimator: Estimator) -> RowLikelihood:
    """The likelihood, with any groups that share latent values as the units of a sandwich."""
    return likelihood if estimator.kind == "hessian" else likelihood.by_independent_groups()


def covariance_root(
    likelihood: RowLikelihood, solution: Solution, estimator: Estimator
) -> tuple[Array, Estimator]:
    """A matrix R of free coordinates by directions, for which the covariance is R R'."""
    point, basis = solution.point, solution.basis[:, solution.basis.any(axis=0)]
    if estimator.kind == "cluster":
        meat, estimator = _cluster_meat(likelihood, point, basis)
    elif estimator.kind == "hessian" or not basis.size:
        return basis, estimator
    elif estimator.kind == "sandwich" and likelihood.has_strata:
        meat, estimator = _stratified_meat(likelihood, point, basis)
    elif estimator.kind == "hac":
        lags = estimator.lags or 0
        meat = np.sum(likelihood.map(lambda part: _newey_west_meat(part, point, basis, lags)), 0)
    else:
        power = 2 if likelihood.sampling and estimator.kind == "sandwich" else 1
        meat = outer_products(likelihood, point, basis, power)
    known = likelihood.known_information(point, basis) / likelihood.weight_scale**estimator.robust
    eigenvalues, vectors = np.linalg.eigh(meat + known)
    if estimator.kind != "opg":
        return basis @ vectors * np.sqrt(np.maximum(eigenvalues, 0)), estimator
    if not eigenvalues[0] > 1e-10 * max(eigenvalues[-1], 1):
        raise ModelError(
            "The outer product of scores is singular: some parameter is informed by too few "
            'rows for it. Use covariance="hessian".'
        )
    return basis @ vectors / np.sqrt(eigenvalues), estimator


def row_weights(likelihood: RowLikelihood, at: slice) -> Array:
    weights = likelihood.table.weights
    return np.ones(at.stop - at.start) if weights is None else weights[at]


def sparse_scores(likelihood: RowLikelihood, point: Array) -> Any:
    """The scores in the coordinates as a sparse matrix; None unless a design makes them so."""
    table = likelihood.table
    return sparse_slopes(
        likelihood.function, point, likelihood.layout.fixed, table.columns, len(table)
    )


def outer_products(likelihood: RowLikelihood, point: Array, basis: Array, power: int) -> Array:
    """The sum of the scores' outer products, each times a power of its row's weight."""

    def summed(part: RowLikelihood) -> Array:
        if isinstance(part, MarginalLikelihood):
            return (own := part.group_scores(point) @ basis).T @ own
        if (sparse := sparse_scores(part, point)) is not None:
            plain = sparse.T @ sparse.multiply(part.table.row_weights[:, None] ** power)
            meat = basis.T @ (plain @ basis)
            # Only scores taken along a weak direction itself keep their digits.
            if (meat.diagonal() >= LEAST_LEFT * (plain.diagonal() @ basis**2)).all():
                return (meat + meat.T) / 2
        meat = np.zeros((basis.shape[1],) * 2)
        for at, scores in part.scores(point, basis):
            scores = scores * np.sqrt(row_weights(part, at)[:, None] ** power)
            meat += scores.T @ scores
        return meat

    return np.sum(likelihood.map(summed), axis=0)


def sum_by_cluster(
    likelihood: RowLikelihood,
    rows: Callable[[RowLikelihood], Iterable[tuple[slice, Array]]],
    strata: bool = False,
) -> tuple[list[Any], Array]:
    """The labels of the clusters or `strata` that have rows, and each one's sum of `rows`."""

    def summed(part: RowLikelihood) -> tuple[list[Any], Array]:
        table, sums = part.table, np.zeros(0)
        groups = table.strata if strata else table.groups
        levels = table.strata_levels if strata else table.group_levels
        assert groups is not None
        for at, values in rows(part):
            sums = sums if len(sums) else np.zeros((len(levels), values.shape[1]))
            order = np.argsort(groups[at], kind="stable")
            codes, starts = np.unique(groups[at][order], return_index=True)
            sums[codes] += np.add.reduceat(values[order], starts)
        present = np.flatnonzero(np.bincount(groups))
        return [levels[code] for code in present], sums[present]

    parts = likelihood.map(summed)
    if len(parts) == 1:
        return parts[0]
    position: dict[Any, int] = {}
    places = [[position.setdefault(label, len(position)) for label in own] for own, _ in parts]
    sums = np.zeros((len(position), parts[0][1].shape[1]))
    for at, (_, own) in zip(places, parts):
        sums[at] += own
    return list(position), sums


def _weighted_scores(
    part: RowLikelihood, point: Array, basis: Array
) -> Iterable[tuple[slice, Array]]:
    if not basis.size:
        return [(slice(None), np.zeros((part.n_rows, 0)))]
    return ((at, x * row_weights(part, at)[:, None]) for at, x in part.scores(point, basis))


def cluster_scores(likelihood: RowLikelihood, point: Array, basis: Array) -> Array:
    """The sum of the scores in each cluster."""
    return sum_by_cluster(likelihood, lambda part: _weighted_scores(part, point, basis))[1]


def _cluster_meat(likelihood: RowLikelihood, point: Array, basis: Array) -> tuple[Array, Estimator]:
    labels, sums = sum_by_cluster(likelihood, lambda part: _weighted_scores(part, point, basis))
    if (count := len(sums)) < 2:
        raise DataError("Every row has the same cluster label. Cluster errors need many clusters.")
    if not likelihood.has_strata:
        return count / (count - 1) * sums.T @ sums, Estimator("cluster", clusters=count)
    position: dict[Any, int] = {}
    codes = np.array([position.setdefault(stratum, len(position)) for stratum, _ in labels])
    sizes, means = np.bincount(codes), np.zeros((len(position), sums.shape[1]))
    np.add.at(means, codes, sums / sizes[codes, None])
    spread = (sums - means[codes]) * _corrections(list(position), sizes, "cluster")[codes, None]
    return spread.T @ spread, Estimator("cluster", clusters=count, strata=len(position))


def _stratified_meat(
    likelihood: RowLikelihood, point: Array, basis: Array
) -> tuple[Array, Estimator]:
    """The spread of the rows' weighted scores about their strata's means."""

    def units(part: RowLikelihood) -> Iterable[tuple[slice, Array, Array]]:
        for at, scores in part.scores(point, basis):
            weights = row_weights(part, at)[:, None]
            yield (at, weights**0, scores * weights) if part.sampling else (at, weights, scores)

    def totals(part: RowLikelihood) -> Iterable[tuple[slice, Array]]:
        return ((at, np.c_[counts, counts * scores]) for at, counts, scores in units(part))

    labels, sums = sum_by_cluster(likelihood, totals, strata=True)
    means, corrections = sums[:, 1:] / sums[:, :1], _corrections(labels, sums[:, 0], "row")
    position = {label: index for index, label in enumerate(labels)}

    def summed(part: RowLikelihood) -> Array:
        codes = np.array([position.get(k, 0) for k in part.table.strata_levels])[part.table.strata]
        spreads = (
            (scores - means[codes[at]]) * corrections[codes[at], None] * np.sqrt(counts)
            for at, counts, scores in units(part)
        )
        return sum((spread.T @ spread for spread in spreads), np.zeros(()))

    return np.sum(likelihood.map(summed), axis=0), Estimator("sandwich", strata=len(labels))


def _corrections(strata: list[Any], sizes: Array, unit: str) -> Array:
    """The root of n / (n - 1), for the mean that each stratum estimates."""
    if lonely := [repr(label) for label, size in zip(strata, sizes) if size <= 1]:
        raise DataError(
            f"A stratum needs two {unit}s or more to show its variance, unlike {listing(lonely)}. "
            "Merge each such stratum with a similar one."
        )
    return np.sqrt(sizes / (sizes - 1))


def _newey_west_meat(likelihood: RowLikelihood, point: Array, basis: Array, lags: int) -> Array:
    """Bartlett's weights are those of the outer products of moving sums of the scores."""
    width = basis.shape[1]
    meat, recent = np.zeros((width, width)), np.zeros((lags, width))

    def slide(scores: Array) -> Array:
        nonlocal recent
        joined = np.r_[recent, scores]
        running = np.cumsum(np.r_[np.zeros((1, width)), joined], axis=0)
        sums, recent = running[lags + 1 :] - running[: len(scores)], joined[len(scores) :]
        return sums.T @ sums / (lags + 1)

    for at, scores in likelihood.scores(point, basis):
        weights = row_weights(likelihood, at)
        if likelihood.table.sampling:
            meat += slide(scores * weights[:, None])
            continue
        if (weights != np.round(weights)).any():
            raise DataError("HAC repeats each row by its frequency, so weights must be whole.")
        # Once a run of one row fills the window, each further copy adds the same amount.
        copies = np.minimum(weights, lags + 1)
        meat += (lags + 1) * (scores * (weights - copies)[:, None]).T @ scores
        meat += slide(np.repeat(scores, copies.astype(int), axis=0))
    return meat + slide(np.zeros((lags, width)))
