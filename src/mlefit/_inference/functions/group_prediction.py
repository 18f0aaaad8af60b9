"""Predictions that depend on latent values: for a known group, or averaged over groups."""

from collections.abc import Callable, Iterator
from functools import cache

import numpy as np
import scipy

from mlefit._backend.function import Columns
from mlefit._base import Array, row_lengths
from mlefit._errors import ModelError
from mlefit._inference.functions.delta import Delta, Linearized
from mlefit._inference.functions.row_rules import RowRule
from mlefit._likelihood.marginal.conditional import modes_at, posterior
from mlefit._likelihood.marginal.integral import gauss_hermite
from mlefit._likelihood.marginal.likelihood import MarginalLikelihood
from mlefit._likelihood.reading import LOOKED_UP, VALUES
from mlefit._trace.places import OUTSIDE

Results = Callable[[Array, Array], Array]  # of points, and latent values as (values, rows)

_NODES, _SOBOL_POINTS = (81, 31, 15), 4096  # for one, two and three values; and for more
_STEP, _UNSEEN = 1e-3, 1e-9  # standard errors
_ENOUGH_ALONE = 0.1  # of a prediction's error, for the latent values to carry it all
_ROWS = 8192


def _nodes(dimensions: int) -> tuple[Array, Array]:
    if dimensions > len(_NODES):
        cube = scipy.stats.qmc.Sobol(dimensions, seed=0).random(_SOBOL_POINTS)
        return scipy.special.ndtri(cube), np.full(_SOBOL_POINTS, 1 / _SOBOL_POINTS)
    if not dimensions:
        return np.zeros((1, 0)), np.ones(1)
    nodes, logs = gauss_hermite(_NODES[dimensions - 1], dimensions)
    return nodes[logs > -40], np.exp(logs[logs > -40])


class GroupPrediction:
    """A rule on some rows. A latent value that the fit knows nothing of is averaged over."""

    def __init__(
        self, likelihood: MarginalLikelihood, rule: RowRule, columns: Columns, extra: float
    ) -> None:
        assert rule.reading is not None
        self.likelihood, self.function = likelihood, rule.function(values_only=True)
        self.count = next(iter(columns.values())).shape[0]
        numbers, self.reads = rule.reading.locate(columns, self.count)
        self.columns = {**rule.with_extra(columns, extra), LOOKED_UP: numbers}
        seen = np.isin(self.reads, likelihood.joint.origins)
        self.unknown = (self.reads == OUTSIDE) | ~seen
        self.averaged: Array = self.unknown.any(axis=0)
        fitted = rule.reading.locate(likelihood.table.columns, likelihood.n_rows)[1]
        if not likelihood.standard[fitted[self.unknown.any(axis=1)]].all():
            raise ModelError(
                "Only standard normal latent values can be averaged over. For those with a "
                "log_density, give each row an index that the fitted data bear on."
            )
        # Two reads of one value move together.
        kinds = np.unique(fitted[self.unknown.any(axis=1)], axis=0, return_inverse=True)[1].ravel()
        nodes, self.weights = _nodes(kinds.max(initial=-1) + 1)
        self.nodes = np.zeros((len(nodes), len(self.reads), 1))
        self.nodes[:, self.unknown.any(axis=1), 0] = nodes[:, kinds]

    def linearized(self, delta: Delta) -> Iterator[tuple[int, slice, Linearized]]:
        """See `RowRule.linearized`."""
        covariances = posterior(self.likelihood, delta.point, self.reads.clip(0))[1]
        covariances = np.where(self.unknown | self.unknown[:, None], 0, covariances)
        modes = cache(lambda key: modes_at(self.likelihood, np.frombuffer(key)))
        for start in range(0, self.count, _ROWS):
            at = slice(start, start + _ROWS)

            def known(point: Array, at: slice = at) -> Array:
                return modes(point.tobytes())[self.reads[:, at]]

            for k in range(self.function.shape[0]):
                yield k, at, _Near(delta, self._results(k, at), known, covariances[:, :, at])

    def _results(self, index: int, at: slice) -> Results:
        columns, unknown = {k: v[at] for k, v in self.columns.items()}, self.unknown[:, at]
        given = self.likelihood.layout.fixed
        rule = zip(self.nodes, self.weights) if unknown.any() else [(self.nodes[0], 1.0)]
        nodes, count = list(rule), unknown.shape[1]

        def results(points: Array, values: Array) -> Array:
            total = np.zeros(count)
            for node, weight in nodes:
                own = {**columns, VALUES: np.where(unknown, node, values).T}
                total += weight * self.function.values(points, given, own, count)[:, index]
            return total

        return results


class _Near:
    """`Linearized`, in which the modes follow the parameters, and have errors of their own."""

    def __init__(
        self, delta: Delta, results: Results, known: Callable[[Array], Array], covariances: Array
    ) -> None:
        self.delta, self.results, self.known = delta, results, known
        point, self.modes = delta.point[None], known(delta.point)
        self.values, self.errors = results(point, self.modes), np.zeros(())
        self.slopes, spreads = self.along(delta.root), np.sqrt(covariances.diagonal().T)
        pulls = np.zeros_like(spreads)
        for k in np.flatnonzero(spreads.any(axis=1)):
            step = _STEP * spreads * (np.arange(len(spreads)) == k)[:, None]
            change = results(point, self.modes + step) - results(point, self.modes - step)
            pulls[k] = change / np.where(step[k] > 0, 2 * step[k], np.inf)
        self.leans = np.einsum("abr,br->ar", covariances, pulls)
        self.own = np.sqrt(np.abs(np.einsum("ar,ar->r", self.leans, pulls)))
        self.errors = np.hypot(row_lengths(self.slopes), self.own)

    def at(self, point: Array) -> Array:
        return self.results(point[None], self.known(point))

    def at_each(self, points: Array, codes: Array) -> Array:
        """For rows that are all averaged over groups, and so read no mode."""
        return self.results(points[codes], self.modes)

    def along(self, moves: Array) -> Array:
        errors, point = row_lengths(self.delta.root), self.delta.point
        lengths = np.abs(moves.T / np.where(errors > 0, errors, 1)).max(axis=1, initial=0)
        slopes = np.zeros((len(self.values), len(lengths)))
        for k in np.flatnonzero(lengths):
            step = moves[:, k] * (_STEP / lengths[k])
            change = self.at(point + step) - self.at(point - step)
            # A spread that has reached zero moves nothing but last digits.
            slopes[:, k] = (
                change * (np.abs(change) > _UNSEEN * self.errors) * lengths[k] / (2 * _STEP)
            )
        return slopes

    def moved(self, distances: Array) -> Array:
        point, root = self.delta.point, self.delta.root
        shares = np.nan_to_num(distances / self.errors, posinf=0, neginf=0)
        # A predictor is linear in the latent values, but not in those and their scale together.
        alone = self.own > _ENOUGH_ALONE * self.errors
        values = self.modes + self.leans * shares * np.where(alone, self.errors / self.own, 1) ** 2
        shares = shares * ~alone
        for move, slopes in zip(_STEP * root.T, self.slopes.T):
            follows = (self.known(point + move) - self.known(point - move)) / (2 * _STEP)
            values = values + follows * slopes * shares
        return self.results(point + self.slopes * shares[:, None] @ root.T, values)
