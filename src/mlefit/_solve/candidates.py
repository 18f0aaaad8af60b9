"""Starting points: drawn from each parameter's options, ranked, and improved."""

from functools import cached_property

import numpy as np

from mlefit._base import Array
from mlefit._likelihood.protocol import Likelihood
from mlefit._solve.options import Options

_FIRST_DRAWS, _DRAWS_EACH, _MOST_DRAWS = 24, 64, 320
_DESPERATE_DRAWS = 2000
_SPACED = np.r_[1, 3, 7, 15, 30, np.setdiff1d(np.arange(0, 64, 2), 30)]  # ranks, in order of use
_LEFT_AT_ZERO = 0.15
_LOST_DIGITS, _CHECKED_FIRST = 1e-3, 8


class Candidates:
    """Points in which the coordinates that `given` has are kept."""

    def __init__(self, likelihood: Likelihood, given: Array, seed: int) -> None:
        self.likelihood, self.given, self.seed = likelihood, given, seed
        layout, self.missing = likelihood.layout, np.isnan(given)
        places = ((piece, layout.coordinates[piece.name]) for piece in layout.pieces)
        self.open = [(piece, at) for piece, at in places if self.missing[at].any()]
        self.scorer, self.wary = likelihood, False

    @cached_property
    def rng(self) -> np.random.Generator:
        return np.random.default_rng(self.seed)

    @cached_property
    def options(self) -> Options:
        return Options(self.likelihood, self.rng)

    @cached_property
    def suggested(self) -> Array:
        """The model's own starts."""
        return self._completed(self.likelihood.suggested_starts())

    def first(self) -> Array | None:
        """A start that is quick to find, if it is feasible."""
        whole = self.suggested[~np.isnan(self.suggested).any(axis=1)]
        if not self.open or len(whole) == 1:  # its climb will show whether it is feasible
            return whole[0] if self.open else self.given
        if not len(whole):
            partial = np.where(np.isnan(self.suggested), 0, self.suggested)
            whole = np.concatenate([partial, self._origin(), self._random(_FIRST_DRAWS)])
        value, impossible = self._score(whole)
        value[impossible > 0] = -np.inf
        return whole[value.argmax()] if value.max() > -np.inf else None

    def starts(self, thorough: bool = False) -> Array:
        """Feasible starts: the best, the model's own, the origin, then ever less promising ones.

        Unless `thorough`, they are ranked on a few rows, and with no regard to lost digits.

        Raises:
            DataError: naming the impossible rows, if no start is feasible.
        """
        sketch = self.likelihood if thorough else self.likelihood.sketch()
        for scorer in dict.fromkeys((sketch, self.likelihood)):
            self.scorer, self.wary = scorer, thorough
            starts = self._proposed()
            self.scorer = self.likelihood
            if (feasible := self._score(starts)[1] == 0)[0]:
                break
        if not feasible.any():
            raise self.likelihood.impossible(starts[:8])
        return starts[feasible]

    def recombined(self, parents: Array, count: int) -> Array:
        """The best of many copies of some points that each have one part drawn afresh."""
        children = parents[np.arange(4 * count) % len(parents)]
        layout, fresh = self.likelihood.layout, self._random(len(children))
        owners = np.repeat(np.arange(len(layout.pieces)), [piece.size for piece in layout.pieces])
        chosen = self.rng.integers(len(owners), size=(len(children), 1))
        whole = self.rng.random((len(children), 1)) < 0.5
        redrawn = np.where(whole, owners == owners[chosen], np.arange(len(owners)) == chosen)
        children, feasible = self._ranked(np.where(redrawn & (fresh != 0), fresh, children))
        return children[feasible][: 2 * count : 2]

    def _proposed(self) -> Array:
        special = [self._improved(s) if np.isnan(s).any() else s for s in self.suggested[:, None]]
        special.append(self._origin())
        drawn = self._random(min(_DRAWS_EACH * len(self.open), _MOST_DRAWS))
        drawn, feasible = self._ranked(np.concatenate([*special, drawn]))
        best = self._improved(drawn[:1])
        if not feasible[0]:
            # A support that moves with the parameters is found by making ever more rows possible.
            drawn, _ = self._ranked(np.concatenate([best, self._random(_DESPERATE_DRAWS)]))
            bests = [self._improved(self._improved(drawn[[k]])) for k in range(4)]
            drawn, _ = self._ranked(np.concatenate([*bests, drawn[:_MOST_DRAWS]]))
            best = drawn[:1]
        return np.concatenate([best, *special, drawn[_SPACED[len(drawn) > _SPACED]]])

    def _completed(self, points: Array) -> Array:
        return np.where(self.missing, points, self.given)

    def _origin(self) -> Array:
        return self._completed(np.zeros((1, len(self.given))))

    def _random(self, count: int) -> Array:
        """Points that draw each parameter at random from its options, or leave it at zero."""
        points = np.zeros((count, len(self.given)))
        for (piece, at), (pick, keep) in zip(
            self.open, self.rng.random((len(self.open), 2, count))
        ):
            options = self.options.of(piece)
            points[:, at] = (
                options[(pick * len(options)).astype(int)] * (keep > _LEFT_AT_ZERO)[:, None]
            )
        return self._completed(points)

    def _score(self, points: Array) -> tuple[Array, Array]:
        """The log-likelihood of the possible rows, and the weight of the others."""
        value, impossible = self.scorer.partial_values(points)
        # Lost digits matter only where they put a point near the top.
        for at in (np.argsort(-value)[:_CHECKED_FIRST], slice(None)) if self.wary else ():
            sound = self.scorer.formula_error(points[at]) <= _LOST_DIGITS + 1e-9 * np.abs(value[at])
            if not (lost := ~sound & (impossible[at] == 0)).any():
                break
            value[at] = np.where(lost, -np.inf, value[at])
        return value, np.where(np.isfinite(value), impossible, np.inf)

    def _ranked(self, points: Array) -> tuple[Array, Array]:
        """The points, best first and repeats last, and whether each is feasible."""
        value, impossible = self._score(points)
        order = np.lexsort((-value, impossible))
        repeated = np.append(False, value[order[1:]] == value[order[:-1]])
        order = order[np.argsort(repeated, kind="stable")]
        return points[order], impossible[order] == 0

    def _improved(self, point: Array) -> Array:
        """Give each parameter in turn its best option. Only NaN coordinates move, if any are."""
        missing = np.isnan(point[0])
        movable = self.missing & (missing if missing.any() else True)
        point = np.where(missing, 0, point)
        for piece, at in self.open:
            if movable[at].any():
                options = self.options.of(piece)
                trials = point.repeat(len(options) + 1, axis=0)
                trials[1:, at] = np.where(movable[at], options, point[:, at])
                value, impossible = self._score(trials)
                point = trials[np.lexsort((-value, impossible))[:1]]
        return point
