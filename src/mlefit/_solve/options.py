"""Plausible values for each parameter's coordinates, from the data's own scales."""

from collections.abc import Iterator, Mapping
from functools import cached_property

import numpy as np

from mlefit._base import Array
from mlefit._likelihood.protocol import Likelihood
from mlefit._model.constraints import to_free
from mlefit._trace.parameters import Piece

_PLAIN = np.array([0.0, 0.01, 0.1, 0.3, 0.5, 1, 2, 5, 20, -0.01, -0.1, -0.3, -1, -3])
_PLAIN_LOGS = np.array([-3.0, -1, 1, 2, 5])
_QUANTILES = np.array([0, 0.03, 0.1, 0.25, 0.4, 0.5, 0.6, 0.75, 0.9, 0.97, 1])
_BEYOND = np.array([[0.05], [1.0]])  # standard deviations outside the data
_SHARES = np.r_[np.geomspace(0.003, 0.4, 8), 0.6, 0.8, 0.9, 1]  # of all events, for a yield
_ACROSS = 32  # places in a column
_MOST_COLUMNS, _MOST_OPTIONS = 6, 100


def _finite(values: Array) -> Array:
    return np.where(np.isfinite(values), values, 0.0)


def _sorted_columns(columns: Mapping[str, Array]) -> Array:
    narrow = sorted(columns.values(), key=lambda values: values.shape[1])
    return np.sort(_finite(np.concatenate([values[:, :3].T for values in narrow])[:_MOST_COLUMNS]))


def _magnitudes(data: Array) -> tuple[Array, Array]:
    """Locations and positive scales that a parameter of these data might have."""
    quantiles = data.T[np.rint(_QUANTILES * (data.shape[1] - 1)).astype(int)]
    mean = data.sum(axis=1) / data.shape[1]
    centred = data - mean[:, None]
    spread, size = np.sqrt(np.vecdot(centred, centred) / data.shape[1]), np.abs(mean)
    outside = quantiles[0] - _BEYOND * spread, quantiles[-1] + _BEYOND * spread
    locations = [*quantiles[1:-1], mean, *outside[0], *outside[1], quantiles[0] / 2]
    middle = (quantiles[7] - quantiles[3]) / 1.35
    scales = [spread, spread / 3, spread / 10, middle, spread**2, 1 / spread, 1 / size]
    scales += [size, 3 / spread, size / spread, spread[0] / spread]
    return np.concatenate(locations), np.concatenate(scales)


class Options:
    def __init__(self, likelihood: Likelihood, rng: np.random.Generator):
        self.layout, self.rng, self._events = likelihood.layout, rng, likelihood.event_totals()
        self.columns = columns = likelihood.example_rows()
        data = _sorted_columns(columns)
        self.locations, self.scales = _magnitudes(data)
        self._spans = data[:, np.arange(_ACROSS) * (data.shape[1] - 1) // (_ACROSS - 1)]
        self._pools: dict[object, Array] = {}
        self._vectors: dict[str, Array] = {}

    @cached_property
    def _log_scales(self) -> Array:
        return np.log(self.scales)

    def pool(self, piece: Piece) -> Array:
        """Values for any one of a parameter's coordinates. Like ones are neighbours."""
        if piece.name in self._events:
            return np.log(max(self._events[piece.name], 1) * _SHARES)
        logarithmic = self.layout.logarithmic[self.layout.coordinates[piece.name]]
        if piece.elementwise and logarithmic[0]:
            kind: object = piece.constraint.bounds()
        elif not piece.elementwise and self._is_bounded(piece):
            kind = "unit"
        else:
            kind = "real" if piece.elementwise or not logarithmic.any() else "coupled"
        if kind not in self._pools:
            pool = np.concatenate(self._parts(kind))
            self._pools[kind] = pool[np.isfinite(pool)]
        return self._pools[kind]

    def _is_bounded(self, piece: Piece) -> bool:
        """Whether it is like a simplex or a correlation matrix, which has no units."""
        entries = self.layout.entries
        return bool(np.isfinite((entries.high - entries.low)[entries.slices[piece.name]]).all())

    def across(self, piece: Piece, coordinate: float) -> Array:
        """Places all over each column among whose values a coordinate's own lies."""
        places = self._spans
        if piece.elementwise and np.isfinite(bounds := piece.constraint.bounds()).any():
            places = to_free(places, *bounds)
        places = places[(places < coordinate).any(axis=1) & (places > coordinate).any(axis=1)]
        return places[np.isfinite(places)]

    def _parts(self, kind: object) -> list[Array]:
        if kind == "unit":
            return [np.sort(np.r_[_PLAIN[np.abs(_PLAIN) < 5], -2, 3])]
        if kind == "coupled":
            return [self.locations, self._log_scales, _PLAIN]
        if not isinstance(kind, tuple):
            return [self.locations, self.scales, -self.scales, self._log_scales, _PLAIN]
        parts = [to_free(np.concatenate([self.locations, self.scales, _PLAIN]), *kind), _PLAIN_LOGS]
        if all(kind) and np.isinf(kind).any():  # distances from a bound that is not zero
            parts.append(np.sign(sum(kind)) * self._log_scales)
        return parts

    def of(self, piece: Piece) -> Array:
        """Values for all of a parameter's coordinates, as (options, coordinates)."""
        if piece.size == 1:
            return self.pool(piece)[:, None]
        if piece.name not in self._vectors:
            self._vectors[piece.name] = self._drawn(piece)
        return self._vectors[piece.name]

    def _drawn(self, piece: Piece) -> Array:
        pool, rng, size = self.pool(piece), self.rng, piece.size
        logarithmic = self.layout.logarithmic[self.layout.coordinates[piece.name]]
        kept = rng.permutation(3 * len(pool))[: _MOST_OPTIONS if size > 4 else None]
        kinds, places = np.divmod(kept[:, None], len(pool))
        near = places + rng.integers(-6, 7, (len(kept), size))
        varied = pool[near.clip(0, len(pool) - 1)]
        # Each is the first coordinate alone, all of them equal, or a run of neighbours.
        plain = pool[places] * ((kinds == 1) | (np.arange(size) == 0))
        drawn = np.where(kinds == 2, varied, plain)
        if not piece.elementwise and logarithmic.any() and not logarithmic.all():
            gaps = rng.choice(_finite(self._log_scales), near.shape)
            drawn = np.where(logarithmic & (not self._is_bounded(piece)), gaps, drawn)
        small = rng.normal(size=(8, size)) / 2
        by_column = self._by_column(piece, bool(logarithmic[0]))
        return np.concatenate([drawn, small, *by_column])

    def _by_column(self, piece: Piece, logarithmic: bool) -> Iterator[Array]:
        """Options for a parameter that has one entry, or row, per column of a matrix."""
        for values in self.columns.values():
            width = values.shape[1]
            if width != piece.constraint.shape[0] or width > piece.size:
                continue
            mean, spread = values.mean(axis=0), values.std(axis=0)
            slopes = self.rng.normal(size=(8, width)) / np.sqrt(width) / np.hypot(mean, spread)
            own = np.log(spread)[None] if logarithmic else np.vstack([mean, slopes])
            options = np.zeros((len(own), piece.size))
            options[:, :width] = _finite(own)
            yield options
