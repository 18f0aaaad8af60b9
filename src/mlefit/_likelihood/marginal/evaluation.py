"""Values and derivatives of one data set's marginal log-likelihood, summed over its groups."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from mlefit._backend.elimination import Factorization
from mlefit._backend.latent_kernels import Bound
from mlefit._base import Array
from mlefit._likelihood.layout import Layout
from mlefit._likelihood.marginal.differences import Differences
from mlefit._likelihood.marginal.integral import NUMBERS, Integral
from mlefit._likelihood.marginal.joint import Joint
from mlefit._likelihood.marginal.modes import Modes, Surface
from mlefit._threads import on_all_cores

_T = TypeVar("_T")

_STRETCH = 2**14  # rows
_REMEMBERED_NUMBERS, _MOST_REMEMBERED = 2**22, 128


class Marginal:
    """It starts each search for the modes from those of the nearest point that it remembers."""

    def __init__(self, joint: Joint, layout: Layout, rough: bool) -> None:
        self.joint, self.layout, self.rough = joint, layout, rough
        self.integrals = [Integral(own) for own in joint.stretches(_STRETCH)]
        ends = np.cumsum([own.size for own in self.integrals])
        self.spans = [slice(end - own.size, end) for end, own in zip(ends, self.integrals)]
        self._room = int(np.clip(_REMEMBERED_NUMBERS // ends[-1], 2, _MOST_REMEMBERED))
        self._visited = np.zeros((0, layout.size)), np.zeros((0, ends[-1]))  # points, and modes
        self._units = np.ones(layout.size)  # about one conditional standard error

    def _starts(self, points: Array) -> Array:
        visited, modes = self._visited
        if not len(visited):
            return np.zeros((len(points), modes.shape[1]))
        gaps = np.abs(points[:, None] - visited) @ (1 / self._units)
        return modes[np.nan_to_num(gaps, nan=np.inf).argmin(axis=1)]

    def _remember(self, points: Array, modes: Array, values: Array) -> None:
        kept = np.flatnonzero(values > -np.inf)
        kept = kept[np.argsort(-values[kept])[: self._room // 2]]
        old_points, old_modes = (own[: self._room - len(kept)] for own in self._visited)
        self._visited = np.vstack([points[kept], old_points]), np.vstack([modes[kept], old_modes])

    def each(
        self,
        points: Array,
        job: Callable[[Integral, Sequence[Bound], Modes], _T],
        starts: Array | None = None,
    ) -> list[list[_T]]:
        """For each stretch of groups, a job's results on batches of the points."""
        starts = self._starts(points) if starts is None else starts

        def run(index: int) -> list[_T]:
            integral, results = self.integrals[index], []
            step = max(1, NUMBERS // max(integral.n_rows, integral.pattern.length // 4))
            for at in (slice(k, k + step) for k in range(0, len(points), step)):
                bounds = integral.bind(points[at], self.layout.fixed)
                modes = integral.modes(bounds, starts[at, self.spans[index]], self.rough, warm=True)
                starts[at, self.spans[index]] = np.where(modes.found[:, None], modes.values, 0)
                results.append(job(integral, bounds, modes))
            return results

        # The first goes by itself, since it may have programs to make.
        return [run(0), *on_all_cores(run, range(1, len(self.integrals)))]

    def at(self, point: Array, job: Callable[[Integral, Sequence[Bound], Modes], _T]) -> list[_T]:
        """A job's result on each stretch of groups."""
        return [results[0] for results in self.each(point[None], job)]

    def covariances(self, point: Array, modes: Array, pairs: Array) -> Array:
        """Those of pairs of latent values, given as two rows, in the normal approximation."""
        found = np.zeros(pairs.shape[1])
        owners = np.searchsorted([span.stop for span in self.spans], pairs, side="right")
        order = np.flatnonzero(owners[0] == owners[1])
        order = order[np.argsort(owners[0, order], kind="stable")]
        shares = np.split(order, np.searchsorted(owners[0, order], range(1, len(self.spans))))
        for integral, span, at in zip(self.integrals, self.spans, shares):
            ties = pairs[:, at] - span.start
            diagonal = np.array_equal(*ties)
            own = integral if diagonal else Surface(integral.joint, ties)
            bowl = own.expand(own.bind(point[None], self.layout.fixed), modes[None, span]).bowl
            found[at] = Factorization(own.pattern, bowl).inverse()[
                0, ties[0] if diagonal else own.ties
            ]
        return found

    def _totals(self, points: Array, nodes: int, sloped: bool, starts: Array) -> Array:
        """The value and then any gradient. The starts become the modes."""

        def job(integral: Integral, bounds: Sequence[Bound], modes: Modes) -> Array:
            value, slopes = integral.evaluate(bounds, modes, nodes, sloped)
            pulled = [sum(bound.pull(own) for bound, own in zip(bounds, slopes))] * sloped
            return np.column_stack([value, *pulled])

        return np.sum([np.concatenate(own) for own in self.each(points, job, starts)], axis=0)

    def _batches(self, count: int) -> Iterator[slice]:
        step = max(
            1, _REMEMBERED_NUMBERS // (len(self.joint.groups) + self._room * self.layout.size)
        )
        return (slice(start, start + step) for start in range(0, count, step))

    def totals(self, points: Array, nodes: int, sloped: bool, keep: bool = True) -> Array:
        """As (points, results): the value, and then if `sloped` the gradient."""
        found = np.empty((len(points), 1 + sloped * self.layout.size))
        for at in self._batches(len(points)):
            modes = self._starts(points[at])
            found[at] = self._totals(points[at], nodes, sloped, modes)
            if keep:
                self._remember(points[at], modes, found[at, 0])
        found[~np.isfinite(found[:, 0]), 1:] = np.nan
        return found

    def hessians(self, points: Array, nodes: int, basis: Array | None) -> tuple[Array, ...]:
        """The Hessian, times any basis, is a difference of exact gradients."""
        found = self.totals(points, nodes, True)
        value, gradient, size = found[:, 0], found[:, 1:], self.layout.size
        bends = np.full((len(points), size, size if basis is None else basis.shape[-1]), np.nan)
        usable = np.isfinite(found).all(axis=1)
        differences = Differences(
            lambda at: self.totals(at, nodes, True, keep=False)[:, 1:],
            self.layout.logarithmic,
            len(self.joint.factors[0].rows),
        )
        if usable.any() and basis is None:
            bends[usable], self._units = differences.hessians(
                points[usable], gradient[usable], self._units
            )
        elif usable.any() and basis is not None:
            moves = np.broadcast_to(basis, (len(points), *basis.shape[-2:])).mT[usable]
            owners = points[usable].repeat(moves.shape[1], axis=0)
            along = differences.along(owners, moves.reshape(-1, size), self._units)
            bends[usable] = along.reshape(moves.shape).mT
        return value, gradient, bends
