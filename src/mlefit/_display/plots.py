"""Plots of likelihoods, on matplotlib."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mlefit._base import Array
from mlefit._errors import import_extra

_MOST_POINTS = 2000  # on one curve


def pyplot() -> Any:
    return import_extra("matplotlib.pyplot", "plot")


def axes(given: Any) -> Any:
    """The user's axes, or those of a new figure."""
    return pyplot().subplots(layout="constrained")[1] if given is None else given


def literal(text: str) -> str:
    """Keep matplotlib from reading the user's text as mathematics."""
    return text.replace("$", r"\$")


def label_axes(ax: Any, x: str, y: str) -> None:
    ax.set(xlabel=literal(x), ylabel=literal(y))


def curve(ax: Any, name: str, x: Array, loglik: Array, peak: tuple[float, float] | None) -> Any:
    """A log-likelihood along one axis, with its maximum marked."""
    ax = axes(ax)
    ax.plot(x, np.where(np.isfinite(loglik), loglik, np.nan))
    if peak:
        ax.plot(*peak, "r+", markersize=12, label=f"maximum at {peak[0]:.5g}")
        ax.legend()
    label_axes(ax, name, "log-likelihood")
    return ax


def mark_interval(ax: Any, top: float, height: float, ends: Sequence[float], level: float) -> None:
    """Draw a profile's limit at `height`, and crop a steep flank that would flatten the rest."""
    if ax.get_ylim()[0] < (floor := top - 4 * (top - height)):
        ax.set_ylim(floor, top + (top - height) / 5)
    ax.axhline(height, color="grey", linestyle="--", label=f"{100 * level:g}% limit")
    for end in ends:
        ax.axvline(end, color="grey", linestyle=":")
    ax.legend()


def surface(ax: Any, grids: Mapping[str, Array], loglik: Array, filled: bool) -> Any:
    """Contours whose levels crowd towards the top; evenly spaced ones would all be in the tails."""
    ax = axes(ax)
    (x_name, x), (y_name, y) = grids.items()
    finite = loglik[np.isfinite(loglik)]
    top, depth = finite.max(), np.ptp(finite) or 1.0
    nearest = min(0.1, depth / 100)
    ladder = np.outer(10.0 ** np.arange(-12, 13), [1, 2, 5]).ravel()
    falls = ladder[ladder >= nearest][:12]
    levels = top - falls[: np.searchsorted(falls, depth) + 1][::-1]
    heights = np.ma.masked_invalid(loglik.T)
    digits = max(1, -int(np.floor(np.log10(falls[0]))))
    if filled:
        colors = pyplot().cm.viridis(np.linspace(0, 1, len(levels) + 1))
        drawn = ax.contourf(x, y, heights, [*levels, top], colors=colors, extend="min")
        bar = ax.figure.colorbar(drawn, ax=ax, ticks=levels, format=f"%.{digits}f")
        bar.set_label("log-likelihood")
    else:
        drawn = ax.contour(x, y, heights, levels, colors="C0", linestyles="solid", linewidths=1)
        ax.clabel(drawn, levels[:-2], fmt=f"%.{digits}f", fontsize=8)
    i, j = np.argwhere(loglik == top)[0]
    ax.plot(x[i], y[j], "r+", markersize=12, label=f"maximum {top:.6g} at ({x[i]:g}, {y[j]:g})")
    label_axes(ax, x_name, y_name)
    ax.legend(loc="upper right")
    return ax


def regions(
    ax: Any, names: Sequence[str], outlines: Mapping[float, Array], center: Sequence[float]
) -> Any:
    """Confidence regions, each outlined by its points."""
    ax = axes(ax)
    for level, points in outlines.items():
        ax.plot(*np.r_[points, points[:1]].T, label=f"{100 * level:g}% region")
    ax.plot(*center, "r+", markersize=12, label="estimate")
    label_axes(ax, *names)
    drawn = np.vstack([center, *outlines.values()])
    for values, set_scale in zip(drawn.T, (ax.set_xscale, ax.set_yscale)):
        if values[np.isfinite(values)].max() > 1e4 * values.min() > 0:
            set_scale("log")
    ax.legend()
    return ax


def legend(ax: Any, drawn: Sequence[tuple[Any, str]], **place: Any) -> None:
    """Given outright, a label may start with an underscore."""
    if named := [(line, literal(label)) for line, label in drawn if label]:
        ax.legend(*zip(*named), **place)


def bands(ax: Any, curves: Sequence[tuple[str, Array]], ticks: Sequence[str]) -> Any:
    """Labelled curves, each as rows of places, values and two ends. `ticks` names categories."""
    ax, drawn = axes(ax), []
    for index, (label, points) in enumerate(curves):
        points = points[:, :: 1 + points.shape[1] // _MOST_POINTS]
        x, values, low, high = np.unique(points, axis=1)
        # Where other columns vary too, a line through the rows would only zigzag.
        turns = np.count_nonzero(np.diff(np.sign(np.diff(values))))
        if ticks or len(x) < 3 or not np.diff(x).all() or turns > max(len(x) / 5, 4):
            x = x + bool(ticks) * (index + 0.5 - len(curves) / 2) * 0.4 / len(curves)
            (line,) = ax.plot(x, values, "o", markersize=4)
            ax.vlines(x, low, high, color=line.get_color(), linewidth=1)
        else:
            (line,) = ax.plot(x, values)
            ax.fill_between(x, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
        drawn.append((line, label))
    if ticks:
        ax.set_xticks(range(len(ticks)), map(literal, ticks))
        ax.set_xlim(-0.5, len(ticks) - 0.5)
    # Matplotlib keeps a legend clear of lines, but not of the bars through points.
    legend(ax, drawn, **({"loc": "upper left", "bbox_to_anchor": (1, 1)} if ticks else {}))
    return ax


def intervals(
    ax: Any, labels: Sequence[str], values: Array, low: Array, high: Array, level: float = 0.95
) -> Any:
    """Estimates with their intervals, one to a line."""
    ax = axes(ax)
    rows = np.arange(len(labels))
    ax.hlines(rows, low, high)
    ax.plot(values, rows, "o")
    ax.set_yticks(rows, [literal(label) for label in labels])
    ax.set(xlabel=f"estimate and {100 * level:g}% interval", ylim=(len(labels) - 0.5, -0.5))
    return ax
