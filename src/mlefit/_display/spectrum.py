"""A histogram with a fit's components over it, and the pulls beneath."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mlefit._base import Array
from mlefit._display.plots import label_axes, literal, pyplot


class Histogram(NamedTuple):
    """The counts may have a column for each component."""

    low: Array
    high: Array
    counts: Array

    @property
    def middles(self) -> Array:
        return (self.low + self.high) / 2

    def per(self, width: float, values: Array) -> Array:
        """Values of each bin, scaled to bins of one width."""
        return (values.T * (width / (self.high - self.low))).T


def draw_spectrum(
    title: str,
    label: str,
    data: Histogram,
    errors: Array,
    pulls: Array,
    fitted: Histogram,
    names: Sequence[str],
) -> Any:
    """Return the figure."""
    figure, (top, bottom) = pyplot().subplots(
        2, sharex=True, height_ratios=(3, 1), figsize=(7, 5.5), layout="constrained"
    )
    widths = data.high - data.low
    width = float(np.median(widths))
    heights, bars = data.per(width, data.counts), data.per(width, errors)
    top.errorbar(data.middles, heights, bars, widths / 2, "o", color="0.2", ms=3, lw=1)
    curves = fitted.per(width, fitted.counts)
    lines = top.plot(fitted.middles, curves.sum(axis=1), lw=2)
    lines += top.plot(fitted.middles, curves, "--") if len(names) > 1 else []
    top.legend([top.containers[0], *lines], ["data", "fit", *map(literal, names)][: len(lines) + 1])
    top.set(title=literal(title), ylabel=f"events per {width:.3g}", ylim=(0, None))
    bottom.axhspan(-2, 2, color="0.92")
    bottom.bar(data.middles, pulls, widths, color="0.5")
    label_axes(bottom, label, "pull")
    return figure
