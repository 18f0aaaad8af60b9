"""Starting points drawn from the data's own scales, for a batch of data sets."""

from collections.abc import Iterator, Mapping

import numpy as np

from mlefit._base import Array
from mlefit._data.sparse import dense_rows
from mlefit._declare.constraints import to_free
from mlefit._declare.model import call_by_name
from mlefit._problem.jitter import formula_error
from mlefit._problem.problem import Problem
from mlefit._trace.parameters import Piece

_PLAIN = np.array([0.0, 0.01, 0.1, 0.3, 0.5, 1, 2, 5, 20, -0.01, -0.1, -0.3, -1, -3])
_QUANTILES = np.array([0, 0.03, 0.1, 0.25, 0.4, 0.5, 0.6, 0.75, 0.9, 0.97, 1])
_MOST_COLUMNS, _MOST_ROWS, _MOST_OPTIONS = 6, 1024, 100


def _sampled_columns(problem: Problem) -> dict[str, Array]:
    """Each column as (sets, rows, width), with the same number of rows from every set."""
    lengths = np.array([len(problem.table)]) if problem.lengths is None else problem.lengths
    spots = np.linspace(0, 1, min(int(lengths.max()), _MOST_ROWS))
    rows = (np.cumsum(lengths) - lengths)[:, None] + np.rint(spots * (lengths[:, None] - 1)).astype(
        int
    )
    return {
        name: np.nan_to_num(values.reshape(*rows.shape, -1).astype(float), posinf=0, neginf=0)
        for name, values in dense_rows(problem.table.columns, rows.ravel()).items()
    }


def _magnitudes(columns: Mapping[str, Array]) -> tuple[Array, Array]:
    """Locations and positive scales that a parameter of these data might have, for each set."""
    narrow = sorted(columns.values(), key=lambda values: values.shape[2])
    data = np.sort(
        np.concatenate([v[:, :, :3] for v in narrow], axis=2)[:, :, :_MOST_COLUMNS], axis=1
    )
    quantiles = data[:, np.rint(_QUANTILES * (data.shape[1] - 1)).astype(int)]
    mean, spread = data.mean(axis=1, keepdims=True), data.std(axis=1, keepdims=True)
    beyond = np.array([[0.05], [1.0]]) * spread
    locations = [quantiles[:, 1:-1], mean, quantiles[:, :1] - beyond, quantiles[:, -1:] + beyond]
    locations.append(quantiles[:, :1] / 2)
    middle = (quantiles[:, 7:8] - quantiles[:, 3:4]) / 1.35
    scales = [spread, spread / 3, spread / 10, middle, spread**2, 1 / spread, 1 / np.abs(mean)]
    scales += [np.abs(mean), 3 / spread, np.abs(mean) / spread, spread[:, :, :1] / spread]
    flat = [np.concatenate(part, axis=1).reshape(len(data), -1) for part in (locations, scales)]
    return flat[0], flat[1]


