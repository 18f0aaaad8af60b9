"""Say where the parameters are going, when the likelihood rises towards a limit."""

from typing import NamedTuple

import numpy as np

from mlefit._base import Array
from mlefit._likelihood.layout import Layout

_SLOWING = 0.8  # a pace that falls to this share has a finite end


class Trail(NamedTuple):
    """Points along a ridge that a pivot has led up, and that rose ever less without turning."""

    points: Array
    pivot: int

    def paces(self, layout: Layout) -> tuple[Array, Array]:
        """The entries' rates of change at the end and well before it, on the pivot's log scale."""
        leading = self.points[:, self.pivot]
        progress = leading if layout.logarithmic[self.pivot] else np.log(np.abs(leading))
        paces = np.diff(layout.natural(self.points), axis=0) / np.abs(np.diff(progress))[:, None]
        middles = (progress[1:] + progress[:-1]) / 2
        earlier = np.flatnonzero(np.abs(middles - middles[-1]) >= 1)
        return paces[-1], paces[earlier[-1] if len(earlier) else 0]


def slowing(pace: Array, earlier: Array) -> Array:
    """Which entries are coming to rest."""
    return np.abs(pace) <= _SLOWING * np.abs(earlier)


def limits(layout: Layout, natural: Array, pace: Array, arriving: Array) -> Array:
    """The infinity or the bound that each entry tends to, or NaN if it is neither."""
    ahead = np.where(pace > 0, layout.entries.high, layout.entries.low)
    # A pace as large as the gap that is left is that of an exponential approach.
    closing = np.abs(ahead - natural) <= 10 * np.abs(pace)
    return np.where(np.where(np.isinf(ahead), ~arriving, closing), ahead, np.nan)
