"""Many data sets, laid end to end, cut into tiles of one length."""

import numpy as np

from mlefit._base import Array

_TILE_COST = 16  # in rows


class Tiling:
    """Padding copies a real row at weight zero, as zeros could make derivatives NaN."""

    def __init__(self, lengths: Array, choices: Array) -> None:
        distinct, counts = np.unique(lengths, return_counts=True)
        cost = counts @ (-(-distinct[:, None] // choices) * (choices + _TILE_COST))
        self.length = int(choices[cost.argmin()])
        self._counts = -(-lengths // self.length)
        self._first = np.cumsum(self._counts) - self._counts
        self.shape = int(self._counts.sum()), self.length
        self._rows = self._real = None
        if (distinct % self.length).any():
            owner = np.repeat(np.arange(len(lengths)), self._counts)
            offset = (np.arange(len(owner)) - self._first[owner]) * self.length
            within = offset[:, None] + np.arange(self.length)
            self._real = within < lengths[owner, None]
            self._rows = (np.cumsum(lengths) - lengths)[owner, None] + within * self._real

    def tiled(self, values: Array) -> Array:
        """A column as (tiles, rows, ...)."""
        if self._rows is None:
            return values.reshape(*self.shape, *values.shape[1:])
        return values[self._rows]

    def weights(self, own: Array | None) -> Array | None:
        """The weights as (tiles, rows), or None if they are all 1."""
        if self._real is None:
            return None if own is None else self.tiled(own)
        return self._real * (1.0 if own is None else self.tiled(own))

    def spread(self, sets: Array) -> tuple[Array, Array, Array | None]:
        """The tiles of some sets, the place in `sets` of each, and where each set's begin."""
        if self.shape[0] == len(self._counts):
            return sets, np.arange(len(sets)), None
        counts = self._counts[sets]
        owners, starts = np.repeat(np.arange(len(sets)), counts), np.cumsum(counts) - counts
        return self._first[sets][owners] + np.arange(len(owners)) - starts[owners], owners, starts
