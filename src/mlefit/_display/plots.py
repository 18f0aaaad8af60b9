"""Plots of likelihoods, on matplotlib."""

from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from mlefit._base import Array
from mlefit._errors import import_extra


def pyplot() -> Any:
    return import_extra("matplotlib.pyplot", "plot")


def axes(given: Any) -> Any:
    """The user's axes, or those of a new figure."""
    return pyplot().subplots(layout="constrained")[1] if given is None else given


def literal(text: str) -> str:
    """Keep matplotlib from reading the user's text as mathematics."""
    return text.replace("$", r"\$")


def _label(ax: Any, x: str, y: str) -> None:
    ax.set(xlabel=literal(x), ylabel=literal(y))


def curve(ax: Any, name: str, x: Array, loglik: Array, peak: tuple[float, float] | None) -> Any:
    """A log-likelihood along one axis, with its maximum marked."""
    ax = axes(ax)
    ax.plot(x, np.where(np.isfinite(loglik), loglik, np.nan))
    if peak:
        ax.plot(*peak, "r+", markersize=12, label=f"maximum at {peak[0]:.5g}")
        ax.legend()
    _label(ax, name, "log-likelihood")
    return ax


def mark_interval(ax: Any, height: float, ends: Sequence[float], level: float) -> None:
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
    _label(ax, x_name, y_name)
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
    _label(ax, *names)
    ax.legend()
    return ax


def intervals(ax: Any, labels: Sequence[str], values: Array, low: Array, high: Array) -> Any:
    """Estimates with their intervals, one to a line."""
    ax = axes(ax)
    rows = np.arange(len(labels))
    ax.hlines(rows, low, high)
    ax.plot(values, rows, "o")
    ax.set_yticks(rows, [literal(label) for label in labels])
    ax.set(xlabel="estimate and 95% interval", ylim=(len(labels) - 0.5, -0.5))
    return ax


class Observed(NamedTuple):
    """The data's own distribution, and their quantile residuals."""

    places: Array
    masses: Array
    located: Array  # whether a mass is known to lie at its place, and not beyond it
    residuals: Array
    censored: bool


def panel(title: str, name: str, discrete: bool, data: Observed, edges: Array, cdf: Array) -> Any:
    """The fitted distribution, given as its CDF at `edges`, beside the data."""
    figure, grid = pyplot().subplots(2, 2, figsize=(9, 7), layout="constrained")
    density, cumulative, quantiles, probabilities = grid.flat
    figure.suptitle(literal(title))
    source = "data, allowing for censoring" if data.censored else "data"
    places, masses = data.places[data.located], data.masses[data.located]
    if discrete:
        density.hist(places, edges + 0.5, weights=masses, color="0.8", rwidth=0.8, label=source)
        density.plot((edges[1:] + edges[:-1] + 1) / 2, np.diff(cdf), "o", markersize=4, label="fit")
    else:
        bins = np.linspace(
            edges[0], edges[-1], int(np.clip(np.sqrt(len(data.residuals)), 5, 50)) + 1
        )
        density.hist(places, bins, weights=masses / (bins[1] - bins[0]), color="0.8", label=source)
        density.plot((edges[1:] + edges[:-1]) / 2, np.diff(cdf) / np.diff(edges), label="fit")
    _label(density, name, "probability" if discrete else "density")

    finite = np.isfinite(data.places)
    steps = (
        np.r_[edges[0], data.places[finite], edges[-1]],
        np.cumsum(np.r_[0, data.masses[finite], 0]),
    )
    cumulative.step(*steps, where="post", color="0.4", label=source)
    cumulative.plot(edges, cdf, drawstyle="steps-post" if discrete else "default", label="fit")
    _label(cumulative, name, "cumulative probability")

    normal, ordered = NormalDist(), np.sort(data.residuals)
    even = (np.arange(len(ordered)) + 0.5) / len(ordered)
    randomised = "randomised " if discrete or data.censored else ""
    quantiles.plot([normal.inv_cdf(p) for p in even], ordered, ".")
    _label(quantiles, "normal quantile", f"{randomised}quantile residual")
    probabilities.plot(even, [normal.cdf(residual) for residual in ordered], ".")
    _label(probabilities, "uniform quantile", f"{randomised}fitted probability")
    for ax, heading in zip(grid.flat, ("Density", "CDF", "Q-Q", "P-P")):
        ax.set_title(heading)
    for ax in (density, cumulative):
        ax.legend()
    for ax in (quantiles, probabilities):
        ax.axline((0, 0), slope=1, color="0.4", linewidth=1)
    return figure