class Candidates:
    """Draws and improves points in which the coordinates that `given` has are kept."""

    def __init__(
        self, problem: Problem, given: Array, rng: np.random.Generator, wary: bool
    ) -> None:
        self.wary = wary  # of points at which the density's formula has lost its digits
        self.problem, self.given, self.rng = problem, given, rng
        self.columns = _sampled_columns(problem)
        self.locations, self.scales = _magnitudes(self.columns)
        layout = problem.layout
        self.open = [
            (piece, layout.coordinates[piece.name])
            for piece in layout.pieces
            if np.isnan(given[layout.coordinates[piece.name]]).any()
        ]
        self.options = {piece.name: self._options(piece, at) for piece, at in self.open}

    def _options(self, piece: Piece, at: slice) -> Array:
        """Values for one parameter's coordinates, as (sets, options, coordinates)."""
        layout, sets = self.problem.layout, len(self.scales)
        plain = np.broadcast_to(_PLAIN, (sets, len(_PLAIN)))
        natural = np.c_[self.locations, self.scales]
        logarithmic = layout.logarithmic[at]
        if piece.elementwise and logarithmic[0]:
            ends = layout.entries.low[piece.start], layout.entries.high[piece.start]
            pool = np.c_[
                to_free(natural, *ends), to_free(plain, *ends), plain[:, -2:], plain[:, 5:8]
            ]
            if min(map(abs, ends)) and np.isinf(ends).any():
                pool = np.c_[pool, np.sign(sum(ends)) * np.log(self.scales)]
        elif piece.elementwise or not logarithmic.any():
            pool = np.c_[natural, -self.scales, np.log(self.scales), plain]
        else:
            pool = np.c_[self.locations, np.log(self.scales), plain]
        pool = np.nan_to_num(pool[:, np.isfinite(pool).any(axis=0)], posinf=0, neginf=0)
        if piece.size == 1:
            return pool[:, :, None]

        count = pool.shape[1]
        first = np.zeros((sets, count, piece.size))
        first[:, :, 0] = pool
        # Options of like origin sit side by side, so neighbours make a plausible vector.
        near = np.arange(count)[:, None] + self.rng.integers(-6, 7, (count, piece.size))
        varied = pool[:, near.clip(0, count - 1)]
        if not piece.elementwise and logarithmic.any() and not logarithmic.all():
            gaps = np.nan_to_num(np.log(self.scales), posinf=0, neginf=0)
            picks = self.rng.integers(0, gaps.shape[1], near.shape)
            varied = np.where(logarithmic, gaps[:, picks], varied)
        small = np.broadcast_to(self.rng.normal(size=(8, piece.size)) / 2, (sets, 8, piece.size))
        equal = np.repeat(pool[:, :, None], piece.size, axis=2)
        by_column = list(self._by_column(piece, bool(logarithmic[0])))
        drawn = np.concatenate([first, varied, equal], axis=1)
        kept = self.rng.permutation(3 * count)[: _MOST_OPTIONS if piece.size > 4 else None]
        return np.concatenate([drawn[:, kept], small, *by_column], axis=1)

    def _by_column(self, piece: Piece, logarithmic: bool) -> Iterator[Array]:
        """Options for a parameter that has one entry, or row, per column of a matrix."""
        for values in self.columns.values():
            width = values.shape[2]
            if width != piece.constraint.shape[0] or width > piece.size:
                continue
            mean, spread = values.mean(axis=1), values.std(axis=1)
            draws = self.rng.normal(size=(8, width)) / np.sqrt(width)
            slopes = draws / np.hypot(mean, spread)[:, None]
            options = np.log(spread)[:, None] if logarithmic else np.c_["1", mean[:, None], slopes]
            options = np.nan_to_num(options, posinf=0, neginf=0)
            yield np.pad(options, [(0, 0), (0, 0), (0, piece.size - width)])

    def _completed(self, points: Array) -> Array:
        return np.where(np.isnan(self.given), points, self.given)

    def origin(self) -> Array:
        """Zero in every free coordinate, as (sets, 1, coordinates)."""
        return self._completed(np.zeros((len(self.scales), 1, self.problem.size)))

    def random(self, count: int) -> Array:
        """Points that draw each parameter at random from its options, or leave it at zero."""
        points = np.zeros((len(self.scales), count, self.problem.size))
        for piece, at in self.open:
            options = self.options[piece.name]
            chosen = options[:, self.rng.integers(0, options.shape[1], count)]
            points[:, :, at] = chosen * (self.rng.random(count) > 0.15)[:, None]
        return self._completed(points)

    def from_rule(self) -> Array:
        """The model's own starts, NaN where they are silent or not allowed."""
        problem, layout = self.problem, self.problem.layout
        starts = []
        for index in range(problem.n_sets if problem.model.start else 0):
            table = problem.only(index).table
            columns = {"weights": table.row_weights, **table.columns}
            given = call_by_name(problem.model.start, columns)  # type: ignore[arg-type]
            points = []
            for start in [given] if isinstance(given, Mapping) else given:
                usable = {k: v for k, v in start.items() if np.isfinite(v).all()}
                points.append(layout.free(layout.entries.read(usable, "The model's start")))
            starts.append(points)
        most = max(map(len, starts), default=0)
        padded = np.full((problem.n_sets, most, problem.size), np.nan)
        for index, own in enumerate(starts):
            padded[index, : len(own)] = np.reshape(own, (len(own), problem.size))
        return self._completed(padded)

    def score(self, points: Array) -> tuple[Array, Array]:
        """The log-likelihood of the possible rows, and the number of the others."""
        sets, count, size = points.shape
        scores = self.problem.partial_values(
            points.reshape(-1, size), np.arange(sets).repeat(count)
        )
        if self.wary:
            lost = ~(
                formula_error(self.problem, points[0], scores[0]) <= 1e-3 + 1e-9 * np.abs(scores[0])
            )
            scores[0][lost & (scores[1] == 0)] = -np.inf
        value, impossible = (score.reshape(sets, count) for score in scores)
        return value, np.where(np.isfinite(value), impossible, np.inf)

    def ranked(self, points: Array) -> tuple[Array, Array]:
        """The points of each set, best first and repeats last, and whether each is feasible."""
        value, impossible = self.score(points)
        order = np.lexsort((-value, impossible))
        value, impossible = (np.take_along_axis(a, order, 1) for a in (value, impossible))
        repeated = np.c_[np.zeros(len(value), dtype=bool), np.diff(value) == 0]
        last = np.argsort(repeated, axis=1, kind="stable")
        order, impossible = (np.take_along_axis(a, last, 1) for a in (order, impossible))
        return np.take_along_axis(points, order[:, :, None], 1), impossible == 0

    def improved(self, points: Array) -> Array:
        """Give each parameter in turn its best option. Only NaN coordinates move, if any are."""
        missing = np.isnan(points)
        movable = missing | ~missing.any(axis=2, keepdims=True)
        points = np.nan_to_num(points)
        for piece, at in self.open:
            options = self.options[piece.name]
            trials = np.repeat(points, options.shape[1] + 1, axis=1)
            trials[:, 1:, at] = np.where(movable[:, :, at], options, points[:, :, at])
            points = self.ranked(self._completed(trials))[0][:, :1]
        return points
