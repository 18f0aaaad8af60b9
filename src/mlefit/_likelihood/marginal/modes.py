"""The most probable latent values at each of some points, by Newton's method in every group."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mlefit._backend.elimination import Factorization, Pattern, scatter
from mlefit._backend.latent_kernels import Bound
from mlefit._base import Array
from mlefit._likelihood.marginal.joint import Factor, Joint

_MOST_STEPS, _ROUGH_STEPS, _REFINEMENTS = 80, 4, 8
# Squared lengths of a step, in conditional standard deviations.
_ARRIVED, _NEAR, _ROUGHLY, _FAR = 1e-20, 1e-7, 1e-2, 100.0
_LOST = 1e-13  # a gain that is this share of a height drowns in its rounding
_WORTH_DROPPING = 8192  # rows times points that have arrived, while others have not
_SHORTEST = 1e-30  # share of a step


class Expansion(NamedTuple):
    """The joint log-density by group, its gradient, and minus its Hessian, as entries."""

    heights: Array
    gradient: Array
    bowl: Array


class Modes(NamedTuple):
    values: Array
    expansion: Expansion
    factorization: Factorization
    found: Array  # for each point, whether every group has a proper maximum


def weighted(factor: Factor, by_row: Array) -> Array:
    return by_row if factor.weights is None else by_row * factor.weights


class Surface:
    """A joint density as a function of its latent values, with `ties` added to its pattern."""

    def __init__(self, joint: Joint, ties: Array) -> None:
        self.joint, self.size, self.count = joint, len(joint.groups), int(joint.groups[-1]) + 1
        ends = [own.reads[own.kernel.pairs] for own in joint.factors]
        flat = [*(own.reshape(2, -1) for own in ends), ties]
        self._ends = np.concatenate(flat, axis=1)
        self.pattern = Pattern(self.size, self._ends)
        *entries, self.ties = np.split(self.pattern.entries, np.cumsum([e[0].size for e in ends]))
        self.entries = [own.reshape(end[0].shape) for own, end in zip(entries, ends)]
        # A row may read one value twice, and then both halves of their derivative fall on it.
        self.twice = [
            1 + ((end[0] == end[1]) & (own.kernel.pairs[0] != own.kernel.pairs[1])[:, None])
            for own, end in zip(joint.factors, ends)
        ]
        self.twice = [own if (own > 1).any() else None for own in self.twice]  # type: ignore[misc]
        self.row_groups = [joint.groups[own.reads[0]] for own in joint.factors]
        self.starts = np.searchsorted(joint.groups, np.arange(self.count))
        self.quadratic = all(own.kernel.quadratic for own in joint.factors)
        self._binders = [own.kernel.on(own.columns, len(own.rows)) for own in joint.factors]
        self.n_rows = sum(own.reads.size for own in joint.factors)

    def bind(self, points: Array, fixed: Array) -> list[Bound]:
        return [binder(points, fixed) for binder in self._binders]

    def by_group(self, by_value: Array) -> Array:
        return by_value if self.count == self.size else np.add.reduceat(by_value, self.starts, 1)

    def spread(self, by_group: Array) -> Array:
        return by_group if self.count in (1, self.size) else by_group.take(self.joint.groups, 1)

    def totals(self, position: int, by_row: Array) -> Array:
        """Of one factor's rows, in each group."""
        if self.count == 1:
            return by_row.sum(axis=1, keepdims=True)
        return scatter(self.row_groups[position], by_row, self.count)

    @cached_property
    def _ties(self) -> tuple[Array, Array]:
        """The entries off the diagonal, and their two ends."""
        entries, firsts = np.unique(self.pattern.entries, return_index=True)
        return entries[entries >= self.size], self._ends[:, firsts[entries >= self.size]]

    def times(self, matrices: Array, vectors: Array) -> Array:
        """For matrices that have the Hessian's pattern."""
        entries, ends = self._ties
        products = matrices.take(entries, 1)[:, None] * vectors.take(ends[::-1], 1)
        return matrices[:, : self.size] * vectors + scatter(ends, products, self.size)

    def expand(self, bounds: Sequence[Bound], values: Array) -> Expansion:
        gradient = -values * self.joint.standard
        heights, bowl = self.by_group(gradient * values / 2), np.zeros(())
        for k, (factor, bound) in enumerate(zip(self.joint.factors, bounds)):
            found = weighted(factor, bound.curvature(values.take(factor.reads, 1)))
            first, second = found[:, 1 : 1 + len(factor.reads)], found[:, 1 + len(factor.reads) :]
            second = second if self.twice[k] is None else second * self.twice[k]
            heights = heights + self.totals(k, found[:, 0])
            gradient += scatter(factor.reads, first, self.size)
            bowl = bowl - scatter(self.entries[k], second, self.pattern.length)
        bowl[:, : self.size] += self.joint.standard
        return Expansion(heights, gradient, bowl)

    def _nearer(self, bounds: Sequence[Bound], start: Array, here: Expansion) -> Array:
        """In each group, the start or else zero, if that is higher."""
        heights = sum(
            self.totals(k, weighted(own, bound.height(0 * start.take(own.reads, 1)))[:, 0])
            for k, (own, bound) in enumerate(zip(self.joint.factors, bounds))
        )
        return start * self.spread(here.heights >= heights)

    def modes(
        self, bounds: Sequence[Bound], start: Array, rough: bool = False, warm: bool = False
    ) -> Modes:
        """Each group has a step length of its own, and each point leaves once all have arrived.

        A `rough` search takes few steps, and makes do with where they end. A `warm` start is from
        another point, and may turn out worse than none.
        """
        count, active, own = len(start), np.arange(len(start)), bounds
        most, close = (_ROUGH_STEPS, _ROUGHLY) if rough else (_MOST_STEPS, _ARRIVED)
        most = min(most, _REFINEMENTS) if self.quadratic else most
        ends, found = start.copy(), np.zeros(count, dtype=bool)
        base, step, at, factorization = np.zeros_like(start), start, start, None
        height, before = np.full((count, self.count), -np.inf), np.full((count, self.count), np.inf)
        length = np.ones_like(height)
        for iteration in range(most + 1):
            here = self.expand(own, at)
            if factorization is None or not self.quadratic:
                factorization = Factorization(self.pattern, here.bowl)
            newton = factorization.solve(here.gradient)
            decrement, gain = self.by_group(newton * here.gradient), here.heights - height
            far = warm and not (iteration or self.quadratic or decrement.max() < _FAR)
            if far and not np.array_equal(nearer := self._nearer(own, start, here), start):
                return self.modes(bounds, nearer, rough)
            near = before < _NEAR + _LOST * np.abs(here.heights)
            taken = np.isfinite(here.heights + decrement) & ((gain > 0) | near)
            settled = taken & ((decrement < close) | (decrement > before / 4) & near)
            if not factorization.definite.all():
                proper = self.by_group(1 - factorization.definite) == 0
                # A point that is level by symmetry may be a saddle.
                newton += self.spread(~proper & (decrement < _NEAR)) * self._nudge()
                settled, decrement = settled & proper, np.where(proper, decrement, np.inf)
            arrived = settled.all(axis=1)
            done = arrived | (length.min(axis=1) < _SHORTEST) | (iteration == most)
            if (
                not done.all()
                and done.sum() * self.n_rows < _WORTH_DROPPING
                and arrived[done].all()
            ):
                done[:] = False
            if done.any():
                ends[active[done]], found[active[done]] = at[done], (arrived | rough)[done]
                if done.all():
                    break
            # On an exponential slope Newton's steps are all of one length, so lengthen them.
            longer = np.where((gain > 0.6 * before) & (gain > 10), 2 * length, 1.0)
            if taken.all():
                base, step, height, before, length = at, newton, here.heights, decrement, longer
            else:
                moved = self.spread(taken)
                base, step = np.where(moved, at, base), np.where(moved, newton, step)
                before, length = (
                    np.where(taken, decrement, before),
                    np.where(taken, longer, length / 4),
                )
                height = np.where(taken, here.heights, height)
                length[height == -np.inf] **= 8  # back to zero, and soon give up
            if done.any():
                left, factorization = np.flatnonzero(~done), None
                state = active, base, step, height, before, length
                active, base, step, height, before, length = (array[left] for array in state)
                own = [bound.take(left) for bound in own]
            at = base + self.spread(length) * step
        if len(active) < count:
            here = self.expand(bounds, ends)
            factorization = Factorization(self.pattern, here.bowl)
        assert factorization is not None
        return Modes(ends, here, factorization, found)

    def is_normal(self, bounds: Sequence[Bound], modes: Modes) -> bool:
        """Whether the curvature is the same away from the modes, whatever the kernels' form."""
        moves = modes.factorization.coloured(np.random.default_rng(0).normal(size=self.size))
        bowl = self.expand(bounds, modes.values + 3 * moves).bowl
        return np.allclose(bowl, modes.expansion.bowl, rtol=1e-8, atol=1e-12 * np.abs(bowl).max())

    def _nudge(self) -> Array:
        return np.random.default_rng(0).uniform(0.1, 0.3, self.size)
